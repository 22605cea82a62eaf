//! A key is in one tier at a time, and its spending goes with it.

use tickgate_loom::{Algorithm, KeyedLimiter, ManualClock, Quota, SlidingLog};

use crate::harness::{
    ALICE, BOB, ONE_WINNER, check, explore, explore_in_order, explore_large, keyed, race, with_tier,
};

const FREE: Quota = Quota::per_hour(3);
const PRO: Quota = Quota::per_hour(5);

fn move_loses_no_charge(algorithm: fn(Quota) -> Algorithm) {
    explore_large([((true, true), 2, 1)], move || {
        let users = keyed(algorithm(FREE), &ManualClock::new()).build();
        let pro = with_tier(&users, algorithm(PRO));
        users.check(ALICE).unwrap();
        let theirs = pro.clone();
        let admitted = race(&users, check(ALICE), |_| check(ALICE)(theirs));
        (admitted, pro.peek(ALICE).remaining(), users.len())
    });
}

#[test]
fn a_key_that_moves_between_tiers_loses_no_charge() {
    move_loses_no_charge(Algorithm::from);
}

#[test]
fn a_log_that_moves_between_tiers_loses_no_charge() {
    move_loses_no_charge(|quota| SlidingLog::new(quota).into());
}

#[test]
fn first_checks_through_two_tiers_share_one_budget() {
    explore_large(ONE_WINNER, || {
        let users = keyed(Quota::per_hour(1), &ManualClock::new()).build();
        let daily = with_tier(&users, Quota::per_day(1));
        let admitted = race(&users, check(ALICE), |_| check(ALICE)(daily));
        assert_eq!(users.len(), 1);
        admitted
    });
}

#[test]
fn a_first_check_and_a_new_tier_share_one_budget() {
    explore_large(ONE_WINNER, || {
        let users = keyed(Quota::per_hour(1), &ManualClock::new()).preallocate(1).build();
        // Her shard is in use and has room, so Alice may take the quick way in.
        users.check(BOB).unwrap();
        race(&users, check(ALICE), |users| check(ALICE)(with_tier(&users, Quota::per_day(1))))
    });
}

#[test]
fn a_key_whose_tier_changes_its_quota_gets_no_second_burst() {
    for stays in [true, false] {
        explore_in_order([(false, 1)], move || {
            let users = keyed(FREE, &ManualClock::new()).build();
            let pro = with_tier(&users, PRO);
            pro.check_n(ALICE, 5).unwrap();
            let asked = if stays { pro.clone() } else { users.clone() };
            let change = move |_| pro.set_quota(PRO.with_burst(4));
            (race(&asked, check(ALICE), change).0, users.len())
        });
    }
}

#[test]
fn a_refund_reaches_a_key_that_is_moving_between_tiers() {
    explore_large([3], || {
        let users = keyed(FREE, &ManualClock::new()).build();
        let pro = with_tier(&users, PRO);
        users.check_n(ALICE, 2).unwrap();
        let theirs = pro.clone();
        race(&users, |users| users.refund(ALICE, 1), |_| check(ALICE)(theirs));
        pro.peek(ALICE).remaining()
    });
}

#[test]
fn a_new_tier_misses_no_change_of_shadow_mode() {
    for shadow in [true, false] {
        explore([shadow], move || {
            let users = keyed(FREE, &ManualClock::new()).shadow(!shadow).build();
            let add_tier = |users: KeyedLimiter<_>| with_tier(&users, PRO);
            let (pro, ()) = race(&users, add_tier, move |users| users.set_shadow(shadow));
            pro.check_n(ALICE, 6).is_ok()
        });
    }
}
