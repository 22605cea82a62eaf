//! Making room for a new key: growing, and choosing a shard to evict from in a full table.

use super::budgets::Budgets;
use super::eviction::MAX_CANDIDATES;
use super::group::{Group, TierShard, WhenFull};
use crate::key::{Fingerprint, Width};
use crate::sync::{MODEL, Relaxed, lock};
use crate::time::{Nanos, SECOND};

/// How many other shards a newcomer tries if its own has no key to evict.
const OTHER_SHARDS: usize = 4;
/// How many it passes over, if it may evict only idle keys, to find one that is due for a sweep.
const MAX_SKIPPED: usize = 32;
/// How often it searches again if it may evict any key and found none, as when others got there first.
const MAX_MISSES: usize = 16;
/// Under a generous quota a busy key is full nearly all the time. If a crowded shard forgot it at
/// once, it would have to take the lock on each visit.
const LINGER: Nanos = if MODEL { 0 } else { SECOND };

/// What came of looking for room.
pub(super) enum Room {
    /// The key is counted, and its shard has a slot for it.
    Made,
    /// With the time at which a key nearby becomes idle.
    Full(Option<Nanos>),
    /// The shard has grown: let go of it, and look again.
    Moved,
    /// Let go of every shard, and evict a key from another.
    Elsewhere,
}

/// What a newcomer has already tried in other shards.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attempt {
    Usual,
    /// None of them can give any room.
    Last,
    /// It has evicted two keys, and the table is still over a `max_keys` that was lowered.
    Paid,
}

impl Budgets {
    pub(crate) fn len(&self) -> usize {
        self.group().keys.load(Relaxed)
    }

    pub(crate) fn forced_evictions(&self) -> u64 {
        self.group().forced_evictions.load(Relaxed)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.group.get().map_or(0, |group| group.bytes())
    }

    pub(crate) fn max_keys(&self) -> usize {
        self.group().max_keys.load(Relaxed)
    }

    pub(crate) fn set_max_keys(&self, max_keys: usize) {
        self.group().max_keys.store(max_keys, Relaxed);
    }

    pub(crate) fn set_max_log_bytes(&self, bytes: usize) {
        self.group().logs().max_extra_bytes.store(bytes, Relaxed);
    }

    pub(crate) fn set_when_full(&self, policy: WhenFull) {
        self.group().set_when_full(policy);
    }

    pub(crate) fn preallocate(&self, width: Width, keys: usize) {
        self.tier.as_ref().inspect(|tier| tier.table.preallocate(width, keys));
    }

    /// Repeats `add` until it needs no more room.
    pub(super) fn with_room<T>(
        &self,
        key: Fingerprint,
        mut add: impl FnMut(Attempt) -> Result<T, Room>,
    ) -> T {
        let (mut attempt, mut evicted, mut misses) = (Attempt::Usual, 0, 0);
        loop {
            match add(attempt) {
                Ok(done) => return done,
                Err(Room::Elsewhere) if self.evict_elsewhere(key) => {
                    evicted += 1;
                    let has_paid = evicted >= 2 && self.len() > self.max_keys();
                    attempt = if has_paid { Attempt::Paid } else { Attempt::Usual };
                }
                Err(Room::Elsewhere) if self.may_evict_any() && misses < MAX_MISSES => misses += 1,
                Err(Room::Elsewhere) => attempt = Attempt::Last,
                Err(_) => {}
            }
        }
    }

    /// Makes room for a key that is absent, and has this `hash`.
    #[inline(always)]
    pub(super) fn make_room(
        &self,
        shard: &mut TierShard<'_>,
        hash: u64,
        now: Nanos,
        attempt: Attempt,
    ) -> Room {
        let group = self.group();
        if shard.keys.is_crowded() && self.relieve(shard, now) {
            Room::Moved
        } else if group.count_key(attempt) {
            Room::Made
        } else {
            group.displace(shard, hash, now, attempt == Attempt::Last)
        }
    }

    /// Sweeps a shard that is crowded, and grows it if that frees too little. Tells if it grew.
    #[cold]
    pub(super) fn relieve(&self, shard: &mut TierShard<'_>, now: Nanos) -> bool {
        if !shard.keys.is_crowded() {
            return false;
        }
        let group = self.group();
        if let Some(long_ago) =
            now.checked_sub(LINGER).filter(|&then| group.count_idle(shard, then) > 0)
        {
            group.sweep(shard, long_ago);
        }
        // So that each sweep pays for many inserts.
        let must_grow = shard.keys.len() * 8 > shard.keys.capacity() * 7;
        if must_grow {
            shard.keys.grow();
        }
        must_grow
    }

    fn may_evict_any(&self) -> bool {
        self.group().when_full() == WhenFull::EvictLightest && !self.gives_permits()
    }

    /// Frees one key's count in some other shard, and tells if it could.
    fn evict_elsewhere(&self, near: Fingerprint) -> bool {
        let (group, now) = (self.group(), self.now());
        let may_force = self.may_evict_any();
        let (mut tried, mut laps) = (0, 0);
        while tried < if may_force { OTHER_SHARDS } else { MAX_SKIPPED } && laps < 2 {
            let mut cursor = lock(&group.eviction_cursor);
            let Some((tier, at)) = cursor.get(group) else { break };
            let shard = &mut group.lock_shard(tier, at.0, &self.clock);
            laps += usize::from(cursor.advance(group, shard.keys.next()));
            drop(cursor);
            let len = shard.keys.len();
            if !may_force && len > 0 {
                tried += 1;
                // Idle keys may be few, so it takes a whole sweep. One is all that a newcomer pays for.
                if shard.keys.note_searched((now / SECOND) as u32 + 1) {
                    group.sweep(shard, now);
                    if shard.keys.len() < len || len > MAX_CANDIDATES {
                        return shard.keys.len() < len;
                    }
                }
            } else if group.holds_its_share(shard) {
                tried += 1;
                if group.evict_near(shard, near.hash, now, true).is_ok() {
                    group.keys.fetch_sub(1, Relaxed);
                    return true;
                }
            }
        }
        false
    }
}

impl Group {
    /// Counts one more key, and tells if `max_keys` let it.
    #[inline(always)]
    pub(super) fn count_key(&self, attempt: Attempt) -> bool {
        let max_keys = self.max_keys.load(Relaxed);
        let add_one = |keys| (keys < max_keys || attempt == Attempt::Paid).then_some(keys + 1);
        self.keys.fetch_update(Relaxed, Relaxed, add_one).is_ok()
    }

    /// Takes another key's count, in a full table.
    #[inline(never)]
    fn displace(
        &self,
        shard: &mut TierShard<'_>,
        hash: u64,
        now: Nanos,
        is_last_try: bool,
    ) -> Room {
        let may_force = is_last_try || self.holds_its_share(shard);
        if let Err(idle_at) = self.evict_near(shard, hash, now, may_force) {
            return if is_last_try { Room::Full(idle_at) } else { Room::Elsewhere };
        }
        // After `max_keys` was lowered, each newcomer brings the count down by one.
        if self.keys.load(Relaxed) > self.max_keys.load(Relaxed)
            && self.evict_near(shard, hash, now, true).is_ok()
        {
            self.keys.fetch_sub(1, Relaxed);
        }
        Room::Made
    }

    /// Whether the shard is one of many keys' shards. A tier with few keys must not pay for a flood
    /// in another.
    #[inline]
    fn holds_its_share(&self, shard: &TierShard<'_>) -> bool {
        let directories = Width::ALL.len() * self.tiers.len();
        shard.keys.len() > 0
            && 2 * directories * shard.keys.estimated_total() >= self.keys.load(Relaxed)
    }
}
