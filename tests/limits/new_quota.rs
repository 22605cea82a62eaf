//! Promise 7: a new quota is no amnesty and no trap.

use proptest::prelude::*;
use tickgate::{Algorithm, FixedWindow, Quota, SlidingLog, TokenBucket};

use crate::support::*;

#[test]
fn what_was_spent_stays_spent() {
    for (old, spent, new, remaining) in [
        ("10/s", 10, "20/s", 10),
        ("10/20s", 7, "1000/20s", 993),
        ("1000/s", 600, "10/s", 0),
        ("1/year", 1, "1_000_000_000/s", 999_999_999),
        ("1_000_000_000/s", 3, "5/day", 2),
    ] {
        for (limiter, clock) in bursting(quota(old)).into_iter().flat_map(Subject::all) {
            clock.set(YEAR * 3 + ns(77));
            limiter.check_n(spent).unwrap();
            limiter.reconfigure(quota(new)).unwrap();
            assert_eq!(limiter.peek().remaining(), remaining, "{old} to {new}");
        }
    }
}

#[test]
fn what_had_come_back_stays_back() {
    for (limiter, clock) in bursting(quota("10/s")).into_iter().flat_map(Subject::all) {
        limiter.check_n(10).unwrap();
        clock.advance(secs(5));
        limiter.reconfigure(quota("10/hour")).unwrap();
        assert_eq!(limiter.peek().remaining(), 10);
    }
}

#[test]
fn any_change_of_quota_or_algorithm_leaves_the_new_burst_less_what_was_spent() {
    let setting = || (1..5_000u32, prop::sample::select(&[0, 1, 2, 3, 5][..]));
    let changes = prop::collection::vec((setting(), 0..700_000_000u64, any::<u64>()), 1..12);
    for_all(60, (setting(), changes), |(first, changes)| {
        let algorithm = |(count, nth): (u32, usize)| bursting(Quota::per_second(count))[nth];
        for (limiter, clock) in Subject::all(algorithm(first)) {
            for &(next, pause, cost) in &changes {
                // Without the accounts of earlier quotas, which the model covers.
                limiter.reset();
                limiter.check_n(cost % (limiter.peek().remaining() + 1)).unwrap();
                clock.advance(ns(pause));
                let spent = limiter.peek().limit() - limiter.peek().remaining();
                limiter.reconfigure(algorithm(next)).unwrap();
                assert_eq!(limiter.peek().remaining(), u64::from(next.0).saturating_sub(spent));
            }
        }
    });
}

#[test]
fn debt_takes_as_long_to_pay_under_a_slower_quota_and_no_longer() {
    let is_no_log =
        |algorithm: &Algorithm| *algorithm != SlidingLog::new(quota("1_000_000/s")).into();
    for (limiter, _) in
        bursting(quota("1_000_000/s")).into_iter().filter(is_no_log).flat_map(Subject::all)
    {
        limiter.charge(50_000_000);
        limiter.reconfigure(quota("10/s")).unwrap();
        let wait = limiter.check().unwrap_err().retry_after().unwrap();
        assert!((secs(49)..=ms(50_100)).contains(&wait), "{wait:?}");
    }
}

#[test]
fn setting_the_same_quota_again_and_again_grants_and_costs_nothing() {
    for algorithm in rates(quota("10/s")) {
        let admitted = |resets: bool| {
            let (limiter, clock) = direct(algorithm);
            passes(300, || {
                clock.advance(ms(30));
                if resets {
                    limiter.set_quota(quota("10/s"));
                }
                limiter.check()
            })
        };
        assert_eq!(admitted(true), admitted(false), "{algorithm:?}");
    }
}

#[test]
fn a_bare_quota_keeps_the_algorithm() {
    let (limiter, clock) = direct(FixedWindow::new(quota("10/s")));
    limiter.set_quota(quota("20/s"));
    clock.advance(ms(300));
    limiter.check_n(20).unwrap();
    assert_eq!(limiter.check().unwrap_err().retry_after(), Some(ms(700)));
    assert_eq!(limiter.quota(), quota("20/s"));
}

#[test]
fn a_limit_can_be_shut_and_lifted_and_put_back() {
    for (limiter, _) in bursting(quota("10/s")).into_iter().flat_map(Subject::all) {
        for (text, expected) in [("0/s", 0), ("unlimited", 30), ("10/s", 10), ("unlimited", 30)] {
            limiter.reconfigure(quota(text)).unwrap();
            assert_eq!(passes(30, || limiter.check()), expected, "{text}");
        }
    }
}

#[test]
fn every_key_is_carried_over_however_many_changes_it_sleeps_through() {
    let log = SlidingLog::new(quota("10/hour"));
    for (users, _) in [keyed::<u64>(quota("10/hour")), keyed(log)] {
        (0..4_000).for_each(|key| _ = users.check_n(key, key % 10).unwrap());
        for text in ["1_000_000/s", "50/day", "20/min", "11/s", "30/hour"] {
            users.set_quota(quota(text));
        }
        (0..4_000).for_each(|key| assert_eq!(users.peek(key).remaining(), 30 - key % 10));
    }
}

#[test]
fn a_key_not_yet_seen_keeps_the_starting_level() {
    let (users, _) = keyed::<u64>(TokenBucket::new(quota("10/s")).starting_at(4));
    users.set_quota(quota("100/s"));
    assert_eq!(users.peek(1).remaining(), 94);
}

#[test]
fn a_reset_during_a_change_leaves_nothing_to_go_back_to() {
    let (users, _) = keyed::<u64>(Quota::per_day(10));
    (0..20_000).for_each(|user| _ = users.check_n(user, 10));
    std::thread::scope(|scope| {
        scope.spawn(|| users.set_quota(Quota::per_day(5)));
        while users.quota() != Quota::per_day(5) {
            std::thread::yield_now();
        }
        (0..20_000).for_each(|user| users.reset(user));
    });
    users.set_quota(Quota::per_day(10));
    assert!((0..20_000).all(|user| users.peek(user).remaining() == 10));
}
