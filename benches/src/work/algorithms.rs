//! Each algorithm beside GCRA, and waiting, permits and layers beside what they stand in for.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use governor::RateLimiter;
use tickgate::{
    Algorithm, Concurrency, FixedWindow, KeyedLimiter, LeakyBucket, Limiter, Quota, SlidingLog,
    SlidingWindow, TokenBucket, WarmUp, check_all,
};
use tokio::sync::Semaphore;

use super::direct::warmed;
use super::keyed::{ours, tracking};
use super::keys::Numbers;
use super::peers::{GOVERNOR, Limit, TICKGATE};
use crate::harness::{Contender, Expect, Work};

const ALGORITHMS: &str = "Algorithms";
const HANDLES: &str = "Waiting, permits and layers";
const GCRA: &str = "our GCRA";
const KEYS: Numbers = Numbers(1_000);

pub fn works() -> Vec<Work> {
    let open = Limit::OPEN.quota();
    let micros =
        |count, micros| Quota::new(count, Duration::from_micros(micros)).expect("in range");
    // It has no burst, so one caller gets a mix of answers. Among 1,000 keys, each is idle long enough
    // to cool fully under the first setting, and not at all under the second.
    let cold = WarmUp::new(Quota::per_second(50_000_000), Duration::from_millis(10));
    let warm =
        WarmUp::new(Quota::per_second(5_000_000), Duration::from_micros(200)).cold_factor(1_000.0);
    let algorithms: [(_, Algorithm, _); 8] = [
        ("`TokenBucket`, stepped", TokenBucket::new(open).stepped().into(), Expect::Admit),
        ("`FixedWindow`", FixedWindow::new(open).into(), Expect::Admit),
        ("`SlidingWindow`", SlidingWindow::new(open).into(), Expect::Admit),
        ("`LeakyBucket`", LeakyBucket::new(open).at_once(1_000_000).into(), Expect::Admit),
        ("`WarmUp` to 50 million a second", cold.into(), Expect::Either),
        ("`WarmUp`, staying warm", warm.into(), Expect::Either),
        (
            "`SlidingLog` of 10",
            SlidingLog::new(Quota::new(10, Duration::from_nanos(100)).expect("in range")).into(),
            Expect::Either,
        ),
        ("`SlidingLog` of 100,000", SlidingLog::new(micros(100_000, 1_000)).into(), Expect::Admit),
    ];
    let beside_gcra = algorithms.into_iter().flat_map(|(name, algorithm, expect)| {
        let direct = |name, algorithm, expect| {
            warmed(name, expect, Limiter::new(algorithm), |limiter| limiter.check().is_ok())
        };
        let keyed =
            |name, algorithm, expect| ours(name, expect, &KEYS, KeyedLimiter::new(algorithm));
        [
            Work::new(ALGORITHMS, name, move || {
                vec![direct(TICKGATE, algorithm, expect), direct(GCRA, open.into(), Expect::Admit)]
            }),
            Work::new(ALGORITHMS, format!("{name}, 1,000 keys"), move || {
                vec![keyed(TICKGATE, algorithm, expect), keyed(GCRA, open.into(), Expect::Admit)]
            }),
        ]
    });
    let handles = [
        Work::new(HANDLES, "`acquire` with no wait", acquire),
        Work::new(HANDLES, "Take and release an owned permit", permit),
        Work::new(HANDLES, "Three layers: two of 1,000 keys, one direct", layers),
    ];
    beside_gcra.chain(handles).collect()
}

/// Polls a future that has no reason to wait.
#[inline(always)]
pub fn at_once<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("it should not have had to wait"),
    }
}

fn acquire() -> Vec<Contender> {
    let governor = RateLimiter::direct(Limit::OPEN.governor());
    vec![
        warmed(TICKGATE, Expect::Admit, Limiter::new(Limit::OPEN.quota()), |limiter| {
            at_once(limiter.acquire(1)).is_ok()
        }),
        warmed(GOVERNOR, Expect::Admit, governor, |limiter| {
            at_once(limiter.until_ready());
            true
        }),
    ]
}

fn permit() -> Vec<Contender> {
    vec![
        warmed(TICKGATE, Expect::Admit, Limiter::new(Concurrency::new(100)), |limiter| {
            limiter.try_permit(1).is_ok()
        }),
        warmed("tokio `Semaphore`", Expect::Admit, Arc::new(Semaphore::new(100)), |semaphore| {
            Arc::clone(semaphore).try_acquire_owned().is_ok()
        }),
    ]
}

fn layers() -> Vec<Contender> {
    let mut tenants = Limit::DEEP;
    tenants.burst += 1_000_000;
    let limits =
        (Limit::DEEP.keyed::<u64>(), tenants.keyed::<u64>(), Limiter::new(Limit::OPEN.quota()));
    vec![
        tracking(TICKGATE, Expect::Admit, &KEYS, limits, |(users, tenants, everyone), key| {
            check_all([users.ask(key, 1), tenants.ask(!key, 1), everyone.ask(1)]).is_ok()
        }),
        ours("one keyed check", Expect::Admit, &KEYS, Limit::DEEP.keyed()),
    ]
}
