//! Puts a request to its limits, and says what the middleware is to do with it.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;

use super::head::Head;
use super::on_response::{ClientAddress, ForHandler, OnResponse};
use super::refusal;
use super::settings::Settings;
use crate::limiter::Summary;
use crate::request::asks::Asks;
use crate::request::client::{Client, Message, Request};
use crate::request::fields::{Policy, Standing};
use crate::request::network::Address;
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
    /// Decides at once if it can. `head` is needed if these settings read it.
    #[inline]
    pub(crate) fn decide(
        &self,
        message: &impl Message,
        head: Option<&H>,
    ) -> Result<Action<H>, Box<Deferred>> {
        let incoming = Incoming { settings: self, message, head };
        let decided = self.source.with_limits(incoming.head(), |set| incoming.decide(set));
        decided.unwrap_or_else(|| Ok(Action::respond(refusal::no_resource(message))))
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
            Err(denied) => self.refuse(*denied, asks),
        }
    }

    fn admit(
        &self,
        client: &Client<'_, Self>,
        asks: &mut Asks<'_>,
        summary: &Summary,
    ) -> Option<Box<OnResponse<H>>> {
        let Settings { fields, refund_if, adds_extensions, .. } = self.settings;
        let (permits, charges) = (asks.take_permits(), asks.take_charges(refund_if.is_some()));
        let tells_handler = *adds_extensions || summary.shadowed.is_some();
        // `remaining` is `None` if every limit is in shadow mode.
        let fields = fields.filter(|_| summary.remaining.is_some());
        if fields.is_none() && !tells_handler && permits.is_empty() && charges.is_empty() {
            return None;
        }
        let for_handler = tells_handler.then(|| {
            let address = adds_extensions.then(|| client.address().ok()).flatten();
            Box::new(ForHandler {
                address: address.map(|address| ClientAddress(address.ip())),
                allowed: adds_extensions.then_some(Allowed(summary.tightest)),
                shadowed: summary.shadowed.map(Denied),
            })
        });
        let policy = || Policy::named(summary.tightest.name, asks);
        let standing = fields.and_then(|fields| Standing::new(fields, &summary.tightest, policy));
        let refund_if = refund_if.clone();
        Some(Box::new(OnResponse { for_handler, standing, refund_if, charges, permits }))
    }

    #[inline(never)]
    fn refuse(&self, denied: Denied, asks: &Asks<'_>) -> Action<H> {
        let Settings { fields, jitter, on_refusal, .. } = self.settings;
        let jitter = if *jitter == 0 { 0 } else { fastrand::u64(..=*jitter) };
        let mut response = refusal::refused(self.message, denied, jitter);
        let policy = || Policy::named(denied.0.name, asks);
        if let Some(mut standing) =
            fields.and_then(|fields| Standing::new(fields, &denied.0, policy))
        {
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
    fn tier(&self) -> Option<&str> {
        self.settings.tier.as_ref()?(self.head?)
    }

    fn value(&self, name: &str) -> Option<Cow<'_, str>> {
        let (_, value) = self.settings.values.iter().find(|(other, _)| &**other == name)?;
        value(self.head?)
    }

    #[inline]
    fn head(&self) -> Option<&dyn Any> {
        self.head.map(|head| head as _)
    }
}
