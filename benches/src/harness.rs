//! Runs one contender's calls on some threads, and counts TSC cycles or times each call.

use std::hint::{black_box, spin_loop};
use std::num::NonZero;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use fastrand::Rng;
use hdrhistogram::Histogram;

pub static TSC: LazyLock<quanta::Clock> = LazyLock::new(quanta::Clock::new);

/// Inputs are made this many at a time: few enough to stay in the nearest cache.
const PICKS: u64 = 1024;

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// One row of a table: the same job, for each contender that can do it.
pub struct Work {
    pub section: &'static str,
    pub name: String,
    pub threads: usize,
    /// The calls in one run, for a job whose size matters. Otherwise the runner chooses.
    pub calls: Option<u64>,
    /// How many decisions one call makes.
    pub per_call: u64,
    /// Whether the latency benchmark runs it too.
    pub has_latency: bool,
    /// A contender whose time the report takes off the others', to show what each adds.
    pub baseline: Option<&'static str>,
    /// The rows that this one is averaged with.
    pub series: Option<&'static str>,
    /// Deferred, so that only one row's limiters are in memory at a time.
    setup: Box<dyn Fn() -> Vec<Contender>>,
}

impl Work {
    /// The first contender is the one that the others are compared with.
    pub fn new(
        section: &'static str,
        name: impl Into<String>,
        setup: impl Fn() -> Vec<Contender> + 'static,
    ) -> Self {
        Self {
            section,
            name: name.into(),
            threads: 1,
            calls: None,
            per_call: 1,
            has_latency: false,
            baseline: None,
            series: None,
            setup: Box::new(setup),
        }
    }

    pub fn on_threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    pub fn of_calls(self, calls: u64) -> Self {
        Self { calls: Some(calls), ..self }
    }

    pub fn per_call(self, decisions: usize) -> Self {
        Self { per_call: decisions as u64, ..self }
    }

    pub fn net_of(self, baseline: &'static str) -> Self {
        Self { baseline: Some(baseline), ..self }
    }

    pub fn in_series(self, series: &'static str) -> Self {
        Self { series: Some(series), ..self }
    }

    pub fn with_latency(self) -> Self {
        Self { has_latency: self.threads == 1, ..self }
    }

    pub fn label(&self) -> String {
        match self.threads {
            1 => self.name.clone(),
            threads => format!("{}, {threads} threads", self.name),
        }
    }

    pub fn contenders(&self) -> Vec<Contender> {
        (self.setup)()
    }
}

/// What a contender's calls must answer. A benchmark that takes the wrong path fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expect {
    Admit,
    Refuse,
    Either,
}

pub struct Contender {
    pub name: &'static str,
    expect: Expect,
    start: Box<dyn Fn(&mut Run<'_>) + Sync>,
}

impl Contender {
    /// Before each run, every thread calls `start` with the shared `state`. It sets up what
    /// the thread owns, and calls [`Run::measure`].
    pub fn per_thread<S: Sync + 'static>(
        name: &'static str,
        expect: Expect,
        state: S,
        start: impl Fn(&S, &mut Run<'_>) + Sync + 'static,
    ) -> Self {
        Self { name, expect, start: Box::new(move |run: &mut Run<'_>| start(&state, run)) }
    }

    /// A contender whose threads share `state` and keep none of their own.
    pub fn new<S: Sync + 'static>(
        name: &'static str,
        expect: Expect,
        state: S,
        call: impl Fn(&S, u64) -> bool + Sync + 'static,
    ) -> Self {
        Self::per_thread(name, expect, state, move |state, run| {
            run.measure(|random| call(state, random))
        })
    }

    pub fn expecting(self, expect: Expect) -> Self {
        Self { expect, ..self }
    }

    /// The TSC cycles that the slowest of `threads` takes for `calls` each.
    pub fn cycles(&self, threads: usize, calls: u64) -> u64 {
        self.run(threads, calls, false).into_iter().map(|(cycles, _)| cycles).max().unwrap_or(0)
    }

    /// The nanoseconds that each call took, with the timer's own cost.
    pub fn latencies(&self, threads: usize, calls: u64) -> Histogram<u64> {
        self.run(threads, calls, true).into_iter().filter_map(|(_, each)| each).sum()
    }

    fn run(
        &self,
        threads: usize,
        calls: u64,
        time_each: bool,
    ) -> Vec<(u64, Option<Histogram<u64>>)> {
        let absent = AtomicUsize::new(threads);
        let one = || {
            let each = time_each
                .then(|| Histogram::new_with_max(60_000_000_000, 3).expect("valid bounds"));
            let mut run = Run { absent: &absent, calls, admitted: 0, cycles: 0, each };
            (self.start)(&mut run);
            match self.expect {
                Expect::Admit => assert_eq!(run.admitted, calls, "{} should admit all", self.name),
                Expect::Refuse => assert_eq!(run.admitted, 0, "{} should refuse all", self.name),
                Expect::Either => {}
            }
            (run.cycles, run.each)
        };
        thread::scope(|scope| {
            let others: Vec<_> = (1..threads).map(|_| scope.spawn(one)).collect();
            let own = one();
            others
                .into_iter()
                .map(|other| other.join().expect("a run failed"))
                .chain([own])
                .collect()
        })
    }
}

/// One thread's part in a run.
pub struct Run<'a> {
    /// The threads that have not reached the start.
    absent: &'a AtomicUsize,
    calls: u64,
    admitted: u64,
    cycles: u64,
    each: Option<Histogram<u64>>,
}

impl Run<'_> {
    /// Makes the run's calls. `call` gets a random number, and tells if its request was admitted.
    #[inline(always)]
    pub fn measure(&mut self, call: impl FnMut(u64) -> bool) {
        self.measure_over(|random| random, call);
    }

    /// As `measure`, with `bytes` of other memory written before each call. That is not timed.
    pub fn measure_cold(&mut self, bytes: usize, mut call: impl FnMut(u64) -> bool) {
        let (mut other, mut rng) = (vec![0u8; bytes], Rng::new());
        let mut times = Vec::new();
        for _ in 0..self.calls {
            black_box(&mut other)
                .iter_mut()
                .step_by(64)
                .for_each(|byte| *byte = byte.wrapping_add(1));
            // Once for nothing, so that the timer's own code and data are warm.
            let random = black_box((rng.u64(..), Instant::now().elapsed())).0;
            let start = Instant::now();
            self.admitted += u64::from(black_box(call(random)));
            times.push(start.elapsed().as_nanos() as u64);
        }
        // The slowest hundredth is the machine's interrupts, each as long as all the rest together.
        times.sort_unstable();
        let kept = &times[..times.len() - times.len() / 100];
        let nanos = kept.iter().sum::<u64>() * self.calls / kept.len() as u64;
        self.cycles += nanos * (1 << 20) / TSC.delta_as_nanos(0, 1 << 20);
    }

    /// As `measure`, with what `pick` makes of each random number. Picking is not timed.
    #[inline(always)]
    pub fn measure_over(
        &mut self,
        mut pick: impl FnMut(u64) -> u64,
        mut call: impl FnMut(u64) -> bool,
    ) {
        let mut rng = Rng::new();
        // Spun, not slept, so that the threads really start together. Relaxed: only a count.
        self.absent.fetch_sub(1, Relaxed);
        while self.absent.load(Relaxed) > 0 {
            spin_loop();
        }
        let mut picks = Vec::new();
        for done in (0..self.calls).step_by(PICKS as usize) {
            picks.clear();
            picks.extend((0..PICKS.min(self.calls - done)).map(|_| pick(rng.u64(..))));
            let start = TSC.raw();
            // One loop for both ways of timing, so that `call` is used once and is inlined, as it
            // would be in a caller's own loop.
            for picks in picks.chunks(if self.each.is_some() { 1 } else { usize::MAX }) {
                let before = self.each.is_some().then(Instant::now);
                self.admitted +=
                    picks.iter().filter(|&&picked| black_box(call(picked))).count() as u64;
                if let (Some(each), Some(before)) = (&mut self.each, before) {
                    each.saturating_record(before.elapsed().as_nanos() as u64);
                }
            }
            self.cycles += TSC.raw() - start;
        }
    }
}

/// Calls `check` as a handler would: not inlined into the loop, so nothing is kept in registers.
#[inline(never)]
pub fn called<L, K>(check: &impl Fn(&L, &K) -> bool, limiter: &L, key: &K) -> bool {
    check(limiter, key)
}

/// A number below `len`, from a random one.
#[inline(always)]
pub fn below(len: usize, random: u64) -> usize {
    ((u128::from(random) * len as u128) >> 64) as usize
}
