use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::budget_ref::BudgetRef;
use super::builder::Builder;
use super::inner::LimiterInner;
use super::verbs::verbs;
use crate::algorithm::Algorithm;
use crate::budget::WhenFull;
use crate::error::ConfigError;
use crate::key::{AsKey, Width, short_type_name};
use crate::raw::Arena;
use crate::sync::{Mutex, lock};

/// Tiers are looked up one by one, and each has a table of its own.
pub(crate) const MAX_TIERS: usize = 64;

/// A budget for each [key](crate::Key), shared by every clone and thread.
///
/// Memory follows the keys in use, up to [`max_keys`](Builder::max_keys) and down again, with no
/// thread and no call to clean up.
///
/// ```
/// use std::net::IpAddr;
/// use tickgate::{KeyedLimiter, Quota};
///
/// let logins = KeyedLimiter::<(String, IpAddr)>::new(Quota::per_minute(1));
/// let address = IpAddr::from([192, 0, 2, 1]);
/// assert!(logins.check(("alice", address)).is_ok());
/// assert!(logins.check(("alice", address)).is_err());
/// assert!(logins.check(("bob", address)).is_ok());
/// assert_eq!(logins.len(), 2);
/// ```
pub struct KeyedLimiter<K> {
    pub(crate) inner: Arc<LimiterInner>,
    tiers: Arc<Tiers<K>>,
    key: PhantomData<fn(K)>,
}

struct Tiers<K> {
    named: Arena<(Box<str>, KeyedLimiter<K>)>,
    adding: Mutex<()>,
}

impl<K: AsKey<K>> KeyedLimiter<K> {
    /// A limiter on the default clock, for a [`Quota`](crate::Quota) or an algorithm.
    ///
    /// # Panics
    ///
    /// As [`Builder::build`].
    #[track_caller]
    pub fn new(algorithm: impl Into<Algorithm>) -> Self {
        Self::builder(algorithm).build()
    }

    /// Starts a limiter that has a clock, a size or other settings of its own.
    pub fn builder(algorithm: impl Into<Algorithm>) -> Builder<Self> {
        Builder::new(algorithm.into(), Some((Width::of::<K>(), short_type_name::<K>)), Self::around)
    }
}

impl<K> KeyedLimiter<K> {
    verbs!(key: impl AsKey<K>);

    /// Gives one key a quota or algorithm of its own, in every tier, until it is removed.
    /// [`Quota::unlimited`](crate::Quota::unlimited) exempts the key.
    ///
    /// What the key has spent stays spent. An override takes about 350 bytes, and does not count
    /// towards `max_keys`.
    ///
    /// ```
    /// use tickgate::{KeyedLimiter, Quota};
    ///
    /// let users = KeyedLimiter::<String>::new(Quota::per_hour(10));
    /// users.check_n("acme", 4)?;
    /// users.set_override("acme", Quota::per_hour(100))?;
    /// assert_eq!(users.peek("acme").remaining(), 96);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`reconfigure`](Self::reconfigure).
    pub fn set_override(
        &self,
        key: impl AsKey<K>,
        setting: impl Into<Algorithm>,
    ) -> Result<(), ConfigError> {
        self.inner.set_override(key.fingerprint(self.inner.seeds()), setting.into())
    }

    /// Returns a key to this limiter's quota, with what it has spent. Tells if it had an override.
    pub fn remove_override(&self, key: impl AsKey<K>) -> bool {
        self.inner.remove_override(key.fingerprint(self.inner.seeds()))
    }

    /// Adds a named tier, such as a plan, or changes its quota live.
    ///
    /// A tier is this limiter under another quota. What a key has spent follows it from one tier to
    /// the next, as through [`set_quota`](Self::set_quota). Overrides, blocks, `reset`, `len` and
    /// `max_keys` reach across tiers.
    ///
    /// ```
    /// use tickgate::{KeyedLimiter, Quota};
    ///
    /// let users = KeyedLimiter::<u64>::new(Quota::per_hour(10));
    /// users.set_tier("pro", Quota::per_hour(500))?;
    /// let limit_on = |plan| users.tier(plan).unwrap_or(&users).peek(42).limit();
    /// assert_eq!((limit_on("free"), limit_on("pro")), (10, 500));
    /// # Ok::<(), tickgate::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`reconfigure`](Self::reconfigure), and past 64 tiers.
    pub fn set_tier(&self, name: &str, setting: impl Into<Algorithm>) -> Result<(), ConfigError> {
        let _adding = lock(&self.tiers.adding);
        if let Some(tier) = self.tier(name) {
            return tier.reconfigure(setting);
        }
        if self.tiers.named.len() == MAX_TIERS {
            return Err(ConfigError::new(format!(
                "expected at most {MAX_TIERS} tiers, found one more"
            )));
        }
        let tier = Self::around(self.inner.new_tier(setting.into())?);
        self.tiers.named.push(Arc::new((name.into(), tier)));
        Ok(())
    }

    /// The tier that [`set_tier`](Self::set_tier) gave this name. Takes no lock.
    pub fn tier(&self, name: &str) -> Option<&Self> {
        self.tiers.named.iter().find(|tier| &*tier.0 == name).map(|tier| &tier.1)
    }

    /// How many keys are tracked in all tiers, with those that have refilled and not yet lost their slot.
    pub fn len(&self) -> usize {
        self.inner.budgets.len()
    }

    /// Whether no key is tracked.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The heap that the limiter holds, with its tiers and overrides.
    pub fn bytes(&self) -> usize {
        self.inner.bytes()
    }

    /// How many keys were forgotten before they had refilled, because the table was full. If this
    /// grows, `max_keys` is too small for the traffic.
    pub fn forced_evictions(&self) -> u64 {
        self.inner.budgets.forced_evictions()
    }

    fn around(inner: Arc<LimiterInner>) -> Self {
        let tiers = Arc::new(Tiers { named: Arena::default(), adding: Mutex::new(()) });
        Self { inner, tiers, key: PhantomData }
    }

    #[inline(always)]
    fn budget(&self, key: &impl AsKey<K>) -> BudgetRef<'_> {
        BudgetRef { inner: &self.inner, key: Some(self.inner.fingerprint(key)) }
    }

    /// Whether a `block_for` of the key is being enforced.
    #[cfg(feature = "tower")]
    pub(crate) fn is_blocked(&self, key: &impl AsKey<K>) -> bool {
        !self.inner.reporting.is_shadow() && self.inner.budgets.is_blocked(self.budget(key).key)
    }
}

impl<K> Builder<KeyedLimiter<K>> {
    /// The most keys to track, over all tiers; 2^20 by default. Memory is taken only as keys come.
    pub fn max_keys(mut self, keys: usize) -> Self {
        self.max_keys = keys;
        self
    }

    /// Takes the memory for this many keys, at most `max_keys`, at once, and keeps it. Up to that
    /// many, no check pauses for the table to grow.
    pub fn preallocate(mut self, keys: usize) -> Self {
        self.preallocated = keys;
        self
    }

    /// What to do with a new key when the table is full.
    pub fn when_full(mut self, policy: WhenFull) -> Self {
        self.when_full = policy;
        self
    }
}

impl<K> Clone for KeyedLimiter<K> {
    fn clone(&self) -> Self {
        Self { inner: Arc::clone(&self.inner), tiers: Arc::clone(&self.tiers), key: PhantomData }
    }
}

impl<K> fmt::Debug for KeyedLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedLimiter")
            .field("quota", &self.quota())
            .field("len", &self.len())
            .finish()
    }
}
