//! `acquire` on one limit, on tokio's paused clock and on a manual one.

use std::pin::pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;

use tickgate::{
    Algorithm, FixedWindow, LeakyBucket, Limiter, Quota, Reason, SlidingLog, SlidingWindow, WarmUp,
};
use tokio::time::{Instant, sleep, timeout};

use crate::support::paused::{start, timings};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn waiters_go_in_order_at_the_times_that_reservations_would() {
    let costs = [4, 1, 5, 2, 1, 1, 5, 3, 1];
    for algorithm in rates(quota("5/s")) {
        let (planner, _) = direct(algorithm);
        let plan = costs.map(|cost| planner.reserve(cost, FOREVER).ok().map(|slot| slot.delay()));
        let plan =
            plan.map(|delay| delay.map(|d| d.as_nanos().div_ceil(1_000_000) as u64).ok_or(0));

        let limiter = paused::direct(algorithm);
        assert_eq!(timings(costs.map(|cost| limiter.acquire(cost))).await, plan, "{algorithm:?}");
        let users = paused::keyed(algorithm);
        assert_eq!(timings(costs.map(|cost| users.acquire("a", cost))).await, plan);
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_cost_is_served_in_its_turn_among_steady_small_ones() {
    let limiter = paused::direct(quota("10/s"));
    limiter.check_n(10).unwrap();
    for _ in 0..3 {
        tokio::spawn(async { while limiter.acquire(1).await.is_ok() {} });
    }
    tokio::spawn(async {
        loop {
            sleep(ms(7)).await;
            let _ = limiter.check();
        }
    });
    sleep(ms(50)).await;
    assert_eq!(timings([limiter.acquire(10)]).await, [Ok(1_250)]);
}

#[tokio::test(start_paused = true)]
async fn a_longest_wait_refuses_at_once() {
    let limiter = paused::direct(quota("10/s burst 3"));
    let mut expected = [0, 0, 0, 100, 200, 300, 400, 500].map(Ok).to_vec();
    expected.extend([Err(0); 2]);
    assert_eq!(timings((0..10).map(|_| limiter.acquire_within(1, ms(500)))).await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_tells_the_wait_behind_the_line() {
    for algorithm in [Algorithm::from(quota("1/s")), SlidingLog::new(quota("1/s")).into()] {
        let limiter = paused::direct(algorithm);
        for _ in 0..4 {
            start(limiter.acquire(1)).await;
        }
        let denied = limiter.acquire_within(1, secs(3)).await.unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::RateExceeded, Some(secs(4))));
        assert_eq!(timings([limiter.acquire(0), limiter.acquire(2)]).await, [Ok(0), Err(0)]);
    }
}

#[test]
fn a_log_counts_the_line_from_when_its_entries_expire() {
    for (now, retry_after) in [(400, 2_600), (1_500, 1_500)] {
        let (limiter, clock) = direct(SlidingLog::new(quota("2/s")));
        limiter.check_n(2).unwrap();
        let mut waiters = [1; 4].map(|cost| Box::pin(limiter.acquire(cost)));
        waiters.iter_mut().for_each(|waiter| assert!(poll(waiter.as_mut()).is_pending()));
        clock.set(ms(now));
        let Poll::Ready(Err(denied)) = poll(pin!(limiter.acquire_within(1, ms(10)))) else {
            panic!("not refused at once");
        };
        assert_eq!(denied.retry_after(), Some(ms(retry_after)));
    }
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_past_the_longest_wait_even_if_the_line_was_misjudged() {
    let ten = quota("10/s");
    let windows: [Algorithm; 3] =
        [FixedWindow::new(ten).into(), SlidingWindow::new(ten).into(), SlidingLog::new(ten).into()];
    for algorithm in windows {
        let limiter = paused::direct(algorithm);
        let timings = timings((0..12).map(|_| limiter.acquire_within(6, secs(4)))).await;
        assert!(timings.iter().flatten().count() >= 3, "{timings:?}");
        assert!(timings.iter().all(|(Ok(at) | Err(at))| *at <= 4_020), "{timings:?}");
    }

    let limiter = paused::direct(quota("1/s"));
    limiter.check().unwrap();
    let first = start(limiter.acquire(1)).await;
    let (patient, hurried) =
        (start(limiter.acquire(1)).await, start(limiter.acquire_within(1, secs(3))).await);
    limiter.charge(60);
    assert_eq!((first.await.unwrap(), hurried.await.unwrap()), (Ok(1_000), Err(3_000)));
    assert_eq!(patient.await.unwrap(), Ok(62_000));
}

#[tokio::test(start_paused = true)]
async fn three_waits_joined_in_one_task_all_finish() {
    let limiter = paused::direct(quota("10/s burst 1"));
    limiter.check().unwrap();
    let joined =
        async { tokio::try_join!(limiter.acquire(1), limiter.acquire(1), limiter.acquire(1)) };
    assert_eq!(timings([joined]).await, [Ok(300)]);
}

#[tokio::test(start_paused = true)]
async fn callers_that_give_up_cost_no_throughput() {
    let ten = quota("10/s");
    let algorithms: [Algorithm; 5] = [
        ten.with_burst(1).into(),
        ten.into(),
        FixedWindow::new(ten).into(),
        SlidingLog::new(ten).into(),
        WarmUp::new(ten, secs(1)).into(),
    ];
    for algorithm in algorithms {
        let (limiter, started) = (paused::direct(algorithm), Instant::now());
        let mut callers = Vec::new();
        for _ in 0..3_000 {
            callers.push(tokio::spawn(async move {
                timeout(secs(1), limiter.acquire(1)).await.ok().map(|_| started.elapsed().as_secs())
            }));
            sleep(ms(10)).await;
        }
        let mut late_admissions = 0;
        for caller in callers {
            late_admissions += u64::from(caller.await.unwrap().is_some_and(|s| s / 10 == 2));
        }
        assert!((99..=101).contains(&late_admissions), "{late_admissions} by {algorithm:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_timer_coarser_than_the_rate_costs_no_throughput() {
    let limiter = paused::direct(quota("10_000/s burst 1"));
    let timings = timings((0..=500).map(|_| limiter.acquire(1))).await;
    assert_eq!(timings[500], Ok(50));
}

#[test]
fn a_dropped_waiter_leaves_no_trace_wherever_it_stood() {
    for algorithm in bursting(quota("3/s")).into_iter().take(5) {
        for dropped in 0..3 {
            let [(limiter, clock), (twin, _)] = [algorithm; 2].map(direct);
            twin.check_n(3).and(limiter.check_n(3)).unwrap();
            let mut waiters: Vec<_> = (0..3).map(|_| Box::pin(limiter.acquire(2))).collect();
            waiters.iter_mut().for_each(|waiter| assert!(poll(waiter.as_mut()).is_pending()));
            drop(waiters.remove(dropped));
            let mut waited = ms(0);
            for mut waiter in waiters {
                let due = twin.reserve(2, FOREVER).unwrap().delay();
                clock.advance(due - waited - ns(1));
                assert!(poll(waiter.as_mut()).is_pending());
                clock.advance(ns(1));
                assert!(matches!(poll(waiter.as_mut()), Poll::Ready(Ok(_))), "{algorithm:?}");
                waited = due;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_manual_clock_wakes_every_waiter_that_it_passes() {
    let (limiter, clock) = direct(quota("1/hour"));
    limiter.check().unwrap();
    let waiter = |limiter: Limiter| async move { limiter.acquire_within(1, 3 * HOUR).await };
    let [first, second, third] = [(); 3].map(|()| tokio::spawn(waiter(limiter.clone())));
    sleep(10 * HOUR).await;
    assert!(!first.is_finished());
    clock.advance(HOUR);
    assert!(timeout(ms(1), first).await.unwrap().unwrap().is_ok() && !second.is_finished());
    clock.advance(5 * HOUR);
    for waiter in [second, third] {
        assert!(timeout(ms(1), waiter).await.unwrap().unwrap().is_ok());
    }
}

#[test]
fn a_waiter_that_wakes_before_those_ahead_is_not_refused_for_their_lateness() {
    let (limiter, clock) = direct(quota("1/s"));
    limiter.check().unwrap();
    let (mut first, mut second) =
        (pin!(limiter.acquire(1)), pin!(limiter.acquire_within(1, secs(2))));
    assert!(poll(first.as_mut()).is_pending() && poll(second.as_mut()).is_pending());
    clock.advance(secs(5));
    assert!(matches!((poll(second), poll(first)), (Poll::Ready(Ok(_)), Poll::Ready(Ok(_)))));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_follows_whatever_frees_or_shuts_its_budget() {
    type Change = fn(&tickgate::KeyedLimiter<String>);
    let changes: [(Change, paused::Timing); 6] = [
        (|users| users.refund("a", 1), Ok(10)),
        (|users| users.reset("a"), Ok(10)),
        (|users| users.set_quota(quota("100/hour")), Ok(10)),
        (|users| users.set_override("a", Quota::unlimited()).unwrap(), Ok(10)),
        (|users| users.set_quota(quota("0/s")), Err(10)),
        (|users| users.reset("b"), Ok(3_600_000)),
    ];
    for algorithm in [Algorithm::from(quota("1/hour")), SlidingLog::new(quota("1/hour")).into()] {
        for (nth, (change, expected)) in changes.into_iter().enumerate() {
            let users = paused::keyed(algorithm);
            sleep(secs(1)).await;
            users.check("a").unwrap();
            let waiter = start(users.acquire("a", 1)).await;
            sleep(ms(10)).await;
            change(users);
            assert_eq!(waiter.await.unwrap(), expected, "change {nth} of {algorithm:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_key_has_its_own_line() {
    let users = paused::keyed(quota("1/s"));
    let timings = timings(["a", "a", "a", "b", "b"].map(|key| users.acquire(key, 1))).await;
    assert_eq!(timings, [0, 1_000, 2_000, 0, 1_000].map(Ok));
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_holds_its_depth_and_refuses_the_overflow_at_once() {
    let queue = paused::direct(LeakyBucket::new(quota("10/s burst 4")));
    let timings = timings((0..6).map(|_| queue.acquire(1))).await;
    assert_eq!(timings, [Ok(0), Ok(100), Ok(200), Ok(300), Err(0), Err(0)]);
}

/// Promise 4. The waker of a waiter runs inside `set_quota`, so it can stop that thread there.
#[test]
fn a_check_does_not_wait_for_a_thread_that_is_changing_the_quota() {
    struct Stall(Barrier);

    impl Wake for Stall {
        fn wake(self: Arc<Self>) {
            self.0.wait();
            self.0.wait();
        }
    }

    let (users, _) = keyed::<u64>(quota("1/hour"));
    users.check(1).and(users.check(2)).unwrap();
    let stall = Arc::new(Stall(Barrier::new(2)));
    let (waker, mut waiter) = (Waker::from(Arc::clone(&stall)), pin!(users.acquire(1, 1)));
    assert!(waiter.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());

    let (changing, checking) = (users.clone(), users.clone());
    thread::spawn(move || changing.set_quota(quota("3/hour")));
    stall.0.wait();
    let checks = thread::spawn(move || [2, 3].map(|key| passes(5, || checking.check(key))));
    eventually(|| checks.is_finished());
    stall.0.wait();
    assert_eq!(checks.join().unwrap(), [2, 3]);
}

#[tokio::test(start_paused = true)]
async fn an_owned_wait_outlives_its_limiter_and_its_key() {
    let users = paused::keyed(quota("1/s")).clone();
    let key = String::from("a");
    let waits = [users.acquire_owned(&key, 1), users.acquire_owned(key.as_str(), 1)];
    drop((users, key));
    assert_eq!(timings(waits).await, [Ok(0), Ok(1_000)]);
}
