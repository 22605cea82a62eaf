//! Finds a concurrency limit from how long permits are held. It is plain arithmetic on samples.
//!
//! Below a backend's capacity its latency is flat: that is the baseline. Above it, latency grows in
//! step with the work in flight. So scaling the limit by `TARGET × baseline / latency` holds it at
//! `TARGET` times the capacity, where the backend is always busy and its queue is short.
//!
//! A baseline that was averaged under load would creep up. This one comes from probes, which halve
//! the limit until the queue is gone. Latencies are means, since a minimum or a median
//! says little about a mix of quick and slow requests.

use crate::time::{Nanos, SECOND};

/// The latency to aim for, in baselines. It leaves room for noise on both sides: 1 starves the
/// backend, and 2 is too slow.
const TARGET: f64 = 1.5;
/// A mean within this factor of another counts as the same.
const SAME: f64 = 1.2;
const FIRST_LIMIT: f64 = 20.0;
/// The share of failures at which the limit stops growing.
const MAX_FAILURES: f64 = 0.1;

const MIN_SAMPLES: f64 = 20.0;
const MIN_WINDOW: Nanos = SECOND / 10;
/// A window lasts until its mean has this standard error, as a share of it.
const PRECISION: f64 = 0.04;
/// With little traffic, this has to do after a long window.
const ROUGH_PRECISION: f64 = 0.1;
const LONG_WINDOW: Nanos = 3 * SECOND;
const MAX_WINDOW: Nanos = 15 * SECOND;
/// A probe costs about a quarter of the throughput, so they are this many probes' lengths apart.
const PROBE_SPACING: u64 = 10;

/// One permit, as it is released.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) taken_at: Nanos,
    /// The permits in use once it was taken.
    pub(super) in_flight: u64,
    pub(super) has_failed: bool,
}

pub(super) struct Controller {
    min: f64,
    max: f64,
    limit: f64,
    baseline: Option<f64>,
    /// The variance of latencies over their squared mean. It outlives a window, which can be too
    /// short to hold a rare slow request.
    spread: f64,
    window: Window,
    probe: Option<Probe>,
    next_probe_at: Nanos,
}

#[derive(Default)]
struct Window {
    /// How many samples to skip first, since they queued under the previous limit.
    stale: f64,
    started_at: Nanos,
    samples: f64,
    failures: f64,
    in_flight: f64,
    /// Of the latencies of the successes, and of their squares.
    sum: f64,
    squares: f64,
}

#[derive(Clone, Copy)]
struct Probe {
    /// When the limit was last halved, and the latency before that.
    halved_at: Nanos,
    last_latency: f64,
    halvings: u32,
    /// The most seen, in permits a nanosecond.
    throughput: f64,
}

impl Window {
    fn successes(&self) -> f64 {
        self.samples - self.failures
    }

    fn latency(&self) -> f64 {
        (self.sum / self.successes().max(1.0)).max(1.0)
    }

    fn spread(&self) -> f64 {
        (self.squares / self.successes().max(1.0) / self.latency().powi(2) - 1.0).max(0.0)
    }
}

impl Controller {
    pub(super) fn new(min: u32, max: u32) -> Self {
        let (min, max) = (min.into(), max.into());
        let (limit, window) = (FIRST_LIMIT.clamp(min, max), Window::default());
        Self { min, max, limit, baseline: None, spread: 0.0, window, probe: None, next_probe_at: 0 }
    }

    pub(super) fn set_bounds(&mut self, min: u32, max: u32) {
        (self.min, self.max) = (min.into(), max.into());
        self.limit = self.limit.clamp(self.min, self.max);
    }

    pub(super) fn limit(&self) -> u32 {
        self.limit.round() as u32
    }

    pub(super) fn add(&mut self, sample: Sample, now: Nanos) {
        let window = &mut self.window;
        if window.stale > 0.0 {
            window.stale -= 1.0;
            return;
        }
        if window.samples == 0.0 {
            window.started_at = now;
        }
        window.samples += 1.0;
        window.in_flight += sample.in_flight as f64;
        if sample.has_failed {
            window.failures += 1.0;
        } else {
            let latency = now.saturating_sub(sample.taken_at) as f64;
            window.sum += latency;
            window.squares += latency * latency;
        }
        if self.is_window_over(now) {
            let (window, before) = (std::mem::take(&mut self.window), self.limit);
            self.spread += (window.spread() - self.spread) / 4.0;
            self.limit = self.next_limit(&window, now).clamp(self.min, self.max);
            self.window.stale = 2.0 * (self.limit - before).abs();
        }
    }

    fn is_window_over(&self, now: Nanos) -> bool {
        let window = &self.window;
        let age = now.saturating_sub(window.started_at);
        if window.samples < MIN_SAMPLES.max(window.in_flight / window.samples) || age < MIN_WINDOW {
            return false;
        }
        let error = (self.spread.max(window.spread()) / window.samples).sqrt();
        // Far from the target, a rough mean is enough to tell which way to go.
        let distance = self
            .baseline
            .filter(|_| self.probe.is_none())
            .map_or(0.0, |baseline| (window.latency() / (TARGET * baseline)).ln().abs());
        error <= PRECISION.max(distance / 4.0)
            || (age >= LONG_WINDOW && error <= ROUGH_PRECISION)
            || age >= MAX_WINDOW
    }

    fn next_limit(&mut self, window: &Window, now: Nanos) -> f64 {
        let (latency, in_flight) = (window.latency(), window.in_flight / window.samples);
        let failing = window.failures / window.samples;
        if failing > MAX_FAILURES {
            self.probe = None;
            return self.limit.min(2.0 * in_flight) * (1.0 + MAX_FAILURES - failing).max(0.5);
        }
        let here = Probe {
            halved_at: now,
            halvings: 1,
            last_latency: latency,
            throughput: in_flight.min(self.limit) / latency,
        };
        if let Some(probe) = self.probe.take() {
            return self.continue_probe(probe, here);
        }
        if in_flight < self.limit / 2.0 {
            // The limit is not in use, so there is nothing to learn about it.
            self.baseline.get_or_insert(latency);
            return self.limit;
        }
        let load = self.baseline.map_or(f64::INFINITY, |baseline| latency / baseline);
        let is_surprise = !(1.0 / TARGET..TARGET * TARGET).contains(&load);
        if is_surprise || (load > SAME && now >= self.next_probe_at) {
            self.probe = Some(here);
            return self.limit / 2.0;
        }
        // Half a step, so that one noisy window moves it little. Failures slow its growth.
        let step = (TARGET / load).sqrt();
        self.limit * step.min(1.0 + (TARGET - 1.0) * (1.0 - failing / MAX_FAILURES))
    }

    fn continue_probe(&mut self, probe: Probe, here: Probe) -> f64 {
        let (latency, throughput) = (here.last_latency, here.throughput.max(probe.throughput));
        let known = self.baseline.filter(|&known| (known / 1.15..known * SAME).contains(&latency));
        // Only while there is still a queue does half the limit give half the latency.
        let has_halved = latency < probe.last_latency / 2.0 * SAME;
        // A baseline that is too high is costly, so a rise must show at two limits of one probe.
        let has_risen = self.baseline.is_some_and(|known| latency > known * TARGET);
        let is_flat = probe.halvings > 1 && latency * 1.3 > probe.last_latency;
        if known.is_none() && (has_halved || (has_risen && !is_flat)) && self.limit > self.min {
            self.probe = Some(Probe { throughput, halvings: probe.halvings + 1, ..here });
            return self.limit / 2.0;
        }
        let baseline =
            *self.baseline.insert(known.map_or(latency, |known| known.midpoint(latency)));
        let spacing = here.halved_at.saturating_sub(probe.halved_at).saturating_mul(PROBE_SPACING);
        self.next_probe_at = here.halved_at.saturating_add(spacing);
        TARGET * baseline * throughput
    }
}
