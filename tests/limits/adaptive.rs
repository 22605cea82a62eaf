//! Adaptive concurrency through its API. examples/adaptive/ tests it against a simulated backend.

use std::time::Duration;

use tickgate::{Concurrency, KeyedLimiter, Limiter, ManualClock, check_all};

use crate::support::*;

/// Fills the limit `rounds` times, or with `most` permits. `latency` is given how many were taken,
/// and `fails` each one's number. Returns the limit that this leaves.
fn work(
    (limiter, clock): &(Limiter, ManualClock),
    (rounds, most): (u64, usize),
    latency: impl Fn(u64) -> Duration,
    fails: impl Fn(usize) -> bool,
) -> u64 {
    for _ in 0..rounds {
        let held = std::iter::from_fn(|| check_all([limiter.ask(1)]).ok()).take(most);
        let mut held: Vec<_> = held.collect();
        clock.advance(latency(held.len() as u64));
        let failing = held.iter_mut().enumerate().filter(|(nth, _)| fails(*nth));
        failing.for_each(|(_, admitted)| admitted.fail());
    }
    limiter.peek().limit()
}

const FLAT_OUT: (u64, usize) = (300, usize::MAX);

#[test]
fn it_stays_within_its_bounds() {
    let backend = direct(Concurrency::adaptive(5, 200));
    assert_eq!(work(&backend, FLAT_OUT, |_| ms(100), |_| false), 200);
    // A backend with one worker. The minimum stands for its capacity.
    assert!((5..=8).contains(&work(&backend, FLAT_OUT, |taken| ms(100 * taken), |_| false)));
    assert_eq!(work(&backend, FLAT_OUT, |_| ms(100), |_| true), 5);
}

#[test]
fn light_traffic_leaves_the_limit_alone() {
    let backend = direct(Concurrency::adaptive(1, 1_000));
    for latency in [10, 500, 1] {
        assert_eq!(work(&backend, (300, 5), |_| ms(latency), |_| false), 20);
    }
}

#[test]
fn failures_alone_find_a_backend_that_sheds_its_overload() {
    let backend = direct(Concurrency::adaptive(1, 1_000));
    let limit = work(&backend, FLAT_OUT, |_| ms(100), |nth| nth >= 60);
    assert!((55..=80).contains(&limit), "{limit}");

    let flaky = direct(Concurrency::adaptive(1, 100));
    assert_eq!(work(&flaky, FLAT_OUT, |_| ms(100), |nth| nth % 25 == 24), 100);
}

#[test]
fn a_new_setting_keeps_what_was_learnt_and_a_fixed_one_ends_it() {
    let backend = direct(Concurrency::new(50));
    let limiter = &backend.0;
    assert_eq!(work(&backend, FLAT_OUT, |_| ms(100), |_| true), 50);
    limiter.reconfigure(Concurrency::adaptive(10, 70)).unwrap();
    assert_eq!(work(&backend, FLAT_OUT, |_| ms(100), |_| false), 70);
    limiter.reconfigure(Concurrency::adaptive(10, 500)).unwrap();
    limiter.set_quota(limiter.quota());
    assert_eq!(limiter.peek().limit(), 70);
    for (text, limit) in [("4/s", 4), ("0/s", 0), ("90/s", 10)] {
        limiter.set_quota(quota(text));
        assert_eq!(limiter.peek().limit(), limit);
    }
    assert_eq!(work(&backend, FLAT_OUT, |_| ms(100), |_| false), 90);
    limiter.reconfigure(Concurrency::new(500)).unwrap();
    assert_eq!(work(&backend, (30, 500), |_| ms(100), |_| true), 500);
}

#[test]
fn where_it_cannot_work_is_an_error() {
    for (min, max) in [(0, 5), (6, 5)] {
        let error = Limiter::builder(Concurrency::adaptive(min, max)).try_build().unwrap_err();
        assert!(error.to_string().contains("1 <= min <= max"));
    }
    let (adaptive, users) = (Concurrency::adaptive(1, 5), keyed::<u64>(Concurrency::new(5)).0);
    let errors = [
        KeyedLimiter::<u64>::builder(adaptive).try_build().map(drop),
        users.reconfigure(adaptive),
        users.set_tier("pro", adaptive),
        users.set_override(1, adaptive),
    ];
    assert!(errors.map(Result::unwrap_err).iter().all(|e| e.to_string().contains("each key")));
}

/// The mean latency, over the unloaded one, in the last of three minutes of overload. The backend
/// shares 4 processors among all its requests, and one in 20 of those takes half of its time.
fn slowdown_with_rare_slow_requests(seed: u64) -> f64 {
    let (limiter, clock) = direct(Concurrency::adaptive(1, 1_000));
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut running, mut latency, mut work) = (Vec::new(), 0.0, 0.0);
    for tick in 0..18_000 {
        clock.advance(ms(10));
        if let Some(permit) = (random.f64() < 0.3).then(|| limiter.try_permit(1).ok()).flatten() {
            let ticks = if random.f64() < 0.05 { 420.0 } else { 20.0 };
            running.push((ticks, ticks, tick, permit));
        }
        let share = (4.0 / running.len() as f64).min(1.0);
        running.retain_mut(|(left, ticks, started, _)| {
            *left -= share;
            if *left <= 0.0 && tick >= 12_000 {
                (latency, work) = (latency + f64::from(tick - *started), work + *ticks);
            }
            *left > 0.0
        });
    }
    latency / work
}

#[test]
fn rare_slow_requests_seldom_make_the_limit_run_away() {
    let slowdowns: Vec<_> = (0..40).map(slowdown_with_rare_slow_requests).collect();
    let runaways = slowdowns.iter().filter(|&&slowdown| slowdown > 5.0).count();
    assert!(runaways <= 6, "{slowdowns:.1?}");
}
