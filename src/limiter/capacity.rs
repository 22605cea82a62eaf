//! Estimates a backend's capacity: how much work it can have in flight before a queue forms.
//!
//! Up to its capacity a backend's mean latency is flat, and that is its baseline. Beyond it, latency
//! grows in step with the work in flight. One noisy measurement says little about either figure, and
//! a rise can mean fewer workers or slower ones. So this keeps a guess for every capacity, each with
//! the baseline that it implies, and weighs them by how well they have predicted each measurement.
//! In other words it is a bank of Kalman filters.
//!
//! Capacities and latencies are held as logarithms, so that an error is a ratio.

/// Capacities from 1 to about 8 million, 8% apart.
const GUESSES: usize = 200;
const STEP: f64 = 0.08;

/// The chance in each second that the capacity changes, and that the baseline does.
const CHANGE: f64 = 0.002;
/// How much rarer it is that both change at once.
const BOTH: f64 = 0.1;
/// The standard deviation of a new capacity, around the work in flight.
const NEW_CAPACITY: f64 = 1.2;
/// The variance of a new baseline.
const NEW_BASELINE: f64 = 4.0;

/// The means over one window of permits.
pub(super) struct Measurement {
    pub(super) in_flight: f64,
    pub(super) latency: f64,
    /// The square of the latency's relative error.
    pub(super) noise: f64,
    pub(super) seconds: f64,
}

/// Empty until the first measurement.
#[derive(Default)]
pub(super) struct Capacity(Vec<Guess>);

/// How likely one capacity is, and the baseline that goes with it.
#[derive(Clone, Copy)]
struct Guess {
    chance: f64,
    baseline: f64,
    variance: f64,
}

impl Capacity {
    pub(super) fn add(&mut self, measured: &Measurement) {
        let (in_flight, latency) = (measured.in_flight.ln(), measured.latency.ln());
        // How far the work in flight is over the nth capacity, and the chance of a change to that.
        let excess = |nth: usize| in_flight - nth as f64 * STEP;
        let share = |nth| STEP * density(excess(nth), NEW_CAPACITY.powi(2));
        let fresh = |chance, baseline| Guess { chance, baseline, variance: NEW_BASELINE };
        if self.0.is_empty() {
            self.0
                .extend((0..GUESSES).map(|nth| fresh(share(nth), latency - excess(nth).max(0.0))));
        }
        let (overall, change) = (Guess::merge(&self.0), CHANGE * measured.seconds.min(60.0));
        for (nth, guess) in self.0.iter_mut().enumerate() {
            let baseline = latency - excess(nth).max(0.0);
            // What may have changed since the last measurement: nothing, one figure, or both.
            let cases = [
                *guess,
                fresh(change * guess.chance, baseline),
                Guess { chance: change * share(nth), ..overall },
                fresh(change * share(nth) * BOTH, baseline),
            ];
            *guess = Guess::merge(&cases.map(|case| case.given(baseline, measured.noise)));
        }
        let total = Guess::merge(&self.0).chance;
        self.0.iter_mut().for_each(|guess| guess.chance /= total);
    }

    /// It is 1 before any measurement.
    pub(super) fn median(&self) -> f64 {
        let mut rest = 0.5;
        for (nth, guess) in self.0.iter().enumerate() {
            if rest < guess.chance {
                return ((nth as f64 - 0.5 + rest / guess.chance) * STEP).exp();
            }
            rest -= guess.chance;
        }
        1.0
    }

    pub(super) fn chance_below(&self, capacity: f64) -> f64 {
        let below = (capacity.ln() / STEP).ceil() as usize;
        self.0.iter().take(below).map(|guess| guess.chance).sum()
    }
}

impl Guess {
    /// The guess after measuring `baseline`, with the variance `noise`.
    fn given(self, baseline: f64, noise: f64) -> Self {
        let (error, gain) = (baseline - self.baseline, self.variance / (self.variance + noise));
        Self {
            chance: self.chance * density(error, self.variance + noise),
            baseline: self.baseline + gain * error,
            variance: gain * noise,
        }
    }

    /// One guess with the total chance of these, and their overall mean and variance.
    fn merge(guesses: &[Self]) -> Self {
        let chance = guesses.iter().map(|it| it.chance).sum::<f64>().max(f64::MIN_POSITIVE);
        let mean = |of: &dyn Fn(&Self) -> f64| {
            guesses.iter().map(|it| it.chance / chance * of(it)).sum::<f64>()
        };
        let baseline = mean(&|it| it.baseline);
        let variance = mean(&|it| it.variance + (it.baseline - baseline).powi(2));
        Self { chance, baseline, variance }
    }
}

/// Of the normal distribution around zero.
fn density(at: f64, variance: f64) -> f64 {
    (-at * at / variance / 2.0).exp() / (std::f64::consts::TAU * variance).sqrt()
}
