//! One limit's part in a request that several limits must admit.

use std::fmt;

use super::budget_ref::BudgetRef;
use super::held::Held;
use crate::algorithm::{Outcome, Reason, Receipt, Verdict};
use crate::time::Nanos;

/// One limit's part in [`check_all`](crate::check_all): a limiter, a key if it has keys, and a cost.
/// [`Limiter::ask`](crate::Limiter::ask) makes it.
#[must_use = "an `Ask` does nothing until it is given to `check_all`"]
pub struct Ask<'a> {
    pub(crate) budget: BudgetRef<'a>,
    pub(crate) cost: u64,
    /// The longest that this limit may hold the request, if less than the caller allows for all.
    pub(crate) max_wait: Nanos,
    /// What was charged; for nothing unless the request was admitted.
    pub(crate) receipt: Receipt,
    pub(crate) refused: bool,
    /// Why, if it was refused.
    pub(crate) reason: Reason,
    /// Whether the cost is an estimate, which the caller wants a tab for.
    pub(crate) is_estimate: bool,
}

impl<'a> Ask<'a> {
    #[inline(always)]
    pub(crate) fn new(budget: BudgetRef<'a>, cost: u64) -> Self {
        Self {
            budget,
            cost,
            max_wait: Nanos::MAX,
            receipt: Receipt::default(),
            refused: false,
            reason: Reason::RateExceeded,
            is_estimate: false,
        }
    }

    /// Makes the cost an estimate, to be settled through [`Admitted::tab`](crate::Admitted::tab).
    ///
    /// ```
    /// use tickgate::{KeyedLimiter, Quota, check_all};
    ///
    /// let requests = KeyedLimiter::<String>::new(Quota::per_minute(60));
    /// let tokens = KeyedLimiter::<String>::new(Quota::per_day(10_000));
    /// let mut admitted = check_all([requests.ask("acme", 1), tokens.ask("acme", 800).hold()])?;
    /// admitted.tab(1).unwrap().settle(3_000);
    /// assert_eq!(tokens.peek("acme").remaining(), 7_000);
    /// # Ok::<(), tickgate::Denied>(())
    /// ```
    #[inline(always)]
    pub fn hold(self) -> Self {
        Self { is_estimate: true, ..self }
    }

    #[inline(always)]
    pub(crate) fn is_shadow(&self) -> bool {
        self.budget.inner.reporting.is_shadow()
    }

    /// The permits that were taken for this ask. Call it once.
    #[inline(always)]
    pub(crate) fn held(&self) -> Option<Held> {
        Held::new(self.budget, self.receipt)
    }

    /// Notes the limit's decision, and returns its verdict under its name.
    #[inline(always)]
    pub(crate) fn record(&mut self, outcome: &Outcome) -> Verdict {
        self.refused = outcome.verdict.refusal.is_some();
        self.reason = outcome.verdict.refusal.unwrap_or(self.reason);
        if outcome.changed() {
            self.receipt = outcome.receipt;
        }
        self.budget.inner.reporting.named(outcome.verdict)
    }
}

impl fmt::Debug for Ask<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.budget.inner.reporting.name();
        f.debug_struct("Ask").field("name", &name).field("cost", &self.cost).finish_non_exhaustive()
    }
}
