//! The answer to a request that several limits admitted.

use std::{array, fmt};

use super::answers::{Allowed, Denied};
use super::layers::Ask;
use super::permit::Held;
use crate::algorithm::Verdict;

/// A request that every limit admitted. It holds the permits of the concurrency limits among them,
/// so keep it while the work lasts.
///
/// It has room for the permits of `N` limits, and allocates only for more.
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// let pool = tickgate::Limiter::new(tickgate::Concurrency::new(1));
/// tickgate::check_all([pool.ask(1)]).unwrap(); // The permit would be released at once.
/// ```
#[must_use = "permits are released when this is dropped; write `let _ =` if there are none"]
pub struct Admitted<const N: usize = 1> {
    pub(crate) summary: Summary,
    /// `None` if no limit gave any, which is one word to write and to test.
    permits: Option<([Option<Held>; N], Vec<Held>)>,
}

impl<const N: usize> Admitted<N> {
    /// Takes over the permits that were charged for the asks, so call it once.
    #[inline]
    pub(crate) fn new(summary: Summary, asks: &[Ask<'_>]) -> Self {
        let permits = asks.iter().any(|ask| ask.budget.gives_permits()).then(|| {
            let mut held = asks.iter().filter_map(Ask::held).fuse();
            (array::from_fn(|_| held.next()), held.collect())
        });
        Self { summary, permits }
    }

    /// The limit with the fewest repeats of this request left, and of those the one that takes
    /// longest to refill. One in shadow mode counts only if all are.
    #[inline]
    pub fn tightest(&self) -> Allowed {
        Allowed(self.summary.tightest)
    }

    /// The refusal of a limit in [shadow mode](crate::Builder::shadow), if there was one.
    pub fn would_deny(&self) -> Option<Denied> {
        self.summary.shadowed.map(Denied)
    }

    /// Whether any shared limit decided without Redis, which did not answer.
    pub fn is_degraded(&self) -> bool {
        self.summary.is_degraded
    }
}

impl Admitted {
    pub(super) fn into_held(self) -> Option<Held> {
        self.permits.and_then(|([held], _)| held)
    }
}

impl<const N: usize> fmt::Debug for Admitted<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Admitted").field(&self.tightest()).finish()
    }
}

/// The verdicts of the limits that let a request through.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub(crate) tightest: Verdict,
    /// How many more such requests `tightest` has room for; `None` if no limit is enforced.
    pub(crate) remaining: Option<u64>,
    pub(crate) shadowed: Option<Verdict>,
    is_degraded: bool,
}

impl Summary {
    pub(crate) const EMPTY: Self =
        Self { tightest: Verdict::UNLIMITED, remaining: None, shadowed: None, is_degraded: false };

    /// Adds the verdict of a limit that was asked for `cost`.
    #[inline(always)]
    pub(crate) fn add(&mut self, verdict: Verdict, cost: u64, is_shadow: bool) {
        self.is_degraded |= Allowed(verdict).is_degraded();
        if is_shadow {
            if verdict.refusal.is_some() {
                self.shadowed = Some(verdict);
            }
            if self.remaining.is_none() {
                self.tightest = verdict;
            }
        } else {
            let repeats = verdict.remaining().checked_div(cost).unwrap_or(u64::MAX);
            if self.remaining.is_none_or(|least| {
                repeats < least
                    || (repeats == least && verdict.reset_after() > self.tightest.reset_after())
            }) {
                (self.tightest, self.remaining) = (verdict, Some(repeats));
            }
        }
    }
}
