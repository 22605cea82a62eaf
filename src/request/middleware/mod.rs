//! All of the middleware that does not depend on the framework.

mod action;
mod head;
mod limit;
mod limiters;
mod on_response;
mod refusal;
mod settings;
mod source;

pub(crate) use action::{Action, Deferred};
pub use head::Head;
pub use limit::Limit;
pub use limiters::{AcceptsKey, KeyedBy};
pub use on_response::ClientAddress;
pub(crate) use on_response::{Extensions, OnResponse};
pub use settings::Middleware;
pub(crate) use settings::Settings;
