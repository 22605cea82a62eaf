//! The overrides that a limiter cannot hold itself: those for a network, and those that end.
//!
//! Each distinct quota among them is a tier of the limiter, and they choose a request's tier. A key
//! carries what it has spent from one tier to another, as it does when its own override changes.

use std::collections::HashMap;

use ahash::RandomState;
use ipnet::Ipv6Net;

use super::key::RequestKey;
use super::network::Address;
use crate::Clock;
use crate::time::Nanos;

pub(crate) struct Override {
    pub(crate) tier: Box<str>,
    /// Since the Unix epoch.
    pub(crate) until: Option<Nanos>,
}

pub(crate) struct TierOverrides {
    clock: Clock,
    by_key: HashMap<RequestKey<'static>, Override, RandomState>,
    /// A map for each length of prefix, the longest first.
    by_network: Vec<(u8, HashMap<Address, Override, RandomState>)>,
}

impl TierOverrides {
    pub(crate) fn new(clock: Clock) -> Self {
        Self { clock, by_key: HashMap::default(), by_network: Vec::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_key.is_empty() && self.by_network.is_empty()
    }

    pub(crate) fn insert_key(&mut self, key: RequestKey<'static>, new: Override) {
        self.by_key.insert(key, new);
    }

    /// Tells whether the network is new.
    pub(crate) fn insert_network(&mut self, network: Ipv6Net, new: Override) -> bool {
        let bits = network.prefix_len();
        let at =
            self.by_network.binary_search_by(|(other, _)| bits.cmp(other)).unwrap_or_else(|at| {
                self.by_network.insert(at, (bits, HashMap::default()));
                at
            });
        self.by_network[at].1.insert(Address::of(network.network().into()), new).is_none()
    }

    /// The tier of the narrowest override for `key` that has not ended.
    pub(super) fn tier<'a>(&'a self, key: &RequestKey<'a>) -> Option<&'a str> {
        let is_live = |found: &&Override| found.until.is_none_or(|end| self.clock.unix_now() < end);
        if let Some(found) = self.by_key.get(key).filter(is_live) {
            return Some(&found.tier);
        }
        let RequestKey::Address(address) = *key else { return None };
        let address = Address::of(address);
        let mut found =
            self.by_network.iter().filter_map(|(bits, map)| map.get(&address.truncated(*bits)));
        found.find(is_live).map(|found| &*found.tier)
    }
}
