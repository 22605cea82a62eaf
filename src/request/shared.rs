//! The limits of a gate that are kept in Redis.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::key::{Client, Found};
use super::{Address, Decided, KeySource, LimitSet, NoAddress, Request};
use crate::redis::{self, SharedAsk, SharedLimiter};

#[derive(Clone)]
pub(crate) struct Shared {
    pub(crate) quotas: Arc<Quotas>,
    /// The user's way to the key. `key` applies if there is none, or it finds none.
    pub(crate) custom: Option<Arc<AskByKey>>,
    pub(crate) key: KeySource,
    pub(crate) ignores_cost: bool,
}

type AskByKey = dyn for<'a> Fn(&http::request::Parts, &'a SharedLimiter, u64) -> Option<SharedAsk<'a>>
    + Send
    + Sync;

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
    fn ask(&self, client: &mut Client<'_, impl Request>) -> Result<SharedAsk<'_>, NoAddress> {
        let Quotas { own, tiers, by_address, by_text } = &*self.quotas;
        let (request, cost) = (client.request, client.cost(self.ignores_cost));
        let tier = request.tier().and_then(|name| tiers.get(name)).unwrap_or(own);
        if let Some(ask) = self.custom.as_ref().and_then(|ask| ask(request.head()?, tier, cost)) {
            return Ok(ask);
        }
        Ok(match client.find(&self.key)? {
            Found::Everyone => tier.ask((), cost),
            Found::Address(address) => {
                by_address.get(&address).unwrap_or(tier).ask(address.ip(), cost)
            }
            Found::Text(text) => by_text.get(text).unwrap_or(tier).ask(text, cost),
            // This is stored in Redis. No text, and no number that a real key holds, starts so.
            Found::Keyless(address) => tier.ask((i128::MIN, address.ip()), cost),
        })
    }
}

impl LimitSet {
    pub(super) async fn ask_redis<T>(
        &self,
        request: &impl Request,
        then: impl FnOnce(Decided<'_, '_>) -> T,
    ) -> Result<T, NoAddress> {
        let mut client = Client::new(request, &self.addressing);
        let local = self.local.iter().map(|limit| limit.ask(&mut client));
        let mut local = local.collect::<Result<Vec<_>, _>>()?;
        let shared = self.shared.iter().map(|limit| limit.ask(&mut client));
        let mut shared = shared.collect::<Result<Vec<_>, _>>()?;
        let result = redis::decide(&mut local, &mut shared).await;
        Ok(then(Decided { result: &result, asks: &local, shared: &mut shared }))
    }
}
