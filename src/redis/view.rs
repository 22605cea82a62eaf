//! What Redis last said of a key, and the refusals that follow from it without asking again.

use std::sync::Arc;

use super::key::KeyEncoder;
use super::plan::{MICROSECOND, Plan, Supply};
use super::script::Reply;
use crate::Reason;
use crate::algorithm::{Figures, Verdict};
use crate::time::{Nanos, saturate};

/// A key's digest under a secret seed, which is quicker to make than the one that Redis sees.
pub(super) type KeyId = u128;

/// A key under the quota that was in force for it when it was asked about.
#[derive(Clone)]
pub(super) struct Subject {
    pub(super) key: KeyEncoder,
    pub(super) id: KeyId,
    pub(super) plan: Arc<Plan>,
    /// Whether no tier can give the key another quota.
    pub(super) is_sole_quota: bool,
    /// Whether even a charge leaves the key in the tier that it is in.
    pub(super) keeps_tier: bool,
}

/// Tokens that were spent, and when the last of them comes back.
#[derive(Clone, Copy, Default)]
pub(super) struct Spending {
    pub(super) tokens: u64,
    pub(super) full_at: Nanos,
}

impl Spending {
    /// What has not come back at `now`: exactly for a bucket, and else at most.
    pub(super) fn at(self, plan: &Plan, now: Nanos) -> u64 {
        let left = self.full_at.saturating_sub(now);
        match plan.supply {
            _ if left == 0 => 0,
            Supply::Continuous | Supply::Sliding => {
                let due =
                    (u128::from(left) * u128::from(plan.count)).div_ceil(plan.period().into());
                self.tokens.min(saturate(due))
            }
            Supply::Stepped => {
                let steps =
                    self.tokens.div_ceil(plan.count).saturating_sub(left.div_ceil(plan.period()));
                self.tokens.saturating_sub(steps * plan.count)
            }
            _ => self.tokens,
        }
    }
}

/// Its times count from when the reply came, so that a retry is never early.
pub(super) struct View {
    pub(super) plan: Arc<Plan>,
    /// For a concurrency limit: the permits of other servers.
    pub(super) spending: Spending,
    pub(super) ticket: u64,
    sent: Nanos,
    received: Nanos,
    /// The cost that was refused and when it fits, if the answer until then can be told from here.
    refusal: Option<(u64, Nanos)>,
}

impl View {
    /// `cost` is what the request asked for.
    pub(super) fn new(plan: &Arc<Plan>, cost: u64, reply: &Reply) -> Self {
        let after = |span: Nanos| reply.received.saturating_add(span);
        // A window or a log does not tell when each token comes back, only the next one.
        let is_predictable = plan.supply == Supply::Continuous
            || reply.until_more.max(reply.blocked_for) >= reply.wait;
        let is_timed = matches!(reply.refusal, Some(Reason::RateExceeded | Reason::Blocked));
        Self {
            plan: Arc::clone(plan),
            spending: Spending { tokens: reply.receipt.owed, full_at: after(reply.reset_after) },
            ticket: reply.ticket,
            sent: reply.sent,
            received: reply.received,
            refusal: (is_timed && is_predictable && reply.wait != Nanos::MAX)
                .then(|| (cost, after(reply.wait))),
        }
    }

    pub(super) fn spent(&self, now: Nanos) -> u64 {
        self.spending.at(&self.plan, now)
    }

    pub(super) fn forget_refusal(&mut self) {
        self.refusal = None;
    }

    /// The refusal that Redis would give to `cost` now, if it refused within `trust` and nothing
    /// has been given back since.
    #[inline]
    pub(super) fn refusal(
        &self,
        cost: u64,
        blocked_until: Nanos,
        now: Nanos,
        trust: Nanos,
    ) -> Option<Verdict> {
        let ((refused, mut retry_at), plan) = (self.refusal?, &*self.plan);
        if now.checked_sub(self.sent)? >= trust || !(1..=plan.burst).contains(&cost) {
            return None;
        }
        let (full_at, mut doubt) = (self.spending.full_at, self.received - self.sent);
        if cost != refused && plan.supply == Supply::Continuous {
            // Both times are rounded up, so their difference can be a microsecond short.
            let ahead = plan.time_for(plan.limit.saturating_sub(cost)).saturating_sub(MICROSECOND);
            retry_at = full_at.saturating_sub(ahead).max(blocked_until);
            doubt += 2 * MICROSECOND;
        } else if cost < refused || (cost > refused && retry_at < full_at) {
            return None;
        }
        // Redis decided at some time in the round trip, and the cost may fit that much sooner.
        let wait = retry_at.checked_sub(now).filter(|&wait| wait > doubt)?;
        let is_blocked = blocked_until > now;
        let spent =
            if plan.supply == Supply::Sliding { self.spending.tokens } else { self.spent(now) };
        let figures = Figures {
            limit: plan.limit,
            remaining: if is_blocked { 0 } else { plan.remaining(spent) },
            reset_after: full_at.max(blocked_until).saturating_sub(now),
            retry_after: Some(wait),
        };
        Some(Verdict::of(
            figures,
            Some(if is_blocked { Reason::Blocked } else { Reason::RateExceeded }),
        ))
    }
}
