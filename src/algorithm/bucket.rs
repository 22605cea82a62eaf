//! GCRA, the token bucket, the leaky bucket and the fixed window: one decision over different supplies.
//!
//! The word is the point that the supply must reach to pay off all that was spent.

use std::ops::RangeInclusive;

#[cfg(feature = "calendar")]
use super::calendar::Calendar;
use super::rule::{Charged, MAX_WORD, Pack, Packed, Rule, Tag, Tokens, WORD_BITS, Word, tokens};
use super::supply::{Steady, Supply};
use crate::quota::Quota;
use crate::raw::cold;
use crate::time::{Nanos, saturate};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bucket<S = Steady> {
    supply: S,
    /// A token is `1 << fraction` units.
    fraction: u8,
    /// The units that may be outstanding without a wait.
    gate: u64,
    /// The tokens that the bucket holds: more than the gate only for a queue.
    depth: u64,
    /// Whether waiting, too, must fit in the depth.
    is_queue: bool,
}

impl Bucket {
    pub(super) fn continuous(quota: Quota, origin: Nanos) -> Self {
        let (supply, fraction) =
            Steady::continuous(quota, WORD_BITS, origin).expect("every quota fits in a word");
        let depth = quota.burst();
        Self { supply, fraction, gate: depth << fraction, depth, is_queue: false }
    }

    pub(super) fn queue(quota: Quota, at_once: u64, origin: Nanos) -> Self {
        let bucket = Self::continuous(quota, origin);
        Self { gate: bucket.units(at_once.min(bucket.depth)), is_queue: true, ..bucket }
    }

    /// The rule, as far as a check needs it. A queue's depth is missing.
    #[inline(always)]
    pub(crate) fn from_hot_parts(supply: Steady, fraction: u8, slack: u64) -> Self {
        let gate = slack.wrapping_add(1u64.wrapping_shl(fraction.into()));
        Self { supply, fraction, gate, depth: gate.wrapping_shr(fraction.into()), is_queue: false }
    }

    pub(super) fn is_queue(&self) -> bool {
        self.is_queue
    }

    pub(crate) fn shift_and_fraction(&self) -> (u8, u8) {
        (self.supply.shift, self.fraction)
    }

    /// The words that, at `now`, have spent something and have a token left.
    #[inline(always)]
    pub(crate) fn partly_spent(&self, now: Nanos) -> RangeInclusive<Word> {
        let supply = self.supply.at(now);
        supply + 1..=supply + self.gate.saturating_sub(self.units(1))
    }

    /// Whether `cost` can pass the gate, as one token can in any bucket that is not shut.
    #[inline(always)]
    pub(crate) fn fits_gate(&self, cost: u64) -> bool {
        self.units(cost) <= self.gate
    }

    /// The tokens that remain with a word that has just passed.
    #[inline(always)]
    pub(crate) fn left_by(&self, word: Word, supply: u64) -> u64 {
        supply.wrapping_add(self.gate).wrapping_sub(word) >> self.fraction()
    }

    /// Whether a `cost` that did not pass is short by over a 64th of itself, and the word is not in
    /// debt. Any other refusal may be due to a word from a slightly later reading than `supply`.
    #[inline(always)]
    pub(crate) fn is_plainly_short(&self, word: Word, supply: u64, cost: u64) -> bool {
        let units = self.units(cost);
        let room = supply.wrapping_add(self.gate).wrapping_sub(word);
        room < units - units / 64
    }
}

impl<S: Supply> Bucket<S> {
    /// For a supply of whole tokens.
    pub(super) fn stepped(supply: S, depth: u64) -> Self {
        Self { supply, fraction: 0, gate: depth, depth, is_queue: false }
    }

    /// The word after a `cost` that fits the gate has passed it, when this much has been supplied.
    /// It wraps, since the fast path finds out only afterwards if it read a torn rule.
    #[inline(always)]
    pub(crate) fn pass(&self, word: Word, supply: u64, cost: u64) -> Option<Word> {
        let units = self.units(cost);
        if word > supply.wrapping_add(self.gate).wrapping_sub(units) {
            // Not rare, but this keeps an admission's code in a straight line.
            cold();
            return None;
        }
        Some(word.max(supply).wrapping_add(units))
    }

    #[inline(always)]
    fn outstanding(&self, word: Word, now: Nanos) -> u64 {
        word.saturating_sub(self.supply.at(now))
    }

    /// What may be outstanding when `cost` goes, if it ever can. A cost that is wider than the gate
    /// goes when nothing is ahead of it.
    #[inline(always)]
    fn allowance(&self, cost: u64) -> Option<u64> {
        let units = self.units(cost);
        if units <= self.gate {
            return Some(self.gate - units);
        }
        cold();
        (cost <= self.depth).then_some(0)
    }

    #[inline(always)]
    fn units(&self, cost: u64) -> u64 {
        cost.saturating_mul(1 << self.fraction())
    }

    #[inline(always)]
    fn fraction(&self) -> u32 {
        u32::from(self.fraction) % u64::BITS
    }
}

impl<S: Supply> Rule for Bucket<S>
where
    Self: Pack,
{
    #[inline]
    fn limit(&self) -> u64 {
        self.gate >> self.fraction()
    }

    #[inline]
    fn max_cost(&self) -> u64 {
        self.depth
    }

    #[inline(always)]
    fn take(&self, word: Word, now: Nanos, cost: u64) -> Option<Word> {
        let supply = self.supply.at(now);
        if self.units(cost) <= self.gate {
            return self.pass(word, supply, cost);
        }
        cold();
        (word <= supply + self.allowance(cost)?).then(|| supply + self.units(cost))
    }

    #[inline]
    fn ready_at(&self, word: Word, now: Nanos, cost: u64) -> Option<Nanos> {
        Some(self.supply.reaches(word.saturating_sub(self.allowance(cost)?)).max(now))
    }

    fn reserve(&self, word: Word, now: Nanos, due: Nanos, cost: u64) -> Option<Word> {
        // `due` is rounded up to a nanosecond. Counting that as spent would cost a queue its last place.
        if self.is_queue { Some(self.charge(word, now, cost)) } else { self.take(word, due, cost) }
    }

    fn has_room(&self, word: Word, now: Nanos, cost: u64) -> bool {
        !self.is_queue || self.spent(word, now).saturating_add(tokens(cost)) <= tokens(self.depth)
    }

    fn charge(&self, word: Word, now: Nanos, cost: u64) -> Word {
        word.max(self.supply.at(now)).saturating_add(self.units(cost)).min(MAX_WORD)
    }

    fn refund(&self, word: Word, now: Nanos, cost: u64, charged: Option<Charged>) -> Word {
        let supply = self.supply.at(now);
        let is_window = self.supply.step() >= self.gate;
        let still_owed = match charged {
            None => u64::MAX,
            Some(charged) if is_window && self.supply.has_stepped(charged.at, now) => 0,
            // A step of the wall clock can have moved `at` into a later window.
            Some(Charged { word: Some(word), .. }) if word <= supply => 0,
            Some(_) if is_window => u64::MAX,
            Some(Charged { word, full_at, .. }) => {
                word.unwrap_or_else(|| self.supply.at(full_at)).saturating_sub(supply)
            }
        };
        word - self.units(cost).min(still_owed).min(word.saturating_sub(supply))
    }

    #[inline]
    fn spent(&self, word: Word, now: Nanos) -> Tokens {
        tokens(self.outstanding(word, now)) >> self.fraction()
    }

    #[inline]
    fn with_spent(&self, spent: Tokens, now: Nanos) -> Word {
        let units = saturate(spent.div_ceil(1 << (64 - self.fraction())));
        self.supply.at(now).saturating_add(units).min(MAX_WORD)
    }

    #[inline(always)]
    fn remaining(&self, word: Word, now: Nanos) -> u64 {
        self.gate.saturating_sub(self.outstanding(word, now)) >> self.fraction()
    }

    #[inline(always)]
    fn is_overdrawn(&self, word: Word, now: Nanos) -> bool {
        word > self.supply.at(now) + self.gate
    }

    #[inline(always)]
    fn is_idle(&self, word: Word, now: Nanos) -> bool {
        word <= self.supply.at(now)
    }

    fn debt_ends_at(&self, word: Word) -> Nanos {
        self.supply.reaches(word.saturating_sub(self.units(self.depth)))
    }

    #[inline(always)]
    fn full_at(&self, word: Word) -> Nanos {
        self.supply.reaches(word)
    }
}

impl Pack for Bucket {
    #[inline(always)]
    fn pack(&self) -> Packed {
        let Steady { origin, multiplier, shift, step } = self.supply;
        let head = Tag::Bucket.with([shift, self.fraction, self.is_queue.into()]);
        // What may be outstanding when one token goes, which a check then need not work out.
        let slack = self.gate.wrapping_sub(self.units(1));
        [head, origin, multiplier, step, slack, self.depth, 0]
    }

    #[inline(always)]
    fn unpack(parts: Packed) -> Option<Self> {
        let [head, origin, multiplier, step, slack, depth, _] = parts;
        let [shift, fraction, is_queue] = Tag::Bucket.open(head)?;
        let bucket =
            Self::from_hot_parts(Steady { origin, multiplier, shift, step }, fraction, slack);
        Some(Self { depth, is_queue: is_queue != 0, ..bucket })
    }
}

#[cfg(feature = "calendar")]
pub(crate) type CalendarWindow = Bucket<Calendar>;

#[cfg(feature = "calendar")]
impl CalendarWindow {
    pub(super) fn zone(&self) -> super::zone::Zone {
        self.supply.zone()
    }

    pub(super) fn shift_for(&self, step: i64, now: Nanos) -> i64 {
        self.supply.shift_for(step, now)
    }

    /// The same rule, quick in the window of `now`. `None` if it is that already.
    pub(super) fn remembering(self, now: Nanos) -> Option<Self> {
        Some(Self { supply: self.supply.remembering(now), ..self }).filter(|new| *new != self)
    }
}

#[cfg(feature = "calendar")]
impl Pack for CalendarWindow {
    #[inline]
    fn pack(&self) -> Packed {
        let [origin, windows, step, first, latest] = self.supply.pack();
        [Tag::Calendar.with([]), origin, windows, step, first, latest, 0]
    }

    #[inline]
    fn unpack(parts: Packed) -> Option<Self> {
        let [head, origin, windows, step, first, latest, _] = parts;
        let supply = |[]: [u8; 0]| Calendar::unpack([origin, windows, step, first, latest]);
        Some(Self::stepped(Tag::Calendar.open(head).map(supply)?, step))
    }
}
