//! One limit across many servers, kept in Redis or Valkey.
//!
//! A [`SharedLimiter`] asks Redis on each check, or [leases](SharedBuilder::leased) tokens from it in
//! batches. If Redis does not answer in time, it [decides locally](WhenDown) and says so. Its
//! futures need a Tokio runtime with time and I/O enabled.
//!
//! ```no_run
//! use tickgate::Quota;
//! use tickgate::redis::{Redis, SharedLimiter};
//!
//! # async fn run() -> Result<(), tickgate::ConfigError> {
//! let redis = Redis::new("redis://127.0.0.1:6379")?;
//! let users = SharedLimiter::new(&redis, "per_user", Quota::per_hour(1))?;
//! assert!(users.check("alice").await.is_ok());
//! assert!(users.check("alice").await.is_err());
//! # Ok(())
//! # }
//! ```

mod ask;
mod backlog;
mod builder;
mod cache;
mod call;
mod catch_up;
mod charge;
mod client;
mod connection;
mod error;
mod fallback;
mod fetch;
mod key;
mod layers;
mod lease;
mod limit;
mod limiter;
mod permit;
mod plan;
mod quotas;
mod round;
mod script;
mod view;
mod waiting;
mod when_down;

pub use ask::SharedAsk;
pub use builder::SharedBuilder;
#[cfg(feature = "__request")]
pub(crate) use charge::SharedCharge;
pub use charge::{SharedReservation, SharedTab};
pub use client::{Health, Redis, RedisBuilder};
pub use error::RedisError;
pub use key::{KeyEncoder, SharedKey};
#[cfg(feature = "__request")]
pub(crate) use layers::decide;
pub use layers::{acquire_all, check_all};
pub use limiter::SharedLimiter;
pub use permit::SharedPermit;
pub use when_down::WhenDown;

#[doc(no_inline)]
pub use crate::Admitted;
