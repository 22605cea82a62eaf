//! One budget of one limiter, and the verbs on it. `Limiter` and `KeyedLimiter` both come here.

use std::hint::black_box;
use std::sync::Arc;

use crate::Reason;
use crate::algorithm::Verdict;
use crate::algorithm::{Bucket, Family, InFlight, Op, Ramp, Receipt, Rule, TwoWindows};
use crate::budget::{Outcome, Reading};
use crate::limiter::LimiterInner;
use crate::limiter::{Allowed, Budget, Denied};
use crate::raw::cold;
use crate::table::Fingerprint;
use crate::time::Nanos;
use crate::wait::Target;

#[derive(Clone, Copy)]
pub(crate) struct BudgetRef<'a> {
    pub(crate) inner: &'a Arc<LimiterInner>,
    pub(crate) key: Option<Fingerprint>,
}

impl<'a> BudgetRef<'a> {
    /// Only the bucket's path is inlined into the caller. The rest is one call away.
    #[inline(always)]
    pub(crate) fn check(self, cost: u64) -> Result<Allowed, Denied> {
        match self.try_run::<Bucket>(Op::check(cost)) {
            Some(outcome) => self.answer(outcome.verdict, cost),
            None => self.check_out_of_line(cost),
        }
    }

    #[inline(always)]
    pub(crate) fn check_out_of_line(self, cost: u64) -> Result<Allowed, Denied> {
        match self.key {
            _ if cost == 0 => Ok(Allowed(self.peek().0)),
            None => check_direct(self.inner, cost),
            Some(Fingerprint { hash, rest: None }) => check_narrow(self.inner, hash, cost),
            Some(Fingerprint { hash, rest: Some(rest) }) => {
                check_wide(self.inner, hash, rest, cost)
            }
        }
    }

    #[inline(always)]
    fn check_the_rest(self, cost: u64) -> Result<Allowed, Denied> {
        let (op, store, watch) = (Op::check(cost), &self.inner.budgets, &self.inner.reporting);
        if let Some(outcome) = self.try_run::<TwoWindows>(op) {
            watch.answer(outcome.verdict)
        } else if let Some(outcome) = self.try_run::<Ramp>(op) {
            watch.answer(outcome.verdict)
        } else if let Some(outcome) = store.try_log(self.key, op) {
            watch.answer(outcome.verdict)
        } else if let Some(key) = self.key
            && let Some(outcome) = store.try_new_key::<Bucket>(key, op)
        {
            watch.answer(outcome.verdict)
        } else if let Some(seen) = store.sight::<Bucket>(self.key)
            && let Some(outcome) =
                seen.run_at::<Bucket>(op, store.meter.fresh_now(), Reading::Fresh)
        {
            // A refusal that was in doubt, which is common when threads race for the last tokens.
            watch.answer(outcome.verdict)
        } else if self.gives_permits() {
            watch.answer(self.needs_permit().verdict)
        } else {
            // Made anew, since an op whose address is taken is no longer a constant above.
            watch.answer(self.run(Op::check(cost)).verdict)
        }
    }

    #[inline(always)]
    pub(crate) fn try_run<R: Rule>(self, op: Op) -> Option<Outcome> {
        self.inner.budgets.sight::<R>(self.key)?.run::<R>(op)
    }

    #[inline]
    pub(crate) fn run(self, op: Op) -> Outcome {
        self.inner.budgets.run(self.key, op)
    }

    /// As `run`, by way of the bucket's quick path. Not for an op that gives back, which needs a
    /// fresh reading.
    #[inline]
    pub(crate) fn run_soon(self, op: Op) -> Outcome {
        self.try_run::<Bucket>(op).unwrap_or_else(|| self.run(op))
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
        if self.gives_permits() && cost > 0 { self.needs_permit() } else { self.run_soon(op) }
    }

    /// The verdict as the caller is to see it. A cost of zero only looks, and is not counted.
    #[inline(always)]
    pub(crate) fn answer(self, verdict: Verdict, cost: u64) -> Result<Allowed, Denied> {
        let reporting = &self.inner.reporting;
        if cost == 0 { Ok(Allowed(reporting.named(verdict))) } else { reporting.answer(verdict) }
    }

    pub(crate) fn target(self) -> Target<'a> {
        self.inner.target(self.key)
    }

    #[cold]
    pub(crate) fn needs_permit(self) -> Outcome {
        Outcome::untouched(Verdict::refused(Reason::NeedsPermit, self.peek().limit(), None), 0)
    }

    #[inline(always)]
    pub(crate) fn gives_permits(self) -> bool {
        self.inner.family == Family::Permits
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
        if !self.gives_permits() {
            self.inner.queues.reset(self.target());
        }
    }

    /// Runs an op that frees some budget, serves those who wait for it, and tells if it changed
    /// anything.
    #[inline(never)]
    pub(crate) fn credit(self, op: Op) -> bool {
        let changed = self.run(op).changed();
        if changed && !self.inner.queues.is_empty() {
            self.inner.queues.changed(self.target());
        }
        changed
    }

    /// Gives `count` permits back.
    #[inline(always)]
    pub(crate) fn release(self, count: u64) {
        if self.try_run::<InFlight>(Op::refund(count)).is_none() {
            self.aside().credit(Op::refund(count));
        } else if !self.inner.queues.is_empty() {
            self.inner.queues.changed(self.aside().target());
        }
    }

    /// Gives back a charge whose request did not go after all. A rate is given back only if nothing
    /// was charged after it, since those charges were placed on the strength of it.
    pub(crate) fn take_back(self, receipt: Receipt) -> bool {
        let op = if self.gives_permits() { Op::refund(receipt.cost) } else { Op::Undo(receipt) };
        receipt.changed() && self.credit(op)
    }

    /// The count and period of this budget's quota. Takes no lock.
    #[cfg(feature = "tower")]
    pub(crate) fn rate(self) -> (u64, Nanos) {
        self.inner.budgets.rate(self.key)
    }

    /// A copy to pass to a rare call. Passing the original would keep it in memory on the quick path
    /// too, where its key is then no longer a constant.
    #[inline(always)]
    pub(crate) fn aside(self) -> Self {
        cold();
        black_box(self)
    }

    pub(crate) fn now(self) -> Nanos {
        self.inner.budgets.meter.fresh_now()
    }
}

// One copy for each shape of key, so that the key travels in registers and its width is a constant.

#[inline(never)]
fn check_direct(inner: &Arc<LimiterInner>, cost: u64) -> Result<Allowed, Denied> {
    BudgetRef { inner, key: None }.check_the_rest(cost)
}

#[inline(never)]
fn check_narrow(inner: &Arc<LimiterInner>, hash: u64, cost: u64) -> Result<Allowed, Denied> {
    BudgetRef { inner, key: Some(Fingerprint { hash, rest: None }) }.check_the_rest(cost)
}

#[inline(never)]
fn check_wide(
    inner: &Arc<LimiterInner>,
    hash: u64,
    rest: u64,
    cost: u64,
) -> Result<Allowed, Denied> {
    BudgetRef { inner, key: Some(Fingerprint { hash, rest: Some(rest) }) }.check_the_rest(cost)
}

/// A charge that can outlive the borrow of its limiter, to be given back later.
pub(crate) struct Charge {
    inner: Arc<LimiterInner>,
    key: Option<Fingerprint>,
    pub(crate) receipt: Receipt,
}

impl Charge {
    /// `None` if the receipt is for nothing.
    #[inline(always)]
    pub(crate) fn new(budget: BudgetRef<'_>, receipt: Receipt) -> Option<Self> {
        receipt.changed().then(|| Self {
            inner: Arc::clone(budget.inner),
            key: budget.key,
            receipt,
        })
    }

    #[inline(always)]
    pub(crate) fn budget(&self) -> BudgetRef<'_> {
        BudgetRef { inner: &self.inner, key: self.key }
    }

    /// Refunds the cost, but not into a later window than it was spent in.
    #[cfg(any(feature = "tower", feature = "redis"))]
    pub(crate) fn refund(&self) {
        self.budget().credit(Op::Refund { cost: self.receipt.cost, charged_at: self.receipt.due });
    }
}
