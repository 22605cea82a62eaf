//! Several limits as one, when another thread takes a token between the look and the charge.

use tickgate_loom::{
    Algorithm, Concurrency, FixedWindow, KeyedLimiter, Limiter, ManualClock, Quota, check_all,
};

use crate::harness::{ALICE, SECOND, after, direct, explore, explore_large, keyed, race};

type Limits = (KeyedLimiter<[u64; 1]>, Limiter);

/// A limit for each user, and one token for everyone.
fn limits(per_user: impl Into<Algorithm>, clock: &ManualClock) -> Limits {
    (keyed(per_user, clock).build(), direct(Quota::per_hour(1), clock))
}

fn check_both((users, everyone): Limits) -> bool {
    check_all([users.ask(ALICE, 1), everyone.ask(1)]).is_ok()
}

/// Whether the request won the shared token, whether its rival did, and what its user has left.
fn race_for_the_shared_token(limits: &Limits) -> ((bool, bool), u64) {
    let admitted = race(limits, check_both, |(_, everyone)| everyone.check().is_ok());
    (admitted, limits.0.peek(ALICE).remaining())
}

#[test]
fn a_request_that_loses_one_limit_is_charged_to_none() {
    explore([((true, false), 0), ((false, true), 1)], || {
        race_for_the_shared_token(&limits(Quota::per_hour(1), &ManualClock::new()))
    });
}

#[test]
fn a_request_that_loses_one_limit_keeps_no_permit() {
    explore([((true, false), 1), ((false, true), 1)], || {
        race_for_the_shared_token(&limits(Concurrency::new(1), &ManualClock::new()))
    });
}

#[test]
fn a_tracked_user_who_loses_one_limit_is_charged_to_none() {
    explore([((true, false), 0), ((false, true), 1)], || {
        let limits = limits(Quota::per_hour(2), &ManualClock::new());
        limits.0.check(ALICE).unwrap();
        race_for_the_shared_token(&limits)
    });
}

#[test]
fn a_request_that_is_held_up_halfway_is_charged_once() {
    explore([(true, 1)], || {
        let clock = ManualClock::new();
        let users = keyed(Quota::per_hour(3), &clock).build();
        let limits = (users, direct(Quota::per_second(2), &clock));
        limits.0.check(ALICE).unwrap();
        let rival = |(_, everyone): Limits| everyone.check().unwrap();
        let (admitted, _) = race(&limits, check_both, after(&clock, 10 * SECOND, rival));
        (admitted, limits.0.peek(ALICE).remaining())
    });
}

#[test]
fn a_rollback_does_not_credit_a_later_window() {
    explore_large([true], || {
        let clock = ManualClock::new();
        let limits = limits(FixedWindow::new(Quota::per_second(3)), &clock);
        race(&limits, check_both, move |(users, everyone)| {
            _ = everyone.check();
            clock.advance(SECOND);
            users.check(ALICE).unwrap();
        });
        limits.0.peek(ALICE).remaining() <= 2
    });
}
