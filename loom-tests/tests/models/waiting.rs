//! No wake-up is lost. A waiter that sleeps for ever is a deadlock, which loom reports.

use std::time::Duration;

use loom::thread::JoinHandle;
use tickgate_loom::{
    Concurrency, KeyedLimiter, Limiter, ManualClock, Quota, Reason, acquire_all_blocking,
};

use crate::harness::{ALICE, SECOND, direct, explore, explore_in_order, keyed, race, spawn};

const ONE: Quota = Quota::per_second(1);

/// Waits for a permit, and tells what that left.
fn wait_for_permit(limiter: Limiter) -> u64 {
    limiter.acquire_permit_blocking(1, Duration::MAX).unwrap().allowed().remaining()
}

/// What remains after a waiter on a spent budget has gone, with `wake` as its only way out.
fn remaining_after_wait(wake: fn(Limiter, ManualClock)) -> u64 {
    let clock = ManualClock::new();
    let limiter = direct(ONE, &clock);
    limiter.check().unwrap();
    let wait = |limiter: Limiter| limiter.acquire_blocking(1).unwrap();
    race(&limiter, wait, move |limiter| wake(limiter, clock));
    limiter.peek().remaining()
}

#[test]
fn the_clock_wakes_a_waiter_that_is_falling_asleep() {
    explore([0], || remaining_after_wait(|_, clock| clock.advance(SECOND)));
}

#[test]
fn a_reset_wakes_a_waiter_that_is_falling_asleep() {
    explore([0], || remaining_after_wait(|limiter, _| limiter.reset()));
}

#[test]
fn a_new_quota_wakes_a_waiter_that_is_falling_asleep() {
    explore_in_order([1], || {
        remaining_after_wait(|limiter, _| limiter.set_quota(Quota::per_second(3)))
    });
}

#[test]
fn a_release_wakes_a_waiter_that_is_falling_asleep() {
    explore([0], || {
        let limiter = direct(Concurrency::new(1), &ManualClock::new());
        let permit = limiter.try_permit(1).unwrap();
        race(&limiter, wait_for_permit, |_| drop(permit)).0
    });
}

#[test]
fn a_release_wakes_a_waiter_for_a_key() {
    explore([1], || {
        let users = keyed(Concurrency::new(1), &ManualClock::new()).build();
        let permit = users.try_permit(ALICE, 1).unwrap();
        let wait = |users: KeyedLimiter<_>| {
            drop(users.acquire_permit_blocking(ALICE, 1, Duration::MAX).unwrap());
        };
        race(&users, wait, |_| drop(permit));
        users.peek(ALICE).remaining()
    });
}

#[test]
fn a_higher_limit_wakes_a_waiter_that_is_falling_asleep() {
    explore([0], || {
        let limiter = direct(Concurrency::new(1), &ManualClock::new());
        let _held = limiter.try_permit(1).unwrap();
        race(&limiter, wait_for_permit, |limiter| limiter.reconfigure(Concurrency::new(2)).unwrap())
            .0
    });
}

#[test]
fn a_waiter_that_leaves_wakes_the_next() {
    explore([0], || {
        let limiter = direct(Concurrency::new(2), &ManualClock::new());
        let both = limiter.try_permit(2).unwrap();
        let wait = |limiter: Limiter| limiter.acquire_permit_blocking(1, Duration::MAX).unwrap();
        let _permits = race(&limiter, wait, move |limiter| {
            drop(both);
            wait(limiter)
        });
        limiter.peek().remaining()
    });
}

#[test]
fn a_waiter_that_times_out_leaks_no_permit() {
    explore([(None, 1), (Some(true), 1)], || {
        let clock = ManualClock::new();
        let limiter = direct(Concurrency::new(1), &clock);
        let permit = limiter.try_permit(1).unwrap();
        let wait = |limiter: Limiter| limiter.acquire_permit_blocking(1, SECOND).err();
        let (denied, ()) = race(&limiter, wait, move |_| {
            clock.advance(SECOND);
            drop(permit);
        });
        let timed_out = denied.map(|denied| denied.reason() == Reason::TooManyInFlight);
        (timed_out, limiter.peek().remaining())
    });
}

#[test]
fn a_waiter_for_a_permit_does_not_keep_its_holder_from_a_rate() {
    explore([1], || {
        let clock = ManualClock::new();
        let limits = (direct(Quota::per_second(3), &clock), direct(Concurrency::new(1), &clock));
        let permit = limits.1.try_permit(1).unwrap();
        race(
            &limits,
            |(rate, permits)| {
                _ = acquire_all_blocking([rate.ask(1), permits.ask(1)], Duration::MAX).unwrap();
            },
            |(rate, _)| {
                rate.acquire_blocking(1).unwrap();
                drop(permit);
            },
        );
        limits.0.peek().remaining()
    });
}

/// Starts a thread that waits, and returns once `is_waiting` sees it in the queue.
fn queued<T: Send + 'static>(
    limiter: &Limiter,
    wait: fn(Limiter) -> T,
    is_waiting: fn(&Limiter) -> bool,
) -> JoinHandle<T> {
    let theirs = limiter.clone();
    let waiter = spawn(move || wait(theirs));
    while !is_waiting(limiter) {
        loom::thread::yield_now();
    }
    waiter
}

/// Whether a check that races `free` takes the one token that it frees for a waiter.
fn check_overtakes(free: fn(Limiter)) -> bool {
    let limiter = direct(ONE, &ManualClock::new());
    limiter.check().unwrap();
    let wait = |limiter: Limiter| limiter.acquire_blocking(1).unwrap();
    let waiter = queued(&limiter, wait, |limiter| limiter.peek().reset_after() > SECOND);
    let (passed, ()) = race(&limiter, |limiter| limiter.check().is_ok(), free);
    waiter.join().unwrap();
    passed
}

#[test]
fn a_refund_wakes_a_waiter_that_is_falling_asleep() {
    explore([0], || remaining_after_wait(|limiter, _| limiter.refund(1)));
}

#[test]
fn a_check_never_takes_what_is_freed_for_a_waiter() {
    explore_in_order([false], || check_overtakes(|limiter| limiter.refund(1)));
    explore_in_order([false], || check_overtakes(|limiter| limiter.reset()));
    explore_in_order([false], || {
        check_overtakes(|limiter| limiter.set_quota(Quota::per_second(2)))
    });
}

#[test]
fn try_permit_never_overtakes_a_waiter() {
    explore([false], || {
        let limiter = direct(Concurrency::new(2), &ManualClock::new());
        let permit = limiter.try_permit(1).unwrap();
        let wait = |limiter: Limiter| limiter.acquire_permit_blocking(2, Duration::MAX).unwrap();
        let waiter = queued(&limiter, wait, |limiter| limiter.peek().remaining() == 0);
        let (passed, ()) =
            race(&limiter, |limiter| limiter.try_permit(1).is_ok(), |_| drop(permit));
        drop(waiter.join().unwrap());
        passed
    });
}
