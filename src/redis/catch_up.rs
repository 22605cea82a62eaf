//! Tells Redis, once it is back, what this server did without it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::connection::Pending;
use super::limit::{IS_CATCHING_UP, Limit};
use super::script::Verb;
use super::view::Subject;
use crate::sync::Relaxed;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// How many keys are sent at a time, so that checks are not held up behind them.
const KEYS_AT_ONCE: usize = 256;

/// Sees to it that the limit's backlogs will be sent.
pub(super) fn start(limit: &Arc<Limit>) {
    if limit.flags.fetch_or(IS_CATCHING_UP, Relaxed) & IS_CATCHING_UP == 0 {
        limit.connection.spawn(Task(Arc::downgrade(limit)).run());
    }
}

/// Sends a key's backlog now, so that the request that follows is decided after it.
#[inline]
pub(super) fn send_first(limit: &Arc<Limit>, subject: &Subject) {
    if limit.flags.load(Relaxed) & IS_CATCHING_UP != 0 && !limit.is_down(subject) {
        for (subject, verb, pending) in send(limit, subject) {
            limit.connection.spawn(confirm(Arc::clone(limit), subject, verb, pending));
        }
    }
}

fn send(limit: &Limit, subject: &Subject) -> Vec<(Subject, Verb, Pending)> {
    let now = limit.now();
    let taken = limit.cache.find(subject.id, |entry| {
        // The block holds here while Redis is being told.
        (entry.blocked_until, entry.block_for_until) = (entry.block_end(), entry.block_for_end());
        entry.backlog.as_mut().map(|it| (it.take(limit.when_down, now), it.spent_at))
    });
    let (verbs, spent_at) = taken.flatten().unwrap_or_default();
    let submit = |(subject, verb): (Subject, Verb)| {
        let mut request = limit.request(&subject, verb.clone());
        // If this spending runs the key out, the lockout began when it was spent.
        request.lockout = request.lockout.saturating_sub(now.saturating_sub(spent_at));
        (subject, verb, limit.connection.submit(request))
    };
    verbs.into_iter().map(submit).collect()
}

/// Puts the verb back in the backlog if it surely did not run.
async fn confirm(limit: Arc<Limit>, subject: Subject, verb: Verb, mut pending: Pending) {
    match limit.connection.outcome(&mut pending).await {
        Ok(reply) => limit.apply_reply(&subject, &verb, &reply),
        Err(failure) if failure.did_not_run() => {
            limit.cache.enter(subject.id, limit.now(), |entry| {
                let blocked_until = entry.blocked_until;
                let backlog = entry.backlog(&subject);
                backlog.add(&verb);
                let (until, span) = match verb {
                    Verb::Block(span) => (&mut backlog.blocked_until, span),
                    Verb::LockOut(span) => (&mut backlog.locked_until, span),
                    _ => return,
                };
                *until = blocked_until.min(limit.now().saturating_add(span)).max(*until);
            });
            start(&limit);
        }
        Err(_) => {}
    }
}

/// The right to send a limit's backlogs. It is given up on drop, as by a runtime that stops.
struct Task(Weak<Limit>);

impl Task {
    async fn run(self) {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let Some(limit) = self.0.upgrade() else { return };
            if limit.connection.is_all_down() {
                continue;
            }
            let mut subjects = limit.cache.backlogs(limit.now());
            if subjects.is_empty() {
                drop(self);
                // One that was added during that look found this task still running.
                if !limit.cache.backlogs(limit.now()).is_empty() {
                    start(&limit);
                }
                return;
            }
            subjects.retain(|subject| !limit.is_down(subject));
            for subjects in subjects.chunks(KEYS_AT_ONCE) {
                let sent = subjects.iter().flat_map(|subject| send(&limit, subject));
                for (subject, verb, pending) in sent.collect::<Vec<_>>() {
                    confirm(Arc::clone(&limit), subject, verb, pending).await;
                }
            }
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if let Some(limit) = self.0.upgrade() {
            limit.flags.fetch_and(!IS_CATCHING_UP, Relaxed);
        }
    }
}
