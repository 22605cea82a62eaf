//! Reservations, and waiting for shared limits.

use std::pin::Pin;
use std::time::Duration;

use futures_util::future::{FutureExt, join_all};
use tickgate::redis::{SharedLimiter, acquire_all, check_all};
use tickgate::{Concurrency, KeyedLimiter, LeakyBucket, Limiter, Reason, TokenBucket};

use crate::{Rig, eventually, every_algorithm, ms, quota, secs};

/// Lets the future run until it waits for the clock. `limiter` is on its connection.
pub async fn step<T>(
    future: &mut Pin<Box<impl Future<Output = T>>>,
    limiter: &SharedLimiter,
) -> Option<T> {
    for _ in 0..4 {
        if let Some(output) = tokio::task::unconstrained(future.as_mut()).now_or_never() {
            return Some(output);
        }
        limiter.peek("another key").await;
    }
    None
}

#[tokio::test]
async fn reservations_are_timed_and_cancelled_as_local_ones_are() {
    let text = "10/s burst 20";
    let more =
        [LeakyBucket::new(quota(text)).into(), TokenBucket::new(quota(text)).stepped().into()];
    for (seed, algorithm) in (0..).zip(every_algorithm(text).chain(more)) {
        let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let hosts = [(); 2].map(|()| rig.limiter(algorithm));
        let local = KeyedLimiter::<u8>::builder(algorithm).clock(rig.clock.clone()).build();
        for step in 0..200 {
            let (cost, max_wait) = (random.u64(1..8), ms(random.u64(1..3_000)));
            let case = format!("{algorithm:?}, step {step}");
            match (
                hosts[step % 2].reserve(0, cost, max_wait).await,
                local.reserve(0, cost, max_wait),
            ) {
                (Ok(shared), Ok(local)) => {
                    assert_eq!(
                        shared.delay().as_micros(),
                        local.delay().as_nanos().div_ceil(1_000),
                        "{case}"
                    );
                    if random.u8(..4) == 0 {
                        assert_eq!(shared.cancel().await, local.cancel(), "{case}");
                    }
                }
                (Err(shared), Err(local)) => assert_eq!(shared.reason(), local.reason(), "{case}"),
                answers => panic!("{case}: {answers:?}"),
            }
            rig.clock.advance(ms(random.u64(..600)));
        }
    }
}

#[tokio::test]
async fn only_the_last_reservation_can_be_cancelled() {
    for algorithm in every_algorithm("1/s") {
        let rig = Rig::new();
        let (here, there) = (rig.limiter(algorithm), rig.limiter(algorithm));
        here.check(()).await.unwrap();
        let first = here.reserve((), 1, secs(9)).await.unwrap();
        let second = there.reserve((), 1, secs(9)).await.unwrap();
        let third = here.reserve((), 1, secs(9)).await.unwrap();
        let delay = second.delay();
        assert_eq!(
            [first.cancel().await, third.cancel().await, second.cancel().await],
            [false, true, true]
        );
        assert_eq!(here.reserve((), 1, secs(9)).await.unwrap().delay(), delay, "{algorithm:?}");
    }
}

#[tokio::test]
async fn waiters_on_two_servers_go_in_turn_and_the_overflow_is_refused_at_once() {
    let server = crate::Server::start();
    let host = || crate::patient(&server.url()).build().unwrap();
    let hosts =
        [(); 2].map(|()| SharedLimiter::new(&host(), "test", quota("20/s burst 1")).unwrap());
    let started = std::time::Instant::now();
    let answers = join_all((0..6).map(|nth| hosts[nth % 2].acquire((), 1))).await;
    assert!(answers.iter().all(Result::is_ok) && started.elapsed() >= ms(250));

    let rig = Rig::new();
    let queue = rig.limiter(LeakyBucket::new(quota("10/s burst 3")));
    let slots = join_all((0..4).map(|_| queue.reserve((), 1, Duration::MAX))).await;
    let delays =
        slots.iter().map(|slot| slot.as_ref().map(|it| it.delay()).map_err(|it| it.reason()));
    assert_eq!(
        Vec::from_iter(delays),
        [Ok(ms(0)), Ok(ms(100)), Ok(ms(200)), Err(Reason::QueueFull)]
    );
    assert_eq!(queue.acquire((), 1).await.unwrap_err().reason(), Reason::QueueFull);
    rig.clock.advance(ms(100));
    assert_eq!(
        queue.acquire_within((), 1, ms(199)).await.unwrap_err().retry_after(),
        Some(ms(200))
    );
}

#[tokio::test]
async fn waiters_that_are_dropped_cost_nothing() {
    let rig = Rig::new();
    let limiter = rig.limiter(quota("1/s"));
    limiter.check(()).await.unwrap();
    let mut waiters = Box::pin(join_all((0..5).map(|_| limiter.acquire((), 1))));
    assert!(step(&mut waiters, &limiter).await.is_none());
    assert_eq!(limiter.peek(()).await.reset_after(), secs(6));
    drop(waiters);
    eventually("all went back", async || limiter.peek(()).await.reset_after() == secs(1)).await;
}

/// Five callers come for each token, and each gives up after a second.
#[tokio::test]
async fn callers_that_give_up_do_not_starve_the_rest() {
    let rig = Rig::new();
    let limiter = rig.limiter(quota("4/s burst 1"));
    let (mut waiting, mut passed) = (std::collections::VecDeque::new(), 0);
    for tick in 0..400 {
        waiting.push_back((tick, Box::pin(limiter.acquire((), 1))));
        waiting.retain(|(since, _)| tick - since <= 20);
        for _ in 0..2 {
            let before = waiting.len();
            waiting.retain_mut(|(_, waiter)| {
                tokio::task::unconstrained(waiter).now_or_never().is_none()
            });
            passed += if tick >= 200 { before - waiting.len() } else { 0 };
            limiter.peek("another key").await;
        }
        rig.clock.advance(ms(50));
    }
    assert!((36..=42).contains(&passed), "{passed} in the last 10 s");
}

#[tokio::test]
async fn a_request_waits_for_local_and_shared_limits_and_is_paced_by_all() {
    let rig = Rig::new();
    let redis = rig.host();
    let user = SharedLimiter::new(&redis, "user", quota("1/10s")).unwrap();
    let global = SharedLimiter::new(&redis, "global", quota("1/s")).unwrap();
    let local = Limiter::builder(quota("1/20s")).clock(rig.clock.clone()).build();
    let ask =
        |max_wait| acquire_all([local.ask(1)], [user.ask((), 1), global.ask((), 1)], max_wait);
    drop(ask(secs(0)).await.unwrap());
    assert_eq!(ask(secs(19)).await.unwrap_err().retry_after(), Some(secs(20)));

    let mut waiter = Box::pin(ask(secs(20)));
    assert!(step(&mut waiter, &user).await.is_none());
    rig.clock.set(secs(10));
    assert!(step(&mut waiter, &user).await.is_none());
    assert_eq!(global.peek(()).await.remaining(), 0, "it is charged when the slower one is due");
    rig.clock.set(secs(20));
    drop(waiter.await.unwrap());
}

#[tokio::test]
async fn a_dropped_check_leaves_nothing_charged() {
    let rig = Rig::new();
    let redis = rig.host();
    let rate = SharedLimiter::new(&redis, "rate", quota("5/day")).unwrap();
    let pool = SharedLimiter::new(&redis, "pool", Concurrency::new(5)).unwrap();
    let local = Limiter::new(Concurrency::new(1));
    let shared = || [rate.ask((), 2), pool.ask((), 2)];
    let is_untouched =
        async || (rate.peek(()).await.remaining(), pool.peek(()).await.remaining()) == (5, 5);

    // Before the reply, and then while it waits for a local permit.
    assert!(check_all([], shared()).now_or_never().is_none());
    assert!(rate.check(()).now_or_never().is_none());
    eventually("all went back", async || is_untouched().await).await;
    let _permit = local.try_permit(1).unwrap();
    let mut waiter = Box::pin(acquire_all([local.ask(1)], shared(), secs(60)));
    assert!(step(&mut waiter, &rate).await.is_none() && !is_untouched().await);
    drop(waiter);
    eventually("all went back", async || is_untouched().await).await;
}

#[cfg(feature = "rules")]
#[tokio::test]
async fn only_a_request_that_is_held_takes_a_place_in_the_queue() {
    use tickgate::rules::{Caller, CheckError, Rules};

    let rig = Rig::new();
    let file = format!(
        "redis = '{}'\nredis_deadline = '30s'\n[resources]\napi = ['a']\n[limits.a]\n\
         quota = '10/min'\nshared = true\nmax_wait = '1min'\nmax_queue = 1",
        rig.server.url()
    );
    let rules = Rules::builder().clock(rig.clock.clone()).parse(&file).unwrap();
    let ask = async || rules.acquire("api", &Caller::new()).await;
    assert_eq!(join_all((0..10).map(|_| ask())).await.iter().flatten().count(), 10);

    let (first, waiter) =
        futures_util::future::select(Box::pin(ask()), Box::pin(ask())).await.into_inner();
    assert!(matches!(first, Err(CheckError::Denied(it)) if it.reason() == Reason::QueueFull));
    rig.clock.advance(secs(12));
    assert!(waiter.await.is_ok());
}
