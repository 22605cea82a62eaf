//! The verbs that only a limit in this process has.

use std::time::Duration;

use super::NamedLimit;
use crate::request::{LimitSet, Local, RequestKey};
use crate::rules::{CheckError, Pass};
use crate::{ConfigError, Lease, TopKey};
#[cfg(feature = "tokio")]
use crate::{ThrottledIo, ThrottledStream};

/// These fail on a shared limit.
impl NamedLimit {
    /// Blocks the thread until `cost` fits, first come, first served.
    pub fn acquire_blocking<'a>(
        &self,
        key: impl Into<RequestKey<'a>>,
        cost: u64,
    ) -> Result<Pass, CheckError> {
        self.acquire_blocking_within(key, cost, Duration::MAX)
    }

    /// As [`acquire_blocking`](Self::acquire_blocking), with a longest wait. With none, it is a check
    /// for code that is not async.
    pub fn acquire_blocking_within<'a>(
        &self,
        key: impl Into<RequestKey<'a>>,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Pass, CheckError> {
        let found = self.find(key)?;
        local(&found.0, "block a thread; use `acquire`")?;
        let mut asks = self.asks(&found, cost, max_wait, false);
        Ok(Pass::new(asks.acquire_blocking()?, &mut asks))
    }

    /// Blocks the thread until `count` permits are free. It is
    /// [`acquire_blocking_within`](Self::acquire_blocking_within) by a limiter's name.
    pub fn acquire_permit_blocking<'a>(
        &self,
        key: impl Into<RequestKey<'a>>,
        count: u64,
        max_wait: Duration,
    ) -> Result<Pass, CheckError> {
        self.acquire_blocking_within(key, count, max_wait)
    }

    /// A handle for one thread, which takes up to `batch` tokens at a time. It follows the limit
    /// through each reload that keeps its spending.
    pub fn lease<'a>(
        &self,
        key: impl Into<RequestKey<'a>>,
        batch: u64,
    ) -> Result<Lease, CheckError> {
        let found = self.find(key)?;
        let (limit, tier, key) = self.open(&found);
        if limit.store.gives_permits() {
            let error = "expected a rate to lease, found a concurrency limit; use `try_permit`";
            return Err(ConfigError::new(error).into());
        }
        let local = local(&found.0, "give a lease; set `leased = true`")?;
        Ok(Lease::new(local.budget(tier, key), batch))
    }

    /// As [`Limiter::throttle_io`](crate::Limiter::throttle_io), on the budget of `key`. It follows
    /// the limit through each reload that keeps its spending.
    #[cfg(feature = "tokio")]
    pub fn throttle_io<'a, T>(
        &self,
        key: impl Into<RequestKey<'a>>,
        io: T,
    ) -> Result<ThrottledIo<T>, CheckError> {
        let found = self.find(key)?;
        let (local, (_, tier, key)) = (local(&found.0, "throttle")?, self.open(&found));
        Ok(ThrottledIo::new(io, local.budget(tier, key))?)
    }

    /// As [`throttle_io`](Self::throttle_io), at a token for each item of a `Stream`.
    #[cfg(feature = "tokio")]
    pub fn throttle_stream<'a, S: futures_core::Stream>(
        &self,
        key: impl Into<RequestKey<'a>>,
        items: S,
    ) -> Result<ThrottledStream<S>, CheckError> {
        let found = self.find(key)?;
        let (local, (_, tier, key)) = (local(&found.0, "throttle")?, self.open(&found));
        Ok(ThrottledStream::new(items, local.budget(tier, key))?)
    }

    /// Up to `count` keys: the blocked ones, and then those that have spent most. Text needs
    /// [`remember_keys`](crate::rules::RulesBuilder::remember_keys). It visits every key, so keep it
    /// off async threads.
    pub fn top(&self, count: usize) -> Result<Vec<TopKey<RequestKey<'static>>>, CheckError> {
        Ok(local(&*self.set()?, "list its keys, since Redis has only their digests")?.top(count))
    }

    /// As [`KeyedLimiter::len`](crate::KeyedLimiter::len).
    pub fn len(&self) -> Result<usize, CheckError> {
        Ok(local(&*self.set()?, "count its keys")?.inner.budgets.len())
    }

    /// Whether no key is tracked.
    pub fn is_empty(&self) -> Result<bool, CheckError> {
        Ok(self.len()? == 0)
    }

    /// As [`KeyedLimiter::bytes`](crate::KeyedLimiter::bytes).
    pub fn bytes(&self) -> Result<usize, CheckError> {
        Ok(local(&*self.set()?, "tell its size")?.inner.bytes())
    }

    /// As [`KeyedLimiter::forced_evictions`](crate::KeyedLimiter::forced_evictions).
    pub fn forced_evictions(&self) -> Result<u64, CheckError> {
        Ok(local(&*self.set()?, "count evictions")?.inner.budgets.forced_evictions())
    }
}

fn local<'a>(set: &'a LimitSet, verb: &str) -> Result<&'a Local, ConfigError> {
    let error = || ConfigError::new(format!("a shared limit cannot {verb}"));
    set.limits[0].store.local().ok_or_else(error)
}
