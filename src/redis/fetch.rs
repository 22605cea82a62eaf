//! Keeps a key's lease supplied. One task at a time fetches for it.

use std::sync::Arc;
use std::time::Duration;

use super::call::Call;
use super::connection::{Failure, FailureKind};
use super::fallback::{degraded, unavailable};
use super::lease::{Lease, Turn};
use super::limit::Limit;
use super::script::{Receipt, Verb};
use super::view::Subject;

/// Spends from the key's lease, or joins its queue. `None` if the check must ask Redis by itself.
#[inline]
pub(super) fn take(limit: &Arc<Limit>, subject: &Subject, cost: u64) -> Option<Turn> {
    let now = limit.now();
    let (turn, starts_fetch) = limit.cache.enter(subject.id, now, |entry| {
        if entry.block_end() > now {
            return None;
        }
        let lease = entry.lease.get_or_insert_with(|| Lease::new(&subject.plan));
        if !lease.plan.is_same(&subject.plan) {
            // The tokens of another quota are first spent or given back.
            *lease = (!lease.is_in_use(now)).then(|| Lease::new(&subject.plan))?;
        }
        Some(lease.take(cost, now))
    })?;
    if starts_fetch {
        Fetch::start(limit, subject);
    }
    Some(turn)
}

/// The right to fetch for one key. Dropping it early, as a runtime that stops does, frees the queue.
struct Fetch {
    limit: Arc<Limit>,
    subject: Subject,
    is_over: bool,
}

impl Fetch {
    #[cold]
    fn start(limit: &Arc<Limit>, subject: &Subject) {
        let mut fetch = Self { limit: Arc::clone(limit), subject: subject.clone(), is_over: false };
        if !limit.is_down(subject) {
            limit.connection.spawn(async move { _ = fetch.run().await });
        }
    }

    fn visit<T>(&self, visit: impl FnOnce(&mut Lease) -> T) -> Option<T> {
        self.limit.cache.find(self.subject.id, |entry| entry.lease.as_deref_mut().map(visit))?
    }

    async fn run(&mut self) -> Option<()> {
        let mut expires = 0;
        while !self.is_over {
            let (cost, most) = self.visit(|lease| lease.wanted(self.limit.now()))?;
            let verb = Verb::Take { cost, most, max_wait: 0 };
            let reply = Call::start(&self.limit, &self.subject, verb).reply().await;
            let reply = reply.inspect_err(|failure| self.refuse_if_overloaded(failure)).ok()?;
            let surpluses;
            (surpluses, expires, self.is_over) = self.visit(|lease| {
                let expired = lease.surplus(reply.received);
                lease.receive((cost, most), &reply);
                ([expired, lease.surplus(reply.sent)], lease.expires, !lease.is_fetching)
            })?;
            surpluses.into_iter().for_each(|surplus| self.give_back(surplus));
        }
        // The timer and the limiter have different clocks.
        while let left @ 1.. = expires.saturating_sub(self.limit.now()) {
            tokio::time::sleep(Duration::from_nanos(left)).await;
        }
        self.give_back(self.visit(|lease| lease.surplus(self.limit.now()))?);
        Some(())
    }

    /// Otherwise the queue decides without Redis, and overload would be a way past the limit.
    fn refuse_if_overloaded(&self, failure: &Failure) {
        if failure.kind == FailureKind::Overloaded {
            for sender in self.visit(Lease::take_queue).into_iter().flatten() {
                let verdict = degraded(&self.limit, unavailable(&self.subject.plan));
                _ = sender.send((verdict, Receipt::default()));
            }
        }
    }

    fn give_back(&self, surplus: Option<(u64, Receipt)>) {
        if let Some((tokens, receipt)) = surplus {
            Call::start(&self.limit, &self.subject, Verb::EndLease(tokens, receipt));
        }
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        if !self.is_over {
            self.visit(Lease::abandon_fetch);
        }
    }
}
