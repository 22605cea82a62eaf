//! `tickgate check`: is the file valid, and what does it do to a request?

use std::fmt::Write;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use tickgate::rules::{Caller, Rules};
use tickgate::{ManualClock, Quota};

use crate::report::printable;
use crate::rules_file::{self, EXAMPLE_ADDRESS};

#[derive(clap::Args)]
pub struct Args {
    /// The rules file
    rules: PathBuf,
    /// Show only this resource
    #[arg(long, value_name = "NAME")]
    resource: Option<String>,
    /// Show which limits apply to a request, such as "POST /login", and under which keys
    #[arg(long, value_name = "REQUEST", value_parser = request)]
    explain: Option<(String, String)>,
    /// The other end of the request's connection
    #[arg(long, value_name = "IP", requires = "explain", default_value_t = EXAMPLE_ADDRESS.into())]
    address: IpAddr,
    /// A header of the request; repeat it for more
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE", requires = "explain", value_parser = pair::<':'>)]
    headers: Vec<(String, String)>,
    /// A value that the application would give; repeat it for more
    #[arg(long = "value", value_name = "NAME=VALUE", requires = "explain", value_parser = pair::<'='>)]
    values: Vec<(String, String)>,
}

fn request(text: &str) -> Result<(String, String), &'static str> {
    let is_uri = |word: &str| word.starts_with('/') || word.contains("://");
    match text.split_whitespace().collect::<Vec<_>>()[..] {
        [uri] if is_uri(uri) => Ok(("GET".into(), uri.into())),
        [method, uri] if is_uri(uri) => Ok((method.to_ascii_uppercase(), uri.into())),
        [method, uri, version] if is_uri(uri) && version.starts_with("HTTP/") => {
            Ok((method.to_ascii_uppercase(), uri.into()))
        }
        _ => Err("expected a method and a path, such as \"POST /login\""),
    }
}

fn pair<const BETWEEN: char>(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once(BETWEEN).filter(|(name, _)| !name.trim().is_empty());
    let (name, value) = pair.ok_or(format!("expected `{BETWEEN}` between a name and a value"))?;
    Ok((name.trim().into(), value.trim().into()))
}

pub fn run(args: &Args) -> Result<String> {
    let rules = rules_file::load(&args.rules, ManualClock::new())?;
    let mut output = match &args.explain {
        Some((method, uri)) => printable(&format!("{method} {uri} from {}", args.address)),
        None => printable(&format!("{} is valid", args.rules.display())),
    };
    for resource in rules_file::resources(&rules, args.resource.as_deref())? {
        write!(output, "\n\n{}", printable(&resource))?;
        let lines = match &args.explain {
            Some((method, uri)) => explain(&rules, &resource, args, method, uri)?,
            None => list(&rules, &resource)?,
        };
        lines.iter().try_for_each(|line| write!(output, "\n  {}", printable(line)))?;
    }
    let unlisted = unlisted(&rules)?;
    if args.explain.is_none() && !unlisted.is_empty() {
        write!(output, "\n\nNote: no resource lists `{}`.", unlisted.join("`, `"))?;
    }
    Ok(output + "\n")
}

/// The limits that no request meets. That is no error, since code can ask for a limit by name.
fn unlisted(rules: &Rules) -> Result<Vec<String>> {
    let mut names = rules.limits();
    for resource in rules.resources() {
        let listed = rules_file::limits(rules, &resource)?;
        names.retain(|name| listed.iter().all(|limit| limit.name != *name));
    }
    Ok(names)
}

fn list(rules: &Rules, resource: &str) -> Result<Vec<String>> {
    let line = |limit: &rules_file::Limit| match limit.is_concurrency {
        true if limit.quota != Quota::unlimited() => {
            format!("{}: {} in flight", limit.name, limit.quota.burst())
        }
        _ => format!("{}: {}", limit.name, limit.quota),
    };
    Ok(rules_file::limits(rules, resource)?.iter().map(line).collect())
}

fn explain(
    rules: &Rules,
    resource: &str,
    args: &Args,
    method: &str,
    uri: &str,
) -> Result<Vec<String>> {
    fn borrowed(pairs: &[(String, String)]) -> Vec<(&str, &str)> {
        pairs.iter().map(|(name, value)| (&**name, &**value)).collect()
    }
    let (headers, values) = (borrowed(&args.headers), borrowed(&args.values));
    let caller = Caller::new().address(args.address).method(method).uri(uri);
    let explanations = rules.explain(resource, &caller.headers(&headers).values(&values))?;
    Ok(explanations.iter().map(ToString::to_string).collect())
}
