//! Asking for a resource with a plain call, from any framework or none.

use std::error::Error;
use std::fmt;

use super::{Caller, Rules};
use crate::limiter::Summary;
use crate::request::{Asks, Charges, Decision, Incomplete, LimitSet, Permits, quoted};
use crate::{Allowed, Denied};

type Hook<'a> = Option<&'a mut dyn FnMut(&Decision<'_>)>;

impl Rules {
    /// Admits the request if every limit of `resource` that applies to it does, and never waits.
    ///
    /// # Errors
    ///
    /// If a limit refuses, or the question cannot be put to them. Nothing is charged then.
    pub fn check(&self, resource: &str, caller: &Caller<'_>) -> Result<Pass, CheckError> {
        self.check_and_tell(resource, caller, None)
    }

    /// As [`check`](Self::check), and gives `hook` each limit's [`Decision`].
    ///
    /// # Errors
    ///
    /// As [`check`](Self::check).
    pub fn check_with(
        &self,
        resource: &str,
        caller: &Caller<'_>,
        mut hook: impl FnMut(&Decision<'_>),
    ) -> Result<Pass, CheckError> {
        self.check_and_tell(resource, caller, Some(&mut hook))
    }

    /// As [`check`](Self::check), but waits up to each limit's `max_wait`, and can ask Redis.
    ///
    /// # Errors
    ///
    /// As [`check`](Self::check).
    #[cfg(feature = "tokio")]
    pub async fn acquire(&self, resource: &str, caller: &Caller<'_>) -> Result<Pass, CheckError> {
        let set = self.resource(resource)?;
        let mut asks = Asks::new(&set);
        fill(&mut asks, &set, caller)?;
        let result = asks.acquire().await;
        conclude(&mut asks, &set, caller, &result, None)
    }

    fn check_and_tell(
        &self,
        resource: &str,
        caller: &Caller<'_>,
        hook: Hook<'_>,
    ) -> Result<Pass, CheckError> {
        let resources = self.0.resources.load();
        let set =
            resources.get(resource).ok_or_else(|| CheckError::UnknownResource(resource.into()))?;
        if set.shared != 0 {
            return Err(CheckError::Shared);
        }
        let mut asks = Asks::new(set);
        fill(&mut asks, set, caller)?;
        let result = if self.0.options.is_offline { asks.book() } else { asks.decide() };
        conclude(&mut asks, set, caller, &result, hook)
    }
}

#[inline]
fn fill(asks: &mut Asks<'_>, set: &LimitSet, caller: &Caller<'_>) -> Result<(), Incomplete> {
    set.require_route(caller)?;
    let client = set.client(caller);
    asks.fill(&client, set.select(&client)?)
}

#[inline]
fn conclude(
    asks: &mut Asks<'_>,
    set: &LimitSet,
    caller: &Caller<'_>,
    result: &Result<Summary, Denied>,
    hook: Hook<'_>,
) -> Result<Pass, CheckError> {
    if hook.is_some() || set.site.on_decision.is_some() {
        asks.report(&set.client(caller), result, hook.unwrap_or(&mut |_| ()));
    }
    Ok(Pass {
        summary: (*result)?,
        _permits: asks.take_permits(),
        charges: asks.take_charges(false),
    })
}

/// A request that the rules admitted. Keep it while the work lasts: it holds the permits of the
/// resource's concurrency limits, and a reload can add one.
#[must_use = "permits are released when the pass is dropped"]
pub struct Pass {
    summary: Summary,
    _permits: Permits,
    charges: Charges,
}

impl Pass {
    /// Ends the request with its response's status, and gives back the charge of each limit whose
    /// `refund_on` lists it. A shared limit is refunded by a task on the current runtime.
    pub fn finish(mut self, status: u16) {
        self.charges.refund(Some(status), false).send_in_background();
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
    /// A limit depends on the method or the path, and the [`Caller`] lacks either.
    NoRoute,
    /// The resource has a shared limit, which only `Rules::acquire` can ask.
    Shared,
}

impl From<Denied> for CheckError {
    fn from(denied: Denied) -> Self {
        Self::Denied(denied)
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

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pass").field(&self.tightest()).finish()
    }
}
