use std::error::Error;
use std::fmt;
use std::sync::Arc;

/// Why Redis gave no answer. The message names the address and the cause, and never a password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RedisError(pub(super) Arc<str>);

impl fmt::Display for RedisError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for RedisError {}
