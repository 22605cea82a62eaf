//! Putting a waiter to sleep: on a thread, or in a tokio task.

use std::sync::Arc;
use std::task::{Wake, Waker};

use super::waiter::{Demand, Outcomes, Poll, Sleeper, Waiter};
use crate::sync::thread;

/// Waits until every demand is met or one is refused. Dropping the future leaves the queues.
#[cfg(feature = "tokio")]
pub(crate) fn on_tokio(demands: Vec<Demand<'_>>) -> impl Future<Output = Outcomes> {
    in_task(demands, Sleeper::Task)
}

/// As `on_tokio`, for the next piece of a transfer, whose last piece was due at `since`.
#[cfg(feature = "tokio")]
pub(crate) fn for_transfer(
    demand: Demand<'_>,
    since: crate::time::Nanos,
) -> impl Future<Output = Outcomes> {
    in_task(vec![demand], Sleeper::Transfer(since))
}

#[cfg(feature = "tokio")]
async fn in_task(demands: Vec<Demand<'_>>, sleeper: Sleeper) -> Outcomes {
    use std::task::Poll::{Pending, Ready};

    let mut waiter = match Waiter::new(demands, sleeper) {
        Ok(waiter) => waiter,
        Err(refusals) => return refusals,
    };
    let mut timer = std::pin::pin!(None);
    std::future::poll_fn(|context| {
        loop {
            match waiter.poll(context.waker()) {
                Poll::Ready(outcomes) => return Ready(outcomes),
                Poll::Sleep(time) => timer.set(time.map(tokio::time::sleep)),
            }
            if timer.as_mut().as_pin_mut().is_none_or(|timer| timer.poll(context).is_pending()) {
                return Pending;
            }
        }
    })
    .await
}

/// Blocks the thread until every demand is met or one is refused.
pub(crate) fn on_thread(demands: Vec<Demand<'_>>) -> Outcomes {
    struct Unpark(thread::Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let mut waiter = match Waiter::new(demands, Sleeper::Thread) {
        Ok(waiter) => waiter,
        Err(refusals) => return refusals,
    };
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match waiter.poll(&waker) {
            Poll::Ready(outcomes) => return outcomes,
            Poll::Sleep(Some(time)) => std::thread::park_timeout(time),
            Poll::Sleep(None) => thread::park(),
        }
    }
}
