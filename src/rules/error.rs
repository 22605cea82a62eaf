use std::error::Error;
use std::fmt;

use crate::request::{Incomplete, quoted};
use crate::{ConfigError, Denied};

/// Why the rules gave no pass, or no answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum CheckError {
    /// A limit refused.
    Denied(Denied),
    /// The rules have no resource of this name.
    UnknownResource(String),
    /// A limit is by address, or its key is missing, and the [`Caller`](super::Caller) has no address.
    NoAddress,
    /// A limit depends on the method or the path, and the [`Caller`](super::Caller) lacks either.
    NoRoute,
    /// The resource has a shared limit, which only `Rules::acquire` can ask.
    Shared,
    /// The rules have no limit of this name.
    UnknownLimit(String),
    /// A key or a setting does not suit the limit.
    Invalid(ConfigError),
    /// Redis did not answer a verb that needs it to.
    #[cfg(feature = "redis")]
    Redis(crate::redis::RedisError),
}

impl From<Denied> for CheckError {
    fn from(denied: Denied) -> Self {
        Self::Denied(denied)
    }
}

impl From<ConfigError> for CheckError {
    fn from(error: ConfigError) -> Self {
        Self::Invalid(error)
    }
}

#[cfg(feature = "redis")]
impl From<crate::redis::RedisError> for CheckError {
    fn from(error: crate::redis::RedisError) -> Self {
        Self::Redis(error)
    }
}

impl From<Incomplete> for CheckError {
    fn from(incomplete: Incomplete) -> Self {
        match incomplete {
            Incomplete::NoAddress => Self::NoAddress,
            Incomplete::NoRoute => Self::NoRoute,
        }
    }
}

impl fmt::Display for CheckError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied(denied) => denied.fmt(f),
            Self::UnknownResource(name) => write!(f, "unknown resource `{}`", quoted(name)),
            Self::UnknownLimit(name) => write!(f, "unknown limit `{}`", quoted(name)),
            Self::Invalid(error) => error.fmt(f),
            #[cfg(feature = "redis")]
            Self::Redis(error) => error.fmt(f),
            Self::Shared => f.write_str("the resource has a shared limit; use `Rules::acquire`"),
            Self::NoRoute => f.write_str(
                "a limit depends on the method or the path; give both, with `Caller::method` and `Caller::uri`",
            ),
            Self::NoAddress => f.write_str(
                "a limit is by address or lacks its key, and the request has no address; \
                 give one with `Caller::address`",
            ),
        }
    }
}

impl Error for CheckError {}
