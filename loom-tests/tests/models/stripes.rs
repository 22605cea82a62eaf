//! Tokens that are kept for one thread still belong to every thread, and to no later quota.

use tickgate_loom::{Limiter, ManualClock, Quota};

use crate::harness::{ONE_WINNER, SECOND, explore, explore_in_order, explore_large, race};

const FOUR: Quota = Quota::per_hour(4);

/// A check on a bucket of four that has three or more takes one extra, for its thread's stripe.
fn striped() -> Limiter {
    Limiter::builder(FOUR).striped(true).clock(ManualClock::new()).build()
}

fn check(cost: u64) -> impl FnOnce(Limiter) -> bool {
    move |limiter| limiter.check_n(cost).is_ok()
}

#[test]
fn a_batch_that_is_being_taken_refuses_nobody() {
    explore([((true, true), false)], || {
        let limiter = striped();
        (race(&limiter, check(1), check(3)), limiter.check().is_ok())
    });
}

#[test]
fn a_token_that_is_called_back_is_spent_once() {
    explore(ONE_WINNER, || {
        let limiter = striped();
        limiter.check().unwrap();
        race(&limiter, check(1), check(3))
    });
}

#[test]
fn a_burst_admits_exactly_its_size_whichever_threads_ask() {
    explore_large([(true, 3), (false, 4)], || {
        let admitted = |limiter: Limiter| (0..5).filter(|_| limiter.check().is_ok()).count();
        race(&striped(), check(1), admitted)
    });
}

#[test]
fn a_peek_counts_the_tokens_of_a_batch_that_is_being_taken() {
    explore([3, 4], || race(&striped(), check(1), |limiter| limiter.peek().remaining()).1);
}

#[test]
fn a_new_quota_calls_the_tokens_back() {
    // A token that stayed in its stripe would be admitted under a burst of one.
    for (burst, left) in [(1, 0), (2, 1), (8, 7)] {
        explore_in_order([(true, left)], move || {
            let limiter = striped();
            let change = move |limiter: Limiter| limiter.set_quota(FOUR.with_burst(burst));
            let (admitted, ()) = race(&limiter, check(1), change);
            (admitted, (0..burst).filter(|_| limiter.check().is_ok()).count())
        });
    }
}

#[test]
fn a_block_calls_the_tokens_back() {
    explore_large([(true, false), (false, false)], || {
        let limiter = striped();
        let (admitted, _) = race(&limiter, check(1), |limiter| limiter.block_for(SECOND));
        (admitted, limiter.check().is_ok())
    });
}
