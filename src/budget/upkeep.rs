//! The little that must be done from time to time, with no thread to do it.
//!
//! About ten times a second an admission takes the general path, and comes here. Nothing here waits
//! for a lock: what cannot be done now is done next time.

use super::budgets::Budgets;
use super::change::Owner;
use super::eviction::SAMPLE;
use super::group::{Group, TierShard};
use super::overrides::Place;
use super::params::{Version, VersionedParams};
use crate::algorithm::Correction;
use crate::clock::MARK_EVERY;
use crate::key::Fingerprint;
use crate::sync::{MODEL, try_lock};
use crate::time::{Nanos, SECOND};

/// How long a key has been idle before its memory is worth a sweep.
const LINGER: Nanos = if MODEL { 0 } else { 60 * SECOND };
/// A sweep takes tens of microseconds. The rarer the checks, the more sweeps each one does.
const MAX_SWEEPS: u64 = 16;
const SET_ASIDE_PER_SWEEP: usize = 128;

impl Budgets {
    /// Before an op: keeps the rule to the wall clock, and inside its horizon. `key` is given for an
    /// override.
    #[inline]
    pub(super) fn keep_time(&self, params: &VersionedParams, key: Option<Fingerprint>) {
        let (now, last_used) = (self.clock.now(), params.renew_at());
        let version = params.version();
        let has_lost_tsc = !version.has(Version::OUT_OF_LINE) && self.clock.tsc_scale() == 0;
        if has_lost_tsc && let Some(locked) = params.try_lock() {
            params.set_flags(&locked, Version::OUT_OF_LINE, true);
        }
        if now > last_used && (version.follows_wall() || params.read().0.is_old(now)) {
            self.correct(params, key, now, last_used);
        }
    }

    #[cold]
    fn correct(
        &self,
        params: &VersionedParams,
        key: Option<Fingerprint>,
        now: Nanos,
        last_used: Nanos,
    ) {
        let Some(locked) = params.try_lock() else { return };
        match params.read().0.correction(now, last_used, || self.clock.wall_offset()) {
            Correction::None => drop(locked),
            Correction::Shift(shifted) => {
                params.adjust(&locked, &shifted);
                drop(locked);
            }
            Correction::Restart(shifted) => {
                let group = self.group();
                let Some(_changing) = try_lock(&group.changing) else { return };
                params.adjust(&locked, &shifted);
                drop(locked);
                match key.map(|key| group.overrides.force().get(key)) {
                    None => self.change_own(self.setting(), false),
                    Some(None) => return,
                    Some(Some(place)) => {
                        let setting = *place.params.lock();
                        self.change_cell(place, Owner::Key(key), setting, false);
                    }
                }
            }
        }
        match key {
            None => self.renew(now),
            Some(_) => params.set_renew_at(now + MARK_EVERY),
        }
    }

    /// As `renew`, for a key's override if it has one. Other keys see to the upkeep, and one key may
    /// come seldom, so this lasts longer.
    #[inline]
    pub(super) fn renew_override(&self, key: Option<Fingerprint>, now: Nanos) {
        let place = key.and_then(|key| self.group().overrides.get()?.find(key));
        if let Some(Place { params, .. }) = place
            && now > params.renew_at()
            && !params.version().follows_wall()
            && !params.read().0.is_old(now)
        {
            params.set_renew_at(now + LINGER);
        }
    }

    /// After an op that changed a budget: lets the quick paths go on for a while, and frees memory.
    #[inline]
    pub(super) fn renew(&self, now: Nanos) {
        let params = self.params();
        // The fast path does not look out for the horizon.
        if now > params.renew_at() && !params.read().0.is_old(now) {
            self.clock.used(now);
            params.set_renew_at(now + MARK_EVERY);
            if self.group.get().is_some_and(|group| group.free_memory(now)) {
                params.set_renew_at(now);
            }
        }
    }
}

impl Group {
    /// Samples one shard a second, and goes on at once while that finds memory to free. Tells if
    /// there is likely to be more.
    #[cold]
    fn free_memory(&self, now: Nanos) -> bool {
        let Some(mut upkeep) = try_lock(&self.changing) else { return false };
        let since = now.saturating_sub(upkeep.last_at);
        if since < SECOND && !upkeep.is_behind {
            return false;
        }
        let sweeps = (2 + since / SECOND).min(MAX_SWEEPS);
        upkeep.last_at = now;
        upkeep.is_behind = self.set_aside.drop_idle(sweeps as usize * SET_ASIDE_PER_SWEEP, now);
        if !self.has_logs() && !self.tiers.iter().any(|tier| tier.table.can_shrink()) {
            return upkeep.is_behind;
        }
        let (mut swept, mut laps) = (0, 0);
        while swept < sweeps
            && laps < 2
            && let Some((tier, at)) = upkeep.cursor.get(self)
        {
            let (next, was_of_use) = match tier.table.try_lock(at) {
                Some(keys) => {
                    let (params, version) = tier.params.read();
                    let shard = &mut TierShard { keys, params, version };
                    let was_of_use = self.tidy(shard, now);
                    (shard.keys.next(), was_of_use)
                }
                None if tier.table.has_shard(at) => break,
                None => (at.next_width(), None),
            };
            laps += usize::from(upkeep.cursor.advance(self, next));
            match was_of_use {
                Some(false) => return upkeep.is_behind,
                Some(true) => swept += 1,
                None => {}
            }
        }
        upkeep.is_behind |= swept == sweeps;
        upkeep.is_behind
    }

    /// Sweeps the shard if half of it is idle, and merges it if it can. `None` if it has nothing to
    /// show either way.
    fn tidy(&self, shard: &mut TierShard<'_>, now: Nanos) -> Option<bool> {
        let (len, long_ago) = (shard.keys.len(), now.saturating_sub(LINGER));
        let is_swept = len > 0 && 2 * self.count_idle(shard, long_ago) >= len.min(SAMPLE);
        if is_swept {
            self.sweep(shard, long_ago);
        }
        let is_merged = shard.keys.shrink();
        (is_swept || is_merged || len > 0).then_some(is_swept || is_merged)
    }
}
