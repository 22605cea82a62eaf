//! Nobody takes a waiter's turn, and no waiter holds up another without need.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};

use tickgate::{Algorithm, Clock, Concurrency, Denied, LeakyBucket, Limiter, Reason, acquire_all};
use tokio::time::{sleep, timeout};

use crate::support::paused::{direct, keyed, start, timings};
use crate::support::{FOREVER, HOUR, ms, poll, quota, rates, secs};

/// Futures that have joined their queues, and that nobody polls any more.
fn idle<F: Future>(count: usize, wait: impl Fn() -> F) -> Vec<Pin<Box<F>>> {
    let mut waits: Vec<_> = (0..count).map(|_| Box::pin(wait())).collect();
    waits.iter_mut().for_each(|wait| assert!(poll(wait.as_mut()).is_pending()));
    waits
}

#[tokio::test(start_paused = true)]
async fn futures_that_nobody_polls_hold_up_nobody_on_a_rate() {
    // A leaky bucket that lets its whole depth go at once has no room left to wait in.
    for (_, algorithm) in rates(quota("10/s burst 200")).enumerate().filter(|(nth, _)| *nth != 5) {
        for count in [1, 4, 50] {
            let [limiter, twin] = [algorithm; 2].map(direct);
            for limiter in [limiter, twin] {
                while limiter.check().is_ok() {}
            }
            let mut kept = idle(count, || limiter.acquire(1));
            let delays = (0..=count).map(|_| twin.reserve(1, FOREVER).unwrap().delay());
            let due = delays.max().unwrap().as_nanos().div_ceil(1_000_000) as u64;
            assert_eq!(timings([limiter.acquire(1)]).await, [Ok(due)], "{algorithm:?}");
            assert!(kept.iter_mut().all(|wait| poll(wait.as_mut()).is_ready()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_free_token_is_not_kept_by_futures_that_nobody_polls() {
    let (limiter, other) = (direct(quota("10/s burst 1")), direct(quota("1000/s")));
    limiter.check().unwrap();
    let both = |max_wait| acquire_all([limiter.ask(1), other.ask(1)], max_wait);
    let _kept = (idle(4, || limiter.acquire(1)), idle(4, || both(FOREVER)));
    sleep(secs(2)).await;
    assert_eq!(timings([limiter.acquire_within(1, ms(100))]).await, [Ok(0)]);
    assert_eq!(timings([both(ms(100))]).await, [Ok(100)]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_idle_futures_follows_a_new_quota() {
    let limiter = direct(quota("1/hour"));
    limiter.check().unwrap();
    let _kept = idle(4, || limiter.acquire(1));
    let waiter = start(limiter.acquire(1)).await;
    sleep(secs(100)).await;
    limiter.set_quota(quota("100/s burst 1"));
    assert!(waiter.await.unwrap().unwrap() <= 100_060);
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_nobody_claims_goes_to_the_next_and_is_not_lost() {
    for (count, within) in [(1, 50), (4, 50), (40, 500)] {
        let pool = direct(Concurrency::new(1));
        let held = pool.try_permit(1).unwrap();
        let mut kept = idle(count, || pool.acquire_permit(1, FOREVER));
        let waiter = start(pool.acquire_permit(1, FOREVER)).await;
        drop(held);
        assert!(waiter.await.unwrap().unwrap() <= within);
        assert!(kept.iter_mut().all(|wait| poll(wait.as_mut()).is_ready()));
        assert_eq!(pool.peek().remaining(), 1);
    }

    let pool = direct(Concurrency::new(1));
    let held = pool.try_permit(1).unwrap();
    let _kept = idle(1, || pool.acquire_permit(1, FOREVER));
    drop(held);
    assert!(pool.try_permit(1).is_err());
    sleep(ms(50)).await;
    assert!(pool.try_permit(1).is_ok());
}

#[tokio::test(start_paused = true)]
async fn wake_ups_grow_with_the_waiters_and_not_with_their_square() {
    static POLLS: AtomicU64 = AtomicU64::new(0);
    async fn counted<T>(wait: impl Future<Output = Result<T, Denied>>) -> Result<(), Denied> {
        let mut wait = pin!(wait);
        let held = poll_fn(|context| {
            POLLS.fetch_add(1, Relaxed);
            wait.as_mut().poll(context)
        });
        let _held = held.await?;
        sleep(ms(10)).await;
        Ok(())
    }
    let (rate, pool) = (direct(quota("100/s burst 1")), direct(Concurrency::new(1)));
    timings((0..500).map(|_| counted(rate.acquire(1)))).await;
    timings((0..500).map(|_| counted(pool.acquire_permit(1, FOREVER)))).await;
    timings((0..500).map(|_| counted(acquire_all([rate.ask(1), pool.ask(1)], FOREVER)))).await;
    assert!(POLLS.load(Relaxed) < 1_500 * 20, "{POLLS:?}");
}

#[tokio::test(start_paused = true)]
async fn what_is_freed_goes_to_the_waiter_and_not_to_a_check() {
    let changes: [fn(&Limiter); 3] =
        [|l| l.refund(1), Limiter::reset, |l| l.set_quota(quota("6/s"))];
    for algorithm in crate::support::bursting(quota("5/s")).into_iter().take(5) {
        for change in changes {
            let limiter = direct(algorithm);
            limiter.check_n(1).unwrap();
            // A leaky bucket that is full has no room to wait in.
            let waiter = start(limiter.acquire_within(5, secs(3))).await;
            change(limiter);
            assert!(limiter.check().is_err(), "{algorithm:?}");
            assert!(waiter.await.unwrap().is_ok(), "{algorithm:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn steady_refunds_bring_a_waiter_forward_and_checks_stay_behind_it() {
    let limiter = direct(quota("10/s"));
    limiter.check_n(10).unwrap();
    let waiter = start(limiter.acquire_within(10, secs(1))).await;
    for _ in 0..3 {
        sleep(ms(200)).await;
        limiter.refund(1);
        assert!(limiter.check().is_err());
    }
    assert_eq!(waiter.await.unwrap(), Ok(700));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_was_brought_forward_and_gives_up_leaves_no_trace() {
    for algorithm in [quota("10/hour").into(), crate::support::bursting(quota("10/hour"))[4]] {
        let limiter = direct(algorithm);
        limiter.check_n(10).unwrap();
        let kept = idle(1, || limiter.acquire(5));
        limiter.refund(2);
        drop(kept);
        assert_eq!(limiter.peek().remaining(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn try_permit_stays_behind_every_waiter() {
    let pool = direct(Concurrency::new(2));
    let held = pool.try_permit(2).unwrap();
    let kept = idle(2, || pool.acquire_permit(1, FOREVER));
    drop(held);
    assert!(pool.try_permit(1).is_err());
    drop(kept);
    assert_eq!(pool.peek().remaining(), 2);
}

#[tokio::test(start_paused = true)]
async fn idle_permits_cost_a_leaky_bucket_no_throughput() {
    let (queue, pool) = (direct(LeakyBucket::new(quota("5000/s"))), direct(Concurrency::new(1000)));
    let waits = (0..=500).map(|_| acquire_all([queue.ask(1), pool.ask(1)], FOREVER));
    assert_eq!(timings(waits).await[500], Ok(100));
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_one_key_does_not_hold_up_another() {
    let (users, hosts) = (keyed(quota("10/s")), keyed(quota("1/min")));
    let sessions = keyed(Concurrency::new(1));
    let _held = (hosts.check("slow"), sessions.try_permit("slow", 1));
    for other in [hosts, sessions] {
        let call = |key| acquire_all([users.ask("a", 1), other.ask(key, 1)], FOREVER);
        start(call("slow")).await;
        assert!(timeout(ms(1), call("fast")).await.is_ok());
    }
}

#[test]
fn a_waker_may_call_the_limiter_when_it_is_woken_or_dropped() {
    struct Reenter(Limiter);

    impl Wake for Reenter {
        fn wake(self: Arc<Self>) {}
    }

    impl Drop for Reenter {
        fn drop(&mut self) {
            self.0.set_quota(self.0.quota());
            let _ = self.0.acquire_blocking_within(1, ms(0));
        }
    }

    let worker = std::thread::spawn(|| {
        let (limiter, _) = crate::support::direct(quota("1/hour"));
        limiter.check().unwrap();
        let mut waits = [(); 2].map(|()| Box::pin(limiter.acquire_within(1, 9 * HOUR)));
        for nth in [0, 1, 0, 1] {
            let waker = Waker::from(Arc::new(Reenter(limiter.clone())));
            assert!(waits[nth].as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        }
        limiter.set_quota(quota("2/hour"));
    });
    crate::support::eventually(|| worker.is_finished());
    worker.join().unwrap();
}

#[tokio::test(start_paused = true)]
async fn waiters_in_the_tiers_of_a_concurrency_limit_share_one_queue() {
    let free = keyed(Concurrency::new(1));
    free.set_tier("pro", Concurrency::new(2)).unwrap();
    let pro = free.tier("pro").unwrap();
    let job = async |tier: &'static tickgate::KeyedLimiter<String>| {
        let permit = tier.acquire_permit("a", 1, FOREVER).await?;
        tokio::spawn(async move { (sleep(secs(1)).await, drop(permit)) });
        Ok(())
    };
    let timings = timings([pro, pro, free, pro, pro, free].map(job)).await;
    assert_eq!(timings, [0, 0, 1_000, 1_000, 2_000, 3_000].map(Ok));
}

/// Every rate, and permits. Each lets one request go at first.
fn every_algorithm() -> impl Iterator<Item = Algorithm> {
    rates(quota("10/s")).chain([Concurrency::new(1).into()])
}

#[tokio::test(start_paused = true)]
async fn a_waiter_sleeps_through_a_block_or_is_refused_at_once() {
    for algorithm in every_algorithm() {
        let users = keyed(algorithm);
        users.block_for("a", secs(30));
        let denied = users.acquire_permit("a", 1, secs(29)).await.unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::Blocked, Some(secs(30))));
        let waits = ["a", "b"].map(|key| users.acquire_permit(key, 1, secs(30)));
        assert_eq!(timings(waits).await, [Ok(30_000), Ok(0)], "{algorithm:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_obeys_a_block_that_comes_while_it_waits_and_a_reset_that_lifts_it() {
    for algorithm in every_algorithm() {
        for (reset_at, expected) in [(None, 30_000), (Some(secs(10)), 10_000)] {
            let users = keyed(algorithm);
            let held: Vec<_> = std::iter::from_fn(|| users.try_permit("a", 1).ok()).collect();
            // A leaky bucket that has let its whole depth go has no room to wait in.
            if held.len() == 10 && users.reserve("a", 1, FOREVER).is_err() {
                continue;
            }
            let waiter = start(users.acquire_permit("a", 1, FOREVER)).await;
            users.block_for("a", secs(30));
            drop(held);
            if let Some(time) = reset_at {
                sleep(time).await;
                users.reset("a");
            }
            assert_eq!(waiter.await.unwrap(), Ok(expected), "{algorithm:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_sit_out_each_lockout_but_not_the_one_that_they_cause() {
    let builder = Limiter::builder(quota("2/s")).clock(Clock::tokio()).lockout(secs(10));
    let limiter = builder.build();
    let timings = timings((0..6).map(|_| limiter.acquire_owned(1))).await;
    assert_eq!(timings, [0, 0, 10_000, 10_000, 20_000, 20_000].map(Ok));
}

#[tokio::test(start_paused = true)]
async fn a_reservation_is_not_carried_through_a_change_as_spending() {
    let window = direct(tickgate::FixedWindow::new(quota("1000/day")));
    window.check_n(1_000).unwrap();
    let waiter = start(window.acquire(235)).await;
    window.set_quota(quota("100/day"));
    assert_eq!((waiter.await.unwrap(), window.peek().remaining()), (Err(0), 0));

    let limiter = direct(quota("10/s burst 1"));
    limiter.check().unwrap();
    let waiter = start(limiter.acquire(1)).await;
    limiter.set_quota(quota("1/min"));
    assert_eq!(waiter.await.unwrap(), Ok(60_000));
}

#[tokio::test(start_paused = true)]
async fn a_refund_through_another_tier_serves_a_waiter() {
    let users = keyed(quota("1/hour"));
    users.set_tier("pro", quota("5/hour")).unwrap();
    users.check("a").unwrap();
    let waiter = start(users.acquire("a", 1)).await;
    users.tier("pro").unwrap().refund("a", 1);
    assert_eq!(waiter.await.unwrap(), Ok(0));
}

#[tokio::test(start_paused = true)]
async fn a_queue_does_not_leave_a_block_in_a_bunch() {
    let limiter = direct(LeakyBucket::new(quota("10/s")));
    limiter.check().unwrap();
    let waiters = [start(limiter.acquire(1)).await, start(limiter.acquire(1)).await];
    limiter.block_for(secs(5));
    for (waiter, expected) in waiters.into_iter().zip([5_000, 5_100]) {
        assert_eq!(waiter.await.unwrap(), Ok(expected));
    }
}

#[test]
fn a_racing_check_gets_nothing_of_what_is_freed_for_several_waiters() {
    let (limiter, _) = crate::support::direct(quota("8/hour"));
    limiter.check_n(8).unwrap();
    std::thread::scope(|scope| {
        let freeing = scope.spawn(|| {
            for round in 0..500 {
                let mut waiters = idle(9, || limiter.acquire(1));
                if round % 2 == 0 {
                    limiter.refund(8)
                } else {
                    limiter.reset()
                }
                assert!(waiters[..8].iter_mut().all(|wait| poll(wait.as_mut()).is_ready()));
            }
        });
        while !freeing.is_finished() {
            assert!(limiter.check().is_err());
        }
    });
}

#[tokio::test(start_paused = true)]
async fn a_leaky_buckets_depth_bounds_its_queue_during_a_block() {
    let limiter = direct(LeakyBucket::new(quota("3/s")));
    limiter.block_for(secs(1));
    assert_eq!(timings([3, 1].map(|cost| limiter.acquire(cost))).await, [Ok(1_000), Err(0)]);
}
