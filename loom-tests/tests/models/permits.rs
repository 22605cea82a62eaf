//! Limits on work in flight: no permit is handed out twice, and none leaks.

use tickgate_loom::{Concurrency, Limiter, ManualClock};

use crate::harness::{ALICE, BOB, CAROL, ONE_WINNER, direct, explore, explore_large, keyed, race};

#[test]
fn the_last_permit_has_one_winner() {
    explore(ONE_WINNER, || {
        let limiter = direct(Concurrency::new(1), &ManualClock::new());
        let take = |limiter: Limiter| limiter.try_permit(1);
        let (left, right) = race(&limiter, take, take);
        (left.is_ok(), right.is_ok())
    });
}

#[test]
fn a_key_that_takes_a_permit_is_not_evicted() {
    explore(ONE_WINNER, || {
        let users = keyed(Concurrency::new(2), &ManualClock::new()).max_keys(1).build();
        drop(users.try_permit(ALICE, 1).unwrap());
        let (alice, bob) =
            race(&users, |users| users.try_permit(ALICE, 1), |users| users.try_permit(BOB, 1));
        (alice.is_ok(), bob.is_ok())
    });
}

#[test]
fn a_permit_comes_back_to_a_key_that_is_being_moved() {
    explore_large([2], || {
        let users = keyed(Concurrency::new(3), &ManualClock::new()).build();
        let _kept = [ALICE, BOB].map(|key| users.try_permit(key, 1).unwrap());
        let permit = users.try_permit(BOB, 1).unwrap();
        _ = race(&users, |_| drop(permit), |users| users.try_permit(CAROL, 1).unwrap());
        users.peek(BOB).remaining()
    });
}

#[test]
fn a_permit_comes_back_while_the_limit_changes() {
    explore([2], || {
        let limiter = direct(Concurrency::new(2), &ManualClock::new());
        let [_kept, permit] = [(); 2].map(|()| limiter.try_permit(1).unwrap());
        race(
            &limiter,
            |_| drop(permit),
            |limiter| limiter.reconfigure(Concurrency::new(3)).unwrap(),
        );
        limiter.peek().remaining()
    });
}
