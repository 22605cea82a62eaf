//! Puts a plan in force. Each limit that keeps its name is changed in place, and keeps its spending.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::builder::RulesBuilder;
use super::plan::{CHECKED, Exceptions, LimitPlan, Plan};
use crate::algorithm::Family;
use crate::limiter::{DEFAULT_MAX_KEYS, LimiterInner, SavedLimit, StateFile};
use crate::request::{LimitSet, Local, RequestLimit, Site, Store, UnknownTiers};
use crate::{Algorithm, Builder, Concurrency, ConfigError, KeyedLimiter, Limiter};

/// Sets of limits by name.
pub(super) type Sets = HashMap<Box<str>, Arc<LimitSet>, ahash::RandomState>;

/// What the last reload left for the next.
#[derive(Default)]
pub(super) struct InForce {
    limits: HashMap<Box<str>, (LimitPlan, Arc<RequestLimit>)>,
    pub(super) state_file: Option<StateFile>,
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
    /// A relative `state_file` is in `directory`. After an error, nothing has changed.
    pub(super) fn change_to(
        &mut self,
        plan: Plan,
        directory: &Path,
        options: &RulesBuilder,
        unknown_tiers: &Arc<UnknownTiers>,
    ) -> Result<Built, ConfigError> {
        let names = crate::limiter::keep_names(plan.limits.keys().map(|name| &**name))?;
        let state_file = plan.state_file.filter(|_| !options.is_offline);
        let state_file = state_file
            .map(|path| StateFile::new(&directory.join(path), "a rules file".into()))
            .transpose()?;
        let plans = || names.iter().copied().zip(plan.limits.values());
        let mut fresh = match &state_file {
            Some(file) if state_file != self.state_file => {
                file.load(|saved| self.new_local_limits(plans(), saved, options))?
            }
            _ => self.new_local_limits(plans(), &[], options)?,
        };
        self.state_file = state_file;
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
            let limit = Arc::new(self.limit(name, &plan, fresh.remove(name), options));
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

    /// The local limiters, each with its limit's name.
    pub(super) fn local_limiters(&self) -> Vec<(Box<str>, Arc<LimiterInner>)> {
        let local =
            self.limits.iter().filter_map(|(name, (_, limit))| Some((name, limit.store.local()?)));
        local.map(|(name, local)| (name.clone(), Arc::clone(&local.inner))).collect()
    }

    /// The limit of this name, if its limiter can become that of `new`.
    fn reusable(&self, name: &str, new: &LimitPlan) -> Option<&(LimitPlan, Arc<RequestLimit>)> {
        let kind = |plan: &LimitPlan| {
            (plan.has_key(), plan.algorithm.family() == Family::Permits, plan.sharing)
        };
        self.limits.get(name).filter(|(old, _)| kind(old) == kind(new))
    }

    /// Builds the local limiters that cannot be reused, with what `saved` has for them.
    fn new_local_limits<'a>(
        &self,
        plans: impl Iterator<Item = (&'static str, &'a LimitPlan)>,
        saved: &[SavedLimit<'_>],
        options: &RulesBuilder,
    ) -> Result<HashMap<&'static str, Local>, ConfigError> {
        let is_new = |(name, plan): &(&str, &LimitPlan)| {
            plan.sharing.is_none() && self.reusable(name, plan).is_none()
        };
        let build = |(name, plan): (&'static str, &LimitPlan)| {
            let saved = saved.iter().find(|saved| saved.name == name);
            let max_keys = plan.has_key().then(|| plan.max_keys.unwrap_or(DEFAULT_MAX_KEYS));
            Ok((name, new_local(name, plan.algorithm, max_keys, saved, options)?))
        };
        plans.filter(|it| is_new(it)).map(build).collect()
    }

    fn limit(
        &self,
        name: &'static str,
        plan: &LimitPlan,
        fresh: Option<Local>,
        _options: &RulesBuilder,
    ) -> RequestLimit {
        let old = self.reusable(name, plan);
        let store = old.map(|(_, old)| old.store.clone()).or(fresh.map(Store::Local));
        #[cfg(feature = "redis")]
        let store = store.or_else(|| {
            let (sharing, (_, redis)) = plan.sharing.zip(self.redis.as_ref())?;
            sharing.store(redis, name, plan.algorithm, _options).ok()
        });
        let mut store = store.expect(CHECKED);
        let none = Exceptions::default();
        change(&mut store, plan, old.map_or(&none, |(old, _)| &old.exceptions)).expect(CHECKED);
        let queue = plan.max_queue.map(|places| {
            let places = Concurrency::new(places).into();
            match old.and_then(|(_, old)| old.queue.clone()) {
                Some(queue) => queue.inner.reconfigure(places).map(|()| queue),
                None => new_local(
                    "",
                    places,
                    plan.has_key().then_some(DEFAULT_MAX_KEYS),
                    None,
                    &RulesBuilder::default(),
                ),
            }
        });
        plan.limit(store, queue.transpose().expect(CHECKED))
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
    } else {
        store.local().inspect(|local| local.inner.budgets.set_striped(plan.striped));
    }
    Ok(())
}

/// It has keys if it has `max_keys`.
fn new_local(
    name: &'static str,
    algorithm: Algorithm,
    max_keys: Option<usize>,
    saved: Option<&SavedLimit<'_>>,
    options: &RulesBuilder,
) -> Result<Local, ConfigError> {
    fn common<L>(builder: Builder<L>, name: &'static str, options: &RulesBuilder) -> Builder<L> {
        #[cfg(feature = "metrics")]
        let builder = builder.metrics(options.is_counted);
        builder.name(name).clock(options.clock.clone())
    }
    let inner = match max_keys {
        Some(keys) => {
            let builder = KeyedLimiter::<String>::builder(algorithm)
                .max_keys(keys)
                .remember_keys(options.remembers_keys);
            common(builder, name, options).build_from(saved, None)?.inner
        }
        None => common(Limiter::builder(algorithm), name, options).build_from(saved, None)?.inner,
    };
    Ok(Local { inner, tiers: None, find_key: None })
}
