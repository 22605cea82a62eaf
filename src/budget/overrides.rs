//! Keys that have a rule of their own.
//!
//! Such a key is taken out of the main table, so its checks miss there and come here, and no other
//! tracked key pays for it. Setting and removing are done by one thread at a time, which holds the
//! key's shard in every tier, so a check that misses the key on its way finds it after the lock.

use std::sync::Arc;

use super::Budgets;
use super::meter::Meter;
use crate::algorithm::{AnyRule, Log, LogRule, Params, Rule, Tokens, round_up, tokens};
use crate::raw::Arena;
use crate::sync::{Acquire, AtomicU64, Mutex, Relaxed, Release, fence, lock};
use crate::table::{Cell, Entry, Fingerprint, Table, Tenants, Weight};
use crate::time::Nanos;

pub(super) struct Overrides {
    /// From keys to indexes in `seats`. It holds one table, from the first override on.
    index: Arena<Table>,
    /// Odd while a key is being added to the index, which can move others.
    additions: AtomicU64,
    seats: Arena<Seat>,
    unused: Mutex<Vec<u64>>,
}

/// One key's rule and word. It changes hands as a slot of the table does.
struct Seat {
    meter: Meter,
    word: AtomicU64,
    hash: AtomicU64,
}

impl Seat {
    fn cell(&self, key: Fingerprint) -> Cell<'_> {
        Cell::of(key, &self.word, &self.hash, None)
    }
}

impl Overrides {
    pub(super) fn new() -> Self {
        Self {
            index: Arena::new(),
            additions: AtomicU64::new(0),
            seats: Arena::new(),
            unused: Mutex::default(),
        }
    }

    /// Takes no lock, and so can miss a key that is being moved.
    #[inline]
    pub(super) fn find(&self, key: Fingerprint) -> Option<(&Meter, Cell<'_>)> {
        let seat = self.seats.get(self.index.get(0)?.search(key)?.load()? as usize)?;
        seat.cell(key).is_held().then(|| (&seat.meter, seat.cell(key)))
    }

    /// Certain, and takes a lock only while a key is being added.
    #[inline]
    pub(super) fn contains(&self, key: Fingerprint) -> bool {
        let Some(index) = self.index.get(0) else { return false };
        // Acquire: pairs with the Release at the end of `add`, and shows where it left the keys.
        let additions = self.additions.load(Acquire);
        if index.search(key).is_some() {
            return true;
        }
        // Acquire fence: pairs with the fence in `add`. A search that saw any move sees the count.
        fence(Acquire);
        let was_still = additions.is_multiple_of(2) && self.additions.load(Relaxed) == additions;
        !was_still && index.entry(key).cell().is_some()
    }

    pub(super) fn bytes(&self) -> usize {
        let unused = lock(&self.unused).capacity() * size_of::<u64>();
        unused + self.index.bytes() + self.index.get(0).map_or(0, Table::bytes) + self.seats.bytes()
    }

    fn add(&self, key: Fingerprint, seat: u64) {
        if self.index.get(0).is_none() {
            self.index.push(Arc::new(Table::new(key.rest.is_some(), usize::MAX, 0)));
        }
        self.additions.fetch_add(1, Relaxed);
        fence(Release);
        self.index.get(0).expect("it was just made").roomy_entry(key, self, 0).fill_past_max(seat);
        self.additions.fetch_add(1, Release);
    }

    fn seat(&self, index: u64) -> &Seat {
        self.seats.get(index as usize).expect("only indexes of seats are stored")
    }
}

/// The index's keys stay until they are removed.
impl Tenants for Overrides {
    fn weigh(&self, _cell: Cell<'_>, _now: Nanos) -> Weight {
        Weight::Pinned
    }

    fn idle_at(&self, _cell: Cell<'_>) -> Option<Nanos> {
        None
    }

    fn evict(&self, _cell: Cell<'_>, _now: Nanos, _heaviest: Weight) -> Option<Nanos> {
        None
    }
}

impl Budgets {
    /// Gives `key` a rule of its own, with the most that it has spent in any of `tiers`. Those are
    /// all the stores that share overrides with this one, and this one too.
    pub(crate) fn set_override(&self, tiers: &[&Self], key: Fingerprint, params: Params) {
        let overrides = &self.shared.overrides;
        if let Some((meter, cell)) = overrides.find(key) {
            return self.change(meter, || meter.publish(params), |visit| visit(cell));
        }
        let unused = lock(&overrides.unused).pop();
        let index = unused.unwrap_or_else(|| {
            let meter = self.meter_for(params);
            overrides.seats.push(Arc::new(Seat {
                meter,
                word: AtomicU64::new(0),
                hash: AtomicU64::new(0),
            })) as u64
        });
        let seat = overrides.seat(index);
        seat.meter.publish(params);

        let mut entries: Vec<Entry<'_>> = tiers.iter().map(|tier| tier.table.entry(key)).collect();
        let tracked = tiers
            .iter()
            .zip(&mut entries)
            .filter_map(|(tier, entry)| Some((&tier.meter, entry.remove()?)));
        let mut tracked: Vec<_> = tracked.collect();
        tracked.sort_by_cached_key(|&(meter, value)| self.spent(meter, value));
        let (meter, value) = tracked.pop().unwrap_or_else(|| (&self.meter, self.blank_value()));
        tracked.into_iter().for_each(|(_, value)| self.discard(value));
        seat.cell(key).occupy(self.carry(value, meter, &seat.meter));
        overrides.add(key, index);
    }

    /// Returns `key` to the rule of each of `tiers`, with what it has spent. Tells if it had an
    /// override.
    pub(crate) fn remove_override(&self, tiers: &[&Self], key: Fingerprint) -> bool {
        let overrides = &self.shared.overrides;
        let Some(index) = overrides.index.get(0).filter(|_| overrides.contains(key)) else {
            return false;
        };
        let now = self.meter.now();
        let entries: Vec<_> =
            tiers.iter().map(|tier| tier.table.roomy_entry(key, *tier, now)).collect();
        let index = index.entry(key).remove().expect("it was just there");
        let seat = overrides.seat(index);
        let value = seat.cell(key).take();
        let spent = self.spent(&seat.meter, value);
        if spent == 0 {
            self.discard(value);
        }
        // Even past `max_keys`, so that nothing is forgotten.
        for (tier, entry) in tiers.iter().zip(entries).filter(|_| spent > 0) {
            entry.fill_past_max(match &self.shared.logs {
                // There is one log to go round, so the other tiers get its sum.
                Some(logs) if !std::ptr::eq(*tier, self) => {
                    logs.add(Log::holding(round_up(spent), now))
                }
                _ => self.carry(value, &seat.meter, &tier.meter),
            });
        }
        lock(&overrides.unused).push(index);
        true
    }

    // No rule is changing while these run, so every value is of its meter's current version.

    fn blank_value(&self) -> u64 {
        match &self.shared.logs {
            Some(logs) => logs.add(Log::default()),
            None => self.blank().value(),
        }
    }

    fn spent(&self, meter: &Meter, value: u64) -> Tokens {
        let now = meter.fresh_now();
        if let Some(logs) = &self.shared.logs {
            return logs
                .lock(value)
                .map_or(0, |log| tokens(log.spent(meter.rule::<LogRule>().0, now)));
        }
        let (rule, version) = meter.rule::<AnyRule>();
        rule.spent(version.tag(value), now)
    }

    fn discard(&self, value: u64) {
        if let Some(logs) = &self.shared.logs
            && let Some(log) = logs.lock(value)
        {
            logs.free(value, log);
        }
    }

    /// A value of one meter as the other would hold it.
    fn carry(&self, value: u64, from: &Meter, to: &Meter) -> u64 {
        if let Some(logs) = &self.shared.logs {
            logs.expire(from, value);
            return value;
        }
        let ((old, old_version), (new, new_version)) =
            (from.rule::<AnyRule>(), to.rule::<AnyRule>());
        new_version.tag(new.convert(&old, old_version.tag(value), to.fresh_now()))
    }
}
