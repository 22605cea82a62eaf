//! Moving tokens between a direct bucket and its stripes.
//!
//! Spending one from a stripe reads no clock and writes no shared cache line. Whatever needs the exact
//! budget, a refusal above all, first calls every stripe's tokens back.

use crossbeam_utils::CachePadded;

use super::budgets::Budgets;
use super::params::Version;
use super::stripes::{Stripe, Stripes};
use crate::algorithm::{Op, Outcome};
use crate::sync::{Relaxed, Release, lock, try_lock};

impl Budgets {
    #[inline(always)]
    pub(crate) fn is_striped(&self) -> bool {
        self.own.version().has(Version::STRIPED)
    }

    /// For a limiter with no keys.
    pub(crate) fn set_striped(&self, is_striped: bool) {
        if is_striped != self.is_striped() && !self.gives_permits() {
            let set = || self.own.set_flags(&self.own.lock(), Version::STRIPED, is_striped);
            self.with_all_back(self.stripes.force(), set);
        }
    }

    /// Spends `cost` from this thread's stripe, if it has that much.
    #[inline(always)]
    pub(crate) fn spend_from_stripe(&self, cost: u64) -> Option<Outcome> {
        let stripes = self.stripes.get()?;
        let stripe = stripes.own().filter(|_| cost > 0)?;
        let tokens = stripe.tokens.load(Relaxed);
        let left = tokens.checked_sub(cost)?;
        if stripe.tokens.compare_exchange(tokens, left, Relaxed, Relaxed).is_err() {
            crate::raw::cold();
            Stripes::forget_choice();
            return None;
        }
        Some(stripe.outcome(cost, left))
    }

    /// A check that this thread's stripe could not pay for.
    #[inline(never)]
    pub(crate) fn check_past_stripe(&self, cost: u64) -> Outcome {
        let stripes = self.stripes.force();
        let calm = stripes.calm();
        let stands = |it: &Outcome| it.changed() || (calm.is_some() && stripes.calm() == calm);
        (self.take_batch(stripes, cost))
            .or_else(|| {
                self.check_loaded(self.load_bucket::<false>(None).ok()?, cost).filter(stands)
            })
            .unwrap_or_else(|| self.run(None, Op::check(cost)))
    }

    /// Takes `cost` and fills the stripe, if the bucket has plenty.
    #[inline(always)]
    fn take_batch(&self, stripes: &Stripes, cost: u64) -> Option<Outcome> {
        let (batch, loaded) = (stripes.batch.load(Relaxed), self.load_bucket::<false>(None).ok()?);
        let plenty = batch * stripes.each.len() as u64;
        let now = (1..=batch).contains(&cost).then(|| self.clock.now())?;
        loaded.fits(cost + plenty, now).then_some(())?;
        stripes.choose_one();
        let stripe = stripes.own()?;
        let _moving = try_lock(&stripe.moving).filter(|_| stripes.batch.load(Relaxed) == batch)?;
        if stripes.calm().is_some() {
            // Relaxed: the CAS that takes the batch publishes it to whoever loads that word.
            stripes.epoch.fetch_or(1, Relaxed);
        }
        let added = batch - stripe.tokens.load(Relaxed);
        let Outcome { verdict, receipt, .. } = loaded.admission(cost + added, now)?.charge()?;
        stripe.limit.store(verdict.limit(), Relaxed);
        stripe.remaining.store(verdict.remaining(), Relaxed);
        stripe.reset_after.store(verdict.reset_after(), Relaxed);
        stripe.version.store(receipt.version, Relaxed);
        stripe.word.store(receipt.after, Relaxed);
        stripe.taken_at.store(now, Relaxed);
        Some(stripe.outcome(cost, stripe.tokens.fetch_add(added, Relaxed) + added))
    }

    /// Runs `op` as if there were no stripes. It takes their locks only if they may hold tokens.
    pub(super) fn run_striped(&self, op: Op) -> Outcome {
        let stripes = self.stripes.force();
        let calm = stripes.calm();
        if calm.is_some() || matches!(op, Op::Take { cost: 1.., max_wait: 0 }) {
            let outcome = self.run_on_bucket(op);
            if outcome.changed() || (calm.is_some() && stripes.calm() == calm) {
                return outcome;
            }
        }
        self.recall(stripes, &stripes.each, || self.run_on_bucket(op))
    }

    #[inline(never)]
    fn run_on_bucket(&self, op: Op) -> Outcome {
        self.run_on_word(None, op)
    }

    /// Makes a change that cached tokens must not outlive. The caller holds no lock.
    pub(super) fn without_stripes<T>(&self, change: impl FnOnce() -> T) -> T {
        if self.is_striped() { self.with_all_back(self.stripes.force(), change) } else { change() }
    }

    fn with_all_back<T>(&self, stripes: &Stripes, change: impl FnOnce() -> T) -> T {
        self.recall(stripes, &stripes.each, || {
            let result = change();
            let batch = if self.is_striped() { stripes.batch_for(&self.own.read().0) } else { 0 };
            stripes.batch.store(batch, Relaxed);
            result
        })
    }

    /// Locks and empties each of `rest`, and runs `then` before it lets any go.
    fn recall<T>(
        &self,
        stripes: &Stripes,
        rest: &[CachePadded<Stripe>],
        then: impl FnOnce() -> T,
    ) -> T {
        let Some((stripe, rest)) = rest.split_first() else {
            // Release: pairs with the Acquire in `calm`. The locks order the writers.
            stripes.epoch.store(stripes.epoch.load(Relaxed).next_multiple_of(2), Release);
            return then();
        };
        let _moving = lock(&stripe.moving);
        if let cost @ 1.. = stripe.tokens.swap(0, Relaxed) {
            self.run_on_bucket(Op::Refund { cost, of: Some(stripe.receipt(cost)) });
        }
        self.recall(stripes, rest, then)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ManualClock, Quota};

    #[test]
    fn a_token_from_a_stripe_can_be_taken_back_after_striping_ends() {
        let quota = Quota::per_second(1_000_000);
        let budgets = Budgets::new(quota.into(), ManualClock::new().into(), false, false).unwrap();
        budgets.set_striped(true);
        budgets.check_past_stripe(1);
        let last = std::iter::from_fn(|| budgets.spend_from_stripe(1)).last().unwrap();
        budgets.set_striped(false);
        let remaining = || budgets.run(None, Op::look(0)).verdict.remaining();
        let before = remaining();
        budgets.run(None, Op::Undo(last.receipt));
        assert_eq!(remaining(), before + 1);
    }
}
