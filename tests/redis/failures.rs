//! Redis is down, frozen, restarted or has lost its script.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tickgate::Reason;
use tickgate::redis::{Redis, SharedLimiter, WhenDown, check_all};

use crate::{Rig, Server, admitted, each_algorithm, eventually, ms, patient, quota};

fn down() -> Rig {
    let mut rig = Rig::new();
    rig.server.kill();
    rig
}

#[tokio::test]
async fn each_policy_decides_and_is_counted_while_redis_is_down() {
    let rig = down();
    let policies = [
        (WhenDown::Local, 10),
        (WhenDown::LocalShare(3), 3),
        (WhenDown::Admit, 20),
        (WhenDown::Refuse, 0),
    ];
    for (policy, expected) in policies {
        for (algorithm, leased) in each_algorithm("1000/s").into_iter().zip([true, false, false]) {
            let redis = rig.host();
            let limiter = SharedLimiter::builder(&redis, "test", algorithm).leased(leased);
            let limiter = limiter.when_down(policy).build().unwrap();
            let mut passed = 0;
            for _ in 0..20 {
                match limiter.check_n("alice", 100).await {
                    Ok(allowed) => passed += u64::from(allowed.is_degraded()),
                    Err(denied) => {
                        assert!(denied.is_degraded() && denied.retry_after().is_some());
                        assert_eq!(denied.reason() == Reason::Unavailable, expected == 0);
                    }
                }
            }
            assert_eq!((passed, redis.degraded_count()), (expected, 20), "{policy:?}");
            limiter.check_n("alice", 0).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_cost_that_is_only_over_the_local_share_can_be_tried_again() {
    let limiter = SharedLimiter::builder(&down().host(), "test", quota("10/s"));
    let limiter = limiter.when_down(WhenDown::LocalShare(5)).build().unwrap();
    let denied = limiter.check_n((), 3).await.unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::Unavailable, Some(ms(250))));
    assert_eq!(limiter.check_n((), 11).await.unwrap_err().reason(), Reason::CostTooLarge);
}

#[tokio::test]
async fn an_attempt_to_connect_that_failed_unwatched_fails_no_later_call() {
    let mut server = Server::start();
    server.freeze();
    let redis = Redis::builder(&server.url()).deadline(ms(20)).build().unwrap();
    let limiter = SharedLimiter::new(&redis, "test", quota("5/s")).unwrap();
    assert!(limiter.check(()).await.unwrap().is_degraded());
    server.kill();
    let is_refused = || redis.last_error().unwrap().to_string().contains("refused");
    eventually("the attempt failed", async || is_refused()).await;
    server.restart();
    redis.connect().await.unwrap();
}

#[tokio::test]
async fn the_fallback_follows_changes_and_layers() {
    let rig = down();
    let (global, user) = (rig.limiter(quota("10/s")), rig.limiter(quota("1/s")));
    let ask = || check_all([], [global.ask((), 1), user.ask("alice", 1)]);
    assert!(ask().await.unwrap().is_degraded());
    assert!(ask().await.unwrap_err().is_degraded());
    global.reconfigure(quota("20/s")).unwrap();
    assert_eq!(global.peek(()).await.remaining(), 19);
    user.refund("alice", 1).await.unwrap_err();
    global.reset(()).await.unwrap_err();
    assert_eq!(admitted(&user, "alice", 5).await + admitted(&global, (), 25).await, 21);
}

#[tokio::test]
async fn a_service_starts_while_redis_is_down_and_shares_once_it_is_up() {
    let mut rig = down();
    let redis = rig.host();
    let limiter = SharedLimiter::new(&redis, "test", quota("5/hour")).unwrap();
    assert_eq!(admitted(&limiter, (), 9).await, 5);
    let error = redis.last_error().unwrap().to_string();
    assert!(error.contains(&format!("127.0.0.1:{}", rig.server.port)), "{error}");
    assert!(error.contains("refused"), "{error}");

    assert_eq!(redis.health().await.error(), redis.last_error().as_ref());

    rig.server.restart();
    eventually("it found Redis", async || redis.health().await.is_up()).await;
    assert!(!limiter.check_n("new", 2).await.unwrap().is_degraded());
    assert_eq!(rig.limiter(quota("5/hour")).peek("new").await.remaining(), 3);
    rig.server.kill();
    assert!(!redis.health().await.is_up());
}

#[tokio::test]
async fn a_frozen_redis_costs_the_deadline_and_then_nothing() {
    for deadline in [None, Some(ms(70))] {
        let server = Server::start();
        let builder =
            deadline.into_iter().fold(Redis::builder(&server.url()), |it, time| it.deadline(time));
        let redis = builder.build().unwrap();
        let limiter = SharedLimiter::new(&redis, "test", quota("100/hour")).unwrap();
        let expected = deadline.unwrap_or(ms(20));
        eventually("the round trip was measured", async || {
            let health = redis.health().await;
            health.is_up() && health.deadline() < expected + ms(3)
        })
        .await;
        server.freeze();
        // Paused time moves only by the timers that a call waits for.
        tokio::time::pause();
        let started = tokio::time::Instant::now();
        assert!(limiter.check(()).await.unwrap().is_degraded());
        assert!(
            (expected..expected + ms(9)).contains(&started.elapsed()),
            "{:?}",
            started.elapsed()
        );
        assert!(limiter.check(()).now_or_never().unwrap().unwrap().is_degraded());
        assert!(redis.last_error().unwrap().to_string().contains("no answer within"));
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_lost_script_or_a_closed_connection_degrades_nothing() {
    let mut rig = Rig::new();
    let limiter = rig.limiter(quota("10/hour"));
    let left =
        async || limiter.check(()).await.map(|it| (it.remaining(), it.is_degraded())).unwrap();
    assert_eq!(left().await, (9, false));
    rig.server.query::<()>(&["SCRIPT", "FLUSH"]);
    assert_eq!(left().await, (8, false));
    rig.server.query::<()>(&["CLIENT", "KILL", "TYPE", "normal"]);
    assert_eq!(left().await, (7, false));
    rig.server.restart();
    assert_eq!(left().await, (9, false));
}

#[tokio::test]
async fn a_full_redis_degrades_and_says_why() {
    let rig = Rig::new();
    let redis = rig.host();
    rig.server.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    for algorithm in each_algorithm("5/s") {
        let limiter = SharedLimiter::new(&redis, "test", algorithm).unwrap();
        assert!(limiter.check(()).await.unwrap().is_degraded());
        assert!(redis.last_error().unwrap().to_string().contains("maxmemory"));
    }
    assert!(rig.server.keys().is_empty());
}

#[test]
fn a_limiter_outlives_the_runtime_that_first_used_it() {
    let server = Server::start();
    let redis = patient(&server.url()).build().unwrap();
    let limiter = SharedLimiter::builder(&redis, "test", quota("1000/s")).leased(true);
    let limiter = limiter.build().unwrap();
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for key in 0..2 {
        runtime().block_on(async { assert!(limiter.check(key).now_or_never().is_none()) });
        assert!(!runtime().block_on(limiter.check(key)).unwrap().is_degraded());
    }
}

#[test]
fn a_limiter_leaves_a_runtime_that_nobody_runs() {
    let server = Server::start();
    let redis = Redis::new(&server.url()).unwrap();
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let first = runtime();
    first.block_on(redis.connect()).unwrap();
    runtime().block_on(eventually("it connected anew", async || redis.health().await.is_up()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_load_every_check_is_answered_and_sharing_resumes() {
    let mut server = Server::start();
    let redis = Redis::new(&server.url()).unwrap();
    let is_over = Arc::new(AtomicBool::new(false));
    let load = |leased| {
        let limiter = SharedLimiter::builder(&redis, "load", quota("1000000/s")).leased(leased);
        let (limiter, is_over) = (limiter.build().unwrap(), Arc::clone(&is_over));
        // How many answers were shared, and how many degraded.
        let counts = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
        let tally = Arc::clone(&counts);
        let task = tokio::spawn(async move {
            let mut longest = Duration::ZERO;
            while !is_over.load(Relaxed) {
                let started = Instant::now();
                let allowed = limiter.check(()).await.unwrap();
                longest = longest.max(started.elapsed());
                tally[usize::from(allowed.is_degraded())].fetch_add(1, Relaxed);
                tokio::time::sleep(ms(1)).await;
            }
            longest
        });
        (counts, task)
    };
    let loads = [false, false, true, true].map(load);
    let all_see = async |degraded: bool| {
        for (counts, _) in &loads {
            let count = || counts[usize::from(degraded)].load(Relaxed);
            let before = count();
            eventually("the answers changed", async || count() > before + 20).await;
        }
    };

    all_see(false).await;
    server.query::<()>(&["SCRIPT", "FLUSH"]);
    all_see(false).await;
    server.freeze();
    all_see(true).await;
    server.thaw();
    all_see(false).await;
    server.kill();
    all_see(true).await;
    server.restart();
    all_see(false).await;

    is_over.store(true, Relaxed);
    for (_, task) in loads {
        assert!(task.await.unwrap() < Duration::from_secs(5));
    }
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn metrics_count_decisions_and_those_made_without_redis() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let mut rig = Rig::new();
    let limiter = SharedLimiter::builder(&rig.host(), "api", quota("2/hour")).metrics(true);
    let limiter = limiter.build().unwrap();
    admitted(&limiter, "alice", 3).await;
    rig.server.kill();
    let _ = check_all([], [limiter.ask("bob", 1)]).await.unwrap();
    let text = recorder.handle().render();
    for line in [
        r#"tickgate_decisions_total{limit="api",outcome="admitted"} 3"#,
        r#"tickgate_decisions_total{limit="api",outcome="refused"} 1"#,
        r#"tickgate_degraded_total{limit="api"} 1"#,
    ] {
        assert!(text.contains(line), "{text}");
    }
    // A background thread publishes the gauges.
    let started = std::time::Instant::now();
    while !recorder.handle().render().contains(r#"tickgate_redis_down{limit="api"} 1"#) {
        assert!(started.elapsed().as_secs() < 30, "the outage never showed");
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}
