//! `WarmUp` against the waits that Guava 31.1 gives, and against its formula in floating point.

use std::time::Duration;

use proptest::prelude::*;
use tickgate::{Quota, WarmUp};

use crate::support::*;

/// Each run is an idle time in milliseconds, and then the waits in microseconds.
fn assert_waits(rate: u32, cold_factor: f64, runs: &[(u64, [u64; 8])]) {
    let warm_up = WarmUp::new(Quota::per_second(rate), secs(4)).cold_factor(cold_factor);
    for (limiter, clock) in Subject::all(warm_up) {
        for &(idle, waits) in runs {
            clock.advance(ms(idle));
            for expected in waits.map(Duration::from_micros) {
                let wait = limiter.reserve(1, FOREVER).unwrap().delay();
                assert!(wait.abs_diff(expected) <= ms(1), "{wait:?}, not {expected:?}");
                clock.advance(wait);
            }
        }
    }
}

fn steady(interval: u64) -> [u64; 8] {
    std::array::from_fn(|nth| if nth == 0 { 0 } else { interval })
}

#[test]
fn two_a_second_with_cold_factor_3() {
    let cold = [0, 1_375_000, 1_125_000, 875_000, 625_000, 500_000, 500_000, 500_000];
    assert_waits(2, 3.0, &[(0, cold), (4_500, cold), (2_500, steady(500_000))]);
}

#[test]
fn five_a_second_with_cold_factor_10() {
    let cold = [0, 1_752_500, 1_257_500, 762_500, 300_227, 200_000, 200_000, 200_000];
    assert_waits(5, 10.0, &[(0, cold), (4_200, cold), (1_200, steady(200_000))]);
}

#[test]
fn five_a_second_with_cold_factor_1() {
    assert_waits(5, 1.0, &[(0, steady(200_000)), (340, steady(200_000))]);
}

#[test]
fn a_caller_that_never_waits_still_warms_it_up() {
    for (limiter, clock) in Subject::all(WarmUp::new(quota("10/s"), ms(500))) {
        let tick = || {
            clock.advance(ms(120));
            limiter.check()
        };
        assert!(passes(20, tick) < 20);
        assert_eq!(passes(500, tick), 500);
    }
}

#[test]
fn a_gap_cools_it_only_from_one_cold_interval_on() {
    for (gap, price) in [(1_499, 500), (1_500, 1_125)] {
        let (limiter, clock) = direct(WarmUp::new(quota("2/s"), secs(4)));
        limiter.charge(4);
        clock.advance(limiter.peek().reset_after() + ms(gap));
        let wait = limiter.check().unwrap().reset_after();
        assert!(wait.abs_diff(ms(price)) <= ms(1), "{wait:?} after {gap} ms");
    }
}

#[test]
fn its_budget_is_one_request() {
    for (limiter, _) in Subject::all(WarmUp::new(quota("10/s"), secs(1))) {
        assert_eq!((limiter.peek().limit(), limiter.peek().remaining()), (1, 1));
        assert_eq!(limiter.check().unwrap().remaining(), 0);
    }
}

#[test]
fn no_warm_up_is_a_plain_limit() {
    for (limiter, clock) in Subject::all(WarmUp::new(quota("10/s"), Duration::ZERO)) {
        clock.advance(HOUR);
        let tick = || {
            clock.advance(ms(10));
            limiter.check()
        };
        assert_eq!(passes(1_000, tick), 100);
    }
}

#[test]
fn high_rates_reach_full_speed_in_the_period_too() {
    for rate in [1_000, 1_000_000, 50_000_000] {
        let (limiter, _) = direct(WarmUp::new(Quota::per_second(rate), secs(10)));
        // The ramp is five seconds' worth of tokens, at twice the plain price on average.
        let delay = |_| limiter.reserve(u64::from(rate) / 1_000, FOREVER).unwrap().delay();
        let delays: Vec<_> = (0..=6_000).map(delay).collect();
        assert!(delays[5_000].abs_diff(secs(10)) < ms(500), "{rate}: {:?}", delays[5_000]);
        assert!((delays[6_000] - delays[5_000]).abs_diff(secs(1)) < ms(20), "{rate}");
    }
}

#[test]
fn single_requests_at_the_highest_rate_start_at_a_third_of_it() {
    let (limiter, _) = direct(WarmUp::new(quota("50_000_000/s"), secs(1)));
    (0..5_000).for_each(|_| _ = limiter.reserve(1, FOREVER).unwrap());
    let wait = limiter.peek().reset_after();
    assert!(wait.abs_diff(ns(300_000)) < ns(10_000), "{wait:?}");
}

#[test]
fn many_short_gaps_cool_it_at_a_high_rate() {
    let (limiter, clock) = direct(WarmUp::new(quota("1_000_000/s"), secs(1)));
    limiter.charge(1_000_000);
    clock.advance(limiter.peek().reset_after());
    for _ in 0..24_000 {
        clock.advance(ns(50_000));
        limiter.check().unwrap();
    }
    limiter.charge(1_000);
    let wait = limiter.peek().reset_after();
    assert!(wait.abs_diff(ms(3)) < ns(100_000), "{wait:?}");
}

#[test]
fn a_new_quota_leaves_a_cold_limiter_cold() {
    let (limiter, _) = direct(WarmUp::new(quota("10/s"), secs(4)));
    limiter.set_quota(quota("2/s"));
    assert!(limiter.check().unwrap().reset_after().abs_diff(ms(1_375)) <= ms(1));
}

#[test]
fn a_new_quota_keeps_the_tokens_that_are_owed() {
    for (limiter, _) in Subject::all(WarmUp::new(quota("10/s"), Duration::ZERO)) {
        limiter.check_n(5).unwrap();
        limiter.reconfigure(quota("20/s")).unwrap();
        assert_eq!(limiter.peek().reset_after(), ms(250));
    }
}

#[test]
fn a_new_quota_keeps_the_warmth() {
    let (limiter, clock) = direct(WarmUp::new(quota("10/s"), secs(1)));
    (0..30).for_each(|_| clock.advance(limiter.reserve(1, FOREVER).unwrap().delay()));
    limiter.set_quota(quota("20/s"));
    clock.advance(limiter.reserve(1, FOREVER).unwrap().delay());
    assert_eq!(limiter.peek().reset_after(), ms(50));
}

/// Guava's stored permits, in seconds. Unlike there, a gap shorter than one cold interval does not cool.
struct Model {
    interval: f64,
    period: f64,
    cold_factor: f64,
    stored: f64,
    free_at: f64,
}

impl Model {
    fn threshold(&self) -> f64 {
        self.period / self.interval / 2.0
    }

    fn most(&self) -> f64 {
        self.threshold() + 2.0 * self.period / (self.interval * (1.0 + self.cold_factor))
    }

    /// What the permits from the threshold up to `stored` cost on top of the plain price.
    fn surcharge(&self, stored: f64) -> f64 {
        let slope = self.interval * (self.cold_factor - 1.0) / (self.most() - self.threshold());
        slope * (stored - self.threshold()).max(0.0).powi(2) / 2.0
    }

    fn spend(&mut self, now: f64, cost: f64) {
        let gap = now - self.free_at;
        if gap >= (self.interval * self.cold_factor).min(self.period) {
            self.stored = (self.stored + gap * self.most() / self.period).min(self.most());
        }
        let left = (self.stored - cost).max(0.0);
        let price = cost * self.interval + self.surcharge(self.stored) - self.surcharge(left);
        (self.stored, self.free_at) = (left, self.free_at.max(now) + price);
    }
}

#[test]
fn every_verb_matches_the_formula_to_a_millisecond() {
    let steps = prop::collection::vec((0..10u8, 1..=5u64, 0..3_000u64), 1..30);
    for_all(100, (5..50u32, 1..5u64, 1.0..6.0f64, steps), |(rate, period, cold_factor, steps)| {
        let warm_up = WarmUp::new(Quota::per_second(rate), secs(period)).cold_factor(cold_factor);
        for (limiter, clock) in Subject::all(warm_up) {
            let (interval, period) = (1.0 / f64::from(rate), period as f64);
            let mut model = Model { interval, period, cold_factor, stored: 0.0, free_at: 0.0 };
            model.stored = model.most();
            let mut now = 0.0;
            for &(verb, cost, pause) in &steps {
                let tokens = cost as f64;
                match verb {
                    0 | 1 => now += ms(pause).as_secs_f64(),
                    2 if model.free_at > now + 0.001 => assert!(limiter.check_n(cost).is_err()),
                    2 | 3 => {
                        limiter.charge(cost);
                        model.spend(now, tokens);
                    }
                    4 => {
                        limiter.refund(cost);
                        model.free_at -= (model.free_at - now).clamp(0.0, tokens * interval);
                    }
                    5 => {
                        limiter.reset();
                        (model.stored, model.free_at) = (model.most(), now);
                    }
                    _ => {
                        _ = limiter.reserve(cost, FOREVER).unwrap();
                        model.spend(now, tokens);
                    }
                }
                clock.set(Duration::from_secs_f64(now));
                let (wait, expected) = (limiter.peek().reset_after(), model.free_at - now);
                let error = wait.as_secs_f64() - expected.max(0.0);
                assert!(error.abs() <= 0.001, "{wait:?}, not {expected}");
            }
        }
    });
}
