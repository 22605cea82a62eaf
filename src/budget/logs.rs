//! Where sliding logs live. A cell holds a log's index, and each log has its own lock.

use std::sync::Arc;

use super::{Meter, Outcome, Reading};
use crate::algorithm::{Figures, Verdict};
use crate::algorithm::{Log, LogRule, Op, Step};
use crate::raw::Arena;
use crate::sync::{AtomicUsize, Mutex, MutexGuard, Relaxed, lock};
use crate::table::Cell;
use crate::time::Nanos;

pub(super) struct Logs {
    logs: Arena<Mutex<Log>>,
    unused: Mutex<Vec<u64>>,
    /// What the logs hold beyond their first few entries. Relaxed: it publishes nothing else.
    extra_bytes: AtomicUsize,
    max_extra_bytes: usize,
}

impl Logs {
    pub(super) fn new(max_extra_bytes: usize) -> Self {
        Self {
            logs: Arena::new(),
            unused: Mutex::default(),
            extra_bytes: AtomicUsize::new(0),
            max_extra_bytes,
        }
    }

    /// Finds `log` a place, and returns its index.
    pub(super) fn add(&self, log: Log) -> u64 {
        let unused = lock(&self.unused).pop();
        match unused.and_then(|index| Some((index, self.logs.get(index as usize)?))) {
            Some((index, place)) => {
                *lock(place) = log;
                index
            }
            None => self.logs.push(Arc::new(Mutex::new(log))) as u64,
        }
    }

    /// Frees a log that no cell leads to any more.
    pub(super) fn free(&self, index: u64, mut log: MutexGuard<'_, Log>) {
        self.extra_bytes.fetch_sub(log.extra_bytes(), Relaxed);
        *log = Log::default();
        drop(log);
        lock(&self.unused).push(index);
    }

    #[inline(always)]
    pub(super) fn lock(&self, index: u64) -> Option<MutexGuard<'_, Log>> {
        self.logs.get(index as usize).map(lock)
    }

    /// Locks the cell's log. `None` if the key has left the cell.
    #[inline(always)]
    pub(super) fn open(&self, cell: Cell<'_>) -> Option<(u64, MutexGuard<'_, Log>)> {
        let index = cell.load()?;
        let log = self.lock(index)?;
        // A log is freed under its lock, after its cell is emptied, so this cannot go stale.
        (cell.load()? == index).then_some((index, log))
    }

    /// `None` if the key has left the cell, or a quick reading is not good enough to refuse on.
    #[inline(always)]
    pub(super) fn run(
        &self,
        meter: &Meter,
        cell: Cell<'_>,
        op: Op,
        reading: Reading,
    ) -> Option<Outcome> {
        let (_, mut log) = self.open(cell)?;
        let now = if reading == Reading::Quick { meter.now() } else { meter.fresh_now() };
        let (Step { receipt, refusal }, figures) = self.apply(meter.rule().0, &mut log, op, now);
        drop(log);
        let (clock, read) = (&meter.clock, meter.reading_at(now));
        match figures.retry_after {
            Some(wait)
                if reading == Reading::Quick && clock.doubts(read, true, |lag| wait <= lag) =>
            {
                return None;
            }
            Some(_) => {}
            None => clock.used(read),
        }
        Some(Outcome { verdict: Verdict::of(figures, refusal), receipt, now })
    }

    /// Drops what has expired under the meter's rule, so that a longer period cannot bring it back.
    pub(super) fn expire(&self, meter: &Meter, index: u64) {
        if let Some(mut log) = self.lock(index) {
            let before = log.extra_bytes();
            log.expire(meter.rule().0, meter.fresh_now());
            self.extra_bytes.fetch_sub(before - log.extra_bytes(), Relaxed);
        }
    }

    #[inline(always)]
    pub(super) fn apply(
        &self,
        rule: LogRule,
        log: &mut Log,
        op: Op,
        now: Nanos,
    ) -> (Step, Figures) {
        let mut counted = log.extra_bytes();
        let may_grow = |bytes: usize| {
            let add =
                |total: usize| Some(total + bytes).filter(|&total| total <= self.max_extra_bytes);
            let granted = self.extra_bytes.fetch_update(Relaxed, Relaxed, add).is_ok();
            counted += if granted { bytes } else { 0 };
            granted
        };
        let step = log.apply(op, rule, now, may_grow);
        if counted != log.extra_bytes() {
            // The log shrank. The sum wraps, so this is right whichever is larger.
            self.extra_bytes.fetch_sub(counted.wrapping_sub(log.extra_bytes()), Relaxed);
        }
        let ahead = if let Op::Look { ahead, .. } = op { ahead } else { 0 };
        let figures = Figures {
            limit: rule.limit,
            remaining: log.remaining(rule, now),
            reset_after: log.full_at(rule).saturating_sub(now),
            retry_after: step
                .refusal
                .and_then(|_| Some(log.ready_at(rule, now, step.receipt.cost, ahead)? - now)),
        };
        (step, figures)
    }

    pub(super) fn bytes(&self) -> usize {
        let (logs, bytes) = (self.logs.item_count(), self.logs.bytes());
        let unused = lock(&self.unused);
        let in_use = logs.saturating_sub(unused.len());
        bytes
            + unused.capacity() * size_of::<u64>()
            + in_use * Log::FREE_BYTES
            + self.extra_bytes.load(Relaxed)
    }
}
