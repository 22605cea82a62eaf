use std::fmt;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::atomic::AtomicCell;

use super::ask::Subject;
use super::handle::Handle;
use super::key::{KeyEncoder, Stem};
use super::lease;
use super::memory::Memory;
use super::plan::Plan;
use super::script::{Reply, Request, UNKNOWN, Verb};
use super::{Redis, RedisError, SharedAsk, SharedBuilder, SharedKey, WhenDown};
use crate::limiter::Reporting;
use crate::sync::{AtomicU64, Mutex, Relaxed, lock};
use crate::{Algorithm, Allowed, Budget, ConfigError, Denied, KeyedLimiter, Quota};

/// A budget for each [key](SharedKey), shared by every server that uses the same Redis and name.
///
/// It takes a [`Quota`], [`Gcra`](crate::Gcra), [`TokenBucket`](crate::TokenBucket),
/// [`FixedWindow`](crate::FixedWindow) or [`SlidingLog`](crate::SlidingLog). Windows are counted from
/// the Unix epoch. A check never fails: if Redis does, it is [decided here](WhenDown).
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
pub struct SharedLimiter(Arc<Tier>);

/// One quota of a limit.
struct Tier {
    limit: Arc<Limit>,
    /// Its lock is held to change the plan, and to make or change the fallback.
    algorithm: Mutex<Algorithm>,
    /// With the largest batch, if it leases.
    plan: AtomicCell<(Plan, Option<u64>)>,
    fallback: OnceLock<KeyedLimiter<Vec<u8>>>,
}

/// What all the quotas of one name have in common.
pub(super) struct Limit {
    pub(super) redis: Redis,
    pub(super) stem: Stem,
    pub(super) reporting: Reporting,
    #[cfg(feature = "metrics")]
    pub(super) is_counted: bool,
    pub(super) memory: Memory,
    /// The longest that a refusal is believed. Relaxed: a number that publishes nothing else.
    pub(super) trust: AtomicU64,
    pub(super) is_leased: bool,
    pub(super) when_down: WhenDown,
    pub(super) max_keys: Option<usize>,
}

impl Limit {
    fn plan(&self, algorithm: Algorithm) -> Result<(Plan, Option<u64>), ConfigError> {
        let plan = Plan::new(algorithm)?;
        self.when_down.local(algorithm)?;
        Ok((plan, lease::max_batch(plan).filter(|_| self.is_leased)))
    }
}

impl SharedLimiter {
    /// A limiter in exact mode that falls back on the same quota. It does no I/O.
    ///
    /// # Errors
    ///
    /// As [`SharedBuilder::build`].
    pub fn new(
        redis: &Redis,
        name: &'static str,
        algorithm: impl Into<Algorithm>,
    ) -> Result<Self, ConfigError> {
        Self::builder(redis, name, algorithm).build()
    }

    /// Starts a limiter that leases, or has other settings of its own.
    pub fn builder(
        redis: &Redis,
        name: &'static str,
        algorithm: impl Into<Algorithm>,
    ) -> SharedBuilder {
        SharedBuilder::new(redis, name, algorithm.into())
    }

    /// Admits and charges one request, or refuses it and charges nothing.
    ///
    /// # Errors
    ///
    /// If the request does not fit now.
    #[inline]
    pub fn check(&self, key: impl SharedKey) -> impl Future<Output = Result<Allowed, Denied>> {
        self.check_n(key, 1)
    }

    /// As [`check`](Self::check), for a request that costs `cost`. Zero always passes.
    ///
    /// A future that is dropped after its call was sent may stay charged.
    ///
    /// # Errors
    ///
    /// If the whole cost does not fit now.
    #[inline]
    pub async fn check_n(&self, key: impl SharedKey, cost: u64) -> Result<Allowed, Denied> {
        // A task that is always answered from memory must still let the connection's task run.
        tokio::task::coop::consume_budget().await;
        self.limit().reporting.answer(self.ask(key, cost).decide_alone().await)
    }

    /// The budget as Redis has it, where leased tokens count as spent. Charges nothing.
    pub async fn peek(&self, key: impl SharedKey) -> Budget {
        Budget(self.limit().reporting.named(self.ask(key, 0).decide_alone().await))
    }

    /// Gives `cost` back, but never lifts the budget above its limit.
    ///
    /// # Errors
    ///
    /// If Redis did not answer. The local limiter that stands in for it is refunded instead.
    pub async fn refund(&self, key: impl SharedKey, cost: u64) -> Result<(), RedisError> {
        let subject = self.subject(key);
        let verb = Verb::GiveBack { tokens: cost.min(subject.plan.burst), charged_at: UNKNOWN };
        self.credit(&subject, verb).await.inspect_err(|_| {
            self.0.fallback.get().inspect(|local| local.refund(subject.key.bytes(), cost));
        })
    }

    /// Forgets what was spent. Other servers see it when they next
    /// [ask Redis](SharedBuilder::recheck_after).
    ///
    /// # Errors
    ///
    /// If Redis did not answer. The local limiter that stands in for it is reset either way.
    pub async fn reset(&self, key: impl SharedKey) -> Result<(), RedisError> {
        let subject = self.subject(key);
        self.0.fallback.get().inspect(|local| local.reset(subject.key.bytes()));
        self.credit(&subject, Verb::Reset).await
    }

    /// This limit's part in [`check_all`](super::check_all).
    #[inline]
    pub fn ask(&self, key: impl SharedKey, cost: u64) -> SharedAsk<'_> {
        SharedAsk::new(self, self.subject(key), cost)
    }

    /// The quota in force on this server.
    pub fn quota(&self) -> Quota {
        lock(&self.0.algorithm).quota
    }

    /// Changes the quota or algorithm on this server while checks go on. A bare [`Quota`] keeps the
    /// algorithm. What a key has spent stays spent, and servers that still have the old quota go on
    /// enforcing it.
    ///
    /// # Errors
    ///
    /// If the setting cannot be shared, or would change to or from `SlidingLog`. Nothing has changed
    /// then.
    pub fn reconfigure(&self, setting: impl Into<Algorithm>) -> Result<(), ConfigError> {
        let mut current = lock(&self.0.algorithm);
        let algorithm = setting.into().replacing(&current)?;
        let plan = self.limit().plan(algorithm)?;
        if let Some(local) = self.0.fallback.get() {
            local.reconfigure(self.limit().when_down.local(algorithm)?)?;
        }
        self.0.plan.store(plan);
        *current = algorithm;
        Ok(())
    }

    /// The same limit under another quota, for a plan or for one customer. It has this one's name,
    /// keys and settings, so what a key has spent follows it from one to the other. Make it once
    /// and keep it: it has its own local limiter for when Redis is down.
    ///
    /// # Errors
    ///
    /// As [`reconfigure`](Self::reconfigure).
    pub fn with_quota(&self, setting: impl Into<Algorithm>) -> Result<Self, ConfigError> {
        let algorithm = setting.into().replacing(&lock(&self.0.algorithm))?;
        Self::enforcing(Arc::clone(&self.0.limit), algorithm)
    }

    /// Turns [shadow mode](crate::Builder::shadow) on or off, under every quota of this limit.
    pub fn set_shadow(&self, shadow: bool) {
        self.limit().reporting.set_shadow(shadow);
    }

    /// The name under which Redis holds this key's budget.
    pub fn redis_key(&self, key: impl SharedKey) -> String {
        self.request(&self.subject(key), Verb::Reset).key
    }

    pub(super) fn enforcing(limit: Arc<Limit>, algorithm: Algorithm) -> Result<Self, ConfigError> {
        let plan = AtomicCell::new(limit.plan(algorithm)?);
        let (algorithm, fallback) = (Mutex::new(algorithm), OnceLock::new());
        Ok(Self(Arc::new(Tier { limit, algorithm, plan, fallback })))
    }

    #[inline]
    pub(super) fn limit(&self) -> &Limit {
        &self.0.limit
    }

    #[inline]
    pub(super) fn handle(&self) -> &Handle {
        &self.limit().redis.0
    }

    #[inline]
    pub(super) fn memory(&self) -> &Memory {
        &self.limit().memory
    }

    #[inline]
    fn subject(&self, key: impl SharedKey) -> Subject {
        let (key, (plan, max_batch)) = (KeyEncoder::of(key), self.0.plan.load());
        Subject { id: self.memory().id(plan, &key), key, plan, max_batch }
    }

    pub(super) fn request(&self, subject: &Subject, verb: Verb) -> Request {
        Request { key: self.limit().stem.key(subject.plan, &subject.key), plan: subject.plan, verb }
    }

    pub(super) async fn run(&self, subject: &Subject, verb: Verb) -> Result<Reply, RedisError> {
        Ok(self.handle().run(&[self.request(subject, verb)].into()).await?[0])
    }

    /// Runs a verb that frees some budget.
    pub(super) async fn credit(&self, subject: &Subject, verb: Verb) -> Result<(), RedisError> {
        if subject.plan.foregone(0).is_some() {
            return Ok(());
        }
        // The other servers of this limit are likely to give back too, and this one would not hear.
        self.limit().trust.fetch_min(lease::LIFE, Relaxed);
        self.run(subject, verb).await?;
        self.memory().find(subject.id, |note| note.refusal = None);
        Ok(())
    }

    /// The local limiter, which takes no memory until Redis first fails.
    pub(super) fn fallback(&self) -> &KeyedLimiter<Vec<u8>> {
        self.0.fallback.get().unwrap_or_else(|| {
            let (limit, algorithm) = (self.limit(), lock(&self.0.algorithm));
            self.0.fallback.get_or_init(|| {
                let local = limit.when_down.local(*algorithm).unwrap_or(*algorithm);
                let builder = KeyedLimiter::builder(local).clock(self.handle().clock.clone());
                limit
                    .max_keys
                    .into_iter()
                    .fold(builder, |builder, most| builder.max_keys(most))
                    .build()
            })
        })
    }
}

impl fmt::Debug for SharedLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedLimiter")
            .field("name", &self.limit().reporting.name)
            .field("quota", &self.quota())
            .field("redis", &self.limit().redis)
            .finish_non_exhaustive()
    }
}
