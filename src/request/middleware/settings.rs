//! The middleware as users set it up.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::head::Head;
use super::limit::Limit;
use super::source::Source;
use crate::error::or_panic;
use crate::request::address::Addressing;
use crate::request::decision::Decision;
use crate::request::fields::Fields;
use crate::request::set::{LimitSet, Site};
use crate::time::{Nanos, nanos};
use crate::{ConfigError, Denied};

/// Puts limits in front of a service. Name it as `tower::RateLimitLayer` or `actix::RateLimit`. Its
/// clones, and every service that it wraps, share the limits.
///
/// A request goes on only if all the limits admit it, and a refusal charges none. If a limit in
/// [shadow mode](crate::Builder::shadow) would have refused, its [`Denied`] is in the request's
/// extensions.
#[must_use]
pub struct Middleware<H: Head>(pub(crate) Arc<Settings<H>>);

pub(crate) struct Settings<H: Head> {
    pub(super) source: Source,
    /// Whether any closure takes the request's head. For tower, that costs a copy.
    pub(crate) reads_head: bool,
    pub(super) fields: Option<Fields>,
    pub(super) jitter: Nanos,
    pub(super) adds_extensions: bool,
    pub(super) is_estimate: bool,
    pub(super) peer: Option<Arc<FromHead<H, Option<IpAddr>>>>,
    pub(super) cost: Option<Arc<FromHead<H, u64>>>,
    pub(super) tier: Option<Arc<NameFromHead<H>>>,
    pub(super) values: Vec<(Box<str>, Arc<ValueFromHead<H>>)>,
    pub(super) refund_if: Option<Arc<FromHead<H::Response, bool>>>,
    pub(super) on_refusal: Option<Arc<OnRefusal<H>>>,
    pub(super) on_decision: Option<Arc<OnDecision<H>>>,
}

pub(super) type FromHead<H, T> = dyn Fn(&H) -> T + Send + Sync;
type NameFromHead<H> = dyn Fn(&H) -> Option<&str> + Send + Sync;
type ValueFromHead<H> = dyn Fn(&H) -> Option<Cow<'_, str>> + Send + Sync;
type OnRefusal<H> = dyn Fn(&H, Denied, <H as Head>::Refusal) -> <H as Head>::Refusal + Send + Sync;
type OnDecision<H> = dyn Fn(&H, &Decision<'_>) + Send + Sync;

impl<H: Head> Middleware<H> {
    /// Limits for a server that clients reach directly.
    ///
    /// # Panics
    ///
    /// With more than 64 limits.
    #[track_caller]
    pub fn new(limits: impl IntoIterator<Item = Limit<H>>) -> Self {
        or_panic(Self::try_new(limits))
    }

    /// As [`new`](Self::new).
    ///
    /// # Errors
    ///
    /// With more than 64 limits.
    pub fn try_new(limits: impl IntoIterator<Item = Limit<H>>) -> Result<Self, ConfigError> {
        Self::try_with_addressing(limits, Addressing::default())
    }

    /// Limits for a server behind proxies, or one that groups IPv6 another way.
    ///
    /// # Panics
    ///
    /// With more than 64 limits.
    #[track_caller]
    pub fn with_addressing(
        limits: impl IntoIterator<Item = Limit<H>>,
        addressing: Addressing,
    ) -> Self {
        or_panic(Self::try_with_addressing(limits, addressing))
    }

    /// As [`with_addressing`](Self::with_addressing).
    ///
    /// # Errors
    ///
    /// With more than 64 limits.
    pub fn try_with_addressing(
        limits: impl IntoIterator<Item = Limit<H>>,
        addressing: Addressing,
    ) -> Result<Self, ConfigError> {
        let limits = Vec::from_iter(limits);
        let reads_head = limits.iter().any(|limit| limit.has_closure);
        let limits = limits.into_iter().map(|limit| Arc::new(limit.limit)).collect();
        let set = LimitSet::new(limits, Arc::new(Site { addressing, ..Site::default() }))?;
        Ok(Self::from_source(Source::Fixed(Arc::new(set)), reads_head))
    }

    /// The limits of one resource of a rules file, as they stand at each request.
    #[cfg(feature = "rules")]
    pub(crate) fn for_resource(resource: Arc<crate::request::Resource>) -> Self {
        Self::from_source(Source::Resource(resource), false)
    }

    /// The limits of the resource that each request names.
    #[cfg(feature = "rules")]
    pub(crate) fn by_name(
        resources: Arc<dyn AsRef<crate::request::Resources> + Send + Sync>,
        name: impl Fn(&H) -> Option<&str> + Send + Sync + 'static,
    ) -> Self {
        Self::from_source(
            Source::Named(resources, Arc::new(move |head| name(head.downcast_ref()?))),
            true,
        )
    }

    fn from_source(source: Source, reads_head: bool) -> Self {
        Self(Arc::new(Settings {
            source,
            reads_head,
            fields: None,
            jitter: 0,
            adds_extensions: false,
            is_estimate: false,
            peer: None,
            cost: None,
            tier: None,
            values: Vec::new(),
            refund_if: None,
            on_refusal: None,
            on_decision: None,
        }))
    }

    /// Finds the address of the other end of the connection.
    ///
    /// By default that is axum's `ConnectInfo<SocketAddr>`, a `SocketAddr` in the request's
    /// extensions, or actix-web's `peer_addr`. For tonic, pass
    /// `|head| Some(head.extensions.get::<TcpConnectInfo>()?.remote_addr()?.ip())`.
    pub fn peer_address(self, peer: impl Fn(&H) -> Option<IpAddr> + Send + Sync + 'static) -> Self {
        self.set_reader(|settings| settings.peer = Some(Arc::new(peer)))
    }

    /// What each request costs; 1 by default. A request that costs nothing always passes.
    pub fn cost(self, cost: impl Fn(&H) -> u64 + Send + Sync + 'static) -> Self {
        self.set_reader(|settings| settings.cost = Some(Arc::new(cost)))
    }

    /// As [`cost`](Self::cost), for a cost that is known only afterwards. The handler finds a
    /// [`RequestTab`](crate::request::RequestTab) in the request's extensions, and settles it, say
    /// when its stream ends.
    pub fn estimate(self, estimate: impl Fn(&H) -> u64 + Send + Sync + 'static) -> Self {
        self.cost(estimate).set(|settings| settings.is_estimate = true)
    }

    /// Names each request's [tier](crate::KeyedLimiter::set_tier). A limit that has no tier of that
    /// name applies its own quota.
    pub fn tier(self, tier: impl Fn(&H) -> Option<&str> + Send + Sync + 'static) -> Self {
        self.set_reader(|settings| settings.tier = Some(Arc::new(tier)))
    }

    /// Finds what a rules file calls `value:NAME`, such as the signed-in user. Return borrowed or
    /// owned text, with `.into()`. It runs each time that a limit needs the value.
    #[cfg(feature = "rules")]
    pub fn value(
        self,
        name: &str,
        value: impl Fn(&H) -> Option<Cow<'_, str>> + Send + Sync + 'static,
    ) -> Self {
        self.set_reader(|settings| settings.values.insert(0, (name.into(), Arc::new(value))))
    }

    /// Tells clients, in every response, about the tightest limit.
    pub fn fields(self, fields: Fields) -> Self {
        self.set(|settings| settings.fields = Some(fields))
    }

    /// Adds a random time, up to `most`, to the wait that each refusal states. Then the clients of
    /// a fixed window do not all come back at once.
    pub fn jitter(self, most: Duration) -> Self {
        self.set(|settings| settings.jitter = nanos(most))
    }

    /// Puts the [`ClientAddress`](super::ClientAddress) and the tightest limit's
    /// [`Allowed`](crate::Allowed) in each admitted request's extensions. It is off by default,
    /// since each extension takes an allocation.
    pub fn extensions(self) -> Self {
        self.set(|settings| settings.adds_extensions = true)
    }

    /// Gives the charge back if the response passes `test`, so that only failed logins count, say.
    ///
    /// A request is charged while it runs, so guesses sent at once cannot outrun the limit. One that
    /// ends with no response stays charged.
    pub fn refund_if(self, test: impl Fn(&H::Response) -> bool + Send + Sync + 'static) -> Self {
        self.set(|settings| settings.refund_if = Some(Arc::new(test)))
    }

    /// Changes or replaces the response to a refused request. `handler` is given the usual one.
    pub fn on_refusal(
        self,
        handler: impl Fn(&H, Denied, H::Refusal) -> H::Refusal + Send + Sync + 'static,
    ) -> Self {
        self.set_reader(|settings| settings.on_refusal = Some(Arc::new(handler)))
    }

    /// Calls `hook` with each limit's [`Decision`], shadow refusals included. It runs before the
    /// request goes on, so keep it quick.
    pub fn on_decision(self, hook: impl Fn(&H, &Decision<'_>) + Send + Sync + 'static) -> Self {
        self.set_reader(|settings| settings.on_decision = Some(Arc::new(hook)))
    }

    fn set_reader(self, change: impl FnOnce(&mut Settings<H>)) -> Self {
        self.set(change).set(|settings| settings.reads_head = true)
    }

    fn set(mut self, change: impl FnOnce(&mut Settings<H>)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

// Deriving `Clone` would ask it of the head too.
impl<H: Head> Clone for Middleware<H> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<H: Head> Clone for Settings<H> {
    fn clone(&self) -> Self {
        Self {
            source: self.source.clone(),
            peer: self.peer.clone(),
            cost: self.cost.clone(),
            tier: self.tier.clone(),
            values: self.values.clone(),
            refund_if: self.refund_if.clone(),
            on_refusal: self.on_refusal.clone(),
            on_decision: self.on_decision.clone(),
            ..*self
        }
    }
}

impl<H: Head> fmt::Debug for Middleware<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Middleware").field("fields", &self.0.fields).finish_non_exhaustive()
    }
}
