//! What takes a shard's lock: adding and removing keys, splitting and merging.

use std::ops::ControlFlow::{self, Continue};

use super::cell::Cell;
use super::directory::Directory;
use super::shard::{LARGE_WORDS, Shard, State, capacity};
use super::slots::{Slot, with_constant};
use crate::key::{Fingerprint, Width};
use crate::sync::{MutexGuard, Relaxed, Release, lock, try_lock};
use crate::time::Nanos;

pub(crate) struct LockedShard<'a> {
    directory: &'a Directory,
    shard: Shard<'a>,
    state: MutexGuard<'a, State>,
    width: Width,
}

/// A place in a walk over a table's shards. The walk counts hashes with their bits reversed, so
/// it misses no key when shards split or merge.
#[derive(Clone, Copy)]
pub(crate) struct Cursor(pub(crate) Fingerprint);

impl Cursor {
    pub(crate) const FIRST: Self = Self::start(Width::ALL[0]);

    pub(super) const fn start(width: Width) -> Self {
        Self(Fingerprint { hash: 0, rest: 0, width })
    }

    /// The first shard of the next width.
    pub(crate) fn next_width(self) -> Option<Self> {
        Width::ALL.get(self.0.width as usize + 1).copied().map(Self::start)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Occupants<'a> {
    shard: Shard<'a>,
    width: Width,
}

impl<'a> Occupants<'a> {
    /// Visits each key's slot and value, from the home of `hash` on, until `visit` says to stop.
    #[inline(always)]
    pub(crate) fn visit_from(self, hash: u64, visit: impl FnMut(Slot, u64) -> ControlFlow<()>) {
        with_constant!(width = self.width => {
            self.shard.visit_from(Fingerprint { hash, rest: 0, width }, visit);
        });
    }

    #[inline(always)]
    pub(crate) fn key_at(self, slot: Slot) -> Fingerprint {
        self.shard.key_at(slot, self.width)
    }

    pub(crate) fn for_each(self, mut visit: impl FnMut(Fingerprint, Cell<'a>)) {
        self.visit_from(0, |slot, _| {
            let key = self.key_at(slot);
            visit(key, self.shard.cell(slot, key));
            Continue(())
        });
    }
}

impl<'a> LockedShard<'a> {
    #[inline(always)]
    pub(super) fn new(
        directory: &'a Directory,
        shard: Shard<'a>,
        state: MutexGuard<'a, State>,
        width: Width,
    ) -> Self {
        Self { directory, shard, state, width }
    }

    #[inline(always)]
    pub(crate) fn cell(&self, key: Fingerprint) -> Option<Cell<'a>> {
        self.shard.search(key)
    }

    /// A quicker test than `cell`, which may say no for a key that is absent.
    #[inline(always)]
    pub(crate) fn surely_lacks(&self, key: Fingerprint) -> bool {
        !self.shard.has_hash(key)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.state.len as usize
    }

    /// About how many keys of this width the whole table has.
    #[inline]
    pub(crate) fn estimated_total(&self) -> usize {
        self.len() << self.state.depth
    }

    /// Whether the shard must `grow`, or lose a key, before it takes another.
    #[inline(always)]
    pub(crate) fn is_crowded(&self) -> bool {
        self.len() >= self.capacity()
    }

    #[inline(always)]
    pub(crate) fn capacity(&self) -> usize {
        with_constant!(width = self.width => capacity(self.shard.words.len(), width, self.state.depth))
    }

    /// Adds a key that is absent to a shard that is not crowded.
    #[inline(always)]
    pub(crate) fn insert(&mut self, key: Fingerprint, value: u64) {
        self.shard.place(key, value);
        self.state.len += 1;
    }

    /// Takes the key out, and returns its value with every charge that got in first.
    pub(crate) fn remove(&mut self, key: Fingerprint) -> Option<u64> {
        Some(self.take(self.shard.slot_of(key)?, key))
    }

    /// Takes the key's value if it is still `seen`. Until `free`, the table does not lack the key.
    #[inline(always)]
    pub(crate) fn take_if(&self, slot: Slot, key: Fingerprint, seen: u64) -> bool {
        self.shard.cell(slot, key).take_if(seen)
    }

    /// Frees the slot of a key whose value has been taken.
    #[inline(always)]
    pub(crate) fn free(&mut self, slot: Slot, key: Fingerprint) {
        self.shard.free(slot, key);
        self.state.len -= 1;
    }

    /// Its keys. The one in hand may be removed during a visit.
    #[inline(always)]
    pub(crate) fn occupants(&self) -> Occupants<'a> {
        Occupants { shard: self.shard, width: self.width }
    }

    #[inline(always)]
    pub(crate) fn stamp(&self) -> u64 {
        // Relaxed: it is written only under the lock.
        self.shard.header.stamp.load(Relaxed)
    }

    pub(crate) fn set_stamp(&mut self, stamp: u64) {
        // Release: publishes the values that it is for. Pairs with the Acquire in `Table::stamp`.
        self.shard.header.stamp.store(stamp, Release);
    }

    /// If a key was ever forgotten here for being idle, it had refilled by this time.
    #[inline]
    pub(crate) fn forgotten_at(&self) -> Nanos {
        self.state.forgotten_at
    }

    pub(crate) fn note_forgotten(&mut self, refilled_at: Nanos) {
        self.state.forgotten_at = self.state.forgotten_at.max(refilled_at);
    }

    /// Tells if this is the first call for the shard in this `second`.
    pub(crate) fn note_searched(&mut self, second: u32) -> bool {
        std::mem::replace(&mut self.state.searched_in, second) != second
    }

    /// The shard after this one in a walk.
    pub(crate) fn next(&self) -> Option<Cursor> {
        self.next_of_its_width().or_else(|| Cursor::start(self.width).next_width())
    }

    pub(super) fn next_of_its_width(&self) -> Option<Cursor> {
        let last = u64::from(self.state.pattern).reverse_bits() | (u64::MAX >> self.state.depth);
        let hash = last.checked_add(1)?.reverse_bits();
        Some(Cursor(Fingerprint { hash, rest: 0, width: self.width }))
    }

    pub(super) fn is_large_at(&self, depth: u8) -> bool {
        self.shard.words.len() == LARGE_WORDS && self.state.depth >= depth
    }

    /// Moves the small shard's keys into a large one, or half of a large one's into another. The
    /// key that this was locked for may then belong elsewhere.
    #[cold]
    pub(crate) fn grow(&mut self) {
        let (directory, is_small) = (self.directory, !self.is_large_at(0));
        let (shard, id) = directory.new_shard();
        let mut new = Self::new(directory, shard, lock(&shard.header.state), self.width);
        // A key moves if its hash has this bit. With no bit, all do.
        let bit = if is_small { 0 } else { 1 << self.state.depth };
        self.state.depth += u8::from(!is_small);
        *new.state =
            State { pattern: self.state.pattern | bit, id: id as u32, len: 0, ..*self.state };
        new.set_stamp(self.stamp());
        self.state.is_retired = is_small;
        directory.moving(|| {
            self.move_into(&mut new, bit.into());
            directory.point(new.state.id, new.state.pattern, new.state.depth);
        });
    }

    /// Merges with the shard that it once split from, again and again, while the two have few keys
    /// between them. Waits for no lock, and tells if it merged.
    pub(crate) fn shrink(&mut self) -> bool {
        let (directory, depth) = (self.directory, self.state.depth);
        while self.state.depth > directory.min_depth()
            && self.len() <= self.capacity() / 2
            && let bit = 1 << (self.state.depth - 1)
            && let Some(shard) = directory.shard((self.state.pattern ^ bit).into())
            && let Some(state) = try_lock(&shard.header.state)
            && let mut other = Self::new(directory, shard, state, self.width)
            && other.state.holds((self.state.pattern ^ bit).into())
            && (other.state.depth, other.stamp()) == (self.state.depth, self.stamp())
            && self.len() + other.len() <= self.capacity() / 2
        {
            self.state.pattern &= !bit;
            self.state.depth -= 1;
            self.note_forgotten(other.forgotten_at());
            other.state.is_retired = true;
            directory.moving(|| {
                other.move_into(self, 0);
                directory.point(self.state.id, self.state.pattern, self.state.depth);
            });
            directory.retire(shard, other.state.id);
        }
        self.state.depth < depth
    }

    /// Moves the keys whose hashes have all of `bits`, and brings those that stay closer to home.
    fn move_into(&mut self, other: &mut LockedShard<'_>, bits: u64) {
        with_constant!(width = self.width => {
            // Sorted out first with no branch, since a hash's bits cannot be predicted.
            let mut lists = [[Slot::default(); LARGE_WORDS / 2]; 2];
            let (mut leaving, mut strays) = (0, 0);
            self.shard.visit_from(Cursor::start(width).0, #[inline(always)] |slot, _| {
                let key = self.shard.key_at(slot, width);
                (lists[0][leaving], lists[1][strays]) = (slot, slot);
                leaving += usize::from(key.hash & bits == bits);
                strays += usize::from((key.hash & bits != bits) & !self.shard.is_home(slot, key));
                Continue(())
            });
            for &slot in &lists[0][..leaving] {
                let key = self.shard.key_at(slot, width);
                other.insert(key, self.take(slot, key));
            }
            for &slot in &lists[1][..strays] {
                let key = self.shard.key_at(slot, width);
                let value = self.take(slot, key);
                self.insert(key, value);
            }
        });
    }

    #[inline(always)]
    fn take(&mut self, slot: Slot, key: Fingerprint) -> u64 {
        let value = self.shard.cell(slot, key).take();
        self.free(slot, key);
        value
    }
}
