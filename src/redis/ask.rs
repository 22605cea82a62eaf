//! One request to one shared limit, and each way in which it can be answered: from the cache, from a
//! lease, by Redis, or by the fallback.

use std::fmt;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::call::Call;
use super::charge::{Paid, SharedCharge};
use super::connection::FailureKind;
use super::lease::{Served, Turn};
use super::limit::{Limit, Tier};
use super::permit::Held;
use super::plan::Supply;
use super::script::{PermitId, Reply, Verb};
use super::view::Subject;
use super::{fallback, fetch};
use crate::Reason;
use crate::algorithm::{Figures, Verdict};
use crate::time::Nanos;

/// One shared limit's part in [`check_all`](super::check_all).
/// [`SharedLimiter::ask`](super::SharedLimiter::ask) makes it.
#[must_use = "a `SharedAsk` does nothing until it is given to `check_all`"]
pub struct SharedAsk<'a> {
    tier: &'a Arc<Tier>,
    pub(super) subject: Subject,
    pub(crate) cost: u64,
    /// The longest that this limit may hold the request, if less than the caller allows for all.
    pub(crate) max_wait: Nanos,
    pub(super) is_shadow: bool,
    pub(crate) is_estimate: bool,
    /// This limit's own answer, under its name, once it has one.
    pub(crate) verdict: Option<Verdict>,
    paid: Option<Paid>,
    /// When a request that was charged for a later time may go, and else zero.
    pub(super) due: Nanos,
    /// The name of the permit that it has asked for.
    permit: PermitId,
    pub(super) awaited: Option<Awaited>,
}

pub(super) enum Awaited {
    Call(Call),
    Lease(oneshot::Receiver<Served>),
}

impl<'a> SharedAsk<'a> {
    #[inline]
    pub(super) fn new(tier: &'a Arc<Tier>, subject: Subject, cost: u64) -> Self {
        Self {
            tier,
            subject,
            cost,
            max_wait: Nanos::MAX,
            is_shadow: tier.limit.reporting.is_shadow(),
            is_estimate: false,
            verdict: None,
            paid: None,
            due: 0,
            permit: [0; 2],
            awaited: None,
        }
    }

    /// Marks the cost as an estimate, to be settled through
    /// [`Admitted::shared_tab`](crate::Admitted::shared_tab).
    pub fn hold(self) -> Self {
        Self { is_estimate: true, ..self }
    }

    #[inline]
    pub(super) fn limit(&self) -> &'a Arc<Limit> {
        &self.tier.limit
    }

    #[inline]
    pub(crate) fn gives_permits(&self) -> bool {
        self.subject.plan.supply == Supply::Permits
    }

    /// The quota's count and period.
    #[cfg(feature = "__request")]
    pub(crate) fn rate(&self) -> (u64, Nanos) {
        let quota = self.subject.plan.algorithm.quota;
        (quota.count(), quota.period_nanos())
    }

    /// Decides by itself, and reserves up to `max_wait` ahead.
    pub(super) async fn decide_alone(&mut self, max_wait: Nanos) -> Verdict {
        self.recall(max_wait);
        self.draw_on_lease(max_wait);
        if self.needs_call() {
            let verb = self.verb(max_wait);
            self.awaited = Some(Awaited::Call(Call::start(self.limit(), &self.subject, verb)));
        }
        self.receive().await;
        let verdict = self.verdict.unwrap_or_else(|| self.fall_back(max_wait));
        self.awaited = None;
        verdict
    }

    /// Answers if that needs neither a new charge nor Redis.
    #[inline]
    pub(super) fn recall(&mut self, max_wait: Nanos) {
        let plan = &self.subject.plan;
        if plan.burst == 0 && self.cost > 0 {
            self.answer(Verdict::refused(Reason::CostTooLarge, 0, None));
        } else if max_wait > 0 {
            self.take_spare_slot(max_wait);
        } else if !plan.is_leased {
            self.recall_refusal();
        }
    }

    #[inline]
    fn recall_refusal(&mut self) {
        let (limit, subject) = (self.limit(), &self.subject);
        let refusal = limit.cache.find(subject.id, |entry| {
            entry.refusal(&subject.plan, self.cost, limit.now(), limit.trust)
        });
        if let Some(verdict) = refusal.flatten() {
            self.answer(verdict);
        }
    }

    fn take_spare_slot(&mut self, max_wait: Nanos) {
        let (limit, subject, now) = (self.limit(), &self.subject, self.limit().now());
        let slot = limit.cache.find(subject.id, |entry| {
            let useful = now.max(entry.block_end())..=now.saturating_add(max_wait);
            let nth = entry.spare_slots.iter().position(|slot| {
                useful.contains(&slot.due)
                    && slot.cost == self.cost
                    && slot.plan.is_same(&subject.plan)
            })?;
            Some(entry.spare_slots.remove(nth))
        });
        if let Some(slot) = slot.flatten() {
            (self.paid, self.due) = (Some(Paid::InRedis(slot.receipt)), slot.due);
            self.answer(slot.verdict);
        }
    }

    /// In leased mode, answers from the lease or joins its queue.
    #[inline]
    pub(super) fn draw_on_lease(&mut self, max_wait: Nanos) {
        let plan = &self.subject.plan;
        if !plan.is_leased || self.verdict.is_some() || max_wait > 0 {
            return;
        }
        let can_draw = self.limit().can_draw(plan, self.cost);
        match can_draw.then(|| fetch::take(self.limit(), &self.subject, self.cost)).flatten() {
            Some(Turn::Now(served)) => self.served(served),
            Some(Turn::Later(receiver)) => self.awaited = Some(Awaited::Lease(receiver)),
            None => self.recall_refusal(),
        }
    }

    #[inline]
    fn served(&mut self, (verdict, receipt): Served) {
        self.paid = verdict.refusal.is_none().then_some(Paid::InRedis(receipt));
        self.answer(verdict);
    }

    pub(super) fn needs_call(&self) -> bool {
        self.verdict.is_none() && self.awaited.is_none() && !self.limit().is_down(&self.subject)
    }

    /// What to ask of Redis.
    pub(super) fn verb(&mut self, max_wait: Nanos) -> Verb {
        let (limit, cost) = (self.limit(), self.cost);
        if self.gives_permits() {
            self.permit = limit.connection.new_permit_id();
            return Verb::TakePermit {
                count: cost,
                id: self.permit,
                timeout: limit.permit_timeout,
            };
        }
        Verb::Take { cost, most: cost, max_wait }
    }

    /// Takes the answer that is under way. There is still no verdict if Redis fails.
    pub(super) async fn receive(&mut self) {
        match &mut self.awaited {
            Some(Awaited::Lease(receiver)) => {
                let served = receiver.await;
                self.awaited = None;
                _ = served.map(|served| self.served(served));
            }
            Some(Awaited::Call(call)) => match call.reply().await {
                Ok(reply) => self.apply_reply(reply),
                Err(failure) if failure.kind == FailureKind::Overloaded && self.cost > 0 => {
                    self.answer(fallback::degraded(
                        self.limit(),
                        fallback::unavailable(&self.subject.plan),
                    ));
                }
                Err(_) => {}
            },
            None => {}
        }
    }

    fn apply_reply(&mut self, reply: Reply) {
        let (limit, verdict) = (self.limit(), self.answer(reply.verdict(&self.subject.plan)));
        if verdict.refusal.is_some() {
            return;
        } else if reply.wait > 0 && !self.is_shadow {
            self.due = reply.received.saturating_add(reply.wait);
        }
        self.paid = Some(if reply.tokens == 0 {
            Paid::Nothing
        } else if self.gives_permits() {
            let held_before = limit.cache.enter(self.subject.id, reply.received, |entry| {
                let with_these = entry.held.saturating_add(self.cost);
                std::mem::replace(&mut entry.held, with_these)
            });
            let held = Held::new(limit, &self.subject, self.permit, self.cost, true);
            // After an outage or a restart, Redis has yet to learn of the permits that are held here.
            let (limit, remaining) = (verdict.limit(), self.subject.plan.remaining(held_before));
            if self.cost > remaining {
                let figures = Figures { limit, remaining, reset_after: 0, retry_after: None };
                self.answer(Verdict::of(figures, Some(Reason::TooManyInFlight)));
                return;
            }
            Paid::Permit(held)
        } else {
            Paid::InRedis(reply.receipt)
        });
    }

    /// Answers without Redis, which has failed.
    #[cold]
    pub(super) fn fall_back(&mut self, max_wait: Nanos) -> Verdict {
        let (limit, subject) = (self.limit(), &self.subject);
        let (verdict, delay) = fallback::take(limit, subject, self.cost, max_wait);
        self.paid = verdict.refusal.is_none().then(|| {
            if self.cost == 0 || subject.plan.burst == u64::MAX {
                Paid::Nothing
            } else if self.gives_permits() {
                Paid::Permit(Held::new(
                    limit,
                    subject,
                    limit.connection.new_permit_id(),
                    self.cost,
                    false,
                ))
            } else {
                Paid::Locally(limit.now().saturating_add(verdict.reset_after()))
            }
        });
        if delay > 0 && !self.is_shadow {
            self.due = limit.now().saturating_add(delay);
        }
        self.answer(fallback::degraded(limit, verdict))
    }

    #[inline]
    fn answer(&mut self, verdict: Verdict) -> Verdict {
        *self.verdict.insert(self.tier.limit.reporting.named(verdict))
    }

    /// How much longer the request must wait.
    pub(super) fn delay(&self) -> Nanos {
        if self.due == 0 { 0 } else { self.due.saturating_sub(self.limit().now()) }
    }

    /// What was charged, to be kept or given back. Only the first call finds it.
    pub(crate) fn charge(&mut self) -> Option<SharedCharge> {
        // A lease may have served it since it was last polled.
        if let Some(Awaited::Lease(mut receiver)) = self.awaited.take() {
            receiver.close();
            _ = receiver.try_recv().map(|served| self.served(served));
        }
        let (paid, due) = (self.paid.take()?, std::mem::take(&mut self.due));
        let (tier, subject) = (Arc::clone(self.tier), self.subject.clone());
        let cost = if matches!(paid, Paid::Nothing) { 0 } else { self.cost };
        Some(SharedCharge { tier, subject, cost, paid, due })
    }
}

impl fmt::Debug for SharedAsk<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedAsk")
            .field("name", &self.limit().reporting.name())
            .field("cost", &self.cost)
            .finish_non_exhaustive()
    }
}
