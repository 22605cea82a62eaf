//! Making room for a new key: forgetting idle keys, growing, and choosing in a full table.

use std::hint::select_unpredictable;
use std::ops::ControlFlow::{self, Break, Continue};

use super::budgets::Budgets;
use super::group::{Group, TierShard, WhenFull};
use super::params::{BLOCKED, Version};
use super::weight::{EvictionPolicy, LogPolicy, Weight};
use crate::algorithm::{Bucket, Pack};
use crate::key::{Fingerprint, Width};
use crate::sync::{MODEL, Relaxed, lock};
use crate::table::{Occupant, Occupants};
use crate::time::{Nanos, SECOND};

/// A full table evicts the lightest of this many nearby keys. It looks at twice as many if all are
/// out of budget, and up to `MAX_CANDIDATES` if all are blocked or hold permits.
const CANDIDATES: usize = 8;
const MAX_CANDIDATES: usize = 64;
/// How many other shards a newcomer tries if its own has no key to evict.
const OTHER_SHARDS: usize = 4;
/// How many it passes over, if it may evict only idle keys, to find one that is due for a sweep.
const MAX_SKIPPED: usize = 32;
/// How often it searches again if it may evict any key and found none, as when others got there first.
const MAX_MISSES: usize = 16;
/// How many keys stand for a shard when deciding whether to sweep it.
pub(super) const SAMPLE: usize = 32;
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

/// Runs `$body` with the policy for a shard's rule. A bucket's gets a tight loop of its own.
macro_rules! with_policy {
    ($group:expr, $shard:expr, $policy:ident => $body:expr) => {{
        let params = &$shard.params;
        if let Some($policy) = <Bucket>::unpack(params.rule) {
            $body
        } else if let Some($policy) = params.word_rule() {
            $body
        } else {
            let $policy = LogPolicy(params.log_rule().expect("it is no word"), $group.logs());
            $body
        }
    }};
}

/// A key that might be evicted, as it was when it was weighed.
#[derive(Clone, Copy)]
struct Candidate {
    occupant: Occupant,
    value: u64,
    weight: Weight,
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

    /// Makes room for a key that is absent.
    #[inline(always)]
    pub(super) fn make_room(
        &self,
        shard: &mut TierShard<'_>,
        key: Fingerprint,
        now: Nanos,
        attempt: Attempt,
    ) -> Room {
        let group = self.group();
        let max_keys = group.max_keys.load(Relaxed);
        let add_one = |keys| (keys < max_keys || attempt == Attempt::Paid).then_some(keys + 1);
        if shard.keys.is_crowded() && self.relieve(shard, now) {
            Room::Moved
        } else if group.keys.fetch_update(Relaxed, Relaxed, add_one).is_ok() {
            Room::Made
        } else {
            group.displace(shard, key.hash, now, attempt == Attempt::Last)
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
        self.group().when_full() == WhenFull::EvictLightest && !self.gives_permits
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

    /// Forgets the lightest key near the home of `hash`, and leaves its count to the caller. The error is the time
    /// at which that key becomes idle.
    fn evict_near(
        &self,
        shard: &mut TierShard<'_>,
        hash: u64,
        now: Nanos,
        may_force: bool,
    ) -> Result<(), Option<Nanos>> {
        let may_force = may_force && self.when_full() == WhenFull::EvictLightest;
        with_policy!(self, shard, policy => loop {
            let lightest = self.lightest_near(&policy, shard, hash, now, may_force).ok_or(None)?;
            match lightest.weight {
                Weight::HOLDS_PERMITS => break Err(None),
                Weight::IDLE => {}
                _ if may_force => {}
                _ => break Err(Some(self.idle_at(&policy, shard, lightest))),
            }
            // If its owner got in first, weigh them all again.
            if self.forget(&policy, shard, lightest, now) {
                break Ok(());
            }
        })
    }

    #[inline(always)]
    fn lightest_near(
        &self,
        policy: &impl EvictionPolicy,
        shard: &TierShard<'_>,
        hash: u64,
        now: Nanos,
        may_force: bool,
    ) -> Option<Candidate> {
        let (mut lightest, mut seen) = (None::<Candidate>, 0);
        self.weigh_from(
            policy,
            (shard.keys.occupants(), shard.version),
            hash,
            now,
            #[inline(always)]
            |candidate| {
                let best = lightest.unwrap_or(candidate);
                let best = select_unpredictable(candidate.weight < best.weight, candidate, best);
                (lightest, seen) = (Some(best), seen + 1);
                let enough = match best.weight {
                    Weight::IDLE => 1,
                    weight if may_force && weight < Weight::OUT_OF_BUDGET => CANDIDATES,
                    weight if may_force && weight < Weight::BLOCKED => 2 * CANDIDATES,
                    _ => MAX_CANDIDATES,
                };
                if seen < enough { Continue(()) } else { Break(()) }
            },
        );
        lightest
    }

    /// How many of a sample of the shard's keys are idle at `now`.
    pub(super) fn count_idle(&self, shard: &TierShard<'_>, now: Nanos) -> usize {
        // Any part of a shard is as good as another, but it must not be the same part each time.
        let start = now.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (mut seen, mut idle) = (0, 0);
        with_policy!(self, shard, policy => {
            self.weigh_from(&policy, (shard.keys.occupants(), shard.version), start, now, |candidate| {
                (seen, idle) = (seen + 1, idle + usize::from(candidate.weight == Weight::IDLE));
                if seen < SAMPLE { Continue(()) } else { Break(()) }
            });
        });
        idle
    }

    /// Forgets the shard's keys that are idle at `now`.
    pub(super) fn sweep(&self, shard: &mut TierShard<'_>, now: Nanos) {
        let before = shard.keys.len();
        with_policy!(self, shard, policy => {
            self.weigh_from(&policy, (shard.keys.occupants(), shard.version), 0, now, |candidate| {
                if candidate.weight == Weight::IDLE {
                    self.forget(&policy, shard, candidate, now);
                }
                Continue(())
            });
        });
        self.keys.fetch_sub(before - shard.keys.len(), Relaxed);
    }

    /// Weighs a shard's keys in turn, from the home of `hash` on, until `visit` says to stop.
    #[inline(always)]
    fn weigh_from(
        &self,
        policy: &impl EvictionPolicy,
        (occupants, version): (Occupants<'_>, Version),
        hash: u64,
        now: Nanos,
        mut visit: impl FnMut(Candidate) -> ControlFlow<()>,
    ) {
        let has_set_aside = !self.set_aside.is_empty();
        occupants.visit_from(
            hash,
            #[inline(always)]
            |occupant, cell| {
                let Some(value) = cell.load() else { return Continue(()) };
                let mut weight = policy.weigh(version.word(value), now);
                if value & BLOCKED != 0 || (has_set_aside && weight == Weight::IDLE) {
                    weight = weight.max(self.weigh_past(occupant.key, now));
                }
                visit(Candidate { occupant, value, weight })
            },
        );
    }

    /// What would be lost with a key apart from its word.
    #[cold]
    fn weigh_past(&self, key: Fingerprint, now: Nanos) -> Weight {
        match self.blocked_until(Some(key)) {
            until if until > now => Weight::BLOCKED.by_time(until),
            _ if self.set_aside.idle_at(key) > now => Weight::LIGHT,
            _ => Weight::IDLE,
        }
    }

    fn idle_at(
        &self,
        policy: &impl EvictionPolicy,
        shard: &TierShard<'_>,
        candidate: Candidate,
    ) -> Nanos {
        let key = candidate.occupant.key;
        let past = self.blocked_until(Some(key)).max(self.set_aside.idle_at(key));
        policy.idle_at(shard.version.word(candidate.value)).max(past)
    }

    /// Tells if the key was still as it was weighed, and so is gone.
    #[inline(always)]
    fn forget(
        &self,
        policy: &impl EvictionPolicy,
        shard: &mut TierShard<'_>,
        candidate: Candidate,
        now: Nanos,
    ) -> bool {
        let Candidate { occupant, value, weight } = candidate;
        let word = shard.version.word(value);
        let idle_at = (weight == Weight::IDLE).then(|| policy.idle_at(word).min(now));
        if !policy.evict(word, weight, now, || shard.keys.take_if(occupant, value)) {
            return false;
        }
        match idle_at {
            Some(idle_at) => shard.keys.note_forgotten(idle_at),
            None => _ = self.forced_evictions.fetch_add(1, Relaxed),
        }
        // Once its slot is free, the key can come back in another tier, and be blocked there.
        self.forget_past(occupant.key, value & BLOCKED);
        shard.keys.free(occupant);
        true
    }

    /// Forgets what is known of a key apart from its word.
    #[inline]
    pub(super) fn forget_past(&self, key: Fingerprint, mark: u64) {
        self.set_aside.forget(Some(key));
        if mark != 0 {
            self.blocks.force().set(Some(key), Default::default());
        }
    }
}
