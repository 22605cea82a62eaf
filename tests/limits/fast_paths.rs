//! Leases, batches and the cached clock, each against its stated bound.

use std::time::Instant;

use proptest::prelude::*;
use tickgate::{Algorithm, Clock, FixedWindow, Limiter, Quota, Reason, SlidingLog, SlidingWindow};

use crate::support::*;

#[test]
fn a_lease_takes_a_batch_and_gives_back_the_rest() {
    for (limiter, _) in bursting(quota("100/hour")).into_iter().flat_map(Subject::all) {
        let mut lease = limiter.lease(32);
        assert_eq!(limiter.peek().remaining(), 100);
        assert_eq!(passes(33, || lease.check()), 33);
        assert_eq!(limiter.peek().remaining(), 36);
        drop(lease);
        assert_eq!(limiter.peek().remaining(), 67);
    }
}

#[test]
fn a_lease_gets_the_last_token_whatever_its_batch() {
    for batch in [0, 1, 7, 100, u64::MAX] {
        for (limiter, _) in bursting(quota("100/hour")).into_iter().flat_map(Subject::all) {
            let mut lease = limiter.lease(batch);
            assert_eq!(passes(9, || lease.check_n(30)), 3);
            assert_eq!(passes(20, || lease.check()), 10);
        }
    }
}

#[test]
fn a_leases_refusal_is_true() {
    let (limiter, clock) = direct(quota("10/s"));
    let mut lease = limiter.lease(10);
    lease.check_n(7).unwrap();
    assert_eq!(lease.check_n(u64::MAX).unwrap_err().reason(), Reason::CostTooLarge);
    assert_eq!(lease.check_n(5).unwrap_err().retry_after(), Some(ms(200)));
    clock.advance(ms(200));
    assert!(lease.check_n(5).is_ok() && lease.check().is_err());
}

#[test]
fn a_lease_gives_nothing_back_to_a_later_window() {
    let ten = quota("10/s");
    let subjects = [Subject::all(FixedWindow::new(ten)), Subject::all(SlidingLog::new(ten))];
    for (limiter, clock) in subjects.into_iter().flatten() {
        let mut lease = limiter.lease(8);
        lease.check().unwrap();
        clock.advance(secs(1));
        limiter.check_n(10).unwrap();
        drop(lease);
        assert_eq!(limiter.peek().remaining(), 0);
    }
}

#[test]
fn a_lease_gives_back_to_the_entry_of_a_log_that_it_came_from() {
    for (limiter, clock) in Subject::all(SlidingLog::new(quota("10/s"))) {
        let mut lease = limiter.lease(7);
        lease.check_n(2).unwrap();
        for (at, cost) in [(400, 1), (800, 2)] {
            clock.set(ms(at));
            limiter.check_n(cost).unwrap();
        }
        drop(lease);
        let remaining = [800, 1_000, 1_400, 1_800].map(|at| {
            clock.set(ms(at));
            limiter.peek().remaining()
        });
        assert_eq!(remaining, [5, 7, 8, 10]);
    }
}

#[test]
fn a_lease_gives_back_to_the_previous_count_of_a_sliding_window() {
    for (limiter, clock) in Subject::all(SlidingWindow::new(quota("10/s"))) {
        let mut lease = limiter.lease(8);
        lease.check_n(2).unwrap();
        clock.set(ms(1_500));
        limiter.check_n(6).unwrap();
        drop(lease);
        // The six, and half of the two.
        assert_eq!(limiter.peek().remaining(), 3);
    }
}

#[test]
fn a_lease_pays_off_no_debt_of_a_later_window() {
    let ten = quota("10/s");
    let windows: [Algorithm; 3] =
        [FixedWindow::new(ten).into(), SlidingWindow::new(ten).into(), SlidingLog::new(ten).into()];
    for (later, debt) in [(secs(1), 9), (secs(1), 1), (HOUR, 1)] {
        for (limiter, clock) in windows.into_iter().flat_map(Subject::all) {
            let mut lease = limiter.lease(8);
            lease.check().unwrap();
            clock.advance(later);
            limiter.refund(10);
            limiter.charge(10 + debt);
            let wait = || limiter.check().err().and_then(|denied| denied.retry_after());
            let before = wait();
            drop(lease);
            assert_eq!(wait(), before, "{later:?} later, {debt} in debt");
        }
    }
}

#[test]
fn each_lease_adds_at_most_its_batch_to_any_span() {
    const BATCH: u64 = 8;
    let steps = prop::collection::vec((0..3usize, 0..8u8, 0..400u64, 1..30u64), 1..60);
    for_all(100, steps, |steps| {
        let (limiter, clock) = direct(quota("100/s burst 20"));
        let mut leases = [(); 3].map(|()| limiter.lease(BATCH));
        let (mut now, mut admitted) = (0, Vec::new());
        for (nth, verb, pause, tries) in steps {
            match verb {
                0 => now += pause,
                1 => leases[nth] = limiter.lease(BATCH),
                _ => admitted.push((now, passes(tries, || leases[nth].check()))),
            }
            clock.set(ms(now));
        }
        for (first, &(start, _)) in admitted.iter().enumerate() {
            let mut total = 0;
            for &(end, count) in &admitted[first..] {
                total += count;
                assert!(total <= 20 + (end - start) / 10 + if first == 0 { 0 } else { 3 * BATCH });
            }
        }
    });
}

#[test]
fn a_batch_answers_as_one_check_after_another() {
    let batches = prop::collection::vec(prop::collection::vec((0..12u8, 0..7u64), 0..100), 1..5);
    for_all(40, (0..8usize, batches), |(kind, batches)| {
        let algorithm = rates(quota("20/s")).nth(kind).unwrap();
        let ((ids, a), (names, b)) = (keyed::<u8>(algorithm), keyed::<(u8, String)>(algorithm));
        let (one_by_one, c) = keyed::<u8>(algorithm);
        ids.set_override(0, quota("3/s")).unwrap();
        names.set_override((0, "x"), quota("3/s")).unwrap();
        one_by_one.set_override(0, quota("3/s")).unwrap();
        for batch in batches {
            let expected = batch.iter().map(|&(key, cost)| one_by_one.check_n(key, cost).is_ok());
            let mut expected: Vec<_> = expected.collect();
            let count = expected.iter().filter(|&&admitted| admitted).count();
            // The rest of the buffer stays as it was.
            expected.resize(101, true);
            let (mut narrow, mut wide) = (vec![true; 101], vec![true; 101]);
            assert_eq!(ids.check_batch(batch.iter().copied(), &mut narrow), count);
            names.check_batch(batch.iter().map(|&(key, cost)| ((key, "x"), cost)), &mut wide);
            assert_eq!((&narrow, &wide), (&expected, &expected));
            [&a, &b, &c].into_iter().for_each(|clock| clock.advance(ms(400)));
        }
    });
}

#[test]
fn a_batch_with_too_small_a_buffer_panics_before_it_charges() {
    let (flows, _) = keyed::<u64>(quota("10/s"));
    let batch = std::panic::AssertUnwindSafe(|| flows.check_batch([(1, 1); 3], &mut [false; 2]));
    assert!(std::panic::catch_unwind(batch).is_err());
    assert!(flows.is_empty());
}

#[test]
fn the_cached_clock_keeps_its_bound_and_never_freezes() {
    for algorithm in rates(quota("20/ms")) {
        let started = Instant::now();
        let limiter = Limiter::builder(algorithm).clock(Clock::cached()).build();
        let mut admitted = 0;
        eventually(|| {
            admitted += passes(100, || limiter.check());
            admitted >= 100
        });
        // No reading is older than `started`, so the copy's age adds nothing here.
        assert!(admitted <= 20 * (2 + started.elapsed().as_millis() as u64), "{algorithm:?}");
    }
}

#[test]
fn the_cached_clock_delivers_the_full_rate_with_a_burst_of_one() {
    for algorithm in bursting(Quota::new(1, ns(20_000)).unwrap()) {
        let limiter = Limiter::builder(algorithm).clock(Clock::cached()).build();
        for _ in 0..500 {
            // Once one interval has really passed, a token is due, however old the copy is.
            let last = Instant::now();
            while last.elapsed() < ns(25_000) {}
            assert!(limiter.check().is_ok(), "{algorithm:?}");
        }
    }
}

#[test]
fn on_the_cached_clock_the_first_checks_count_down_by_one() {
    let clock = Clock::cached();
    for _ in 0..20 {
        let limiter = Limiter::builder(quota("100/day")).clock(clock.clone()).build();
        let remaining = [(); 3].map(|()| limiter.check().unwrap().remaining());
        assert_eq!((remaining, limiter.peek().remaining()), ([99, 98, 97], 97));
    }
}
