//! `acquire` on one limit: as cheap as a check when there is no need to wait.

#[cfg(feature = "tokio")]
mod task;

use std::time::Duration;

#[cfg(feature = "tokio")]
pub(crate) use task::on_tokio;

use crate::algorithm::{Bucket, Op};
use crate::budget::Outcome;
use crate::limiter::Ask;
use crate::limiter::BudgetRef;
use crate::limiter::{Allowed, Denied};
use crate::wait;

type Answer = Result<Allowed, Denied>;

#[inline(always)]
pub(crate) fn on_thread(budget: BudgetRef<'_>, cost: u64, max_wait: Duration) -> Answer {
    match on_bucket(budget, cost) {
        Some(answer) => answer,
        None => block(budget.aside(), cost, max_wait),
    }
}

#[inline(never)]
fn block(budget: BudgetRef<'_>, cost: u64, max_wait: Duration) -> Answer {
    at_once(budget, cost).unwrap_or_else(|| {
        Ok(Allowed(wait::on_thread(&mut [Ask::new(budget, cost)], max_wait)?.tightest))
    })
}

#[inline(always)]
fn on_bucket(budget: BudgetRef<'_>, cost: u64) -> Option<Answer> {
    admit(
        budget,
        #[inline(always)]
        || budget.try_run::<Bucket>(Op::check(cost)),
    )
}

fn at_once(budget: BudgetRef<'_>, cost: u64) -> Option<Answer> {
    if budget.gives_permits() {
        return Some(budget.inner.reporting.answer(budget.needs_permit().verdict));
    }
    admit(budget, || Some(budget.run(Op::check(cost))))
}

/// Tries `check`, unless that could pass a waiter. A refusal is not yet the answer.
#[inline(always)]
fn admit(budget: BudgetRef<'_>, check: impl FnOnce() -> Option<Outcome>) -> Option<Answer> {
    let outcome = if budget.inner.queues.is_empty() { check()? } else { return None };
    outcome.verdict.refusal.is_none().then(|| budget.inner.reporting.answer(outcome.verdict))
}
