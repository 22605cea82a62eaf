use std::net::IpAddr;
use std::path::PathBuf;

use tickgate::rules::{Caller, CheckError, Rules};
use tickgate::{Denied, ManualClock};

pub const ALICE: Caller<'_> = Caller::new().headers(&[("u", "alice")]);
pub const BOB: Caller<'_> = Caller::new().headers(&[("u", "bob")]);
pub const ANYONE: Caller<'_> = Caller::new();

/// A file whose resource `api` has the one limit `a`. The limit's fields start on line 2.
pub fn file(limit: &str) -> String {
    format!("[limits.a]\n{limit}\n[resources]\napi = ['a']\n")
}

pub fn on_clock(text: &str) -> (Rules, ManualClock) {
    let clock = ManualClock::new();
    (Rules::builder().clock(clock.clone()).parse(text).unwrap(), clock)
}

/// Rules whose time stands still.
pub fn rules(text: &str) -> Rules {
    on_clock(text).0
}

/// How many of `count` requests for `api` pass, with all their passes held.
pub fn admits(rules: &Rules, count: usize, caller: Caller<'_>) -> usize {
    let pass = |_| match rules.check("api", &caller) {
        Err(CheckError::Denied(_)) => None,
        other => Some(other.unwrap()),
    };
    (0..count).filter_map(pass).collect::<Vec<_>>().len()
}

pub fn remaining(rules: &Rules, caller: Caller<'_>) -> u64 {
    rules.check("api", &caller.cost(0)).unwrap().tightest().remaining()
}

pub fn scratch_file(name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, contents).unwrap();
    path
}

pub fn from(address: &str) -> Caller<'static> {
    Caller::new().address(address.parse::<IpAddr>().unwrap())
}

pub fn refusal(rules: &Rules, caller: Caller<'_>) -> Denied {
    match rules.check("api", &caller) {
        Err(CheckError::Denied(denied)) => denied,
        other => panic!("{other:?}"),
    }
}

/// An empty one.
pub fn folder(name: &str) -> PathBuf {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    _ = std::fs::remove_dir_all(&path);
    std::fs::create_dir_all(&path).unwrap();
    path
}
