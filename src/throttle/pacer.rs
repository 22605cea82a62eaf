//! Gets tokens for one transfer, a piece at a time, and gives back what a piece did not use.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::algorithm::{Op, Outcome, Reason, Receipt};
use crate::error::ConfigError;
use crate::key::Fingerprint;
use crate::limiter::{BudgetRef, LimiterInner};
use crate::time::{Nanos, SECOND, saturate};
use crate::wait;

/// A transfer waits for the tokens of at most this long, so transfers that share a budget take
/// short turns.
const PIECE_TIME: Nanos = SECOND / 100;
/// A window can end with less than a piece unused, so a piece is at most this part of one.
const PIECES_IN_WINDOW: u64 = 200;
/// A transfer that is no further behind its schedule than this keeps to it.
const CATCH_UP: Nanos = SECOND / 50;
/// How often a transfer asks again while it is refused with no time to wait for.
const RETRY: Duration = Duration::from_millis(100);

pub(super) struct Pacer {
    inner: Arc<LimiterInner>,
    key: Option<Fingerprint>,
    /// It ends in `None` if the piece was refused, and must be sized again.
    wait: Option<Pin<Box<dyn Future<Output = Option<Outcome>> + Send + Sync>>>,
    /// When the last piece from the queue was due. The next is dated from then, since a timer
    /// oversleeps by many pieces at a high rate.
    last_due: Option<Nanos>,
}

impl Pacer {
    pub(super) fn new(budget: BudgetRef<'_>) -> Result<Self, ConfigError> {
        if budget.gives_permits() {
            return Err(ConfigError::new("expected a rate to throttle to, found `Concurrency`"));
        }
        Ok(Self { inner: Arc::clone(budget.inner), key: budget.key, wait: None, last_due: None })
    }

    /// Waits for at least one token and at most `wanted`, and has `transfer` spend them. That
    /// returns how many it used.
    pub(super) fn poll_spend<T>(
        &mut self,
        context: &mut Context<'_>,
        wanted: usize,
        transfer: impl FnOnce(&mut Context<'_>, usize) -> (usize, Poll<T>),
    ) -> Poll<T> {
        if wanted == 0 {
            return transfer(context, 0).1;
        }
        let receipt = ready!(self.poll_piece(context, wanted as u64));
        let (used, poll) = transfer(context, receipt.cost.min(wanted as u64) as usize);
        self.settle(receipt, used as u64);
        poll
    }

    fn poll_piece(&mut self, context: &mut Context<'_>, wanted: u64) -> Poll<Receipt> {
        loop {
            if let Some(wait) = &mut self.wait {
                let granted = ready!(wait.as_mut().poll(context));
                self.wait = None;
                self.last_due = granted.map(|outcome| outcome.receipt.due);
                if let Some(outcome) = granted {
                    self.inner.reporting.count(None);
                    return Poll::Ready(outcome.receipt);
                }
            }
            let budget = self.budget();
            let (cost, now) = size_piece(budget, wanted);
            let since = self.last_due.filter(|&due| now.saturating_sub(due) <= CATCH_UP);
            let is_shadow = self.inner.reporting.is_shadow();
            if is_shadow || (since.is_none() && !self.inner.queues.has_waiters(self.key)) {
                let outcome = budget.run_soon(Op::check(cost));
                if is_shadow || outcome.verdict.refusal.is_none() {
                    self.inner.reporting.count(outcome.verdict.refusal);
                    return Poll::Ready(Receipt { cost, ..outcome.receipt });
                }
            }
            let piece = wait_for(Arc::clone(&self.inner), self.key, cost, since.unwrap_or(now));
            self.wait = Some(Box::pin(piece));
        }
    }

    /// Leaves only `used` of the receipt's cost charged.
    fn settle(&self, receipt: Receipt, used: u64) {
        if used >= receipt.cost || !receipt.changed() {
            return;
        }
        let budget = self.budget();
        // A refund cannot reach into the past, so it would lose the time that is being made up.
        if self.inner.queues.has_waiters(self.key) || !budget.run(Op::Undo(receipt)).changed() {
            budget.credit(Op::Refund { cost: receipt.cost - used, of: Some(receipt) });
        } else if used > 0 {
            budget.run(Op::Serve { cost: used, since: receipt.due });
        }
    }

    fn budget(&self) -> BudgetRef<'_> {
        BudgetRef { inner: &self.inner, key: self.key }
    }
}

/// How many of the `wanted` tokens to ask for, and the time: all that are there, or else a piece.
fn size_piece(budget: BudgetRef<'_>, wanted: u64) -> (u64, Nanos) {
    let Outcome { verdict, now, .. } = budget.run_soon(Op::look(0));
    if wanted <= verdict.remaining().max(1) {
        return (wanted, now);
    }
    let (count, period) = budget.rate();
    let mut piece = saturate(u128::from(count) * u128::from(PIECE_TIME) / u128::from(period));
    if verdict.limit() >= count {
        piece = piece.min(count / PIECES_IN_WINDOW);
    }
    (piece.min(verdict.max_cost()).max(verdict.remaining()).clamp(1, wanted), now)
}

async fn wait_for(
    inner: Arc<LimiterInner>,
    key: Option<Fingerprint>,
    cost: u64,
    since: Nanos,
) -> Option<Outcome> {
    let demand = BudgetRef { inner: &inner, key }.demand(0, cost, Nanos::MAX);
    let (_, outcome) = wait::for_transfer(demand, since).await.pop()?;
    match outcome.verdict.refusal {
        None => return Some(outcome),
        // The burst has shrunk, and a smaller piece may fit.
        Some(Reason::CostTooLarge) if cost > 1 => {}
        Some(_) => tokio::time::sleep(RETRY).await,
    }
    None
}
