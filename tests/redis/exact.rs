//! Exact mode on one server.

use std::time::SystemTime;

use futures_util::future::join_all;
use tickgate::redis::SharedLimiter;
use tickgate::{Quota, Reason, SlidingLog};

use crate::{Rig, Server, admitted, each_algorithm, eventually, ms, patient, quota, secs};

#[tokio::test]
async fn hosts_that_ask_at_one_instant_share_exactly_the_burst() {
    for algorithm in each_algorithm("50/hour") {
        let rig = Rig::new();
        let hosts = [(); 3].map(|()| rig.limiter(algorithm));
        let answers = join_all((0..300).map(|nth| hosts[nth % 3].check("alice"))).await;
        assert_eq!(answers.iter().flatten().count(), 50);
        assert_eq!(hosts[0].check("bob").await.unwrap().remaining(), 49);
    }
}

#[tokio::test]
async fn frequent_asking_loses_no_fraction() {
    for step in [50, 70] {
        let rig = Rig::new();
        let hosts = [(); 2].map(|()| rig.limiter(quota("10/s")));
        let mut passed = 0;
        for nth in 0..60_000_u64.div_ceil(step) {
            passed += admitted(&hosts[nth as usize % 2], (), 1).await;
            rig.clock.advance(ms(step));
        }
        assert_eq!(passed, 609);
    }
}

#[tokio::test]
async fn a_busy_key_outlives_its_spending_by_a_quarter_at_most() {
    let server = Server::start();
    let redis = patient(&server.url()).build().unwrap();
    let limiter = SharedLimiter::new(&redis, "test", quota("100/day")).unwrap();
    for round in (0..25).rev() {
        let batch = futures_util::future::join_all([(); 4].map(|()| limiter.check(()))).await;
        let (allowed, left) = (batch[3].unwrap(), 4 * round);
        let (needed, life) =
            (allowed.reset_after(), server.query(&["PTTL", &limiter.redis_key(())]));
        assert_eq!(allowed.remaining(), left);
        assert!(ms(life) + crate::PATIENT > needed && ms(life) <= needed * 5 / 4 + secs(60));
    }
    let stats: String = server.query(&["INFO", "commandstats"]);
    assert!(stats.contains("cmdstat_setrange:"), "{stats}");
}

#[tokio::test]
async fn a_busy_log_drops_its_expired_entries() {
    let rig = Rig::new();
    let log = rig.limiter(tickgate::SlidingLog::new(quota("200/s")));
    for _ in 0..300 {
        log.check(()).await.unwrap();
        rig.clock.advance(ms(10));
    }
    assert!((100..=107).contains(&rig.server.query::<u64>(&["ZCARD", &log.redis_key(())])));
}

#[tokio::test]
async fn time_is_the_servers_and_every_key_expires_when_it_has_refilled() {
    let server = Server::start();
    let redis = patient(&server.url()).build().unwrap();
    for (key, algorithm) in each_algorithm("2/day").into_iter().enumerate() {
        let limiter = SharedLimiter::new(&redis, "test", algorithm).unwrap();
        let reset_after = limiter.check(key).await.unwrap().reset_after();
        let life = ms(server.query(&["PTTL", &limiter.redis_key(key)]));
        assert!(life <= reset_after + ms(2) && life + crate::PATIENT > reset_after, "{life:?}");
        if key == 1 {
            let end = (SystemTime::UNIX_EPOCH.elapsed().unwrap() + life).as_secs();
            assert!(end.wrapping_add(30) % 86_400 < 60, "a day's window ends at midnight UTC");
        }
    }
    let stats: String = server.query(&["INFO", "commandstats"]);
    assert!(stats.contains("cmdstat_time:calls=3,"), "{stats}");
}

#[tokio::test]
async fn a_key_that_refills_in_under_a_millisecond_is_written_and_expires() {
    let server = Server::start();
    let redis = patient(&server.url()).build().unwrap();
    for (key, algorithm) in each_algorithm("100/100us").into_iter().enumerate() {
        let limiter = SharedLimiter::new(&redis, "test", algorithm).unwrap();
        assert!(!limiter.check(key).await.unwrap().is_degraded());
    }
    eventually("the keys expired", async || server.keys().is_empty()).await;
}

#[tokio::test]
async fn a_refused_key_reaches_redis_once_a_second() {
    for algorithm in each_algorithm("5/min") {
        let rig = Rig::new();
        let limiter = rig.limiter(algorithm);
        limiter.check_n("eve", 5).await.unwrap();
        let wait = limiter.check("eve").await.unwrap_err().retry_after().unwrap();
        let (calls, changes) = (rig.server.calls(), rig.server.changes());
        assert_eq!(admitted(&limiter, "eve", 1_000).await, 0);
        rig.clock.advance(ms(999));
        assert_eq!(limiter.check("eve").await.unwrap_err().retry_after(), Some(wait - ms(999)));
        let longer = limiter.check_n("eve", 3).await.unwrap_err().retry_after().unwrap();
        assert_eq!(rig.server.calls(), calls);

        assert!(rig.limiter(algorithm).check("eve").await.is_err());
        assert_eq!(rig.server.changes(), changes, "a refusal writes nothing");
        rig.clock.advance(longer);
        limiter.check_n("eve", 3).await.unwrap();
    }
}

#[tokio::test]
async fn a_remembered_refusal_answers_as_redis_would() {
    let rig = Rig::new();
    let limiter = rig.limiter(SlidingLog::new(quota("10/min")));
    limiter.check_n((), 5).await.unwrap();
    rig.clock.advance(secs(59));
    limiter.check_n((), 5).await.unwrap();
    for (cost, wait) in [(1, 1), (2, 1), (6, 60), (5, 1)] {
        assert_eq!(limiter.check_n((), cost).await.unwrap_err().retry_after(), Some(secs(wait)));
    }
}

impl Server {
    fn changes(&self) -> Option<u64> {
        self.query::<redis::InfoDict>(&["INFO"]).get("rdb_changes_since_last_save")
    }
}

#[tokio::test]
async fn a_refused_cost_does_not_hold_back_a_smaller_one() {
    let rig = Rig::new();
    let limiter = rig.limiter(quota("5/hour"));
    limiter.check_n((), 3).await.unwrap();
    limiter.check_n((), 3).await.unwrap_err();
    assert_eq!(limiter.check_n((), 2).await.unwrap().remaining(), 0);
    limiter.check_n((), 0).await.unwrap();
}

#[tokio::test]
async fn a_cost_that_can_never_fit_is_told_what_remains() {
    let rig = Rig::new();
    for (text, cost, left) in [("1000/min", 2_000, 1_000), ("10/s", u64::MAX, 10), ("0/s", 1, 0)] {
        let denied = rig.limiter(quota(text)).check_n((), cost).await.unwrap_err();
        let answer = (denied.reason(), denied.retry_after(), denied.remaining());
        assert_eq!(answer, (Reason::CostTooLarge, None, left));
    }
    rig.limiter(quota("0/s")).check_n((), 0).await.unwrap();
    rig.leased(Quota::unlimited()).check_n((), u64::MAX).await.unwrap();
    assert!(rig.server.keys().is_empty());
}

#[tokio::test]
async fn a_key_of_another_writer_fails_alone_and_is_left_as_it_is() {
    let rig = Rig::new();
    let redis = rig.host();
    for (name, algorithm) in ["gcra", "window", "log"].into_iter().zip(each_algorithm("50/hour")) {
        let limiter = SharedLimiter::new(&redis, name, algorithm).unwrap();
        rig.server.query::<()>(&["HSET", &limiter.redis_key(0), "a", "b"]);
        rig.server.query::<()>(&["SET", &limiter.redis_key(1), &"x".repeat(41)]);
        rig.server.query::<()>(&["SET", &limiter.redis_key(2), "7"]);
        for _ in 0..20 {
            let answers = join_all((0..5).map(|key| limiter.check(key))).await;
            let degraded = answers.iter().map(|answer| answer.unwrap().is_degraded());
            assert_eq!(Vec::from_iter(degraded), [true, true, true, false, false]);
        }
        assert_eq!(rig.server.query::<String>(&["HGET", &limiter.redis_key(0), "a"]), "b");
    }
    assert!(redis.last_error().unwrap().to_string().contains("cannot use a key"));
    assert!(redis.health().await.is_up());
}

#[tokio::test]
async fn refund_and_reset_are_seen_here_at_once_and_elsewhere_after_the_recheck() {
    for algorithm in each_algorithm("5/hour") {
        let rig = Rig::new();
        let here = rig.limiter(algorithm);
        let there = SharedLimiter::builder(&rig.host(), "test", algorithm);
        let there = there.recheck_after(ms(200)).build().unwrap();
        assert_eq!(admitted(&here, (), 9).await + admitted(&there, (), 1).await, 5);
        here.refund((), 2).await.unwrap();
        assert_eq!(here.check(()).await.unwrap().remaining(), 1);
        rig.clock.advance(ms(200));
        assert_eq!(there.check(()).await.unwrap().remaining(), 0);

        here.check(()).await.unwrap_err();
        there.reset(()).await.unwrap();
        assert!(rig.server.keys().is_empty());
        rig.clock.advance(ms(1_000));
        here.check(()).await.unwrap();
        here.refund((), u64::MAX).await.unwrap();
        assert_eq!(here.peek(()).await.remaining(), 5);
    }
}

#[tokio::test]
async fn a_clock_that_steps_back_grants_nothing_and_locks_nobody_out() {
    for algorithm in crate::every_algorithm("10/s") {
        let rig = Rig::new();
        rig.clock.set(secs(6_000));
        let before = rig.limiter(algorithm);
        before.check_n("spent", 7).await.unwrap();
        before.check("light").await.unwrap();
        before.block_for("blocked", secs(5)).await.unwrap();
        rig.clock.set(secs(2_400));
        let limiter = rig.limiter(algorithm);
        assert_eq!(admitted(&limiter, "spent", 9).await, 3, "{algorithm:?}");
        assert_eq!(limiter.check("blocked").await.unwrap_err().retry_after(), Some(secs(5)));
        for _ in 0..60 {
            limiter.check("light").await.unwrap();
            rig.clock.advance(secs(1));
        }
        limiter.check("blocked").await.unwrap();
    }
}

#[tokio::test]
async fn a_log_keeps_no_more_entries_than_its_count() {
    let rig = Rig::new();
    let limiter = rig.limiter(SlidingLog::new(quota("5/s")));
    for _ in 0..100 {
        rig.clock.advance(ms(200));
        limiter.check(()).await.unwrap();
    }
    assert_eq!(rig.server.query::<u64>(&["ZCARD", &limiter.redis_key(())]), 5);
}

#[tokio::test]
async fn shadow_mode_keeps_the_accounts_and_refuses_nothing() {
    let rig = Rig::new();
    let limiter = SharedLimiter::builder(&rig.host(), "trial", quota("1/hour"));
    let limiter = limiter.shadow(true).build().unwrap();
    assert!(limiter.check(()).await.unwrap().would_deny().is_none());
    assert_eq!(limiter.check(()).await.unwrap().would_deny().unwrap().name(), Some("trial"));
    limiter.set_shadow(false);
    limiter.check(()).await.unwrap_err();
}

#[tokio::test]
async fn the_end_of_shadow_mode_leaves_one_burst_of_debt_at_most() {
    for algorithm in crate::every_algorithm("2/s") {
        let rig = Rig::new();
        let limiter = rig.limiter(algorithm);
        limiter.set_shadow(true);
        for _ in 0..50 {
            let slot = limiter.reserve((), 1, secs(3_600)).await.unwrap();
            assert!(slot.delay().is_zero() && slot.allowed().would_deny().is_none());
        }
        limiter.set_shadow(false);
        let wait = limiter.check(()).await.unwrap_err().retry_after().unwrap();
        assert!((secs(1)..=secs(3)).contains(&wait), "{algorithm:?}: {wait:?}");
    }
}
