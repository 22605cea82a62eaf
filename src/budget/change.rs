//! Changing a quota, for every key or for one, while checks go on.

use std::sync::Arc;

use super::budgets::{Budgets, start};
use super::group::{Change, Moving, Tier};
use super::overrides::Place;
use super::params::{Version, VersionedParams};
use super::room::Room;
use crate::algorithm::{Account, Algorithm, Params};
use crate::error::ConfigError;
use crate::key::Fingerprint;
use crate::sync::{Relaxed, lock};

const VALID: &str = "the setting was validated";

/// What a cell is the budget of.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    Key(Option<Fingerprint>),
    /// Every key of a tier that has not been seen yet.
    Newcomers,
}

impl Budgets {
    /// What `setting` comes to in this limiter.
    pub(crate) fn resolve(&self, setting: Algorithm) -> Result<Algorithm, ConfigError> {
        let setting = setting.replacing(&self.setting())?;
        if self.is_keyed() {
            setting.expect_fixed("kept for each key")?;
        }
        setting.validate().map(|()| setting)
    }

    /// Puts a setting in force for every budget.
    pub(crate) fn reconfigure(&self, setting: Algorithm) -> Result<(), ConfigError> {
        self.without_stripes(|| {
            let _changing = self.group().lock_changes();
            let setting = self.resolve(setting)?;
            if !self.relabel(self.params(), setting) {
                self.change_own(setting, false);
            }
            Ok(())
        })
    }

    /// Sets the limit of a concurrency limiter, for a caller that must not wait. Tells if it could.
    pub(crate) fn set_permits(&self, permits: u32) -> bool {
        let params = self.params_now(crate::algorithm::Concurrency::new(permits).into());
        self.own.try_lock().map(|locked| self.own.adjust(&locked, &params)).is_some()
    }

    /// Cuts the debt of every key to one burst and one lockout, in every tier.
    pub(crate) fn forgive_debt(&self) {
        if self.gives_permits() {
            return;
        }
        let group = self.group();
        let _changing = group.lock_changes();
        let forgive = |place: Place<'_>, key| {
            let setting = *place.params.lock();
            self.change_cell(place, Owner::Key(key), setting, true);
        };
        if self.tier.is_none() {
            forgive(Place::beside(&self.own), None);
        }
        for tier in group.tiers.iter() {
            let setting = *tier.params.lock();
            self.change_tier(tier, setting, true);
        }
        if let Some(overrides) = group.overrides.get() {
            let places =
                overrides.keys().into_iter().filter_map(|key| Some((overrides.get(key)?, key)));
            places.for_each(|(place, key)| forgive(place, Some(key)));
        }
        let now = self.now();
        group
            .set_aside
            .for_each(now, |_, former| former.state = former.account().forgive_debt(now));
        if let Some(blocks) = group.blocks.get() {
            blocks.cut_lockouts(self.one_lockout_after(now));
        }
    }

    /// Gives `key` a setting of its own, in every tier.
    pub(crate) fn set_override(
        &self,
        key: Fingerprint,
        setting: Algorithm,
    ) -> Result<(), ConfigError> {
        let group = self.group();
        let _changing = group.lock_changes();
        let (setting, overrides) = (self.resolve(setting)?, group.overrides.force());
        if let Some(place) = overrides.get(key) {
            if !self.relabel(place.params, setting) {
                self.change_cell(place, Owner::Key(Some(key)), setting, false);
            }
            return Ok(());
        }
        let mut home = self.lock_home(key);
        let moving = home.take(key).inspect(|_| _ = group.keys.fetch_sub(1, Relaxed));
        let moving = moving.unwrap_or_else(|| self.blank());
        // A seat's first word is never used, so it is made with a setting that needs no log.
        let new = || {
            let placeholder = crate::quota::Quota::unlimited().into();
            start(placeholder, (0, 0), &self.clock, &self.group).expect(VALID)
        };
        overrides.add(key, new, |Place { params, cell }| {
            let (mut locked, new) = (params.lock(), self.params_now(setting));
            params.publish(&locked, &new, (self.next_serial(), 0), |version| {
                let moved = group.carry(Some(key), moving, &new, false, self.now());
                cell.occupy(group.attach(moved, version));
            });
            params.set_renew_at(self.now());
            *locked = setting;
        });
        Ok(())
    }

    /// Returns `key` to this tier, and tells if it had an override.
    pub(crate) fn remove_override(&self, key: Fingerprint) -> bool {
        let group = self.group();
        let _changing = group.lock_changes();
        let Some(((overrides, place), tier)) = (group.overrides.get())
            .and_then(|overrides| Some((overrides, overrides.get(key)?)))
            .zip(self.tier.as_deref())
        else {
            return false;
        };
        let move_back = |attempt| {
            let mut home = self.lock_home(key);
            home.with_shard(tier, key, |shard| {
                let (params, version) = place.params.read();
                let has_room = match self.make_room(shard, key.hash, self.now(), attempt) {
                    Room::Made => true,
                    Room::Full(_) => false,
                    retry => return Err(retry),
                };
                let value = overrides.remove(key).expect("the override is there");
                let moving = group.detach(&Arc::new(params), version, value);
                let moved = group.carry(Some(key), moving, &shard.params, false, self.now());
                let is_idle =
                    Account { params: &shard.params, state: &moved.0 }.is_idle(self.now());
                let is_known =
                    !is_idle || moved.1 != 0 || group.set_aside.idle_at(key) > self.now();
                // Permits go back in even past `max_keys`, since they will be released.
                if is_known && (has_room || self.gives_permits()) {
                    shard.keys.insert(key, group.attach(moved, shard.version));
                    group.keys.fetch_add(usize::from(!has_room), Relaxed);
                } else {
                    group.forget_past(key, moved.1);
                    group.keys.fetch_sub(usize::from(has_room), Relaxed);
                }
                Ok(())
            })
        };
        self.with_room(key, move_back);
        true
    }

    // The caller of each function below holds `Group::changing`.

    /// Records a setting that comes to the rule in force, such as a window with another burst, and
    /// tells if it does. Budgets then stay as they are, and reservations can still be cancelled.
    fn relabel(&self, params: &VersionedParams, setting: Algorithm) -> bool {
        let mut locked = params.lock();
        // The rule of an adaptive limit is its controller's, and says nothing of its setting.
        let is_same = *locked == setting
            || (!self.gives_permits()
                && params.read().0.is_same_setting(&self.params_now(setting)));
        if is_same {
            *locked = setting;
        }
        is_same
    }

    pub(super) fn change_own(&self, setting: Algorithm, forgives_debt: bool) {
        match self.tier.as_deref().filter(|_| !self.gives_permits()) {
            Some(tier) => self.change_tier(tier, setting, forgives_debt),
            None => {
                self.change_cell(
                    Place::beside(&self.own),
                    Owner::Key(None),
                    setting,
                    forgives_debt,
                );
            }
        }
    }

    /// A check that comes to a shard before this does converts the shard itself.
    pub(super) fn change_tier(&self, tier: &Tier, setting: Algorithm, forgives_debt: bool) {
        let (group, (params, version)) = (self.group(), tier.params.read());
        *lock(&group.change) = Some(Change { params: Arc::new(params), version, forgives_debt });
        self.change_cell(Place::beside(&tier.params), Owner::Newcomers, setting, false);
        tier.table.for_each_shard(|shard| _ = group.convert_shard(tier, shard, &self.clock));
        tier.params.set_flags(&tier.params.lock(), Version::CONVERTING, false);
    }

    /// Changes the parameters of a place, and converts the word that is beside them.
    pub(super) fn change_cell(
        &self,
        Place { params, cell }: Place<'_>,
        owner: Owner,
        setting: Algorithm,
        forgives_debt: bool,
    ) {
        let (group, mut locked, new) = (self.group(), params.lock(), self.params_now(setting));
        *locked = setting;
        if self.gives_permits() {
            return params.adjust(&locked, &new);
        }
        let (old, old_version) = params.read();
        let flags = if let Owner::Newcomers = owner { Version::CONVERTING } else { 0 };
        params.publish(&locked, &new, (self.next_serial(), flags), |version| {
            let moving = group.detach(&Arc::new(old), old_version, cell.take());
            let moved = match owner {
                Owner::Key(key) => group.carry(key, moving, &new, forgives_debt, self.now()),
                Owner::Newcomers => (moving.account().carry_to(&new, self.now()), 0),
            };
            cell.store(group.attach(moved, version));
        });
        params.set_renew_at(self.now());
    }

    /// The budget that a new key of this tier starts with.
    fn blank(&self) -> Moving {
        let blank = Place::beside(self.params());
        let _unchanging = blank.params.lock();
        let (params, version) = blank.params.read();
        let state =
            self.group().copy(&params, version, blank.cell.load().expect("it is never vacant"));
        Moving { params: Arc::new(params), state, mark: 0 }
    }

    fn params_now(&self, setting: Algorithm) -> Params {
        let wall_offset = if self.gives_permits() { 0 } else { self.clock.wall_offset() };
        setting.params(self.now(), wall_offset).expect(VALID)
    }
}
