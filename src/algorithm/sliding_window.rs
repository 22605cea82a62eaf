//! The weighted two-window counter. From the top, the word is: window index, previous, current.
//!
//! The previous window's weighted count is rounded down, so that steady traffic gets the whole count.
//! The index never wraps and the current count is exact. If they leave the previous count too few
//! bits, it is rounded up, which errs towards refusing.

use super::rule::{Charged, Pack, Packed, Rule, Tag, Tokens, WORD_BITS, Word, round_up, tokens};
use super::supply::{Steady, Supply};
use crate::error::ConfigError;
use crate::quota::Quota;
use crate::raw::cold;
use crate::time::{HORIZON, Nanos, saturate};

/// With fewer, one request would weigh over half of the limit in the next window.
const MIN_PREVIOUS_BITS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TwoWindows {
    /// One unit for each window that has ended.
    windows: Steady,
    period: Nanos,
    limit: u64,
    current_bits: u8,
    /// Of both counts.
    count_bits: u8,
    /// The low bits that the previous count goes without.
    lost_bits: u8,
}

#[derive(Clone, Copy)]
struct Counts {
    index: u64,
    previous: u64,
    current: u64,
}

impl TwoWindows {
    pub(super) fn new(quota: Quota, origin: Nanos) -> Result<Self, ConfigError> {
        let (limit, period) = (quota.count(), quota.period_nanos());
        let current_bits = limit.ilog2() + 1;
        let both_bits = WORD_BITS - ((HORIZON / period + 4).ilog2() + 1);
        let previous_bits = both_bits.saturating_sub(current_bits).min(current_bits);
        if previous_bits < MIN_PREVIOUS_BITS.min(current_bits) {
            let most = (1u64 << (both_bits - MIN_PREVIOUS_BITS)) - 1;
            return Err(ConfigError::new(format!(
                "expected a sliding window of this period to count at most {most}, found `{quota}`; \
                 `Gcra` takes any quota"
            )));
        }
        let fits = |lost: &u32| limit.div_ceil(1 << lost) >> previous_bits == 0;
        Ok(Self {
            windows: Steady::stepped(1, period, origin),
            period,
            limit,
            current_bits: current_bits as u8,
            count_bits: (current_bits + previous_bits) as u8,
            lost_bits: (0..current_bits).find(fits).unwrap_or(current_bits) as u8,
        })
    }

    #[inline(always)]
    fn encode(&self, counts: Counts) -> Word {
        (counts.index << self.count_bits)
            | (self.coarse(counts.previous) << self.current_bits)
            | counts.current
    }

    #[inline(always)]
    fn decode(&self, word: Word) -> Counts {
        let index = word >> self.count_bits;
        let both = word - (index << self.count_bits);
        let previous = both >> self.current_bits;
        Counts {
            index,
            previous: self.fine(previous),
            current: both - (previous << self.current_bits),
        }
    }

    /// A count as the previous field holds it.
    #[inline(always)]
    fn coarse(&self, count: u64) -> u64 {
        (count + mask(self.lost_bits)) >> self.lost_bits
    }

    #[inline(always)]
    fn fine(&self, coarse: u64) -> u64 {
        (coarse << self.lost_bits).min(self.limit)
    }

    /// The counts in window `index`; unchanged if they are already for a later one.
    #[inline(always)]
    fn rolled(&self, counts: Counts, index: u64) -> Counts {
        match index.saturating_sub(counts.index) {
            0 => counts,
            1 => Counts { index, previous: self.fine(self.coarse(counts.current)), current: 0 },
            _ => Counts { index, previous: 0, current: 0 },
        }
    }

    /// The counts at `now`, and by how many windows debt or a reservation has put them ahead.
    #[inline(always)]
    fn view(&self, word: Word, now: Nanos) -> (Counts, u64) {
        let index = self.windows.at(now);
        let counts = self.rolled(self.decode(word), index);
        (counts, counts.index - index)
    }

    /// The part of the previous window that still counts at `now`, times the period.
    #[inline(always)]
    fn overlap(&self, counts: Counts, now: Nanos) -> u128 {
        u128::from(counts.previous) * u128::from(self.time_left(counts, now))
    }

    #[inline(always)]
    fn time_left(&self, counts: Counts, now: Nanos) -> Nanos {
        (counts.index + 1) * self.period - self.windows.elapsed(now)
    }

    /// The instant that is `offset` into window `index`.
    fn instant(&self, index: u64, offset: Nanos) -> Nanos {
        self.windows.instant(index.saturating_mul(self.period).saturating_add(offset))
    }

    /// How far into a window a `previous` count comes to weigh no more than `room`.
    fn time_to_fade(&self, previous: u64, room: u64) -> Nanos {
        let overlap =
            (u128::from(room + 1) * u128::from(self.period) - 1).checked_div(previous.into());
        overlap.map_or(0, |overlap| self.period.saturating_sub(saturate(overlap)))
    }

    /// Adds `cost`, and fills later windows with what this one cannot hold.
    fn spill(&self, counts: Counts, cost: u64) -> Word {
        let total = counts.current.saturating_add(cost);
        let filled = total.saturating_sub(1) / self.limit;
        let last_index = mask(WORD_BITS as u8 - self.count_bits);
        self.encode(Counts {
            index: counts.index.saturating_add(filled).min(last_index),
            previous: if filled == 0 { counts.previous } else { self.limit },
            current: total - filled * self.limit,
        })
    }

    /// The word for `spent` that was carried over from another rule. All of it in the current window
    /// would take up to two periods to fade, again at each change. So it keeps the counts of an
    /// `old` rule with the same windows, and otherwise fills the previous window first.
    pub(super) fn carried(
        &self,
        spent: Tokens,
        old: Option<(Self, Word, Nanos)>,
        now: Nanos,
    ) -> Word {
        let (spent, empty) = (round_up(spent), self.empty(now));
        if spent > self.limit {
            return self.spill(empty, spent);
        }
        let same_windows = old.filter(|(old, ..)| old.period == self.period);
        let previous = match same_windows.map(|(old, word, then)| old.view(word, then)) {
            Some((counts, 0)) => counts.previous,
            _ => {
                let time_left = u128::from(self.time_left(empty, now));
                saturate(u128::from(spent) * u128::from(self.period) / time_left)
            }
        };
        // Rounded down to what the field holds, so that it never weighs more than was spent.
        let previous = self.fine(previous.min(self.limit) >> self.lost_bits);
        let counts = Counts { previous, ..empty };
        let weight = (self.overlap(counts, now) / u128::from(self.period)) as u64;
        self.encode(Counts { current: spent.saturating_sub(weight), ..counts })
    }

    /// By how many windows the word is ahead of `now`, its previous count, and its current one.
    pub(super) fn counts(&self, word: Word, now: Nanos) -> [u64; 3] {
        let (counts, ahead) = self.view(word, now);
        [ahead, counts.previous, counts.current]
    }

    pub(super) fn with_counts(&self, [ahead, previous, current]: [u64; 3], now: Nanos) -> Word {
        let index = self.windows.at(now).saturating_add(ahead);
        let (previous, current) = (previous.min(self.limit), current.min(self.limit));
        self.spill(Counts { index, previous, current }, 0)
    }

    fn empty(&self, now: Nanos) -> Counts {
        Counts { index: self.windows.at(now), previous: 0, current: 0 }
    }
}

#[inline(always)]
fn mask(bits: u8) -> u64 {
    (1 << bits) - 1
}

impl Rule for TwoWindows {
    fn limit(&self) -> u64 {
        self.limit
    }

    #[inline(always)]
    fn take(&self, mut word: Word, now: Nanos, cost: u64) -> Option<Word> {
        let index = self.windows.at(now);
        if word >> self.count_bits != index {
            cold();
            let (rolled, 0) = self.view(word, now) else { return None };
            word = self.encode(rolled);
        }
        let counts = Counts { index, ..self.decode(word) };
        let room = (self.limit - counts.current).checked_sub(cost)?;
        (self.overlap(counts, now) < u128::from(room + 1) * u128::from(self.period))
            .then(|| word + cost)
    }

    fn ready_at(&self, word: Word, now: Nanos, cost: u64) -> Option<Nanos> {
        let most = self.limit.checked_sub(cost)?;
        let (mut counts, _) = self.view(word, now);
        // Two windows on, both counts are zero.
        loop {
            let faded = most
                .checked_sub(counts.current)
                .map(|room| self.time_to_fade(counts.previous, room));
            if let Some(faded) = faded.filter(|&faded| faded < self.period) {
                return Some(self.instant(counts.index, faded).max(now));
            }
            counts = self.rolled(counts, counts.index + 1);
        }
    }

    fn charge(&self, word: Word, now: Nanos, cost: u64) -> Word {
        match self.view(word, now) {
            // Debt overwrites the previous count, so what that still weighs joins the debt.
            (counts, 0) if cost > self.limit - counts.current => {
                self.with_spent(self.spent(word, now).saturating_add(tokens(cost)), now)
            }
            (counts, _) => self.spill(counts, cost),
        }
    }

    fn refund(&self, word: Word, now: Nanos, cost: u64, charged: Option<Charged>) -> Word {
        let charged_at = charged.map_or(now, |charged| charged.at.min(now));
        let (counts, ahead) = self.view(word, now);
        if self.is_idle(word, now) {
            return word;
        }
        // A charge from before a change of quota can be older than the first window.
        let window_end = (self.windows.at(now) + 1) * self.period;
        let age = now - charged_at + window_end.saturating_sub(self.windows.elapsed(now) + 1);
        let (from_current, from_previous) = match age / self.period {
            // What other refunds have taken from its window is not made up from the one before.
            // But a change of quota can have carried it there.
            0 if charged.is_some_and(|it| it.word.is_some()) && ahead == 0 => (cost, 0),
            0 => (cost, cost.saturating_sub(counts.current)),
            1 if ahead == 0 => (0, cost),
            _ => return word,
        };
        if ahead > 0 && cost >= counts.current {
            let owed = round_up(self.spent(word, now));
            return self.spill(self.empty(now), owed.saturating_sub(cost));
        }
        let current = counts.current.saturating_sub(from_current);
        let previous = counts.previous.saturating_sub(from_previous);
        let after = self.encode(Counts { current, previous, ..counts });
        // Only moving on to a later window is no refund.
        if after == self.encode(counts) { word } else { after }
    }

    fn spent(&self, word: Word, now: Nanos) -> Tokens {
        let (counts, ahead) = self.view(word, now);
        let earlier = match ahead {
            0 => (self.overlap(counts, now) / u128::from(self.period)) as u64,
            _ => ahead * self.limit,
        };
        tokens(earlier + counts.current)
    }

    fn with_spent(&self, spent: Tokens, now: Nanos) -> Word {
        self.spill(self.empty(now), round_up(spent))
    }

    #[inline(always)]
    fn is_overdrawn(&self, word: Word, now: Nanos) -> bool {
        self.decode(word).index > self.windows.at(now)
    }

    fn debt_ends_at(&self, word: Word) -> Nanos {
        self.instant(self.decode(word).index, 0)
    }

    fn full_at(&self, word: Word) -> Nanos {
        let counts = self.decode(word);
        let last = self.rolled(counts, counts.index + u64::from(counts.current > 0));
        self.instant(last.index, self.time_to_fade(last.previous, 0))
    }
}

impl Pack for TwoWindows {
    fn pack(&self) -> Packed {
        let head = Tag::TwoWindows.with([
            self.windows.shift,
            self.current_bits,
            self.count_bits,
            self.lost_bits,
        ]);
        [head, self.windows.origin, self.windows.multiplier, self.period, self.limit, 0, 0]
    }

    #[inline(always)]
    fn unpack(parts: Packed) -> Option<Self> {
        let [shift, current_bits, count_bits, lost_bits] = Tag::TwoWindows.open(parts[0])?;
        let windows = Steady { origin: parts[1], multiplier: parts[2], shift, step: 1 };
        Some(Self {
            windows,
            period: parts[3],
            limit: parts[4],
            current_bits,
            count_bits,
            lost_bits,
        })
    }
}
