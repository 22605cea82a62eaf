use std::fmt;
use std::sync::Arc;

use crate::budget::{Budgets, Sizes};
use crate::error::or_panic;
use crate::key::Seeds;
use crate::limiter::LimiterInner;
use crate::limiter::Reporting;
use crate::{Algorithm, Clock, ConfigError, KeyedLimiter, WhenFull};

const DEFAULT_MAX_KEYS: usize = 1 << 20;
const DEFAULT_MAX_LOG_BYTES: usize = 256 << 20;
/// 32 to 48 GiB of table. Past that, a slip of the finger is likelier than a need.
const MAX_PREALLOCATED: usize = 1 << 30;

/// The settings of a [`Limiter`](crate::Limiter) or a [`KeyedLimiter`] that is yet to be built.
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
    sizes: Sizes,
    name: &'static str,
    shadow: bool,
    counted: bool,
    pub(crate) seeds: Seeds,
    wrap: fn(Arc<LimiterInner>) -> L,
}

impl<L> Builder<L> {
    pub(crate) fn new(
        algorithm: Algorithm,
        wide_keys: Option<bool>,
        wrap: fn(Arc<LimiterInner>) -> L,
    ) -> Self {
        let sizes = Sizes {
            wide_keys,
            max_keys: DEFAULT_MAX_KEYS,
            preallocated: 0,
            when_full: WhenFull::default(),
            max_log_bytes: DEFAULT_MAX_LOG_BYTES,
        };
        Self {
            algorithm,
            clock: None,
            sizes,
            name: "",
            shadow: false,
            counted: false,
            seeds: Seeds::new(),
            wrap,
        }
    }

    /// Takes time from a [`Clock`] or a [`ManualClock`](crate::ManualClock) instead of the TSC.
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = Some(clock.into());
        self
    }

    /// Names the limit in its answers and its metrics.
    pub fn name(mut self, name: &'static str) -> Self {
        self.name = name;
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
        self.sizes.max_log_bytes = bytes;
        self
    }

    /// Builds the limiter.
    ///
    /// # Panics
    ///
    /// If a setting is out of range. Use [`try_build`](Self::try_build) for settings that come from
    /// outside the program. A bare [`Quota`](crate::Quota) is always in range.
    #[track_caller]
    pub fn build(self) -> L {
        or_panic(self.try_build())
    }

    /// Builds the limiter.
    ///
    /// # Errors
    ///
    /// If a setting is out of range.
    pub fn try_build(self) -> Result<L, ConfigError> {
        let preallocated = self.sizes.preallocated.min(self.sizes.max_keys);
        if self.sizes.max_keys == 0 {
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
        let budgets = Budgets::new(&self.algorithm, self.clock.unwrap_or_default(), self.sizes)?;
        let reporting = Reporting::new(self.name, self.shadow, self.counted);
        Ok((self.wrap)(LimiterInner::new(self.algorithm, budgets, reporting, self.seeds)))
    }
}

impl<K> Builder<KeyedLimiter<K>> {
    /// The most keys to track; 2^20 by default. Memory is taken only as keys come.
    pub fn max_keys(mut self, keys: usize) -> Self {
        self.sizes.max_keys = keys;
        self
    }

    /// Takes the memory for this many keys, at most `max_keys`, at once. Up to that many, no check
    /// pauses for the table to grow.
    pub fn preallocate(mut self, keys: usize) -> Self {
        self.sizes.preallocated = keys;
        self
    }

    /// What to do with a new key when the table is full.
    pub fn when_full(mut self, policy: WhenFull) -> Self {
        self.sizes.when_full = policy;
        self
    }
}

impl<L> fmt::Debug for Builder<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("algorithm", &self.algorithm).finish_non_exhaustive()
    }
}
