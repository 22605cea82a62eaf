//! Asking for a resource with a plain call, from any framework or none.

use super::{Caller, CheckError, Pass, Rules};
use crate::Denied;
use crate::limiter::Summary;
use crate::request::{Asks, Decision, Incomplete, LimitSet};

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
    Ok(Pass::new((*result)?, asks))
}
