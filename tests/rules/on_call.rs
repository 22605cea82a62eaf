//! What an operator can learn from the rules, and do to them, while they run.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tickgate::rules::{Caller, CheckError, Decision, RequestKey, Rules};
use tickgate::{ManualClock, Quota, Reason};

use crate::support::{ALICE, ANYONE, admits, file, from, refusal, remaining, rules};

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

#[tokio::test]
async fn a_key_from_a_log_reaches_its_client() {
    let client = from("2001:db8::7").method("GET").uri("/a/b").headers(&[("u", "a|b")]);
    let missing = RequestKey::Missing("2001:db8::9".parse().unwrap());
    for (key, typed) in [
        ("'ip'", RequestKey::from(" 2001:DB8::7")),
        ("'ip/48'", "2001:db8:0:5::/64".into()),
        ("'header:u'", "a|b".into()),
        ("['ip', 'path', 'header:u']", "2001:db8::7|/a/%62/|a\\|b".into()),
        ("'bearer'", missing),
    ] {
        let rules = rules(&file(&format!("quota = '2/day'\nkey = {key}")));
        let limit = rules.limit("a").unwrap();
        assert_eq!(admits(&rules, 9, client), 2, "{key}");
        limit.reset(typed.clone()).await.unwrap();
        assert_eq!(admits(&rules, 9, client), 2, "{key}");
        limit.set_override(typed.clone(), Quota::per_day(5)).unwrap();
        assert_eq!(admits(&rules, 9, client), 3, "{key}");
        assert!(limit.remove_override(typed).unwrap());
    }
}

#[tokio::test]
async fn a_named_limit_shares_its_budgets_with_requests_through_reloads() {
    let with = |quota| file(&format!("quota = '{quota}'\nkey = 'header:u'\ntiers.pro = '50/day'"));
    let rules = rules(&with("9/day"));
    let limit = rules.limit("a").unwrap();
    rules.reload(&with("10/day")).unwrap();
    assert_eq!(limit.check_n("alice", 2).await.unwrap().tightest().remaining(), 8);
    assert!(limit.charge("alice", 3).await.unwrap());
    limit.refund("alice", 1).await.unwrap();
    limit.hold("alice", 5).await.unwrap().settle(2);
    assert_eq!(remaining(&rules, ALICE), 4);
    assert_eq!(limit.tier("pro").peek("alice").await.unwrap().remaining(), 44);
    let slot = limit.reserve("alice", 5, Duration::MAX).await.unwrap();
    assert_eq!(slot.delay(), Duration::from_secs(8_640));
    assert!(slot.cancel().await);
    assert_eq!(remaining(&rules, ALICE), 4);

    limit.block_for("bob", Duration::from_secs(60)).await.unwrap();
    assert_eq!(refusal(&rules, crate::support::BOB).reason(), Reason::Blocked);
    assert!(matches!(
        limit.acquire_within("bob", 1, Duration::from_secs(1)).await,
        Err(CheckError::Denied(_))
    ));
    assert!(matches!(limit.reset(()).await, Err(CheckError::Invalid(_))));
    rules.reload("resources.api = []").unwrap();
    assert_eq!(limit.peek("alice").await.unwrap_err().to_string(), "unknown limit `a`");
}

#[tokio::test]
async fn budgets_gives_a_callers_standing_and_charges_nothing() {
    let rules = rules(
        "limits.user = { quota = '9/day', key = 'header:u', when_missing = 'skip', tiers.pro = '20/day' }
         limits.search = { quota = '5/day', key = 'ip', when = { method = 'GET', path = '/search' } }
         limits.stranger = { quota = '3/day', key = 'ip', unless.has = 'header:u' }
         limits.per_path = { quota = '7/day', key = 'path' }
         limits.trial = { quota = '1/day', shadow = true }
         resources.api = ['user', 'search', 'stranger', 'per_path', 'trial']",
    );
    let standing = async |caller: Caller<'_>| {
        let budgets = rules.budgets("api", &caller).await.unwrap();
        Vec::from_iter(
            budgets.iter().map(|it| format!("{} {}", it.name().unwrap(), it.remaining())),
        )
        .join(", ")
    };
    let alice = ALICE.address([192, 0, 2, 1]).tier("pro");
    assert_eq!(admits(&rules, 2, alice.method("GET").uri("/search")), 2);
    for _ in 0..2 {
        assert_eq!(standing(alice).await, "user 18, search 3");
    }
    assert_eq!(standing(from("192.0.2.1").method("GET").uri("/")).await, "stranger 3, per_path 7");
}

#[tokio::test]
async fn top_lists_keys_that_the_verbs_take() {
    let alice = ALICE.address([192, 0, 2, 1]);
    for (key, expected) in
        [("ip", ["2001:db8::", "192.0.2.1"]), ("header:u", ["(no key) 2001:db8::", "alice"])]
    {
        let builder = Rules::builder().clock(ManualClock::new()).remember_keys(true);
        let rules = builder
            .parse(&file(&format!("quota = '5/day'\nkey = '{key}'\nlockout = '1h'")))
            .unwrap();
        assert_eq!([admits(&rules, 2, alice), admits(&rules, 9, from("2001:db8::7"))], [2, 5]);

        let limit = rules.limit("a").unwrap();
        let top = limit.top(9).unwrap();
        assert_eq!(Vec::from_iter(top.iter().map(ToString::to_string)), expected);
        assert_eq!([top[0].is_blocked(), top[1].is_blocked()], [true, false]);
        for listed in top {
            limit.reset(listed.key().unwrap().clone()).await.unwrap();
        }
        assert!(limit.top(9).unwrap().is_empty());
    }
}
