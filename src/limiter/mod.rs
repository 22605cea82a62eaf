//! The limiters as users hold them, their verbs, and their answers.

pub(crate) mod acquire;
mod answers;
mod batch;
mod budget_ref;
mod builder;
mod direct;
mod inner;
mod keyed;
pub(crate) mod layers;
mod lease;
mod permit;
mod reporting;
mod reservation;
mod verbs;

pub use answers::{Allowed, Budget, Denied};
pub(crate) use budget_ref::{BudgetRef, Charge};
pub use builder::Builder;
pub use direct::Limiter;
pub(crate) use inner::LimiterInner;
pub use keyed::KeyedLimiter;
#[cfg(feature = "rules")]
pub(crate) use keyed::MAX_TIERS;
pub(crate) use layers::Summary;
#[cfg(feature = "tokio")]
pub use layers::acquire_all;
pub use layers::{Admitted, Ask, acquire_all_blocking, check_all};
pub use lease::Lease;
pub(crate) use permit::Held;
pub use permit::Permit;
pub(crate) use reporting::Reporting;
pub use reservation::Reservation;
pub(crate) use verbs::verbs;
