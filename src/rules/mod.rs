//! Named limits and the resources that list them, from a TOML file that can be reloaded.
//!
//! ```
//! use tickgate::rules::{Caller, Rules};
//!
//! let file = |quota| format!(r#"
//!     [limits.per_user]
//!     quota = "{quota}"
//!     key = "header:x-user-id"
//!
//!     [resources]
//!     api = ["per_user"]
//! "#);
//! let rules: Rules = file("1/hour").parse()?;
//! let alice = Caller::new().headers(&[("x-user-id", "alice")]);
//! assert!(rules.check("api", &alice).is_ok());
//! assert!(rules.check("api", &alice).is_err());
//!
//! rules.reload(&file("5/hour"))?;
//! assert_eq!(rules.check("api", &alice)?.tightest().remaining(), 3);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod builder;
mod call;
mod caller;
mod error;
mod explain;
mod file;
mod named;
mod pass;
mod plan;
mod reload;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
pub use builder::RulesBuilder;
pub use caller::Caller;
pub use error::CheckError;
pub use explain::Explanation;
pub use named::{NamedLimit, NamedReservation};
pub use pass::Pass;
use plan::Plan;
use reload::{InForce, Sets};

use crate::ConfigError;
pub use crate::request::{Decision, RequestKey, RequestTab};
use crate::request::{LimitSet, Resource, Resources, UnknownTiers};
use crate::sync::{Mutex, lock};

/// The rules in force. Clones share them, and a check takes no lock, even during a reload.
#[derive(Clone)]
pub struct Rules(Arc<Inner>);

struct Inner {
    resources: Resources,
    /// Each limit in a set of its own.
    limits: ArcSwap<Sets>,
    /// Locked through each reload.
    state: Mutex<State>,
    unknown_tiers: Arc<UnknownTiers>,
    options: RulesBuilder,
}

#[derive(Default)]
struct State {
    in_force: InForce,
    /// That of the file last loaded. Relative paths in the rules start here.
    directory: PathBuf,
    /// The resources that middleware was made for, each for as long as that lives.
    in_use: Vec<Weak<Resource>>,
    /// Dropping one ends its threads.
    watchers: Vec<notify::PollWatcher>,
}

impl RulesBuilder {
    /// Builds the rules that `text` states.
    ///
    /// # Errors
    ///
    /// As [`Rules::reload`].
    pub fn parse(self, text: &str) -> Result<Rules, ConfigError> {
        let rules = Rules::empty(self);
        rules.reload(text).map(|()| rules)
    }
}

impl Rules {
    /// Starts rules that have a clock, metrics or hooks of their own.
    pub fn builder() -> RulesBuilder {
        RulesBuilder::default()
    }

    /// Checks all of `text`, and then puts it in force. Each limit that keeps its name keeps what
    /// was spent. This visits the keys of the limits that change, so keep it off async threads.
    ///
    /// # Errors
    ///
    /// With the line, if anything in `text` is wrong or it drops a resource that a layer uses; and
    /// if it is over 32 MiB, or its `state_file` is damaged. The old rules stay in force.
    pub fn reload(&self, text: &str) -> Result<(), ConfigError> {
        self.reload_in(None, text)
    }

    /// `directory` is that of the file, if `text` is from one.
    fn reload_in(&self, directory: Option<&Path>, text: &str) -> Result<(), ConfigError> {
        let Inner { resources, limits, state, unknown_tiers, options } = &*self.0;
        let mut state = lock(state);
        let in_use: Vec<_> = state.in_use.iter().filter_map(Weak::upgrade).collect();
        let plan = Plan::parse(text, &Vec::from_iter(in_use.iter().map(|it| &*it.name)), options)?;
        let directory = directory.unwrap_or(&state.directory).to_owned();
        let built = state.in_force.change_to(plan, &directory, options, unknown_tiers)?;
        state.directory = directory;
        for resource in &in_use {
            resource.limits.store(Arc::clone(&built.resources[&resource.name]));
        }
        resources.store(Arc::new(built.resources));
        limits.store(Arc::new(built.limits));
        Ok(())
    }

    /// Writes what the local limits have spent to the rules' `state_file`, and tells if they have
    /// one. Call it on a timer and before the process ends, off async threads. Checks go on meanwhile.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. The last one then stays.
    pub fn save(&self) -> std::io::Result<bool> {
        let state = lock(&self.0.state);
        let (file, limiters) = (state.in_force.state_file.clone(), state.in_force.local_limiters());
        drop(state);
        let limits = limiters.iter().map(|(name, inner)| inner.to_save(name));
        file.map_or(Ok(false), |file| file.save(limits).map(|()| true))
    }

    /// The names of the resources, in order.
    pub fn resources(&self) -> Vec<String> {
        sorted_names(&self.0.resources.load())
    }

    /// The names of the limits, in order.
    pub fn limits(&self) -> Vec<String> {
        sorted_names(&self.0.limits.load())
    }

    /// How many requests have named each tier that no limit has, such as `Pro` for `pro`. They got
    /// the base quotas. Each of the first 16 names is also logged once, through the `log` crate.
    pub fn unknown_tiers(&self) -> BTreeMap<String, u64> {
        self.0.unknown_tiers.counts()
    }

    /// The Redis that the rules name, to `connect` at start-up or ask how it is.
    #[cfg(feature = "redis")]
    pub fn redis(&self) -> Option<crate::redis::Redis> {
        lock(&self.0.state).in_force.redis.as_ref().map(|(_, redis)| redis.clone())
    }

    fn empty(options: RulesBuilder) -> Self {
        let unknown_tiers = Arc::new(UnknownTiers::new(options.is_counted));
        Self(Arc::new(Inner {
            resources: Resources::default(),
            limits: ArcSwap::default(),
            state: Mutex::default(),
            unknown_tiers,
            options,
        }))
    }

    fn resource(&self, name: &str) -> Result<Arc<LimitSet>, CheckError> {
        let set = self.0.resources.load().get(name).cloned();
        set.ok_or_else(|| CheckError::UnknownResource(name.into()))
    }

    /// Makes reloads keep the resource, and update what this returns, for as long as that lives.
    #[cfg(feature = "__middleware")]
    pub(crate) fn keep_resource(&self, name: &str) -> Result<Arc<Resource>, ConfigError> {
        let mut state = lock(&self.0.state);
        let limits = self.resource(name).map_err(|error| ConfigError::new(error.to_string()))?;
        let resource =
            Resource { name: name.into(), limits: limits.into(), _rules: Arc::clone(&self.0) as _ };
        let resource = Arc::new(resource);
        state.in_use.retain(|resource| resource.strong_count() > 0);
        state.in_use.push(Arc::downgrade(&resource));
        Ok(resource)
    }

    #[cfg(feature = "__middleware")]
    pub(crate) fn all_resources(&self) -> Arc<dyn AsRef<Resources> + Send + Sync> {
        Arc::clone(&self.0) as _
    }
}

fn sorted_names(sets: &Sets) -> Vec<String> {
    let mut names = Vec::from_iter(sets.keys().map(|name| name.to_string()));
    names.sort();
    names
}

impl AsRef<Resources> for Inner {
    fn as_ref(&self) -> &Resources {
        &self.resources
    }
}

impl FromStr for Rules {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::builder().parse(text)
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rules").field("resources", &self.resources()).finish_non_exhaustive()
    }
}
