//! Promise 8: it lasts, and no input makes a check panic. Settings out of range are errors.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use tickgate::{
    Algorithm, Concurrency, KeyedLimiter, LeakyBucket, Limiter, ManualClock, Quota, SlidingWindow,
    TokenBucket, WarmUp, check_all,
};

use crate::support::*;

const EXTREME_QUOTAS: [&str; 12] = [
    "1/366days",
    "1/366days burst 4294967295",
    "1/hour",
    "700/min",
    "1/ns",
    "12/ns",
    "50_000_000/s",
    "2_000_000_000/s",
    "12_500_000_000/s",
    "12_500_000_000/s burst 1",
    "12_500_000_000/s burst 395_280_000_000_000_000",
    "395_280_000_000_000_000/366days",
];

fn can_build(algorithm: &Algorithm) -> bool {
    Limiter::builder(*algorithm).clock(ManualClock::new()).try_build().is_ok()
}

#[test]
fn every_quota_holds_through_ten_years_of_uptime_and_of_idleness() {
    for quota in EXTREME_QUOTAS.map(quota).into_iter().filter(|q| q.burst() == q.count()) {
        let count = quota.count();
        for algorithm in bursting(quota).into_iter().filter(can_build) {
            for years in [&[0, 10][..], &[0, 3, 7, 10]] {
                for (limiter, clock) in Subject::all(algorithm) {
                    for &year in years {
                        clock.set(YEAR * year);
                        assert_eq!(limiter.peek().remaining(), count, "{algorithm:?}");
                        limiter.check_n(count).unwrap();
                        let wait = limiter.check_n(count).unwrap_err().retry_after().unwrap();
                        assert!(wait <= 2 * quota.period(), "{algorithm:?}");
                        clock.advance(wait);
                        assert_eq!(limiter.peek().remaining(), count, "{algorithm:?}");
                    }
                }
            }
        }
    }
}

#[test]
fn the_rate_is_exact_in_the_tenth_year() {
    for quota in EXTREME_QUOTAS.map(quota).into_iter().filter(|q| q.burst() >= q.count()) {
        let (limiter, clock) = direct(quota);
        clock.set(YEAR * 9);
        limiter.check_n(quota.burst()).unwrap();
        clock.advance(quota.period());
        assert_eq!(limiter.peek().remaining(), quota.count(), "{quota}");
    }
}

#[test]
fn time_runs_on_past_the_sixteen_years_that_a_word_holds() {
    for (limiter, clock) in bursting(quota("10/s")).into_iter().flat_map(Subject::all) {
        let admitted = [15, 16, 100, 101].map(|year| {
            clock.set(YEAR * year);
            passes(20, || limiter.check())
        });
        assert_eq!(admitted, [10; 4]);
    }
}

#[test]
fn a_debt_of_a_few_bursts_is_exact_however_large_the_burst() {
    for quota in EXTREME_QUOTAS.map(quota) {
        let (limiter, _) = direct(quota);
        limiter.charge(3 * quota.burst());
        limiter.refund(3 * quota.burst() - 1);
        assert_eq!(limiter.peek().remaining(), quota.burst() - 1, "{quota}");
    }
}

#[test]
fn a_vast_debt_never_wraps_into_credit() {
    let algorithms = EXTREME_QUOTAS.map(quota).into_iter().flat_map(rates).filter(can_build);
    for (limiter, clock) in algorithms.flat_map(Subject::all) {
        for _ in 0..3 {
            clock.advance(YEAR * 3);
            limiter.charge(u64::MAX);
            limiter.charge(u64::MAX);
            assert!(limiter.check().is_err());
            assert!(limiter.check_n(0).is_ok());
        }
        limiter.reset();
        assert!(limiter.check().is_ok());
    }
}

fn hostile_algorithms() -> impl Strategy<Value = Algorithm> {
    let quotas = EXTREME_QUOTAS.into_iter().chain(["0/s", "unlimited"]).map(quota);
    let algorithms = quotas.flat_map(|quota| {
        let odd: [Algorithm; 4] = [
            quota.into(),
            TokenBucket::new(quota).starting_at(0).into(),
            WarmUp::new(quota, secs(366 * 86_400)).cold_factor(1_000.0).into(),
            WarmUp::new(quota, ns(1)).cold_factor(1.0).into(),
        ];
        rates(quota).chain(odd)
    });
    select(algorithms.filter(can_build).collect::<Vec<_>>())
}

#[test]
fn no_input_panics() {
    let edges = [0, 1, 2, u32::MAX.into(), 1 << 62, u64::MAX / 2, u64::MAX - 1, u64::MAX];
    let number = || {
        let of_any_size = (any::<u64>(), 0..64u32).prop_map(|(bits, shift)| bits >> shift);
        prop_oneof![select(edges.to_vec()), of_any_size]
    };
    let algorithms = hostile_algorithms().boxed();
    let steps = prop::collection::vec((0..14u8, number(), number(), algorithms.clone()), 1..40);
    for_all(400, (algorithms, number(), steps), |(algorithm, start, steps)| {
        let clock = ManualClock::new();
        clock.set(ns(start));
        let one = Limiter::builder(algorithm).clock(clock.clone()).build();
        let many = KeyedLimiter::<u64>::builder(algorithm).clock(clock.clone()).max_keys(2).build();
        let subjects = [Subject::Direct(one.clone()), Subject::Narrow(many.clone())];
        let mut slots = Vec::new();
        for (verb, cost, other, setting) in steps {
            let wait = if other == u64::MAX { FOREVER } else { ns(other) };
            for subject in &subjects {
                // Formatting an answer works out all of its figures.
                match verb {
                    0 => clock.set(wait),
                    1 => clock.advance(wait),
                    2 => _ = format!("{:?}", subject.check_n(cost)),
                    3 => _ = format!("{:?}", subject.check_n(subject.peek().limit())),
                    4 => slots.extend(subject.reserve(cost.min(subject.peek().limit()), wait)),
                    5 => {
                        _ = slots.pop().map(|slot| (format!("{:?}", slot.allowed()), slot.cancel()))
                    }
                    6 => _ = subject.charge(cost),
                    7 => subject.refund(cost),
                    8 => subject.reset(),
                    9 => _ = subject.reconfigure(setting),
                    10 => _ = subject.lease(other).check_n(cost),
                    11 if cost % 2 == 0 => _ = many.set_override(42, setting),
                    11 => _ = many.remove_override(42),
                    12 => _ = format!("{:?}", check_all([one.ask(cost), many.ask(other, 1)])),
                    _ => _ = format!("{:?}", one.acquire_blocking_within(cost, Duration::ZERO)),
                }
                let budget = subject.peek();
                assert!(budget.remaining() <= budget.limit(), "{budget:?}");
            }
        }
    });
}

#[test]
fn a_setting_out_of_range_is_an_error_that_names_it() {
    let ten = quota("10/s");
    let cases: [(Algorithm, &str); 8] = [
        (TokenBucket::new(ten).starting_at(11).into(), "at most the burst, 10, found 11"),
        (LeakyBucket::new(ten).at_once(0).into(), "at least 1 go at once"),
        (SlidingWindow::new(quota("12_500_000_000/s")).into(), "sliding window"),
        (WarmUp::new(quota("1_000_000_000/s"), secs(1)).into(), "50 million"),
        (WarmUp::new(ten, FOREVER).into(), "at most 366 days"),
        (WarmUp::new(ten, secs(1)).cold_factor(0.5).into(), "cold factor"),
        (WarmUp::new(ten, secs(1)).cold_factor(1_001.0).into(), "cold factor"),
        (WarmUp::new(ten, secs(1)).cold_factor(f64::NAN).into(), "cold factor"),
    ];
    for (algorithm, cause) in cases {
        let error = Limiter::builder(algorithm).try_build().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let ids = || KeyedLimiter::<u64>::builder(ten);
    assert!(ids().max_keys(0).try_build().unwrap_err().to_string().contains("max_keys"));
    let vast = ids().max_keys(usize::MAX).preallocate(usize::MAX);
    assert!(vast.try_build().unwrap_err().to_string().contains("preallocate"));
}

#[test]
fn a_setting_at_the_end_of_its_range_is_taken() {
    let ten = quota("10/s");
    let cases: [Algorithm; 5] = [
        TokenBucket::new(ten).starting_at(10).into(),
        SlidingWindow::new(quota("2_000_000_000/s")).into(),
        WarmUp::new(quota("50_000_000/s"), secs(1)).into(),
        WarmUp::new(ten, secs(366 * 86_400)).into(),
        WarmUp::new(ten, secs(1)).cold_factor(1_000.0).into(),
    ];
    cases.iter().for_each(|algorithm| assert!(can_build(algorithm), "{algorithm:?}"));
}

#[test]
fn a_change_that_cannot_be_made_changes_nothing() {
    let (limiter, _) = direct(SlidingWindow::new(quota("10/s")));
    limiter.check_n(3).unwrap();
    assert!(limiter.reconfigure(quota("12_500_000_000/s")).is_err());
    assert!(limiter.reconfigure(Concurrency::new(5)).is_err());
    assert_eq!((limiter.quota(), limiter.peek().remaining()), (Quota::per_second(10), 7));
}
