//! A key that is not tracked: deciding for it under its shard's lock, and starting to track it.

use super::{Budgets, Logs, Outcome, Sighting, Version};
use crate::algorithm::Verdict;
use crate::algorithm::{Log, Op, Rule, Step, Unlimited, Word};
use crate::table::{Entry, Fingerprint, Full, Weight};
use crate::time::Nanos;
use crate::{Reason, WhenFull};

impl Budgets {
    /// `None`, here and below, if the key has turned up or moved, and must be looked up again.
    pub(super) fn run_untracked(&self, key: Fingerprint, op: Op) -> Option<Outcome> {
        // So that an unlimited quota, which tracks nobody, takes no lock either.
        if self.meter.version_if::<Unlimited>().is_some() && !self.shared.overrides.contains(key) {
            return Some(Outcome::untouched(Verdict::UNLIMITED, self.meter.now()));
        }
        let entry = self.vacant_entry(key)?;
        match &self.shared.logs {
            None => {
                let blank = self.blank();
                self.run_on_new_word(entry, op, blank.rule, blank.version, blank.word)
            }
            Some(logs) => self.run_on_new_log(logs, entry, op),
        }
    }

    /// The quick way to a new key's first decision, if the rule is an `R`.
    #[inline(always)]
    pub(crate) fn try_new_key<R: Rule>(&self, key: Fingerprint, op: Op) -> Option<Outcome> {
        // A key that is tracked, here or as an override, must not meet the lock.
        self.meter.version_if::<R>()?;
        if self.table.find(key).is_some() || self.shared.overrides.contains(key) {
            return None;
        }
        let entry = self.vacant_entry(key)?;
        let Sighting { version, value, .. } = self.sight::<R>(None)?;
        self.run_on_new_word(
            entry,
            op,
            self.meter.rule_of::<R>(version)?,
            version,
            version.untag(value)?,
        )
    }

    /// Locks the key's place, if it really is nowhere.
    #[inline(always)]
    fn vacant_entry(&self, key: Fingerprint) -> Option<Entry<'_>> {
        let entry = self.table.entry(key);
        (entry.cell().is_none() && !self.shared.overrides.contains(key)).then_some(entry)
    }

    /// The rule is read under the shard's lock, so a change of rule either comes before this or
    /// finds the new key when it visits the shard.
    #[inline(always)]
    fn run_on_new_word(
        &self,
        entry: Entry<'_>,
        op: Op,
        rule: impl Rule,
        version: Version,
        mut word: Word,
    ) -> Option<Outcome> {
        // If the clock has stepped back, a key that was forgotten is not yet full.
        if rule.is_idle(word, entry.forgotten_at()) {
            word = rule.with_spent(0, entry.forgotten_at());
        }
        let mut now = self.meter.now();
        if op.apply(&rule, version.0, word, now).refusal.is_some() {
            now = self.meter.fresh_now();
        }
        let outcome = Outcome::of(op.apply(&rule, version.0, word, now), rule.pack(), now);
        self.track(entry, op, outcome, || version.tag(outcome.receipt.after))
    }

    fn run_on_new_log(&self, logs: &Logs, entry: Entry<'_>, op: Op) -> Option<Outcome> {
        let (rule, now) = (self.meter.rule().0, self.meter.fresh_now());
        let forgotten_at = entry.forgotten_at();
        let mut log = if now < forgotten_at {
            Log::blocked_until(rule, forgotten_at)
        } else {
            Log::default()
        };
        let (Step { receipt, refusal }, figures) = logs.apply(rule, &mut log, op, now);
        let outcome = Outcome { verdict: Verdict::of(figures, refusal), receipt, now };
        self.track(entry, op, outcome, || logs.add(log))
    }

    /// Starts to track a key, unless the op left it as it was.
    #[inline(always)]
    fn track(
        &self,
        mut entry: Entry<'_>,
        op: Op,
        outcome: Outcome,
        value: impl FnOnce() -> u64,
    ) -> Option<Outcome> {
        if !outcome.changed() {
            return Some(outcome);
        }
        let now = outcome.now;
        let when_full = self.sizes.when_full;
        let heaviest = if when_full == WhenFull::EvictLightest {
            Weight::Spent(u128::MAX)
        } else {
            Weight::Idle
        };
        match entry.make_room(self, now, heaviest) {
            Ok(()) => {
                entry.fill(value());
                self.meter.clock.used(self.meter.reading_at(now));
                Some(outcome)
            }
            Err(Full::Moved) => None,
            Err(Full::Table(_))
                if when_full == WhenFull::Admit && !matches!(op, Op::Charge { .. }) =>
            {
                Some(Outcome::untouched(outcome.verdict, now))
            }
            Err(Full::Table(idle_at)) => {
                let wait = idle_at.map(|idle_at: Nanos| idle_at.saturating_sub(now));
                Some(Outcome::untouched(
                    Verdict::refused(Reason::TableFull, outcome.verdict.limit(), wait),
                    now,
                ))
            }
        }
    }
}
