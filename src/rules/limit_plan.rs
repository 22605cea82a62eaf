//! One `[limits.NAME]` table, read and checked.

use std::collections::BTreeMap;

use http::HeaderName;

use super::node::{Fields, Node};
use crate::limiter::MAX_TIERS;
use crate::request::{Address, Addressing, KeySource, default_max_wait, parse_network, quoted};
use crate::time::{Nanos, nanos};
use crate::{
    Algorithm, Concurrency, ConfigError, FixedWindow, Gcra, LeakyBucket, Quota, SlidingLog,
    SlidingWindow, TokenBucket, WarmUp,
};

pub(super) const NEEDS_REDIS: &str = "if tickgate is built with the feature `redis`";

pub(super) const FIELDS: [&str; 19] = [
    "quota",
    "concurrency",
    "key",
    "algorithm",
    "max_wait",
    "shadow",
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

pub(super) struct LimitPlan {
    pub(super) algorithm: Algorithm,
    pub(super) key: KeySource,
    pub(super) max_wait: Nanos,
    pub(super) shared: bool,
    pub(super) shadow: bool,
    pub(super) max_keys: Option<usize>,
    pub(super) ignores_cost: bool,
    pub(super) overrides: BTreeMap<OverrideKey, Algorithm>,
    pub(super) tiers: BTreeMap<Box<str>, Algorithm>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum OverrideKey {
    Address(Address),
    Text(Box<str>),
}

impl LimitPlan {
    pub(super) fn read(table: &Node<'_>, addressing: &Addressing) -> Result<Self, ConfigError> {
        let fields = table.fields(&FIELDS)?;
        let (amount, method) = match (fields.get("quota"), fields.get("concurrency")) {
            (Some(quota), None) => (quota, fields.read("algorithm", |name| name.choice(&METHODS))?),
            (None, Some(permits)) => (permits, Some(Method::Concurrency)),
            (Some(_), Some(permits)) => {
                return Err(permits.error("a limit has `quota` or `concurrency`; make two limits"));
            }
            (None, None) => {
                return Err(table
                    .error("expected `quota` or `concurrency`; for example `quota = \"100/s\"`"));
            }
        };
        let method = method.unwrap_or(Method::Gcra);
        let key = fields.read("key", read_key)?.unwrap_or(KeySource::Everyone);

        let is_rate = method != Method::Concurrency;
        let has_key = !matches!(key, KeySource::Everyone);
        fields.only_if(is_rate, &["algorithm", "tiers", "ignore_cost"], "with `quota`")?;
        fields.only_if(has_key, &["overrides", "tiers", "max_keys"], "with `key`")?;
        for (owner, name, options) in OPTIONS {
            fields.only_if(method == owner, options, &format!("with `algorithm = \"{name}\"`"))?;
        }
        let shared = fields.flag("shared")?;
        fields.only_if(!shared || cfg!(feature = "redis"), &["shared"], NEEDS_REDIS)?;
        fields.only_if(shared, &["leased", "when_down", "servers"], "with `shared = true`")?;
        fields.only_if(!shared, &["max_wait", "concurrency"], "to a limit that is not shared")?;

        let algorithm = method.read(&fields, amount)?;
        let own = |amount: &Node<'_>| method.read(&fields, amount);
        let overrides = |table: &Node<'_>| read_overrides(table, &key, addressing, own);
        Ok(Self {
            algorithm,
            max_wait: fields
                .read("max_wait", Node::duration)?
                .map_or(default_max_wait(algorithm), nanos),
            shared,
            shadow: fields.flag("shadow")?,
            max_keys: fields.read("max_keys", at_least_one)?,
            ignores_cost: fields.flag("ignore_cost")?,
            overrides: fields.read("overrides", overrides)?.unwrap_or_default(),
            tiers: fields.read("tiers", |table| read_tiers(table, own))?.unwrap_or_default(),
            key,
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Gcra,
    TokenBucket,
    FixedWindow,
    SlidingWindow,
    SlidingLog,
    LeakyBucket,
    WarmUp,
    Concurrency,
}

const METHODS: [(&str, Method); 7] = [
    ("gcra", Method::Gcra),
    ("token_bucket", Method::TokenBucket),
    ("fixed_window", Method::FixedWindow),
    ("sliding_window", Method::SlidingWindow),
    ("sliding_log", Method::SlidingLog),
    ("leaky_bucket", Method::LeakyBucket),
    ("warm_up", Method::WarmUp),
];

/// The fields that belong to one algorithm.
const OPTIONS: [(Method, &str, &[&str]); 3] = [
    (Method::TokenBucket, "token_bucket", &["starting_at", "stepped"]),
    (Method::LeakyBucket, "leaky_bucket", &["at_once"]),
    (Method::WarmUp, "warm_up", &["warm_up", "cold_factor"]),
];

impl Method {
    /// This algorithm with the limit's options, for the `amount` of a limit, an override or a tier.
    fn read(self, fields: &Fields<'_>, amount: &Node<'_>) -> Result<Algorithm, ConfigError> {
        let quota = || amount.check(amount.text("a quota such as \"100/s\"")?.parse::<Quota>());
        let window = || match quota()? {
            quota if quota.burst() == quota.count() => Ok(quota),
            _ => Err(amount.error("a window admits its whole count at once; leave out the burst")),
        };
        let algorithm: Algorithm = match self {
            Self::Gcra => Gcra::new(quota()?).into(),
            Self::FixedWindow => FixedWindow::new(window()?).into(),
            Self::SlidingWindow => SlidingWindow::new(window()?).into(),
            Self::SlidingLog => SlidingLog::new(window()?).into(),
            Self::TokenBucket => {
                let quota = quota()?;
                let mut bucket = TokenBucket::new(quota);
                if let Some(level) = fields.read("starting_at", Node::number::<u64>)? {
                    bucket = bucket.starting_at(level.min(quota.burst()));
                }
                if fields.flag("stepped")? { bucket.stepped() } else { bucket }.into()
            }
            Self::LeakyBucket => {
                let at_once = fields.read("at_once", at_least_one)?.unwrap_or(1);
                LeakyBucket::new(quota()?).at_once(at_once).into()
            }
            Self::WarmUp => {
                let period = fields.read("warm_up", Node::duration)?.ok_or_else(|| {
                    amount.error("this algorithm needs its period; for example `warm_up = \"10s\"`")
                })?;
                let warm_up = WarmUp::new(quota()?, period);
                let factor = fields.read("cold_factor", Node::fraction)?;
                factor.map_or(warm_up, |factor| warm_up.cold_factor(factor)).into()
            }
            Self::Concurrency => match amount.as_text().map(str::parse::<Quota>) {
                Some(Ok(quota)) if quota.is_unlimited() => {
                    Algorithm::from(quota).replacing(&Concurrency::new(0).into())?
                }
                _ => Concurrency::new(amount.number()?).into(),
            },
        };
        amount.check(algorithm.validate())?;
        Ok(algorithm)
    }
}

pub(super) fn at_least_one<T: TryFrom<u64>>(node: &Node<'_>) -> Result<T, ConfigError> {
    if node.number::<u64>()? == 0 {
        Err(node.error("expected at least 1, found 0"))
    } else {
        node.number()
    }
}

fn read_key(node: &Node<'_>) -> Result<KeySource, ConfigError> {
    const WHAT: &str = "\"ip\" or \"header:NAME\"";
    let text = node.text(WHAT)?;
    let key = match text.split_once(':') {
        None => text.eq_ignore_ascii_case("ip").then_some(KeySource::Address),
        Some((kind, name)) => HeaderName::try_from(name.trim())
            .ok()
            .filter(|_| kind.trim().eq_ignore_ascii_case("header"))
            .map(KeySource::Header),
    };
    key.ok_or_else(|| node.error(format_args!("expected {WHAT}, found `{}`", quoted(text))))
}

fn read_overrides(
    table: &Node<'_>,
    source: &KeySource,
    addressing: &Addressing,
    algorithm: impl Fn(&Node<'_>) -> Result<Algorithm, ConfigError>,
) -> Result<BTreeMap<OverrideKey, Algorithm>, ConfigError> {
    let mut overrides = BTreeMap::new();
    for (key, amount) in table.secret_entries()? {
        if amount.is_table() {
            return Err(
                amount.error("a key that has a dot needs quotes, as in \"192.0.2.1\" = ...")
            );
        }
        let key = match (source, key.trim()) {
            (KeySource::Address, key) => parse_network(key)
                .ok()
                .and_then(|network| addressing.only_client(network))
                .map(OverrideKey::Address)
                .ok_or_else(|| amount.error("expected the key to be one client's address"))?,
            (_, "") => return Err(amount.error("an empty key is limited by its address")),
            (_, key) => OverrideKey::Text(key.into()),
        };
        if overrides.insert(key, algorithm(&amount)?).is_some() {
            return Err(amount.error("an earlier override is for the same client"));
        }
    }
    Ok(overrides)
}

fn read_tiers(
    table: &Node<'_>,
    algorithm: impl Fn(&Node<'_>) -> Result<Algorithm, ConfigError>,
) -> Result<BTreeMap<Box<str>, Algorithm>, ConfigError> {
    let entries = table.entries()?;
    if let Some((_, extra)) = entries.get(MAX_TIERS) {
        return Err(extra.error(format_args!("a limit has at most {MAX_TIERS} tiers")));
    }
    entries.iter().map(|(name, amount)| Ok((Box::from(*name), algorithm(amount)?))).collect()
}
