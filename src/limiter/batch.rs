//! Many keys in one call, so that their cache misses overlap and they share a clock reading.

use super::budget_ref::BudgetRef;
use super::keyed::KeyedLimiter;
use crate::budget::Admission;
use crate::key::AsKey;
use crate::raw::cold;

/// About as many cache misses as a core can have under way.
const CHUNK: usize = 32;

impl<K> KeyedLimiter<K> {
    /// Checks each `(key, cost)` in order, writes whether it was admitted to the same place in
    /// `admitted`, and returns how many were.
    ///
    /// The result is that of one `check_n` after another, and the bound is the same. It is faster
    /// on a large table, since 32 keys at a time share one clock reading and one wait for memory.
    ///
    /// ```
    /// use tickgate::{KeyedLimiter, Quota};
    ///
    /// let flows = KeyedLimiter::<u64>::new(Quota::per_hour(3_000));
    /// let packets = [(7, 1_500), (8, 40), (7, 1_500), (7, 1)];
    /// let mut admitted = [false; 4];
    /// assert_eq!(flows.check_batch(packets, &mut admitted), 3);
    /// assert_eq!(admitted, [true, true, true, false]);
    /// ```
    ///
    /// # Panics
    ///
    /// If `admitted` is shorter than `requests`, before anything is charged.
    #[track_caller]
    pub fn check_batch<Q: AsKey<K>>(
        &self,
        requests: impl IntoIterator<Item = (Q, u64), IntoIter: ExactSizeIterator>,
        admitted: &mut [bool],
    ) -> usize {
        let mut requests = requests.into_iter();
        let (len, room) = (requests.len(), admitted.len());
        assert!(len <= room, "expected room for {len} results, found {room}");
        let (inner, budgets) = (&self.inner, &self.inner.budgets);
        let mut count = 0;
        for admitted in admitted[..len].chunks_mut(CHUNK) {
            let mut chunk = [None; CHUNK];
            for (place, (key, cost)) in chunk.iter_mut().zip(&mut requests) {
                let key = inner.fingerprint(&key);
                budgets.prefetch(key);
                *place = Some((key, cost));
            }
            // It is older than the words, so it serves only to admit. A refusal reads the clock again.
            let now = budgets.clock().now();
            for (admitted, (key, cost)) in admitted.iter_mut().zip(chunk.into_iter().flatten()) {
                let key = Some(key);
                *admitted = if let Ok(loaded) = budgets.load_bucket::<false>(key)
                    && loaded.admission(cost, now).and_then(Admission::charge).is_some()
                {
                    inner.reporting.count(None);
                    true
                } else {
                    cold();
                    BudgetRef { inner, key }.check(cost).is_ok()
                };
                count += usize::from(*admitted);
            }
        }
        count
    }
}
