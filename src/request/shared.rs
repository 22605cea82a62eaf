//! A limit that is kept in Redis: which limiter a key is put to, and how the key is written.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::key::RequestKey;
use super::network::Address;
use crate::redis::{KeyEncoder, SharedAsk, SharedKey, SharedLimiter};

#[derive(Clone)]
pub(crate) struct Shared {
    pub(crate) quotas: Arc<Quotas>,
    pub(crate) reporting: Arc<crate::limiter::Reporting>,
    /// The user's way to a key of their own type.
    pub(crate) ask_by_key: Option<Arc<AskByKey>>,
}

type AskByKey =
    dyn for<'a> Fn(&dyn Any, &'a SharedLimiter, u64) -> Option<SharedAsk<'a>> + Send + Sync;

/// One limit under each of its quotas. An override comes before a tier.
#[derive(Clone)]
pub(crate) struct Quotas {
    pub(crate) own: SharedLimiter,
    pub(crate) tiers: BTreeMap<Box<str>, SharedLimiter>,
    pub(crate) by_address: BTreeMap<Address, SharedLimiter>,
    pub(crate) by_text: BTreeMap<Box<str>, SharedLimiter>,
}

impl Quotas {
    pub(crate) fn new(own: SharedLimiter) -> Self {
        Self { own, tiers: BTreeMap::new(), by_address: BTreeMap::new(), by_text: BTreeMap::new() }
    }
}

impl Shared {
    pub(crate) fn new(quotas: Arc<Quotas>, name: &'static str, is_shadow: bool) -> Self {
        let reporting = Arc::new(crate::limiter::Reporting::new(name, is_shadow, false));
        Self { quotas, reporting, ask_by_key: None }
    }

    pub(crate) fn limiter(&self, tier: Option<&str>, key: &RequestKey<'_>) -> &SharedLimiter {
        let Quotas { own, tiers, by_address, by_text } = &*self.quotas;
        let overridden = match key {
            RequestKey::Address(address) => by_address.get(&Address::of(*address)),
            RequestKey::Text(text) => by_text.get(&**text),
            _ => None,
        };
        overridden.or_else(|| tiers.get(tier?)).unwrap_or(own)
    }

    /// `None` unless the user's closure finds a key.
    pub(super) fn own_ask(
        &self,
        tier: Option<&str>,
        head: &dyn Any,
        cost: u64,
    ) -> Option<SharedAsk<'_>> {
        self.ask_by_key.as_ref()?(head, self.limiter(tier, &RequestKey::Unknown), cost)
    }
}

/// These forms are stored in Redis, so they must not change.
impl SharedKey for RequestKey<'_> {
    fn encode(&self, out: &mut KeyEncoder) {
        match self {
            Self::Everyone | Self::Unknown => {}
            Self::Address(address) => address.encode(out),
            Self::Text(text) => text.encode(out),
            // No text, and no number that a real key holds, starts so.
            Self::Missing(address) => (i128::MIN, address).encode(out),
        }
    }
}
