//! A warm-up's warmth, and what it adds to the price of a request.

use super::account::{Account, Parts, State, TOKEN};
use crate::verbs::{Kind, Nanos};

const COLD_FACTOR: f64 = 3.0;

impl Account {
    /// Idle time cools a warm-up, over as long as it takes to warm. Under one cold interval does not.
    pub fn warmth(&self, at: Nanos) -> f64 {
        let Some((warmth, idle, cold_interval)) = self.idleness(at) else { return 0.0 };
        let cooling = idle - 8.0 * self.warmth_error();
        let cooled = if cooling >= cold_interval { cooling } else { 0.0 };
        (warmth - cooled + self.warmth_error()).clamp(0.0, 1.0)
    }

    pub fn is_cooling(&self, at: Nanos) -> bool {
        self.idleness(at).is_some_and(|(_, idle, cold_interval)| idle >= cold_interval)
    }

    /// Whether a warm-up has been idle for one cold interval, so that rounding decides if it cools.
    pub fn is_about_to_cool(&self, at: Nanos) -> bool {
        self.idleness(at).is_some_and(|(_, idle, cold_interval)| {
            (idle / cold_interval - 1.0).abs() < 1.0 / 512.0
        })
    }

    /// A warm-up's last warmth. Then its idle time and a cold interval, as shares of its period.
    fn idleness(&self, at: Nanos) -> Option<(f64, f64, f64)> {
        let (Kind::WarmUp { over }, &State::Bucket { paid_at, warmth }) = (self.kind, &self.state)
        else {
            return None;
        };
        let idle = (self.issued(at) - paid_at) as f64 / self.rate() as f64;
        Some((warmth, idle / over as f64, (COLD_FACTOR / self.tokens_to_warm()).min(1.0)))
    }

    /// The library keeps the warmth in 16 bits, and no finer than a 32,768th of a token.
    pub fn warmth_error(&self) -> f64 {
        let sign = if self.lean.has_exact_warmth { 0.0 } else { self.lean.pick(1.0, -1.0) };
        sign / 4_096.0 / self.tokens_to_warm().min(1.0)
    }

    /// By how much this model's price for one request to a warm-up is under the true one.
    pub fn price_error(&self) -> Parts {
        let Kind::WarmUp { .. } = self.kind else { return 0 };
        (self.warmth_error() / 4.0 * self.tokens_to_warm() * TOKEN as f64) as Parts
    }

    fn tokens_to_warm(&self) -> f64 {
        let Kind::WarmUp { over } = self.kind else { return 1.0 };
        over as f64 * self.count as f64 / self.period as f64
    }

    /// The warmth after `cost` more, and what that costs beyond its plain price. The price of a
    /// token falls in a line from the cold factor to 1, which it reaches at half warmth.
    pub fn warmed(&self, at: Nanos, cost: i128) -> (f64, Parts) {
        let Kind::WarmUp { .. } = self.kind else { return (0.0, 0) };
        let (tokens_to_warm, before) = (self.tokens_to_warm(), self.warmth(at));
        let after = (before + cost as f64 / tokens_to_warm).min(1.0);
        let area_left = |warmth: f64| (COLD_FACTOR - 1.0) * (0.5 - warmth).max(0.0).powi(2);
        let share = area_left(before) - area_left(after);
        let surcharge = (share * tokens_to_warm * TOKEN as f64) as Parts - self.price_error();
        let rounding = self.lean.pick(-1, 1) * self.precision() * self.rate();
        (after, surcharge.max(0) + rounding)
    }
}
