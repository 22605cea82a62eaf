//! The futures that `acquire` and `acquire_owned` return.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::acquire::{Answer, all_on_tokio, at_once, bucket_at_once};
use super::answers::Allowed;
use super::ask::Ask;
use super::budget_ref::BudgetRef;
use super::inner::LimiterInner;
use crate::key::Fingerprint;

/// Made only for a request that must wait.
type Wait = Option<Pin<Box<dyn Future<Output = Answer> + Send + Sync>>>;

/// Not an `async fn`, whose `poll` would stay out of line and carry the whole wait's state.
pub(crate) struct Acquire<'a> {
    budget: BudgetRef<'a>,
    cost: u64,
    max_wait: Duration,
    wait: Wait,
}

impl<'a> Acquire<'a> {
    #[inline(always)]
    pub(crate) fn new(budget: BudgetRef<'a>, cost: u64, max_wait: Duration) -> Self {
        Self { budget, cost, max_wait, wait: None }
    }
}

impl Future for Acquire<'_> {
    type Output = Answer;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Answer> {
        if self.wait.is_none()
            && let Some(answer) = bucket_at_once(self.budget, self.cost)
        {
            return Poll::Ready(answer);
        }
        let poll;
        (poll, self.wait) = poll_slowly(
            self.wait.take(),
            self.budget.cold_copy(),
            self.cost,
            self.max_wait,
            context,
        );
        poll
    }
}

/// The future of [`Limiter::acquire_owned`](crate::Limiter::acquire_owned). It borrows nothing.
#[must_use = "a future does nothing until it is polled"]
pub struct AcquireOwned {
    inner: Arc<LimiterInner>,
    key: Option<Fingerprint>,
    cost: u64,
    wait: Wait,
}

impl AcquireOwned {
    pub(crate) fn new(budget: BudgetRef<'_>, cost: u64) -> Self {
        Self { inner: Arc::clone(budget.inner), key: budget.key, cost, wait: None }
    }
}

impl Future for AcquireOwned {
    type Output = Answer;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Answer> {
        let Self { inner, key, cost, wait } = self.get_mut();
        let (budget, poll);
        budget = BudgetRef { inner, key: *key };
        (poll, *wait) = poll_slowly(wait.take(), budget, *cost, Duration::MAX, context);
        poll
    }
}

impl fmt::Debug for AcquireOwned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AcquireOwned").field("cost", &self.cost).finish_non_exhaustive()
    }
}

/// Takes the wait and gives it back, since lending it would force it out of a register.
#[inline(never)]
fn poll_slowly(
    wait: Wait,
    budget: BudgetRef<'_>,
    cost: u64,
    max_wait: Duration,
    context: &mut Context<'_>,
) -> (Poll<Answer>, Wait) {
    if wait.is_none()
        && let Some(answer) = at_once(budget, cost)
    {
        return (Poll::Ready(answer), None);
    }
    let mut wait = wait.unwrap_or_else(|| {
        let (inner, key) = (Arc::clone(budget.inner), budget.key);
        Box::pin(async move {
            let mut asks = [Ask::new(BudgetRef { inner: &inner, key }, cost)];
            Ok(Allowed(all_on_tokio(&mut asks, max_wait).await?.tightest))
        })
    });
    (wait.as_mut().poll(context), Some(wait))
}
