//! A clock for tests, which wakes its sleepers as it is moved.

use std::collections::BTreeMap;
use std::fmt;
use std::mem;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, SystemTime};

use crate::sync::{Acquire, AtomicU64, Mutex, Release, lock};
use crate::time::{HORIZON, Nanos, nanos};

/// About 200 years, so that a reading and a long wait add up without overflow.
const LAST_READING: Nanos = 13 * HORIZON;

/// A clock that moves only when it is told to. Clones share it.
///
/// ```
/// use std::time::Duration;
/// use tickgate::{Limiter, ManualClock, Quota};
///
/// let clock = ManualClock::new();
/// let limiter = Limiter::builder(Quota::per_hour(1)).clock(clock.clone()).build();
/// assert!(limiter.check().is_ok());
/// assert!(limiter.check().is_err());
/// clock.advance(Duration::from_secs(3600));
/// assert!(limiter.check().is_ok());
/// ```
#[derive(Clone, Default)]
pub struct ManualClock(Arc<Inner>);

#[derive(Default)]
struct Inner {
    /// The Unix time when it reads zero.
    start: Nanos,
    /// How far a test has moved the date apart from the readings. It wraps if that is back.
    #[cfg(test)]
    date_error: std::sync::atomic::AtomicU64,
    /// Written only under the lock on `sleepers`, so that no alarm is set just too late.
    now: AtomicU64,
    sleepers: Mutex<Sleepers>,
}

#[derive(Default)]
struct Sleepers {
    by_time: BTreeMap<(Nanos, u64), Waker>,
    last_id: u64,
}

/// A request to be woken, withdrawn on drop.
pub(crate) struct Alarm {
    clock: ManualClock,
    entry: (Nanos, u64),
}

impl ManualClock {
    /// A clock whose date is the Unix epoch.
    pub fn new() -> Self {
        Self::default()
    }

    /// A clock whose date is `start`, which decides where fixed windows begin and end. A date before
    /// 1970 counts as 1970.
    pub fn at(start: SystemTime) -> Self {
        let since_epoch = start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self(Arc::new(Inner { start: nanos(since_epoch).min(LAST_READING), ..Inner::default() }))
    }

    /// Moves the clock on, and wakes the waiters whose time has come.
    pub fn advance(&self, by: Duration) {
        self.update(|now| now.saturating_add(nanos(by)));
    }

    /// Sets the time since the clock's start, forward or backward. It stops after 200 years.
    pub fn set(&self, to: Duration) {
        self.update(|_| nanos(to));
    }

    pub(super) fn now(&self) -> Nanos {
        // Acquire: pairs with the Release in `update`, as a real clock orders what it times.
        self.0.now.load(Acquire)
    }

    pub(super) fn start(&self) -> Nanos {
        #[cfg(test)]
        return self.0.start.wrapping_add(self.0.date_error.load(Acquire));
        #[cfg(not(test))]
        self.0.start
    }

    /// Moves the date and not the readings, as drift, a step or a suspend does to a real clock.
    #[cfg(test)]
    pub(crate) fn move_date(&self, by: i64) {
        self.0.date_error.fetch_add(by.cast_unsigned(), Release);
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Wakes `waker` once the clock reads `at`.
    pub(crate) fn alarm(&self, at: Nanos, waker: &Waker) -> Alarm {
        let mut sleepers = lock(&self.0.sleepers);
        sleepers.last_id += 1;
        let entry = (at, sleepers.last_id);
        if self.now() < at {
            sleepers.by_time.insert(entry, waker.clone());
        } else {
            drop(sleepers);
            waker.wake_by_ref();
        }
        Alarm { clock: self.clone(), entry }
    }

    fn update(&self, change: impl FnOnce(Nanos) -> Nanos) {
        let mut sleepers = lock(&self.0.sleepers);
        let now = change(self.now()).min(LAST_READING);
        self.0.now.store(now, Release);
        if sleepers.by_time.is_empty() {
            return;
        }
        let later = sleepers.by_time.split_off(&(now, u64::MAX));
        let due = mem::replace(&mut sleepers.by_time, later);
        drop(sleepers);
        due.into_values().for_each(Waker::wake);
    }
}

#[cfg(tickgate_loom)]
loom::thread_local!(static EARLY: std::cell::Cell<Option<Nanos>> = std::cell::Cell::new(None));

#[cfg(tickgate_loom)]
impl ManualClock {
    /// Takes this thread's later quick readings now, as a processor can take an unfenced one.
    pub fn read_early(&self) {
        EARLY.with(|early| early.set(Some(self.now())));
    }

    pub(super) fn quick(&self) -> Nanos {
        EARLY.with(std::cell::Cell::get).unwrap_or_else(|| self.now())
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // Bound to a name, so that the waker is dropped after the lock is released.
        let _waker = lock(&self.clock.0.sleepers).by_time.remove(&self.entry);
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ManualClock({:?})", Duration::from_nanos(self.now()))
    }
}
