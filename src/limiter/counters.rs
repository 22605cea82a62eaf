//! One limit's metrics, shared by its tiers.

use std::sync::OnceLock;

use metrics::{Counter, counter};

use super::gauges::{self, Gauge};
use crate::algorithm::Reason;
use crate::sync::{Mutex, lock};

/// Everything is registered at the first decision, so the recorder can be installed after the
/// limiter is built.
#[derive(Default)]
pub(super) struct Counters {
    /// Admitted, refused, and refused in shadow mode.
    decisions: OnceLock<[Counter; 3]>,
    /// By reason. Each is registered when it first comes up, since most never do.
    refusals: [OnceLock<Counter>; Reason::Blocked as usize + 1],
    pub(super) gauges: Mutex<Vec<Gauge>>,
}

impl Counters {
    #[cold]
    pub(super) fn count(&self, limit: &'static str, refusal: Option<Reason>, is_shadow: bool) {
        let [admitted, refused, would_refuse] = self.decisions.get_or_init(|| {
            gauges::publish(limit, std::mem::take(&mut lock(&self.gauges)));
            ["admitted", "refused", "would_refuse"].map(
                |outcome| counter!("tickgate_decisions_total", "limit" => limit, "outcome" => outcome),
            )
        });
        match refusal {
            None => admitted.increment(1),
            Some(_) if is_shadow => would_refuse.increment(1),
            Some(reason) => {
                refused.increment(1);
                let register = || counter!("tickgate_refusals_total", "limit" => limit, "reason" => label(reason));
                self.refusals[reason as usize].get_or_init(register).increment(1);
            }
        }
    }
}

/// A new reason also needs its place in `refusals`.
fn label(reason: Reason) -> &'static str {
    match reason {
        Reason::RateExceeded => "rate_exceeded",
        Reason::CostTooLarge => "cost_too_large",
        Reason::QueueFull => "queue_full",
        Reason::TableFull => "table_full",
        Reason::TooManyInFlight => "too_many_in_flight",
        Reason::NeedsPermit => "needs_permit",
        Reason::Unavailable => "unavailable",
        Reason::MissingKey => "missing_key",
        Reason::Blocked => "blocked",
    }
}
