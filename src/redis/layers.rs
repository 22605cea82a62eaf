//! Local and shared limits checked as one.
//!
//! Whatever can refuse for free goes first: the local limits and the remembered refusals. Then the
//! shared limits are charged, in as few scripts as their keys allow, and the local ones last. If a
//! later step refuses, the earlier charges are given back.

use std::fmt;
use std::sync::Arc;

use futures_util::future::join_all;

use super::ask::{SharedAsk, SharedCharge};
use super::handle::Handle;
use super::script::{Reply, Request};
use crate::Ask;
use crate::algorithm::Verdict;
use crate::limiter::Held;
use crate::limiter::{Allowed, Denied};
use crate::limiter::{Summary, layers, layers::longer};

/// The script goes one call deeper for each key.
const MAX_KEYS_PER_CALL: usize = 64;

/// A request that every limit admitted. It holds the permits of the concurrency limits among them.
pub struct Admitted {
    summary: Summary,
    is_degraded: bool,
    _held: Vec<Held>,
}

impl Admitted {
    /// As [`tickgate::Admitted::tightest`](crate::Admitted::tightest).
    pub fn tightest(&self) -> Allowed {
        Allowed(self.summary.tightest)
    }

    /// As [`tickgate::Admitted::would_deny`](crate::Admitted::would_deny).
    pub fn would_deny(&self) -> Option<Denied> {
        self.summary.shadowed.map(Denied)
    }

    /// Whether any of the shared limits decided without Redis.
    pub fn is_degraded(&self) -> bool {
        self.is_degraded
    }
}

impl fmt::Debug for Admitted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Admitted").field(&self.tightest()).finish()
    }
}

/// Admits a request only if every local and every shared limit does, and leaves none of them charged
/// if one refuses.
///
/// The exact limits on one server take one atomic round trip. On a cluster that holds for those
/// with the same key; the rest are asked side by side, and a second round trip undoes them if one
/// refuses. A local refusal costs no round trip.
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
    let (mut local, mut shared) = (Vec::from_iter(local), Vec::from_iter(shared));
    let summary = decide(&mut local, &mut shared).await?;
    let is_degraded = shared.iter().filter_map(|ask| ask.verdict).any(|v| Allowed(v).is_degraded());
    Ok(Admitted { summary, is_degraded, _held: local.iter().filter_map(Ask::held).collect() })
}

/// Decides and counts. On `Ok` each ask holds its charge. The local ones are charged after the last
/// await, so a future that is dropped holds no permit.
pub(crate) async fn decide(
    local: &mut [Ask<'_>],
    shared: &mut [SharedAsk<'_>],
) -> Result<Summary, Denied> {
    tokio::task::coop::consume_budget().await;
    shared.iter_mut().for_each(SharedAsk::recall);
    let mut refusal = layers::look(local).into_iter().chain(refusal_of(shared)).reduce(longest);
    if refusal.is_none() {
        charge_shared(shared).await;
        refusal = refusal_of(shared);
    }
    let mut decided = refusal.map_or_else(|| layers::decide(local, 0), Err);
    for ask in shared.iter() {
        let Some(verdict) = ask.verdict else { continue };
        if let Ok(summary) = &mut decided {
            summary.add(verdict, ask.cost, ask.is_shadow);
        }
        if verdict.refusal.is_some() || decided.is_ok() {
            ask.limiter.limit().reporting.count(verdict.refusal.is_some());
        }
    }
    let reported = layers::report(local, decided);
    if reported.is_err() {
        let charges: Vec<_> = shared.iter_mut().filter_map(SharedAsk::charge).collect();
        join_all(charges.into_iter().map(SharedCharge::refund)).await;
    }
    reported
}

fn longest(first: Verdict, second: Verdict) -> Verdict {
    longer(Some(first), second)
}

fn refusal_of(shared: &[SharedAsk<'_>]) -> Option<Verdict> {
    let enforced = shared.iter().filter(|ask| !ask.is_shadow).filter_map(|ask| ask.verdict);
    enforced.filter(|verdict| verdict.refusal.is_some()).reduce(longest)
}

/// Gives every ask a verdict, unless one of them refuses.
async fn charge_shared(shared: &mut [SharedAsk<'_>]) {
    shared.iter_mut().for_each(SharedAsk::draw_on_lease);
    if refusal_of(shared).is_none() {
        for (nth, reply) in join_all(group(shared).into_iter().map(Call::run)).await.concat() {
            shared[nth].hear(&reply);
        }
    }
    // Their fetches have been under way since `draw_on_lease`.
    for ask in shared.iter_mut() {
        ask.wait_in_line().await;
    }
    if refusal_of(shared).is_none() {
        shared.iter_mut().filter(|ask| ask.verdict.is_none()).for_each(|ask| _ = ask.fall_back());
    }
}

/// Requests that Redis decides as one.
struct Call {
    handle: Arc<Handle>,
    slot: usize,
    requests: Vec<Request>,
    /// The ask that each request is for.
    asks: Vec<usize>,
}

impl Call {
    /// Each ask with its reply, or nothing if Redis fails.
    async fn run(self) -> Vec<(usize, Reply)> {
        let replies = self.handle.run(&self.requests.into()).await;
        self.asks.into_iter().zip(replies.unwrap_or_default()).collect()
    }
}

/// Puts the asks that need Redis into calls. The script reads every key before it writes any, so a
/// key that is asked for twice goes in two.
fn group(shared: &[SharedAsk<'_>]) -> Vec<Call> {
    let mut calls: Vec<Call> = Vec::new();
    for (nth, ask) in shared.iter().enumerate() {
        if ask.verdict.is_some() || ask.in_line.is_some() {
            continue;
        }
        let (handle, request) = (&ask.limiter.limit().redis.0, ask.request());
        let slot = handle.slot(&request.key);
        let has_room = |call: &&mut Call| {
            (Arc::as_ptr(&call.handle), call.slot) == (Arc::as_ptr(handle), slot)
                && call.requests.len() < MAX_KEYS_PER_CALL
                && call.requests.iter().all(|other| other.key != request.key)
        };
        if let Some(call) = calls.iter_mut().find(has_room) {
            call.requests.push(request);
            call.asks.push(nth);
        } else {
            let handle = Arc::clone(handle);
            calls.push(Call { handle, slot, requests: vec![request], asks: vec![nth] });
        }
    }
    calls
}
