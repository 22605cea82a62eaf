//! Which budgets a request is charged to, and how much.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tickgate::request::Addressing;
use tickgate::{Concurrency, Quota};

use super::{Head, Limit, Middleware, path, query, serve};
use crate::support::{Account, direct, keyed, quota};

const USER: &str = "x-user-id";

#[tokio::test]
async fn a_request_without_its_key_is_limited_by_address_apart_from_real_keys() {
    let users = keyed(quota("2/hour"));
    let addressing = Addressing::default().trust(["127.0.0.1"]).unwrap();
    let limit = Limit::by_header("X-User-Id", users.clone());
    let server = serve(Middleware::with_addressing([limit], addressing)).await;

    assert_eq!(server.admits(5, "/", &[(USER, "127.0.0.1")]).await, 2);
    assert_eq!(server.admits(5, "/", &[]).await, 2);
    assert_eq!(server.admits(5, "/", &[(USER, "")]).await, 0);
    assert_eq!(server.admits(5, "/", &[("x-forwarded-for", "192.0.2.1")]).await, 2);

    assert_eq!(server.admits(1, "/", &[(USER, "zoë"), (USER, "second line")]).await, 1);
    assert_eq!(users.peek("zoë").remaining(), 1);
}

#[tokio::test]
async fn a_closure_finds_keys_of_any_width() {
    let id = |head: &Head| query(head)?.parse::<u64>().ok();
    let server = serve(Middleware::new([Limit::by_key(keyed::<u64>(quota("2/hour")), id)]));
    let server = server.await;
    for uri in ["/?1", "/?2130706433", "/"] {
        assert_eq!(server.admits(3, uri, &[]).await, 2, "{uri}");
    }

    let address = |head: &Head| query(head)?.parse::<IpAddr>().ok();
    let limit = Limit::by_key(keyed::<IpAddr>(quota("2/hour")), address);
    let server = serve(Middleware::new([limit])).await;
    for uri in ["/?127.0.0.1", "/"] {
        assert_eq!(server.admits(3, uri, &[]).await, 2, "{uri}");
    }
}

#[tokio::test]
async fn costs_apply_to_rates_that_do_not_ignore_them() {
    let (tokens, requests) = (direct(quota("10/hour")), direct(quota("10/hour")));
    let layer = Middleware::new([
        Limit::everyone(tokens.clone()),
        Limit::everyone(requests.clone()).ignore_cost(),
        Limit::everyone(direct(Concurrency::new(1))),
    ]);
    let server = serve(layer.cost(|head| path(head)[1..].parse().unwrap())).await;
    assert_eq!(server.admits(3, "/4", &[]).await, 2);
    assert_eq!(server.admits(3, "/2", &[]).await, 1);
    assert_eq!(server.admits(3, "/0", &[]).await, 3);
    assert_eq!((tokens.peek().remaining(), requests.peek().remaining()), (0, 7));
}

#[tokio::test]
async fn a_closure_runs_once_for_each_request() {
    for max_wait in [Duration::ZERO, Duration::from_millis(1)] {
        let calls = Arc::new(AtomicU64::new(0));
        let count = || {
            let calls = Arc::clone(&calls);
            move |_: &Head| {
                calls.fetch_add(1, SeqCst);
                1
            }
        };
        let key = count();
        let limit = Limit::by_key(keyed::<u64>(quota("2/hour")), move |head| Some(key(head)));
        let server = serve(Middleware::new([limit.max_wait(max_wait)]).cost(count())).await;
        assert_eq!(server.admits(3, "/", &[]).await, 2);
        assert_eq!(calls.load(SeqCst), 6);
    }
}

#[tokio::test]
async fn tiers_and_overrides_change_live() {
    let users = keyed(quota("1/hour"));
    let layer = Middleware::new([Limit::by_header(USER, users.clone())]);
    let server = serve(layer.tier(query)).await;
    users.set_tier("pro", quota("3/hour")).unwrap();
    users.set_override("monitor", Quota::unlimited()).unwrap();

    assert_eq!(server.admits(5, "/?pro", &[(USER, "a")]).await, 3);
    assert_eq!(server.admits(5, "/?unheard-of", &[(USER, "b")]).await, 1);
    assert_eq!(server.admits(5, "/", &[(USER, "monitor")]).await, 5);
}

#[tokio::test]
async fn a_refusal_by_one_limit_charges_no_other() {
    let everyone = direct(quota("10/s"));
    let limits = [Limit::everyone(everyone.clone()), Limit::by_header(USER, keyed(quota("1/s")))];
    let server = serve(Middleware::new(limits)).await;
    assert_eq!(server.admits(10, "/", &[(USER, "alice")]).await, 1);
    assert_eq!(everyone.peek().remaining(), 9);
}

#[tokio::test]
async fn an_earlier_layer_gives_the_key_as_an_extension() {
    let accounts = keyed::<Account>(quota("2/hour"));
    let server = serve(Middleware::new([Limit::by_extension(accounts.clone())])).await;
    assert_eq!(server.admits(3, "/a", &[]).await, 2);
    assert_eq!(server.admits(1, "/ab", &[]).await, 1);
    assert_eq!(accounts.peek(Account(3)).remaining(), 1);
}

#[tokio::test]
async fn a_limit_borrows_its_key_and_is_skipped_by_a_closure() {
    let by_query = Limit::by_text(keyed(quota("2/hour")), query)
        .skip_if(|head| path(head) == "/health")
        .skip_if(|head| path(head) == "/ready");
    let server =
        serve(Middleware::new([by_query, Limit::everyone(direct(quota("11/hour")))])).await;
    for (uri, admitted) in [("/?a", 2), ("/?b", 2), ("/health?a", 4), ("/ready?a", 3)] {
        assert_eq!(server.admits(4, uri, &[]).await, admitted, "{uri}");
    }
}

#[tokio::test]
async fn a_token_has_one_budget_however_its_scheme_is_spelled() {
    let server = serve(Middleware::new([Limit::by_bearer(keyed(quota("2/hour")))])).await;
    for (value, admitted) in [("Bearer tok", 2), ("bearer   tok", 0), ("Bearer Tok", 2)] {
        assert_eq!(server.admits(3, "/", &[("authorization", value)]).await, admitted);
    }
}

#[tokio::test]
async fn each_of_64_limits_is_enforced() {
    for tight in [0, 4, 8, 63] {
        let limit =
            |nth| Limit::everyone(direct(Quota::per_hour(if nth == tight { 2 } else { 9 })));
        let server = serve(Middleware::new((0..64).map(limit))).await;
        assert_eq!(server.admits(3, "/", &[]).await, 2);
    }
}

#[test]
fn bad_settings_are_errors() {
    let error = Middleware::try_new(vec![Limit::everyone(direct(quota("1/s"))); 65]).unwrap_err();
    assert_eq!(error.to_string(), "expected at most 64 limits, found 65");
    let error = Limit::try_by_header("x y", keyed(quota("1/s"))).unwrap_err();
    assert!(error.to_string().starts_with("expected the name of a header, found `x y`"));
}

#[tokio::test]
async fn a_shadow_limit_tells_the_handler_and_refuses_nothing() {
    let trial = direct(quota("1/hour"));
    trial.set_shadow(true);
    let server = serve(Middleware::new([Limit::everyone(trial.clone())])).await;
    assert_eq!(server.get("/told", &[]).await.body(), "");
    assert_eq!(server.get("/told", &[]).await.body(), "would be refused");
    trial.set_shadow(false);
    assert_eq!(server.status("/", &[]).await, 429);
}

#[tokio::test]
async fn a_hook_gets_each_decision_with_its_request() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let lines = Arc::clone(&seen);
    let limits = Middleware::new([Limit::by_header(USER, keyed(quota("1/hour")))]).on_decision(
        move |head, it| {
            lines.lock().unwrap().push(format!(
                "{} {} {}",
                path(head),
                it.key(),
                it.answer().is_ok()
            ));
        },
    );
    let server = serve(limits).await;
    server.admits(2, "/a", &[(USER, "alice")]).await;
    server.admits(1, "/b", &[]).await;
    assert_eq!(
        *seen.lock().unwrap(),
        ["/a alice true", "/a alice false", "/b (no key) 127.0.0.1 true"]
    );
}
