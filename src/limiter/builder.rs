use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::inner::LimiterInner;
use super::names::keep_name;
use super::reporting::Reporting;
use super::state_file::{SavedLimit, StateFile};
use crate::algorithm::Algorithm;
use crate::budget::{Budgets, WhenFull};
use crate::clock::Clock;
use crate::error::{ConfigError, or_panic};
use crate::key::{Seeds, Width};
use crate::time::nanos;

pub(crate) const DEFAULT_MAX_KEYS: usize = 1 << 20;
/// 32 to 48 GiB of table. Past that, a slip of the finger is likelier than a need.
const MAX_PREALLOCATED: usize = 1 << 30;

/// The usual width of a limiter's keys, and a way to the name of their type.
type Keys = (Width, fn() -> String);

/// The settings of a [`Limiter`](crate::Limiter) or a [`KeyedLimiter`](crate::KeyedLimiter) that
/// is yet to be built.
///
/// ```
/// use tickgate::{KeyedLimiter, Quota, Reason, WhenFull};
///
/// let users = KeyedLimiter::<u64>::builder(Quota::per_hour(5))
///     .max_keys(1)
///     .when_full(WhenFull::Refuse)
///     .build();
/// assert!(users.check(1).is_ok());
/// assert_eq!(users.check(2).unwrap_err().reason(), Reason::TableFull);
/// ```
#[must_use = "a builder does nothing until `build` is called"]
pub struct Builder<L> {
    algorithm: Algorithm,
    clock: Option<Clock>,
    keys: Option<Keys>,
    state_file: Option<PathBuf>,
    pub(super) remembers_keys: bool,
    pub(super) max_keys: usize,
    pub(super) preallocated: usize,
    pub(super) when_full: WhenFull,
    max_log_bytes: Option<usize>,
    lockout: Duration,
    name: Cow<'static, str>,
    pub(super) is_striped: bool,
    shadow: bool,
    counted: bool,
    wrap: fn(Arc<LimiterInner>) -> L,
}

impl<L> Builder<L> {
    pub(crate) fn new(
        algorithm: Algorithm,
        keys: Option<Keys>,
        wrap: fn(Arc<LimiterInner>) -> L,
    ) -> Self {
        Self {
            algorithm,
            clock: None,
            keys,
            state_file: None,
            remembers_keys: false,
            max_keys: DEFAULT_MAX_KEYS,
            preallocated: 0,
            when_full: WhenFull::default(),
            max_log_bytes: None,
            lockout: Duration::ZERO,
            name: Cow::Borrowed(""),
            is_striped: false,
            shadow: false,
            counted: false,
            wrap,
        }
    }

    /// Takes time from a [`Clock`] or a [`ManualClock`](crate::ManualClock) instead of the TSC.
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = Some(clock.into());
        self
    }

    /// Names the limit in its answers and its metrics. Answers can outlive their limiter, so each
    /// different `String` is kept for the life of the process, up to 65,536 of them.
    pub fn name(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        self.name = name.into();
        self
    }

    /// Shadow mode, for trying a limit out: it keeps the same accounts, but neither refuses nor
    /// delays. [`Allowed::would_deny`](crate::Allowed::would_deny) tells what it would have refused.
    pub fn shadow(mut self, shadow: bool) -> Self {
        self.shadow = shadow;
        self
    }

    /// Counts decisions in `tickgate_decisions_total`, through the `metrics` crate. The label `limit`
    /// is the [name](Self::name), which must be set, and `outcome` is `admitted`, `refused` or
    /// `would_refuse`. Keys are never labels.
    #[cfg(feature = "metrics")]
    pub fn metrics(mut self, counted: bool) -> Self {
        self.counted = counted;
        self
    }

    /// The most that all [`SlidingLog`](crate::SlidingLog)s of this limiter hold beyond their first
    /// eight entries; 256 MiB by default. A log that may not grow adds to its newest entry, so it
    /// still never admits too many, but may refuse early.
    pub fn max_log_bytes(mut self, bytes: usize) -> Self {
        self.max_log_bytes = Some(bytes);
        self
    }

    /// Blocks a budget for `time` when a request or a charge leaves it with nothing. A refund that
    /// leaves something lifts the block again, so a success that is refunded does not count.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickgate::{KeyedLimiter, Reason, SlidingLog};
    ///
    /// let logins = KeyedLimiter::<String>::builder(SlidingLog::new("5/15min".parse()?))
    ///     .lockout(Duration::from_secs(15 * 60))
    ///     .build();
    /// assert!((0..5).all(|_| logins.check("alice").is_ok()));
    /// assert_eq!(logins.check("alice").unwrap_err().reason(), Reason::Blocked);
    /// # Ok::<(), tickgate::ConfigError>(())
    /// ```
    pub fn lockout(mut self, time: Duration) -> Self {
        self.lockout = time;
        self
    }

    /// Starts from what [`save`](crate::KeyedLimiter::save) last wrote to `path`, if there is such a
    /// file. The time since then counts as passed, and a new quota applies as in `set_quota`.
    ///
    /// ```
    /// use tickgate::{KeyedLimiter, Quota};
    ///
    /// # let directory = tempfile::tempdir()?;
    /// # let path = directory.path().join("users.state");
    /// let start = || KeyedLimiter::<String>::builder(Quota::per_day(10)).state_file(&path).try_build();
    /// let users = start()?;
    /// users.check_n("alice", 4)?;
    /// users.save()?;
    /// assert_eq!(start()?.peek("alice").remaining(), 6);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn state_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.state_file = Some(path.into());
        self
    }

    /// Builds the limiter.
    ///
    /// # Panics
    ///
    /// Where `try_build` returns an error. Use [`try_build`](Self::try_build) for settings that come from
    /// outside the program. A bare [`Quota`](crate::Quota) is always in range.
    #[track_caller]
    pub fn build(self) -> L {
        or_panic(self.try_build())
    }

    /// Builds the limiter.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the state file cannot be read, is damaged, or is for another
    /// type of key. The file is then left as it is.
    pub fn try_build(self) -> Result<L, ConfigError> {
        let Some(path) = &self.state_file else { return self.build_from(None, None) };
        let purpose = self.keys.map(|(_, name)| format!("keys of type {}", name()));
        let file =
            Arc::new(StateFile::new(path, purpose.unwrap_or("a limiter with no keys".into()))?);
        file.load(|saved| self.build_from(saved.first(), Some(Arc::clone(&file))))
    }

    /// Builds a limiter that goes on from `saved`, unless only one of the two has keys.
    pub(crate) fn build_from(
        self,
        saved: Option<&SavedLimit<'_>>,
        state_file: Option<Arc<StateFile>>,
    ) -> Result<L, ConfigError> {
        let preallocated = self.preallocated.min(self.max_keys);
        if self.max_keys == 0 {
            return Err(ConfigError::new("expected `max_keys` of at least 1, found 0"));
        } else if preallocated > MAX_PREALLOCATED {
            return Err(ConfigError::new(format!(
                "expected to preallocate at most {MAX_PREALLOCATED} keys, found {preallocated}"
            )));
        } else if self.counted && self.name.is_empty() {
            return Err(ConfigError::new(
                "metrics need the limit's name; for example `.name(\"per_user\")`",
            ));
        }
        let clock = self.clock.unwrap_or_default();
        let budgets = Budgets::new(self.algorithm, clock, self.keys.is_some(), self.counted)?;
        if budgets.gives_permits() && !self.lockout.is_zero() {
            return Err(ConfigError::new(
                "a concurrency limit never runs out, so it takes no `lockout`",
            ));
        } else if !self.lockout.is_zero() {
            budgets.set_lockout(nanos(self.lockout));
        }
        if let Some(bytes) = self.max_log_bytes {
            budgets.set_max_log_bytes(bytes);
        }
        if let Some((width, _)) = self.keys {
            budgets.set_max_keys(self.max_keys);
            budgets.set_when_full(self.when_full);
            budgets.preallocate(width, preallocated);
        }
        let saved = saved.filter(|saved| saved.seeds.is_some() == self.keys.is_some());
        saved.map(|saved| saved.restore(&budgets)).transpose()?;
        budgets.set_striped(self.is_striped);
        let saved_seeds = saved.and_then(|saved| saved.seeds.clone());
        let seeds = self.keys.map(|_| saved_seeds.unwrap_or_else(Seeds::new));
        let reporting = Reporting::new(keep_name(self.name)?, self.shadow, self.counted);
        Ok((self.wrap)(LimiterInner::new(
            budgets,
            reporting,
            seeds,
            self.remembers_keys,
            state_file,
        )))
    }
}

impl<L> fmt::Debug for Builder<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("algorithm", &self.algorithm).finish_non_exhaustive()
    }
}
