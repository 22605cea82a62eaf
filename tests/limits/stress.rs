//! The promises on more threads than cores. On a clock that stands still, every count is exact.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use tickgate::{Concurrency, KeyedLimiter, Limiter, ManualClock, Quota, Reason, check_all};

use crate::support::*;

#[test]
fn a_burst_has_exactly_that_many_winners_and_no_race_is_a_refusal() {
    let burst = 1_000 * threads();
    for algorithm in bursting(Quota::per_hour(burst as u32)) {
        for (limiter, _) in Subject::all(algorithm) {
            assert_eq!(on_many_threads(|_| passes(900, || limiter.check())), 900 * threads());
            assert_eq!(on_many_threads(|_| passes(300, || limiter.check())), 100 * threads());
        }
    }
}

#[test]
fn a_billion_and_one_a_second_passes_a_million_checks_from_each_of_two_threads() {
    let limiter = Limiter::new(Quota::per_second(1_000_000_001));
    let ask = |nth| if nth < 2 { passes(1_000_000, || limiter.check()) } else { 0 };
    assert_eq!(on_many_threads(ask), 2_000_000);
}

#[test]
fn threads_that_move_the_clock_share_exactly_what_it_issues() {
    for (limiter, clock) in Subject::all(quota("1000/s burst 1_000_000")) {
        limiter.check_n(1_000_000).unwrap();
        let admitted = on_many_threads(|_| {
            passes(3_000, || {
                clock.advance(ns(250_000));
                limiter.check()
            })
        });
        assert_eq!(admitted + limiter.peek().remaining(), 750 * threads());
    }
}

#[test]
fn the_real_clock_never_lets_too_many_through() {
    for algorithm in rates(quota("100/10ms")) {
        let started = Instant::now();
        let users = KeyedLimiter::<u64>::new(algorithm);
        let admitted = on_many_threads(|_| passes(3_000, || users.check(1)));
        // A window or a step can end at any moment after the start.
        let periods = started.elapsed().as_secs_f64() * 100.0 + 1.0;
        assert!(admitted > 0 && admitted as f64 <= 100.0 + 100.1 * periods, "{algorithm:?}");
    }
}

#[test]
fn racing_first_checks_share_one_budget_while_the_table_grows() {
    for algorithm in bursting(quota("2/hour")).into_iter().step_by(2) {
        let ((ids, _), (pairs, _)) = (keyed::<u64>(algorithm), keyed::<(u64, u8)>(algorithm));
        let admitted = on_many_threads(|_| {
            let check = |key| passes(1, || ids.check(key)) + passes(1, || pairs.check((key, 0)));
            (0..4_000).map(check).sum()
        });
        assert_eq!((admitted, ids.len(), pairs.len()), (16_000, 4_000, 4_000));
    }
}

#[test]
fn no_charge_is_lost_or_doubled_while_quotas_and_overrides_change() {
    let quotas = ["1_000_000/hour", "3_000_000/day", "2_000_000/min"].map(quota);
    for (users, _) in bursting(quotas[0]).map(keyed::<u64>) {
        let admitted = on_many_threads(|nth| {
            let churn = |round: u64| {
                let (quota, key) = (quotas[round as usize % 3], round % 8);
                match nth {
                    0 => users.set_quota(quota),
                    1 if round.is_multiple_of(3) => _ = users.remove_override(key),
                    1 => users.set_override(key, quota).unwrap(),
                    _ => {}
                }
                passes(8, || users.check(key))
            };
            (0..160).map(churn).sum()
        });
        assert_eq!(admitted, 8 * 160 * threads());
        for budget in (0..8).map(|key| users.peek(key)) {
            assert_eq!(budget.limit() - budget.remaining(), 160 * threads());
        }
    }
}

#[test]
fn a_flood_neither_frees_a_blocked_key_nor_charges_a_stranger() {
    for algorithm in bursting(quota("10/hour")).into_iter().step_by(2) {
        let builder = KeyedLimiter::<u64>::builder(algorithm).max_keys(200);
        let users = builder.clock(ManualClock::new()).build();
        (0..20).for_each(|blocked| _ = users.check_n(blocked, 10).unwrap());
        on_many_threads(|nth| {
            for key in (0..700).map(|key| (nth + 1) << 32 | key) {
                assert_eq!(users.check(key).unwrap().remaining(), 9);
                // It may have been evicted in between.
                assert!(users.check(key).unwrap().remaining() >= 8);
                assert_eq!(users.check(key % 20).unwrap_err().reason(), Reason::RateExceeded);
                assert!(users.len() <= 200);
            }
            0
        });
    }
}

#[test]
fn work_in_flight_never_passes_the_limit_and_every_permit_comes_back() {
    let pools = KeyedLimiter::<u64>::new(Concurrency::new(3));
    let in_flight = AtomicU64::new(0);
    let done = on_many_threads(|nth| {
        passes(1_000, || {
            let count = 1 + nth % 2;
            let _permit = match nth % 4 {
                0 => pools.try_permit(1, count),
                _ => pools.acquire_permit_blocking(1, count, secs(60)),
            }?;
            assert!(in_flight.fetch_add(count, Relaxed) + count <= 3);
            std::hint::spin_loop();
            Ok(in_flight.fetch_sub(count, Relaxed))
        })
    });
    assert!(done >= 750 * threads());
    assert_eq!(pools.peek(1).remaining(), 3);
}

#[test]
fn racing_layers_and_leases_admit_exactly_the_shared_limit() {
    let limit = 300 * threads();
    let (everyone, _) = direct(Quota::per_hour(limit as u32));
    let (users, _) = keyed::<u64>(quota("1000/hour"));
    let admitted = on_many_threads(|nth| {
        if nth % 2 == 0 {
            return passes(400, || everyone.lease(16).check());
        }
        let admitted = passes(400, || check_all([everyone.ask(1), users.ask(nth, 1)]));
        assert_eq!(users.peek(nth).remaining(), 1_000 - admitted);
        admitted
    });
    assert_eq!(admitted + everyone.peek().remaining(), limit);
}

#[test]
fn a_reset_or_refund_that_meets_the_first_change_of_quota_is_not_lost() {
    for round in 0..10 {
        let limiters: Vec<_> = (0..2_000).map(|_| direct(quota("1000/day")).0).collect();
        limiters.iter().for_each(|limiter| _ = limiter.check_n(1_000).unwrap());
        let reached = AtomicU64::new(0);
        thread::scope(|scope| {
            // It sleeps so that it can also interrupt the other thread on one core.
            scope.spawn(|| {
                while let Some(limiter) = limiters.get(reached.load(Relaxed) as usize) {
                    limiter.set_quota(quota("10/day"));
                    thread::sleep(ns(5_000));
                }
            });
            for limiter in &limiters {
                if round % 2 == 0 {
                    limiter.reset()
                } else {
                    limiter.refund(1_000)
                }
                reached.fetch_add(1, Relaxed);
            }
        });
        for limiter in &limiters {
            limiter.set_quota(quota("1000/day"));
            assert_eq!(limiter.peek().remaining(), 1_000, "round {round}");
        }
    }
}
