//! A batch reads all its words first, so they can go stale before their turn.

use tickgate_loom::{KeyedLimiter, ManualClock, Quota};

use crate::harness::{ALICE, BOB, CAROL, SECOND, after, explore, explore_large, keyed, race};

type Users = KeyedLimiter<[u64; 1]>;

fn check_bob_twice(users: Users) -> [bool; 2] {
    let mut admitted = [false; 2];
    users.check_batch([(BOB, 1), (BOB, 1)], &mut admitted);
    admitted
}

/// Alice and Bob, who each have two tokens left.
fn users(clock: &ManualClock) -> Users {
    let users = keyed(Quota::per_second(3), clock).build();
    users.check(ALICE).unwrap();
    users.check(BOB).unwrap();
    users
}

#[test]
fn a_batch_and_a_check_share_the_burst_exactly() {
    explore([([true, true], false), ([true, false], true)], || {
        race(&users(&ManualClock::new()), check_bob_twice, |users| users.check(BOB).is_ok())
    });
}

#[test]
fn a_batch_follows_a_key_that_moves() {
    explore_large([(1, 1)], || {
        let users = users(&ManualClock::new());
        let batch = |users: Users| users.check_batch([(BOB, 1)], &mut [false]);
        let (admitted, _) = race(&users, batch, |users| users.check(CAROL).unwrap());
        (admitted, users.peek(BOB).remaining())
    });
}

#[test]
fn a_batch_whose_reading_goes_stale_refuses_nobody() {
    explore([([true, true], true)], || {
        let clock = ManualClock::new();
        let check = |users: Users| users.check(BOB).is_ok();
        race(&users(&clock), check_bob_twice, after(&clock, 10 * SECOND, check))
    });
}
