//! One local limit of a gate: which budget of which limiter a request is charged to.

use std::sync::Arc;

use super::key::{Client, Found};
use super::{Address, KeySource, NoAddress, Request};
use crate::algorithm::Kind;
use crate::key::Fingerprint;
use crate::key::Seeds;
use crate::limiter::Ask;
use crate::limiter::BudgetRef;
use crate::limiter::LimiterInner;
use crate::time::Nanos;
use crate::{AsKey, Key};

#[derive(Clone)]
pub(crate) struct Local {
    pub(crate) inner: Arc<LimiterInner>,
    pub(crate) tiers: Option<Arc<dyn Tiers>>,
    /// The user's way to the key. `key` applies if there is none, or it finds none.
    pub(crate) custom: Option<Arc<FindKey>>,
    pub(crate) key: KeySource,
    pub(crate) max_wait: Nanos,
    pub(crate) ignores_cost: bool,
}

type FindKey = dyn Fn(&http::request::Parts, &Seeds) -> Option<Fingerprint> + Send + Sync;

/// A limiter's tiers, whatever its type of key.
pub(crate) trait Tiers: Send + Sync {
    fn find(&self, name: &str) -> Option<&Arc<LimiterInner>>;
}

/// A queue is there to be waited in, and its depth bounds the wait.
pub(crate) fn default_max_wait(algorithm: crate::Algorithm) -> Nanos {
    if matches!(algorithm.kind, Kind::LeakyBucket { .. }) { Nanos::MAX } else { 0 }
}

impl Local {
    pub(crate) fn new(inner: Arc<LimiterInner>, key: KeySource) -> Self {
        let max_wait = default_max_wait(inner.algorithm());
        Self { inner, tiers: None, custom: None, key, max_wait, ignores_cost: false }
    }

    #[inline(always)]
    pub(super) fn ask(&self, client: &mut Client<'_, impl Request>) -> Result<Ask<'_>, NoAddress> {
        let request = client.request;
        let tier = request.tier().and_then(|name| self.tiers.as_ref()?.find(name));
        let inner = tier.unwrap_or(&self.inner);
        let seeds = &inner.seeds;
        let key = match self.custom.as_ref().and_then(|find| find(request.head()?, seeds)) {
            Some(key) => Some(key),
            None => match client.find(&self.key)? {
                Found::Everyone => None,
                Found::Address(address) => Some(address.ip().to_fingerprint(seeds)),
                Found::Text(text) => Some(AsKey::<String>::fingerprint(&text, seeds)),
                Found::Keyless(address) => Some(keyless(inner, address)),
            },
        };
        let budget = BudgetRef { inner, key };
        let cost = client.cost(self.ignores_cost || budget.gives_permits());
        Ok(Ask { max_wait: self.max_wait, ..Ask::new(budget, cost) })
    }

    /// Holds a place in an array of asks, and is never decided.
    #[inline(always)]
    pub(super) fn padding(&self) -> Ask<'_> {
        Ask::new(BudgetRef { inner: &self.inner, key: None }, 0)
    }
}

/// The budget of requests from `address` that lack their key. It is a secret digest, inverted, so
/// no real key can be made to match it, whatever its type.
#[inline(never)]
fn keyless(inner: &LimiterInner, address: Address) -> Fingerprint {
    #[derive(Hash)]
    struct Keyless(Address);
    impl Key for Keyless {}

    let digest = Keyless(address).to_fingerprint(&inner.seeds);
    Fingerprint { hash: !digest.hash, ..digest }
}
