//! A backend with a queue, behind a limiter, on a manual clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use tickgate::{Concurrency, Limiter, ManualClock, Permit};

/// How many seconds each backend lasts.
pub const PHASE: usize = 120;

#[derive(Clone, Copy, Debug)]
pub struct Backend {
    pub workers: usize,
    /// The mean seconds of a request that does not queue.
    pub latency: f64,
    /// What it is offered, as a multiple of what it can do.
    pub load: f64,
}

impl Backend {
    const fn overloaded(workers: usize, latency: f64) -> Self {
        Self { workers, latency, load: 3.0 }
    }

    pub fn capacity(&self) -> f64 {
        self.workers as f64 / self.latency
    }
}

/// The capacity falls to a quarter, and then grows sixfold.
pub const WORKERS_CHANGE: [Backend; 3] =
    [Backend::overloaded(40, 0.1), Backend::overloaded(10, 0.1), Backend::overloaded(60, 0.1)];

/// Draws how long a request takes, with a mean of 1.
pub type Shape = fn(&mut Rng) -> f64;

pub fn exponential(random: &mut Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

/// What happened in one second.
#[derive(Clone, Copy, Default)]
pub struct Second {
    pub refused: u32,
    pub total_latency: f64,
    /// The seconds of work that the completed requests took.
    pub work: f64,
    pub limit: f64,
}

struct Request {
    admitted_at: f64,
    work: f64,
    _permit: Permit,
}

pub fn run(limit: Concurrency, phases: &[Backend], shape: Shape, seed: u64) -> Vec<Second> {
    let (clock, mut random) = (ManualClock::new(), Rng::with_seed(seed));
    let limiter = Limiter::builder(limit).clock(clock.clone()).build();
    let mut seconds = vec![Second::default(); phases.len() * PHASE];
    let mut queue = VecDeque::<Request>::new();
    let mut running = BTreeMap::<Duration, Request>::new();
    let mut next_arrival = Duration::ZERO;
    loop {
        let time = running.keys().next().map_or(next_arrival, |&end| end.min(next_arrival));
        let (now, nth) = (time.as_secs_f64(), time.as_secs() as usize);
        let Some(second) = seconds.get_mut(nth) else { return seconds };
        let backend = phases[nth / PHASE];
        clock.set(time);
        if let Some(request) = running.remove(&time) {
            second.total_latency += now - request.admitted_at;
            second.work += request.work;
        } else {
            let gap = exponential(&mut random) / (backend.load * backend.capacity());
            next_arrival += Duration::from_secs_f64(gap);
            if let Ok(permit) = limiter.try_permit(1) {
                second.limit = permit.allowed().limit() as f64;
                queue.push_back(Request { admitted_at: now, work: 0.0, _permit: permit });
            } else {
                second.refused += 1;
            }
        }
        while running.len() < backend.workers
            && let Some(request) = queue.pop_front()
        {
            let work = backend.latency * shape(&mut random);
            let mut end = time + Duration::from_secs_f64(work);
            while running.contains_key(&end) {
                end += Duration::from_nanos(1);
            }
            running.insert(end, Request { work, ..request });
        }
    }
}

/// The share of the capacity that was used, and the latency as a multiple of the unloaded one.
pub fn score(seconds: &[Second], backend: Backend) -> (f64, f64) {
    let total = |of: fn(&Second) -> f64| seconds.iter().map(of).sum::<f64>();
    let work = total(|second| second.work);
    (work / (backend.workers * seconds.len()) as f64, total(|second| second.total_latency) / work)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The same changes of capacity, by the backend getting slower and faster.
    const SPEED_CHANGES: [Backend; 3] = [
        Backend::overloaded(20, 0.05),
        Backend::overloaded(20, 0.2),
        Backend::overloaded(20, 0.2 / 6.0),
    ];

    fn steady(random: &mut Rng) -> f64 {
        0.9 + 0.2 * random.f64()
    }

    /// Four in five hit a cache, and the rest take sixteen times as long.
    fn two_peaked(random: &mut Rng) -> f64 {
        steady(random) * if random.f64() < 0.8 { 0.25 } else { 4.0 }
    }

    /// From a minute after each change until the next.
    fn assert_adapts(phases: &[Backend], shape: Shape) {
        let seconds = run(Concurrency::adaptive(1, 1_000), phases, shape, 0);
        for (phase, &backend) in seconds.chunks(PHASE).zip(phases) {
            let (used, latency) = score(&phase[60..], backend);
            assert!(used >= 0.9 && latency <= 2.0, "{used:.2}, {latency:.2}× on {backend:?}");
        }
    }

    #[test]
    fn it_follows_a_steady_backend() {
        assert_adapts(&WORKERS_CHANGE, steady);
        assert_adapts(&SPEED_CHANGES, steady);
    }

    #[test]
    fn it_follows_a_noisy_backend() {
        assert_adapts(&WORKERS_CHANGE, exponential);
        assert_adapts(&SPEED_CHANGES, exponential);
    }

    #[test]
    fn it_follows_a_backend_with_two_peaks() {
        assert_adapts(&WORKERS_CHANGE, two_peaked);
        assert_adapts(&SPEED_CHANGES, two_peaked);
    }

    #[test]
    fn it_seldom_misses_at_ten_requests_a_second() {
        let phases = [16, 4, 24].map(|workers| Backend::overloaded(workers, 0.4));
        let misses = |seed| {
            let seconds = run(Concurrency::adaptive(1, 1_000), &phases, exponential, seed);
            let scores = seconds.chunks(PHASE).zip(phases).map(|(all, it)| score(&all[60..], it));
            scores.filter(|&(used, latency)| used < 0.9 || latency > 2.0).count()
        };
        let missed: usize = (0..40).map(misses).sum();
        assert!(missed <= 6, "{missed} of 120");
    }

    #[test]
    fn it_leaves_a_healthy_backend_alone_and_is_ready_for_an_overload() {
        let healthy = Backend { load: 0.6, ..WORKERS_CHANGE[0] };
        let phases = [healthy, healthy, WORKERS_CHANGE[1]];
        for shape in [steady, exponential, two_peaked] {
            let seconds = run(Concurrency::adaptive(1, 1_000), &phases, shape, 0);
            // Of 50,000.
            let refused: u32 = seconds[30..2 * PHASE].iter().map(|second| second.refused).sum();
            let (used, latency) = score(&seconds[2 * PHASE + 60..], phases[2]);
            assert!(refused <= 50 && used >= 0.9 && latency <= 2.0, "{refused}, {used}, {latency}");
        }
    }

    #[test]
    fn its_baseline_does_not_creep_in_twenty_minutes_of_overload() {
        assert_adapts(&[WORKERS_CHANGE[1]; 10], exponential);
    }

    #[test]
    fn a_fixed_limit_fails_the_same_test() {
        let seconds = run(Concurrency::new(50), &WORKERS_CHANGE, steady, 0);
        let phase = |nth: usize| score(&seconds[nth * PHASE..][60..PHASE], WORKERS_CHANGE[nth]);
        assert!(phase(1).1 > 4.0 && phase(2).0 < 0.9);
    }
}
