//! The general path to a budget. Direct and keyed limiters differ only in finding the word.
//!
//! `run` deals with everything. The `try_` functions are the same steps for one known rule: they take
//! no lock, and return a `Miss` for anything unusual.

use std::sync::Arc;

use super::group::{Group, Tier};
use super::overrides::Place;
use super::params::{BLOCKED, RuleType, Version, VersionedParams};
use super::set_aside::SetAside;
use super::stripes::{Stripes, for_any_receipt};
use super::word::{LoadedWord, Miss, Reading};
use crate::algorithm::{
    Algorithm, Bucket, InFlight, LogRule, Op, Outcome, Pack, Params, Rule, Unlimited, Verdict,
};
use crate::clock::Clock;
use crate::error::ConfigError;
use crate::key::Fingerprint;
use crate::sync::Lazy;
use crate::table::Cell;
use crate::time::Nanos;

/// The budgets of one limiter, or of one tier of it.
#[repr(C)]
pub(crate) struct Budgets {
    /// A direct limiter's rule and word. The tiers of a concurrency limit all count permits in one
    /// table, and each has its own limit here.
    pub(super) own: VersionedParams,
    /// `None` if there are no keys.
    pub(super) tier: Option<Arc<Tier>>,
    pub(super) clock: Clock,
    pub(super) group: Lazy<Arc<Group>>,
    pub(super) stripes: Lazy<Stripes>,
}

impl Budgets {
    /// `is_counted` keeps checks off the path that is too short to count them.
    pub(crate) fn new(
        setting: Algorithm,
        clock: Clock,
        is_keyed: bool,
        is_counted: bool,
    ) -> Result<Self, ConfigError> {
        if is_keyed {
            setting.expect_fixed("kept for each key")?;
        }
        let (group, now) = (Lazy::<Arc<Group>>::default(), clock.fresh());
        clock.used(now);
        let flags = if is_counted { Version::OUT_OF_LINE } else { 0 };
        let start = || start(setting, (0, flags), &clock, &group);
        let tier = if is_keyed { Some(group.force().add_tier(start()?)) } else { None };
        Ok(Self { own: start()?, tier, clock, group, stripes: Lazy::default() })
    }

    /// Budgets under another quota, for the same keys.
    pub(crate) fn new_tier(&self, setting: Algorithm) -> Result<Self, ConfigError> {
        let (shared, clock) = (self.group(), self.clock.clone());
        let group = Lazy::with(Arc::clone(self.group.force()));
        let _changing = shared.lock_changes();
        let flags = self.params().version().kept_flags();
        let start = || start(setting, (self.next_serial(), flags), &clock, &group);
        let own = start()?;
        let tier = match shared.unused_tier(&own.read().0) {
            _ if self.gives_permits() => self.tier.clone(),
            Some(tier) => {
                self.change_tier(&tier, setting, false);
                Some(tier)
            }
            None => Some(shared.add_tier(start()?)),
        };
        Ok(Self { own, tier, clock, group, stripes: Lazy::default() })
    }

    #[inline(always)]
    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    pub(crate) fn now(&self) -> Nanos {
        self.clock.fresh()
    }

    #[inline(always)]
    pub(crate) fn gives_permits(&self) -> bool {
        // No change of quota makes a limit into one on permits, or back.
        self.own.is::<InFlight>()
    }

    pub(crate) fn is_keyed(&self) -> bool {
        self.tier.is_some()
    }

    pub(crate) fn setting(&self) -> Algorithm {
        *self.params().lock()
    }

    /// The count and period of the key's quota.
    #[cfg(any(feature = "__request", feature = "tokio"))]
    pub(crate) fn rate(&self, key: Option<Fingerprint>) -> (u64, Nanos) {
        let own = key.and_then(|key| self.group().overrides.get()?.find(key));
        let (params, _) = own.map_or(self.params(), |place| place.params).read();
        (params.count, params.period)
    }

    /// Which rule seems to be in force, for choosing a quick path.
    #[inline(always)]
    pub(crate) fn rule_type(&self, has_key: bool) -> RuleType {
        self.params_for(has_key).rule_type()
    }

    /// Runs `op` on a tracked word, if the rule is an `R`. An op that gives back to a rate needs a
    /// fresh reading, and so `run`.
    #[inline(always)]
    pub(crate) fn try_run<R: Rule>(
        &self,
        key: Option<Fingerprint>,
        op: Op,
    ) -> Result<Outcome, Miss> {
        let loaded = self.load_word::<R>(self.params_for(key.is_some() && R::TIMED), key)?;
        let now = if R::TIMED { self.clock.now() } else { 0 };
        loaded.run(op, now, Reading::Quick(&self.clock)).ok_or(Miss::Other)
    }

    /// As `try_run`, for a check on a sliding log.
    #[inline(always)]
    pub(crate) fn try_log(&self, key: Option<Fingerprint>, cost: u64) -> Result<Outcome, Miss> {
        let loaded = self.load_word::<LogRule>(self.params_for(key.is_some()), key)?;
        self.group().logs().run(loaded, Op::check(cost), &self.clock, None).ok_or(Miss::Other)
    }

    #[inline(always)]
    fn params_for(&self, in_tier: bool) -> &VersionedParams {
        self.tier.as_deref().filter(|_| in_tier).map_or(&self.own, |tier| &tier.params)
    }

    /// The word of a key that is not blocked, if the rule in `params` is an `R`.
    #[inline(always)]
    fn load_word<'a, R: Pack>(
        &'a self,
        params: &'a VersionedParams,
        key: Option<Fingerprint>,
    ) -> Result<LoadedWord<'a, R>, Miss> {
        let version = params.quick_version().filter(|_| params.is::<R>()).ok_or(Miss::Other)?;
        let cell = self.find(key).ok_or(Miss::Key)?;
        let value = cell.load().filter(|value| value & BLOCKED == 0).ok_or(Miss::Other)?;
        let packed = Some(params.packed()).filter(|_| params.is_current(version));
        let rule = packed.and_then(R::unpack).ok_or(Miss::Other)?;
        Ok(LoadedWord { params, version, rule, cell, value })
    }

    /// Starts to bring a key's word into the cache.
    #[inline(always)]
    pub(crate) fn prefetch(&self, key: Fingerprint) {
        if let Some(tier) = &self.tier {
            tier.table.prefetch(key);
        }
    }

    #[inline(always)]
    fn find(&self, key: Option<Fingerprint>) -> Option<Cell<'_>> {
        match key {
            Some(key) => self.tier.as_deref()?.table.find(key).map(|(cell, _)| cell),
            None => Some(Cell::plain(&self.own.word)),
        }
    }

    /// The general path.
    #[inline(never)]
    pub(crate) fn run(&self, key: Option<Fingerprint>, op: Op) -> Outcome {
        let op = for_any_receipt(op);
        self.keep_time(self.params(), None);
        // Asked for again after the op, since a limiter's first change of quota makes it.
        let set_aside = || self.group.get().map(|group| &group.set_aside);
        let mut outcome = match op {
            Op::Reset => {
                if self.group.get().is_some() {
                    self.clear_past(key);
                }
                let outcome = self.run_anywhere(key, op);
                // A change of quota that reached the key meanwhile has set its old account aside.
                set_aside().inspect(|set_aside| set_aside.forget(key));
                outcome
            }
            Op::Refund { cost, of } => {
                let refund = || self.run_anywhere(key, op);
                SetAside::around_refund(set_aside, key, (cost, of), &self.clock, refund)
            }
            _ => self.run_anywhere(key, op),
        };
        if outcome.changed() {
            self.apply_lockout(key, op, &mut outcome);
            self.renew(outcome.now);
            self.renew_override(key, outcome.now);
        } else if let Op::Refund { of: Some(of), .. } = op
            && self.is_locked_out_by(key, of)
        {
            // Time got there first, but the request still did not count.
            self.apply_lockout(key, op, &mut outcome);
        }
        outcome
    }

    #[inline(never)]
    fn run_anywhere(&self, key: Option<Fingerprint>, op: Op) -> Outcome {
        if self.is_striped() { self.run_striped(op) } else { self.run_on_word(key, op) }
    }

    /// Runs `op` on the key's word, wherever that is, and does nothing else.
    #[inline(always)]
    pub(super) fn run_on_word(&self, key: Option<Fingerprint>, op: Op) -> Outcome {
        loop {
            let found = match key.zip(self.tier.as_deref()) {
                Some((key, tier)) => find_tracked(tier, self.params(), key)
                    .or_else(|| self.find_override(key))
                    .ok_or((key, tier)),
                None => Ok((Place::beside(&self.own), self.own.read())),
            };
            // `None`, here and below, if the key or the rule changed, and all must be read again.
            let outcome = match found {
                Ok(found) => self.run_in(found, key, op),
                // An unlimited quota tracks nobody, so it takes no lock either.
                Err((key, _)) if self.params().is::<Unlimited>() && self.group().lacks(key) => {
                    Some(Outcome::untouched(Verdict::UNLIMITED, self.clock.now()))
                }
                Err((key, tier)) => self.run_untracked(tier, key, op),
            };
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    fn find_override(&self, key: Fingerprint) -> Option<Found<'_>> {
        let place = self.group().overrides.get()?.find(key)?;
        self.keep_time(place.params, Some(key));
        Some((place, place.params.read()))
    }

    /// For a key that another tier tracks.
    #[inline(never)]
    pub(super) fn run_in_tier(&self, tier: &Tier, key: Fingerprint, op: Op) -> Option<Outcome> {
        self.run_in(find_tracked(tier, &tier.params, key)?, Some(key), op)
    }

    // Inlined, since an outcome is too large to pass up through several calls cheaply.
    #[inline(always)]
    fn run_in(&self, found: Found<'_>, key: Option<Fingerprint>, op: Op) -> Option<Outcome> {
        let (Place { params, cell }, (_, version)) = &found;
        let value = cell.load().filter(|_| params.is_current(*version))?;
        let run = |op, not_before| self.run_loaded(&found, value, op, not_before);
        if value & BLOCKED == 0 { run(op, 0) } else { self.run_blocked(key, op, run) }
    }

    #[inline(never)]
    fn run_loaded(
        &self,
        found: &Found<'_>,
        value: u64,
        op: Op,
        not_before: Nanos,
    ) -> Option<Outcome> {
        let &(Place { params, cell }, (ref read, version)) = found;
        let now = || self.clock.fresh().max(not_before);
        if let Some(rule) = <Bucket>::unpack(read.rule) {
            LoadedWord { params, version, rule, cell, value }.run(op, now(), Reading::Fresh)
        } else if let Some(rule) = read.word_rule() {
            LoadedWord { params, version, rule, cell, value }.run(op, now(), Reading::Fresh)
        } else {
            let loaded = LoadedWord { params, version, rule: read.log_rule()?, cell, value };
            self.group().logs().run(loaded, op, &self.clock, Some(not_before))
        }
    }

    /// The parameters of this limiter's quota.
    #[inline(always)]
    pub(super) fn params(&self) -> &VersionedParams {
        match &self.tier {
            Some(tier) if !self.gives_permits() => &tier.params,
            _ => &self.own,
        }
    }

    #[inline]
    pub(super) fn group(&self) -> &Group {
        self.group.force()
    }

    /// A count of permits reads the same under every limit, so those all have one serial.
    pub(super) fn next_serial(&self) -> u64 {
        if self.gives_permits() { 0 } else { self.group().next_serial() }
    }
}

/// Where a budget is, and the rule that it seemed to be under.
type Found<'a> = (Place<'a>, (Params, Version));

/// `None` also if the key's shard is yet to be converted.
#[inline(always)]
fn find_tracked<'a>(
    tier: &'a Tier,
    params: &'a VersionedParams,
    key: Fingerprint,
) -> Option<Found<'a>> {
    let read @ (_, version) = params.read();
    if version.has(Version::CONVERTING) && tier.table.stamp(key) != Some(version.tag()) {
        return None;
    }
    Some((Place { params, cell: tier.table.search(key)? }, read))
}

/// Parameters that start now, with the word of a budget that nobody has used.
pub(super) fn start(
    setting: Algorithm,
    serial_and_flags: (u64, u8),
    clock: &Clock,
    group: &Lazy<Arc<Group>>,
) -> Result<VersionedParams, ConfigError> {
    let now = clock.fresh();
    let params = setting.params(now, clock.wall_offset())?;
    let word = match params.word_rule() {
        Some(rule) => rule.with_spent(setting.spent_at_start()?, now),
        None => group.force().logs().add(Default::default()),
    };
    let versioned = VersionedParams::new(setting, &params, serial_and_flags, clock, now);
    Cell::plain(&versioned.word).store(word ^ versioned.version().tag());
    Ok(versioned)
}
