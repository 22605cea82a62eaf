//! One limit: an account for each key, under the setting that the key's tier or override gives it.

use std::cmp::Reverse;

use super::Lean;
use super::account::{Account, State};
use crate::verbs::{Answer, Config, KEYS, Kind, Nanos, Outcome, Setting, Who};
use tickgate::Reason;

const MAX_SET_ASIDE: usize = 4;

pub struct Limit {
    pub config: Config,
    pub keys: Vec<Key>,
}

#[derive(Clone)]
pub struct Key {
    pub tier: usize,
    source: Source,
    pub account: Account,
    /// The accounts that the key has left, the latest first. They go on refilling.
    pub set_aside: Vec<Account>,
    /// How often its quota has changed.
    pub moves: usize,
    /// Names the last thing that was done to the account.
    pub edit: usize,
}

/// A setting, and the tier that it is from unless it is an override.
type Source = (Setting, Option<usize>);

impl Limit {
    pub fn new(setting: Setting, lean: Lean) -> Self {
        let (source, account) = ((setting, Some(0)), Account::new(setting, lean));
        let key = Key { tier: 0, source, account, set_aside: Vec::new(), moves: 0, edit: 0 };
        Self { config: Config::new(setting), keys: vec![key; KEYS] }
    }

    /// The key as it would be in the tier of `who`.
    pub fn look(&self, who: Who, now: Nanos) -> Key {
        let mut key = self.keys[who.key].clone();
        key.tier = if self.config.tiers.contains_key(&who.tier) { who.tier } else { 0 };
        let of_tier = *self.config.tiers.get(&key.tier).unwrap_or(&self.config.base);
        let source = match self.config.overrides.get(&who.key) {
            Some(&own) => (own, None),
            None => (of_tier, Some(key.tier)),
        };
        if source != key.source {
            key.change_quota(source, now);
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
        let ends_shadow = self.config.shadow && !config.shadow;
        // Overrides are removed through the limiter itself, which is where their keys return.
        for &key in self.config.overrides.keys().filter(|key| !config.overrides.contains_key(key)) {
            self.keys[key].tier = 0;
        }
        self.config = config;
        for key in 0..KEYS {
            self.keys[key] = self.look(Who { key, tier: self.keys[key].tier }, now);
            let key = &mut self.keys[key];
            if ends_shadow {
                key.account.cut_debt(now);
                key.set_aside.iter_mut().for_each(|account| account.cut_debt(now));
                key.moves += 1;
            }
        }
    }
}

impl Key {
    fn change_quota(&mut self, source: Source, now: Nanos) {
        self.set_aside.retain(|account| account.spent(now) > 0);
        let (old, empty) = (self.account.clone(), Account::new(source.0, self.account.lean));
        let is_uncounted = old.state == State::Uncounted;
        let counts = |&(nth, account): &(usize, &Account)| {
            account.period == empty.period || (nth == 0 && is_uncounted)
        };
        let earlier = self.set_aside.iter().enumerate().filter(counts).map(|(_, account)| account);
        let largest =
            [&old].into_iter().chain(earlier).min_by_key(|it| Reverse(it.carry(&empty, now)));
        self.account = largest.unwrap().carried_into(empty, now);

        // A log that keeps its period keeps all its entries, so there is nothing to come back to.
        let is_same_log = [&old, &self.account]
            .iter()
            .all(|account| matches!(account.state, State::Log(_)) && account.period == old.period);
        if !is_same_log && old.kind != Kind::Concurrency {
            self.set_aside.insert(0, old);
        }
        self.set_aside.retain(|account| account.spent(now) > 0 && account.setting != source.0);
        self.set_aside.truncate(MAX_SET_ASIDE);
        (self.source, self.moves) = (source, self.moves + 1);
    }

    pub fn reset(&mut self) {
        if self.account.kind != Kind::Concurrency {
            self.account = Account::new(self.source.0, self.account.lean);
            self.set_aside.clear();
        }
    }

    /// How long a request waits, or why it is refused.
    pub fn decide(&self, now: Nanos, cost: i128, max_wait: Nanos) -> Result<Nanos, Reason> {
        let reason = self.account.refusal(now, cost, max_wait > 0);
        match self.account.wait(now, cost) {
            Some(0) => Ok(0),
            Some(wait) if wait <= max_wait && reason != Reason::QueueFull => Ok(wait),
            _ => Err(reason),
        }
    }

    pub fn budget(&self, now: Nanos) -> Answer {
        Answer::DONE
            .with("limit", self.account.limit())
            .with("remaining", self.account.remaining(now))
            .with("reset_after", self.account.reset_after(now))
    }

    pub fn refused(&self, now: Nanos, cost: i128, reason: Reason) -> Answer {
        let retry_after = self.account.wait(now, cost).unwrap_or(crate::verbs::FOREVER);
        Answer { outcome: Outcome::Refused(reason), ..self.budget(now) }
            .with("retry_after", retry_after)
    }
}
