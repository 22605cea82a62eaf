//! A quick reading of the clock can be older than the word that was loaded before it. It may admit,
//! but it must not refuse what fits.

use std::time::Duration;

use tickgate_loom::{
    Algorithm, FixedWindow, Limiter, ManualClock, Quota, SlidingWindow, check_all,
};

use crate::harness::{after, direct, explore_large, race};

const NANOSECOND: Duration = Duration::from_nanos(1);

/// Two requests for a burst of two. One reads the clock early, and the other `lag` nanoseconds later.
fn early_reading_refuses_nobody(algorithm: impl Into<Algorithm>, lag: u32) {
    let algorithm = algorithm.into();
    let verbs: [fn(Limiter) -> bool; 3] = [
        |limiter| limiter.check().is_ok(),
        |limiter| limiter.hold(1).is_ok(),
        |limiter| check_all([limiter.ask(1)]).is_ok(),
    ];
    for verb in verbs {
        explore_large([(true, true)], move || {
            let clock = ManualClock::new();
            let limiter = direct(algorithm, &clock);
            // Windows of a second end just after this.
            clock.set(Duration::from_secs(1) - NANOSECOND);
            let late = after(&clock, lag * NANOSECOND, verb);
            let early = move |limiter| {
                clock.read_early();
                verb(limiter)
            };
            race(&limiter, early, late)
        });
    }
}

#[test]
fn a_word_that_looks_in_debt_refuses_nobody() {
    early_reading_refuses_nobody(Quota::per_second(10_000_000).with_burst(2), 1_000);
}

#[test]
fn a_word_that_looks_just_short_refuses_nobody() {
    early_reading_refuses_nobody(Quota::per_hour(2), 100);
}

#[test]
fn a_word_from_the_next_window_refuses_nobody() {
    early_reading_refuses_nobody(FixedWindow::new(Quota::per_second(2)), 100);
    early_reading_refuses_nobody(SlidingWindow::new(Quota::per_second(2)), 100);
}
