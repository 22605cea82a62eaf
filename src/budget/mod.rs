//! A limiter's budgets. Direct and keyed differ only in finding the word.

mod logs;
mod meter;
mod newcomer;
mod overrides;
mod sighting;
mod tenants;

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use logs::Logs;
use meter::{Meter, Snapshot, Version};
use overrides::Overrides;
pub(crate) use sighting::{Outcome, Reading, Sighting};

use crate::algorithm::{Algorithm, AnyRule, Family, Log, LogRule, Op, Params, Rule};
use crate::clock::Clock;
use crate::sync::AtomicU64;
use crate::table::{Cell, Fingerprint, Table};
use crate::time::{HORIZON, Nanos};
use crate::{ConfigError, WhenFull};

pub(crate) struct Budgets {
    /// A direct limiter's budget. In a keyed one, the budget that every new key starts from.
    word: CachePadded<AtomicU64>,
    pub(crate) meter: Meter,
    pub(crate) table: Table,
    pub(crate) sizes: Sizes,
    shared: Arc<Shared>,
}

/// What a limiter and its tiers have in common.
struct Shared {
    logs: Option<Logs>,
    overrides: Overrides,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// Whether keys take 128 bits; `None` if there are no keys.
    pub(crate) wide_keys: Option<bool>,
    pub(crate) max_keys: usize,
    pub(crate) preallocated: usize,
    pub(crate) when_full: WhenFull,
    pub(crate) max_log_bytes: usize,
}

impl Budgets {
    pub(crate) fn new(
        algorithm: &Algorithm,
        clock: Clock,
        sizes: Sizes,
    ) -> Result<Self, ConfigError> {
        let logs = (algorithm.family() == Family::Log).then(|| Logs::new(sizes.max_log_bytes));
        let shared = Arc::new(Shared { logs, overrides: Overrides::new() });
        // So that the horizon is a reading too.
        let origin = clock.now().min(Nanos::MAX - HORIZON);
        Self::assemble(algorithm, Meter::new(algorithm.params()?, clock, origin), sizes, shared)
    }

    /// A store with budgets of its own, and this one's clock and overrides.
    pub(crate) fn tier(&self, algorithm: &Algorithm) -> Result<Self, ConfigError> {
        let sizes = Sizes { preallocated: 0, ..self.sizes };
        Self::assemble(
            algorithm,
            self.meter_for(algorithm.params()?),
            sizes,
            Arc::clone(&self.shared),
        )
    }

    fn meter_for(&self, params: Params) -> Meter {
        Meter::new(params, self.meter.clock.clone(), self.meter.origin)
    }

    fn assemble(
        algorithm: &Algorithm,
        meter: Meter,
        sizes: Sizes,
        shared: Arc<Shared>,
    ) -> Result<Self, ConfigError> {
        let value = match &shared.logs {
            Some(logs) => logs.add(Log::default()),
            None => {
                let (rule, version) = meter.rule::<AnyRule>();
                version.tag(rule.with_spent(algorithm.spent_at_start()?, 0))
            }
        };
        let table = match sizes.wide_keys {
            Some(is_wide) => Table::new(is_wide, sizes.max_keys, sizes.preallocated),
            None => Table::unused(),
        };
        Ok(Self { word: CachePadded::new(AtomicU64::new(value)), meter, table, sizes, shared })
    }

    /// The quick way to a budget. `None` if the rule is no `R` or the key is not tracked:
    /// `run` deals with everything.
    #[inline(always)]
    pub(crate) fn sight<R: Rule>(&self, key: Option<Fingerprint>) -> Option<Sighting<'_>> {
        let version = self.meter.version_if::<R>()?;
        let cell = self.find(key)?;
        Some(Sighting { meter: &self.meter, cell, version, value: cell.load()? })
    }

    /// The quick way to a sliding log's decision.
    #[inline(always)]
    pub(crate) fn try_log(&self, key: Option<Fingerprint>, op: Op) -> Option<Outcome> {
        self.meter.version_if::<LogRule>()?;
        self.shared.logs.as_ref()?.run(&self.meter, self.find(key)?, op, Reading::Quick)
    }

    #[inline(always)]
    fn find(&self, key: Option<Fingerprint>) -> Option<Cell<'_>> {
        match key {
            Some(key) => self.table.find(key).map(|slot| slot.cell(key)),
            None => Some(Cell::plain(&self.word)),
        }
    }

    /// The count and period of the key's quota.
    #[cfg(feature = "tower")]
    pub(crate) fn rate(&self, key: Option<Fingerprint>) -> (u64, Nanos) {
        let own = key.and_then(|key| self.shared.overrides.find(key));
        own.map_or(&self.meter, |(meter, _)| meter).rate()
    }

    pub(crate) fn run(&self, key: Option<Fingerprint>, op: Op) -> Outcome {
        loop {
            let outcome = match key {
                None => self.run_in(&self.meter, Cell::plain(&self.word), op),
                Some(key) => self.run_keyed(key, op),
            };
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    /// `None`, here and below, if the key moved and must be looked up again.
    fn run_keyed(&self, key: Fingerprint, op: Op) -> Option<Outcome> {
        if let Some(cell) = self.table.search(key) {
            return self.run_in(&self.meter, cell, op);
        }
        if let Some((meter, cell)) = self.shared.overrides.find(key) {
            return self.run_in(meter, cell, op);
        }
        self.run_untracked(key, op)
    }

    fn run_in(&self, meter: &Meter, cell: Cell<'_>, op: Op) -> Option<Outcome> {
        match &self.shared.logs {
            None => meter.run(cell, op),
            Some(logs) => logs.run(meter, cell, op, Reading::Fresh),
        }
    }

    #[inline]
    fn blank(&self) -> Snapshot {
        self.meter.read(Cell::plain(&self.word)).expect("a plain cell is never vacant")
    }

    /// Puts a rule in force for every budget. One caller at a time. `around` gets the one short step
    /// at which the rule takes effect, and must run it.
    pub(crate) fn change_rule(&self, params: Params, around: impl FnOnce(&dyn Fn())) {
        self.change(
            &self.meter,
            || around(&|| self.meter.publish(params)),
            |visit| {
                visit(Cell::plain(&self.word));
                self.table.for_each(|_, cell| visit(cell));
            },
        );
    }

    /// Changes the rule of `meter`, whose cells `each_cell` visits.
    fn change(&self, meter: &Meter, publish: impl FnOnce(), each_cell: impl Fn(&dyn Fn(Cell<'_>))) {
        if let Some(logs) = &self.shared.logs {
            // A log holds plain times and costs, which any rule can read.
            each_cell(&|cell| cell.load().into_iter().for_each(|index| logs.expire(meter, index)));
            publish();
        } else {
            publish();
            each_cell(&|cell| _ = meter.read(cell));
        }
    }

    /// The heap that this store and its tiers share.
    pub(crate) fn shared_bytes(&self) -> usize {
        size_of::<Shared>()
            + self.shared.overrides.bytes()
            + self.shared.logs.as_ref().map_or(0, Logs::bytes)
    }
}
