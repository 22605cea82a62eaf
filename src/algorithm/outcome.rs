//! An op's answer and its receipt, together.

use super::any::AnyRule;
use super::log::{Log, LogRule};
use super::op::{Op, Receipt, Step};
use super::rule::{Pack, Packed, Rule};
use super::verdict::{Figures, Verdict};
use crate::time::Nanos;

/// What an op did, for its caller and for whoever may have to undo it.
#[derive(Clone, Copy)]
pub(crate) struct Outcome {
    pub(crate) verdict: Verdict,
    pub(crate) receipt: Receipt,
    pub(crate) now: Nanos,
}

impl Outcome {
    #[inline(always)]
    pub(crate) fn of(Step { receipt, refusal }: Step, rule: Packed, now: Nanos) -> Self {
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

    /// What will remain when the request goes, whether or not the key is blocked.
    pub(crate) fn remaining_when_due(&self) -> u64 {
        let Verdict { rule, word, .. } = self.verdict;
        AnyRule::unpack(rule).map_or(word, |rule| rule.remaining(word, self.receipt.due))
    }

    /// Runs `op` on a log, and works out the answer's figures, since it cannot carry the log.
    #[inline(always)]
    pub(crate) fn of_log(
        rule: LogRule,
        log: &mut Log,
        op: Op,
        (now, present): (Nanos, Nanos),
        may_grow: impl FnOnce(usize) -> bool,
    ) -> Self {
        let Step { receipt, refusal } = log.apply(op, rule, (now, present), may_grow);
        let (remaining, next_expiry) = log.remaining_and_next_expiry(rule, now);
        let retry_at = match (refusal, op) {
            // For an admission, it is when more is available.
            (None, _) => next_expiry,
            (Some(_), Op::Look { ahead, .. }) => log.ready_at(rule, now, receipt.cost, ahead),
            (Some(_), _) => log.ready_at(rule, now, receipt.cost, 0),
        };
        let figures = Figures {
            limit: rule.limit,
            remaining,
            reset_after: log.full_at(rule).saturating_sub(now),
            retry_after: retry_at.map(|at| at - now),
        };
        let word = if receipt.due > now { log.remaining(rule, receipt.due) } else { remaining };
        Self { verdict: Verdict { word, ..Verdict::of(figures, refusal) }, receipt, now }
    }
}
