//! A limiter's queues, by key, and what the rest of the limiter must tell them.

use std::collections::BTreeMap;

use super::queue::Queue;
use super::target::Target;
use super::watch::Wakers;
use crate::algorithm::Op;
use crate::key::Fingerprint;
use crate::sync::{AtomicUsize, Mutex, Relaxed, lock};

type ByKey = BTreeMap<Option<Fingerprint>, Queue>;

#[derive(Default)]
pub(crate) struct WaitQueues {
    /// How many budgets have a queue. Relaxed: the one ordering that matters, a new waiter against
    /// a refund or a release, goes through the budget's word, which both write.
    count: AtomicUsize,
    by_key: Mutex<ByKey>,
}

impl WaitQueues {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    #[inline]
    pub(crate) fn has_waiters(&self, key: Option<Fingerprint>) -> bool {
        !self.is_empty() && lock(&self.by_key).contains_key(&key)
    }

    /// Gives the budget's waiters what a refund, a release or a change of its quota has freed.
    /// The caller holds no lock, since this wakes them.
    #[cold]
    pub(crate) fn changed(&self, budget: Target<'_>) {
        self.with_queue(budget, |queue, wakers| catch_up(queue, budget, wakers));
    }

    /// As `changed`, for every key.
    pub(crate) fn all_changed(&self, budget: Target<'_>) {
        let mut wakers = Wakers::default();
        for (&key, queue) in lock(&self.by_key).iter_mut() {
            catch_up(queue, Target { key, ..budget }, &mut wakers);
        }
    }

    /// Forgets what was spent, apart from the front waiter's reservation.
    pub(crate) fn reset(&self, budget: Target<'_>) {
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
        let Ok(mut by_key) = self.by_key.try_lock() else { return false };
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
        let mut by_key = lock(&self.by_key);
        let count = by_key.len();
        let queue = by_key.entry(budget.key).or_default();
        let result = work(queue, &mut wakers);
        if queue.is_empty() {
            by_key.remove(&budget.key);
        }
        if by_key.len() != count {
            self.count.store(by_key.len(), Relaxed);
        }
        result
    }
}

fn catch_up(queue: &mut Queue, budget: Target<'_>, wakers: &mut Wakers) {
    let now = budget.now();
    queue.retime(budget, now, wakers);
    queue.advance(budget, now, wakers);
}
