//! Promises 4 to 6 as the allocator sees them. It counts for each thread apart.

use std::net::IpAddr;
use std::time::Duration;

use allocation_counter::measure;
use tickgate::{
    Algorithm, AsKey, Concurrency, FixedWindow, KeyedLimiter, LeakyBucket, Limiter, ManualClock,
    Quota, SlidingLog, SlidingWindow, TokenBucket, WarmUp, check_all,
};

const QUOTA: Quota = Quota::per_hour(50);
const IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

fn one_word_algorithms() -> [Algorithm; 6] {
    [
        QUOTA.into(),
        TokenBucket::new(QUOTA).stepped().into(),
        FixedWindow::new(QUOTA).into(),
        SlidingWindow::new(QUOTA).into(),
        LeakyBucket::new(QUOTA).into(),
        WarmUp::new(QUOTA, Duration::from_secs(1)).into(),
    ]
}

/// The first run of `check` may start to track a key. The rest, admitted or refused, must not allocate.
#[track_caller]
fn assert_no_allocation<T>(mut check: impl FnMut() -> T) {
    check();
    assert_eq!(measure(|| (0..100).for_each(|_| drop(check()))).count_total, 0);
}

#[test]
fn a_check_allocates_nothing() {
    for algorithm in one_word_algorithms() {
        let limiter = Limiter::new(algorithm);
        assert_no_allocation(|| {
            limiter.check().map(|ok| ok.remaining()).map_err(|no| no.retry_after())
        });
        assert_no_allocation(|| {
            (limiter.peek().reset_after(), limiter.charge(2), limiter.refund(2))
        });
        assert_no_allocation(|| limiter.reserve(1, Duration::MAX).map(|slot| slot.cancel()));
        assert_no_allocation(|| (limiter.reset(), limiter.lease(8).check()));
        assert_no_allocation(|| (limiter.reset(), limiter.acquire_blocking(1)));

        let (ids, names) =
            (KeyedLimiter::<u64>::new(algorithm), KeyedLimiter::<String>::new(algorithm));
        let logins = KeyedLimiter::<(String, IpAddr)>::new(algorithm);
        assert_no_allocation(|| (ids.check(42), names.check("alice"), logins.check(("alice", IP))));
        assert_no_allocation(|| {
            ids.check_batch((0..40u32).map(|id| (u64::from(id), 1)), &mut [false; 40])
        });

        names.set_override("acme", Quota::per_hour(70)).unwrap();
        names.set_tier("pro", Quota::per_hour(70)).unwrap();
        assert_no_allocation(|| (names.check("acme"), names.tier("pro").unwrap().check("bob")));
    }
}

#[test]
fn layers_and_permits_allocate_nothing() {
    for algorithm in one_word_algorithms() {
        let (everyone, users) = (Limiter::new(algorithm), KeyedLimiter::<String>::new(QUOTA));
        let pools = KeyedLimiter::<IpAddr>::new(Concurrency::new(1));
        assert_no_allocation(|| check_all([everyone.ask(1), users.ask("a", 1), pools.ask(IP, 1)]));
        assert_no_allocation(|| (pools.try_permit(IP, 1), pools.try_permit(IP, 1)));
    }
}

#[cfg(feature = "tokio")]
#[test]
fn an_acquire_that_need_not_wait_allocates_nothing() {
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    for limiter in one_word_algorithms().map(Limiter::new) {
        assert_no_allocation(|| {
            limiter.reset();
            assert!(std::pin::pin!(limiter.acquire(1)).poll(&mut context).is_ready());
        });
    }
}

/// The heap that a limiter holds after `load`. `bytes()` must be within 2 KiB and 1% of it, and all
/// of it must be freed with the limiter.
#[track_caller]
fn heap<K: AsKey<K>>(
    algorithm: impl Into<Algorithm>,
    load: impl FnOnce(&KeyedLimiter<K>, &ManualClock),
) -> usize {
    let (clock, mut built) = (ManualClock::new(), None);
    // The first limiter in a process also makes what all of them share.
    drop(KeyedLimiter::<K>::new(QUOTA));
    let held = measure(|| {
        let limiter = KeyedLimiter::builder(algorithm).clock(clock.clone()).build();
        load(built.insert(limiter), &clock);
    });
    let (limiter, held) = (built.unwrap(), held.bytes_current as usize);
    let told = limiter.bytes();
    assert!(told.abs_diff(held) <= 2_048 + held / 100, "{told} bytes told, {held} held");
    assert_eq!(measure(|| drop(limiter)).bytes_current, -(held as i64));
    held
}

#[test]
fn a_limiter_with_few_keys_or_none_is_small() {
    let three = heap::<u64>(QUOTA, |ids, _| (0..3).for_each(|id| _ = ids.check(id)));
    drop(Limiter::new(QUOTA));
    let direct = measure(|| std::mem::forget(Limiter::new(QUOTA))).bytes_current;
    assert!(three <= 2_000 && direct <= 256, "{three} and {direct}");
}

#[test]
fn a_key_costs_at_most_36_or_48_bytes() {
    // The table grows by doubling, so it is exactly as full as with a million keys.
    const KEYS: usize = 1_000_000 / 8;
    let narrow = heap::<usize>(QUOTA, |ids, _| assert!((0..KEYS).all(|id| ids.check(id).is_ok())));
    let wide = heap::<(usize, String)>(QUOTA, |pairs, _| {
        assert!((0..KEYS).all(|id| pairs.check((id, "a name")).is_ok()));
    });
    assert!(narrow <= 36 * KEYS && wide <= 48 * KEYS, "{narrow} and {wide}");
}

#[test]
fn a_huge_key_costs_no_more_than_a_small_one() {
    let with_key = |key: &str| heap::<String>(QUOTA, |names, _| _ = names.check(key));
    assert_eq!(with_key(&"x".repeat(1 << 20)), with_key("x"));
}

#[test]
fn bytes_counts_logs_overrides_and_tiers() {
    heap::<u64>(QUOTA, |ids, _| (0..2_000).for_each(|id| ids.set_override(id, QUOTA).unwrap()));
    // Few enough for one shard. The allocator cannot see the pages that a merged one gives back.
    heap::<u64>(QUOTA, |ids, _| {
        (0..1_200).for_each(|id| ids.set_override(id, QUOTA).unwrap());
        (0..1_200).for_each(|id| assert!(ids.remove_override(id)));
    });
    heap::<u64>(QUOTA, |ids, _| {
        ids.set_tier("pro", QUOTA).unwrap();
        (0..5_000).for_each(|id| _ = ids.tier("pro").unwrap().check(id));
    });
    let fill_logs = |ids: &KeyedLimiter<u64>, clock: &ManualClock| {
        for request in 0..20_000 {
            clock.advance(Duration::from_millis(1));
            ids.check(request % 400).unwrap();
        }
    };
    let full = heap(SlidingLog::new(QUOTA), fill_logs);
    let shrunk = heap(SlidingLog::new(QUOTA), |ids, clock| {
        fill_logs(ids, clock);
        clock.advance(Duration::from_secs(7_200));
        (0..400).for_each(|id| _ = ids.check(id));
    });
    assert!(shrunk < full / 2);
    heap(SlidingLog::new(QUOTA), |ids, clock| {
        fill_logs(ids, clock);
        ids.set_quota(Quota::per_hour(60));
    });
    heap::<u64>(SlidingLog::new(QUOTA), |ids, clock| {
        (0..1_200).for_each(|id| _ = ids.check(id));
        clock.advance(Duration::from_secs(7_200));
        (1_200..2_000).for_each(|id| _ = ids.check(id));
    });
}

#[test]
fn a_log_grows_by_doubling_and_then_allocates_nothing_as_its_load_varies() {
    let clock = ManualClock::new();
    let limiter =
        Limiter::builder(SlidingLog::new(Quota::per_second(1_000))).clock(clock.clone()).build();
    let allocations_at_one_in = |millis| {
        let check = |_| {
            clock.advance(Duration::from_millis(millis));
            limiter.check().unwrap();
        };
        measure(|| (0..2_000).for_each(check)).count_total
    };
    assert!(allocations_at_one_in(1) <= 8);
    assert_eq!([4, 1].map(allocations_at_one_in), [0, 0]);
}

#[test]
fn charges_past_the_limit_do_not_grow_a_log() {
    let after = |charges| {
        heap::<u64>(SlidingLog::new(QUOTA), |ids, clock| {
            for _ in 0..charges {
                clock.advance(Duration::from_millis(1));
                ids.charge(1, 1);
            }
        })
    };
    assert_eq!(after(5_000), after(50));
}

#[test]
fn waiters_leave_nothing_behind() {
    let pools = KeyedLimiter::<u64>::new(Concurrency::new(1));
    let time_out = |key| {
        let _held = pools.try_permit(key, 1).unwrap();
        pools.acquire_permit_blocking(key, 1, Duration::from_nanos(1)).unwrap_err();
    };
    time_out(0);
    assert_eq!(measure(|| (1..200).for_each(time_out)).bytes_current, 0);
}
