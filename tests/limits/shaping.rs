//! A leaky bucket does what nginx's `limit_req` does, where `burst=N` admits N + 1.

use tickgate::{LeakyBucket, Quota, Reason};

use crate::support::*;

/// Sends requests at once to a fresh key at 10r/s. Returns how many went at once, the delays of
/// those that were held, and how many were refused.
fn limit_req(burst: u32, delay: u64, sent: usize) -> (usize, Vec<u128>, usize) {
    let queue = LeakyBucket::new(Quota::per_second(10).with_burst(burst + 1)).at_once(delay + 1);
    let (zone, _) = keyed::<String>(queue);
    let admitted = (0..sent).filter_map(|_| zone.reserve("client", 1, FOREVER).ok());
    let (at_once, held): (Vec<_>, Vec<_>) =
        admitted.map(|slot| slot.delay().as_millis()).partition(|&delay| delay == 0);
    let refused = sent - at_once.len() - held.len();
    (at_once.len(), held, refused)
}

#[test]
fn no_options() {
    assert_eq!(limit_req(0, 0, 5), (1, vec![], 4));
}

#[test]
fn burst_20_nodelay() {
    assert_eq!(limit_req(20, 20, 30), (21, vec![], 9));
}

#[test]
fn burst_3() {
    assert_eq!(limit_req(3, 0, 6), (1, vec![100, 200, 300], 2));
}

#[test]
fn burst_5_delay_2() {
    assert_eq!(limit_req(5, 2, 8), (3, vec![100, 200, 300], 2));
}

#[test]
fn a_full_queue_refuses_at_once_and_has_room_when_one_leaves() {
    let (queue, clock) = direct(LeakyBucket::new(quota("10/s burst 3")));
    assert_eq!(passes(3, || queue.reserve(1, FOREVER)), 3);
    assert_eq!(queue.acquire_blocking(1).unwrap_err().reason(), Reason::QueueFull);
    clock.advance(ms(100));
    assert_eq!(queue.reserve(1, FOREVER).unwrap().delay(), ms(200));
}

#[test]
fn a_longest_wait_of_500_ms_passes_eight_of_ten() {
    let (limiter, _) = direct(quota("10/s burst 3"));
    let delays = (0..10).filter_map(|_| limiter.reserve(1, ms(500)).ok());
    let delays: Vec<_> = delays.map(|slot| slot.delay().as_millis()).collect();
    assert_eq!(delays, [0, 0, 0, 100, 200, 300, 400, 500]);
}

#[test]
fn cancelling_a_reservation_that_started_a_lockout_lifts_no_other_block() {
    let builder = tickgate::Limiter::builder(quota("10/hour")).lockout(HOUR);
    let limiter = builder.clock(tickgate::ManualClock::new()).build();
    limiter.check_n(2).unwrap();
    let reservation = limiter.reserve(10, FOREVER).unwrap();
    limiter.block_for(secs(60));
    assert!(reservation.cancel());
    assert_eq!(limiter.check().unwrap_err().reason(), Reason::Blocked);
}

#[test]
fn a_queue_has_its_whole_depth_at_a_rate_that_divides_no_second() {
    let (queue, _) = direct(LeakyBucket::new(quota("7/s burst 5")));
    assert_eq!(passes(9, || queue.reserve(1, FOREVER)), 5);
}
