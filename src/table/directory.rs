//! The shards for one width of key, and which of them a hash belongs to.

use std::sync::Arc;

use super::shard::{Large, Shard, Small};
use crate::raw::{self, Arena};
use crate::sync::{Acquire, AtomicU64, AtomicUsize, Lazy, Mutex, Relaxed, Release, fence, lock};

#[derive(Default)]
pub(super) struct Directory {
    /// Indexed by the low bits of the hash. Empty until `small` is outgrown.
    large: Arena<Large>,
    small: Lazy<Small>,
    growth: Lazy<Growth>,
}

/// What only a directory with large shards needs.
#[derive(Default)]
struct Growth {
    /// How many times keys have begun to move between slots, and how many times they have finished.
    moves_begun: AtomicU64,
    moves_ended: AtomicU64,
    /// No shard merges to less than this depth. Relaxed: a number that publishes nothing else.
    min_depth: AtomicUsize,
    /// The id of each empty shard, and the bytes that it gave back to the system.
    spares: Mutex<Vec<(usize, usize)>>,
}

impl Directory {
    #[inline(always)]
    pub(super) fn shard(&self, hash: u64) -> Option<Shard<'_>> {
        self.with_shard(hash, |shard| shard)
    }

    /// Runs `look` on the shard for `hash`. It is inlined for each size, which is then a constant.
    #[inline(always)]
    pub(super) fn with_shard<'a, T>(
        &'a self,
        hash: u64,
        look: impl FnOnce(Shard<'a>) -> T,
    ) -> Option<T> {
        Some(match self.large.pick(|len| hash as usize & len.wrapping_sub(1)) {
            Some(large) => look(large.shard()),
            None => look(self.small.get()?.shard()),
        })
    }

    #[cold]
    pub(super) fn first_shard(&self) -> Shard<'_> {
        self.small.force().shard()
    }

    /// An empty large shard that no lookup is sent to yet, and its id.
    pub(super) fn new_shard(&self) -> (Shard<'_>, usize) {
        let spare = lock(&self.growth.force().spares).pop();
        let id = spare.map_or_else(|| self.large.keep(Arc::default()), |(id, _)| id);
        (self.large.item(id).shard(), id)
    }

    /// Sends the hashes whose lowest `depth` bits are `pattern` to a shard.
    pub(super) fn point(&self, id: u32, pattern: u32, depth: u8) {
        self.large.point(id as usize, pattern as usize, 1 << depth);
    }

    /// Takes back an empty shard. A slow reader may still look in it, and finds vacant slots.
    pub(super) fn retire(&self, shard: Shard<'_>, id: u32) {
        let given_back = raw::discard_pages(shard.words);
        lock(&self.growth.force().spares).push((id as usize, given_back));
    }

    /// Runs something that moves keys, so that `while_still` can tell.
    pub(super) fn moving(&self, run: impl FnOnce()) {
        let growth = self.growth.force();
        growth.moves_begun.fetch_add(1, Relaxed);
        // Release fence: a reader that sees any of the moves sees the count, past its own fence.
        fence(Release);
        run();
        // Release: shows where the keys are now. Pairs with the Acquire in `while_still`.
        growth.moves_ended.fetch_add(1, Release);
    }

    /// What `look` returns, unless keys were moving meanwhile.
    pub(super) fn while_still<T>(&self, look: impl FnOnce() -> T) -> Option<T> {
        let ended = self.growth.get().map_or(0, |growth| growth.moves_ended.load(Acquire));
        let seen = look();
        fence(Acquire);
        let begun = self.growth.get().map_or(0, |growth| growth.moves_begun.load(Relaxed));
        (begun == ended).then_some(seen)
    }

    pub(super) fn min_depth(&self) -> u8 {
        self.growth.get().map_or(0, |growth| growth.min_depth.load(Relaxed) as u8)
    }

    pub(super) fn set_min_depth(&self, depth: u8) {
        self.growth.get().inspect(|growth| growth.min_depth.store(depth.into(), Relaxed));
    }

    /// Whether it has ever had more shards than it must keep.
    pub(super) fn can_shrink(&self) -> bool {
        self.large.get(1 << self.min_depth()).is_some()
    }

    pub(super) fn bytes(&self) -> usize {
        let small = self.small.get().map_or(0, |_| size_of::<Small>());
        let Some(growth) = self.growth.get() else { return small };
        let spares = lock(&growth.spares);
        let given_back: usize = spares.iter().map(|&(_, bytes)| bytes).sum();
        let own = size_of::<Growth>() + spares.capacity() * size_of::<(usize, usize)>();
        small + own + self.large.bytes() - given_back
    }
}
