use std::fmt;
use std::sync::Arc;

use super::budget_ref::BudgetRef;
use super::builder::Builder;
use super::inner::LimiterInner;
use super::verbs::verbs;
use crate::algorithm::Algorithm;

/// One budget, shared by every clone and thread.
///
/// ```
/// use tickgate::{Limiter, Quota};
///
/// let limiter = Limiter::new(Quota::per_minute(2));
/// assert_eq!(limiter.check()?.remaining(), 1);
/// assert_eq!(limiter.check()?.remaining(), 0);
/// assert!(limiter.check().unwrap_err().retry_after().is_some());
/// # Ok::<(), tickgate::Denied>(())
/// ```
#[derive(Clone)]
pub struct Limiter {
    pub(crate) inner: Arc<LimiterInner>,
}

impl Limiter {
    /// A limiter on the default clock, for a [`Quota`](crate::Quota) or an algorithm.
    ///
    /// # Panics
    ///
    /// As [`Builder::build`].
    #[track_caller]
    pub fn new(algorithm: impl Into<Algorithm>) -> Self {
        Self::builder(algorithm).build()
    }

    /// Starts a limiter that has a clock, a name or other settings of its own.
    pub fn builder(algorithm: impl Into<Algorithm>) -> Builder<Self> {
        Builder::new(algorithm.into(), None, |inner| Self { inner })
    }

    verbs!();

    #[inline(always)]
    fn budget(&self) -> BudgetRef<'_> {
        BudgetRef { inner: &self.inner, key: None }
    }
}

impl Builder<Limiter> {
    /// Keeps a few tokens apart for each thread, so that most checks read no clock and write no
    /// shared cache line. It is for one busy limiter on many threads.
    ///
    /// No token is stranded: a refusal, a change of quota and any verb but a check first call them
    /// all back. But a kept token can be spent late, so a span `t` can hold up to
    /// `burst × 17/16 + rate × t`. An admission's figures are those of its thread's latest batch.
    ///
    /// A batch is at most 0.1 ms of the rate, so a quota under 10,000 a second stays exact. So does
    /// a limiter with a lockout, and any algorithm that does not refill evenly up to its burst.
    ///
    /// ```
    /// use tickgate::{Limiter, ManualClock, Quota};
    ///
    /// let quota = Quota::per_second(1_000_000).with_burst(10_000);
    /// let limiter = Limiter::builder(quota).striped(true).clock(ManualClock::new()).build();
    /// std::thread::scope(|scope| scope.spawn(|| limiter.check()).join().unwrap())?;
    /// assert_eq!((0..20_000).filter(|_| limiter.check().is_ok()).count(), 9_999);
    /// # Ok::<(), tickgate::Denied>(())
    /// ```
    pub fn striped(mut self, is_striped: bool) -> Self {
        self.is_striped = is_striped;
        self
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter")
            .field("quota", &self.quota())
            .field("budget", &self.peek())
            .finish()
    }
}
