//! Leased mode: tokens are taken from Redis in batches, and spent here.
//!
//! One task at a time fetches for a key. Checks that find too little wait in line for it, and are
//! served from its answer before anyone else. What is left when a lease expires goes back to Redis.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use tokio::sync::oneshot;

use super::ask::Subject;
use super::limiter::SharedLimiter;
use super::memory::{Note, Refusal};
use super::plan::{Plan, Supply};
use super::script::{Reply, Stamp, Verb};
use crate::algorithm::{Figures, Verdict};
use crate::time::Nanos;

/// How long after it was asked for a batch can be spent.
pub(super) const LIFE: Nanos = 1_000_000_000;
/// A batch is the demand of this long.
const SPAN: Nanos = LIFE / 10;
/// A smaller batch saves too few calls to be worth the tokens that it holds.
const MIN_BATCH: u64 = 4;

/// A check's answer, with the stamp of the batch that paid for it.
pub(super) type Served = (Verdict, Stamp);

pub(super) enum Turn {
    Now(Served),
    /// The sender is dropped if Redis fails.
    Later(oneshot::Receiver<Served>),
}

pub(super) struct Lease {
    balance: u64,
    expires: Nanos,
    max_batch: u64,
    /// What Redis said with the latest batch.
    stamp: Stamp,
    left_in_redis: u64,
    reset_at: Nanos,
    /// The cost that was asked for in the span that ends at `span_end`, and in the one before it.
    demand: [u64; 2],
    span_end: Nanos,
    is_fetching: bool,
    line: VecDeque<(u64, oneshot::Sender<Served>)>,
}

/// The largest batch, or `None` if the limit is too small to lease.
pub(super) fn max_batch(plan: Plan) -> Option<u64> {
    let batch = plan.tokens_in(SPAN).max(plan.burst / 100).min(plan.burst / 4);
    (batch >= MIN_BATCH && plan.burst != u64::MAX).then_some(batch)
}

/// Spends from the key's lease, or joins its line. `None` if there is no room for another lease.
#[inline]
pub(super) fn take(
    limiter: &SharedLimiter,
    subject: &Subject,
    max_batch: u64,
    cost: u64,
) -> Option<Turn> {
    let now = limiter.handle().now();
    let (turn, starts_fetch) = limiter.memory().enter(subject.id, now, |note| {
        let lease = note.lease.get_or_insert_with(|| Lease::new(max_batch));
        lease.count_demand(cost, now);
        let served =
            lease.line.is_empty().then(|| lease.serve(note.refusal, subject.plan, cost, now));
        let turn = served.flatten().map_or_else(|| lease.join_line(cost), Turn::Now);
        let starts_fetch = !lease.is_fetching && lease.needs_fetch(note.refusal, now);
        lease.is_fetching |= starts_fetch;
        (turn, starts_fetch)
    })?;
    if starts_fetch {
        Fetch::start(limiter, subject);
    }
    Some(turn)
}

impl Lease {
    #[cold]
    fn new(max_batch: u64) -> Box<Self> {
        Box::new(Self {
            balance: 0,
            expires: 0,
            max_batch,
            stamp: 0,
            left_in_redis: 0,
            reset_at: 0,
            demand: [0; 2],
            span_end: 0,
            is_fetching: false,
            line: VecDeque::new(),
        })
    }

    /// Whether it can be forgotten. A balance is given a while longer, for its timer to return it.
    pub(super) fn is_idle(&self, now: Nanos) -> bool {
        let needed_until = if self.balance > 0 { self.expires + LIFE } else { self.expires };
        !self.is_fetching && now >= needed_until.max(self.span_end + SPAN)
    }

    /// Takes back tokens of the latest batch, if it is still being spent.
    pub(super) fn take_back(&mut self, tokens: u64, stamp: Stamp, now: Nanos) -> bool {
        let fits =
            stamp == self.stamp && now < self.expires && self.balance + tokens <= self.max_batch;
        self.balance += if fits { tokens } else { 0 };
        fits
    }

    #[inline]
    fn count_demand(&mut self, cost: u64, now: Nanos) {
        if now >= self.span_end {
            self.demand = [0, if now - self.span_end < SPAN { self.demand[0] } else { 0 }];
            self.span_end = now.saturating_add(SPAN);
        }
        self.demand[0] = self.demand[0].saturating_add(cost);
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
    fn serve(
        &mut self,
        refusal: Option<Refusal>,
        plan: Plan,
        cost: u64,
        now: Nanos,
    ) -> Option<Served> {
        let short = cost.saturating_sub(self.usable(now));
        if short > 0 {
            let refusal = refusal.filter(|refusal| refusal.covers(short, now, LIFE))?;
            // The balance may be gone by the retry, so the wait is that of the whole cost.
            return Some((refusal.verdict(plan, cost, now), 0));
        }
        self.balance -= cost;
        let figures = Figures {
            limit: plan.burst,
            remaining: (self.left_in_redis + self.balance).min(plan.burst),
            reset_after: self.reset_at.saturating_sub(now),
            retry_after: None,
        };
        Some((Verdict::of(figures, None), self.stamp))
    }

    #[cold]
    fn join_line(&mut self, cost: u64) -> Turn {
        let (sender, receiver) = oneshot::channel();
        self.line.push_back((cost, sender));
        Turn::Later(receiver)
    }

    #[inline]
    fn needs_fetch(&self, refusal: Option<Refusal>, now: Nanos) -> bool {
        let is_low = self.batch() >= MIN_BATCH && self.usable(now) < self.batch() / 2;
        let is_dry = || refusal.is_some_and(|refusal| refusal.covers(u64::MAX, now, LIFE));
        !self.line.is_empty() || (is_low && !is_dry())
    }

    /// The least that is of use, and the most: enough for all in line, or a batch.
    fn wanted(&self, plan: Plan, now: Nanos) -> (u64, u64) {
        let short = |cost: u64| cost.saturating_sub(self.usable(now));
        let least = self.line.front().map_or(1, |(cost, _)| short(*cost)).max(1);
        let in_line = self.line.iter().fold(0, |sum: u64, (cost, _)| sum.saturating_add(*cost));
        (least, short(in_line).max(self.batch()).clamp(least, plan.burst))
    }

    /// Takes out what may not be kept: all of an expired balance, or else what is over two batches
    /// because those in line gave up.
    fn surplus(&mut self, now: Nanos) -> Option<(u64, Stamp)> {
        let kept = self.usable(now).min(2 * self.max_batch);
        let surplus = mem::replace(&mut self.balance, kept) - kept;
        (surplus > 0).then_some((surplus, self.stamp))
    }

    /// Adds what Redis gave, and serves the line. Returns a refusal if Redis has run dry.
    fn receive(&mut self, plan: Plan, (least, most): (u64, u64), reply: &Reply) -> Option<Refusal> {
        if let Some(taken) = reply.taken {
            // A window's tokens are not spent in the next.
            let life = if plan.supply == Supply::Stepped { reply.reset_after } else { LIFE };
            self.expires = reply.sent.saturating_add(life.min(LIFE));
            self.balance += taken;
            (self.stamp, self.left_in_redis) = (reply.stamp, reply.remaining);
            self.reset_at = reply.received.saturating_add(reply.reset_after);
        }
        // Asking as each token falls due would cost a call for each, so a batch is left to gather,
        // but not for so long that the bucket overflows.
        let gathers = self.batch() >= MIN_BATCH && plan.supply != Supply::Stepped;
        let pause = if gathers { plan.time_for(plan.burst / 4).min(SPAN) } else { 0 };
        let refusal = (reply.taken.unwrap_or(0) < most)
            .then(|| Refusal::new(least, reply.wait.max(pause), reply));

        // They came before the answer, so it is in time for them however long it took.
        for (cost, sender) in mem::take(&mut self.line) {
            if !sender.is_closed() {
                match self.serve(refusal, plan, cost, reply.sent) {
                    Some(served) => _ = sender.send(served),
                    None => self.line.push_back((cost, sender)),
                }
            }
        }
        if self.balance == 0 {
            // No timer will run, so nothing may be put back.
            self.expires = 0;
        }
        refusal
    }
}

/// The right to fetch for one key. Dropping it early, as a runtime that stops does, frees the line.
struct Fetch {
    limiter: SharedLimiter,
    subject: Subject,
    is_over: bool,
}

impl Fetch {
    #[cold]
    fn start(limiter: &SharedLimiter, subject: &Subject) {
        let fetch = Self { limiter: limiter.clone(), subject: subject.clone(), is_over: false };
        tokio::spawn(fetch.run());
    }

    fn visit<T>(&self, visit: impl FnOnce(&mut Lease, &mut Option<Refusal>) -> T) -> Option<T> {
        let open = |Note { lease, refusal }: &mut Note| Some(visit(lease.as_mut()?, refusal));
        self.limiter.memory().find(self.subject.id, open).flatten()
    }

    async fn run(mut self) -> Option<()> {
        let (plan, handle) = (self.subject.plan, self.limiter.handle());
        let mut expires = 0;
        while !self.is_over {
            let (least, most) = self.visit(|lease, _| lease.wanted(plan, handle.now()))?;
            let reply = self.limiter.run(&self.subject, Verb::Take { least, most }).await.ok()?;
            let surpluses;
            (surpluses, expires, self.is_over) = self.visit(|lease, refusal| {
                let expired = lease.surplus(reply.received);
                *refusal = lease.receive(plan, (least, most), &reply);
                lease.is_fetching = !lease.line.is_empty();
                ([expired, lease.surplus(reply.sent)], lease.expires, !lease.is_fetching)
            })?;
            surpluses.into_iter().for_each(|surplus| self.give_back(surplus));
        }
        // The timer and the limiter have different clocks.
        while let left @ 1.. = expires.saturating_sub(handle.now()) {
            tokio::time::sleep(Duration::from_nanos(left)).await;
        }
        self.give_back(self.visit(|lease, _| lease.surplus(handle.now()))?);
        Some(())
    }

    fn give_back(&self, surplus: Option<(u64, Stamp)>) {
        if let Some((tokens, charged_at)) = surplus {
            let (limiter, subject) = (self.limiter.clone(), self.subject.clone());
            let verb = Verb::GiveBack { tokens, charged_at };
            tokio::spawn(async move { limiter.run(&subject, verb).await.is_ok() });
        }
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        if !self.is_over {
            self.visit(|lease, _| {
                lease.is_fetching = false;
                lease.line.clear();
            });
        }
    }
}
