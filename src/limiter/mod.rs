//! The limiters as users hold them, their verbs, and their answers.

pub(crate) mod acquire;
mod adaptive;
mod admitted;
mod answers;
mod ask;
mod batch;
mod budget_ref;
mod builder;
mod capacity;
mod charge;
mod check;
mod controller;
#[cfg(feature = "metrics")]
mod counters;
mod direct;
#[cfg(feature = "tokio")]
mod future;
#[cfg(feature = "metrics")]
mod gauges;
mod held;
mod inner;
mod key_texts;
mod keyed;
pub(crate) mod layers;
mod lease;
mod names;
mod permit;
#[cfg(test)]
mod promises;
mod reporting;
mod reservation;
mod state_file;
mod top;
mod verbs;
#[cfg(test)]
mod wall_clock;

#[cfg(feature = "tokio")]
pub use acquire::acquire_all;
pub use acquire::acquire_all_blocking;
pub use admitted::Admitted;
#[cfg(feature = "redis")]
pub(crate) use admitted::SharedPart;
#[cfg(any(feature = "__request", feature = "redis"))]
pub(crate) use admitted::Summary;
pub use answers::{Allowed, Budget, Denied};
pub use ask::Ask;
pub(crate) use budget_ref::BudgetRef;
pub use builder::Builder;
#[cfg(feature = "__request")]
pub(crate) use builder::DEFAULT_MAX_KEYS;
pub(crate) use charge::Charge;
pub use charge::Tab;
pub use direct::Limiter;
#[cfg(feature = "tokio")]
pub(crate) use future::Acquire;
#[cfg(feature = "tokio")]
pub use future::AcquireOwned;
#[cfg(all(feature = "metrics", feature = "redis"))]
pub(crate) use gauges::Gauge;
#[cfg(feature = "__request")]
pub(crate) use held::Held;
pub(crate) use inner::LimiterInner;
pub use keyed::KeyedLimiter;
#[cfg(any(feature = "rules", feature = "redis"))]
pub(crate) use keyed::MAX_TIERS;
pub use layers::{Asks, check_all};
pub use lease::Lease;
#[cfg(feature = "redis")]
pub(crate) use names::keep_name;
#[cfg(feature = "rules")]
pub(crate) use names::keep_names;
pub use permit::Permit;
#[cfg(any(feature = "__request", feature = "redis"))]
pub(crate) use reporting::Reporting;
pub use reservation::Reservation;
#[cfg(feature = "rules")]
pub(crate) use state_file::{SavedLimit, StateFile};
pub use top::TopKey;
