//! The answer to a request that several limits admitted.

use std::{array, fmt};

use super::answers::{Allowed, Denied};
use super::ask::Ask;
use super::charge::{Charge, Tab};
use super::held::Held;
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
    /// `None` if there is nothing to keep, which is one word to write and to test.
    kept: Option<Kept<N>>,
}

/// What lasts after the decision.
struct Kept<const N: usize> {
    permits: [Option<Held>; N],
    more_permits: Vec<Held>,
    /// Each with the index of its ask.
    tabs: Vec<(usize, Tab)>,
    #[cfg(feature = "redis")]
    shared: Option<Box<dyn SharedPart>>,
}

impl<const N: usize> Admitted<N> {
    /// Takes over the permits that were charged for the asks, so call it once.
    #[inline]
    pub(crate) fn new(summary: Summary, asks: &[Ask<'_>]) -> Self {
        let kept =
            asks.iter().any(|ask| ask.budget.gives_permits() || ask.is_estimate).then(|| {
                let mut held = asks.iter().filter_map(Ask::held).fuse();
                let estimates = asks.iter().enumerate().filter(|(_, ask)| ask.is_estimate);
                let tabs = estimates.map(|(nth, ask)| {
                    let refusal = ask.refused.then_some(ask.reason);
                    let allowed = Allowed(Verdict { refusal, ..ask.budget.peek().0 });
                    (nth, Tab::new(allowed, Charge::even_if_free(ask.budget, ask.receipt)))
                });
                Kept {
                    permits: array::from_fn(|_| held.next()),
                    more_permits: held.collect(),
                    tabs: tabs.collect(),
                    #[cfg(feature = "redis")]
                    shared: None,
                }
            });
        Self { summary, kept }
    }

    /// Takes the tab of the `nth` ask, counted from zero. `None` unless that ask was marked with
    /// [`hold`](Ask::hold), or if its tab has been taken.
    pub fn tab(&mut self, nth: usize) -> Option<Tab> {
        let tabs = &mut self.kept.as_mut()?.tabs;
        Some(tabs.swap_remove(tabs.iter().position(|&(ask, _)| ask == nth)?).1)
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

    /// As [`Permit::fail`](crate::Permit::fail), for each permit that this holds.
    pub fn fail(&mut self) {
        if let Some(Kept { permits, more_permits, .. }) = &mut self.kept {
            permits.iter_mut().flatten().chain(more_permits).for_each(Held::fail);
        }
    }

    /// Whether any shared limit decided without Redis, which did not answer.
    pub fn is_degraded(&self) -> bool {
        self.summary.is_degraded
    }
}

/// The permits and tabs of shared limits, whose types this folder does not know.
#[cfg(feature = "redis")]
pub(crate) trait SharedPart:
    std::any::Any + Send + Sync + std::panic::UnwindSafe + std::panic::RefUnwindSafe
{
}

impl Admitted {
    #[cfg(feature = "redis")]
    pub(crate) fn shared_part(&mut self) -> &mut Option<Box<dyn SharedPart>> {
        let empty =
            || Kept { permits: [None], more_permits: Vec::new(), tabs: Vec::new(), shared: None };
        &mut self.kept.get_or_insert_with(empty).shared
    }

    pub(super) fn into_held(self) -> Option<Held> {
        self.kept.and_then(|Kept { permits: [held], .. }| held)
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
            self.add_enforced(verdict, verdict.remaining(), cost);
        }
    }

    #[inline(always)]
    pub(super) fn add_enforced(&mut self, verdict: Verdict, remaining: u64, cost: u64) {
        // A division takes as long as a whole check.
        let repeats =
            if cost == 1 { remaining } else { remaining.checked_div(cost).unwrap_or(u64::MAX) };
        let is_tighter = match self.remaining {
            Some(least) if repeats == least => {
                crate::raw::cold();
                verdict.reset_after() > self.tightest.reset_after()
            }
            Some(least) => repeats < least,
            None => true,
        };
        if is_tighter {
            (self.tightest, self.remaining) = (verdict, Some(repeats));
        }
    }
}
