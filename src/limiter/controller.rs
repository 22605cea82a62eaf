//! Sets a concurrency limit from how long permits are held. It is plain arithmetic on samples.
//!
//! The limit stays at `TARGET` times the backend's [`Capacity`], where the backend is always busy
//! and its queue is short. Latencies from one limit cannot tell a queue from a slow backend, so
//! every few windows a probe takes the limit just below the capacity. That also keeps steady
//! overload from passing for the baseline.
//!
//! In a short window the mean can hang on a few slow requests, and those that start under the usual
//! limit tend to end in the probe. Overload then looks harmless, and the limit would run away. The
//! geometric mean hardly feels them, but overrates a queue, so it only bounds the estimate.

use super::capacity::{Capacity, Measurement};
use crate::time::{Nanos, SECOND};

/// The limit, in capacities. It leaves room for error on both sides: 1 starves the backend, and 2
/// doubles its latency.
const TARGET: f64 = 1.5;
/// A probe's limit, as a share of the usual one.
const PROBE: f64 = 0.52;
/// While the backend has a queue, a probe comes after this many windows. It comes sooner if the
/// queue may be long, and hardly ever if there is none.
const WINDOWS_PER_PROBE: f64 = 8.0;
const FIRST_LIMIT: f64 = 20.0;
/// The most that one window adds, as a share of the limit.
const MAX_GROWTH: f64 = 0.6;
/// The share of failures at which the limit stops growing.
const MAX_FAILURES: f64 = 0.1;

const MIN_SAMPLES: f64 = 30.0;
const MIN_SECONDS: f64 = 0.2;
/// A window ends once its mean has this relative error, or else after `LONG_SECONDS`.
const PRECISION: f64 = 0.08;
const LONG_SECONDS: f64 = 2.0;
/// However many samples a mean has, real backends stray this far from the model.
const MIN_ERROR: f64 = 0.05;
/// About how many samples the spread is averaged over.
const SPREAD_SAMPLES: f64 = 500.0;
/// So that one request that hung does not slow the windows after it.
const MAX_SPREAD: f64 = 25.0;
/// If a mean's relative error is over this, the capacity is at most `GEOMETRIC_MARGIN` times what
/// the geometric means say.
const MAX_TRUSTED_ERROR: f64 = 0.16;
const GEOMETRIC_MARGIN: f64 = 1.5;

/// One permit, as it is released.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) taken_at: Nanos,
    /// The permits in use once it was taken.
    pub(super) in_flight: u64,
    pub(super) has_failed: bool,
}

#[derive(Default)]
pub(super) struct Controller {
    min: f64,
    max: f64,
    /// What the limit is between probes.
    usual: f64,
    is_probing: bool,
    /// A probe starts when this reaches 1.
    need_for_probe: f64,
    capacity: Capacity,
    /// The same estimate, from geometric means.
    geometric_capacity: Capacity,
    /// The variance of latencies over their squared mean, and how many samples that is from. It
    /// outlives a window, which can be too short to hold a rare slow request.
    spread: f64,
    spread_samples: f64,
    window: Window,
}

#[derive(Default)]
struct Window {
    /// How many samples to skip first, since they queued under the previous limit.
    stale: u32,
    started_at: Nanos,
    samples: f64,
    failures: f64,
    in_flight: f64,
    /// Of the latencies of the successes, of their squares, and of their logarithms.
    sum: f64,
    squares: f64,
    logarithms: f64,
}

impl Window {
    fn successes(&self) -> f64 {
        (self.samples - self.failures).max(1.0)
    }

    fn in_flight(&self) -> f64 {
        self.in_flight / self.samples
    }

    fn latency(&self) -> f64 {
        (self.sum / self.successes()).max(1.0)
    }

    fn spread(&self) -> f64 {
        (self.squares / self.successes() / self.latency().powi(2) - 1.0).max(0.0)
    }
}

impl Controller {
    pub(super) fn new(min: u32, max: u32) -> Self {
        let mut controller = Self { usual: FIRST_LIMIT, ..Self::default() };
        controller.set_bounds(min, max);
        controller
    }

    pub(super) fn set_bounds(&mut self, min: u32, max: u32) {
        (self.min, self.max) = (min.into(), max.into());
        self.usual = self.usual.clamp(self.min, self.max);
    }

    pub(super) fn limit(&self) -> u32 {
        let share = if self.is_probing { PROBE } else { 1.0 };
        (self.usual * share).max(self.min).round() as u32
    }

    pub(super) fn add(&mut self, sample: Sample, now: Nanos) {
        let window = &mut self.window;
        if window.stale > 0 {
            window.stale -= 1;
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
            window.logarithms += latency.max(1.0).ln();
        }
        let seconds = now.saturating_sub(window.started_at) as f64 / SECOND as f64;
        let is_over = seconds >= MIN_SECONDS
            && window.samples >= MIN_SAMPLES.max(window.in_flight())
            && (seconds >= LONG_SECONDS || self.noise(&self.window) <= PRECISION.powi(2));
        if is_over {
            let (window, before) = (std::mem::take(&mut self.window), self.limit());
            self.adjust(&window, seconds);
            // A probe must outlast all that was in flight before it, which is about twice its drop.
            // The more uneven the requests, the longer the slow ones lag behind.
            let moved = f64::from(self.limit().abs_diff(before));
            self.window.stale = (moved * (1.5 + self.spread / 2.0).max(2.2)) as u32;
        }
    }

    /// The square of the relative error of the window's mean latency.
    fn noise(&self, window: &Window) -> f64 {
        self.spread.max(window.spread()) / window.successes()
    }

    fn adjust(&mut self, window: &Window, seconds: f64) {
        let is_in_use = window.in_flight() >= f64::from(self.limit()) / 2.0;
        let failing = window.failures / window.samples;
        self.is_probing = false;
        if failing > MAX_FAILURES {
            let cut = (1.0 + MAX_FAILURES - failing).max(0.5);
            self.usual = (self.usual.min(2.0 * window.in_flight()) * cut).clamp(self.min, self.max);
            return;
        }
        self.measure(window, seconds);
        if !is_in_use {
            return;
        }
        // Failures slow its growth.
        let most = self.usual * (1.0 + MAX_GROWTH * (1.0 - failing / MAX_FAILURES).powi(2));
        let mut capacity = self.capacity.median();
        if self.noise(window) > MAX_TRUSTED_ERROR.powi(2) {
            capacity = capacity.min(GEOMETRIC_MARGIN * self.geometric_capacity.median());
        }
        // A third of a permit more, since a very small backend idles between requests.
        let wanted = TARGET * capacity + 0.3;
        self.usual = wanted.min(most).clamp(self.min, self.max);
        let chance_of_load = |load: f64| self.capacity.chance_below(self.usual / load);
        self.need_for_probe += chance_of_load(1.2) / WINDOWS_PER_PROBE + chance_of_load(2.0);
        if self.need_for_probe >= 1.0 {
            (self.is_probing, self.need_for_probe) = (true, 0.0);
        }
    }

    fn measure(&mut self, window: &Window, seconds: f64) {
        // Requests in a queue share their delays, so their mean is less sure than their spread says.
        let load = (window.in_flight() / self.capacity.median()).clamp(1.0, 2.0);
        self.spread_samples = self.spread_samples.min(SPREAD_SAMPLES) + window.samples;
        let spread = (window.spread() * load * load).min(MAX_SPREAD);
        self.spread += (spread - self.spread) * window.samples / self.spread_samples;
        let noise = self.noise(window);
        self.capacity.add(&Measurement {
            in_flight: window.in_flight(),
            // The logarithm of a noisy mean is too low by about this much.
            latency: window.latency() * (1.0 + noise / 2.0),
            noise: noise + MIN_ERROR.powi(2),
            seconds,
        });
        // Twice the variance that the logarithms would have if they were normal, to be safe.
        let variance = 2.0 * self.spread.max(window.spread()).ln_1p();
        self.geometric_capacity.add(&Measurement {
            in_flight: window.in_flight(),
            latency: (window.logarithms / window.successes()).exp(),
            noise: variance / window.successes() + MIN_ERROR.powi(2),
            seconds,
        });
    }
}
