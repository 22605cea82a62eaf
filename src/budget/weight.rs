//! How much would be lost by forgetting a key, under each kind of rule.

use std::ops::RangeInclusive;

use super::logs::Logs;
use crate::algorithm::{AnyRule, Bucket, Log, LogRule, Rule, Tokens, Word, tokens};
use crate::time::Nanos;

/// How much would be lost by forgetting a key: a class, and an amount within it. It is one integer
/// so that the lightest can be picked with no branch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Weight(u64);

impl Weight {
    pub(super) const IDLE: Self = Self(0);
    pub(super) const LIGHT: Self = Self(1 << 61);
    pub(super) const OUT_OF_BUDGET: Self = Self(2 << 61);
    pub(super) const BLOCKED: Self = Self(3 << 61);
    pub(super) const HOLDS_PERMITS: Self = Self(4 << 61);

    #[inline(always)]
    fn by(self, amount: u128) -> Self {
        Self(self.0 | amount.min((1 << 61) - 1) as u64)
    }

    #[inline(always)]
    fn by_tokens(self, spent: Tokens) -> Self {
        self.by(spent >> 48)
    }

    pub(super) fn by_time(self, until: Nanos) -> Self {
        self.by((until / 8).into())
    }
}

/// Decides which keys may be evicted, at one instant. The caller holds the lock of their shard.
pub(super) trait EvictionPolicy {
    fn now(&self) -> Nanos;

    fn weigh(&self, word: Word) -> Weight;

    fn idle_at(&self, word: Word) -> Nanos;

    /// Runs `remove`, and frees what the word stands for, unless it has become heavier than `weight`.
    #[inline(always)]
    fn evict(&self, _word: Word, _weight: Weight, remove: impl FnOnce() -> bool) -> bool {
        remove()
    }
}

pub(super) struct RulePolicy(pub(super) AnyRule, pub(super) Nanos);

impl EvictionPolicy for RulePolicy {
    fn now(&self) -> Nanos {
        self.1
    }

    #[inline]
    fn weigh(&self, word: Word) -> Weight {
        let &Self(ref rule, now) = self;
        if rule.is_idle(word, now) {
            Weight::IDLE
        } else if rule.gives_permits() {
            Weight::HOLDS_PERMITS
        } else if rule.remaining(word, now) == 0 {
            Weight::OUT_OF_BUDGET.by_tokens(rule.spent(word, now))
        } else {
            Weight::LIGHT.by_tokens(rule.spent(word, now))
        }
    }

    fn idle_at(&self, word: Word) -> Nanos {
        self.0.idle_at(word)
    }
}

/// A bucket's words are in the order of their weights, so each takes two comparisons.
pub(super) struct BucketPolicy {
    rule: Bucket,
    now: Nanos,
    /// The words that have spent something, and have a token left.
    light: RangeInclusive<Word>,
}

impl BucketPolicy {
    #[inline(always)]
    pub(super) fn new(rule: Bucket, now: Nanos) -> Self {
        Self { rule, now, light: rule.partly_spent(now) }
    }
}

impl EvictionPolicy for BucketPolicy {
    fn now(&self) -> Nanos {
        self.now
    }

    #[inline(always)]
    fn weigh(&self, word: Word) -> Weight {
        let class = if word > *self.light.end() { Weight::OUT_OF_BUDGET } else { Weight::LIGHT };
        word.checked_sub(*self.light.start()).map_or(Weight::IDLE, |spent| class.by(spent.into()))
    }

    #[inline(always)]
    fn idle_at(&self, word: Word) -> Nanos {
        self.rule.idle_at(word)
    }
}

pub(super) struct LogPolicy<'a> {
    pub(super) rule: LogRule,
    pub(super) logs: &'a Logs,
    pub(super) now: Nanos,
}

impl LogPolicy<'_> {
    fn weigh_log(&self, log: &Log) -> Weight {
        match log.spent(self.rule, self.now) {
            0 => Weight::IDLE,
            spent if spent < self.rule.limit => Weight::LIGHT.by_tokens(tokens(spent)),
            _ => Weight::OUT_OF_BUDGET.by_time(log.full_at(self.rule)),
        }
    }
}

impl EvictionPolicy for LogPolicy<'_> {
    fn now(&self) -> Nanos {
        self.now
    }

    fn weigh(&self, index: Word) -> Weight {
        self.weigh_log(&self.logs.lock(index))
    }

    fn idle_at(&self, index: Word) -> Nanos {
        self.logs.lock(index).full_at(self.rule)
    }

    fn evict(&self, index: Word, weight: Weight, remove: impl FnOnce() -> bool) -> bool {
        let log = self.logs.lock(index);
        let is_removed = self.weigh_log(&log) <= weight && remove();
        if is_removed {
            self.logs.remove_locked(index, log);
        }
        is_removed
    }
}
