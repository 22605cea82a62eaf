//! One request to Redis, which is seen through even if its caller leaves.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::catch_up;
use super::connection::{Failure, FailureKind, Pending};
use super::error::RedisError;
use super::limit::Limit;
use super::script::{Reply, Verb};
use super::view::Subject;

/// How long a late refund that Redis missed is tried again.
const GIVE_BACK_FOR: Duration = Duration::from_secs(600);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LAST_PAUSE: Duration = Duration::from_secs(1);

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
    /// Whether its caller was told that it did not run.
    is_missed: bool,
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
        let open = Open { limit, subject, verb, pending, is_in_doubt: false, is_missed: false };
        Self(Some(Box::new(open)))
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
        open.is_missed = !open.pending.is_open() && did_not_run(&outcome);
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
        let Some(open) = self.0.take() else { return };
        if open.pending.is_open() {
            Arc::clone(&open.limit.connection).spawn(open.follow_up());
        } else if open.is_missed {
            open.try_again();
        }
    }
}

fn did_not_run(outcome: &Result<Reply, Failure>) -> bool {
    outcome.as_ref().is_err_and(Failure::did_not_run)
}

impl Open {
    /// Goes on sending a late refund or a release that did not run, since no caller will. Only what
    /// Redis has granted is given back, so an outage adds no more of them.
    fn try_again(self: Box<Self>) {
        let Self { limit, mut subject, verb, .. } = *self;
        // The quota may change meanwhile, and this must not move the key back.
        subject.is_sole_quota = false;
        let patience = match verb {
            Verb::GiveBack(..) | Verb::EndLease(..) => GIVE_BACK_FOR,
            Verb::SetPermit { timeout: 0, .. } => Duration::from_nanos(limit.permit_timeout),
            _ => return,
        };
        Arc::clone(&limit.connection).spawn(async move {
            let (started, mut pause) = (Instant::now(), FIRST_PAUSE);
            while started.elapsed() < patience {
                sleep(pause).await;
                pause = LAST_PAUSE.min(2 * pause);
                if limit.is_down(&subject) {
                    continue;
                }
                let request = limit.request(&subject, verb.clone());
                match limit.connection.outcome(&mut limit.connection.submit(request)).await {
                    Ok(reply) => return limit.apply_reply(&subject, &verb, &reply),
                    Err(failure) if failure.did_not_run() => {}
                    Err(_) => return,
                }
            }
        });
    }

    async fn follow_up(mut self: Box<Self>) {
        let outcome = self.limit.connection.outcome(&mut self.pending).await;
        if did_not_run(&outcome) && !self.is_in_doubt {
            return self.try_again();
        }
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
