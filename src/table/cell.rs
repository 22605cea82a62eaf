//! One word, and the proof that it still belongs to the key that was looked up.
//!
//! A slot can be given to another key while a thread is between its load and its CAS, and two keys
//! often hold equal values. So a value is stored XORed with its key's secret hash: a stale CAS then
//! succeeds on a stranger's word with a chance of 2^-64.
//!
//! If a key is evicted, replaced, and back in the same slot, all between the two loads of `load`,
//! its reader sees a stranger's word. A CAS finds that out, and so does a second `load`.

use crate::raw::cold;
use crate::sync::{AcqRel, Acquire, AtomicU64, Relaxed, Release};

/// The stored word of a slot that holds no key.
pub(super) const VACANT: u64 = 0;

#[derive(Clone, Copy)]
pub(crate) struct Cell<'a> {
    word: &'a AtomicU64,
    /// Where the slot keeps its key's hash, and what that should be.
    hash: Option<(&'a AtomicU64, u64)>,
    rest: Option<Rest<'a>>,
}

/// The rest of a key: `bits`, in the part of `place` that `mask` covers.
#[derive(Clone, Copy)]
pub(super) struct Rest<'a> {
    pub(super) place: &'a AtomicU64,
    pub(super) mask: u64,
    pub(super) bits: u64,
}

impl<'a> Cell<'a> {
    /// A word that never changes hands.
    #[inline(always)]
    pub(crate) fn plain(word: &'a AtomicU64) -> Self {
        Self { word, hash: None, rest: None }
    }

    /// A word that belongs to the key with this `hash` while `owner` holds that hash.
    #[inline(always)]
    pub(crate) fn owned(word: &'a AtomicU64, owner: &'a AtomicU64, hash: u64) -> Self {
        Self { word, hash: Some((owner, hash)), rest: None }
    }

    #[inline(always)]
    pub(super) fn with_rest(self, rest: Option<Rest<'a>>) -> Self {
        Self { rest, ..self }
    }

    /// Whether the slot is the key's, even if its value has been taken. Ask before the first `load`,
    /// which could otherwise pair the last key's word with this key's name.
    #[inline(always)]
    pub(crate) fn has_key(&self) -> bool {
        // Acquire: as in `has_hash`.
        self.has_hash()
            && self.rest.is_none_or(|rest| (rest.place.load(Acquire) ^ rest.bits) & rest.mask == 0)
    }

    #[inline(always)]
    pub(super) fn has_hash(&self) -> bool {
        // Acquire: pairs with the Release of the key in `occupy` and `clear_key`.
        self.hash.is_none_or(|(place, hash)| place.load(Acquire) == hash)
    }

    /// Whether the slot holds the key and its value.
    #[inline]
    pub(super) fn is_held(&self) -> bool {
        self.has_key() && self.load().is_some()
    }

    /// The value, or `None` if the key has left the slot.
    #[inline(always)]
    pub(crate) fn load(&self) -> Option<u64> {
        // Acquire: pairs with the Release in `store` and in `replace`. If this is a newer key's
        // word, the check that follows sees that key.
        self.open(self.word.load(Acquire))
    }

    /// Replaces the value if it is still `seen`. If not, returns what `load` would.
    #[inline(always)]
    pub(crate) fn replace(&self, seen: u64, new: u64) -> Result<(), Option<u64>> {
        match self.exchange(seen, new) {
            Ok(_) => Ok(()),
            Err(stored) => Err(self.open(stored)),
        }
    }

    /// As `replace`, for a caller that will not try again.
    #[inline(always)]
    pub(crate) fn replace_once(&self, seen: u64, new: u64) -> bool {
        self.exchange(seen, new).inspect_err(|_| cold()).is_ok()
    }

    // The caller of each function below holds the lock that guards the slot.

    /// The value of a key that is known to be in the slot.
    #[inline(always)]
    pub(super) fn load_locked(&self) -> u64 {
        // Acquire: as in `load`.
        self.word.load(Acquire) ^ self.salt()
    }

    /// Gives a vacant slot to the key.
    #[inline(always)]
    pub(crate) fn occupy(&self, value: u64) {
        // Release, both: whoever finds this key sees that the last one's word has gone.
        if let Some(Rest { place, mask, bits }) = self.rest {
            // Relaxed: only the lock's holder writes it.
            place.store(place.load(Relaxed) & !mask | bits & mask, Release);
        }
        if let Some((place, hash)) = self.hash {
            place.store(hash, Release);
        }
        self.store(value);
    }

    /// Takes the value, with every charge that got in first. Checks miss the key until `store`.
    #[inline]
    pub(crate) fn take(&self) -> u64 {
        // AcqRel: as in `replace`, and the slot that the value moves to passes that order on.
        self.word.swap(VACANT, AcqRel) ^ self.salt()
    }

    /// Puts a value in, after `take`.
    #[inline(always)]
    pub(crate) fn store(&self, value: u64) {
        // Release: publishes the key and the version. Pairs with the Acquire in `load`.
        self.word.store(value ^ self.salt(), Release);
    }

    /// As `take`, if the value is still `seen`. A check that loses to this looks the key up again,
    /// and one that wins keeps the key.
    #[inline]
    pub(super) fn take_if(&self, seen: u64) -> bool {
        self.replace_once(seen, VACANT ^ self.salt())
    }

    /// Frees the slot after `take`, so that no lookup is drawn to it.
    #[inline]
    pub(crate) fn clear_key(&self) {
        if let Some((place, _)) = self.hash {
            // Release: whoever finds the key gone sees all that was done to forget it.
            place.store(0, Release);
        }
    }

    #[inline(always)]
    fn exchange(&self, seen: u64, new: u64) -> Result<u64, u64> {
        // AcqRel: whoever loads this word also sees the version that it was made under, and a
        // thread that releases a permit sees the waiter that touched the word before it.
        self.word.compare_exchange(seen ^ self.salt(), new ^ self.salt(), AcqRel, Acquire)
    }

    #[inline(always)]
    fn salt(&self) -> u64 {
        self.hash.map_or(0, |(_, hash)| hash)
    }

    #[inline(always)]
    fn open(&self, stored: u64) -> Option<u64> {
        if self.hash.is_some() && (stored == VACANT || !self.has_key()) {
            cold();
            return None;
        }
        Some(stored ^ self.salt())
    }
}
