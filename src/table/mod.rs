//! A map from fingerprints to words: extendible hashing over small shards that split and merge.
//!
//! No address becomes invalid while the table lives, so a lookup needs no lock and no guard. It can
//! miss a key that is being moved, so a miss is confirmed under the shard's lock. The table does not
//! know what a word means.

mod cell;
mod directory;
mod locked;
mod shard;
mod slots;
#[cfg(test)]
mod tests;

pub(crate) use cell::Cell;
use directory::Directory;
pub(crate) use locked::{Cursor, LockedShard, Occupants};
pub(crate) use slots::Slot;

use crate::key::{Fingerprint, Width};
use crate::sync::{Acquire, lock, try_lock};

/// A directory for each width of key. One that is not in use takes no heap.
#[derive(Default)]
pub(crate) struct Table([Directory; 3]);

impl Table {
    /// Takes the memory for this many keys, and keeps it.
    pub(crate) fn preallocate(&self, width: Width, keys: usize) {
        // Six deviations of a shard's load under the one at which it splits.
        let planned = |depth| match shard::capacity(shard::LARGE_WORDS, width, depth) {
            capacity if crate::sync::MODEL => capacity << depth,
            capacity => (capacity - 6 * capacity.isqrt()) << depth,
        };
        let depth = (0..).find(|&depth| planned(depth) >= keys).unwrap_or_default();
        if keys > 0 {
            self.grow_to(width, depth);
        }
        self.directory(width).set_min_depth(depth);
    }

    /// Grows now as far as this many keys would make it. It can shrink again.
    pub(crate) fn reserve(&self, width: Width, keys: usize) {
        let holds_all =
            |&depth: &u8| shard::capacity(shard::LARGE_WORDS, width, depth) << depth >= keys;
        self.grow_to(width, (0..).find(holds_all).unwrap_or_default());
    }

    fn grow_to(&self, width: Width, depth: u8) {
        let mut cursor = Some(Cursor::start(width));
        while let Some(at) = cursor {
            let mut shard = self.lock(at.0);
            if shard.is_large_at(depth) { cursor = shard.next_of_its_width() } else { shard.grow() }
        }
    }

    /// The key's cell, and a value that only a CAS or a second `load` can vouch for.
    #[inline(always)]
    pub(crate) fn find(&self, key: Fingerprint) -> Option<(Cell<'_>, u64)> {
        slots::with_constant!(width = key.width => self.directory(width).with_shard(
            key.hash,
            #[inline(always)]
            |shard| shard.find(Fingerprint { width, ..key }),
        )?)
    }

    /// The first two steps of `find`, which are enough for 19 keys in 20.
    #[inline(always)]
    pub(crate) fn find_near_home(&self, key: Fingerprint) -> Option<(Cell<'_>, u64)> {
        let directory = self.directory(key.width);
        let home = directory.with_shard(key.hash, |shard| shard.nth_bucket(key, 0))?;
        let found = match slots::find_in(home, key) {
            Some(found) => found,
            // The directory is read again, so that a key at home keeps no register for this.
            None => slots::find_in(
                directory.with_shard(key.hash, |shard| shard.nth_bucket(key, 1))?,
                key,
            )?,
        };
        Some(found.cell_and_value(key))
    }

    /// Slower than `find`, and not misled by another key with the same hash.
    #[inline]
    pub(crate) fn search(&self, key: Fingerprint) -> Option<Cell<'_>> {
        self.directory(key.width).shard(key.hash)?.search(key)
    }

    /// Whether the key is absent for certain. Takes no lock, and says no while keys are moving, and
    /// while the holder of the lock has this key's value out of its cell.
    pub(crate) fn lacks(&self, key: Fingerprint) -> bool {
        let directory = self.directory(key.width);
        let has_key = || directory.shard(key.hash).is_some_and(|shard| shard.has_key(key));
        directory.while_still(has_key) == Some(false)
    }

    /// The key's value. Takes a lock only while keys are moving.
    pub(crate) fn get(&self, key: Fingerprint) -> Option<u64> {
        let value = self.search(key).and_then(|cell| cell.load());
        if value.is_some() || self.lacks(key) { value } else { self.lock(key).cell(key)?.load() }
    }

    /// Adds the key or replaces its value, however many keys there are.
    pub(crate) fn put(&self, key: Fingerprint, value: u64) {
        loop {
            let mut shard = self.lock(key);
            match shard.cell(key) {
                Some(cell) => return cell.store(value),
                None if shard.is_crowded() => shard.grow(),
                None => return shard.insert(key, value),
            }
        }
    }

    /// Takes the key out of a table that is filled by `put`, which then shrinks if it can.
    pub(crate) fn remove(&self, key: Fingerprint) -> Option<u64> {
        let mut shard = self.lock(key);
        let value = shard.remove(key);
        shard.shrink();
        value
    }

    #[inline(always)]
    pub(crate) fn prefetch(&self, key: Fingerprint) {
        self.directory(key.width).with_shard(key.hash, |shard| shard.prefetch(key));
    }

    /// The stamp of the key's shard, if it has one.
    pub(crate) fn stamp(&self, key: Fingerprint) -> Option<u64> {
        // Acquire: pairs with the Release in `set_stamp`, and shows the values that it is for.
        Some(self.directory(key.width).shard(key.hash)?.header.stamp.load(Acquire))
    }

    /// The shard that `key` is in, or would go into.
    #[inline(always)]
    pub(crate) fn lock(&self, key: Fingerprint) -> LockedShard<'_> {
        let directory = self.directory(key.width);
        loop {
            let shard = directory.shard(key.hash).unwrap_or_else(|| directory.first_shard());
            let state = lock(&shard.header.state);
            // If not, it split or merged while we waited, and the directory now shows that.
            if state.holds(key.hash) {
                return LockedShard::new(directory, shard, state, key.width);
            }
        }
    }

    /// As `lock`, if there is such a shard and that needs no wait.
    pub(crate) fn try_lock(&self, Cursor(key): Cursor) -> Option<LockedShard<'_>> {
        let directory = self.directory(key.width);
        let shard = directory.shard(key.hash)?;
        let state = try_lock(&shard.header.state).filter(|state| state.holds(key.hash))?;
        Some(LockedShard::new(directory, shard, state, key.width))
    }

    /// Whether the table has ever had a key of the cursor's width.
    pub(crate) fn has_shard(&self, Cursor(key): Cursor) -> bool {
        self.directory(key.width).shard(key.hash).is_some()
    }

    /// Locks each shard in turn. A key that is in the table throughout is in at least one of them,
    /// and in only one unless shards merge meanwhile.
    pub(crate) fn for_each_shard(&self, mut visit: impl FnMut(&mut LockedShard<'_>)) {
        let mut cursor = Some(Cursor::FIRST);
        while let Some(at) = cursor {
            let mut shard = self.lock(at.0);
            visit(&mut shard);
            cursor = shard.next();
        }
    }

    /// Whether there are shards that could merge.
    pub(crate) fn can_shrink(&self) -> bool {
        self.0.iter().any(Directory::can_shrink)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.iter().map(Directory::bytes).sum()
    }

    #[inline(always)]
    fn directory(&self, width: Width) -> &Directory {
        &self.0[width as usize]
    }
}
