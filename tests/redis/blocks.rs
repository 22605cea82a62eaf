//! `block_for` and lockouts, over several servers.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use tickgate::redis::SharedLimiter;
use tickgate::{Algorithm, Limiter, Quota, Reason};

use crate::waiting::step;
use crate::{Rig, admitted, eventually, every_algorithm, quota, secs};

#[tokio::test]
async fn the_longest_block_holds_on_every_server_under_every_quota() {
    for algorithm in every_algorithm("10/s") {
        let rig = Rig::new();
        let (here, there) = (rig.limiter(algorithm), rig.leased(quota("1000/s")));
        for time in [60, 60, 5] {
            here.block_for("site", secs(time)).await.unwrap();
        }
        for limiter in [&here, &there, &here.with_quota(Quota::unlimited()).unwrap()] {
            let denied = limiter.check("site").await.unwrap_err();
            assert_eq!((denied.reason(), denied.retry_after()), (Reason::Blocked, Some(secs(60))));
            assert_eq!(limiter.check_n("site", 0).await.unwrap().remaining(), 0);
        }
        assert_eq!(here.reserve("site", 1, secs(60)).await.unwrap().delay(), secs(60));
        rig.clock.advance(secs(60));
        assert_eq!(admitted(&here, "site", 20).await, 9, "{algorithm:?}");

        here.block_for("site", secs(60)).await.unwrap();
        there.reset("site").await.unwrap();
        assert_eq!(admitted(&here, "site", 20).await, 10);
    }
}

#[tokio::test]
async fn a_waiter_waits_out_a_block_that_another_server_sets_meanwhile() {
    let rig = Rig::new();
    let (here, there) = (rig.limiter(quota("1/s")), rig.limiter(quota("1/s")));
    here.check(()).await.unwrap();
    let mut waiter = pin!(here.acquire((), 1));
    let mut is_reserved_until = async |time| {
        eventually("it reserved", async || {
            assert!(waiter.as_mut().now_or_never().is_none());
            there.peek(()).await.reset_after() == secs(time)
        })
        .await;
        here.peek(()).await;
        assert!(waiter.as_mut().now_or_never().is_none());
    };
    is_reserved_until(2).await;
    there.block_for((), secs(60)).await.unwrap();
    rig.clock.advance(secs(1));
    is_reserved_until(60).await;
    rig.clock.advance(secs(59));
    waiter.await.unwrap();
}

#[tokio::test]
async fn a_blocked_queue_has_the_room_that_it_will_have_when_the_block_ends() {
    let rig = Rig::new();
    let queue = rig.limiter(tickgate::LeakyBucket::new(quota("16/hour")));
    queue.charge((), 28).await;
    queue.block_for((), secs(5_400)).await.unwrap();
    assert_eq!(queue.reserve((), 1, secs(9_999)).await.unwrap().delay(), secs(6_300));
}

fn logins(rig: &Rig, algorithm: Algorithm) -> SharedLimiter {
    SharedLimiter::builder(&rig.host(), "login", algorithm).lockout(secs(3_600)).build().unwrap()
}

#[tokio::test]
async fn a_waiter_ignores_its_own_lockout_but_not_a_later_block() {
    for is_blocked in [false, true] {
        let rig = Rig::new();
        let [here, there] = [(); 2].map(|()| logins(&rig, quota("2/2s").into()));
        here.check(()).await.unwrap();
        let mut waiter = Box::pin(here.acquire((), 2));
        assert!(step(&mut waiter, &here).await.is_none());
        if is_blocked {
            there.block_for((), secs(60)).await.unwrap();
            rig.clock.advance(secs(1));
            assert!(step(&mut waiter, &here).await.is_none());
            rig.clock.advance(secs(58));
            assert!(step(&mut waiter, &here).await.is_none());
        }
        rig.clock.advance(secs(1));
        step(&mut waiter, &here).await.unwrap().unwrap();
        assert_eq!(there.check(()).await.unwrap_err().retry_after(), Some(secs(3_600)));
    }
}

#[tokio::test]
async fn lockouts_that_piled_up_in_shadow_mode_end_as_one() {
    for algorithm in every_algorithm("1/min") {
        let rig = Rig::new();
        let shared = logins(&rig, algorithm);
        let local = Limiter::builder(algorithm).lockout(secs(3_600)).clock(rig.clock.clone());
        let local = local.shadow(true).build();
        shared.set_shadow(true);
        for _ in 0..2 {
            shared.acquire((), 1).await.unwrap();
            drop(local.reserve(1, Duration::MAX).unwrap());
        }
        assert!(shared.peek(()).await.reset_after() >= secs(7_200));
        shared.set_shadow(false);
        local.set_shadow(false);
        let wait = shared.check(()).await.unwrap_err().retry_after();
        assert_eq!(wait, local.check().unwrap_err().retry_after(), "{algorithm:?}");
        assert!(wait < Some(secs(7_200)));
    }
}

#[tokio::test]
async fn the_fifth_failure_locks_a_key_out_and_a_success_does_not() {
    for algorithm in every_algorithm("5/15min") {
        let mut rig = Rig::new();
        let (here, there) = (logins(&rig, algorithm), logins(&rig, algorithm));
        assert_eq!(admitted(&here, "alice", 4).await, 4);
        there.hold("alice", 1).await.unwrap().settle(0).await;
        rig.clock.advance(secs(10));
        there.check("alice").await.unwrap();
        let denied = here.check("alice").await.unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::Blocked, Some(secs(3_600))));

        // Nor does a refund lift a block, or an outage a lockout.
        here.check("bob").await.unwrap();
        here.block_for("bob", secs(60)).await.unwrap();
        here.refund("bob", 1).await.unwrap();
        here.check("bob").await.unwrap_err();
        rig.server.kill();
        assert_eq!(admitted(&here, "carol", 9).await, 5);
        rig.clock.advance(secs(3_599));
        assert_eq!(admitted(&here, "alice", 1).await + admitted(&here, "carol", 1).await, 0);
        rig.clock.advance(secs(1));
        assert_eq!(admitted(&here, "alice", 1).await + admitted(&here, "carol", 1).await, 2);
    }
}
