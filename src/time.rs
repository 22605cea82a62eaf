//! Time as the algorithms see it.

use std::time::Duration;

/// Nanoseconds: a span, or an instant as a clock reads it.
pub(crate) type Nanos = u64;

pub(crate) const SECOND: Nanos = 1_000_000_000;

/// Sixteen years. A word holds the fastest quota for this long, and is converted before then.
pub(crate) const HORIZON: Nanos = 16 * 366 * 86_400 * SECOND;

#[inline]
pub(crate) const fn nanos(duration: Duration) -> Nanos {
    saturate(duration.as_nanos())
}

#[inline]
pub(crate) const fn saturate(wide: u128) -> u64 {
    if wide > u64::MAX as u128 { u64::MAX } else { wide as u64 }
}
