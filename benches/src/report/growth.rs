//! What a table costs to hold, and its worst pause on the way up.

use std::hash::Hash;
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use governor::RateLimiter;
use tickgate::{Key, KeyedLimiter, ManualClock, Quota};
use tickgate_benches::table;
use tickgate_benches::work::keys::{MILLION, number};
use tickgate_benches::work::peers::{GOVERNOR, GOVERNOR_AHASH, Limit, TICKGATE};
use tickgate_benches::work::sizes::SIZES;

const RUNS: usize = 3;

/// The rise in resident memory, which has the allocator's overhead in it.
pub fn memory() -> String {
    fn row<K: Key + Clone + Eq + Hash>(name: &str, key: impl Fn(usize) -> K) -> Vec<String> {
        let (ours, governor) = (Limit::DEEP.keyed::<K>(), Limit::DEEP.governor_ahash());
        let per_key = [
            resident_per_key(|nth| ours.check(key(nth)).is_ok()),
            resident_per_key(|nth| governor.check_key(&key(nth)).is_ok()),
        ];
        let growing = Limit::DEEP.keyed::<K>();
        let log_of_bytes_per_key = |&(size, _): &(usize, &str)| {
            assert!((growing.len()..size).all(|nth| growing.check(key(nth)).is_ok()));
            (growing.bytes() as f64 / size as f64).ln()
        };
        let mean = (SIZES.iter().map(log_of_bytes_per_key).sum::<f64>() / SIZES.len() as f64).exp();
        // Or the next row would find this memory already resident.
        mem::forget((ours, governor, growing));
        [name.to_owned()].into_iter().chain(per_key).chain([format!("{mean:.1}")]).collect()
    }
    let header =
        ["Bytes a key", "At a million", GOVERNOR_AHASH, "Mean over sizes"].map(String::from);
    let rows = [
        row("`u64`", number),
        row("IPv4, as `IpAddr`", |nth| IpAddr::from((nth as u32).to_be_bytes())),
        row("Strings of 30 bytes", |nth| format!("{nth:030}")),
    ];
    format!("{}\n{}\n", table::markdown(&header, 1, &rows), after_a_flood())
}

fn after_a_flood() -> String {
    let clock = ManualClock::new();
    let users = KeyedLimiter::<u64>::builder(Quota::per_hour(100)).clock(clock.clone()).build();
    let before = resident();
    assert!((0..MILLION).all(|nth| users.check(number(nth)).is_ok()));
    let flooded = resident() - before;
    for minute in 0..2 * 24 * 60 {
        clock.advance(Duration::from_secs(60));
        assert!(users.check(number(minute % 100)).is_ok());
    }
    let percent = 100.0 * (resident() - before) / flooded;
    format!(
        "Two days after a flood of a million keys, at one check a minute, {percent:.0}% of its memory is still resident."
    )
}

fn resident() -> f64 {
    memory_stats::memory_stats().expect("a known OS").physical_mem as f64
}

fn resident_per_key(check: impl Fn(usize) -> bool) -> String {
    let before = resident();
    assert!((0..MILLION).all(check));
    format!("{:.1}", (resident() - before) / MILLION as f64)
}

/// The machine's own pauses are in these too, so each is the least of a few runs.
pub fn slowest_check() -> String {
    fn row<L>(name: &str, new: impl Fn() -> L, check: impl Fn(&L, u64) -> bool) -> Vec<String> {
        let timed = |limiter: &L, nth| {
            let start = Instant::now();
            assert!(check(limiter, number(nth)));
            start.elapsed()
        };
        let run = |_| {
            let limiter = new();
            (0..10 * MILLION).map(|nth| timed(&limiter, nth)).fold(Duration::ZERO, Duration::max)
        };
        let slowest = (0..RUNS).map(run).min().unwrap_or_default();
        vec![name.to_owned(), format!("{:.2} ms", slowest.as_secs_f64() * 1e3)]
    }
    let limit = Limit::DEEP;
    let rows = [
        row(TICKGATE, || limit.keyed::<u64>(), |limiter, key| limiter.check(key).is_ok()),
        row(
            GOVERNOR,
            || RateLimiter::keyed(limit.governor()),
            |limiter, key| limiter.check_key(&key).is_ok(),
        ),
        row(
            GOVERNOR_AHASH,
            || limit.governor_ahash(),
            |limiter, key| limiter.check_key(&key).is_ok(),
        ),
        row("the timer alone", || (), |(), _| true),
    ];
    table::markdown(
        &["Growing to 10 million keys", "The slowest check"].map(String::from),
        1,
        &rows,
    )
}
