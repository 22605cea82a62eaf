use std::fmt;
use std::sync::Arc;

use crate::algorithm::{Op, Receipt};
use crate::key::Fingerprint;
use crate::limiter::BudgetRef;
use crate::limiter::Denied;
use crate::limiter::LimiterInner;

/// One thread's share of a limiter: it takes tokens in batches, and spends them with no atomic and
/// no clock. Dropping it gives back the rest.
///
/// Leases never admit more in total than the limiter granted. But tokens can be spent later than
/// they were taken, so each lease adds its batch to the limiter's bound on any one span. Tokens in
/// one lease are also out of others' reach, and a change of quota does not call them back, even
/// to zero. A [`striped`](crate::Builder::striped) limiter has neither drawback, and needs no `&mut`.
///
/// ```
/// use tickgate::{Limiter, Quota};
///
/// let limiter = Limiter::new(Quota::per_hour(100));
/// let mut lease = limiter.lease(32);
/// lease.check()?;
/// assert_eq!(limiter.peek().remaining(), 68);
/// drop(lease);
/// assert_eq!(limiter.peek().remaining(), 99);
/// # Ok::<(), tickgate::Denied>(())
/// ```
pub struct Lease {
    balance: u64,
    batch: u64,
    /// Of the batch that the balance is from.
    receipt: Receipt,
    inner: Arc<LimiterInner>,
    key: Option<Fingerprint>,
}

impl Lease {
    pub(crate) fn new(budget: BudgetRef<'_>, batch: u64) -> Self {
        Self {
            balance: 0,
            batch,
            receipt: Receipt::default(),
            inner: Arc::clone(budget.inner),
            key: budget.key,
        }
    }

    /// Admits one request.
    ///
    /// # Errors
    ///
    /// If neither the lease nor its limiter has a token.
    #[inline]
    pub fn check(&mut self) -> Result<(), Denied> {
        self.check_n(1)
    }

    /// Admits a request that costs `cost`.
    ///
    /// # Errors
    ///
    /// If the lease and its limiter do not have that much between them.
    #[inline]
    pub fn check_n(&mut self, cost: u64) -> Result<(), Denied> {
        match self.balance.checked_sub(cost) {
            Some(balance) => self.balance = balance,
            None => self.top_up(cost)?,
        }
        Ok(())
    }

    /// Takes a batch, or whatever there is if that covers `cost`, and spends `cost`.
    #[cold]
    fn top_up(&mut self, cost: u64) -> Result<(), Denied> {
        let least = cost - self.balance;
        let op = Op::TakeUpTo { least, most: self.batch };
        let outcome = self.budget().run_on_rate(least, op);
        if self.inner.reporting.answer(outcome.verdict)?.would_deny().is_none() {
            // An unlimited quota charges nothing, so its tokens must not outlast it.
            self.balance = if outcome.changed() { outcome.receipt.cost - least } else { 0 };
            self.receipt = outcome.receipt;
        }
        Ok(())
    }

    fn budget(&self) -> BudgetRef<'_> {
        BudgetRef { inner: &self.inner, key: self.key }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.balance > 0 {
            self.budget().credit(Op::Refund { cost: self.balance, of: Some(self.receipt) });
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("balance", &self.balance)
            .field("batch", &self.batch)
            .finish_non_exhaustive()
    }
}
