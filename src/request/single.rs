//! The commonest set of limits: one local rate, by address or for everyone. A plain check decides it.

use std::sync::Arc;

use super::address::Addressing;
use super::key::KeySource;
use super::limit::RequestLimit;
use super::message::Message;
use super::network::Prefixes;
use super::part::Part;
use crate::Key;
use crate::limiter::{BudgetRef, LimiterInner};

pub(super) struct SingleRate {
    inner: Arc<LimiterInner>,
    /// `None` for one budget for everyone.
    by_address: Option<Prefixes>,
}

impl SingleRate {
    /// `None` if a request to this limit may need more than a check.
    pub(super) fn of(limit: &RequestLimit, addressing: &Addressing) -> Option<Self> {
        let by_address = match limit.key {
            KeySource::Everyone => None,
            KeySource::Client => Some(addressing.prefixes),
            KeySource::One(Part::Address(prefixes)) => Some(prefixes),
            _ => return None,
        };
        let is_plain =
            limit.max_wait == 0 && limit.refund_on.is_none() && limit.overrides.is_none();
        let local = limit.store.local().filter(|_| is_plain && !limit.store.gives_permits())?;
        Some(Self { inner: Arc::clone(&local.inner), by_address })
    }

    /// `None` if the server gave no address. Inlined, the address and its key stay in registers.
    #[inline(always)]
    pub(super) fn budget(
        &self,
        message: &impl Message,
        addressing: &Addressing,
    ) -> Option<BudgetRef<'_>> {
        let Some(prefixes) = self.by_address else {
            return Some(BudgetRef { inner: &self.inner, key: None });
        };
        let address = prefixes.group(addressing.client(message.peer()?, message));
        Some(BudgetRef {
            inner: &self.inner,
            key: Some(address.ip().to_fingerprint(self.inner.seeds())),
        })
    }
}
