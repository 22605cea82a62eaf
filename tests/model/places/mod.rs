//! The ways to keep and ask a limit. Each puts verbs to the library and notes its answers.

mod http;
mod library;
mod outstanding;
mod rules;
#[cfg(feature = "redis")]
mod shared;

use std::time::Duration;

use tickgate::*;
use tokio::runtime::{self, Runtime};

use crate::verbs::{Answer, FOREVER, Kind, Nanos, Outcome, Setting, Verb, duration};
pub use http::Layer;
pub use library::{Library, Main};
pub use outstanding::Outstanding;
pub use rules::RulesFile;
#[cfg(feature = "redis")]
pub use shared::Shared;

pub trait Place {
    /// `None` if this place has no such verb.
    fn apply(&mut self, verb: &Verb, outstanding: &mut Outstanding) -> Option<Answer>;

    /// How late the docs allow an admission's `reset_after` to be.
    fn lag(&self) -> Nanos {
        0
    }
}

const NAMES: [&str; 2] = ["main", "second"];
const TIERS: [&str; 3] = ["none", "pro", "max"];

thread_local! {
    /// Leaked, so that a guard can outlive the borrow.
    static RUNTIME: &'static Runtime = Box::leak(Box::new(runtime::Builder::new_current_thread().enable_all().build().unwrap()));
}

pub fn enter_runtime() -> impl Sized {
    RUNTIME.with(|runtime| runtime.enter())
}

/// Runs `future` to its end, after the tasks that earlier verbs have left to do.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let in_turn = async {
        tokio::task::yield_now().await;
        tokio::time::timeout(Duration::from_secs(30), future).await.expect("the verb hangs")
    };
    RUNTIME.with(|runtime| runtime.block_on(in_turn))
}

/// A prefix in Redis under which no earlier run has left keys.
#[cfg(feature = "redis")]
pub fn fresh_prefix() -> String {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    static RUNS: AtomicU64 = AtomicU64::new(0);
    format!("run-{}", RUNS.fetch_add(1, Relaxed))
}

fn user(key: usize) -> String {
    format!("user-{key}")
}

pub fn algorithm(Setting(kind, quota): Setting) -> Algorithm {
    match kind {
        Kind::Gcra => Gcra::new(quota).into(),
        Kind::Stepped => TokenBucket::new(quota).stepped().into(),
        Kind::Leaky { at_once } => LeakyBucket::new(quota).at_once(at_once as u64).into(),
        Kind::WarmUp { over } => WarmUp::new(quota, duration(over)).into(),
        Kind::FixedWindow => FixedWindow::new(quota).into(),
        #[cfg(feature = "calendar")]
        Kind::Zoned(zone) => FixedWindow::new(quota).in_zone(zone.name()).unwrap().into(),
        #[cfg(not(feature = "calendar"))]
        Kind::Zoned(_) => unreachable!("no case has a zone"),
        Kind::SlidingWindow => SlidingWindow::new(quota).into(),
        Kind::SlidingLog => SlidingLog::new(quota).into(),
        Kind::Concurrency if quota == Quota::unlimited() => quota.into(),
        Kind::Concurrency => Concurrency::new(quota.burst() as u32).into(),
    }
}

/// The figures that `Allowed`, `Denied` and `Budget` all give.
macro_rules! figures {
    ($answer:expr) => {{
        let answer = $answer;
        Answer::DONE
            .with("limit", answer.limit().into())
            .with("remaining", answer.remaining().into())
            .with("reset_after", answer.reset_after().as_nanos() as i128)
            .with("which", (answer.name() == Some(NAMES[1])).into())
    }};
}

fn budget(budget: Budget) -> Answer {
    figures!(budget)
}

fn refused(denied: Denied) -> Answer {
    let retry_after = denied.retry_after().map_or(FOREVER, |wait| wait.as_nanos() as i128);
    Answer { outcome: Outcome::Refused(denied.reason()), ..figures!(denied) }
        .with("retry_after", retry_after)
}

fn passed(would_deny: Option<Denied>) -> Outcome {
    would_deny.map_or(Outcome::Yes, |denied| Outcome::WouldRefuse(denied.reason()))
}

fn admitted(tightest: Allowed, would_deny: Option<Denied>) -> Answer {
    Answer { outcome: passed(would_deny), ..figures!(tightest) }
}

fn allowed(allowed: Allowed) -> Answer {
    admitted(allowed, allowed.would_deny())
}
