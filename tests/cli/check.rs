//! `tickgate check`.

use crate::support::*;

const RULES: &str = r#"
trusted_proxies = ["10.0.0.0/8"]

[limits.login]
quota = "5/15min"
key = ["ip", "value:email"]
when = { method = "POST", path = "/login" }

[limits.busy]
concurrency = 8

[resources]
site = ["login", "busy"]
jobs = ["busy"]
"#;

#[test]
fn lists_the_limits_of_a_valid_file() {
    assert_eq!(
        Site::new(RULES).run(&["check", "rules.toml"]).unwrap(),
        "rules.toml is valid\n\njobs\n  busy: 8 in flight\n\nsite\n  login: 5/15m\n  busy: 8 in flight\n"
    );
}

#[test]
fn knows_the_calendar_and_names_a_limit_that_no_resource_lists() {
    let monthly = "[limits.plan]\nquota = '9/month'\nalgorithm = 'fixed_window'";
    let site = Site::new(&(RULES.replace("= 8", "= 'unlimited'") + monthly));
    let output = site.run(&["check", "rules.toml"]).unwrap();
    assert_has(&output, "busy: unlimited\n\nNote: no resource lists `plan`.\n");
}

#[test]
fn a_mistake_fails_with_its_file_and_line() {
    let site = Site::new(&RULES.replace("quota", "qouta"));
    assert_has(&site.run(&["check", "rules.toml"]).unwrap_err(), "rules.toml: line 5");
    assert_has(&site.run(&["check", "absent.toml"]).unwrap_err(), "absent.toml");
}

#[test]
fn explains_which_limits_apply_and_under_which_keys() {
    let site = Site::new(RULES);
    let explain = |args: &[&str]| {
        site.run(&[&["check", "rules.toml", "--resource", "site", "--explain"], args].concat())
    };
    let proxied = ["--address", "10.0.0.1", "-H", "X-Forwarded-For: 203.0.113.9"];
    let login = explain(&[&["post /login/", "--value", "email=a@b"], &proxied[..]].concat());
    assert_has(&login.unwrap(), "login: applies, under the key `203.0.113.9|a@b`");
    assert_has(&explain(&["/login"]).unwrap(), "login: skipped");
    assert_has(&explain(&["login"]).unwrap_err(), "a method and a path");
    assert_has(&explain(&["/", "-H", "bare"]).unwrap_err(), "between a name and a value");
}
