//! A limit on work in flight. The word is the number of permits held; time plays no part.

use super::rule::{Charged, MAX_WORD, Pack, Packed, Rule, Tag, Tokens, Word, round_up, tokens};
use crate::time::Nanos;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct InFlight {
    limit: u64,
}

impl InFlight {
    pub(super) fn new(limit: u64) -> Self {
        Self { limit }
    }
}

impl Rule for InFlight {
    const TIMED: bool = false;

    #[inline]
    fn gives_permits(&self) -> bool {
        true
    }

    #[inline]
    fn limit(&self) -> u64 {
        self.limit
    }

    #[inline(always)]
    fn take(&self, held: Word, _now: Nanos, cost: u64) -> Option<Word> {
        held.checked_add(cost).filter(|&held| held <= self.limit.min(MAX_WORD))
    }

    fn ready_at(&self, held: Word, now: Nanos, cost: u64) -> Option<Nanos> {
        self.take(held, now, cost).map(|_| now)
    }

    fn charge(&self, held: Word, _now: Nanos, cost: u64) -> Word {
        held.saturating_add(cost).min(MAX_WORD)
    }

    #[inline(always)]
    fn refund(&self, held: Word, _now: Nanos, cost: u64, _charged: Option<Charged>) -> Word {
        held.saturating_sub(cost)
    }

    fn spent(&self, held: Word, _now: Nanos) -> Tokens {
        tokens(held)
    }

    fn with_spent(&self, spent: Tokens, _now: Nanos) -> Word {
        round_up(spent).min(MAX_WORD)
    }

    #[inline]
    fn remaining(&self, held: Word, _now: Nanos) -> u64 {
        if self.limit == u64::MAX { u64::MAX } else { self.limit.saturating_sub(held) }
    }

    fn full_at(&self, _held: Word) -> Nanos {
        0
    }

    fn debt_ends_at(&self, _held: Word) -> Nanos {
        0
    }
}

impl Pack for InFlight {
    fn pack(&self) -> Packed {
        [Tag::InFlight.with([]), 0, self.limit, 0, 0, 0, 0]
    }

    #[inline(always)]
    fn unpack(parts: Packed) -> Option<Self> {
        Tag::InFlight.open(parts[0]).map(|[]| Self { limit: parts[2] })
    }
}
