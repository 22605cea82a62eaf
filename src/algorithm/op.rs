//! The verbs, each written once over any rule.

use super::rule::{Charged, Rule, Word, tokens};
use super::verdict::Reason;
use crate::time::{HORIZON, Nanos};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    /// Spends `cost` at the first instant it fits, if that is within `max_wait`.
    Take {
        cost: u64,
        max_wait: Nanos,
    },
    /// Decides as `Take` would with `ahead` more spent first, and changes nothing.
    Look {
        cost: u64,
        max_wait: Nanos,
        ahead: u64,
    },
    /// Spends what is there, from `least` to `most`.
    TakeUpTo {
        least: u64,
        most: u64,
    },
    /// Spends `cost` for a waiter that reached the front at `since`, however long it must wait.
    Serve {
        cost: u64,
        since: Nanos,
    },
    Charge {
        cost: u64,
    },
    /// As `Charge`, for the rest of an earlier request. It leaves the key in whichever tier it is.
    Overrun {
        cost: u64,
    },
    /// Gives `cost` back. With the receipt `of` its charge, only what time has not given back.
    Refund {
        cost: u64,
        of: Option<Receipt>,
    },
    Reset,
    /// Takes a charge back whole, if nothing has changed the budget since.
    Undo(Receipt),
    /// Dates a charge at the later time when its request really went, on the same condition.
    Redate(Receipt, Nanos),
}

/// What it takes to undo a charge.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Receipt {
    pub(crate) before: Word,
    pub(crate) after: Word,
    /// Which rule the words are of.
    pub(crate) version: u64,
    pub(crate) cost: u64,
    /// When the request may go.
    pub(crate) due: Nanos,
    /// Zero unless the charge started a lockout. Then it is the end of the lockout before that, or 1.
    pub(crate) was_blocked_until: Nanos,
}

/// An op's decision.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) receipt: Receipt,
    pub(crate) refusal: Option<Reason>,
}

impl Op {
    #[inline(always)]
    pub(crate) const fn check(cost: u64) -> Self {
        Self::Take { cost, max_wait: 0 }
    }

    #[inline(always)]
    pub(crate) const fn look(cost: u64) -> Self {
        Self::Look { cost, max_wait: 0, ahead: 0 }
    }

    #[inline(always)]
    pub(crate) const fn refund(cost: u64) -> Self {
        Self::Refund { cost, of: None }
    }

    /// The cost and the longest wait, if it asks whether a request may go.
    #[inline]
    pub(crate) fn request(self) -> Option<(u64, Nanos)> {
        match self {
            Self::Take { cost, max_wait } | Self::Look { cost, max_wait, .. } => {
                Some((cost, max_wait))
            }
            Self::TakeUpTo { least, .. } => Some((least, 0)),
            Self::Serve { cost, .. } => Some((cost, Nanos::MAX)),
            _ => None,
        }
    }

    /// Whether it spends, or asks whether it could.
    #[inline]
    pub(crate) fn spends_or_asks(self) -> bool {
        matches!(self, Self::Charge { cost: 1.. } | Self::Overrun { .. } | Self::Redate(..))
            || matches!(self.request(), Some((1.., _)))
    }

    /// Whether it brings the key into the tier that it is run through.
    #[inline]
    pub(crate) fn moves_key(self) -> bool {
        self.spends_or_asks() && !matches!(self, Self::Overrun { .. })
    }

    /// The same request, made no sooner than `at`, after `waited` of its wait has gone.
    pub(crate) fn delayed(self, at: Nanos, waited: Nanos) -> Self {
        match self {
            Self::Take { cost, max_wait } => Self::Take { cost, max_wait: max_wait - waited },
            Self::Look { cost, max_wait, ahead } => {
                Self::Look { cost, max_wait: max_wait - waited, ahead }
            }
            Self::Serve { cost, since } => Self::Serve { cost, since: since.max(at) },
            other => other,
        }
    }

    #[inline(always)]
    pub(crate) fn apply(self, rule: &impl Rule, version: u64, word: Word, now: Nanos) -> Step {
        let done = |after| Ok((after, now));
        let (cost, result) = match self {
            Self::Take { cost, max_wait } => (cost, take(rule, word, now, cost, max_wait)),
            Self::Look { cost, max_wait, ahead } => {
                let queued = if ahead == 0 { word } else { rule.charge(word, now, ahead) };
                return match take(rule, queued, now, cost, max_wait) {
                    Ok((_, due)) => Step::new(version, word, word, cost, due, None),
                    // The refusal tells the wait behind the queue. Nothing stores its word.
                    Err(reason) => Step::new(version, queued, queued, cost, now, Some(reason)),
                };
            }
            Self::TakeUpTo { least, most } => {
                let cost = rule.remaining(word, now).min(most).max(least);
                (cost, take(rule, word, now, cost, 0))
            }
            Self::Serve { cost, since } => {
                (cost, reserve(rule, word, since.min(now), cost, Nanos::MAX))
            }
            Self::Charge { cost: 0 } => (0, done(word)),
            Self::Charge { cost } | Self::Overrun { cost } => {
                (cost, done(rule.charge(word, now, cost)))
            }
            Self::Refund { cost, of } => {
                let charged = of.map(|receipt| receipt.charged(rule, version, now));
                (cost, done(rule.refund(word, now, cost, charged)))
            }
            Self::Reset if rule.is_idle(word, now) => (0, done(word)),
            Self::Reset => (0, done(rule.with_spent(0, now))),
            Self::Undo(last) | Self::Redate(last, _)
                if (last.version, last.after) != (version, word) =>
            {
                (0, done(word))
            }
            Self::Undo(last) => (0, done(last.before)),
            Self::Redate(last, at) => (last.cost, done(rule.charge(last.before, at, last.cost))),
        };
        match result {
            Ok((after, due)) => Step::new(version, word, after, cost, due, None),
            Err(reason) => Step::new(version, word, word, cost, now, Some(reason)),
        }
    }
}

impl Step {
    #[inline(always)]
    pub(crate) fn new(
        version: u64,
        before: Word,
        after: Word,
        cost: u64,
        due: Nanos,
        refusal: Option<Reason>,
    ) -> Self {
        Self {
            receipt: Receipt { before, after, version, cost, due, was_blocked_until: 0 },
            refusal,
        }
    }
}

impl Receipt {
    #[inline(always)]
    pub(crate) fn changed(&self) -> bool {
        self.before != self.after
    }

    /// Under another version, it counts as the only charge that there was.
    fn charged(&self, rule: &impl Rule, version: u64, now: Nanos) -> Charged {
        let full_at = if self.version == version {
            rule.full_at(self.after)
        } else {
            let time_to_refill =
                rule.full_at(rule.with_spent(tokens(self.cost), now)).saturating_sub(now);
            self.due.saturating_add(time_to_refill)
        };
        let word = (self.version == version).then_some(self.after);
        Charged { at: self.due.min(now), full_at: full_at.min(now + HORIZON), word }
    }
}

/// The new word, and when the request may go.
type Grant = Result<(Word, Nanos), Reason>;

#[inline(always)]
fn take<R: Rule>(rule: &R, word: Word, now: Nanos, cost: u64, max_wait: Nanos) -> Grant {
    if cost == 0 {
        Ok((word, now))
    } else if let Some(after) = rule.take(word, now, cost) {
        Ok((after, now))
    } else if max_wait == 0 || cost > rule.max_cost() {
        Err(why_not(rule, cost))
    } else if rule.has_room(word, now, cost) {
        reserve(rule, word, now, cost, max_wait)
    } else {
        Err(Reason::QueueFull)
    }
}

/// A reservation is a check dated to the first instant at which it passes. That is also what keeps
/// it inside one window.
fn reserve(rule: &impl Rule, word: Word, now: Nanos, cost: u64, max_wait: Nanos) -> Grant {
    let due = rule.ready_at(word, now, cost).filter(|&due| due - now <= max_wait.min(HORIZON));
    due.and_then(|due| Some((rule.reserve(word, now, due, cost)?, due))).ok_or(why_not(rule, cost))
}

#[inline(always)]
fn why_not(rule: &impl Rule, cost: u64) -> Reason {
    if cost > rule.max_cost() {
        Reason::CostTooLarge
    } else if rule.gives_permits() {
        Reason::TooManyInFlight
    } else {
        Reason::RateExceeded
    }
}
