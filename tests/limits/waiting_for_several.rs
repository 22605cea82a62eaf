//! Waiting for permits, and `acquire_all`.

use std::time::Duration;

use tickgate::{Admitted, Ask, Concurrency, Denied, acquire_all};
use tokio::time::{sleep, timeout};

use crate::support::paused::{direct, keyed, start, timings};
use crate::support::{FOREVER, HOUR, for_all, ms, quota, secs};

/// Is admitted, and then holds its permits for `work`.
async fn job<const N: usize>(asks: [Ask<'static>; N], work: Duration) -> Result<(), Denied> {
    acquire_all(asks, FOREVER).await.map(|admitted| hold(admitted, work))
}

fn hold<const N: usize>(admitted: Admitted<N>, work: Duration) {
    tokio::spawn(async move {
        sleep(work).await;
        drop(admitted);
    });
}

#[tokio::test(start_paused = true)]
async fn permits_go_first_come_first_served_whatever_their_count() {
    let pool = direct(Concurrency::new(3));
    let timings = timings([2, 3, 1, 1, 1, 1].map(|count| job([pool.ask(count)], secs(1)))).await;
    assert_eq!(timings, [0, 1_000, 2_000, 2_000, 2_000, 3_000].map(Ok));
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_a_permit_is_bounded_and_the_next_in_line_moves_up() {
    let pools = keyed(Concurrency::new(2));
    let _held = pools.try_permit("a", 1).unwrap();
    let waits = [("a", 2, ms(300)), ("a", 1, FOREVER), ("a", 3, FOREVER), ("b", 2, ms(0))];
    let waits = waits.map(|(key, count, max_wait)| pools.acquire_permit(key, count, max_wait));
    assert_eq!(timings(waits).await, [Err(300), Ok(300), Err(0), Ok(0)]);
    assert_eq!(pools.peek("a").remaining(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_follows_a_new_limit_on_permits() {
    for (permits, expected) in [(3, Ok(10)), (1, Err(10))] {
        let pool = direct(Concurrency::new(2));
        let _held = pool.try_permit(1).unwrap();
        let waiter = start(pool.acquire_permit(2, FOREVER)).await;
        sleep(ms(10)).await;
        pool.reconfigure(Concurrency::new(permits)).unwrap();
        assert_eq!(waiter.await.unwrap(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn requests_leave_at_the_pace_of_the_tightest_limit_in_any_order() {
    let (fast, slow) = (direct(quota("10/s burst 1")), direct(quota("2/s burst 1")));
    let orders = [[fast, slow], [slow, fast], [fast, slow], [slow, fast]];
    let waits = orders.map(|limits| acquire_all(limits.map(|limit| limit.ask(1)), FOREVER));
    assert_eq!(timings(waits).await, [0, 500, 1_000, 1_500].map(Ok));
}

#[tokio::test(start_paused = true)]
async fn one_budget_asked_twice_is_waited_for_once() {
    let limiter = direct(quota("10/s"));
    limiter.check_n(10).unwrap();
    let twice = acquire_all([limiter.ask(2), limiter.ask(3)], FOREVER);
    assert_eq!(timings([twice]).await, [Ok(500)]);
}

#[tokio::test(start_paused = true)]
async fn requests_held_by_one_limit_do_not_leave_another_in_a_bunch() {
    let (users, everyone) = (keyed(quota("10/s burst 1")), direct(quota("1000/s")));
    let pool = direct(Concurrency::new(5));
    everyone.charge(2_999);
    let by_a_rate = (0..3).map(|_| job([users.ask("a", 1), everyone.ask(1)], ms(0)));
    assert_eq!(timings(by_a_rate).await, [2_000, 2_100, 2_200].map(Ok));

    job([pool.ask(5)], secs(2)).await.unwrap();
    let by_permits = (0..3).map(|_| job([users.ask("b", 1), pool.ask(1)], ms(0)));
    assert_eq!(timings(by_permits).await, [2_000, 2_100, 2_200].map(Ok));
}

#[tokio::test(start_paused = true)]
async fn a_blocked_user_or_route_does_not_hold_up_a_shared_limit() {
    let everyone = direct(quota("100/s"));
    let (users, sessions) = (keyed(quota("1/min")), keyed(Concurrency::new(1)));
    let (slow_route, busy_route) = (direct(quota("1/min")), direct(Concurrency::new(1)));
    let (built_later, other_route) = (direct(quota("100/s")), direct(Concurrency::new(1)));
    let cases = [
        (everyone, [users.ask("a", 1), users.ask("a", 1), users.ask("b", 1)]),
        (everyone, [sessions.ask("a", 1), sessions.ask("a", 1), sessions.ask("b", 1)]),
        (everyone, [busy_route.ask(1), busy_route.ask(1), other_route.ask(1)]),
        (everyone, [slow_route.ask(1), slow_route.ask(1), slow_route.ask(0)]),
        (built_later, [slow_route.ask(1), slow_route.ask(1), slow_route.ask(0)]),
    ];
    for (shared, asks) in cases {
        let timings = timings(asks.map(|ask| job([shared.ask(1), ask], secs(60)))).await;
        assert_eq!(timings, [Ok(0), Ok(60_000), Ok(0)]);
        sleep(secs(120)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_permits_holder_can_use_a_rate_that_a_waiter_for_the_permit_has_passed() {
    let (hosts, pool) = (keyed(quota("10/s")), direct(Concurrency::new(1)));
    let fetch = || acquire_all([hosts.ask("a", 1), pool.ask(1)], FOREVER);
    let holder = fetch().await.unwrap();
    let waiters = [start(fetch()).await, start(fetch()).await];
    assert_eq!(timings([hosts.acquire("a", 1)]).await, [Ok(0)]);
    drop(holder);
    for waiter in waiters {
        assert_eq!(waiter.await.unwrap(), Ok(0));
    }
    assert_eq!(hosts.peek("a").remaining(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_permits_holder_can_use_a_rate_that_the_next_waiter_in_line_has_passed() {
    let (users, everyone) = (keyed(quota("10/s")), direct(quota("10/s")));
    let pool = direct(Concurrency::new(1));
    let _held = pool.try_permit(1).unwrap();
    for user in ["a", "b"] {
        start(acquire_all([users.ask(user, 1), everyone.ask(1), pool.ask(1)], FOREVER)).await;
    }
    assert_eq!(timings([users.acquire("b", 1)]).await, [Ok(0)]);
}

#[tokio::test(start_paused = true)]
async fn no_permit_is_held_through_a_wait_for_a_users_rate() {
    let (users, pool) = (keyed(quota("1/min")), direct(Concurrency::new(1)));
    users.check("a").unwrap();
    start(job([pool.ask(1), users.ask("a", 1)], ms(0))).await;
    assert_eq!(pool.peek().remaining(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_longest_wait_holds_behind_a_waiter_that_another_limit_is_holding() {
    let (users, everyone) = (keyed(quota("10/s")), direct(quota("20/s")));
    let pool = direct(Concurrency::new(1));
    let _held = pool.try_permit(1).unwrap();
    everyone.charge(2_000);

    let call = |max_wait| acquire_all([users.ask("a", 1), everyone.ask(1)], max_wait);
    start(call(FOREVER)).await;
    assert_eq!(timings([call(secs(1))]).await, [Err(0)]);
    assert_eq!(timings([users.acquire_within("a", 1, secs(1))]).await, [Ok(0)]);

    let fetch = |max_wait| acquire_all([users.ask("b", 1), pool.ask(1)], max_wait);
    start(fetch(FOREVER)).await;
    assert_eq!(timings([fetch(secs(1))]).await, [Err(1_000)]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_refused_or_dropped_gives_everything_back() {
    let (users, sessions) = (keyed(quota("10/day")), keyed(Concurrency::new(1)));
    let (everyone, pool) = (direct(quota("1/hour")), direct(Concurrency::new(1)));
    let asks = |last| [users.ask("a", 1), sessions.ask("a", 1), last];
    let (_spent, _held) = (everyone.check().unwrap(), pool.try_permit(1).unwrap());

    let refused = [everyone, pool].map(|last| acquire_all(asks(last.ask(1)), secs(1)));
    for (request, expected) in refused.into_iter().zip([Err(0), Err(1_000)]) {
        assert_eq!(timings([request]).await, [expected]);
    }
    let dropped = start(acquire_all(asks(everyone.ask(1)), FOREVER)).await;
    dropped.abort();
    assert!(dropped.await.is_err());
    assert_eq!((users.peek("a").remaining(), sessions.peek("a").remaining()), (10, 1));
    assert_eq!(everyone.peek().reset_after(), secs(3_599));
}

/// Requests for any subset of two rates and two pools, some with a longest wait and some dropped.
#[test]
fn any_crowd_of_waiters_ends_in_time_within_every_limit() {
    let request = (0..60u64, 1..16u8, 0..2usize, 0..3u8, 0..900u64, 0..300u64);
    for_all(150, proptest::collection::vec(request, 1..40), |requests| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
            let (users, sessions) = (keyed(quota("5/s burst 1")), keyed(Concurrency::new(1)));
            let (everyone, pool) = (direct(quota("20/s burst 1")), direct(Concurrency::new(2)));
            let (mut now, mut tasks) = (0, Vec::new());
            for (pause, subset, user, patience, wait, work) in requests {
                sleep(ms(pause)).await;
                now += pause;
                let [a, b, c, d] = [0, 1, 2, 3].map(|bit| u64::from(subset >> bit & 1));
                let key = ["a", "b"][user];
                let asks = [users.ask(key, a), sessions.ask(key, b), everyone.ask(c), pool.ask(d)];
                let request = async move {
                    let waiting = acquire_all(asks, if patience == 1 { ms(wait) } else { FOREVER });
                    match timeout(if patience == 2 { ms(wait) } else { 48 * HOUR }, waiting).await {
                        Ok(admitted) => admitted.map(|admitted| hold(admitted, ms(work))),
                        // Any refusal will do to stand for giving up.
                        Err(_) => pool.try_permit(3).map(drop),
                    }
                };
                tasks.push((
                    now,
                    (a > 0).then_some(user),
                    c > 0,
                    patience,
                    wait,
                    start(request).await,
                ));
            }
            // When each user's requests went, and those under the shared rate.
            let mut times = [Vec::new(), Vec::new(), Vec::new()];
            for (arrived, user, is_shared, patience, wait, task) in tasks {
                let timing = task.await.unwrap();
                let (Ok(took) | Err(took)) = timing;
                assert!(if patience == 0 { timing.is_ok() } else { took <= wait + 20 });
                for limit in user.into_iter().chain(is_shared.then_some(2)) {
                    times[limit].extend(timing.map(|took| arrived + took));
                }
            }
            // One request for each set of later limits may be held there, and go out of step.
            for (mut times, (interval, lanes)) in
                times.into_iter().zip([(200, 3), (200, 3), (50, 1)])
            {
                times.sort_unstable();
                for (first, start) in times.iter().enumerate() {
                    for (count, end) in (1..).zip(&times[first..]) {
                        assert!(count <= 1 + lanes + (end - start) / interval, "{times:?}");
                    }
                }
            }
            sleep(secs(1)).await;
            let all = [users.ask("a", 1), sessions.ask("a", 1), everyone.ask(1), pool.ask(2)];
            assert_eq!(timings([acquire_all(all, ms(0))]).await, [Ok(0)]);
        });
    });
}
