//! The waiting verbs: as cheap as a check when there is no need to wait, and else left to `wait`.

use std::time::Duration;

use super::admitted::{Admitted, Summary};
use super::answers::{Allowed, Denied};
use super::ask::Ask;
use super::budget_ref::BudgetRef;
use super::layers::{self, Asks};
use crate::algorithm::Outcome;
use crate::algorithm::{Op, Verdict};
use crate::time::{Nanos, nanos};
use crate::wait::{self, Demand};

pub(super) type Answer = Result<Allowed, Denied>;

/// Waits until every limit admits the request, first come, first served at each.
///
/// Dropping the future gives back what it had reserved.
///
/// # Errors
///
/// At once, if a rate would take longer than `max_wait` or a cost can never fit; after `max_wait`,
/// if a permit has not come free.
#[cfg(feature = "tokio")]
pub async fn acquire_all<'a, const N: usize>(
    mut asks: impl Asks<'a, N>,
    max_wait: Duration,
) -> Result<Admitted<N>, Denied> {
    let summary = all_on_tokio(asks.as_mut(), max_wait).await?;
    Ok(Admitted::new(summary, asks.as_mut()))
}

/// Blocks the thread until every limit admits the request, first come, first served at each.
///
/// # Errors
///
/// At once, if a rate would take longer than `max_wait` or a cost can never fit; after `max_wait`,
/// if a permit has not come free.
pub fn acquire_all_blocking<'a, const N: usize>(
    mut asks: impl Asks<'a, N>,
    max_wait: Duration,
) -> Result<Admitted<N>, Denied> {
    let summary = all_on_thread(asks.as_mut(), max_wait)?;
    Ok(Admitted::new(summary, asks.as_mut()))
}

/// Waits for the asks, and leaves in each what was charged for it.
#[cfg(feature = "tokio")]
pub(crate) async fn all_on_tokio(
    asks: &mut [Ask<'_>],
    max_wait: Duration,
) -> Result<Summary, Denied> {
    let max_wait = nanos(max_wait);
    if let Some(summary) = all_at_once(asks, max_wait) {
        return layers::report(asks, Ok(summary));
    }
    let (demands, unqueued) = split(asks, max_wait);
    // Boxed, so that the future of a request that need not wait stays small.
    let outcomes = Box::pin(wait::on_tokio(demands)).await;
    conclude(asks, &outcomes, &unqueued, max_wait)
}

pub(crate) fn all_on_thread(asks: &mut [Ask<'_>], max_wait: Duration) -> Result<Summary, Denied> {
    let max_wait = nanos(max_wait);
    if let Some(summary) = all_at_once(asks, max_wait) {
        return layers::report(asks, Ok(summary));
    }
    let (demands, unqueued) = split(asks, max_wait);
    conclude(asks, &wait::on_thread(demands), &unqueued, max_wait)
}

/// Admits the request if that needs no wait and passes nobody.
#[inline]
fn all_at_once(asks: &mut [Ask<'_>], max_wait: Nanos) -> Option<Summary> {
    let is_behind =
        |ask: &Ask<'_>| ask.cost > 0 && ask.budget.inner.queues.has_waiters(ask.budget.key);
    if asks.iter().any(is_behind) { None } else { layers::decide(asks, max_wait).ok() }
}

/// What must be waited for, and the indices of the asks that delay nothing.
fn split<'a>(asks: &mut [Ask<'a>], max_wait: Nanos) -> (Vec<Demand<'a>>, Vec<usize>) {
    let (mut demands, mut unqueued) = (Vec::new(), Vec::new());
    for (id, ask) in asks.iter_mut().enumerate() {
        ask.refused = false;
        if ask.cost == 0 || ask.is_shadow() {
            unqueued.push(id);
        } else {
            demands.push(ask.budget.demand(id, ask.cost, max_wait.min(ask.max_wait)));
        }
    }
    (demands, unqueued)
}

fn conclude(
    asks: &mut [Ask<'_>],
    outcomes: &[(usize, Outcome)],
    unqueued: &[usize],
    max_wait: Nanos,
) -> Result<Summary, Denied> {
    let (mut summary, mut refusal) = (Summary::EMPTY, None::<Verdict>);
    for (id, outcome) in outcomes {
        let ask = &mut asks[*id];
        let verdict = ask.record(outcome);
        summary.add(verdict, ask.cost, false);
        if ask.refused {
            refusal = Some(layers::longer(refusal, verdict));
        }
    }
    for &id in unqueued.iter().filter(|_| refusal.is_none()) {
        let ask = &mut asks[id];
        let op = Op::Take { cost: ask.cost, max_wait: max_wait.min(ask.max_wait) };
        summary.add(ask.record(&ask.budget.run(op)), ask.cost, ask.is_shadow());
    }
    layers::report(asks, refusal.map_or(Ok(summary), Err))
}

#[inline(always)]
pub(crate) fn on_thread(budget: BudgetRef<'_>, cost: u64, max_wait: Duration) -> Answer {
    match bucket_at_once(budget, cost) {
        Some(answer) => answer,
        None => block(budget.cold_copy(), cost, max_wait),
    }
}

#[inline(never)]
fn block(budget: BudgetRef<'_>, cost: u64, max_wait: Duration) -> Answer {
    at_once(budget, cost).unwrap_or_else(|| {
        Ok(Allowed(all_on_thread(&mut [Ask::new(budget, cost)], max_wait)?.tightest))
    })
}

/// As `at_once`, for the one case that is worth inlining.
#[inline(always)]
pub(super) fn bucket_at_once(budget: BudgetRef<'_>, cost: u64) -> Option<Answer> {
    if !budget.inner.queues.is_empty() {
        return None;
    }
    admitted(budget, cost, budget.inner.budgets.check_inline(budget.key, cost)?)
}

/// The answer, if it needs no wait and passes no waiter.
pub(super) fn at_once(budget: BudgetRef<'_>, cost: u64) -> Option<Answer> {
    if cost > 0 && budget.inner.queues.has_waiters(budget.key) && !budget.gives_permits() {
        return None;
    }
    let outcome = budget.run_on_rate(cost, Op::check(cost));
    if budget.gives_permits() {
        return Some(budget.answer(outcome.verdict, cost));
    }
    admitted(budget, cost, outcome)
}

#[inline(always)]
fn admitted(budget: BudgetRef<'_>, cost: u64, outcome: Outcome) -> Option<Answer> {
    outcome.verdict.refusal.is_none().then(|| budget.answer(outcome.verdict, cost))
}
