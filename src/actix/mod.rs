//! Middleware for actix-web.
//!
//! ```
//! use actix_web::{App, test, web};
//! use tickgate::actix::{Limit, RateLimit};
//! use tickgate::{KeyedLimiter, Quota};
//!
//! # actix_web::rt::System::new().block_on(async {
//! // Make it outside `HttpServer::new`'s closure and clone it there, so that all workers share it.
//! let limits = RateLimit::new([Limit::by_address(KeyedLimiter::new(Quota::per_minute(1)))]);
//! let app = App::new().wrap(limits.clone()).route("/", web::get().to(async || "hello"));
//!
//! let app = test::init_service(app).await;
//! let request = || test::TestRequest::get().peer_addr(([192, 0, 2, 1], 4711).into()).to_request();
//! assert_eq!(test::call_service(&app, request()).await.status(), 200);
//! assert_eq!(test::call_service(&app, request()).await.status(), 429);
//! # });
//! ```

mod body;
mod message;
mod service;

use actix_web::HttpRequest;

pub use body::ResponseBody;
pub use service::{RateLimitService, ResponseFuture};

use crate::request::{self, Middleware};
pub use crate::request::{Addressing, ClientAddress, Fields, RequestTab};
#[cfg(feature = "rules")]
use crate::{ConfigError, rules::Rules};

/// Puts limits in front of an app, a scope or a resource. [`Middleware`] has its methods.
pub type RateLimit = Middleware<HttpRequest>;

/// A limiter, and where in a request its key is. [`request::Limit`] has its methods.
pub type Limit = request::Limit<HttpRequest>;

#[cfg(feature = "rules")]
impl Rules {
    /// Middleware for actix-web that applies the limits of `resource`, as they stand at each
    /// request. While it lives, a reload that drops the resource is an error.
    ///
    /// # Errors
    ///
    /// If there is no such resource.
    pub fn middleware(&self, resource: &str) -> Result<RateLimit, ConfigError> {
        self.keep_resource(resource).map(Middleware::for_resource)
    }

    /// Middleware for a gateway, where each request names its resource. One that names none of
    /// them gets a 404, and does not reach the service.
    pub fn middleware_by(
        &self,
        resource: impl Fn(&HttpRequest) -> Option<&str> + Send + Sync + 'static,
    ) -> RateLimit {
        Middleware::by_name(self.all_resources(), resource)
    }
}
