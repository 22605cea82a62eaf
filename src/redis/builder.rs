use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::cache::{DEFAULT_MAX_KEYS, KeyCache};
use super::client::Redis;
use super::key::stem;
use super::limit::Limit;
use super::limiter::SharedLimiter;
use super::when_down::{StandIns, WhenDown};
use crate::limiter::Reporting;
use crate::sync::{AtomicU8, AtomicU64};
use crate::time::nanos;
use crate::{Algorithm, ConfigError};

const PERMIT_TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(86_400);

/// The settings of a [`SharedLimiter`] that is yet to be built.
#[derive(Debug)]
#[must_use = "a builder does nothing until `build` is called"]
pub struct SharedBuilder {
    redis: Redis,
    name: Cow<'static, str>,
    algorithm: Algorithm,
    is_leased: bool,
    when_down: WhenDown,
    max_keys: usize,
    recheck_after: Duration,
    lockout: Duration,
    permit_timeout: Duration,
    shadow: bool,
    counted: bool,
}

impl SharedLimiter {
    /// A limiter that asks Redis on each check. It does no I/O.
    ///
    /// # Errors
    ///
    /// As [`SharedBuilder::build`].
    pub fn new(
        redis: &Redis,
        name: impl Into<Cow<'static, str>>,
        algorithm: impl Into<Algorithm>,
    ) -> Result<Self, ConfigError> {
        Self::builder(redis, name, algorithm).build()
    }

    /// Starts a limiter that leases, or has other settings of its own.
    pub fn builder(
        redis: &Redis,
        name: impl Into<Cow<'static, str>>,
        algorithm: impl Into<Algorithm>,
    ) -> SharedBuilder {
        SharedBuilder {
            redis: redis.clone(),
            name: name.into(),
            algorithm: algorithm.into(),
            is_leased: false,
            when_down: WhenDown::default(),
            max_keys: DEFAULT_MAX_KEYS,
            recheck_after: Duration::from_secs(1),
            lockout: Duration::ZERO,
            permit_timeout: Duration::from_secs(15),
            shadow: false,
            counted: false,
        }
    }
}

impl SharedBuilder {
    /// Takes tokens from Redis in batches and spends them here, instead of asking on each check.
    ///
    /// The servers together never admit more than Redis granted. But tokens can be spent up to a
    /// second after they were taken, so each server adds two batches to the bound on any one span.
    /// A batch is this server's demand in 100 ms. It is at most what the quota gives in that time,
    /// or 1/256 of what is left if that is more, and never over a quarter of the burst.
    ///
    /// A limit whose batch could not reach 4 stays exact. So do queues, permits, a limit with a
    /// lockout, and the verbs that wait.
    pub fn leased(mut self, leased: bool) -> Self {
        self.is_leased = leased;
        self
    }

    /// How to decide when Redis does not answer in time.
    pub fn when_down(mut self, policy: WhenDown) -> Self {
        self.when_down = policy;
        self
    }

    /// About how many keys this server remembers, for when Redis is down; 100,000 by default. Past
    /// that it forgets those that have spent the least.
    pub fn max_keys(mut self, keys: usize) -> Self {
        self.max_keys = keys;
        self
    }

    /// The longest that a refusal is repeated without asking Redis, and so the longest before a
    /// `refund` or `reset` on another server is seen. It is a second by default, and always where
    /// it leases.
    pub fn recheck_after(mut self, longest: Duration) -> Self {
        self.recheck_after = longest;
        self
    }

    /// As [`Builder::lockout`](crate::Builder::lockout), on all servers.
    pub fn lockout(mut self, time: Duration) -> Self {
        self.lockout = time;
        self
    }

    /// How long a permit outlives a server that dies: 15 s by default, and from 100 ms to a day. A
    /// permit that is held is renewed three times in that span.
    pub fn permit_timeout(mut self, timeout: Duration) -> Self {
        self.permit_timeout = timeout;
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
        if self.max_keys == 0 {
            return Err(ConfigError::new("expected `max_keys` of at least 1, found 0"));
        } else if !PERMIT_TIMEOUTS.contains(&self.permit_timeout) {
            let found = humantime::format_duration(self.permit_timeout);
            let message = format!("expected a permit timeout from 100ms to 1day, found {found}");
            return Err(ConfigError::new(message));
        }
        let name = crate::limiter::keep_name(self.name)?;
        let limit = Limit {
            stem: stem(&self.redis.0.prefix, name)?,
            connection: self.redis.0,
            reporting: Reporting::new(name, self.shadow, self.counted),
            #[cfg(feature = "metrics")]
            is_counted: self.counted,
            cache: KeyCache::new(self.max_keys),
            stand_ins: StandIns::default(),
            flags: AtomicU8::new(0),
            lockout: AtomicU64::new(nanos(self.lockout)),
            trust: nanos(self.recheck_after),
            permit_timeout: nanos(self.permit_timeout),
            is_leased: self.is_leased,
            when_down: self.when_down,
        };
        let (plan, limit) = (limit.plan(self.algorithm)?, Arc::new(limit));
        #[cfg(feature = "metrics")]
        limit.reporting.set_gauges(|| limit.gauges());
        Ok(SharedLimiter::enforcing(limit, plan))
    }
}
