//! One limit: its keys, each under the setting that its tier or override gives it.

use tickgate::Quota;

use super::Lean;
use super::account::{Account, TOKEN};
use super::key::Key;
use crate::verbs::{Answer, Change, Config, EACH_KEY, KEYS, Kind, Nanos, Setting, Store, Who};

pub struct Limit {
    pub config: Config,
    pub keys: Vec<Key>,
}

impl Limit {
    pub fn new(setting: Setting, lean: Lean) -> Self {
        Self { config: Config::new(setting), keys: vec![Key::new(setting, lean); KEYS] }
    }

    pub fn resolved(&self, who: Who) -> Who {
        Who { tier: if self.config.tiers.contains_key(&who.tier) { who.tier } else { 0 }, ..who }
    }

    /// The key as it would be in the tier of `who`. One with an override is in no tier.
    pub fn look(&self, who: Who, now: Nanos) -> Key {
        let Config { base, tiers, overrides, .. } = &self.config;
        let (mut key, own) = (self.keys[who.key].clone(), overrides.get(&who.key));
        let tier = if own.is_none() { self.resolved(who).tier } else { 0 };
        let setting = *own.or(tiers.get(&tier)).unwrap_or(base);
        if (setting, tier, own.is_some()) != (key.account.setting, key.tier, key.is_overridden) {
            (key.tier, key.is_overridden) = (tier, own.is_some());
            key.change_quota(setting, now);
        }
        key
    }

    /// Moves the key to the tier of `who`, unless the cost is zero.
    pub fn enter(&mut self, who: Who, cost: i128, now: Nanos) -> Key {
        let key = self.look(who, now);
        if cost > 0 {
            self.keys[who.key] = key.clone();
        }
        key
    }

    /// What remains to each key that has spent something, and the first key if no other comes close.
    pub fn top(&self, now: Nanos) -> Answer {
        let weight = |key: &Key| (key.blocked_until() > now, key.account.spent(now));
        let mut answer = Answer::DONE;
        for (nth, key) in
            self.keys.iter().enumerate().filter(|(_, key)| weight(key) >= (false, TOKEN))
        {
            // Permits are one count for all tiers, so a key that holds them is in none.
            let tier = if key.account.kind == Kind::Concurrency { 0 } else { key.tier };
            let budget = self.look(Who { key: nth, tier }, now).budget(now);
            answer = answer.with(EACH_KEY[nth], budget.get("remaining").unwrap());
            let (is_blocked, spent) = weight(key);
            let rivals = self.keys.iter().filter(|other| {
                weight(other) >= (is_blocked, if is_blocked { 0 } else { spent - TOKEN })
            });
            if rivals.count() == 1 {
                answer = answer.with("first", nth as i128);
            }
        }
        answer
    }

    pub fn with_quota(&self, quota: Option<Quota>) -> Config {
        self.config.changed(Change::SetQuota(quota.unwrap_or(self.config.base.1)))
    }

    /// A state file knows a tier by its setting, so such a key can come back in either tier.
    pub fn has_key_in_twin_tier(&self, now: Nanos) -> bool {
        self.keys.iter().filter(|key| key.tier != 0 && !key.is_idle(now)).any(|key| {
            let is_like =
                |it: &&Setting| Account::new(**it, key.account.lean).is_like(&key.account);
            self.config.tiers.values().filter(is_like).count() > 1
        })
    }

    pub fn configure(&mut self, config: Config, now: Nanos, lockout: Nanos) {
        let old = std::mem::replace(&mut self.config, config);
        for key in 0..KEYS {
            // Redis meets a change at the key's next request, and only then knows the key's tier.
            if self.keys[key].account.lean.store == Store::Memory
                || self.config.tiers.is_empty()
                || self.config.overrides.contains_key(&key)
            {
                self.keys[key] = self.look(Who { key, tier: self.keys[key].tier }, now);
            }
            // And it cuts debt only then.
            if old.shadow && !self.config.shadow && !self.keys[key].account.lean.knows_more() {
                self.keys[key].cut_debt(now, lockout);
            }
        }
    }
}
