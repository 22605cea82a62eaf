//! A request that is under way, and how long its caller waits for it.

use std::iter;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::address::Address;
use super::monitor::Monitor;
use crate::redis::error::RedisError;
use crate::redis::script::Reply;

/// The default deadline is waited in this many slices, and a slice that overran counts as one. So a
/// stall in this process is not taken for Redis's silence.
const SLICES: u32 = 4;
/// If this process was the one that stalled, the answer has arrived and only needs reading.
pub(in crate::redis) const LAST_LOOK: Duration = Duration::from_millis(1);
/// What the default deadline allows for each request that is ahead.
const TIME_EACH: Duration = Duration::from_micros(10);
/// A request that is behind this many can miss a set deadline through no fault of Redis's.
const LONG_QUEUE: u64 = 256;

/// Why a request has no reply.
#[derive(Clone)]
pub(in crate::redis) struct Failure {
    pub(in crate::redis) kind: FailureKind,
    pub(in crate::redis) error: RedisError,
}

impl Failure {
    /// Whether the request can safely be sent again, given that this is its final outcome.
    pub(in crate::redis) fn did_not_run(&self) -> bool {
        matches!(self.kind, FailureKind::NotRun | FailureKind::Overloaded)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::redis) enum FailureKind {
    /// The reply may still come.
    Late,
    /// Redis is answering, but this server asks faster. The reply may still come.
    Overloaded,
    NotRun,
    /// Whether it ran will never be known.
    Lost,
    /// Redis answered, but could not use this key.
    BadKey,
}

pub(super) enum Delivery {
    Done(Result<Reply, Failure>),
    /// The request will be sent again, and is not worth waiting for.
    Delayed(RedisError, oneshot::Receiver<Delivery>),
}

pub(in crate::redis) struct Pending {
    /// `None` once the outcome has been taken.
    pub(super) receiver: Option<oneshot::Receiver<Delivery>>,
    pub(super) ticket: u64,
    pub(super) digest: u128,
    /// How many requests were unanswered when it was made.
    pub(super) ahead: u64,
}

impl Pending {
    /// Whether its outcome is yet to be taken.
    pub(in crate::redis) fn is_open(&self) -> bool {
        self.receiver.is_some()
    }

    /// The reply, or why there is none by the deadline.
    pub(super) async fn wait(
        &mut self,
        monitor: &Monitor,
        address: &Address,
    ) -> Result<Reply, Failure> {
        let start = monitor.answered();
        let Some(deadline) = monitor.fixed_deadline else {
            let (mut silence, mut since) = (Duration::ZERO, start);
            let for_queue = TIME_EACH * self.ahead as u32;
            while let deadline = monitor.deadline() + for_queue
                && silence < deadline
            {
                let slice = deadline / SLICES + Duration::from_nanos(1);
                if let Ok(outcome) = timeout(slice, self.next(address)).await {
                    return outcome;
                }
                let latest = monitor.answered();
                let has_progressed = monitor.has_progressed(self.ticket, since);
                (silence, since) =
                    (if has_progressed { Duration::ZERO } else { silence + slice }, latest);
            }
            return Err(late(address, monitor.deadline()));
        };
        let is_far_back = self.ahead >= LONG_QUEUE;
        let looks = if is_far_back { SLICES as usize } else { 1 };
        for span in [deadline].into_iter().chain(iter::repeat_n(LAST_LOOK, looks)) {
            if let Ok(outcome) = timeout(span, self.next(address)).await {
                return outcome;
            } else if is_far_back && monitor.has_progressed(self.ticket, start) {
                return Err(overloaded(address));
            }
        }
        Err(late(address, deadline))
    }

    /// The outcome, or the news that it is delayed.
    pub(super) async fn next(&mut self, address: &Address) -> Result<Reply, Failure> {
        let delivery = match &mut self.receiver {
            Some(receiver) => receiver.await.ok(),
            None => None,
        };
        self.receiver = None;
        match delivery {
            Some(Delivery::Done(outcome)) => outcome,
            Some(Delivery::Delayed(error, receiver)) => {
                self.receiver = Some(receiver);
                Err(Failure { kind: FailureKind::Late, error })
            }
            None => {
                let error = address.error("the runtime that served the connection has stopped");
                Err(Failure { kind: FailureKind::Lost, error })
            }
        }
    }
}

fn late(address: &Address, deadline: Duration) -> Failure {
    let error = address.error(format_args!("no answer within {}ms", deadline.as_millis()));
    Failure { kind: FailureKind::Late, error }
}

pub(super) fn overloaded(address: &Address) -> Failure {
    let error = address.error("too many checks are waiting for it");
    Failure { kind: FailureKind::Overloaded, error }
}
