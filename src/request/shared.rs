//! A limit that is kept in Redis, and how its keys are written there.

use std::any::Any;
use std::sync::Arc;

use super::key::RequestKey;
use crate::redis::{KeyEncoder, SharedAsk, SharedKey, SharedLimiter};

#[derive(Clone)]
pub(crate) struct Shared {
    pub(crate) limiter: SharedLimiter,
    /// The user's way to a key of their own type.
    pub(crate) ask_by_key: Option<Arc<AskByKey>>,
}

type AskByKey =
    dyn for<'a> Fn(&dyn Any, &'a SharedLimiter, u64) -> Option<SharedAsk<'a>> + Send + Sync;

impl Shared {
    pub(crate) fn in_tier(&self, tier: Option<&str>) -> &SharedLimiter {
        tier.and_then(|name| self.limiter.tier(name)).unwrap_or(&self.limiter)
    }

    /// `None` unless the user's closure finds a key.
    pub(super) fn own_ask(
        &self,
        tier: Option<&str>,
        head: &dyn Any,
        cost: u64,
    ) -> Option<SharedAsk<'_>> {
        self.ask_by_key.as_ref()?(head, self.in_tier(tier), cost)
    }
}

/// These forms are stored in Redis, so they must not change.
impl SharedKey for RequestKey<'_> {
    fn encode(&self, out: &mut KeyEncoder) {
        match self {
            Self::Everyone | Self::Unknown => {}
            Self::Address(address) => address.encode(out),
            Self::Text(text) => text.encode(out),
            // No text, and no number that a real key holds, starts so.
            Self::Missing(address) => (i128::MIN, address).encode(out),
        }
    }
}
