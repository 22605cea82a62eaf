use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::head::Head;
use super::limiters::{AcceptsKey, Erased, KeyedBy};
use crate::ConfigError;
use crate::error::or_panic;
use crate::request::address::parse_header_name;
use crate::request::key::KeySource;
use crate::request::limit::RequestLimit;
use crate::request::part::Part;
use crate::time::nanos;

/// A limiter, local or shared, and where in a request its key is. Name it as `tower::Limit` or
/// `actix::Limit`.
///
/// A request that lacks its key is limited by its address instead, with the same quota, in a budget
/// that no real key shares. Keep a clone of the limiter to change its quota, tiers or overrides live.
#[must_use]
pub struct Limit<H> {
    pub(super) limit: RequestLimit,
    pub(super) has_closure: bool,
    head: PhantomData<fn(&H)>,
}

impl<H: Head> Limit<H> {
    /// One budget for all requests.
    pub fn everyone(limiter: impl KeyedBy<()>) -> Self {
        Self::new(limiter.erase(), KeySource::Everyone)
    }

    /// A budget for each client [address](crate::request::Addressing).
    pub fn by_address(limiter: impl KeyedBy<IpAddr>) -> Self {
        Self::new(limiter.erase(), KeySource::Client)
    }

    /// A budget for each value of a header. Clients can write any header, so use one that a proxy
    /// or an earlier layer sets or checks, and limit by address as well.
    ///
    /// # Panics
    ///
    /// Where [`try_by_header`](Self::try_by_header) returns an error.
    #[track_caller]
    pub fn by_header(name: impl AsRef<str>, limiter: impl KeyedBy<String>) -> Self {
        or_panic(Self::try_by_header(name, limiter))
    }

    /// As [`by_header`](Self::by_header), for a name that comes from outside the program.
    ///
    /// # Errors
    ///
    /// If `name` cannot be the name of a header.
    pub fn try_by_header(
        name: impl AsRef<str>,
        limiter: impl KeyedBy<String>,
    ) -> Result<Self, ConfigError> {
        let part = Part::Header(parse_header_name(name.as_ref())?);
        Ok(Self::new(limiter.erase(), KeySource::One(part)))
    }

    /// A budget for each token in `Authorization: Bearer TOKEN`, however the scheme is spelled.
    pub fn by_bearer(limiter: impl KeyedBy<String>) -> Self {
        Self::new(limiter.erase(), KeySource::One(Part::Bearer))
    }

    /// A budget for each value of the request extension `K`, which an earlier layer inserts.
    pub fn by_extension<K: Send + Sync + 'static>(
        limiter: impl KeyedBy<K> + AcceptsKey<K>,
    ) -> Self {
        let store = limiter.erase_with(|head, visit| {
            head.downcast_ref::<H>().inspect(|head| head.with_extension(visit));
        });
        Self::new(store, KeySource::Closure)
    }

    /// A budget for each key that `key` finds, such as a number, a tuple or a type of your own.
    pub fn by_key<Q>(
        limiter: impl AcceptsKey<Q>,
        key: impl Fn(&H) -> Option<Q> + Send + Sync + 'static,
    ) -> Self {
        let store = limiter.erase_with(move |head, visit| {
            head.downcast_ref().and_then(&key).inspect(visit);
        });
        Self::new(store, KeySource::Closure)
    }

    /// A budget for each text that `key` borrows from the request, with no allocation.
    pub fn by_text(
        limiter: impl KeyedBy<String>,
        key: impl Fn(&H) -> Option<&str> + Send + Sync + 'static,
    ) -> Self {
        let part = Part::Closure(Arc::new(move |head| key(head.downcast_ref()?).map(Cow::from)));
        Self { has_closure: true, ..Self::new(limiter.erase(), KeySource::One(part)) }
    }

    /// Leaves the requests that pass `test` out of this limit. The other limits still apply.
    pub fn skip_if(mut self, test: impl Fn(&H) -> bool + Send + Sync + 'static) -> Self {
        let earlier = self.limit.skip.take();
        self.limit.skip = Some(Arc::new(move |head| {
            earlier.as_ref().is_some_and(|skip| skip(head))
                || head.downcast_ref().is_some_and(&test)
        }));
        Self { has_closure: true, ..self }
    }

    /// Holds a request for up to `max_wait`, first come, first served, instead of refusing it. One
    /// that a rate would hold for longer is refused at once.
    ///
    /// The default is zero, except that a [`LeakyBucket`](crate::LeakyBucket) holds what fits in
    /// its queue.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.limit.max_wait = nanos(max_wait);
        self
    }

    /// Counts requests, whatever their [cost](super::Middleware::cost), as a concurrency limit
    /// always does. A cost of zero is still free.
    pub fn ignore_cost(mut self) -> Self {
        self.limit.ignores_cost = true;
        self
    }

    fn new(Erased(store): Erased, key: KeySource) -> Self {
        let has_closure = matches!(key, KeySource::Closure);
        Self { limit: RequestLimit::new(store, key), has_closure, head: PhantomData }
    }
}

impl<H> Clone for Limit<H> {
    fn clone(&self) -> Self {
        Self { limit: self.limit.clone(), ..*self }
    }
}

impl<H> fmt::Debug for Limit<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit").finish_non_exhaustive()
    }
}
