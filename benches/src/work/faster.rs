//! The opt-in paths past the floor: stripes, leases, batches and the cached clock.

use std::time::Duration;

use governor::RateLimiter;
use governor::clock::QuantaUpkeepClock;
use tickgate::{Clock, Limiter};

use super::alone_and_together;
use super::direct::warmed;
use super::keys::{MILLION, number};
use super::peers::{GOVERNOR, GOVERNOR_AHASH, Limit, TICKGATE};
use crate::harness::{Contender, Expect, Work, below};

const SECTION: &str = "Faster paths";
const LEASE: u64 = 256;
const BATCH: usize = 32;

pub fn works() -> Vec<Work> {
    let striped =
        alone_and_together(|| Work::new(SECTION, "Striped", striped)).map(Work::with_latency);
    let lease = alone_and_together(|| Work::new(SECTION, format!("A lease of {LEASE}"), lease));
    let batches = [("1,000", 1_000), ("1 million", MILLION)].map(|(name, keys)| {
        Work::new(
            SECTION,
            format!("A batch of {BATCH} among {name} keys, for each key"),
            move || batch(keys),
        )
        .per_call(BATCH)
    });
    let cached = [("admit", Limit::OPEN, Expect::Admit), ("refuse", Limit::SHUT, Expect::Refuse)]
        .map(|(name, limit, expect)| {
            Work::new(SECTION, format!("Cached clock, {name}"), move || cached(limit, expect))
        });
    striped.chain(lease).chain(batches).chain(cached).collect()
}

fn governor(limit: Limit, expect: Expect) -> Contender {
    warmed(GOVERNOR, expect, RateLimiter::direct(limit.governor()), |limiter| {
        limiter.check().is_ok()
    })
}

fn striped() -> Vec<Contender> {
    let limiter = Limiter::builder(Limit::OPEN.quota()).striped(true).build();
    let ours = warmed(TICKGATE, Expect::Admit, limiter, |limiter| limiter.check().is_ok());
    vec![ours, governor(Limit::OPEN, Expect::Admit)]
}

fn lease() -> Vec<Contender> {
    let limiter = Limiter::new(
        tickgate::Quota::new(12_000_000_000, Duration::from_secs(1)).expect("in range"),
    );
    let ours = Contender::per_thread(TICKGATE, Expect::Admit, limiter, |limiter, run| {
        let mut lease = limiter.lease(LEASE);
        run.measure(|_| lease.check().is_ok());
    });
    vec![ours, governor(Limit::OPEN, Expect::Admit)]
}

fn batch(keys: usize) -> Vec<Contender> {
    let picked = move |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        std::array::from_fn::<_, BATCH, _>(|_| number(below(keys, rng.u64(..))))
    };
    let (ours, governor) = (Limit::DEEP.keyed::<u64>(), Limit::DEEP.governor_ahash());
    assert!(
        (0..keys)
            .map(number)
            .all(|key| ours.check(key).is_ok() && governor.check_key(&key).is_ok())
    );
    vec![
        Contender::new(TICKGATE, Expect::Admit, ours, move |limiter, seed| {
            limiter.check_batch(picked(seed).iter().map(|key| (key, 1)), &mut [false; BATCH])
                == BATCH
        }),
        Contender::new(GOVERNOR_AHASH, Expect::Admit, governor, move |limiter, seed| {
            picked(seed).iter().all(|key| limiter.check_key(key).is_ok())
        }),
    ]
}

fn cached(limit: Limit, expect: Expect) -> Vec<Contender> {
    let upkeep = QuantaUpkeepClock::from_interval(Duration::from_millis(1)).expect("the only one");
    let ours = Limiter::builder(limit.quota()).clock(Clock::cached()).build();
    let theirs = RateLimiter::direct_with_clock(limit.governor(), upkeep);
    vec![
        warmed(TICKGATE, expect, ours, |limiter| limiter.check().is_ok()),
        governor(limit, expect),
        warmed("governor, cached clock", expect, theirs, |limiter| limiter.check().is_ok()),
    ]
}
