//! One request's asks of the limits that apply to it, and the ways to decide them.

use std::any::Any;
use std::time::Duration;

use smallvec::SmallVec;

use super::client::{Client, Incomplete, Request};
use super::key::{Buffer, RequestKey, WhenMissing};
use super::limit::RequestLimit;
use super::set::LimitSet;
use super::store::either;
use crate::algorithm::{Op, Verdict};
use crate::limiter::{Ask, BudgetRef, Summary, acquire, layers};
#[cfg(feature = "redis")]
use crate::redis::{self, SharedAsk};
use crate::time::Nanos;
use crate::{Denied, Permit, Reason};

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
    pub(crate) is_estimate: bool,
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
            is_estimate: false,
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
        let (tier, cost, mut buffer) =
            (set.known_tier(request.tier()), request.cost(), Buffer::new());
        self.is_estimate = request.is_estimate();
        for (bit, limit) in set.each(chosen) {
            if request.head().is_some_and(|head| self.add_by_closure(limit, tier, head, cost)) {
                self.asked |= bit;
            } else if let Some(key) = limit.find_key(client, &mut buffer)? {
                self.add(
                    (bit, limit),
                    limit.tier(&key, tier),
                    &key,
                    limit.cost(cost),
                    limit.max_wait,
                );
            } else if limit.when_missing == WhenMissing::Refuse && cost > 0 {
                self.lacking_key |= bit;
            }
        }
        Ok(())
    }

    /// Limits must be added in the order of their bits.
    #[inline]
    pub(crate) fn add(
        &mut self,
        (bit, limit): (u64, &'a RequestLimit),
        tier: Option<&str>,
        key: &RequestKey<'_>,
        cost: u64,
        max_wait: Nanos,
    ) {
        either!(
            &limit.store,
            local => self.add_local(local.budget(tier, key), cost, max_wait),
            shared => self.add_shared(shared.in_tier(tier).ask(key, cost), max_wait),
        );
        if let Some(queue) = &limit.queue {
            self.queues.push((bit, queue.budget(None, key)));
        }
        self.asked |= bit;
    }

    /// Tells whether the limit has a closure, and that found a key.
    fn add_by_closure(
        &mut self,
        limit: &'a RequestLimit,
        tier: Option<&str>,
        head: &dyn Any,
        cost: u64,
    ) -> bool {
        let (cost, max_wait) = (limit.cost(cost), limit.max_wait);
        let added = either!(
            &limit.store,
            local => local.own_budget(tier, head).map(|it| self.add_local(it, cost, max_wait)),
            shared => shared.own_ask(tier, head, cost).map(|it| self.add_shared(it, max_wait)),
        );
        added.is_some()
    }

    #[inline]
    fn add_local(&mut self, budget: BudgetRef<'a>, cost: u64, max_wait: Nanos) {
        self.longest_wait = self.longest_wait.max(max_wait);
        self.local.push(Ask { max_wait, ..Ask::new(budget, cost) });
    }

    #[cfg(feature = "redis")]
    fn add_shared(&mut self, mut ask: SharedAsk<'a>, max_wait: Nanos) {
        self.longest_wait = self.longest_wait.max(max_wait);
        (ask.max_wait, ask.is_estimate) = (max_wait, self.is_estimate);
        self.shared.push(ask);
    }

    /// Has the local limits decide at once.
    #[inline]
    pub(crate) fn decide(&mut self) -> Result<Summary, Denied> {
        let shadowed = self.refuse_if_lacking_key()?;
        let decided = match &mut *self.local {
            [only] if !only.budget.inner.budgets.is_striped() => {
                take_alone(only, if only.is_shadow() { only.max_wait } else { 0 })
            }
            asks => layers::decide(asks, self.longest_wait),
        };
        with_shadowed(layers::report(&self.local, decided), shadowed)
    }

    /// As `decide`, but a request that would be held is charged for its later turn, and admitted.
    pub(crate) fn book(&mut self) -> Result<Summary, Denied> {
        if self.longest_wait == 0 {
            return self.decide();
        }
        let shadowed = self.refuse_if_lacking_key()?;
        if let [only] = &mut *self.local {
            let decided = take_alone(only, only.max_wait);
            return with_shadowed(layers::report(&self.local, decided), shadowed);
        }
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

        use crate::sync::{AtomicU8, Relaxed};

        if self.longest_wait == 0 && self.asked & self.set.shared == 0 {
            return self.decide();
        }
        let shadowed = self.refuse_if_lacking_key()?;
        // Relaxed: only this task uses it.
        let is_held = AtomicU8::new((self.asked & self.set.shared == 0).into());
        let mut deciding = std::pin::pin!(async {
            #[cfg(feature = "redis")]
            if !self.shared.is_empty() {
                return redis::decide(
                    &mut self.local,
                    &mut self.shared,
                    self.longest_wait,
                    &is_held,
                )
                .await;
            }
            let max_wait = Duration::from_nanos(self.longest_wait);
            acquire::all_on_tokio(&mut self.local, max_wait).await
        });
        // Only a request that a limit holds takes a place in the queues.
        let until_held = std::future::poll_fn(|context| match deciding.as_mut().poll(context) {
            Poll::Pending if is_held.load(Relaxed) == 0 => Poll::Pending,
            polled => Poll::Ready(polled),
        });
        if let Poll::Ready(decided) = until_held.await {
            return with_shadowed(decided, shadowed);
        }
        let _places = take_places(self.set, &self.queues, &mut self.queue_full)?;
        with_shadowed(deciding.await, shadowed)
    }

    /// As `acquire`, for local limits that have their keys.
    #[cfg(feature = "rules")]
    pub(crate) fn acquire_blocking(&mut self) -> Result<Summary, Denied> {
        if self.longest_wait == 0 {
            return self.decide();
        }
        let is_held = !self.queues.is_empty() && layers::look(&mut self.local).is_some();
        let queues = if is_held { &*self.queues } else { &[] };
        let _places = take_places(self.set, queues, &mut self.queue_full)?;
        acquire::all_on_thread(&mut self.local, Duration::from_nanos(self.longest_wait))
    }

    /// `Ok` has the refusal of a limit in shadow mode, if there was one.
    #[inline]
    fn refuse_if_lacking_key(&self) -> Result<Option<Verdict>, Denied> {
        let mut shadowed = None;
        for (_, limit) in self.set.each(self.lacking_key) {
            shadowed = Some(limit.store.reporting().answer(missing_key())?.0);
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

/// Takes a place in each bounded queue, or notes in `queue_full` the limit whose queue has none.
fn take_places(
    set: &LimitSet,
    queues: &[(u64, BudgetRef<'_>)],
    queue_full: &mut u64,
) -> Result<Vec<Permit>, Denied> {
    let mut places = Vec::new();
    for &(bit, queue) in queues {
        match Permit::try_new(queue, 1) {
            Ok(place) => places.push(place),
            Err(full) => {
                *queue_full = bit;
                let refusal = Verdict::refused(Reason::QueueFull, full.limit(), None);
                if let Some((_, limit)) = set.each(bit).next() {
                    limit.store.reporting().answer(refusal)?;
                }
            }
        }
    }
    Ok(places)
}

/// With no other limit to refuse, there is no need to look before charging.
fn take_alone(ask: &mut Ask<'_>, max_wait: Nanos) -> Result<Summary, Verdict> {
    let verdict = ask.record(&ask.budget.run_or_reclaim(Op::Take { cost: ask.cost, max_wait }));
    let (mut summary, is_shadow) = (Summary::EMPTY, ask.is_shadow());
    summary.add(verdict, ask.cost, is_shadow);
    if ask.refused && !is_shadow { Err(verdict) } else { Ok(summary) }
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
