//! A whole file, read and checked. Nothing that follows from a plan can fail.

mod algorithm;
mod condition;
mod key;
mod limit;
mod node;
mod overrides;
#[cfg_attr(not(feature = "redis"), path = "no_redis.rs")]
mod shared;

use std::collections::BTreeMap;
use std::path::PathBuf;

use condition::{read_network, read_networks};
pub(super) use limit::LimitPlan;
use limit::{Context, NEEDS_REDIS};
use node::{Fields, Node, suggestion};
pub(super) use overrides::Exceptions;
pub(super) use shared::Server;

use super::builder::RulesBuilder;
use crate::ConfigError;
use crate::request::{Addressing, MAX_LIMITS, Networks, quoted};

pub(super) const CHECKED: &str = "the plan checked this setting";
pub(super) const MAX_FILE_BYTES: usize = 32 << 20;
/// A keyed limit or a tier takes about 50 KB before its first key.
const MAX_LIMITS_IN_FILE: usize = 1_024;
const MAX_TIERS_IN_FILE: usize = 1_024;
const MAX_NAME_BYTES: usize = 64;

const TOP_FIELDS: [&str; 10] = [
    "state_file",
    "exempt",
    "trusted_proxies",
    "forwarded_header",
    "ipv6_prefix",
    "redis",
    "redis_deadline",
    "redis_prefix",
    "limits",
    "resources",
];

pub(super) struct Plan {
    pub(super) addressing: Addressing,
    pub(super) exempt: Networks,
    pub(super) state_file: Option<PathBuf>,
    pub(super) limits: BTreeMap<Box<str>, LimitPlan>,
    pub(super) resources: BTreeMap<Box<str>, Vec<Box<str>>>,
    #[cfg(feature = "redis")]
    pub(super) server: Option<Server>,
}

impl Plan {
    /// `in_use` are the resources that the file must keep.
    pub(super) fn parse(
        text: &str,
        in_use: &[&str],
        options: &RulesBuilder,
    ) -> Result<Self, ConfigError> {
        if text.len() > MAX_FILE_BYTES {
            return Err(too_large());
        }
        node::read(text, |root| {
            let top = root.fields(&TOP_FIELDS)?;
            let addressing = addressing(&top)?;
            let exempt = top.read("exempt", read_exempt)?.unwrap_or_default();
            top.only_if(cfg!(feature = "redis") || options.is_offline, &["redis"], NEEDS_REDIS)?;
            top.only_if(
                top.get("redis").is_some(),
                &["redis_deadline", "redis_prefix"],
                "with `redis`",
            )?;
            let server = top.read("redis", |url| Server::read(&top, url))?;
            let context =
                Context { prefixes: addressing.prefixes, server: server.as_ref(), options };
            let limits =
                top.read("limits", |limits| read_limits(limits, &context))?.unwrap_or_default();
            let resources =
                top.read("resources", |resources| read_resources(resources, &limits))?;
            // So that a file which is empty while an editor saves it does not lift every limit.
            let Some(resources) = resources.filter(|resources| !resources.is_empty()) else {
                return Err(ConfigError::new(
                    "expected a `[resources]` table with at least one resource, found none",
                ));
            };
            match in_use.iter().find(|name| !resources.contains_key(**name)) {
                Some(name) => Err(top.get("resources").unwrap_or(&root).error(format_args!(
                    "the resource `{}` is missing, and a layer still uses it; \
                     to lift its limits, give it an empty list",
                    quoted(name)
                ))),
                None => Ok(Self {
                    addressing,
                    exempt,
                    state_file: top.read("state_file", read_path)?,
                    limits,
                    resources,
                    #[cfg(feature = "redis")]
                    server,
                }),
            }
        })
    }
}

pub(super) fn too_large() -> ConfigError {
    ConfigError::new(format!(
        "expected rules of at most {MAX_FILE_BYTES} bytes (32 MiB), found more"
    ))
}

fn addressing(top: &Fields<'_>) -> Result<Addressing, ConfigError> {
    let mut addressing = Addressing::default();
    if let Some(proxies) = top.get("trusted_proxies") {
        let proxies = proxies.list("a list such as [\"10.0.0.0/8\"]")?;
        addressing =
            addressing.trust_networks(proxies.iter().map(read_network).collect::<Result<_, _>>()?);
    }
    if let Some(header) = top.get("forwarded_header") {
        addressing = header.check(addressing.header(read_forwarded_header(header)?))?;
    }
    let has_proxies = top.get("trusted_proxies").is_some();
    top.only_if(has_proxies, &["forwarded_header"], "with `trusted_proxies`")?;
    match top.get("ipv6_prefix") {
        Some(bits) => bits.check(addressing.ipv6_prefix(bits.number()?)),
        None => Ok(addressing),
    }
}

/// Any header will do. But a slip in the usual name would silently make the proxy the only client.
fn read_forwarded_header<'a>(node: &Node<'a>) -> Result<&'a str, ConfigError> {
    const USUAL: [&str; 2] = ["X-Forwarded-For", "Forwarded"];
    let text = node.text("a header's name")?;
    let is_near =
        |name: &&str| strsim::damerau_levenshtein(&text.to_lowercase(), &name.to_lowercase()) <= 2;
    match (node.choice(&USUAL.map(|name| (name, name))), USUAL.into_iter().find(is_near)) {
        (Ok(usual), _) => Ok(usual),
        (_, Some(usual)) => {
            Err(node.error(format_args!("found `{}`; did you mean `{usual}`?", quoted(text))))
        }
        (_, None) => Ok(text),
    }
}

fn read_path(node: &Node<'_>) -> Result<PathBuf, ConfigError> {
    match node.text("a path such as \"limits.state\"")? {
        "" => Err(node.error("expected a path such as \"limits.state\", found an empty one")),
        path => Ok(path.into()),
    }
}

fn read_exempt(list: &Node<'_>) -> Result<Networks, ConfigError> {
    let is_empty = list.list("a list").is_ok_and(|items| items.is_empty());
    if is_empty { Ok(Networks::default()) } else { read_networks(list) }
}

fn read_limits(
    table: &Node<'_>,
    context: &Context<'_>,
) -> Result<BTreeMap<Box<str>, LimitPlan>, ConfigError> {
    let entries = table.entries()?;
    if let Some((_, extra)) = entries.get(MAX_LIMITS_IN_FILE) {
        return Err(extra.error(format_args!("a file has at most {MAX_LIMITS_IN_FILE} limits")));
    }
    let mut tiers = 0;
    let read = |(name, limit): &(&str, Node<'_>)| {
        // The name goes into response fields, metrics and Redis keys.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err(limit.error(format_args!(
                "expected a name of 1 to {MAX_NAME_BYTES} ASCII letters, digits, `_`, `-` and `.`"
            )));
        }
        let plan = LimitPlan::read(limit, context)?;
        tiers += plan.exceptions.tiers.len();
        if tiers > MAX_TIERS_IN_FILE {
            return Err(limit.error(format_args!("a file has at most {MAX_TIERS_IN_FILE} tiers")));
        }
        Ok((Box::from(*name), plan))
    };
    entries.iter().map(read).collect()
}

fn read_resources(
    table: &Node<'_>,
    limits: &BTreeMap<Box<str>, LimitPlan>,
) -> Result<BTreeMap<Box<str>, Vec<Box<str>>>, ConfigError> {
    let read = |(name, resource): &(&str, Node<'_>)| {
        let mut listed = Vec::<Box<str>>::new();
        for item in resource.list("a list of limits such as [\"per_user\"]")? {
            let limit = item.text("a limit's name")?;
            let shown = quoted(limit);
            if !limits.contains_key(limit) {
                let fix = suggestion(limit, limits.keys().map(|name| &**name));
                return Err(item.error(format_args!("unknown limit `{shown}`{fix}")));
            } else if listed.iter().any(|other| &**other == limit) {
                return Err(item.error(format_args!("the limit `{shown}` is listed twice")));
            } else if listed.len() == MAX_LIMITS {
                return Err(item.error(format_args!("a resource has at most {MAX_LIMITS} limits")));
            }
            listed.push(limit.into());
        }
        Ok((Box::from(*name), listed))
    };
    let entries = table.entries()?;
    // TOML puts a setting at the end of the file into the last table.
    let is_misplaced = |(name, node): &&(&str, Node<'_>)| {
        !["limits", "resources"].contains(name)
            && TOP_FIELDS.contains(name)
            && read(&(name, node.clone())).is_err()
    };
    if let Some((_, setting)) = entries.iter().find(is_misplaced) {
        return Err(setting.error("this setting belongs above the file's first `[table]`"));
    }
    entries.iter().map(read).collect()
}
