//! The limits of a file that are kept in Redis: their settings, and their limiters through reloads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::RulesBuilder;
use super::plan::{CHECKED, FIELDS, Fields, LimitPlan, Node, at_least_one};
use crate::algorithm::Family;
use crate::redis::{Redis, SharedLimiter, WhenDown};
use crate::request::{Address, Quotas, RequestKey, Shared, Store};
use crate::{Algorithm, Clock, ConfigError};

/// What a file says about Redis.
pub(super) struct Sharing {
    server: Option<Server>,
    limits: BTreeMap<Box<str>, Setup>,
}

#[derive(Clone, PartialEq)]
struct Server {
    url: String,
    deadline: Option<Duration>,
    prefix: Option<String>,
}

/// The settings that a shared limiter cannot change once it is built.
#[derive(Clone, Copy, PartialEq)]
struct Setup {
    family: Family,
    leased: bool,
    when_down: WhenDown,
    max_keys: Option<usize>,
}

impl Sharing {
    /// Builds each limiter once, with no I/O, to find what Redis cannot enforce.
    pub(super) fn read(
        top: &Fields<'_>,
        plans: &BTreeMap<Box<str>, LimitPlan>,
    ) -> Result<Self, ConfigError> {
        let server = top.read("redis", |url| Server::read(top, url))?;
        let mut limits = BTreeMap::new();
        let tables = top.read("limits", Node::entries)?.unwrap_or_default();
        for (name, table) in tables.iter().filter(|(name, _)| plans[*name].shared) {
            let (fields, plan) = (table.fields(FIELDS)?, &plans[*name]);
            let place = fields.get("shared").unwrap_or(table);
            let (_, redis) = server.as_ref().ok_or_else(|| {
                place.error("a shared limit needs `redis = \"redis://...\"` at the top of the file")
            })?;
            let setup = Setup::read(&fields, plan)?;
            let own = setup.build(redis, "trial", plan, &RulesBuilder::default());
            place.check(own.and_then(|own| quotas(own, plan, None)))?;
            limits.insert(Box::from(*name), setup);
        }
        Ok(Self { server: server.map(|(server, _)| server), limits })
    }
}

impl Server {
    /// Tries each setting as it is added, so that an error has the right line.
    fn read(top: &Fields<'_>, url: &Node<'_>) -> Result<(Self, Redis), ConfigError> {
        let text = url.text("a URL such as \"redis://localhost\"")?;
        let mut server = Self { url: text.into(), deadline: None, prefix: None };
        let clock = Clock::default();
        let mut redis = url.check(server.handle(&clock))?;
        if let Some(deadline) = top.get("redis_deadline") {
            server.deadline = Some(deadline.duration()?);
            redis = deadline.check(server.handle(&clock))?;
        }
        if let Some(prefix) = top.get("redis_prefix") {
            server.prefix = Some(prefix.text("a prefix")?.into());
            redis = prefix.check(server.handle(&clock))?;
        }
        Ok((server, redis))
    }

    fn handle(&self, clock: &Clock) -> Result<Redis, ConfigError> {
        let mut builder = Redis::builder(&self.url);
        if let Some(deadline) = self.deadline {
            builder = builder.deadline(deadline);
        }
        if let Some(prefix) = &self.prefix {
            builder = builder.prefix(prefix);
        }
        if let Some(clock) = clock.as_manual() {
            builder = builder.clock(clock.clone());
        }
        builder.build()
    }
}

impl Setup {
    fn read(fields: &Fields<'_>, plan: &LimitPlan) -> Result<Self, ConfigError> {
        let policies = [
            ("local", Some(WhenDown::Local)),
            ("local_share", None),
            ("admit", Some(WhenDown::Admit)),
            ("refuse", Some(WhenDown::Refuse)),
        ];
        let servers = fields.read("servers", at_least_one)?;
        let when_down = fields.read("when_down", |policy| {
            let missing =
                || policy.error("expected the number of servers too, as in `servers = 3`");
            policy.choice(&policies)?.or(servers.map(WhenDown::LocalShare)).ok_or_else(missing)
        })?;
        let is_share = matches!(when_down, Some(WhenDown::LocalShare(_)));
        fields.only_if(is_share, &["servers"], "with `when_down = \"local_share\"`")?;
        Ok(Self {
            family: plan.algorithm.family(),
            leased: fields.flag("leased")?,
            when_down: when_down.unwrap_or_default(),
            max_keys: plan.max_keys,
        })
    }

    fn build(
        self,
        redis: &Redis,
        name: &'static str,
        plan: &LimitPlan,
        _options: &RulesBuilder,
    ) -> Result<SharedLimiter, ConfigError> {
        let mut builder = SharedLimiter::builder(redis, name, plan.algorithm);
        if let Some(keys) = self.max_keys {
            builder = builder.max_keys(keys);
        }
        #[cfg(feature = "metrics")]
        let builder = builder.metrics(_options.is_counted);
        builder.leased(self.leased).when_down(self.when_down).build()
    }
}

/// The limit under each quota of `plan`. Those that `old` has are changed in place.
fn quotas(
    own: SharedLimiter,
    plan: &LimitPlan,
    old: Option<&Quotas>,
) -> Result<Quotas, ConfigError> {
    if plan.shadow {
        own.set_shadow(true);
    }
    own.reconfigure(plan.algorithm)?;
    let under = |algorithm: Algorithm, old: Option<&SharedLimiter>| match old {
        Some(old) => old.reconfigure(algorithm).map(|()| old.clone()),
        None => own.with_quota(algorithm),
    };
    let mut new = Quotas::new(own.clone());
    for (name, &algorithm) in &plan.exceptions.tiers {
        new.tiers.insert(name.clone(), under(algorithm, old.and_then(|old| old.tiers.get(name)))?);
    }
    for (key, &algorithm) in &plan.exceptions.by_key {
        match key {
            RequestKey::Address(address) => {
                let address = &Address::of(*address);
                let old = old.and_then(|old| old.by_address.get(address));
                new.by_address.insert(*address, under(algorithm, old)?)
            }
            key => {
                let text = &Box::<str>::from(key.to_string());
                let old = old.and_then(|old| old.by_text.get(text));
                new.by_text.insert(text.clone(), under(algorithm, old)?)
            }
        };
    }
    own.set_shadow(plan.shadow);
    Ok(new)
}

/// The shared limits in force. What was spent is in Redis, but a limiter that is kept through a
/// reload also keeps its connection, its leases, and its counts from while Redis was down.
#[derive(Default)]
pub(super) struct SharedLimits {
    redis: Option<(Server, Redis)>,
    limits: BTreeMap<&'static str, (Setup, Arc<Quotas>)>,
}

impl SharedLimits {
    pub(super) fn update<'a>(
        &mut self,
        sharing: &Sharing,
        plans: impl Iterator<Item = (&'static str, &'a LimitPlan)>,
        options: &RulesBuilder,
    ) {
        if self.redis.as_ref().map(|(server, _)| server) != sharing.server.as_ref() {
            let open =
                |server: &Server| (server.clone(), server.handle(&options.clock).expect(CHECKED));
            *self = Self { redis: sharing.server.as_ref().map(open), limits: BTreeMap::new() };
        }
        let Some((_, redis)) = &self.redis else { return };
        let update = |(name, plan): (&'static str, &LimitPlan)| {
            let setup = *sharing.limits.get(name)?;
            let old = self.limits.get(name).filter(|old| old.0 == setup).map(|old| &*old.1);
            let own = match old {
                Some(old) => old.own.clone(),
                None => setup.build(redis, name, plan, options).expect(CHECKED),
            };
            Some((name, (setup, Arc::new(quotas(own, plan, old).expect(CHECKED)))))
        };
        self.limits = plans.filter_map(update).collect();
    }

    pub(super) fn store(&self, name: &'static str, plan: &LimitPlan) -> Store {
        Store::Shared(Shared::new(Arc::clone(&self.limits[name].1), name, plan.shadow))
    }

    pub(super) fn redis(&self) -> Option<Redis> {
        self.redis.as_ref().map(|(_, redis)| redis.clone())
    }
}
