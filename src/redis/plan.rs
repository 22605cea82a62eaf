//! An algorithm and its quota, in numbers that Lua's doubles hold exactly.

use crate::algorithm::Kind;
use crate::time::{HORIZON, Nanos, saturate};
use crate::{Algorithm, ConfigError};

pub(super) const MICROSECOND: Nanos = 1_000;
/// A count, a burst and a cost can then be added up below 2^53.
pub(super) const MAX_TOKENS: u64 = 1 << 51;

/// How tokens come back. The numbers are the script's kinds of lane, and are stored in Redis.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    Continuous = 0,
    Stepped = 1,
    Log = 2,
    Sliding = 3,
    Calendar = 4,
    Permits = 8,
    /// A quota of zero, or an unlimited one.
    Uncounted = 9,
}

pub(super) struct Plan {
    pub(super) algorithm: Algorithm,
    pub(super) supply: Supply,
    pub(super) count: u64,
    pub(super) micros: u64,
    /// What the quota's count and period were divided by, to keep the script's products small.
    pub(super) divisor: u64,
    /// The largest cost that can pass. `u64::MAX` if the quota is unlimited.
    pub(super) burst: u64,
    /// The most that can pass with no wait: less than the burst only for a queue.
    pub(super) limit: u64,
    /// Tells the calendar windows of one time zone from another's.
    pub(super) zone: u64,
    pub(super) is_queue: bool,
    pub(super) is_leased: bool,
}

impl Plan {
    pub(super) fn new(algorithm: Algorithm) -> Result<Self, ConfigError> {
        // The local limiter that stands in for Redis must take the same setting.
        algorithm.validate()?;
        algorithm.expect_fixed("shared through Redis")?;
        let quota = algorithm.quota;
        let (supply, burst) = match algorithm.kind {
            Kind::Unchosen
            | Kind::Bucket { level: None, stepped: false }
            | Kind::LeakyBucket { .. } => (Supply::Continuous, quota.burst()),
            Kind::Bucket { level: None, stepped: true } => (Supply::Stepped, quota.burst()),
            Kind::FixedWindow { .. } if algorithm.window_at(0).is_some() => {
                (Supply::Calendar, quota.count())
            }
            Kind::FixedWindow { .. } => (Supply::Stepped, quota.count()),
            Kind::SlidingWindow => (Supply::Sliding, quota.count()),
            Kind::SlidingLog => (Supply::Log, quota.count()),
            Kind::Concurrency { .. } => (Supply::Permits, quota.burst()),
            Kind::Bucket { .. } => {
                return Err(ConfigError::new(
                    "a shared limit has no starting level, since its servers have no common start",
                ));
            }
            Kind::WarmUp { .. } => {
                return Err(ConfigError::new(
                    "`WarmUp` cannot be shared, since it is each server that warms up",
                ));
            }
        };
        if quota.refuses_all() || quota.is_unlimited() {
            let supply = if supply == Supply::Permits { supply } else { Supply::Uncounted };
            let burst = if quota.refuses_all() { 0 } else { u64::MAX };
            let (count, micros, divisor, limit, is_queue) = (1, 1, 1, burst, false);
            return Ok(Self {
                algorithm,
                supply,
                count,
                micros,
                divisor,
                burst,
                limit,
                zone: 0,
                is_queue,
                is_leased: false,
            });
        }
        let (count, micros) = (quota.count(), quota.period_nanos().div_ceil(MICROSECOND));
        let divisor = if supply == Supply::Continuous { gcd(count, micros) } else { 1 };
        let (limit, is_queue) = match algorithm.kind {
            Kind::LeakyBucket { at_once } => (at_once.min(burst), true),
            _ => (burst, false),
        };
        let (count, micros) = (count / divisor, micros / divisor);
        let plan = Self {
            algorithm,
            supply,
            count,
            micros,
            divisor,
            burst,
            limit,
            zone: zone_number(algorithm.kind),
            is_queue,
            is_leased: false,
        };
        let needs = if !quota.period_nanos().is_multiple_of(MICROSECOND) {
            "a period of whole microseconds"
        } else if quota.count().max(burst) > MAX_TOKENS {
            "a count and a burst of at most 2^51"
        } else if plan.time_for(burst) > HORIZON {
            "a burst that refills within 16 years"
        } else {
            return Ok(plan);
        };
        Err(ConfigError::new(format!("a shared limit needs {needs}, found `{quota}`")))
    }

    #[inline]
    pub(super) fn is_same(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.algorithm == other.algorithm
    }

    /// The starts of the calendar windows from the one before `unix` to the second after it. They
    /// cover the server's time too, unless the clocks differ by a whole window.
    pub(super) fn bounds_around(&self, unix: Nanos) -> Option<[Nanos; 4]> {
        let window_at = |unix| self.algorithm.window_at(unix);
        let current = window_at(unix)?;
        let (before, after) =
            (window_at(current.start.saturating_sub(1))?, window_at(current.end)?);
        Some([before.start, current.start, current.end, after.end])
    }

    pub(super) fn remaining(&self, spent: u64) -> u64 {
        if self.limit == u64::MAX { u64::MAX } else { self.limit.saturating_sub(spent) }
    }

    /// The time in which `count` tokens come back.
    pub(super) fn period(&self) -> Nanos {
        self.micros * MICROSECOND
    }

    /// How long the mean rate takes to give `tokens`, up to a microsecond more.
    pub(super) fn time_for(&self, tokens: u64) -> Nanos {
        let micros = (u128::from(tokens) * u128::from(self.micros)).div_ceil(self.count.into());
        saturate(micros).saturating_mul(MICROSECOND)
    }

    /// What the mean rate gives in `span`.
    pub(super) fn tokens_in(&self, span: Nanos) -> u64 {
        saturate(u128::from(span / MICROSECOND) * u128::from(self.count) / u128::from(self.micros))
    }
}

/// Six digits that are the same on every server, since they are stored.
fn zone_number(kind: Kind) -> u64 {
    match kind {
        #[cfg(feature = "calendar")]
        Kind::FixedWindow { zone } => {
            let digest = ring::digest::digest(&ring::digest::SHA256, zone.name().as_bytes());
            u64::from_be_bytes(digest.as_ref().as_chunks().0[0]) % 1_000_000
        }
        _ => 0,
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
