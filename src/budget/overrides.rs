//! The keys that have a rule of their own.
//!
//! Such a key is in no tier's table, so its checks miss there and come here, and no other tracked
//! key pays for it.

use std::sync::Arc;

use super::params::VersionedParams;
use crate::key::Fingerprint;
use crate::raw::Arena;
use crate::sync::{AtomicU64, Mutex, lock};
use crate::table::{Cell, Table};

#[derive(Default)]
pub(super) struct Overrides {
    /// From keys to indexes in `seats`.
    index: Table,
    seats: Arena<Seat>,
    unused: Mutex<Vec<u64>>,
}

/// One key's rule and word. It changes hands as a slot of a table does.
#[repr(C, align(64))]
struct Seat {
    params: VersionedParams,
    owner: AtomicU64,
}

/// Where a budget is.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub(super) params: &'a VersionedParams,
    pub(super) cell: Cell<'a>,
}

impl<'a> Place<'a> {
    /// The word that is kept beside the parameters, and never changes hands.
    pub(super) fn beside(params: &'a VersionedParams) -> Self {
        Self { params, cell: Cell::plain(&params.word) }
    }
}

impl Overrides {
    /// Takes no lock, and so can miss a key that is being moved. One whose setting is being changed
    /// is found, so that its check waits for the new parameters and does not spin.
    #[inline]
    pub(super) fn find(&self, key: Fingerprint) -> Option<Place<'_>> {
        Some(self.place(self.index.search(key)?.load()?, key)?).filter(|place| place.cell.has_key())
    }

    /// Certain for a caller that holds the key's shard in the first tier.
    pub(super) fn get(&self, key: Fingerprint) -> Option<Place<'_>> {
        self.place(self.index.get(key)?, key)
    }

    #[inline]
    pub(super) fn were_ever_set(&self) -> bool {
        self.seats.get(0).is_some()
    }

    pub(super) fn lacks(&self, key: Fingerprint) -> bool {
        self.index.lacks(key)
    }

    pub(super) fn keys(&self) -> Vec<Fingerprint> {
        let mut keys = Vec::new();
        self.index.for_each_shard(|shard| shard.occupants().for_each(|key, _| keys.push(key)));
        keys
    }

    /// Gives the key a seat, which `occupy` must fill. `new` is for when none is unused.
    pub(super) fn add(
        &self,
        key: Fingerprint,
        new: impl FnOnce() -> VersionedParams,
        occupy: impl FnOnce(Place<'_>),
    ) {
        let unused = lock(&self.unused).pop();
        let index = unused.unwrap_or_else(|| {
            self.seats.push(Arc::new(Seat { params: new(), owner: AtomicU64::new(0) })) as u64
        });
        occupy(self.place(index, key).expect("it is the index of a seat"));
        self.index.put(key, index);
    }

    /// Frees the key's seat, and returns the value that was in it.
    pub(super) fn remove(&self, key: Fingerprint) -> Option<u64> {
        let index = self.index.remove(key)?;
        let cell = self.place(index, key)?.cell;
        let value = cell.take();
        cell.clear_key();
        lock(&self.unused).push(index);
        Some(value)
    }

    pub(super) fn bytes(&self) -> usize {
        let unused = lock(&self.unused).capacity() * size_of::<u64>();
        size_of::<Self>() + unused + self.index.bytes() + self.seats.bytes()
    }

    fn place(&self, index: u64, key: Fingerprint) -> Option<Place<'_>> {
        let Seat { params, owner } = self.seats.get(index as usize)?;
        Some(Place { params, cell: Cell::owned(&params.word, owner, key.hash) })
    }
}
