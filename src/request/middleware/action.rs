//! Puts a request to its limits, and says what the middleware is to do with it.

use std::any::Any;
use std::borrow::Cow;
use std::sync::{Arc, Once};

use super::head::Head;
use super::on_response::{ClientAddress, ForHandler, OnResponse};
use super::refusal;
use super::settings::Settings;
use crate::algorithm::Verdict;
use crate::limiter::Summary;
use crate::request::asks::Asks;
use crate::request::charges::RequestTab;
use crate::request::client::{Client, Request};
use crate::request::fields::{Policy, Standing};
use crate::request::message::Message;
use crate::request::network::Address;
use crate::request::quoted;
use crate::request::set::LimitSet;
use crate::{Allowed, Denied};

/// Everything here is boxed, so that a plain admission moves two words and allocates nothing.
pub(crate) enum Action<H: Head> {
    Proceed(Option<Box<OnResponse<H>>>),
    Respond(Box<H::Refusal>),
}

/// The limits that apply to a request, of which some may hold it or need Redis.
pub(crate) struct Deferred {
    set: Arc<LimitSet>,
    chosen: u64,
}

/// A request as the limits see it.
struct Incoming<'a, H: Head, M> {
    settings: &'a Settings<H>,
    message: &'a M,
    head: Option<&'a H>,
}

impl<H: Head> Settings<H> {
    /// Admits the request if that takes only a plain check, and leaves nothing to do afterwards.
    /// Otherwise nothing is charged, and `decide` has the answer.
    #[inline(always)]
    pub(crate) fn admit_quickly(&self, message: &impl Message) -> bool {
        self.is_bare()
            && self.fields.is_none()
            && self.source.with_limits(
                None,
                #[inline(always)]
                |set| {
                    let budget = set.single.as_ref()?.budget(message, &set.site.addressing)?;
                    Some(
                        budget.inner.budgets.check_inline(budget.key, 1)?.verdict.refusal.is_none(),
                    )
                },
            ) == Some(Some(true))
    }

    /// Decides at once if it can. `head` is needed if these settings read it.
    #[inline(never)]
    pub(crate) fn decide(
        &self,
        message: &impl Message,
        head: Option<&H>,
    ) -> Result<Action<H>, Box<Deferred>> {
        let incoming = Incoming { settings: self, message, head };
        let decide = |set: &Arc<LimitSet>| {
            incoming.check_alone(set).map_or_else(|| incoming.decide(set), Ok)
        };
        let decided = self.source.with_limits(incoming.head(), decide);
        decided.unwrap_or_else(|| Ok(Action::respond(refusal::no_resource(message))))
    }

    /// Whether every request costs 1, has no tier, and needs no record of its charge.
    #[inline]
    fn is_bare(&self) -> bool {
        !self.reads_head && !self.adds_extensions && self.refund_if.is_none()
    }

    pub(crate) async fn decide_later(
        &self,
        deferred: &Deferred,
        message: &impl Message,
        head: &H,
    ) -> Action<H> {
        let (incoming, set) =
            (Incoming { settings: self, message, head: Some(head) }, &*deferred.set);
        let mut asks = Asks::new(set);
        if asks.fill(&set.client(&incoming), deferred.chosen).is_err() {
            return incoming.no_address();
        }
        let result = asks.acquire().await;
        incoming.conclude(&set.client(&incoming), &mut asks, &result)
    }
}

impl<H: Head> Action<H> {
    fn respond(response: http::Response<bytes::Bytes>) -> Self {
        Self::Respond(Box::new(H::refusal(response)))
    }
}

impl<H: Head, M: Message> Incoming<'_, H, M> {
    /// `None` unless a plain check is enough.
    fn check_alone(&self, set: &LimitSet) -> Option<Action<H>> {
        let single = set.single.as_ref().filter(|_| self.settings.is_bare())?;
        let budget = single.budget(self.message, &set.site.addressing)?;
        let standing =
            |verdict| Standing::new(self.settings.fields?, verdict, || Policy::of(budget));
        Some(match &budget.inner.check_out_of_line(budget.key, 1) {
            Err(denied) => self.refuse(*denied, standing(&denied.0)),
            Ok(allowed) if budget.inner.reporting.is_shadow() => {
                let for_handler =
                    |denied| ForHandler { shadowed: Some(denied), ..ForHandler::default() };
                let for_handler = allowed.would_deny().map(for_handler).map(Box::new);
                Action::Proceed(for_handler.map(|it| {
                    Box::new(OnResponse { for_handler: Some(it), ..OnResponse::default() })
                }))
            }
            Ok(allowed) => Action::Proceed(
                standing(&allowed.0)
                    .map(|it| Box::new(OnResponse { standing: Some(it), ..OnResponse::default() })),
            ),
        })
    }

    #[inline(never)]
    fn decide(&self, set: &Arc<LimitSet>) -> Result<Action<H>, Box<Deferred>> {
        let client = set.client(self);
        let Ok(chosen) = set.select(&client) else { return Ok(self.no_address()) };
        if !set.is_immediate(chosen) {
            return Err(Box::new(Deferred { set: Arc::clone(set), chosen }));
        }
        let mut asks = Asks::new(set);
        if asks.fill(&client, chosen).is_err() {
            return Ok(self.no_address());
        }
        let result = asks.decide();
        Ok(self.conclude(&client, &mut asks, &result))
    }

    fn no_address(&self) -> Action<H> {
        Action::respond(refusal::no_address(self.message))
    }

    fn conclude(
        &self,
        client: &Client<'_, Self>,
        asks: &mut Asks<'_>,
        result: &Result<Summary, Denied>,
    ) -> Action<H> {
        let hook = self.settings.on_decision.as_ref().zip(self.head);
        if hook.is_some() || asks.set.site.on_decision.is_some() {
            asks.report(client, result, &mut |decision| {
                _ = hook.map(|(hook, head)| hook(head, decision))
            });
        }
        match result {
            Ok(summary) => Action::Proceed(self.admit(client, asks, summary)),
            Err(denied) => self.refuse(*denied, self.standing(&denied.0, asks)),
        }
    }

    fn admit(
        &self,
        client: &Client<'_, Self>,
        asks: &mut Asks<'_>,
        summary: &Summary,
    ) -> Option<Box<OnResponse<H>>> {
        let Settings { fields, refund_if, adds_extensions, is_estimate, .. } = self.settings;
        let (permits, charges) = asks.keep(refund_if.is_some());
        let tells_handler = *adds_extensions || *is_estimate || summary.shadowed.is_some();
        // `remaining` is `None` if every limit is in shadow mode.
        let fields = fields.filter(|_| summary.remaining.is_some());
        if fields.is_none() && !tells_handler && permits.is_empty() && charges.is_none() {
            return None;
        }
        let for_handler = tells_handler.then(|| {
            let address = adds_extensions.then(|| client.address().ok()).flatten();
            Box::new(ForHandler {
                address: address.map(|address| ClientAddress(address.ip())),
                allowed: adds_extensions.then_some(Allowed(summary.tightest)),
                tab: is_estimate.then(|| charges.clone().unwrap_or_else(RequestTab::empty)),
                shadowed: summary.shadowed.map(Denied),
            })
        });
        let standing = fields.and_then(|_| self.standing(&summary.tightest, asks));
        let refund_if = refund_if.clone();
        Some(Box::new(OnResponse { for_handler, standing, refund_if, charges, permits }))
    }

    fn standing(&self, verdict: &Verdict, asks: &Asks<'_>) -> Option<Standing> {
        Standing::new(self.settings.fields?, verdict, || Policy::named(verdict.name, asks))
    }

    #[inline(never)]
    fn refuse(&self, denied: Denied, standing: Option<Standing>) -> Action<H> {
        let Settings { jitter, on_refusal, .. } = self.settings;
        let jitter = if *jitter == 0 { 0 } else { fastrand::u64(..=*jitter) };
        let mut response = refusal::refused(self.message, denied, jitter);
        if let Some(mut standing) = standing {
            standing.wait = standing.wait.saturating_add(jitter);
            standing.write(response.headers_mut());
        }
        let response = H::refusal(response);
        Action::Respond(Box::new(match on_refusal.as_ref().zip(self.head) {
            Some((handler, head)) => handler(head, denied, response),
            None => response,
        }))
    }
}

impl<H: Head, M: Message> Request for Incoming<'_, H, M> {
    #[inline]
    fn message(&self) -> &impl Message {
        self.message
    }

    #[inline]
    fn peer(&self) -> Option<Address> {
        match self.settings.peer.as_ref().zip(self.head) {
            Some((peer, head)) => peer(head).map(Address::of),
            None => self.message.peer(),
        }
    }

    #[inline]
    fn cost(&self) -> u64 {
        self.settings.cost.as_ref().zip(self.head).map_or(1, |(cost, head)| cost(head))
    }

    #[inline]
    fn is_estimate(&self) -> bool {
        self.settings.is_estimate
    }

    #[inline]
    fn tier(&self) -> Option<&str> {
        self.settings.tier.as_ref()?(self.head?)
    }

    fn value(&self, name: &str) -> Option<Cow<'_, str>> {
        static WARNED: Once = Once::new();
        let Some((_, value)) = self.settings.values.iter().find(|(other, _)| &**other == name)
        else {
            WARNED.call_once(|| {
                log::warn!(
                    "the rules use `value:{}`, and the middleware has no `value` of that name",
                    quoted(name)
                )
            });
            return None;
        };
        value(self.head?)
    }

    #[inline]
    fn head(&self) -> Option<&dyn Any> {
        self.head.map(|head| head as _)
    }
}
