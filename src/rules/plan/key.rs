//! A limit's `key`, and the parts that `has` names.

use std::sync::Arc;

use super::node::{Node, suggestion};
use crate::ConfigError;
use crate::request::{Condition, KeySource, Part, Prefixes, Routes, parse_header_name, quoted};

const MAX_PARTS: usize = 8;
const KINDS: [&str; 10] =
    ["ip", "header:", "bearer", "cookie:", "query:", "param:", "path", "method", "host", "value:"];
const WHAT: &str = "one of `ip`, `header:NAME`, `bearer`, `cookie:NAME`, `query:NAME`, \
    `param:NAME`, `path`, `method`, `host`, `value:NAME`";

/// `when` has the routes in which a `param:` is found.
pub(super) fn read_key(
    node: &Node<'_>,
    prefixes: Prefixes,
    when: &[Arc<Condition>],
) -> Result<KeySource, ConfigError> {
    let mut parts = node.each(|part| read_part(part, prefixes, when))?;
    match parts.len() {
        1 => Ok(KeySource::One(parts.remove(0))),
        ..=MAX_PARTS => Ok(KeySource::Joined(parts.into())),
        _ => Err(node.error(format_args!("a key has at most {MAX_PARTS} parts"))),
    }
}

pub(super) fn read_part(
    node: &Node<'_>,
    prefixes: Prefixes,
    when: &[Arc<Condition>],
) -> Result<Part, ConfigError> {
    let text = node.text(WHAT)?;
    let (kind, name) =
        text.split_once(':').map_or((text, None), |(kind, name)| (kind, Some(name.trim())));
    let kind = kind.trim().to_ascii_lowercase();
    Ok(match (&*kind, name.filter(|name| !name.is_empty())) {
        ("ip", None) => Part::Address(prefixes),
        (kind, None) if kind.starts_with("ip/") => {
            Part::Address(read_prefixes(node, &kind[3..], prefixes)?)
        }
        ("bearer", None) => Part::Bearer,
        ("path", None) => Part::Path,
        ("method", None) => Part::Method,
        ("host", None) => Part::Host,
        ("header", Some(name)) => Part::Header(node.check(parse_header_name(name))?),
        ("cookie", Some(name)) => Part::Cookie(name.into()),
        ("query", Some(name)) => Part::Query(name.into()),
        ("value", Some(name)) => Part::Value(name.into()),
        ("param", Some(name)) => read_parameter(node, name, when)?,
        _ => {
            let (found, fix) = (quoted(text), suggestion(&kind, KINDS));
            return Err(node.error(format_args!("expected {WHAT}, found `{found}`{fix}")));
        }
    })
}

/// What follows `ip/`. One number is for IPv4 if it can be, and for IPv6 otherwise.
fn read_prefixes(node: &Node<'_>, text: &str, default: Prefixes) -> Result<Prefixes, ConfigError> {
    let numbers: Result<Vec<u8>, _> = text.split('/').map(|bits| bits.trim().parse()).collect();
    match numbers.as_deref() {
        Ok(&[ipv4 @ 1..=32]) => Ok(Prefixes { ipv4, ..default }),
        Ok(&[ipv6 @ 33..=128]) => Ok(Prefixes { ipv6, ..default }),
        Ok(&[ipv4 @ 1..=32, ipv6 @ 1..=128]) => Ok(Prefixes { ipv4, ipv6 }),
        _ => Err(node.error(format_args!(
            "expected `ip/24` for IPv4, `ip/48` for IPv6 or `ip/24/48` for both, found `ip/{}`",
            quoted(text)
        ))),
    }
}

fn read_parameter(
    node: &Node<'_>,
    name: &str,
    when: &[Arc<Condition>],
) -> Result<Part, ConfigError> {
    let all = when.iter().flat_map(|condition| &condition.routes);
    let mut with_it = all.filter_map(|route| Some((route, route.position(name)?))).peekable();
    if with_it.peek().is_none() {
        let name = quoted(name);
        return Err(node.error(format_args!(
            "`param:{name}` is a key for a limit whose `when` has a path with `{{{name}}}`"
        )));
    }
    let mut routes = Routes::default();
    with_it.for_each(|(route, position)| routes.insert(route, position));
    Ok(Part::Parameter(Arc::new(routes)))
}
