//! Charges that outlive the call that made them, to be given back or corrected later.

use std::fmt;
use std::sync::Arc;

use super::answers::{Allowed, Denied};
use super::budget_ref::BudgetRef;
use super::inner::LimiterInner;
use crate::algorithm::{Op, Receipt};
use crate::key::Fingerprint;

pub(crate) struct Charge {
    inner: Arc<LimiterInner>,
    key: Option<Fingerprint>,
    pub(crate) receipt: Receipt,
}

impl Charge {
    /// `None` if the receipt is for nothing.
    #[inline]
    pub(crate) fn new(budget: BudgetRef<'_>, receipt: Receipt) -> Option<Self> {
        receipt.changed().then(|| Self::even_if_free(budget, receipt))
    }

    /// For an estimate, which can turn out to cost something even if it was charged nothing.
    pub(crate) fn even_if_free(budget: BudgetRef<'_>, receipt: Receipt) -> Self {
        let receipt = if receipt.changed() { receipt } else { Receipt::default() };
        Self { inner: Arc::clone(budget.inner), key: budget.key, receipt }
    }

    #[inline]
    pub(crate) fn budget(&self) -> BudgetRef<'_> {
        BudgetRef { inner: &self.inner, key: self.key }
    }

    /// Makes `cost` what was charged in all.
    pub(crate) fn settle(&self, cost: u64) {
        let (budget, charged) = (self.budget(), self.receipt.cost);
        if budget.gives_permits() {
            return;
        }
        if charged == 0 {
            // Such an estimate need not have brought the key into this tier.
            budget.charge(cost);
        } else if cost > charged {
            budget.run_soon(Op::Overrun { cost: cost - charged });
        } else if cost < charged {
            budget.credit(Op::Refund { cost: charged - cost, of: Some(self.receipt) });
        }
    }
}

/// An estimate that has been charged, from [`hold`](crate::KeyedLimiter::hold). Dropping it keeps
/// the charge.
///
/// ```
/// use tickgate::{KeyedLimiter, Quota};
///
/// let tokens = KeyedLimiter::<String>::new(Quota::per_day(10_000));
/// let tab = tokens.hold("acme", 800)?;
/// assert_eq!(tokens.peek("acme").remaining(), 9_200);
/// tab.settle(3_000);
/// assert_eq!(tokens.peek("acme").remaining(), 7_000);
/// # Ok::<(), tickgate::Denied>(())
/// ```
#[must_use = "the estimate stands unless the tab is settled"]
pub struct Tab {
    allowed: Allowed,
    charge: Charge,
}

impl Tab {
    pub(crate) fn new(allowed: Allowed, charge: Charge) -> Self {
        Self { allowed, charge }
    }

    pub(super) fn hold(budget: BudgetRef<'_>, estimate: u64) -> Result<Self, Denied> {
        let outcome = budget.run_on_rate(estimate, Op::check(estimate));
        let allowed = budget.answer(outcome.verdict, estimate)?;
        Ok(Self::new(allowed, Charge::even_if_free(budget, outcome.receipt)))
    }

    /// The budget as the estimate left it.
    pub fn allowed(&self) -> Allowed {
        self.allowed
    }

    /// Corrects the estimate to the true `cost`. An overrun is charged even if it does not fit, and
    /// is then a debt. A surplus goes back, less what time has already refilled, and only to the
    /// window that it came from. A key that has changed tier meanwhile stays in its new one, unless
    /// the estimate charged nothing.
    pub fn settle(self, cost: u64) {
        // What shadow mode would have refused is not on the books at all.
        if self.allowed.would_deny().is_none() {
            self.charge.settle(cost);
        }
    }
}

impl fmt::Debug for Tab {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tab").field(&self.allowed).finish()
    }
}
