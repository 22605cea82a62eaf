//! The budget that a queue is for, and all that waiting does to it.

use std::sync::Weak;

use crate::algorithm::{Op, Outcome, Reason, Receipt, Verdict};
use crate::budget::Budgets;
use crate::clock::Clock;
use crate::key::Fingerprint;
use crate::time::Nanos;

#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) budgets: &'a Budgets,
    pub(crate) key: Option<Fingerprint>,
    pub(crate) gives_permits: bool,
}

/// The budgets that a waiter came through. A limiter's tiers share their queues, as they share
/// each key's spending, but each has its own quota.
pub(crate) type Tier = Weak<dyn AsRef<Budgets> + Send + Sync>;

/// A charge that was made for a waiter.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub(super) outcome: Outcome,
    /// Whether this budget made the waiter wait.
    pub(super) was_delayed: bool,
    /// The end of the block that the grant was timed behind, or that it caused.
    blocked_until: Nanos,
}

impl Grant {
    pub(super) fn due(&self) -> Nanos {
        self.outcome.receipt.due
    }
}

/// How long a refusal lasts, if it is for a block, and so can be slept through.
pub(super) fn blocked_for(verdict: &Verdict) -> Option<Nanos> {
    verdict.retry_after().filter(|&wait| verdict.refusal == Some(Reason::Blocked) && wait > 0)
}

fn passed(outcome: Outcome) -> Result<Outcome, Verdict> {
    if outcome.verdict.refusal.is_none() { Ok(outcome) } else { Err(outcome.verdict) }
}

impl Target<'_> {
    pub(super) fn run(self, op: Op) -> Outcome {
        self.budgets.run(self.key, op)
    }

    /// Runs `work` on the same key, under the quota of `tier`.
    pub(super) fn through<T>(self, tier: &Tier, work: impl FnOnce(Target<'_>) -> T) -> T {
        let tier = tier.upgrade();
        work(Target { budgets: tier.as_deref().map_or(self.budgets, AsRef::as_ref), ..self })
    }

    pub(super) fn now(self) -> Nanos {
        self.budgets.now()
    }

    pub(super) fn clock(&self) -> &Clock {
        self.budgets.clock()
    }

    /// Permits need no keeping, since their waiters stay counted.
    pub(super) fn keep_for_waiters(self, is_on: bool) {
        if !self.gives_permits {
            self.budgets.keep_for_waiters(self.key, is_on);
        }
    }

    /// When a block on the budget ends; zero if there is none.
    fn blocked_until(self) -> Nanos {
        let look = self.run(Op::look(1));
        blocked_for(&look.verdict).map_or(0, |wait| look.now.saturating_add(wait))
    }

    /// Whether no block has begun or grown since the grant was made.
    pub(super) fn still_holds(self, grant: &Grant) -> bool {
        self.blocked_until() <= grant.blocked_until
    }

    /// Reserves `cost` of a rate, unless `reserved` is a reservation that still holds.
    pub(super) fn reserve(
        self,
        cost: u64,
        since: Nanos,
        reserved: Option<Grant>,
        now: Nanos,
    ) -> Result<Grant, Verdict> {
        match reserved {
            Some(grant) if grant.due() > now || self.still_holds(&grant) => return Ok(grant),
            Some(grant) => _ = self.give_back(grant),
            None => {}
        }
        let outcome = passed(self.run(Op::Serve { cost, since }))?;
        let was_delayed = outcome.receipt.due > since;
        Ok(Grant { outcome, was_delayed, blocked_until: self.blocked_until() })
    }

    /// A grant that leaves nothing starts a lockout, which does not hold that grant back.
    pub(super) fn note_served(self, grant: &mut Grant) {
        if self.budgets.lock_out_if_spent(self.key, &mut grant.outcome) {
            grant.blocked_until = self.blocked_until();
        }
    }

    /// Dates a grant at the later time when its request went, if nothing was charged after it.
    pub(super) fn redate(self, grant: &mut Grant, at: Nanos) {
        let receipt = &mut grant.outcome.receipt;
        if !self.gives_permits && receipt.changed() {
            self.run(Op::Redate(*receipt, at));
            receipt.due = at;
        }
    }

    /// Tells if it could. A rate is given back only if nothing was charged after it, since those
    /// charges were timed behind this one.
    pub(super) fn give_back(self, grant: Grant) -> bool {
        let receipt = grant.outcome.receipt;
        let op = if self.gives_permits { Op::refund(receipt.cost) } else { Op::Undo(receipt) };
        !receipt.changed() || self.run(op).changed()
    }

    /// Counts a waiter's permits as held, even beyond the limit.
    pub(super) fn count_in(self, cost: u64) -> Result<(), Verdict> {
        if self.gives_permits { passed(self.run(Op::Charge { cost })).map(drop) } else { Ok(()) }
    }

    pub(super) fn count_out(self, cost: u64) {
        if self.gives_permits {
            self.run(Op::refund(cost));
        }
    }

    /// Grants the front waiter its `cost`, if that is free once the `waiting` permits, which
    /// include it, are left out of the count.
    pub(super) fn offer_permits(
        self,
        cost: u64,
        waiting: u64,
        now: Nanos,
    ) -> Result<Option<Grant>, Verdict> {
        let mut outcome = self.run(Op::look(cost));
        if outcome.verdict.refusal.take_if(|reason| *reason == Reason::TooManyInFlight).is_none() {
            passed(outcome)?;
        }
        let before = outcome.receipt.after.saturating_sub(waiting);
        let after = before.saturating_add(cost);
        outcome.receipt = Receipt { before, after, cost, due: now, ..outcome.receipt };
        let grant = Grant { outcome, was_delayed: true, blocked_until: 0 };
        Ok((after <= outcome.verdict.limit()).then_some(grant))
    }
}
