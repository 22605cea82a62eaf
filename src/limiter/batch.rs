//! Many keys in one call, so that their cache misses overlap and they share a clock reading.

use crate::algorithm::{Bucket, Op};
use crate::budget::{Reading, Sighting};
use crate::limiter::BudgetRef;
use crate::raw::cold;
use crate::table::Fingerprint;
use crate::{AsKey, KeyedLimiter};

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
        let (inner, store) = (&self.inner, &self.inner.budgets);
        let key_of = |hash, rest| Fingerprint { hash, rest: Q::WIDE.then_some(rest) };
        let mut count = 0;
        for admitted in admitted[..len].chunks_mut(CHUNK) {
            let mut chunk = [(0, 0, 0); CHUNK];
            let chunk = &mut chunk[..admitted.len()];
            for (place, (key, cost)) in chunk.iter_mut().zip(&mut requests) {
                let key = key.fingerprint(&inner.seeds);
                store.table.prefetch(key);
                *place = (key.hash, key.rest.unwrap_or(0), cost);
            }
            // The version, the words, the clock and then the rule, as in a single check. A repeated key's
            // word goes stale, which its CAS finds out.
            let (meter, version) = (&store.meter, store.meter.version_if::<Bucket>());
            let mut seen = [None; CHUNK];
            for (seen, &(hash, rest, _)) in seen.iter_mut().zip(&*chunk) {
                let key = key_of(hash, rest);
                *seen = store.table.find(key).and_then(|slot| Some((slot, slot.cell(key).load()?)));
            }
            let now = meter.now();
            let rule =
                version.and_then(|version| Some((version, meter.packed_if_current(version)?)));
            for ((admitted, seen), &(hash, rest, cost)) in
                admitted.iter_mut().zip(&seen).zip(&*chunk)
            {
                let key = key_of(hash, rest);
                *admitted = if let (Some((slot, value)), Some((version, rule))) = (*seen, rule)
                    && let sighting = (Sighting { meter, cell: slot.cell(key), version, value })
                    && let Some(outcome) =
                        sighting.run_under::<Bucket>(rule, Op::check(cost), now, Reading::Quick)
                {
                    inner.reporting.answer(outcome.verdict).is_ok()
                } else {
                    cold();
                    BudgetRef { inner, key: Some(key) }.check_out_of_line(cost).is_ok()
                };
                count += usize::from(*admitted);
            }
        }
        count
    }
}
