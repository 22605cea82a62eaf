//! One limit as requests meet it: where it is kept, its key, and which requests it is for.

use std::any::Any;
use std::sync::Arc;

use super::charges::Statuses;
use super::client::{Client, Incomplete, Request};
use super::condition::Condition;
use super::key::{Buffer, KeySource, RequestKey, WhenMissing};
use super::local::Local;
use super::overrides::TierOverrides;
use super::store::Store;
use crate::Algorithm;
use crate::algorithm::{Family, Kind};
use crate::time::Nanos;

type Skip = dyn Fn(&dyn Any) -> bool + Send + Sync;

#[derive(Clone)]
pub(crate) struct RequestLimit {
    pub(crate) store: Store,
    pub(crate) key: KeySource,
    pub(crate) when_missing: WhenMissing,
    pub(crate) max_wait: Nanos,
    /// Always so for a concurrency limit.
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
        let algorithm = store.algorithm();
        Self {
            key,
            when_missing: WhenMissing::UseAddress,
            max_wait: default_max_wait(algorithm),
            ignores_cost: algorithm.family() == Family::Permits,
            store,
            when: Vec::new(),
            unless: Vec::new(),
            skip: None,
            overrides: None,
            refund_on: None,
            queue: None,
        }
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

    /// What a request of this cost takes from the limit.
    #[inline]
    pub(super) fn cost(&self, cost: u64) -> u64 {
        if self.ignores_cost { cost.min(1) } else { cost }
    }

    pub(super) fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.when.iter().chain(&self.unless).map(|condition| &**condition)
    }
}
