//! Striped limiters: no token is stranded, and the stated bound holds.

use std::thread;

use tickgate::{Algorithm, KeyedLimiter, Limiter, ManualClock, Quota, Reason, check_all};

use crate::support::*;

const BURST: u64 = 100_000;

fn busy() -> Quota {
    Quota::per_second(1_000_000).with_burst(BURST as u32)
}

fn striped(algorithm: impl Into<Algorithm>) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::builder(algorithm).striped(true).clock(clock.clone()).build(), clock)
}

/// Leaves tokens in the stripes of threads that have ended, and returns how many were spent.
fn scatter(limiter: &Limiter) -> u64 {
    (0..3).for_each(|_| thread::scope(|scope| _ = scope.spawn(|| limiter.check().unwrap())));
    3
}

#[test]
fn a_burst_asked_for_exactly_is_never_refused() {
    let (limiter, _) = striped(busy());
    let each = BURST / threads();
    assert_eq!(on_many_threads(|_| passes(each, || limiter.check())), each * threads());
    assert_eq!(passes(BURST, || limiter.check()), BURST - each * threads());
}

#[test]
fn the_tokens_of_ended_threads_come_back() {
    let (limiter, _) = striped(busy());
    let spent = scatter(&limiter);
    assert_eq!(limiter.check_n(BURST - spent).unwrap().remaining(), 0);
    assert_eq!(limiter.check().unwrap_err().retry_after(), Some(ns(1_000)));
}

#[test]
fn other_verbs_see_the_exact_budget() {
    let (limiter, _) = striped(busy());
    let spent = scatter(&limiter);
    assert_eq!(limiter.peek().remaining(), BURST - spent);
    let spent = spent + scatter(&limiter);
    assert!(limiter.reserve(BURST - spent, FOREVER).unwrap().delay().is_zero());
    limiter.reset();
    limiter.check().unwrap();
    limiter.charge(BURST);
    assert!(limiter.check().is_err());
}

#[test]
fn a_new_quota_or_a_block_calls_the_tokens_back() {
    let (limiter, _) = striped(busy());
    limiter.check().unwrap();
    limiter.set_quota(Quota::per_hour(10));
    assert_eq!(passes(BURST, || limiter.check()), 9);

    let (limiter, _) = striped(busy());
    limiter.check().unwrap();
    limiter.block_for(secs(1));
    assert_eq!(limiter.check().unwrap_err().reason(), Reason::Blocked);
}

#[test]
fn kept_tokens_stay_within_the_bound() {
    let (limiter, clock) = striped(busy());
    limiter.check().unwrap();
    clock.advance(HOUR);
    let admitted = passes(2 * BURST, || limiter.check());
    assert!(admitted > BURST, "nothing was kept in a stripe");
    assert!(admitted <= BURST * 17 / 16);
}

#[test]
fn low_rates_and_windows_stay_exact() {
    let slow = [Quota::per_second(9_999).into()];
    let others = bursting(Quota::per_second(20_000)).into_iter().skip(1).take(4);
    for algorithm in slow.into_iter().chain(others) {
        let (limiter, clock) = striped(algorithm);
        limiter.check().unwrap();
        clock.advance(HOUR);
        assert_eq!(passes(30_000, || limiter.check()), limiter.quota().burst(), "{algorithm:?}");
    }
}

#[test]
fn a_refusal_by_another_limit_charges_it_nothing() {
    let (limiter, clock) = striped(busy());
    let users = KeyedLimiter::<u64>::builder(Quota::per_hour(500)).clock(clock).build();
    assert_eq!(passes(600, || check_all([limiter.ask(1), users.ask(7, 1)])), 500);
    assert_eq!(passes(BURST, || check_all([limiter.ask(1)])), BURST - 500);
}
