//! What clients are told.

use std::collections::BTreeSet;
use std::time::Duration;

use http::Response;
use tickgate::request::Fields;
use tickgate::{
    Algorithm, Concurrency, FixedWindow, KeyedLimiter, Limiter, ManualClock, Quota, SlidingLog,
};

use super::{Limit, Middleware, query, serve};
use crate::support::{Server, direct, header, quota};

fn named(name: &'static str, algorithm: impl Into<Algorithm>) -> Limit {
    Limit::everyone(Limiter::builder(algorithm).name(name).clock(ManualClock::new()).build())
}

async fn with_fields(limits: impl IntoIterator<Item = Limit>) -> Server {
    serve(Middleware::new(limits).fields(Fields::Both)).await
}

/// The policy and the standing, each checked to be a structured field.
fn ietf(response: &Response<String>) -> [&str; 2] {
    ["ratelimit-policy", "ratelimit"].map(|name| {
        let value = header(response, name).unwrap();
        let list: sfv::List = sfv::Parser::new(value).parse().unwrap();
        assert_eq!(list.len(), 1);
        value
    })
}

fn x_fields(response: &Response<String>) -> [Option<&str>; 3] {
    ["limit", "remaining", "reset"].map(|name| header(response, &format!("x-ratelimit-{name}")))
}

#[tokio::test]
async fn retry_after_is_rounded_up_and_true() {
    for (limit, seconds) in [("1/200ms", 1), ("1/2s", 2), ("1/2001ms", 3), ("1/day", 86_400)] {
        let clock = ManualClock::new();
        let limiter = Limiter::builder(quota(limit)).clock(clock.clone()).build();
        let server = serve(Middleware::new([Limit::everyone(limiter)])).await;
        let admitted = server.get("/", &[]).await;
        assert_eq!((header(&admitted, "ratelimit"), x_fields(&admitted)), (None, [None; 3]));

        let refused = server.get("/", &[]).await;
        assert_eq!(refused.status(), 429);
        assert_eq!(header(&refused, "retry-after"), Some(&*seconds.to_string()));
        clock.advance(Duration::from_secs(seconds));
        assert_eq!(server.status("/", &[]).await, 200);
    }
}

#[tokio::test]
async fn a_cost_that_can_never_fit_gets_no_retry_after() {
    let layer = Middleware::new([Limit::everyone(direct(quota("5/s")))]).cost(|_| 6);
    let refused = serve(layer).await.get("/", &[]).await;
    assert_eq!((refused.status().as_u16(), header(&refused, "retry-after")), (429, None));
    assert!(refused.body().contains("more than the limit"));
}

#[tokio::test]
async fn fields_describe_the_tightest_limit_and_then_the_one_that_refuses() {
    let server =
        with_fields([named("all", quota("50/s")), named("user", quota("6/min burst 2"))]).await;
    let first = server.get("/", &[]).await;
    assert_eq!(ietf(&first), [r#""user";q=6;w=60"#, r#""user";a=1;w=10;r=1;t=10"#]);
    assert_eq!(x_fields(&first), ["2", "1", "10"].map(Some));
    assert_eq!(ietf(&server.get("/", &[]).await)[1], r#""user";a=0;w=10;r=0;t=10"#);

    let refused = server.get("/", &[]).await;
    assert_eq!(header(&refused, "retry-after"), Some("10"));
    assert_eq!(ietf(&refused), [r#""user";q=6;w=60"#, r#""user";a=0;w=10;r=0;t=10"#]);
    assert_eq!(x_fields(&refused), ["2", "0", "10"].map(Some));
}

#[tokio::test]
async fn numbers_of_every_length_are_written_whole() {
    for burst in [1, 10, 100, 1_000, 1_001, u32::MAX] {
        let response =
            with_fields([named("a", Quota::per_second(burst))]).await.get("/", &[]).await;
        let [limit, remaining] = [burst, burst - 1].map(|number| number.to_string());
        assert_eq!(x_fields(&response), [&*limit, &*remaining, "1"].map(Some));
    }
}

#[tokio::test]
async fn every_kind_of_limit_has_a_valid_policy() {
    let long = String::leak("n".repeat(100));
    let cases = [
        (vec![named("", quota("3/250ms"))], r#""default";q=12;w=1"#.to_owned()),
        (vec![named("log", SlidingLog::new(quota("5/15m")))], r#""log";q=5;w=900"#.into()),
        (vec![named("c", Concurrency::new(4))], r#""c";q=4;qu="concurrent-requests""#.into()),
        (vec![named("a\"\\\r\né", quota("1/s"))], r#""a______";q=1;w=1"#.into()),
        (vec![named("", quota("9/s")), named("", quota("7/day"))], r#""default";q=7"#.into()),
        (
            vec![named(long, quota("390000000000000000/365days"))],
            format!(r#""{}";q=999999999999999;w=31536000"#, &long[..64]),
        ),
    ];
    for (limits, policy) in cases {
        assert_eq!(ietf(&with_fields(limits).await.get("/", &[]).await)[0], policy);
    }
}

#[tokio::test]
async fn a_key_is_told_its_own_quota() {
    let users = KeyedLimiter::builder(quota("1/min")).name("u").clock(ManualClock::new()).build();
    users.set_override("acme", quota("500/hour")).unwrap();
    users.set_override("monitor", Quota::unlimited()).unwrap();
    users.set_tier("pro", quota("20/s")).unwrap();
    let layer = Middleware::new([Limit::by_header("u", users)]).tier(query);
    let server = serve(layer.fields(Fields::Ietf)).await;

    let acme = server.get("/", &[("u", "acme")]).await;
    assert_eq!((ietf(&acme)[0], x_fields(&acme)), (r#""u";q=500;w=3600"#, [None; 3]));
    assert_eq!(ietf(&server.get("/?pro", &[("u", "a")]).await)[0], r#""u";q=20;w=1"#);
    assert_eq!(header(&server.get("/", &[("u", "monitor")]).await, "ratelimit"), None);
}

#[tokio::test]
async fn shadow_limits_and_redirections_get_no_fields() {
    let trial = direct(quota("1/hour"));
    trial.set_shadow(true);
    let response = with_fields([Limit::everyone(trial)]).await.get("/", &[]).await;
    assert_eq!((header(&response, "ratelimit"), x_fields(&response)), (None, [None; 3]));

    let layer = Middleware::new([named("a", quota("1/s"))]).fields(Fields::Ietf);
    assert_eq!(header(&serve(layer).await.get("/status/303", &[]).await, "ratelimit"), None);
}

#[tokio::test]
async fn a_client_is_told_when_more_comes_not_when_all_is_back() {
    let hourly = quota("60/hour");
    for (algorithm, wait) in
        [(Algorithm::from(hourly), 60), (FixedWindow::new(hourly).into(), 3_600)]
    {
        let server = with_fields([named("a", algorithm)]).await;
        assert_eq!(server.admits(58, "/", &[]).await, 58);
        for left in [1, 0] {
            let response = server.get("/", &[]).await;
            assert_eq!(ietf(&response)[1], format!(r#""a";a={left};w={wait};r={left};t={wait}"#));
            assert_eq!(x_fields(&response)[2], Some(&*wait.to_string()));
        }
    }
}

#[tokio::test]
async fn jitter_spreads_the_retries_and_is_never_early() {
    let limits = Middleware::new([named("a", quota("1/min"))]).fields(Fields::XRateLimit);
    let server = serve(limits.jitter(Duration::from_secs(10))).await;
    assert_eq!(server.status("/", &[]).await, 200);
    let mut waits = BTreeSet::new();
    for _ in 0..50 {
        let refused = server.get("/", &[]).await;
        assert_eq!(header(&refused, "retry-after"), x_fields(&refused)[2]);
        waits.insert(header(&refused, "retry-after").unwrap().parse::<u64>().unwrap());
    }
    assert!(waits.len() > 3 && waits.iter().all(|wait| (60..=70).contains(wait)), "{waits:?}");
}

#[tokio::test]
async fn a_log_has_more_when_its_oldest_entry_expires() {
    let clock = ManualClock::new();
    let log = Limiter::builder(SlidingLog::new(quota("2/min"))).clock(clock.clone()).build();
    let server = with_fields([Limit::everyone(log)]).await;
    server.get("/", &[]).await;
    clock.advance(Duration::from_secs(45));
    assert_eq!(x_fields(&server.get("/", &[]).await), ["2", "0", "15"].map(Some));
}
