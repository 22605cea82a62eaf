//! A limiter's queues, by key, and what the rest of the limiter must tell them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::queue::Queue;
use super::target::Target;
use super::watch::Wakers;
use crate::algorithm::Op;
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
    /// The same queues, for another tier that counts its permits in the same budgets.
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

    /// Gives the budget's waiters what a refund, a release or a change of its quota has freed.
    /// The caller holds no lock, since this wakes them.
    #[cold]
    pub(crate) fn changed(&self, budget: Target<'_>) {
        if self.0.get().is_some() {
            self.with_queue(budget, |queue, wakers| catch_up(queue, budget, wakers));
        }
    }

    /// As `changed`, for every key.
    pub(crate) fn all_changed(&self, budget: Target<'_>) {
        let Some(queues) = self.0.get() else { return };
        let mut wakers = Wakers::default();
        for (&key, queue) in lock(&queues.by_key).iter_mut() {
            catch_up(queue, Target { key, ..budget }, &mut wakers);
        }
    }

    /// Forgets what was spent, apart from the front waiter's reservation.
    pub(crate) fn reset(&self, budget: Target<'_>) {
        if self.0.get().is_none() {
            budget.run(Op::Reset { keep: 0 });
            return self.changed(budget);
        }
        self.with_queue(budget, |queue, wakers| {
            queue.advance(budget, budget.now(), wakers);
            budget.run(Op::Reset { keep: queue.reserved() });
            catch_up(queue, budget, wakers);
        });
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
        if queue.is_empty() {
            by_key.remove(&budget.key);
        }
        if by_key.len() != count {
            self.0.force().count.store(by_key.len(), Relaxed);
        }
        result
    }
}

fn catch_up(queue: &mut Queue, budget: Target<'_>, wakers: &mut Wakers) {
    let now = budget.now();
    queue.retime(budget, now, wakers);
    queue.advance(budget, now, wakers);
}
