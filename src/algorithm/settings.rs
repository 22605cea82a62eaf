//! The algorithms as users name them.

use std::time::Duration;

use super::rule::{Tokens, tokens};
#[cfg(feature = "calendar")]
use super::zone::Zone;
use crate::error::ConfigError;
use crate::quota::MAX_PERIOD;
use crate::quota::Quota;
use crate::time::{Nanos, nanos};

pub(super) const MAX_COLD_FACTOR: f64 = 1_000.0;

/// Any of the algorithms, for code that chooses one at run time. Each converts into it.
///
/// So does a bare [`Quota`]. In a new limiter that means [`Gcra`]; given to an existing limiter,
/// it keeps that limiter's algorithm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Algorithm {
    pub(crate) quota: Quota,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Unchosen,
    Bucket {
        level: Option<u64>,
        stepped: bool,
    },
    FixedWindow {
        #[cfg(feature = "calendar")]
        zone: Zone,
    },
    SlidingWindow,
    SlidingLog,
    LeakyBucket {
        at_once: u64,
    },
    WarmUp {
        period: Nanos,
        cold_factor: f64,
    },
    /// The quota's burst is the number of permits, or the most if it adapts.
    Concurrency {
        /// The bounds as they were given. A later bare quota replaces the maximum.
        adaptive: Option<(u32, u32)>,
    },
}

/// What a budget's state is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Word,
    Log,
    Permits,
}

impl Algorithm {
    pub(crate) fn family(&self) -> Family {
        match self.kind {
            Kind::SlidingLog => Family::Log,
            Kind::Concurrency { .. } => Family::Permits,
            _ => Family::Word,
        }
    }

    /// What `self` means when it is given to a limiter that runs `current`.
    pub(crate) fn replacing(self, current: &Self) -> Result<Self, ConfigError> {
        match (self.kind, current.family()) {
            (Kind::Unchosen, _) => Ok(Self { kind: current.kind, ..self }),
            (_, family) if (family == Family::Permits) == (self.family() == Family::Permits) => {
                Ok(self)
            }
            _ => Err(ConfigError::new(
                "a limiter cannot change to or from `Concurrency`; build a new one",
            )),
        }
    }

    /// The fewest and the most permits, if the limit adapts.
    pub(crate) fn adaptive_bounds(&self) -> Option<(u32, u32)> {
        let Kind::Concurrency { adaptive: Some((min, _)) } = self.kind else { return None };
        let burst = if self.quota.refuses_all() { 0 } else { self.quota.burst() };
        let max = burst.try_into().unwrap_or(u32::MAX);
        Some((min.min(max), max))
    }

    /// An error if the limit adapts. `place` is where it was to be kept.
    pub(crate) fn expect_fixed(&self, place: &str) -> Result<(), ConfigError> {
        self.adaptive_bounds().map_or(Ok(()), |_| {
            Err(ConfigError::new(format!(
                "an adaptive limit measures one backend from one process, so it cannot be {place}; \
                 use a `Limiter` for each backend, or `Concurrency::new`"
            )))
        })
    }

    /// What a new limiter counts as already spent.
    pub(crate) fn spent_at_start(&self) -> Result<Tokens, ConfigError> {
        let Kind::Bucket { level: Some(level), .. } = self.kind else { return Ok(0) };
        let burst = self.quota.burst();
        burst.checked_sub(level).map(tokens).ok_or_else(|| {
            ConfigError::new(format!(
                "expected a starting level of at most the burst, {burst}, found {level}"
            ))
        })
    }

    pub(super) fn check_options(&self) -> Result<(), ConfigError> {
        Err(ConfigError::new(match self.kind {
            Kind::Concurrency { adaptive: Some((min, max)) } if min == 0 || min > max => {
                format!("expected an adaptive limit with 1 <= min <= max, found {min} and {max}")
            }
            Kind::Bucket { stepped: true, .. }
            | Kind::FixedWindow { .. }
            | Kind::SlidingWindow
            | Kind::SlidingLog
                if self.quota.needs_steady_refill() =>
            {
                let (count, period) = (self.quota.count(), self.quota.period());
                format!(
                    "expected a whole count for a window or a stepped bucket, found a fraction; \
                     for example `{count}/{}`",
                    humantime::format_duration(period)
                )
            }
            Kind::LeakyBucket { at_once: 0 } => {
                "expected a leaky bucket to let at least 1 go at once, found 0".into()
            }
            Kind::WarmUp { period, .. } if period > MAX_PERIOD => {
                format!(
                    "expected a warm-up of at most 366 days, found {}",
                    humantime::format_duration(Duration::from_nanos(period))
                )
            }
            Kind::WarmUp { cold_factor, .. } if !(1.0..=MAX_COLD_FACTOR).contains(&cold_factor) => {
                format!(
                    "expected a cold factor from 1 to {MAX_COLD_FACTOR}, found {cold_factor}; for example 3"
                )
            }
            _ => return Ok(()),
        }))
    }
}

impl From<Quota> for Algorithm {
    fn from(quota: Quota) -> Self {
        Self { quota, kind: Kind::Unchosen }
    }
}

/// Declares each algorithm's type, and `new(quota)` for those that name their kind.
macro_rules! algorithms {
    ($($(#[$doc:meta])* $name:ident $(= $kind:expr)?;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[must_use]
        pub struct $name(Algorithm);

        $(impl $name {
            /// This algorithm, enforcing `quota`.
            pub const fn new(quota: Quota) -> Self {
                Self(Algorithm { quota, kind: $kind })
            }
        })?

        impl From<$name> for Algorithm {
            fn from(algorithm: $name) -> Self {
                algorithm.0
            }
        }
    )*};
}

algorithms! {
    /// The generic cell rate algorithm, and the default: a burst at once, then the steady rate.
    ///
    /// In any span `t` it admits at most `burst + rate × t`.
    Gcra = Kind::Bucket { level: None, stepped: false };

    /// [`Gcra`] with a starting level, or with refill in steps.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickgate::{Limiter, ManualClock, Quota, TokenBucket};
    ///
    /// let clock = ManualClock::new();
    /// let bucket = TokenBucket::new(Quota::per_second(10).with_burst(50)).starting_at(5).stepped();
    /// let limiter = Limiter::builder(bucket).clock(clock.clone()).build();
    /// clock.advance(Duration::from_millis(999));
    /// assert_eq!(limiter.peek().remaining(), 5);
    /// clock.advance(Duration::from_millis(1));
    /// assert_eq!(limiter.peek().remaining(), 15);
    /// ```
    TokenBucket = Kind::Bucket { level: None, stepped: false };

    /// The quota's count in each period of the wall clock: each minute from its first second, and each
    /// day from midnight UTC.
    ///
    /// With the feature `calendar`, weeks start on Monday, months and years are the calendar's, and
    /// `in_zone` names a time zone. Without it, building a window of weeks, months or years is an error.
    ///
    /// A span of one period that crosses a boundary can hold twice the count.
    FixedWindow = Kind::FixedWindow {
        #[cfg(feature = "calendar")]
        zone: Zone::UTC,
    };

    /// A fixed window that also counts the previous one, weighted by how much of it a sliding
    /// window would still cover.
    ///
    /// It admits at most the count in each fixed window. It takes rates up to about 2 billion a
    /// second; building it for more may be an error.
    SlidingWindow = Kind::SlidingWindow;

    /// Exact: never more than the quota's count in any span of one period.
    ///
    /// It remembers each admission in 16 bytes, and a check takes that key's lock. See
    /// [`Builder::max_log_bytes`](crate::Builder::max_log_bytes) for the bound on the total.
    ///
    /// ```
    /// use tickgate::{KeyedLimiter, SlidingLog};
    ///
    /// let logins = KeyedLimiter::<String>::new(SlidingLog::new("5/15m".parse()?));
    /// assert_eq!((0..9).filter(|_| logins.check("alice").is_ok()).count(), 5);
    /// # Ok::<(), tickgate::ConfigError>(())
    /// ```
    SlidingLog = Kind::SlidingLog;

    /// A queue that lets requests out evenly, and refuses the overflow at once.
    ///
    /// The quota's burst is the depth, which counts the request that is leaving. `reserve` and
    /// `acquire` join the queue; `check` passes only what needs no wait.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickgate::{LeakyBucket, Limiter, ManualClock, Quota};
    ///
    /// let queue = LeakyBucket::new(Quota::per_second(10).with_burst(3));
    /// let limiter = Limiter::builder(queue).clock(ManualClock::new()).build();
    /// let delay = || limiter.reserve(1, Duration::MAX).ok().map(|slot| slot.delay().as_millis());
    /// assert_eq!([delay(), delay(), delay(), delay()], [Some(0), Some(100), Some(200), None]);
    /// ```
    LeakyBucket = Kind::LeakyBucket { at_once: 1 };

    /// Even pacing that starts slow, reaches the full rate with use, and cools when idle.
    ///
    /// A request waits only for the cost of those before it. The quota's burst is the largest cost
    /// of one request. It takes rates up to 50 million a second.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickgate::{Limiter, ManualClock, Quota, WarmUp};
    ///
    /// let warm_up = WarmUp::new(Quota::per_second(2), Duration::from_secs(4));
    /// let limiter = Limiter::builder(warm_up).clock(ManualClock::new()).build();
    /// limiter.check()?;
    /// assert_eq!(limiter.check().unwrap_err().retry_after(), Some(Duration::from_millis(1375)));
    /// # Ok::<(), tickgate::Denied>(())
    /// ```
    WarmUp;

    /// A limit on work in flight, not on a rate. Work holds a [`Permit`](crate::Permit).
    ///
    /// ```
    /// use tickgate::{Concurrency, Limiter};
    ///
    /// let limiter = Limiter::new(Concurrency::new(1));
    /// let permit = limiter.try_permit(1)?;
    /// assert!(limiter.try_permit(1).is_err());
    /// drop(permit);
    /// assert!(limiter.try_permit(1).is_ok());
    /// # Ok::<(), tickgate::Denied>(())
    /// ```
    Concurrency;
}

impl TokenBucket {
    /// Starts with `tokens`, at most the burst, instead of full. The level counts from when the
    /// limiter is built, for every key alike.
    pub const fn starting_at(mut self, tokens: u64) -> Self {
        if let Kind::Bucket { level, .. } = &mut self.0.kind {
            *level = Some(tokens);
        }
        self
    }

    /// Adds the quota's count in one piece at the end of each period. A span `t` then holds at most
    /// `burst + count × ⌈t / period⌉`.
    pub const fn stepped(mut self) -> Self {
        if let Kind::Bucket { stepped, .. } = &mut self.0.kind {
            *stepped = true;
        }
        self
    }
}

#[cfg(feature = "calendar")]
impl FixedWindow {
    /// Starts each window at midnight in this IANA time zone, instead of UTC. The period must be
    /// whole days, weeks, months or years.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickgate::{FixedWindow, Limiter, ManualClock};
    ///
    /// // Midnight in New York, on the day that its clocks go forward.
    /// let clock = ManualClock::at(humantime::parse_rfc3339("2027-03-14T05:00:00Z")?);
    /// let daily = FixedWindow::new("1000/day".parse()?).in_zone("America/New_York")?;
    /// let limiter = Limiter::builder(daily).clock(clock).build();
    /// assert_eq!(limiter.check()?.reset_after(), Duration::from_secs(23 * 3600));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the system's database has no such zone.
    pub fn in_zone(self, name: &str) -> Result<Self, ConfigError> {
        Ok(Self(Algorithm { kind: Kind::FixedWindow { zone: Zone::named(name)? }, ..self.0 }))
    }
}

impl LeakyBucket {
    /// Lets the first `count` go with no wait, instead of only the first. The depth is the most.
    pub const fn at_once(self, count: u64) -> Self {
        Self(Algorithm { kind: Kind::LeakyBucket { at_once: count }, ..self.0 })
    }
}

impl WarmUp {
    /// Reaches the quota's rate after `period` of full use, from a third of it. With a period of
    /// zero it paces at the full rate from the start.
    pub const fn new(quota: Quota, period: Duration) -> Self {
        Self(Algorithm { quota, kind: Kind::WarmUp { period: nanos(period), cold_factor: 3.0 } })
    }

    /// How many times slower it runs when cold: from 1 to 1,000.
    pub const fn cold_factor(mut self, factor: f64) -> Self {
        if let Kind::WarmUp { cold_factor, .. } = &mut self.0.kind {
            *cold_factor = factor;
        }
        self
    }
}

impl Concurrency {
    /// At most `permits` held at once.
    pub const fn new(permits: u32) -> Self {
        Self(Algorithm {
            quota: Quota::per_second(permits),
            kind: Kind::Concurrency { adaptive: None },
        })
    }

    /// A limit that finds the backend's capacity by itself, from `min` to `max` permits.
    ///
    /// It rises while permits are held no longer than without load. It falls when they are held
    /// longer, or the work [fails](crate::Permit::fail). It is for one backend as one process sees
    /// it, so building a `KeyedLimiter` or a shared limiter with it is an error.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickgate::{Concurrency, Limiter, ManualClock};
    ///
    /// let clock = ManualClock::new();
    /// let backend = Limiter::builder(Concurrency::adaptive(2, 500)).clock(clock.clone()).build();
    /// assert_eq!(backend.peek().limit(), 20);
    /// for _ in 0..100 {
    ///     let mut permit = backend.try_permit(1)?;
    ///     clock.advance(Duration::from_secs(1));
    ///     permit.fail(); // The call timed out.
    /// }
    /// assert_eq!(backend.peek().limit(), 2);
    /// # Ok::<(), tickgate::Denied>(())
    /// ```
    pub const fn adaptive(min: u32, max: u32) -> Self {
        let kind = Kind::Concurrency { adaptive: Some((min, max)) };
        Self(Algorithm { quota: Quota::per_second(max), kind })
    }
}
