//! A change of quota while checks go on: no amnesty, no trap and no torn rule.

use tickgate_loom::{KeyedLimiter, Limiter, ManualClock, Quota, SlidingWindow};

use crate::harness::{
    ALICE, BOB, CAROL, SECOND, after, direct, explore_in_order, explore_large, keyed, race,
};

// Each counts in units of its own size, so a word that is read under the wrong rule shows.
const FIRST: Quota = Quota::per_minute(2);
const NEXT: Quota = Quota::per_hour(3);
const LAST: Quota = Quota::per_day(4);

/// The limit that the check met, and what it left.
fn check(limiter: Limiter) -> Option<(u64, u64)> {
    limiter.check().ok().map(|allowed| (allowed.limit(), allowed.remaining()))
}

fn one_spent(clock: &ManualClock) -> Limiter {
    let limiter = direct(FIRST, clock);
    limiter.check().unwrap();
    limiter
}

#[test]
fn a_new_quota_loses_no_charge() {
    explore_in_order([(Some((2, 0)), 1), (Some((3, 1)), 1)], || {
        let clock = ManualClock::new();
        let limiter = one_spent(&clock);
        let (seen, ()) =
            race(&limiter, after(&clock, SECOND, check), |limiter| limiter.set_quota(NEXT));
        (seen, limiter.peek().remaining())
    });
}

#[test]
fn a_new_algorithm_loses_no_charge() {
    explore_large([(Some((2, 0)), 1), (Some((3, 1)), 1)], || {
        let limiter = one_spent(&ManualClock::new());
        let change = |limiter: Limiter| limiter.reconfigure(SlidingWindow::new(NEXT)).unwrap();
        (race(&limiter, check, change).0, limiter.peek().remaining())
    });
}

#[test]
fn two_new_quotas_lose_no_charge() {
    explore_in_order([(2, 0), (3, 1), (4, 2)].map(|seen| (Some(seen), 2)), || {
        let limiter = one_spent(&ManualClock::new());
        let change_twice = |limiter: Limiter| [NEXT, LAST].map(|quota| limiter.set_quota(quota));
        (race(&limiter, check, change_twice).0, limiter.peek().remaining())
    });
}

#[test]
fn a_lost_cas_is_not_retried_on_the_word_of_a_later_quota() {
    // Such a word reads as a random number. Only late in life is the supply likely to cover one.
    for years in [7, 9, 11] {
        explore_in_order([(2, 0), (3, 1), (4, 2)].map(|seen| (Some(seen), 2)), move || {
            let clock = ManualClock::new();
            let limiter = direct(FIRST, &clock);
            clock.advance(SECOND * 86_400 * 365 * years);
            limiter.check().unwrap();
            let change_twice =
                |limiter: Limiter| [NEXT, LAST].map(|quota| limiter.set_quota(quota));
            // A plain check leaves its quick path when it loses, and `hold` tries again.
            let hold = |limiter: Limiter| {
                let allowed = limiter.hold(1).ok()?.allowed();
                Some((allowed.limit(), allowed.remaining()))
            };
            (race(&limiter, hold, change_twice).0, limiter.peek().remaining())
        });
    }
}

#[test]
fn racing_setters_leave_one_whole_quota() {
    explore_large([(NEXT.burst(), Some((3, 1))), (LAST.burst(), Some((4, 2)))], || {
        let limiter = one_spent(&ManualClock::new());
        race(&limiter, |limiter| limiter.set_quota(NEXT), |limiter| limiter.set_quota(LAST));
        (limiter.quota().burst(), check(limiter))
    });
}

#[test]
fn a_rule_that_is_overwritten_as_it_is_read_is_not_used() {
    // No CAS follows a refusal, so only the version can tell that its rule was torn.
    explore_large([(2, 1), (3, 2)], || {
        let refuse = |limiter: Limiter| limiter.check_n(9).unwrap_err();
        let limiter = one_spent(&ManualClock::new());
        let (denied, ()) = race(&limiter, refuse, |limiter| limiter.set_quota(NEXT));
        (denied.limit(), denied.remaining())
    });
}

#[test]
fn a_stalled_setter_leaves_no_debt() {
    explore_in_order([(true, SECOND)], || {
        let clock = ManualClock::new();
        let limiter = direct(Quota::per_second(1_000_000_000), &clock);
        let (seen, ()) = race(&limiter, after(&clock, SECOND / 1000, check), |limiter| {
            limiter.set_quota(Quota::per_second(1));
        });
        (seen.is_some(), limiter.peek().reset_after())
    });
}

/// What Bob has left. A word that the racing change missed is two rules old after one more.
fn remaining_after_one_more_change(users: &KeyedLimiter<[u64; 1]>) -> u64 {
    users.set_quota(LAST);
    users.peek(BOB).remaining()
}

#[test]
fn a_new_quota_reaches_a_tracked_key() {
    explore_large([(2, 2), (3, 2)], || {
        let users = keyed(FIRST, &ManualClock::new()).build();
        users.check(BOB).unwrap();
        let (allowed, ()) =
            race(&users, |users| users.check(BOB).unwrap(), |users| users.set_quota(NEXT));
        (allowed.limit(), remaining_after_one_more_change(&users))
    });
}

#[test]
fn a_new_quota_reaches_a_key_that_is_being_added() {
    explore_in_order([(2, 3), (3, 3)], || {
        let users = keyed(FIRST, &ManualClock::new()).build();
        let (allowed, ()) =
            race(&users, |users| users.check(BOB).unwrap(), |users| users.set_quota(NEXT));
        (allowed.limit(), remaining_after_one_more_change(&users))
    });
}

#[test]
fn a_new_quota_reaches_a_key_that_is_being_moved() {
    explore_in_order([(2, 3), (3, 3)], || {
        let users = keyed(FIRST, &ManualClock::new()).build();
        users.check(ALICE).unwrap();
        users.check(BOB).unwrap();
        let (allowed, ()) =
            race(&users, |users| users.check(CAROL).unwrap(), |users| users.set_quota(NEXT));
        (allowed.limit(), remaining_after_one_more_change(&users))
    });
}
