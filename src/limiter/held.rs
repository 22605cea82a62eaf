//! The permits of one request, which go back when it ends.

use std::cell::Cell;
use std::sync::Arc;

use super::budget_ref::BudgetRef;
use super::controller::Sample;
use super::inner::LimiterInner;
use crate::algorithm::Receipt;
use crate::key::Fingerprint;
use crate::sync::MODEL;

/// Permits that go back on drop.
pub(crate) struct Held {
    /// `None` only during the drop.
    inner: Option<Arc<LimiterInner>>,
    key: Option<Fingerprint>,
    count: u64,
    /// Only for an adaptive limit.
    sample: Option<Sample>,
}

thread_local! {
    /// The reference that this thread's last permit had, for its next. Counting one up and down
    /// costs as much as the permit itself. Only for a limiter with no keys, which is about 600
    /// bytes to keep alive.
    static SPARE: Cell<Option<Arc<LimiterInner>>> = const { Cell::new(None) };
}

impl Held {
    /// `None` unless the receipt is for permits.
    #[inline(always)]
    pub(crate) fn new(budget: BudgetRef<'_>, receipt: Receipt) -> Option<Self> {
        if !budget.gives_permits() || !receipt.changed() {
            return None;
        }
        let spare =
            if budget.key.is_none() { SPARE.try_with(Cell::take).ok().flatten() } else { None };
        let inner = match spare {
            Some(spare) if Arc::ptr_eq(&spare, budget.inner) => spare,
            _ => Arc::clone(budget.inner),
        };
        let sample = inner.common.adaptive.is_on().then(|| Sample {
            taken_at: inner.budgets.clock().now(),
            in_flight: receipt.after,
            has_failed: false,
        });
        Some(Self { inner: Some(inner), key: budget.key, count: receipt.cost, sample })
    }

    pub(crate) fn fail(&mut self) {
        if let Some(sample) = &mut self.sample {
            sample.has_failed = true;
        }
    }
}

impl Drop for Held {
    #[inline]
    fn drop(&mut self) {
        let Some(inner) = self.inner.take() else { return };
        if let Some(sample) = self.sample {
            // Before the release, which serves the waiters under the new limit.
            inner.common.adaptive.record(&inner.budgets, sample);
        }
        if self.key.is_some() || MODEL {
            return BudgetRef { inner: &inner, key: self.key }.release(self.count);
        }
        BudgetRef { inner: &inner, key: None }.release(self.count);
        // If the thread is ending, the reference is simply dropped.
        let _ = SPARE.try_with(|spare| spare.set(Some(inner)));
    }
}
