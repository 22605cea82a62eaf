//! What surrounds a decision without changing the accounts: a name, shadow mode and metrics.

use super::answers::{Allowed, Denied};
use crate::algorithm::Verdict;
use crate::sync::{AtomicU8, Relaxed};

const SHADOW: u8 = 1;
const COUNTED: u8 = 2;

pub(crate) struct Reporting {
    pub(crate) name: &'static str,
    /// One byte, so that a limiter with neither tests once. Relaxed: it publishes nothing else.
    flags: AtomicU8,
    /// Registered at the first decision, so the recorder can be installed after the limiter is built.
    #[cfg(feature = "metrics")]
    counters: std::sync::OnceLock<[metrics::Counter; 3]>,
}

/// A counter cannot be left half changed, and a feature must not take this away from a limiter.
impl std::panic::RefUnwindSafe for Reporting {}

impl Reporting {
    pub(crate) fn new(name: &'static str, shadow: bool, counted: bool) -> Self {
        Self {
            name,
            flags: AtomicU8::new((u8::from(shadow) * SHADOW) | (u8::from(counted) * COUNTED)),
            #[cfg(feature = "metrics")]
            counters: std::sync::OnceLock::new(),
        }
    }

    /// The same settings, for a tier.
    pub(crate) fn twin(&self) -> Self {
        Self::new(self.name, self.is_shadow(), self.flags.load(Relaxed) & COUNTED != 0)
    }

    #[inline(always)]
    pub(crate) fn is_shadow(&self) -> bool {
        self.flags.load(Relaxed) & SHADOW != 0
    }

    pub(crate) fn set_shadow(&self, shadow: bool) {
        if shadow {
            self.flags.fetch_or(SHADOW, Relaxed);
        } else {
            self.flags.fetch_and(!SHADOW, Relaxed);
        }
    }

    #[inline(always)]
    pub(crate) fn named(&self, verdict: Verdict) -> Verdict {
        Verdict { name: self.name, ..verdict }
    }

    /// Counts the decision, and gives it as the caller is to see it.
    #[inline(always)]
    pub(crate) fn answer(&self, verdict: Verdict) -> Result<Allowed, Denied> {
        self.count(verdict.refusal.is_some());
        self.answer_uncounted(verdict)
    }

    /// For the fast path, which a limiter that counts never takes.
    #[inline(always)]
    pub(crate) fn answer_uncounted(&self, verdict: Verdict) -> Result<Allowed, Denied> {
        let verdict = self.named(verdict);
        if verdict.refusal.is_some() && !self.is_shadow() {
            Err(Denied(verdict))
        } else {
            Ok(Allowed(verdict))
        }
    }

    #[cfg(not(feature = "metrics"))]
    #[inline(always)]
    pub(crate) fn count(&self, _refused: bool) {}

    #[cfg(feature = "metrics")]
    #[inline(always)]
    pub(crate) fn count(&self, refused: bool) {
        if self.flags.load(Relaxed) & COUNTED != 0 {
            self.increment(refused);
        }
    }

    #[cfg(feature = "metrics")]
    #[cold]
    fn increment(&self, refused: bool) {
        let counter = |outcome| metrics::counter!("tickgate_decisions_total", "limit" => self.name, "outcome" => outcome);
        let counters =
            self.counters.get_or_init(|| ["admitted", "refused", "would_refuse"].map(counter));
        counters[usize::from(refused) + usize::from(refused && self.is_shadow())].increment(1);
    }
}
