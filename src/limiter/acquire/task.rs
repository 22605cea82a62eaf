//! The future that `acquire` returns.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Answer, at_once, on_bucket};
use crate::limiter::Allowed;
use crate::limiter::Ask;
use crate::limiter::BudgetRef;
use crate::wait;

#[inline(always)]
pub(crate) fn on_tokio(
    budget: BudgetRef<'_>,
    cost: u64,
    max_wait: Duration,
) -> impl Future<Output = Answer> {
    Acquire { budget, cost, max_wait, wait: None }
}

/// Not an `async fn`, whose `poll` would stay out of line and carry the whole wait's state.
struct Acquire<'a> {
    budget: BudgetRef<'a>,
    cost: u64,
    max_wait: Duration,
    wait: Wait<'a>,
}

impl Future for Acquire<'_> {
    type Output = Answer;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Answer> {
        if self.wait.is_none()
            && let Some(answer) = on_bucket(self.budget, self.cost)
        {
            return Poll::Ready(answer);
        }
        let poll;
        (poll, self.wait) =
            poll_slowly(self.wait.take(), self.budget.aside(), self.cost, self.max_wait, context);
        poll
    }
}

type Wait<'a> = Option<Pin<Box<dyn Future<Output = Answer> + Send + Sync + 'a>>>;

/// Takes the wait and gives it back, since lending it would force it out of a register.
#[inline(never)]
fn poll_slowly<'a>(
    wait: Wait<'a>,
    budget: BudgetRef<'a>,
    cost: u64,
    max_wait: Duration,
    context: &mut Context<'_>,
) -> (Poll<Answer>, Wait<'a>) {
    if wait.is_none()
        && let Some(answer) = at_once(budget, cost)
    {
        return (Poll::Ready(answer), None);
    }
    let mut wait = wait.unwrap_or_else(|| {
        Box::pin(async move {
            Ok(Allowed(wait::on_tokio(&mut [Ask::new(budget, cost)], max_wait).await?.tightest))
        })
    });
    (wait.as_mut().poll(context), Some(wait))
}
