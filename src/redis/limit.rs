//! What all the quotas of one shared limit have in common, and one such quota.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::cache::KeyCache;
use super::connection::Connection;
use super::key::{KeyEncoder, SharedKey};
use super::lease::can_lease;
use super::plan::{Plan, Supply};
use super::script::{Reply, Request, Verb};
use super::view::{KeyId, Spending, Subject, View};
use super::when_down::{StandIns, WhenDown};
use crate::algorithm::Verdict;
use crate::limiter::Reporting;
use crate::sync::{AtomicU8, AtomicU64, Relaxed};
use crate::time::Nanos;
use crate::{Algorithm, ConfigError};

/// Some key has had an override, so each must be looked up.
pub(super) const HAS_OVERRIDES: u8 = 1;
/// A key can be asked about under more than one quota.
pub(super) const HAS_TIERS: u8 = 2;
/// Some quota has been a sliding log.
const HAS_LOG: u8 = 4;
/// A task is sending backlogs to Redis.
pub(super) const IS_CATCHING_UP: u8 = 8;

/// Its atomics are Relaxed: they publish nothing else.
pub(super) struct Limit {
    pub(super) connection: Arc<Connection>,
    pub(super) stem: Arc<str>,
    pub(super) reporting: Reporting,
    #[cfg(feature = "metrics")]
    pub(super) is_counted: bool,
    pub(super) cache: KeyCache,
    pub(super) stand_ins: StandIns,
    pub(super) flags: AtomicU8,
    /// Zero for none.
    pub(super) lockout: AtomicU64,
    /// The longest that a refusal is believed.
    pub(super) trust: Nanos,
    pub(super) permit_timeout: Nanos,
    pub(super) is_leased: bool,
    pub(super) when_down: WhenDown,
}

#[cfg(feature = "metrics")]
impl Limit {
    pub(super) fn gauges(self: &Arc<Self>) -> Vec<crate::limiter::Gauge> {
        let gauge = |name, read| crate::limiter::Gauge::new(name, self, read);
        vec![
            gauge("tickgate_redis_down", |it| it.connection.monitor().down().count_ones().into()),
            gauge("tickgate_redis_queued", |it| it.connection.queued() as f64),
            gauge("tickgate_redis_round_trip_seconds", |it| {
                it.connection.monitor().round_trip().unwrap_or_default().as_secs_f64()
            }),
        ]
    }
}

/// One quota of a limit.
pub(super) struct Tier {
    pub(super) limit: Arc<Limit>,
    pub(super) plan: ArcSwap<Plan>,
}

impl Tier {
    #[inline]
    pub(super) fn subject(&self, key: impl SharedKey) -> Subject {
        self.subject_of(KeyEncoder::of(key))
    }

    #[inline]
    pub(super) fn subject_of(&self, key: KeyEncoder) -> Subject {
        let id = self.limit.cache.id(&key);
        let own = self.limit.override_of(id);
        let is_sole_quota = own.is_some() || self.limit.flags.load(Relaxed) & HAS_TIERS == 0;
        Subject {
            key,
            id,
            plan: own.unwrap_or_else(|| self.plan.load_full()),
            is_sole_quota,
            keeps_tier: false,
        }
    }

    /// A check's verdict, if the key's lease or a recent refusal gives it at once.
    #[inline]
    pub(super) fn check_in_memory(&self, key: &KeyEncoder, cost: u64) -> Option<Verdict> {
        let limit = &*self.limit;
        let (now, id, usual) = (limit.now(), limit.cache.id(key), self.plan.load());
        let own = limit.override_of(id);
        let plan = own.as_deref().unwrap_or(&usual);
        limit.cache.find(id, |entry| {
            if plan.supply == Supply::Permits {
                return None;
            } else if !plan.is_leased || !limit.can_draw(plan, cost) || entry.block_end() > now {
                return entry.refusal(plan, cost, now, limit.trust);
            }
            entry.lease.as_mut().filter(|lease| lease.plan.is_same(plan))?.take_at_once(cost, now)
        })?
    }
}

impl Limit {
    #[inline]
    pub(super) fn now(&self) -> Nanos {
        self.connection.clock().now()
    }

    pub(super) fn plan(&self, algorithm: Algorithm) -> Result<Arc<Plan>, ConfigError> {
        let mut plan = Plan::new(algorithm)?;
        self.when_down.local(algorithm)?.validate()?;
        plan.is_leased = self.is_leased && can_lease(&plan);
        if plan.supply == Supply::Log {
            self.flags.fetch_or(HAS_LOG, Relaxed);
        }
        Ok(Arc::new(plan))
    }

    #[inline]
    fn override_of(&self, id: KeyId) -> Option<Arc<Plan>> {
        if self.flags.load(Relaxed) & HAS_OVERRIDES == 0 {
            None
        } else {
            self.cache.override_of(id)
        }
    }

    /// Whether a lease may pay. A lockout starts when the last token is spent, which Redis must see.
    #[inline]
    pub(super) fn can_draw(&self, plan: &Plan, cost: u64) -> bool {
        (1..=plan.burst).contains(&cost) && self.lockout.load(Relaxed) == 0
    }

    /// Whether Redis is not worth waiting for about this key.
    #[inline]
    pub(super) fn is_down(&self, subject: &Subject) -> bool {
        self.connection.is_down(|| subject.key.digest())
    }

    pub(super) fn request(&self, subject: &Subject, verb: Verb) -> Request {
        Request {
            stem: Arc::clone(&self.stem),
            digest: subject.key.digest(),
            plan: Arc::clone(&subject.plan),
            lockout: self.lockout.load(Relaxed),
            moves: moves(subject, &verb),
            reads_log: matches!(verb, Verb::Reset) || self.flags.load(Relaxed) & HAS_LOG != 0,
            is_shadow: self.reporting.is_shadow(),
            group: 0,
            verb,
        }
    }

    /// Updates this server's view of the key. Every reply comes here, however late.
    pub(super) fn apply_reply(&self, subject: &Subject, verb: &Verb, reply: &Reply) {
        let now = reply.received;
        self.cache.enter(subject.id, now, |entry| {
            // Callers wake in any order.
            if entry.view.as_ref().is_none_or(|view| view.ticket < reply.ticket) {
                let mut view = View::new(&subject.plan, verb.spends(), reply);
                if subject.plan.supply == Supply::Permits {
                    let tokens = reply.receipt.owed.saturating_sub(entry.held + reply.tokens);
                    view.spending = Spending { tokens, full_at: now + self.permit_timeout };
                }
                match &mut entry.view {
                    // A smaller quota that the key is not under shows only a part of its spending.
                    Some(own)
                        if !moves(subject, verb)
                            && !own.plan.is_same(&subject.plan)
                            && own.spent(now) > view.spent(now) =>
                    {
                        own.ticket = reply.ticket;
                        own.forget_refusal();
                    }
                    kept => *kept = Some(view),
                }
                let end = |from: Nanos, left| if left > 0 { from.saturating_add(left) } else { 0 };
                entry.blocked_until = end(now, reply.blocked_for);
                entry.block_for_until = end(reply.sent, reply.block_for_left);
            }
            if let Some(lease) = entry.lease.as_mut().filter(|_| !matches!(verb, Verb::Take { .. }))
            {
                lease.shortage = None;
            }
            entry.backlog.take_if(|backlog| {
                backlog.stand_in = None;
                backlog.is_settled(now)
            });
        });
    }
}

/// Whether the verb brings the key under the subject's quota.
fn moves(subject: &Subject, verb: &Verb) -> bool {
    let only_reaches = match *verb {
        Verb::Take { cost, .. } => cost == 0,
        Verb::Refund(_) | Verb::GiveBack(..) | Verb::EndLease(..) | Verb::Undo(..) => true,
        Verb::Block(_) | Verb::LockOut(_) => true,
        Verb::Charge(_) => subject.keeps_tier,
        _ => false,
    };
    subject.is_sole_quota || !only_reaches
}
