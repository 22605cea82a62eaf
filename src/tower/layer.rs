use std::sync::Arc;

use http::request::Parts;
use tower_layer::Layer;

use super::service::RateLimit;
use crate::request::{self, Middleware};
#[cfg(feature = "rules")]
use crate::{ConfigError, rules::Rules};

/// Puts limits in front of a service. [`Middleware`] has its methods.
///
/// ```
/// use tickgate::tower::{Addressing, Limit, RateLimitLayer};
/// use tickgate::{KeyedLimiter, Quota};
///
/// let layer = RateLimitLayer::with_addressing(
///     [Limit::by_address(KeyedLimiter::new(Quota::per_second(10)))],
///     Addressing::default().trust(["10.0.0.0/8"])?.ipv6_prefix(56)?,
/// );
/// let layer = layer.on_refusal(|_request, _denied, mut response| {
///     *response.status_mut() = http::StatusCode::SERVICE_UNAVAILABLE;
///     response.map(|_| "Busy; come back soon.".into())
/// });
/// # Ok::<(), tickgate::ConfigError>(())
/// ```
pub type RateLimitLayer = Middleware<Parts>;

/// A limiter, and where in a request its key is. [`request::Limit`] has its methods.
///
/// ```
/// use tickgate::tower::Limit;
/// use tickgate::{KeyedLimiter, Quota};
///
/// let tenants = KeyedLimiter::new(Quota::per_second(100));
/// let writes = Limit::by_text(tenants, |head| head.uri.path().split('/').nth(2))
///     .skip_if(|head| head.method.is_safe());
/// ```
pub type Limit = request::Limit<Parts>;

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, settings: Arc::clone(&self.0) }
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
    pub fn layer(&self, resource: &str) -> Result<RateLimitLayer, ConfigError> {
        self.keep_resource(resource).map(Middleware::for_resource)
    }

    /// A layer for a gateway, where each request names its resource. One that names none of them
    /// gets a 404, and does not reach the service.
    pub fn layer_by(
        &self,
        resource: impl Fn(&Parts) -> Option<&str> + Send + Sync + 'static,
    ) -> RateLimitLayer {
        Middleware::by_name(self.all_resources(), resource)
    }
}
