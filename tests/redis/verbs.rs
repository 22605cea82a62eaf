//! Debt, estimates and late refunds.

use tickgate::redis::{SharedLimiter, check_all};
use tickgate::{FixedWindow, Limiter};

use crate::{Rig, admitted, each_algorithm, every_algorithm, ms, quota, secs};

#[tokio::test]
async fn a_charge_that_does_not_fit_is_a_debt() {
    let rig = Rig::new();
    let limiter = rig.limiter(quota("10/s"));
    assert!(limiter.charge((), 30).await);
    assert_eq!(
        rig.limiter(quota("10/s")).check(()).await.unwrap_err().retry_after(),
        Some(ms(2_100))
    );
    assert!(limiter.charge((), u64::MAX).await);
    assert!(!limiter.check(()).await.unwrap_err().is_degraded());
}

#[tokio::test]
async fn an_estimate_is_settled_either_way_or_stands() {
    for algorithm in every_algorithm("10000/day") {
        let rig = Rig::new();
        let tokens = rig.limiter(algorithm);
        for (estimate, cost, left) in [(800, 3_000, 7_000), (800, 300, 6_700), (0, 700, 6_000)] {
            tokens.hold("acme", estimate).await.unwrap().settle(cost).await;
            assert_eq!(tokens.peek("acme").await.remaining(), left, "{algorithm:?}");
        }
        drop(tokens.hold("acme", 1_000).await.unwrap());
        assert_eq!(tokens.hold("acme", 5_001).await.unwrap_err().remaining(), 5_000);
    }
}

#[tokio::test]
async fn tabs_are_taken_from_a_check_of_several_limits() {
    let rig = Rig::new();
    let redis = rig.host();
    let requests = SharedLimiter::new(&redis, "requests", quota("10/day")).unwrap();
    let tokens = SharedLimiter::new(&redis, "tokens", quota("1000/day")).unwrap();
    let local = Limiter::new(quota("1000/day"));
    let shared = [requests.ask("acme", 1), tokens.ask("acme", 800).hold()];
    let mut admitted = check_all([local.ask(800).hold()], shared).await.unwrap();
    assert!(admitted.shared_tab(0).is_none());
    admitted.tab(0).unwrap().settle(900);
    tokio::spawn(admitted.shared_tab(1).unwrap().settle(100)).await.unwrap();
    assert!(admitted.shared_tab(1).is_none());
    assert_eq!((tokens.peek("acme").await.remaining(), local.peek().remaining()), (900, 100));
}

#[tokio::test]
async fn a_late_refund_does_not_give_back_what_time_has() {
    for algorithm in every_algorithm("3/min") {
        let rig = Rig::new();
        let limiter = rig.limiter(algorithm);
        let mut slow = Vec::new();
        for _ in 0..3 {
            slow.push(limiter.hold((), 1).await.unwrap());
        }
        rig.clock.advance(secs(125));
        assert_eq!(admitted(&limiter, (), 9).await, 3);
        for tab in slow {
            tab.settle(0).await;
        }
        assert_eq!(admitted(&limiter, (), 9).await, 0, "{algorithm:?}");
    }
}

#[tokio::test]
async fn a_late_refund_gives_back_the_part_that_is_still_owed() {
    let rig = Rig::new();
    let limiter = rig.limiter(each_algorithm("10/s")[0]);
    let tab = limiter.hold((), 10).await.unwrap();
    rig.clock.advance(ms(650));
    limiter.check_n((), 6).await.unwrap();
    tab.settle(0).await;
    assert_eq!(limiter.peek(()).await.reset_after(), ms(600));

    let window = rig.limiter(FixedWindow::new(quota("10/s")));
    let tab = window.hold("window", 10).await.unwrap();
    rig.clock.advance(ms(350));
    window.check_n("window", 10).await.unwrap();
    tab.settle(0).await;
    assert_eq!(window.peek("window").await.remaining(), 0);
}

#[tokio::test]
async fn a_surplus_comes_only_out_of_the_log_entry_that_was_charged() {
    let rig = Rig::new();
    let log = rig.limiter(tickgate::SlidingLog::new(quota("3/min")));
    log.check(()).await.unwrap();
    rig.clock.advance(secs(5));
    let tab = log.hold((), 2).await.unwrap();
    log.refund((), 1).await.unwrap();
    tab.settle(0).await;
    assert_eq!(log.peek(()).await.remaining(), 2);
}

#[tokio::test]
async fn an_overrun_leaves_a_key_in_the_tier_that_it_has_moved_to() {
    let rig = Rig::new();
    let free = rig.limiter(quota("10/day"));
    let pro = free.with_quota(quota("1000/day")).unwrap();
    let tab = free.hold((), 5).await.unwrap();
    pro.check_n((), 100).await.unwrap();
    tab.settle(500).await;
    assert_eq!(pro.peek(()).await.remaining(), 400);
    assert_eq!(free.peek(()).await.reset_after(), secs(86_400), "it has no debt there");
}

#[tokio::test]
async fn an_estimate_that_charged_nothing_is_settled_in_its_own_tier() {
    for (plan, estimate, left) in [("unlimited", 5, u64::MAX), ("1000/day", 0, 499)] {
        let rig = Rig::new();
        let free = SharedLimiter::builder(&rig.host(), "test", quota("10/day")).lockout(secs(60));
        let free = free.build().unwrap();
        let paid = free.with_quota(quota(plan)).unwrap();
        free.check(()).await.unwrap();
        paid.hold((), estimate).await.unwrap().settle(500).await;
        assert_eq!(paid.peek(()).await.remaining(), left, "{plan}");
    }
}

#[tokio::test]
async fn an_overrun_is_a_debt_under_the_quota_that_its_tier_has_now() {
    let rig = Rig::new();
    let pro = rig.limiter(quota("1/day")).with_quota(quota("2/day")).unwrap();
    let tab = pro.hold((), 1).await.unwrap();
    pro.set_quota(quota("10/day"));
    tab.settle(8).await;
    assert_eq!(pro.peek(()).await.remaining(), 2);
}

#[tokio::test]
async fn a_surplus_in_a_fast_tier_comes_back_whole_in_a_slow_one() {
    let rig = Rig::new();
    let slow = rig.limiter(quota("16/day"));
    let fast = slow.with_quota(quota("16/min")).unwrap();
    slow.check_n((), 10).await.unwrap();
    fast.hold((), 3).await.unwrap().settle(0).await;
    assert_eq!(slow.peek(()).await.remaining(), 6);
}
