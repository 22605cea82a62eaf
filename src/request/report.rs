//! Tells a hook what each limit made of a request.

use std::time::Duration;

use super::asks::{Asks, missing_key};
use super::client::{Client, Request};
use super::decision::{Answer, Decision};
use super::key::{Buffer, KeySource, RequestKey};
use super::limit::RequestLimit;
use crate::algorithm::{Op, Verdict};
use crate::limiter::{Ask, Summary};
use crate::time::Nanos;
use crate::{Denied, Reason};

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
        let mut tell = |limit: &RequestLimit, answer: Answer<'_>, delay: Nanos| {
            let reporting = limit.store.reporting();
            let key = match limit.key {
                KeySource::Closure => None,
                _ => limit.find_key(client, &mut buffer).ok().flatten(),
            };
            let decision = Decision {
                limit: reporting.name(),
                key: key.unwrap_or(RequestKey::Unknown),
                answer: match answer {
                    Answer::Known(verdict) => Answer::Known(reporting.named(verdict)),
                    admitted => admitted,
                },
                is_shadow: reporting.is_shadow(),
                delay: Duration::from_nanos(delay),
            };
            self.set.site.on_decision.as_ref().inspect(|site_hook| site_hook(&decision));
            hook(&decision);
        };
        for (_, limit) in self.set.each(self.lacking_key) {
            tell(limit, Answer::Known(missing_key()), 0);
        }
        for (_, limit) in self.set.each(self.queue_full) {
            tell(limit, Answer::Known(Verdict::refused(Reason::QueueFull, 0, None)), 0);
        }
        for (limit, ask) in self.each_local().filter(|(_, ask)| ask.refused || result.is_ok()) {
            let delay = match ask.max_wait {
                0 => 0,
                _ => ask.receipt.due.saturating_sub(ask.budget.now()),
            };
            let answer = match ask.refused {
                true => Answer::Known(refusal_of(ask, result)),
                false => Answer::Admitted(ask.budget),
            };
            tell(limit, answer, delay);
        }
        #[cfg(feature = "redis")]
        for (limit, ask) in self.shared_limits().zip(&self.shared) {
            if let Some(verdict) = ask.verdict.filter(|it| it.refusal.is_some() || result.is_ok()) {
                tell(limit, Answer::Known(verdict), 0);
            }
        }
    }
}

/// An ask keeps only that it was refused. Unless the request's answer is its own, it is asked again.
fn refusal_of(ask: &Ask<'_>, result: &Result<Summary, Denied>) -> Verdict {
    let told = result.as_ref().map_or_else(|denied| Some(denied.0), |summary| summary.shadowed);
    let name = ask.budget.inner.reporting.name();
    told.filter(|told| !name.is_empty() && told.name == name).unwrap_or_else(|| {
        match ask.budget.run_soon(Op::look(ask.cost)).verdict {
            verdict if verdict.refusal.is_some() => verdict,
            // Room has come free since.
            verdict => Verdict::refused(Reason::RateExceeded, verdict.limit(), Some(0)),
        }
    })
}
