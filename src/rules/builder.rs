//! The settings of rules that are not in their file.

use std::fmt;
use std::sync::Arc;

use crate::request::{Decision, OnDecision};
use crate::{Clock, ConfigError};

type OnReload = dyn Fn(Result<(), &ConfigError>) + Send + Sync;

/// The settings of [`Rules`](super::Rules) that are not in the file.
#[derive(Clone, Default)]
#[must_use = "a builder does nothing until `parse` or `load` is called"]
pub struct RulesBuilder {
    pub(super) clock: Clock,
    pub(super) is_offline: bool,
    pub(super) is_counted: bool,
    pub(super) remembers_keys: bool,
    pub(super) on_decision: Option<Arc<OnDecision>>,
    pub(super) on_reload: Option<Arc<OnReload>>,
}

impl RulesBuilder {
    /// As [`Builder::clock`](crate::Builder::clock), for every limit.
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: clock.into(), ..self }
    }

    /// As [`Builder::metrics`](crate::Builder::metrics), for every limit. Requests that name a tier
    /// which no limit has are counted in `tickgate_unknown_tier_total`.
    #[cfg(feature = "metrics")]
    pub fn metrics(self, is_counted: bool) -> Self {
        Self { is_counted, ..self }
    }

    /// As [`Builder::remember_keys`](crate::Builder::remember_keys), for every local limit, so that
    /// [`top`](super::NamedLimit::top) can name keys that are text. Tokens among them are then in the heap.
    pub fn remember_keys(self, remembers_keys: bool) -> Self {
        Self { remembers_keys, ..self }
    }

    /// For trying a file out. Shared limits are kept in this process, and no state file is read or
    /// written. `check` charges a request that would be held for its later turn, and admits it.
    pub fn offline(self, is_offline: bool) -> Self {
        Self { is_offline, ..self }
    }

    /// Calls `hook` with each limit's [`Decision`], shadow refusals included, from plain calls and
    /// from middleware. It runs before the request goes on, so keep it quick.
    pub fn on_decision(self, hook: impl Fn(&Decision<'_>) + Send + Sync + 'static) -> Self {
        Self { on_decision: Some(Arc::new(hook)), ..self }
    }

    /// Calls `hook` after each reload that [`watch`](super::Rules::watch) tries.
    pub fn on_reload(
        self,
        hook: impl Fn(Result<(), &ConfigError>) + Send + Sync + 'static,
    ) -> Self {
        Self { on_reload: Some(Arc::new(hook)), ..self }
    }
}

impl fmt::Debug for RulesBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RulesBuilder").field("clock", &self.clock).finish_non_exhaustive()
    }
}
