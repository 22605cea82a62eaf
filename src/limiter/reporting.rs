//! What surrounds a decision without changing the accounts: a name, shadow mode and metrics.

use std::sync::Arc;

use super::answers::{Allowed, Denied};
#[cfg(feature = "metrics")]
use super::{counters::Counters, gauges::Gauge};
use crate::algorithm::{Reason, Verdict};
use crate::sync::{AtomicU8, Relaxed};

pub(crate) struct Reporting {
    /// `None` for a limit with no name.
    label: Option<Arc<Label>>,
    /// Relaxed: it publishes nothing else.
    shadow: AtomicU8,
}

struct Label {
    name: &'static str,
    #[cfg(feature = "metrics")]
    counters: Option<Box<Counters>>,
}

/// A counter cannot be left half changed, and a feature must not take this away from a limiter.
impl std::panic::RefUnwindSafe for Reporting {}
impl std::panic::UnwindSafe for Reporting {}

impl Reporting {
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn new(name: &'static str, shadow: bool, counted: bool) -> Self {
        let label = || Label {
            name,
            #[cfg(feature = "metrics")]
            counters: counted.then(Box::default),
        };
        Self {
            label: (!name.is_empty()).then(|| label().into()),
            shadow: AtomicU8::new(shadow.into()),
        }
    }

    /// The same settings and metrics, for a tier.
    pub(crate) fn twin(&self) -> Self {
        Self { label: self.label.clone(), shadow: AtomicU8::new(self.is_shadow().into()) }
    }

    /// Empty if it has none.
    #[inline(always)]
    pub(crate) fn name(&self) -> &'static str {
        self.label.as_ref().map_or("", |label| label.name)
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
        Verdict { name: self.name(), ..verdict }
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
        if let Some(counters) = self.counters() {
            counters.count(self.name(), refusal, self.is_shadow());
        }
    }

    #[cfg(feature = "metrics")]
    #[inline(always)]
    fn counters(&self) -> Option<&Counters> {
        self.label.as_ref()?.counters.as_deref()
    }

    /// Sets what is published from the first decision on, if this limit is counted.
    #[cfg(feature = "metrics")]
    pub(crate) fn set_gauges(&self, gauges: impl FnOnce() -> Vec<Gauge>) {
        if let Some(counters) = self.counters() {
            *crate::sync::lock(&counters.gauges) = gauges();
        }
    }
}
