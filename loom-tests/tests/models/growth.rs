//! New keys, the splits that they cause, and the merges when they have gone.

use tickgate_loom::{Algorithm, KeyedLimiter, ManualClock, Quota, SlidingLog, WhenFull};

use crate::harness::{
    ALICE, BOB, CAROL, DAVE, ONE_WINNER, SECOND, after, check, explore, explore_in_order,
    explore_large, key, keyed, race,
};

const ONE: Quota = Quota::per_hour(1);
const TWO: Quota = Quota::per_hour(2);

fn first_checks_share_one_budget<const N: usize>(algorithm: Algorithm) {
    explore(ONE_WINNER, move || {
        let clock = ManualClock::new();
        let users = keyed::<N>(algorithm, &clock).build();
        let admitted = race(&users, check(key(0)), after(&clock, SECOND, check(key(0))));
        assert_eq!(users.len(), 1);
        admitted
    });
}

#[test]
fn racing_first_checks_share_one_budget() {
    first_checks_share_one_budget::<1>(ONE.into());
}

#[test]
fn racing_first_checks_of_a_wide_key_share_one_budget() {
    first_checks_share_one_budget::<2>(ONE.into());
}

#[test]
fn racing_first_checks_share_one_log() {
    first_checks_share_one_budget::<1>(SlidingLog::new(ONE).into());
}

#[test]
fn wide_keys_with_one_hash_do_not_mix() {
    explore([((false, true), 2)], || {
        let users = keyed(ONE, &ManualClock::new()).build();
        let (spent, new) = ([ALICE[0], 1], [ALICE[0], 2]);
        users.check(spent).unwrap();
        (race(&users, check(spent), check(new)), users.len())
    });
}

/// Checks the `second` key, which has one token left and which `first` keeps out of its home slot,
/// while their shard splits. Tells who was admitted, and what that key has left.
fn race_with_split<const N: usize>(
    algorithm: impl Into<Algorithm>,
    [first, second]: [u64; 2],
) -> ((bool, bool), u64) {
    let clock = ManualClock::new();
    let users = keyed::<N>(algorithm, &clock).build();
    let [first, second, newcomer] = [first, second, 0b10].map(key::<N>);
    users.check(first).unwrap();
    users.check(second).unwrap();
    let admitted = race(&users, check(second), after(&clock, SECOND, check(newcomer)));
    (admitted, users.peek(second).remaining())
}

#[test]
fn a_key_that_moves_to_a_new_shard_keeps_its_budget() {
    explore_large([((true, true), 0)], || race_with_split::<1>(TWO, [0, 1]));
}

#[test]
fn a_key_that_moves_to_its_home_slot_keeps_its_budget() {
    explore_in_order([((true, true), 0)], || race_with_split::<1>(TWO, [1, 0]));
}

#[test]
fn a_wide_key_that_moves_keeps_its_budget() {
    explore_in_order([((true, true), 0)], || race_with_split::<2>(TWO, [0, 1]));
}

#[test]
fn a_key_that_moves_keeps_its_log() {
    explore_in_order([((true, true), 0)], || race_with_split::<1>(SlidingLog::new(TWO), [0, 1]));
}

#[test]
fn a_split_that_does_not_double_the_directory_grants_no_second_burst() {
    explore_large([(false, true)], || {
        let users = keyed(ONE, &ManualClock::new()).build();
        // The last key splits the even shard, which makes room in the directory for the odd one.
        for key in [ALICE, BOB, CAROL, DAVE, key(0b100)] {
            users.check(key).unwrap();
        }
        race(&users, check(DAVE), check(key(0b101)))
    });
}

/// Tracks `keys`, races the newcomers, and counts the keys that are still known to be spent.
fn spent_after_race(keys: &[[u64; 1]], newcomers: [[u64; 1]; 2]) -> usize {
    let users = keyed(ONE, &ManualClock::new()).build();
    keys.iter().for_each(|key| _ = users.check(key).unwrap());
    race(&users, check(newcomers[0]), check(newcomers[1]));
    keys.iter().chain(&newcomers).filter(|&key| users.peek(key).remaining() == 0).count()
}

#[test]
fn a_newcomer_that_waited_through_a_split_goes_to_the_right_shard() {
    explore_large([4], || spent_after_race(&[ALICE, BOB], [CAROL, DAVE]));
}

#[test]
fn two_shards_split_at_once_and_lose_no_key() {
    explore_large([6], || spent_after_race(&[ALICE, BOB, CAROL, DAVE], [key(0b100), key(0b101)]));
}

#[test]
fn newcomers_to_two_shards_do_not_pass_max_keys() {
    explore(ONE_WINNER, || {
        let users = keyed(ONE, &ManualClock::new());
        let users = users.max_keys(3).preallocate(3).when_full(WhenFull::Refuse).build();
        users.check(ALICE).unwrap();
        users.check(BOB).unwrap();
        race(&users, check(CAROL), check(DAVE))
    });
}

/// Bob is alone in his shard with two tokens left, and the other shard's keys are idle. So the next
/// admission sweeps that one, and moves Bob into it.
fn due_to_merge() -> KeyedLimiter<[u64; 1]> {
    let clock = ManualClock::new();
    let users = keyed(Quota::per_minute(4), &clock).build();
    for (key, cost) in [(ALICE, 1), (BOB, 3), (CAROL, 1)] {
        users.check_n(key, cost).unwrap();
    }
    clock.advance(15 * SECOND);
    users
}

#[test]
fn a_key_whose_shard_merges_keeps_its_budget() {
    explore_large([((true, true), 0, 1)], || {
        let users = due_to_merge();
        (race(&users, check(BOB), check(BOB)), users.peek(BOB).remaining(), users.len())
    });
}

#[test]
fn a_shard_that_is_used_again_charges_no_stranger() {
    explore_in_order([[0, 3, 3]], || {
        let users = due_to_merge();
        let merge_and_split =
            |users: KeyedLimiter<_>| [BOB, DAVE, ALICE].map(|key| users.check(key).unwrap());
        race(&users, |users| users.check(BOB).unwrap(), merge_and_split);
        [BOB, DAVE, ALICE].map(|key| users.peek(key).remaining())
    });
}
