//! A key that moves between the table and a rule of its own takes its spending with it.

use tickgate_loom::{KeyedLimiter, ManualClock, Quota};

use crate::harness::{ALICE, BOB, CAROL, check, explore, explore_large, keyed, race, with_tier};

type Users = KeyedLimiter<[u64; 1]>;

const COMMON: Quota = Quota::per_minute(2);
const OWN: Quota = Quota::per_hour(3);

/// The limit that a check of Alice met and what she has left, when she had spent one before it.
fn race_with_check(prepare: fn(&Users), change: fn(Users)) -> (u64, u64) {
    let users = keyed(COMMON, &ManualClock::new()).build();
    users.check(ALICE).unwrap();
    prepare(&users);
    let (allowed, ()) = race(&users, |users| users.check(ALICE).unwrap(), change);
    (allowed.limit(), users.peek(ALICE).remaining())
}

fn set_own(users: &Users) {
    users.set_override(ALICE, OWN).unwrap();
}

#[test]
fn setting_an_override_loses_no_charge() {
    explore([(2, 1), (3, 1)], || race_with_check(|_| (), |users| set_own(&users)));
}

#[test]
fn changing_an_override_loses_no_charge() {
    explore_large([(3, 2), (4, 2)], || {
        race_with_check(set_own, |users| users.set_override(ALICE, Quota::per_day(4)).unwrap())
    });
}

#[test]
fn removing_an_override_loses_no_charge() {
    explore([(3, 0), (2, 0)], || {
        race_with_check(set_own, |users| assert!(users.remove_override(ALICE)))
    });
}

#[test]
fn an_override_that_changes_hands_charges_no_stranger() {
    explore_large([(3, 0), (2, 0)], || {
        race_with_check(set_own, |users| {
            users.remove_override(ALICE);
            users.set_override(BOB, OWN).unwrap();
        })
    });
}

#[test]
fn a_first_check_and_an_override_share_one_budget() {
    explore([(2, 2), (3, 2)], || {
        let users = keyed(COMMON, &ManualClock::new()).build();
        let (allowed, ()) =
            race(&users, |users| users.check(ALICE).unwrap(), |users| set_own(&users));
        let budget = users.peek(ALICE);
        assert_eq!(budget.limit(), 3);
        (allowed.limit(), budget.remaining())
    });
}

/// Whether Alice, who has spent all that her tier allows, is admitted there during `change`.
fn second_burst_in_a_tier(prepare: fn(&Users), change: fn(Users)) -> bool {
    let users = keyed(COMMON, &ManualClock::new()).build();
    let pro = with_tier(&users, OWN);
    pro.check_n(ALICE, 3).unwrap();
    prepare(&users);
    race(&users, |_| check(ALICE)(pro), change).0
}

#[test]
fn setting_an_override_grants_no_second_burst_in_a_tier() {
    explore([false], || second_burst_in_a_tier(|_| (), |users| set_own(&users)));
}

#[test]
fn removing_an_override_grants_no_second_burst_in_a_tier() {
    explore([false], || {
        second_burst_in_a_tier(set_own, |users| assert!(users.remove_override(ALICE)))
    });
}

#[test]
fn an_override_holds_in_an_unlimited_limiter_while_another_is_added() {
    explore_large([false], || {
        let users = keyed(Quota::unlimited(), &ManualClock::new()).build();
        set_own(&users);
        users.set_override(BOB, OWN).unwrap();
        users.check_n(BOB, 3).unwrap();
        // The third override splits their index, which moves Bob's.
        race(&users, check(BOB), |users| users.set_override(CAROL, OWN).unwrap()).0
    });
}
