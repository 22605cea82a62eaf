//! Leased mode: tokens that were taken from Redis in a batch, to be spent here.
//!
//! Checks that find too few wait in a queue for the next fetch, and are served from its reply before
//! anyone else. What is left when a lease expires goes back to Redis.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::plan::{MICROSECOND, Plan, Supply};
use super::script::{Receipt, Reply};
use crate::Reason;
use crate::algorithm::{Figures, Verdict};
use crate::time::{Nanos, SECOND};

/// How long after it was asked for a batch can be spent.
const LIFE: Nanos = SECOND;
/// A batch is the demand of this long.
const SPAN: Nanos = LIFE / 10;
/// A smaller batch saves too few calls to be worth the tokens that it holds.
const MIN_BATCH: u64 = 4;
/// Of a slow quota, a batch takes at most one such part of what is left, since what one server holds
/// the others cannot spend.
const PARTS: u64 = 256;

/// A check's answer, with the receipt of the batch that paid for it.
pub(super) type Served = (Verdict, Receipt);

pub(super) enum Turn {
    Now(Served),
    /// The sender is dropped if Redis fails.
    Later(oneshot::Receiver<Served>),
}

pub(super) struct Lease {
    pub(super) plan: Arc<Plan>,
    balance: u64,
    pub(super) expires: Nanos,
    max_batch: u64,
    /// What Redis said with the latest batch.
    receipt: Receipt,
    left_in_redis: u64,
    reset_at: Nanos,
    more_at: Nanos,
    pub(super) shortage: Option<Shortage>,
    /// The cost that was asked for in the span that ends at `span_end`, and in the one before it.
    demand: [u64; 2],
    span_end: Nanos,
    pub(super) is_fetching: bool,
    /// Each check's cost, and when it came.
    queue: VecDeque<(u64, Nanos, oneshot::Sender<Served>)>,
}

/// Redis had no room for `cost`.
#[derive(Clone, Copy)]
pub(super) struct Shortage {
    cost: u64,
    reason: Reason,
    /// The wait counted from when the call was sent, so that it refuses no longer than Redis would.
    until: Nanos,
    /// The wait counted from when the reply came, so that a retry is never early.
    retry_at: Nanos,
}

/// The largest batch while Redis has `left`.
fn max_batch(plan: &Plan, left: u64) -> u64 {
    plan.tokens_in(SPAN).max(left / PARTS).min(plan.burst / 4)
}

pub(super) fn can_lease(plan: &Plan) -> bool {
    !matches!(plan.supply, Supply::Permits | Supply::Uncounted)
        && !plan.is_queue
        && max_batch(plan, plan.burst) >= MIN_BATCH
}

impl Lease {
    #[cold]
    pub(super) fn new(plan: &Arc<Plan>) -> Box<Self> {
        Box::new(Self {
            plan: Arc::clone(plan),
            balance: 0,
            expires: 0,
            max_batch: max_batch(plan, plan.burst),
            receipt: Receipt::default(),
            left_in_redis: 0,
            reset_at: 0,
            more_at: 0,
            shortage: None,
            demand: [0; 2],
            span_end: 0,
            is_fetching: false,
            queue: VecDeque::new(),
        })
    }

    /// A balance is given a while longer, for its timer to return it.
    pub(super) fn is_in_use(&self, now: Nanos) -> bool {
        self.is_fetching || (self.balance > 0 && now < self.expires + LIFE)
    }

    /// Serves a check or queues it. Also tells whether the caller must start a fetch.
    pub(super) fn take(&mut self, cost: u64, now: Nanos) -> (Turn, bool) {
        self.note_demand(cost, now);
        let verdict = if self.queue.is_empty() { self.serve(cost, now) } else { None };
        let turn = match verdict {
            Some(verdict) => Turn::Now((verdict, self.receipt.clone())),
            None => self.enqueue(cost, now),
        };
        let starts_fetch = !self.is_fetching && self.needs_fetch(now);
        self.is_fetching |= starts_fetch;
        (turn, starts_fetch)
    }

    /// As `take`, if the check has neither to wait nor to start a fetch. Otherwise nothing changes.
    #[inline]
    pub(super) fn take_at_once(&mut self, cost: u64, now: Nanos) -> Option<Verdict> {
        if !self.queue.is_empty() || (!self.is_fetching && self.needs_fetch(now)) {
            return None;
        }
        let verdict = self.serve(cost, now)?;
        self.note_demand(cost, now);
        Some(verdict)
    }

    #[inline]
    fn note_demand(&mut self, cost: u64, now: Nanos) {
        if now >= self.span_end {
            self.demand = [0, if now - self.span_end < SPAN { self.demand[0] } else { 0 }];
            self.span_end = now.saturating_add(SPAN);
        }
        self.demand[0] = self.demand[0].saturating_add(cost);
    }

    /// Takes back tokens of the latest batch, if it is still being spent.
    pub(super) fn take_back(&mut self, tokens: u64, receipt: &Receipt, now: Nanos) -> bool {
        let fits = receipt.date == self.receipt.date
            && now < self.expires
            && self.balance + tokens <= self.max_batch;
        self.balance += if fits { tokens } else { 0 };
        fits
    }

    #[inline]
    fn batch(&self) -> u64 {
        self.demand[0].max(self.demand[1]).min(self.max_batch)
    }

    #[inline]
    fn usable(&self, now: Nanos) -> u64 {
        if now < self.expires { self.balance } else { 0 }
    }

    /// Admits from the balance, or refuses if Redis would. `None` if Redis must be asked.
    #[inline]
    fn serve(&mut self, cost: u64, now: Nanos) -> Option<Verdict> {
        let short = cost.saturating_sub(self.usable(now));
        let (refusal, retry_at) = if short == 0 {
            self.balance -= cost;
            (None, self.more_at)
        } else {
            let shortage = self.shortage.filter(|it| short >= it.cost && now < it.until)?;
            // The balance may be gone by the retry, so this is a time by which the whole cost fits.
            let more = match (cost - shortage.cost, self.plan.supply) {
                (0, _) => 0,
                (more, Supply::Continuous) => self.plan.time_for(more).saturating_add(MICROSECOND),
                _ => Nanos::MAX,
            };
            (Some(shortage.reason), shortage.retry_at.saturating_add(more).min(self.reset_at))
        };
        let figures = Figures {
            limit: self.plan.limit,
            remaining: (self.left_in_redis + self.usable(now)).min(self.plan.limit),
            reset_after: self.reset_at.saturating_sub(now),
            retry_after: Some(retry_at.saturating_sub(now)),
        };
        Some(Verdict::of(figures, refusal))
    }

    #[cold]
    fn enqueue(&mut self, cost: u64, now: Nanos) -> Turn {
        let (sender, receiver) = oneshot::channel();
        self.queue.push_back((cost, now, sender));
        Turn::Later(receiver)
    }

    #[inline]
    fn needs_fetch(&self, now: Nanos) -> bool {
        let is_low = self.batch() >= MIN_BATCH && self.usable(now) < self.batch() / 2;
        let is_dry = || self.shortage.is_some_and(|shortage| now < shortage.until);
        !self.queue.is_empty() || (is_low && !is_dry())
    }

    /// The fewest and the most tokens to fetch: for the first in the queue, and for all or a batch.
    pub(super) fn wanted(&self, now: Nanos) -> (u64, u64) {
        let short = |cost: u64| cost.saturating_sub(self.usable(now));
        let least = self.queue.front().map_or(1, |(cost, ..)| short(*cost)).max(1);
        let queued = self.queue.iter().fold(0, |sum: u64, (cost, ..)| sum.saturating_add(*cost));
        (least, short(queued).max(self.batch()).clamp(least, self.plan.burst))
    }

    /// Takes out what may not be kept: all of an expired balance, or else what is over two batches
    /// because those in the queue gave up.
    pub(super) fn surplus(&mut self, now: Nanos) -> Option<(u64, Receipt)> {
        let kept = self.usable(now).min(2 * self.max_batch);
        let surplus = mem::replace(&mut self.balance, kept) - kept;
        (surplus > 0).then(|| (surplus, self.receipt.clone()))
    }

    /// Adds what Redis gave, and serves the queue. The fetch is over if that empties it.
    pub(super) fn receive(&mut self, (least, most): (u64, u64), reply: &Reply) {
        let plan = &*self.plan;
        let is_window = matches!(plan.supply, Supply::Stepped | Supply::Calendar);
        if reply.tokens > 0 {
            // A window's tokens are not spent in the next.
            let life = if is_window { reply.until_more } else { LIFE };
            self.expires = reply.sent.saturating_add(life.min(LIFE));
            self.balance += reply.tokens;
            self.receipt = reply.receipt.clone();
        }
        // Asking as each token falls due would cost a call for each, so a batch is left to gather,
        // but not for so long that the bucket overflows.
        let gathers = self.batch() >= MIN_BATCH && !is_window;
        let pause = if gathers { plan.time_for(plan.burst / 4).min(SPAN) } else { 0 };
        let (cost, wait) =
            if reply.tokens > 0 { (1, reply.until_more) } else { (least, reply.wait) };
        let wait = if reply.tokens < most { wait.max(pause) } else { 0 };
        self.shortage = (reply.tokens < most).then(|| Shortage {
            cost,
            reason: reply.refusal.unwrap_or(Reason::RateExceeded),
            until: reply.sent.saturating_add(wait.min(LIFE)),
            retry_at: reply.received.saturating_add(wait),
        });
        self.left_in_redis = reply.remaining(plan);
        self.max_batch = max_batch(plan, self.left_in_redis);
        self.reset_at = reply.received.saturating_add(reply.reset_after.max(wait));
        self.more_at = reply.received.saturating_add(reply.until_more);

        // However long the reply took, it is in time for those that came before its tokens expired.
        for (cost, came, sender) in mem::take(&mut self.queue) {
            if !sender.is_closed() {
                match self.serve(cost, reply.sent.max(came)) {
                    Some(verdict) => _ = sender.send((verdict, self.receipt.clone())),
                    None => self.queue.push_back((cost, came, sender)),
                }
            }
        }
        self.is_fetching = !self.queue.is_empty();
        if self.balance == 0 {
            // No timer will run, so nothing may be put back.
            self.expires = 0;
        }
    }

    pub(super) fn take_queue(&mut self) -> Vec<oneshot::Sender<Served>> {
        self.queue.drain(..).map(|(.., sender)| sender).collect()
    }

    /// Ends a fetch that failed, and lets its queue decide without Redis.
    pub(super) fn abandon_fetch(&mut self) {
        self.is_fetching = false;
        self.queue.clear();
    }
}
