//! For the models: atomics whose loads can be made to return only the latest value. Loom otherwise
//! tries every mix of old values, which is too many where a thread reads much that another wrote.

use std::cell::Cell;
use std::ops::Deref;

use loom::sync::atomic::{self, Ordering};

// Loom runs all of a model's threads on one thread of the system.
thread_local!(static IS_IN_ORDER: Cell<bool> = const { Cell::new(false) });

/// Chooses whether loads return only the latest value, in the models that this thread runs.
pub fn load_in_order(is_on: bool) {
    IS_IN_ORDER.set(is_on);
}

macro_rules! in_order {
    ($($name:ident($value:ty)),*) => {$(
        #[derive(Debug, Default)]
        pub(crate) struct $name(atomic::$name);

        impl $name {
            pub(crate) fn new(value: $value) -> Self {
                Self(atomic::$name::new(value))
            }

            pub(crate) fn load(&self, order: Ordering) -> $value {
                if IS_IN_ORDER.get() { self.0.fetch_add(0, order) } else { self.0.load(order) }
            }

            /// Loom does not order a plain store after the loads above, which write.
            pub(crate) fn store(&self, value: $value, order: Ordering) {
                if IS_IN_ORDER.get() {
                    self.0.swap(value, order);
                } else {
                    self.0.store(value, order);
                }
            }
        }

        impl Deref for $name {
            type Target = atomic::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    )*};
}
in_order!(AtomicU8(u8), AtomicU64(u64), AtomicUsize(usize));
