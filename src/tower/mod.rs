//! Middleware for axum, hyper and tonic.
//!
//! ```
//! use std::net::SocketAddr;
//! use axum::{Router, routing::get};
//! use tickgate::tower::{Limit, RateLimitLayer};
//! use tickgate::{KeyedLimiter, Limiter, Quota};
//! # use tower::ServiceExt;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let layer = RateLimitLayer::new([
//!     Limit::by_address(KeyedLimiter::new(Quota::per_minute(1))),
//!     Limit::everyone(Limiter::new(Quota::per_second(5_000))),
//! ]);
//! let app = Router::new().route("/", get(|| async { "hello" })).layer(layer);
//!
//! // A server gives the peer with `app.into_make_service_with_connect_info::<SocketAddr>()`.
//! let peer = SocketAddr::from(([192, 0, 2, 1], 4711));
//! let request = || http::Request::get("/").extension(peer).body(String::new());
//! assert_eq!(app.clone().oneshot(request()?).await?.status(), 200);
//!
//! let refused = app.oneshot(request()?).await?;
//! assert_eq!(refused.status(), 429);
//! assert!(refused.headers().contains_key("retry-after"));
//! # Ok(())
//! # }
//! ```

mod body;
mod breaker;
mod client;
mod layer;
mod message;
mod service;

pub use body::ResponseBody;
pub use breaker::{Breaker, BreakerFuture, BreakerLayer};
pub use client::{Pace, PaceLayer};
pub use layer::{Limit, RateLimitLayer};
pub use service::{RateLimit, ResponseFuture};

pub use crate::request::{Addressing, ClientAddress, Fields, RequestTab};
