//! The one CAS loop.
//!
//! The order is: the version, the word, the clock, and then the rule. A refusal needs a reading that
//! is later than its word, or a thread that was descheduled between the two would refuse falsely.

use super::meter::{Meter, Version};
use crate::algorithm::Verdict;
use crate::algorithm::{Op, Packed, Receipt, Rule, Step};
use crate::raw::cold;
use crate::table::Cell;
use crate::time::Nanos;

/// A cell's value, loaded after `version` was.
#[derive(Clone, Copy)]
pub(crate) struct Sighting<'a> {
    pub(crate) meter: &'a Meter,
    pub(crate) cell: Cell<'a>,
    pub(crate) version: Version,
    pub(crate) value: u64,
}

/// How the time was read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reading {
    /// After the word, but unfenced or cached.
    Quick,
    Fresh,
    /// Before the word.
    Stale,
}

/// What an op did, for its caller and for whoever may have to undo it.
#[derive(Clone, Copy)]
pub(crate) struct Outcome {
    pub(crate) verdict: Verdict,
    pub(crate) receipt: Receipt,
    pub(crate) now: Nanos,
}

impl Sighting<'_> {
    #[inline(always)]
    pub(crate) fn run<R: Rule>(self, op: Op) -> Option<Outcome> {
        let now = if R::TIMED { self.meter.now() } else { 0 };
        self.run_at::<R>(op, now, Reading::Quick)
    }

    /// Whether `cost` fits at `now` for certain.
    #[inline(always)]
    pub(crate) fn fits<R: Rule>(self, cost: u64, now: Nanos) -> bool {
        let (Some(rule), Some(word)) =
            (self.meter.rule_of::<R>(self.version), self.version.untag(self.value))
        else {
            return false;
        };
        rule.take(word, now, cost).is_some()
    }

    /// `None` if nothing was done, and all must be read again: the key or the rule has changed, or
    /// `now` is not good enough to decide on. It makes no call, so that it inlines small.
    #[inline(always)]
    pub(crate) fn run_at<R: Rule>(self, op: Op, now: Nanos, reading: Reading) -> Option<Outcome> {
        self.run_under::<R>(self.meter.packed_if_current(self.version)?, op, now, reading)
    }

    /// As `run_at`, with the rule from a `packed_if_current` that came after this sighting.
    #[inline(always)]
    pub(crate) fn run_under<R: Rule>(
        self,
        packed: Packed,
        op: Op,
        now: Nanos,
        reading: Reading,
    ) -> Option<Outcome> {
        let Self { meter, cell, version, value } = self;
        let rule = R::unpack(packed)?;
        let word = version.untag(value)?;
        let mut step = op.apply(&rule, version.0, word, now);
        if step.refusal.is_some() {
            if !self.refusal_stands(&rule, step.receipt.cost, now, reading) {
                return None;
            }
            // A waiter writes even so, so that whoever next releases a permit sees it.
            if !matches!(op, Op::Serve { .. }) {
                return Some(Outcome::of(step, packed, now));
            }
        } else if !step.receipt.changed() {
            return Some(Outcome::of(step, packed, now));
        }
        while let Err(newer) =
            cell.replace(version.tag(step.receipt.before), version.tag(step.receipt.after))
        {
            cold();
            // An old reading can only make a check admit less, so that one tries again at once,
            // while it has the cache line. A refund would credit the wrong window.
            if (R::TIMED && !matches!(op, Op::Take { max_wait: 0, .. }))
                || !meter.is_current(version)
            {
                return None;
            }
            step = op.apply(&rule, version.0, version.untag(newer?)?, now);
            if !step.receipt.changed() {
                return None;
            }
        }
        if R::TIMED {
            meter.clock.used(meter.reading_at(now));
        }
        Some(Outcome::of(step, packed, now))
    }

    #[inline(always)]
    fn refusal_stands<R: Rule>(self, rule: &R, cost: u64, now: Nanos, reading: Reading) -> bool {
        let word = self.version.tag(self.value);
        let overdrawn = rule.is_overdrawn(word, now);
        // If the key left its slot and came back between the two loads of `Cell::load`, the word is
        // a stranger's and reads as a vast debt. No CAS follows a refusal to find that out.
        if overdrawn && self.cell.load() != Some(self.value) {
            return false;
        }

        match reading {
            _ if !R::TIMED => true,
            Reading::Quick => !self.meter.clock.doubts(
                self.meter.reading_at(now),
                overdrawn,
                #[inline(always)]
                |lag| rule.take(word, now + lag, cost).is_some(),
            ),
            Reading::Fresh => true,
            Reading::Stale => false,
        }
    }
}

impl Outcome {
    #[inline(always)]
    pub(super) fn of(Step { receipt, refusal }: Step, rule: Packed, now: Nanos) -> Self {
        let verdict =
            Verdict { rule, word: receipt.after, now, cost: receipt.cost, refusal, name: "" };
        Self { verdict, receipt, now }
    }

    /// An answer that touched no budget.
    pub(crate) fn untouched(verdict: Verdict, now: Nanos) -> Self {
        Self { verdict, receipt: Receipt { due: now, ..Receipt::default() }, now }
    }

    /// Whether the op changed the budget.
    #[inline(always)]
    pub(crate) fn changed(&self) -> bool {
        self.receipt.changed()
    }
}
