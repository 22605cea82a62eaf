//! How much is allowed: a count, a period and a burst.

mod amount;
pub(crate) mod parse;

use std::error::Error;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use crate::error::ConfigError;
use crate::time::{Nanos, SECOND};

pub(crate) const MINUTE: Nanos = 60 * SECOND;
const HOUR: Nanos = 60 * MINUTE;
pub(crate) const DAY: Nanos = 24 * HOUR;
const WEEK: Nanos = 7 * DAY;
/// 30.44 days, as humantime reads `month`.
pub(crate) const MONTH: Nanos = 2_630_016 * SECOND;
/// 365.25 days, as humantime reads `year`.
pub(crate) const YEAR: Nanos = 31_557_600 * SECOND;
pub(crate) const MAX_PERIOD: Nanos = 366 * DAY;
/// 100 Gbit/s in bytes, and about the most that one word can count for the life of a limiter.
const MAX_PER_SECOND: u128 = 12_500_000_000;

/// A count for each period, and a burst: the most that can be spent at once.
///
/// The burst is the count unless it is set. A zero count or burst refuses everything.
///
/// ```
/// use tickgate::Quota;
///
/// let quota = Quota::per_minute(1_000).with_burst(50);
/// assert_eq!("1_000 per Minute burst 50".parse(), Ok(quota));
/// assert_eq!(quota.to_string(), "1000/min burst 50");
/// assert_eq!("10MB/s".parse(), Ok(Quota::per_second(10_000_000)));
/// ```
#[derive(Clone, Copy, Eq)]
pub struct Quota {
    count: u64,
    period: Nanos,
    burst: u64,
    /// It was typed as `0.17/s`, so nobody chose its count and period. Equality leaves this out.
    is_fraction: bool,
}

impl PartialEq for Quota {
    fn eq(&self, other: &Self) -> bool {
        (self.count, self.period, self.burst) == (other.count, other.period, other.burst)
    }
}

impl Hash for Quota {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.count, self.period, self.burst).hash(state);
    }
}

impl Quota {
    /// `count` each second.
    pub const fn per_second(count: u32) -> Self {
        Self::of(count as u64, SECOND)
    }

    /// `count` each minute.
    pub const fn per_minute(count: u32) -> Self {
        Self::of(count as u64, MINUTE)
    }

    /// `count` each hour.
    pub const fn per_hour(count: u32) -> Self {
        Self::of(count as u64, HOUR)
    }

    /// `count` each day.
    pub const fn per_day(count: u32) -> Self {
        Self::of(count as u64, DAY)
    }

    /// `count` each `period`.
    ///
    /// # Errors
    ///
    /// If the period is zero or over 366 days, or the rate is over 12.5 billion a second.
    pub const fn new(count: u64, period: Duration) -> Result<Self, QuotaError> {
        let nanos = period.as_nanos();
        if nanos == 0 || nanos > MAX_PERIOD as u128 {
            Err(QuotaError(Range::Period(period)))
        } else if count as u128 * SECOND as u128 > MAX_PER_SECOND * nanos {
            Err(QuotaError(Range::Rate(count, period)))
        } else {
            Ok(Self::of(count, nanos as Nanos))
        }
    }

    /// Refuses nothing, whatever the cost.
    pub const fn unlimited() -> Self {
        Self::of(u64::MAX, SECOND)
    }

    /// Sets the most that can be spent at once. An unlimited quota stays unlimited.
    #[must_use]
    pub const fn with_burst(self, burst: u32) -> Self {
        if self.is_unlimited() { self } else { Self { burst: burst as u64, ..self } }
    }

    /// How much each period allows; `u64::MAX` if unlimited.
    pub const fn count(&self) -> u64 {
        self.count
    }

    /// The time in which the count is given back.
    pub const fn period(&self) -> Duration {
        Duration::from_nanos(self.period)
    }

    /// The most that can be spent at once; `u64::MAX` if unlimited.
    pub const fn burst(&self) -> u64 {
        self.burst
    }

    const fn of(count: u64, period: Nanos) -> Self {
        Self::unchecked(count, period, count)
    }

    /// From the numbers of a quota that was in range.
    pub(crate) const fn unchecked(count: u64, period: Nanos, burst: u64) -> Self {
        Self { count, period, burst, is_fraction: false }
    }

    /// From numbers that were stored. `None` if they are out of range.
    pub(crate) fn checked(count: u64, period: Nanos, burst: u64) -> Option<Self> {
        let quota = Self::unchecked(count, period, burst);
        let is_in_range =
            || Self::new(count, quota.period()).is_ok_and(|it| burst <= it.max_burst());
        (quota == Self::unlimited() || is_in_range()).then_some(quota)
    }

    pub(crate) const fn period_nanos(&self) -> Nanos {
        self.period
    }

    pub(crate) const fn is_unlimited(&self) -> bool {
        self.count == u64::MAX
    }

    pub(crate) const fn refuses_all(&self) -> bool {
        self.count == 0 || self.burst == 0
    }

    /// Whether it is a fraction whose burst could not hold a whole period's count.
    pub(crate) const fn needs_steady_refill(&self) -> bool {
        self.is_fraction && self.burst < self.count && !self.refuses_all()
    }

    /// Whatever `with_burst` takes, or else what the rate gives in the longest period.
    fn max_burst(&self) -> u64 {
        let a_year = u128::from(self.count) * u128::from(MAX_PERIOD) / u128::from(self.period);
        (a_year as u64).max(u32::MAX.into())
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_unlimited() {
            return f.write_str("unlimited");
        }
        write!(f, "{}/", self.count)?;
        match self.period {
            SECOND => f.write_str("s"),
            MINUTE => f.write_str("min"),
            HOUR => f.write_str("hour"),
            DAY => f.write_str("day"),
            WEEK => f.write_str("week"),
            MONTH => f.write_str("month"),
            YEAR => f.write_str("year"),
            _ => humantime::format_duration(self.period()).fmt(f),
        }?;
        if self.burst != self.count {
            write!(f, " burst {}", self.burst)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quota({self})")
    }
}

/// A count and period outside the range of [`Quota::new`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuotaError(Range);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Range {
    Period(Duration),
    Rate(u64, Duration),
}

impl fmt::Display for QuotaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = humantime::format_duration;
        match self.0 {
            Range::Period(period) => {
                write!(f, "expected a period from 1ns to 366 days, found {}", show(period))
            }
            Range::Rate(count, period) => write!(
                f,
                "expected at most {MAX_PER_SECOND} a second, found {count} in {}",
                show(period)
            ),
        }?;
        f.write_str("; for example `100/s`")
    }
}

impl Error for QuotaError {}

impl From<QuotaError> for ConfigError {
    fn from(error: QuotaError) -> Self {
        Self::new(error.to_string())
    }
}

/// The error for text that cannot be read. What was found is escaped, so that it is safe to log.
fn expected(what: &str, found: &str, example: &str) -> ConfigError {
    let found = match found.trim() {
        "" => "nothing".to_owned(),
        found => format!("`{}`", found.escape_debug()),
    };
    ConfigError::new(format!("expected {what}, found {found}; for example `{example}`"))
}
