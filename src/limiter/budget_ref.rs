//! One budget of one limiter, and the verbs on it. `Limiter` and `KeyedLimiter` both come here.

use std::hint::black_box;
use std::sync::Arc;

use super::answers::{Allowed, Budget, Denied};
use super::inner::LimiterInner;
use crate::algorithm::{
    Bucket, InFlight, Op, Outcome, Ramp, Reason, Receipt, Rule, TwoWindows, Verdict,
};
use crate::key::{Fingerprint, Width};
use crate::raw::cold;
use crate::time::Nanos;
use crate::wait::{Demand, Target};

#[derive(Clone, Copy)]
pub(crate) struct BudgetRef<'a> {
    pub(crate) inner: &'a Arc<LimiterInner>,
    pub(crate) key: Option<Fingerprint>,
}

impl<'a> BudgetRef<'a> {
    /// Only the fast path is inlined into the caller. The rest is one call away.
    #[inline(always)]
    pub(crate) fn check(self, cost: u64) -> Result<Allowed, Denied> {
        match self.inner.budgets.check_inline(self.key, cost) {
            Some(outcome) => self.inner.reporting.answer_uncounted(outcome.verdict),
            None => {
                cold();
                if self.key.is_none()
                    && let Some(outcome) = self.inner.budgets.check_cached(cost)
                {
                    return self.inner.reporting.answer(outcome.verdict);
                }
                self.check_out_of_line(cost)
            }
        }
    }

    #[inline(always)]
    pub(crate) fn check_out_of_line(self, cost: u64) -> Result<Allowed, Denied> {
        let Some(Fingerprint { hash, rest, width }) = self.key else {
            let is_striped = self.inner.budgets.is_striped();
            return if is_striped {
                check_striped(self.inner, cost)
            } else {
                check_direct(self.inner, cost)
            };
        };
        match width {
            Width::Narrow => check_key::<{ Width::Narrow as usize }>(self.inner, hash, 0, cost),
            Width::Digest => check_key::<{ Width::Digest as usize }>(self.inner, hash, rest, cost),
            Width::Wide => check_key::<{ Width::Wide as usize }>(self.inner, hash, rest, cost),
        }
    }

    /// Tries the CAS loop with each common rule as a constant, which is up to twice as fast as `run`.
    #[inline(always)]
    fn check_the_rest(self, cost: u64) -> Result<Allowed, Denied> {
        let (op, budgets, reporting) =
            (Op::check(cost), &self.inner.budgets, &self.inner.reporting);
        if cost == 0 {
            Ok(Allowed(self.cold_copy().peek().0))
        } else if let Some(outcome) = budgets.check_bucket(self.key, cost) {
            reporting.answer(outcome.verdict)
        } else if let Some(outcome) = self.try_run::<TwoWindows>(op) {
            reporting.answer(outcome.verdict)
        } else if let Some(outcome) = self.try_run::<Ramp>(op) {
            reporting.answer(outcome.verdict)
        } else if let Some(outcome) = budgets.try_log(self.key, cost) {
            reporting.answer(outcome.verdict)
        } else if let Some(outcome) = self.try_calendar(op) {
            reporting.answer(outcome.verdict)
        } else if self.gives_permits() {
            reporting.answer(self.cold_copy().needs_permit().verdict)
        } else {
            // Made anew, since an op whose address is taken is no longer a constant above.
            reporting.answer(self.cold_copy().run(Op::check(cost)).verdict)
        }
    }

    #[inline(always)]
    pub(crate) fn try_run<R: Rule>(self, op: Op) -> Option<Outcome> {
        self.inner.budgets.try_run::<R>(self.key, op)
    }

    #[inline(always)]
    #[cfg_attr(not(feature = "calendar"), expect(unused_variables))]
    fn try_calendar(self, op: Op) -> Option<Outcome> {
        #[cfg(feature = "calendar")]
        return self.try_run::<crate::algorithm::CalendarWindow>(op);
        #[cfg(not(feature = "calendar"))]
        None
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

    pub(crate) fn demand(self, id: usize, cost: u64, max_wait: Nanos) -> Demand<'a> {
        let (tier, queues) = (Arc::downgrade(self.inner), &self.inner.queues);
        Demand { id, budget: self.target(), tier, queues, cost, max_wait }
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

// One copy for each shape of key, so that the key travels in registers and its width is a constant.

#[cold]
#[inline(never)]
fn check_direct(inner: &Arc<LimiterInner>, cost: u64) -> Result<Allowed, Denied> {
    BudgetRef { inner, key: None }.check_the_rest(cost)
}

#[cold]
#[inline(never)]
fn check_striped(inner: &Arc<LimiterInner>, cost: u64) -> Result<Allowed, Denied> {
    #[inline(never)]
    fn past_stripe(inner: &Arc<LimiterInner>, cost: u64) -> Result<Allowed, Denied> {
        BudgetRef { inner, key: None }.answer(inner.budgets.check_past_stripe(cost).verdict, cost)
    }
    match inner.budgets.spend_from_stripe(cost) {
        Some(outcome) => inner.reporting.answer(outcome.verdict),
        None => past_stripe(inner, cost),
    }
}

#[cold]
#[inline(never)]
fn check_key<const WIDTH: usize>(
    inner: &Arc<LimiterInner>,
    hash: u64,
    rest: u64,
    cost: u64,
) -> Result<Allowed, Denied> {
    BudgetRef { inner, key: Some(Fingerprint { hash, rest, width: Width::ALL[WIDTH] }) }
        .check_the_rest(cost)
}
