//! For the unit tests: counts the locks that a thread takes and the atomics that it writes.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::atomic::{self, Ordering};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Usage {
    pub(crate) locks: usize,
    /// Locks that were tried, with no wait.
    pub(crate) tries: usize,
    pub(crate) writes: usize,
}

thread_local!(static USAGE: Cell<Usage> = Cell::default());

/// What `work` returns, and what it did on this thread.
pub(crate) fn usage_of<T>(work: impl FnOnce() -> T) -> (T, Usage) {
    USAGE.take();
    (work(), USAGE.get())
}

pub(super) fn note(change: impl FnOnce(&mut Usage)) {
    let mut usage = USAGE.get();
    change(&mut usage);
    USAGE.set(usage);
}

/// Wraps an atomic. Every method but `load` is reached through `Deref`, and so counts as a write.
macro_rules! counted {
    ($($name:ident($value:ty)),*) => {$(
        #[derive(Debug, Default)]
        pub(crate) struct $name(atomic::$name);

        impl $name {
            pub(crate) const fn new(value: $value) -> Self {
                Self(atomic::$name::new(value))
            }

            pub(crate) fn load(&self, order: Ordering) -> $value {
                self.0.load(order)
            }
        }

        impl Deref for $name {
            type Target = atomic::$name;

            fn deref(&self) -> &Self::Target {
                note(|usage| usage.writes += 1);
                &self.0
            }
        }
    )*};
}
counted!(AtomicU8(u8), AtomicU64(u64), AtomicUsize(usize));
