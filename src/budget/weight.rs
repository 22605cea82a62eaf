//! How much would be lost by forgetting a key, under each kind of rule.

use super::logs::Logs;
use crate::algorithm::{Log, LogRule, Rule, Tokens, Word, tokens};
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

/// Decides which keys may be evicted. The caller holds the lock of their shard.
pub(super) trait EvictionPolicy {
    fn weigh(&self, word: Word, now: Nanos) -> Weight;

    fn idle_at(&self, word: Word) -> Nanos;

    /// Runs `remove`, and frees what the word stands for, unless it has become heavier than `weight`.
    fn evict(
        &self,
        _word: Word,
        _weight: Weight,
        _now: Nanos,
        remove: impl FnOnce() -> bool,
    ) -> bool {
        remove()
    }
}

impl<R: Rule> EvictionPolicy for R {
    #[inline(always)]
    fn weigh(&self, word: Word, now: Nanos) -> Weight {
        if self.is_idle(word, now) {
            Weight::IDLE
        } else if self.gives_permits() {
            Weight::HOLDS_PERMITS
        } else if self.remaining(word, now) == 0 {
            Weight::OUT_OF_BUDGET.by_tokens(self.spent(word, now))
        } else {
            Weight::LIGHT.by_tokens(self.spent(word, now))
        }
    }

    fn idle_at(&self, word: Word) -> Nanos {
        Rule::idle_at(self, word)
    }
}

pub(super) struct LogPolicy<'a>(pub(super) LogRule, pub(super) &'a Logs);

impl LogPolicy<'_> {
    fn weigh_log(&self, log: &Log, now: Nanos) -> Weight {
        match log.spent(self.0, now) {
            0 => Weight::IDLE,
            spent if spent < self.0.limit => Weight::LIGHT.by_tokens(tokens(spent)),
            _ => Weight::OUT_OF_BUDGET.by_time(log.full_at(self.0)),
        }
    }
}

impl EvictionPolicy for LogPolicy<'_> {
    fn weigh(&self, index: Word, now: Nanos) -> Weight {
        self.weigh_log(&self.1.lock(index), now)
    }

    fn idle_at(&self, index: Word) -> Nanos {
        self.1.lock(index).full_at(self.0)
    }

    fn evict(
        &self,
        index: Word,
        weight: Weight,
        now: Nanos,
        remove: impl FnOnce() -> bool,
    ) -> bool {
        let log = self.1.lock(index);
        let is_removed = self.weigh_log(&log, now) <= weight && remove();
        if is_removed {
            self.1.remove_locked(index, log);
        }
        is_removed
    }
}
