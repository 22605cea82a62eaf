//! Promise 6: memory is bounded, with no upkeep by the user.

use tickgate::{Algorithm, KeyedLimiter, ManualClock, Reason, SlidingLog, WarmUp, WhenFull};

use crate::support::*;

fn bounded(
    algorithm: impl Into<Algorithm>,
    max_keys: usize,
    when_full: WhenFull,
) -> (KeyedLimiter<u64>, ManualClock) {
    let clock = ManualClock::new();
    let builder = KeyedLimiter::builder(algorithm).max_keys(max_keys).when_full(when_full);
    (builder.clock(clock.clone()).build(), clock)
}

#[test]
fn up_to_max_keys_nobody_is_forgotten_or_turned_away() {
    for max_keys in [1, 100, 1_434, 20_000] {
        let (users, _) = bounded(quota("10/hour"), max_keys, WhenFull::EvictLightest);
        let keys = 0..max_keys as u64;
        assert!(keys.clone().all(|key| users.check_n(key, 1 + key % 9).is_ok()));
        assert!(keys.clone().all(|key| users.peek(key).remaining() == 9 - key % 9));
        assert_eq!((users.len(), users.forced_evictions()), (max_keys, 0));
    }
}

#[test]
fn a_key_that_spends_nothing_takes_no_slot() {
    for (users, clock) in rates(quota("10/s")).map(keyed::<u64>) {
        clock.advance(HOUR);
        users.peek(1);
        users.check_n(2, 0).unwrap();
        users.check_n(3, 11).unwrap_err();
        users.refund(4, 1);
        users.reset(5);
        users.charge(6, 0);
        assert!(users.is_empty());
    }
}

#[test]
fn slots_of_keys_that_have_refilled_are_used_again() {
    for (users, clock) in rates(quota("10/s")).map(keyed::<u64>) {
        let empty = users.bytes();
        for key in 0..6_000 {
            clock.advance(ms(20));
            users.check(key).unwrap();
        }
        assert!(users.len() < 2_000 && users.bytes() < empty + 400_000, "{users:?}");
        assert_eq!(users.forced_evictions(), 0);
    }
}

#[test]
fn a_few_hundred_keys_at_a_time_never_need_a_second_shard() {
    let (users, clock) = keyed::<u64>(quota("10/s"));
    (5_000..5_100).for_each(|key| _ = users.check(key));
    let empty = users.bytes();
    for key in 0..5_000 {
        clock.advance(ms(2));
        users.check(key).unwrap();
    }
    assert_eq!(users.bytes(), empty);
}

#[test]
fn a_flood_evicts_light_keys_and_counts_them_but_never_one_that_is_out_of_budget() {
    for algorithm in bursting(quota("10/hour")) {
        let (users, _) = bounded(algorithm, 2_000, WhenFull::EvictLightest);
        (0..200).for_each(|blocked| _ = users.check_n(blocked, 10).unwrap());
        (200..250).for_each(|heavy| _ = users.check_n(heavy, 9).unwrap());
        (250..5_000).for_each(|light| _ = users.check(light).unwrap());
        assert_eq!((users.len(), users.forced_evictions()), (2_000, 3_000));
        assert!((0..200).all(|blocked| users.check(blocked).is_err()));
        assert!((200..250).all(|heavy| users.peek(heavy).remaining() == 1));
    }
}

#[test]
fn a_table_that_is_set_to_refuse_a_newcomer_says_for_how_long() {
    for algorithm in rates(quota("1/min")) {
        let (users, clock) = bounded(algorithm, 100, WhenFull::Refuse);
        (0..100).for_each(|key| _ = users.check(key).unwrap());
        let denied = users.check(100).unwrap_err();
        assert_eq!((denied.reason(), users.len()), (Reason::TableFull, 100));
        assert!(denied.to_string().contains("max_keys"));
        assert!(!users.charge(100, 1));
        clock.advance(denied.retry_after().unwrap());
        assert!(users.check(100).is_ok(), "{algorithm:?}");
        assert_eq!(users.forced_evictions(), 0);
    }
}

#[test]
fn when_full_can_always_refuse_or_always_admit_the_newcomer() {
    for algorithm in bursting(quota("10/hour")) {
        for (when_full, admitted) in [(WhenFull::Refuse, 0), (WhenFull::Admit, 30)] {
            let (users, _) = bounded(algorithm, 50, when_full);
            (0..50).for_each(|key| _ = users.check(key).unwrap());
            assert_eq!(passes(30, || users.check(50)), admitted);
            assert!((0..50).all(|key| users.peek(key).remaining() == 9));
            assert_eq!((users.len(), users.forced_evictions()), (50, 0));
        }
    }
}

#[test]
fn a_full_table_that_evicts_nobody_finds_its_few_idle_keys() {
    for when_full in [WhenFull::Admit, WhenFull::Refuse] {
        let (users, clock) = bounded(quota("10/10s"), 6_000, when_full);
        (0..20).for_each(|brief| _ = users.check(brief).unwrap());
        (20..6_000).for_each(|lasting| _ = users.check_n(lasting, 5).unwrap());
        clock.advance(secs(1));
        // A newcomer sweeps one shard, and gets no place if that has no idle key. There are eight at most.
        let is_tracked = |&key: &u64| users.check(key).is_ok() && users.peek(key).remaining() == 9;
        assert_eq!((6_000..6_028).filter(is_tracked).count(), 20);
        assert_eq!((users.len(), users.forced_evictions()), (6_000, 0));
    }
}

#[test]
fn keys_that_are_swept_out_take_no_neighbours_spending_with_them() {
    let (users, clock) = bounded(quota("10/10s"), 1_400, WhenFull::Refuse);
    (0..300).for_each(|brief| _ = users.check(brief).unwrap());
    (300..1_400).for_each(|lasting| _ = users.check_n(lasting, 5).unwrap());
    clock.advance(secs(1));
    assert!((1_400..1_700).all(|newcomer| users.check(newcomer).is_ok()));
    assert!((300..1_400).all(|lasting| users.peek(lasting).remaining() == 6));
}

#[test]
fn a_warm_key_keeps_its_slot_until_it_is_cold() {
    let (users, clock) = bounded(WarmUp::new(quota("10/s"), secs(4)), 1, WhenFull::Refuse);
    (0..100).for_each(|_| clock.advance(users.reserve(1, 1, FOREVER).unwrap().delay()));
    clock.advance(users.peek(1).reset_after() + ms(3_999));
    assert_eq!(users.check(2).unwrap_err().reason(), Reason::TableFull);
    clock.advance(ms(2));
    assert!(users.check(2).is_ok());
}

#[test]
fn a_forgotten_key_gets_no_second_burst_when_the_clock_steps_back() {
    for algorithm in bursting(quota("10/s")) {
        let (users, clock) = bounded(algorithm, 2, WhenFull::Refuse);
        clock.set(secs(100));
        users.check_n(1, 10).unwrap();
        users.check_n(2, 10).unwrap();
        clock.set(secs(200));
        for newcomer in [3, 4] {
            users.check(newcomer).unwrap();
        }
        clock.set(secs(100));
        users.reset(3);
        users.reset(4);
        assert_eq!(users.check(1).unwrap_err().reason(), Reason::RateExceeded, "{algorithm:?}");
        clock.set(secs(300));
        assert!(users.check_n(1, 10).is_ok());
    }
}

#[test]
fn a_preallocated_table_does_not_grow() {
    for keys in [18_000, 30_000] {
        let users = KeyedLimiter::<usize>::builder(quota("1/hour")).preallocate(keys).build();
        let before = users.bytes();
        assert!((0..keys).all(|key| users.check(key).is_ok()));
        assert_eq!(users.bytes(), before);
        // 36 bytes a key, and up to as much again since the table's size is a power of two.
        assert!(before <= 2 * 36 * keys, "{before} for {keys}");
    }
}

#[test]
fn a_tier_does_not_preallocate() {
    let users = KeyedLimiter::<u64>::builder(quota("1/hour")).preallocate(18_000).build();
    let before = users.bytes();
    users.set_tier("pro", quota("2/hour")).unwrap();
    assert!(users.bytes() < before + (64 << 10));
}

#[test]
fn logs_that_may_not_grow_refuse_early_but_never_admit_too_many() {
    let clock = ManualClock::new();
    let builder = KeyedLimiter::<u64>::builder(SlidingLog::new(quota("100/s")));
    let users = builder.max_log_bytes(1_000).clock(clock.clone()).build();
    (0..10).for_each(|key| _ = users.check(key).unwrap());
    let before = users.bytes();
    let mut times: [Vec<u64>; 10] = std::array::from_fn(|_| vec![0]);
    for now in (0..5_000).step_by(5) {
        clock.set(ms(now));
        for (key, times) in (0..).zip(&mut times) {
            times.extend(users.check(key).map(|_| now));
        }
        assert!(users.bytes() <= before + 1_000);
    }
    for times in times {
        assert!(times.len() >= 300 && times.windows(101).all(|w| w[100] - w[0] >= 1_000));
    }
}

#[test]
fn churn_in_a_full_table_splits_no_more_shards() {
    const KEYS: u64 = 2_350;
    let clock = ManualClock::new();
    let users = KeyedLimiter::<u64>::builder(quota("10/s"))
        .max_keys(KEYS as usize)
        .clock(clock.clone())
        .build();
    (0..KEYS).for_each(|key| assert!(users.check(key).is_ok()));
    let full = users.bytes();
    // One in three is still spending. A rare sweep frees most of one shard, and both get newcomers.
    for key in KEYS..50 * KEYS {
        clock.advance(ns(130_000));
        assert!(users.check(key).is_ok());
    }
    assert_eq!(users.bytes(), full);
}

#[test]
fn memory_goes_back_after_a_flood_under_light_traffic_from_known_keys() {
    let (users, clock) = keyed::<u64>(quota("10/min"));
    (0..100_000).for_each(|key| _ = users.check(key).unwrap());
    users.charge(7, 100_000);
    let flooded = users.bytes();
    for visit in 0..48 {
        clock.advance(HOUR);
        users.check(visit % 3).unwrap();
    }
    assert!(users.len() <= 4 && users.bytes() < flooded / 4, "{users:?}: {}", users.bytes());
    assert!(users.check(7).is_err());

    assert!((0..100_000).all(|key| users.check_n(100 + key, 1 + key % 9).is_ok()));
    assert!((0..100_000).all(|key| users.peek(100 + key).remaining() == 9 - key % 9));
    assert!(users.bytes() < flooded + flooded / 10);
}

#[test]
fn a_full_table_forgets_light_keys_then_spent_ones_and_blocked_ones_last() {
    for algorithm in bursting(quota("10/hour")) {
        let (users, _) = bounded(algorithm, 3, WhenFull::EvictLightest);
        users.block_for(1, HOUR);
        users.check_n(2, 10).unwrap();
        users.check(3).unwrap();
        let remaining = || [1, 2, 3].map(|key| users.peek(key).remaining());
        users.block_for(4, 2 * HOUR);
        assert_eq!(remaining(), [0, 0, 10]);
        users.block_for(5, 2 * HOUR);
        assert_eq!(remaining(), [0, 10, 10]);
        users.check(6).unwrap();
        assert_eq!((remaining(), users.forced_evictions()), ([10, 10, 10], 3));
    }
}

#[test]
fn a_small_tier_does_not_pay_for_a_flood_in_another() {
    let (users, _) = bounded(quota("10/hour"), 5_000, WhenFull::EvictLightest);
    users.set_tier("pro", quota("100/hour")).unwrap();
    let pro = users.tier("pro").unwrap();
    (1_000..7_000).for_each(|key| _ = users.check(key).unwrap());
    (0..100).for_each(|key| _ = pro.check(key).unwrap());
    assert!((0..100).all(|key| pro.peek(key).remaining() == 99));
    assert_eq!(pro.len(), 5_000);
}

#[test]
fn newcomers_that_race_for_one_slot_are_all_admitted() {
    let (users, _) = bounded(quota("10/hour"), 1, WhenFull::EvictLightest);
    let tiers = ["pro", "team"].map(|name| {
        users.set_tier(name, quota("100/hour")).unwrap();
        users.tier(name).unwrap()
    });
    let refused = on_many_threads(|nth| {
        let keys = (nth << 32..).take(5_000);
        keys.filter(|&key| tiers[nth as usize % 2].check(key).is_err()).count() as u64
    });
    assert_eq!((refused, users.len()), (0, 1));
}

#[test]
fn a_full_table_tells_apart_keys_that_differ_by_one_token() {
    for algorithm in bursting(quota("4/hour")) {
        // The keys' places are random, so a tie would go the wrong way in one of these.
        for _ in 0..20 {
            let (users, _) = bounded(algorithm, 3, WhenFull::EvictLightest);
            (1..=3).for_each(|key| _ = users.check_n(key, key).unwrap());
            users.check(4).unwrap();
            assert_eq!(
                [1, 2, 3].map(|key| users.peek(key).remaining()),
                [4, 2, 1],
                "{algorithm:?}"
            );
        }
    }
}
