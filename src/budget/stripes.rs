//! Tokens that are taken from a direct bucket in batches, and kept apart for each thread.
//!
//! Spending one reads no clock and writes no shared cache line. Whatever needs the exact budget, a
//! refusal above all, first calls every stripe's tokens back.

use std::cell::Cell;

use crossbeam_utils::CachePadded;

use super::budgets::Budgets;
use super::params::Version;
use crate::algorithm::{Bucket, Figures, Op, Outcome, Pack, Params, Receipt, Rule, Verdict};
use crate::sync::{
    Acquire, AtomicU64, AtomicUsize, MODEL, Mutex, Relaxed, Release, lock, try_lock,
};
use crate::time::{Nanos, SECOND, saturate};

const MAX_STRIPES: usize = 128;
const MAX_BATCH: u64 = 1_024;
/// A batch is no more than the quota gives in this time.
const BATCH_TIME: Nanos = SECOND / 10_000;
/// All the stripes together hold no more than this part of the burst.
const PARTS_OF_BURST: u64 = if MODEL { 2 } else { 16 };
/// No word, so it marks the receipt of a token from a stripe.
const FROM_STRIPE: u64 = u64::MAX;

// Which stripe the thread uses. Zero until it first takes a batch.
#[cfg(not(tickgate_loom))]
thread_local!(static CHOICE: Cell<usize> = const { Cell::new(0) });
#[cfg(tickgate_loom)]
loom::thread_local!(static CHOICE: Cell<usize> = Cell::new(0));

pub(super) struct Stripes {
    /// A power of two of them.
    each: Box<[CachePadded<Stripe>]>,
    /// The most that one stripe holds. Relaxed: written under every lock, and used under one.
    batch: AtomicU64,
    /// Odd from before a batch is taken until all are called back.
    epoch: AtomicU64,
    /// Relaxed: any number will do.
    last_choice: AtomicUsize,
}

/// Its atomics are Relaxed. `tokens` publishes nothing, and the rest only describe the latest batch.
#[derive(Default)]
struct Stripe {
    tokens: AtomicU64,
    limit: AtomicU64,
    remaining: AtomicU64,
    reset_after: AtomicU64,
    version: AtomicU64,
    word: AtomicU64,
    taken_at: AtomicU64,
    /// Held while tokens are on their way between the bucket and the stripe.
    moving: Mutex<()>,
}

impl Default for Stripes {
    fn default() -> Self {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let count = if MODEL { 2 } else { (2 * cores()).next_power_of_two().min(MAX_STRIPES) };
        Self {
            each: (0..count).map(|_| CachePadded::default()).collect(),
            batch: AtomicU64::new(0),
            epoch: AtomicU64::new(0),
            last_choice: AtomicUsize::new(0),
        }
    }
}

impl Stripes {
    #[inline(always)]
    fn own(&self) -> Option<&Stripe> {
        self.each.get(CHOICE.with(Cell::get) & self.each.len().wrapping_sub(1)).map(|it| &**it)
    }

    fn choose_another(&self) {
        CHOICE.with(|choice| choice.set(self.last_choice.fetch_add(1, Relaxed).wrapping_add(1)));
    }

    /// `None` if a stripe may hold tokens. If it is the same before and after a word is loaded,
    /// that word was the whole budget.
    fn calm(&self) -> Option<u64> {
        // Acquire: pairs with the Release in `recall`, and shows the tokens that came back.
        Some(self.epoch.load(Acquire)).filter(|epoch| epoch % 2 == 0)
    }

    /// Zero for any rule but a bucket that refills evenly, whose bound a late token would break.
    fn batch_for(&self, params: &Params) -> u64 {
        let bucket = <Bucket>::unpack(params.rule);
        let even = bucket.filter(|it| params.wall_offset.is_none() && it.limit() == it.max_cost());
        let share = even.map_or(0, |it| it.limit()) / PARTS_OF_BURST / self.each.len() as u64;
        let supply = u128::from(params.count) * u128::from(BATCH_TIME) / u128::from(params.period);
        share.min(if MODEL { MAX_BATCH } else { saturate(supply).min(MAX_BATCH) })
    }
}

impl Stripe {
    #[inline(always)]
    fn receipt(&self, cost: u64) -> Receipt {
        let (after, version) = (self.word.load(Relaxed), self.version.load(Relaxed));
        let due = self.taken_at.load(Relaxed);
        Receipt { before: FROM_STRIPE, after, version, cost, due, was_blocked_until: 0 }
    }

    /// The answer for `cost`, which has left the stripe with `tokens`.
    #[inline(always)]
    fn outcome(&self, cost: u64, tokens: u64) -> Outcome {
        let figures = Figures {
            limit: self.limit.load(Relaxed),
            remaining: self.remaining.load(Relaxed) + tokens,
            reset_after: self.reset_after.load(Relaxed),
            retry_after: Some(BATCH_TIME),
        };
        let receipt = self.receipt(cost);
        Outcome { verdict: Verdict::of(figures, None), receipt, now: receipt.due }
    }
}

/// What `op` comes to if its receipt is from a stripe, and so has no word to go back to. Such a
/// receipt can outlive striping.
pub(super) fn for_any_receipt(op: Op) -> Op {
    match op {
        Op::Undo(of) if of.before == FROM_STRIPE => Op::Refund { cost: of.cost, of: Some(of) },
        Op::Redate(of, _) if of.before == FROM_STRIPE => Op::look(0),
        op => op,
    }
}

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
            CHOICE.with(|choice| choice.set(0));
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
            .or_else(|| self.check_loaded(self.load_bucket(None)?, cost).filter(stands))
            .unwrap_or_else(|| self.run(None, Op::check(cost)))
    }

    /// Takes `cost` and fills the stripe, if the bucket has plenty.
    #[inline(always)]
    fn take_batch(&self, stripes: &Stripes, cost: u64) -> Option<Outcome> {
        let (batch, loaded) = (stripes.batch.load(Relaxed), self.load_bucket(None)?);
        let plenty = batch * stripes.each.len() as u64;
        let now = (1..=batch).contains(&cost).then(|| self.clock.now())?;
        loaded.fits(cost + plenty, now).then_some(())?;
        if CHOICE.with(Cell::get) == 0 {
            stripes.choose_another();
        }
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
