//! The limits on one resource, and which of them apply to a request.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::address::Addressing;
use super::client::{Client, Incomplete, Request};
use super::condition::{Conditions, Doubt};
use super::decision::OnDecision;
use super::key::{Buffer, RequestKey, WhenMissing};
use super::limit::RequestLimit;
use super::message::Message;
use super::network::Networks;
use super::single::SingleRate;
use super::tiers::UnknownTiers;
use crate::ConfigError;

/// A choice of limits is a `u64`, with a bit for each.
pub(crate) const MAX_LIMITS: usize = u64::BITS as usize;

/// What all the resources of a rules file have in common.
#[derive(Default)]
pub(crate) struct Site {
    pub(crate) addressing: Addressing,
    pub(crate) exempt: Networks,
    /// The tiers that any limit has, and where to count requests that name another.
    pub(crate) tiers: Option<(BTreeSet<Box<str>>, Arc<UnknownTiers>)>,
    pub(crate) on_decision: Option<Arc<OnDecision>>,
}

pub(crate) struct LimitSet {
    pub(crate) limits: Vec<Arc<RequestLimit>>,
    pub(crate) site: Arc<Site>,
    when: Conditions,
    unless: Conditions,
    all: u64,
    with_skip: u64,
    pub(crate) shared: u64,
    /// The limits that can hold a request, or need Redis.
    deferred: u64,
    /// The limits that always have something to do when a request ends.
    pub(super) lasting: u64,
    is_conditional: bool,
    pub(super) single: Option<SingleRate>,
    reads_route: bool,
    reads_address: bool,
}

/// Why a limit does not apply to a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Skipped {
    Exempt,
    When,
    Unless,
    KeyMissing,
}

impl LimitSet {
    pub(crate) fn new(
        limits: Vec<Arc<RequestLimit>>,
        site: Arc<Site>,
    ) -> Result<Self, ConfigError> {
        if limits.len() > MAX_LIMITS {
            let count = limits.len();
            return Err(ConfigError::new(format!(
                "expected at most {MAX_LIMITS} limits, found {count}"
            )));
        }
        let (mut when, mut unless) = (Conditions::default(), Conditions::default());
        for (nth, limit) in limits.iter().enumerate() {
            limit.when.iter().for_each(|condition| when.insert(1 << nth, condition));
            limit.unless.iter().for_each(|condition| unless.insert(1 << nth, condition));
        }
        let those = |test: fn(&RequestLimit) -> bool| {
            limits.iter().enumerate().map(|(nth, limit)| u64::from(test(limit)) << nth).sum::<u64>()
        };
        let with_skip = those(|limit| limit.skip.is_some());
        let shared = those(|limit| limit.store.local().is_none());
        let is_conditional =
            when.limits | unless.limits | with_skip != 0 || !site.exempt.is_empty();
        Ok(Self {
            single: match &*limits {
                [only] if !is_conditional && site.on_decision.is_none() => {
                    SingleRate::of(only, &site.addressing)
                }
                _ => None,
            },
            all: those(|_| true),
            with_skip,
            shared,
            deferred: shared | those(|limit| limit.max_wait > 0),
            lasting: those(|limit| limit.store.gives_permits() || limit.refund_on.is_some()),
            is_conditional,
            reads_route: 0
                != those(|limit| {
                    limit.key.reads_route()
                        || limit.conditions().any(|condition| condition.reads_route())
                }),
            reads_address: 0 != those(|limit| limit.conditions().any(|it| it.reads_address())),
            when,
            unless,
            limits,
            site,
        })
    }

    #[inline]
    pub(crate) fn client<'a, R: Request>(&'a self, request: &'a R) -> Client<'a, R> {
        Client::new(request, &self.site.addressing)
    }

    /// The limits whose conditions the request meets.
    #[inline]
    pub(crate) fn select(&self, client: &Client<'_, impl Request>) -> Result<u64, Incomplete> {
        if self.is_conditional { self.select_by_conditions(client) } else { Ok(self.all) }
    }

    fn select_by_conditions(&self, client: &Client<'_, impl Request>) -> Result<u64, Incomplete> {
        if self.is_exempt(client)? {
            return Ok(0);
        }
        let mut chosen = self.meeting_when(client);
        if chosen & self.unless.limits != 0 {
            chosen &= !self.unless.met(client, chosen, Doubt::Fails);
        }
        for (bit, limit) in self.each(chosen & self.with_skip) {
            if limit.skip.as_ref().zip(client.request.head()).is_some_and(|(skip, head)| skip(head))
            {
                chosen &= !bit;
            }
        }
        Ok(chosen)
    }

    fn is_exempt(&self, client: &Client<'_, impl Request>) -> Result<bool, Incomplete> {
        if !self.reads_address && self.site.exempt.is_empty() {
            return Ok(false);
        }
        match client.address() {
            Err(incomplete) if self.reads_address => Err(incomplete),
            address => Ok(address.is_ok_and(|address| self.site.exempt.contains(address))),
        }
    }

    fn meeting_when(&self, client: &Client<'_, impl Request>) -> u64 {
        (self.all & !self.when.limits) | self.when.met(client, self.all, Doubt::Holds)
    }

    /// A check must not guess at a method or path that the limits depend on.
    pub(crate) fn require_route(&self, message: &impl Message) -> Result<(), Incomplete> {
        let is_missing =
            self.reads_route && (message.method().is_none() || message.path().is_none());
        if is_missing { Err(Incomplete::NoRoute) } else { Ok(()) }
    }

    /// Whether these limits decide with no wait and no round trip.
    #[inline]
    pub(crate) fn is_immediate(&self, chosen: u64) -> bool {
        chosen & self.deferred == 0
    }

    /// The chosen limits in order, each with its bit.
    #[inline]
    pub(super) fn each(&self, mut chosen: u64) -> impl Iterator<Item = (u64, &RequestLimit)> {
        std::iter::from_fn(move || {
            let nth = chosen.trailing_zeros();
            let limit = self.limits.get(nth as usize)?;
            chosen &= chosen - 1;
            Some((1 << nth, &**limit))
        })
    }

    /// A tier that no limit has is counted, and comes to nothing.
    #[inline]
    pub(crate) fn known_tier<'a>(&self, tier: Option<&'a str>) -> Option<&'a str> {
        let tier = tier?;
        match &self.site.tiers {
            Some((known, unknown)) if !known.contains(tier) => {
                unknown.count(tier);
                None
            }
            _ => Some(tier),
        }
    }

    /// For every limit, its key in this request or why it does not apply. The key is `Unknown` if
    /// the request would be refused for lacking it.
    pub(crate) fn explain(
        &self,
        request: &impl Request,
    ) -> Result<Vec<Result<RequestKey<'static>, Skipped>>, Incomplete> {
        let client = self.client(request);
        let (chosen, is_exempt) = (self.select(&client)?, self.is_exempt(&client)?);
        let meeting_when = self.meeting_when(&client);
        let explain = |(bit, limit): (u64, &RequestLimit)| {
            Ok(if is_exempt {
                Err(Skipped::Exempt)
            } else if meeting_when & bit == 0 {
                Err(Skipped::When)
            } else if chosen & bit == 0 {
                Err(Skipped::Unless)
            } else {
                match limit.find_key(&client, &mut Buffer::new())? {
                    Some(key) => Ok(key.into_owned()),
                    None if limit.when_missing == WhenMissing::Refuse => Ok(RequestKey::Unknown),
                    None => Err(Skipped::KeyMissing),
                }
            })
        };
        self.each(self.all).map(explain).collect()
    }
}
