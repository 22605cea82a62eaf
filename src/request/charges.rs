//! What an admitted request holds until it ends: permits, and charges that may yet be corrected.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::limiter::{Charge, Held};
#[cfg(feature = "redis")]
use crate::redis::SharedCharge;
use crate::sync::{Mutex, lock};

/// The permits of one request, released on drop. The first takes no allocation.
#[derive(Default)]
pub(crate) struct Permits {
    first: Option<Held>,
    more: Vec<AnyPermit>,
}

enum AnyPermit {
    Local(Held),
    #[cfg(feature = "redis")]
    Shared {
        _kept: Box<SharedCharge>,
    },
}

impl Permits {
    pub(super) fn add(&mut self, held: Held) {
        match self.first {
            None => self.first = Some(held),
            Some(_) => self.more.push(AnyPermit::Local(held)),
        }
    }

    #[cfg(feature = "redis")]
    pub(super) fn add_shared(&mut self, permit: SharedCharge) {
        self.more.push(AnyPermit::Shared { _kept: Box::new(permit) });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none() && self.more.is_empty()
    }

    /// Tells adaptive limits that the work failed.
    pub(crate) fn fail(&mut self) {
        self.first.iter_mut().for_each(Held::fail);
        for permit in &mut self.more {
            match permit {
                AnyPermit::Local(held) => held.fail(),
                #[cfg(feature = "redis")]
                AnyPermit::Shared { .. } => {}
            }
        }
    }

    /// A server error is a failure.
    pub(crate) fn end_with(&mut self, status: u16) {
        if status >= 500 {
            self.fail();
        }
    }
}

/// The statuses on which a limit gives its charge back.
pub(crate) type Statuses = Arc<[RangeInclusive<u16>]>;

/// A charge to one limit, and what may become of it.
pub(super) struct Kept {
    pub(super) charge: AnyCharge,
    pub(super) refund_on: Option<Statuses>,
    pub(super) is_estimate: bool,
}

pub(super) enum AnyCharge {
    Local(Charge),
    /// With the runtime that it was made on, since it may be settled on any thread.
    #[cfg(feature = "redis")]
    Shared(Box<SharedCharge>, tokio::runtime::Handle),
}

/// A request's estimated cost, to be corrected once the true one is known.
///
/// It is a [`Tab`](crate::Tab) for every limit that counts the request's cost. Clones share it, and
/// only the first to settle has any effect. If none does, the estimate stands.
#[derive(Clone)]
pub struct RequestTab(Arc<Mutex<Vec<Kept>>>);

impl RequestTab {
    /// Charges an overrun as debt, or gives a surplus back. A limit that has been refunded for the
    /// response's status is left as it is.
    ///
    /// It does not wait, so it can be called from `Drop`: shared limits are settled by a task.
    pub fn settle(&self, cost: u64) {
        self.settle_those(cost, |kept| kept.is_estimate).send_in_background();
    }

    /// `None` if there are no charges.
    #[inline]
    pub(super) fn of(kept: Vec<Kept>) -> Option<Self> {
        (!kept.is_empty()).then(|| Self(Arc::new(Mutex::new(kept))))
    }

    pub(crate) fn empty() -> Self {
        Self(Arc::default())
    }

    /// Gives back `all` the charges, or those whose limit lists `status`.
    pub(crate) fn refund(&self, status: Option<u16>, all: bool) -> Unsent {
        let lists =
            |(ranges, status): (&Statuses, u16)| ranges.iter().any(|it| it.contains(&status));
        self.settle_those(0, |kept| all || kept.refund_on.as_ref().zip(status).is_some_and(lists))
    }

    fn settle_those(&self, cost: u64, is_due: impl FnMut(&mut Kept) -> bool) -> Unsent {
        // Taken out first, since giving back can wake waiters.
        let due = Vec::from_iter(lock(&self.0).extract_if(.., is_due).map(|kept| kept.charge));
        let is_settled = |charge: &AnyCharge| match charge {
            AnyCharge::Local(charge) => {
                charge.settle(cost);
                true
            }
            #[cfg(feature = "redis")]
            AnyCharge::Shared(..) => false,
        };
        Unsent(
            due.into_iter()
                .filter(|charge| !is_settled(charge))
                .map(|charge| (charge, cost))
                .collect(),
        )
    }
}

impl fmt::Debug for RequestTab {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestTab").finish_non_exhaustive()
    }
}

/// The charges that still need a round trip to Redis, each with its true cost.
#[derive(Default)]
#[must_use]
pub(crate) struct Unsent(
    #[cfg_attr(not(feature = "redis"), expect(dead_code))] Vec<(AnyCharge, u64)>,
);

impl Unsent {
    pub(crate) async fn send(self) {
        #[cfg(feature = "redis")]
        futures_util::future::join_all(self.0.into_iter().filter_map(|due| match due {
            (AnyCharge::Shared(charge, _), cost) => Some(charge.settle(cost)),
            (AnyCharge::Local(_), _) => None,
        }))
        .await;
    }

    pub(crate) fn send_in_background(self) {
        #[cfg(feature = "redis")]
        if let Some((AnyCharge::Shared(_, runtime), _)) = self.0.first() {
            runtime.clone().spawn(self.send());
        }
    }
}
