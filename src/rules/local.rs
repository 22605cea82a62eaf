//! The ordinary limiter behind a named limit, and how a reload changes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::RulesBuilder;
use super::plan::{CHECKED, LimitPlan};
use crate::algorithm::Family;
use crate::key::Fingerprint;
use crate::limiter::{DEFAULT_MAX_KEYS, LimiterInner};
use crate::request::{self, KeySource, Tiers};
use crate::time::nanos;
use crate::{Algorithm, Builder, Concurrency, KeyedLimiter, Limiter};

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
        let inner = if is_keyed {
            build(KeyedLimiter::<String>::builder(plan.algorithm), name, options).inner
        } else {
            build(Limiter::builder(plan.algorithm), name, options).inner
        };
        Self { inner, tiers: Arc::default(), overrides: BTreeMap::new() }.changed_to(plan)
    }

    pub(super) fn store(&self) -> request::Local {
        request::Local {
            inner: Arc::clone(&self.inner),
            tiers: Some(Arc::clone(&self.tiers) as _),
            find_key: None,
        }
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
        let store = self.store();
        let keys = plan.exceptions.by_key.iter();
        let overrides: BTreeMap<_, _> =
            keys.filter_map(|(key, &own)| Some((store.budget(None, key).key?, own))).collect();
        for (&key, &own) in &overrides {
            if self.overrides.get(&key) != Some(&own) {
                inner.set_override(key, own).expect(CHECKED);
            }
        }
        inner.reconfigure(plan.algorithm).expect(CHECKED);
        for &key in self.overrides.keys().filter(|key| !overrides.contains_key(key)) {
            inner.remove_override(key);
        }

        let tiers = plan.exceptions.tiers.iter().map(|(name, &algorithm)| {
            let tier = match self.tiers.get(name) {
                Some(tier) => tier.reconfigure(algorithm).map(|()| Arc::clone(tier)),
                None => inner.new_tier(algorithm),
            };
            (name.clone(), tier.expect(CHECKED))
        });
        let tiers = Arc::new(tiers.collect());
        inner.set_shadow(plan.shadow);
        inner.budgets.set_lockout(plan.lockout.map_or(0, nanos));
        if self.is_keyed() {
            inner.budgets.set_max_keys(plan.max_keys.unwrap_or(DEFAULT_MAX_KEYS));
            inner.budgets.set_when_full(plan.when_full);
        }
        Self { inner: Arc::clone(inner), tiers, overrides }
    }
}

fn build<L>(builder: Builder<L>, name: &'static str, options: &RulesBuilder) -> L {
    let builder = builder.name(name).clock(options.clock.clone());
    #[cfg(feature = "metrics")]
    let builder = builder.metrics(options.is_counted);
    builder.try_build().expect(CHECKED)
}

/// The bound on a limit's held requests. It keeps the places that `old` has given out.
pub(super) fn queue(plan: &LimitPlan, old: Option<&request::Local>) -> Option<request::Local> {
    let places = Concurrency::new(plan.max_queue?);
    let is_keyed = !plan.key.parts().is_empty();
    let inner = match old.filter(|old| old.inner.budgets.is_keyed() == is_keyed) {
        Some(old) => {
            old.inner.reconfigure(places.into()).map(|()| Arc::clone(&old.inner)).expect(CHECKED)
        }
        None if is_keyed => KeyedLimiter::<String>::new(places).inner,
        None => Limiter::new(places).inner,
    };
    Some(request::Local { inner, tiers: None, find_key: None })
}
