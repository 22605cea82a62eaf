//! Where sliding logs live. A cell holds a log's index, and each log has its own lock.

use std::sync::Arc;

use super::word::LoadedWord;
use crate::algorithm::{Log, LogRule, Op, Outcome};
use crate::clock::Clock;
use crate::raw::Arena;
use crate::sync::{AtomicUsize, Mutex, MutexGuard, Relaxed, lock};
use crate::time::Nanos;

const DEFAULT_MAX_EXTRA_BYTES: usize = 256 << 20;

/// Its atomics are Relaxed throughout: each is a number that publishes nothing else.
pub(super) struct Logs {
    logs: Arena<Mutex<Log>>,
    unused: Mutex<Vec<u64>>,
    /// What the logs hold beyond their first few entries.
    extra_bytes: AtomicUsize,
    pub(super) max_extra_bytes: AtomicUsize,
}

impl Default for Logs {
    fn default() -> Self {
        Self {
            logs: Arena::default(),
            unused: Mutex::default(),
            extra_bytes: AtomicUsize::new(0),
            max_extra_bytes: AtomicUsize::new(DEFAULT_MAX_EXTRA_BYTES),
        }
    }
}

impl Logs {
    pub(super) fn are_in_use(&self) -> bool {
        self.logs.get(0).is_some()
    }

    /// Finds `log` a place, and returns its index.
    pub(super) fn add(&self, log: Log) -> u64 {
        self.recount(0, &log);
        let unused = lock(&self.unused).pop();
        let Some(index) = unused else { return self.logs.push(Arc::new(Mutex::new(log))) as u64 };
        *self.lock(index) = log;
        index
    }

    /// Takes out a log that no cell leads to any more.
    pub(super) fn remove(&self, index: u64) -> Log {
        self.remove_locked(index, self.lock(index))
    }

    pub(super) fn remove_locked(&self, index: u64, mut locked: MutexGuard<'_, Log>) -> Log {
        let log = std::mem::take(&mut *locked);
        self.recount(log.extra_bytes(), &locked);
        drop(locked);
        lock(&self.unused).push(index);
        log
    }

    pub(super) fn lock(&self, index: u64) -> MutexGuard<'_, Log> {
        lock(self.logs.get(index as usize).expect("a locked cell holds the index of a log"))
    }

    /// Runs `op` on the log that a loaded word is the index of. `None` as for `LoadedWord::run`.
    /// The general path gives `not_before`, and then the reading is fresh.
    #[inline(always)]
    pub(super) fn run(
        &self,
        LoadedWord { params, version, rule, cell, value }: LoadedWord<'_, LogRule>,
        op: Op,
        clock: &Clock,
        not_before: Option<Nanos>,
    ) -> Option<Outcome> {
        let mut log = lock(self.logs.get(version.word(value) as usize)?);
        // A log is removed under its lock, after its cell is emptied, so this cannot go stale.
        if cell.load()? != value {
            return None;
        }
        let present = if not_before.is_some() { clock.fresh() } else { clock.now() };
        let now = present.max(not_before.unwrap_or(0));
        if not_before.is_none() && now > params.renew_at() && log.remaining(rule, now) > 0 {
            return None;
        }
        let outcome = self.apply(rule, &mut log, op, (now, present));
        drop(log);
        let is_doubtful = not_before.is_none()
            && outcome.verdict.refusal.is_some()
            && outcome
                .verdict
                .retry_after()
                .is_some_and(|wait| clock.needs_fresh_reading(|lag| wait <= lag));
        (!is_doubtful).then_some(outcome)
    }

    #[inline(always)]
    fn apply(&self, rule: LogRule, log: &mut Log, op: Op, times: (Nanos, Nanos)) -> Outcome {
        let counted = log.extra_bytes();
        // Threads that ask at once can each take the total one log's growth past the most.
        let may_grow = |bytes: usize| {
            self.extra_bytes.load(Relaxed) + bytes <= self.max_extra_bytes.load(Relaxed)
        };
        let outcome = Outcome::of_log(rule, log, op, times, may_grow);
        self.recount(counted, log);
        outcome
    }

    #[inline(always)]
    fn recount(&self, counted: usize, log: &Log) {
        if counted != log.extra_bytes() {
            // The sum wraps, so this is right whichever is larger.
            self.extra_bytes.fetch_add(log.extra_bytes().wrapping_sub(counted), Relaxed);
        }
    }

    pub(super) fn bytes(&self) -> usize {
        let (logs, bytes) = (self.logs.item_count(), self.logs.bytes());
        let unused = lock(&self.unused);
        let in_use = logs.saturating_sub(unused.len());
        size_of::<Self>()
            + bytes
            + unused.capacity() * size_of::<u64>()
            + in_use * Log::FREE_BYTES
            + self.extra_bytes.load(Relaxed)
    }
}
