//! What an operator can learn from the rules, and do to them, while they run.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tickgate::ManualClock;
use tickgate::rules::{Decision, Rules};

use crate::support::{ALICE, ANYONE, admits, file, rules};

fn line(decision: &Decision<'_>) -> String {
    let answer =
        decision.answer().map_or("refused".into(), |allowed| allowed.remaining().to_string());
    let shadow = if decision.is_shadow() { " in shadow" } else { "" };
    format!("{} {} {answer}{shadow}", decision.limit(), decision.key())
}

#[test]
fn a_hook_gets_each_limits_key_and_answer() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let lines = Arc::clone(&seen);
    let builder = Rules::builder().clock(ManualClock::new());
    let rules =
        builder.on_decision(move |decision| lines.lock().unwrap().push(line(decision))).parse(
            "limits.user = { quota = '2/hour', key = 'header:u' }
         limits.trial = { quota = '1/hour', shadow = true }
         limits.all = { quota = '2/day' }
         limits.roomy = { quota = '9/day', unless.has = 'header:u' }
         resources.api = ['user', 'trial', 'all', 'roomy']",
        );
    assert_eq!(admits(&rules.unwrap(), 3, ALICE), 2);
    let expected = [
        "user alice 1",
        "trial (everyone) 0 in shadow",
        "all (everyone) 1",
        "user alice 0",
        "trial (everyone) refused in shadow",
        "all (everyone) 0",
        "user alice refused",
        "all (everyone) refused",
    ];
    assert_eq!(*seen.lock().unwrap(), expected);
}

#[test]
fn a_tier_that_no_limit_has_is_counted() {
    let rules = rules(&file("quota = '2/hour'\nkey = 'header:u'\ntiers.pro = '6/hour'"));
    assert_eq!(admits(&rules, 3, ALICE.tier("Pro")), 2);
    admits(&rules, 1, ALICE.tier("pro"));
    assert_eq!(Vec::from_iter(rules.unknown_tiers()), [("Pro".into(), 3)]);

    (0..100)
        .for_each(|nth| _ = admits(&rules, 1, ALICE.tier(&format!("{nth}{}", "é".repeat(999)))));
    let counts = rules.unknown_tiers();
    assert_eq!((counts.len(), counts["(others)"]), (17, 85));
    assert!(counts.keys().all(|name| name.len() <= 64));
}

#[test]
fn offline_rules_book_a_turn_and_need_no_redis() {
    let text = "redis = 'redis://127.0.0.1:1'
        limits.queue = { quota = '10/s burst 4', algorithm = 'leaky_bucket' }
        limits.fleet = { quota = '1/s', shared = true }
        resources = { api = ['queue'], fleet = ['fleet'] }";
    let rules = Rules::builder().clock(ManualClock::new()).offline(true).parse(text).unwrap();
    let delay = || {
        let mut delay = Duration::MAX;
        rules
            .check_with("api", &ANYONE, |decision| delay = decision.delay())
            .ok()
            .map(|_| delay.as_millis())
    };
    assert_eq!([(); 5].map(|()| delay()), [Some(0), Some(100), Some(200), Some(300), None]);
    assert_eq!([(); 2].map(|()| rules.check("fleet", &ANYONE).is_ok()), [true, false]);
}
