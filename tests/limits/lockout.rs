//! Lockouts, where they meet refunds, reservations and shadow mode.

use tickgate::{Limiter, ManualClock, SlidingLog};

use crate::support::*;

#[test]
fn a_cancelled_reservation_behind_one_forgets_nothing() {
    for algorithm in bursting(quota("5/15min")) {
        let logins = Limiter::builder(algorithm).lockout(HOUR).clock(ManualClock::new()).build();
        logins.check_n(4).unwrap();
        logins.check().unwrap();
        assert!(logins.reserve(1, FOREVER).unwrap().cancel());
        logins.refund(1);
        assert_eq!(logins.peek().remaining(), 1, "{algorithm:?}");
    }
}

#[test]
fn those_that_piled_up_in_shadow_mode_come_to_one() {
    let builder = Limiter::builder(quota("1/s")).lockout(secs(60)).shadow(true);
    let limiter = builder.clock(ManualClock::new()).build();
    assert_eq!(passes(100, || limiter.acquire_blocking(1)), 100);
    limiter.set_shadow(false);
    assert_eq!(limiter.check().unwrap_err().retry_after(), Some(secs(60)));
}

#[test]
fn a_refund_of_entries_that_have_expired_lifts_none() {
    let (log, clock) = (SlidingLog::new(quota("3/min")), ManualClock::new());
    let logins = Limiter::builder(log).lockout(HOUR).clock(clock.clone()).build();
    logins.check_n(3).unwrap();
    clock.advance(HOUR / 2);
    logins.refund(2);
    assert_eq!(logins.check().unwrap_err().retry_after(), Some(HOUR / 2));
}

#[test]
fn it_is_lifted_apart_from_a_block_that_overlaps_it() {
    let logins = Limiter::builder(quota("1/s")).lockout(HOUR).clock(ManualClock::new()).build();
    let wait = || logins.check().unwrap_err().retry_after();
    logins.check().unwrap();
    let slot = logins.reserve(1, FOREVER).unwrap();
    logins.block_for(secs(60));
    assert_eq!(wait(), Some(2 * HOUR));
    assert!(slot.cancel());
    assert_eq!(wait(), Some(HOUR));
    logins.refund(1);
    assert_eq!(wait(), Some(secs(60)));
}
