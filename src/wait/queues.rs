//! A limiter's queues, by key, and what the rest of the limiter must tell them.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::queue::Queue;
use super::target::Target;
use super::watch::Wakers;
use crate::key::Fingerprint;
use crate::sync::{AtomicUsize, Lazy, Mutex, Relaxed, lock, try_lock};

type ByKey = BTreeMap<Option<Fingerprint>, Queue>;

/// Takes no memory until somebody waits.
#[derive(Default)]
pub(crate) struct WaitQueues(Lazy<Arc<Queues>>);

#[derive(Default)]
struct Queues {
    /// How many budgets have a queue. Relaxed: the one ordering that matters, a new waiter against
    /// a refund or a release, goes through the budget's word, which both write.
    count: AtomicUsize,
    by_key: Mutex<ByKey>,
}

impl WaitQueues {
    /// The same queues, for another tier.
    pub(crate) fn share(&self) -> Self {
        Self(Lazy::with(Arc::clone(self.0.force())))
    }

    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(self.0.force()).addr()
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.get().is_none_or(|queues| queues.count.load(Relaxed) == 0)
    }

    #[inline]
    pub(crate) fn has_waiters(&self, key: Option<Fingerprint>) -> bool {
        !self.is_empty() && lock(&self.0.force().by_key).contains_key(&key)
    }

    /// How many are waiting, and the cost of those that have come to their budget.
    #[cfg(feature = "metrics")]
    pub(crate) fn totals(&self) -> (usize, u128) {
        let Some(queues) = self.0.get() else { return (0, 0) };
        let add = |(count, cost), queue: &Queue| (count + queue.len(), cost + queue.ready_cost);
        lock(&queues.by_key).values().fold((0, 0), add)
    }

    /// Serves the budget's waiters, after permits were released. The caller holds no lock, here and
    /// below, since this wakes them.
    #[cold]
    pub(crate) fn serve(&self, budget: Target<'_>) {
        self.with_queue(budget, |queue, wakers| queue.advance(budget, budget.now(), wakers));
    }

    /// Runs a refund, and gives the waiters what it frees. It takes no lock if nobody waits.
    #[inline]
    pub(crate) fn around_refund<T>(&self, budget: Target<'_>, refund: impl FnOnce() -> T) -> T {
        self.around(budget, budget.key..=budget.key, false, refund)
    }

    /// Runs a reset, a block or a change of quota for `keys`, and has their waiters reserve afresh.
    pub(crate) fn around_change<T>(
        &self,
        budget: Target<'_>,
        keys: impl RangeBounds<Option<Fingerprint>> + Clone,
        change: impl FnOnce() -> T,
    ) -> T {
        self.around(budget, keys, true, change)
    }

    fn around<T>(
        &self,
        budget: Target<'_>,
        keys: impl RangeBounds<Option<Fingerprint>> + Clone,
        is_new_start: bool,
        change: impl FnOnce() -> T,
    ) -> T {
        // A change that writes no word has only the lock to order it against a new waiter.
        let needs_lock = || if is_new_start { self.0.get().is_some() } else { !self.is_empty() };
        if needs_lock() {
            return self.recalled(budget, keys, is_new_start, change);
        }
        let result = change();
        if needs_lock() {
            // A waiter came meanwhile, so the change may have been made on top of its reservation.
            self.recalled(budget, keys, true, || ());
        }
        result
    }

    /// Runs `change` with the reservations out of the budgets, so that it does not take them for
    /// spending. Checks are kept out until the waiters have been served again.
    #[cold]
    fn recalled<T>(
        &self,
        budget: Target<'_>,
        keys: impl RangeBounds<Option<Fingerprint>> + Clone,
        is_new_start: bool,
        change: impl FnOnce() -> T,
    ) -> T {
        let mut wakers = Wakers::default();
        let mut by_key = lock(&self.0.force().by_key);
        for (&key, queue) in by_key.range_mut(keys.clone()) {
            let budget = Target { key, ..budget };
            queue.advance(budget, budget.now(), &mut wakers);
            // Those that are waiting for another budget have no turn here to keep.
            if queue.ready_cost > 0 {
                budget.keep_for_waiters(true);
            }
            queue.recall(budget, is_new_start);
        }
        let result = change();
        for (&key, queue) in by_key.range_mut(keys) {
            let budget = Target { key, ..budget };
            queue.advance(budget, budget.now(), &mut wakers);
            budget.keep_for_waiters(false);
        }
        result
    }

    /// Takes back the permits of futures that nobody polls, and tells if the queue moved. It never
    /// waits for the lock, so a refused check can call it.
    #[cold]
    pub(crate) fn reclaim(&self, budget: Target<'_>) -> bool {
        let mut wakers = Wakers::default();
        let Some(mut by_key) = try_lock(&self.0.force().by_key) else { return false };
        let queue = by_key.get_mut(&budget.key);
        queue.is_some_and(|queue| queue.advance(budget, budget.now(), &mut wakers))
    }

    /// Runs `work` under the lock, and wakes those that it names after the lock is released.
    pub(super) fn with_queue<T>(
        &self,
        budget: Target<'_>,
        work: impl FnOnce(&mut Queue, &mut Wakers) -> T,
    ) -> T {
        let mut wakers = Wakers::default();
        let mut by_key = lock(&self.0.force().by_key);
        let count = by_key.len();
        let queue = by_key.entry(budget.key).or_default();
        let result = work(queue, &mut wakers);
        if queue.len() == 0 {
            by_key.remove(&budget.key);
        }
        if by_key.len() != count {
            self.0.force().count.store(by_key.len(), Relaxed);
        }
        result
    }
}
