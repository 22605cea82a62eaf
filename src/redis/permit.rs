//! Permits of a shared concurrency limit, which Redis forgets unless they are renewed.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;

use super::call::Call;
use super::limit::Limit;
use super::script::{PermitId, Verb};
use super::view::Subject;
use crate::Allowed;

/// How soon Redis is tried again about a permit that it may not know of.
const RETRY_EVERY: Duration = Duration::from_millis(100);

/// A share of a [`Concurrency`](crate::Concurrency) limit over all servers. It is renewed while it
/// lives, and released on drop.
///
/// From a limit on a rate it is an ordinary charge, and dropping it does nothing.
#[must_use = "a permit is released when it is dropped"]
pub struct SharedPermit {
    pub(super) allowed: Allowed,
    pub(super) _held: Option<Held>,
}

impl SharedPermit {
    /// The limit as this permit left it.
    pub fn allowed(&self) -> Allowed {
        self.allowed
    }
}

impl fmt::Debug for SharedPermit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedPermit").field(&self.allowed).finish()
    }
}

/// Permits that the key's cache entry counts as held.
pub(super) struct Held {
    permit: Arc<Permit>,
    renewal: Option<JoinHandle<()>>,
}

struct Permit {
    limit: Arc<Limit>,
    subject: Subject,
    id: PermitId,
    count: u64,
}

impl Held {
    /// `is_known` unless it was given without Redis, which then learns of it from a renewal.
    pub(super) fn new(
        limit: &Arc<Limit>,
        subject: &Subject,
        id: PermitId,
        count: u64,
        is_known: bool,
    ) -> Self {
        let permit =
            Arc::new(Permit { limit: Arc::clone(limit), subject: subject.clone(), id, count });
        Self { renewal: limit.connection.spawn(Arc::clone(&permit).renew(is_known)), permit }
    }
}

impl Permit {
    async fn renew(self: Arc<Self>, mut is_known: bool) {
        let (count, id, timeout) = (self.count, self.id, self.limit.permit_timeout);
        let often = Duration::from_nanos(timeout / 3);
        loop {
            tokio::time::sleep(if is_known { often } else { often.min(RETRY_EVERY) }).await;
            let verb = Verb::SetPermit { count, id, timeout };
            is_known = Call::run(&self.limit, &self.subject, verb).await.is_ok();
        }
    }
}

impl Drop for Held {
    /// The release is queued at once, so that this server's next request is decided after it.
    fn drop(&mut self) {
        self.renewal.as_ref().inspect(|renewal| renewal.abort());
        let Permit { limit, subject, id, count } = &*self.permit;
        limit.cache.find(subject.id, |entry| entry.held = entry.held.saturating_sub(*count));
        Call::start(limit, subject, Verb::SetPermit { count: *count, id: *id, timeout: 0 });
    }
}
