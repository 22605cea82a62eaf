//! Takes from a request's asks what must outlive the decision.

use super::asks::Asks;
use super::charges::{AnyCharge, Kept, Permits, RequestTab};
use super::limit::RequestLimit;
use crate::limiter::Charge;

impl Asks<'_> {
    /// The permits, and the charges that may be settled or refunded. Any limit's may be refunded if
    /// `refunds_all`. Call it once, for a request that was admitted.
    #[inline]
    pub(crate) fn keep(&mut self, refunds_all: bool) -> (Permits, Option<RequestTab>) {
        if self.asked & self.set.lasting == 0 && !refunds_all && !self.is_estimate {
            return (Permits::default(), None);
        }
        self.keep_some(refunds_all)
    }

    fn keep_some(&mut self, refunds_all: bool) -> (Permits, Option<RequestTab>) {
        let (mut permits, mut kept, is_estimate) =
            (Permits::default(), Vec::new(), self.is_estimate);
        let mut keep = |limit: &RequestLimit, charge| {
            let (is_estimate, refund_on) =
                (is_estimate && !limit.ignores_cost, limit.refund_on.clone());
            if refunds_all || is_estimate || refund_on.is_some() {
                kept.push(Kept { charge, refund_on, is_estimate });
            }
        };
        // What shadow mode would have refused is not on the books at all.
        for (limit, ask) in self.each_local().filter(|(_, ask)| !ask.refused) {
            if ask.budget.gives_permits() {
                ask.held().into_iter().for_each(|held| permits.add(held));
            } else {
                keep(limit, AnyCharge::Local(Charge::even_if_free(ask.budget, ask.receipt)));
            }
        }
        #[cfg(feature = "redis")]
        for (limit, ask) in self.shared_limits().zip(&mut self.shared) {
            match ask.charge() {
                Some(permit) if permit.is_permit() => permits.add_shared(permit),
                Some(charge) => keep(
                    limit,
                    AnyCharge::Shared(Box::new(charge), tokio::runtime::Handle::current()),
                ),
                None => {}
            }
        }
        (permits, RequestTab::of(kept))
    }
}
