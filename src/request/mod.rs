//! From a request to its keys and limits, for any framework.
//!
//! Most programs use these types through the modules `tower`, `actix` and `rules`. With another
//! framework, check a limiter or the rules yourself, and answer with [`Fields::for_answer`].
#![cfg_attr(
    not(all(feature = "rules", feature = "tower")),
    allow(dead_code, unused_imports, reason = "the rules and the middleware each use a part")
)]

mod address;
mod admission;
mod asks;
mod charges;
mod client;
mod condition;
mod decision;
mod fields;
mod key;
mod limit;
mod local;
mod message;
#[cfg(feature = "__middleware")]
pub(crate) mod middleware;
mod network;
mod overrides;
mod part;
mod path;
mod report;
#[cfg(feature = "rules")]
mod resources;
mod set;
#[cfg(feature = "redis")]
mod shared;
mod single;
mod store;
mod tiers;

pub use address::Addressing;
pub(crate) use address::parse_header_name;
pub(crate) use asks::Asks;
pub use charges::RequestTab;
pub(crate) use charges::{Permits, Statuses, Unsent};
pub(crate) use client::{Incomplete, Request};
pub(crate) use condition::{Condition, Field, Test};
pub use decision::Decision;
pub(crate) use decision::OnDecision;
pub use fields::Fields;
#[cfg(feature = "actix")]
pub(crate) use fields::ResponseHeaders;
pub use key::RequestKey;
pub(crate) use key::{KeySource, WhenMissing};
pub(crate) use limit::{RequestLimit, default_max_wait};
pub(crate) use local::Local;
pub(crate) use message::Message;
#[cfg(feature = "__middleware")]
pub use middleware::{AcceptsKey, ClientAddress, Head, KeyedBy, Limit, Middleware};
pub(crate) use network::{Address, Networks, Prefixes, parse_network};
pub(crate) use overrides::{Override, TierOverrides};
pub(crate) use part::{Part, normal_host};
pub(crate) use path::{Route, Routes};
#[cfg(feature = "rules")]
pub(crate) use resources::{Resource, Resources};
pub(crate) use set::{LimitSet, MAX_LIMITS, Site, Skipped};
#[cfg(feature = "redis")]
pub(crate) use shared::Shared;
pub(crate) use store::{Store, either};
pub(crate) use tiers::UnknownTiers;

/// A user's text as an error repeats it: short, and on one line.
pub(crate) fn quoted(text: &str) -> String {
    let mut chars = text.chars();
    let start: String = chars.by_ref().take(64).flat_map(char::escape_debug).collect();
    if chars.next().is_some() { start + "…" } else { start }
}
