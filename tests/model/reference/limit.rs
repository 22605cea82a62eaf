//! One limit: its keys, each under the setting that its tier or override gives it.

use super::Lean;
use super::key::Key;
use crate::verbs::{Config, KEYS, Nanos, Setting, Who};

pub struct Limit {
    pub config: Config,
    pub keys: Vec<Key>,
}

impl Limit {
    pub fn new(setting: Setting, lean: Lean) -> Self {
        Self { config: Config::new(setting), keys: vec![Key::new(setting, lean); KEYS] }
    }

    /// The key as it would be in the tier of `who`.
    pub fn look(&self, who: Who, now: Nanos) -> Key {
        let Config { base, tiers, overrides, .. } = &self.config;
        let mut key = self.keys[who.key].clone();
        key.tier = if tiers.contains_key(&who.tier) { who.tier } else { 0 };
        let setting = *overrides.get(&who.key).or(tiers.get(&key.tier)).unwrap_or(base);
        if setting != key.account.setting {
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

    pub fn configure(&mut self, config: Config, now: Nanos) {
        let old = std::mem::replace(&mut self.config, config);
        for key in 0..KEYS {
            // Overrides are removed through the limiter itself, which is where their keys return.
            let tier = if old.overrides.contains_key(&key) { 0 } else { self.keys[key].tier };
            self.keys[key] = self.look(Who { key, tier }, now);
            if old.shadow && !self.config.shadow {
                self.keys[key].cut_debt(now);
            }
        }
    }
}
