//! What all clones of a limiter share, and the changes that apply to the whole of it.

use std::sync::{Arc, Weak};

use crate::algorithm::{Algorithm, Family, Params};
use crate::budget::Budgets;
use crate::key::Seeds;
use crate::limiter::Reporting;
use crate::sync::{Mutex, lock};
use crate::table::Fingerprint;
use crate::wait::{Target, WaitQueues};
use crate::{ConfigError, Quota};

pub(crate) struct LimiterInner {
    pub(crate) budgets: Budgets,
    pub(crate) reporting: Reporting,
    pub(crate) queues: WaitQueues,
    pub(crate) seeds: Seeds,
    pub(crate) family: Family,
    algorithm: Mutex<Algorithm>,
    /// A limiter and its tiers. Its lock is held through every change of a rule or an override.
    group: Arc<Mutex<Vec<Weak<Self>>>>,
}

impl LimiterInner {
    pub(crate) fn new(
        algorithm: Algorithm,
        budgets: Budgets,
        reporting: Reporting,
        seeds: Seeds,
    ) -> Arc<Self> {
        Self::join(Arc::default(), algorithm, budgets, reporting, seeds)
    }

    fn join(
        group: Arc<Mutex<Vec<Weak<Self>>>>,
        algorithm: Algorithm,
        budgets: Budgets,
        reporting: Reporting,
        seeds: Seeds,
    ) -> Arc<Self> {
        let (family, algorithm) = (algorithm.family(), Mutex::new(algorithm));
        let inner = Arc::new(Self {
            budgets,
            reporting,
            queues: WaitQueues::default(),
            seeds,
            family,
            algorithm,
            group,
        });
        let mut members = lock(&inner.group);
        // A dead reference still holds the memory of the tier that it was for.
        members.retain(|member| member.strong_count() > 0);
        members.push(Arc::downgrade(&inner));
        drop(members);
        inner
    }

    pub(crate) fn new_tier(&self, setting: Algorithm) -> Result<Arc<Self>, ConfigError> {
        if self.family == Family::Permits {
            return Err(ConfigError::new(
                "a concurrency limit has no tiers; give keys their own with `set_override`",
            ));
        }
        let algorithm = setting.replacing(&self.algorithm())?;
        let budgets = self.budgets.tier(&algorithm)?;
        Ok(Self::join(
            Arc::clone(&self.group),
            algorithm,
            budgets,
            self.reporting.twin(),
            self.seeds.clone(),
        ))
    }

    pub(crate) fn algorithm(&self) -> Algorithm {
        *lock(&self.algorithm)
    }

    pub(crate) fn quota(&self) -> Quota {
        self.algorithm().quota
    }

    /// What `setting` comes to in this limiter.
    fn resolve(&self, setting: Algorithm) -> Result<(Algorithm, Params), ConfigError> {
        let algorithm = setting.replacing(&self.algorithm())?;
        Ok((algorithm, algorithm.params()?))
    }

    pub(crate) fn reconfigure(&self, setting: Algorithm) -> Result<(), ConfigError> {
        let changing = lock(&self.group);
        let (algorithm, rule) = self.resolve(setting)?;
        if algorithm != self.algorithm() {
            self.change_rule(rule);
            *lock(&self.algorithm) = algorithm;
            drop(changing);
            self.queues.all_changed(self.target(None));
        }
        Ok(())
    }

    fn change_rule(&self, params: Params) {
        self.budgets.change_rule(params, |publish| publish());
    }

    pub(crate) fn target(&self, key: Option<Fingerprint>) -> Target<'_> {
        Target { budgets: &self.budgets, key, gives_permits: self.family == Family::Permits }
    }

    pub(crate) fn set_override(
        &self,
        key: Fingerprint,
        setting: Algorithm,
    ) -> Result<(), ConfigError> {
        self.move_key(key, |tiers| {
            self.resolve(setting).map(|(_, params)| self.budgets.set_override(tiers, key, params))
        })
    }

    pub(crate) fn remove_override(&self, key: Fingerprint) -> bool {
        self.move_key(key, |tiers| self.budgets.remove_override(tiers, key))
    }

    /// Runs `change` on the budgets of the whole group, and then tells the key's waiters.
    fn move_key<T>(&self, key: Fingerprint, change: impl FnOnce(&[&Budgets]) -> T) -> T {
        let group = lock(&self.group);
        let members: Vec<_> = group.iter().filter_map(Weak::upgrade).collect();
        let result = change(&members.iter().map(|member| &member.budgets).collect::<Vec<_>>());
        drop(group);
        members.iter().for_each(|member| member.queues.changed(member.target(Some(key))));
        result
    }

    pub(crate) fn set_shadow(&self, shadow: bool) {
        for member in lock(&self.group).iter().filter_map(Weak::upgrade) {
            // Nobody was made to wait, so reservations may have run far ahead. Like any change of
            // rule, this leaves at most one burst of that debt.
            if member.reporting.is_shadow()
                && !shadow
                && let Ok(params) = member.algorithm().params()
            {
                member.change_rule(params);
            }
            member.reporting.set_shadow(shadow);
        }
    }

    /// This limiter and all that share its overrides.
    pub(crate) fn members(&self) -> Vec<Arc<Self>> {
        lock(&self.group).iter().filter_map(Weak::upgrade).collect()
    }
}
