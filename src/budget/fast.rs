//! The fast path: a check on a bucket that tracks the key.
//!
//! It reads 64 bytes of parameters, takes no lock and makes no call. For anything unusual it
//! changes nothing, and a slower path decides.

use super::budgets::Budgets;
use super::group::Tier;
use super::overrides::Place;
use super::params::{Version, VersionedParams};
use super::word::Miss;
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
    pub(super) version: Version,
    cell: Cell<'a>,
    /// As the cell holds it. With the mark of a block, it reads as a vast debt.
    value: u64,
}

impl Budgets {
    /// A check that is timed by the TSC, is not counted, and whose key is near its home bucket.
    #[inline(always)]
    pub(crate) fn check_inline(&self, key: Option<Fingerprint>, cost: u64) -> Option<Outcome> {
        let loaded = self.load::<true>(key, 0).ok()?;
        // One key is seldom fought over, and the loop would cost every key's check registers.
        loaded.check(cost, Clock::tsc_now(loaded.params.tsc_scale), key.is_none(), || true)
    }

    /// A direct limiter's check that reads no TSC, and so is over before a call would be.
    #[inline(always)]
    pub(crate) fn check_without_tsc(&self, cost: u64) -> Option<Outcome> {
        if self.is_striped() {
            return self.spend_from_stripe(cost);
        }
        let now = self.clock.cached_now()?;
        let loaded = BucketWord::beside(&self.own, Version::OUT_OF_LINE)?;
        loaded.check(
            cost,
            now,
            false,
            #[inline(always)]
            || {
                loaded.is_recent(now)
                    && !Clock::doubts_cached(
                        #[inline(always)]
                        |lag| loaded.fits(cost, now + lag),
                    )
            },
        )
    }

    /// As `check_inline`, on any clock, counted or not, and wherever the key is in the table.
    #[inline(always)]
    pub(crate) fn check_bucket(
        &self,
        key: Option<Fingerprint>,
        cost: u64,
    ) -> Result<Outcome, Miss> {
        self.check_loaded(self.load::<false>(key, Version::OUT_OF_LINE)?, cost).ok_or(Miss::Other)
    }

    /// For a key that has just been missed: it has an override, or is new.
    #[inline(always)]
    pub(crate) fn check_untracked(&self, key: Fingerprint, cost: u64) -> Option<Outcome> {
        let Some(overrides) = self.group.get()?.overrides_in_use() else {
            return self.try_new_key(key, cost);
        };
        let Place { params, cell } = overrides.find(key)?;
        let version = params.version_with_only(Version::OUT_OF_LINE)?;
        self.check_loaded(BucketWord { params, version, cell, value: cell.load()? }, cost)
    }

    #[inline(always)]
    pub(super) fn check_loaded(&self, loaded: BucketWord<'_>, cost: u64) -> Option<Outcome> {
        let now = self.clock.now();
        loaded.check(cost, now, true, || {
            let fits_after = |lag| loaded.fits(cost, now + lag);
            // The TSC is as good here as it is inline.
            loaded.is_recent(now)
                && (self.clock.tsc_scale() != 0 || !self.clock.needs_fresh_reading(fits_after))
        })
    }

    /// For a caller that shares one clock reading between several checks.
    #[inline(always)]
    pub(crate) fn load_bucket<const NEAR_HOME: bool>(
        &self,
        key: Option<Fingerprint>,
    ) -> Result<BucketWord<'_>, Miss> {
        self.load::<NEAR_HOME>(key, Version::OUT_OF_LINE | Version::STRIPED)
    }

    /// The key's word, if the version has no flags but some of `allowed`. `NEAR_HOME` cuts the search
    /// short, for code that is inlined into the caller.
    #[inline(always)]
    fn load<const NEAR_HOME: bool>(
        &self,
        key: Option<Fingerprint>,
        allowed: u8,
    ) -> Result<BucketWord<'_>, Miss> {
        let Some(key) = key else {
            return BucketWord::beside(&self.own, allowed).ok_or(Miss::Other);
        };
        let Tier { params, table } = self.tier.as_deref().ok_or(Miss::Other)?;
        let version = params.version_with_only(allowed).ok_or(Miss::Other)?;
        let found = if NEAR_HOME { table.find_near_home(key) } else { table.find(key) };
        let (cell, value) = found.ok_or(Miss::Key)?;
        Ok(BucketWord { params, version, cell, value })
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
    /// The word that is kept beside the parameters.
    #[inline(always)]
    pub(super) fn beside(params: &'a VersionedParams, allowed: u8) -> Option<Self> {
        let (version, cell) = (params.version_with_only(allowed)?, Cell::plain(&params.word));
        Some(Self { params, version, cell, value: cell.load()? })
    }

    /// Whether `cost` seems to fit at `now`.
    #[inline(always)]
    pub(super) fn fits(self, cost: u64, now: Nanos) -> bool {
        let Some((rule, supply)) = self.rule_and_supply(cost, now) else { return false };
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
        let (rule, supply) = self.rule_and_supply(cost, now)?;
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
        let ((rule, supply), word) = (self.rule_and_supply(cost, now)?, self.word());
        if let Some(mut after) = rule.pass(word, supply, cost) {
            let mut loaded = self;
            loop {
                let admission = loaded.vouch(rule, supply, after, cost, now)?;
                let (value, outcome) = admission.value_and_outcome();
                if !retries {
                    return admission.charge();
                }
                let Err(newer) = loaded.cell.replace(loaded.value, value) else {
                    return Some(outcome);
                };
                // A lost CAS leaves this core with the cache line, so it tries again at once. An old
                // reading can only admit less.
                cold();
                loaded.value = newer?;
                after = rule.pass(loaded.word(), supply, cost)?;
            }
        }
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

    /// `None` for a cost of zero or one over the gate, and for a time before the rule began.
    #[inline(always)]
    fn rule_and_supply(self, cost: u64, now: Nanos) -> Option<(Bucket, u64)> {
        let found @ (rule, _) = self.params.hot_bucket(self.version, now)?;
        if cost == 1 || (cost > 1 && rule.fits_gate(cost)) { Some(found) } else { None }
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
        let (value, outcome) = self.value_and_outcome();
        if self.loaded.cell.replace_once(self.loaded.value, value) { Some(outcome) } else { None }
    }

    /// The value to store, and the outcome once that is done.
    #[inline(always)]
    pub(super) fn value_and_outcome(self) -> (u64, Outcome) {
        let Self { loaded, rule, after, cost, now, .. } = self;
        let tag = loaded.version.tag();
        let step = Step::new(tag, loaded.word(), after, cost, now, None);
        (after ^ tag, Outcome::of(step, rule.pack(), now))
    }
}
