use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Response, response};
use tower_layer::Layer;

use super::{Addressing, Fields, Limit, RateLimit};
use crate::Denied;
use crate::request::LimitSet;
#[cfg(feature = "rules")]
use crate::rules::Rules;

/// Puts limits in front of a service. Its clones, and every service that it wraps, share them.
///
/// A request goes on only if all the limits admit it, and a refusal charges none. If a limit in
/// [shadow mode](crate::Builder::shadow) would have refused, its [`Denied`] is in the request's
/// extensions.
#[derive(Clone)]
#[must_use]
pub struct RateLimitLayer(Arc<Settings>);

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) source: Source,
    /// Whether any of the user's closures needs the request taken apart, which costs a copy.
    pub(super) reads_head: bool,
    pub(super) fields: Option<Fields>,
    pub(super) peer: Option<Arc<FromHead<Option<IpAddr>>>>,
    pub(super) cost: Option<Arc<FromHead<u64>>>,
    pub(super) tier: Option<Arc<NameFromHead>>,
    pub(super) refund_if: Option<Arc<RefundIf>>,
    pub(super) on_refusal: Option<Arc<OnRefusal>>,
}

type FromHead<T> = dyn Fn(&Parts) -> T + Send + Sync;
type NameFromHead = dyn Fn(&Parts) -> Option<&str> + Send + Sync;
pub(super) type RefundIf = dyn Fn(&response::Parts) -> bool + Send + Sync;
type OnRefusal = dyn Fn(&Parts, Denied, Response<Bytes>) -> Response<Bytes> + Send + Sync;

/// Where a request's gate comes from.
#[derive(Clone)]
pub(super) enum Source {
    Fixed(Arc<LimitSet>),
    #[cfg(feature = "rules")]
    Resource(Rules, Arc<str>),
    #[cfg(feature = "rules")]
    Chosen(Rules, Arc<NameFromHead>),
}

impl Source {
    /// `None` if the request names no resource.
    #[inline(always)]
    pub(super) fn with_gate<T>(
        &self,
        _head: Option<&Parts>,
        then: impl FnOnce(&Arc<LimitSet>) -> T,
    ) -> Option<T> {
        match self {
            Self::Fixed(gate) => Some(then(gate)),
            #[cfg(feature = "rules")]
            Self::Resource(rules, name) => rules.with_gate(name, then),
            #[cfg(feature = "rules")]
            Self::Chosen(rules, choose) => rules.with_gate(choose(_head?)?, then),
        }
    }
}

#[cfg(feature = "rules")]
impl Rules {
    /// A layer that applies the limits of `resource`, as they stand at each request. While it
    /// lives, a reload that drops the resource is an error.
    ///
    /// # Errors
    ///
    /// If there is no such resource.
    pub fn layer(&self, resource: &str) -> Result<RateLimitLayer, crate::ConfigError> {
        let name = self.keep_resource(resource)?;
        Ok(RateLimitLayer::from_source(Source::Resource(self.clone(), name), false))
    }

    /// A layer for a gateway, where each request names its resource. One that names none of them
    /// gets a 404, and does not reach the service.
    pub fn layer_by(
        &self,
        resource: impl Fn(&Parts) -> Option<&str> + Send + Sync + 'static,
    ) -> RateLimitLayer {
        RateLimitLayer::from_source(Source::Chosen(self.clone(), Arc::new(resource)), true)
    }
}

impl RateLimitLayer {
    /// A layer for a server that clients reach directly.
    ///
    /// # Panics
    ///
    /// With more than eight limits, or a shared limit beside one that holds requests.
    #[track_caller]
    pub fn new(limits: impl IntoIterator<Item = Limit>) -> Self {
        Self::with_addressing(limits, Addressing::default())
    }

    /// A layer for a server behind proxies, or one that groups IPv6 another way.
    ///
    /// ```
    /// use tickgate::tower::{Addressing, Limit, RateLimitLayer};
    /// use tickgate::{KeyedLimiter, Quota};
    ///
    /// let layer = RateLimitLayer::with_addressing(
    ///     [Limit::by_address(KeyedLimiter::new(Quota::per_second(10)))],
    ///     Addressing::default().trust(["10.0.0.0/8"])?.ipv6_prefix(56)?,
    /// );
    /// # Ok::<(), tickgate::ConfigError>(())
    /// ```
    ///
    /// # Panics
    ///
    /// With more than eight limits, or a shared limit beside one that holds requests.
    #[track_caller]
    pub fn with_addressing(
        limits: impl IntoIterator<Item = Limit>,
        addressing: Addressing,
    ) -> Self {
        let limits = Vec::from_iter(limits);
        let reads_head = limits.iter().any(Limit::reads_head);
        let gate =
            LimitSet::new(limits.into_iter().map(|limit| limit.0).collect(), Arc::new(addressing));
        Self::from_source(Source::Fixed(Arc::new(gate)), reads_head)
    }

    fn from_source(source: Source, reads_head: bool) -> Self {
        Self(Arc::new(Settings {
            source,
            reads_head,
            fields: None,
            peer: None,
            cost: None,
            tier: None,
            refund_if: None,
            on_refusal: None,
        }))
    }

    /// Finds the address of the other end of the connection.
    ///
    /// By default that is axum's `ConnectInfo<SocketAddr>`, or a `SocketAddr` in the request's
    /// extensions. For tonic, pass
    /// `|head| Some(head.extensions.get::<TcpConnectInfo>()?.remote_addr()?.ip())`.
    pub fn peer_address(
        self,
        peer: impl Fn(&Parts) -> Option<IpAddr> + Send + Sync + 'static,
    ) -> Self {
        self.set_reader(|settings| settings.peer = Some(Arc::new(peer)))
    }

    /// What each request costs; 1 by default. A request that costs nothing always passes.
    pub fn cost(self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        self.set_reader(|settings| settings.cost = Some(Arc::new(cost)))
    }

    /// Names each request's [tier](crate::KeyedLimiter::set_tier). A limit that has no tier of that
    /// name applies its own quota.
    pub fn tier(self, tier: impl Fn(&Parts) -> Option<&str> + Send + Sync + 'static) -> Self {
        self.set_reader(|settings| settings.tier = Some(Arc::new(tier)))
    }

    /// Tells clients, in every response, about the limit that has the least remaining.
    pub fn fields(self, fields: Fields) -> Self {
        self.set(|settings| settings.fields = Some(fields))
    }

    /// Gives the charge back if the response passes `test`, so that only failed logins count, say.
    ///
    /// A request is charged while it runs, so guesses sent at once cannot outrun the limit. One that
    /// ends with no response stays charged.
    pub fn refund_if(
        self,
        test: impl Fn(&response::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.set(|settings| settings.refund_if = Some(Arc::new(test)))
    }

    /// Changes or replaces the response to a refused request. `handler` is given the usual one.
    ///
    /// ```
    /// # let layer = tickgate::tower::RateLimitLayer::new([]);
    /// let layer = layer.on_refusal(|_request, _denied, mut response| {
    ///     *response.status_mut() = http::StatusCode::SERVICE_UNAVAILABLE;
    ///     response.map(|_| "Busy; come back soon.".into())
    /// });
    /// ```
    pub fn on_refusal(
        self,
        handler: impl Fn(&Parts, Denied, Response<Bytes>) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        self.set_reader(|settings| settings.on_refusal = Some(Arc::new(handler)))
    }

    fn set_reader(self, change: impl FnOnce(&mut Settings)) -> Self {
        self.set(change).set(|settings| settings.reads_head = true)
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, settings: Arc::clone(&self.0) }
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer").field("fields", &self.0.fields).finish_non_exhaustive()
    }
}
