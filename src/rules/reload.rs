//! Puts a plan in force. Each limit that keeps its name is changed in place, and keeps its spending.

use std::collections::HashMap;
use std::sync::Arc;

use super::builder::RulesBuilder;
use super::plan::{CHECKED, Exceptions, LimitPlan, Plan};
use crate::algorithm::Family;
use crate::request::{LimitSet, Local, RequestLimit, Site, Store, UnknownTiers};
use crate::{Algorithm, Builder, Concurrency, ConfigError, KeyedLimiter, Limiter};

/// Sets of limits by name.
pub(super) type Sets = HashMap<Box<str>, Arc<LimitSet>, ahash::RandomState>;

/// What the last reload left for the next.
#[derive(Default)]
pub(super) struct InForce {
    limits: HashMap<Box<str>, (LimitPlan, Arc<RequestLimit>)>,
    #[cfg(feature = "redis")]
    pub(super) redis: Option<(super::plan::Server, crate::redis::Redis)>,
}

/// What requests are put to.
pub(super) struct Built {
    pub(super) resources: Sets,
    /// Each limit in a set of its own.
    pub(super) limits: Sets,
}

impl InForce {
    pub(super) fn change_to(
        &mut self,
        plan: Plan,
        options: &RulesBuilder,
        unknown_tiers: &Arc<UnknownTiers>,
    ) -> Result<Built, ConfigError> {
        let names = super::names::keep(plan.limits.keys().map(|name| &**name))?;
        #[cfg(feature = "redis")]
        self.connect_to(plan.server.filter(|_| !options.is_offline), options);

        let tiers = plan.limits.values().flat_map(|plan| plan.exceptions.named_tiers());
        let site = Arc::new(Site {
            tiers: Some((tiers.map(Box::from).collect(), Arc::clone(unknown_tiers))),
            addressing: plan.addressing,
            exempt: plan.exempt,
            on_decision: options.on_decision.clone(),
        });
        let limit = |(name, plan): (&'static str, LimitPlan)| {
            let limit = Arc::new(self.limit(name, &plan, options));
            (Box::from(name), (plan, limit))
        };
        self.limits = names.into_iter().zip(plan.limits.into_values()).map(limit).collect();

        let set = |listed: &[Box<str>]| {
            let listed = listed.iter().map(|name| Arc::clone(&self.limits[name].1)).collect();
            Arc::new(LimitSet::new(listed, Arc::clone(&site)).expect(CHECKED))
        };
        Ok(Built {
            resources: plan
                .resources
                .into_iter()
                .map(|(name, listed)| (name, set(&listed)))
                .collect(),
            limits: self
                .limits
                .keys()
                .map(|name| (name.clone(), set(std::slice::from_ref(name))))
                .collect(),
        })
    }

    fn limit(&self, name: &'static str, plan: &LimitPlan, options: &RulesBuilder) -> RequestLimit {
        let old = self.limits.get(name).filter(|(old, _)| can_change(old, plan));
        let mut store =
            old.map_or_else(|| self.new_store(name, plan, options), |(_, old)| old.store.clone());
        let none = Exceptions::default();
        change(&mut store, plan, old.map_or(&none, |(old, _)| &old.exceptions)).expect(CHECKED);
        let queue = plan.max_queue.map(|places| match old.and_then(|(_, old)| old.queue.clone()) {
            Some(queue) => queue
                .inner
                .reconfigure(Concurrency::new(places).into())
                .map(|()| queue)
                .expect(CHECKED),
            None => new_local(
                Concurrency::new(places).into(),
                plan.has_key(),
                "",
                &RulesBuilder::default(),
            ),
        });
        plan.limit(store, queue)
    }

    fn new_store(&self, name: &'static str, plan: &LimitPlan, options: &RulesBuilder) -> Store {
        #[cfg(feature = "redis")]
        if let Some((sharing, (_, redis))) = plan.sharing.zip(self.redis.as_ref()) {
            return sharing.store(redis, name, plan.algorithm, options).expect(CHECKED);
        }
        Store::Local(new_local(plan.algorithm, plan.has_key(), name, options))
    }

    /// The shared limits outlast a reload only if their connection does.
    #[cfg(feature = "redis")]
    fn connect_to(&mut self, server: Option<super::plan::Server>, options: &RulesBuilder) {
        if self.redis.as_ref().map(|(server, _)| server) != server.as_ref() {
            self.limits.retain(|_, (plan, _)| plan.sharing.is_none());
            self.redis =
                server.map(|server| (server.clone(), server.redis(&options.clock).expect(CHECKED)));
        }
    }
}

/// Whether the limiter of `old` can become that of `new`.
fn can_change(old: &LimitPlan, new: &LimitPlan) -> bool {
    let kind = |plan: &LimitPlan| {
        (plan.has_key(), plan.algorithm.family() == Family::Permits, plan.sharing)
    };
    kind(old) == kind(new)
}

/// Overrides are set before the quota changes and removed after it, so that no key's spending is
/// cut down to a quota that it only passes through.
fn change(store: &mut Store, plan: &LimitPlan, old: &Exceptions) -> Result<(), ConfigError> {
    // A quota on trial must not be enforced while it is being put in.
    if plan.shadow {
        store.set_shadow(true);
    }
    let new = &plan.exceptions;
    for (key, &own) in new.by_key.iter().filter(|&(key, own)| old.by_key.get(key) != Some(own)) {
        store.set_override(key, own)?;
    }
    store.reconfigure(plan.algorithm)?;
    for key in old.by_key.keys().filter(|key| !new.by_key.contains_key(key)) {
        store.remove_override(key);
    }
    store.set_tiers(&new.tiers, &old.tiers)?;
    store.set_shadow(plan.shadow);
    store.set_lockout(plan.lockout);
    if plan.has_key() {
        store.set_max_keys(plan.max_keys);
        store.local().inspect(|local| local.inner.budgets.set_when_full(plan.when_full));
    }
    Ok(())
}

fn new_local(
    algorithm: Algorithm,
    has_key: bool,
    name: &'static str,
    options: &RulesBuilder,
) -> Local {
    fn build<L>(builder: Builder<L>, name: &'static str, options: &RulesBuilder) -> L {
        let builder = builder.name(name).clock(options.clock.clone());
        #[cfg(feature = "metrics")]
        let builder = builder.metrics(options.is_counted);
        builder.try_build().expect(CHECKED)
    }
    let inner = if has_key {
        build(KeyedLimiter::<String>::builder(algorithm), name, options).inner
    } else {
        build(Limiter::builder(algorithm), name, options).inner
    };
    Local { inner, tiers: None, find_key: None }
}
