//! Running a race, and the limiters and keys that the models share.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use loom::thread::{self, JoinHandle};
use tickgate_loom::{Algorithm, Builder, KeyedLimiter, Limiter, ManualClock, load_in_order};

const PREEMPTIONS: usize = 2;
/// A schedule that is longer than this is a livelock.
const MAX_STEPS: usize = 10_000;
/// In words. Loom's default is too small for a debug build of an inlined check.
const STACK: usize = 1 << 16;

pub const SECOND: Duration = Duration::from_secs(1);
pub const ONE_WINNER: [(bool, bool); 2] = [(true, false), (false, true)];

thread_local!(static SWAPPED: Cell<bool> = const { Cell::new(false) });

/// Checks that the outcomes of `model`, over all its schedules, are exactly `expected`.
pub fn explore<T: Ord + Debug + Send + Sync + 'static>(
    expected: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    explore_within(preemptions(), expected, model);
}

/// As `explore`, with one preemption fewer. Either side can still stop anywhere for the whole of the
/// other, and a load can still return any old value that its ordering allows.
pub fn explore_large<T: Ord + Debug + Send + Sync + 'static>(
    expected: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    explore_within(preemptions().saturating_sub(1), expected, model);
}

/// As `explore_large`, and each load returns the latest value. It tests the steps of a race, and
/// leaves their orderings to smaller models.
pub fn explore_in_order<T: Ord + Debug + Send + Sync + 'static>(
    expected: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    load_in_order(true);
    explore_large(expected, model);
    load_in_order(false);
}

fn preemptions() -> usize {
    loom::model::Builder::new().preemption_bound.unwrap_or(PREEMPTIONS)
}

fn explore_within<T: Ord + Debug + Send + Sync + 'static>(
    preemptions: usize,
    expected: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    let expected = Arc::new(BTreeSet::from_iter(expected));
    let (outcomes, seen) = mpsc::channel();
    let allowed = Arc::clone(&expected);
    let run = Arc::new(move || {
        let outcome = model();
        assert!(allowed.contains(&outcome), "expected one of {allowed:?}, found {outcome:?}");
        outcomes.send(outcome).unwrap();
    });
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(preemptions);
    checker.max_branches = MAX_STEPS;
    // Loom remembers only the last access to an atomic, so it misses that a thread which loads and
    // then writes races with one that only loaded. Letting each side start first makes up for it.
    for swapped in [false, true] {
        SWAPPED.set(swapped);
        let run = Arc::clone(&run);
        checker.check(move || {
            let run = Arc::clone(&run);
            spawn(move || run());
        });
    }
    assert_eq!(BTreeSet::from_iter(seen.try_iter()), *expected, "an outcome never came up");
}

/// Runs both sides at once, each with a clone of `shared`.
pub fn race<S: Clone + Send + 'static, A: Send + 'static, B: Send + 'static>(
    shared: &S,
    left: impl FnOnce(S) -> A + Send + 'static,
    right: impl FnOnce(S) -> B + Send + 'static,
) -> (A, B) {
    let (ours, theirs) = (shared.clone(), shared.clone());
    if SWAPPED.get() {
        let left = spawn(move || left(theirs));
        let right = right(ours);
        (left.join().unwrap(), right)
    } else {
        let right = spawn(move || right(theirs));
        (left(ours), right.join().unwrap())
    }
}

/// One side of a race: whether `key` is admitted.
pub fn check<const N: usize>(key: [u64; N]) -> impl FnOnce(KeyedLimiter<[u64; N]>) -> bool {
    move |users| users.check(key).is_ok()
}

/// Makes one side of a race move the clock on first.
pub fn after<S, T, F: FnOnce(S) -> T>(
    clock: &ManualClock,
    time: Duration,
    side: F,
) -> impl FnOnce(S) -> T + use<S, T, F> {
    let clock = clock.clone();
    move |shared| {
        clock.advance(time);
        side(shared)
    }
}

pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(STACK).spawn(work).unwrap()
}

pub fn direct(algorithm: impl Into<Algorithm>, clock: &ManualClock) -> Limiter {
    Limiter::builder(algorithm).clock(clock.clone()).build()
}

pub fn keyed<const N: usize>(
    algorithm: impl Into<Algorithm>,
    clock: &ManualClock,
) -> Builder<KeyedLimiter<[u64; N]>> {
    KeyedLimiter::builder(algorithm).clock(clock.clone())
}

/// Adds a tier, and returns it.
pub fn with_tier(
    users: &KeyedLimiter<[u64; 1]>,
    algorithm: impl Into<Algorithm>,
) -> KeyedLimiter<[u64; 1]> {
    users.set_tier("other", algorithm).unwrap();
    users.tier("other").unwrap().clone()
}

/// A key of `N` words whose hash ends in `low_bits`, which choose its shard. All have the same home
/// slot. A table outgrows its first shard at the second key, and a shard splits at the third.
pub const fn key<const N: usize>(low_bits: u64) -> [u64; N] {
    let filler = (low_bits + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16;
    [(filler << 8) | low_bits; N]
}

/// Stays in its shard at the first split.
pub const ALICE: [u64; 1] = key(0b00);
/// Moves to the new shard at the first split.
pub const BOB: [u64; 1] = key(0b01);
pub const CAROL: [u64; 1] = key(0b10);
pub const DAVE: [u64; 1] = key(0b11);
