//! One limit of the rules, with a limiter's verbs.

mod local;
mod reservation;

use std::sync::Arc;
use std::time::Duration;

pub use reservation::NamedReservation;

use super::{CheckError, Pass, Rules};
use crate::request::{Asks, LimitSet, RequestKey, RequestLimit, RequestTab, either};
use crate::time::nanos;
use crate::{Algorithm, Budget, ConfigError, Quota};

/// One limit of the rules, local or shared, as it stands at each call.
///
/// A key is text, an `IpAddr`, a [`RequestKey`], or `()` for a limit with none. Write it as a log
/// has it: `2001:db8::7` reaches the client that has that address. Join the parts of a key with `|`.
///
/// The verbs go straight to the key's budget, past the limit's conditions and the hooks. Each one
/// fails if the key has the wrong form, or a reload has removed the limit. Those that a
/// `SharedLimiter` lacks, such as [`lease`](Self::lease), fail on a shared limit. To check several
/// limits at once, list them in a resource.
///
/// ```
/// use tickgate::rules::{Caller, Rules};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let rules: Rules = "limits.daily = { quota = '1/day', key = 'value:user' }
///     resources.api = ['daily']".parse()?;
/// let alice = Caller::new().values(&[("user", "alice")]);
/// assert!(rules.check("api", &alice).is_ok() && rules.check("api", &alice).is_err());
///
/// rules.limit("daily")?.reset("alice").await?;
/// assert!(rules.check("api", &alice).is_ok());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct NamedLimit {
    rules: Rules,
    name: Box<str>,
    tier: Option<Box<str>>,
}

/// A key in its normal form, and the set that holds its limit alone.
struct Found(Arc<LimitSet>, RequestKey<'static>);

impl Rules {
    /// The limit of this name.
    ///
    /// # Errors
    ///
    /// If there is none.
    pub fn limit(&self, name: &str) -> Result<NamedLimit, CheckError> {
        let limit = NamedLimit { rules: self.clone(), name: name.into(), tier: None };
        limit.set().map(|_| limit)
    }
}

impl NamedLimit {
    /// The same limit, for keys on this tier. If it has no such tier, it applies its own quota.
    pub fn tier(&self, name: &str) -> Self {
        Self { tier: Some(name.into()), ..self.clone() }
    }

    /// Admits and charges one request, with no wait. The pass holds a concurrency limit's permit.
    pub async fn check(&self, key: impl Into<RequestKey<'_>>) -> Result<Pass, CheckError> {
        self.check_n(key, 1).await
    }

    /// As [`check`](Self::check), for `cost` tokens or permits.
    pub async fn check_n(
        &self,
        key: impl Into<RequestKey<'_>>,
        cost: u64,
    ) -> Result<Pass, CheckError> {
        self.ask(self.find(key)?, cost, Duration::ZERO, false).await
    }

    /// Waits until `cost` fits, first come, first served.
    #[cfg(feature = "tokio")]
    pub async fn acquire(
        &self,
        key: impl Into<RequestKey<'_>>,
        cost: u64,
    ) -> Result<Pass, CheckError> {
        self.acquire_within(key, cost, Duration::MAX).await
    }

    /// As [`acquire`](Self::acquire), with a longest wait.
    #[cfg(feature = "tokio")]
    pub async fn acquire_within(
        &self,
        key: impl Into<RequestKey<'_>>,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Pass, CheckError> {
        self.ask(self.find(key)?, cost, max_wait, false).await
    }

    /// As [`acquire`](Self::acquire), with a future that borrows nothing, to spawn or to keep.
    #[cfg(feature = "tokio")]
    pub fn acquire_owned<'a>(
        &self,
        key: impl Into<RequestKey<'a>>,
        cost: u64,
    ) -> std::pin::Pin<Box<dyn Future<Output = Result<Pass, CheckError>> + Send>> {
        let (limit, key) = (self.clone(), key.into().into_owned());
        Box::pin(async move { limit.acquire(key, cost).await })
    }

    /// Takes `count` permits, which the pass holds. It is [`check_n`](Self::check_n) by a limiter's name.
    pub async fn try_permit(
        &self,
        key: impl Into<RequestKey<'_>>,
        count: u64,
    ) -> Result<Pass, CheckError> {
        self.check_n(key, count).await
    }

    /// Waits for `count` permits. It is [`acquire_within`](Self::acquire_within) by a limiter's name.
    #[cfg(feature = "tokio")]
    pub async fn acquire_permit(
        &self,
        key: impl Into<RequestKey<'_>>,
        count: u64,
        max_wait: Duration,
    ) -> Result<Pass, CheckError> {
        self.acquire_within(key, count, max_wait).await
    }

    /// Checks an estimated cost, to be settled later.
    pub async fn hold(
        &self,
        key: impl Into<RequestKey<'_>>,
        estimate: u64,
    ) -> Result<RequestTab, CheckError> {
        let found = self.find(key)?;
        if found.0.limits[0].store.gives_permits() {
            return Err(
                ConfigError::new("a concurrency limit takes no estimate; use `check`").into()
            );
        }
        Ok(self.ask(found, estimate, Duration::ZERO, true).await?.tab())
    }

    /// The budget as it stands. Charges nothing.
    pub async fn peek(&self, key: impl Into<RequestKey<'_>>) -> Result<Budget, CheckError> {
        let found = self.find(key)?;
        let (limit, tier, key) = self.open(&found);
        Ok(limit.store.peek(tier, key).await)
    }

    /// As [`KeyedLimiter::charge`](crate::KeyedLimiter::charge): takes `cost`, whether it fits or not.
    pub async fn charge(
        &self,
        key: impl Into<RequestKey<'_>>,
        cost: u64,
    ) -> Result<bool, CheckError> {
        let found = self.find(key)?;
        let (limit, tier, key) = self.open(&found);
        Ok(either!(
            &limit.store,
            local => local.budget(tier, key).charge(cost),
            shared => shared.in_tier(tier).charge(key, cost).await,
        ))
    }

    /// Gives `cost` back, but never lifts the budget above its limit.
    pub async fn refund(
        &self,
        key: impl Into<RequestKey<'_>>,
        cost: u64,
    ) -> Result<(), CheckError> {
        let found = self.find(key)?;
        let (limit, tier, key) = self.open(&found);
        either!(
            &limit.store,
            local => local.budget(tier, key).refund(cost),
            shared => shared.in_tier(tier).refund(key, cost).await?,
        );
        Ok(())
    }

    /// Forgets what the key has spent, and lifts its block.
    pub async fn reset(&self, key: impl Into<RequestKey<'_>>) -> Result<(), CheckError> {
        let found = self.find(key)?;
        let (limit, tier, key) = self.open(&found);
        either!(
            &limit.store,
            local => local.budget(tier, key).reset(),
            shared => shared.in_tier(tier).reset(key).await?,
        );
        Ok(())
    }

    /// Refuses the key for `time`, or until a longer block ends. Returns `false` only if a local
    /// limit has no room for another block.
    pub async fn block_for(
        &self,
        key: impl Into<RequestKey<'_>>,
        time: Duration,
    ) -> Result<bool, CheckError> {
        let found = self.find(key)?;
        let (limit, tier, key) = self.open(&found);
        Ok(either!(
            &limit.store,
            local => local.budget(tier, key).block_for(nanos(time)),
            shared => shared.in_tier(tier).block_for(key, time).await.map(|()| true)?,
        ))
    }

    /// The limit's quota, or that of its [`tier`](Self::tier), before any override.
    pub fn quota(&self) -> Result<Quota, CheckError> {
        let store = &self.set()?.limits[0].store;
        let tier = self.tier.as_deref().and_then(|name| store.tier(name));
        Ok(tier.as_ref().unwrap_or(store).algorithm().quota)
    }

    /// Changes the limit's quota, or that of its [`tier`](Self::tier), in this process until the next
    /// reload. It fails if the limit has no such tier.
    pub fn set_quota(&self, quota: Quota) -> Result<(), CheckError> {
        self.reconfigure(quota)
    }

    /// As [`set_quota`](Self::set_quota), for a quota, another algorithm, or a new
    /// [`Concurrency`](crate::Concurrency) limit.
    pub fn reconfigure(&self, setting: impl Into<Algorithm>) -> Result<(), CheckError> {
        let store = &self.set()?.limits[0].store;
        let Some(name) = &self.tier else { return Ok(store.reconfigure(setting.into())?) };
        let missing =
            || ConfigError::new(format!("the limit `{}` has no tier `{name}`", self.name));
        Ok(store.tier(name).ok_or_else(missing)?.reconfigure(setting.into())?)
    }

    /// Turns shadow mode on or off in this process, until the next reload.
    pub fn set_shadow(&self, shadow: bool) -> Result<(), CheckError> {
        self.set().map(|set| set.limits[0].store.set_shadow(shadow))
    }

    /// Gives one key a quota of its own in this process. It lasts until it is removed, or a reload
    /// changes the file's override for that key.
    pub fn set_override<'a>(
        &self,
        key: impl Into<RequestKey<'a>>,
        setting: impl Into<Algorithm>,
    ) -> Result<(), CheckError> {
        let Found(set, key) = self.find(key)?;
        Ok(set.limits[0].store.set_override(&key, setting.into())?)
    }

    /// Removes a key's own override, and tells if it had one. Those for networks, and those that
    /// end, change only with the file.
    pub fn remove_override<'a>(&self, key: impl Into<RequestKey<'a>>) -> Result<bool, CheckError> {
        self.find(key).map(|Found(set, key)| set.limits[0].store.remove_override(&key))
    }

    async fn ask(
        &self,
        found: Found,
        cost: u64,
        max_wait: Duration,
        is_estimate: bool,
    ) -> Result<Pass, CheckError> {
        let mut asks = self.asks(&found, cost, max_wait, is_estimate);
        #[cfg(feature = "tokio")]
        let summary = asks.acquire().await?;
        #[cfg(not(feature = "tokio"))]
        let summary = asks.decide()?;
        Ok(Pass::new(summary, &mut asks))
    }

    fn asks<'a>(
        &'a self,
        found: &'a Found,
        cost: u64,
        max_wait: Duration,
        is_estimate: bool,
    ) -> Asks<'a> {
        let (limit, tier, key) = self.open(found);
        let mut asks = Asks::new(&found.0);
        asks.is_estimate = is_estimate;
        asks.add((1, limit), tier, key, cost, nanos(max_wait));
        asks
    }

    fn set(&self) -> Result<Arc<LimitSet>, CheckError> {
        let set = self.rules.0.limits.load().get(&self.name).cloned();
        set.ok_or_else(|| CheckError::UnknownLimit(self.name.to_string()))
    }

    fn find<'a>(&self, key: impl Into<RequestKey<'a>>) -> Result<Found, CheckError> {
        let set = self.set()?;
        let key = set.limits[0].key.normal_form(key.into(), set.site.addressing.prefixes)?;
        Ok(Found(set, key))
    }

    fn open<'a>(
        &'a self,
        Found(set, key): &'a Found,
    ) -> (&'a RequestLimit, Option<&'a str>, &'a RequestKey<'a>) {
        let limit = &*set.limits[0];
        (limit, limit.tier(key, set.known_tier(self.tier.as_deref())), key)
    }
}
