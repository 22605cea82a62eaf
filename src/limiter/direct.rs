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

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter")
            .field("quota", &self.quota())
            .field("budget", &self.peek())
            .finish()
    }
}
