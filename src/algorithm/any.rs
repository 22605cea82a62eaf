//! A rule whose type is chosen at run time.

#[cfg(feature = "calendar")]
use super::CalendarWindow;
use super::rule::{Charged, Pack, Packed, Rule, Tag, Tokens, Word};
use super::{Bucket, InFlight, Ramp, TwoWindows};
use crate::time::Nanos;

/// Runs `$body` with `$rule` bound to whichever rule `$any` holds.
macro_rules! with_rule {
    ($any:expr, $rule:ident => $body:expr) => {
        match $any {
            AnyRule::Bucket($rule) => $body,
            AnyRule::TwoWindows($rule) => $body,
            AnyRule::Ramp($rule) => $body,
            AnyRule::InFlight($rule) => $body,
            AnyRule::Unlimited($rule) => $body,
            #[cfg(feature = "calendar")]
            AnyRule::Calendar($rule) => $body,
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AnyRule {
    Bucket(Bucket),
    TwoWindows(TwoWindows),
    Ramp(Ramp),
    InFlight(InFlight),
    Unlimited(Unlimited),
    #[cfg(feature = "calendar")]
    Calendar(CalendarWindow),
}

impl Pack for AnyRule {
    #[inline]
    fn pack(&self) -> Packed {
        with_rule!(self, rule => rule.pack())
    }

    #[inline(always)]
    fn unpack(parts: Packed) -> Option<Self> {
        macro_rules! try_each {
            ($($variant:ident),*) => {$(
                if let Some(rule) = Pack::unpack(parts) {
                    return Some(Self::$variant(rule));
                }
            )*};
        }
        try_each!(Bucket, TwoWindows, Ramp, InFlight, Unlimited);
        #[cfg(feature = "calendar")]
        try_each!(Calendar);
        None
    }
}

/// Forwards each listed method of [`Rule`] to the rule in use.
macro_rules! forward {
    ($(fn $method:ident($($name:ident: $type:ty),*) -> $output:ty;)*) => {
        impl Rule for AnyRule {$(
            #[inline]
            fn $method(&self, $($name: $type),*) -> $output {
                with_rule!(self, rule => rule.$method($($name),*))
            }
        )*}
    };
}

forward! {
    fn gives_permits() -> bool;
    fn limit() -> u64;
    fn max_cost() -> u64;
    fn take(word: Word, now: Nanos, cost: u64) -> Option<Word>;
    fn ready_at(word: Word, now: Nanos, cost: u64) -> Option<Nanos>;
    fn reserve(word: Word, now: Nanos, due: Nanos, cost: u64) -> Option<Word>;
    fn has_room(word: Word, now: Nanos, cost: u64) -> bool;
    fn charge(word: Word, now: Nanos, cost: u64) -> Word;
    fn refund(word: Word, now: Nanos, cost: u64, charged: Option<Charged>) -> Word;
    fn spent(word: Word, now: Nanos) -> Tokens;
    fn with_spent(spent: Tokens, now: Nanos) -> Word;
    fn remaining(word: Word, now: Nanos) -> u64;
    fn is_overdrawn(word: Word, now: Nanos) -> bool;
    fn debt_ends_at(word: Word) -> Nanos;
    fn full_at(word: Word) -> Nanos;
    fn idle_at(word: Word) -> Nanos;
    fn is_idle(word: Word, now: Nanos) -> bool;
}

/// Admits everything and never changes a word, so no key is tracked for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Unlimited;

impl Rule for Unlimited {
    const TIMED: bool = false;

    fn limit(&self) -> u64 {
        u64::MAX
    }

    fn take(&self, word: Word, _now: Nanos, _cost: u64) -> Option<Word> {
        Some(word)
    }

    fn ready_at(&self, _word: Word, now: Nanos, _cost: u64) -> Option<Nanos> {
        Some(now)
    }

    fn charge(&self, word: Word, _now: Nanos, _cost: u64) -> Word {
        word
    }

    fn refund(&self, word: Word, _now: Nanos, _cost: u64, _charged: Option<Charged>) -> Word {
        word
    }

    fn spent(&self, _word: Word, _now: Nanos) -> Tokens {
        0
    }

    fn with_spent(&self, _spent: Tokens, _now: Nanos) -> Word {
        0
    }

    fn debt_ends_at(&self, _word: Word) -> Nanos {
        0
    }

    fn full_at(&self, _word: Word) -> Nanos {
        0
    }
}

impl Pack for Unlimited {
    fn pack(&self) -> Packed {
        [Tag::Unlimited.with([]), 0, 0, 0, 0, 0, 0]
    }

    #[inline(always)]
    fn unpack(parts: Packed) -> Option<Self> {
        Tag::Unlimited.open(parts[0]).map(|[]| Self)
    }
}
