//! The shared limiter as users hold it, and its verbs.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::task::coop::consume_budget;

use super::ask::SharedAsk;
use super::call::Call;
use super::charge::{self, Paid, SharedReservation, SharedTab};
use super::connection::FailureKind;
use super::error::RedisError;
use super::fallback;
use super::key::{KeyEncoder, SharedKey, write_name};
use super::layers::decide;
use super::limit::{Limit, Tier};
use super::permit::SharedPermit;
use super::plan::Supply;
use super::script::Verb;
use crate::algorithm::Verdict;
use crate::sync::{AtomicU8, Mutex};
use crate::time::{Nanos, nanos};
use crate::{Allowed, Budget, Denied, Reason};

/// A budget for each [key](SharedKey), shared by every server that uses the same Redis and name.
///
/// It has the verbs of a [`KeyedLimiter`](crate::KeyedLimiter), and takes every algorithm but
/// [`WarmUp`](crate::WarmUp). A check never fails: if Redis does, it is
/// [decided here](super::WhenDown).
///
/// ```
/// use tickgate::Quota;
/// use tickgate::redis::{Redis, SharedLimiter};
///
/// let redis = Redis::new("redis://localhost")?;
/// let users = SharedLimiter::builder(&redis, "per_user", Quota::per_second(5_000)).leased(true).build()?;
/// assert!(users.redis_key("alice").starts_with("tickgate:1:per_user:"));
/// # Ok::<(), tickgate::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct SharedLimiter {
    pub(super) tier: Arc<Tier>,
    pub(super) named: Arc<NamedTiers>,
}

/// A list that only grows, so that a tier can be lent out with no lock.
#[derive(Default)]
pub(super) struct NamedTiers {
    pub(super) first: OnceLock<Box<NamedTier>>,
    /// Held to change the limiter's quota or its tiers.
    pub(super) changing: Mutex<()>,
}

pub(super) struct NamedTier {
    pub(super) name: Box<str>,
    pub(super) limiter: SharedLimiter,
    /// Relaxed: a flag that publishes nothing else.
    pub(super) is_removed: AtomicU8,
    pub(super) next: OnceLock<Box<NamedTier>>,
}

impl SharedLimiter {
    /// Admits and charges one request, or refuses it and charges nothing.
    ///
    /// # Errors
    ///
    /// If the request does not fit now.
    #[inline]
    pub fn check(&self, key: impl SharedKey) -> impl Future<Output = Result<Allowed, Denied>> {
        self.check_n(key, 1)
    }

    /// As [`check`](Self::check), for a request that costs `cost`. Zero always passes. If the future
    /// is dropped, what Redis charged for it is given back.
    ///
    /// # Errors
    ///
    /// If the whole cost does not fit now.
    #[inline]
    pub async fn check_n(&self, key: impl SharedKey, cost: u64) -> Result<Allowed, Denied> {
        consume_budget().await;
        let key = KeyEncoder::of(key);
        if let Some(verdict) = self.tier.check_in_memory(&key, cost) {
            return self.limit().reporting.answer(verdict);
        }
        // Boxed, so that a check that is answered from memory moves a small future.
        Box::pin(async move {
            self.take(&mut SharedAsk::new(&self.tier, self.tier.subject_of(key), cost), 0).await
        })
        .await
    }

    /// The budget as Redis has it, where leased tokens count as spent. Charges nothing.
    pub async fn peek(&self, key: impl SharedKey) -> Budget {
        Budget(self.ask(key, 0).decide_alone(0).await)
    }

    /// Gives `cost` back, but never lifts the budget above its limit. Permits stay counted.
    ///
    /// # Errors
    ///
    /// If Redis did not answer. The refund then counts once or not at all: in Redis if it gets
    /// there late, or else on this server.
    pub async fn refund(&self, key: impl SharedKey, cost: u64) -> Result<(), RedisError> {
        let (limit, subject) = (self.limit(), self.tier.subject(key));
        if cost == 0 || subject.plan.supply == Supply::Permits {
            return Ok(());
        }
        let error = if limit.is_down(&subject) {
            limit.connection.outage()
        } else {
            match Call::start(limit, &subject, Verb::Refund(cost)).reply().await {
                Err(failure) if failure.kind == FailureKind::NotRun => failure.error,
                // If it may yet run, counting it here too would give it back twice.
                outcome => return outcome.map(drop).map_err(|failure| failure.error),
            }
        };
        fallback::refund(limit, &subject, cost);
        Err(error)
    }

    /// Takes a cost that is known only afterwards, whether it fits or not. What does not fit is a
    /// debt. If Redis is down, it is charged here, and there when it returns.
    ///
    /// Returns `false` only for a [`Concurrency`](crate::Concurrency) limit, which has only permits.
    pub async fn charge(&self, key: impl SharedKey, cost: u64) -> bool {
        charge::charge(self.limit(), &self.tier.subject(key), cost).await
    }

    /// As [`check_n`](Self::check_n), for a cost that is an estimate. [`SharedTab::settle`] corrects it.
    ///
    /// # Errors
    ///
    /// If the estimate does not fit now.
    pub async fn hold(&self, key: impl SharedKey, estimate: u64) -> Result<SharedTab, Denied> {
        let mut ask = self.ask(key, estimate);
        let allowed = self.take(&mut ask, 0).await?;
        Ok(SharedTab::new(allowed, ask.charge()))
    }

    /// Refuses every request for `time` on all servers, with [`Reason::Blocked`], whatever the budget
    /// or the quota. The longest block wins, and waiters wait it out.
    ///
    /// # Errors
    ///
    /// If Redis did not answer. The block then holds on this server, and on all once Redis returns.
    pub async fn block_for(&self, key: impl SharedKey, time: Duration) -> Result<(), RedisError> {
        let (limit, subject) = (self.limit(), self.tier.subject(key));
        let until = limit.now().saturating_add(nanos(time));
        let blocked = Call::run(limit, &subject, Verb::Block(nanos(time))).await;
        blocked.map(drop).inspect_err(|_| fallback::block(limit, &subject, until))
    }

    /// Forgets what was spent, and lifts a block. Permits stay counted. Other servers see it
    /// [within a second](super::SharedBuilder::recheck_after).
    ///
    /// # Errors
    ///
    /// If Redis did not answer. This server forgets either way.
    pub async fn reset(&self, key: impl SharedKey) -> Result<(), RedisError> {
        let (limit, subject) = (self.limit(), self.tier.subject(key));
        limit.cache.find(subject.id, |entry| {
            (entry.view, entry.backlog) = (None, None);
            (entry.blocked_until, entry.block_for_until) = (0, 0);
            entry.spare_slots.clear();
        });
        Call::run(limit, &subject, Verb::Reset).await.map(drop)
    }

    /// Charges `cost` for the first moment at which it fits, and tells how far off that is.
    ///
    /// # Errors
    ///
    /// If the wait would be longer than `max_wait`, or the cost can never fit.
    pub async fn reserve(
        &self,
        key: impl SharedKey,
        cost: u64,
        max_wait: Duration,
    ) -> Result<SharedReservation, Denied> {
        let mut ask = self.ask(key, cost);
        let allowed = self.take(&mut ask, nanos(max_wait)).await?;
        Ok(SharedReservation {
            allowed,
            delay: Duration::from_nanos(ask.delay()),
            charge: ask.charge(),
        })
    }

    /// Waits until `cost` fits, in one order over all servers. If the future is dropped, its place
    /// goes back to Redis or to this server's next waiter.
    ///
    /// # Errors
    ///
    /// At once, if the cost can never fit or a leaky bucket's queue is full.
    pub async fn acquire(&self, key: impl SharedKey, cost: u64) -> Result<Allowed, Denied> {
        self.acquire_within(key, cost, Duration::MAX).await
    }

    /// As [`acquire`](Self::acquire), with a longest wait.
    ///
    /// # Errors
    ///
    /// At once, too, if the wait would be longer than `max_wait`.
    pub async fn acquire_within(
        &self,
        key: impl SharedKey,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Allowed, Denied> {
        let mut asks = [self.ask(key, cost)];
        if asks[0].gives_permits() {
            return self.take(&mut asks[0], 0).await;
        }
        wait_alone(&mut asks, max_wait).await
    }

    /// Takes `count` permits of a [`Concurrency`](crate::Concurrency) limit.
    ///
    /// # Errors
    ///
    /// If fewer are free on all servers together.
    pub async fn try_permit(
        &self,
        key: impl SharedKey,
        count: u64,
    ) -> Result<SharedPermit, Denied> {
        self.acquire_permit(key, count, Duration::ZERO).await
    }

    /// Waits for `count` permits. It asks Redis again every 100 ms at most, and waiters are served
    /// in no order.
    ///
    /// # Errors
    ///
    /// After `max_wait`, or at once if `count` is over the limit.
    pub async fn acquire_permit(
        &self,
        key: impl SharedKey,
        count: u64,
        max_wait: Duration,
    ) -> Result<SharedPermit, Denied> {
        let mut asks = [self.ask(key, count)];
        let allowed = wait_alone(&mut asks, max_wait).await?;
        let held = asks[0].charge().and_then(|charge| match charge.paid {
            Paid::Permit(held) => Some(held),
            _ => None,
        });
        Ok(SharedPermit { allowed, _held: held })
    }

    /// This limit's part in [`check_all`](super::check_all).
    #[inline]
    pub fn ask(&self, key: impl SharedKey, cost: u64) -> SharedAsk<'_> {
        SharedAsk::new(&self.tier, self.tier.subject(key), cost)
    }

    /// The name under which Redis holds this key's budget, or its log or permits.
    pub fn redis_key(&self, key: impl SharedKey) -> String {
        let (subject, mut name) = (self.tier.subject(key), String::new());
        let kind = match subject.plan.supply {
            Supply::Log => 'l',
            Supply::Permits => 'p',
            _ => 'b',
        };
        write_name(&mut name, &self.limit().stem, kind, subject.key.digest());
        name
    }

    #[inline]
    pub(super) fn limit(&self) -> &Arc<Limit> {
        &self.tier.limit
    }

    /// Decides and counts a verb that returns no permit, which a concurrency limit must refuse.
    async fn take(&self, ask: &mut SharedAsk<'_>, max_wait: Nanos) -> Result<Allowed, Denied> {
        // A task that is always answered from memory must still let the connection's task run.
        consume_budget().await;
        let verdict = if ask.gives_permits() && ask.cost > 0 {
            Verdict::refused(Reason::NeedsPermit, ask.subject.plan.limit, None)
        } else {
            ask.decide_alone(max_wait).await
        };
        if ask.cost == 0 { Ok(Allowed(verdict)) } else { self.limit().reporting.answer(verdict) }
    }
}

async fn wait_alone(ask: &mut [SharedAsk<'_>; 1], max_wait: Duration) -> Result<Allowed, Denied> {
    Ok(Allowed(decide(&mut [], ask, nanos(max_wait), &AtomicU8::new(0)).await?.tightest))
}

impl fmt::Debug for SharedLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedLimiter")
            .field("name", &self.limit().reporting.name())
            .field("quota", &self.tier.plan.load().algorithm.quota)
            .field("redis", &self.limit().connection.address().shown)
            .finish_non_exhaustive()
    }
}
