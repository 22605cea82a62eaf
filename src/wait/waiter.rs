//! One request waiting for one or more limits, whatever puts it to sleep.
//!
//! It passes the lines one by one, in an order that all waiters share, and stays at the front of
//! each rate's until it has passed the last. So waiters cannot deadlock or starve, and none can run
//! ahead through a loose limit and then leave a tight one in a bunch. Time alone does not free a
//! permit, so until it has one, it lets by those who do not need it.

use std::cmp::Reverse;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::turn::{Progress, Turn};
use crate::algorithm::Op;
use crate::algorithm::Verdict;
use crate::clock::Alarm;
use crate::limiter::BudgetRef;
use crate::limiter::{Ask, Summary, layers};
use crate::sync::Relaxed;
use crate::time::Nanos;

pub(super) struct Waiter<'a, 'b> {
    asks: &'b mut [Ask<'a>],
    /// Each with the index of its ask.
    turns: Vec<(usize, Turn<'a>)>,
    passed: usize,
    /// How long ago the last line let the request through.
    late: Nanos,
    max_wait: Nanos,
    alarm: Option<Alarm>,
    summary: Summary,
    is_admitted: bool,
}

pub(super) enum Poll {
    Ready(Result<Summary, Verdict>),
    /// Poll again when woken, or after this long.
    Sleep(Option<Duration>),
}

/// Keyed before direct and slow before fast, so that one blocked user or route does not hold up a
/// line that everyone shares. Rates before permits, so that none is held through a wait for one.
fn order(budget: BudgetRef<'_>) -> impl Ord + use<> {
    let scope = (budget.key.is_none(), budget.gives_permits());
    (scope, Reverse(rank(budget)), address(budget), budget.key)
}

/// The time that a token took when this was first asked. The order must not change with the quota.
fn rank(budget: BudgetRef<'_>) -> Nanos {
    // Relaxed: a number that is set once, and publishes nothing else.
    let rank = &budget.inner.queues.rank;
    if rank.load(Relaxed) == 0 {
        let quota = budget.inner.quota();
        let interval = quota.period_nanos().div_ceil(quota.count().max(1));
        let _ = rank.compare_exchange(0, interval, Relaxed, Relaxed);
    }
    rank.load(Relaxed)
}

fn address(budget: BudgetRef<'_>) -> usize {
    Arc::as_ptr(budget.inner).addr()
}

impl<'a, 'b> Waiter<'a, 'b> {
    pub(super) fn new(asks: &'b mut [Ask<'a>], max_wait: Nanos) -> Result<Self, Verdict> {
        asks.iter_mut().for_each(|ask| ask.refused = false);
        let mut waiting: Vec<_> = (0..asks.len())
            .filter(|&nth| asks[nth].cost > 0 && !asks[nth].is_shadow())
            .map(|nth| (nth, asks[nth].budget, asks[nth].cost))
            .collect();
        waiting.sort_by_key(|&(_, budget, _)| order(budget));
        // A budget that is asked twice gets one turn, or the second would wait behind the first.
        waiting.dedup_by(|(_, again, more), (_, budget, cost)| {
            let is_same = order(*again) == order(*budget);
            *cost = cost.saturating_add(if is_same { *more } else { 0 });
            is_same
        });
        let (mut turns, mut refusal) = (Vec::new(), None);
        for (position, &(nth, budget, cost)) in waiting.iter().enumerate() {
            let mut later = waiting[position + 1..].iter().map(|&(_, budget, _)| budget);
            let lane = later.find(|budget| budget.gives_permits()).map(address);
            match Turn::new(budget, cost, max_wait.min(asks[nth].max_wait), lane) {
                Ok(turn) => turns.push((nth, turn)),
                Err(verdict) => {
                    asks[nth].refused = true;
                    refusal = Some(layers::longer(refusal, verdict));
                }
            }
        }
        if let Some(refusal) = refusal {
            return Err(refusal);
        }
        Ok(Self {
            asks,
            turns,
            passed: 0,
            late: 0,
            max_wait,
            alarm: None,
            summary: Summary::EMPTY,
            is_admitted: false,
        })
    }

    pub(super) fn poll(&mut self, waker: &Waker) -> Poll {
        while let Some((nth, turn)) = self.turns.get_mut(self.passed) {
            let (ask, budget) = (&mut self.asks[*nth], turn.budget);
            let outcome = match turn.poll(waker, self.late) {
                Progress::Decided(outcome) => outcome,
                Progress::Until(time) => return self.sleep(budget, time, waker),
            };
            let verdict = ask.record(&outcome);
            if ask.refused {
                return Poll::Ready(Err(verdict));
            }
            self.summary.add(verdict, false);
            let catch_up = budget.inner.budgets.meter.clock.catch_up();
            let late = budget.now().saturating_sub(outcome.receipt.due).min(catch_up);
            self.late = if budget.gives_permits() { 0 } else { late };
            self.passed += 1;
        }
        Poll::Ready(Ok(self.admit()))
    }

    fn sleep(&mut self, budget: BudgetRef<'_>, until: Option<Nanos>, waker: &Waker) -> Poll {
        let needs_permit =
            self.turns[self.passed..].iter().any(|(_, turn)| turn.budget.gives_permits());
        for (_, turn) in &mut self.turns[..self.passed] {
            if needs_permit || turn.budget.gives_permits() {
                turn.stand_aside();
            } else {
                turn.hold_up();
            }
        }
        let meter = &budget.inner.budgets.meter;
        let manual = meter.clock.as_manual().zip(until);
        self.alarm = manual.map(|(clock, at)| clock.alarm(meter.origin.saturating_add(at), waker));
        let timer = until.filter(|_| self.alarm.is_none());
        Poll::Sleep(timer.map(|at| Duration::from_nanos(at.saturating_sub(budget.now()))))
    }

    fn admit(&mut self) -> Summary {
        self.is_admitted = true;
        let last = self.turns.len().saturating_sub(1);
        for (position, (nth, turn)) in self.turns.iter_mut().enumerate() {
            let receipt = &mut self.asks[*nth].receipt;
            let went_at = turn.budget.now().saturating_sub(self.late).max(receipt.due);
            turn.went_at = Some(went_at);
            // The request goes now, not when this limit let it by.
            if position < last
                && receipt.changed()
                && went_at > receipt.due
                && !turn.budget.gives_permits()
            {
                turn.budget.run(Op::Redate(*receipt, went_at));
                receipt.due = went_at;
            }
        }
        for (nth, ask) in self.asks.iter_mut().enumerate() {
            if (ask.cost == 0 || ask.is_shadow())
                && self.turns.iter().all(|(waited, _)| *waited != nth)
            {
                let max_wait = self.max_wait.min(ask.max_wait);
                let outcome = ask.budget.run(Op::Take { cost: ask.cost, max_wait });
                self.summary.add(ask.record(&outcome), ask.is_shadow());
            }
        }
        self.summary
    }
}

impl Drop for Waiter<'_, '_> {
    fn drop(&mut self) {
        // Before the turns are dropped, so that the next in each line finds the budget restored.
        if !self.is_admitted {
            layers::take_back(self.asks);
        }
    }
}
