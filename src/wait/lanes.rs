//! Waiters that need the same other budgets after this one pass it one at a time.
//!
//! Otherwise they would pile up at the next budget and then leave in a bunch, faster than this
//! one allows. Waiters that need other budgets, or none, go past them.

use std::collections::{BTreeMap, BTreeSet};

use super::watch::Ticket;

/// A digest of the budgets that a waiter needs next. A collision only makes two lanes one.
pub(super) type Lane = u64;

/// For each lane, the waiter that may be served and those behind it.
#[derive(Default)]
pub(super) struct Lanes(BTreeMap<Lane, (Ticket, BTreeSet<Ticket>)>);

impl Lanes {
    /// Tells if the waiter is the first of its lane.
    pub(super) fn join(&mut self, lane: Lane, ticket: Ticket) -> bool {
        let (first, rest) = self.0.entry(lane).or_insert((ticket, BTreeSet::new()));
        *first == ticket || !rest.insert(ticket)
    }

    /// Returns the waiter that this makes the first, if any.
    pub(super) fn leave(&mut self, lane: Lane, ticket: Ticket) -> Option<Ticket> {
        let (first, rest) = self.0.get_mut(&lane)?;
        if rest.remove(&ticket) {
            return None;
        }
        let next = rest.pop_first();
        match next {
            Some(next) => *first = next,
            None => drop(self.0.remove(&lane)),
        }
        next
    }

    pub(super) fn first(&self, lane: Lane) -> Option<Ticket> {
        self.0.get(&lane).map(|&(first, _)| first)
    }
}
