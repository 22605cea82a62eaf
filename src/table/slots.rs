//! One bucket of slots: its keys' hashes, then their words, then the rest of each key. It is one
//! cache line, or two for 128-bit keys.

use std::hint::select_unpredictable;

use super::cell::{Cell, Rest};
use crate::key::{Fingerprint, Width};
use crate::raw;
use crate::sync::{AtomicU64, MODEL, Relaxed};

/// Runs `$body` with `$width` as a constant, so that the shape of a bucket is one too.
macro_rules! with_constant {
    ($width:ident = $value:expr => $body:expr) => {
        match $value {
            Width::Narrow => {
                let $width = Width::Narrow;
                $body
            }
            Width::Digest => {
                let $width = Width::Digest;
                $body
            }
            Width::Wide => {
                let $width = Width::Wide;
                $body
            }
        }
    };
}
pub(super) use with_constant;

/// The shape of a bucket for one width of key.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) words: usize,
    pub(super) ways: usize,
    /// The most load that a shard takes. With fewer ways, keys leave their home bucket sooner.
    pub(super) max_percent: usize,
}

#[inline(always)]
pub(super) const fn layout(width: Width) -> Layout {
    match width {
        _ if MODEL => Layout { words: 4, ways: 1, max_percent: 50 },
        Width::Narrow => Layout { words: 8, ways: 4, max_percent: 88 },
        Width::Digest => Layout { words: 8, ways: 3, max_percent: 85 },
        Width::Wide => Layout { words: 16, ways: 5, max_percent: 88 },
    }
}

/// A place in a shard.
#[derive(Clone, Copy, Default)]
pub(crate) struct Slot(
    /// The index of the word that holds its key's hash.
    u16,
);

impl Slot {
    #[inline(always)]
    pub(super) fn new(bucket: usize, way: usize) -> Self {
        Self((bucket + way) as u16)
    }

    /// The index of the bucket's first word, and the way within it.
    #[inline(always)]
    pub(super) fn bucket_and_way(self, width: Width) -> (usize, usize) {
        let (index, last) = (usize::from(self.0), layout(width).words - 1);
        (index & !last, index & last)
    }
}

/// Where a key is, and its value. If the slot has only just changed hands, the value is the last
/// key's, which a CAS finds out. A second `load` is certain.
pub(super) struct Found<'a> {
    bucket: &'a [AtomicU64],
    way: usize,
    value: u64,
}

impl<'a> Found<'a> {
    #[inline(always)]
    pub(super) fn cell_and_value(self, key: Fingerprint) -> (Cell<'a>, u64) {
        (cell_in(self.bucket, self.way, key), self.value)
    }
}

#[inline(always)]
pub(super) fn find_in(bucket: &[AtomicU64], key: Fingerprint) -> Option<Found<'_>> {
    if key.width == Width::Wide {
        // Its address would otherwise wait for the first line to arrive.
        raw::prefetch(bucket.last()?);
    }
    // With no branch, since which way matches cannot be predicted. If none of the others does, it is
    // the first or none. Relaxed: only a guess, which `load` checks.
    let mut way = 0;
    #[expect(clippy::needless_range_loop, reason = "an iterator is not always inlined")]
    for other in 1..layout(key.width).ways {
        way = select_unpredictable(bucket[other].load(Relaxed) == key.hash, other, way);
    }
    Some(Found { bucket, way, value: cell_in(bucket, way, key).load()? })
}

#[inline(always)]
pub(super) fn cell_in(bucket: &[AtomicU64], way: usize, key: Fingerprint) -> Cell<'_> {
    let word = &bucket[layout(key.width).ways + way];
    Cell::owned(word, &bucket[way], key.hash).with_rest(rest_in(bucket, way, key))
}

#[inline(always)]
pub(super) fn rest_in(bucket: &[AtomicU64], way: usize, key: Fingerprint) -> Option<Rest<'_>> {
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
