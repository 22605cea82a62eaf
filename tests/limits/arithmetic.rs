//! Promises 1 to 3 on one thread: never too many, never too few, and a refusal is free and true.

use proptest::prelude::*;
use tickgate::{
    Algorithm, Allowed, Budget, Denied, FixedWindow, Gcra, KeyedLimiter, Limiter, ManualClock,
    Quota, Reason, SlidingLog, SlidingWindow, TokenBucket,
};

use crate::support::*;

#[test]
fn idling_earns_no_more_than_the_burst() {
    for (limiter, clock) in bursting(quota("5/s")).into_iter().flat_map(Subject::all) {
        assert_eq!(passes(10, || limiter.check()), 5);
        clock.advance(secs(2));
        assert_eq!(passes(10, || limiter.check()), 5);
    }
}

#[test]
fn a_cost_over_the_burst_is_refused_for_good_and_for_free() {
    for (limiter, _) in rates(quota("10/s")).flat_map(Subject::all) {
        for cost in [11, u64::MAX] {
            for denied in [limiter.check_n(cost).err(), limiter.reserve(cost, FOREVER).err()] {
                let denied = denied.unwrap();
                assert_eq!((denied.reason(), denied.retry_after()), (Reason::CostTooLarge, None));
            }
        }
        assert!(limiter.check_n(10).is_ok());
    }
}

#[test]
fn polling_loses_no_part_of_a_token() {
    for every in [50, 70] {
        let (limiter, clock) = direct(quota("10/s"));
        let admitted = (0..60_000).step_by(every).filter(|&at| {
            clock.set(ms(at));
            limiter.check().is_ok()
        });
        assert_eq!(admitted.count(), 609);
    }
}

#[test]
fn three_hundred_million_a_second_is_not_333() {
    let (limiter, clock) = direct(quota("300_000_000/s"));
    limiter.check_n(300_000_000).unwrap();
    clock.advance(secs(1));
    assert_eq!(passes(340_000, || limiter.check_n(1_000)), 300_000);
}

#[test]
fn rates_are_right_to_one_part_in_a_million() {
    for (text, poll) in [
        ("700/min", ms(977)),
        ("104_857_600/s", ns(9_973)),
        ("104_857_600/s", ns(7)),
        ("12_500_000_000/s", ns(1)),
        ("12_500_000_000/s", ns(333_333)),
        ("1/year burst 2", HOUR * 20),
    ] {
        let quota = quota(text);
        let (limiter, clock) = direct(quota);
        let drain = || {
            let all = limiter.peek().remaining();
            limiter.check_n(all).map(|_| all).unwrap()
        };
        drain();
        let mut admitted = 0;
        for polls in 1..=5_000 {
            clock.advance(poll);
            admitted += u128::from(drain());
            let due = poll.as_nanos() * polls * u128::from(quota.count());
            assert_eq!(admitted, due / quota.period().as_nanos(), "{text} after {polls} polls");
        }
    }
}

#[test]
fn the_wait_is_for_one_token_which_is_there_exactly_then() {
    for (limiter, clock) in Subject::all(quota("10/s")) {
        limiter.check_n(10).unwrap();
        let denied = limiter.check().unwrap_err();
        assert_eq!((denied.retry_after(), denied.reset_after()), (Some(ms(100)), secs(1)));
        assert_eq!(denied.to_string(), "rate limit exceeded; retry after 100ms");
        clock.advance(ms(100) - ns(1));
        assert!(limiter.check().is_err());
        clock.advance(ns(1));
        assert!(limiter.check().is_ok());
    }
}

#[test]
fn under_any_quota_a_token_is_never_late_and_at_most_a_nanosecond_early() {
    let periods = 1_000_000..86_400_000_000_000u64;
    let cases = (1..10_000_000u64, periods, 0..10 * YEAR.as_nanos() as u64, any::<u64>());
    for_all(500, cases, |(count, period, uptime, cost)| {
        let (limiter, clock) = direct(Quota::new(count, ns(period)).unwrap());
        clock.set(ns(uptime));
        limiter.check_n(count).unwrap();
        let cost = 1 + cost % count;
        let due = (u128::from(cost) * u128::from(period)).div_ceil(count.into());
        let wait = limiter.check_n(cost).unwrap_err().retry_after().unwrap();
        assert!((due - 1..=due).contains(&wait.as_nanos()), "{wait:?} for {due} ns");
    });
}

#[test]
fn a_refusal_changes_nothing_and_its_wait_is_the_shortest_that_works() {
    let requests = prop::collection::vec((0..300_000_000u64, 1..=7u64), 40);
    for_all(10, requests, |requests| {
        for (limiter, clock) in rates(quota("7/s")).flat_map(Subject::all) {
            for &(pause, cost) in &requests {
                clock.advance(ns(pause));
                let before = format!("{:?}", limiter.peek());
                let Err(denied) = limiter.check_n(cost) else { continue };
                assert_eq!(format!("{:?}", limiter.peek()), before);
                clock.advance(denied.retry_after().unwrap() - ns(1));
                assert!(limiter.check_n(cost).is_err());
                clock.advance(ns(1));
                assert!(limiter.check_n(cost).is_ok());
            }
        }
    });
}

#[test]
fn readings_out_of_order_credit_each_moment_once() {
    for algorithm in rates(quota("10/s")) {
        let admitted = |times: &[u64]| {
            Subject::all(algorithm).map(|(limiter, clock)| {
                let drain_at = |&at| {
                    clock.set(ms(at));
                    passes(30, || limiter.check())
                };
                times.iter().map(drain_at).sum::<u64>()
            })
        };
        let shuffled = [5_000, 5_500, 5_100, 5_500, 0, 6_500, 5_900, 4_000, 6_500];
        assert_eq!(admitted(&shuffled), admitted(&[5_000, 5_500, 6_500]), "{algorithm:?}");
    }
}

/// The most that any `span` holds, of requests at these milliseconds.
fn fullest(times: &[u64], span: u64) -> usize {
    let from = |(nth, start): (usize, &u64)| times.partition_point(|&at| at < start + span) - nth;
    times.iter().enumerate().map(from).max().unwrap()
}

/// When the requests that check, reserve and cancel at random really go, in order.
fn departures(algorithm: Algorithm, pause: u64) -> Vec<u64> {
    let (limiter, clock) = direct(algorithm);
    let mut random = fastrand::Rng::with_seed(pause);
    let (mut now, mut times, mut slots) = (0, Vec::new(), Vec::new());
    for _ in 0..3_000 {
        now += if random.u8(..40) == 0 { random.u64(..40 * pause) } else { random.u64(..pause) };
        clock.set(ms(now));
        let (cost, max_wait) = (random.usize(1..=4), ms(random.u64(..2) * 30 * pause));
        if let Ok(slot) = limiter.reserve(cost as u64, max_wait) {
            slots.push((vec![now + slot.delay().as_millis() as u64; cost], slot));
        }
        if random.u8(..4) == 0 && !slots.is_empty() {
            let (due, slot) = slots.remove(slots.len().saturating_sub(random.usize(1..4)));
            if !slot.cancel() {
                times.extend(due);
            }
        }
    }
    times.extend(slots.into_iter().flat_map(|(due, _)| due));
    times.sort_unstable();
    times
}

#[test]
fn no_span_holds_more_than_the_burst_and_the_rate() {
    let quota = quota("10/s burst 4");
    let smooth = departures(Gcra::new(quota).into(), 50);
    let stepped = departures(TokenBucket::new(quota).stepped().into(), 50);
    for span in [1, 101, 501, 1_001, 7_001] {
        assert_eq!(fullest(&smooth, span), 4 + span as usize / 100);
        assert!(fullest(&stepped, span) <= 4 + 10 * span.div_ceil(1_000) as usize);
    }
}

#[test]
fn no_window_holds_more_than_the_count_with_reservations_too() {
    let quota = quota("10/s");
    for algorithm in [FixedWindow::new(quota).into(), SlidingWindow::new(quota).into()] {
        let times = departures(algorithm, 100);
        let windows = times.chunk_by(|a, b| a / 1_000 == b / 1_000);
        assert_eq!(windows.map(<[_]>::len).max(), Some(10));
    }
}

#[test]
fn no_fifteen_minutes_of_a_log_hold_six_logins() {
    let times = departures(SlidingLog::new(quota("5/15m")).into(), 60_000);
    assert_eq!(fullest(&times, 900_000), 5);
}

#[test]
fn only_a_fixed_window_admits_double_at_its_boundary() {
    let quota = quota("100/s");
    let cases: [(Algorithm, u64); 3] = [
        (FixedWindow::new(quota).into(), 100),
        (SlidingWindow::new(quota).into(), 0),
        (SlidingLog::new(quota).into(), 0),
    ];
    for (algorithm, after_the_boundary) in cases {
        for (limiter, clock) in Subject::all(algorithm) {
            clock.set(ms(900));
            assert_eq!(passes(100, || limiter.check()), 100);
            clock.set(ms(1_000));
            assert_eq!(passes(100, || limiter.check()), after_the_boundary);
        }
    }
}

#[test]
fn a_sliding_window_too_large_to_count_exactly_errs_towards_refusing() {
    for (count, worst_error) in [(131_071, 0), (1_000_000, 64), (100_000_000, 1 << 20)] {
        for spent in [1, count / 3, count - 1] {
            let (limiter, clock) = direct(SlidingWindow::new(quota(&format!("{count}/s"))));
            limiter.check_n(spent).unwrap();
            clock.set(secs(1));
            let counted = count - limiter.peek().remaining();
            assert!((spent..=spent + worst_error).contains(&counted), "{spent} as {counted}");
        }
    }
}

#[test]
fn a_sliding_window_that_rounds_up_still_tells_a_wait_that_works() {
    let count = 2_000_000_000;
    let (limiter, clock) = direct(SlidingWindow::new(Quota::new(count, secs(1)).unwrap()));
    limiter.check_n(count).unwrap();
    clock.set(ms(1_500));
    limiter.check().unwrap();
    clock.advance(limiter.check_n(count - 1).unwrap_err().retry_after().unwrap());
    assert!(limiter.check_n(count - 1).is_ok());
}

#[test]
fn a_reservation_that_was_refunded_cannot_be_cancelled_as_well() {
    for (limiter, _) in bursting(quota("2/s")).into_iter().take(5).flat_map(Subject::all) {
        limiter.check_n(2).unwrap();
        let slot = limiter.reserve(1, FOREVER).unwrap();
        limiter.refund(1);
        assert!(!slot.cancel() && limiter.check().is_err());
    }
}

#[test]
fn a_reservation_with_another_behind_it_cannot_be_cancelled() {
    for (limiter, _) in bursting(quota("2/s")).into_iter().flat_map(Subject::all) {
        limiter.charge(2);
        let Ok(first) = limiter.reserve(1, FOREVER) else { continue };
        let _second = limiter.reserve(1, FOREVER).unwrap();
        let before = limiter.peek().reset_after();
        assert!(!first.cancel());
        assert_eq!(limiter.peek().reset_after(), before);
    }
}

#[test]
fn a_refund_in_debt_gives_back_no_more_than_it_says() {
    for (limiter, clock) in bursting(quota("10/s")).into_iter().flat_map(Subject::all) {
        limiter.check_n(10).unwrap();
        clock.advance(secs(1));
        let before = limiter.peek().remaining();
        limiter.charge(25);
        limiter.refund(25);
        assert_eq!(limiter.peek().remaining(), before);
    }
}

#[test]
fn a_refund_pays_off_debt_and_then_restores_the_budget() {
    for (limiter, _) in bursting(quota("10/s")).into_iter().flat_map(Subject::all) {
        limiter.charge(25);
        limiter.refund(19);
        assert_eq!(limiter.peek().remaining(), 4);
    }
}

#[test]
fn zero_refuses_everything_but_a_cost_of_zero() {
    let nothing = [quota("0/s"), quota("0/s burst 5"), quota("5/s burst 0")];
    for (limiter, clock) in nothing.into_iter().flat_map(rates).flat_map(Subject::all) {
        clock.advance(YEAR);
        limiter.refund(5);
        assert_eq!(limiter.check().unwrap_err().retry_after(), None);
        assert!(limiter.reserve(1, FOREVER).is_err());
        assert_eq!(limiter.check_n(0).unwrap().remaining(), 0);
    }
}

#[test]
fn unlimited_refuses_nothing() {
    for (limiter, _) in rates(Quota::unlimited()).flat_map(Subject::all) {
        assert!(limiter.charge(u64::MAX));
        assert_eq!(passes(3, || limiter.check_n(u64::MAX)), 3);
        assert_eq!(limiter.peek().remaining(), u64::MAX);
    }
}

#[test]
fn a_level_counts_from_when_the_limiter_is_built_and_a_window_from_the_epoch() {
    let clock = ManualClock::new();
    clock.set(ms(12_345));
    let bucket = TokenBucket::new(quota("10/s")).starting_at(2);
    let users = KeyedLimiter::<u64>::builder(bucket).clock(clock.clone()).build();
    let window = Limiter::builder(FixedWindow::new(quota("1/s"))).clock(clock.clone()).build();
    assert_eq!(passes(10, || users.check(1)), 2);
    clock.advance(ms(300));
    assert_eq!(passes(10, || users.check(2)), 5);
    assert_eq!(window.check().unwrap().reset_after(), ms(355));
}

#[test]
fn clones_share_a_budget_and_answers_are_plain_values() {
    fn is_plain<T: Copy + Send + Sync + 'static>() {}
    fn is_shared<T: Clone + Send + Sync + 'static>() {}
    let _ = (is_plain::<Allowed>, is_plain::<Denied>, is_plain::<Budget>);
    let _ = (is_shared::<Limiter>, is_shared::<KeyedLimiter<std::rc::Rc<str>>>);

    let (limiter, _) = direct(quota("1/s"));
    limiter.clone().check().unwrap();
    assert!(limiter.check().is_err());
}

#[test]
fn steady_demand_gets_the_whole_count_in_every_period() {
    for count in [1, 5, 100] {
        for algorithm in bursting(Quota::per_second(count)) {
            let (limiter, clock) = direct(algorithm);
            let poll = || {
                clock.advance(ms(5));
                limiter.check()
            };
            passes(1_000, poll);
            assert!(passes(2_000, poll).abs_diff(10 * u64::from(count)) <= 1, "{algorithm:?}");
        }
    }
}
