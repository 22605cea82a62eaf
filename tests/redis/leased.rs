//! Leased mode, with several hosts on one manual clock.

use futures_util::future::{FutureExt, join_all};

use crate::{Rig, admitted, each_algorithm, eventually, ms, quota};

#[tokio::test]
async fn a_small_limit_strands_nothing() {
    for algorithm in each_algorithm("40/hour") {
        let rig = Rig::new();
        let mut passed = 0;
        for asked in [25, 7, 50] {
            passed += admitted(&rig.leased(algorithm), (), asked).await;
        }
        assert_eq!(passed, 40);
    }
}

#[tokio::test]
async fn many_servers_strand_too_little_to_refuse_anyone() {
    for (text, each) in [("1000/day", 20), ("4000/day", 80)] {
        let rig = Rig::new();
        for _ in 0..40 {
            assert_eq!(admitted(&rig.leased(quota(text)), (), each).await, each);
        }
    }
}

#[tokio::test]
async fn a_quiet_key_takes_only_what_it_spends() {
    let rig = Rig::new();
    let limiter = rig.leased(each_algorithm("100000/hour")[1]);
    for spent in 1..=10 {
        limiter.check(()).await.unwrap();
        assert_eq!(limiter.peek(()).await.remaining(), 100_000 - spent);
        rig.clock.advance(ms(300));
    }
}

#[tokio::test]
async fn hosts_spend_exactly_what_redis_has() {
    for algorithm in each_algorithm("10000/s") {
        let rig = Rig::new();
        let hosts = [(); 3].map(|()| rig.leased(algorithm));
        let passed = join_all(hosts.iter().map(|host| admitted(host, (), 11_000))).await;
        assert_eq!(passed.iter().sum::<u64>(), 10_000);
        assert!(rig.server.calls() < 100, "{} calls", rig.server.calls());
    }
}

#[tokio::test]
async fn a_crowd_waits_for_one_fetch() {
    let rig = Rig::new();
    let limiter = rig.leased(quota("400/s"));
    let crowd = (0..500).map(|_| tokio::task::unconstrained(limiter.check(())));
    assert_eq!(join_all(crowd).await.iter().flatten().count(), 400);
    assert!(rig.server.calls() <= 2, "{} calls", rig.server.calls());
}

#[tokio::test]
async fn it_tops_up_before_it_runs_dry() {
    let rig = Rig::new();
    let limiter = rig.leased(quota("1000/s"));
    admitted(&limiter, (), 200).await;
    for _ in 0..500 {
        // A round trip on the same connection, which gives a fetch the time to end.
        limiter.peek(()).await;
        assert!(tokio::task::unconstrained(limiter.check(())).now_or_never().unwrap().is_ok());
    }
}

#[tokio::test]
async fn an_expired_lease_goes_back_to_redis() {
    for algorithm in each_algorithm("40000/day") {
        let rig = Rig::new();
        let limiter = rig.leased(algorithm);
        assert_eq!(admitted(&limiter, (), 500).await, 500);
        assert!(limiter.peek(()).await.remaining() < 39_500);
        // Past the end of a fetch that may be under way, whose batch would otherwise be left.
        tokio::task::yield_now().await;
        limiter.peek(()).await;
        rig.clock.advance(ms(1_000));
        eventually("the rest went back", async || limiter.peek(()).await.remaining() == 39_500)
            .await;
    }
}

#[tokio::test]
async fn old_tokens_are_not_spent_on_top_of_a_refilled_budget() {
    for (algorithm, idle) in each_algorithm("1000/s").into_iter().zip([1_000, 1, 1_000]) {
        let rig = Rig::new();
        let limiter = rig.leased(algorithm);
        rig.clock.set(ms(999));
        admitted(&limiter, (), 300).await;
        limiter.peek(()).await;
        limiter.peek(()).await;
        rig.clock.advance(ms(idle));
        assert_eq!(admitted(&rig.leased(algorithm), (), 2_000).await, 1_000);
        let tokens = if idle == 1 { 0..1 } else { 0..201 };
        assert!(tokens.contains(&admitted(&limiter, (), 2_000).await), "{algorithm:?}");
    }
}

#[tokio::test]
async fn checks_that_give_up_leave_no_more_than_two_batches() {
    let rig = Rig::new();
    let limiter = rig.leased(quota("1000/s"));
    for _ in 0..900 {
        assert!(tokio::task::unconstrained(limiter.check(())).now_or_never().is_none());
    }
    limiter.check(()).await.unwrap();
    eventually("the excess went back", async || limiter.peek(()).await.remaining() >= 799).await;
}

#[tokio::test]
async fn a_refusal_tells_a_true_retry_time_for_any_cost() {
    for algorithm in each_algorithm("3000/min") {
        let rig = Rig::new();
        let limiter = rig.leased(algorithm);
        let (mut random, mut refusals) = (fastrand::Rng::with_seed(5), 0);
        for _ in 0..300 {
            let cost = [1, random.u64(1..600)][random.usize(..2)];
            if let Err(denied) = limiter.check_n((), cost).await {
                refusals += 1;
                rig.clock.advance(denied.retry_after().unwrap());
                limiter.check_n((), cost).await.unwrap();
            }
        }
        assert!(refusals > 10);
    }
}

/// Three simulated seconds at 200,000 checks a second, twice the quota.
#[tokio::test]
async fn overload_gets_the_quota_with_few_round_trips_however_it_is_spread() {
    for shares in [[500, 500], [900, 100]] {
        let rig = Rig::new();
        let hosts = [(); 2].map(|()| rig.leased(quota("100000/s burst 20000")));
        let mut passed = 0;
        for _ in 0..600 {
            for (host, share) in hosts.iter().zip(shares) {
                passed += admitted(host, (), share).await;
            }
            rig.clock.advance(ms(5));
        }
        assert!((304_000..=320_000).contains(&passed), "{shares:?}: {passed}");
        assert!(rig.server.calls() < 600, "{shares:?}: {} calls", rig.server.calls());
    }
}
