//! All of the crate's `unsafe`: three instructions, a system call, and an array that is read without a guard.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use crate::sync::{
    Acquire, AtomicPtr, AtomicU64, AtomicUsize, MODEL, Mutex, Relaxed, Release, lock,
};

/// Starts to bring the cache line at `place` in.
#[inline(always)]
pub(crate) fn prefetch<T>(place: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(ptr::from_ref(place).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = place;
}

/// The unit tests stand a mock in for the counter, and a model has no real time.
pub(crate) const HAS_TICKS: bool = cfg!(target_arch = "x86_64") && !cfg!(test) && !MODEL;

/// The TSC, where it can be read inline. quanta's own reading is never inlined, and a call in the
/// middle of a check pushes its registers out to the stack.
#[inline(always)]
pub(crate) fn ticks() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    if HAS_TICKS {
        // SAFETY: every x86-64 has the instruction, and it touches no memory.
        return Some(unsafe { std::arch::x86_64::_rdtsc() });
    }
    None
}

/// Gives the whole pages within `words` back to the system, and returns how many bytes that is.
/// Their addresses stay valid, and they may read as zeros from now on.
pub(crate) fn discard_pages(words: &[AtomicU64]) -> usize {
    #[cfg(unix)]
    if !MODEL {
        // SAFETY: it reads a constant of the system.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = words.as_ptr().cast::<u8>().cast_mut();
        let skipped = start.align_offset(page);
        let len = size_of_val(words).saturating_sub(skipped) / page * page;
        // SAFETY: the range lies within `words`. They are atomics, so they may change under a
        // shared reference, and zero is as valid as any other value.
        let failed =
            unsafe { libc::madvise(start.wrapping_add(skipped).cast(), len, libc::MADV_DONTNEED) };
        return if failed == 0 { len } else { 0 };
    }
    let _ = words;
    0
}

/// Keeps a later read of the TSC from running ahead of the loads before it.
#[inline]
pub(crate) fn finish_loads() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE2.
    unsafe {
        std::arch::x86_64::_mm_lfence();
    }
}

/// Marks the branch that calls it as rare, so that it stays a branch and stays out of the way. Call
/// it where the test is made: the compiler loses the mark on a branch that only passes a result on.
#[cold]
#[inline]
pub(crate) fn cold() {}

/// A growing array of references whose readers need no lock and no guard, because no item and no
/// outgrown array is freed before the whole is dropped.
pub(crate) struct Arena<T> {
    /// Never more than the number of filled entries behind `entries`, now or later.
    len: AtomicUsize,
    entries: AtomicPtr<AtomicPtr<T>>,
    owned: Mutex<Owned<T>>,
}

struct Owned<T> {
    items: Vec<Arc<T>>,
    /// The last is the one in use. Each is twice the one before, so the rest cost no more than it.
    arrays: Vec<Arc<[AtomicPtr<T>]>>,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self {
            len: AtomicUsize::new(0),
            entries: AtomicPtr::new(ptr::null_mut()),
            owned: Mutex::new(Owned { items: Vec::new(), arrays: Vec::new() }),
        }
    }
}

impl<T> Arena<T> {
    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        self.pick(|_| index)
    }

    /// The entry at the index that `choose` makes of the length.
    #[inline(always)]
    pub(crate) fn pick(&self, choose: impl FnOnce(usize) -> usize) -> Option<&T> {
        // Acquire, all three: each pairs with the Release store of the same place below, and shows
        // in turn an array that is long enough, its filled entries, and the item itself.
        let len = self.len.load(Acquire);
        let index = choose(len);
        if index >= len {
            cold();
            return None;
        }
        // SAFETY: an array with `len` filled entries was published before `len` was, every later
        // array starts as a copy of it, and `owned` keeps them all for as long as `self`.
        let entry = unsafe { &*self.entries.load(Acquire).add(index) };
        // SAFETY: a filled entry points at an item that `owned` keeps for as long as `self`.
        Some(unsafe { entry.load(Acquire).as_ref().unwrap_unchecked() })
    }

    /// Each entry in turn, with those that are added on the way.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..).map_while(|index| self.get(index))
    }

    /// The number of entries.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        // Relaxed: no entry is read on the strength of it.
        self.len.load(Relaxed)
    }

    /// Each item once, oldest first.
    pub(crate) fn shared_items(&self) -> impl Iterator<Item = Arc<T>> {
        (0..).map_while(|id| lock(&self.owned).items.get(id).cloned())
    }

    /// Keeps `item`, with a new entry for it at the end, and returns the entry's index.
    pub(crate) fn push(&self, item: Arc<T>) -> usize {
        let mut owned = lock(&self.owned);
        let (index, address) = (self.len(), Arc::as_ptr(&item).cast_mut());
        owned.items.push(item);
        self.array(&mut owned, index + 1)[index].store(address, Release);
        self.len.store(index + 1, Release);
        index
    }

    /// Keeps `item` with no entry for it yet, and returns its id. Ids count from zero.
    pub(crate) fn keep(&self, item: Arc<T>) -> usize {
        let mut owned = lock(&self.owned);
        owned.items.push(item);
        owned.items.len() - 1
    }

    pub(crate) fn item(&self, id: usize) -> &T {
        // SAFETY: `owned` keeps the item, at this address, for as long as `self`.
        unsafe { &*Arc::as_ptr(&lock(&self.owned).items[id]) }
    }

    /// Points every `stride`th entry from `first` at an item. An array shorter than `stride` is
    /// first doubled by repeating it, as extendible hashing needs.
    pub(crate) fn point(&self, id: usize, first: usize, stride: usize) {
        let mut owned = lock(&self.owned);
        let address = Arc::as_ptr(&owned.items[id]).cast_mut();
        let old_len = self.len();
        let len = if old_len < stride { (old_len * 2).max(1) } else { old_len };
        let array = self.array(&mut owned, len);
        for index in old_len..len {
            let repeated =
                if old_len == 0 { address } else { array[index - old_len].load(Relaxed) };
            array[index].store(repeated, Release);
        }
        for index in (first..len).step_by(stride) {
            array[index].store(address, Release);
        }
        self.len.store(len, Release);
    }

    pub(crate) fn item_count(&self) -> usize {
        lock(&self.owned).items.len()
    }

    /// The heap in use, apart from what the items themselves allocate.
    pub(crate) fn bytes(&self) -> usize {
        let owned = lock(&self.owned);
        let entries: usize = owned.arrays.iter().map(|array| array.len()).sum();
        let arc_header = align_of::<T>().max(2 * size_of::<usize>());
        owned.items.len() * (arc_header + size_of::<T>())
            + (entries + owned.items.capacity()) * size_of::<usize>()
    }

    /// The array in use, replaced by a larger copy if it cannot hold `len` entries.
    fn array<'a>(&self, owned: &'a mut Owned<T>, len: usize) -> &'a [AtomicPtr<T>] {
        let old = owned.arrays.last().map_or(&[][..], |array| array);
        if old.len() < len {
            let copy =
                |index| old.get(index).map_or(ptr::null_mut(), |e: &AtomicPtr<T>| e.load(Relaxed));
            let larger: Arc<[_]> =
                (0..len.next_power_of_two()).map(copy).map(AtomicPtr::new).collect();
            let address = Arc::as_ptr(&larger).cast::<AtomicPtr<T>>().cast_mut();
            owned.arrays.push(larger);
            self.entries.store(address, Release);
        }
        owned.arrays.last().map_or(&[], |array| array)
    }
}
