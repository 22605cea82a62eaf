use std::fmt;

use crate::limiter::Summary;
use crate::request::{Asks, Permits, RequestTab};
use crate::{Allowed, Denied};

/// A request that the rules admitted. Keep it while the work lasts: it holds the permits of the
/// resource's concurrency limits, and a reload can add one.
#[must_use = "permits are released when the pass is dropped"]
pub struct Pass {
    summary: Summary,
    permits: Permits,
    charges: Option<RequestTab>,
}

impl Pass {
    #[inline]
    pub(super) fn new(summary: Summary, asks: &mut Asks<'_>) -> Self {
        let (permits, charges) = asks.keep(false);
        Self { summary, permits, charges }
    }

    /// The tab of a request whose cost was an [estimate](super::Caller::estimate). For any other,
    /// settling it does nothing.
    pub fn tab(&self) -> RequestTab {
        self.charges.clone().unwrap_or_else(RequestTab::empty)
    }

    /// Ends the request with its response's status. Each limit whose `refund_on` lists that gives
    /// its charge back, a shared one by way of a task. To an adaptive limit, 5xx is a failure.
    pub fn finish(mut self, status: u16) {
        self.permits.end_with(status);
        self.charges.inspect(|charges| charges.refund(Some(status), false).send_in_background());
    }

    /// The limit that has room for the fewest more such requests. One in shadow mode counts only if all are.
    pub fn tightest(&self) -> Allowed {
        Allowed(self.summary.tightest)
    }

    /// The refusal of a limit in shadow mode, if there was one.
    pub fn would_deny(&self) -> Option<Denied> {
        self.summary.shadowed.map(Denied)
    }
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pass").field(&self.tightest()).finish()
    }
}
