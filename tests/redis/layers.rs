//! Local and shared limits together.

use futures_util::future::{FutureExt, join};
use tickgate::redis::{SharedLimiter, check_all};
use tickgate::{Concurrency, Limiter, Reason, SlidingLog};

use crate::{Rig, admitted, each_algorithm, ms, quota};

#[tokio::test]
async fn shared_limits_are_all_or_nothing_in_one_round_trip() {
    for (global, user) in each_algorithm("10/s").into_iter().zip(each_algorithm("1/s")) {
        let rig = Rig::new();
        let redis = rig.host();
        let global = SharedLimiter::new(&redis, "global", global).unwrap();
        let user = SharedLimiter::new(&redis, "user", user).unwrap();
        let ask = || check_all([], [global.ask((), 1), user.ask("alice", 1)]);
        assert_eq!(ask().await.unwrap().tightest().name(), Some("user"));
        for _ in 0..9 {
            assert_eq!(ask().await.unwrap_err().name(), Some("user"));
        }
        assert_eq!(rig.server.calls(), 2);
        assert_eq!(global.peek(()).await.remaining(), 9);
    }
}

#[tokio::test]
async fn groups_in_one_batch_are_each_all_or_nothing_wherever_the_refusal_is() {
    let rig = Rig::new();
    let redis = rig.host();
    let limits =
        ["9/day", "7/day", "8/day"].map(|it| SharedLimiter::new(&redis, it, quota(it)).unwrap());
    for first in 0..3 {
        let ask = |_| check_all([], (first..first + 3).map(|nth| limits[nth % 3].ask(first, 1)));
        let answers = futures_util::future::join_all((0..12).map(ask)).await;
        assert_eq!(answers.iter().flatten().count(), 7);
        for (limit, left) in limits.iter().zip([2, 0, 1]) {
            assert_eq!(limit.peek(first).await.remaining(), left);
        }
    }
}

#[tokio::test]
async fn the_refusal_with_the_longest_wait_is_given() {
    let rig = Rig::new();
    let redis = rig.host();
    let limits =
        ["1/s", "1/hour", "1/min"].map(|it| SharedLimiter::new(&redis, it, quota(it)).unwrap());
    let ask = || check_all([], limits.iter().map(|limit| limit.ask((), 1)));
    let _ = ask().await.unwrap();
    assert_eq!(ask().await.unwrap_err().name(), Some("1/hour"));
}

#[tokio::test]
async fn neither_a_local_nor_a_shared_refusal_charges_the_other() {
    let rig = Rig::new();
    let shared = rig.limiter(quota("2/hour"));
    let local: Vec<_> =
        (0..20).map(|nth| Limiter::new(tickgate::Quota::per_hour(22 - nth))).collect();
    let ask = |key| check_all(local.iter().map(|limit| limit.ask(1)), [shared.ask(key, 1)]);
    let _ = ask("alice").await.unwrap();
    let _ = ask("alice").await.unwrap();
    assert_eq!(ask("alice").await.unwrap_err().name(), Some("test"));
    assert_eq!(ask("bob").await.unwrap().tightest().limit(), 3);

    let calls = rig.server.calls();
    assert_eq!(ask("bob").await.unwrap_err().name(), None);
    assert_eq!(rig.server.calls(), calls);
    assert_eq!((local[0].peek().remaining(), shared.peek("bob").await.remaining()), (19, 1));
}

#[tokio::test]
async fn a_permit_lost_while_redis_answers_gives_the_shared_charge_back() {
    for algorithm in each_algorithm("5/hour") {
        let rig = Rig::new();
        let (shared, permits) = (rig.limiter(algorithm), Limiter::new(Concurrency::new(1)));
        let ask = || check_all([permits.ask(1)], [shared.ask((), 1)]);
        let answers = <[_; 2]>::from(join(ask(), ask()).await);
        let refusals = answers.iter().filter_map(|answer| answer.as_ref().err());
        assert_eq!(Vec::from_iter(refusals.map(|it| it.reason())), [Reason::TooManyInFlight]);
        assert_eq!(shared.peek(()).await.remaining(), 4);
        drop(answers);

        assert!(ask().now_or_never().is_none());
        assert!(permits.try_permit(1).is_ok(), "a dropped check holds no permit");
    }
}

#[tokio::test]
async fn a_charge_is_given_back_to_its_own_entry_or_window() {
    // The window has ended by then. The log keeps the later entry, which expires at 1.9 s.
    for (nth, reset_after) in [(1, ms(900)), (2, ms(1_000))] {
        let rig = Rig::new();
        let algorithm = each_algorithm("5/s")[nth];
        let (shared, other_host) = (rig.limiter(algorithm), rig.limiter(algorithm));
        let local = Limiter::new(quota("1/hour"));
        shared.peek(()).await;
        rig.clock.set(ms(900));
        let mut late = Box::pin(check_all([local.ask(1)], [shared.ask((), 3)]));
        assert!(late.as_mut().now_or_never().is_none());
        crate::eventually("it was charged", async || other_host.peek(()).await.remaining() == 2)
            .await;
        rig.clock.set(ms(1_100));
        other_host.check_n((), 2).await.unwrap();
        local.check().unwrap();
        late.await.unwrap_err();
        let budget = shared.peek(()).await;
        assert_eq!((budget.remaining(), budget.reset_after()), (3, reset_after));
    }
}

#[tokio::test]
async fn a_key_that_is_asked_for_twice_pays_twice() {
    let rig = Rig::new();
    let shared = rig.limiter(SlidingLog::new(quota("3/hour")));
    let ask = || check_all([], [shared.ask((), 1), shared.ask((), 1)]);
    let _ = ask().await.unwrap();
    ask().await.unwrap_err();
    assert_eq!(admitted(&shared, (), 3).await, 1);
}

#[tokio::test]
async fn a_shadow_limit_stops_no_other() {
    let rig = Rig::new();
    let redis = rig.host();
    let trial =
        SharedLimiter::builder(&redis, "trial", quota("1/hour")).shadow(true).build().unwrap();
    let real = SharedLimiter::new(&redis, "real", quota("3/hour")).unwrap();
    for (would_deny, left) in [(None, 2), (Some("trial"), 1), (Some("trial"), 0)] {
        let admitted = check_all([], [trial.ask((), 1), real.ask((), 1)]).await.unwrap();
        assert_eq!(admitted.would_deny().and_then(|denied| denied.name()), would_deny);
        assert_eq!(admitted.tightest().remaining(), left);
    }
    check_all([], [trial.ask("new", 1), real.ask((), 1)]).await.unwrap_err();
    assert_eq!(trial.peek("new").await.remaining(), 1);
}

#[tokio::test]
async fn a_lease_is_repaid_when_another_limit_refuses() {
    let rig = Rig::new();
    let leased = rig.leased(quota("1000/s"));
    let exact = SharedLimiter::new(&rig.host(), "exact", quota("1/hour")).unwrap();
    for user in 0..50 {
        let ask = || check_all([], [leased.ask((), 1), exact.ask(user, 1)]);
        let _ = ask().await.unwrap();
        ask().await.unwrap_err();
    }
    assert_eq!(admitted(&leased, (), 1_100).await, 950);
}

#[test]
fn the_futures_can_be_spawned() {
    let redis = tickgate::redis::Redis::new("redis://127.0.0.1").unwrap();
    let shared = SharedLimiter::new(&redis, "test", tickgate::Quota::unlimited()).unwrap();
    let local = Limiter::new(quota("1/s"));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let task = runtime.spawn(async move {
        shared.check("alice").await.is_ok()
            && check_all([local.ask(1)], [shared.ask(7, 1)]).await.is_ok()
    });
    assert!(runtime.block_on(task).unwrap());
}
