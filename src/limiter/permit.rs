use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use crate::Admitted;
use crate::algorithm::Outcome;
use crate::algorithm::{InFlight, Op, Receipt};
use crate::key::Fingerprint;
use crate::limiter::BudgetRef;
use crate::limiter::LimiterInner;
use crate::limiter::{Allowed, Denied};
use crate::sync::MODEL;

/// A share of a [`Concurrency`](crate::Concurrency) limit, released on drop, in a panic too.
///
/// From a limit on a rate it is an ordinary charge, and dropping it does nothing. So code that
/// takes permits works with whichever algorithm it is configured with.
#[must_use = "a permit is released when it is dropped"]
pub struct Permit {
    allowed: Allowed,
    _held: Option<Held>,
}

impl Permit {
    #[inline(always)]
    pub(crate) fn try_new(budget: BudgetRef<'_>, cost: u64) -> Result<Self, Denied> {
        match budget.try_run::<InFlight>(Op::check(cost)) {
            Some(outcome) if outcome.changed() || budget.inner.queues.is_empty() => {
                Self::from_outcome(budget, cost, outcome)
            }
            _ => Self::try_slowly(budget.cold_copy(), cost),
        }
    }

    #[inline(never)]
    fn try_slowly(budget: BudgetRef<'_>, cost: u64) -> Result<Self, Denied> {
        Self::from_outcome(budget, cost, budget.run_or_reclaim(Op::check(cost)))
    }

    #[inline(always)]
    fn from_outcome(budget: BudgetRef<'_>, cost: u64, outcome: Outcome) -> Result<Self, Denied> {
        let allowed = budget.answer(outcome.verdict, cost)?;
        Ok(Self { allowed, _held: Held::new(budget, outcome.receipt) })
    }

    pub(crate) fn from_admitted(admitted: Admitted<1>) -> Self {
        let allowed = admitted.tightest();
        Self { allowed, _held: admitted.into_held() }
    }

    /// The limit as this permit left it.
    pub fn allowed(&self) -> Allowed {
        self.allowed
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Permit").field(&self.allowed).finish()
    }
}

/// Permits that go back on drop.
pub(crate) struct Held {
    /// `None` only during the drop.
    inner: Option<Arc<LimiterInner>>,
    key: Option<Fingerprint>,
    count: u64,
}

thread_local! {
    /// The reference that this thread's last permit had, for its next. Counting one up and down
    /// costs as much as the permit itself. Only for a limiter with no keys, which is about a
    /// kilobyte to keep alive.
    static SPARE: Cell<Option<Arc<LimiterInner>>> = const { Cell::new(None) };
}

impl Held {
    /// `None` unless the receipt is for permits.
    #[inline(always)]
    pub(crate) fn new(budget: BudgetRef<'_>, receipt: Receipt) -> Option<Self> {
        if !budget.gives_permits() || !receipt.changed() {
            return None;
        }
        let spare =
            if budget.key.is_none() { SPARE.try_with(Cell::take).ok().flatten() } else { None };
        let inner = match spare {
            Some(spare) if Arc::ptr_eq(&spare, budget.inner) => spare,
            _ => Arc::clone(budget.inner),
        };
        Some(Self { inner: Some(inner), key: budget.key, count: receipt.cost })
    }
}

impl Drop for Held {
    #[inline]
    fn drop(&mut self) {
        let Some(inner) = self.inner.take() else { return };
        if self.key.is_some() || MODEL {
            return BudgetRef { inner: &inner, key: self.key }.release(self.count);
        }
        BudgetRef { inner: &inner, key: None }.release(self.count);
        // If the thread is ending, the reference is simply dropped.
        let _ = SPARE.try_with(|spare| spare.set(Some(inner)));
    }
}
