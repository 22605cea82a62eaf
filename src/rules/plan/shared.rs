//! What a file says about Redis.

use std::time::Duration;

use super::node::{Fields, Node, at_least_one};
use crate::redis::{Redis, SharedLimiter, WhenDown};
use crate::request::{Shared, Store};
use crate::rules::builder::RulesBuilder;
use crate::{Algorithm, Clock, ConfigError};

#[derive(Clone, PartialEq)]
pub(crate) struct Server {
    url: String,
    deadline: Option<Duration>,
    prefix: Option<String>,
}

/// The settings that a shared limiter cannot change once it is built.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Sharing {
    leased: bool,
    when_down: WhenDown,
}

impl Server {
    /// Tries each setting as it is added, so that an error has the right line.
    pub(super) fn read(top: &Fields<'_>, url: &Node<'_>) -> Result<Self, ConfigError> {
        let text = url.text("a URL such as \"redis://localhost\"")?;
        let mut server = Self { url: text.into(), deadline: None, prefix: None };
        let clock = Clock::default();
        url.check(server.redis(&clock))?;
        if let Some(deadline) = top.get("redis_deadline") {
            server.deadline = Some(deadline.duration()?);
            deadline.check(server.redis(&clock))?;
        }
        if let Some(prefix) = top.get("redis_prefix") {
            server.prefix = Some(prefix.text("a prefix")?.into());
            prefix.check(server.redis(&clock))?;
        }
        Ok(server)
    }

    /// It does no I/O.
    pub(crate) fn redis(&self, clock: &Clock) -> Result<Redis, ConfigError> {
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

impl Sharing {
    /// Builds a limiter and tries each of the limit's `settings` on it, to find what Redis cannot
    /// enforce. The first is the limit's own.
    pub(super) fn read(
        fields: &Fields<'_>,
        place: &Node<'_>,
        server: Option<&Server>,
        (own, others): (Algorithm, impl Iterator<Item = Algorithm>),
    ) -> Result<Self, ConfigError> {
        let server = server.ok_or_else(|| {
            place.error("a shared limit needs `redis = \"redis://...\"` at the top of the file")
        })?;
        let sharing = Self { leased: fields.flag("leased")?, when_down: read_when_down(fields)? };
        let redis = place.check(server.redis(&Clock::default()))?;
        let trial = place.check(sharing.store(&redis, "trial", own, &RulesBuilder::default()))?;
        for setting in others {
            place.check(trial.reconfigure(setting))?;
        }
        Ok(sharing)
    }

    pub(crate) fn store(
        self,
        redis: &Redis,
        name: &'static str,
        algorithm: Algorithm,
        _options: &RulesBuilder,
    ) -> Result<Store, ConfigError> {
        let builder = SharedLimiter::builder(redis, name, algorithm);
        #[cfg(feature = "metrics")]
        let builder = builder.metrics(_options.is_counted);
        let limiter = builder.leased(self.leased).when_down(self.when_down).build()?;
        Ok(Store::Shared(Shared { limiter, ask_by_key: None }))
    }
}

fn read_when_down(fields: &Fields<'_>) -> Result<WhenDown, ConfigError> {
    let policies = [
        ("local", Some(WhenDown::Local)),
        ("local_share", None),
        ("admit", Some(WhenDown::Admit)),
        ("refuse", Some(WhenDown::Refuse)),
    ];
    let servers = fields.read("servers", at_least_one)?;
    let when_down = fields.read("when_down", |policy| {
        let missing = || policy.error("expected the number of servers too, as in `servers = 3`");
        policy.choice(&policies)?.or(servers.map(WhenDown::LocalShare)).ok_or_else(missing)
    })?;
    let is_share = matches!(when_down, Some(WhenDown::LocalShare(_)));
    fields.only_if(is_share, &["servers"], "with `when_down = \"local_share\"`")?;
    Ok(when_down.unwrap_or_default())
}
