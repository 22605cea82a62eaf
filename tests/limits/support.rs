//! What the topics share: manual time, every algorithm, and one face for direct and keyed limiters.

use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Barrier;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use tickgate::{
    Algorithm, Allowed, AsKey, Budget, ConfigError, Denied, FixedWindow, Gcra, KeyedLimiter,
    LeakyBucket, Lease, Limiter, ManualClock, Quota, Reservation, SlidingLog, SlidingWindow,
    TokenBucket, WarmUp,
};

pub const FOREVER: Duration = Duration::MAX;
pub const HOUR: Duration = secs(3_600);
pub const YEAR: Duration = secs(365 * 86_400);

pub const fn ns(nanos: u64) -> Duration {
    Duration::from_nanos(nanos)
}

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[track_caller]
pub fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

pub fn direct(algorithm: impl Into<Algorithm>) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::builder(algorithm).clock(clock.clone()).build(), clock)
}

pub fn keyed<K: AsKey<K>>(algorithm: impl Into<Algorithm>) -> (KeyedLimiter<K>, ManualClock) {
    let clock = ManualClock::new();
    (KeyedLimiter::builder(algorithm).clock(clock.clone()).build(), clock)
}

/// Polls once, with a waker that does nothing.
pub fn poll<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// How many of `tries` are admitted.
pub fn passes<T>(tries: u64, mut check: impl FnMut() -> Result<T, Denied>) -> u64 {
    (0..tries).filter(|_| check().is_ok()).count() as u64
}

/// The algorithms that admit a fresh key's whole count at once, if the burst is the count.
pub fn bursting(quota: Quota) -> [Algorithm; 6] {
    [
        Gcra::new(quota).into(),
        TokenBucket::new(quota).stepped().into(),
        FixedWindow::new(quota).into(),
        SlidingWindow::new(quota).into(),
        SlidingLog::new(quota).into(),
        LeakyBucket::new(quota).at_once(u64::MAX).into(),
    ]
}

/// Every algorithm that limits a rate.
pub fn rates(quota: Quota) -> impl Iterator<Item = Algorithm> {
    let pacing = [LeakyBucket::new(quota).into(), WarmUp::new(quota, secs(4)).into()];
    bursting(quota).into_iter().chain(pacing)
}

/// Runs `test` on the same `cases` inputs every time, and shrinks one that makes it panic.
#[track_caller]
pub fn for_all<T: Debug>(cases: u32, inputs: impl Strategy<Value = T>, test: impl Fn(T)) {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let seeded = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let result = TestRunner::new_with_rng(config, seeded).run(&inputs, |input| {
        test(input);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}

/// One budget, in each of the places where a budget can be kept.
pub enum Subject {
    Direct(Limiter),
    Narrow(KeyedLimiter<u64>),
    Wide(KeyedLimiter<String>),
}

impl Subject {
    /// Each on a clock of its own.
    pub fn all(algorithm: impl Into<Algorithm>) -> [(Self, ManualClock); 3] {
        let algorithm = algorithm.into();
        let (one, ids, names) = (direct(algorithm), keyed(algorithm), keyed(algorithm));
        [(Self::Direct(one.0), one.1), (Self::Narrow(ids.0), ids.1), (Self::Wide(names.0), names.1)]
    }

    pub fn check(&self) -> Result<Allowed, Denied> {
        self.check_n(1)
    }

    pub fn reconfigure(&self, setting: impl Into<Algorithm>) -> Result<(), ConfigError> {
        match self {
            Self::Direct(limiter) => limiter.reconfigure(setting),
            Self::Narrow(limiter) => limiter.reconfigure(setting),
            Self::Wide(limiter) => limiter.reconfigure(setting),
        }
    }
}

macro_rules! forward {
    ($(fn $verb:ident($($name:ident: $type:ty),*) -> $output:ty;)*) => {
        impl Subject {$(
            pub fn $verb(&self, $($name: $type),*) -> $output {
                match self {
                    Self::Direct(limiter) => limiter.$verb($($name),*),
                    Self::Narrow(limiter) => limiter.$verb(42, $($name),*),
                    Self::Wide(limiter) => limiter.$verb("alice", $($name),*),
                }
            }
        )*}
    };
}

forward! {
    fn check_n(cost: u64) -> Result<Allowed, Denied>;
    fn peek() -> Budget;
    fn refund(cost: u64) -> ();
    fn charge(cost: u64) -> bool;
    fn reset() -> ();
    fn reserve(cost: u64, max_wait: Duration) -> Result<Reservation, Denied>;
    fn lease(batch: u64) -> Lease;
}

/// Waits for another thread. The limit only turns a hang into a failure.
#[track_caller]
pub fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < secs(60), "it never happened");
        thread::sleep(ms(1));
    }
}

/// Runs `work` on several threads for each core, started together, and adds up the results.
pub fn on_many_threads(work: impl Fn(u64) -> u64 + Sync) -> u64 {
    let start = Barrier::new(threads() as usize);
    let run = |nth| {
        start.wait();
        work(nth)
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads()).map(|nth| scope.spawn(move || run(nth))).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    })
}

pub fn threads() -> u64 {
    4 * thread::available_parallelism().map_or(1, usize::from) as u64
}

/// Limiters and tasks on tokio's clock, for tests that start with it paused.
#[cfg(feature = "tokio")]
pub mod paused {
    use tickgate::Clock;
    use tokio::task::JoinHandle;
    use tokio::time::{Instant, timeout};

    use super::*;

    pub fn direct(algorithm: impl Into<Algorithm>) -> &'static Limiter {
        Box::leak(Box::new(Limiter::builder(algorithm).clock(Clock::tokio()).build()))
    }

    pub fn keyed(algorithm: impl Into<Algorithm>) -> &'static KeyedLimiter<String> {
        Box::leak(Box::new(KeyedLimiter::builder(algorithm).clock(Clock::tokio()).build()))
    }

    /// The milliseconds until a request was admitted, or until it was refused.
    pub type Timing = Result<u64, u64>;

    /// Starts `request` in a task, and lets it reach its line. A hang panics instead.
    pub async fn start<T>(
        request: impl Future<Output = Result<T, Denied>> + Send + 'static,
    ) -> JoinHandle<Timing> {
        let started = Instant::now();
        let task = tokio::spawn(async move {
            let answer = timeout(24 * HOUR, request).await.expect("it hung");
            let elapsed = started.elapsed().as_millis() as u64;
            answer.map(|_| elapsed).map_err(|_| elapsed)
        });
        tokio::task::yield_now().await;
        task
    }

    /// Starts the requests in order, at one instant, and times each.
    pub async fn timings<T>(
        requests: impl IntoIterator<Item: Future<Output = Result<T, Denied>> + Send + 'static>,
    ) -> Vec<Timing> {
        let (mut tasks, mut timings) = (Vec::new(), Vec::new());
        for request in requests {
            tasks.push(start(request).await);
        }
        for task in tasks {
            timings.push(task.await.unwrap());
        }
        timings
    }
}
