//! Tells a hook what each limit made of a request.

use std::time::Duration;

use super::asks::{Asks, missing_key};
use super::client::{Client, Request};
use super::key::{Buffer, KeySource, RequestKey};
use super::limit::RequestLimit;
use crate::algorithm::{Op, Verdict};
use crate::limiter::{Ask, Summary};
use crate::time::Nanos;
use crate::{Allowed, Denied, Reason};

pub(crate) type OnDecision = dyn Fn(&Decision<'_>) + Send + Sync;

/// One limit's answer to one request.
///
/// An admitted request has a decision from each limit that applied to it. A refused one has a
/// decision from each limit that refused it.
#[derive(Debug)]
pub struct Decision<'a> {
    limit: &'a str,
    key: RequestKey<'a>,
    answer: Result<Allowed, Denied>,
    is_shadow: bool,
    delay: Duration,
}

impl<'a> Decision<'a> {
    /// The limit's name, which is empty if it has none.
    pub fn limit(&self) -> &'a str {
        self.limit
    }

    /// The key that the request was counted under.
    pub fn key(&self) -> &RequestKey<'a> {
        &self.key
    }

    /// The answer. It is a refusal even if shadow mode let the request through.
    ///
    /// # Errors
    ///
    /// If this limit refused, or would have.
    pub fn answer(&self) -> Result<Allowed, Denied> {
        self.answer
    }

    /// Whether the limit is in [shadow mode](crate::Builder::shadow).
    pub fn is_shadow(&self) -> bool {
        self.is_shadow
    }

    /// How long the limit would have held the request, if it is in shadow mode or the rules are
    /// offline.
    pub fn delay(&self) -> Duration {
        self.delay
    }
}

impl Asks<'_> {
    /// Gives each decision to the site's hook, and to `hook`. Keys are found again here, so that a
    /// request with no hook need not keep them.
    #[inline(never)]
    pub(crate) fn report(
        &self,
        client: &Client<'_, impl Request>,
        result: &Result<Summary, Denied>,
        hook: &mut dyn FnMut(&Decision<'_>),
    ) {
        let mut buffer = Buffer::new();
        let mut tell = |limit: &RequestLimit, verdict: Verdict, delay: Nanos| {
            let reporting = limit.reporting();
            let key = match limit.key {
                KeySource::Closure => None,
                _ => limit.find_key(client, &mut buffer).ok().flatten(),
            };
            let verdict = reporting.named(verdict);
            let decision = Decision {
                limit: reporting.name,
                key: key.unwrap_or(RequestKey::Unknown),
                answer: verdict.refusal.map_or(Ok(Allowed(verdict)), |_| Err(Denied(verdict))),
                is_shadow: reporting.is_shadow(),
                delay: Duration::from_nanos(delay),
            };
            self.set.site.on_decision.as_ref().inspect(|site_hook| site_hook(&decision));
            hook(&decision);
        };
        for (_, limit) in self.set.each(self.lacking_key) {
            tell(limit, missing_key(), 0);
        }
        for (_, limit) in self.set.each(self.queue_full) {
            tell(limit, Verdict::refused(Reason::QueueFull, 0, None), 0);
        }
        for (limit, ask) in self.each_local().filter(|(_, ask)| ask.refused || result.is_ok()) {
            let delay = match ask.max_wait {
                0 => 0,
                _ => ask.receipt.due.saturating_sub(ask.budget.now()),
            };
            tell(limit, verdict_of(ask, result), delay);
        }
        #[cfg(feature = "redis")]
        for (limit, ask) in self.shared_limits().zip(&self.shared) {
            if let Some(verdict) = ask.verdict.filter(|it| it.refusal.is_some() || result.is_ok()) {
                tell(limit, verdict, 0);
            }
        }
    }
}

/// An ask keeps only whether it was refused, so most figures come from a look just afterwards.
fn verdict_of(ask: &Ask<'_>, result: &Result<Summary, Denied>) -> Verdict {
    let look = |cost| ask.budget.run_soon(Op::look(cost)).verdict;
    if !ask.refused {
        return look(0);
    }
    let told = result.as_ref().map_or_else(|denied| Some(denied.0), |summary| summary.shadowed);
    let name = ask.budget.inner.reporting.name;
    told.filter(|told| !name.is_empty() && told.name == name).unwrap_or_else(|| {
        match look(ask.cost) {
            verdict if verdict.refusal.is_some() => verdict,
            // Room has come free since.
            verdict => Verdict::refused(Reason::RateExceeded, verdict.limit(), Some(0)),
        }
    })
}
