//! Holding a request until its shared limits let it go.
//!
//! A rate is reserved in Redis, which puts the waiters of all servers in one order. Permits have no
//! time to reserve, so they are asked for again and again.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use super::ask::SharedAsk;
use super::call::Call;
use super::round::{self, refusal_of};
use super::script::Verb;
use crate::sync::{AtomicU8, Relaxed};
use crate::time::Nanos;
use crate::{Clock, Reason};

/// A charge may be dated this much before its request goes.
const SLACK: Nanos = 20_000_000;
/// After a wait this long, Redis is asked whether another server has blocked the key meanwhile.
const LONG_WAIT: Nanos = 100_000_000;
const FIRST_POLL: Duration = Duration::from_millis(5);
const LAST_POLL: Duration = Duration::from_millis(100);

/// Leaves every ask charged and due, or one refused. Returns what is left of `max_wait`.
pub(super) async fn hold(asks: &mut [SharedAsk<'_>], max_wait: Nanos, is_held: &AtomicU8) -> Nanos {
    let Some(first) = asks.first().map(SharedAsk::limit) else { return max_wait };
    let (started, mut pause) = (first.now(), FIRST_POLL);
    let waited = || first.now().saturating_sub(started);
    // The asks whose slots have been waited for, and are not given up.
    let mut is_served = vec![false; asks.len()];
    loop {
        round::run(asks, max_wait.saturating_sub(waited())).await;
        let patience = |ask: &SharedAsk<'_>| ask.max_wait.min(max_wait).saturating_sub(waited());
        let refused = || asks.iter().filter(|ask| refusal_of(ask).is_some());
        if let Some(least) =
            refused().map(|ask| if may_come_free(ask) { patience(ask) } else { 0 }).min()
        {
            if least == 0 {
                return 0;
            }
            is_held.store(1, Relaxed);
            give_up(asks, |nth, _| !is_served[nth]).await;
            tokio::time::sleep(pause.min(Duration::from_nanos(least))).await;
            pause = LAST_POLL.min(2 * pause);
            continue;
        }

        let longest = asks
            .iter()
            .max_by_key(|ask| ask.delay())
            .map(|ask| (ask.limit(), ask.due, ask.delay()));
        let Some((limit, due, delay @ 1..)) = longest else {
            return max_wait.saturating_sub(waited());
        };
        is_held.store(1, Relaxed);
        // The other limits that pace requests are asked again when this one is due, or all the
        // requests that they had spaced out could go at once.
        give_up(asks, |nth, ask| {
            !is_served[nth] && ask.max_wait > 0 && ask.delay() + SLACK < delay
        })
        .await;
        sleep_until(limit.connection.clock(), due).await;
        for (ask, is_served) in asks.iter_mut().zip(&mut is_served) {
            *is_served = ask.verdict.is_some() && !is_blocked(ask, delay).await;
        }
        give_up(asks, |nth, _| !is_served[nth]).await;
    }
}

fn may_come_free(ask: &SharedAsk<'_>) -> bool {
    let reason = ask.verdict.and_then(|verdict| verdict.refusal);
    ask.gives_permits() && matches!(reason, Some(Reason::TooManyInFlight | Reason::Blocked))
}

/// Gives back the charges of the chosen asks, so that the next round asks for them again.
async fn give_up(asks: &mut [SharedAsk<'_>], is_chosen: impl Fn(usize, &SharedAsk<'_>) -> bool) {
    let mut chosen = Vec::new();
    for (nth, ask) in asks.iter_mut().enumerate() {
        if is_chosen(nth, ask) {
            ask.verdict = None;
            chosen.push(ask);
        }
    }
    round::take_back(chosen.into_iter()).await;
}

/// Whether the key got a `block_for` while the request waited `delay` for its slot. A lockout does
/// not count, since this request or one behind it may have begun it.
async fn is_blocked(ask: &SharedAsk<'_>, delay: Nanos) -> bool {
    let limit = ask.limit();
    if ask.due == 0 {
        return false;
    } else if delay >= LONG_WAIT {
        let mut subject = ask.subject.clone();
        // The quota may have changed meanwhile, and a look must not move the key back.
        subject.is_sole_quota = false;
        _ = Call::run(limit, &subject, Verb::LOOK).await;
    }
    let block_end = limit.cache.find(ask.subject.id, |entry| entry.block_for_end());
    block_end.is_some_and(|end| end > limit.now())
}

async fn sleep_until(clock: &Clock, due: Nanos) {
    if let Some(manual) = clock.as_manual() {
        let mut _alarm = None;
        return poll_fn(|context| {
            _alarm = Some(manual.alarm(due, context.waker()));
            if clock.now() < due { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }
    // The timer and the limiter have different clocks.
    while let left @ 1.. = due.saturating_sub(clock.now()) {
        tokio::time::sleep(Duration::from_nanos(left)).await;
    }
}
