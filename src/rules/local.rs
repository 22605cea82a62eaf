//! The ordinary limiter behind a named limit, and how a reload changes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::RulesBuilder;
use super::limit_plan::{LimitPlan, OverrideKey};
use super::plan::CHECKED;
use crate::algorithm::Family;
use crate::key::Fingerprint;
use crate::key::Seeds;
use crate::limiter::LimiterInner;
use crate::request::{self, KeySource, Limit, Tiers};
use crate::{Algorithm, AsKey, Builder, Key, KeyedLimiter, Limiter};

type TierLimiters = BTreeMap<Box<str>, Arc<LimiterInner>>;

#[derive(Clone)]
pub(super) struct Local {
    inner: Arc<LimiterInner>,
    tiers: Arc<TierLimiters>,
    overrides: BTreeMap<Fingerprint, Algorithm>,
}

impl Tiers for TierLimiters {
    fn find(&self, name: &str) -> Option<&Arc<LimiterInner>> {
        self.get(name)
    }
}

impl Local {
    /// The limiter that `plan` asks for: `old` itself if it can be changed in place.
    pub(super) fn new(
        name: &'static str,
        plan: &LimitPlan,
        old: Option<&Self>,
        options: &RulesBuilder,
    ) -> Self {
        let is_keyed = !matches!(plan.key, KeySource::Everyone);
        let old = old.filter(|old| old.is_keyed() == is_keyed);
        let gives_permits = plan.algorithm.family() == Family::Permits;
        if let Some(old) = old.filter(|old| old.inner.budgets.gives_permits() == gives_permits) {
            return old.changed_to(plan);
        }
        // Keys of type `IpAddr` are as wide as `String`s, so a limit can change from one to the other.
        let inner = if is_keyed {
            build(KeyedLimiter::<String>::builder(plan.algorithm), name, options).inner
        } else {
            build(Limiter::builder(plan.algorithm), name, options).inner
        };
        Self { inner, tiers: Arc::default(), overrides: BTreeMap::new() }.changed_to(plan)
    }

    pub(super) fn limit(&self, plan: &LimitPlan) -> Limit {
        Limit::Local(request::Local {
            tiers: Some(Arc::clone(&self.tiers) as _),
            max_wait: plan.max_wait,
            ignores_cost: plan.ignores_cost,
            ..request::Local::new(Arc::clone(&self.inner), plan.key.clone())
        })
    }

    fn is_keyed(&self) -> bool {
        self.inner.budgets.is_keyed()
    }

    /// Overrides are set before the quota changes and removed after it, so that no key's spending is
    /// cut down to a quota that it only passes through.
    fn changed_to(&self, plan: &LimitPlan) -> Self {
        let inner = &self.inner;
        // A quota on trial must not be enforced while it is being put in.
        if plan.shadow {
            inner.set_shadow(true);
        }
        let overrides: BTreeMap<_, _> = plan
            .overrides
            .iter()
            .map(|(key, &own)| (fingerprint(key, &inner.seeds), own))
            .collect();
        for (&key, &own) in &overrides {
            if self.overrides.get(&key) != Some(&own) {
                inner.set_override(key, own).expect(CHECKED);
            }
        }
        inner.reconfigure(plan.algorithm).expect(CHECKED);
        for &key in self.overrides.keys().filter(|key| !overrides.contains_key(key)) {
            inner.remove_override(key);
        }

        let tiers = plan.tiers.iter().map(|(name, &algorithm)| {
            let tier = match self.tiers.get(name) {
                Some(tier) => tier.reconfigure(algorithm).map(|()| Arc::clone(tier)),
                None => inner.new_tier(algorithm),
            };
            (name.clone(), tier.expect(CHECKED))
        });
        let tiers = Arc::new(tiers.collect());
        inner.set_shadow(plan.shadow);
        if self.is_keyed() {
            inner.budgets.set_max_keys(plan.max_keys.unwrap_or(crate::limiter::DEFAULT_MAX_KEYS));
        }
        Self { inner: Arc::clone(inner), tiers, overrides }
    }
}

fn build<L>(builder: Builder<L>, name: &'static str, options: &RulesBuilder) -> L {
    let builder = builder.name(name).clock(options.clock.clone());
    #[cfg(feature = "metrics")]
    let builder = builder.metrics(options.counted);
    builder.try_build().expect(CHECKED)
}

fn fingerprint(key: &OverrideKey, seeds: &Seeds) -> Fingerprint {
    match key {
        OverrideKey::Address(address) => address.ip().to_fingerprint(seeds),
        OverrideKey::Text(text) => AsKey::<String>::fingerprint(&&**text, seeds),
    }
}
