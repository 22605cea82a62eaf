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

mod call;
mod limit_plan;
mod local;
mod names;
mod node;
mod plan;
#[cfg(feature = "redis")]
mod shared;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;

pub use call::{Caller, CheckError, Pass};
use local::Local;
use plan::Plan;

use crate::request::LimitSet;
use crate::sync::{Mutex, lock};
use crate::{Clock, ConfigError};

/// The rules in force. Clones share them, and a check takes no lock, even during a reload.
#[derive(Clone)]
pub struct Rules(Arc<Inner>);

struct Inner {
    gates: ArcSwap<HashMap<Box<str>, Arc<LimitSet>, ahash::RandomState>>,
    /// Locked through each reload.
    state: Mutex<State>,
    options: RulesBuilder,
}

#[derive(Default)]
struct State {
    limits: BTreeMap<&'static str, Local>,
    #[cfg(feature = "redis")]
    shared: shared::SharedLimits,
    /// The resources that layers were made for, each for as long as its layer lives.
    in_use: Vec<Weak<str>>,
}

/// The settings of [`Rules`] that are not in the file.
#[derive(Clone, Debug, Default)]
#[must_use = "a builder does nothing until `parse` or `load` is called"]
pub struct RulesBuilder {
    clock: Clock,
    #[cfg(feature = "metrics")]
    counted: bool,
}

impl RulesBuilder {
    /// As [`Builder::clock`](crate::Builder::clock), for every limit.
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = clock.into();
        self
    }

    /// As [`Builder::metrics`](crate::Builder::metrics), for every limit.
    #[cfg(feature = "metrics")]
    pub fn metrics(mut self, counted: bool) -> Self {
        self.counted = counted;
        self
    }

    /// Builds the rules that `text` states.
    ///
    /// # Errors
    ///
    /// As [`Rules::reload`].
    pub fn parse(self, text: &str) -> Result<Rules, ConfigError> {
        let rules = self.empty();
        rules.reload(text).map(|()| rules)
    }

    /// Builds the rules in a file.
    ///
    /// # Errors
    ///
    /// As [`Rules::reload_file`].
    pub fn load(self, path: impl AsRef<Path>) -> Result<Rules, ConfigError> {
        let rules = self.empty();
        rules.reload_file(path).map(|()| rules)
    }

    fn empty(self) -> Rules {
        Rules(Arc::new(Inner { gates: ArcSwap::default(), state: Mutex::default(), options: self }))
    }
}

impl Rules {
    /// Starts rules that have a clock or metrics of their own.
    pub fn builder() -> RulesBuilder {
        RulesBuilder::default()
    }

    /// Builds the rules in a file.
    ///
    /// # Errors
    ///
    /// As [`reload_file`](Self::reload_file).
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::builder().load(path)
    }

    /// Checks all of `text`, and then puts it in force. Each limit that keeps its name keeps what
    /// was spent. This visits the keys of the limits that change, so keep it off async threads.
    ///
    /// # Errors
    ///
    /// With the line, if anything in `text` is wrong or it drops a resource that a layer uses; and
    /// if it is over 1 MiB. The old rules stay in force.
    pub fn reload(&self, text: &str) -> Result<(), ConfigError> {
        let Inner { gates, state, options } = &*self.0;
        let mut state = lock(state);
        let in_use: Vec<_> = state.in_use.iter().filter_map(Weak::upgrade).collect();
        let plan = Plan::parse(text, &in_use)?;
        let names = names::keep(plan.limits.keys().map(|name| &**name))?;

        let plans = || names.iter().copied().zip(plan.limits.values());
        let build = |(name, plan)| (name, Local::new(name, plan, state.limits.get(name), options));
        let limits: BTreeMap<_, _> = plans().filter(|(_, plan)| !plan.shared).map(build).collect();
        #[cfg(feature = "redis")]
        state.shared.update(&plan.sharing, plans(), options);

        let limit = |name: Box<str>| {
            let plan = &plan.limits[&name];
            #[cfg(feature = "redis")]
            if plan.shared {
                return state.shared.limit(&name, plan);
            }
            limits[&*name].limit(plan)
        };
        let addressing = Arc::new(plan.addressing);
        let gate = |(resource, listed): (_, Vec<_>)| {
            let listed = listed.into_iter().map(limit).collect();
            (resource, Arc::new(LimitSet::new(listed, Arc::clone(&addressing))))
        };
        gates.store(Arc::new(plan.resources.into_iter().map(gate).collect()));

        state.limits = limits;
        Ok(())
    }

    /// As [`reload`](Self::reload), from a file in UTF-8.
    ///
    /// # Errors
    ///
    /// Also if the file cannot be read. The message starts with the path.
    pub fn reload_file(&self, path: impl AsRef<Path>) -> Result<(), ConfigError> {
        let path = path.as_ref();
        read(path)
            .and_then(|text| self.reload(&text))
            .map_err(|error| ConfigError::new(format!("{}: {error}", path.display())))
    }

    /// The names of the resources, in order.
    pub fn resources(&self) -> Vec<String> {
        let mut names: Vec<_> = self.0.gates.load().keys().map(|name| name.to_string()).collect();
        names.sort();
        names
    }

    /// The Redis that the rules name, to `connect` at start-up or ask for its last error.
    #[cfg(feature = "redis")]
    pub fn redis(&self) -> Option<crate::redis::Redis> {
        lock(&self.0.state).shared.redis()
    }

    /// `None` if there is no such resource.
    #[inline(always)]
    pub(crate) fn with_gate<T>(
        &self,
        name: &str,
        then: impl FnOnce(&Arc<LimitSet>) -> T,
    ) -> Option<T> {
        self.0.gates.load().get(name).map(then)
    }

    /// Makes reloads keep the resource for as long as the name that this returns lives.
    #[cfg(feature = "tower")]
    pub(crate) fn keep_resource(&self, name: &str) -> Result<Arc<str>, ConfigError> {
        let mut state = lock(&self.0.state);
        if self.with_gate(name, |_| ()).is_none() {
            return Err(ConfigError::new(format!(
                "unknown resource `{}`",
                crate::request::quoted(name)
            )));
        }
        let name = Arc::from(name);
        state.in_use.retain(|name| name.strong_count() > 0);
        state.in_use.push(Arc::downgrade(&name));
        Ok(name)
    }
}

fn read(path: &Path) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(plan::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| ConfigError::new(error.to_string()))?;
    if bytes.len() > plan::MAX_FILE_BYTES {
        return Err(plan::too_large());
    }
    String::from_utf8(bytes)
        .map_err(|error| ConfigError::new(format!("expected a file saved as UTF-8: {error}")))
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
