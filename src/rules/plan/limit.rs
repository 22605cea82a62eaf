//! One `[limits.NAME]` table, read and checked.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::algorithm::read_algorithm;
use super::condition::read_conditions;
use super::key::read_key;
use super::node::{Node, at_least_one};
use super::overrides::Exceptions;
use super::shared::{Server, Sharing};
use crate::request::{
    Condition, KeySource, Local, Part, Prefixes, RequestLimit, Statuses, Store, WhenMissing,
    default_max_wait,
};
use crate::rules::builder::RulesBuilder;
use crate::time::{Nanos, nanos};
use crate::{Algorithm, ConfigError, WhenFull};

pub(super) const NEEDS_REDIS: &str = "if tickgate is built with the feature `redis`";

const FIELDS: &[&str] = &[
    "quota",
    "concurrency",
    "key",
    "when",
    "unless",
    "when_missing",
    "algorithm",
    "max_wait",
    "max_queue",
    "refund_on",
    "lockout",
    "time_zone",
    "when_full",
    "shadow",
    "striped",
    "max_keys",
    "ignore_cost",
    "overrides",
    "tiers",
    "starting_at",
    "stepped",
    "at_once",
    "warm_up",
    "cold_factor",
    "shared",
    "leased",
    "when_down",
    "servers",
];

const WHEN_MISSING: [(&str, WhenMissing); 3] = [
    ("address", WhenMissing::UseAddress),
    ("skip", WhenMissing::Skip),
    ("refuse", WhenMissing::Refuse),
];

const WHEN_FULL: [(&str, WhenFull); 3] = [
    ("evict_lightest", WhenFull::EvictLightest),
    ("refuse", WhenFull::Refuse),
    ("admit", WhenFull::Admit),
];

/// What a limit takes from the rest of the file, and from the builder.
pub(super) struct Context<'a> {
    pub(super) prefixes: Prefixes,
    pub(super) server: Option<&'a Server>,
    pub(super) options: &'a RulesBuilder,
}

pub(crate) struct LimitPlan {
    pub(crate) algorithm: Algorithm,
    pub(crate) exceptions: Exceptions,
    pub(crate) key: KeySource,
    pub(crate) max_wait: Nanos,
    pub(crate) max_queue: Option<u32>,
    pub(crate) sharing: Option<Sharing>,
    pub(crate) shadow: bool,
    pub(crate) striped: bool,
    pub(crate) max_keys: Option<usize>,
    pub(crate) when_full: WhenFull,
    pub(crate) lockout: Option<Duration>,
    when: Vec<Arc<Condition>>,
    unless: Vec<Arc<Condition>>,
    when_missing: WhenMissing,
    refund_on: Option<Statuses>,
    ignores_cost: bool,
}

impl LimitPlan {
    pub(super) fn read(table: &Node<'_>, context: &Context<'_>) -> Result<Self, ConfigError> {
        let Context { prefixes, server, options } = *context;
        let fields = table.fields(FIELDS)?;
        let (choice, amount) = read_algorithm(table, &fields)?;
        let conditions = |name| fields.read(name, |node| read_conditions(node, prefixes));
        let when = conditions("when")?.unwrap_or_default();
        let key = fields
            .read("key", |key| read_key(key, prefixes, &when))?
            .unwrap_or(KeySource::Everyone);

        let is_rate = fields.get("quota").is_some();
        let can_be_missing =
            |part: &Part| !matches!(part, Part::Address(_) | Part::Path | Part::Method);
        fields.only_if(
            is_rate,
            &["algorithm", "ignore_cost", "refund_on", "lockout"],
            "with `quota`",
        )?;
        fields.only_if(
            !key.parts().is_empty(),
            &["overrides", "tiers", "max_keys", "when_full"],
            "with `key`",
        )?;
        fields.only_if(
            key.parts().iter().any(can_be_missing),
            &["when_missing"],
            "with a `key` that a request can lack",
        )?;
        fields.only_if(
            is_rate && key.parts().is_empty(),
            &["striped"],
            "with `quota` and no `key`",
        )?;
        let shared = fields.flag("shared")?;
        fields.only_if(
            !shared || cfg!(feature = "redis") || options.is_offline,
            &["shared"],
            NEEDS_REDIS,
        )?;
        fields.only_if(shared, &["leased", "when_down", "servers"], "with `shared = true`")?;
        fields.only_if(!shared, &["when_full", "striped"], "to a limit that is not shared")?;

        let read_amount = |amount: &Node<'_>| choice.read(&fields, amount);
        let algorithm = read_amount(&amount)?;
        let max_wait =
            fields.read("max_wait", Node::duration)?.map_or(default_max_wait(algorithm), nanos);
        fields.only_if(max_wait > 0, &["max_queue"], "with `max_wait`")?;
        let mut exceptions = Exceptions::default();
        fields.read("tiers", |table| exceptions.read_tiers(table, &read_amount))?;
        fields.read("overrides", |table| {
            exceptions.read_overrides(table, (&key, prefixes), &options.clock, &read_amount)
        })?;
        if algorithm.adaptive_bounds().is_some() && (shared || fields.get("key").is_some()) {
            return Err(amount.error("an adaptive limit is for one backend as this process sees it, so it has no `key` and is not `shared`"));
        }
        let others = exceptions.tiers.values().chain(exceptions.by_key.values()).copied();
        let sharing = fields.get("shared").filter(|_| shared);
        let sharing = sharing
            .map(|place| Sharing::read(&fields, place, server, (algorithm, others)))
            .transpose()?;
        Ok(Self {
            algorithm,
            exceptions,
            key,
            max_wait,
            max_queue: fields.read("max_queue", at_least_one)?,
            sharing: sharing.filter(|_| !options.is_offline),
            striped: fields.flag("striped")?,
            shadow: fields.flag("shadow")?,
            max_keys: fields.read("max_keys", at_least_one)?,
            when_full: fields
                .read("when_full", |node| node.choice(&WHEN_FULL))?
                .unwrap_or_default(),
            lockout: fields.read("lockout", Node::duration)?.filter(|time| !time.is_zero()),
            when,
            unless: conditions("unless")?.unwrap_or_default(),
            when_missing: fields
                .read("when_missing", |node| node.choice(&WHEN_MISSING))?
                .unwrap_or(WhenMissing::UseAddress),
            refund_on: fields
                .read("refund_on", |node| node.each(read_statuses))?
                .map(Statuses::from),
            ignores_cost: fields.flag("ignore_cost")? || !is_rate,
        })
    }

    pub(crate) fn has_key(&self) -> bool {
        !self.key.parts().is_empty()
    }

    /// The limit as requests meet it, once its limiters are built.
    pub(crate) fn limit(&self, store: Store, queue: Option<Local>) -> RequestLimit {
        RequestLimit {
            when_missing: self.when_missing,
            max_wait: self.max_wait,
            ignores_cost: self.ignores_cost,
            when: self.when.clone(),
            unless: self.unless.clone(),
            overrides: self.exceptions.by_tier.clone(),
            refund_on: self.refund_on.clone(),
            queue,
            ..RequestLimit::new(store, self.key.clone())
        }
    }
}

/// `"2xx"`, or one status.
fn read_statuses(node: &Node<'_>) -> Result<RangeInclusive<u16>, ConfigError> {
    let text = node.as_text().map(|text| text.trim().to_ascii_lowercase());
    let range = match text.as_deref().map(|text| text.strip_suffix("xx").ok_or(text)) {
        Some(Ok(class)) => {
            class.parse::<u8>().ok().map(u16::from).map(|class| class * 100..=class * 100 + 99)
        }
        Some(Err(status)) => status.parse().ok().map(|status| status..=status),
        None => node.number().ok().map(|status| status..=status),
    };
    range
        .filter(|range| (100..600).contains(range.start()))
        .ok_or_else(|| node.error("expected a status such as 304, or a class such as \"2xx\""))
}
