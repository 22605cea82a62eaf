//! A limit that is kept in this process: which budget of which limiter a key is charged to.

use std::any::Any;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use super::key::RequestKey;
use super::network::Address;
use crate::key::{Fingerprint, Seeds};
use crate::limiter::{BudgetRef, LimiterInner};
use crate::{AsKey, Key, KeyedLimiter};

#[derive(Clone)]
pub(crate) struct Local {
    pub(crate) inner: Arc<LimiterInner>,
    pub(crate) tiers: Option<Arc<dyn Tiers>>,
    /// The user's way to a key of their own type.
    pub(crate) find_key: Option<Arc<FindKey>>,
}

type FindKey = dyn Fn(&dyn Any, &Seeds) -> Option<Fingerprint> + Send + Sync;

/// A limiter's tiers, whatever its type of key.
pub(crate) trait Tiers: Send + Sync {
    fn find(&self, name: &str) -> Option<&Arc<LimiterInner>>;
}

impl<K> Tiers for KeyedLimiter<K> {
    fn find(&self, name: &str) -> Option<&Arc<LimiterInner>> {
        self.tier(name).map(|tier| &tier.inner)
    }
}

impl Tiers for BTreeMap<Box<str>, Arc<LimiterInner>> {
    fn find(&self, name: &str) -> Option<&Arc<LimiterInner>> {
        self.get(name)
    }
}

impl Local {
    #[inline]
    pub(crate) fn budget(&self, tier: Option<&str>, key: &RequestKey<'_>) -> BudgetRef<'_> {
        let inner = self.in_tier(tier);
        let key = match key {
            RequestKey::Everyone | RequestKey::Unknown => None,
            RequestKey::Address(address) => Some(address.to_fingerprint(&inner.seeds)),
            RequestKey::Text(text) => Some(AsKey::<String>::fingerprint(&&**text, &inner.seeds)),
            RequestKey::Missing(address) => Some(missing(inner, *address)),
        };
        BudgetRef { inner, key }
    }

    /// `None` unless the user's closure finds a key.
    #[inline]
    pub(super) fn own_budget(&self, tier: Option<&str>, head: &dyn Any) -> Option<BudgetRef<'_>> {
        let key = self.find_key.as_ref()?(head, &self.inner.seeds)?;
        Some(BudgetRef { inner: self.in_tier(tier), key: Some(key) })
    }

    #[inline]
    fn in_tier(&self, tier: Option<&str>) -> &Arc<LimiterInner> {
        tier.and_then(|name| self.tiers.as_ref()?.find(name)).unwrap_or(&self.inner)
    }
}

/// The budget of requests from `address` that lack their key. It is a secret digest, inverted, so
/// no real key can be made to match it, whatever its type.
#[inline(never)]
fn missing(inner: &LimiterInner, address: IpAddr) -> Fingerprint {
    let digest = inner.seeds.digest(&Address::of(address));
    Fingerprint { hash: !digest.hash, ..digest }
}
