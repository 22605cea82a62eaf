//! What this server knows of a key without asking Redis: a refusal that still stands, and its lease.

use std::collections::HashMap;

use crossbeam_utils::CachePadded;

use super::key::KeyEncoder;
use super::lease::Lease;
use super::plan::{MICROSECOND, Plan, Supply};
use super::script::Reply;
use crate::algorithm::{Figures, Verdict};
use crate::key::Seeds;
use crate::sync::{Mutex, lock};
use crate::time::Nanos;
use crate::{Key, Reason};

const SHARDS: usize = 16;
/// A key that finds no room asks Redis on each check.
const NOTES_PER_SHARD: usize = 3_125;
const SWEEP_EVERY: Nanos = 100_000_000;

/// A key under one quota, as a digest. A note made under another quota is never found.
pub(super) type NoteId = u128;

pub(super) struct Memory {
    seeds: Seeds,
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
}

#[derive(Default)]
struct Shard {
    notes: HashMap<NoteId, Note, ahash::RandomState>,
    next_sweep: Nanos,
}

#[derive(Default)]
pub(super) struct Note {
    pub(super) refusal: Option<Refusal>,
    pub(super) lease: Option<Box<Lease>>,
}

#[derive(Hash)]
struct Identity<'a>(&'a [u8], Plan);
impl Key for Identity<'_> {}

impl Memory {
    pub(super) fn new() -> Self {
        Self { seeds: Seeds::new(), shards: Default::default() }
    }

    #[inline]
    pub(super) fn id(&self, plan: Plan, key: &KeyEncoder) -> NoteId {
        let print = Identity(key.bytes(), plan).to_fingerprint(&self.seeds);
        u128::from(print.rest) << 64 | u128::from(print.hash)
    }

    /// Visits the note, if there is one.
    #[inline]
    pub(super) fn find<T>(&self, id: NoteId, visit: impl FnOnce(&mut Note) -> T) -> Option<T> {
        lock(self.shard(id)).notes.get_mut(&id).map(visit)
    }

    /// Visits the note, which is made if there is room for it.
    #[inline]
    pub(super) fn enter<T>(
        &self,
        id: NoteId,
        now: Nanos,
        visit: impl FnOnce(&mut Note) -> T,
    ) -> Option<T> {
        let mut shard = lock(self.shard(id));
        let note = match shard.notes.get_mut(&id) {
            Some(note) => note,
            None => shard.add(id, now)?,
        };
        Some(visit(note))
    }

    #[inline]
    fn shard(&self, id: NoteId) -> &Mutex<Shard> {
        &self.shards[id as usize % SHARDS]
    }
}

impl Shard {
    #[cold]
    fn add(&mut self, id: NoteId, now: Nanos) -> Option<&mut Note> {
        if now >= self.next_sweep {
            self.next_sweep = now.saturating_add(SWEEP_EVERY);
            // A refusal costs one call to learn again, so old ones never keep a new key out.
            let is_full = self.notes.len() >= NOTES_PER_SHARD;
            self.notes.retain(|_, note| {
                note.lease.as_ref().is_some_and(|lease| !lease.is_idle(now))
                    || (!is_full && note.refusal.is_some_and(|refusal| now < refusal.until))
            });
        }
        (self.notes.len() < NOTES_PER_SHARD).then(|| self.notes.entry(id).or_default())
    }
}

/// Redis had no room for `cost`.
#[derive(Clone, Copy)]
pub(super) struct Refusal {
    cost: u64,
    remaining: u64,
    pub(super) made_at: Nanos,
    /// The wait counted from when the call was sent, so that it refuses no longer than Redis would.
    until: Nanos,
    /// The wait counted from when the answer came, so that a retry is never early.
    retry_at: Nanos,
    reset_at: Nanos,
}

impl Refusal {
    pub(super) fn new(cost: u64, wait: Nanos, reply: &Reply) -> Self {
        Self {
            cost,
            remaining: reply.remaining,
            made_at: reply.sent,
            until: reply.sent.saturating_add(wait),
            retry_at: reply.received.saturating_add(wait),
            reset_at: reply.received.saturating_add(reply.reset_after.max(wait)),
        }
    }

    /// Whether it refuses `cost` at `now`, given that it is believed for at most `trust`.
    #[inline]
    pub(super) fn covers(&self, cost: u64, now: Nanos, trust: Nanos) -> bool {
        cost >= self.cost && now < self.until.min(self.made_at.saturating_add(trust))
    }

    /// The refusal of a cost that it covers. A larger cost is told a time by which it surely fits.
    #[inline]
    pub(super) fn verdict(&self, plan: Plan, cost: u64, now: Nanos) -> Verdict {
        let more = match (cost - self.cost, plan.supply) {
            (0, _) => 0,
            (more, Supply::Continuous) => plan.time_for(more).saturating_add(MICROSECOND),
            _ => Nanos::MAX,
        };
        let retry_at = self.retry_at.saturating_add(more).min(self.reset_at);
        let figures = Figures {
            limit: plan.burst,
            remaining: self.remaining,
            reset_after: self.reset_at.saturating_sub(now),
            retry_after: Some(retry_at.saturating_sub(now)),
        };
        Verdict::of(figures, Some(Reason::RateExceeded))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_refusals_is_bounded_and_keeps_no_later_key_out() {
        let forever = Nanos::MAX;
        let refusal = Some(Refusal {
            cost: 1,
            remaining: 0,
            made_at: 0,
            until: forever,
            retry_at: forever,
            reset_at: forever,
        });
        let memory = Memory::new();
        let note = |id, now| memory.enter(id, now, |note| note.refusal = refusal);
        assert_eq!((0..60_000).filter_map(|id| note(id, 0)).count(), 50_000);
        assert!(note(60_000, SWEEP_EVERY).is_some());
    }
}
