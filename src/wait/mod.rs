//! Waiting for one or more budgets, on a thread or in a tokio task.
//!
//! Each budget that has waiters has a queue. Whoever is awake moves it on for all of them, so a
//! future that nobody polls holds up nobody.

mod lanes;
mod queue;
mod queues;
mod sleep;
mod target;
mod waiter;
mod watch;

pub(crate) use queues::WaitQueues;
pub(crate) use sleep::on_thread;
#[cfg(feature = "tokio")]
pub(crate) use sleep::{for_transfer, on_tokio};
pub(crate) use target::Target;
pub(crate) use waiter::Demand;
