//! Where a limit's budgets are kept, in this process or in Redis, behind one set of verbs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::key::RequestKey;
use super::local::Local;
#[cfg(feature = "redis")]
use super::shared::Shared;
use crate::limiter::{DEFAULT_MAX_KEYS, Reporting};
use crate::time::nanos;
use crate::{Algorithm, Budget, ConfigError};

#[derive(Clone)]
pub(crate) enum Store {
    Local(Local),
    #[cfg(feature = "redis")]
    Shared(Shared),
}

/// Evaluates the first expression for a local store, and the second for a shared one.
macro_rules! either {
    ($store:expr, $local:pat => $here:expr, $shared:pat => $in_redis:expr $(,)?) => {
        match $store {
            $crate::request::Store::Local($local) => $here,
            #[cfg(feature = "redis")]
            $crate::request::Store::Shared($shared) => $in_redis,
        }
    };
}
pub(crate) use either;

impl Store {
    pub(crate) fn local(&self) -> Option<&Local> {
        either!(self, local => Some(local), _ => None)
    }

    pub(crate) fn reporting(&self) -> &Reporting {
        either!(self, local => &local.inner.reporting, shared => shared.limiter.reporting())
    }

    pub(crate) fn algorithm(&self) -> Algorithm {
        either!(self, local => local.inner.algorithm(), shared => shared.limiter.algorithm())
    }

    pub(crate) fn gives_permits(&self) -> bool {
        either!(self, local => local.inner.budgets.gives_permits(), shared => shared.limiter.gives_permits())
    }
}

#[cfg(feature = "rules")]
impl Store {
    pub(crate) async fn peek(&self, tier: Option<&str>, key: &RequestKey<'_>) -> Budget {
        either!(self, local => local.budget(tier, key).peek(), shared => shared.in_tier(tier).peek(key).await)
    }

    /// The store whose own quota is that of this tier, if there is such a tier.
    pub(crate) fn tier(&self, name: &str) -> Option<Self> {
        Some(either!(
            self,
            local => {
                let inner = Arc::clone(local.tiers.as_ref()?.find(name)?);
                Self::Local(Local { inner, ..local.clone() })
            },
            shared => Self::Shared(Shared { limiter: shared.limiter.tier(name)?.clone(), ..shared.clone() }),
        ))
    }

    pub(crate) fn reconfigure(&self, setting: Algorithm) -> Result<(), ConfigError> {
        either!(self, local => local.inner.reconfigure(setting), shared => shared.limiter.reconfigure(setting))
    }

    pub(crate) fn set_override(
        &self,
        key: &RequestKey<'_>,
        setting: Algorithm,
    ) -> Result<(), ConfigError> {
        if *key == RequestKey::Everyone {
            return Err(ConfigError::new("a limit with no key has no overrides"));
        }
        either!(
            self,
            local => local.budget(None, key).key.map_or(Ok(()), |key| local.inner.set_override(key, setting)),
            shared => shared.limiter.set_override(key, setting),
        )
    }

    pub(crate) fn remove_override(&self, key: &RequestKey<'_>) -> bool {
        either!(
            self,
            local => local.budget(None, key).key.is_some_and(|key| local.inner.remove_override(key)),
            shared => shared.limiter.remove_override(key),
        )
    }

    /// Leaves exactly the `tiers` given, where there were those named in `_old`.
    pub(crate) fn set_tiers(
        &mut self,
        tiers: &BTreeMap<Box<str>, Algorithm>,
        _old: &BTreeMap<Box<str>, Algorithm>,
    ) -> Result<(), ConfigError> {
        either!(
            self,
            local => {
                let mut new = BTreeMap::new();
                for (name, &setting) in tiers {
                    let tier = match local.tiers.as_ref().and_then(|old| old.find(name)) {
                        Some(tier) => tier.reconfigure(setting).map(|()| Arc::clone(tier)),
                        None => local.inner.new_tier(setting),
                    };
                    new.insert(name.clone(), tier?);
                }
                local.tiers = Some(Arc::new(new));
                Ok(())
            },
            Shared { limiter, .. } => {
                let gone = _old.keys().filter(|name| !tiers.contains_key(*name));
                gone.for_each(|name| limiter.remove_tier(name));
                tiers.iter().try_for_each(|(name, &setting)| limiter.set_tier(name, setting))
            },
        )
    }

    pub(crate) fn set_shadow(&self, shadow: bool) {
        either!(self, local => local.inner.set_shadow(shadow), shared => shared.limiter.set_shadow(shadow));
    }

    pub(crate) fn set_lockout(&self, time: Option<Duration>) {
        either!(
            self,
            local => local.inner.budgets.set_lockout(time.map_or(0, nanos)),
            shared => shared.limiter.set_lockout(time),
        );
    }

    pub(crate) fn set_max_keys(&self, keys: Option<usize>) {
        either!(
            self,
            local => local.inner.budgets.set_max_keys(keys.unwrap_or(DEFAULT_MAX_KEYS)),
            shared => shared.limiter.set_max_keys(keys),
        );
    }
}
