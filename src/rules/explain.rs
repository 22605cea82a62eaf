//! Which limits apply to a request, under which keys, and with how much left.

use std::fmt;

use super::{Caller, CheckError, Rules};
use crate::request::{Message, Request, RequestKey, RequestLimit, Skipped};
use crate::{Budget, Quota};

/// Whether one limit applies to a request. It prints as a sentence.
#[derive(Clone, Debug)]
pub struct Explanation {
    limit: String,
    quota: Quota,
    is_concurrency: bool,
    key: Result<RequestKey<'static>, Skipped>,
}

impl Rules {
    /// Tells of every limit of `resource`, in order, whether it applies. It charges nothing.
    ///
    /// ```
    /// use tickgate::rules::{Caller, Rules};
    ///
    /// let rules: Rules = r#"
    ///     limits.writes = { quota = "9/s", key = "host", when = { method = "POST" } }
    ///     resources.site = ["writes"]
    /// "#.parse()?;
    /// let told = rules.explain("site", &Caller::new().method("POST").uri("http://Example.com/"))?;
    /// assert_eq!(told[0].to_string(), "writes: applies, under the key `example.com`");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is no such resource, or `caller` lacks an address, method or URI that is needed.
    pub fn explain(
        &self,
        resource: &str,
        caller: &Caller<'_>,
    ) -> Result<Vec<Explanation>, CheckError> {
        let set = self.resource(resource)?;
        set.require_route(caller)?;
        let explain = |(limit, key): (&std::sync::Arc<RequestLimit>, _)| Explanation {
            limit: limit.store.reporting().name().to_string(),
            quota: limit.store.algorithm().quota,
            is_concurrency: limit.store.gives_permits(),
            key,
        };
        Ok(set.limits.iter().zip(set.explain(caller)?).map(explain).collect())
    }

    /// The caller's standing with each limit of `resource` that applies, in order, for a route such
    /// as `GET /rate_limit`. It charges nothing, and leaves out limits in shadow mode.
    ///
    /// If the caller has no method and URI, the limits of every route are listed, except those
    /// whose key is made from the route.
    ///
    /// # Errors
    ///
    /// If there is no such resource, or `caller` lacks an address that is needed.
    pub async fn budgets(
        &self,
        resource: &str,
        caller: &Caller<'_>,
    ) -> Result<Vec<Budget>, CheckError> {
        let set = self.resource(resource)?;
        let (tier, has_route) = (set.known_tier(Request::tier(caller)), caller.path().is_some());
        let mut budgets = Vec::new();
        for (limit, key) in set.limits.iter().zip(set.explain(caller)?) {
            if let Ok(key) = key
                && key != RequestKey::Unknown
                && (has_route || !limit.key.reads_route())
                && !limit.store.reporting().is_shadow()
            {
                budgets.push(limit.store.peek(limit.tier(&key, tier), &key).await);
            }
        }
        Ok(budgets)
    }
}

impl Explanation {
    /// The limit's name.
    pub fn limit(&self) -> &str {
        &self.limit
    }

    /// The limit's own quota, before any tier or override.
    pub fn quota(&self) -> Quota {
        self.quota
    }

    /// Whether it limits work in flight. The quota's burst is then the number of permits.
    pub fn is_concurrency(&self) -> bool {
        self.is_concurrency
    }

    /// The request's key, or `None` if the limit does not apply.
    pub fn key(&self) -> Option<&RequestKey<'static>> {
        self.key.as_ref().ok()
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.limit)?;
        f.write_str(match &self.key {
            Ok(RequestKey::Everyone) => "applies, with one budget for everyone",
            Ok(RequestKey::Unknown) => "refuses, since the key is missing",
            Ok(RequestKey::Missing(address)) => {
                return write!(f, "applies, under the address {address}, since the key is missing");
            }
            Ok(key) => {
                return write!(f, "applies, under the key `{}`", key.to_string().escape_debug());
            }
            Err(Skipped::Exempt) => "skipped, since the address is exempt",
            Err(Skipped::When) => "skipped, since `when` does not hold",
            Err(Skipped::Unless) => "skipped, since `unless` holds",
            Err(Skipped::KeyMissing) => "skipped, since the key is missing",
        })
    }
}
