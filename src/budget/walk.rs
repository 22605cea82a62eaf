//! Reading every budget out, while checks go on.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::block_table::Block;
use super::budgets::Budgets;
use super::group::{Group, Tier};
use super::overrides::Place;
use super::params::{BLOCKED, Version};
use super::set_aside::Former;
use crate::algorithm::{Account, Op, Params, Verdict};
use crate::key::Fingerprint;
use crate::sync::lock;

/// One budget, as a walk found it.
pub(crate) struct Seen<'a> {
    /// `None` for a direct limiter's budget, and for the one that each new key starts with.
    pub(crate) key: Option<Fingerprint>,
    pub(crate) account: Account<'a>,
    pub(crate) block: Block,
    pub(crate) under: Under,
}

/// Whose quota a budget is under.
#[derive(Clone, Copy)]
pub(crate) enum Under {
    Base,
    Tier,
    Override,
}

impl Budgets {
    /// Visits every budget in every tier. A key that changes tier meanwhile may come twice.
    /// `visit` runs under the lock of a shard, so it must not use the limiter.
    pub(crate) fn for_each_account(&self, mut visit: impl FnMut(Seen<'_>)) {
        let group = self.group();
        let mut see = |key, (params, version): (&Params, Version), value: u64, under| {
            let block = if value & BLOCKED != 0 { group.block(key) } else { Block::default() };
            let state = &group.copy(params, version, value);
            visit(Seen { key, account: Account { params, state }, block, under });
        };
        let under = |tier: &Tier| {
            if std::ptr::eq(tier, group.first_tier()) { Under::Base } else { Under::Tier }
        };
        self.without_stripes(|| {
            let _changing = group.lock_changes();
            let own = self.tier.as_ref().map_or(&self.own, |_| &group.first_tier().params);
            let overridden = group.overrides.get().into_iter().flat_map(|overrides| {
                overrides
                    .keys()
                    .into_iter()
                    .filter_map(|key| Some((Some(key), overrides.get(key)?)))
            });
            for (key, Place { params, cell }) in
                [(None, Place::beside(own))].into_iter().chain(overridden)
            {
                let (params, version) = params.read();
                let under = if key.is_some() { Under::Override } else { Under::Base };
                cell.load().inspect(|&value| see(key, (&params, version), value, under));
            }
            *lock(&group.moved_during_walk) = Some(Vec::new());
            for tier in group.tiers.iter() {
                let (params, version) = tier.params.read();
                let params = if self.gives_permits() { self.own.read().0 } else { params };
                tier.table.for_each_shard(|shard| {
                    shard.occupants().for_each(|key, cell| {
                        cell.load().inspect(|&value| {
                            see(Some(key), (&params, version), value, under(tier))
                        });
                    });
                });
            }
            // They may have left a tier that the walk had yet to reach, for one that it had passed.
            let moved = lock(&group.moved_during_walk).take();
            for key in moved.into_iter().flatten() {
                let mut home = self.lock_home(key);
                let Some(tier) = home.tier_of(key) else { continue };
                home.with_shard(tier, key, |shard| {
                    let value = shard.keys.cell(key).and_then(|cell| cell.load());
                    value.inspect(|&value| {
                        see(Some(key), (&shard.params, shard.version), value, under(tier))
                    });
                });
            }
        });
    }

    /// Visits the accounts that keys had under earlier quotas, each key's oldest first.
    pub(crate) fn for_each_former(&self, mut visit: impl FnMut(Option<Fingerprint>, &Former)) {
        self.group().set_aside.for_each(self.now(), |key, former| visit(key, former));
    }

    /// Whether any of the key's accounts under earlier quotas has yet to refill at `now`.
    #[inline]
    pub(crate) fn has_former(&self, key: Fingerprint, now: crate::time::Nanos) -> bool {
        self.group().set_aside.idle_at(key) > now
    }

    /// Whether the key has a budget in any tier, or an override.
    pub(crate) fn tracks(&self, key: Fingerprint) -> bool {
        !self.group().lacks(key)
    }

    /// The `count` keys that are blocked or have spent most, in that order, and which are blocked.
    pub(crate) fn top(&self, count: usize) -> Vec<(Fingerprint, Verdict, bool)> {
        let (mut heaviest, now) = (BTreeMap::new(), self.now());
        self.for_each_account(|Seen { key, account, block, .. }| {
            let weight = (block.until() > now, account.spent(now));
            let Some(key) = key.filter(|_| weight > (false, 0)) else { return };
            let rank = (Reverse(weight), key);
            if heaviest.len() < count
                || heaviest.last_key_value().is_some_and(|(last, _)| rank < *last)
            {
                heaviest.insert(rank, (*account.params, account.state.clone()));
                if heaviest.len() > count {
                    heaviest.pop_last();
                }
            }
        });
        let mut listed = std::collections::BTreeSet::new();
        let once = heaviest.into_iter().filter(|&((_, key), _)| listed.insert(key));
        once.filter_map(|((Reverse((is_blocked, _)), key), (params, state))| {
            let look = |op, _| Some(state.clone().apply(&params, 0, op, self.now()));
            Some((key, self.run_blocked(Some(key), Op::look(0), look)?.verdict, is_blocked))
        })
        .collect()
    }
}

impl Group {
    /// Tells a walk, if there is one, that the key has changed tier.
    pub(super) fn note_moved(&self, key: Fingerprint) {
        if let Some(moved) = &mut *lock(&self.moved_during_walk) {
            moved.push(key);
        }
    }
}
