//! One round of asking: every shared limit of a request that has no verdict gets one.

use std::sync::Arc;

use futures_util::future::join_all;

use super::ask::{Awaited, SharedAsk};
use super::call::Call;
use super::catch_up;
use super::connection::MAX_BATCH;
use crate::algorithm::Verdict;
use crate::limiter::layers::longer;
use crate::time::Nanos;

/// The refusal with the longest wait.
pub(super) fn longest(refusals: impl IntoIterator<Item = Verdict>) -> Option<Verdict> {
    refusals.into_iter().reduce(|first, second| longer(Some(first), second))
}

/// The ask's refusal, unless it is in shadow mode.
pub(super) fn refusal_of(ask: &SharedAsk<'_>) -> Option<Verdict> {
    ask.verdict.filter(|verdict| verdict.refusal.is_some() && !ask.is_shadow)
}

fn is_refused(asks: &[SharedAsk<'_>]) -> bool {
    asks.iter().any(|ask| refusal_of(ask).is_some())
}

/// Gives every ask a verdict, unless one of them refuses. None reserves further ahead than `max_wait`.
pub(super) async fn run(asks: &mut [SharedAsk<'_>], max_wait: Nanos) {
    for ask in asks.iter_mut() {
        ask.draw_on_lease(ask.max_wait.min(max_wait));
    }
    if !is_refused(asks) {
        submit(asks, max_wait);
    }
    match asks {
        [only] => only.receive().await,
        _ => _ = join_all(asks.iter_mut().map(SharedAsk::receive)).await,
    }
    let needs_fallback = !is_refused(asks);
    for ask in asks {
        if needs_fallback && ask.verdict.is_none() {
            ask.fall_back(ask.max_wait.min(max_wait));
        }
        ask.awaited = None;
    }
}

/// Sends the asks that need Redis, in as few groups as can be. The script reads every key of a group
/// before it writes any, so a key that is asked for twice goes in two.
fn submit(asks: &mut [SharedAsk<'_>], max_wait: Nanos) {
    let mut left: Vec<_> = asks.iter_mut().filter(|ask| ask.needs_call()).collect();
    while let Some(first) = left.first() {
        let connection = &first.limit().connection;
        let (mut members, mut requests, mut later) = (Vec::new(), Vec::new(), Vec::new());
        for ask in left {
            let (limit, verb) = (ask.limit(), ask.verb(ask.max_wait.min(max_wait)));
            let mut request = limit.request(&ask.subject, verb.clone());
            request.is_shadow = ask.is_shadow;
            let is_repeat = requests.iter().any(|other| request.has_key_of(other));
            if Arc::ptr_eq(&limit.connection, connection)
                && requests.len() < MAX_BATCH
                && !is_repeat
            {
                catch_up::send_first(limit, &ask.subject);
                requests.push(request);
                members.push((ask, verb));
            } else {
                later.push(ask);
            }
        }
        for ((ask, verb), pending) in members.into_iter().zip(connection.submit_group(requests)) {
            ask.awaited = Some(Awaited::Call(Call::of(ask.limit(), &ask.subject, verb, pending)));
        }
        left = later;
    }
}

/// Gives back what the asks were charged, and waits until Redis has done so.
pub(super) async fn take_back<'a, 'b: 'a>(asks: impl Iterator<Item = &'a mut SharedAsk<'b>>) {
    let calls: Vec<_> = asks.filter_map(|ask| ask.charge()?.take_back()).collect();
    join_all(calls.into_iter().map(Call::finish)).await;
}
