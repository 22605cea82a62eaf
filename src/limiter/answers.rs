//! What a check answers. Each answer keeps what the decision was made from, and works out the
//! figures only when asked.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use crate::algorithm::{DEGRADED, Reason, Verdict};

/// Declares the views of a verdict, each with the figures that they all give.
macro_rules! answers {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name(pub(crate) Verdict);

        impl $name {
            /// The most that can pass at once: the burst, a window's count, or the permits.
            #[inline]
            pub fn limit(&self) -> u64 {
                self.0.limit()
            }

            /// How much more could pass at the moment of this answer.
            #[inline]
            pub fn remaining(&self) -> u64 {
                self.0.remaining()
            }

            /// How long until the whole limit is available again, if nothing more is spent.
            pub fn reset_after(&self) -> Duration {
                Duration::from_nanos(self.0.reset_after())
            }

            /// Whether a shared limit decided without Redis, which did not answer.
            pub fn is_degraded(&self) -> bool {
                self.0.rule[0] & DEGRADED != 0
            }

            /// The [name](crate::Builder::name) of the limit that these figures are for.
            pub fn name(&self) -> Option<&'static str> {
                Some(self.0.name).filter(|name| !name.is_empty())
            }
        }

        /// Answers are equal if they give the same figures.
        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                let figures = |answer: &Self| {
                    let refusal = answer.0.refusal.map(|reason| (reason, answer.0.retry_after()));
                    let budget = (answer.limit(), answer.remaining(), answer.reset_after());
                    (refusal, budget, answer.name(), answer.is_degraded())
                };
                figures(self) == figures(other)
            }
        }

        impl Eq for $name {}

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.debug(f.debug_struct(stringify!($name)))
            }
        }
    )*};
}

answers! {
    /// The request may go ahead, and has been charged.
    Allowed;

    /// The request was refused, and nothing was charged.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tickgate::{Limiter, ManualClock, Quota, Reason};
    ///
    /// let limiter = Limiter::builder(Quota::per_second(10)).clock(ManualClock::new()).build();
    /// limiter.check_n(10)?;
    /// let denied = limiter.check().unwrap_err();
    /// assert_eq!(denied.reason(), Reason::RateExceeded);
    /// assert_eq!(denied.retry_after(), Some(Duration::from_millis(100)));
    /// # Ok::<(), tickgate::Denied>(())
    /// ```
    Denied;

    /// A budget as `peek` found it.
    Budget;
}

impl Verdict {
    fn debug(&self, mut out: fmt::DebugStruct<'_, '_>) -> fmt::Result {
        if !self.name.is_empty() {
            out.field("name", &self.name);
        }
        if let Some(reason) = self.refusal {
            out.field("reason", &reason)
                .field("retry_after", &self.retry_after().map(Duration::from_nanos));
        }
        out.field("limit", &self.limit())
            .field("remaining", &self.remaining())
            .field("reset_after", &Duration::from_nanos(self.reset_after()))
            .finish()
    }
}

impl Allowed {
    /// The refusal that [shadow mode](crate::Builder::shadow) let through, if there was one.
    #[inline]
    pub fn would_deny(&self) -> Option<Denied> {
        self.0.refusal.map(|_| Denied(self.0))
    }
}

impl Denied {
    /// Why the request was refused.
    #[inline]
    pub fn reason(&self) -> Reason {
        self.0.refusal.unwrap_or(Reason::RateExceeded)
    }

    /// How long until the same request passes, if nobody else takes the tokens first.
    ///
    /// `None` if time alone cannot help: the cost can never fit, or a permit must be released.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after().map(Duration::from_nanos)
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = self.name() {
            write!(f, "{}: ", name.escape_debug())?;
        }
        self.reason().fmt(f)?;
        self.retry_after().map_or(Ok(()), |wait| write!(f, "; retry after {wait:?}"))
    }
}

impl Error for Denied {}
