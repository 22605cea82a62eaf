//! What an admitted request holds until it ends: permits, and charges that may be given back.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::asks::Asks;
use super::limit::RequestLimit;
use crate::limiter::{Charge, Held};
#[cfg(feature = "redis")]
use crate::redis::SharedCharge;

/// The permits of one request, released on drop. The first takes no allocation.
#[derive(Default)]
pub(crate) struct Permits {
    first: Option<Held>,
    more: Vec<Held>,
}

impl Permits {
    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }
}

/// The statuses on which a limit gives its charge back.
pub(crate) type Statuses = Arc<[RangeInclusive<u16>]>;

#[derive(Default)]
pub(crate) struct Charges(Vec<Kept>);

struct Kept {
    charge: AnyCharge,
    refund_on: Option<Statuses>,
}

enum AnyCharge {
    Local(Charge),
    #[cfg(feature = "redis")]
    Shared(Box<SharedCharge>),
}

/// The refunds that still need a round trip to Redis.
#[derive(Default)]
#[must_use]
pub(crate) struct Unsent(#[cfg(feature = "redis")] Vec<SharedCharge>);

impl Asks<'_> {
    /// Call it once, for a request that was admitted.
    #[inline]
    pub(crate) fn take_permits(&mut self) -> Permits {
        let mut permits = Permits::default();
        for ask in self.local.iter().filter(|ask| ask.budget.gives_permits()) {
            match permits.first {
                None => permits.first = ask.held(),
                Some(_) => permits.more.extend(ask.held()),
            }
        }
        permits
    }

    /// The charges of the limits that have `refund_on`, or of `all` limits on a rate.
    #[inline]
    pub(crate) fn take_charges(&mut self, all: bool) -> Charges {
        let is_wanted = |limit: &RequestLimit| all || limit.refund_on.is_some();
        let mut kept = Vec::new();
        let mut keep = |limit: &RequestLimit, charge| {
            kept.push(Kept { charge, refund_on: limit.refund_on.clone() });
        };
        for (limit, ask) in self.each_local() {
            if is_wanted(limit)
                && !ask.budget.gives_permits()
                && let Some(charge) = Charge::new(ask.budget, ask.receipt)
            {
                keep(limit, AnyCharge::Local(charge));
            }
        }
        #[cfg(feature = "redis")]
        for (limit, ask) in self.shared_limits().zip(&mut self.shared) {
            if is_wanted(limit)
                && let Some(charge) = ask.charge()
            {
                keep(limit, AnyCharge::Shared(Box::new(charge)));
            }
        }
        Charges(kept)
    }
}

impl Charges {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives back `all` the charges, or those whose limit lists `status`.
    pub(crate) fn refund(&mut self, status: Option<u16>, all: bool) -> Unsent {
        let is_due = |kept: &mut Kept| {
            let lists =
                |(ranges, status): (&Statuses, u16)| ranges.iter().any(|it| it.contains(&status));
            all || kept.refund_on.as_ref().zip(status).is_some_and(lists)
        };
        #[cfg_attr(not(feature = "redis"), expect(unused_mut))]
        let mut unsent = Unsent::default();
        for kept in self.0.extract_if(.., is_due) {
            match kept.charge {
                AnyCharge::Local(charge) => charge.refund(),
                #[cfg(feature = "redis")]
                AnyCharge::Shared(charge) => unsent.0.push(*charge),
            }
        }
        unsent
    }
}

impl Unsent {
    pub(crate) async fn send(self) {
        #[cfg(feature = "redis")]
        futures_util::future::join_all(self.0.into_iter().map(SharedCharge::refund)).await;
    }

    /// For callers that cannot wait. Outside a runtime, the charges stay as they are.
    pub(crate) fn send_in_background(self) {
        #[cfg(feature = "redis")]
        if !self.0.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(self.send());
        }
    }
}
