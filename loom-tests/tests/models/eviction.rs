//! Keys that are forgotten, and slots that change hands, while their owners are checked.

use std::time::Duration;

use tickgate_loom::{Algorithm, KeyedLimiter, ManualClock, Quota, SlidingLog, WhenFull};

use crate::harness::{
    ALICE, BOB, CAROL, DAVE, ONE_WINNER, SECOND, after, check, explore, explore_in_order,
    explore_large, key, keyed, race,
};

const ONE: Quota = Quota::per_second(1);
const TWO: Quota = Quota::per_second(2);

#[test]
fn a_sweep_loses_no_charge() {
    explore_large([((true, true), 0, 2)], || {
        let clock = ManualClock::new();
        let users = keyed(ONE, &clock).build();
        users.check(ALICE).unwrap();
        users.check(BOB).unwrap();
        clock.advance(SECOND);
        let admitted = race(&users, check(BOB), after(&clock, SECOND / 2, check(CAROL)));
        (admitted, users.peek(BOB).remaining(), users.len())
    });
}

/// There is room for one key, and whichever is admitted is then out of budget.
fn idle_key_or_newcomer_has_the_slot(algorithm: Algorithm) {
    explore(ONE_WINNER, move || {
        let clock = ManualClock::new();
        let users = keyed(algorithm, &clock).max_keys(1).when_full(WhenFull::Refuse).build();
        users.check(ALICE).unwrap();
        race(&users, check(ALICE), after(&clock, SECOND, check(BOB)))
    });
}

#[test]
fn a_key_that_spends_as_it_is_evicted_keeps_its_slot() {
    idle_key_or_newcomer_has_the_slot(ONE.into());
}

#[test]
fn a_key_that_spends_as_it_is_evicted_keeps_its_log() {
    idle_key_or_newcomer_has_the_slot(SlidingLog::new(ONE).into());
}

#[test]
fn a_sweep_from_another_shard_loses_no_charge() {
    explore(ONE_WINNER, || {
        let clock = ManualClock::new();
        let users = keyed(ONE, &clock).max_keys(3).preallocate(3);
        let users = users.when_full(WhenFull::Refuse).build();
        users.check(BOB).unwrap();
        clock.advance(SECOND);
        users.check(ALICE).unwrap();
        users.check(DAVE).unwrap();
        race(&users, check(BOB), check(CAROL))
    });
}

/// The newcomer takes the owner's slot, and leaves in it the very value that the owner had.
fn reused_slot_charges_no_stranger<const N: usize>(algorithm: Algorithm) {
    // The owner is charged and then evicted, or each in turn evicts the other.
    explore([((true, true), [2, 1], 1), ((true, true), [1, 2], 2)], move || {
        let users = keyed::<N>(algorithm, &ManualClock::new()).max_keys(1).build();
        let keys @ [owner, newcomer] = [0, 1].map(key::<N>);
        users.check(owner).unwrap();
        let admitted = race(&users, check(owner), check(newcomer));
        (admitted, keys.map(|key| users.peek(key).remaining()), users.forced_evictions())
    });
}

#[test]
fn a_reused_slot_charges_no_stranger() {
    reused_slot_charges_no_stranger::<1>(TWO.into());
}

#[test]
fn a_reused_wide_slot_charges_no_stranger() {
    reused_slot_charges_no_stranger::<2>(TWO.into());
}

#[test]
fn a_reused_log_charges_no_stranger() {
    reused_slot_charges_no_stranger::<1>(SlidingLog::new(TWO).into());
}

#[test]
fn a_key_that_returns_to_its_slot_is_not_refused_on_a_strangers_word() {
    explore_large([true], || {
        let users = keyed(Quota::per_second(4), &ManualClock::new()).max_keys(1).build();
        users.check(ALICE).unwrap();
        let leave_and_return = |users: KeyedLimiter<_>| {
            users.check(BOB).unwrap();
            users.check(ALICE).unwrap();
        };
        race(&users, check(ALICE), leave_and_return).0
    });
}

#[test]
fn a_forgotten_key_gets_no_burst_from_a_clock_that_steps_back() {
    // The newcomer reads the clock before the step and sweeps, or after it and splits.
    explore_large([(false, 1), (false, 3)], || {
        let clock = ManualClock::new();
        let users = keyed(ONE, &clock).build();
        users.check(ALICE).unwrap();
        users.check(BOB).unwrap();
        clock.advance(SECOND);
        let step_back = move |users| {
            clock.set(Duration::ZERO);
            check(BOB)(users)
        };
        (race(&users, step_back, check(CAROL)).0, users.len())
    });
}

#[test]
fn a_refund_to_a_key_that_is_being_evicted_credits_no_stranger() {
    explore([1], || {
        let users = keyed(TWO, &ManualClock::new()).max_keys(1).build();
        users.check(ALICE).unwrap();
        race(&users, |users| users.refund(ALICE, 1), check(BOB));
        users.peek(BOB).remaining()
    });
}

#[test]
fn a_spent_key_does_not_look_idle_while_the_quota_changes() {
    explore_in_order([(false, 0)], || {
        let users = keyed(Quota::per_hour(2), &ManualClock::new());
        let users = users.max_keys(1).when_full(WhenFull::Refuse).build();
        users.check_n(ALICE, 2).unwrap();
        let (admitted, ()) = race(&users, check(BOB), |users| users.set_quota(TWO));
        (admitted, users.peek(ALICE).remaining())
    });
}
