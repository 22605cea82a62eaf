//! The fast path: a check on a bucket that tracks the key.
//!
//! It reads one cache line of parameters, takes no lock and makes no call. For anything unusual it
//! changes nothing and returns `None`, and the general path decides.

use super::budgets::Budgets;
use super::overrides::Place;
use super::params::{Version, VersionedParams};
use crate::algorithm::{Bucket, Outcome, Pack, Reason, Step, Word};
use crate::clock::Clock;
use crate::key::Fingerprint;
use crate::raw::cold;
use crate::table::Cell;
use crate::time::{HORIZON, Nanos};

/// A bucket's word, loaded after its version.
#[derive(Clone, Copy)]
pub(crate) struct BucketWord<'a> {
    params: &'a VersionedParams,
    version: Version,
    cell: Cell<'a>,
    /// As the cell holds it. With the mark of a block, it reads as a vast debt.
    value: u64,
}

impl Budgets {
    /// A check that is timed by the TSC, and is not counted.
    #[inline(always)]
    pub(crate) fn check_inline(&self, key: Option<Fingerprint>, cost: u64) -> Option<Outcome> {
        let loaded = self.load::<true>(key)?;
        // One key is seldom fought over, and the loop would cost every key's check registers.
        loaded.check(cost, Clock::tsc_now(loaded.params.tsc_scale), key.is_none(), || true)
    }

    /// The same check on the cached clock, which a call would cost more than it saves.
    #[inline(always)]
    pub(crate) fn check_cached(&self, cost: u64) -> Option<Outcome> {
        let now = self.clock.cached_now()?;
        let version = Some(self.own.version()).filter(|it| !it.has(!Version::OUT_OF_LINE))?;
        let cell = Cell::plain(&self.own.word);
        let loaded = BucketWord { params: &self.own, version, cell, value: cell.load()? };
        loaded.check(
            cost,
            now,
            false,
            #[inline(always)]
            || loaded.is_recent(now) && !Clock::doubts_cached(|lag| loaded.fits(cost, now + lag)),
        )
    }

    /// The same check, for the limiters and keys that `check_inline` leaves: another clock, a
    /// small table, an override, or a new key.
    #[inline(always)]
    pub(crate) fn check_bucket(&self, key: Option<Fingerprint>, cost: u64) -> Option<Outcome> {
        let loaded = match self.load_bucket(key) {
            Some(loaded) => loaded,
            // The limiter's flags hold for its overrides too.
            None if self.params().quick_version().is_none() => return None,
            None if self.group.get()?.has_overrides() => self.load_override(key?)?,
            None => return self.try_new_key(key?, cost),
        };
        self.check_loaded(loaded, cost)
    }

    #[inline(always)]
    fn load_override(&self, key: Fingerprint) -> Option<BucketWord<'_>> {
        let Place { params, cell } = self.group.get()?.overrides.get()?.find(key)?;
        let version = Some(params.version()).filter(|it| !it.has(!Version::OUT_OF_LINE))?;
        Some(BucketWord { params, version, cell, value: cell.load()? })
    }

    #[inline(always)]
    pub(super) fn check_loaded(&self, loaded: BucketWord<'_>, cost: u64) -> Option<Outcome> {
        let now = self.clock.now();
        let fits_after = |lag| loaded.fits(cost, now + lag);
        // The TSC is as good here as it is inline.
        let is_sure = || self.clock.tsc_scale() != 0 || !self.clock.needs_fresh_reading(fits_after);
        loaded.check(cost, now, true, || loaded.is_recent(now) && is_sure())
    }

    /// For a caller that shares one clock reading between several checks.
    #[inline(always)]
    pub(crate) fn load_bucket(&self, key: Option<Fingerprint>) -> Option<BucketWord<'_>> {
        self.load::<false>(key)
    }

    #[inline(always)]
    fn load<const INLINE: bool>(&self, key: Option<Fingerprint>) -> Option<BucketWord<'_>> {
        let unless_flags =
            if INLINE { u8::MAX } else { !(Version::OUT_OF_LINE | Version::STRIPED) };
        let tier = if key.is_some() { Some(self.tier.as_deref()?) } else { None };
        let params = tier.map_or(&self.own, |tier| &tier.params);
        let version = Some(params.version()).filter(|version| !version.has(unless_flags))?;
        let (cell, value) = match tier.zip(key) {
            Some((tier, key)) if INLINE => tier.table.find_in_large(key)?,
            Some((tier, key)) => tier.table.find(key)?,
            None => (Cell::plain(&params.word), Cell::plain(&params.word).load()?),
        };
        Some(BucketWord { params, version, cell, value })
    }
}

/// A charge that has been worked out, and not yet made.
#[derive(Clone, Copy)]
pub(crate) struct Admission<'a> {
    loaded: BucketWord<'a>,
    rule: Bucket,
    after: Word,
    cost: u64,
    now: Nanos,
    /// What it would leave.
    pub(crate) remaining: u64,
}

impl<'a> BucketWord<'a> {
    /// Whether `cost` seems to fit at `now`.
    #[inline(always)]
    pub(super) fn fits(self, cost: u64, now: Nanos) -> bool {
        let rule = self.params.hot_bucket(self.version);
        let Some(supply) = supply_for(rule, cost, now) else { return false };
        rule.pass(self.word(), supply, cost).is_some()
    }

    /// Long after the last admission, the supply may be past its horizon.
    #[inline(always)]
    fn is_recent(self, now: Nanos) -> bool {
        now.saturating_sub(self.params.renew_at()) < HORIZON / 4
    }

    /// `None` is no refusal, since `now` may be older than the word.
    #[inline(always)]
    pub(crate) fn admission(self, cost: u64, now: Nanos) -> Option<Admission<'a>> {
        let rule = self.params.hot_bucket(self.version);
        let supply = supply_for(rule, cost, now)?;
        self.vouch(rule, supply, rule.pass(self.word(), supply, cost)?, cost, now)
    }

    /// `now` was read after the word, unless `may_refuse` says no.
    #[inline(always)]
    fn check(
        self,
        cost: u64,
        now: Nanos,
        retries: bool,
        may_refuse: impl FnOnce() -> bool,
    ) -> Option<Outcome> {
        let Self { params, version, .. } = self;
        let (rule, word) = (params.hot_bucket(version), self.word());
        let supply = supply_for(rule, cost, now)?;
        if let Some(mut after) = rule.pass(word, supply, cost) {
            let mut loaded = self;
            // A lost CAS leaves this core with the cache line, so it tries again at once. An old
            // reading can only admit less.
            loop {
                match loaded.vouch(rule, supply, after, cost, now)?.try_charge() {
                    Ok(outcome) => return Some(outcome),
                    Err(newer) => {
                        cold();
                        loaded.value = newer.filter(|_| retries)?;
                        after = rule.pass(loaded.word(), supply, cost)?;
                    }
                }
            }
        }
        // Not rare, but this keeps an admission's code in a straight line.
        cold();
        // Any other word may be from a later reading than ours, or a stranger's.
        let stands = rule.is_plainly_short(word, supply, cost)
            && !(version.follows_wall() && now > params.renew_at())
            && params.is_current(version)
            && may_refuse();
        let step = Step::new(version.tag(), word, word, cost, now, Some(Reason::RateExceeded));
        if stands { Some(Outcome::of(step, rule.pack(), now)) } else { None }
    }

    /// `None` if the rule has changed, or the general path has upkeep to do.
    #[inline(always)]
    fn vouch(
        self,
        rule: Bucket,
        supply: u64,
        after: Word,
        cost: u64,
        now: Nanos,
    ) -> Option<Admission<'a>> {
        if now > self.params.renew_at() || !self.params.is_current(self.version) {
            cold();
            return None;
        }
        Some(Admission {
            loaded: self,
            rule,
            after,
            cost,
            now,
            remaining: rule.left_by(after, supply),
        })
    }

    #[inline(always)]
    fn word(self) -> Word {
        self.value ^ self.version.tag()
    }
}

impl Admission<'_> {
    /// `None` if another thread has changed the word.
    #[inline(always)]
    pub(crate) fn charge(self) -> Option<Outcome> {
        self.try_charge().ok()
    }

    /// The error is the cell's newer value, if it is still the key's.
    #[inline(always)]
    fn try_charge(self) -> Result<Outcome, Option<u64>> {
        let Self { loaded, rule, after, cost, now, .. } = self;
        let tag = loaded.version.tag();
        loaded.cell.replace(loaded.value, after ^ tag)?;
        Ok(Outcome::of(Step::new(tag, loaded.word(), after, cost, now, None), rule.pack(), now))
    }
}

/// `None` for a cost of zero or one over the gate, and for a time before the rule began.
#[inline(always)]
fn supply_for(rule: Bucket, cost: u64, now: Nanos) -> Option<u64> {
    if cost == 1 || (cost > 1 && rule.fits_gate(cost)) { rule.supply_at(now) } else { None }
}
