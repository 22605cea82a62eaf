//! The limiters that a `Limit` can be made from, local and shared alike.

use std::any::Any;
use std::sync::Arc;

#[cfg(feature = "redis")]
use crate::redis::{SharedKey, SharedLimiter};
use crate::request::local::Local;
#[cfg(feature = "redis")]
use crate::request::shared::Shared;
use crate::request::store::Store;
use crate::{AsKey, KeyedLimiter, Limiter};

/// A limiter with its type of key forgotten.
#[expect(missing_debug_implementations, reason = "it cannot be named outside the crate")]
pub struct Erased(pub(super) Store);

/// A limiter whose keys are of type `K`: a [`KeyedLimiter<K>`], a `SharedLimiter`, or for `()` a
/// [`Limiter`].
pub trait KeyedBy<K> {
    #[doc(hidden)]
    fn erase(self) -> Erased;
}

/// A limiter that can be checked with a `Q`: a [`KeyedLimiter`] for which it is a
/// [form of the key](AsKey), or a `SharedLimiter` for which it is a `SharedKey`.
pub trait AcceptsKey<Q> {
    /// `find` passes the key of a request's head, if it has one, to its second argument.
    #[doc(hidden)]
    fn erase_with(
        self,
        find: impl Fn(&dyn Any, &mut dyn FnMut(&Q)) + Send + Sync + 'static,
    ) -> Erased;
}

impl KeyedBy<()> for Limiter {
    fn erase(self) -> Erased {
        Erased(Store::Local(Local { inner: self.inner, tiers: None, find_key: None }))
    }
}

impl<K: 'static> KeyedBy<K> for KeyedLimiter<K> {
    fn erase(self) -> Erased {
        Erased(Store::Local(keyed(self)))
    }
}

impl<K: 'static, Q: AsKey<K>> AcceptsKey<Q> for KeyedLimiter<K> {
    fn erase_with(
        self,
        find: impl Fn(&dyn Any, &mut dyn FnMut(&Q)) + Send + Sync + 'static,
    ) -> Erased {
        let mut local = keyed(self);
        local.find_key = Some(Arc::new(move |head, inner| {
            let mut found = None;
            find(head, &mut |key| found = Some(inner.fingerprint(key)));
            found
        }));
        Erased(Store::Local(local))
    }
}

fn keyed<K: 'static>(limiter: KeyedLimiter<K>) -> Local {
    Local { inner: Arc::clone(&limiter.inner), tiers: Some(Arc::new(limiter)), find_key: None }
}

#[cfg(feature = "redis")]
impl<K: SharedKey> KeyedBy<K> for SharedLimiter {
    fn erase(self) -> Erased {
        Erased(Store::Shared(Shared { limiter: self, ask_by_key: None }))
    }
}

#[cfg(feature = "redis")]
impl<Q: SharedKey> AcceptsKey<Q> for SharedLimiter {
    fn erase_with(
        self,
        find: impl Fn(&dyn Any, &mut dyn FnMut(&Q)) + Send + Sync + 'static,
    ) -> Erased {
        Erased(Store::Shared(Shared {
            ask_by_key: Some(Arc::new(move |head, limiter, cost| {
                let mut found = None;
                find(head, &mut |key| found = Some(limiter.ask(key, cost)));
                found
            })),
            limiter: self,
        }))
    }
}
