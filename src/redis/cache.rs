//! All that this server knows of each key of one limit, in bounded memory.

use std::collections::HashMap;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::backlog::Backlog;
use super::key::KeyEncoder;
use super::lease::Lease;
use super::plan::Plan;
use super::script::Receipt;
use super::view::{KeyId, Subject, View};
use crate::Key;
use crate::algorithm::Verdict;
use crate::key::Seeds;
use crate::sync::{AtomicUsize, Mutex, Relaxed, lock};
use crate::time::Nanos;

pub(super) const DEFAULT_MAX_KEYS: usize = 100_000;
const SHARDS: usize = 32;
/// A shard holds at least this many, and is not swept before.
const MIN_SHARD: usize = 16;

pub(super) struct KeyCache {
    seeds: Seeds,
    /// Relaxed: a number that publishes nothing else.
    pub(super) max_keys: AtomicUsize,
    shards: [CachePadded<Mutex<Shard>>; SHARDS],
}

#[derive(Default)]
struct Shard {
    entries: HashMap<KeyId, CacheEntry, ahash::RandomState>,
    overrides: HashMap<KeyId, Arc<Plan>, ahash::RandomState>,
    /// How many entries there may be before the next sweep.
    sweep_at: usize,
}

#[derive(Default)]
pub(super) struct CacheEntry {
    pub(super) view: Option<View>,
    pub(super) blocked_until: Nanos,
    /// The earliest that a `block_for` can end. Unlike a lockout, it holds back those who have reserved.
    pub(super) block_for_until: Nanos,
    /// The permits that this server holds.
    pub(super) held: u64,
    pub(super) lease: Option<Box<Lease>>,
    pub(super) backlog: Option<Box<Backlog>>,
    /// In order of time.
    pub(super) spare_slots: Vec<Slot>,
}

/// A reservation whose waiter gave up, and that Redis could not take back. The next waiter gets it.
pub(super) struct Slot {
    pub(super) plan: Arc<Plan>,
    pub(super) cost: u64,
    pub(super) due: Nanos,
    pub(super) receipt: Receipt,
    pub(super) verdict: Verdict,
}

#[derive(Hash)]
struct Bytes<'a>(&'a [u8]);
impl Key for Bytes<'_> {}

impl KeyCache {
    pub(super) fn new(max_keys: usize) -> Self {
        Self {
            seeds: Seeds::new(),
            max_keys: AtomicUsize::new(max_keys),
            shards: Default::default(),
        }
    }

    #[inline]
    pub(super) fn id(&self, key: &KeyEncoder) -> KeyId {
        let print = Bytes(key.bytes()).to_fingerprint(&self.seeds);
        u128::from(print.rest) << 64 | u128::from(print.hash)
    }

    /// Visits the entry, if there is one.
    #[inline]
    pub(super) fn find<T>(&self, id: KeyId, visit: impl FnOnce(&mut CacheEntry) -> T) -> Option<T> {
        lock(self.shard(id)).entries.get_mut(&id).map(visit)
    }

    /// Visits the entry, which is made if need be.
    #[inline]
    pub(super) fn enter<T>(
        &self,
        id: KeyId,
        now: Nanos,
        visit: impl FnOnce(&mut CacheEntry) -> T,
    ) -> T {
        let mut shard = lock(self.shard(id));
        match shard.entries.get_mut(&id) {
            Some(entry) => visit(entry),
            None => visit(shard.add(id, now, self.max_keys.load(Relaxed).div_ceil(SHARDS))),
        }
    }

    /// The keys that Redis has something to learn about.
    pub(super) fn backlogs(&self, now: Nanos) -> Vec<Subject> {
        let mut subjects = Vec::new();
        for shard in &self.shards {
            let shard = lock(shard);
            let backlogs = shard.entries.values().filter_map(|entry| entry.backlog.as_ref());
            subjects.extend(backlogs.filter(|it| !it.is_settled(now)).map(|it| it.subject.clone()));
        }
        subjects
    }

    pub(super) fn override_of(&self, id: KeyId) -> Option<Arc<Plan>> {
        lock(self.shard(id)).overrides.get(&id).cloned()
    }

    /// Sets or removes an override, and tells if there was one.
    pub(super) fn replace_override(&self, id: KeyId, plan: Option<Arc<Plan>>) -> bool {
        let overrides = &mut lock(self.shard(id)).overrides;
        match plan {
            Some(plan) => overrides.insert(id, plan),
            None => overrides.remove(&id),
        }
        .is_some()
    }

    #[inline]
    fn shard(&self, id: KeyId) -> &Mutex<Shard> {
        &self.shards[id as usize % SHARDS]
    }
}

impl Shard {
    #[cold]
    fn add(&mut self, id: KeyId, now: Nanos, most: usize) -> &mut CacheEntry {
        if self.entries.len() >= self.sweep_at {
            self.sweep(now, most.max(MIN_SHARD));
        }
        self.entries.entry(id).or_default()
    }

    /// Drops idle entries, and then the lightest until a quarter of the room is free.
    fn sweep(&mut self, now: Nanos, most: usize) {
        self.entries.retain(|_, entry| entry.weight(now) > 0.0);
        if let excess @ 1.. = self.entries.len().saturating_sub(most - most / 4) {
            let weigh = |(&id, entry): (&KeyId, &CacheEntry)| (entry.weight(now), id);
            let mut weights: Vec<_> = self.entries.iter().map(weigh).collect();
            weights.select_nth_unstable_by(excess - 1, |a, b| a.0.total_cmp(&b.0));
            for (_, id) in weights[..excess].iter().filter(|(weight, _)| weight.is_finite()) {
                self.entries.remove(id);
            }
        }
        let len = self.entries.len();
        self.sweep_at = (2 * len).clamp(MIN_SHARD, most).max(len + len / 4);
        self.entries.shrink_to(2 * self.sweep_at);
    }
}

impl CacheEntry {
    pub(super) fn backlog(&mut self, subject: &Subject) -> &mut Backlog {
        self.backlog.get_or_insert_with(|| Backlog::new(subject))
    }

    /// When the key's block ends, whether Redis knows of it or not.
    #[inline]
    pub(super) fn block_end(&self) -> Nanos {
        let local = |backlog: &Backlog| backlog.blocked_until.max(backlog.locked_until);
        self.blocked_until.max(self.backlog.as_deref().map_or(0, local))
    }

    /// The refusal that Redis would give, if that can be told from what it said within `trust`.
    #[inline]
    pub(super) fn refusal(
        &self,
        plan: &Plan,
        cost: u64,
        now: Nanos,
        trust: Nanos,
    ) -> Option<Verdict> {
        let view = self.view.as_ref().filter(|view| view.plan.is_same(plan))?;
        view.refusal(cost, self.block_end(), now, trust)
    }

    /// As `block_end`, with no lockout counted.
    pub(super) fn block_for_end(&self) -> Nanos {
        self.block_for_until.max(self.backlog.as_ref().map_or(0, |backlog| backlog.blocked_until))
    }

    /// How much is lost by forgetting it: mostly the share of its budget that is spent. Infinite
    /// if it must be kept.
    fn weight(&self, now: Nanos) -> f64 {
        if self.held > 0 || self.lease.as_ref().is_some_and(|lease| lease.is_in_use(now)) {
            return f64::INFINITY;
        } else if self.block_end() > now {
            return 2.0;
        }
        let share = |spent: u64, plan: &Plan| (spent as f64 / plan.burst.max(1) as f64).min(1.0);
        let seen = self.view.as_ref().map_or(0.0, |view| share(view.spent(now), &view.plan));
        let local = self.backlog.as_ref().map_or(0.0, |backlog| {
            let plan = &backlog.subject.plan;
            let least = if backlog.is_settled(now) { 0.0 } else { f64::MIN_POSITIVE };
            share(backlog.spending.at(plan, now), plan).max(least)
        });
        seen.max(local)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Quota;
    use crate::redis::script::Reply;

    #[test]
    fn a_flood_of_light_keys_is_bounded_and_leaves_the_spent_ones() {
        let cache = KeyCache::new(1_024);
        let plan = Arc::new(Plan::new(Quota::per_day(5).into()).unwrap());
        let spend = |id, owed| {
            let mut reply = Reply { reset_after: plan.time_for(owed), ..Reply::default() };
            reply.receipt.owed = owed;
            cache.enter(id, 0, |entry| entry.view = Some(View::new(&plan, 1, &reply)));
        };
        (0..100).for_each(|id| spend(id, 5));
        (100..20_000).for_each(|id| spend(id, 1));
        let kept =
            |ids: std::ops::Range<KeyId>| ids.filter_map(|id| cache.find(id, |_| ())).count();
        assert_eq!(kept(0..100), 100);
        assert!((768..=1_024).contains(&kept(0..20_000)));
    }
}
