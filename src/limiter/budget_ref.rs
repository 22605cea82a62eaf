//! One budget of one limiter, and the verbs on it. `Limiter` and `KeyedLimiter` both come here.

use std::hint::black_box;
use std::sync::Arc;

use super::answers::{Allowed, Budget, Denied};
use super::inner::LimiterInner;
use crate::algorithm::{Bucket, InFlight, Op, Outcome, Reason, Receipt, Rule, Verdict};
use crate::budget::Miss;
use crate::key::Fingerprint;
use crate::raw::cold;
use crate::time::Nanos;
use crate::wait::{Demand, Target};

#[derive(Clone, Copy)]
pub(crate) struct BudgetRef<'a> {
    pub(crate) inner: &'a Arc<LimiterInner>,
    pub(crate) key: Option<Fingerprint>,
}

impl<'a> BudgetRef<'a> {
    #[inline(always)]
    pub(crate) fn check(self, cost: u64) -> Result<Allowed, Denied> {
        self.inner.check(self.key, cost)
    }

    #[inline(always)]
    pub(crate) fn try_run<R: Rule>(self, op: Op) -> Option<Outcome> {
        self.inner.budgets.try_run::<R>(self.key, op).ok()
    }

    #[inline]
    pub(crate) fn run(self, op: Op) -> Outcome {
        self.inner.budgets.run(self.key, op)
    }

    /// As `run`, by way of the bucket's quick path. Not for an op that gives back, which needs a
    /// fresh reading.
    #[inline]
    pub(crate) fn run_soon(self, op: Op) -> Outcome {
        let budgets = &self.inner.budgets;
        let quick = match (budgets.try_run::<Bucket>(self.key, op), self.key, op) {
            (Err(Miss::Key), Some(key), Op::Take { cost, .. }) => budgets.charge_new_key(key, cost),
            (tried, ..) => tried.ok(),
        };
        quick.unwrap_or_else(|| self.run(op))
    }

    /// As `run_soon`, but a refusal first takes back the permits of futures that nobody polls.
    pub(crate) fn run_or_reclaim(self, op: Op) -> Outcome {
        let (outcome, queues) = (self.run_soon(op), &self.inner.queues);
        let is_short = outcome.verdict.refusal == Some(Reason::TooManyInFlight);
        if is_short && !queues.is_empty() && queues.reclaim(self.target()) {
            return self.run(op);
        }
        outcome
    }

    /// Runs an op that spends `cost` and returns no permit, which a concurrency limit must refuse.
    #[inline]
    pub(crate) fn run_on_rate(self, cost: u64, op: Op) -> Outcome {
        if self.gives_permits() && cost > 0 {
            self.inner.needs_permit(self.key)
        } else {
            self.run_soon(op)
        }
    }

    #[inline(always)]
    pub(crate) fn answer(self, verdict: Verdict, cost: u64) -> Result<Allowed, Denied> {
        self.inner.answer(verdict, cost)
    }

    pub(crate) fn demand(self, id: usize, cost: u64, max_wait: Nanos) -> Demand<'a> {
        let (tier, queues) = (Arc::downgrade(self.inner), &self.inner.queues);
        Demand { id, budget: self.target(), tier, queues, cost, max_wait }
    }

    pub(crate) fn target(self) -> Target<'a> {
        self.inner.target(self.key)
    }

    #[inline(always)]
    pub(crate) fn gives_permits(self) -> bool {
        self.inner.budgets.gives_permits()
    }

    #[inline]
    pub(crate) fn peek(self) -> Budget {
        Budget(self.inner.reporting.named(self.run_soon(Op::look(0)).verdict))
    }

    pub(crate) fn charge(self, cost: u64) -> bool {
        !self.gives_permits() && self.run_soon(Op::Charge { cost }).verdict.refusal.is_none()
    }

    pub(crate) fn refund(self, cost: u64) {
        if !self.gives_permits() {
            self.credit(Op::refund(cost));
        }
    }

    pub(crate) fn reset(self) {
        self.inner.change_key(self.key, || {
            if self.gives_permits() {
                self.inner.budgets.clear_past(self.key);
            } else {
                self.run(Op::Reset);
            }
        });
    }

    pub(crate) fn block_for(self, time: Nanos) -> bool {
        self.inner.change_key(self.key, || self.inner.budgets.block_for(self.key, time))
    }

    /// Runs an op that frees some budget, serves those who wait for it, and tells if it changed
    /// anything.
    #[inline(never)]
    pub(crate) fn credit(self, op: Op) -> bool {
        self.inner.queues.around_refund(self.target(), || self.run(op).changed())
    }

    /// Gives `count` permits back.
    #[inline(always)]
    pub(crate) fn release(self, count: u64) {
        if self.try_run::<InFlight>(Op::refund(count)).is_none() {
            self.cold_copy().credit(Op::refund(count));
        } else if !self.inner.queues.is_empty() {
            self.inner.queues.serve(self.cold_copy().target());
        }
    }

    /// Gives back a charge whose request did not go after all. A rate is given back only if nothing
    /// was charged after it, since those charges were placed on the strength of it.
    pub(crate) fn take_back(self, receipt: Receipt) -> bool {
        let op = if self.gives_permits() { Op::refund(receipt.cost) } else { Op::Undo(receipt) };
        receipt.changed() && self.credit(op)
    }

    /// The count and period of this budget's quota. Takes no lock.
    #[cfg(any(feature = "__request", feature = "tokio"))]
    pub(crate) fn rate(self) -> (u64, Nanos) {
        self.inner.budgets.rate(self.key)
    }

    /// A copy to pass to a rare call. Passing the original would keep it in memory on the quick path
    /// too, where its key is then no longer a constant.
    #[inline(always)]
    pub(crate) fn cold_copy(self) -> Self {
        cold();
        black_box(self)
    }

    pub(crate) fn now(self) -> Nanos {
        self.inner.budgets.now()
    }
}
