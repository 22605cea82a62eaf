//! One request to one shared limit, and each way in which it can be answered: from memory, from a
//! lease, by Redis, or by the fallback.

use std::fmt;

use tokio::sync::oneshot;

use super::handle::PROBE_EVERY;
use super::key::KeyEncoder;
use super::lease::{self, Served, Turn};
use super::memory::{NoteId, Refusal};
use super::plan::Plan;
use super::script::{Reply, Request, Stamp, Verb};
use super::{SharedLimiter, WhenDown};
use crate::Reason;
use crate::algorithm::Op;
use crate::algorithm::Verdict;
use crate::limiter::Charge;
use crate::sync::Relaxed;
use crate::time::nanos;

/// A key under the quota that was in force when it was asked about.
#[derive(Clone)]
pub(super) struct Subject {
    pub(super) key: KeyEncoder,
    pub(super) plan: Plan,
    /// `None` in exact mode.
    pub(super) max_batch: Option<u64>,
    pub(super) id: NoteId,
}

/// One shared limit's part in [`check_all`](super::check_all). [`SharedLimiter::ask`] makes it.
#[must_use = "a `SharedAsk` does nothing until it is given to `check_all`"]
pub struct SharedAsk<'a> {
    pub(super) limiter: &'a SharedLimiter,
    subject: Subject,
    pub(super) cost: u64,
    pub(super) is_shadow: bool,
    /// This limit's own answer, under its name, once it has one.
    pub(crate) verdict: Option<Verdict>,
    paid: Option<Paid>,
    pub(super) in_line: Option<oneshot::Receiver<Served>>,
}

enum Paid {
    InRedis(Stamp),
    Locally(Box<Charge>),
}

impl<'a> SharedAsk<'a> {
    #[inline]
    pub(super) fn new(limiter: &'a SharedLimiter, subject: Subject, cost: u64) -> Self {
        let is_shadow = limiter.limit().reporting.is_shadow();
        Self { limiter, subject, cost, is_shadow, verdict: None, paid: None, in_line: None }
    }

    #[inline]
    pub(super) async fn decide_alone(&mut self) -> Verdict {
        self.recall();
        self.draw_on_lease();
        match self.verdict {
            Some(verdict) => verdict,
            // Boxed, so that a check that is answered here moves a small future.
            None => Box::pin(self.wait_alone()).await,
        }
    }

    async fn wait_alone(&mut self) -> Verdict {
        if self.in_line.is_some() {
            self.wait_in_line().await;
        } else if let Ok(reply) = self.limiter.run(&self.subject, self.verb()).await {
            self.hear(&reply);
        }
        self.verdict.unwrap_or_else(|| self.fall_back())
    }

    /// Answers if that needs neither a charge nor Redis.
    #[inline]
    pub(super) fn recall(&mut self) {
        let Subject { plan, id, max_batch, .. } = self.subject;
        if let Some(verdict) = plan.foregone(self.cost) {
            self.answer(verdict);
        } else if max_batch.is_none()
            && let Some(Some(refusal)) = self.limiter.memory().find(id, |note| note.refusal)
        {
            let now = self.limiter.handle().now();
            if refusal.covers(self.cost, now, self.limiter.limit().trust.load(Relaxed)) {
                self.answer(refusal.verdict(plan, self.cost, now));
            }
        }
    }

    /// In leased mode, answers from the lease or joins its line.
    #[inline]
    pub(super) fn draw_on_lease(&mut self) {
        if let (None, Some(max_batch), 1..) = (&self.verdict, self.subject.max_batch, self.cost) {
            match lease::take(self.limiter, &self.subject, max_batch, self.cost) {
                Some(Turn::Now(served)) => self.served(served),
                Some(Turn::Later(receiver)) => self.in_line = Some(receiver),
                None => {}
            }
        }
    }

    pub(super) async fn wait_in_line(&mut self) {
        if let Some(receiver) = self.in_line.take()
            && let Ok(served) = receiver.await
        {
            self.served(served);
        }
    }

    #[inline]
    fn served(&mut self, (verdict, stamp): Served) {
        self.paid = verdict.refusal.is_none().then_some(Paid::InRedis(stamp));
        self.answer(verdict);
    }

    fn verb(&self) -> Verb {
        let cost = self.cost;
        if self.is_shadow { Verb::Shadow(cost) } else { Verb::Take { least: cost, most: cost } }
    }

    pub(super) fn request(&self) -> Request {
        self.limiter.request(&self.subject, self.verb())
    }

    /// Takes Redis's reply to `request`.
    pub(super) fn hear(&mut self, reply: &Reply) {
        match reply.taken {
            Some(0) => {}
            Some(_) => self.paid = Some(Paid::InRedis(reply.stamp)),
            None => {
                let refusal = Some(Refusal::new(self.cost, reply.wait, reply));
                let memory = self.limiter.memory();
                memory.enter(self.subject.id, reply.received, |note| note.refusal = refusal);
            }
        }
        self.answer(reply.verdict());
    }

    /// Answers without Redis, which has failed.
    #[cold]
    pub(super) fn fall_back(&mut self) -> Verdict {
        let (limit, plan) = (self.limiter.limit(), self.subject.plan);
        limit.redis.0.degraded.fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        if limit.is_counted {
            metrics::counter!("tickgate_degraded_total", "limit" => limit.reporting.name)
                .increment(1);
        }
        let unavailable =
            Verdict::refused(Reason::Unavailable, plan.burst, Some(nanos(PROBE_EVERY)));
        let verdict = match limit.when_down {
            WhenDown::Admit => Verdict::of(plan.untouched(), None),
            WhenDown::Refuse if self.cost == 0 => Verdict { refusal: None, ..unavailable },
            WhenDown::Refuse => unavailable,
            WhenDown::Local | WhenDown::LocalShare(_) => {
                let budget = self.limiter.fallback().ask(self.subject.key.bytes(), 0).budget;
                let outcome = budget.run(Op::check(self.cost));
                let charge = Charge::new(budget, outcome.receipt).filter(|_| outcome.changed());
                self.paid = charge.map(Box::new).map(Paid::Locally);
                // The cost fits the whole quota, so it can pass once Redis is back.
                let is_over_share = outcome.verdict.refusal == Some(Reason::CostTooLarge);
                if is_over_share { unavailable } else { outcome.verdict }
            }
        };
        self.answer(verdict.degraded())
    }

    #[inline]
    fn answer(&mut self, verdict: Verdict) -> Verdict {
        *self.verdict.insert(self.limiter.limit().reporting.named(verdict))
    }

    /// The quota's count and period.
    #[cfg(feature = "tower")]
    pub(crate) fn rate(&self) -> (u64, crate::time::Nanos) {
        let Plan { count, micros, divisor, .. } = self.subject.plan;
        (count * divisor, micros * divisor * super::plan::MICROSECOND)
    }

    /// What was charged, to be given back later. Only the first call finds it.
    pub(crate) fn charge(&mut self) -> Option<SharedCharge> {
        let paid = self.paid.take()?;
        let (limiter, subject) = (self.limiter.clone(), self.subject.clone());
        Some(SharedCharge { limiter, subject, cost: self.cost, paid })
    }
}

impl fmt::Debug for SharedAsk<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedAsk")
            .field("name", &self.limiter.limit().reporting.name)
            .field("cost", &self.cost)
            .finish_non_exhaustive()
    }
}

/// A charge that can outlive the borrow of its limiter.
pub(crate) struct SharedCharge {
    limiter: SharedLimiter,
    subject: Subject,
    cost: u64,
    paid: Paid,
}

impl SharedCharge {
    /// Refunds the cost where it was paid, but not into a later window. If Redis fails, it stays paid.
    pub(crate) async fn refund(self) {
        let Self { limiter, subject, cost: tokens, paid } = self;
        match paid {
            Paid::Locally(charge) => charge.refund(),
            Paid::InRedis(charged_at) => {
                let now = limiter.handle().now();
                let is_back = limiter.memory().find(subject.id, |note| {
                    note.lease
                        .as_mut()
                        .is_some_and(|lease| lease.take_back(tokens, charged_at, now))
                });
                if is_back != Some(true) {
                    let _ = limiter.credit(&subject, Verb::GiveBack { tokens, charged_at }).await;
                }
            }
        }
    }
}
