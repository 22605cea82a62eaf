//! What both subcommands need of a rules file.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Result, ensure};
use tickgate::rules::{Caller, Rules};
use tickgate::{ManualClock, Quota};

/// Set aside for documentation, so no real client has it.
pub const EXAMPLE_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

pub struct Limit {
    pub name: String,
    pub quota: Quota,
    pub is_concurrency: bool,
}

/// Offline, so that Redis and the state file of a running server are left alone.
pub fn load(path: &Path, clock: ManualClock) -> Result<Rules> {
    Ok(Rules::builder().clock(clock).offline(true).load(path)?)
}

/// The resource that the user chose, or else all of them.
pub fn resources(rules: &Rules, chosen: Option<&str>) -> Result<Vec<String>> {
    let all = rules.resources();
    let Some(chosen) = chosen else { return Ok(all) };
    let is_known = all.iter().any(|name| name == chosen);
    ensure!(is_known, "unknown resource `{chosen}`; the file has: {}", all.join(", "));
    Ok(vec![chosen.to_owned()])
}

/// The limits that a resource lists, in its order.
pub fn limits(rules: &Rules, resource: &str) -> Result<Vec<Limit>> {
    let anyone = Caller::new().address(EXAMPLE_ADDRESS).method("GET").uri("/");
    let limits = rules.explain(resource, &anyone)?.into_iter().map(|each| Limit {
        name: each.limit().into(),
        quota: each.quota(),
        is_concurrency: each.is_concurrency(),
    });
    Ok(limits.collect())
}
