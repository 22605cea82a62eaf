//! Which waiters of a queue set a timer for its next event.
//!
//! One timer is too few, since its future may never be polled again. A timer for everybody makes
//! the wake-ups quadratic. So the first few sleepers watch, and so does the last waiter that joined
//! the queue or moved it on. The rest look in at doubling intervals, in case all of those are idle.

use std::collections::BTreeMap;
use std::task::Waker;

use crate::time::{Nanos, SECOND};

/// A waiter's number in its queue, in order of arrival.
pub(super) type Ticket = u64;

pub(super) const NEVER: Nanos = Nanos::MAX;

/// How many sleepers at the front set a timer for the next event.
const WATCHERS: usize = 8;
/// The first interval of a waiter that is not watching.
const FIRST_INTERVAL: Nanos = SECOND / 4;

/// Wakers that are woken or dropped when this is. They run the executor's code, so it must be
/// dropped after the lock is released.
#[derive(Default)]
pub(super) struct Wakers {
    to_wake: Vec<Waker>,
    to_drop: Option<Waker>,
}

impl Drop for Wakers {
    fn drop(&mut self) {
        self.to_wake.drain(..).for_each(Waker::wake);
    }
}

#[derive(Default)]
pub(super) struct Watch {
    /// Those that have not been woken since they were polled, each with the time of its timer.
    sleepers: BTreeMap<Ticket, (Waker, Nanos)>,
    next_event: Option<Nanos>,
    /// The last waiter to join the queue or move it on, which shows that it is being polled.
    pub(super) last_active: Ticket,
}

impl Watch {
    /// Notes the queue's next event, and wakes the watchers whose timers would miss it.
    pub(super) fn expect(
        &mut self,
        event: Nanos,
        has_moved: bool,
        now: Nanos,
        wakers: &mut Wakers,
    ) -> Vec<Ticket> {
        // An earlier time is kept until it passes, or a busy queue would keep resetting the timers.
        let event = self.next_event.filter(|&at| at > now).map_or(event, |at| at.min(event));
        if self.next_event.replace(event) == Some(event) && !has_moved {
            return Vec::new();
        }
        let watchers = self.sleepers.iter().take(WATCHERS);
        let missing = watchers.filter(|(_, (_, at))| *at > event || *at <= now);
        let woken: Vec<_> = missing.map(|(&ticket, _)| ticket).collect();
        woken.iter().for_each(|&ticket| self.wake(ticket, wakers));
        woken
    }

    /// Keeps the waker of one that has waited for `age`, and tells when it must be polled again.
    pub(super) fn sleep(
        &mut self,
        ticket: Ticket,
        waker: Waker,
        now: Nanos,
        age: Nanos,
        deadline: Nanos,
    ) -> Nanos {
        let watches =
            ticket == self.last_active || self.sleepers.range(..ticket).nth(WATCHERS - 1).is_none();
        let event = self.next_event.filter(|_| watches).unwrap_or(NEVER);
        let at = now.saturating_add(age.max(FIRST_INTERVAL)).min(event).min(deadline);
        self.sleepers.insert(ticket, (waker, at));
        at
    }

    pub(super) fn wake(&mut self, ticket: Ticket, wakers: &mut Wakers) {
        wakers.to_wake.extend(self.sleepers.remove(&ticket).map(|(waker, _)| waker));
    }

    /// For the waiter that is making this call, and so is awake.
    pub(super) fn forget(&mut self, ticket: Ticket, wakers: &mut Wakers) {
        wakers.to_drop = self.sleepers.remove(&ticket).map(|(waker, _)| waker);
    }
}
