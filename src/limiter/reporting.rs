//! What surrounds a decision without changing the accounts: a name, shadow mode and metrics.

#[cfg(feature = "metrics")]
use std::sync::Arc;

use super::answers::{Allowed, Denied};
#[cfg(feature = "metrics")]
use super::{counters::Counters, gauges::Gauge};
use crate::algorithm::{Reason, Verdict};
use crate::sync::{AtomicU8, Relaxed};

pub(crate) struct Reporting {
    pub(crate) name: &'static str,
    /// Relaxed: it publishes nothing else.
    shadow: AtomicU8,
    #[cfg(feature = "metrics")]
    counters: Option<Arc<Counters>>,
}

/// A counter cannot be left half changed, and a feature must not take this away from a limiter.
impl std::panic::RefUnwindSafe for Reporting {}
impl std::panic::UnwindSafe for Reporting {}

impl Reporting {
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn new(name: &'static str, shadow: bool, counted: bool) -> Self {
        Self {
            name,
            shadow: AtomicU8::new(shadow.into()),
            #[cfg(feature = "metrics")]
            counters: counted.then(Arc::default),
        }
    }

    /// The same settings and metrics, for a tier.
    pub(crate) fn twin(&self) -> Self {
        Self {
            name: self.name,
            shadow: AtomicU8::new(self.is_shadow().into()),
            #[cfg(feature = "metrics")]
            counters: self.counters.clone(),
        }
    }

    #[inline(always)]
    pub(crate) fn is_shadow(&self) -> bool {
        self.shadow.load(Relaxed) != 0
    }

    pub(crate) fn set_shadow(&self, shadow: bool) {
        self.shadow.store(shadow.into(), Relaxed);
    }

    #[inline(always)]
    pub(crate) fn named(&self, verdict: Verdict) -> Verdict {
        Verdict { name: self.name, ..verdict }
    }

    /// Counts the decision, and gives it as the caller is to see it.
    #[inline(always)]
    pub(crate) fn answer(&self, verdict: Verdict) -> Result<Allowed, Denied> {
        self.count(verdict.refusal);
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

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    #[inline(always)]
    pub(crate) fn count(&self, refusal: Option<Reason>) {
        #[cfg(feature = "metrics")]
        if let Some(counters) = &self.counters {
            counters.count(self.name, refusal, self.is_shadow());
        }
    }

    /// Sets what is published from the first decision on, if this limit is counted.
    #[cfg(feature = "metrics")]
    pub(crate) fn set_gauges(&self, gauges: impl FnOnce() -> Vec<Gauge>) {
        if let Some(counters) = &self.counters {
            *crate::sync::lock(&counters.gauges) = gauges();
        }
    }
}
