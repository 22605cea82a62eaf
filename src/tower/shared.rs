use std::fmt;
use std::sync::Arc;

use http::request::Parts;

use super::Limit;
use super::limit::header;
use crate::redis::{SharedKey, SharedLimiter};
use crate::request::{self, KeySource, Quotas, Shared};

/// As [`Limit`], into which it converts, for a limiter that all servers share through Redis.
///
/// ```
/// use tickgate::redis::{Redis, SharedLimiter};
/// use tickgate::tower::{Limit, RateLimitLayer, SharedLimit};
/// use tickgate::{KeyedLimiter, Quota};
///
/// let users = SharedLimiter::new(&Redis::new("redis://localhost")?, "user", Quota::per_hour(60))?;
/// let pro = users.with_quota(Quota::per_hour(600))?;
/// let layer = RateLimitLayer::new([
///     SharedLimit::by_header("x-user-id", users).tier("pro", pro).into(),
///     Limit::by_address(KeyedLimiter::new(Quota::per_second(50))),
/// ]);
/// # Ok::<(), tickgate::ConfigError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct SharedLimit(Shared);

impl SharedLimit {
    /// One budget for all requests, under the key `()`.
    pub fn everyone(limiter: SharedLimiter) -> Self {
        Self::new(limiter, KeySource::Everyone)
    }

    /// As [`Limit::by_address`]. The key is an `IpAddr`.
    pub fn by_address(limiter: SharedLimiter) -> Self {
        Self::new(limiter, KeySource::Address)
    }

    /// As [`Limit::by_header`]. The key is the header's text.
    ///
    /// # Panics
    ///
    /// If `name` cannot be the name of a header.
    #[track_caller]
    pub fn by_header(name: impl AsRef<str>, limiter: SharedLimiter) -> Self {
        Self::new(limiter, header(name.as_ref()))
    }

    /// As [`Limit::by_extension`].
    pub fn by_extension<K: SharedKey + Send + Sync + 'static>(limiter: SharedLimiter) -> Self {
        let mut limit = Self::new(limiter, KeySource::Keyless);
        limit.0.custom =
            Some(Arc::new(|head, tier, cost| Some(tier.ask(head.extensions.get::<K>()?, cost))));
        limit
    }

    /// As [`Limit::by_key`].
    pub fn by_key<K: SharedKey>(
        limiter: SharedLimiter,
        key: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let mut limit = Self::new(limiter, KeySource::Keyless);
        limit.0.custom = Some(Arc::new(move |head, tier, cost| Some(tier.ask(key(head)?, cost))));
        limit
    }

    /// Asks `limiter`, made by [`SharedLimiter::with_quota`], about the requests in this
    /// [tier](super::RateLimitLayer::tier).
    pub fn tier(mut self, name: &str, limiter: SharedLimiter) -> Self {
        Arc::make_mut(&mut self.0.quotas).tiers.insert(name.into(), limiter);
        self
    }

    fn new(limiter: SharedLimiter, key: KeySource) -> Self {
        Self(Shared {
            quotas: Arc::new(Quotas::new(limiter)),
            custom: None,
            key,
            ignores_cost: false,
        })
    }
}

impl From<SharedLimit> for Limit {
    fn from(limit: SharedLimit) -> Self {
        Self(request::Limit::Shared(limit.0))
    }
}

impl fmt::Debug for SharedLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedLimit").field(&self.0.quotas.own).finish()
    }
}
