//! One waiter's part in one line.

use std::task::Waker;

use super::line::{LaneId, Line, Place};
use crate::Reason;
use crate::algorithm::Op;
use crate::algorithm::Verdict;
use crate::budget::Outcome;
use crate::limiter::BudgetRef;
use crate::sync::{Relaxed, lock};
use crate::time::Nanos;

/// How soon a waiter that is past its deadline looks again at a line that is still moving.
const OVERDUE_POLL: Nanos = 20_000_000;

/// Dropping it leaves the line, and undoes its reservation.
pub(super) struct Turn<'a> {
    pub(super) budget: BudgetRef<'a>,
    cost: u64,
    lane: LaneId,
    /// When to give up, on the limit's clock.
    deadline: Nanos,
    /// Its place and when it took it, from the first poll on.
    queued: Option<(Place, Nanos)>,
    is_served: bool,
    has_paused_its_lane: bool,
    /// When its request went, if it did.
    pub(super) went_at: Option<Nanos>,
}

pub(super) enum Progress {
    /// Admitted and due, or refused for good.
    Decided(Outcome),
    /// Poll again when woken, or at this time.
    Until(Option<Nanos>),
}

impl<'a> Turn<'a> {
    /// Counts `cost` into the line, or refuses at once if the line is too long for it.
    pub(super) fn new(
        budget: BudgetRef<'a>,
        cost: u64,
        max_wait: Nanos,
        lane: LaneId,
    ) -> Result<Self, Verdict> {
        let lines = &budget.inner.queues;
        let mut by_key = lock(&lines.by_key);
        let ahead = by_key.get(&budget.key).map_or(0, Line::unreserved);
        let look = budget.run(Op::Look { cost, max_wait, ahead });
        if look.verdict.refusal.is_some_and(|reason| reason != Reason::TooManyInFlight) {
            return Err(budget.inner.reporting.named(look.verdict));
        }
        let line = by_key.entry(budget.key).or_default();
        line.turns += 1;
        line.cost += u128::from(cost);
        lines.count.store(by_key.len(), Relaxed);
        Ok(Self {
            budget,
            cost,
            lane,
            deadline: budget.now().saturating_add(max_wait),
            queued: None,
            is_served: false,
            has_paused_its_lane: false,
            went_at: None,
        })
    }

    /// `late` is how long ago the waiter should have come to this line.
    pub(super) fn poll(&mut self, waker: &Waker, late: Nanos) -> Progress {
        let budget = self.budget;
        let mut by_key = lock(&budget.inner.queues.by_key);
        let line = by_key.entry(budget.key).or_default();
        let now = budget.now();
        let (place, arrived_at) = *self
            .queued
            .get_or_insert_with(|| (line.take_ticket(self.lane), now.saturating_sub(late)));
        if !line.stand(place, waker) {
            return self.blocked(line, now);
        }
        let outcome = line.reserved.take().unwrap_or_else(|| {
            // Dated from when the front came free, so that a late timer costs no throughput.
            let earliest = now.saturating_sub(budget.inner.budgets.meter.clock.catch_up());
            let since = arrived_at.max(line.released_at).max(earliest);
            budget.run(Op::Serve { cost: self.cost, since })
        });
        let due = outcome.receipt.due;
        match outcome.verdict.refusal {
            Some(Reason::TooManyInFlight) => self.blocked(line, now),
            None if due > now.max(outcome.now).max(self.deadline) => {
                budget.run(Op::Undo(outcome.receipt));
                self.time_out(line, now)
            }
            None if due > now.max(outcome.now) => {
                line.reserved = Some(outcome);
                Progress::Until(Some(due))
            }
            _ => {
                line.cost -= u128::from(self.cost);
                self.is_served = true;
                Progress::Decided(outcome)
            }
        }
    }

    /// Behind another waiter, or short of permits.
    fn blocked(&self, line: &Line, now: Nanos) -> Progress {
        if now < self.deadline {
            Progress::Until(Some(self.deadline).filter(|&deadline| deadline != Nanos::MAX))
        } else if self.budget.gives_permits() || line.is_stuck(self.lane, self.deadline) {
            self.time_out(line, now)
        } else {
            Progress::Until(Some(now + OVERDUE_POLL))
        }
    }

    fn time_out(&self, line: &Line, now: Nanos) -> Progress {
        let ahead = line.unreserved().saturating_sub(self.cost);
        let look = self.budget.run(Op::Look { cost: self.cost, max_wait: 0, ahead }).verdict;
        let refusal = if self.budget.gives_permits() {
            Verdict::refused(Reason::TooManyInFlight, look.limit(), None)
        } else {
            Verdict::refused(Reason::RateExceeded, look.limit(), look.retry_after().or(Some(0)))
        };
        Progress::Decided(Outcome::untouched(refusal, now))
    }

    /// Notes that this turn, which has been served, stays at the front while a later one waits.
    pub(super) fn hold_up(&self) {
        if let Some(line) = lock(&self.budget.inner.queues.by_key).get_mut(&self.budget.key) {
            line.is_held_up |= self.queued.is_some_and(|(place, _)| line.is_front(place));
        }
    }

    /// Gives up the front of this turn, which has been served. Only its own lane still waits for it.
    pub(super) fn stand_aside(&mut self) {
        if !self.has_paused_its_lane {
            self.has_paused_its_lane = self.lane.is_some() && !self.budget.gives_permits();
            self.leave(false);
        }
    }

    fn leave(&self, for_good: bool) {
        let budget = self.budget;
        let lines = &budget.inner.queues;
        let mut by_key = lock(&lines.by_key);
        let line = by_key.entry(budget.key).or_default();
        let wakers = self.queued.map(|(place, _)| {
            if self.has_paused_its_lane {
                line.pause(self.lane, !for_good);
            }
            if line.is_front(place)
                && let Some(reserved) = line.reserved.take()
            {
                budget.run(Op::Undo(reserved.receipt));
            }
            if line.is_front(place) || self.has_paused_its_lane {
                line.released_at = self.went_at.unwrap_or_else(|| budget.now());
            }
            line.leave(place)
        });
        if for_good {
            line.turns -= 1;
            line.cost -= if self.is_served { 0 } else { u128::from(self.cost) };
            if line.turns == 0 {
                by_key.remove(&budget.key);
                lines.count.store(by_key.len(), Relaxed);
            }
        }
        // A waker runs the executor's code, so it is neither woken nor dropped under the lock.
        drop(by_key);
        if let Some((_own, Some(next))) = wakers {
            next.wake();
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.leave(true);
    }
}
