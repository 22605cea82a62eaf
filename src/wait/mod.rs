//! Waiting for a limit, on a thread or in a tokio task.

mod line;
mod turn;
mod waiter;

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

pub(crate) use line::WaitQueues;
use waiter::{Poll, Waiter};

use crate::algorithm::Verdict;
use crate::limiter::Denied;
use crate::limiter::{Ask, Summary, layers};
use crate::sync::thread;
use crate::time::nanos;

/// Admits the request if that needs no wait and passes nobody.
#[inline]
fn without_waiting(asks: &mut [Ask<'_>], max_wait: Duration) -> Option<Summary> {
    let is_behind =
        |ask: &Ask<'_>| ask.cost > 0 && ask.budget.inner.queues.has_waiters(ask.budget.key);
    if asks.iter().any(is_behind) { None } else { layers::decide(asks, nanos(max_wait)).ok() }
}

/// Waits for the asks, and leaves in each what was charged for it.
#[cfg(feature = "tokio")]
pub(crate) async fn on_tokio(asks: &mut [Ask<'_>], max_wait: Duration) -> Result<Summary, Denied> {
    let decided = match without_waiting(asks, max_wait) {
        Some(summary) => Ok(summary),
        // Boxed, so that the future of a request that need not wait stays small.
        None => Box::pin(sleep_on_tokio(asks, max_wait)).await,
    };
    layers::report(asks, decided)
}

#[cfg(feature = "tokio")]
async fn sleep_on_tokio(asks: &mut [Ask<'_>], max_wait: Duration) -> Result<Summary, Verdict> {
    use std::task::Poll::{Pending, Ready};

    let mut waiter = Waiter::new(asks, nanos(max_wait))?;
    let mut timer = std::pin::pin!(None);
    std::future::poll_fn(|context| {
        loop {
            match waiter.poll(context.waker()) {
                Poll::Ready(decided) => return Ready(decided),
                Poll::Sleep(time) => timer.set(time.map(tokio::time::sleep)),
            }
            if timer.as_mut().as_pin_mut().is_none_or(|timer| timer.poll(context).is_pending()) {
                return Pending;
            }
        }
    })
    .await
}

/// As `on_tokio`, blocking the thread.
pub(crate) fn on_thread(asks: &mut [Ask<'_>], max_wait: Duration) -> Result<Summary, Denied> {
    let decided =
        without_waiting(asks, max_wait).map_or_else(|| sleep_on_thread(asks, max_wait), Ok);
    layers::report(asks, decided)
}

fn sleep_on_thread(asks: &mut [Ask<'_>], max_wait: Duration) -> Result<Summary, Verdict> {
    struct Unpark(thread::Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let mut waiter = Waiter::new(asks, nanos(max_wait))?;
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match waiter.poll(&waker) {
            Poll::Ready(decided) => return decided,
            Poll::Sleep(Some(time)) => std::thread::park_timeout(time),
            Poll::Sleep(None) => thread::park(),
        }
    }
}
