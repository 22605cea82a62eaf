//! Limits on work in flight.

use proptest::prelude::*;
use tickgate::{Concurrency, KeyedLimiter, Limiter, Permit, Reason};

use crate::support::*;

#[test]
fn permits_match_a_plain_count_through_changes_of_the_limit() {
    let steps = prop::collection::vec((0..7u8, 0..3usize, 0..8u32), 1..60);
    for_all(100, steps, |steps| {
        let (pool, pools) = (direct(Concurrency::new(5)).0, keyed::<usize>(Concurrency::new(5)).0);
        let mut limit = 5u64;
        let mut held: [Vec<(u64, Permit)>; 3] = Default::default();
        for (verb, key, number) in steps {
            let count = u64::from(number);
            let in_flight = |held: &[(u64, Permit)]| held.iter().map(|(count, _)| count).sum();
            match verb {
                0 => {
                    limit = count;
                    pool.reconfigure(Concurrency::new(number)).unwrap();
                    pools.reconfigure(Concurrency::new(number)).unwrap();
                }
                1..4 if number < held[key].len() as u32 => drop(held[key].remove(number as usize)),
                _ => {
                    let permit = if key == 0 {
                        pool.try_permit(count)
                    } else {
                        pools.try_permit(key, count)
                    };
                    let fits = count <= limit.saturating_sub(in_flight(&held[key]));
                    assert_eq!(permit.is_ok(), fits);
                    held[key].extend(permit.map(|permit| (count, permit)));
                }
            }
            let budget = if key == 0 { pool.peek() } else { pools.peek(key) };
            assert_eq!(budget.remaining(), limit.saturating_sub(in_flight(&held[key])));
        }
    });
}

#[test]
fn a_limit_on_permits_can_be_shut_and_lifted_with_a_bare_quota() {
    let (pool, _) = direct(Concurrency::new(1));
    let _held = pool.try_permit(1).unwrap();
    pool.set_quota(quota("unlimited"));
    assert!(pool.try_permit(1_000).is_ok());
    pool.set_quota(quota("0/s"));
    assert!(pool.try_permit(1).is_err());
    pool.reconfigure(Concurrency::new(3)).unwrap();
    assert_eq!(pool.peek().remaining(), 2);
}

#[test]
fn a_refusal_names_no_time_since_time_frees_nothing() {
    let (pool, clock) = direct(Concurrency::new(2));
    let permit = pool.try_permit(2).unwrap();
    assert_eq!((permit.allowed().limit(), permit.allowed().remaining()), (2, 0));
    clock.advance(YEAR);
    for (count, reason) in [(1, Reason::TooManyInFlight), (u64::MAX, Reason::CostTooLarge)] {
        let denied = pool.try_permit(count).unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (reason, None));
    }
}

#[test]
fn a_permit_is_released_by_a_panic_on_another_thread() {
    let pool = Limiter::new(Concurrency::new(1));
    let permit = pool.try_permit(1).unwrap();
    let worker = std::thread::spawn(move || {
        let _permit = permit;
        std::panic::resume_unwind(Box::new("the work failed"))
    });
    assert!(worker.join().is_err());
    assert!(pool.try_permit(1).is_ok());
}

#[test]
fn a_key_that_holds_permits_is_never_evicted() {
    let pools = KeyedLimiter::<u64>::builder(Concurrency::new(10)).max_keys(20).build();
    let mut held: Vec<_> = (0..20).map(|key| pools.try_permit(key, 1).unwrap()).collect();
    assert_eq!(pools.try_permit(20, 1).unwrap_err().reason(), Reason::TableFull);
    held.pop();
    assert!((20..3_000).all(|key| pools.try_permit(key, 1).is_ok()));
    assert!((0..19).all(|key| pools.peek(key).remaining() == 9));
    assert_eq!(pools.forced_evictions(), 0);
}

#[test]
fn a_verb_that_means_nothing_for_permits_says_so() {
    let (pool, _) = direct(Concurrency::new(1));
    let refusals = [
        pool.check().err(),
        pool.reserve(1, FOREVER).err(),
        pool.acquire_blocking(1).err(),
        pool.lease(8).check().err(),
    ];
    assert_eq!(refusals.map(|denied| denied.unwrap().reason()), [Reason::NeedsPermit; 4]);
}

#[test]
fn the_verbs_of_a_rate_leave_permits_alone() {
    let (pool, _) = direct(Concurrency::new(2));
    let _held = pool.try_permit(1).unwrap();
    pool.refund(1);
    pool.reset();
    assert!(!pool.charge(1));
    pool.set_quota(pool.quota());
    assert_eq!(pool.check_n(0).unwrap().remaining(), 1);
    assert!(pool.reserve(0, FOREVER).is_ok() && pool.acquire_blocking(0).is_ok());
    pool.set_quota(quota("5/min burst 7"));
    assert_eq!((pool.peek().limit(), pool.peek().remaining()), (7, 6));
}

#[test]
fn a_permit_from_a_rate_is_an_ordinary_charge() {
    let (limiter, _) = direct(quota("3/s"));
    assert_eq!(passes(5, || limiter.try_permit(1)), 3);
}
