//! Putting saved budgets into a limiter that nobody is using yet.

use std::sync::Arc;

use super::budgets::{Budgets, start};
use super::group::{MAX_UNUSED_TIERS, Moving, Tier};
use super::overrides::Place;
use super::room::{Attempt, Room};
use super::set_aside::Former;
use crate::algorithm::{Account, Algorithm, Params, State};
use crate::error::ConfigError;
use crate::key::Fingerprint;
use crate::sync::Relaxed;
use crate::time::Nanos;

/// A tier to restore keys into. The default is the limiter's own.
#[derive(Clone, Copy, Default)]
pub(crate) struct TierId(usize);

impl Budgets {
    /// Where keys that were under a tier or an override go on refilling at its rate, until the
    /// program sets that up again.
    pub(crate) fn tier_for(&self, setting: Algorithm) -> Result<TierId, ConfigError> {
        let (group, wanted) = (self.group(), setting.params(0, 0)?);
        let mut others = group.tiers.iter().skip(1);
        if let Some(nth) = others.position(|tier| tier.params.read().0.is_same_setting(&wanted)) {
            return Ok(TierId(nth + 1));
        } else if self.tier.is_none()
            || self.gives_permits()
            || group.tiers.len() > MAX_UNUSED_TIERS
        {
            return Ok(TierId::default());
        }
        let flags = self.params().version().kept_flags();
        group.add_tier(start(setting, (self.next_serial(), flags), &self.clock, &self.group)?);
        Ok(TierId(group.tiers.len() - 1))
    }

    /// Makes room for about this many keys like `key`. A file lists keys in the order of their
    /// slots, so in a table that has yet to grow they would pile up at one end of each shard.
    pub(crate) fn expect_keys(&self, key: Fingerprint, count: usize) {
        self.group().first_tier().table.reserve(key.width, count.min(self.max_keys()));
    }

    /// Comes before the key's account.
    pub(crate) fn restore_former(&self, key: Option<Fingerprint>, former: Former) {
        if !self.gives_permits() {
            self.group().set_aside.push(key, former);
        }
    }

    /// Carries a saved account over to the tier's quota. A full table treats the key as a newcomer.
    #[inline]
    pub(crate) fn restore(
        &self,
        TierId(tier): TierId,
        key: Option<Fingerprint>,
        (params, state): (&Arc<Params>, State),
        now: Nanos,
    ) {
        let (group, account) = (self.group(), Account { params, state: &state });
        let moving = |state| Moving { params: Arc::clone(params), state, mark: 0 };
        let (key, tier) = match (key, group.tiers.get(tier)) {
            _ if self.gives_permits() => return,
            (Some(key), Some(tier)) if !account.is_idle(now) || self.has_former(key, now) => {
                (key, tier)
            }
            (Some(_), _) => return,
            (None, _) => return self.restore_own(moving(state), now),
        };
        if self.try_restore(tier, key, account, now) {
            return;
        }
        let mut moving = Some(moving(state));
        self.with_room(key, |attempt| {
            let mut home = self.lock_home(key);
            // A key that changed tier during the save is in it twice, and the later is right.
            if group.tiers.len() > 1 && home.take(key).is_some() {
                group.keys.fetch_sub(1, Relaxed);
            }
            home.with_shard(tier, key, |shard| match shard.keys.cell(key) {
                Some(_) => Ok(()),
                None => match self.make_room(shard, key.hash, now, attempt) {
                    Room::Made => {
                        let moving = moving.take().expect("room is made once");
                        let moved = group.carry(Some(key), moving, &shard.params, false, now);
                        shard.keys.insert(key, group.attach(moved, shard.version));
                        Ok(())
                    }
                    Room::Full(_) => Ok(()),
                    retry => Err(retry),
                },
            })
        });
    }

    /// The quick way, for a key that has one tier to go to, nothing to set aside, and room waiting.
    fn try_restore(&self, tier: &Tier, key: Fingerprint, account: Account<'_>, now: Nanos) -> bool {
        let (group, (params, version)) = (self.group(), tier.params.read());
        if group.tiers.get(1).is_some() || !account.params.is_same_setting(&params) {
            return false;
        }
        // So that the key's bucket is on its way while its word is worked out.
        tier.table.prefetch(key);
        let state = account.carry_to(&params, now);
        let mut keys = tier.table.lock(key);
        let has_room = keys.stamp() == version.tag()
            && !keys.is_crowded()
            && keys.cell(key).is_none()
            && group.count_key(Attempt::Usual);
        if has_room {
            keys.insert(key, group.attach((state, 0), version));
        }
        has_room
    }

    fn restore_own(&self, moving: Moving, now: Nanos) {
        let (group, Place { params, cell }) = (self.group(), Place::beside(self.params()));
        let (params, version) = params.read();
        let fresh = group.detach(&Arc::new(params), version, cell.take());
        let moved = match self.tier {
            None => group.carry(None, moving, &params, false, now),
            // New keys do not start again from a starting level that had already refilled.
            Some(_) if !Account::is_idle(fresh.account(), now) => {
                (moving.account().carry_to(&params, now), 0)
            }
            Some(_) => (fresh.state, 0),
        };
        cell.store(group.attach(moved, version));
    }
}
