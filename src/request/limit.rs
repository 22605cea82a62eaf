//! One limit as requests meet it: where it is kept, its key, and which requests it is for.

use std::any::Any;
use std::sync::Arc;

use super::charges::Statuses;
use super::client::{Client, Incomplete, Request};
use super::condition::Condition;
use super::key::{Buffer, KeySource, RequestKey, WhenMissing};
use super::local::Local;
use super::overrides::TierOverrides;
#[cfg(feature = "redis")]
use super::shared::Shared;
use crate::Algorithm;
use crate::algorithm::Kind;
use crate::limiter::Reporting;
use crate::time::Nanos;

/// Where a limit's budgets are kept.
#[derive(Clone)]
pub(crate) enum Store {
    Local(Local),
    #[cfg(feature = "redis")]
    Shared(Shared),
}

impl Store {
    pub(crate) fn quota(&self) -> crate::Quota {
        match self {
            Self::Local(local) => local.inner.quota(),
            #[cfg(feature = "redis")]
            Self::Shared(shared) => shared.quotas.own.quota(),
        }
    }

    pub(crate) fn gives_permits(&self) -> bool {
        matches!(self, Self::Local(local) if local.inner.budgets.gives_permits())
    }
}

type Skip = dyn Fn(&dyn Any) -> bool + Send + Sync;

#[derive(Clone)]
pub(crate) struct RequestLimit {
    pub(crate) store: Store,
    pub(crate) key: KeySource,
    pub(crate) when_missing: WhenMissing,
    pub(crate) max_wait: Nanos,
    pub(crate) ignores_cost: bool,
    /// One of them must hold, if there are any.
    pub(crate) when: Vec<Arc<Condition>>,
    /// None of them may hold.
    pub(crate) unless: Vec<Arc<Condition>>,
    pub(crate) skip: Option<Arc<Skip>>,
    pub(crate) overrides: Option<Arc<TierOverrides>>,
    pub(crate) refund_on: Option<Statuses>,
    /// A concurrency limit with a permit for each request that may be held.
    pub(crate) queue: Option<Local>,
}

/// A queue is there to be waited in, and its depth bounds the wait.
pub(crate) fn default_max_wait(algorithm: Algorithm) -> Nanos {
    if matches!(algorithm.kind, Kind::LeakyBucket { .. }) { Nanos::MAX } else { 0 }
}

impl RequestLimit {
    pub(crate) fn new(store: Store, key: KeySource) -> Self {
        let max_wait = match &store {
            Store::Local(local) => default_max_wait(local.inner.algorithm()),
            #[cfg(feature = "redis")]
            Store::Shared(_) => 0,
        };
        Self {
            store,
            key,
            when_missing: WhenMissing::UseAddress,
            max_wait,
            ignores_cost: false,
            when: Vec::new(),
            unless: Vec::new(),
            skip: None,
            overrides: None,
            refund_on: None,
            queue: None,
        }
    }

    pub(crate) fn reporting(&self) -> &Reporting {
        match &self.store {
            Store::Local(local) => &local.inner.reporting,
            #[cfg(feature = "redis")]
            Store::Shared(shared) => &shared.reporting,
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        !matches!(self.store, Store::Local(_))
    }

    #[inline]
    pub(super) fn find_key<'a>(
        &self,
        client: &'a Client<'_, impl Request>,
        buffer: &'a mut Buffer,
    ) -> Result<Option<RequestKey<'a>>, Incomplete> {
        self.key.find(client, self.when_missing, buffer)
    }

    /// An override comes before the tier that the request names.
    #[inline]
    pub(crate) fn tier<'a>(
        &'a self,
        key: &RequestKey<'a>,
        named: Option<&'a str>,
    ) -> Option<&'a str> {
        self.overrides.as_ref().and_then(|overrides| overrides.tier(key)).or(named)
    }

    #[inline]
    pub(super) fn cost(&self, cost: u64, gives_permits: bool) -> u64 {
        if self.ignores_cost || gives_permits { cost.min(1) } else { cost }
    }

    pub(super) fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.when.iter().chain(&self.unless).map(|condition| &**condition)
    }
}
