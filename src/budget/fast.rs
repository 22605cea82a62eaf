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
        loaded.check(cost, Clock::tsc_now(loaded.params.tsc_scale), || true)
    }

    /// The same check, for the limiters and keys that `check_inline` leaves.
    #[inline(always)]
    pub(crate) fn check_on_any_clock(
        &self,
        key: Option<Fingerprint>,
        cost: u64,
    ) -> Option<Outcome> {
        self.check_loaded(self.load_bucket(key)?, cost)
    }

    /// The same check, for a key whose override is a bucket.
    #[inline(always)]
    pub(crate) fn check_override(&self, key: Option<Fingerprint>, cost: u64) -> Option<Outcome> {
        let Place { params, cell } = self.group.get()?.overrides.get()?.find(key?)?;
        // The limiter's flags hold for its overrides too.
        self.params().quick_version()?;
        let version =
            Some(params.version()).filter(|version| !version.has(!Version::OUT_OF_LINE))?;
        self.check_loaded(BucketWord { params, version, cell, value: cell.load()? }, cost)
    }

    #[inline(always)]
    fn check_loaded(&self, loaded: BucketWord<'_>, cost: u64) -> Option<Outcome> {
        let now = self.clock.now();
        let fits_after = |lag| loaded.fits(cost, now + lag);
        // So long after the last admission, the supply may be past its horizon.
        let is_recent = || now.saturating_sub(loaded.params.renew_at()) < HORIZON / 4;
        loaded.check(cost, now, || is_recent() && !self.clock.needs_fresh_reading(fits_after))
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

impl BucketWord<'_> {
    /// Whether `cost` seems to fit at `now`.
    #[inline(always)]
    pub(crate) fn fits(self, cost: u64, now: Nanos) -> bool {
        let rule = self.params.hot_bucket(self.version);
        supply_for(rule, cost, now)
            .and_then(|supply| rule.pass(self.word(), supply, cost))
            .is_some()
    }

    /// Admits or does nothing, since `now` may be older than the word.
    #[inline(always)]
    pub(crate) fn admit(self, cost: u64, now: Nanos) -> Option<Outcome> {
        self.check(cost, now, || false)
    }

    /// `now` was read after the word, unless `may_refuse` says no.
    #[inline(always)]
    fn check(self, cost: u64, now: Nanos, may_refuse: impl FnOnce() -> bool) -> Option<Outcome> {
        let Self { params, version, cell, value } = self;
        let (rule, word) = (params.hot_bucket(version), self.word());
        let supply = supply_for(rule, cost, now)?;
        let (after, refusal) = if let Some(after) = rule.pass(word, supply, cost) {
            if now > params.renew_at() || !params.is_current(version) {
                cold();
                return None;
            }
            cell.replace(value, after ^ version.tag()).ok()?;
            (after, None)
        } else {
            // Not rare, but this keeps an admission's code in a straight line.
            cold();
            // Any other word may be from a later reading than ours, or a stranger's.
            let stands = rule.is_plainly_short(word, supply, cost)
                && !(version.follows_wall() && now > params.renew_at())
                && params.is_current(version)
                && may_refuse();
            (stands.then_some(word)?, Some(Reason::RateExceeded))
        };
        Some(Outcome::of(
            Step::new(version.tag(), word, after, cost, now, refusal),
            rule.pack(),
            now,
        ))
    }

    #[inline(always)]
    fn word(self) -> Word {
        self.value ^ self.version.tag()
    }
}

/// `None` for a cost of zero or one over the gate, and for a time before the rule began.
#[inline(always)]
fn supply_for(rule: Bucket, cost: u64, now: Nanos) -> Option<u64> {
    if cost == 1 || (cost > 1 && rule.fits_gate(cost)) { rule.supply_at(now) } else { None }
}
