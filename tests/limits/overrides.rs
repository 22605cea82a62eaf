//! Different quotas for different keys: overrides and tiers.

use tickgate::{Concurrency, FixedWindow, KeyedLimiter, ManualClock, Quota, SlidingLog};

use crate::support::*;

#[test]
fn an_override_changes_one_key_and_what_it_spent_follows_it() {
    for (users, _) in bursting(quota("10/hour")).map(keyed::<String>) {
        users.check_n("acme", 4).unwrap();
        users.set_override("acme", quota("100/hour")).unwrap();
        assert_eq!(users.check("acme").unwrap().remaining(), 95);
        assert_eq!(users.peek("other").remaining(), 10);

        users.set_override("acme", quota("50/hour")).unwrap();
        users.set_quota(quota("20/hour"));
        assert_eq!(users.check("acme").unwrap().remaining(), 44);

        assert!(users.remove_override("acme") && !users.remove_override("acme"));
        assert_eq!(users.peek("acme").remaining(), 14);
    }
}

#[test]
fn an_override_can_exempt_ban_or_be_the_only_limit() {
    for (users, _) in rates(quota("10/hour")).map(keyed::<u64>) {
        users.set_override(1, Quota::unlimited()).unwrap();
        users.set_override(2, quota("0/s")).unwrap();
        assert_eq!([1, 2].map(|key| passes(50, || users.check(key))), [50, 0]);
    }
    for (users, _) in bursting(Quota::unlimited()).map(keyed::<u64>) {
        users.set_override(2, quota("3/hour")).unwrap();
        assert_eq!([1, 2].map(|key| passes(50, || users.check(key))), [50, 3]);
        assert!(users.is_empty());
    }
}

#[test]
fn an_override_may_be_another_algorithm_but_not_a_count_of_permits() {
    let (users, clock) = keyed::<u64>(quota("10/s"));
    clock.advance(ms(400));
    users.set_override(1, FixedWindow::new(quota("1/s"))).unwrap();
    assert_eq!(users.check(1).unwrap().reset_after(), ms(600));
    users.set_override(3, SlidingLog::new(quota("1/s"))).unwrap();
    assert_eq!(users.check(3).unwrap().reset_after(), secs(1));
    assert!(users.set_override(2, Concurrency::new(1)).is_err());
    assert!(users.set_tier("pro", Concurrency::new(1)).is_err());
    assert!(users.peek(2).limit() == 10 && users.tier("pro").is_none());
}

#[test]
fn overrides_outlast_idleness_and_floods_and_take_no_slot() {
    let clock = ManualClock::new();
    let users =
        KeyedLimiter::<u64>::builder(quota("2/s")).max_keys(10).clock(clock.clone()).build();
    let own = |key| Quota::per_second(100 + key as u32);
    (0..2_000).for_each(|key| users.set_override(key, own(key)).unwrap());
    clock.advance(YEAR);
    assert!((2_000..4_000).all(|key| users.check(key).is_ok()));
    assert!((0..2_000).all(|key| users.check(key).unwrap().limit() == 100 + key));
    assert_eq!(users.len(), 10);
}

#[test]
fn overrides_that_come_and_go_reuse_their_memory_and_share_nothing() {
    for (users, clock) in bursting(quota("10/s")).map(keyed::<String>) {
        let cycle = |key: u32| {
            let key = key.to_string();
            users.set_override(&key, quota("50/s")).unwrap();
            assert_eq!(users.check_n(&key, 7).unwrap().remaining(), 43);
            assert!(users.remove_override(&key));
            clock.advance(secs(1));
        };
        (0..1_500).for_each(cycle);
        let settled = users.bytes();
        (1_500..3_000).for_each(cycle);
        assert!(users.bytes() <= settled + settled / 10);
    }
}

#[test]
fn permits_held_across_an_override_are_released_to_the_right_count() {
    let (pools, _) = keyed::<u64>(Concurrency::new(2));
    let early = pools.try_permit(1, 2).unwrap();
    pools.set_override(1, Concurrency::new(5)).unwrap();
    let late = pools.try_permit(1, 3).unwrap();
    assert!(pools.try_permit(1, 1).is_err() && pools.remove_override(1));
    drop(early);
    assert_eq!(pools.peek(1).remaining(), 0);
    drop(late);
    assert_eq!(pools.peek(1).remaining(), 2);
}

#[test]
fn a_tier_has_its_own_quota_which_changes_live() {
    for (users, _) in bursting(quota("10/hour")).map(keyed::<u64>) {
        users.clone().set_tier("pro", quota("100/hour")).unwrap();
        let pro = users.tier("pro").unwrap();
        assert_eq!(passes(200, || pro.check(1)), 100);
        users.set_tier("pro", quota("150/hour")).unwrap();
        assert_eq!(passes(200, || pro.check(1)), 50);
        assert_eq!(passes(200, || users.check(2)), 10);
        assert!(users.tier("Pro").is_none());
    }
}

#[test]
fn an_override_applies_in_every_tier_and_is_no_amnesty_in_any() {
    for (users, _) in bursting(quota("10/hour")).map(keyed::<u64>) {
        users.set_tier("pro", quota("100/hour")).unwrap();
        let pro = users.tier("pro").unwrap();
        pro.check_n(1, 60).unwrap();
        users.set_override(1, quota("70/hour")).unwrap();
        assert_eq!((pro.check(1).unwrap().remaining(), users.peek(1).remaining()), (9, 9));
        users.remove_override(1);
        assert_eq!((pro.peek(1).remaining(), users.peek(1).remaining()), (39, 0));
    }
}

#[test]
fn spending_follows_a_key_between_tiers_after_an_override() {
    for (users, _) in bursting(quota("10/hour")).map(keyed::<u64>) {
        users.set_tier("pro", quota("100/hour")).unwrap();
        let pro = users.tier("pro").unwrap();
        users.set_override(1, quota("70/hour")).unwrap();
        users.check_n(1, 3).unwrap();
        users.remove_override(1);
        pro.check_n(1, 20).unwrap();
        assert_eq!((pro.peek(1).remaining(), users.peek(1).remaining()), (77, 0));
    }
}

#[test]
fn an_override_that_spent_nothing_leaves_nothing_behind() {
    for (users, _) in bursting(quota("10/hour")).map(keyed::<u64>) {
        let bytes_after_one = |key| {
            users.set_override(key, quota("70/hour")).unwrap();
            users.remove_override(key);
            users.bytes()
        };
        let settled = bytes_after_one(0);
        assert!((1..50).all(|key| bytes_after_one(key) == settled));
        assert!(users.is_empty());
    }
}

#[test]
fn the_number_of_tiers_is_bounded() {
    let (users, _) = keyed::<u64>(quota("1/s"));
    let mut results = (0..100).map(|nth| users.set_tier(&nth.to_string(), quota("2/s")));
    assert_eq!(results.position(|result| result.is_err()), Some(64));
    assert!(users.set_tier("0", quota("3/s")).is_ok());
}
