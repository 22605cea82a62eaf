//! Quotas that change, that differ between hosts, and that cannot be shared.

use std::time::Duration;

use tickgate::redis::{Redis, SharedLimiter, WhenDown};
use tickgate::{Algorithm, Concurrency, FixedWindow, Quota, SlidingWindow, TokenBucket, WarmUp};

use crate::{Rig, admitted, each_algorithm, every_algorithm, ms, quota, secs};

#[tokio::test]
async fn a_new_quota_is_no_amnesty() {
    for (old, spent, new, left) in [("10/s", 10, "20/s", 10), ("10/20s", 7, "1000/20s", 993)] {
        for algorithm in each_algorithm(old) {
            let rig = Rig::new();
            let limiter = rig.limiter(algorithm);
            limiter.check_n((), spent).await.unwrap();
            limiter.check_n((), 10).await.unwrap_err();
            limiter.reconfigure(quota(new)).unwrap();
            assert_eq!(limiter.check_n((), 10).await.unwrap().remaining(), left - 10);
        }
    }
}

#[tokio::test]
async fn a_new_quota_is_no_trap() {
    let rig = Rig::new();
    let limiter = rig.limiter(quota("100000/day"));
    limiter.check_n((), 100_000).await.unwrap();
    limiter.reconfigure(quota("100/min")).unwrap();
    assert_eq!(limiter.check(()).await.unwrap_err().retry_after(), Some(ms(600)));
    rig.clock.advance(ms(600));
    limiter.check(()).await.unwrap();
}

#[tokio::test]
async fn spending_follows_a_key_to_another_tier_or_algorithm() {
    let rig = Rig::new();
    let free = rig.limiter(quota("10/hour"));
    let pro = free.with_quota(FixedWindow::new(quota("100/hour"))).unwrap();
    free.check_n("acme", 4).await.unwrap();
    assert_eq!(pro.check("acme").await.unwrap().remaining(), 95);
    assert_eq!(free.peek("acme").await.remaining(), 5);
    assert!(free.with_quota(Concurrency::new(1)).is_err());
}

/// The small quota refills a hundred times while the large one is spent, and must not restore it.
#[tokio::test]
async fn hosts_with_different_quotas_do_not_undo_each_other() {
    for (slow, quick) in each_algorithm("50/day").into_iter().zip(each_algorithm("2/s")) {
        let rig = Rig::new();
        let (old, new) = (rig.limiter(slow), rig.limiter(quick));
        old.check_n((), 50).await.unwrap();
        new.check(()).await.unwrap_err();
        for _ in 0..100 {
            rig.clock.advance(ms(1_000));
            assert_eq!(admitted(&new, (), 3).await, 2);
        }
        assert!(rig.limiter(slow).check(()).await.is_err());
        let life: u64 = rig.server.query(&["PTTL", &old.redis_key(())]);
        assert!(life > 86_400_000, "the short quota cut the key's life to {life} ms");
        let bytes: u64 = rig.server.query(&["MEMORY", "USAGE", &old.redis_key(())]);
        assert!(bytes < 512, "{bytes} bytes");
    }
}

#[tokio::test]
async fn hosts_with_different_quotas_admit_no_more_than_the_larger() {
    for (large, small) in each_algorithm("100/min").into_iter().zip(each_algorithm("10/min")) {
        let rig = Rig::new();
        let hosts = [rig.limiter(large), rig.limiter(small)];
        let mut passed = 0;
        for _ in 0..30 {
            passed += admitted(&hosts[1], (), 20).await + admitted(&hosts[0], (), 200).await;
            rig.clock.advance(ms(6_000));
        }
        assert!((300..=390).contains(&passed), "{large:?}: {passed}");
    }
}

#[tokio::test]
async fn a_key_remembers_five_quotas() {
    let rig = Rig::new();
    let limiter = rig.limiter(quota("100/hour"));
    for nth in 0..9 {
        limiter.reconfigure(Quota::per_hour(100 + nth)).unwrap();
        assert_eq!(limiter.check(()).await.unwrap().remaining(), 99);
    }
    assert_eq!(rig.server.query::<u64>(&["STRLEN", &limiter.redis_key(())]), 5 * 41);
}

#[tokio::test]
async fn overrides_and_tiers_carry_spending_and_an_override_holds_in_every_tier() {
    for algorithm in every_algorithm("10/hour") {
        let rig = Rig::new();
        let users = rig.limiter(algorithm);
        users.set_tier("pro", quota("100/hour")).unwrap();
        let pro = users.tier("pro").unwrap();
        users.check_n("acme", 4).await.unwrap();
        assert_eq!(pro.check_n("acme", 46).await.unwrap().remaining(), 50);
        users.set_override("acme", quota("60/hour")).unwrap();
        assert_eq!(pro.check("acme").await.unwrap().remaining(), 9);
        for all_or_nothing in [Quota::unlimited(), quota("0/s")] {
            users.set_override("acme", all_or_nothing).unwrap();
            assert_eq!(users.check("acme").await.is_ok(), all_or_nothing.count() > 0);
        }
        assert!(users.remove_override("acme") && !users.remove_override("acme"));
        users.check("acme").await.unwrap_err();
        assert_eq!(pro.peek("acme").await.remaining(), 49, "{algorithm:?}");
        users.reset("acme").await.unwrap();
        assert_eq!(pro.peek("acme").await.remaining(), 100);
        assert!(users.tier("other").is_none());
    }
}

#[tokio::test]
async fn a_small_quota_in_between_is_no_amnesty() {
    for algorithm in every_algorithm("1000/day") {
        let rig = Rig::new();
        let limiter = rig.limiter(algorithm);
        limiter.check_n((), 1_000).await.unwrap();
        for (text, left) in [("10/day", 0), ("1000/day", 0), ("5/day", 0), ("1200/day", 200)] {
            limiter.set_quota(quota(text));
            assert_eq!(limiter.peek(()).await.remaining(), left, "{text} {algorithm:?}");
        }
    }
}

#[tokio::test]
async fn debt_keeps_its_time_under_a_slower_quota_and_its_tokens_under_a_faster() {
    for (new, wait) in [("1/s burst 10", secs(61)), ("1000/s burst 10", ms(601))] {
        let rig = Rig::new();
        let limiter = rig.limiter(quota("10/s"));
        limiter.charge((), 610).await;
        limiter.set_override((), quota(new)).unwrap();
        assert_eq!(limiter.check(()).await.unwrap_err().retry_after(), Some(wait));
    }
}

#[tokio::test]
async fn debt_is_carried_into_windows_and_logs() {
    for (nth, wait) in [(1, secs(7_200)), (2, secs(5_400))] {
        let rig = Rig::new();
        let limiter = rig.limiter(quota("10/hour"));
        limiter.charge((), 15).await;
        limiter.reconfigure(each_algorithm("10/hour")[nth]).unwrap();
        assert_eq!(limiter.peek(()).await.reset_after(), wait);
    }
}

#[tokio::test]
async fn spending_is_carried_between_all_algorithms() {
    let rig = Rig::new();
    let mut key = 0;
    for old in every_algorithm("100/hour") {
        for new in every_algorithm("100/hour") {
            key += 1;
            let limiter = rig.limiter(old);
            let mut passed = admitted(&limiter, key, 30).await;
            // A server that has just started knows only the new one.
            passed += admitted(&rig.limiter(new), key, 30).await;
            limiter.reconfigure(new).unwrap();
            passed += admitted(&limiter, key, 20).await;
            limiter.reconfigure(old).unwrap();
            assert_eq!(passed + admitted(&limiter, key, 30).await, 100, "{old:?} to {new:?}");
        }
    }
}

#[tokio::test]
async fn quotas_that_take_turns_lose_nothing() {
    for algorithm in [quota("100/s").into(), Algorithm::from(SlidingWindow::new(quota("100/s")))] {
        let rig = Rig::new();
        let limiter = rig.limiter(algorithm);
        for nth in 0..400 {
            limiter.set_quota(Quota::per_second(100 + nth % 2));
            limiter.check(()).await.unwrap();
            rig.clock.advance(ms(11));
        }
    }
}

#[cfg(feature = "calendar")]
#[tokio::test]
async fn windows_follow_the_calendar() {
    const DAY: u64 = 86_400;
    // 1 January 2027.
    let new_year = std::time::UNIX_EPOCH + secs(1_798_761_600);
    let rig = Rig { clock: tickgate::ManualClock::at(new_year), ..Rig::new() };
    let monthly = rig.limiter(FixedWindow::new(quota("100/month")));
    assert_eq!(monthly.check_n("acme", 100).await.unwrap().reset_after(), secs(31 * DAY));
    monthly.charge("debtor", 250).await;
    assert_eq!(monthly.check("debtor").await.unwrap_err().retry_after(), Some(secs(59 * DAY)));
    rig.clock.set(secs(31 * DAY - 1));
    assert_eq!(monthly.check("acme").await.unwrap_err().retry_after(), Some(secs(1)));
    rig.clock.advance(secs(1));
    assert_eq!(monthly.check_n("acme", 100).await.unwrap().reset_after(), secs(28 * DAY));
    rig.clock.set(secs(59 * DAY));
    assert_eq!(monthly.peek("debtor").await.remaining(), 50);

    // Midnight on 14 March in New York.
    rig.clock.set(secs(72 * DAY + 5 * 3_600));
    let daily = rig.limiter(FixedWindow::new(quota("5/day")).in_zone("America/New_York").unwrap());
    assert_eq!(daily.check("bob").await.unwrap().reset_after(), secs(23 * 3_600));
}

#[test]
fn what_cannot_be_shared_is_named() {
    let redis = Redis::new("redis://127.0.0.1").unwrap();
    let third = Quota::new(1, Duration::from_secs(1) / 3).unwrap();
    let cases: [(Algorithm, &str); 6] = [
        (third.into(), "whole microseconds"),
        (quota("3000000000000000/30days").into(), "at most 2^51"),
        (quota("1/day burst 10000").into(), "refills within 16 years"),
        (TokenBucket::new(quota("5/s")).starting_at(1).into(), "no starting level"),
        (WarmUp::new(quota("5/s"), ms(500)).into(), "cannot be shared"),
        (Concurrency::adaptive(1, 5).into(), "shared through Redis"),
    ];
    let limiter = SharedLimiter::new(&redis, "test", quota("1/s")).unwrap();
    for (algorithm, cause) in cases {
        let error = SharedLimiter::new(&redis, "test", algorithm).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert!(limiter.reconfigure(algorithm).is_err());
    }
    assert_eq!(limiter.quota(), quota("1/s"));
    let builder = |name| SharedLimiter::builder(&redis, name, quota("1/s"));
    assert!(builder("").build().is_err());
    assert!(builder("x".repeat(129).leak()).build().is_err());
    assert!(builder("test").max_keys(0).build().is_err());
    assert!(builder("test").when_down(WhenDown::LocalShare(0)).build().is_err());
}
