//! The choice of what to do without Redis, and the local limiters that then stand in for it.

use std::collections::VecDeque;

use super::view::KeyId;
use crate::sync::{Mutex, lock};
use crate::{Algorithm, Clock, ConfigError, KeyedLimiter, Quota};

/// A stand-in is made anew for a quota that is not among the latest this many.
const MAX_STAND_INS: usize = 64;

/// How a [`SharedLimiter`](super::SharedLimiter) decides when Redis does not answer in time.
/// Each such answer [`is_degraded`](crate::Allowed::is_degraded).
///
/// Under every policy, a key that this server last saw spent or blocked stays so, and what is
/// admitted is charged to Redis when it returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenDown {
    /// Each server enforces the whole quota by itself, from what it last saw left.
    #[default]
    Local,
    /// Each of this many servers enforces its share of the count, the burst and what was left. A
    /// cost that is over the share is refused as by `Refuse`.
    LocalShare(u32),
    /// Everything passes, but for keys that were seen spent.
    Admit,
    /// Everything is refused, with [`Reason::Unavailable`](crate::Reason::Unavailable).
    Refuse,
}

impl WhenDown {
    /// This server's part of `whole`, rounded up.
    pub(super) fn share(self, whole: u64) -> u64 {
        if let Self::LocalShare(servers @ 1..) = self {
            whole.div_ceil(servers.into())
        } else {
            whole
        }
    }

    /// What the local limiter enforces in place of `shared`.
    pub(super) fn local(self, shared: Algorithm) -> Result<Algorithm, ConfigError> {
        let quota = shared.quota;
        match self {
            Self::LocalShare(0) => {
                Err(ConfigError::new("expected a local share for at least 1 server, found 0"))
            }
            Self::LocalShare(_) if !quota.is_unlimited() => {
                let mut local = Quota::new(self.share(quota.count()), quota.period())?;
                if quota.burst() != quota.count() {
                    local =
                        local.with_burst(self.share(quota.burst()).try_into().unwrap_or(u32::MAX));
                }
                Ok(Algorithm { quota: local, ..shared })
            }
            _ => Ok(shared),
        }
    }
}

/// A local limiter for each quota in use. They take no memory until Redis first fails.
#[derive(Default)]
pub(super) struct StandIns(Mutex<VecDeque<(Algorithm, KeyedLimiter<KeyId>)>>);

impl StandIns {
    pub(super) fn get(
        &self,
        local: Algorithm,
        clock: &Clock,
        max_keys: usize,
    ) -> KeyedLimiter<KeyId> {
        let mut known = lock(&self.0);
        if let Some((_, stand_in)) = known.iter().find(|(algorithm, _)| *algorithm == local) {
            return stand_in.clone();
        }
        let stand_in = KeyedLimiter::builder(local).clock(clock.clone()).max_keys(max_keys).build();
        known.truncate(MAX_STAND_INS - 1);
        known.push_front((local, stand_in.clone()));
        stand_in
    }
}
