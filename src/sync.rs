//! The only source of atomics and locks, so that loom checks the code that ships.

#[cfg(test)]
pub(crate) mod counted;
#[cfg(tickgate_loom)]
pub(crate) mod in_order;

#[cfg(tickgate_loom)]
use loom as source;
use once_cell::race::OnceBox;
#[cfg(not(tickgate_loom))]
use std as source;

#[cfg(test)]
pub(crate) use counted::{AtomicU8, AtomicU64, AtomicUsize};
#[cfg(all(tickgate_loom, not(test)))]
pub(crate) use in_order::{AtomicU8, AtomicU64, AtomicUsize};
pub(crate) use source::sync::atomic::{AtomicPtr, fence};
#[cfg(not(any(test, tickgate_loom)))]
pub(crate) use source::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
pub(crate) use source::sync::{Mutex, MutexGuard};
pub(crate) use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
#[cfg(not(tickgate_loom))]
pub(crate) use std::thread;

/// Whether loom is checking this build. Sizes shrink under it, so rare paths become common.
pub(crate) const MODEL: bool = cfg!(tickgate_loom);

/// Ignores poison: a limiter must outlive a panic in one of its callers.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    #[cfg(test)]
    counted::note(|usage| usage.locks += 1);
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// As `lock`, if that needs no wait.
pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    #[cfg(test)]
    counted::note(|usage| usage.tries += 1);
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(std::sync::TryLockError::WouldBlock) => None,
    }
}

/// A value that is only a null pointer until it is first needed.
pub(crate) struct Lazy<T>(OnceBox<T>);

impl<T: Default> Default for Lazy<T> {
    fn default() -> Self {
        // Loom cannot see the cell's own ordering, so in a model it is filled from the start.
        if MODEL { Self::with(T::default()) } else { Self(OnceBox::new()) }
    }
}

impl<T: Default> Lazy<T> {
    pub(crate) fn with(value: T) -> Self {
        Self(OnceBox::with_value(value.into()))
    }

    /// `None` if it has not been needed yet.
    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&T> {
        self.0.get()
    }

    #[inline]
    pub(crate) fn force(&self) -> &T {
        self.0.get_or_init(Box::default)
    }
}

/// Loom's own `unpark` also wakes a thread that waits for a lock, and can lose its token.
#[cfg(tickgate_loom)]
pub(crate) mod thread {
    use std::sync::Arc;

    use loom::sync::Notify;

    loom::thread_local!(static TOKEN: Arc<Notify> = Arc::default());

    pub(crate) struct Thread(Arc<Notify>);

    impl Thread {
        pub(crate) fn unpark(&self) {
            self.0.notify();
        }
    }

    pub(crate) fn current() -> Thread {
        Thread(TOKEN.with(Arc::clone))
    }

    pub(crate) fn park() {
        current().0.wait();
    }
}
