//! What all clones of a limiter share, and the changes that apply to the whole of it.

use std::sync::{Arc, LazyLock, Weak};

use super::adaptive::Adaptive;
#[cfg(feature = "metrics")]
use super::gauges::Gauge;
use super::key_texts::KeyTexts;
use super::reporting::Reporting;
use super::state_file::{LiveLimit, StateFile};
use crate::algorithm::Algorithm;
use crate::budget::Budgets;
use crate::error::ConfigError;
use crate::key::{AsKey, Fingerprint, Seeds};
use crate::quota::Quota;
use crate::sync::{MODEL, Mutex, lock};
use crate::wait::{Target, WaitQueues};

/// A limiter, or one tier of it.
#[repr(C)]
pub(crate) struct LimiterInner {
    pub(crate) budgets: Budgets,
    pub(super) common: Arc<Common>,
    pub(crate) reporting: Reporting,
    pub(crate) queues: WaitQueues,
}

/// What a limiter has in common with its tiers. A limiter with no keys, permits or state file has no
/// use for it, so all of those share one.
pub(super) struct Common {
    seeds: Seeds,
    pub(super) texts: Option<Box<KeyTexts>>,
    pub(super) adaptive: Adaptive,
    state_file: Option<Arc<StateFile>>,
    /// A keyed limiter and its tiers. Its lock is held to add one, and to change shadow mode.
    tiers: Option<Mutex<Vec<Weak<LimiterInner>>>>,
}

impl Common {
    fn unused() -> Self {
        let (seeds, adaptive) = (Seeds::new(), Adaptive::default());
        Self { seeds, texts: None, adaptive, state_file: None, tiers: None }
    }
}

impl LimiterInner {
    /// `seeds` are for a limiter with keys.
    pub(super) fn new(
        budgets: Budgets,
        reporting: Reporting,
        seeds: Option<Seeds>,
        remembers_keys: bool,
        state_file: Option<Arc<StateFile>>,
    ) -> Arc<Self> {
        static UNUSED: LazyLock<Arc<Common>> = LazyLock::new(|| Common::unused().into());
        // A model's locks cannot outlive one of its runs.
        let needs_own = seeds.is_some() || budgets.gives_permits() || state_file.is_some() || MODEL;
        let inner = Arc::new_cyclic(|this| {
            let own = || Common {
                tiers: seeds.is_some().then(|| Mutex::new(vec![Weak::clone(this)])),
                seeds: seeds.unwrap_or_else(Seeds::new),
                texts: remembers_keys.then(Box::default),
                adaptive: Adaptive::new(&budgets),
                state_file,
            };
            let common = if needs_own { Arc::new(own()) } else { Arc::clone(&UNUSED) };
            Self { budgets, common, reporting, queues: WaitQueues::default() }
        });
        #[cfg(feature = "metrics")]
        inner.reporting.set_gauges(|| inner.gauges());
        inner
    }

    /// A tier lasts as long as this reference. Its keys keep what they spent.
    pub(crate) fn new_tier(&self, setting: Algorithm) -> Result<Arc<Self>, ConfigError> {
        let tiers = self.common.tiers.as_ref().expect("only a keyed limiter is given tiers");
        let mut members = lock(tiers);
        let tier = Arc::new(Self {
            budgets: self.budgets.new_tier(self.budgets.resolve(setting)?)?,
            common: Arc::clone(&self.common),
            reporting: self.reporting.twin(),
            queues: self.queues.share(),
        });
        members.retain(|member| member.strong_count() > 0);
        members.push(Arc::downgrade(&tier));
        Ok(tier)
    }

    #[inline(always)]
    pub(crate) fn seeds(&self) -> &Seeds {
        &self.common.seeds
    }

    /// The key's fingerprint. It also remembers the key's text, if it is to.
    #[inline(always)]
    pub(crate) fn fingerprint<K, Form: AsKey<K>>(&self, key: &Form) -> Fingerprint {
        let fingerprint = key.fingerprint(self.seeds());
        if Form::KEY_BITS.is_none() {
            self.remember(fingerprint, |text| key.write_text(text));
        }
        fingerprint
    }

    /// If the limiter remembers keys, has `write` give this one's text, unless it is known.
    #[inline(always)]
    pub(crate) fn remember(&self, key: Fingerprint, write: impl Fn(&mut String)) {
        if let Some(texts) = &self.common.texts {
            crate::raw::cold();
            // Copies, since whatever a call borrows must be in memory, on the plain path too.
            let (key, write) = std::hint::black_box((key, write));
            texts.remember(&self.budgets, key, &write);
        }
    }

    pub(super) fn save(&self) -> std::io::Result<()> {
        let missing = || std::io::Error::other("the limiter was built with no `state_file`");
        self.common.state_file.as_ref().ok_or_else(missing)?.save([self.to_save("")])
    }

    pub(crate) fn to_save<'a>(&'a self, name: &'a str) -> LiveLimit<'a> {
        let is_shadow = self.reporting.is_shadow();
        LiveLimit { name, budgets: &self.budgets, seeds: self.seeds(), is_shadow }
    }

    pub(crate) fn algorithm(&self) -> Algorithm {
        self.budgets.setting()
    }

    pub(crate) fn quota(&self) -> Quota {
        self.algorithm().quota
    }

    pub(crate) fn target(&self, key: Option<Fingerprint>) -> Target<'_> {
        Target { budgets: &self.budgets, key, gives_permits: self.budgets.gives_permits() }
    }

    pub(crate) fn reconfigure(&self, setting: Algorithm) -> Result<(), ConfigError> {
        self.queues.around_change(self.target(None), .., || {
            if self.budgets.gives_permits() {
                self.common.adaptive.reconfigure(&self.budgets, setting)
            } else {
                self.budgets.reconfigure(setting)
            }
        })
    }

    pub(crate) fn set_override(
        &self,
        key: Fingerprint,
        setting: Algorithm,
    ) -> Result<(), ConfigError> {
        self.change_key(Some(key), || self.budgets.set_override(key, setting))
    }

    pub(crate) fn remove_override(&self, key: Fingerprint) -> bool {
        self.change_key(Some(key), || self.budgets.remove_override(key))
    }

    /// Runs a change to one budget, and has its waiters reserve afresh.
    pub(super) fn change_key<T>(&self, key: Option<Fingerprint>, change: impl FnOnce() -> T) -> T {
        self.queues.around_change(self.target(key), key..=key, change)
    }

    pub(crate) fn set_shadow(&self, shadow: bool) {
        let members = self.common.tiers.as_ref().map(lock);
        // Nobody was made to wait, so reservations may have run far ahead.
        if self.reporting.is_shadow() && !shadow {
            self.budgets.forgive_debt();
        }
        self.reporting.set_shadow(shadow);
        for tier in members.iter().flat_map(|members| living(members)) {
            tier.reporting.set_shadow(shadow);
        }
    }

    /// The heap that the limiter holds, with its tiers.
    pub(crate) fn bytes(&self) -> usize {
        let tiers = self.common.tiers.as_ref().map_or(1, |tiers| lock(tiers).len());
        let texts = self.common.texts.as_ref().map_or(0, |texts| texts.bytes());
        tiers * size_of::<Self>() + texts + size_of::<Common>() + self.budgets.bytes()
    }
}

#[cfg(feature = "metrics")]
impl LimiterInner {
    fn gauges(self: &Arc<Self>) -> Vec<Gauge> {
        let gauge = |name, read| Gauge::new(name, self, read);
        let mut gauges = vec![gauge("tickgate_waiters", |it| it.queues.totals().0 as f64)];
        if self.budgets.is_keyed() {
            gauges.extend([
                gauge("tickgate_keys", |it| it.budgets.len() as f64),
                gauge("tickgate_bytes", |it| it.bytes() as f64),
                gauge("tickgate_forced_evictions_total", |it| it.budgets.forced_evictions() as f64),
            ]);
        } else if self.budgets.gives_permits() {
            gauges.push(gauge("tickgate_permit_limit", |it| {
                it.budgets.run(None, crate::algorithm::Op::look(0)).verdict.limit() as f64
            }));
        }
        if self.budgets.gives_permits() {
            gauges.push(gauge("tickgate_permits", |it| it.permits_held() as f64));
        }
        gauges
    }

    /// The budgets also count the permits that are waited for.
    fn permits_held(&self) -> u128 {
        let (mut counted, now) = (0, self.budgets.now());
        self.budgets.for_each_account(|seen| counted += seen.account.spent(now) >> 64);
        counted.saturating_sub(self.queues.totals().1)
    }
}

impl AsRef<Budgets> for LimiterInner {
    fn as_ref(&self) -> &Budgets {
        &self.budgets
    }
}

fn living(tiers: &[Weak<LimiterInner>]) -> Vec<Arc<LimiterInner>> {
    tiers.iter().filter_map(Weak::upgrade).collect()
}
