//! A fixed number of slots: read with no lock, and filled and emptied under one.
//!
//! A bucket is its keys' hashes, then their words, then the rest of each key. It is one cache line,
//! or two for 128-bit keys. A key whose home bucket is full goes further along a fixed path. Each
//! bucket counts the keys that passed it, so a lookup knows when to stop and a removal moves nothing.

use std::array;
use std::hint::select_unpredictable;
use std::ops::ControlFlow;

use super::cell::{Cell, Rest, VACANT};
use crate::key::{Fingerprint, Width};
use crate::raw;
use crate::sync::{AtomicU8, AtomicU64, MODEL, Mutex, Relaxed};
use crate::time::Nanos;

/// 32 KiB: small enough to split in microseconds, and large enough to give whole pages back.
pub(super) const LARGE_WORDS: usize = if MODEL { 16 } else { 4_096 };
/// For a table's first few keys.
const SMALL_WORDS: usize = if MODEL { 8 } else { 32 };

pub(super) type Large = Shard<[AtomicU64; LARGE_WORDS]>;
pub(super) type Small = Shard<[AtomicU64; SMALL_WORDS]>;

#[repr(C)]
pub(super) struct Shard<Words: ?Sized = [AtomicU64]> {
    pub(super) header: Header,
    pub(super) words: Words,
}

#[repr(align(64))] // Which also puts the buckets that follow on cache lines.
pub(super) struct Header {
    pub(super) state: Mutex<State>,
    /// Says how the values are to be read. Its meaning belongs to the table's user.
    pub(super) stamp: AtomicU64,
    /// How many keys went past each bucket. Relaxed throughout: written under the lock, and a
    /// reader that stops too soon looks again under the lock.
    passed: Box<[AtomicU8]>,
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

/// The shape of a bucket for one width of key.
#[derive(Clone, Copy)]
struct Layout {
    words: usize,
    ways: usize,
    /// The most load that a shard takes. With fewer ways, keys leave their home bucket sooner.
    max_percent: usize,
}

#[inline(always)]
const fn layout(width: Width) -> Layout {
    match width {
        _ if MODEL => Layout { words: 4, ways: 1, max_percent: 50 },
        Width::Narrow => Layout { words: 8, ways: 4, max_percent: 88 },
        Width::Digest => Layout { words: 8, ways: 3, max_percent: 79 },
        Width::Wide => Layout { words: 16, ways: 5, max_percent: 88 },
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

impl<const N: usize> Default for Shard<[AtomicU64; N]> {
    fn default() -> Self {
        let buckets = N / layout(Width::Narrow).words;
        let passed = (0..buckets).map(|_| AtomicU8::new(0)).collect();
        Self {
            header: Header { state: Mutex::default(), stamp: AtomicU64::new(0), passed },
            words: array::from_fn(|_| AtomicU64::new(VACANT)),
        }
    }
}

/// A place in a shard.
#[derive(Clone, Copy, Default)]
pub(crate) struct Slot {
    /// The index of the bucket's first word.
    bucket: u16,
    way: u8,
}

impl Shard {
    /// The key's cell and its value. If the slot has only just changed hands, the value is the last
    /// key's, which a CAS finds out. A second `load` is certain.
    #[inline(always)]
    pub(super) fn find(&self, key: Fingerprint) -> Option<(Cell<'_>, u64)> {
        let Layout { words, ways, .. } = layout(key.width);
        let (mut start, mut step) = (self.home(key), 0);
        loop {
            let bucket = self.words.get(start..start + words)?;
            if key.width == Width::Wide {
                // Its address would otherwise wait for the first line to arrive.
                raw::prefetch(bucket.last()?);
            }
            // With no branch, since which way matches cannot be predicted. If none of the others
            // does, it is the first or none. Relaxed: only a guess, which `load` checks.
            let is_match = |way: usize| bucket[way].load(Relaxed) == key.hash;
            let way =
                (1..ways).fold(0, |found, way| select_unpredictable(is_match(way), way, found));
            let cell = cell_in(bucket, way, key);
            if let Some(value) = cell.load() {
                return Some((cell, value));
            }
            raw::cold();
            step += words;
            let passed = self.header.passed.get(start / words)?;
            if step == self.words.len() || passed.load(Relaxed) == 0 {
                return None;
            }
            start = (start + step) & (self.words.len() - words);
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

    /// As `find`, and not misled by another key with the same hash.
    #[inline(always)]
    pub(super) fn search(&self, key: Fingerprint) -> Option<Cell<'_>> {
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

    #[inline]
    fn first_on_path(&self, key: Fingerprint, is_it: impl Fn(Cell<'_>) -> bool) -> Option<Slot> {
        for bucket in self.path(key) {
            let found = slots_in(bucket, key.width).find(|&slot| is_it(self.cell(slot, key)));
            if found.is_some()
                || self.header.passed[bucket / layout(key.width).words].load(Relaxed) == 0
            {
                return found;
            }
        }
        None
    }

    #[inline(always)]
    pub(super) fn cell(&self, slot: Slot, key: Fingerprint) -> Cell<'_> {
        cell_in(self.bucket(slot.bucket.into(), key.width), slot.way.into(), key)
    }

    // The caller of each function below holds the lock, so its loads can be Relaxed.

    /// Visits the slots in use, once round from `key`'s home, until `visit` says to stop. Each
    /// bucket's are picked out with no branch.
    #[inline(always)]
    pub(super) fn visit_from(
        &self,
        key: Fingerprint,
        mut visit: impl FnMut(Slot) -> ControlFlow<()>,
    ) {
        let (Layout { words, ways, .. }, len) = (layout(key.width), self.words.len());
        for nth in 0..len / words {
            let bucket = (self.home(key) + nth * words) & (len - 1);
            for ahead in 1..4 {
                raw::prefetch(&self.words[(bucket + 8 * ahead) & (len - 1)]);
            }
            let mut in_use = self.vacant_ways(bucket, key.width) ^ ((1 << ways) - 1);
            while in_use != 0 {
                if visit(Slot { bucket: bucket as u16, way: in_use.trailing_zeros() as u8 })
                    .is_break()
                {
                    return;
                }
                in_use &= in_use - 1;
            }
        }
    }

    #[inline(always)]
    pub(super) fn key_at(&self, slot: Slot, width: Width) -> Fingerprint {
        let (bucket, way) = (self.bucket(slot.bucket.into(), width), usize::from(slot.way));
        let key = Fingerprint { hash: bucket[way].load(Relaxed), rest: 0, width };
        let rest = rest_in(bucket, way, key)
            .map_or(0, |rest| (rest.place.load(Relaxed) & rest.mask) >> rest.mask.trailing_zeros());
        Fingerprint { rest, ..key }
    }

    #[inline(always)]
    pub(super) fn is_home(&self, slot: Slot, key: Fingerprint) -> bool {
        usize::from(slot.bucket) == self.home(key)
    }

    /// Puts a new key in the first vacant slot on its path.
    #[inline(always)]
    pub(super) fn place(&self, key: Fingerprint, value: u64) {
        for bucket in self.path(key) {
            if let vacant @ 1.. = self.vacant_ways(bucket, key.width) {
                let way = vacant.trailing_zeros() as usize;
                return cell_in(self.bucket(bucket, key.width), way, key).occupy(value);
            }
            self.count_passing(bucket, key.width, 1);
        }
        unreachable!("a shard grows before it is full");
    }

    /// Frees a slot whose word has been taken.
    #[inline(always)]
    pub(super) fn free(&self, slot: Slot, key: Fingerprint) {
        self.cell(slot, key).clear_key();
        for bucket in self.path(key).take_while(|&bucket| bucket != usize::from(slot.bucket)) {
            self.count_passing(bucket, key.width, -1);
        }
    }

    pub(super) fn extra_bytes(&self) -> usize {
        self.header.passed.len()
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
        let passed = &self.header.passed[bucket / layout(width).words];
        let count = passed.load(Relaxed);
        if count != u8::MAX {
            passed.store(count.wrapping_add_signed(change), Relaxed);
        }
    }

    #[inline(always)]
    fn bucket(&self, start: usize, width: Width) -> &[AtomicU64] {
        &self.words[start..start + layout(width).words]
    }

    /// From the top of the hash; the bottom chooses the shard.
    #[inline(always)]
    fn home(&self, key: Fingerprint) -> usize {
        let top = key.hash >> (u64::BITS - LARGE_WORDS.ilog2());
        top as usize & (self.words.len() - layout(key.width).words)
    }

    /// Steps of 1, 2, 3 buckets and so on, which visit each once and do not pile keys up.
    #[inline(always)]
    fn path(&self, key: Fingerprint) -> impl Iterator<Item = usize> + use<> {
        let (home, len, words) = (self.home(key), self.words.len(), layout(key.width).words);
        (0..len / words).map(move |nth| (home + nth * (nth + 1) / 2 * words) & (len - 1))
    }
}

fn slots_in(bucket: usize, width: Width) -> impl Iterator<Item = Slot> {
    (0..layout(width).ways).map(move |way| Slot { bucket: bucket as u16, way: way as u8 })
}

#[inline(always)]
fn cell_in(bucket: &[AtomicU64], way: usize, key: Fingerprint) -> Cell<'_> {
    let word = &bucket[layout(key.width).ways + way];
    Cell::owned(word, &bucket[way], key.hash).with_rest(rest_in(bucket, way, key))
}

#[inline(always)]
fn rest_in(bucket: &[AtomicU64], way: usize, key: Fingerprint) -> Option<Rest<'_>> {
    let rests = &bucket[2 * layout(key.width).ways..];
    match key.width {
        Width::Narrow => None,
        // Two share a word.
        Width::Digest => {
            let (shift, mask) = (32 * (way % 2), u64::from(u32::MAX));
            Some(Rest { place: &rests[way / 2], mask: mask << shift, bits: key.rest << shift })
        }
        Width::Wide => Some(Rest { place: &rests[way], mask: u64::MAX, bits: key.rest }),
    }
}
