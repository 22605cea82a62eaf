//! Keyed limiters. Keys are picked at random, and stay tracked unless a row says otherwise.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use governor::RateLimiter;
use rate_net::Eviction;
use tickgate::KeyedLimiter;

use super::alone_and_together;
use super::keys::{Keys, Listed, MILLION, Numbers, RateNetKey, Zipf};
use super::peers::{GOVERNOR, GOVERNOR_AHASH, Limit, PINGORA, RATE_NET, TICKGATE};
use crate::harness::{Contender, Expect, Run, Work, called};

const SECTION: &str = "Keyed";

pub fn works() -> Vec<Work> {
    fn row<S: Keys>(name: &'static str, limit: Limit, expect: Expect, keys: fn() -> S) -> Work {
        Work::new(SECTION, name, move || contenders(limit, expect, &keys()))
    }
    fn both<S: Keys>(name: &'static str, keys: fn() -> S) -> Vec<Work> {
        alone_and_together(|| row(name, Limit::DEEP, Expect::Admit, keys)).collect()
    }
    let with_latency = |works: Vec<Work>| works.into_iter().map(Work::with_latency).collect();
    let rows = [
        with_latency(both("1,000 `u64` keys", || Numbers(1_000))),
        both("1,000 `IpAddr` keys", || Listed::addresses(1_000)),
        both("1,000 strings of 20 to 40 bytes", || Listed::strings(1_000)),
        vec![
            row("1,000 `u64` keys, refused", Limit::SHUT, Expect::Refuse, || Numbers(1_000)),
            row("1,000 `u64` keys, mixed", Limit::per_second(5_000, 10), Expect::Either, || {
                Numbers(1_000)
            }),
        ],
        with_latency(both("1 million `u64` keys", || Numbers(MILLION))),
        vec![row("1 million `u64` keys, Zipf", Limit::DEEP, Expect::Admit, || Zipf(MILLION))],
        both("10 million `u64` keys", || Numbers(10 * MILLION)),
        alone_and_together(|| row("One hot key", Limit::OPEN, Expect::Admit, || Numbers(1)))
            .collect(),
        vec![
            Work::new(SECTION, "First sight of a key, up to a million", first_sight)
                .of_calls(MILLION as u64),
        ],
        alone_and_together(|| Work::new(SECTION, "A flood of new keys into a full table", flood))
            .collect(),
    ];
    rows.into_iter().flatten().collect()
}

/// A contender that has seen each of `keys` once.
pub fn tracking<S: Keys, L: Sync + 'static>(
    name: &'static str,
    expect: Expect,
    keys: &S,
    limiter: L,
    check: impl Fn(&L, &S::Key) -> bool + Sync + 'static,
) -> Contender {
    let has_run = AtomicU64::new(0);
    let keys = keys.clone();
    let len = keys.count();
    let contender = Contender::per_thread(
        name,
        Expect::Either,
        (limiter, keys),
        move |(limiter, keys), run| {
            // The first run goes through the keys in order. Relaxed: runs do not overlap.
            let mut in_order = (has_run.swap(1, Relaxed) == 0).then_some(0..len);
            let pick = |random| {
                in_order.as_mut().and_then(Iterator::next).unwrap_or_else(|| keys.pick(random))
                    as u64
            };
            run.measure_over(pick, |nth| {
                keys.with(nth as usize, |key| called(&check, limiter, key))
            });
        },
    );
    contender.cycles(1, len as u64);
    contender.expecting(expect)
}

pub fn governors<S: Keys>(limit: Limit, expect: Expect, keys: &S) -> [Contender; 2] {
    [
        tracking(GOVERNOR, expect, keys, RateLimiter::keyed(limit.governor()), |limiter, key| {
            limiter.check_key(key).is_ok()
        }),
        tracking(GOVERNOR_AHASH, expect, keys, limit.governor_ahash(), |limiter, key| {
            limiter.check_key(key).is_ok()
        }),
    ]
}

pub fn ours<S: Keys>(
    name: &'static str,
    expect: Expect,
    keys: &S,
    limiter: KeyedLimiter<S::Key>,
) -> Contender {
    tracking(name, expect, keys, limiter, |limiter, key| limiter.check(key).is_ok())
}

fn contenders<S: Keys>(limit: Limit, expect: Expect, keys: &S) -> Vec<Contender> {
    let mut all = vec![ours(TICKGATE, expect, keys, limit.keyed())];
    all.extend(governors(limit, expect, keys));
    all.push(tracking(RATE_NET, expect, keys, limit.rate_net().build(), |limiter, key| {
        key.check(limiter)
    }));
    all.push(tracking(PINGORA, Expect::Either, keys, limit.pingora(), |(rate, most), key| {
        rate.observe(key, 1) <= *most
    }));
    all
}

/// Each run starts with an empty limiter, so growth is part of the cost.
fn first_sight() -> Vec<Contender> {
    fn fresh<L>(
        name: &'static str,
        new: impl Fn() -> L + Sync + 'static,
        check: impl Fn(&L, u64) -> bool + Sync + 'static,
    ) -> Contender {
        Contender::per_thread(name, Expect::Admit, (), move |(), run: &mut Run<'_>| {
            let limiter = new();
            run.measure(|key| called(&|limiter, &key| check(limiter, key), &limiter, &key));
        })
    }
    let limit = Limit::DEEP;
    vec![
        fresh(TICKGATE, move || limit.keyed::<u64>(), |limiter, key| limiter.check(key).is_ok()),
        fresh(
            GOVERNOR,
            move || RateLimiter::keyed(limit.governor()),
            |limiter, key| limiter.check_key(&key).is_ok(),
        ),
        fresh(
            GOVERNOR_AHASH,
            move || limit.governor_ahash(),
            |limiter, key| limiter.check_key(&key).is_ok(),
        ),
        fresh(RATE_NET, move || limit.rate_net().build(), |limiter, key| key.check(limiter)),
    ]
}

/// governor is left out: it has no bound, so it is never full.
fn flood() -> Vec<Contender> {
    let (limit, full) = (Limit::DEEP, 1 << 20);
    let rate_net = limit.rate_net().eviction(Eviction::capacity(full)).build();
    let all = vec![
        Contender::new(
            TICKGATE,
            Expect::Admit,
            KeyedLimiter::<u64>::new(limit.quota()),
            |limiter, key| {
                called(
                    &|limiter: &KeyedLimiter<u64>, key: &u64| limiter.check(key).is_ok(),
                    limiter,
                    &key,
                )
            },
        ),
        Contender::new(RATE_NET, Expect::Either, rate_net, |limiter, key| key.check(limiter)),
    ];
    for contender in &all {
        contender.cycles(1, full as u64);
    }
    all
}
