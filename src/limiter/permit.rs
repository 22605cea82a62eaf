use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use super::controller::Sample;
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
    held: Option<Held>,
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
        Ok(Self { allowed, held: Held::new(budget, outcome.receipt) })
    }

    pub(crate) fn from_admitted(admitted: Admitted<1>) -> Self {
        let allowed = admitted.tightest();
        Self { allowed, held: admitted.into_held() }
    }

    /// The limit as this permit left it.
    pub fn allowed(&self) -> Allowed {
        self.allowed
    }

    /// Reports that the work failed in a way that may mean overload, such as a timeout or a 503.
    /// An [adaptive](crate::Concurrency::adaptive) limit falls while over a tenth of its work fails.
    /// Other limits ignore it.
    pub fn fail(&mut self) {
        self.held.iter_mut().for_each(Held::fail);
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
    /// Only for an adaptive limit.
    sample: Option<Sample>,
}

thread_local! {
    /// The reference that this thread's last permit had, for its next. Counting one up and down
    /// costs as much as the permit itself. Only for a limiter with no keys, which is about 600
    /// bytes to keep alive.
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
        let sample = inner.common.adaptive.is_on().then(|| Sample {
            taken_at: inner.budgets.clock().now(),
            in_flight: receipt.after,
            has_failed: false,
        });
        Some(Self { inner: Some(inner), key: budget.key, count: receipt.cost, sample })
    }

    pub(crate) fn fail(&mut self) {
        if let Some(sample) = &mut self.sample {
            sample.has_failed = true;
        }
    }
}

impl Drop for Held {
    #[inline]
    fn drop(&mut self) {
        let Some(inner) = self.inner.take() else { return };
        if let Some(sample) = self.sample {
            // Before the release, which serves the waiters under the new limit.
            inner.common.adaptive.record(&inner.budgets, sample);
        }
        if self.key.is_some() || MODEL {
            return BudgetRef { inner: &inner, key: self.key }.release(self.count);
        }
        BudgetRef { inner: &inner, key: None }.release(self.count);
        // If the thread is ending, the reference is simply dropped.
        let _ = SPARE.try_with(|spare| spare.set(Some(inner)));
    }
}
