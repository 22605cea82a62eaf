//! Tells a hook what each limit made of a request.

use std::fmt;
use std::time::Duration;

use super::asks::{Asks, missing_key};
use super::client::{Client, Request};
use super::key::{Buffer, KeySource, RequestKey};
use super::limit::RequestLimit;
use crate::algorithm::{Op, Verdict};
use crate::limiter::{Ask, BudgetRef, Summary};
use crate::time::Nanos;
use crate::{Allowed, Denied, Reason};

pub(crate) type OnDecision = dyn Fn(&Decision<'_>) + Send + Sync;

/// One limit's answer to one request.
///
/// An admitted request has a decision from each limit that applied to it. A refused one has a
/// decision from each limit that refused it.
pub struct Decision<'a> {
    limit: &'a str,
    key: RequestKey<'a>,
    answer: Answer<'a>,
    is_shadow: bool,
    delay: Duration,
}

enum Answer<'a> {
    Known(Verdict),
    /// The limit admitted the request. Most hooks never ask for the figures.
    Admitted(BudgetRef<'a>),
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
        match self.answer {
            Answer::Known(verdict) if verdict.refusal.is_some() => Err(Denied(verdict)),
            Answer::Known(verdict) => Ok(Allowed(verdict)),
            Answer::Admitted(budget) => Ok(Allowed(budget.peek().0)),
        }
    }

    /// Whether this limit refused, or would have. It is quicker than [`answer`](Self::answer).
    pub fn is_refused(&self) -> bool {
        matches!(self.answer, Answer::Known(verdict) if verdict.refusal.is_some())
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

/// It leaves out the key, which may be a secret.
impl fmt::Debug for Decision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision").field("answer", &self.answer()).finish_non_exhaustive()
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
