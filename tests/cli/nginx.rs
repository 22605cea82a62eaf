//! A replay of what a real nginx logged, under the same limits, refuses what nginx refused.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::support::*;

const RULES: &str = include_str!("data/nginx.toml");
const JSON: &str = include_str!("data/nginx.json");
const COMBINED: &str = include_str!("data/nginx.log");

#[test]
fn with_milliseconds_each_client_fares_as_it_did_under_nginx() {
    let mut by_client = BTreeMap::<_, String>::new();
    for line in JSON.split_inclusive('\n') {
        let client = serde_json::from_str::<Value>(line).unwrap()["remote_addr"].to_string();
        *by_client.entry(client).or_default() += line;
    }
    assert_eq!(by_client.len(), 4);
    let site = Site::new(RULES);
    for log in by_client.values() {
        let report = site.replay(log, &[]);
        let [passed, held, refused] =
            ["PASSED", "DELAYED", "REJECTED"].map(|word| log.matches(word).count() as u64);
        assert_eq!((counts(&report), &report["held"]), ((passed + held, refused), &held.into()));
    }
}

#[test]
fn with_whole_seconds_it_is_near_and_says_why_not_exact() {
    let site = Site::new(RULES);
    let by_nginx = COMBINED.matches("\" 429 ").count() as u64;
    for (args, notes) in [(&[][..], 2), (&["--spread"], 0)] {
        let report = site.replay(COMBINED, args);
        assert!(counts(&report).1.abs_diff(by_nginx) <= by_nginx / 6, "{report}");
        assert_eq!(report["notes"].as_array().unwrap().len(), notes);
        assert_eq!(report["skipped"], Value::Array(vec![]));
    }
}
