//! The one connection to Redis: its queue, and what is known to be down.
//!
//! Starting a script costs Redis more than a check does. So the requests that are waiting when the
//! sending task runs share one script. None is delayed to fill a batch.
//!
//! A request that fails or misses its deadline marks its route as down. Checks on that route then do
//! not wait at all, until a probe in the background has been answered in time.

mod address;
mod courier;
mod dialer;
mod monitor;
mod pending;
mod queue;
mod socket;

use std::sync::{Arc, Weak};
use std::time::Duration;

pub(super) use address::Address;
pub(super) use courier::MAX_BATCH;
use courier::{Courier, Job, RETRY_EVERY};
use dialer::CONNECT_TIMEOUT;
use monitor::Monitor;
use pending::{Delivery, overloaded};
pub(super) use pending::{Failure, FailureKind, LAST_LOOK, Pending};
use queue::{Group, Queue};
use smallvec::SmallVec;
use socket::Socket;
use tokio::runtime::Handle;
use tokio::sync::futures::Notified;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::error::RedisError;
use super::key::{SLOTS, slot_of, write_name};
use super::plan::Plan;
use super::script::{PermitId, Reply, Request, Verb};
use crate::sync::{AtomicU64, Mutex, Relaxed, lock};
use crate::{Clock, ConfigError, Quota};

/// The most requests that may be unanswered. Checks past that are refused.
const MAX_QUEUED: u64 = 65_536;
/// A node holds runs of slots, so marking a run as down leaves most other nodes in use.
const CLUSTER_ROUTES: usize = 64;

/// Its atomics are all Relaxed: each is a number that publishes nothing else.
pub(super) struct Connection {
    courier: Arc<Courier>,
    queue: Mutex<Option<Queue>>,
    tickets: AtomicU64,
    probe_plan: Arc<Plan>,
    pub(super) prefix: String,
    /// How many decisions were made without Redis.
    pub(super) degraded: AtomicU64,
}

impl Connection {
    pub(super) fn new(
        address: Address,
        prefix: String,
        deadline: Option<Duration>,
        clock: Clock,
    ) -> Result<Self, ConfigError> {
        Socket::validate(&address)
            .map_err(|error| ConfigError::new(address.error(error).to_string()))?;
        Ok(Self {
            courier: Arc::new(Courier::new(address, &prefix, deadline, clock)),
            queue: Mutex::new(None),
            tickets: AtomicU64::new(1),
            probe_plan: Arc::new(Plan::new(Quota::unlimited().into())?),
            prefix,
            degraded: AtomicU64::new(0),
        })
    }

    #[inline]
    pub(super) fn clock(&self) -> &Clock {
        &self.courier.clock
    }

    pub(super) fn address(&self) -> &Address {
        &self.courier.address
    }

    pub(super) fn monitor(&self) -> &Monitor {
        &self.courier.monitor
    }

    pub(super) fn queued(&self) -> u64 {
        lock(&self.queue).as_ref().map_or(0, |queue| queue.counts.unanswered.load(Relaxed))
    }

    /// Ends when a socket is opened after this call.
    pub(super) fn next_socket(&self) -> Notified<'_> {
        self.courier.dialer.connected.notified()
    }

    pub(super) fn new_permit_id(&self) -> PermitId {
        [self.courier.id, self.tickets.fetch_add(1, Relaxed)]
    }

    /// Spawns on this thread's runtime, or else on the connection's. `None` if there is neither.
    pub(super) fn spawn(
        &self,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> Option<JoinHandle<()>> {
        let own = || lock(&self.queue).as_ref().map(|queue| queue.runtime.clone());
        Some(Handle::try_current().ok().or_else(own)?.spawn(task))
    }

    /// Whether requests about the key with this digest are not worth waiting for.
    #[inline]
    pub(super) fn is_down(&self, digest: impl FnOnce() -> u128) -> bool {
        let down = self.monitor().down();
        down != 0 && down & self.route(digest) != 0
    }

    pub(super) fn is_all_down(&self) -> bool {
        !self.address().is_cluster() && self.monitor().down() != 0
    }

    /// What a request would fail with while its route is down.
    pub(super) fn outage(&self) -> RedisError {
        self.monitor().last_error().unwrap_or_else(|| self.address().error("it is down"))
    }

    fn route(&self, digest: impl FnOnce() -> u128) -> u64 {
        if !self.address().is_cluster() {
            return 1;
        }
        let mut name = String::new();
        write_name(&mut name, &self.prefix, 'b', digest());
        1 << (slot_of(&name) * CLUSTER_ROUTES / SLOTS)
    }

    pub(super) fn submit(&self, request: Request) -> Pending {
        self.submit_group([request]).remove(0)
    }

    /// Queues requests for different keys, which are charged all or not at all if they share a slot.
    pub(super) fn submit_group(
        &self,
        requests: impl IntoIterator<Item = Request, IntoIter: ExactSizeIterator>,
    ) -> SmallVec<[Pending; 1]> {
        let requests = requests.into_iter();
        let count = requests.len() as u64;
        let mut queue = lock(&self.queue);
        if queue.as_ref().is_none_or(|queue| queue.sender.is_closed()) {
            *queue = Handle::try_current().ok().map(|runtime| Queue::start(runtime, &self.courier));
        }
        let ahead = queue.as_ref().map_or(0, |queue| queue.counts.unanswered.load(Relaxed));
        let group = self.tickets.fetch_add(count, Relaxed);
        let (mut jobs, mut pending) = (Group::new(), SmallVec::new());
        for (ticket, request) in (group..).zip(requests) {
            let (sender, receiver) = oneshot::channel();
            pending.push(Pending {
                receiver: Some(receiver),
                ticket,
                digest: request.digest,
                ahead,
            });
            jobs.push(Job { request: Request { group, ..request }, ticket, sender });
        }
        if ahead >= MAX_QUEUED {
            drop(queue);
            let failure = overloaded(self.address());
            self.monitor().note_error(&failure.error);
            jobs.into_iter()
                .for_each(|job| _ = job.sender.send(Delivery::Done(Err(failure.clone()))));
        } else if let Some(queue) = &*queue {
            queue.counts.unanswered.fetch_add(count, Relaxed);
            let _ = queue.sender.send(jobs);
        }
        pending
    }

    /// The reply, or why there is none by the deadline.
    pub(super) async fn wait(self: &Arc<Self>, pending: &mut Pending) -> Result<Reply, Failure> {
        let outcome = pending.wait(self.monitor(), self.address()).await;
        if let Err(Failure { kind, error }) = &outcome {
            self.monitor().note_error(error);
            let route = self.route(|| pending.digest);
            let is_redis_at_fault = !matches!(kind, FailureKind::Overloaded | FailureKind::BadKey);
            if is_redis_at_fault && self.monitor().mark_down(route) {
                let connection = Arc::downgrade(self);
                self.spawn(DownRoute { connection, route, digest: pending.digest }.probe());
            }
        }
        outcome
    }

    /// The reply however late it comes, or why it never will.
    pub(super) async fn outcome(&self, pending: &mut Pending) -> Result<Reply, Failure> {
        loop {
            let outcome = pending.next(self.address()).await;
            if !pending.is_open() {
                return outcome;
            }
        }
    }

    /// Runs a probe, with time to connect first.
    pub(super) async fn connect(&self) -> Result<(), RedisError> {
        let patience = CONNECT_TIMEOUT + self.courier.max_silence();
        let outcome = timeout(patience, self.probe(0).next(self.address())).await;
        let silent = |_| self.address().error(format_args!("no answer within {patience:?}"));
        outcome.map_err(silent)?.map_err(|failure| failure.error)?;
        self.monitor().mark_up(u64::MAX);
        Ok(())
    }

    pub(super) fn probe(&self, digest: u128) -> Pending {
        self.submit(Request {
            stem: Arc::clone(&self.courier.stem),
            digest,
            plan: Arc::clone(&self.probe_plan),
            verb: Verb::Probe,
            lockout: 0,
            moves: false,
            reads_log: false,
            is_shadow: false,
            group: 0,
        })
    }

    /// Starts afresh if the task has not taken this ticket: its runtime is there, but nobody runs it.
    fn restart_if_stalled(&self, ticket: u64) {
        let stalled = lock(&self.queue).take_if(|queue| queue.counts.taken.load(Relaxed) < ticket);
        if stalled.is_some() {
            self.courier.dialer.reset();
        }
    }
}

/// A route that is down. It counts as up again when this is dropped, as by a runtime that stops.
struct DownRoute {
    connection: Weak<Connection>,
    route: u64,
    digest: u128,
}

impl DownRoute {
    async fn probe(self) {
        let is_down = |connection: &Arc<Connection>| connection.monitor().down() & self.route != 0;
        while let Some(connection) = self.connection.upgrade().filter(is_down) {
            let (started, mut probe) = (Instant::now(), connection.probe(self.digest));
            let patience = connection.courier.max_silence();
            match timeout(patience, connection.outcome(&mut probe)).await {
                Ok(Ok(_)) if started.elapsed() <= connection.monitor().deadline() + LAST_LOOK => {
                    return;
                }
                // It may only have waited out a pause.
                Ok(Ok(_)) => {}
                Ok(Err(_)) => sleep(RETRY_EVERY).await,
                Err(_) => connection.restart_if_stalled(probe.ticket),
            }
        }
    }
}

impl Drop for DownRoute {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.upgrade() {
            connection.monitor().mark_up(self.route);
        }
    }
}
