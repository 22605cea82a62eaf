//! Tokens that are taken from a direct bucket in batches, and kept apart for each thread.

use std::cell::Cell;

use crossbeam_utils::CachePadded;

use crate::algorithm::{Bucket, Figures, Op, Outcome, Pack, Params, Receipt, Rule, Verdict};
use crate::sync::{Acquire, AtomicU64, AtomicUsize, MODEL, Mutex, Relaxed};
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
    pub(super) each: Box<[CachePadded<Stripe>]>,
    /// The most that one stripe holds. Relaxed: written under every lock, and used under one.
    pub(super) batch: AtomicU64,
    /// Odd from before a batch is taken until all are called back.
    pub(super) epoch: AtomicU64,
    /// Relaxed: any number will do.
    last_choice: AtomicUsize,
}

/// Its atomics are Relaxed. `tokens` publishes nothing, and the rest only describe the latest batch.
#[derive(Default)]
pub(super) struct Stripe {
    pub(super) tokens: AtomicU64,
    pub(super) limit: AtomicU64,
    pub(super) remaining: AtomicU64,
    pub(super) reset_after: AtomicU64,
    pub(super) version: AtomicU64,
    pub(super) word: AtomicU64,
    pub(super) taken_at: AtomicU64,
    /// Held while tokens are on their way between the bucket and the stripe.
    pub(super) moving: Mutex<()>,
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
    pub(super) fn own(&self) -> Option<&Stripe> {
        self.each.get(CHOICE.with(Cell::get) & self.each.len().wrapping_sub(1)).map(|it| &**it)
    }

    /// Gives the thread the next stripe in turn, unless it has one.
    #[inline]
    pub(super) fn choose_one(&self) {
        if CHOICE.with(Cell::get) == 0 {
            CHOICE
                .with(|choice| choice.set(self.last_choice.fetch_add(1, Relaxed).wrapping_add(1)));
        }
    }

    /// For a thread that has met another in its stripe.
    #[inline(always)]
    pub(super) fn forget_choice() {
        CHOICE.with(|choice| choice.set(0));
    }

    /// `None` if a stripe may hold tokens. If it is the same before and after a word is loaded,
    /// that word was the whole budget.
    pub(super) fn calm(&self) -> Option<u64> {
        // Acquire: pairs with the Release in `recall`, and shows the tokens that came back.
        Some(self.epoch.load(Acquire)).filter(|epoch| epoch % 2 == 0)
    }

    /// Zero for any rule but a bucket that refills evenly, whose bound a late token would break.
    pub(super) fn batch_for(&self, params: &Params) -> u64 {
        let bucket = <Bucket>::unpack(params.rule);
        let even = bucket.filter(|it| params.wall_offset.is_none() && it.limit() == it.max_cost());
        let share = even.map_or(0, |it| it.limit()) / PARTS_OF_BURST / self.each.len() as u64;
        let supply = u128::from(params.count) * u128::from(BATCH_TIME) / u128::from(params.period);
        share.min(if MODEL { MAX_BATCH } else { saturate(supply).min(MAX_BATCH) })
    }
}

impl Stripe {
    #[inline(always)]
    pub(super) fn receipt(&self, cost: u64) -> Receipt {
        let (after, version) = (self.word.load(Relaxed), self.version.load(Relaxed));
        let due = self.taken_at.load(Relaxed);
        Receipt { before: FROM_STRIPE, after, version, cost, due, was_blocked_until: 0 }
    }

    /// The answer for `cost`, which has left the stripe with `tokens`.
    #[inline(always)]
    pub(super) fn outcome(&self, cost: u64, tokens: u64) -> Outcome {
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
