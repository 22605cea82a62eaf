//! A block is a mark on a word and a time in a table. No race loses either, or a charge beside them.

use std::time::Duration;

use tickgate_loom::{KeyedLimiter, Limiter, ManualClock, Quota, Reason};

use crate::harness::{
    ALICE, BOB, CAROL, SECOND, check, direct, explore, explore_large, keyed, race, with_tier,
};

type Users = KeyedLimiter<[u64; 1]>;

const QUOTA: Quota = Quota::per_day(3);
const BLOCK: Duration = Duration::from_secs(60);

fn block_bob(users: Users) {
    assert!(users.block_for(BOB, BLOCK));
}

/// Checks that Bob is blocked, and returns what he has left when that ends.
fn remaining_after_block(users: &Users, clock: &ManualClock) -> u64 {
    assert_eq!(users.check(BOB).unwrap_err().reason(), Reason::Blocked);
    clock.advance(BLOCK);
    users.peek(BOB).remaining()
}

/// Blocks Bob, who has spent one, while `other` runs. Returns its result and what he has left.
fn race_with_block<T: Send + 'static>(other: fn(Users) -> T) -> (T, u64) {
    let clock = ManualClock::new();
    let users = keyed(QUOTA, &clock).build();
    users.check(ALICE).unwrap();
    users.check(BOB).unwrap();
    (race(&users, other, block_bob).0, remaining_after_block(&users, &clock))
}

#[test]
fn a_block_and_a_check_both_count() {
    explore([(true, 1), (false, 2)], || race_with_block(|users| check(BOB)(users)));
}

#[test]
fn a_block_outlasts_a_new_quota() {
    explore_large([((), 4)], || race_with_block(|users| users.set_quota(Quota::per_day(5))));
}

#[test]
fn a_block_outlasts_a_new_override() {
    let set = |users: Users| users.set_override(BOB, Quota::per_day(5)).unwrap();
    explore_large([((), 4)], move || race_with_block(set));
}

#[test]
fn a_block_outlasts_a_split() {
    explore_large([(true, 2)], || race_with_block(|users| check(CAROL)(users)));
}

#[test]
fn a_block_outlasts_a_move_between_tiers() {
    let check_in_tier = |users: Users| check(BOB)(with_tier(&users, Quota::per_day(5)));
    explore_large([(true, 1), (false, 2)], move || race_with_block(check_in_tier));
}

#[test]
fn a_block_on_a_direct_limiter_outlasts_a_new_quota() {
    explore([Reason::Blocked as u8], || {
        let limiter = direct(QUOTA, &ManualClock::new());
        let block = |limiter: Limiter| limiter.block_for(BLOCK);
        race(&limiter, block, |limiter| limiter.set_quota(Quota::per_day(5)));
        limiter.check().unwrap_err().reason() as u8
    });
}

#[test]
fn a_check_that_clears_an_old_block_leaves_a_new_one() {
    explore_large([(true, 2), (false, 3)], || {
        let clock = ManualClock::new();
        let users = keyed(QUOTA, &clock).build();
        users.block_for(BOB, SECOND);
        clock.advance(SECOND);
        (race(&users, check(BOB), block_bob).0, remaining_after_block(&users, &clock))
    });
}

#[test]
fn a_sweep_that_forgets_an_old_block_leaves_a_new_one() {
    explore_large([3], || {
        let clock = ManualClock::new();
        // Alice and Bob share a shard in the other tier, but not in the first.
        let users = keyed(QUOTA, &clock).preallocate(3).build();
        let pro = with_tier(&users, Quota::per_day(5));
        pro.block_for(BOB, SECOND);
        clock.advance(SECOND);
        race(&users, |_| check(ALICE)(pro), block_bob);
        remaining_after_block(&users, &clock)
    });
}
