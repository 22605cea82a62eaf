use std::sync::Arc;
use std::time::Duration;

use super::key::Stem;
use super::limiter::Limit;
use super::memory::Memory;
use super::{Redis, SharedLimiter, WhenDown};
use crate::limiter::Reporting;
use crate::sync::AtomicU64;
use crate::time::nanos;
use crate::{Algorithm, ConfigError};

/// The settings of a [`SharedLimiter`] that is yet to be built.
#[derive(Debug)]
#[must_use = "a builder does nothing until `build` is called"]
pub struct SharedBuilder {
    redis: Redis,
    name: &'static str,
    algorithm: Algorithm,
    is_leased: bool,
    when_down: WhenDown,
    max_keys: Option<usize>,
    recheck_after: Duration,
    shadow: bool,
    counted: bool,
}

impl SharedBuilder {
    pub(super) fn new(redis: &Redis, name: &'static str, algorithm: Algorithm) -> Self {
        Self {
            redis: redis.clone(),
            name,
            algorithm,
            is_leased: false,
            when_down: WhenDown::default(),
            max_keys: None,
            recheck_after: Duration::MAX,
            shadow: false,
            counted: false,
        }
    }

    /// Takes tokens from Redis in batches and spends them here, instead of asking on each check.
    ///
    /// The servers together never admit more than Redis granted. But tokens can be spent up to a
    /// second after they were taken, so each server adds two batches to the bound on any one span.
    /// A batch is this server's demand in 100 ms. It is at most what the quota gives in that time,
    /// or a hundredth of the burst if that is more, and never over a quarter of the burst. A limit
    /// whose batch could not reach 4 stays exact.
    pub fn leased(mut self, leased: bool) -> Self {
        self.is_leased = leased;
        self
    }

    /// How to decide when Redis does not answer in time.
    pub fn when_down(mut self, policy: WhenDown) -> Self {
        self.when_down = policy;
        self
    }

    /// The [`max_keys`](crate::Builder::max_keys) of the local limiter that stands in for Redis.
    pub fn max_keys(mut self, keys: usize) -> Self {
        self.max_keys = Some(keys);
        self
    }

    /// The longest that a refusal is repeated without asking Redis, and so the longest before a
    /// `refund` or `reset` on another server is seen. By default that is until its retry time, and
    /// at most a second once this limiter has itself given anything back. Where it leases, it is
    /// always a second.
    pub fn recheck_after(mut self, longest: Duration) -> Self {
        self.recheck_after = longest;
        self
    }

    /// As [`Builder::shadow`](crate::Builder::shadow).
    pub fn shadow(mut self, shadow: bool) -> Self {
        self.shadow = shadow;
        self
    }

    /// As [`Builder::metrics`](crate::Builder::metrics). Decisions made without Redis are also
    /// counted in `tickgate_degraded_total`, with the label `limit`.
    #[cfg(feature = "metrics")]
    pub fn metrics(mut self, counted: bool) -> Self {
        self.counted = counted;
        self
    }

    /// Builds the limiter, with no I/O.
    ///
    /// # Errors
    ///
    /// If the algorithm cannot be shared, or the name, quota or another setting is out of range.
    pub fn build(self) -> Result<SharedLimiter, ConfigError> {
        if self.max_keys == Some(0) {
            return Err(ConfigError::new("expected `max_keys` of at least 1, found 0"));
        }
        let limit = Limit {
            stem: Stem::new(&self.redis.0.prefix, self.name)?,
            redis: self.redis,
            reporting: Reporting::new(self.name, self.shadow, self.counted),
            #[cfg(feature = "metrics")]
            is_counted: self.counted,
            memory: Memory::new(),
            trust: AtomicU64::new(nanos(self.recheck_after)),
            is_leased: self.is_leased,
            when_down: self.when_down,
            max_keys: self.max_keys,
        };
        SharedLimiter::enforcing(Arc::new(limit), self.algorithm)
    }
}
