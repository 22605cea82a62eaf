//! A limit that is kept in this process: which budget of which limiter a key is charged to.

use std::any::Any;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use super::key::RequestKey;
use super::network::Address;
use crate::key::{Fingerprint, Seeds};
use crate::limiter::{BudgetRef, LimiterInner};
use crate::{AsKey, Key, KeyedLimiter, TopKey};

#[derive(Clone)]
pub(crate) struct Local {
    pub(crate) inner: Arc<LimiterInner>,
    pub(crate) tiers: Option<Arc<dyn Tiers>>,
    /// The user's way to a key of their own type.
    pub(crate) find_key: Option<Arc<FindKey>>,
}

type FindKey = dyn Fn(&dyn Any, &LimiterInner) -> Option<Fingerprint> + Send + Sync;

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
            RequestKey::Address(address) => Some(address.to_fingerprint(inner.seeds())),
            RequestKey::Text(text) => Some(inner.fingerprint::<String, _>(&&**text)),
            RequestKey::Missing(address) => {
                let fingerprint = missing(inner.seeds(), *address);
                inner.remember(fingerprint, |text| *text = key.to_string());
                Some(fingerprint)
            }
        };
        BudgetRef { inner, key }
    }

    /// The heaviest keys of a limiter that only `budget` has given keys to.
    pub(crate) fn top(&self, count: usize) -> Vec<TopKey<RequestKey<'static>>> {
        self.inner.top(count, |fingerprint, text| {
            if let Some(address) = self.inner.seeds().exact_address(fingerprint) {
                return (Some(address.into()), Some(address.to_string().into()));
            }
            let Some(text) = text else { return (None, None) };
            let as_missing =
                text.rsplit(' ').next().and_then(|last| last.parse().ok()).map(RequestKey::Missing);
            // A text that was cut short is neither.
            let is_it = |key: &RequestKey<'_>| match key {
                RequestKey::Missing(address) => {
                    missing(self.inner.seeds(), *address) == fingerprint
                }
                _ => AsKey::<String>::fingerprint(&&*text, self.inner.seeds()) == fingerprint,
            };
            (as_missing.into_iter().chain([text.to_string().into()]).find(is_it), Some(text))
        })
    }

    /// `None` unless the user's closure finds a key.
    #[inline]
    pub(super) fn own_budget(&self, tier: Option<&str>, head: &dyn Any) -> Option<BudgetRef<'_>> {
        let key = self.find_key.as_ref()?(head, &self.inner)?;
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
fn missing(seeds: &Seeds, address: IpAddr) -> Fingerprint {
    let digest = seeds.digest(&Address::of(address));
    Fingerprint { hash: !digest.hash, ..digest }
}
