//! One request waiting for one or more budgets, whatever puts it to sleep.
//!
//! It takes a place in every queue when it comes, and is then served by them one after another.

use std::cmp::Reverse;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::task::Waker;
use std::time::Duration;

use super::lanes::Lane;
use super::queue::{GRACE, Progress};
use super::queues::WaitQueues;
use super::target::{Grant, Target, Tier, blocked_for};
use super::watch::{NEVER, Ticket};
use crate::algorithm::{Op, Outcome, Reason, Verdict};
use crate::clock::Alarm;
use crate::key::Fingerprint;
use crate::time::Nanos;

/// What a request needs from one budget.
pub(crate) struct Demand<'a> {
    /// The caller's number for it, which comes back with its outcome.
    pub(crate) id: usize,
    pub(crate) budget: Target<'a>,
    pub(crate) tier: Tier,
    pub(crate) queues: &'a WaitQueues,
    pub(crate) cost: u64,
    pub(crate) max_wait: Nanos,
}

/// The charge on each budget, or else the refusals. Demands on one budget have one between them.
pub(crate) type Outcomes = Vec<(usize, Outcome)>;

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "tokio"), expect(dead_code))]
pub(super) enum Sleeper {
    /// It always wakes, so it never loses a grant by being late.
    Thread,
    Task,
    /// A task that counts as having come at this earlier time. It is one of a bounded number, so a
    /// leaky bucket's depth does not refuse it.
    Transfer(Nanos),
}

pub(super) enum Poll {
    Ready(Outcomes),
    /// Poll again when woken, or after this long.
    Sleep(Option<Duration>),
}

pub(super) struct Waiter<'a> {
    /// In the order in which they are served.
    places: Vec<Place<'a>>,
    /// When it counts as having come, if not at its first poll.
    since: Option<Nanos>,
    alarm: Option<Alarm>,
}

/// A place in one queue. Dropping it leaves the queue.
struct Place<'a> {
    demand: Demand<'a>,
    ticket: Ticket,
    lane: Option<Lane>,
    expected_wait: Nanos,
    grant: Option<Grant>,
    /// When the request went, if it did. Otherwise its grant is given back.
    went_at: Option<Nanos>,
}

impl Demand<'_> {
    fn identity(&self) -> (usize, Option<Fingerprint>) {
        (self.queues.address(), self.budget.key)
    }
}

impl<'a> Place<'a> {
    /// Refuses at once if the queue is too long for the demand.
    fn take(demand: Demand<'a>, sleeper: Sleeper) -> Result<Self, Verdict> {
        let Demand { budget, queues, cost, max_wait, .. } = demand;
        let grace = if let Sleeper::Thread = sleeper { NEVER } else { GRACE };
        queues.with_queue(budget, |queue, wakers| {
            let now = budget.now();
            queue.advance(budget, now, wakers);
            let ahead = if budget.gives_permits { 0 } else { queue.unreserved() };
            let look = budget.run(Op::Look { cost, max_wait, ahead });
            let expected_wait = match look.verdict.refusal {
                None | Some(Reason::TooManyInFlight) => look.receipt.due.saturating_sub(look.now),
                Some(Reason::QueueFull | Reason::Blocked)
                    if matches!(sleeper, Sleeper::Transfer(_)) =>
                {
                    0
                }
                // A look at a rate has already allowed for the wait that a block adds.
                _ if !budget.gives_permits => return Err(look.verdict),
                _ => blocked_for(&look.verdict).filter(|&w| w <= max_wait).ok_or(look.verdict)?,
            };
            let deadline = look.now.max(now).saturating_add(max_wait);
            let ticket = queue.join(demand.tier.clone(), cost, deadline, grace);
            Ok(Self { demand, ticket, lane: None, expected_wait, grant: None, went_at: None })
        })
    }

    /// Keyed before direct, so that one user's wait takes nothing from a limit that all share. Rates
    /// before permits, so that few are held through a wait. The slowest rate first, so that the
    /// others are charged close to when the request goes. Permits in one order for all waiters, so
    /// that they cannot deadlock.
    fn order(&self) -> impl Ord + use<> {
        let Target { key, gives_permits, .. } = self.demand.budget;
        let wait = if gives_permits { 0 } else { self.expected_wait };
        (key.is_none(), gives_permits, Reverse(wait), gives_permits.then(|| self.demand.identity()))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let budget = self.demand.budget;
        self.demand.queues.with_queue(budget, |queue, wakers| {
            queue.leave(budget, self.ticket, self.went_at, wakers);
            queue.advance(budget, budget.now(), wakers);
        });
    }
}

impl<'a> Waiter<'a> {
    pub(super) fn new(mut demands: Vec<Demand<'a>>, sleeper: Sleeper) -> Result<Self, Outcomes> {
        demands.sort_by_key(Demand::identity);
        // A budget that is asked twice gets one place, or the second would wait behind the first.
        demands.dedup_by(|again, first| {
            let is_same = again.identity() == first.identity();
            first.cost = first.cost.saturating_add(if is_same { again.cost } else { 0 });
            is_same
        });
        // Back in the caller's order, so that a run does not depend on addresses.
        demands.sort_by_key(|demand| demand.id);
        let (mut places, mut refusals) = (Vec::new(), Vec::new());
        for demand in demands {
            let id = demand.id;
            match Place::take(demand, sleeper) {
                Ok(place) => places.push(place),
                Err(verdict) => refusals.push((id, Outcome::untouched(verdict, 0))),
            }
        }
        if !refusals.is_empty() {
            return Err(refusals);
        }
        places.sort_by_key(Place::order);
        let mut later: Option<DefaultHasher> = None;
        for place in places.iter_mut().rev() {
            place.lane =
                later.as_ref().filter(|_| !place.demand.budget.gives_permits).map(Hasher::finish);
            let (queues, key) = place.demand.identity();
            (queues, key.map(|key| key.hash)).hash(later.get_or_insert_default());
        }
        let since = if let Sleeper::Transfer(since) = sleeper { Some(since) } else { None };
        Ok(Self { places, since, alarm: None })
    }

    pub(super) fn poll(&mut self, waker: &Waker) -> Poll {
        let mut kept_waker = Some(waker.clone());
        // The last place that made the request wait, and how long ago that wait ended.
        let (mut slowest, mut late) = (0, 0);
        for nth in 0..self.places.len() {
            let place = &mut self.places[nth];
            let budget = place.demand.budget;
            if let Some(since) = self.since.take() {
                late = budget.now().saturating_sub(since);
            }
            let progress = place.demand.queues.with_queue(budget, |queue, wakers| {
                queue.poll(budget, (place.ticket, place.lane), late, &mut kept_waker, wakers)
            });
            let grant = match progress {
                Progress::Granted(grant) => place.grant.insert(grant),
                Progress::Until(at) => return self.sleep(nth, at, waker),
                Progress::Refused(verdict) => {
                    return Poll::Ready(vec![(place.demand.id, Outcome::untouched(verdict, 0))]);
                }
            };
            if nth == 0 || grant.was_delayed {
                slowest = nth;
                late = budget.now().saturating_sub(grant.due()).min(budget.clock().catch_up());
            }
        }
        Poll::Ready(self.admit(slowest, late))
    }

    /// Sleeps on the `nth` place, and keeps the grants of those before it from lapsing meanwhile.
    fn sleep(&mut self, nth: usize, until: Nanos, waker: &Waker) -> Poll {
        let budget = self.places[nth].demand.budget;
        let time = until.saturating_sub(budget.now());
        for &Place { demand: Demand { budget, queues, .. }, ticket, .. } in &self.places[..nth] {
            queues.with_queue(budget, |queue, wakers| {
                let now = budget.now();
                queue.expect_poll(budget, ticket, Some(now.saturating_add(time)));
                queue.advance(budget, now, wakers);
            });
        }
        let manual = budget.clock().as_manual();
        self.alarm = manual.map(|clock| clock.alarm(until, waker));
        Poll::Sleep(manual.is_none().then_some(Duration::from_nanos(time)))
    }

    fn admit(&mut self, slowest: usize, late: Nanos) -> Outcomes {
        let places = self.places.iter_mut().enumerate();
        places
            .filter_map(|(nth, place)| {
                let (budget, mut grant) = (place.demand.budget, place.grant?);
                let went_at = budget.now().saturating_sub(late);
                if nth < slowest && went_at > grant.due() {
                    budget.redate(&mut grant, went_at);
                }
                place.went_at = Some(grant.due());
                Some((place.demand.id, grant.outcome))
            })
            .collect()
    }
}
