//! Deciding without Redis, from what it last said and what this server has admitted since.

use std::sync::Arc;
use std::time::Duration;

use super::cache::CacheEntry;
use super::catch_up;
use super::limit::Limit;
use super::plan::{Plan, Supply};
use super::script::Verb;
use super::view::{KeyId, Spending, Subject};
use super::when_down::WhenDown;
use crate::algorithm::{Figures, Verdict};
use crate::sync::Relaxed;
use crate::time::{Nanos, nanos};
use crate::{KeyedLimiter, Reason};

/// The retry time of a refusal that is only for want of Redis.
const RETRY_AFTER: Nanos = 250_000_000;

/// The refusal of a request that Redis could not be asked about.
pub(super) fn unavailable(plan: &Plan) -> Verdict {
    Verdict::refused(Reason::Unavailable, plan.limit, Some(RETRY_AFTER))
}

/// Counts a decision that was made without Redis, and marks its verdict.
pub(super) fn degraded(limit: &Limit, verdict: Verdict) -> Verdict {
    limit.connection.degraded.fetch_add(1, Relaxed);
    #[cfg(feature = "metrics")]
    if limit.is_counted {
        metrics::counter!("tickgate_degraded_total", "limit" => limit.reporting.name())
            .increment(1);
    }
    verdict.degraded()
}

/// Decides on `cost`, and returns the verdict with the delay. Permits are left to the caller to hold.
#[cold]
pub(super) fn take(
    limit: &Arc<Limit>,
    subject: &Subject,
    cost: u64,
    max_wait: Nanos,
) -> (Verdict, Nanos) {
    let (plan, now) = (&*subject.plan, limit.now());
    let decided = limit.cache.enter(subject.id, now, |entry| {
        let blocked_for = entry.block_end().saturating_sub(now);
        let waits = plan.supply != Supply::Permits && blocked_for <= max_wait;
        let standing = look(limit, entry, subject, now);
        if cost > plan.burst {
            (with(standing, Some(Reason::CostTooLarge), None), 0)
        } else if blocked_for > 0 && (cost == 0 || !waits) {
            let reset_after = standing.reset_after().max(blocked_for);
            let figures = Figures {
                limit: plan.limit,
                remaining: 0,
                reset_after,
                retry_after: Some(blocked_for),
            };
            (Verdict::of(figures, (cost > 0).then_some(Reason::Blocked)), 0)
        } else if plan.burst == u64::MAX {
            (Verdict::UNLIMITED, blocked_for)
        } else if limit.when_down == WhenDown::Refuse {
            (Verdict { refusal: (cost > 0).then_some(Reason::Unavailable), ..unavailable(plan) }, 0)
        } else if cost == 0 {
            (standing, 0)
        } else if cost > limit.when_down.share(plan.burst) {
            // The cost fits the whole quota, so it can pass once Redis is back.
            (unavailable(plan), 0)
        } else if plan.supply == Supply::Permits {
            (take_permits(limit, entry, standing, cost, now), 0)
        } else {
            let (verdict, delay) = spend(limit, entry, subject, cost, max_wait, now);
            (verdict, if verdict.refusal.is_none() { delay.max(blocked_for) } else { 0 })
        }
    });
    catch_up::start(limit);
    decided
}

/// Takes a cost that is known only afterwards.
pub(super) fn charge(limit: &Arc<Limit>, subject: &Subject, cost: u64) {
    let now = limit.now();
    limit.cache.enter(subject.id, now, |entry| {
        let stand_in = stand_in(limit, entry, subject, now);
        stand_in.charge(subject.id, cost);
        note_spent(limit, entry, subject, &Verb::Charge(cost), stand_in.peek(subject.id).0, now);
    });
    catch_up::start(limit);
}

pub(super) fn block(limit: &Arc<Limit>, subject: &Subject, until: Nanos) {
    limit.cache.enter(subject.id, limit.now(), |entry| {
        let backlog = entry.backlog(subject);
        backlog.blocked_until = backlog.blocked_until.max(until);
    });
    catch_up::start(limit);
}

/// Gives tokens back here. Returns those that Redis has been charged for.
pub(super) fn refund(limit: &Limit, subject: &Subject, tokens: u64) -> u64 {
    let now = limit.now();
    limit.cache.enter(subject.id, now, |entry| {
        stand_in(limit, entry, subject, now);
        if let Some(view) = &mut entry.view {
            view.forget_refusal();
        }
        entry.backlog(subject).refund(tokens)
    })
}

fn with(verdict: Verdict, refusal: Option<Reason>, retry_after: Option<Nanos>) -> Verdict {
    let (limit, remaining, reset_after) =
        (verdict.limit(), verdict.remaining(), verdict.reset_after());
    Verdict::of(Figures { limit, remaining, reset_after, retry_after }, refusal)
}

/// What Redis last reported as spent, and time has not given back.
fn seen(entry: &CacheEntry, now: Nanos) -> u64 {
    entry.view.as_ref().map_or(0, |view| view.spent(now))
}

/// The budget as this server has it.
fn look(limit: &Limit, entry: &mut CacheEntry, subject: &Subject, now: Nanos) -> Verdict {
    let plan = &*subject.plan;
    if !matches!(plan.supply, Supply::Permits | Supply::Uncounted) {
        return stand_in(limit, entry, subject, now).peek(subject.id).0;
    }
    let most = if plan.limit == u64::MAX { u64::MAX } else { limit.when_down.share(plan.limit) };
    let remaining = most.saturating_sub(entry.held + limit.when_down.share(seen(entry, now)));
    Verdict::of(Figures { limit: most, remaining, reset_after: 0, retry_after: None }, None)
}

fn take_permits(
    limit: &Limit,
    entry: &mut CacheEntry,
    standing: Verdict,
    count: u64,
    now: Nanos,
) -> Verdict {
    let is_seen_full = seen(entry, now) + count > standing.limit();
    if count > standing.remaining() && (limit.when_down != WhenDown::Admit || is_seen_full) {
        return with(standing, Some(Reason::TooManyInFlight), None);
    }
    entry.held += count;
    let remaining = standing.remaining().saturating_sub(count);
    Verdict::of(
        Figures { limit: standing.limit(), remaining, reset_after: 0, retry_after: None },
        None,
    )
}

fn spend(
    limit: &Limit,
    entry: &mut CacheEntry,
    subject: &Subject,
    cost: u64,
    max_wait: Nanos,
    now: Nanos,
) -> (Verdict, Nanos) {
    let stand_in = stand_in(limit, entry, subject, now);
    let (verdict, delay) = match stand_in.reserve(subject.id, cost, Duration::from_nanos(max_wait))
    {
        Ok(slot) => (slot.allowed().0, nanos(slot.delay())),
        Err(denied)
            if limit.when_down == WhenDown::Admit
                && seen(entry, now) + cost <= subject.plan.burst =>
        {
            (with(denied.0, None, None), 0)
        }
        Err(denied) => return (denied.0, 0),
    };
    note_spent(limit, entry, subject, &Verb::CatchUp(cost), verdict, now);
    (verdict, delay)
}

/// Notes a verb that spent here, and left the stand-in at `verdict`.
fn note_spent(
    limit: &Limit,
    entry: &mut CacheEntry,
    subject: &Subject,
    verb: &Verb,
    verdict: Verdict,
    now: Nanos,
) {
    let backlog = entry.backlog(subject);
    backlog.add(verb);
    backlog.spent_at = now;
    let is_empty = verdict.remaining() == 0;
    // A verdict does not show debt.
    let with_debt = backlog.spending.at(&subject.plan, now).saturating_add(verb.spends());
    let tokens = (verdict.limit() - verdict.remaining()).max(if is_empty { with_debt } else { 0 });
    backlog.spending = Spending { tokens, full_at: now.saturating_add(verdict.reset_after()) };
    if let (true, lockout @ 1..) = (is_empty, limit.lockout.load(Relaxed)) {
        backlog.locked_until = now.saturating_add(lockout);
    }
}

/// The local limiter for the key's quota, charged with all that the key is known to have spent.
fn stand_in(
    limit: &Limit,
    entry: &mut CacheEntry,
    subject: &Subject,
    now: Nanos,
) -> KeyedLimiter<KeyId> {
    let (plan, when_down) = (&subject.plan, limit.when_down);
    // Another quota's spending makes no debt.
    let bound = |other: &Arc<Plan>| if other.is_same(plan) { u64::MAX } else { plan.burst };
    let seen = entry
        .view
        .as_ref()
        .map(|view| (view.spent(now).min(bound(&view.plan)), view.spending.full_at));
    let (seen, seen_until) = seen.filter(|&(seen, _)| seen > 0).unwrap_or((0, Nanos::MAX));
    let backlog = entry.backlog(subject);
    let is_current = now < backlog.seeded_until && backlog.subject.plan.is_same(plan);
    if let Some(stand_in) = backlog.stand_in.as_ref().filter(|_| is_current) {
        return stand_in.clone();
    }
    let local = when_down.local(plan.algorithm).unwrap_or(plan.algorithm);
    // More than the cache holds, so that it is the cache that chooses what to forget.
    let max_keys = limit.cache.max_keys.load(Relaxed).saturating_mul(2).max(1_024);
    let stand_in = limit.stand_ins.get(local, limit.connection.clock(), max_keys);
    // What both Redis and this server have counted must not add up to debt.
    let most = if seen > plan.burst || backlog.spending.at(plan, now) > plan.burst {
        bound(&backlog.subject.plan)
    } else {
        plan.burst
    };
    let tokens = when_down.share(seen).saturating_add(backlog.move_to(subject, now));
    let tokens = tokens.min(when_down.share(most));
    stand_in.reset(subject.id);
    stand_in.charge(subject.id, tokens);
    let full_at = now.saturating_add(stand_in.peek(subject.id).0.reset_after());
    (backlog.spending, backlog.seeded_until) = (Spending { tokens, full_at }, seen_until);
    backlog.stand_in.insert(stand_in).clone()
}
