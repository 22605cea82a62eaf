//! The clock, and what a place has handed out for later: reservations, leases, work, waiters.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::UNIX_EPOCH;

use tickgate::{Denied, Lease, ManualClock, Permit};

use super::refused;
use crate::verbs::{Answer, Nanos, Verb, duration, take_nth};

#[derive(Default)]
pub struct Outstanding {
    pub clock: ManualClock,
    /// The clock's date.
    pub now: Nanos,
    /// Each cancels a reservation.
    pub reservations: Vec<Box<dyn FnOnce() -> bool>>,
    /// Each settles a tab.
    pub tabs: Vec<Box<dyn FnOnce(u64)>>,
    /// Each ends a piece of work, and is told whether that earns a refund.
    pub held: Vec<Box<dyn FnOnce(bool)>>,
    pub leases: Vec<Lease>,
    waiters: Vec<Task<Acquired>>,
}

type Acquired = Result<Option<Permit>, Denied>;

impl Outstanding {
    pub fn at(now: Nanos) -> Self {
        Self { clock: ManualClock::at(UNIX_EPOCH + duration(now)), now, ..Self::default() }
    }

    pub fn hold(&mut self, permits: impl Sized + 'static) {
        self.held.push(Box::new(|_| drop(permits)));
    }

    /// Gives a refusal that comes at once. Anything else is left for `Verb::Poll` to find.
    pub fn wait(&mut self, future: impl Future<Output = Acquired> + 'static) -> Answer {
        let mut task = Task::new(future);
        match task.poll() {
            Some(Err(denied)) => return refused(denied),
            Some(acquired) => self.waiters.push(Task::new(async { acquired })),
            None => self.waiters.push(task),
        }
        Answer::DONE
    }

    pub fn apply(&mut self, verb: &Verb) -> Option<Answer> {
        match *verb {
            Verb::Advance(by) => {
                self.clock.advance(duration(by));
                self.now += by;
            }
            Verb::Cancel(nth) => {
                return Some(Answer::whether(take_nth(&mut self.reservations, nth)()));
            }
            Verb::Finish { nth, refund } => take_nth(&mut self.held, nth)(refund),
            Verb::Settle { nth, cost } => take_nth(&mut self.tabs, nth)(cost as u64),
            Verb::Spend { nth, cost } => {
                let mut lease = take_nth(&mut self.leases, nth);
                let answer = lease.check_n(cost as u64).map_or_else(refused, |()| Answer::DONE);
                self.leases.push(lease);
                return Some(answer);
            }
            Verb::Return(nth) => drop(take_nth(&mut self.leases, nth)),
            Verb::Abandon(nth) => drop(take_nth(&mut self.waiters, nth)),
            Verb::Poll => return Some(self.poll()),
            _ => return None,
        }
        Some(Answer::DONE)
    }

    fn poll(&mut self) -> Answer {
        let mut served = 0;
        while let Some(nth) = self.waiters.iter().position(|task| task.is_woken.0.load(Relaxed)) {
            let Some(acquired) = self.waiters[nth].poll() else { continue };
            self.waiters.remove(nth);
            served += i128::from(acquired.is_ok());
            if let Ok(Some(permit)) = acquired {
                self.hold(permit);
            }
        }
        Answer::DONE.with("served", served).with("waiting", self.waiters.len() as i128)
    }
}

/// A future that is polled by hand.
struct Task<T> {
    future: Pin<Box<dyn Future<Output = T>>>,
    is_woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl<T> Task<T> {
    fn new(future: impl Future<Output = T> + 'static) -> Self {
        Self { future: Box::pin(future), is_woken: Arc::new(Flag(AtomicBool::new(true))) }
    }

    fn poll(&mut self) -> Option<T> {
        self.is_woken.0.store(false, Relaxed);
        let waker = Waker::from(Arc::clone(&self.is_woken));
        match self.future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }
}
