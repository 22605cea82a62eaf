//! Permits of a shared concurrency limit, which Redis forgets unless they are renewed.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::call::Call;
use super::limit::Limit;
use super::script::{PermitId, Verb};
use super::view::Subject;
use crate::Allowed;
use crate::sync::{Mutex, lock};
use crate::time::Nanos;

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
    /// Held while a renewal is queued, so that none follows the release.
    stage: Mutex<Stage>,
}

#[derive(PartialEq)]
enum Stage {
    /// Redis cannot know of it, and needs no release.
    Unsent,
    Sent,
    Released,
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
        let stage = Mutex::new(if is_known { Stage::Sent } else { Stage::Unsent });
        let permit = Arc::new(Permit {
            limit: Arc::clone(limit),
            subject: subject.clone(),
            id,
            count,
            stage,
        });
        Self { renewal: limit.connection.spawn(Arc::clone(&permit).renew(is_known)), permit }
    }
}

impl Permit {
    async fn renew(self: Arc<Self>, mut is_known: bool) {
        let often = Duration::from_nanos(self.limit.permit_timeout / 3);
        // A new socket may lead to a Redis that has restarted or taken over, and lacks the permit.
        let mut reconnected = self.limit.connection.next_socket();
        loop {
            _ = timeout(if is_known { often } else { often.min(RETRY_EVERY) }, reconnected).await;
            reconnected = self.limit.connection.next_socket();
            is_known = match self.start_renewal() {
                Some(mut call) => call.reply().await.is_ok(),
                None => false,
            };
        }
    }

    fn start_renewal(&self) -> Option<Call> {
        let mut stage = lock(&self.stage);
        (*stage != Stage::Released && !self.limit.is_down(&self.subject)).then(|| {
            *stage = Stage::Sent;
            self.set_for(self.limit.permit_timeout)
        })
    }

    fn set_for(&self, timeout: Nanos) -> Call {
        let verb = Verb::SetPermit { count: self.count, id: self.id, timeout };
        Call::start(&self.limit, &self.subject, verb)
    }
}

impl Drop for Held {
    /// The release is queued at once, so that this server's next request is decided after it.
    fn drop(&mut self) {
        self.renewal.as_ref().inspect(|renewal| renewal.abort());
        let Permit { limit, subject, count, stage, .. } = &*self.permit;
        limit.cache.find(subject.id, |entry| entry.held = entry.held.saturating_sub(*count));
        if mem::replace(&mut *lock(stage), Stage::Released) == Stage::Sent {
            self.permit.set_for(0);
        }
    }
}
