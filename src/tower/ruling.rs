//! What the layer decides about a request, and what that leaves to do when the response comes.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
use bytes::Bytes;
use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Response, response};

use super::fields::{Policy, Standing};
use super::layer::{RefundIf, Settings};
use super::refusal;
use crate::algorithm::Outcome;
use crate::algorithm::{Bucket, Op};
use crate::limiter::Charge;
use crate::request::{self, Address, Decided, LimitSet, NoAddress, Permits};
use crate::{Ask, Denied};

/// Everything here is boxed, so that a plain admission moves two words and allocates nothing.
pub(super) enum Ruling {
    Go(Option<Box<Aftermath>>),
    Answer(Box<Response<Bytes>>),
}

#[derive(Default)]
pub(super) struct Aftermath {
    /// What a limit in shadow mode would have said.
    shadowed: Option<Box<Denied>>,
    standing: Option<Standing>,
    refund: Option<Refund>,
    permits: Permits,
}

impl Aftermath {
    pub(super) fn before(&self, request: &mut Extensions) {
        self.shadowed.as_deref().map(|&denied| request.insert(denied));
    }

    /// Returns what must last as long as the body.
    pub(super) fn after(mut self: Box<Self>, response: &mut response::Parts) -> Option<Box<Self>> {
        self.refund(response);
        // The draft leaves redirections out: told that nothing is left, a client might not follow one.
        if let Some(standing) = &self.standing
            && !response.status.is_redirection()
        {
            standing.write(&mut response.headers);
        }
        (!self.permits.is_empty()).then_some(self)
    }

    /// As the refund in `after`, with the charges in Redis too.
    #[cfg(feature = "redis")]
    pub(super) async fn refund_everywhere(
        mut self: Box<Self>,
        response: &response::Parts,
    ) -> Box<Self> {
        for charge in self.refund(response).into_iter().flat_map(|refund| refund.shared) {
            charge.refund().await;
        }
        self
    }

    /// Gives the local charges back, if the response earns that.
    #[inline]
    fn refund(&mut self, response: &response::Parts) -> Option<Refund> {
        let refund = self.refund.take().filter(|refund| (refund.test)(response))?;
        refund.local.iter().for_each(Charge::refund);
        Some(refund)
    }
}

struct Refund {
    test: Arc<RefundIf>,
    local: Vec<Charge>,
    #[cfg(feature = "redis")]
    shared: Vec<crate::redis::SharedCharge>,
}

/// A request as the gate sees it.
struct Incoming<'a> {
    settings: &'a Settings,
    headers: &'a HeaderMap,
    extensions: &'a Extensions,
    head: Option<&'a Parts>,
    cost: u64,
    tier: Option<&'a str>,
}

impl Settings {
    /// Rules at once, or else returns the gate to [wait at](Self::rule_later). `head` is needed if
    /// these settings read it.
    #[inline(always)]
    pub(super) fn rule(
        &self,
        headers: &HeaderMap,
        extensions: &Extensions,
        head: Option<&Parts>,
    ) -> Result<Ruling, Arc<LimitSet>> {
        let ruling = self.source.with_gate(
            head,
            #[inline(always)]
            |gate| {
                if !gate.is_immediate() {
                    return Err(Arc::clone(gate));
                }
                let incoming = Incoming::new(self, headers, extensions, head);
                Ok(incoming.or_error(match gate.only_ask(&incoming) {
                    Some(ask) => ask.map(|ask| incoming.rule_on_one(gate, ask)),
                    None => gate.check(&incoming, |decided| incoming.conclude(decided)),
                }))
            },
        );
        ruling.unwrap_or_else(|| Ok(Ruling::Answer(Box::new(refusal::no_resource(headers)))))
    }

    pub(super) async fn rule_later(&self, gate: &LimitSet, head: &Parts) -> Ruling {
        let incoming = Incoming::new(self, &head.headers, &head.extensions, Some(head));
        incoming.or_error(gate.acquire(&incoming, |decided| incoming.conclude(decided)).await)
    }
}

impl<'a> Incoming<'a> {
    #[inline(always)]
    fn new(
        settings: &'a Settings,
        headers: &'a HeaderMap,
        extensions: &'a Extensions,
        head: Option<&'a Parts>,
    ) -> Self {
        let cost = settings.cost.as_ref().zip(head).map_or(1, |(cost, head)| cost(head));
        let tier = settings.tier.as_ref().zip(head).and_then(|(tier, head)| tier(head));
        Self { settings, headers, extensions, head, cost, tier }
    }

    /// A bucket that has room takes no more work than a check.
    #[inline(always)]
    fn rule_on_one(&self, gate: &LimitSet, ask: Ask<'_>) -> Ruling {
        let (budget, watch) = (ask.budget, &ask.budget.inner.reporting);
        if self.settings.refund_if.is_none()
            && let Some(Outcome { verdict, .. }) = budget.try_run::<Bucket>(Op::check(ask.cost))
            && verdict.refusal.is_none()
        {
            watch.count(false);
            let Some(fields) = self.settings.fields.filter(|_| !watch.is_shadow()) else {
                return Ruling::Go(None);
            };
            let mut aftermath = Box::<Aftermath>::default();
            aftermath.standing =
                Standing::new(fields, &watch.named(verdict), || Policy::of(budget));
            return Ruling::Go(Some(aftermath));
        }
        gate.decide(&mut [ask], |decided| self.conclude(decided))
    }

    #[inline(always)]
    fn or_error(&self, ruling: Result<Ruling, NoAddress>) -> Ruling {
        ruling
            .unwrap_or_else(|NoAddress| Ruling::Answer(Box::new(refusal::no_address(self.headers))))
    }

    #[inline]
    fn conclude(&self, decided: Decided<'_, '_>) -> Ruling {
        let summary = match decided.result {
            Ok(summary) => summary,
            Err(denied) => return self.refuse(*denied, &decided),
        };
        let Settings { fields, refund_if, .. } = self.settings;
        let takes_permits = decided.asks.iter().any(|ask| ask.budget.gives_permits());
        if fields.is_none() && refund_if.is_none() && summary.shadowed.is_none() && !takes_permits {
            return Ruling::Go(None);
        }
        let mut aftermath = Box::<Aftermath>::default();
        aftermath.shadowed = summary.shadowed.map(Denied).map(Box::new);
        aftermath.permits.take_from(decided.asks);
        if let Some(fields) = *fields
            && summary.remaining.is_some()
        {
            let policy = || Policy::named(summary.tightest.name, &decided);
            aftermath.standing = Standing::new(fields, &summary.tightest, policy);
        }
        if let Some(test) = refund_if {
            let rates = decided.asks.iter().filter(|ask| !ask.budget.gives_permits());
            aftermath.refund = Some(Refund {
                test: Arc::clone(test),
                local: rates.filter_map(|ask| Charge::new(ask.budget, ask.receipt)).collect(),
                #[cfg(feature = "redis")]
                shared: decided.shared.iter_mut().filter_map(|ask| ask.charge()).collect(),
            });
        }
        Ruling::Go(Some(aftermath))
    }

    #[inline(never)]
    fn refuse(&self, denied: Denied, decided: &Decided<'_, '_>) -> Ruling {
        let mut response = refusal::refused(self.headers, denied);
        let standing =
            |fields| Standing::new(fields, &denied.0, || Policy::named(denied.0.name, decided));
        if let Some(standing) = self.settings.fields.and_then(standing) {
            standing.write(response.headers_mut());
        }
        Ruling::Answer(Box::new(match self.settings.on_refusal.as_ref().zip(self.head) {
            Some((handler, head)) => handler(head, denied, response),
            None => response,
        }))
    }
}

impl request::Request for Incoming<'_> {
    #[inline(always)]
    fn peer(&self) -> Option<Address> {
        if let Some((peer, head)) = self.settings.peer.as_ref().zip(self.head) {
            return peer(head).map(Address::of);
        }
        let extensions = self.extensions;
        let peer = extensions.get::<ConnectInfo<SocketAddr>>().map(|info| &info.0);
        let peer = peer.or_else(|| extensions.get::<SocketAddr>());
        let peer =
            peer.or_else(|| extensions.get::<MockConnectInfo<SocketAddr>>().map(|info| &info.0))?;
        // Not by way of `ip`, whose result would be copied through memory.
        Some(match peer {
            SocketAddr::V4(v4) => Address::of((*v4.ip()).into()),
            SocketAddr::V6(v6) => Address::of((*v6.ip()).into()),
        })
    }

    #[inline]
    fn lines(&self, name: &HeaderName) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.headers.get_all(name).into_iter().map(HeaderValue::as_bytes)
    }

    #[inline]
    fn cost(&self) -> u64 {
        self.cost
    }

    #[inline]
    fn tier(&self) -> Option<&str> {
        self.tier
    }

    #[inline]
    fn head(&self) -> Option<&Parts> {
        self.head
    }
}
