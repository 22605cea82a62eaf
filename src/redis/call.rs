//! One request to Redis, which is seen through even if its caller leaves.

use std::sync::Arc;

use super::catch_up;
use super::connection::{Failure, FailureKind, Pending};
use super::error::RedisError;
use super::limit::Limit;
use super::script::{Reply, Verb};
use super::view::Subject;

/// If it is dropped before its reply, a task waits for that. What Redis then turns out to have
/// charged pays for what was admitted here in its place, and the rest is given back.
pub(super) struct Call(Option<Box<Open>>);

struct Open {
    limit: Arc<Limit>,
    subject: Subject,
    verb: Verb,
    pending: Pending,
    /// Whether its caller went on without the reply, and may have spent the same tokens here.
    is_in_doubt: bool,
}

impl Call {
    pub(super) fn start(limit: &Arc<Limit>, subject: &Subject, verb: Verb) -> Self {
        catch_up::send_first(limit, subject);
        let pending = limit.connection.submit(limit.request(subject, verb.clone()));
        Self::of(limit, subject, verb, pending)
    }

    /// For a request that has been submitted.
    pub(super) fn of(limit: &Arc<Limit>, subject: &Subject, verb: Verb, pending: Pending) -> Self {
        let (limit, subject) = (Arc::clone(limit), subject.clone());
        Self(Some(Box::new(Open { limit, subject, verb, pending, is_in_doubt: false })))
    }

    /// Asks Redis and waits for it, unless it is known to be down.
    pub(super) async fn run(
        limit: &Arc<Limit>,
        subject: &Subject,
        verb: Verb,
    ) -> Result<Reply, RedisError> {
        if limit.is_down(subject) {
            return Err(limit.connection.outage());
        }
        Self::start(limit, subject, verb).reply().await.map_err(|failure| failure.error)
    }

    /// The reply, or why there is none by the deadline. Call it once.
    pub(super) async fn reply(&mut self) -> Result<Reply, Failure> {
        let open = self.0.as_deref_mut().expect("a call is open until it is dropped");
        let Open { limit, subject, verb, pending, .. } = open;
        let outcome = limit.connection.wait(pending).await;
        if let Ok(reply) = &outcome {
            limit.apply_reply(subject, verb, reply);
        } else if pending.is_open() && matches!(verb, Verb::Take { .. } | Verb::Charge(_)) {
            limit.cache.enter(subject.id, limit.now(), |entry| entry.backlog(subject).doubt(verb));
            open.is_in_doubt = true;
        }
        outcome
    }

    /// As `reply`, but while Redis is down it is left to finish by itself.
    pub(super) async fn finish(mut self) -> Option<Reply> {
        self.0.as_ref().filter(|open| !open.limit.is_down(&open.subject))?;
        self.reply().await.ok()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(open) = self.0.take().filter(|open| open.pending.is_open()) {
            Arc::clone(&open.limit.connection).spawn(open.follow_up());
        }
    }
}

impl Open {
    async fn follow_up(mut self: Box<Self>) {
        let outcome = self.limit.connection.outcome(&mut self.pending).await;
        let Self { limit, subject, verb, is_in_doubt, .. } = *self;
        let mut tokens = match &outcome {
            Ok(reply) => reply.tokens,
            // Charging twice is worse than not charging.
            Err(failure) if failure.kind == FailureKind::Lost => verb.spends(),
            Err(_) => 0,
        };
        if is_in_doubt {
            tokens = limit.cache.enter(subject.id, limit.now(), |entry| {
                entry.backlog(&subject).resolve(&verb, tokens)
            });
        }
        let Ok(reply) = outcome else { return };
        limit.apply_reply(&subject, &verb, &reply);
        let undo = match verb {
            _ if tokens == 0 => return,
            Verb::Take { .. } => Verb::take_back(tokens, reply.receipt),
            Verb::TakePermit { count, id, .. } => Verb::SetPermit { count, id, timeout: 0 },
            _ => return,
        };
        Call::start(&limit, &subject, undo);
    }
}
