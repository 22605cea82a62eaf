//! Tells the table what its keys weigh.

use super::Budgets;
use crate::algorithm::{AnyRule, Log, LogRule, Rule, Word};
use crate::table::{Cell, Tenants, Weight};
use crate::time::Nanos;

impl Tenants for Budgets {
    #[inline]
    fn weigh(&self, cell: Cell<'_>, now: Nanos) -> Weight {
        let weight = match &self.shared.logs {
            None => self.meter.read(cell).map(|seen| weigh_word(&seen.rule, seen.word, now)),
            Some(logs) => logs.open(cell).map(|(_, log)| weigh_log(self.meter.rule().0, &log, now)),
        };
        weight.unwrap_or(Weight::Pinned)
    }

    fn idle_at(&self, cell: Cell<'_>) -> Option<Nanos> {
        match &self.shared.logs {
            None => self.meter.read(cell).and_then(|seen| match seen.rule {
                AnyRule::InFlight(_) => None,
                rule => Some(rule.idle_at(seen.word)),
            }),
            Some(logs) => logs.open(cell).map(|(_, log)| log.full_at(self.meter.rule().0)),
        }
    }

    #[inline]
    fn evict(&self, cell: Cell<'_>, now: Nanos, heaviest: Weight) -> Option<Nanos> {
        let Some(logs) = &self.shared.logs else {
            let seen = self.meter.read(cell)?;
            let (rule, word) = (seen.rule, seen.word);
            // A sweep asks this of every key, and needs no more than the quicker question.
            let may_go = match heaviest {
                Weight::Idle => rule.is_idle(word, now),
                _ => weigh_word(&rule, word, now) <= heaviest,
            };
            return (may_go && cell.vacate(seen.value())).then(|| rule.idle_at(word));
        };
        let (index, log) = logs.open(cell)?;
        let rule = self.meter.rule().0;
        (weigh_log(rule, &log, now) <= heaviest && cell.vacate(index)).then(|| {
            let idle_at = log.full_at(rule).min(now);
            logs.free(index, log);
            idle_at
        })
    }
}

#[inline(always)]
fn weigh_word(rule: &AnyRule, word: Word, now: Nanos) -> Weight {
    if rule.is_idle(word, now) {
        Weight::Idle
    } else if rule.remaining(word, now) == 0 || matches!(rule, AnyRule::InFlight(_)) {
        Weight::Pinned
    } else {
        Weight::Spent(rule.spent(word, now))
    }
}

fn weigh_log(rule: LogRule, log: &Log, now: Nanos) -> Weight {
    match log.spent(rule, now) {
        0 => Weight::Idle,
        spent if spent >= rule.limit => Weight::Pinned,
        spent => Weight::Spent(spent.into()),
    }
}
