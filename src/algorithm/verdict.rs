//! A decision, with what it was made from. Its figures are worked out only when asked for.

use std::fmt;

use super::any::AnyRule;
use super::bucket::Bucket;
use super::rule::{Pack, Packed, Rule, Word};
use crate::time::Nanos;

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u64)] // See `Verdict`.
pub enum Reason {
    /// The budget is spent for now.
    RateExceeded,
    /// The cost is more than the limit could ever admit.
    CostTooLarge,
    /// A [`LeakyBucket`](crate::LeakyBucket) has no room for the request to wait.
    QueueFull,
    /// The key is new, `max_keys` are tracked, and none of them may be forgotten.
    TableFull,
    /// All the permits of a [`Concurrency`](crate::Concurrency) limit are held.
    TooManyInFlight,
    /// A [`Concurrency`](crate::Concurrency) limit was asked in a way that returns no permit.
    NeedsPermit,
    /// Redis did not answer, and the shared limit is set to refuse then.
    Unavailable,
    /// The request lacks the limit's key, and the rules file says to refuse it then.
    MissingKey,
    /// The key is blocked for a time, by `block_for` or a lockout.
    Blocked,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RateExceeded => "rate limit exceeded",
            Self::CostTooLarge => "the cost is more than the limit can ever admit",
            Self::Blocked => "blocked for now",
            Self::MissingKey => "the request lacks the limit's key",
            Self::QueueFull => "the queue is full",
            Self::Unavailable => "the shared limit's store is unavailable",
            Self::TableFull => {
                "the limiter is tracking `max_keys` keys and has no room for another"
            }
            Self::TooManyInFlight => "too much work in flight",
            Self::NeedsPermit => {
                "a concurrency limit gives permits: use `try_permit` or `acquire_permit`"
            }
        })
    }
}

/// A decision, of which the public answers are views.
///
/// It is all whole words, with no padding and no variants. The compiler can then keep it in
/// registers and drop what the caller never reads, where anything else gets copied through memory.
#[derive(Clone, Copy)]
pub(crate) struct Verdict {
    /// The rule that decided, or else `Figures`.
    pub(crate) rule: Packed,
    /// As the decision left it. Beside `Figures`, it is what remains when the request goes.
    pub(crate) word: Word,
    pub(crate) now: Nanos,
    pub(crate) cost: u64,
    pub(crate) refusal: Option<Reason>,
    /// Empty for a limiter with no name.
    pub(crate) name: &'static str,
}

enum Basis {
    Rule(AnyRule),
    Figures(Figures),
}

/// No rule's tag.
const FIGURES: u64 = 0xff;
/// Beside the tag, in a bit that no rule uses.
pub(crate) const DEGRADED: u64 = 1 << 63;

/// An answer that is already worked out.
#[derive(Clone, Copy)]
pub(crate) struct Figures {
    pub(crate) limit: u64,
    pub(crate) remaining: u64,
    pub(crate) reset_after: Nanos,
    pub(crate) retry_after: Option<Nanos>,
}

impl Verdict {
    pub(crate) const UNLIMITED: Self = Self::of(
        Figures { limit: u64::MAX, remaining: u64::MAX, reset_after: 0, retry_after: None },
        None,
    );

    #[inline(always)]
    pub(crate) const fn of(figures: Figures, refusal: Option<Reason>) -> Self {
        let Figures { limit, remaining, reset_after, retry_after } = figures;
        let (can_retry, wait) = if let Some(wait) = retry_after { (1, wait) } else { (0, 0) };
        let rule = [FIGURES, limit, remaining, reset_after, can_retry, wait, 0];
        Self { rule, word: 0, now: 0, cost: 0, refusal, name: "" }
    }

    /// Marks an answer that was worked out here because Redis did not give one.
    #[cfg(feature = "redis")]
    pub(crate) fn degraded(mut self) -> Self {
        self.rule[0] |= DEGRADED;
        self
    }

    #[inline(always)]
    fn basis(&self) -> Basis {
        let [_, limit, remaining, reset_after, can_retry, wait, _] = self.rule;
        let figures = Figures {
            limit,
            remaining,
            reset_after,
            retry_after: (can_retry != 0).then_some(wait),
        };
        AnyRule::unpack(self.rule).map_or(Basis::Figures(figures), Basis::Rule)
    }

    /// A refusal that has nothing to do with what was spent.
    pub(crate) const fn refused(reason: Reason, limit: u64, retry_after: Option<Nanos>) -> Self {
        let reset_after = if let Some(wait) = retry_after { wait } else { 0 };
        Self::of(Figures { limit, remaining: 0, reset_after, retry_after }, Some(reason))
    }

    #[inline]
    pub(crate) fn limit(&self) -> u64 {
        match self.basis() {
            Basis::Rule(rule) => rule.limit(),
            Basis::Figures(figures) => figures.limit,
        }
    }

    /// The largest cost that waiting can get through.
    #[cfg(feature = "tokio")]
    pub(crate) fn max_cost(&self) -> u64 {
        match self.basis() {
            Basis::Rule(rule) => rule.max_cost(),
            Basis::Figures(figures) => figures.limit,
        }
    }

    // A bucket's figures are inlined, so that the compiler can drop those that nobody reads.

    #[inline(always)]
    pub(crate) fn remaining(&self) -> u64 {
        match <Bucket>::unpack(self.rule) {
            Some(rule) => rule.remaining(self.word, self.now),
            None => self.any_remaining(),
        }
    }

    #[inline(always)]
    pub(crate) fn reset_after(&self) -> Nanos {
        match <Bucket>::unpack(self.rule) {
            Some(rule) => rule.full_at(self.word).saturating_sub(self.now),
            None => self.any_reset_after(),
        }
    }

    fn any_remaining(self) -> u64 {
        match self.basis() {
            Basis::Rule(rule) => rule.remaining(self.word, self.now),
            Basis::Figures(figures) => figures.remaining,
        }
    }

    fn any_reset_after(self) -> Nanos {
        match self.basis() {
            Basis::Rule(rule) => rule.full_at(self.word).saturating_sub(self.now),
            Basis::Figures(figures) => figures.reset_after,
        }
    }

    #[inline]
    pub(crate) fn retry_after(&self) -> Option<Nanos> {
        match self.basis() {
            Basis::Rule(rule) => Some(rule.ready_at(self.word, self.now, self.cost)? - self.now),
            Basis::Figures(figures) => figures.retry_after,
        }
    }
}
