//! One request's asks of the limits that apply to it, and the ways to decide them.

use smallvec::SmallVec;

use super::client::{Client, Incomplete, Request};
use super::key::{Buffer, WhenMissing};
use super::limit::{RequestLimit, Store};
use super::set::LimitSet;
use crate::algorithm::{Op, Verdict};
use crate::limiter::{Ask, BudgetRef, Summary, layers};
#[cfg(feature = "redis")]
use crate::redis::{self, SharedAsk};
use crate::time::Nanos;
use crate::{Denied, Reason};

/// A request to which more local limits apply allocates.
const ON_STACK: usize = 8;

pub(crate) struct Asks<'a> {
    pub(super) set: &'a LimitSet,
    /// The limits that have an ask. The asks are in the order of these bits.
    pub(super) asked: u64,
    /// The limits that refuse the request for lacking their key.
    pub(super) lacking_key: u64,
    pub(super) local: SmallVec<[Ask<'a>; ON_STACK]>,
    #[cfg(feature = "redis")]
    pub(super) shared: Vec<SharedAsk<'a>>,
    longest_wait: Nanos,
    /// The request's place in each bounded queue, should it have to wait.
    queues: Vec<(u64, BudgetRef<'a>)>,
    /// The limit whose queue had no room.
    pub(super) queue_full: u64,
}

impl<'a> Asks<'a> {
    #[inline]
    pub(crate) fn new(set: &'a LimitSet) -> Self {
        Self {
            set,
            asked: 0,
            lacking_key: 0,
            local: SmallVec::new(),
            #[cfg(feature = "redis")]
            shared: Vec::new(),
            longest_wait: 0,
            queues: Vec::new(),
            queue_full: 0,
        }
    }

    /// Finds the key, tier and cost of each chosen limit.
    #[inline]
    pub(crate) fn fill(
        &mut self,
        client: &Client<'_, impl Request>,
        chosen: u64,
    ) -> Result<(), Incomplete> {
        let (set, request) = (self.set, client.request);
        let (tier, cost, mut buffer) = (set.tier(request), request.cost(), Buffer::new());
        for (bit, limit) in set.each(chosen) {
            if let Some(head) = request.head()
                && self.add_by_closure(limit, tier, head, cost)
            {
                self.asked |= bit;
                continue;
            }
            let Some(key) = limit.find_key(client, &mut buffer)? else {
                if limit.when_missing == WhenMissing::Refuse && cost > 0 {
                    self.lacking_key |= bit;
                }
                continue;
            };
            let tier = limit.tier(&key, tier);
            match &limit.store {
                Store::Local(local) => self.add_local(limit, local.budget(tier, &key), cost),
                #[cfg(feature = "redis")]
                Store::Shared(shared) => {
                    self.shared.push(shared.limiter(tier, &key).ask(&key, limit.cost(cost, false)));
                }
            }
            if let Some(queue) = &limit.queue {
                self.queues.push((bit, queue.budget(None, &key)));
            }
            self.asked |= bit;
        }
        Ok(())
    }

    /// Tells whether the limit has a closure, and that found a key.
    fn add_by_closure(
        &mut self,
        limit: &'a RequestLimit,
        tier: Option<&str>,
        head: &dyn std::any::Any,
        cost: u64,
    ) -> bool {
        match &limit.store {
            Store::Local(local) => {
                local.own_budget(tier, head).map(|budget| self.add_local(limit, budget, cost))
            }
            #[cfg(feature = "redis")]
            Store::Shared(shared) => {
                shared.own_ask(tier, head, limit.cost(cost, false)).map(|ask| self.shared.push(ask))
            }
        }
        .is_some()
    }

    #[inline]
    fn add_local(&mut self, limit: &RequestLimit, budget: BudgetRef<'a>, cost: u64) {
        let cost = limit.cost(cost, budget.gives_permits());
        self.longest_wait = self.longest_wait.max(limit.max_wait);
        self.local.push(Ask { max_wait: limit.max_wait, ..Ask::new(budget, cost) });
    }

    /// Has the local limits decide at once.
    #[inline]
    pub(crate) fn decide(&mut self) -> Result<Summary, Denied> {
        let shadowed = self.refuse_if_lacking_key()?;
        let decided = layers::decide(&mut self.local, self.longest_wait);
        with_shadowed(layers::report(&self.local, decided), shadowed)
    }

    /// As `decide`, but a request that would be held is charged for its later turn, and admitted.
    pub(crate) fn book(&mut self) -> Result<Summary, Denied> {
        if self.longest_wait == 0 {
            return self.decide();
        }
        let shadowed = self.refuse_if_lacking_key()?;
        let mut refusal = None;
        for ask in self.local.iter_mut().filter(|ask| !ask.is_shadow()) {
            let seen =
                ask.budget.run(Op::Look { cost: ask.cost, max_wait: ask.max_wait, ahead: 0 });
            if seen.verdict.refusal.is_some() {
                refusal = Some(layers::longer(refusal, ask.record(&seen)));
            }
        }
        let mut summary = Summary::EMPTY;
        for ask in self.local.iter_mut().filter(|_| refusal.is_none()) {
            let taken = ask.budget.run(Op::Take { cost: ask.cost, max_wait: ask.max_wait });
            summary.add(ask.record(&taken), ask.cost, ask.is_shadow());
        }
        with_shadowed(layers::report(&self.local, refusal.map_or(Ok(summary), Err)), shadowed)
    }

    /// Decides, with Redis if need be, and holds the request for as long as each limit allows.
    #[cfg(feature = "tokio")]
    pub(crate) async fn acquire(&mut self) -> Result<Summary, Denied> {
        use std::task::Poll;

        if self.set.is_immediate(self.asked) {
            return self.decide();
        }
        let shadowed = self.refuse_if_lacking_key()?;
        let mut deciding = std::pin::pin!(async {
            #[cfg(feature = "redis")]
            if !self.shared.is_empty() {
                return redis::decide(&mut self.local, &mut self.shared, 0).await;
            }
            let max_wait = std::time::Duration::from_nanos(self.longest_wait);
            crate::limiter::acquire::all_on_tokio(&mut self.local, max_wait).await
        });
        // Only a request that has to wait takes a place in the queues.
        let first_try =
            std::future::poll_fn(|context| Poll::Ready(deciding.as_mut().poll(context)));
        if let Poll::Ready(decided) = first_try.await {
            return with_shadowed(decided, shadowed);
        }
        let mut places = Vec::new();
        for &(bit, queue) in &self.queues {
            match crate::Permit::try_new(queue, 1) {
                Ok(place) => places.push(place),
                Err(full) => {
                    self.queue_full = bit;
                    let refusal = Verdict::refused(Reason::QueueFull, full.limit(), None);
                    if let Some((_, limit)) = self.set.each(bit).next() {
                        limit.reporting().answer(refusal)?;
                    }
                }
            }
        }
        with_shadowed(deciding.await, shadowed)
    }

    /// `Ok` has the refusal of a limit in shadow mode, if there was one.
    #[inline]
    fn refuse_if_lacking_key(&self) -> Result<Option<Verdict>, Denied> {
        let mut shadowed = None;
        for (_, limit) in self.set.each(self.lacking_key) {
            shadowed = Some(limit.reporting().answer(missing_key())?.0);
        }
        Ok(shadowed)
    }

    /// Each local ask, with its limit.
    pub(super) fn each_local(&self) -> impl Iterator<Item = (&'a RequestLimit, &Ask<'a>)> {
        self.set.each(self.asked & !self.set.shared).map(|(_, limit)| limit).zip(&self.local)
    }

    /// The limits of the shared asks.
    #[cfg(feature = "redis")]
    pub(super) fn shared_limits(&self) -> impl Iterator<Item = &'a RequestLimit> + use<'a> {
        self.set.each(self.asked & self.set.shared).map(|(_, limit)| limit)
    }
}

pub(super) fn missing_key() -> Verdict {
    Verdict::refused(Reason::MissingKey, 0, None)
}

#[inline]
fn with_shadowed(
    mut decided: Result<Summary, Denied>,
    shadowed: Option<Verdict>,
) -> Result<Summary, Denied> {
    if let (Ok(summary), Some(_)) = (&mut decided, &shadowed) {
        summary.shadowed = shadowed;
    }
    decided
}
