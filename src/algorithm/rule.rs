//! What every algorithm whose state is one word can do.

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

/// A rule as plain integers, to be kept in atomics. The low byte of the first names its type, and
/// the second is the instant that it counts from.
pub(crate) type Packed = [u64; 7];

/// Names the type of a packed rule.
#[derive(Clone, Copy)]
pub(super) enum Tag {
    Bucket,
    TwoWindows,
    Ramp,
    InFlight,
    Unlimited,
    Log,
    #[cfg(feature = "calendar")]
    Calendar,
}

impl Tag {
    /// The first integer of a packed rule: the tag, then the rule's one-byte fields.
    #[inline(always)]
    pub(super) fn with<const N: usize>(self, fields: [u8; N]) -> u64 {
        let (mut head, mut nth) = (self as u64, 0);
        // A plain loop, since it must vanish from the fast path.
        while nth < N {
            head |= u64::from(fields[nth]) << (8 * (nth + 1));
            nth += 1;
        }
        head
    }

    #[inline(always)]
    pub(super) fn open<const N: usize>(self, head: u64) -> Option<[u8; N]> {
        let (mut fields, mut nth) = ([0; N], 0);
        while nth < N {
            fields[nth] = (head >> (8 * (nth + 1))) as u8;
            nth += 1;
        }
        if head as u8 == self as u8 { Some(fields) } else { None }
    }
}

/// The charge that a late refund is for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Charged {
    pub(crate) at: Nanos,
    /// When the budget, as that charge left it, was to be full. Time has given back the rest.
    pub(crate) full_at: Nanos,
    /// The word that it left, if that is of the rule in force.
    pub(crate) word: Option<Word>,
}

pub(crate) trait Pack: Sized {
    fn pack(&self) -> Packed;

    /// `None` for another type's rule.
    fn unpack(parts: Packed) -> Option<Self>;
}

/// One algorithm's arithmetic. `now` is a clock's reading, and may be older than the word.
pub(crate) trait Rule: Pack + Copy {
    /// Whether `now` matters. If not, the clock is not read.
    const TIMED: bool = true;

    /// Whether what is spent comes back by a release, and not with time.
    fn gives_permits(&self) -> bool {
        false
    }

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

    /// The word after a request that came at `now` has reserved `cost` for its turn at `due`.
    fn reserve(&self, word: Word, _now: Nanos, due: Nanos, cost: u64) -> Option<Word> {
        self.take(word, due, cost)
    }

    /// Whether `cost` may wait its turn.
    fn has_room(&self, _word: Word, _now: Nanos, _cost: u64) -> bool {
        true
    }

    /// Spends `cost` whether it fits or not.
    fn charge(&self, word: Word, now: Nanos, cost: u64) -> Word;

    /// Gives `cost` back. If the charge is known, it leaves out what time has already given back.
    fn refund(&self, word: Word, now: Nanos, cost: u64, charged: Option<Charged>) -> Word;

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

    /// When no more than `max_cost` is spent.
    fn debt_ends_at(&self, word: Word) -> Nanos;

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
}
