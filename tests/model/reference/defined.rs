//! Which verbs the model can judge. A run leaves the others out.

use super::Model;
use super::account::State;
use super::key::{Charge, Key};
use crate::verbs::{Store, Verb, Who, nth_latest};

impl Model {
    /// Whether `verb` can be done now, and has one right answer.
    pub fn defines(&self, verb: &Verb) -> bool {
        let has_rate = |who| self.main.look(who, self.now).account.burst > 0;
        let is_defined = match *verb {
            Verb::Cancel(_) => !self.reservations.is_empty(),
            Verb::Finish { .. } => !self.held.is_empty(),
            Verb::Spend { .. } | Verb::Return(_) => !self.leases.is_empty(),
            Verb::Change(change) => self.main.config.changed(change).is_valid(),
            Verb::Reload(ref changes) => self.main.config.reloaded(changes).is_valid(),
            Verb::Restart { quota, .. } => {
                self.main.with_quota(quota).is_valid() && !self.main.has_key_in_twin_tier(self.now)
            }
            Verb::Abandon(_) | Verb::Poll => !self.waiters.is_empty(),
            Verb::Acquire { .. } => !self.main.config.shadow,
            Verb::Hold(..) | Verb::Volley(..) => !self.gives_permits(),
            // A quota of zero has no rate at which to pay a debt off.
            Verb::Charge(who, _) => has_rate(who),
            Verb::Settle { .. } if self.tabs.is_empty() => false,
            Verb::Settle { nth, cost } => match &self.tabs[nth_latest(&self.tabs, nth)] {
                (who, Some(charge)) if cost > charge.cost => {
                    let goes_to = self.overrun_goes_to(*who, charge);
                    // A key that has refilled may have been forgotten, and its tier with it.
                    let has_tier = goes_to == *who
                        || self.main.config.tiers.is_empty()
                        || !self.main.keys[who.key].is_idle(self.now);
                    let can_tell =
                        self.lean.store == Store::Memory || self.redis_finds_tier(*who, charge);
                    has_tier && can_tell && has_rate(goes_to)
                }
                _ => true,
            },
            // Which of two light keys a full table forgets is up to the library.
            Verb::Flood { stay: true } => {
                let is_spent = |key: &Key| {
                    key.account.remaining(self.now) == 0 || key.blocked_until() > self.now
                };
                self.newcomer().limit() > 1
                    && self.main.keys.iter().all(|key| key.is_idle(self.now) || is_spent(key))
            }
            _ => true,
        };
        is_defined
            && self.waiters.first().is_none_or(|front| self.defines_while_waiting(verb, front))
    }

    /// Redis knows a key's tier only by the latest quota that counted, so neither tier may have changed.
    fn redis_finds_tier(&self, who: Who, charge: &Charge) -> bool {
        let setting = |who| self.main.look(who, self.now).account.setting;
        let account = &self.main.keys[who.key].account;
        self.main.config.tiers.is_empty()
            || charge.cost == 0
            || (account.state != State::Uncounted
                && setting(self.overrun_goes_to(who, charge)) == account.setting
                && setting(who) == charge.after.account.setting)
    }
}
