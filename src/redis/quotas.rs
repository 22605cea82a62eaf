//! Changing a shared limiter's settings while checks go on: quotas, overrides and tiers.

use std::iter;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;

use super::key::{KeyEncoder, SharedKey};
use super::limit::{HAS_OVERRIDES, HAS_TIERS, Limit, Tier};
use super::limiter::{NamedTier, SharedLimiter};
use super::plan::Plan;
use crate::error::or_panic;
use crate::limiter::MAX_TIERS;
use crate::sync::{AtomicU8, Relaxed, lock};
use crate::{Algorithm, ConfigError, Quota};

impl SharedLimiter {
    /// The quota in force on this server.
    pub fn quota(&self) -> Quota {
        self.algorithm().quota
    }

    /// Changes the quota on this server, and keeps the algorithm. What a key has spent when it is
    /// next asked about stays spent. Servers that still have the old quota go on enforcing it.
    ///
    /// # Panics
    ///
    /// If the quota cannot be shared; [`reconfigure`](Self::reconfigure) returns that as an error.
    #[track_caller]
    pub fn set_quota(&self, quota: Quota) {
        or_panic(self.reconfigure(quota));
    }

    /// As [`set_quota`](Self::set_quota), for a quota or another algorithm.
    ///
    /// # Errors
    ///
    /// If the setting cannot be shared, or would change to or from `Concurrency`. Nothing has changed
    /// then.
    pub fn reconfigure(&self, setting: impl Into<Algorithm>) -> Result<(), ConfigError> {
        let _changing = lock(&self.named.changing);
        self.tier.plan.store(self.plan_for(setting.into())?);
        Ok(())
    }

    /// Gives one key a quota or algorithm of its own on this server, in every tier, until it is
    /// removed. [`Quota::unlimited`] exempts the key. What the key has spent stays spent.
    ///
    /// # Errors
    ///
    /// As [`reconfigure`](Self::reconfigure).
    pub fn set_override(
        &self,
        key: impl SharedKey,
        setting: impl Into<Algorithm>,
    ) -> Result<(), ConfigError> {
        let (limit, plan) = (self.limit(), self.plan_for(setting.into())?);
        limit.cache.replace_override(limit.cache.id(&KeyEncoder::of(key)), Some(plan));
        limit.flags.fetch_or(HAS_OVERRIDES, Relaxed);
        Ok(())
    }

    /// Returns a key to this limiter's quota, with what it has spent. Tells if it had an override.
    pub fn remove_override(&self, key: impl SharedKey) -> bool {
        let cache = &self.limit().cache;
        cache.replace_override(cache.id(&KeyEncoder::of(key)), None)
    }

    /// Adds a named tier on this server, such as a plan, or changes its quota. What a key has spent
    /// follows it from tier to tier.
    ///
    /// ```
    /// use tickgate::Quota;
    /// use tickgate::redis::{Redis, SharedLimiter};
    ///
    /// let users = SharedLimiter::new(&Redis::new("redis://localhost")?, "user", Quota::per_hour(10))?;
    /// users.set_tier("pro", Quota::per_hour(500))?;
    /// let limit_on = |plan| users.tier(plan).unwrap_or(&users).quota().count();
    /// assert_eq!((limit_on("free"), limit_on("pro")), (10, 500));
    /// # Ok::<(), tickgate::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`reconfigure`](Self::reconfigure), and past 64 tiers.
    pub fn set_tier(&self, name: &str, setting: impl Into<Algorithm>) -> Result<(), ConfigError> {
        let _changing = lock(&self.named.changing);
        if let Some(tier) = self.tier(name) {
            return tier.reconfigure(setting);
        } else if self.named_tiers().filter(|tier| tier.is_removed.load(Relaxed) == 0).count()
            == MAX_TIERS
        {
            return Err(ConfigError::new(format!(
                "expected at most {MAX_TIERS} tiers, found one more"
            )));
        }
        let limiter = self.with_quota(setting)?;
        if let Some(removed) = self.named_tiers().find(|tier| &*tier.name == name) {
            removed.limiter.tier.plan.store(limiter.tier.plan.load_full());
            removed.is_removed.store(0, Relaxed);
        } else {
            let end = self.named_tiers().last().map_or(&self.named.first, |last| &last.next);
            let (is_removed, next) = (AtomicU8::new(0), OnceLock::new());
            end.get_or_init(|| {
                Box::new(NamedTier { name: name.into(), limiter, is_removed, next })
            });
        }
        Ok(())
    }

    /// The tier that [`set_tier`](Self::set_tier) gave this name.
    pub fn tier(&self, name: &str) -> Option<&Self> {
        let tier = self.named_tiers().find(|tier| &*tier.name == name)?;
        (tier.is_removed.load(Relaxed) == 0).then_some(&tier.limiter)
    }

    /// A tier with no name, for a quota that is known only with the request. It is cheap to make.
    ///
    /// # Errors
    ///
    /// As [`reconfigure`](Self::reconfigure).
    pub fn with_quota(&self, setting: impl Into<Algorithm>) -> Result<Self, ConfigError> {
        let plan = self.plan_for(setting.into())?;
        self.limit().flags.fetch_or(HAS_TIERS, Relaxed);
        Ok(Self::enforcing(Arc::clone(self.limit()), plan))
    }

    /// Turns [shadow mode](crate::Builder::shadow) on or off on this server, in every tier.
    pub fn set_shadow(&self, shadow: bool) {
        self.limit().reporting.set_shadow(shadow);
    }

    pub(crate) fn algorithm(&self) -> Algorithm {
        self.tier.plan.load().algorithm
    }

    pub(super) fn enforcing(limit: Arc<Limit>, plan: Arc<Plan>) -> Self {
        Self { tier: Arc::new(Tier { limit, plan: ArcSwap::new(plan) }), named: Arc::default() }
    }

    fn plan_for(&self, setting: Algorithm) -> Result<Arc<Plan>, ConfigError> {
        self.limit().plan(setting.replacing(&self.algorithm())?)
    }

    fn named_tiers(&self) -> impl Iterator<Item = &NamedTier> {
        iter::successors(self.named.first.get(), |tier| tier.next.get()).map(|tier| &**tier)
    }
}

/// What a rules file changes when it is loaded again.
#[cfg(feature = "rules")]
impl SharedLimiter {
    pub(crate) fn remove_tier(&self, name: &str) {
        let tier = self.named_tiers().find(|tier| &*tier.name == name);
        tier.inspect(|tier| tier.is_removed.store(1, Relaxed));
    }

    pub(crate) fn set_lockout(&self, time: Option<std::time::Duration>) {
        self.limit().lockout.store(time.map_or(0, crate::time::nanos), Relaxed);
    }

    pub(crate) fn set_max_keys(&self, keys: Option<usize>) {
        self.limit().cache.max_keys.store(keys.unwrap_or(super::cache::DEFAULT_MAX_KEYS), Relaxed);
    }
}

#[cfg(feature = "__request")]
impl SharedLimiter {
    pub(crate) fn reporting(&self) -> &crate::limiter::Reporting {
        &self.limit().reporting
    }

    pub(crate) fn gives_permits(&self) -> bool {
        self.tier.plan.load().supply == super::plan::Supply::Permits
    }
}
