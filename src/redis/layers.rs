//! Local and shared limits checked as one.
//!
//! Whatever can refuse for free goes first: the local limits and the cached refusals. Then the shared
//! limits are charged, and the local ones last. If a later step refuses, or the future is dropped,
//! the earlier charges are given back.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::slice;
use std::time::Duration;

use super::ask::SharedAsk;
use super::charge::{SharedCharge, SharedTab};
use super::round::{self, longest, refusal_of};
use super::waiting;
use crate::algorithm::Verdict;
use crate::limiter::acquire::all_on_tokio;
use crate::limiter::{SharedPart, Summary, layers};
use crate::sync::{AtomicU8, Relaxed};
use crate::time::{Nanos, nanos};
use crate::{Admitted, Allowed, Ask, Denied};

/// Admits a request only if every local and every shared limit does, and leaves none of them charged
/// if one refuses.
///
/// The exact limits on one server take one atomic round trip. On a cluster that holds for those
/// with the same key; the rest are asked side by side, and a second round trip undoes them if one
/// refuses. A local refusal costs no round trip. Dropping the future leaves nothing charged.
///
/// ```no_run
/// use tickgate::redis::{Redis, SharedLimiter, check_all};
/// use tickgate::{Limiter, Quota};
///
/// # async fn run() -> Result<(), tickgate::ConfigError> {
/// let redis = Redis::new("redis://127.0.0.1")?;
/// let this_server = Limiter::new(Quota::per_hour(10));
/// let users = SharedLimiter::new(&redis, "per_user", Quota::per_hour(1))?;
///
/// assert!(check_all([this_server.ask(1)], [users.ask("alice", 1)]).await.is_ok());
/// assert!(check_all([this_server.ask(1)], [users.ask("alice", 1)]).await.is_err());
/// assert_eq!(this_server.peek().remaining(), 9);
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// If any limit refuses. The refusal is the one with the longest wait of those that were asked.
pub async fn check_all<'a>(
    local: impl IntoIterator<Item = Ask<'a>>,
    shared: impl IntoIterator<Item = SharedAsk<'a>>,
) -> Result<Admitted, Denied> {
    acquire_all(local, shared, Duration::ZERO).await
}

/// As [`check_all`], and waits up to `max_wait` in all: for the shared limits, and then for the
/// local ones.
///
/// # Errors
///
/// As soon as a rate would take longer than `max_wait` or a cost can never fit; after `max_wait`, if
/// a permit has not come free.
pub async fn acquire_all<'a>(
    local: impl IntoIterator<Item = Ask<'a>>,
    shared: impl IntoIterator<Item = SharedAsk<'a>>,
    max_wait: Duration,
) -> Result<Admitted, Denied> {
    let (mut local, mut shared) = (Vec::from_iter(local), Vec::from_iter(shared));
    let summary = decide(&mut local, &mut shared, nanos(max_wait), &AtomicU8::new(0)).await?;
    let (mut admitted, mut kept) = (Admitted::new(summary, &local), Kept::default());
    for (nth, ask) in shared.iter_mut().enumerate() {
        if ask.gives_permits() {
            kept.permits.extend(ask.charge());
        }
        if let Some(verdict) = ask.verdict.filter(|_| ask.is_estimate) {
            kept.tabs.push((nth, SharedTab::new(Allowed(verdict), ask.charge())));
        }
    }
    if !kept.permits.is_empty() || !kept.tabs.is_empty() {
        *admitted.shared_part() = Some(Box::new(AssertUnwindSafe(kept)));
    }
    Ok(admitted)
}

/// What lasts after the decision.
#[derive(Default)]
struct Kept {
    permits: Vec<SharedCharge>,
    /// Each with the index of its ask.
    tabs: Vec<(usize, SharedTab)>,
}

/// No panic can leave it half changed.
impl SharedPart for AssertUnwindSafe<Kept> {}

impl Admitted {
    /// Takes the tab of the `nth` shared ask, counted from zero. `None` unless that ask was marked
    /// with [`hold`](SharedAsk::hold), or if its tab has been taken.
    pub fn shared_tab(&mut self, nth: usize) -> Option<SharedTab> {
        let kept: &mut dyn Any = self.shared_part().as_deref_mut()?;
        let tabs = &mut kept.downcast_mut::<AssertUnwindSafe<Kept>>()?.tabs;
        Some(tabs.swap_remove(tabs.iter().position(|&(ask, _)| ask == nth)?).1)
    }
}

/// Decides, holds the request for up to `max_wait`, and counts. On `Ok` each ask has its charge.
///
/// `is_held` is nonzero while a limit holds the request, and not while it only waits for Redis. It is
/// read by the task that polls this, so Relaxed is enough.
pub(crate) async fn decide(
    local: &mut [Ask<'_>],
    shared: &mut [SharedAsk<'_>],
    max_wait: Nanos,
    is_held: &AtomicU8,
) -> Result<Summary, Denied> {
    // A task that is always answered from memory must still let the connection's task run.
    tokio::task::coop::consume_budget().await;
    let mut undecided = Undecided(shared);
    let shared = &mut *undecided.0;
    shared.iter_mut().for_each(|ask| ask.recall(ask.max_wait.min(max_wait)));
    let hopeless = local.iter_mut().filter_map(|ask| look(ask, max_wait));
    let mut refusal = longest(hopeless.chain(shared.iter().filter_map(refusal_of)));
    let mut wait_left = max_wait;
    if refusal.is_none() {
        if max_wait == 0 {
            round::run(shared, 0).await;
        } else {
            wait_left = waiting::hold(shared, max_wait, is_held).await;
        }
        refusal = longest(shared.iter().filter_map(refusal_of));
    }
    let mut decided = match refusal {
        Some(refusal) => layers::report(local, Err(refusal)),
        None if max_wait > 0 => {
            is_held.store(1, Relaxed);
            all_on_tokio(local, Duration::from_nanos(wait_left)).await
        }
        None => {
            let decided = layers::decide(local, 0);
            layers::report(local, decided)
        }
    };
    is_held.store(0, Relaxed);
    for ask in shared.iter() {
        let Some(verdict) = ask.verdict else { continue };
        if let Ok(summary) = &mut decided {
            summary.add(verdict, ask.cost, ask.is_shadow);
        }
        if ask.cost > 0 && (verdict.refusal.is_some() || decided.is_ok()) {
            ask.limit().reporting.count(verdict.refusal);
        }
    }
    if decided.is_err() {
        round::take_back(shared.iter_mut()).await;
    }
    undecided.0 = &mut [];
    decided
}

/// A local limit's refusal, if waiting cannot help.
fn look(ask: &mut Ask<'_>, max_wait: Nanos) -> Option<Verdict> {
    let (refusal, patience) = (layers::look(slice::from_mut(ask))?, ask.max_wait.min(max_wait));
    let is_too_slow = refusal.retry_after().is_some_and(|wait| wait > patience);
    ask.refused =
        patience == 0 || is_too_slow || refusal.refusal == Some(crate::Reason::CostTooLarge);
    ask.refused.then_some(refusal)
}

/// Gives back what the asks were charged, if the future that decides them is dropped.
struct Undecided<'a, 'b>(&'a mut [SharedAsk<'b>]);

impl Drop for Undecided<'_, '_> {
    fn drop(&mut self) {
        for ask in self.0.iter_mut() {
            if let Some((charge, verdict)) = ask.charge().zip(ask.verdict) {
                charge.abandon(verdict);
            }
        }
    }
}
