//! Asking for a resource with a plain call, from any framework or none.

use std::error::Error;
use std::fmt;
use std::net::IpAddr;

use http::HeaderName;

use super::Rules;
use crate::limiter::Summary;
use crate::request::{Address, Decided, NoAddress, Permits, Request, quoted};
use crate::{Allowed, Denied};

/// What the rules may need to know of a request.
#[derive(Clone, Copy)]
#[must_use]
pub struct Caller<'a> {
    peer: Option<Address>,
    headers: &'a [(&'a str, &'a str)],
    cost: u64,
    tier: Option<&'a str>,
}

impl<'a> Caller<'a> {
    /// A request that costs 1, and of which nothing else is known.
    pub const fn new() -> Self {
        Self { peer: None, headers: &[], cost: 1, tier: None }
    }

    /// The other end of the connection. If it is a trusted proxy, the client is in the headers.
    pub fn address(self, peer: impl Into<IpAddr>) -> Self {
        Self { peer: Some(Address::of(peer.into())), ..self }
    }

    /// Names, in any letter case, and their values. Outside HTTP, any name can stand for a key.
    pub const fn headers(self, headers: &'a [(&'a str, &'a str)]) -> Self {
        Self { headers, ..self }
    }

    /// What the request costs. One that costs nothing always passes.
    pub const fn cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    /// A limit that has no tier of this name applies its own quota.
    pub const fn tier(self, tier: &'a str) -> Self {
        Self { tier: Some(tier), ..self }
    }
}

impl Default for Caller<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl Request for Caller<'_> {
    fn peer(&self) -> Option<Address> {
        self.peer
    }

    fn lines(&self, name: &HeaderName) -> impl DoubleEndedIterator<Item = &[u8]> {
        let named = self.headers.iter().filter(|line| line.0.eq_ignore_ascii_case(name.as_str()));
        named.map(|line| line.1.as_bytes())
    }

    fn cost(&self) -> u64 {
        self.cost
    }

    fn tier(&self) -> Option<&str> {
        self.tier
    }
}

impl Rules {
    /// Admits the request if every limit of `resource` does, and never waits.
    ///
    /// # Errors
    ///
    /// If a limit refuses, or the question cannot be put to them. Nothing is charged then.
    pub fn check(&self, resource: &str, caller: &Caller<'_>) -> Result<Pass, CheckError> {
        let checked = self.with_gate(resource, |gate| {
            if gate.is_shared() {
                return Err(CheckError::Shared);
            }
            gate.check(caller, Pass::of).map_err(|NoAddress| CheckError::NoAddress)?
        });
        checked.ok_or_else(|| CheckError::UnknownResource(resource.into()))?
    }

    /// As [`check`](Self::check), but waits up to each limit's `max_wait`, and can ask Redis.
    ///
    /// # Errors
    ///
    /// As [`check`](Self::check).
    #[cfg(feature = "tokio")]
    pub async fn acquire(&self, resource: &str, caller: &Caller<'_>) -> Result<Pass, CheckError> {
        let gate = self.with_gate(resource, std::sync::Arc::clone);
        let gate = gate.ok_or_else(|| CheckError::UnknownResource(resource.into()))?;
        gate.acquire(caller, Pass::of).await.map_err(|NoAddress| CheckError::NoAddress)?
    }
}

/// A request that the rules admitted. Keep it while the work lasts: it holds the permits of the
/// resource's concurrency limits, and a reload can add one.
#[must_use = "permits are released when the pass is dropped"]
pub struct Pass {
    summary: Summary,
    permits: Permits,
}

impl Pass {
    fn of(decided: Decided<'_, '_>) -> Result<Self, CheckError> {
        let mut pass = Self { summary: (*decided.result)?, permits: Permits::default() };
        pass.permits.take_from(decided.asks);
        Ok(pass)
    }

    /// The limit that has the least remaining. One in shadow mode counts only if all are.
    pub fn tightest(&self) -> Allowed {
        Allowed(self.summary.tightest)
    }

    /// The refusal of a limit in shadow mode, if there was one.
    pub fn would_deny(&self) -> Option<Denied> {
        self.summary.shadowed.map(Denied)
    }
}

/// Why [`Rules::check`] gave no pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum CheckError {
    /// A limit refused.
    Denied(Denied),
    /// The rules have no resource of this name.
    UnknownResource(String),
    /// A limit is by address, or its key is missing, and the [`Caller`] has no address.
    NoAddress,
    /// The resource has a shared limit, which only `Rules::acquire` can ask.
    Shared,
}

impl From<Denied> for CheckError {
    fn from(denied: Denied) -> Self {
        Self::Denied(denied)
    }
}

impl fmt::Display for CheckError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied(denied) => denied.fmt(f),
            Self::UnknownResource(name) => write!(f, "unknown resource `{}`", quoted(name)),
            Self::Shared => f.write_str("the resource has a shared limit; use `Rules::acquire`"),
            Self::NoAddress => f.write_str(
                "a limit is by address or lacks its key, and the request has no address; \
                 give one with `Caller::address`",
            ),
        }
    }
}

impl Error for CheckError {}

impl fmt::Debug for Caller<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Caller").field("cost", &self.cost).finish_non_exhaustive()
    }
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pass").field(&self.tightest()).finish()
    }
}
