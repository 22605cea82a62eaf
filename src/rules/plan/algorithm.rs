//! A limit's algorithm, and its quota or number of permits.

use super::node::{Fields, Node, at_least_one};
use crate::{
    Algorithm, Concurrency, ConfigError, FixedWindow, Gcra, LeakyBucket, Quota, SlidingLog,
    SlidingWindow, TokenBucket, WarmUp,
};

/// The algorithm that a limit chooses, and the field that has its amount.
pub(super) fn read_algorithm<'a>(
    table: &Node<'a>,
    fields: &Fields<'a>,
) -> Result<(Choice, Node<'a>), ConfigError> {
    let (choice, amount) = match (fields.get("quota"), fields.get("concurrency")) {
        (Some(quota), None) => {
            (fields.read("algorithm", |name| name.choice(&CHOICES))?.unwrap_or(Choice::Gcra), quota)
        }
        (None, Some(permits)) => (Choice::Concurrency, permits),
        (Some(_), Some(permits)) => {
            return Err(permits.error("a limit has `quota` or `concurrency`; make two limits"));
        }
        (None, None) => {
            return Err(
                table.error("expected `quota` or `concurrency`; for example `quota = \"100/s\"`")
            );
        }
    };
    for (owner, name, options) in OPTIONS {
        fields.only_if(choice == owner, options, &format!("with `algorithm = \"{name}\"`"))?;
    }
    Ok((choice, amount.clone()))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Choice {
    Gcra,
    TokenBucket,
    FixedWindow,
    SlidingWindow,
    SlidingLog,
    LeakyBucket,
    WarmUp,
    Concurrency,
}

const CHOICES: [(&str, Choice); 7] = [
    ("gcra", Choice::Gcra),
    ("token_bucket", Choice::TokenBucket),
    ("fixed_window", Choice::FixedWindow),
    ("sliding_window", Choice::SlidingWindow),
    ("sliding_log", Choice::SlidingLog),
    ("leaky_bucket", Choice::LeakyBucket),
    ("warm_up", Choice::WarmUp),
];

/// The fields that belong to one algorithm.
const OPTIONS: [(Choice, &str, &[&str]); 4] = [
    (Choice::FixedWindow, "fixed_window", &["time_zone"]),
    (Choice::TokenBucket, "token_bucket", &["starting_at", "stepped"]),
    (Choice::LeakyBucket, "leaky_bucket", &["at_once"]),
    (Choice::WarmUp, "warm_up", &["warm_up", "cold_factor"]),
];

impl Choice {
    /// This algorithm with the limit's options, for the `amount` of a limit, an override or a tier.
    pub(super) fn read(
        self,
        fields: &Fields<'_>,
        amount: &Node<'_>,
    ) -> Result<Algorithm, ConfigError> {
        let quota = || amount.check(amount.text("a quota such as \"100/s\"")?.parse::<Quota>());
        let window = || {
            match quota()? {
            quota if quota.burst() == quota.count() => Ok(quota),
            _ => Err(amount.error("a window admits its whole count at once; leave out the burst, and give a whole count such as `3/2s`")),
        }
        };
        let algorithm: Algorithm = match self {
            Self::Gcra => Gcra::new(quota()?).into(),
            Self::FixedWindow => {
                let window = FixedWindow::new(window()?);
                fields.read("time_zone", |zone| in_zone(window, zone))?.unwrap_or(window).into()
            }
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
            Self::Concurrency if fields.get("concurrency").is_some_and(Node::is_table) => {
                let bounds = amount.fields(&["min", "max"])?;
                let bounds =
                    bounds.read("min", at_least_one)?.zip(bounds.read("max", at_least_one)?);
                let (min, max) = bounds.ok_or_else(|| {
                    amount.error("expected both bounds, as in { min = 2, max = 500 }")
                })?;
                Concurrency::adaptive(min, max).into()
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

#[cfg(feature = "calendar")]
fn in_zone(window: FixedWindow, zone: &Node<'_>) -> Result<FixedWindow, ConfigError> {
    zone.check(window.in_zone(zone.text("a zone such as \"Europe/Berlin\"")?))
}

#[cfg(not(feature = "calendar"))]
fn in_zone(_: FixedWindow, zone: &Node<'_>) -> Result<FixedWindow, ConfigError> {
    Err(zone.error("applies only if tickgate is built with the feature `calendar`"))
}
