use std::fmt;

use super::admitted::Admitted;
use super::answers::{Allowed, Denied};
use super::budget_ref::BudgetRef;
use super::held::Held;
use crate::algorithm::{InFlight, Op, Outcome};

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
