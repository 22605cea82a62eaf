//! A limit's `when` and `unless`.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};

use super::key::read_part;
use super::node::Node;
use crate::ConfigError;
use crate::request::{
    Condition, Field, Networks, Prefixes, Route, Test, normal_host, parse_header_name,
    parse_network, quoted,
};

/// The tests run in this order, the cheapest first.
const FIELDS: [&str; 6] = ["path", "method", "host", "address", "has", "header"];
const METHODS: [&str; 9] =
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE"];

pub(super) fn read_conditions(
    node: &Node<'_>,
    prefixes: Prefixes,
) -> Result<Vec<Arc<Condition>>, ConfigError> {
    node.each(|table| read_condition(table, prefixes).map(Arc::new))
}

fn read_condition(table: &Node<'_>, prefixes: Prefixes) -> Result<Condition, ConfigError> {
    if !table.is_table() {
        return Err(table.expected("a table such as { method = \"POST\", path = \"/login\" }"));
    }
    let fields = table.fields(&FIELDS)?;
    let route = |path: &Node<'_>| path.check(Route::parse(path.text("a path such as \"/login\"")?));
    let routes = fields.read("path", |paths| paths.each(route))?.unwrap_or_default();
    let mut tests = Vec::new();
    tests.extend(fields.read("method", read_methods)?.map(Test::Method));
    let hosts = fields.read("host", |hosts| hosts.each(read_host))?;
    tests.extend(hosts.map(|hosts| Test::Equals(Field::Host, hosts)));
    tests.extend(fields.read("address", read_networks)?.map(Test::Address));
    let parts = fields.read("has", |parts| parts.each(|part| read_part(part, prefixes, &[])))?;
    tests.extend(parts.map(Test::Has));
    for (name, wanted) in fields.read("header", header_entries)?.unwrap_or_default() {
        tests.push(read_header(name, &wanted)?);
    }
    if routes.is_empty() && tests.is_empty() {
        return Err(
            table.error("expected a condition such as { method = \"POST\" }, found an empty one")
        );
    }
    Ok(Condition { routes, tests })
}

pub(super) fn read_networks(node: &Node<'_>) -> Result<Networks, ConfigError> {
    node.each(read_network).map(|networks| Networks::default().with(networks))
}

pub(super) fn read_network(node: &Node<'_>) -> Result<ipnet::Ipv6Net, ConfigError> {
    node.check(parse_network(node.text("a network such as \"10.0.0.0/8\"")?))
}

fn read_methods(node: &Node<'_>) -> Result<Vec<Box<str>>, ConfigError> {
    let methods = node.each(|method| {
        let text = method.text("a method such as \"POST\"")?.to_ascii_uppercase();
        let is_typo_of = |known: &&str| strsim::damerau_levenshtein(&text, known) == 1;
        if text.contains('*') || text.contains('|') || text.parse::<http::Method>().is_err() {
            let found = quoted(&text);
            Err(method.error(format_args!(
                "expected \"POST\" or a list such as [\"PUT\", \"POST\"], found `{found}`"
            )))
        } else if let Some(known) = METHODS.into_iter().find(is_typo_of) {
            Err(method.error(format_args!("unknown method `{text}`; did you mean `{known}`?")))
        } else {
            Ok(Box::<str>::from(text))
        }
    })?;
    let lists = |name| methods.iter().any(|method| &**method == name);
    if lists("HEAD") && !lists("GET") {
        return Err(node.error("`HEAD` counts as `GET`, so it would never match; write `GET`"));
    }
    Ok(methods)
}

fn read_host(node: &Node<'_>) -> Result<Box<str>, ConfigError> {
    const WHAT: &str = "a host such as \"api.example.com\"";
    let text = node.text(WHAT)?;
    if text.is_empty() || text.contains(['*', '/', ' ', ',']) {
        return Err(node.error(format_args!("expected {WHAT}, found `{}`", quoted(text))));
    }
    Ok(normal_host(text).into())
}

fn header_entries<'a>(node: &Node<'a>) -> Result<Vec<(&'a str, Node<'a>)>, ConfigError> {
    if node.is_table() {
        node.entries()
    } else {
        Err(node.expected("a table such as { x-plan = \"free\" }"))
    }
}

/// A header's values may be secrets, so errors do not repeat them.
fn read_header(name: &str, wanted: &Node<'_>) -> Result<Test, ConfigError> {
    let name = wanted.check(parse_header_name(name))?;
    let texts = |texts: &Node<'_>| {
        texts.each(|text| match text.text("the text to look for")? {
            "" => {
                Err(text
                    .error("expected some text; to test for a header, use `has = \"header:NAME\"`"))
            }
            found => Ok(Box::<str>::from(found)),
        })
    };
    if !wanted.is_table() {
        return Ok(Test::Equals(Field::Header(name), texts(wanted)?));
    }
    let words = wanted.fields(&["contains"])?.read("contains", texts)?;
    let words =
        words.ok_or_else(|| wanted.error("expected `contains`, as in { contains = \"bot\" }"))?;
    // Only a search that minds letter case, for the leftmost match, tests many bytes at once.
    let words = words.iter().map(|word| word.to_ascii_lowercase());
    let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(words);
    Ok(Test::Contains(name, finder.map_err(|error| wanted.error(error))?))
}
