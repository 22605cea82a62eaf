//! A late refund gives back nothing that belongs to another charge.

use tickgate::{SlidingLog, TokenBucket};

use crate::support::*;

#[test]
fn a_stepped_bucket_does_not_round_it_up_to_a_step() {
    let (limiter, clock) = direct(TokenBucket::new(quota("2/s burst 10")).stepped());
    let tab = limiter.hold(7).unwrap();
    clock.advance(secs(1));
    limiter.check().unwrap();
    tab.settle(0);
    assert_eq!(limiter.peek().remaining(), 9);
}

#[test]
fn a_log_takes_nothing_from_earlier_entries() {
    let (limiter, clock) = direct(SlidingLog::new(quota("700/min")));
    limiter.check_n(300).unwrap();
    clock.advance(secs(12));
    let tab = limiter.hold(100).unwrap();
    limiter.refund(300);
    tab.settle(0);
    assert_eq!(limiter.peek().remaining(), 600);
}
