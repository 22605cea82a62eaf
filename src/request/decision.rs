//! What a hook is told of each limit's answer.

use std::fmt;
use std::time::Duration;

use super::key::RequestKey;
use crate::algorithm::Verdict;
use crate::limiter::BudgetRef;
use crate::{Allowed, Denied};

pub(crate) type OnDecision = dyn Fn(&Decision<'_>) + Send + Sync;

/// One limit's answer to one request.
///
/// An admitted request has a decision from each limit that applied to it. A refused one has a
/// decision from each limit that refused it.
pub struct Decision<'a> {
    pub(super) limit: &'a str,
    pub(super) key: RequestKey<'a>,
    pub(super) answer: Answer<'a>,
    pub(super) is_shadow: bool,
    pub(super) delay: Duration,
}

pub(super) enum Answer<'a> {
    Known(Verdict),
    /// The limit admitted the request. Most hooks never ask for the figures.
    Admitted(BudgetRef<'a>),
}

impl<'a> Decision<'a> {
    /// The limit's name, which is empty if it has none.
    pub fn limit(&self) -> &'a str {
        self.limit
    }

    /// The key that the request was counted under.
    pub fn key(&self) -> &RequestKey<'a> {
        &self.key
    }

    /// The answer. It is a refusal even if shadow mode let the request through.
    ///
    /// # Errors
    ///
    /// If this limit refused, or would have.
    pub fn answer(&self) -> Result<Allowed, Denied> {
        match self.answer {
            Answer::Known(verdict) if verdict.refusal.is_some() => Err(Denied(verdict)),
            Answer::Known(verdict) => Ok(Allowed(verdict)),
            Answer::Admitted(budget) => Ok(Allowed(budget.peek().0)),
        }
    }

    /// Whether this limit refused, or would have. It is quicker than [`answer`](Self::answer).
    pub fn is_refused(&self) -> bool {
        matches!(self.answer, Answer::Known(verdict) if verdict.refusal.is_some())
    }

    /// Whether the limit is in [shadow mode](crate::Builder::shadow).
    pub fn is_shadow(&self) -> bool {
        self.is_shadow
    }

    /// How long the limit would have held the request, if it is in shadow mode or the rules are
    /// offline.
    pub fn delay(&self) -> Duration {
        self.delay
    }
}

/// It leaves out the key, which may be a secret.
impl fmt::Debug for Decision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision").field("answer", &self.answer()).finish_non_exhaustive()
    }
}
