//! The algorithms, as pure functions from (word, now, cost) to a new word or a refusal.
//!
//! A [`Rule`] is an algorithm with its numbers worked out. An [`Op`] is a verb, written once over
//! any rule. Nothing here knows of atomics, clocks or keys.

mod any;
mod bucket;
mod in_flight;
mod log;
mod op;
mod settings;
mod sliding_window;
mod supply;
#[cfg(test)]
mod tests;
mod verdict;
mod warm_up;

pub(crate) use any::{AnyRule, Unlimited};
pub(crate) use bucket::Bucket;
pub(crate) use in_flight::InFlight;
pub(crate) use log::{Log, LogRule};
pub(crate) use op::{Op, Receipt, Step};
pub(crate) use settings::Family;
#[cfg(any(feature = "redis", feature = "rules", feature = "tower"))]
pub(crate) use settings::Kind;
pub use settings::{
    Algorithm, Concurrency, FixedWindow, Gcra, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket,
    WarmUp,
};
pub(crate) use sliding_window::TwoWindows;
pub use verdict::Reason;
pub(crate) use verdict::{DEGRADED, Figures, Verdict};
pub(crate) use warm_up::Ramp;

use crate::time::Nanos;

/// All that is remembered of one budget. The top bit belongs to storage, and is zero here.
pub(crate) type Word = u64;
pub(crate) const WORD_BITS: u32 = 63;
pub(crate) const MAX_WORD: Word = (1 << WORD_BITS) - 1;

/// Tokens in fixed point with 64 fraction bits: the currency that all rules share.
pub(crate) type Tokens = u128;

pub(crate) fn tokens(whole: u64) -> Tokens {
    Tokens::from(whole) << 64
}

pub(crate) fn round_up(tokens: Tokens) -> u64 {
    crate::time::saturate(tokens.div_ceil(1 << 64))
}

/// A rule as plain integers, to be kept in atomics. The low byte of the first names its type.
pub(crate) type Packed = [u64; 6];

/// A packed rule, and then its quota's count and period.
pub(crate) type Params = [u64; 8];

pub(crate) trait Pack: Sized {
    fn pack(&self) -> Packed;

    /// `None` for another type's rule.
    fn unpack(parts: Packed) -> Option<Self>;
}

/// One algorithm's arithmetic. `now` is never far past the horizon, and may be older than the word.
pub(crate) trait Rule: Pack + Copy + Into<AnyRule> {
    /// Whether `now` matters. If not, the clock is not read.
    const TIMED: bool = true;

    /// The most that can pass at once.
    fn limit(&self) -> u64;

    /// The largest cost that waiting can get through.
    fn max_cost(&self) -> u64 {
        self.limit()
    }

    /// The word after spending `cost`, if it fits at `now`.
    fn take(&self, word: Word, now: Nanos, cost: u64) -> Option<Word>;

    /// The first instant from `now` on at which `take` succeeds, if one can be named.
    fn ready_at(&self, word: Word, now: Nanos, cost: u64) -> Option<Nanos>;

    /// Whether `cost` may wait its turn.
    fn has_room(&self, _word: Word, _now: Nanos, _cost: u64) -> bool {
        true
    }

    /// Spends `cost` whether it fits or not.
    fn charge(&self, word: Word, now: Nanos, cost: u64) -> Word;

    /// Gives back what was spent at `charged_at`, unless that would credit a later window.
    fn refund(&self, word: Word, now: Nanos, cost: u64, charged_at: Nanos) -> Word;

    /// What has not come back by `now`. More than the limit is debt.
    fn spent(&self, word: Word, now: Nanos) -> Tokens;

    fn with_spent(&self, spent: Tokens, now: Nanos) -> Word;

    fn remaining(&self, word: Word, now: Nanos) -> u64 {
        self.limit().saturating_sub(round_up(self.spent(word, now)))
    }

    /// Whether the word is in debt, as one from a later reading than `now` can seem to be.
    #[inline]
    fn is_overdrawn(&self, word: Word, now: Nanos) -> bool {
        self.spent(word, now) > tokens(self.limit())
    }

    /// When the whole limit is available again.
    fn full_at(&self, word: Word) -> Nanos;

    /// When the word comes to mean the same as that of a key never seen.
    fn idle_at(&self, word: Word) -> Nanos {
        self.full_at(word)
    }

    #[inline]
    fn is_idle(&self, word: Word, now: Nanos) -> bool {
        self.spent(word, now) == 0
    }

    /// Carries a word of the `old` rule over to this one. What was spent stays spent, but the change
    /// itself makes no debt, and leaves no more old debt than one new burst.
    fn convert(&self, old: &AnyRule, word: Word, now: Nanos) -> Word {
        self.with_spent(carried_over(self, old, word, now), now)
    }
}

fn carried_over(new: &impl Rule, old: &AnyRule, word: Word, now: Nanos) -> Tokens {
    let spent = old.spent(word, now);
    let burst = tokens(new.max_cost());
    let debt = spent.saturating_sub(tokens(old.max_cost())).min(burst);
    spent.min(burst.saturating_add(debt))
}
