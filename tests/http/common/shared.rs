//! Limits that two servers share through a real Redis, in code and from a rules file.

use std::time::Duration;

use tickgate::ManualClock;
use tickgate::redis::{Redis, SharedLimiter};
use tickgate::request::Fields;
use tickgate::rules::{Caller, CheckError, Rules};

use super::{Limit, Middleware, from_rules, path, query, serve, serve_streams};
use crate::redis_server::Server as RedisServer;
use crate::support::{Account, Server, Streams, direct, header, quota};

const ALICE: &[(&str, &str)] = &[("u", "alice")];

/// One server's handle on a limit. Its time stands still, and it waits for a loaded machine.
fn limiter(redis: &RedisServer, name: &'static str, text: &str) -> SharedLimiter {
    let builder = Redis::builder(&redis.url()).deadline(Duration::from_secs(10));
    SharedLimiter::new(&builder.clock(ManualClock::new()).build().unwrap(), name, quota(text))
        .unwrap()
}

fn file(url: &str, limit: &str) -> String {
    format!(
        "redis = '{url}'\nredis_deadline = '10s'\n[limits.a]\nshared = true\n{limit}\n\
         [limits.here]\nquota = '500/day'\n[resources]\napi = ['a', 'here']\nlocal = ['here']\n"
    )
}

async fn serve_file(text: &str) -> (Server, Rules) {
    let rules = Rules::builder().clock(ManualClock::new()).parse(text).unwrap();
    let layer = from_rules(&rules, "api").unwrap().tier(query).fields(Fields::Ietf);
    (serve(layer).await, rules)
}

#[tokio::test]
async fn two_servers_share_each_kind_of_key() {
    let redis = RedisServer::start();
    type Kind = fn(SharedLimiter) -> Limit;
    let kinds: [(_, Kind); 5] = [
        ("everyone", Limit::everyone),
        ("address", Limit::by_address),
        ("header", |limiter| Limit::by_header("u", limiter)),
        ("extension", Limit::by_extension::<Account>),
        ("key", |limiter| Limit::by_key(limiter, |head| Some(path(head).len()))),
    ];
    for (name, kind) in kinds {
        let server = async || {
            let layer = Middleware::new([kind(limiter(&redis, name, "5/hour"))]);
            serve(layer).await
        };
        assert_eq!(server().await.admits(3, "/", ALICE).await, 3, "{name}");
        assert_eq!(server().await.admits(9, "/", ALICE).await, 2, "{name}");
    }
    let spent = async |name, key| limiter(&redis, name, "5/hour").peek(key).await.remaining() == 0;
    assert!(spent("extension", 1).await && spent("key", 1).await);
    assert_eq!(limiter(&redis, "header", "5/hour").peek("alice").await.remaining(), 0);
}

#[tokio::test]
async fn a_shared_refusal_has_its_fields_and_charges_no_local_limit() {
    let redis = RedisServer::start();
    let (users, here) = (limiter(&redis, "user", "2/min"), direct(quota("50/s")));
    users.set_tier("pro", quota("4/min")).unwrap();
    let shared = Limit::by_header("u", users);
    let layer = Middleware::new([Limit::everyone(here.clone()), shared]);
    let server = serve(layer.tier(query).fields(Fields::Ietf)).await;

    for left in [1, 0] {
        let expected = format!(r#""user";a={left};w=30;r={left};t=30"#);
        assert_eq!(header(&server.get("/", ALICE).await, "ratelimit"), Some(&*expected));
    }
    let refused = server.get("/", ALICE).await;
    let fields =
        ["retry-after", "ratelimit-policy", "ratelimit"].map(|name| header(&refused, name));
    assert_eq!(fields, ["30", r#""user";q=2;w=60"#, r#""user";a=0;w=30;r=0;t=30"#].map(Some));
    assert_eq!(server.admits(9, "/", &[]).await, 2);
    assert_eq!(server.admits(9, "/", &[("u", "127.0.0.1")]).await, 2);
    assert_eq!(server.admits(9, "/?pro", &[("u", "bob")]).await, 4);
    assert_eq!(here.peek().remaining(), 40);
}

#[tokio::test]
async fn only_failed_logins_count_in_redis() {
    let redis = RedisServer::start();
    let layer = Middleware::new([Limit::by_address(limiter(&redis, "a", "2/min"))])
        .refund_if(|response| response.status.is_success());
    let server = serve(layer).await;
    assert_eq!(server.admits(20, "/?good", &[]).await, 20);
    for status in [401, 401, 429] {
        assert_eq!(server.status("/status/401", &[]).await, status);
    }
}

#[tokio::test]
async fn a_shared_concurrency_limit_is_not_told_as_a_rate() {
    let redis = RedisServer::start();
    let (server, _) = serve_file(&file(&redis.url(), "concurrency = 4")).await;
    let expected = r#""a";q=4;qu="concurrent-requests""#;
    assert_eq!(header(&server.get("/", &[]).await, "ratelimit-policy"), Some(expected));
}

#[tokio::test]
async fn a_resource_both_holds_requests_and_shares_a_limit() {
    let redis = RedisServer::start();
    let text = file(&redis.url(), "concurrency = 1\nmax_wait = '20s'")
        .replace("'500/day'", "'500/day'\nmax_wait = '1s'");
    let streams = Streams::default();
    let server = async || {
        serve_streams(from_rules(&text.parse().unwrap(), "api").unwrap(), streams.clone()).await
    };
    let (first, second) = (server().await, server().await);

    let _streaming = first.open("/stream", &[]).await;
    let held = tokio::spawn(second.status("/", &[]));
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert!(!held.is_finished());
    streams.end_all();
    assert_eq!(held.await.unwrap(), 200);
}

#[tokio::test]
async fn a_shared_estimate_is_settled_and_a_shared_key_is_unblocked() {
    let redis = RedisServer::start();
    let text = file(&redis.url(), "quota = '100/day'\nkey = 'header:u'\nlockout = '1h'");
    let (rules, streams) = (serve_file(&text).await.1, Streams::default());
    let server =
        serve_streams(from_rules(&rules, "api").unwrap().estimate(|_| 10), streams.clone()).await;
    let _streaming = server.open("/stream", ALICE).await;
    streams.end_all();

    let limit = serve_file(&text).await.1.limit("a").unwrap();
    let settled = async { while limit.peek("alice").await.unwrap().remaining() != 70 {} };
    tokio::time::timeout(Duration::from_secs(20), settled).await.unwrap();
    assert_eq!(server.admits(7, "/", ALICE).await, 7);
    let Err(CheckError::Denied(denied)) = limit.check("alice").await else { panic!() };
    assert_eq!(denied.reason(), tickgate::Reason::Blocked);
    limit.reset("alice").await.unwrap();
    assert_eq!(server.admits(1, "/", ALICE).await, 1);
}

#[tokio::test]
async fn a_file_shares_its_limits_with_their_tiers_and_overrides_through_reloads() {
    let redis = RedisServer::start();
    let with = |count| {
        let rest = "key = 'header:u'\ntiers.pro = '7/hour'\noverrides.acme = '8/hour'";
        file(&redis.url(), &format!("quota = '{count}/hour'\n{rest}"))
    };
    let ((first, _), (second, rules)) = (serve_file(&with(5)).await, serve_file(&with(5)).await);
    for (path, user, total) in [("/", "alice", 5), ("/?pro", "bob", 7), ("/?pro", "acme", 8)] {
        assert_eq!(first.admits(3, path, &[("u", user)]).await, 3);
        assert_eq!(second.admits(9, path, &[("u", user)]).await, total - 3);
    }
    rules.reload(&with(9)).unwrap();
    assert_eq!(second.admits(9, "/", ALICE).await, 4);

    let eve = Caller::new().headers(&[("u", "eve")]);
    assert_eq!(rules.acquire("api", &eve).await.unwrap().tightest().remaining(), 8);
    assert!(matches!(rules.check("api", &eve), Err(CheckError::Shared)));
    assert_eq!(rules.check("local", &eve).unwrap().tightest().name(), Some("here"));
}

#[tokio::test]
async fn a_leased_limit_stays_within_its_quota() {
    let redis = RedisServer::start();
    let text = file(&redis.url(), "quota = '10000/s burst 200'\nleased = true");
    let (first, second) = (serve_file(&text).await.0, serve_file(&text).await.0);
    let admitted = tokio::join!(first.admits(150, "/", &[]), second.admits(150, "/", &[]));
    assert_eq!(admitted.0 + admitted.1, 200, "{admitted:?}");
}

#[tokio::test]
async fn a_file_chooses_what_happens_when_redis_is_down() {
    let mut redis = RedisServer::start();
    let url = redis.url();
    redis.kill();
    let with = |policy| file(&url, &format!("quota = '6/hour'\n{policy}"));
    let share = "when_down = 'local_share'\nservers = 3";
    for (policy, admitted) in [("", 6), (share, 2), ("when_down = 'Admit'", 9)] {
        let (server, rules) = serve_file(&with(policy)).await;
        assert_eq!(server.admits(4, "/", &[]).await, admitted.min(4), "{policy}");
        rules.reload(&with(policy)).unwrap();
        assert_eq!(server.admits(5, "/", &[]).await, admitted - admitted.min(4), "{policy}");
        assert_eq!(rules.redis().unwrap().degraded_count(), 9);
    }
    let refused = serve_file(&with("when_down = 'refuse'")).await.0.get("/", &[]).await;
    assert_eq!(refused.status(), 503);
    assert!(header(&refused, "retry-after").is_some());
}

#[test]
fn what_cannot_be_shared_is_named_with_its_line() {
    let with = |limit| file("redis://127.0.0.1", limit);
    let good = with("quota = '1/s'");
    for (text, start) in [
        (
            with("when_full = 'admit'\nquota = '1/s'\nkey = 'ip'"),
            "line 5: limits.a.when_full: applies only to",
        ),
        (with("algorithm = 'warm_up'\nwarm_up = '1s'\nquota = '1/s'"), "line 4: limits.a.shared: "),
        (
            with("when_down = 'local_share'\nquota = '1/s'"),
            "line 5: limits.a.when_down: expected the",
        ),
        (with("servers = 3\nquota = '1/s'"), "line 5: limits.a.servers: applies only with"),
        (good.replace("redis://", "http://"), "line 1: redis: "),
        (good.replace("redis = ", "#"), "line 2: redis_deadline: applies only with `redis`"),
        (good.replace("redis", "#"), "line 4: limits.a.shared: a shared limit needs `redis ="),
    ] {
        let error = text.parse::<Rules>().unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}
