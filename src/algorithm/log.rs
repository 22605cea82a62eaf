//! The sliding log: the one algorithm whose state is not a word.
//!
//! Entries hold running totals, so the cost inside the window and the wait for any cost are each one
//! search, which starts at the oldest entry and nearly always ends there.

use std::collections::VecDeque;

use super::op::{Op, Receipt, Step};
use super::rule::{Pack, Packed, Tag};
use super::verdict::Reason;
use crate::quota::Quota;
use crate::time::{HORIZON, Nanos};

/// Every log may hold this many entries, whatever the others hold.
const FREE_ENTRIES: usize = 8;
/// Keeps the running totals, which wrap, less than a lap apart.
const MAX_HELD: u64 = u64::MAX / 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LogRule {
    pub(crate) limit: u64,
    period: Nanos,
}

impl LogRule {
    pub(super) fn new(quota: Quota) -> Self {
        Self {
            limit: if quota.refuses_all() { 0 } else { quota.count() },
            period: quota.period_nanos(),
        }
    }
}

impl Pack for LogRule {
    fn pack(&self) -> Packed {
        [Tag::Log.with([]), 0, self.limit, self.period, 0, 0, 0]
    }

    #[inline]
    fn unpack(parts: Packed) -> Option<Self> {
        Tag::Log.open(parts[0]).map(|[]| Self { limit: parts[2], period: parts[3] })
    }
}

#[derive(Clone, Copy)]
struct Entry {
    /// A clock's reading. One from a state file can be before the clock's zero.
    at: i64,
    /// All that was spent, up to and with this entry.
    total: u64,
}

impl Entry {
    #[inline(always)]
    fn expiry(&self, rule: LogRule) -> Nanos {
        self.at.wrapping_add(rule.period.cast_signed()).max(0).cast_unsigned()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Log {
    /// In order of time.
    entries: VecDeque<Entry>,
    /// The total before the first entry.
    base: u64,
    /// The total of the last.
    total: u64,
    /// Counts changes: it stands in for the word in a receipt.
    changes: u64,
}

impl Log {
    /// Runs `op`. `may_grow` is asked before the log takes that many more bytes. If it says no, the
    /// cost joins the newest entry, which then expires late: never too many, but perhaps too few.
    ///
    /// Behind a block, `now` is the block's end. Entries are dropped only by the `present`, since the
    /// block can be lifted.
    #[inline(always)]
    pub(crate) fn apply(
        &mut self,
        op: Op,
        rule: LogRule,
        (now, present): (Nanos, Nanos),
        may_grow: impl FnOnce(usize) -> bool,
    ) -> Step {
        let before = self.changes;
        let (cost, result) = match op {
            Op::Take { cost, max_wait } => (cost, self.grant(rule, now, cost, 0, max_wait)),
            Op::Look { cost, max_wait, ahead } => {
                (cost, self.grant(rule, now, cost, ahead, max_wait))
            }
            Op::TakeUpTo { least, most } => {
                let cost = self.remaining(rule, now).min(most).max(least);
                (cost, self.grant(rule, now, cost, 0, 0))
            }
            Op::Serve { cost, since } => {
                (cost, self.grant(rule, since.min(now), cost, 0, Nanos::MAX))
            }
            Op::Charge { cost } | Op::Overrun { cost } => (cost, Ok(now)),
            Op::Refund { cost, of } => {
                self.remove(rule, now, cost, of);
                (0, Ok(now))
            }
            Op::Reset => {
                self.remove(rule, now, u64::MAX, None);
                (0, Ok(now))
            }
            Op::Undo(last) | Op::Redate(last, _) if last.after != before => (0, Ok(now)),
            Op::Undo(last) => {
                self.remove(rule, now, last.cost, Some(last));
                // So that the charge before this one can be undone in its turn.
                self.changes = last.before;
                (0, Ok(now))
            }
            Op::Redate(last, at) => {
                self.remove(rule, now, last.cost, Some(last));
                (last.cost, Ok(at))
            }
        };
        let spends = !matches!(op, Op::Look { .. }) && cost > 0 && rule.limit != u64::MAX;
        // In a log's receipt, the version is the time of the entry that was charged.
        let mut entry_at = 0;
        if spends && let Ok(due) = result {
            self.expire(rule, due.min(present));
            entry_at = self.add(rule, due, cost, may_grow).cast_unsigned();
        }
        Step::new(entry_at, before, self.changes, cost, result.unwrap_or(now), result.err())
    }

    #[inline(always)]
    fn grant(
        &self,
        rule: LogRule,
        now: Nanos,
        cost: u64,
        ahead: u64,
        max_wait: Nanos,
    ) -> Result<Nanos, Reason> {
        // All that a check has to ask, nearly always: whether one expiry makes room, or none is needed.
        let oldest = self.entries.front().filter(|oldest| oldest.expiry(rule) <= now);
        let held = self.total.wrapping_sub(oldest.map_or(self.base, |oldest| oldest.total));
        if ahead == 0 && held.saturating_add(cost) <= rule.limit {
            return Ok(now);
        }
        let due = self.ready_at(rule, now, cost, ahead).ok_or(Reason::CostTooLarge)?;
        (due - now <= max_wait.min(HORIZON)).then_some(due).ok_or(Reason::RateExceeded)
    }

    /// When `cost` fits, if `ahead` is served first.
    pub(crate) fn ready_at(
        &self,
        rule: LogRule,
        now: Nanos,
        cost: u64,
        ahead: u64,
    ) -> Option<Nanos> {
        if cost == 0 || rule.limit == u64::MAX {
            return Some(now);
        }
        rule.limit.checked_sub(cost)?;
        // Each whole limit's worth in the queue takes one period.
        let wanted = ahead.saturating_add(cost);
        let periods = if wanted <= rule.limit { 0 } else { (wanted - 1) / rule.limit };
        let room = rule.limit - (wanted - periods * rule.limit);
        let ready = self.time_to_shed(rule, self.held().saturating_sub(room)).max(now);
        Some(ready.saturating_add(periods.saturating_mul(rule.period)))
    }

    #[inline(always)]
    pub(crate) fn spent(&self, rule: LogRule, now: Nanos) -> u64 {
        self.spent_after(self.expired(rule, now))
    }

    #[inline(always)]
    fn spent_after(&self, expired: usize) -> u64 {
        self.total.wrapping_sub(self.total_before(expired))
    }

    #[inline(always)]
    pub(crate) fn remaining(&self, rule: LogRule, now: Nanos) -> u64 {
        self.remaining_and_next_expiry(rule, now).0
    }

    /// `remaining`, and when the oldest entry that still counts expires.
    #[inline(always)]
    pub(crate) fn remaining_and_next_expiry(
        &self,
        rule: LogRule,
        now: Nanos,
    ) -> (u64, Option<Nanos>) {
        let expired = self.expired(rule, now);
        let spent = if rule.limit == u64::MAX { 0 } else { self.spent_after(expired) };
        (rule.limit.saturating_sub(spent), self.entries.get(expired).map(|it| it.expiry(rule)))
    }

    /// When it holds no more than the limit.
    pub(crate) fn debt_ends_at(&self, rule: LogRule) -> Nanos {
        self.time_to_shed(rule, self.held().saturating_sub(rule.limit))
    }

    /// When the oldest `cost` has expired.
    fn time_to_shed(&self, rule: LogRule, cost: u64) -> Nanos {
        if cost == 0 {
            return 0;
        }
        self.entries[self.search(|entry| entry.total.wrapping_sub(self.base) < cost)].expiry(rule)
    }

    #[inline]
    pub(crate) fn full_at(&self, rule: LogRule) -> Nanos {
        self.entries.back().map_or(0, |newest| newest.expiry(rule))
    }

    /// The time and the cost of each entry.
    pub(super) fn entries(&self) -> impl ExactSizeIterator<Item = (i64, u64)> {
        let entries = self.entries.iter().enumerate();
        entries.map(|(nth, entry)| (entry.at, entry.total.wrapping_sub(self.total_before(nth))))
    }

    /// A log with one entry.
    pub(crate) fn holding(cost: u64, at: Nanos) -> Self {
        let mut entries = VecDeque::with_capacity(FREE_ENTRIES);
        entries.push_back(Entry { at: at.cast_signed(), total: cost.min(MAX_HELD) });
        Self { entries, total: cost.min(MAX_HELD), ..Self::default() }
    }

    /// A log whose whole limit is spent until `at`, for a key whose past may have been forgotten.
    pub(crate) fn spent_until(rule: LogRule, at: Nanos) -> Self {
        Self::holding(rule.limit, at.saturating_sub(rule.period))
    }

    /// The heap that counts against the limiter's total.
    #[inline]
    pub(crate) fn extra_bytes(&self) -> usize {
        self.entries.capacity().saturating_sub(FREE_ENTRIES) * size_of::<Entry>()
    }

    /// The heap that every log in use has.
    pub(crate) const FREE_BYTES: usize = FREE_ENTRIES * size_of::<Entry>();

    #[inline(always)]
    fn held(&self) -> u64 {
        self.total.wrapping_sub(self.base)
    }

    #[inline(always)]
    fn total_before(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(self.base, |last| self.entries[last].total)
    }

    #[inline(always)]
    fn expired(&self, rule: LogRule, now: Nanos) -> usize {
        self.search(|entry| entry.expiry(rule) <= now)
    }

    /// How many entries at the front are `early`.
    #[inline(always)]
    fn search(&self, early: impl Fn(&Entry) -> bool) -> usize {
        if self.entries.front().is_some_and(&early) {
            self.entries.partition_point(early)
        } else {
            0
        }
    }

    /// Drops the entries that have left the window.
    #[inline(always)]
    pub(crate) fn expire(&mut self, rule: LogRule, now: Nanos) {
        while let Some(oldest) = self.entries.front().filter(|oldest| oldest.expiry(rule) <= now) {
            self.base = oldest.total;
            self.entries.pop_front();
        }
        if self.entries.capacity() > FREE_ENTRIES.max(8 * self.entries.len()) {
            self.entries.shrink_to(FREE_ENTRIES.max(2 * self.entries.len()));
        }
    }

    /// Returns the time of the entry that the cost went into.
    #[inline(always)]
    fn add(
        &mut self,
        rule: LogRule,
        at: Nanos,
        cost: u64,
        may_grow: impl FnOnce(usize) -> bool,
    ) -> i64 {
        self.changes += 1;
        let (len, at) = (self.entries.len(), at.cast_signed());
        let total = self.total.wrapping_add(cost.min(MAX_HELD - self.held()));
        self.total = total;
        // A reading older than the newest entry is dated with it.
        let is_later = self.entries.back().is_none_or(|newest| newest.at < at);
        if is_later && (len < self.entries.capacity() || self.grow(rule, at, may_grow)) {
            self.entries.push_back(Entry { at, total });
        } else if let Some(newest) = self.entries.back_mut() {
            *newest = Entry { at: newest.at.max(at), total };
            return newest.at;
        }
        at
    }

    #[cold]
    fn grow(&mut self, rule: LogRule, at: i64, may_grow: impl FnOnce(usize) -> bool) -> bool {
        let len = self.entries.len();
        if len < FREE_ENTRIES {
            self.entries.reserve_exact(FREE_ENTRIES - len);
            return true;
        }
        // Admissions alone need no more entries than the limit; `charge` must not either.
        let is_reserved = at.abs_diff(self.entries[0].at) >= rule.period;
        let grows = (is_reserved || len as u64 <= rule.limit) && may_grow(len * size_of::<Entry>());
        if grows {
            self.entries.reserve_exact(len);
        }
        grows
    }

    /// Takes `cost` out of the entry that was charged, or with no receipt out of the newest ones.
    /// An entry that has expired has nothing left to give back.
    fn remove(&mut self, rule: LogRule, now: Nanos, cost: u64, of: Option<Receipt>) {
        let (expired, len) = (self.expired(rule, now), self.entries.len());
        let find =
            |of: Receipt| self.entries.binary_search_by_key(&of.version.cast_signed(), |it| it.at);
        let last = of.map_or(len.checked_sub(1), |of| find(of).ok());
        let Some(last) = last.filter(|&last| last >= expired && cost > 0) else { return };
        self.changes += 1;
        let base = self.base;
        let held_to_last = self.entries[last].total.wrapping_sub(base);
        let first = if of.is_some() { last } else { expired };
        let kept =
            held_to_last.saturating_sub(cost).max(self.total_before(first).wrapping_sub(base));
        let mut emptied =
            self.entries.partition_point(|entry| entry.total.wrapping_sub(base) < kept);
        if kept > 0 {
            self.entries[emptied].total = base.wrapping_add(kept);
            emptied += 1;
        }
        for later in self.entries.range_mut(last + 1..) {
            later.total = later.total.wrapping_sub(held_to_last - kept);
        }
        self.entries.drain(emptied..last + 1);
        self.total = self.total.wrapping_sub(held_to_last - kept);
    }
}

/// From what `entries` gave. It keeps times in order and within range, whatever it is given.
impl FromIterator<(i64, u64)> for Log {
    fn from_iter<Entries: IntoIterator<Item = (i64, u64)>>(entries: Entries) -> Self {
        let mut log = Self { entries: VecDeque::with_capacity(FREE_ENTRIES), ..Self::default() };
        for (at, cost) in entries.into_iter().filter(|&(_, cost)| cost > 0) {
            let earliest = log.entries.back().map_or(i64::MIN, |newest| newest.at);
            log.total = log.total.saturating_add(cost).min(MAX_HELD);
            let at = at.clamp(earliest, i64::MAX - 2 * HORIZON.cast_signed());
            log.entries.push_back(Entry { at, total: log.total });
        }
        log
    }
}
