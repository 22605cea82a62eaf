//! What the script is asked. `lua/verbs.lua` reads the same layout.

use std::iter;
use std::sync::Arc;

use super::reply::Receipt;
use crate::redis::plan::{MAX_TOKENS, MICROSECOND, Plan, Supply};
use crate::time::{HORIZON, Nanos};

/// A permit's name in Redis: its holder's random number, and its own number there.
pub(in crate::redis) type PermitId = [u64; 2];

#[derive(Clone)]
pub(in crate::redis) enum Verb {
    /// Takes `cost`, and as much more as there is up to `most`, if that needs no longer wait.
    Take {
        cost: u64,
        most: u64,
        max_wait: Nanos,
    },
    TakePermit {
        count: u64,
        id: PermitId,
        timeout: Nanos,
    },
    /// Renews a permit, or adds it whatever the limit. A timeout of zero releases it.
    SetPermit {
        count: u64,
        id: PermitId,
        timeout: Nanos,
    },
    Charge(u64),
    /// Charges what was admitted without Redis, as far as the budget goes.
    CatchUp(u64),
    Refund(u64),
    /// A late refund.
    GiveBack(u64, Receipt),
    /// A late refund of what is left of a lease, with the receipt of its latest batch.
    EndLease(u64, Receipt),
    /// Takes back a reservation, if nothing was charged after it.
    Undo(u64, Receipt),
    Reset,
    Block(Nanos),
    /// The rest of a lockout that began without Redis.
    LockOut(Nanos),
    /// Changes no budget, and fails wherever a check would.
    Probe,
}

impl Verb {
    pub(in crate::redis) const LOOK: Self = Self::Take { cost: 0, most: 0, max_wait: 0 };

    /// Gives back the charge of a request that will not go.
    pub(in crate::redis) fn take_back(tokens: u64, receipt: Receipt) -> Self {
        if receipt.undo.is_some() {
            Self::Undo(tokens, receipt)
        } else {
            Self::GiveBack(tokens, receipt)
        }
    }

    /// The least that it adds to what the key has spent, if it succeeds.
    pub(in crate::redis) fn spends(&self) -> u64 {
        match *self {
            Self::Take { cost, .. } | Self::Charge(cost) | Self::CatchUp(cost) => cost,
            Self::TakePermit { count, .. } => count,
            _ => 0,
        }
    }
}

pub(in crate::redis) struct Request {
    /// What the names of the limit's keys start with.
    pub(in crate::redis) stem: Arc<str>,
    pub(in crate::redis) digest: u128,
    pub(in crate::redis) plan: Arc<Plan>,
    pub(in crate::redis) verb: Verb,
    pub(in crate::redis) lockout: Nanos,
    /// Whether the key comes under this quota, if it was under another.
    pub(in crate::redis) moves: bool,
    /// Whether the key may have a sliding log that matters to the answer.
    pub(in crate::redis) reads_log: bool,
    /// Whether its refusal leaves the rest of its group free to go.
    pub(in crate::redis) is_shadow: bool,
    /// Neighbours that have the same are charged all or not at all.
    pub(in crate::redis) group: u64,
}

impl Request {
    /// The letter in the name of each key that it needs.
    pub(super) fn kinds(&self) -> impl Iterator<Item = char> {
        let set = if self.plan.supply == Supply::Permits { 'p' } else { 'l' };
        iter::once('b').chain(self.has_set().then_some(set))
    }

    pub(in crate::redis) fn has_key_of(&self, other: &Self) -> bool {
        (self.digest, &self.stem) == (other.digest, &other.stem)
    }

    fn has_set(&self) -> bool {
        self.reads_log || self.plan.supply == Supply::Permits
    }

    /// The cost, if the script's quick path can decide it.
    pub(super) fn plain_cost(&self) -> Option<u64> {
        let Verb::Take { cost: cost @ 1.., most, max_wait: 0 } = self.verb else { return None };
        let is_quick = match self.plan.supply {
            Supply::Continuous | Supply::Stepped => !self.plan.is_queue && !self.reads_log,
            supply => supply == Supply::Log,
        };
        (is_quick && most == cost && self.lockout == 0).then_some(cost)
    }

    /// Whether both are plain checks of one cost under one quota.
    pub(super) fn is_plain_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.plan, &other.plan)
            && self.plain_cost().is_some_and(|cost| other.plain_cost() == Some(cost))
    }

    /// `more` if the next request is of the same group. `unix` tells the time.
    pub(super) fn encode(&self, more: bool, unix: impl Fn() -> Nanos, out: &mut Vec<u8>) {
        let plan = &*self.plan;
        let micros = |span: Nanos| span.min(HORIZON).div_ceil(MICROSECOND);
        let (verb, cost) = match self.verb {
            Verb::Take { cost, .. } | Verb::TakePermit { count: cost, .. } => (0, cost),
            Verb::Charge(cost) => (1, cost),
            Verb::CatchUp(cost) => (2, cost),
            Verb::Refund(cost) => (3, cost),
            Verb::GiveBack(cost, _) => (4, cost),
            Verb::Undo(cost, _) => (5, cost),
            Verb::Reset => (6, 0),
            Verb::Block(_) => (7, 0),
            Verb::SetPermit { count, .. } => (8, count),
            Verb::Probe => (9, 0),
            Verb::LockOut(_) => (10, 0),
            Verb::EndLease(cost, _) => (11, cost),
        };
        // Over every limit but an unlimited one.
        let tokens = |tokens: u64| tokens.min(2 * MAX_TOKENS);
        out.push(plan.supply as u8);
        put(out, [plan.count, plan.micros, tokens(plan.burst), tokens(cost)]);
        out.push(verb);
        out.extend([more, self.has_set(), self.moves, self.is_shadow, plan.is_queue].map(u8::from));
        put(out, [tokens(plan.limit), plan.micros * plan.divisor, micros(self.lockout)]);
        if plan.supply == Supply::Calendar {
            put(out, plan.bounds_around(unix()).unwrap_or_default().map(|at| at / MICROSECOND));
            put(out, [plan.zone]);
        }
        match &self.verb {
            Verb::Take { most, max_wait, .. } => {
                put(out, [tokens(*most), *max_wait.min(&HORIZON) / MICROSECOND]);
            }
            Verb::TakePermit { id, timeout, .. } => {
                put(out, [0, 0, id[0], id[1], micros(*timeout)])
            }
            Verb::SetPermit { id, timeout, .. } => put(out, [id[0], id[1], micros(*timeout)]),
            Verb::GiveBack(_, receipt) | Verb::EndLease(_, receipt) | Verb::Undo(_, receipt) => {
                put(out, [receipt.date, receipt.full_at, receipt.owed, receipt.decided_at]);
                put(out, [receipt.locked_for]);
                out.extend(receipt.undo.iter().flat_map(|undo| undo.iter()));
            }
            Verb::Block(span) | Verb::LockOut(span) => put(out, [micros(*span)]),
            _ => {}
        }
    }
}

fn put<const N: usize>(out: &mut Vec<u8>, numbers: [u64; N]) {
    out.extend_from_slice(numbers.map(|number| (number as f64).to_be_bytes()).as_flattened());
}
