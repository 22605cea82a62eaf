//! A reservation on a named limit, local or shared.

use std::time::Duration;

use super::NamedLimit;
use crate::request::{RequestKey, either};
use crate::rules::CheckError;
use crate::{Allowed, Reservation};

/// A place in the future, already paid for. Wait for [`delay`](Self::delay), then go.
///
/// Dropping it keeps the charge.
#[derive(Debug)]
#[must_use = "the request must wait for `delay()` before it goes"]
pub struct NamedReservation(Kept);

#[derive(Debug)]
enum Kept {
    Local(Reservation),
    #[cfg(feature = "redis")]
    Shared(crate::redis::SharedReservation),
}

impl NamedLimit {
    /// Charges `cost` for the first moment at which it fits, and tells how far off that is.
    pub async fn reserve(
        &self,
        key: impl Into<RequestKey<'_>>,
        cost: u64,
        max_wait: Duration,
    ) -> Result<NamedReservation, CheckError> {
        let found = self.find(key)?;
        let (limit, tier, key) = self.open(&found);
        Ok(NamedReservation(either!(
            &limit.store,
            local => Kept::Local(Reservation::new(local.budget(tier, key), cost, max_wait)?),
            shared => Kept::Shared(shared.in_tier(tier).reserve(key, cost, max_wait).await?),
        )))
    }
}

impl NamedReservation {
    /// How long to wait, counted from when the reservation was made.
    pub fn delay(&self) -> Duration {
        match &self.0 {
            Kept::Local(local) => local.delay(),
            #[cfg(feature = "redis")]
            Kept::Shared(shared) => shared.delay(),
        }
    }

    /// The budget as the reservation left it.
    pub fn allowed(&self) -> Allowed {
        match &self.0 {
            Kept::Local(local) => local.allowed(),
            #[cfg(feature = "redis")]
            Kept::Shared(shared) => shared.allowed(),
        }
    }

    /// As [`Reservation::cancel`].
    pub async fn cancel(self) -> bool {
        match self.0 {
            Kept::Local(local) => local.cancel(),
            #[cfg(feature = "redis")]
            Kept::Shared(shared) => shared.cancel().await,
        }
    }
}
