#![cfg(not(all(tickgate_loom, any(test, doctest))))]
//! A lock-free rate limiter for hot paths. A check is one clock reading, some arithmetic and one CAS.
//!
//! ```
//! use tickgate::{KeyedLimiter, Quota};
//!
//! let users = KeyedLimiter::<String>::new(Quota::per_minute(60).with_burst(2));
//! assert!(users.check("alice").is_ok());
//! assert!(users.check("alice").is_ok());
//!
//! let denied = users.check("alice").unwrap_err();
//! assert!(denied.retry_after().is_some());
//! assert!(users.check("bob").is_ok());
//! ```
//!
//! - [`Limiter`] is one budget, and [`KeyedLimiter`] one for each key. Both take a [`Quota`], or one
//!   of the algorithms: [`Gcra`], [`TokenBucket`], [`FixedWindow`], [`SlidingWindow`],
//!   [`SlidingLog`], [`LeakyBucket`], [`WarmUp`] and [`Concurrency`].
//! - [`check_all`] checks several limits as one.
//! - [`Builder::striped`], [`Lease`], [`KeyedLimiter::check_batch`] and [`Clock::cached`] are faster still.
//! - [`CircuitBreaker`] stops calls to something that is failing.
//! - [`ManualClock`] moves time in tests.
//!
//! Cargo features, all off by default: `tokio` adds waiting in a task; `tower`, `actix`, `rules` and
//! `redis` each add the module of that name; `calendar` adds months and time zones; `serde` serializes
//! a [`Quota`]; `metrics` counts decisions.
#![warn(missing_docs, missing_debug_implementations)]

#[cfg(feature = "actix")]
pub mod actix;
mod algorithm;
mod breaker;
mod budget;
mod clock;
mod error;
mod key;
mod limiter;
mod quota;
mod raw;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(feature = "__request")]
pub mod request;
#[cfg(feature = "rules")]
pub mod rules;
#[cfg(feature = "serde")]
mod serde;
mod sync;
mod table;
#[cfg(feature = "tokio")]
mod throttle;
mod time;
#[cfg(feature = "tower")]
pub mod tower;
mod wait;

pub use algorithm::{
    Algorithm, Concurrency, FixedWindow, Gcra, LeakyBucket, Reason, SlidingLog, SlidingWindow,
    TokenBucket, WarmUp,
};
pub use breaker::{BreakerBuilder, BreakerCall, BreakerOpen, BreakerState, CircuitBreaker};
pub use budget::WhenFull;
pub use clock::{Clock, ManualClock};
pub use error::ConfigError;
pub use key::{AsKey, Hashed, Key};
#[cfg(feature = "tokio")]
pub use limiter::{AcquireOwned, acquire_all};
pub use limiter::{
    Admitted, Allowed, Ask, Asks, Budget, Builder, Denied, KeyedLimiter, Lease, Limiter, Permit,
    Reservation, Tab, TopKey, acquire_all_blocking, check_all,
};
pub use quota::{Quota, QuotaError};
#[cfg(tickgate_loom)]
pub use sync::in_order::load_in_order;
#[cfg(feature = "tokio")]
pub use throttle::{ThrottledIo, ThrottledStream};

/// Runs the examples in the README and the manual as doctests.
#[cfg(doctest)]
#[cfg_attr(feature = "tower", doc = include_str!("../README.md"))]
#[cfg_attr(
    all(feature = "calendar", feature = "redis", feature = "rules", feature = "tower"),
    doc = include_str!("../docs/recipes.md")
)]
#[doc = include_str!("../docs/algorithms.md")]
#[doc = include_str!("../docs/breaker.md")]
#[doc = include_str!("../docs/concurrency.md")]
#[doc = include_str!("../docs/faster.md")]
#[doc = include_str!("../docs/layers.md")]
#[cfg_attr(feature = "metrics", doc = include_str!("../docs/metrics.md"))]
#[cfg_attr(feature = "tokio", doc = include_str!("../docs/waiting.md"))]
#[cfg_attr(all(feature = "actix", feature = "tower"), doc = include_str!("../docs/http.md"))]
#[cfg_attr(feature = "tower", doc = include_str!("../docs/clients.md"))]
#[cfg_attr(all(feature = "rules", feature = "tower"), doc = include_str!("../docs/rules.md"))]
#[cfg_attr(feature = "redis", doc = include_str!("../docs/redis.md"))]
mod manual {}
