//! A copy of the time in memory, kept up by a thread and by the checks that notice it is stale.

use std::cell::Cell;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::tsc::Tsc;
use crate::sync::{AtomicU64, Relaxed};
use crate::time::Nanos;

const TICK: Nanos = 1_000_000;
/// The thread oversleeps a little. A copy older than this means that it is not running.
const OVERDUE: Nanos = 2 * TICK;
/// Past `OVERDUE`, so that steady traffic repairs a stale copy before it is refused for it.
pub(super) const MAX_LAG: Nanos = 4 * TICK;

#[repr(align(128))] // Apart from the reference counts.
pub(super) struct Cached {
    /// Relaxed throughout: an old time is safe, and nothing else is published through it.
    now: AtomicU64,
    real: &'static Tsc,
}

impl Cached {
    pub(super) fn start(real: &'static Tsc) -> std::io::Result<Arc<Self>> {
        let cached = Arc::new(Self::stopped(real));
        let weak = Arc::downgrade(&cached);
        let keep_up = move || {
            while weak.upgrade().map(|cached| cached.refresh(0)).is_some() {
                thread::sleep(Duration::from_nanos(TICK));
            }
        };
        let ticker = thread::Builder::new().name("tickgate-clock".into());
        ticker.spawn(keep_up).map(|_| cached)
    }

    fn stopped(real: &'static Tsc) -> Self {
        Self { now: AtomicU64::new(real.now()), real }
    }

    #[inline(always)]
    pub(super) fn now(&self) -> Nanos {
        self.now.load(Relaxed)
    }

    pub(super) fn fresh(&self) -> Nanos {
        self.refresh(OVERDUE)
    }

    /// Reads the real clock, and replaces a copy that is older than `age`.
    fn refresh(&self, age: Nanos) -> Nanos {
        let now = self.real.fresh();
        if now > self.now() + age {
            self.advance_to(now);
        }
        now
    }

    /// `reading` is from the real clock.
    pub(super) fn advance_to(&self, reading: Nanos) {
        self.real.mark(reading);
        self.now.fetch_max(reading, Relaxed);
    }
}

/// Counts a refusal on this thread, and tells if it is the one in 256 that must read the real clock.
#[inline(always)]
pub(super) fn is_audit_due() -> bool {
    thread_local!(static REFUSALS: Cell<u8> = const { Cell::new(0) });
    let count = |refusals: &Cell<u8>| refusals.replace(refusals.get().wrapping_add(1));
    // Unlike the other ways to a thread's local, `try_with` is always inlined.
    REFUSALS.try_with(count) == Ok(u8::MAX)
}
