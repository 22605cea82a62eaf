//! Warm-up. From the top, the word is: the supply at which the next request may go, and the warmth.
//!
//! A request waits only for those before it, and then adds its price to the wait of the next. Each
//! token spent adds warmth, and idle time takes it away. A token costs `cold_factor` intervals at no
//! warmth, and its price falls in a line to one interval at the end of the ramp.
//!
//! At high rates a degree of warmth is more than one token. Changes are then rounded up or down by a
//! hash of the word, so they are right on average.

use super::rule::{Charged, Pack, Packed, Rule, Tag, Tokens, WORD_BITS, Word, tokens};
use super::settings::MAX_COLD_FACTOR;
use super::supply::{Steady, Supply};
use crate::error::ConfigError;
use crate::quota::Quota;
use crate::time::{Nanos, saturate};

/// The warmth gets as many of these bits as the rate leaves it.
const WARMTH_BITS: std::ops::RangeInclusive<u32> = 8..=16;
const SMALL_LAG: Nanos = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ramp {
    supply: Steady,
    fraction: u8,
    warmth_bits: u8,
    max_cost: u64,
    /// The longest idle gap, in units, that does not cool. Without it a caller that is refused
    /// and tries again would cool the limiter as fast as it warms it.
    grace: u64,
    max_warmth: u16,
    warmth_per_token: f32,
    cooling_per_unit: f32,
    /// The warmth at which the price reaches one interval.
    ramp: f32,
    /// How much cheaper, in units, each degree of the ramp is than the one before.
    slope: f32,
}

impl Ramp {
    pub(super) fn new(
        quota: Quota,
        period: Nanos,
        cold_factor: f64,
        origin: Nanos,
    ) -> Result<Self, ConfigError> {
        let layout = |bits| Some((bits, Steady::continuous(quota, WORD_BITS - bits, origin)?));
        let Some((warmth_bits, (supply, fraction))) = WARMTH_BITS.rev().find_map(layout) else {
            return Err(ConfigError::new(format!(
                "expected a warm-up to at most 50 million a second, found `{quota}`; \
                 `Gcra` takes any quota"
            )));
        };
        let units_per_token = f64::from(fraction).exp2();
        let period_tokens = period as f64 * quota.count() as f64 / quota.period_nanos() as f64;
        let ramp_tokens = 2.0 * period_tokens / (1.0 + cold_factor);
        let max_tokens = ramp_tokens + period_tokens / 2.0;
        // A power of two, so that whole tokens are whole degrees wherever the bits allow.
        let degrees = f64::from((1u32 << warmth_bits) - 1);
        let warmth_per_token = (degrees / max_tokens.max(1.0)).log2().floor().exp2();
        let cooling_per_token = 2.0 / (1.0 + cold_factor) + 0.5;
        let ramp = ramp_tokens * warmth_per_token;
        Ok(Self {
            supply,
            fraction,
            warmth_bits: warmth_bits as u8,
            max_cost: quota.burst(),
            grace: (cold_factor.min(period_tokens) * units_per_token) as u64,
            max_warmth: (max_tokens * warmth_per_token) as u16,
            warmth_per_token: warmth_per_token as f32,
            cooling_per_unit: (cooling_per_token * warmth_per_token / units_per_token) as f32,
            ramp: ramp as f32,
            slope: ((cold_factor - 1.0) * units_per_token
                / warmth_per_token
                / ramp.max(f32::MIN_POSITIVE.into())) as f32,
        })
    }

    /// The word for `spent` that was carried over from another rule. A service that was warm under
    /// an `old` ramp is as warm under this one.
    pub(super) fn carried(
        &self,
        spent: Tokens,
        old: Option<(Self, Word, Nanos)>,
        now: Nanos,
    ) -> Word {
        self.with_warmth(
            spent,
            old.map_or(0.0, |(old, word, then)| old.warmth_share(word, then)),
            now,
        )
    }

    /// The later turn of the two, with the warmth of `own` or, if it `shares_warmth`, of the warmer.
    pub(super) fn merged(&self, own: Word, other: Word, shares_warmth: bool) -> Word {
        let shared = if shares_warmth { self.stored_warmth(other) } else { 0 };
        self.encode(self.free_at(own.max(other)), self.stored_warmth(own).max(shared))
    }

    /// From 0 when it is cold to 1.
    pub(super) fn warmth_share(&self, word: Word, now: Nanos) -> f32 {
        f32::from(self.warmth(word, self.supply.at(now))) / f32::from(self.max_warmth.max(1))
    }

    pub(super) fn with_warmth(&self, spent: Tokens, share: f32, now: Nanos) -> Word {
        let warmth = (share * f32::from(self.max_warmth)).round() as u16;
        self.with_spent(spent, now) | u64::from(warmth.min(self.max_warmth))
    }

    /// What `new` was given, to within rounding: the period in tokens, and the cold factor.
    pub(super) fn warm_up(&self) -> (f64, f64) {
        let per_token = f64::from(self.warmth_per_token);
        let cooling =
            f64::from(self.cooling_per_unit) * f64::from(self.fraction).exp2() / per_token;
        let cold_factor = (2.0 / (cooling - 0.5) - 1.0).clamp(1.0, MAX_COLD_FACTOR);
        (f64::from(self.ramp) / per_token * (1.0 + cold_factor) / 2.0, cold_factor)
    }

    /// Whether two ramps of one rate have one setting. A state file keeps only what `warm_up` gives.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let is_close = |one: f64, other: f64| (one - other).abs() <= one * 1e-4;
        let (own, others) = (self.warm_up(), other.warm_up());
        self.max_cost == other.max_cost && is_close(own.0, others.0) && is_close(own.1, others.1)
    }

    #[inline(always)]
    fn encode(&self, free_at: u64, warmth: u16) -> Word {
        let last = (1 << (WORD_BITS - u32::from(self.warmth_bits))) - 1;
        (free_at.min(last) << self.warmth_bits) | u64::from(warmth)
    }

    #[inline(always)]
    fn free_at(&self, word: Word) -> u64 {
        word >> self.warmth_bits
    }

    #[inline(always)]
    fn stored_warmth(&self, word: Word) -> u16 {
        (word & ((1 << self.warmth_bits) - 1)) as u16
    }

    #[inline(always)]
    fn warmth(&self, word: Word, supply: u64) -> u16 {
        let gap = supply.saturating_sub(self.free_at(word));
        if gap < self.grace {
            return self.stored_warmth(word);
        }
        let cooled = float(gap) * self.cooling_per_unit + dithers(word)[0];
        self.stored_warmth(word).saturating_sub(cooled as u16)
    }

    /// The warmth after `cost` more tokens, and their price on top of the plain one.
    #[inline(always)]
    fn warm(&self, warmth: u16, cost: u64, dither: f32) -> (u16, u64) {
        let (from, added) = (f32::from(warmth), float(cost) * self.warmth_per_token);
        let surcharge = if from < self.ramp {
            // The area under the falling price.
            let left = self.ramp - from;
            let width = if added < left { added } else { left };
            (width * (left - width / 2.0) * self.slope + dither) as u64
        } else {
            0
        };
        (warmth.saturating_add((added + dither) as u16).min(self.max_warmth), surcharge)
    }

    #[inline(always)]
    fn units(&self, cost: u64) -> u64 {
        cost.saturating_mul(1 << self.fraction)
    }
}

/// Two numbers in `0..1` that look random, and are fixed for a given word.
#[inline(always)]
fn dithers(word: Word) -> [f32; 2] {
    let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
    let mixed = ((product >> 64) as u64 ^ product as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    [mixed >> 41, (mixed >> 18) & 0x7f_ffff].map(|bits| float(bits) / 8_388_608.0)
}

/// By way of `i64`, which converts in one instruction.
#[inline(always)]
fn float(value: u64) -> f32 {
    value.min(i64::MAX as u64) as i64 as f32
}

impl Rule for Ramp {
    fn limit(&self) -> u64 {
        1
    }

    fn max_cost(&self) -> u64 {
        self.max_cost
    }

    #[inline(always)]
    fn take(&self, word: Word, now: Nanos, cost: u64) -> Option<Word> {
        let fits = cost <= self.max_cost && self.free_at(word) <= self.supply.at(now);
        fits.then(|| self.charge(word, now, cost))
    }

    fn ready_at(&self, word: Word, now: Nanos, cost: u64) -> Option<Nanos> {
        (cost <= self.max_cost).then(|| self.full_at(word).max(now))
    }

    #[inline(always)]
    fn charge(&self, word: Word, now: Nanos, cost: u64) -> Word {
        let supply = self.supply.at(now);
        let (warmth, surcharge) = match self.warmth(word, supply) {
            warmth if warmth == self.max_warmth => (warmth, 0),
            warmth => self.warm(warmth, cost, dithers(word)[1]),
        };
        let price = self.units(cost).saturating_add(surcharge);
        self.encode(self.free_at(word).max(supply).saturating_add(price), warmth)
    }

    fn refund(&self, word: Word, now: Nanos, cost: u64, charged: Option<Charged>) -> Word {
        let paid_at = charged.map_or(u64::MAX, |charged| self.supply.at(charged.full_at));
        let owed = self.free_at(word).min(paid_at).saturating_sub(self.supply.at(now));
        self.encode(self.free_at(word) - self.units(cost).min(owed), self.stored_warmth(word))
    }

    fn spent(&self, word: Word, now: Nanos) -> Tokens {
        tokens(self.free_at(word).saturating_sub(self.supply.at(now))) >> self.fraction
    }

    fn with_spent(&self, spent: Tokens, now: Nanos) -> Word {
        let units = saturate(spent.div_ceil(1 << (64 - self.fraction)));
        self.encode(self.supply.at(now).saturating_add(units), 0)
    }

    /// Every request leaves a debt, and the next is rightly refused just after it, whatever the
    /// reading. So only a debt that no small lag explains is worth a second look.
    #[inline(always)]
    fn is_overdrawn(&self, word: Word, now: Nanos) -> bool {
        self.free_at(word) > self.supply.at(now + SMALL_LAG)
    }

    fn debt_ends_at(&self, word: Word) -> Nanos {
        // `spent` counts a unit that is partly paid as whole. So must this, or a change to the same
        // rate would seem to cut the debt.
        self.supply.reaches((self.free_at(word) + 1).saturating_sub(self.units(self.max_cost)))
    }

    fn full_at(&self, word: Word) -> Nanos {
        self.supply.reaches(self.free_at(word))
    }

    fn idle_at(&self, word: Word) -> Nanos {
        let cooling = match self.stored_warmth(word) {
            0 => 0,
            warmth => self.grace.max((f32::from(warmth) / self.cooling_per_unit).ceil() as u64),
        };
        self.supply.reaches(self.free_at(word).saturating_add(cooling))
    }

    fn is_idle(&self, word: Word, now: Nanos) -> bool {
        self.idle_at(word) <= now
    }
}

impl Pack for Ramp {
    fn pack(&self) -> Packed {
        let pair =
            |low: f32, high: f32| u64::from(low.to_bits()) | (u64::from(high.to_bits()) << 32);
        let [low, high] = self.max_warmth.to_le_bytes();
        [
            Tag::Ramp.with([self.supply.shift, self.fraction, self.warmth_bits, low, high]),
            self.supply.origin,
            self.supply.multiplier,
            self.max_cost,
            self.grace,
            pair(self.warmth_per_token, self.cooling_per_unit),
            pair(self.ramp, self.slope),
        ]
    }

    #[inline(always)]
    fn unpack(parts: Packed) -> Option<Self> {
        let [shift, fraction, warmth_bits, low, high] = Tag::Ramp.open(parts[0])?;
        let [_, origin, multiplier, max_cost, grace, rates, price] = parts;
        let half = |bits: u64| f32::from_bits(bits as u32);
        Some(Self {
            supply: Steady { origin, multiplier, shift, step: 1 },
            fraction,
            warmth_bits,
            max_cost,
            grace,
            max_warmth: u16::from_le_bytes([low, high]),
            warmth_per_token: half(rates),
            cooling_per_unit: half(rates >> 32),
            ramp: half(price),
            slope: half(price >> 32),
        })
    }
}
