//! Charges that outlive the call that made them, to be given back or corrected later.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::cache::Slot;
use super::call::Call;
use super::fallback;
use super::limit::{Limit, Tier};
use super::permit::Held;
use super::plan::Supply;
use super::script::{Receipt, Verb};
use super::view::Subject;
use crate::Allowed;
use crate::algorithm::Verdict;
use crate::time::Nanos;

/// The most slots of waiters that gave up that a key keeps for others.
const MAX_SPARE_SLOTS: usize = 1_024;

pub(super) enum Paid {
    /// The cost was zero, or the quota is unlimited.
    Nothing,
    InRedis(Receipt),
    /// Without Redis. By this time the budget was to be full again.
    Locally(Nanos),
    Permit(Held),
}

/// Dropping it keeps a charge, and releases a permit.
pub(crate) struct SharedCharge {
    pub(super) tier: Arc<Tier>,
    pub(super) subject: Subject,
    pub(super) cost: u64,
    pub(super) paid: Paid,
    /// When the request may go.
    pub(super) due: Nanos,
}

/// Takes a cost that is known only afterwards. Tells whether the limit can be charged at all.
pub(super) async fn charge(limit: &Arc<Limit>, subject: &Subject, cost: u64) -> bool {
    let supply = subject.plan.supply;
    if cost > 0 && !matches!(supply, Supply::Permits | Supply::Uncounted) {
        // Kept until the backlog has the cost, which a late reply then cancels.
        let mut call =
            (!limit.is_down(subject)).then(|| Call::start(limit, subject, Verb::Charge(cost)));
        let is_charged = match &mut call {
            Some(call) => call.reply().await.is_ok(),
            None => false,
        };
        if !is_charged {
            fallback::charge(limit, subject, cost);
        }
    }
    supply != Supply::Permits
}

impl SharedCharge {
    #[cfg(feature = "__request")]
    pub(crate) fn is_permit(&self) -> bool {
        matches!(self.paid, Paid::Permit(_))
    }

    /// Makes `cost` what was charged in all.
    pub(crate) async fn settle(self, cost: u64) {
        if cost > self.cost {
            let mut subject = self.subject_now();
            // Unless Redis has charged the key under this quota, it may still have it under an earlier one.
            subject.keeps_tier =
                matches!(self.paid, Paid::InRedis(_)) && subject.plan.is_same(&self.subject.plan);
            charge(&self.tier.limit, &subject, cost - self.cost).await;
        } else if let Some(call) = self.give_back(self.cost - cost, Verb::GiveBack) {
            call.finish().await;
        }
    }

    /// Starts to give back the charge of a request that will not go.
    pub(super) fn take_back(self) -> Option<Call> {
        self.give_back(self.cost, Verb::take_back)
    }

    /// As `take_back`, for a waiter that gave up. Redis takes back only the last reservation, since
    /// later ones were timed behind the others. Those are kept for this server's next waiters.
    pub(super) fn abandon(self, verdict: Verdict) {
        let (limit, subject) = (Arc::clone(&self.tier.limit), self.subject_now());
        match &self.paid {
            Paid::InRedis(receipt) if receipt.undo.is_some() && limit.now() < self.due => {
                let (plan, receipt) = (Arc::clone(&self.subject.plan), receipt.clone());
                keep(
                    &limit,
                    &subject,
                    Slot { plan, cost: self.cost, due: self.due, receipt, verdict },
                );
                Arc::clone(&limit.connection)
                    .spawn(async move { _ = undo_slots(&limit, &subject).await });
            }
            _ => drop(self.take_back()),
        }
    }

    /// The key under the quota that it has now, since a verb under an old one would move it back.
    fn subject_now(&self) -> Subject {
        self.tier.subject_of(self.subject.key.clone())
    }

    fn give_back(&self, tokens: u64, verb: fn(u64, Receipt) -> Verb) -> Option<Call> {
        let (limit, subject) = (&self.tier.limit, self.subject_now());
        let now = limit.now();
        let verb = match &self.paid {
            Paid::InRedis(receipt) if tokens > 0 => {
                let is_back = limit.cache.find(subject.id, |entry| {
                    entry.lease.as_mut().is_some_and(|lease| lease.take_back(tokens, receipt, now))
                });
                (is_back != Some(true)).then(|| verb(tokens, receipt.clone()))?
            }
            Paid::Locally(full_at) if now < *full_at => {
                Some(fallback::refund(limit, &subject, tokens))
                    .filter(|&sent| sent > 0)
                    .map(Verb::Refund)?
            }
            _ => return None,
        };
        Some(Call::start(limit, &subject, verb))
    }
}

fn keep(limit: &Limit, subject: &Subject, slot: Slot) {
    let now = limit.now();
    limit.cache.enter(subject.id, now, |entry| {
        let slots = &mut entry.spare_slots;
        slots.retain(|slot| slot.due > now);
        slots.insert(slots.partition_point(|other| other.receipt.date <= slot.receipt.date), slot);
        slots.truncate(MAX_SPARE_SLOTS);
    });
}

/// Gives a key's spare slots back to Redis, from the latest, for as long as it takes them.
async fn undo_slots(limit: &Arc<Limit>, subject: &Subject) -> Option<()> {
    loop {
        let slot = limit.cache.find(subject.id, |entry| entry.spare_slots.pop())??;
        let reply =
            Call::run(limit, subject, Verb::Undo(slot.cost, slot.receipt.clone())).await.ok()?;
        if reply.tokens == 0 {
            keep(limit, subject, slot);
            return Some(());
        }
    }
}

/// An estimate that has been charged, from [`hold`](super::SharedLimiter::hold). Dropping it keeps
/// the charge.
#[must_use = "the estimate stands unless the tab is settled"]
pub struct SharedTab {
    allowed: Allowed,
    /// `None` for what shadow mode would have refused, which is not on the books.
    charge: Option<SharedCharge>,
}

impl SharedTab {
    pub(crate) fn new(allowed: Allowed, charge: Option<SharedCharge>) -> Self {
        Self { allowed, charge }
    }

    /// The budget as the estimate left it.
    pub fn allowed(&self) -> Allowed {
        self.allowed
    }

    /// As [`Tab::settle`](crate::Tab::settle). If Redis is down, it is told when it returns: of a
    /// surplus, only within ten minutes.
    pub async fn settle(self, cost: u64) {
        if let Some(charge) = self.charge {
            charge.settle(cost).await;
        }
    }
}

impl fmt::Debug for SharedTab {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedTab").field(&self.allowed).finish()
    }
}

/// A place in the future, already paid for. Wait for [`delay`](Self::delay), then go.
///
/// Dropping it keeps the charge.
#[must_use = "the request must wait for `delay`"]
pub struct SharedReservation {
    pub(super) allowed: Allowed,
    pub(super) delay: Duration,
    pub(super) charge: Option<SharedCharge>,
}

impl SharedReservation {
    /// How long to wait, counted from when the reservation was made.
    pub fn delay(&self) -> Duration {
        self.delay
    }

    /// The budget as the reservation left it.
    pub fn allowed(&self) -> Allowed {
        self.allowed
    }

    /// Gives the charge back if it is not yet due and no server has charged the key since, and tells
    /// whether it did.
    pub async fn cancel(self) -> bool {
        let Some(charge) = self.charge.filter(|charge| charge.tier.limit.now() < charge.due) else {
            return false;
        };
        let is_local = matches!(charge.paid, Paid::Locally(_));
        match charge.take_back() {
            Some(call) => call.finish().await.is_some_and(|reply| reply.tokens > 0),
            None => is_local,
        }
    }
}

impl fmt::Debug for SharedReservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReservation").field("delay", &self.delay).finish_non_exhaustive()
    }
}
