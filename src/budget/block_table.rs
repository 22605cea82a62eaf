//! When each blocked key's block and lockout end. `blocks` says what they do.

use crate::key::{Fingerprint, Width};
use crate::sync::Lazy;
use crate::table::Table;
use crate::time::Nanos;

/// What a direct limiter is filed under.
const NO_KEY: Fingerprint =
    Fingerprint { hash: 0x9e37_79b9_7f4a_7c15, rest: 0, width: Width::Narrow };

/// The reasons for which a key is refused whatever its budget. A time of zero means none.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Block {
    /// From `block_for`. Only a reset lifts it.
    pub(crate) blocked_until: Nanos,
    /// From running out. A refund lifts it too.
    pub(crate) locked_until: Nanos,
}

impl Block {
    pub(crate) fn until(self) -> Nanos {
        self.blocked_until.max(self.locked_until)
    }

    /// The later of each end.
    pub(super) fn merged(self, other: Self) -> Self {
        Self {
            blocked_until: self.blocked_until.max(other.blocked_until),
            locked_until: self.locked_until.max(other.locked_until),
        }
    }
}

/// A key's entries are written under the lock that keeps its word in place.
#[derive(Default)]
pub(super) struct BlockTable {
    blocked_until: Column,
    locked_until: Column,
    /// One for each key that `keep_for_waiters` has closed to checks.
    kept_for_waiters: Column,
}

impl BlockTable {
    pub(super) fn get(&self, key: Option<Fingerprint>) -> Block {
        Block {
            blocked_until: self.blocked_until.get(key),
            locked_until: self.locked_until.get(key),
        }
    }

    pub(super) fn set(&self, key: Option<Fingerprint>, block: Block) {
        self.blocked_until.set(key, block.blocked_until);
        self.locked_until.set(key, block.locked_until);
    }

    pub(super) fn is_kept_for_waiters(&self, key: Option<Fingerprint>) -> bool {
        self.kept_for_waiters.get(key) != 0
    }

    pub(super) fn keep_for_waiters(&self, key: Option<Fingerprint>, is_on: bool) {
        self.kept_for_waiters.set(key, is_on.into());
    }

    /// Ends every lockout by `latest`.
    pub(super) fn cut_lockouts(&self, latest: Nanos) {
        let Some(table) = self.locked_until.0.get() else { return };
        table.for_each_shard(|shard| {
            shard.occupants().for_each(|_, cell| {
                if cell.load().is_some_and(|until| until > latest) {
                    cell.store(latest);
                }
            });
        });
    }

    /// Whether the key has no block and no lockout, for certain. Takes no lock.
    pub(super) fn lacks(&self, key: Fingerprint) -> bool {
        let lacks = |column: &Column| column.0.get().is_none_or(|table| table.lacks(key));
        lacks(&self.blocked_until) && lacks(&self.locked_until)
    }

    pub(super) fn bytes(&self) -> usize {
        let columns = [&self.blocked_until, &self.locked_until, &self.kept_for_waiters];
        let tables = columns.into_iter().filter_map(|column| column.0.get());
        size_of::<Self>() + tables.map(|table| size_of::<Table>() + table.bytes()).sum::<usize>()
    }
}

/// A number for each key. Zero takes no memory.
#[derive(Default)]
struct Column(Lazy<Table>);

impl Column {
    fn get(&self, key: Option<Fingerprint>) -> u64 {
        self.0.get().and_then(|table| table.get(key.unwrap_or(NO_KEY))).unwrap_or(0)
    }

    fn set(&self, key: Option<Fingerprint>, value: u64) {
        let key = key.unwrap_or(NO_KEY);
        if value != 0 {
            self.0.force().put(key, value);
        } else if let Some(table) = self.0.get().filter(|table| !table.lacks(key)) {
            table.remove(key);
        }
    }
}
