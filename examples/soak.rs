//! Mixes every verb with growth, floods and quota changes on more threads than cores, and panics if
//! a promise is broken or the heap grows.
//!
//! `cargo run --release --example soak -- SECONDS SEED`

use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use tickgate::{
    Algorithm, Concurrency, FixedWindow, Gcra, KeyedLimiter, LeakyBucket, Limiter, ManualClock,
    Quota, Reason, SlidingLog, SlidingWindow, TokenBucket, WarmUp, acquire_all_blocking, check_all,
};

const STEPS_PER_ROUND: u64 = 5_000;
/// Room for the accounts that 10,000 tracked keys keep under earlier quotas, and for a few shards.
const HEAP_SLACK: i64 = 4 << 20;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = env::args().skip(1).map(|text| text.parse()).collect();
    let Ok(&[seconds, seed]) = numbers.as_deref() else {
        eprintln!("expected the seconds to run and a seed; for example `soak 600 1`");
        return ExitCode::FAILURE;
    };
    soak(Duration::from_secs(seconds), seed);
    ExitCode::SUCCESS
}

/// The seed fixes what each thread does; how they interleave is up to the machine.
fn soak(duration: Duration, seed: u64) {
    let threads = 4 * thread::available_parallelism().map_or(1, usize::from) as u64;
    let (mut random, heap) = (Rng::with_seed(seed), Heap::default());
    let (floods, traffic) = heap.count(|| (Floods::new(), Traffic::new()));
    let (started, first_heap) = (Instant::now(), heap.bytes());
    for round in 1u64.. {
        let (ledger, round_started) = (heap.count(Ledger::new), Instant::now());
        let work = |thread: u64, mut random: Rng| {
            let mut books = Books::new(thread);
            for _ in 0..STEPS_PER_ROUND {
                match random.u16(..2_000) {
                    0 => ledger.change_quota(&mut random),
                    1 => floods.change_quota(&mut random),
                    2..10 => traffic.change_quota(&mut random),
                    10..40 => ledger.change_override(threads, &mut random),
                    40..1_100 => ledger.step(&mut books, &mut random),
                    1_100..1_250 => floods.step(&mut random),
                    _ => traffic.step(&mut random),
                }
            }
            ledger.audit(&books);
        };
        thread::scope(|scope| {
            for (thread, random) in (0..threads).map(|thread| (thread, random.fork())) {
                let (heap, work) = (&heap, &work);
                scope.spawn(move || heap.count(|| work(thread, random)));
            }
        });
        traffic.audit(round_started.elapsed());
        heap.count(|| drop(ledger));
        let (elapsed, bytes) = (started.elapsed(), heap.bytes());
        assert!(bytes <= first_heap + HEAP_SLACK, "the heap grew from {first_heap} to {bytes}");
        if round.is_power_of_two() || elapsed >= duration {
            let steps = round * threads * STEPS_PER_ROUND;
            println!("{elapsed:8.1?}: {steps} steps on {threads} threads, {bytes} bytes of heap");
        }
        if elapsed >= duration {
            return println!("every promise held");
        }
    }
}

/// What the counted code has allocated and not freed, over all threads.
#[derive(Default)]
struct Heap(AtomicI64);

impl Heap {
    fn count<T>(&self, run: impl FnOnce() -> T) -> T {
        let mut result = None;
        self.0
            .fetch_add(allocation_counter::measure(|| result = Some(run())).bytes_current, Relaxed);
        result.expect("it ran")
    }

    fn bytes(&self) -> i64 {
        self.0.load(Relaxed)
    }
}

/// Growing tables on a clock that stands still, so each key's owner knows exactly what it has spent.
/// No charge may be lost or doubled, and no request that fits may be refused.
struct Ledger([KeyedLimiter<u64>; 2]);

/// What one thread's keys have spent, in each of the ledger's limiters.
struct Books {
    first_key: u64,
    spent: [Vec<u64>; 2],
}

impl Books {
    const KEYS: u64 = 1_000;
    const HOT_KEYS: u64 = 4;

    fn new(thread: u64) -> Self {
        Self {
            first_key: thread * Self::KEYS,
            spent: [(); 2].map(|()| vec![0; Self::KEYS as usize]),
        }
    }
}

impl Ledger {
    /// No key spends more, and no quota allows less.
    const MOST_SPENT: u64 = 100;

    fn new() -> Self {
        let quota = Quota::per_hour(Self::MOST_SPENT as u32);
        let algorithms: [Algorithm; 2] = [quota.into(), SlidingLog::new(quota).into()];
        Self(algorithms.map(|it| KeyedLimiter::builder(it).clock(ManualClock::new()).build()))
    }

    /// One of the limiters, and a setting that it can take.
    fn any_setting(&self, random: &mut Rng) -> (&KeyedLimiter<u64>, Algorithm) {
        let period = Duration::from_secs(random.u64(1..100_000));
        let quota_of = |bits: u8| Quota::new(Self::MOST_SPENT << bits, period).expect("in range");
        let quota = quota_of(random.u8(..24));
        match random.u8(..6) {
            0 => (&self.0[0], Gcra::new(quota).into()),
            1 => (&self.0[0], TokenBucket::new(quota).stepped().into()),
            2 => (&self.0[0], FixedWindow::new(quota).into()),
            // With a larger count, it rounds the previous window's up.
            3 => (&self.0[0], SlidingWindow::new(quota_of(random.u8(..10))).into()),
            4 => (&self.0[0], LeakyBucket::new(quota).at_once(u64::MAX).into()),
            _ => (&self.0[1], quota.into()),
        }
    }

    fn change_quota(&self, random: &mut Rng) {
        let (limiter, setting) = self.any_setting(random);
        limiter.reconfigure(setting).expect("in range");
    }

    /// Of a hot key of any thread.
    fn change_override(&self, threads: u64, random: &mut Rng) {
        let key = random.u64(..threads) * Books::KEYS + random.u64(..Books::HOT_KEYS);
        let (limiter, setting) = self.any_setting(random);
        if random.bool() {
            limiter.set_override(key, setting).expect("in range");
        } else {
            limiter.remove_override(key);
        }
    }

    fn step(&self, books: &mut Books, random: &mut Rng) {
        let keys = if random.bool() { Books::HOT_KEYS } else { Books::KEYS };
        let (which, nth, cost) = (random.usize(..2), random.u64(..keys), random.u64(1..10));
        let (limiter, key) = (&self.0[which], books.first_key + nth);
        let spent = &mut books.spent[which][nth as usize];
        if *spent + cost > Self::MOST_SPENT {
            limiter.reset(key);
            *spent = 0;
        } else if random.u8(..5) == 0 {
            limiter.refund(key, cost);
            *spent = spent.saturating_sub(cost);
        } else {
            let admitted = match random.u8(..7) {
                0 => limiter.charge(key, cost),
                1 => limiter.reserve(key, cost, Duration::ZERO).is_ok(),
                2 => limiter.acquire_blocking_within(key, cost, Duration::ZERO).is_ok(),
                3 => limiter.lease(key, Self::MOST_SPENT - *spent).check_n(cost).is_ok(),
                4 => limiter.check_batch([(key, 1), (key, cost - 1)], &mut [false; 2]) == 2,
                5 => check_all([limiter.ask(key, cost)]).is_ok(),
                _ => limiter.check_n(key, cost).is_ok(),
            };
            assert!(admitted, "a request that fits was refused");
            *spent += cost;
        }
        Self::assert_spent(limiter, key, *spent);
    }

    fn audit(&self, books: &Books) {
        for (limiter, spent) in self.0.iter().zip(&books.spent) {
            for (key, &spent) in (books.first_key..).zip(spent) {
                Self::assert_spent(limiter, key, spent);
            }
        }
    }

    fn assert_spent(limiter: &KeyedLimiter<u64>, key: u64, spent: u64) {
        let budget = limiter.peek(key);
        assert_eq!(budget.limit() - budget.remaining(), spent, "the books differ: {budget:?}");
    }
}

/// Full tables on the real clock, flooded with keys that never come back.
struct Floods {
    /// Nothing refills, so every newcomer evicts someone. The first keys are out of budget.
    lasting: [KeyedLimiter<u128>; 2],
    /// Keys refill in moments, so their slots are used again.
    brief: [KeyedLimiter<u128>; 3],
}

impl Floods {
    const MAX_KEYS: usize = 2_000;
    const BLOCKED: u128 = 100;

    fn new() -> Self {
        let build = |algorithm: Algorithm| {
            KeyedLimiter::builder(algorithm).max_keys(Self::MAX_KEYS).build()
        };
        let (slow, fast) = (Self::slow(366), Quota::per_second(1_000));
        let floods = Self {
            lasting: [slow.into(), SlidingLog::new(slow).into()].map(build),
            brief: [
                fast.into(),
                SlidingLog::new(fast).into(),
                WarmUp::new(fast, Duration::from_millis(5)).into(),
            ]
            .map(build),
        };
        for limiter in &floods.lasting {
            (0..Self::BLOCKED).for_each(|key| assert!(limiter.check_n(key, 10).is_ok()));
        }
        for limiter in floods.lasting.iter().chain(&floods.brief) {
            (0..Self::MAX_KEYS as u128).for_each(|key| _ = limiter.check(key));
        }
        floods
    }

    fn slow(days: u64) -> Quota {
        Quota::new(10, Duration::from_secs(days * 86_400)).expect("in range")
    }

    fn change_quota(&self, random: &mut Rng) {
        self.lasting[random.usize(..2)].set_quota(Self::slow(random.u64(100..366)));
        self.brief[random.usize(..3)].set_quota(Quota::per_second(random.u32(500..5_000)));
    }

    fn step(&self, random: &mut Rng) {
        let (lasting, brief) = (&self.lasting[random.usize(..2)], &self.brief[random.usize(..3)]);
        let newcomer = random.u128(Self::MAX_KEYS as u128..);
        assert_eq!(lasting.check(newcomer).expect("a light key makes room").remaining(), 9);
        assert!(
            lasting.check(random.u128(..Self::BLOCKED)).is_err(),
            "a blocked key was forgotten"
        );
        if let Err(denied) = brief.check(newcomer) {
            assert_eq!(denied.reason(), Reason::TableFull, "a newcomer met a stranger's spending");
        }
        assert!(lasting.len().max(brief.len()) <= Self::MAX_KEYS);
    }
}

/// Budgets on the real clock that all the threads fight over.
struct Traffic {
    scarce: Limiter,
    ample: Limiter,
    pool: Limiter,
    admitted: AtomicU64,
    in_flight: AtomicU64,
}

impl Traffic {
    const MAX_RATE: u32 = 20_000;
    const BURST: u32 = 50;
    const MAX_PERMITS: u32 = 4;
    const MAX_WAIT: Duration = Duration::from_micros(200);

    fn new() -> Self {
        Self {
            scarce: Limiter::new(Quota::per_second(Self::MAX_RATE).with_burst(Self::BURST)),
            ample: Limiter::new(Quota::per_second(1_000_000_000)),
            pool: Limiter::new(Concurrency::new(Self::MAX_PERMITS)),
            admitted: AtomicU64::new(0),
            in_flight: AtomicU64::new(0),
        }
    }

    fn change_quota(&self, random: &mut Rng) {
        let rate = random.u32(Self::MAX_RATE * 9 / 10..=Self::MAX_RATE);
        self.scarce.set_quota(Quota::per_second(rate).with_burst(Self::BURST));
        self.ample.set_quota(Quota::per_second(random.u32(1_000_000_000..)));
        let permits = Concurrency::new(random.u32(1..=Self::MAX_PERMITS));
        self.pool.reconfigure(permits).expect("in range");
    }

    fn step(&self, random: &mut Rng) {
        let Self { scarce, ample, pool, .. } = self;
        let cost = random.u64(1..4);
        assert!(ample.check_n(cost).is_ok(), "a lost race became a refusal");
        let asks = || [scarce.ask(cost), pool.ask(1), ample.ask(cost)];
        let admitted = match random.u8(..40) {
            0 => scarce.acquire_blocking_within(cost, Self::MAX_WAIT).is_ok(),
            1 => acquire_all_blocking(asks(), Self::MAX_WAIT).inspect(|_| self.work()).is_ok(),
            2..6 => scarce
                .reserve(cost, Self::MAX_WAIT)
                .is_ok_and(|slot| random.bool() || !slot.cancel()),
            6..12 => scarce.lease(8).check_n(cost).is_ok(),
            12..20 => check_all(asks()).inspect(|_| self.work()).is_ok(),
            20..28 => return drop(pool.try_permit(1).inspect(|_| self.work())),
            _ => scarce.check_n(cost).is_ok(),
        };
        self.admitted.fetch_add(if admitted { cost } else { 0 }, Relaxed);
    }

    fn work(&self) {
        assert!(
            self.in_flight.fetch_add(1, Relaxed) < Self::MAX_PERMITS.into(),
            "too many in flight"
        );
        thread::yield_now();
        self.in_flight.fetch_sub(1, Relaxed);
    }

    fn audit(&self, span: Duration) {
        // The thousandth allows for the calibration of one clock against the other.
        let seconds = (span + Self::MAX_WAIT).as_secs_f64() * 1.001;
        let most = f64::from(Self::BURST) + f64::from(Self::MAX_RATE) * seconds;
        let admitted = self.admitted.swap(0, Relaxed) as f64;
        assert!(admitted > 0.0 && admitted <= most, "{admitted} admitted in {span:?}");
        let pool = self.pool.peek();
        assert_eq!(pool.remaining(), pool.limit(), "a permit was not released");
    }
}

#[test]
fn a_short_soak_breaks_no_promise() {
    soak(Duration::from_secs(1), 1);
}
