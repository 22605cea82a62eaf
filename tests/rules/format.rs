//! Each field does what it says.

use std::time::Duration;

use tickgate::rules::{Caller, CheckError, Rules};
use tickgate::{
    Algorithm, FixedWindow, LeakyBucket, Limiter, Quota, Reason, SlidingLog, SlidingWindow,
    TokenBucket, WarmUp,
};

use crate::support::{
    ALICE, ANYONE, BOB, admits, file, from, on_clock, refusal, remaining, rules, scratch_file,
};

const LAYERED: &str = r#"
trusted_proxies = ["10.0.0.0/8"]

[limits.per_user]
quota = "100/min burst 20"
key = "header:x-user-id"     # or "ip"; left out, one limit for everyone

[limits.everyone]
quota = "30/s"

[resources]
api = ["per_user", "everyone"]
"#;

fn assert_is_layered(rules: &Rules) {
    let alice = Caller::new().headers(&[("X-User-Id", "alice")]);
    assert_eq!(admits(rules, 25, alice), 20);
    let Err(CheckError::Denied(denied)) = rules.check("api", &alice) else { panic!() };
    assert_eq!(denied.name(), Some("per_user"));
    assert_eq!(admits(rules, 25, Caller::new().headers(&[("x-user-id", "bob")])), 10);
}

#[test]
fn a_resource_applies_all_its_limits() {
    assert_is_layered(&rules(LAYERED));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved_or_typed() {
    let typed = LAYERED
        .replace("100/min burst 20", " 100 per Minute, Burst 20 ")
        .replace("header:x-user-id", "Header: X-User-ID ")
        .replace("[limits.everyone]", "\t[ limits . everyone ]\n\n\nalgorithm = 'Token Bucket'");
    let saved = format!("\u{feff}{}", LAYERED.replace('\n', "\r\n").trim_end());
    for (name, text) in [("typed.toml", typed), ("saved.toml", saved)] {
        let builder = Rules::builder().clock(tickgate::ManualClock::new());
        assert_is_layered(&builder.load(scratch_file(name, text)).unwrap());
    }
}

#[test]
fn the_sample_file_loads() {
    let sample = Rules::load(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/rules.toml")).unwrap();
    assert_eq!(sample.resources(), ["api", "health", "login", "report"]);
    assert!(sample.check("health", &ANYONE).is_ok());
}

#[test]
fn the_manuals_files_load() {
    let blocks =
        include_str!("../../docs/rules.md").split("```").filter_map(|b| b.strip_prefix("toml"));
    let loads: Vec<_> = blocks.map(|block| block.parse::<Rules>().is_ok()).collect();
    assert_eq!(loads, [true, true, cfg!(feature = "redis")]);
}

#[test]
fn each_algorithm_decides_as_it_does_in_code() {
    let quota = Quota::per_second(10);
    let warm_up = WarmUp::new(quota, Duration::from_secs(2));
    let cases: [(_, Algorithm); 9] = [
        ("'GCRA'", quota.into()),
        ("'token_bucket'\nstarting_at = 2", TokenBucket::new(quota).starting_at(2).into()),
        ("'token_bucket'\nstepped = true", TokenBucket::new(quota).stepped().into()),
        ("'fixed-window'", FixedWindow::new(quota).into()),
        ("'SlidingWindow'", SlidingWindow::new(quota).into()),
        ("'sliding_log'", SlidingLog::new(quota).into()),
        ("'leaky_bucket'\nat_once = 3", LeakyBucket::new(quota).at_once(3).into()),
        ("'warm_up'\nwarm_up = '2s'", warm_up.into()),
        ("'warm_up'\nwarm_up = '2 Seconds'\ncold_factor = 1.5", warm_up.cold_factor(1.5).into()),
    ];
    for (fields, algorithm) in cases {
        let (rules, clock) = on_clock(&file(&format!("quota = '10/s'\nalgorithm = {fields}")));
        let twin = Limiter::builder(algorithm).clock(clock.clone()).build();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            clock.advance(Duration::from_millis(rng.u64(..60)));
            assert_eq!(rules.check("api", &ANYONE).is_ok(), twin.check().is_ok(), "{fields}");
        }
    }
}

#[test]
fn addresses_follow_the_files_proxies_header_and_prefix() {
    let top =
        "trusted_proxies = ['10.0.0.0/8']\nforwarded_header = 'forwarded'\nipv6_prefix = 48\n";
    let limit = "quota = '1/hour'\nkey = 'IP'\n\
        overrides = { '192.0.2.9' = '3/hour', '2001:db8:9::/48' = '4/hour' }";
    let rules = rules(&format!("{top}{}", file(limit)));
    assert_eq!(admits(&rules, 9, from("10.0.0.1").headers(&[("Forwarded", "for=192.0.2.1")])), 1);
    assert_eq!(admits(&rules, 9, from("192.0.2.1")), 0);
    assert_eq!(admits(&rules, 9, from("2001:db8:1:1::")), 1);
    assert_eq!(admits(&rules, 9, from("2001:db8:1:2::")), 0);
    assert_eq!(admits(&rules, 9, from("::ffff:192.0.2.9")), 3);
    assert_eq!(admits(&rules, 9, from("2001:db8:9:5::1")), 4);
}

#[test]
fn overrides_tiers_and_costs_pick_a_keys_quota() {
    let limit = "quota = '2/hour'\nkey = 'header:u'\ntiers.pro = '6/hour'\noverrides.bob = '0/s'";
    let rules = rules(&file(limit));
    assert_eq!(admits(&rules, 9, ALICE.tier("pro").cost(2)), 3);
    assert_eq!(admits(&rules, 9, ALICE.headers(&[("u", "eve")]).tier("unheard of")), 2);
    assert_eq!(admits(&rules, 9, BOB.tier("pro")), 0);

    rules.reload(&file("quota = '2/hour'\nignore_cost = true")).unwrap();
    assert_eq!(admits(&rules, 9, ANYONE.cost(100)), 2);
}

#[test]
fn a_pass_holds_its_permits() {
    let limit = "concurrency = 2\nkey = 'header:u'\noverrides = { bob = 'unlimited', eve = 1 }";
    let rules = rules(&file(limit));
    assert_eq!([admits(&rules, 9, ALICE), admits(&rules, 9, ALICE)], [2, 2]);
    assert_eq!(admits(&rules, 9, BOB), 9);
    assert_eq!(admits(&rules, 9, Caller::new().headers(&[("u", "eve")])), 1);
}

#[test]
fn max_keys_bounds_the_table() {
    let rules =
        rules(&file("quota = '1/hour'\nkey = 'header:u'\nmax_keys = 1\nwhen_full = 'refuse'"));
    assert_eq!(admits(&rules, 1, ALICE), 1);
    let Err(CheckError::Denied(denied)) = rules.check("api", &BOB) else { panic!() };
    assert_eq!(denied.reason(), Reason::TableFull);
    rules.reload(&file("quota = '1/hour'\nkey = 'header:u'")).unwrap();
    assert_eq!(admits(&rules, 1, BOB), 1);
}

#[test]
fn a_shadow_limit_keeps_its_accounts_until_it_is_enforced() {
    let rules = rules(&file("quota = '1/hour'\nshadow = true"));
    let would_deny = || rules.check("api", &ANYONE).unwrap().would_deny().and_then(|no| no.name());
    assert_eq!([would_deny(), would_deny()], [None, Some("a")]);
    rules.reload(&file("quota = '1/hour'")).unwrap();
    assert_eq!(admits(&rules, 1, ANYONE), 0);
}

#[tokio::test(start_paused = true)]
async fn acquire_waits_up_to_max_wait_and_check_does_not() {
    let text = file("quota = '10/s burst 1'\nmax_wait = '250ms'");
    let rules = Rules::builder().clock(tickgate::Clock::tokio()).parse(&text).unwrap();
    let start = tokio::time::Instant::now();
    let go = async || rules.acquire("api", &ANYONE).await.ok().map(|_| start.elapsed().as_millis());
    assert_eq!(tokio::join!(go(), go(), go(), go()), (Some(0), Some(100), Some(200), None));
    assert_eq!(admits(&rules, 1, ANYONE), 0);
}

#[test]
fn a_question_that_cannot_be_put_is_never_a_pass() {
    let rules = rules(&file("quota = '9/hour'\nkey = 'header:u'"));
    assert_eq!(rules.check("apu", &ALICE).unwrap_err().to_string(), "unknown resource `apu`");
    assert!(matches!(rules.check("api", &ANYONE), Err(CheckError::NoAddress)));
    assert_eq!(admits(&rules, 20, from("192.0.2.1")), 9);
    assert_eq!(remaining(&rules, ALICE), 9);
}

#[test]
fn a_check_allocates_nothing() {
    let rules = rules(LAYERED);
    let caller = from("10.0.0.1").headers(&[("x-forwarded-for", "192.0.2.1")]);
    let check = || assert!(rules.check("api", &caller).is_ok());
    check();
    assert_eq!(allocation_counter::measure(check).count_total, 0);
}

#[test]
fn a_pass_is_refunded_for_the_statuses_that_its_limit_lists() {
    let rules = rules(&file("quota = '5/hour'\nrefund_on = ['2XX', '304']"));
    [200, 299, 304, 303, 401]
        .into_iter()
        .for_each(|status| rules.check("api", &ANYONE).unwrap().finish(status));
    assert_eq!(remaining(&rules, ANYONE), 3);
}

#[test]
fn a_file_holds_100_000_overrides() {
    let overrides = (0..100_000).map(|nth| format!("customer-{nth:032} = '{}/hour'\n", nth + 2));
    let rules = rules(&file(&format!(
        "quota = '1/s'\nkey = 'header:u'\n[limits.a.overrides]\n{}",
        String::from_iter(overrides)
    )));
    assert_eq!(
        remaining(&rules, ANYONE.headers(&[("u", &format!("customer-{:032}", 99_999))])),
        100_001
    );
}

#[test]
fn a_lockout_starts_at_the_last_failure() {
    let limit = "quota = '2/min'\nalgorithm = 'sliding_log'\nlockout = '15min'\nrefund_on = '2xx'";
    let (rules, clock) = on_clock(&file(limit));
    for status in [401, 200, 200, 401] {
        rules.check("api", &ANYONE).unwrap().finish(status);
        clock.advance(Duration::from_secs(1));
    }
    let denied = refusal(&rules, ANYONE);
    assert_eq!(
        (denied.reason(), denied.retry_after()),
        (Reason::Blocked, Some(Duration::from_secs(899)))
    );
}

#[cfg(feature = "calendar")]
#[test]
fn a_day_ends_at_midnight_in_the_files_zone() {
    let rules =
        rules(&file("quota = '1/day'\nalgorithm = 'fixed_window'\ntime_zone = 'Asia/Tokyo'"));
    assert_eq!(admits(&rules, 1, ANYONE), 1);
    assert_eq!(refusal(&rules, ANYONE).retry_after(), Some(Duration::from_secs(15 * 3_600)));
}

#[test]
fn an_override_that_ends_gives_way_to_the_next_narrowest() {
    let (rules, clock) = on_clock(&file(
        "concurrency = 1\nkey = 'ip'\n[limits.a.overrides]\n'10.0.0.0/8' = 2\n\
         '10.1.0.0/16' = { concurrency = 3, until = '1970-01-02' }\n\
         '10.1.0.1' = { concurrency = 4, until = 1970-01-01T03:00:00+02:00 }",
    ));
    let after = |seconds| {
        clock.set(Duration::from_secs(seconds));
        admits(&rules, 9, from("10.1.0.1"))
    };
    assert_eq!([3_599, 3_600, 86_399, 86_400].map(after), [4, 3, 3, 2]);
}

#[test]
fn an_estimate_is_settled_once() {
    let rules = rules(&file("quota = '100/day'"));
    let tab = rules.check("api", &ANYONE.estimate(10)).unwrap().tab();
    [30, 5].into_iter().for_each(|cost| tab.settle(cost));
    rules.check("api", &ANYONE.cost(10)).unwrap().tab().settle(1);
    assert_eq!(remaining(&rules, ANYONE), 60);
}

#[test]
fn an_adaptive_limit_falls_on_server_errors() {
    for (status, falls) in [(404, false), (503, true)] {
        let (rules, clock) = on_clock(&file("concurrency = { min = 2, max = 500 }"));
        for _ in 0..100 {
            let pass = rules.check("api", &ANYONE).unwrap();
            clock.advance(Duration::from_secs(1));
            pass.finish(status);
        }
        assert_eq!(remaining(&rules, ANYONE) == 2, falls, "{status}");
    }
}

#[test]
fn a_striped_limit_strands_no_token() {
    let limit = "quota = '1000000/s burst 10000'";
    let rules = rules(&file(&format!("{limit}\nstriped = true")));
    let first = || rules.check("api", &ANYONE).unwrap().tightest().remaining();
    // The other thread's batch is missing from the figure that this one sees.
    std::thread::scope(|scope| scope.spawn(|| admits(&rules, 50, ANYONE)).join().unwrap());
    assert!(first() < 9_949);
    rules.reload(&file(limit)).unwrap();
    assert_eq!(admits(&rules, 20_000, ANYONE), 9_949);
}
