//! Answers are `Copy` and carry their limit's name, so a name that is made at run time must last
//! for good. Each different one is kept once.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::LazyLock;

use crate::error::ConfigError;
use crate::sync::{Mutex, lock};

/// However many limiters are built, and however many reloads there are.
const MAX_NAMES: usize = 1 << 16;

static NAMES: LazyLock<Mutex<BTreeSet<&'static str>>> = LazyLock::new(Mutex::default);

pub(crate) fn keep_name(name: Cow<'static, str>) -> Result<&'static str, ConfigError> {
    match name {
        Cow::Borrowed(name) => Ok(name),
        Cow::Owned(name) => Ok(keep_names([&*name].into_iter())?[0]),
    }
}

/// Keeps all of `names`, each once in the process, or none of them.
pub(crate) fn keep_names<'a>(
    names: impl Iterator<Item = &'a str> + Clone,
) -> Result<Vec<&'static str>, ConfigError> {
    let mut kept = lock(&NAMES);
    if kept.len() + names.clone().filter(|name| !kept.contains(name)).count() > MAX_NAMES {
        return Err(ConfigError::new(format!(
            "a process can see at most {MAX_NAMES} different names of limits; \
             use earlier names again, or restart it"
        )));
    }
    let keep_one = |name: &str| {
        let name = kept.get(name).copied().unwrap_or_else(|| Box::leak(name.into()));
        kept.insert(name);
        name
    };
    Ok(names.map(keep_one).collect())
}
