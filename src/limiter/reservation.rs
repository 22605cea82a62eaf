use std::fmt;
use std::time::Duration;

use crate::algorithm::Op;
use crate::limiter::{Allowed, Denied};
use crate::limiter::{BudgetRef, Charge};
use crate::time::nanos;

/// A place in the future, already paid for. Wait for [`delay`](Self::delay), then go.
///
/// Dropping it keeps the charge.
///
/// ```
/// use std::time::Duration;
/// use tickgate::{Limiter, ManualClock, Quota};
///
/// let limiter = Limiter::builder(Quota::per_second(10)).clock(ManualClock::new()).build();
/// limiter.check_n(10)?;
/// let slot = limiter.reserve(5, Duration::from_secs(1))?;
/// assert_eq!(slot.delay(), Duration::from_millis(500));
/// assert!(slot.cancel());
/// # Ok::<(), tickgate::Denied>(())
/// ```
#[must_use = "the request must wait for `delay()` before it goes"]
pub struct Reservation {
    allowed: Allowed,
    delay: Duration,
    /// Only if there is a wait, since nothing else can be cancelled.
    charge: Option<Charge>,
}

impl Reservation {
    #[inline]
    pub(crate) fn new(
        budget: BudgetRef<'_>,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Self, Denied> {
        let op = Op::Take { cost, max_wait: nanos(max_wait) };
        let outcome = budget.run_on_rate(cost, op);
        let allowed = budget.answer(outcome.verdict, cost)?;
        let is_shadow = budget.inner.reporting.is_shadow();
        let delay = if is_shadow { 0 } else { outcome.receipt.due - outcome.now };
        let charge = if delay > 0 { Charge::new(budget, outcome.receipt) } else { None };
        Ok(Self { allowed, delay: Duration::from_nanos(delay), charge })
    }

    /// How long to wait, counted from when the reservation was made.
    pub fn delay(&self) -> Duration {
        self.delay
    }

    /// The budget as the reservation left it.
    pub fn allowed(&self) -> Allowed {
        self.allowed
    }

    /// Gives the charge back if it is not yet due and nothing was charged after it, and tells
    /// whether it did. Later reservations were timed behind this one, so with any of those
    /// outstanding a refund would let too many through.
    pub fn cancel(self) -> bool {
        self.charge.is_some_and(|charge| {
            charge.budget().now() < charge.receipt.due && charge.budget().take_back(charge.receipt)
        })
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("delay", &self.delay).finish_non_exhaustive()
    }
}
