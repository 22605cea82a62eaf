//! A fixed number of slots: read with no lock, and filled and emptied under one.
//!
//! A key whose home bucket is full goes further along a fixed path. Each bucket counts the keys that
//! passed it, so a lookup knows when to stop and a removal moves nothing.

use std::array;
use std::ops::ControlFlow;

use super::cell::{Cell, VACANT};
use super::slots::{Layout, Slot, cell_in, find_in, layout, rest_in};
use crate::key::{Fingerprint, Width};
use crate::raw;
use crate::sync::{AtomicU8, AtomicU64, MODEL, Mutex, Relaxed};
use crate::time::Nanos;

/// 32 KiB: small enough to split in microseconds, and large enough to give whole pages back.
pub(super) const LARGE_WORDS: usize = if MODEL { 16 } else { 4_096 };
/// For a table's first few keys.
const SMALL_WORDS: usize = if MODEL { 8 } else { 32 };

/// The shortest that a bucket is.
const LINE_WORDS: usize = layout(Width::Narrow).words;

pub(super) type Large = Storage<LARGE_WORDS, { LARGE_WORDS / LINE_WORDS }>;
pub(super) type Small = Storage<SMALL_WORDS, { SMALL_WORDS / LINE_WORDS }>;

/// A shard's memory. It is all one block, so that no load has to wait for a pointer.
#[repr(C)]
pub(super) struct Storage<const WORDS: usize, const BUCKETS: usize> {
    header: Header,
    passed: [AtomicU8; BUCKETS],
    words: OnCacheLines<[AtomicU64; WORDS]>,
}

#[repr(align(64))]
struct OnCacheLines<T>(T);

/// A shard of either size.
#[derive(Clone, Copy)]
pub(super) struct Shard<'a> {
    pub(super) header: &'a Header,
    /// How many keys went past each bucket. Relaxed throughout: written under the lock, and a
    /// reader that stops too soon looks again under the lock.
    passed: &'a [AtomicU8],
    pub(super) words: &'a [AtomicU64],
}

#[derive(Default)]
pub(super) struct Header {
    pub(super) state: Mutex<State>,
    /// Says how the values are to be read. Its meaning belongs to the table's user.
    pub(super) stamp: AtomicU64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct State {
    /// The shard holds the hashes whose lowest `depth` bits are `pattern`.
    pub(super) pattern: u32,
    pub(super) depth: u8,
    pub(super) is_retired: bool,
    pub(super) len: u16,
    /// Its id in the directory.
    pub(super) id: u32,
    /// The second in which a full table last searched it for idle keys.
    pub(super) searched_in: u32,
    /// The latest time at which a key that was forgotten here had refilled.
    pub(super) forgotten_at: Nanos,
}

impl State {
    #[inline]
    pub(super) fn holds(&self, hash: u64) -> bool {
        !self.is_retired && hash & ((1 << self.depth) - 1) == u64::from(self.pattern)
    }
}

/// The most keys that a shard of this many words takes. In a table that fits the cache, a key that
/// is not at home costs a large part of a check and memory matters little, so it grows sooner.
#[inline]
pub(super) fn capacity(words: usize, width: Width, depth: u8) -> usize {
    let layout = layout(width);
    let slack = if MODEL { 0 } else { 18usize.saturating_sub(3 * usize::from(depth)) };
    words / layout.words * layout.ways * (layout.max_percent - slack) / 100
}

impl<const WORDS: usize, const BUCKETS: usize> Default for Storage<WORDS, BUCKETS> {
    fn default() -> Self {
        Self {
            header: Header::default(),
            passed: array::from_fn(|_| AtomicU8::new(0)),
            words: OnCacheLines(array::from_fn(|_| AtomicU64::new(VACANT))),
        }
    }
}

impl<const WORDS: usize, const BUCKETS: usize> Storage<WORDS, BUCKETS> {
    #[inline(always)]
    pub(super) fn shard(&self) -> Shard<'_> {
        Shard { header: &self.header, passed: &self.passed, words: &self.words.0 }
    }
}

impl<'a> Shard<'a> {
    /// The bucket that is `steps` along the key's path.
    #[inline(always)]
    pub(super) fn nth_bucket(self, key: Fingerprint, steps: usize) -> &'a [AtomicU64] {
        let mut path = self.path(key);
        for _ in 0..steps {
            path.advance();
        }
        self.bucket(path.bucket, key.width)
    }

    /// As `find_in`, for the whole of the key's path.
    #[inline(always)]
    pub(super) fn find(self, key: Fingerprint) -> Option<(Cell<'a>, u64)> {
        let mut path = self.path(key);
        loop {
            if let Some(found) = find_in(self.bucket(path.bucket, key.width), key) {
                return Some(found.cell_and_value(key));
            }
            // A key that is further on, or is new and takes the lock and evicts a neighbour, reads
            // these next. Now their cache misses overlap with this bucket's.
            raw::prefetch(self.header);
            for line in 1..4 {
                raw::prefetch(&self.words[(path.bucket + line * LINE_WORDS) & path.mask]);
            }
            if self.passed_at(path.bucket, key.width)?.load(Relaxed) == 0 || !path.advance() {
                return None;
            }
        }
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, key: Fingerprint) {
        let bucket = self.bucket(self.home(key), key.width);
        raw::prefetch(&bucket[0]);
        if key.width == Width::Wide {
            raw::prefetch(&bucket[bucket.len() - 1]);
        }
    }

    /// The key's cell. Unlike `find`, it is not misled by another key with the same hash.
    #[inline(always)]
    pub(super) fn search(&self, key: Fingerprint) -> Option<Cell<'a>> {
        match self.find(key) {
            Some((cell, _)) => Some(cell),
            // A hash of zero is also what a vacant slot has.
            None if key.width == Width::Narrow && key.hash != 0 => None,
            None => self.slot_of(key).map(|slot| self.cell(slot, key)),
        }
    }

    #[inline]
    pub(super) fn slot_of(&self, key: Fingerprint) -> Option<Slot> {
        self.first_on_path(key, |cell| cell.is_held())
    }

    /// Whether the key has a slot, even one whose value is being converted or forgotten.
    #[inline]
    pub(super) fn has_key(&self, key: Fingerprint) -> bool {
        self.first_on_path(key, |cell| cell.has_key()).is_some()
    }

    /// Whether a slot on the key's path has its hash, as one does if the key is there.
    #[inline(always)]
    pub(super) fn has_hash(&self, key: Fingerprint) -> bool {
        self.first_on_path(key, |cell| cell.has_hash()).is_some()
    }

    #[inline(always)]
    fn first_on_path(&self, key: Fingerprint, is_it: impl Fn(Cell<'_>) -> bool) -> Option<Slot> {
        let mut path = self.path(key);
        loop {
            let bucket = self.bucket(path.bucket, key.width);
            for way in 0..layout(key.width).ways {
                if is_it(cell_in(bucket, way, key)) {
                    return Some(Slot::new(path.bucket, way));
                }
            }
            if self.passed_at(path.bucket, key.width)?.load(Relaxed) == 0 || !path.advance() {
                return None;
            }
        }
    }

    #[inline(always)]
    pub(super) fn cell(&self, slot: Slot, key: Fingerprint) -> Cell<'a> {
        let (bucket, way) = slot.bucket_and_way(key.width);
        cell_in(self.bucket(bucket, key.width), way, key)
    }

    // The caller of each function below holds the lock, so its loads can be Relaxed.

    /// Visits the slots in use and their values, once round from `key`'s home, until `visit` says to stop. Each
    /// bucket's are picked out with no branch.
    #[inline(always)]
    pub(super) fn visit_from(
        &self,
        key: Fingerprint,
        mut visit: impl FnMut(Slot, u64) -> ControlFlow<()>,
    ) {
        let (Layout { words, ways, .. }, len) = (layout(key.width), self.words.len());
        for nth in 0..len / words {
            let start = (self.home(key) + nth * words) & (len - words);
            raw::prefetch(&self.words[(start + 4 * LINE_WORDS) & (len - 1)]);
            let bucket = self.bucket(start, key.width);
            let mut in_use = self.vacant_ways(start, key.width) ^ ((1 << ways) - 1);
            while in_use != 0 {
                let way = in_use.trailing_zeros() as usize;
                let cell =
                    Cell::owned(&bucket[ways + way], &bucket[way], bucket[way].load(Relaxed));
                if visit(Slot::new(start, way), cell.load_locked()).is_break() {
                    return;
                }
                in_use &= in_use - 1;
            }
        }
    }

    #[inline(always)]
    pub(super) fn key_at(&self, slot: Slot, width: Width) -> Fingerprint {
        let (start, way) = slot.bucket_and_way(width);
        let bucket = self.bucket(start, width);
        let key = Fingerprint { hash: bucket[way].load(Relaxed), rest: 0, width };
        let rest = rest_in(bucket, way, key)
            .map_or(0, |rest| (rest.place.load(Relaxed) & rest.mask) >> rest.mask.trailing_zeros());
        Fingerprint { rest, ..key }
    }

    #[inline(always)]
    pub(super) fn is_home(&self, slot: Slot, key: Fingerprint) -> bool {
        slot.bucket_and_way(key.width).0 == self.home(key)
    }

    /// Puts a new key in the first vacant slot on its path.
    #[inline(always)]
    pub(super) fn place(&self, key: Fingerprint, value: u64) {
        let mut path = self.path(key);
        loop {
            if let vacant @ 1.. = self.vacant_ways(path.bucket, key.width) {
                let way = vacant.trailing_zeros() as usize;
                return cell_in(self.bucket(path.bucket, key.width), way, key).occupy(value);
            }
            self.count_passing(path.bucket, key.width, 1);
            assert!(path.advance(), "a shard grows before it is full");
        }
    }

    /// Frees a slot whose word has been taken.
    #[inline(always)]
    pub(super) fn free(&self, slot: Slot, key: Fingerprint) {
        self.cell(slot, key).clear_key();
        let mut path = self.path(key);
        while path.bucket != slot.bucket_and_way(key.width).0 {
            self.count_passing(path.bucket, key.width, -1);
            path.advance();
        }
    }

    /// A bit for each.
    #[inline(always)]
    fn vacant_ways(&self, bucket: usize, width: Width) -> u32 {
        let (bucket, ways) = (self.bucket(bucket, width), layout(width).ways);
        let mut vacant = 0;
        for way in 0..ways {
            vacant |= u32::from(bucket[ways + way].load(Relaxed) == VACANT) << way;
        }
        vacant
    }

    /// A count that reaches its top stays there, which makes lookups longer but never wrong.
    #[inline(always)]
    fn count_passing(&self, bucket: usize, width: Width, change: i8) {
        let passed = &self.passed[bucket / layout(width).words];
        let count = passed.load(Relaxed);
        if count != u8::MAX {
            passed.store(count.wrapping_add_signed(change), Relaxed);
        }
    }

    #[inline(always)]
    fn passed_at(&self, bucket: usize, width: Width) -> Option<&'a AtomicU8> {
        self.passed.get(bucket / layout(width).words)
    }

    #[inline(always)]
    fn bucket(&self, start: usize, width: Width) -> &'a [AtomicU64] {
        &self.words[start..start + layout(width).words]
    }

    /// From the top of the hash; the bottom chooses the shard.
    #[inline(always)]
    fn home(&self, key: Fingerprint) -> usize {
        let top = key.hash >> (u64::BITS - LARGE_WORDS.ilog2());
        top as usize & (self.words.len() - layout(key.width).words)
    }

    #[inline(always)]
    fn path(&self, key: Fingerprint) -> Path {
        let words = layout(key.width).words;
        Path { bucket: self.home(key), step: 0, words, mask: self.words.len() - words }
    }
}

/// The buckets that a key may be in. Steps of 1, 2, 3 buckets and so on visit each once, and do not
/// pile keys up.
struct Path {
    /// The index of the bucket's first word.
    bucket: usize,
    step: usize,
    /// In a bucket.
    words: usize,
    mask: usize,
}

impl Path {
    /// Tells if there was a bucket that it had not visited.
    #[inline(always)]
    fn advance(&mut self) -> bool {
        self.step += self.words;
        self.bucket = (self.bucket + self.step) & self.mask;
        self.step <= self.mask
    }
}
