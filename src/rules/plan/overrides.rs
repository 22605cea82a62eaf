//! A limit's `tiers` and `overrides`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::node::Node;
use crate::limiter::MAX_TIERS;
use crate::request::{
    KeySource, Override, Part, Prefixes, RequestKey, TierOverrides, parse_network,
};
use crate::time::Nanos;
use crate::{Algorithm, Clock, ConfigError};

/// Starts the name of a tier that stands for overrides. The file's own tiers may not.
const HIDDEN: char = '\0';

/// A limit's other quotas.
#[derive(Default)]
pub(crate) struct Exceptions {
    /// The hidden ones too.
    pub(crate) tiers: BTreeMap<Box<str>, Algorithm>,
    pub(crate) by_key: BTreeMap<RequestKey<'static>, Algorithm>,
    pub(crate) by_tier: Option<Arc<TierOverrides>>,
}

/// Reads an amount under the limit's algorithm.
type ReadAmount<'a> = &'a dyn Fn(&Node<'_>) -> Result<Algorithm, ConfigError>;

impl Exceptions {
    /// The tiers that a request can name.
    pub(crate) fn named_tiers(&self) -> impl Iterator<Item = &str> {
        self.tiers.keys().map(|name| &**name).filter(|name| !name.starts_with(HIDDEN))
    }

    pub(super) fn read_tiers(
        &mut self,
        table: &Node<'_>,
        read: ReadAmount<'_>,
    ) -> Result<(), ConfigError> {
        for (name, amount) in table.entries()? {
            if name.starts_with(HIDDEN) {
                return Err(amount.error("a tier's name cannot start with NUL"));
            }
            self.add_tier(name.into(), read(&amount)?, &amount)?;
        }
        Ok(())
    }

    pub(super) fn read_overrides(
        &mut self,
        table: &Node<'_>,
        (source, prefixes): (&KeySource, Prefixes),
        clock: &Clock,
        read: ReadAmount<'_>,
    ) -> Result<(), ConfigError> {
        let (mut by_tier, mut dated) = (TierOverrides::new(clock.clone()), BTreeSet::new());
        for (typed, entry) in table.secret_entries()? {
            let (algorithm, until) = read_override(&entry, read)?;
            let mut as_tier = || {
                let tier = Box::<str>::from(format!("{HIDDEN}{}", algorithm.quota));
                self.add_tier(tier.clone(), algorithm, &entry).map(|()| Override { tier, until })
            };
            let is_new = match source.normal_form(typed.into(), prefixes) {
                Ok(key) if until.is_some() => {
                    by_tier.insert_key(key.clone(), as_tier()?);
                    !self.by_key.contains_key(&key) && dated.insert(key)
                }
                Ok(key) => !dated.contains(&key) && self.by_key.insert(key, algorithm).is_none(),
                Err(_) if matches!(source, KeySource::One(Part::Address(_))) => {
                    let error = |_| entry.error("expected the key to be an address or a network");
                    by_tier.insert_network(parse_network(typed).map_err(error)?, as_tier()?)
                }
                Err(error) => return Err(entry.error(error)),
            };
            if !is_new {
                return Err(entry.error("an earlier override is for the same client"));
            }
        }
        self.by_tier = (!by_tier.is_empty()).then(|| Arc::new(by_tier));
        Ok(())
    }

    fn add_tier(
        &mut self,
        name: Box<str>,
        algorithm: Algorithm,
        place: &Node<'_>,
    ) -> Result<(), ConfigError> {
        self.tiers.insert(name, algorithm);
        if self.tiers.len() > MAX_TIERS {
            return Err(place.error(format_args!(
                "a limit has at most {MAX_TIERS} tiers, counting each different quota \
                 of its overrides for networks or with `until`"
            )));
        }
        Ok(())
    }
}

/// An amount alone, or a table of an amount and its end.
fn read_override(
    entry: &Node<'_>,
    read: ReadAmount<'_>,
) -> Result<(Algorithm, Option<Nanos>), ConfigError> {
    const FIELDS: [&str; 3] = ["quota", "concurrency", "until"];
    if !entry.is_table() {
        return Ok((read(entry)?, None));
    }
    // Any other name here may be the rest of a secret key, so it is not repeated.
    let fields = entry.fields(&FIELDS).ok();
    let amount =
        fields.as_ref().and_then(|fields| fields.get("quota").or(fields.get("concurrency")));
    let Some((fields, amount)) = fields.as_ref().zip(amount) else {
        return Err(entry.error(
            "a key that has a dot needs quotes, as in \"192.0.2.1\" = ...; \
             and an override that ends is { quota = \"100/s\", until = 2030-01-31 }",
        ));
    };
    Ok((read(amount)?, fields.read("until", Node::date)?))
}
