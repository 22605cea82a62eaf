use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use http::request::Parts;

use crate::key::Fingerprint;
use crate::key::Seeds;
use crate::limiter::LimiterInner;
use crate::request::{self, KeySource, Local, Tiers};
use crate::time::nanos;
use crate::{AsKey, KeyedLimiter, Limiter};

/// A limiter, and where in a request its key is.
///
/// A request that lacks its key is limited by its address instead, with the same quota, in a budget
/// that no real key shares. Keep a clone of the limiter to change its quota, tiers or overrides live.
#[derive(Clone)]
#[must_use]
pub struct Limit(pub(super) request::Limit);

impl Limit {
    /// One budget for all requests.
    pub fn everyone(limiter: Limiter) -> Self {
        Self(request::Limit::Local(Local::new(limiter.inner, KeySource::Everyone)))
    }

    /// A budget for each client [address](super::Addressing).
    pub fn by_address(limiter: KeyedLimiter<IpAddr>) -> Self {
        Self(request::Limit::Local(keyed(limiter, KeySource::Address)))
    }

    /// A budget for each value of a header. Clients can write any header, so use one that a proxy
    /// or an earlier layer sets or checks, and limit by address as well.
    ///
    /// # Panics
    ///
    /// If `name` cannot be the name of a header.
    #[track_caller]
    pub fn by_header(name: impl AsRef<str>, limiter: KeyedLimiter<String>) -> Self {
        Self(request::Limit::Local(keyed(limiter, header(name.as_ref()))))
    }

    /// A budget for each value of the request extension `K`, which an earlier layer inserts.
    pub fn by_extension<K: crate::Key + Send + Sync + 'static>(limiter: KeyedLimiter<K>) -> Self {
        Self::custom(limiter, |head, seeds| Some(head.extensions.get::<K>()?.to_fingerprint(seeds)))
    }

    /// A budget for each key that `key` finds.
    ///
    /// ```
    /// use tickgate::tower::Limit;
    /// use tickgate::{KeyedLimiter, Quota};
    ///
    /// let tenants = KeyedLimiter::<u64>::new(Quota::per_second(100));
    /// let by_path = Limit::by_key(tenants, |head| head.uri.path().split('/').nth(2)?.parse::<u64>().ok());
    /// ```
    pub fn by_key<K: 'static, Found: AsKey<K>>(
        limiter: KeyedLimiter<K>,
        key: impl Fn(&Parts) -> Option<Found> + Send + Sync + 'static,
    ) -> Self {
        Self::custom(limiter, move |head, seeds| Some(key(head)?.fingerprint(seeds)))
    }

    /// Holds a request for up to `max_wait`, first come, first served, instead of refusing it. One
    /// that a rate would hold for longer is refused at once.
    ///
    /// The default is zero, except that a [`LeakyBucket`](crate::LeakyBucket) holds what fits in
    /// its queue.
    ///
    /// # Panics
    ///
    /// On a shared limit, which never holds a request.
    #[track_caller]
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        match &mut self.0 {
            request::Limit::Local(local) => local.max_wait = nanos(max_wait),
            #[cfg(feature = "redis")]
            request::Limit::Shared(_) => panic!("a shared limit cannot hold requests"),
        }
        self
    }

    /// Counts requests, whatever their [cost](super::RateLimitLayer::cost), as a concurrency limit
    /// always does. A cost of zero is still free.
    pub fn ignore_cost(mut self) -> Self {
        match &mut self.0 {
            request::Limit::Local(local) => local.ignores_cost = true,
            #[cfg(feature = "redis")]
            request::Limit::Shared(shared) => shared.ignores_cost = true,
        }
        self
    }

    fn custom<K: 'static>(
        limiter: KeyedLimiter<K>,
        find: impl Fn(&Parts, &Seeds) -> Option<Fingerprint> + Send + Sync + 'static,
    ) -> Self {
        Self(request::Limit::Local(Local {
            custom: Some(Arc::new(find)),
            ..keyed(limiter, KeySource::Keyless)
        }))
    }

    pub(super) fn reads_head(&self) -> bool {
        match &self.0 {
            request::Limit::Local(local) => local.custom.is_some(),
            #[cfg(feature = "redis")]
            request::Limit::Shared(shared) => shared.custom.is_some(),
        }
    }
}

fn keyed<K: 'static>(limiter: KeyedLimiter<K>, key: KeySource) -> Local {
    let local = Local::new(Arc::clone(&limiter.inner), key);
    Local { tiers: Some(Arc::new(limiter)), ..local }
}

#[track_caller]
pub(super) fn header(name: &str) -> KeySource {
    let Ok(name) = HeaderName::try_from(name) else {
        panic!("expected the name of a header, found {name:?}; for example `x-user-id`");
    };
    KeySource::Header(name)
}

impl<K> Tiers for KeyedLimiter<K> {
    fn find(&self, name: &str) -> Option<&Arc<LimiterInner>> {
        self.tier(name).map(|tier| &tier.inner)
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit").finish_non_exhaustive()
    }
}
