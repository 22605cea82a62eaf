//! The waiters of one budget, and how they are served in order.
//!
//! On a rate, only the front waiter holds a reservation. That keeps its turn from any `check`, and
//! can be undone whole if it gives up. On permits, every waiter is counted in the budget, beyond
//! the limit, so a `try_permit` fits only if all of them do.
//!
//! A grant of permits is taken back if its future is not polled soon, and the waiter then stands in
//! its old place at its next poll. A grant of a rate stands, since it keeps nothing from others.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use super::lanes::{Lane, Lanes};
use super::target::{Grant, Target, Tier, blocked_for};
use super::watch::{NEVER, Ticket, Wakers, Watch};
use crate::algorithm::{Op, Reason, Verdict};
use crate::time::{Nanos, SECOND, saturate};

/// How long a woken task has to claim its grant. It doubles each time that the task misses it, so
/// that a slow executor still makes progress.
pub(super) const GRACE: Nanos = SECOND / 20;

#[derive(Default)]
pub(super) struct Queue {
    entries: BTreeMap<Ticket, QueueEntry>,
    last_ticket: Ticket,
    /// Those that may be served.
    ready: BTreeSet<Ticket>,
    lanes: Lanes,
    /// On a rate, the front waiter and its reservation.
    front: Option<(Ticket, Grant)>,
    /// The cost of all that have no answer yet.
    unserved: u128,
    /// The cost of those that are ready.
    pub(super) ready_cost: u128,
    /// When the last waiter went or gave up. The next is dated from then, so that a late timer
    /// costs no throughput.
    front_free_at: Nanos,
    /// The grants that hold others up, by the time at which they lapse.
    lapses: BTreeSet<(Nanos, Ticket)>,
    watch: Watch,
}

struct QueueEntry {
    tier: Tier,
    cost: u64,
    deadline: Nanos,
    lane: Option<Lane>,
    state: State,
    /// When it came to this budget, or the one before it in its lane left.
    since: Nanos,
    /// When it should next be polled; `None` during a poll.
    expected_at: Option<Nanos>,
    grace: Nanos,
}

#[derive(Clone, Copy)]
enum State {
    /// It is waiting for another budget first, or its grant has lapsed.
    Away,
    Waiting,
    Granted(Grant),
    Refused(Verdict),
}

pub(super) enum Progress {
    Granted(Grant),
    Refused(Verdict),
    /// Poll again when woken, or at this time.
    Until(Nanos),
}

impl QueueEntry {
    fn lapses_at(&self) -> Nanos {
        self.expected_at.map_or(NEVER, |at| at.saturating_add(self.grace))
    }
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The cost that is waiting and is not yet in the budget.
    pub(super) fn unreserved(&self) -> u64 {
        let reserved = self.front.map_or(0, |(ticket, _)| self.entries[&ticket].cost);
        saturate(self.unserved).saturating_sub(reserved)
    }

    /// Gives a waiter its place. It is not served before its first `poll`.
    pub(super) fn join(&mut self, tier: Tier, cost: u64, deadline: Nanos, grace: Nanos) -> Ticket {
        self.last_ticket += 1;
        self.unserved += u128::from(cost);
        let (state, since) = (State::Away, 0);
        let entry =
            QueueEntry { tier, cost, deadline, lane: None, state, since, expected_at: None, grace };
        self.entries.insert(self.last_ticket, entry);
        self.last_ticket
    }

    /// Moves the queue on, and tells how this waiter stands. It came to this budget `late` ago.
    pub(super) fn poll(
        &mut self,
        budget: Target<'_>,
        (ticket, lane): (Ticket, Option<Lane>),
        late: Nanos,
        waker: &mut Option<Waker>,
        wakers: &mut Wakers,
    ) -> Progress {
        let now = budget.now();
        self.watch.forget(ticket, wakers);
        self.expect_poll(budget, ticket, None);
        if let State::Granted(grant) = self.entries[&ticket].state
            && now.saturating_sub(grant.due()) > GRACE
            && !budget.still_holds(&grant)
        {
            self.withdraw(budget, ticket, now);
        }
        let arrives = matches!(self.entries[&ticket].state, State::Away);
        if arrives {
            self.arrive(budget, ticket, lane, now.saturating_sub(late));
        }
        let has_moved = self.advance(budget, now, wakers);
        let entry = &self.entries[&ticket];
        let deadline = match entry.state {
            State::Granted(mut grant) => {
                // Permits that were free on arrival did not delay the request.
                grant.was_delayed &= !(arrives && budget.gives_permits);
                self.entry(ticket).state = State::Granted(grant);
                return Progress::Granted(grant);
            }
            State::Refused(verdict) => return Progress::Refused(verdict),
            _ if now < entry.deadline => entry.deadline,
            _ if self.is_behind_a_late_waiter(entry, now) => now + GRACE,
            _ => return Progress::Refused(self.timed_out(budget, entry.cost)),
        };
        if arrives || has_moved {
            self.watch.last_active = ticket;
        }
        let age = now.saturating_sub(entry.since);
        let waker = waker.take().expect("a poll sleeps at most once");
        let at = self.watch.sleep(ticket, waker, now, age, deadline);
        self.expect_poll(budget, ticket, Some(at));
        Progress::Until(at)
    }

    /// Notes when the waiter should next be polled, and so when its grant would lapse.
    pub(super) fn expect_poll(&mut self, budget: Target<'_>, ticket: Ticket, at: Option<Nanos>) {
        self.lapses.remove(&(self.entries[&ticket].lapses_at(), ticket));
        self.entry(ticket).expected_at = at;
        let entry = &self.entries[&ticket];
        if matches!(entry.state, State::Granted(_))
            && (budget.gives_permits || entry.lane.is_some())
        {
            self.lapses.insert((entry.lapses_at(), ticket));
        }
    }

    /// Takes a waiter out. Unless its request went, at `went_at`, its charge is given back.
    pub(super) fn leave(
        &mut self,
        budget: Target<'_>,
        ticket: Ticket,
        went_at: Option<Nanos>,
        wakers: &mut Wakers,
    ) {
        self.watch.forget(ticket, wakers);
        self.expect_poll(budget, ticket, None);
        match went_at {
            Some(at) => self.leave_lane(ticket, at),
            None => self.withdraw(budget, ticket, budget.now()),
        }
        let entry = self.entries.remove(&ticket);
        if let Some(QueueEntry { state: State::Away, cost, .. }) = entry {
            self.unserved -= u128::from(cost);
        }
    }

    /// Takes the front's reservation out of the budget, for `advance` to make afresh. If something
    /// was charged behind it, it keeps its time, unless the change `is_new_start`.
    pub(super) fn recall(&mut self, budget: Target<'_>, is_new_start: bool) {
        let Some((ticket, grant)) = self.front else { return };
        let is_out = budget.through(&self.entries[&ticket].tier, |budget| {
            let is_undone = budget.give_back(grant);
            if !is_undone && is_new_start {
                budget.run(Op::refund(grant.outcome.receipt.cost));
            }
            is_undone || is_new_start
        });
        if is_out {
            (self.front, self.front_free_at) = (None, budget.now());
        }
    }

    /// Serves everybody who is due, and tells if there was anybody.
    pub(super) fn advance(&mut self, budget: Target<'_>, now: Nanos, wakers: &mut Wakers) -> bool {
        let mut has_moved = false;
        let next_due = loop {
            if let Some(&(_, ticket)) = self.lapses.first().filter(|&&(at, _)| at <= now) {
                self.lapse(budget, ticket, now);
            } else if let Err(next_due) = self.serve_next(budget, now, wakers) {
                break next_due;
            }
            has_moved = true;
        };
        let next_event = self.lapses.first().map_or(next_due, |&(at, _)| at.min(next_due));
        for ticket in self.watch.expect(next_event, has_moved, now, wakers) {
            self.note_woken(budget, ticket, now);
        }
        has_moved
    }

    /// Answers the front waiter, or else tells when to try again.
    fn serve_next(
        &mut self,
        budget: Target<'_>,
        now: Nanos,
        wakers: &mut Wakers,
    ) -> Result<(), Nanos> {
        let front = self.front.map(|(ticket, _)| ticket);
        let ticket = front.or(self.ready.first().copied()).ok_or(NEVER)?;
        let tier = self.entries[&ticket].tier.clone();
        budget.through(&tier, |budget| self.serve(budget, ticket, now, wakers))
    }

    fn serve(
        &mut self,
        budget: Target<'_>,
        ticket: Ticket,
        now: Nanos,
        wakers: &mut Wakers,
    ) -> Result<(), Nanos> {
        let QueueEntry { cost, deadline, since, .. } = self.entries[&ticket];
        let answer = if budget.gives_permits {
            budget.offer_permits(cost, saturate(self.ready_cost), now).transpose().ok_or(NEVER)?
        } else {
            let earliest = now.saturating_sub(budget.clock().catch_up());
            let reserved = self.front.take().map(|(_, grant)| grant);
            budget.reserve(cost, since.max(self.front_free_at).max(earliest), reserved, now)
        };
        let state = match answer {
            Ok(mut grant) if grant.due() <= now => {
                budget.note_served(&mut grant);
                self.front_free_at = grant.due();
                self.unready(ticket);
                State::Granted(grant)
            }
            Ok(grant) => {
                self.front = Some((ticket, grant));
                if grant.due() <= deadline {
                    return Err(grant.due());
                }
                self.withdraw(budget, ticket, now);
                State::Refused(self.timed_out(budget, cost))
            }
            Err(verdict) => {
                let retry_at = blocked_for(&verdict).map(|wait| now.saturating_add(wait));
                retry_at.filter(|&at| at <= deadline).map_or(Ok(()), Err)?;
                self.withdraw(budget, ticket, now);
                State::Refused(verdict)
            }
        };
        self.answer(budget, ticket, state, now, wakers);
        Ok(())
    }

    fn arrive(&mut self, budget: Target<'_>, ticket: Ticket, lane: Option<Lane>, since: Nanos) {
        let entry = self.entry(ticket);
        (entry.state, entry.lane, entry.since) = (State::Waiting, lane, since);
        let cost = entry.cost;
        if let Err(verdict) = budget.count_in(cost) {
            self.entry(ticket).state = State::Refused(verdict);
            self.unserved -= u128::from(cost);
        } else if lane.is_none_or(|lane| self.lanes.join(lane, ticket)) {
            self.make_ready(ticket);
        }
    }

    /// Gives back all that the waiter has, and leaves it only its place.
    fn withdraw(&mut self, budget: Target<'_>, ticket: Ticket, now: Nanos) {
        let QueueEntry { cost, state, .. } = self.entries[&ticket];
        match state {
            State::Away | State::Refused(_) => return,
            State::Waiting => {
                self.unready(ticket);
                budget.count_out(cost);
                if let Some((_, grant)) = self.front.take_if(|(front, _)| *front == ticket) {
                    budget.give_back(grant);
                    self.front_free_at = now;
                }
            }
            State::Granted(grant) => {
                budget.give_back(grant);
                self.unserved += u128::from(cost);
            }
        }
        self.leave_lane(ticket, now);
        self.entry(ticket).state = State::Away;
    }

    /// Stops a grant that was not claimed in time from holding others up.
    fn lapse(&mut self, budget: Target<'_>, ticket: Ticket, now: Nanos) {
        let lapsed_at = self.entries[&ticket].lapses_at();
        self.lapses.remove(&(lapsed_at, ticket));
        let entry = self.entry(ticket);
        entry.grace = entry.grace.saturating_mul(2);
        if budget.gives_permits {
            self.withdraw(budget, ticket, now);
        } else {
            self.leave_lane(ticket, lapsed_at);
        }
    }

    fn answer(
        &mut self,
        budget: Target<'_>,
        ticket: Ticket,
        state: State,
        now: Nanos,
        wakers: &mut Wakers,
    ) {
        self.unserved -= u128::from(self.entries[&ticket].cost);
        self.entry(ticket).state = state;
        self.watch.wake(ticket, wakers);
        self.note_woken(budget, ticket, now);
    }

    fn note_woken(&mut self, budget: Target<'_>, ticket: Ticket, now: Nanos) {
        let expected_at = self.entries[&ticket].expected_at.map(|at| at.min(now));
        self.expect_poll(budget, ticket, expected_at);
    }

    fn leave_lane(&mut self, ticket: Ticket, at: Nanos) {
        let lane = self.entry(ticket).lane.take();
        if let Some(next) = lane.and_then(|lane| self.lanes.leave(lane, ticket)) {
            let entry = self.entry(next);
            entry.since = entry.since.max(at);
            self.make_ready(next);
        }
    }

    fn make_ready(&mut self, ticket: Ticket) {
        self.ready.insert(ticket);
        self.ready_cost += u128::from(self.entries[&ticket].cost);
    }

    fn unready(&mut self, ticket: Ticket) {
        if self.ready.remove(&ticket) {
            self.ready_cost -= u128::from(self.entries[&ticket].cost);
        }
    }

    /// Whether the first of the entry's lane has been served, and has only to wake.
    fn is_behind_a_late_waiter(&self, entry: &QueueEntry, now: Nanos) -> bool {
        let first = entry.lane.and_then(|lane| self.entries.get(&self.lanes.first(lane)?));
        first.is_some_and(|first| {
            matches!(first.state, State::Granted(_)) && first.expected_at.is_none_or(|at| at <= now)
        })
    }

    fn timed_out(&self, budget: Target<'_>, cost: u64) -> Verdict {
        let ahead = self.unreserved().saturating_sub(cost);
        let look = budget.run(Op::Look { cost, max_wait: 0, ahead }).verdict;
        if blocked_for(&look).is_some() {
            look
        } else if budget.gives_permits {
            Verdict::refused(Reason::TooManyInFlight, look.limit(), None)
        } else {
            Verdict::refused(Reason::RateExceeded, look.limit(), look.retry_after().or(Some(0)))
        }
    }

    fn entry(&mut self, ticket: Ticket) -> &mut QueueEntry {
        self.entries.get_mut(&ticket).expect("a ticket has an entry until it leaves")
    }
}
