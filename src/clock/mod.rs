//! Where time comes from. Every source counts nanoseconds from an origin of its own.

mod cached;
mod manual;
mod tsc;

use std::fmt;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime};

use cached::Cached;
pub(crate) use manual::Alarm;
pub use manual::ManualClock;
pub(crate) use tsc::MARK_EVERY;
use tsc::Tsc;

use crate::raw::{self, cold};
use crate::time::{Nanos, nanos};

/// The source of a limiter's time. Clones read the same time.
///
/// The default is the processor's counter (the TSC). The OS clock takes over by itself if the
/// kernel distrusts the counter, or one core's is seen to be behind another's.
///
/// ```
/// use tickgate::{Clock, Limiter, Quota};
///
/// let limiter = Limiter::builder(Quota::per_hour(1)).clock(Clock::os()).build();
/// assert!(limiter.check().is_ok());
/// assert!(limiter.check().is_err());
/// ```
#[derive(Clone)]
pub struct Clock(Arc<Source>);

enum Source {
    Tsc(&'static Tsc),
    Cached(Arc<Cached>),
    Os(Instant),
    Manual(ManualClock),
    #[cfg(feature = "tokio")]
    Tokio(tokio::time::Instant),
}

impl Clock {
    /// The operating system's monotonic clock.
    pub fn os() -> Self {
        Self(Source::Os(Instant::now()).into())
    }

    /// The default clock, copied to memory each millisecond by a thread that ends with the last
    /// clone. A check then costs no clock reading.
    ///
    /// A request that only just misses reads the real clock, so a small burst still gets the full
    /// rate. So does one refusal in 256 on each thread, so a stalled thread cannot freeze a limiter.
    /// In return a charge may be dated early by the copy's age `a`, and the bound on any span `t`
    /// becomes `burst + rate × (t + a)`.
    ///
    /// # Panics
    ///
    /// If the thread cannot be started.
    pub fn cached() -> Self {
        Self::try_cached().expect("cannot start the cached clock's thread")
    }

    /// As [`cached`](Self::cached).
    ///
    /// # Errors
    ///
    /// Where that panics.
    pub fn try_cached() -> std::io::Result<Self> {
        Ok(Self(Source::Cached(Cached::start(Tsc::shared())?).into()))
    }

    /// Tokio's clock, which `tokio::time::pause` stops and `tokio::time::advance` moves. It is for tests,
    /// and its date starts at the Unix epoch.
    #[cfg(feature = "tokio")]
    pub fn tokio() -> Self {
        Self(Source::Tokio(tokio::time::Instant::now()).into())
    }

    #[inline(always)]
    pub(crate) fn now(&self) -> Nanos {
        match &*self.0 {
            Source::Tsc(tsc) => tsc.now(),
            Source::Cached(cached) => cached.now(),
            #[cfg(tickgate_loom)]
            Source::Manual(manual) => manual.quick(),
            _ => {
                cold();
                self.fresh()
            }
        }
    }

    /// A reading that is no older than the loads before it.
    #[inline(never)]
    pub(crate) fn fresh(&self) -> Nanos {
        match &*self.0 {
            Source::Tsc(tsc) => tsc.fresh(),
            Source::Cached(cached) => cached.fresh(),
            Source::Os(origin) => nanos(origin.elapsed()),
            Source::Manual(manual) => manual.now(),
            #[cfg(feature = "tokio")]
            Source::Tokio(origin) => nanos(origin.elapsed()),
        }
    }

    /// What `tsc_now` needs, or zero if this clock cannot be read that way.
    #[inline]
    pub(crate) fn tsc_scale(&self) -> u64 {
        match &*self.0 {
            Source::Tsc(tsc) if raw::HAS_TICKS => tsc.wide_scale(),
            _ => 0,
        }
    }

    /// `now`, from a copy of `tsc_scale` and no other memory.
    #[inline(always)]
    pub(crate) fn tsc_now(scale: u64) -> Nanos {
        raw::ticks().map_or(0, |ticks| tsc::scaled_widely(ticks, scale))
    }

    /// What to add to a reading to get Unix time.
    pub(crate) fn wall_offset(&self) -> i64 {
        let measure = || {
            let (before, wall, after) = (self.fresh(), SystemTime::now(), self.fresh());
            let unix = nanos(wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
            (after.wrapping_sub(before), unix.wrapping_sub(after).cast_signed())
        };
        match &*self.0 {
            Source::Manual(manual) => manual.start().cast_signed(),
            #[cfg(feature = "tokio")]
            Source::Tokio(_) => 0,
            // The quicker of two, since a thread can be descheduled between its readings.
            _ => measure().min(measure()).1,
        }
    }

    /// The wall clock's time since the Unix epoch.
    #[cfg(feature = "__request")]
    pub(crate) fn unix_now(&self) -> Nanos {
        self.fresh().saturating_add_signed(self.wall_offset())
    }

    /// Whether a refusal on a reading from `now` needs a fresh one to stand. `fits_after` tells if
    /// the request would pass that much later.
    #[inline(always)]
    pub(crate) fn needs_fresh_reading(&self, fits_after: impl Fn(Nanos) -> bool) -> bool {
        match &*self.0 {
            Source::Tsc(_) => fits_after(tsc::MAX_LAG),
            Source::Cached(_) => Self::doubts_cached(fits_after),
            // A model's clock stands in for the counter.
            _ => crate::sync::MODEL && fits_after(tsc::MAX_LAG),
        }
    }

    /// `now`, if this is the cached clock.
    #[inline(always)]
    pub(crate) fn cached_now(&self) -> Option<Nanos> {
        if let Source::Cached(cached) = &*self.0 { Some(cached.now()) } else { None }
    }

    /// `needs_fresh_reading`, for the cached clock.
    #[inline(always)]
    pub(crate) fn doubts_cached(fits_after: impl Fn(Nanos) -> bool) -> bool {
        fits_after(cached::MAX_LAG) || cached::is_audit_due()
    }

    /// Tells the clock that `reading` went into a budget, where other cores will meet it.
    pub(crate) fn used(&self, reading: Nanos) {
        match &*self.0 {
            Source::Tsc(tsc) => tsc.mark(reading),
            // On an older reading, the budget would seem to be a token short.
            Source::Cached(cached) => cached.advance_to(reading),
            _ => {}
        }
    }

    /// Whether a reading of one is sure to be a reading of the other.
    #[inline(always)]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || self
                .as_manual()
                .zip(other.as_manual())
                .is_some_and(|(own, other)| own.is_same(other))
    }

    /// The clock itself, if it moves only when told to. Timers are then of no use.
    pub(crate) fn as_manual(&self) -> Option<&ManualClock> {
        match &*self.0 {
            Source::Manual(manual) => Some(manual),
            _ => None,
        }
    }

    /// How much of the time that a sleeper overslept is made up for. It covers a coarse timer, and
    /// no more, so that a stalled process does not let its whole queue out at once. A test's clock
    /// stands for every instant that it skips.
    pub(crate) fn catch_up(&self) -> Nanos {
        match &*self.0 {
            Source::Tsc(_) | Source::Cached(_) | Source::Os(_) => nanos(Duration::from_millis(20)),
            _ => Nanos::MAX,
        }
    }
}

impl Default for Clock {
    /// The first call in a process calibrates the counter, which takes up to 200 ms.
    fn default() -> Self {
        static SHARED: LazyLock<Clock> = LazyLock::new(|| Clock(Source::Tsc(Tsc::shared()).into()));
        SHARED.clone()
    }
}

impl From<ManualClock> for Clock {
    fn from(manual: ManualClock) -> Self {
        Self(Source::Manual(manual).into())
    }
}

/// Names the source in use: `Clock(tsc)`, or `Clock(os)` once the OS clock has taken over.
impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = match &*self.0 {
            Source::Tsc(tsc) if tsc.is_trusted() => "tsc",
            Source::Tsc(_) | Source::Os(_) => "os",
            Source::Cached(_) => "cached",
            Source::Manual(_) => "manual",
            #[cfg(feature = "tokio")]
            Source::Tokio(_) => "tokio",
        };
        write!(f, "Clock({source})")
    }
}
