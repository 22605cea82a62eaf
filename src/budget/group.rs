//! What a limiter and its tiers share.
//!
//! Each tier has a table, and a key is in at most one of them, or else has an override. Whoever
//! adds a key or moves it holds its shard in the first tier, so a miss under that lock is certain.

use std::sync::Arc;

use super::block_table::BlockTable;
use super::logs::Logs;
use super::overrides::Overrides;
use super::params::{BLOCKED, Version, VersionedParams};
use super::set_aside::SetAside;
use crate::algorithm::{Account, Params, State};
use crate::clock::Clock;
use crate::key::Fingerprint;
use crate::raw::Arena;
use crate::sync::{AtomicU8, AtomicU64, AtomicUsize, Lazy, Mutex, MutexGuard, Relaxed, lock};
use crate::table::{Cursor, LockedShard, Table};
use crate::time::Nanos;

/// A tier that no limiter uses keeps its keys under its quota, unless there are more than this many.
pub(super) const MAX_UNUSED_TIERS: usize = 64;

/// What a [`KeyedLimiter`](crate::KeyedLimiter) does with a new key when it tracks `max_keys` and
/// finds none that has refilled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// Admits the newcomer, and forgets the nearby key that loses least: a light user, then the
    /// spent key that is nearest to refilling, and a blocked key last. A key that holds permits is
    /// never forgotten, so a table of only those refuses the newcomer.
    #[default]
    EvictLightest,
    /// Refuses the newcomer with [`Reason::TableFull`](crate::Reason::TableFull).
    Refuse,
    /// Admits the newcomer, and does not track it.
    Admit,
}

/// The keys that are under one quota.
#[repr(C, align(64))]
pub(super) struct Tier {
    pub(super) params: VersionedParams,
    pub(super) table: Table,
}

/// Its atomics are Relaxed throughout: each is a number that publishes nothing else.
#[derive(Default)]
#[repr(C)] // The locks keep the two counts that newcomers write off the lines that checks read.
pub(super) struct Group {
    pub(super) tiers: Arena<Tier>,
    pub(super) max_keys: AtomicUsize,
    when_full: AtomicU8,
    /// How long a key that runs out is blocked for.
    pub(super) lockout: AtomicU64,
    serial: AtomicU64,
    pub(super) overrides: Lazy<Overrides>,
    pub(super) blocks: Lazy<BlockTable>,
    pub(super) set_aside: SetAside,
    logs: Lazy<Logs>,
    /// Held through each change of a quota or an override, and to merge shards.
    pub(super) changing: Mutex<Upkeep>,
    /// The keys in all the tiers.
    pub(super) keys: AtomicUsize,
    pub(super) forced_evictions: AtomicU64,
    /// The change that shards are being converted for.
    pub(super) change: Mutex<Option<Change>>,
    /// `None` unless there is a walk.
    pub(super) moved_during_walk: Mutex<Option<Vec<Fingerprint>>>,
    /// Where the next newcomer that finds no key to evict in its own shard looks.
    pub(super) eviction_cursor: Mutex<SweepCursor>,
}

#[derive(Default)]
pub(super) struct Upkeep {
    pub(super) cursor: SweepCursor,
    pub(super) last_at: Nanos,
    pub(super) is_behind: bool,
}

/// A place in an endless walk over the shards of all the tiers.
#[derive(Clone, Copy, Default)]
pub(super) struct SweepCursor {
    tier: usize,
    /// `None` for the tier's first shard.
    shard: Option<Cursor>,
}

impl SweepCursor {
    pub(super) fn get<'a>(&self, group: &'a Group) -> Option<(&'a Tier, Cursor)> {
        Some((group.tiers.get(self.tier)?, self.shard.unwrap_or(Cursor::FIRST)))
    }

    /// Moves on to `next`, or to the next tier. Tells if that ends a lap.
    pub(super) fn advance(&mut self, group: &Group, next: Option<Cursor>) -> bool {
        self.shard = next;
        if next.is_none() {
            self.tier = if group.tiers.get(self.tier + 1).is_some() { self.tier + 1 } else { 0 };
        }
        next.is_none() && self.tier == 0
    }
}

/// The rule that a change of quota replaces.
#[derive(Clone)]
pub(super) struct Change {
    pub(super) params: Arc<Params>,
    pub(super) version: Version,
    pub(super) forgives_debt: bool,
}

/// A locked shard whose words are all of `version`.
pub(super) struct TierShard<'a> {
    pub(super) keys: LockedShard<'a>,
    pub(super) params: Params,
    pub(super) version: Version,
}

/// A budget that is out of its cell, on its way to another rule or place.
pub(super) struct Moving {
    pub(super) params: Arc<Params>,
    pub(super) state: State,
    /// `BLOCKED` or zero.
    pub(super) mark: u64,
}

impl Moving {
    pub(super) fn account(&self) -> Account<'_> {
        Account { params: &self.params, state: &self.state }
    }
}

impl Group {
    pub(super) fn add_tier(&self, params: VersionedParams) -> Arc<Tier> {
        let tier = Arc::new(Tier { params, table: Table::default() });
        self.tiers.push(Arc::clone(&tier));
        tier
    }

    /// A tier that no limiter is using, and that can take `params`: one that has them, or no keys.
    pub(super) fn unused_tier(&self, params: &Params) -> Option<Arc<Tier>> {
        // The arena and the iterator have a reference each.
        let unused: Vec<_> =
            self.tiers.shared_items().filter(|tier| Arc::strong_count(tier) == 2).collect();
        let is_empty = |tier: &&Arc<Tier>| {
            let mut len = 0;
            tier.table.for_each_shard(|shard| len += shard.len());
            len == 0
        };
        (unused.iter().find(|tier| tier.params.read().0.is_same_setting(params)))
            .or_else(|| unused.iter().find(is_empty))
            .or(unused.first().filter(|_| unused.len() > MAX_UNUSED_TIERS))
            .cloned()
    }

    pub(super) fn first_tier(&self) -> &Tier {
        self.tiers.get(0).expect("a limiter with keys has a tier")
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed) + 1
    }

    pub(super) fn lock_changes(&self) -> MutexGuard<'_, Upkeep> {
        lock(&self.changing)
    }

    #[inline]
    pub(super) fn logs(&self) -> &Logs {
        self.logs.force()
    }

    #[inline]
    pub(super) fn overrides_in_use(&self) -> Option<&Overrides> {
        self.overrides.get().filter(|overrides| overrides.were_ever_set())
    }

    /// Whether there are no tiers and no overrides, so that a key is in the first table or nowhere.
    #[inline(always)]
    pub(super) fn has_one_quota(&self) -> bool {
        self.tiers.len() == 1 && self.overrides_in_use().is_none()
    }

    pub(super) fn has_logs(&self) -> bool {
        self.logs.get().is_some_and(|logs| logs.are_in_use())
    }

    #[inline]
    pub(super) fn when_full(&self) -> WhenFull {
        [WhenFull::EvictLightest, WhenFull::Refuse, WhenFull::Admit]
            [usize::from(self.when_full.load(Relaxed))]
    }

    pub(super) fn set_when_full(&self, policy: WhenFull) {
        self.when_full.store(policy as u8, Relaxed);
    }

    /// Whether nothing at all is known of the key, for certain. Takes no lock.
    pub(super) fn lacks(&self, key: Fingerprint) -> bool {
        self.tiers.iter().all(|tier| tier.table.lacks(key))
            && self.overrides.get().is_none_or(|overrides| overrides.lacks(key))
            && self.blocks.get().is_none_or(|blocks| blocks.lacks(key))
    }

    /// The key's shard in a tier.
    pub(super) fn lock_shard<'a>(
        &self,
        tier: &'a Tier,
        key: Fingerprint,
        clock: &Clock,
    ) -> TierShard<'a> {
        let mut keys = tier.table.lock(key);
        let (params, version) = self.convert_shard(tier, &mut keys, clock);
        TierShard { keys, params, version }
    }

    /// Brings the shard's words over to the tier's rule, if a change has not reached them yet.
    pub(super) fn convert_shard(
        &self,
        tier: &Tier,
        shard: &mut LockedShard<'_>,
        clock: &Clock,
    ) -> (Params, Version) {
        let (params, version) = tier.params.read();
        if shard.stamp() == version.tag() {
            return (params, version);
        }
        if shard.len() > 0 {
            let change =
                lock(&self.change).clone().expect("a change ends when every shard is converted");
            shard.occupants().for_each(|key, cell| {
                let moving = self.detach(&change.params, change.version, cell.take());
                // The clock is read after the word, so all that was charged to it is in the past.
                let moved =
                    self.carry(Some(key), moving, &params, change.forgives_debt, clock.fresh());
                cell.store(self.attach(moved, version));
            });
        }
        shard.set_stamp(version.tag());
        (params, version)
    }

    /// The budget that a value stood for, now that it is out of its cell.
    pub(super) fn detach(&self, params: &Arc<Params>, version: Version, value: u64) -> Moving {
        let state = match (params.log_rule(), version.word(value)) {
            (None, word) => State::Word(word),
            (Some(_), index) => State::Log(Box::new(self.logs().remove(index))),
        };
        Moving { params: Arc::clone(params), state, mark: value & BLOCKED }
    }

    /// As `detach`, for a value that stays in its cell. The caller holds the lock that keeps it there.
    pub(super) fn copy(&self, params: &Params, version: Version, value: u64) -> State {
        match (params.log_rule(), version.word(value)) {
            (None, word) => State::Word(word),
            (Some(_), index) => State::Log(Box::new(self.logs().lock(index).clone())),
        }
    }

    /// The value that stands for a state and its mark.
    pub(super) fn attach(&self, (state, mark): (State, u64), version: Version) -> u64 {
        let word = match state {
            State::Word(word) => word,
            State::Log(log) => self.logs().add(*log),
        };
        word ^ version.tag() | mark
    }

    /// A key's state and mark after a change of quota.
    pub(super) fn carry(
        &self,
        key: Option<Fingerprint>,
        moving: Moving,
        to: &Params,
        forgives_debt: bool,
        now: Nanos,
    ) -> (State, u64) {
        let mark = moving.mark;
        let state = self.set_aside.change(key, moving.params, moving.state, to, now);
        (
            if forgives_debt {
                Account { params: to, state: &state }.forgive_debt(now)
            } else {
                state
            },
            mark,
        )
    }

    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.tiers.bytes()
            + self.tiers.iter().map(|tier| tier.table.bytes()).sum::<usize>()
            + self.overrides.get().map_or(0, |overrides| overrides.bytes())
            + self.blocks.get().map_or(0, |blocks| blocks.bytes())
            + self.logs.get().map_or(0, |logs| logs.bytes())
            + self.set_aside.bytes()
    }
}
