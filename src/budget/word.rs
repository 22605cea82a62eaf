//! The CAS loop that runs any op under any rule.
//!
//! A word is loaded first, and the clock is read after it. In the other order, a thread that was
//! descheduled between the two would refuse on an old time.

use std::hint::black_box;

use super::params::{BLOCKED, Version, VersionedParams};
use crate::algorithm::{Op, Outcome, Rule, Step};
use crate::clock::Clock;
use crate::raw::cold;
use crate::table::Cell;
use crate::time::Nanos;

/// Why a quick path did not decide.
#[derive(Clone, Copy)]
#[repr(u64)] // A byte would split a word of the `Result` that it is in, and slow its copies.
pub(crate) enum Miss {
    /// The tier does not seem to track the key.
    Key,
    Other,
}

/// A word, and the rule that was in force when it was loaded.
#[derive(Clone, Copy)]
pub(super) struct LoadedWord<'a, R> {
    pub(super) params: &'a VersionedParams,
    pub(super) version: Version,
    pub(super) rule: R,
    pub(super) cell: Cell<'a>,
    /// As the cell holds it.
    pub(super) value: u64,
}

/// How the time was read, which decides whether a refusal can stand on it.
#[derive(Clone, Copy)]
pub(super) enum Reading<'a> {
    /// From this clock, after the word but unfenced or cached.
    Quick(&'a Clock),
    /// Certainly after the word. Only the general path has one, and it has seen to blocks and upkeep.
    Fresh,
}

impl<R: Rule> LoadedWord<'_, R> {
    /// `None` if nothing was done, and the general path must decide: the key or the rule has
    /// changed, or `now` is not good enough.
    #[inline(always)]
    pub(super) fn run(self, op: Op, now: Nanos, reading: Reading<'_>) -> Option<Outcome> {
        let Self { params, version, rule, cell, value } = self;
        let is_general = matches!(reading, Reading::Fresh);
        // The general path keeps the mark of a block, which anywhere else makes a word look vast.
        let tag = version.tag() ^ if is_general { value & BLOCKED } else { 0 };
        let step = op.apply(&rule, version.tag(), value ^ tag, now);
        if step.refusal.is_some() {
            if !self.refusal_stands(value ^ tag, step.receipt.cost, now, reading) {
                return None;
            }
        } else if R::TIMED && !is_general && now > params.renew_at() {
            cold();
            return None;
        }
        if step.receipt.changed()
            && let Err(newer) = cell.replace(value, step.receipt.after ^ tag)
        {
            cold();
            // Copies, since whatever a call borrows must be in memory, on the plain path too.
            let (loaded, op) = black_box((Self { value: newer?, ..self }, op));
            return Some(Outcome::of(loaded.retry(op, now, tag)?, rule.pack(), now));
        }
        Some(Outcome::of(step, rule.pack(), now))
    }

    /// Runs `op` again after a lost CAS, while this core still has the cache line.
    #[inline(never)]
    fn retry(mut self, op: Op, now: Nanos, tag: u64) -> Option<Step> {
        // An old reading can only make a check admit less. A refund would credit the wrong window.
        let may_retry = !R::TIMED || matches!(op, Op::Take { max_wait: 0, .. });
        loop {
            let word = self.value ^ tag;
            if !may_retry || !self.params.is_current(self.version) || word & BLOCKED != 0 {
                return None;
            }
            let step = op.apply(&self.rule, self.version.tag(), word, now);
            if step.refusal.is_some() || !step.receipt.changed() {
                return None;
            }
            match self.cell.replace(self.value, step.receipt.after ^ tag) {
                Ok(()) => return Some(step),
                Err(newer) => self.value = newer?,
            }
        }
    }

    #[inline(always)]
    fn refusal_stands(self, word: u64, cost: u64, now: Nanos, reading: Reading<'_>) -> bool {
        let is_overdrawn = self.rule.is_overdrawn(word, now);
        let is_doubtful = match reading {
            // The windows may have drifted from the wall clock's.
            Reading::Quick(_) if self.version.follows_wall() && now > self.params.renew_at() => {
                true
            }
            Reading::Quick(_) if word & BLOCKED != 0 => true,
            // Where one request goes at a time, a word from a slightly later reading is of a request
            // that got in first.
            Reading::Quick(clock)
                if !is_overdrawn && self.rule.limit() == 1 && clock.tsc_scale() != 0 =>
            {
                false
            }
            Reading::Quick(clock) => {
                R::TIMED
                    && clock.needs_fresh_reading(
                        #[inline(always)]
                        |lag| self.rule.take(word, now + lag, cost).is_some(),
                    )
            }
            Reading::Fresh => false,
        };
        // A stranger's word reads as a vast debt, and no CAS follows a refusal to find that out.
        !is_doubtful && (!is_overdrawn || self.cell.load() == Some(self.value))
    }
}
