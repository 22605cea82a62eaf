//! The ordinary limiter behind a named limit, and how a reload changes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::RulesBuilder;
use super::limit_plan::{LimitPlan, OverrideKey};
use super::plan::CHECKED;
use crate::algorithm::{Family, Op};
use crate::key::Seeds;
use crate::limiter::LimiterInner;
use crate::request::{self, KeySource, Limit, Tiers};
use crate::table::Fingerprint;
use crate::{Algorithm, AsKey, Builder, Key, KeyedLimiter, Limiter};

type TierLimiters = BTreeMap<Box<str>, Arc<LimiterInner>>;

#[derive(Clone)]
pub(super) struct Local {
    inner: Arc<LimiterInner>,
    tiers: Arc<TierLimiters>,
    overrides: BTreeMap<Fingerprint, Algorithm>,
    default_max_keys: usize,
}

impl Tiers for TierLimiters {
    fn find(&self, name: &str) -> Option<&Arc<LimiterInner>> {
        self.get(name)
    }
}

impl Local {
    /// The limiter that `plan` asks for: `old` itself if it can be changed in place, else a new one
    /// that has spent what `old` has.
    pub(super) fn new(
        name: &'static str,
        plan: &LimitPlan,
        old: Option<&Self>,
        options: &RulesBuilder,
    ) -> Self {
        let is_keyed = !matches!(plan.key, KeySource::Everyone);
        let old = old.filter(|old| old.is_keyed() == is_keyed);
        if let Some(old) = old.filter(|old| old.inner.family == plan.algorithm.family()) {
            return old.changed_to(plan);
        }
        let seeds = old.map(|old| old.inner.seeds.clone());
        // Keys of type `IpAddr` are as wide as `String`s, so a limit can change from one to the other.
        let inner = if is_keyed {
            build(KeyedLimiter::<String>::builder(plan.algorithm), name, seeds, options).inner
        } else {
            build(Limiter::builder(plan.algorithm), name, seeds, options).inner
        };
        let default_max_keys = inner.budgets.sizes.max_keys;
        let blank =
            Self { inner, tiers: Arc::default(), overrides: BTreeMap::new(), default_max_keys };
        let new = blank.changed_to(plan);
        old.inspect(|old| new.inherit(old));
        new
    }

    pub(super) fn limit(&self, plan: &LimitPlan) -> Limit {
        Limit::Local(request::Local {
            tiers: Some(Arc::clone(&self.tiers) as _),
            max_wait: plan.max_wait,
            ignores_cost: plan.ignores_cost,
            ..request::Local::new(Arc::clone(&self.inner), plan.key.clone())
        })
    }

    /// If this limiter replaces `old`, makes each key have spent at least what it has there.
    pub(super) fn inherit(&self, old: &Self) {
        let is_rate = |local: &Self| local.inner.family != Family::Permits;
        let is_new = !Arc::ptr_eq(&self.inner, &old.inner);
        if !(is_new && is_rate(self) && is_rate(old) && self.is_keyed() == old.is_keyed()) {
            return;
        }
        let own_word = (!self.is_keyed()).then_some(None);
        for key in old.overrides.keys().copied().map(Some).chain(own_word) {
            catch_up(&self.inner, &old.inner, key);
        }
        let tiers = old.tiers.iter().filter_map(|(name, old)| Some((self.tiers.get(name)?, old)));
        for (new, old) in tiers.chain([(&self.inner, &old.inner)]) {
            // Listed first, since a visit holds a shard's lock.
            let mut keys = Vec::new();
            old.budgets.table.for_each(|key, _| keys.push(key));
            keys.into_iter().for_each(|key| catch_up(new, old, Some(key)));
        }
    }

    fn is_keyed(&self) -> bool {
        self.inner.budgets.sizes.wide_keys.is_some()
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
            let max_keys = plan.max_keys.unwrap_or(self.default_max_keys);
            inner.members().iter().for_each(|member| member.budgets.table.set_max_keys(max_keys));
        }
        Self { inner: Arc::clone(inner), tiers, overrides, ..*self }
    }
}

fn build<L>(
    builder: Builder<L>,
    name: &'static str,
    seeds: Option<Seeds>,
    options: &RulesBuilder,
) -> L {
    let mut builder = builder.name(name).clock(options.clock.clone());
    if let Some(seeds) = seeds {
        builder.seeds = seeds;
    }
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

/// As with any change of quota, this leaves a key with nothing at worst, not in debt.
fn catch_up(new: &LimiterInner, old: &LimiterInner, key: Option<Fingerprint>) {
    let spent_and_most =
        |inner: &LimiterInner| inner.budgets.run(key, Op::look(0)).verdict.spent_and_most();
    let ((was_spent, _), (spent, most)) = (spent_and_most(old), spent_and_most(new));
    new.budgets.run(key, Op::Charge { cost: was_spent.min(most).saturating_sub(spent) });
}
