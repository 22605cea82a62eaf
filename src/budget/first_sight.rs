//! A key that its tier does not track: it is new, or it comes from another tier.

use std::sync::Arc;

use super::budgets::Budgets;
use super::fast::BucketWord;
use super::group::{Moving, Tier, TierShard, WhenFull};
use super::params::{BLOCKED, Version};
use super::room::{Attempt, Room};
use crate::algorithm::Outcome;
use crate::algorithm::{Account, Log, Op, Reason, Rule, State, Verdict, Word};
use crate::key::Fingerprint;
use crate::table::{Cell, LockedShard};
use crate::time::Nanos;

/// A key's shard in the first tier. While that is locked, the key is not added or moved.
pub(super) struct Home<'a> {
    budgets: &'a Budgets,
    shard: TierShard<'a>,
}

impl<'a> Home<'a> {
    /// Runs `visit` on the key's shard in `tier`.
    pub(super) fn with_shard<T>(
        &mut self,
        tier: &'a Tier,
        key: Fingerprint,
        visit: impl FnOnce(&mut TierShard<'a>) -> T,
    ) -> T {
        let group = self.budgets.group();
        if std::ptr::eq(tier, group.first_tier()) {
            visit(&mut self.shard)
        } else {
            visit(&mut group.lock_shard(tier, key, &self.budgets.clock))
        }
    }

    /// The tier that tracks the key.
    pub(super) fn tier_of(&mut self, key: Fingerprint) -> Option<&'a Tier> {
        let mut tiers = self.budgets.group().tiers.iter();
        tiers.find(|tier| {
            !tier.table.lacks(key)
                && self.with_shard(tier, key, |shard| shard.keys.cell(key).is_some())
        })
    }

    /// Takes the key out of whichever tier it is in. It still counts towards `max_keys`.
    pub(super) fn take(&mut self, key: Fingerprint) -> Option<Moving> {
        let (group, tier) = (self.budgets.group(), self.tier_of(key)?);
        self.with_shard(tier, key, |shard| {
            Some(group.detach(&Arc::new(shard.params), shard.version, shard.keys.remove(key)?))
        })
    }
}

impl Budgets {
    pub(super) fn lock_home(&self, key: Fingerprint) -> Home<'_> {
        let group = self.group();
        Home { budgets: self, shard: group.lock_shard(group.first_tier(), key, &self.clock) }
    }

    /// The quick way to a new key's first check, for a bucket that has no tiers or overrides. The
    /// caller has just missed the key, since one that is tracked must not meet the lock.
    #[inline(always)]
    pub(super) fn try_new_key(&self, key: Fingerprint, cost: u64) -> Option<Outcome> {
        let (tier, group) = (self.tier.as_deref()?, self.group.get()?);
        let (first_word, now) = (self.load_first_word()?, self.clock.now());
        let mut keys = tier.table.lock(key);
        // The version is vouched for under the lock, so a change of quota will find the key.
        let (value, outcome) = first_word.admission(cost, now)?.value_and_outcome();
        let is_plain = keys.stamp() == first_word.version.tag()
            && keys.forgotten_at() <= now
            && group.has_one_quota()
            && keys.surely_lacks(key);
        if !is_plain {
            return None;
        }
        if keys.is_crowded() || !group.count_key(Attempt::Usual) {
            keys = self.with_room_made(tier, keys, key.hash, now)?;
        }
        keys.insert(key, value);
        Some(outcome)
    }

    /// `try_new_key` behind a call, for a path that meets new keys seldom.
    #[inline(never)]
    pub(crate) fn charge_new_key(&self, key: Fingerprint, cost: u64) -> Option<Outcome> {
        self.try_new_key(key, cost)
    }

    /// The word that a new key starts from, if `try_new_key` can be used. It is never to be charged.
    #[inline(always)]
    pub(crate) fn load_first_word(&self) -> Option<BucketWord<'_>> {
        let tier = self.tier.as_deref().filter(|_| self.group().has_one_quota())?;
        BucketWord::beside(&tier.params, Version::OUT_OF_LINE)
    }

    /// `None` if there is no room in this shard, or its words are of an earlier rule.
    #[inline(never)]
    fn with_room_made<'a>(
        &self,
        tier: &Tier,
        keys: LockedShard<'a>,
        hash: u64,
        now: Nanos,
    ) -> Option<LockedShard<'a>> {
        let (params, version) = Some(tier.params.read()).filter(|it| it.1.tag() == keys.stamp())?;
        let mut shard = TierShard { keys, params, version };
        let room = self.make_room(&mut shard, hash, now, Attempt::Usual);
        matches!(room, Room::Made).then_some(shard.keys)
    }

    /// `None` if the key has turned up or moved, and must be looked up again.
    pub(super) fn run_untracked(&self, tier: &Tier, key: Fingerprint, op: Op) -> Option<Outcome> {
        self.with_room(key, |attempt| {
            let mut home = self.lock_home(key);
            if self.group().overrides.get().is_some_and(|overrides| overrides.get(key).is_some()) {
                return Ok(None);
            }
            match home.tier_of(key) {
                None => home.with_shard(tier, key, |shard| {
                    self.run_on_new_key(tier, shard, key, op, attempt)
                }),
                Some(holder) if std::ptr::eq(holder, tier) => Ok(None),
                Some(_) if op.moves_key() => self.move_key(home, tier, key).map(|()| None),
                Some(holder) if op.request().is_some() => {
                    Ok(self.look_from_afar(home, holder, key, op))
                }
                // A refund or an overrun reaches the key where it is.
                Some(holder) => {
                    drop(home);
                    Ok(self.run_in_tier(holder, key, op))
                }
            }
        })
    }

    /// The parameters are read under the shard's lock, so a change of quota either comes before
    /// this or finds the new key when it converts the shard.
    fn run_on_new_key(
        &self,
        tier: &Tier,
        shard: &mut TierShard<'_>,
        key: Fingerprint,
        op: Op,
        attempt: Attempt,
    ) -> Result<Option<Outcome>, Room> {
        let Some(mut state) = self.first_state(tier, shard) else { return Ok(None) };
        // For permits, this tier's limit is not the one beside the table.
        let params = if self.gives_permits() { self.own.read().0 } else { shard.params };
        let outcome = state.apply(&params, shard.version.tag(), op, self.now());
        let now = outcome.now;
        if !outcome.changed() {
            return Ok(Some(outcome));
        }
        Ok(Some(match self.make_room(shard, key.hash, now, attempt) {
            Room::Made => {
                shard.keys.insert(key, self.group().attach((state, 0), shard.version));
                outcome
            }
            Room::Full(_)
                if self.group().when_full() == WhenFull::Admit
                    && !matches!(op, Op::Charge { .. } | Op::Overrun { .. }) =>
            {
                Outcome::untouched(outcome.verdict, now)
            }
            Room::Full(idle_at) => {
                let wait = idle_at.map(|idle_at| idle_at.saturating_sub(now));
                Outcome::untouched(
                    Verdict::refused(Reason::TableFull, outcome.verdict.limit(), wait),
                    now,
                )
            }
            retry => return Err(retry),
        }))
    }

    /// The state that a new key starts with. `None` if the quota has just changed.
    pub(super) fn first_state(&self, tier: &Tier, shard: &TierShard<'_>) -> Option<State> {
        let forgotten_at = shard.keys.forgotten_at();
        Some(match shard.params.log_rule() {
            None => State::Word(first_word(tier, shard, &shard.params.word_rule()?)?),
            Some(rule) if self.now() < forgotten_at => {
                State::Log(Box::new(Log::spent_until(rule, forgotten_at)))
            }
            Some(_) => State::Log(Box::default()),
        })
    }

    fn move_key<'a>(
        &self,
        mut home: Home<'a>,
        tier: &'a Tier,
        key: Fingerprint,
    ) -> Result<(), Room> {
        let group = self.group();
        // The first tier's shard must not grow while the key is on its way, since that is its lock.
        if home.with_shard(tier, key, |shard| self.relieve(shard, self.now())) {
            return Err(Room::Moved);
        }
        group.note_moved(key);
        let mut moving = home.take(key);
        while moving.is_some() {
            home.with_shard(tier, key, |shard| {
                if let Some(moving) = moving.take_if(|_| !self.relieve(shard, self.now())) {
                    let moved = group.carry(Some(key), moving, &shard.params, false, self.now());
                    shard.keys.insert(key, group.attach(moved, shard.version));
                }
            });
        }
        Ok(())
    }

    /// Answers as if the key had come over from `holder`, and leaves it there.
    fn look_from_afar<'a>(
        &self,
        mut home: Home<'a>,
        holder: &'a Tier,
        key: Fingerprint,
        op: Op,
    ) -> Option<Outcome> {
        let (group, (params, _), now) = (self.group(), self.params().read(), self.now());
        let (state, value) = home.with_shard(holder, key, |shard| {
            let value = shard.keys.cell(key)?.load()?;
            let state = group.copy(&shard.params, shard.version, value);
            let account = Account { params: &shard.params, state: &state };
            Some((group.set_aside.preview(Some(key), account, &params, now), value))
        })?;
        let look =
            |op, not_before: Nanos| Some(state.clone().apply(&params, 0, op, now.max(not_before)));
        drop(home);
        if value & BLOCKED == 0 { look(op, 0) } else { self.run_blocked(Some(key), op, look) }
    }
}

/// `None` if the quota has just changed.
fn first_word(tier: &Tier, shard: &TierShard<'_>, rule: &impl Rule) -> Option<Word> {
    let value =
        Cell::plain(&tier.params.word).load().filter(|_| tier.params.is_current(shard.version))?;
    let (word, forgotten_at) = (shard.version.word(value), shard.keys.forgotten_at());
    // If the clock has stepped back, a key that was forgotten is not yet full.
    Some(if rule.is_idle(word, forgotten_at) { rule.with_spent(0, forgotten_at) } else { word })
}
