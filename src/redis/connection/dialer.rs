//! Keeps one socket open: made when it is first needed, and again when it breaks or goes silent.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, Shared};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::address::Address;
use super::monitor::Monitor;
use super::socket::Socket;
use crate::redis::error::RedisError;
use crate::sync::{Mutex, lock};

pub(in crate::redis) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A new socket to a cluster finds a failover, and connects to every node.
const REMAP_EVERY: Duration = Duration::from_secs(1);

/// An attempt to connect. All who need a socket meanwhile wait for the same.
type Attempt = Shared<BoxFuture<'static, Result<Arc<Socket>, RedisError>>>;

#[derive(Default)]
pub(super) struct Dialer {
    state: Mutex<State>,
    /// Wakes the batches that wait to be sent again, and the permits that wait to be renewed.
    pub(super) connected: Notify,
}

#[derive(Default)]
struct State {
    socket: Option<Arc<Socket>>,
    opened_at: Option<Instant>,
    attempt: Option<Attempt>,
}

impl Dialer {
    /// The socket in use, or a new one if there is none or it is `stale`.
    pub(super) async fn socket(
        &self,
        address: &Arc<Address>,
        monitor: &Monitor,
        stale: Option<&Arc<Socket>>,
    ) -> Result<Arc<Socket>, RedisError> {
        let attempt = {
            let mut state = lock(&self.state);
            if let Some(socket) = &state.socket {
                if !stale.is_some_and(|stale| Arc::ptr_eq(stale, socket)) {
                    return Ok(Arc::clone(socket));
                } else if !address.is_cluster() {
                    // A cluster's is kept meanwhile, since its other nodes may be answering.
                    state.socket = None;
                } else if state.opened_at.is_some_and(|at| at.elapsed() < REMAP_EVERY) {
                    return Ok(Arc::clone(socket));
                }
            }
            if state.socket.is_none() {
                monitor.note_connecting();
            }
            let deadline = monitor.fixed_deadline.unwrap_or_default();
            let start = || open(Arc::clone(address), deadline).boxed().shared();
            state.attempt.get_or_insert_with(start).clone()
        };
        let opened = attempt.clone().await;
        let mut state = lock(&self.state);
        if state.attempt.take_if(|current| current.ptr_eq(&attempt)).is_some()
            && let Ok(socket) = &opened
        {
            (state.socket, state.opened_at) = (Some(Arc::clone(socket)), Some(Instant::now()));
            drop(state);
            self.connected.notify_waiters();
        }
        opened
    }

    /// Forgets all that belongs to a runtime that no longer runs.
    pub(super) fn reset(&self) {
        let _dropped_after_the_lock = std::mem::take(&mut *lock(&self.state));
    }
}

async fn open(address: Arc<Address>, deadline: Duration) -> Result<Arc<Socket>, RedisError> {
    match timeout(CONNECT_TIMEOUT, Socket::open(&address, deadline)).await {
        Ok(opened) => opened.map(Arc::new).map_err(|error| address.explain(&error)),
        Err(_) => Err(address.error(format_args!("no connection within {CONNECT_TIMEOUT:?}"))),
    }
}
