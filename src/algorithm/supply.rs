//! How many units have been issued by a given time.
//!
//! Budgets count in units of supply, not in nanoseconds, so a cost is always exact and a rate never
//! drifts. A token is `1 << fraction` units, with the fraction chosen for each quota.

use crate::quota::Quota;
use crate::raw::cold;
use crate::time::{HORIZON, Nanos, saturate};

/// Time is shifted up by this much before the multiply, which allows up to 16 steps a nanosecond.
const TIME_SHIFT: u32 = 4;
/// The horizon, rounded up to a power of two.
const LIFETIME: u128 = 1 << (63 - TIME_SHIFT);
const _: () = assert!((HORIZON as u128) < LIFETIME);

pub(crate) trait Supply: Copy {
    /// The units issued by `now`.
    fn at(&self, now: Nanos) -> u64;

    /// The first instant at which `at` gives `units` or more.
    fn reaches(&self, units: u64) -> Nanos;

    /// Whether a step has come after `then` and by `now`. `then` may be before the origin.
    fn has_stepped(&self, then: Nanos, now: Nanos) -> bool;

    /// The units that arrive together.
    fn step(&self) -> u64;
}

/// `step` units at a time, at a steady rate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Steady {
    /// The instant that it counts from. It wraps if that is before the clock's zero.
    pub(crate) origin: Nanos,
    /// The rate, with all 64 bits in use, rounded up so that no token is ever late.
    pub(crate) multiplier: u64,
    pub(crate) shift: u8,
    pub(crate) step: u64,
}

impl Steady {
    /// `step` units at the end of each `period`.
    pub(super) fn stepped(step: u64, period: Nanos, origin: Nanos) -> Self {
        Self { step, ..Self::at_rate(1, period, origin) }
    }

    /// The quota's rate unit by unit, and the widest fraction with which a lifetime's supply and a
    /// few bursts fit in `bits`.
    pub(super) fn continuous(quota: Quota, bits: u32, origin: Nanos) -> Option<(Self, u8)> {
        let count = u128::from(quota.count());
        let lifetime = count * LIFETIME / u128::from(quota.period_nanos());
        let most = lifetime + 4 * u128::from(quota.burst());
        let fraction = bits.checked_sub(most.ilog2() + 1)?;
        Some((Self::at_rate(count << fraction, quota.period_nanos(), origin), fraction as u8))
    }

    fn at_rate(steps: u128, period: Nanos, origin: Nanos) -> Self {
        let period = u128::from(period);
        let scaled = |shift: u8| (steps << (64 - TIME_SHIFT + u32::from(shift))).div_ceil(period);
        let shift = (0..63).find(|&shift| scaled(shift + 1) > u64::MAX.into()).unwrap_or(63);
        Self { origin, multiplier: scaled(shift) as u64, shift, step: 1 }
    }

    /// The units issued in this much time, which must be within the horizon.
    #[inline(always)]
    pub(crate) fn after(&self, elapsed: Nanos) -> u64 {
        let product = u128::from(elapsed << TIME_SHIFT) * u128::from(self.multiplier);
        ((product >> 64) as u64).wrapping_shr(self.shift.into()).wrapping_mul(self.step)
    }

    /// Whether `now` is from the origin to the horizon.
    #[inline(always)]
    pub(super) fn covers(&self, now: Nanos) -> bool {
        now.wrapping_sub(self.origin) <= HORIZON
    }

    /// The time since the origin. It stands still before that, and after the horizon.
    #[inline(always)]
    pub(super) fn elapsed(&self, now: Nanos) -> Nanos {
        let elapsed = now.wrapping_sub(self.origin);
        if self.covers(now) {
            return elapsed;
        }
        cold();
        if elapsed.cast_signed() < 0 { 0 } else { HORIZON }
    }

    /// The instant at which this much time has elapsed. No time has, from the clock's zero on.
    #[inline]
    pub(super) fn instant(&self, elapsed: Nanos) -> Nanos {
        if elapsed == 0 { 0 } else { elapsed.saturating_add_signed(self.origin.cast_signed()) }
    }
}

impl Supply for Steady {
    #[inline(always)]
    fn at(&self, now: Nanos) -> u64 {
        self.after(self.elapsed(now))
    }

    #[inline(always)]
    fn reaches(&self, units: u64) -> Nanos {
        // Neither divisor is zero. Saying so leaves no panic, so an unused result costs nothing.
        let (step, multiplier) = (self.step.max(1), self.multiplier.max(1));
        // A division takes as long as a whole check.
        let steps = if step == 1 { units } else { units.div_ceil(step) };
        let steps = u128::from(steps) << (self.shift % 64);
        match steps.checked_mul(1 << (64 - TIME_SHIFT)) {
            Some(product) => self.instant(saturate(product.div_ceil(multiplier.into()))),
            None => Nanos::MAX,
        }
    }

    fn has_stepped(&self, then: Nanos, now: Nanos) -> bool {
        self.at(then) < self.at(now) || (then < now && !self.covers(then))
    }

    #[inline(always)]
    fn step(&self) -> u64 {
        self.step
    }
}
