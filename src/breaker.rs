//! A circuit breaker in one word, so that every change of state is one CAS.
//!
//! While closed, the word holds the latest outcomes, one bit each. While open, it holds the time at
//! which a probe may go. A call remembers how often the breaker had closed when it began, and its
//! outcome is dropped if that has changed: it tells of trouble that a probe has since seen end.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::error::or_panic;
use crate::quota::MAX_PERIOD;
use crate::sync::{Acquire, AtomicU64, Relaxed, Release};
use crate::time::{Nanos, nanos};
use crate::{Clock, ConfigError};

const MAX_WINDOW: u32 = 50;

/// Set unless the breaker is closed. The bits below are then the time from which a probe may go.
const OPEN: u64 = 1 << 63;
/// The word while the probe is out.
const PROBING: u64 = u64::MAX;
/// A closed word's outcomes: 1 for a bad one, the newest lowest, under a 1 that marks their number.
const OUTCOMES: u64 = (1 << (MAX_WINDOW + 1)) - 1;
const NO_OUTCOMES: u64 = 1;

/// The rest of a closed word: the low bits of the number of closings, which make a stale CAS fail.
fn tag(closings: u64) -> u64 {
    (closings << (MAX_WINDOW + 1)) & !OPEN
}

/// Stops calls to something that is failing, and lets one through now and then to see if it is back.
///
/// Clones share the state, and no operation takes a lock.
///
/// ```
/// use std::time::Duration;
/// use tickgate::{BreakerState, CircuitBreaker, ManualClock};
///
/// let clock = ManualClock::new();
/// let breaker = CircuitBreaker::builder().min_calls(2).clock(clock.clone()).build();
/// breaker.try_call()?.success();
/// breaker.try_call()?.failure();
/// assert_eq!(breaker.try_call().unwrap_err().retry_after(), Some(Duration::from_secs(5)));
///
/// clock.advance(Duration::from_secs(5));
/// let probe = breaker.try_call()?;
/// assert!(breaker.try_call().is_err());
/// probe.success();
/// assert_eq!(breaker.state(), BreakerState::Closed);
/// # Ok::<(), tickgate::BreakerOpen>(())
/// ```
#[derive(Clone)]
pub struct CircuitBreaker(Arc<Inner>);

struct Inner {
    word: AtomicU64,
    /// Written only by the probe, just before it closes the breaker.
    closings: AtomicU64,
    settings: Settings,
    min_calls: u32,
    clock: Clock,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    window: u32,
    failure_percent: u32,
    slow_after: Option<Duration>,
    open_for: Duration,
}

/// What a [`CircuitBreaker`] does with calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerState {
    /// All go.
    Closed,
    /// None goes.
    Open,
    /// One may go, or has gone, as a probe.
    HalfOpen,
}

impl CircuitBreaker {
    /// Starts a breaker that opens for 5 s when half of the last 20 calls, and of at least 10, failed.
    pub fn builder() -> BreakerBuilder {
        let settings = Settings {
            window: 20,
            failure_percent: 50,
            slow_after: None,
            open_for: Duration::from_secs(5),
        };
        BreakerBuilder { settings, min_calls: None, clock: None }
    }

    /// Lets a call go. Tell the guard how it went.
    ///
    /// # Errors
    ///
    /// If the breaker is open, or its probe is out.
    pub fn try_call(&self) -> Result<BreakerCall, BreakerOpen> {
        let inner = &*self.0;
        let role = loop {
            // Acquire: pairs with the Release in `end_probe`, so `closings` is as new as the word.
            let word = inner.word.load(Acquire);
            if word & OPEN == 0 {
                break Role::Counted(inner.era(word));
            } else if let wait @ (None | Some(1..)) = inner.wait(word) {
                return Err(BreakerOpen { retry_after: wait.map(Duration::from_nanos) });
            // Acquire: as above, for the probe that adds to `closings`.
            } else if inner.word.compare_exchange(word, PROBING, Acquire, Relaxed).is_ok() {
                break Role::Probe;
            }
        };
        let slow_at = inner.settings.slow_after.map(|slow| inner.after(slow));
        Ok(BreakerCall { inner: Arc::clone(&self.0), role, slow_at, failed: None })
    }

    /// The state at this moment.
    pub fn state(&self) -> BreakerState {
        // Relaxed: nothing else is read.
        match self.0.word.load(Relaxed) {
            word if word & OPEN == 0 => BreakerState::Closed,
            word if self.0.wait(word).is_some_and(|wait| wait > 0) => BreakerState::Open,
            _ => BreakerState::HalfOpen,
        }
    }
}

impl Inner {
    fn era(&self, word: u64) -> Era {
        // Relaxed: it is as new as the word, which was loaded with Acquire. If it is newer, the two
        // match no era, and the call is not counted.
        Era { tag: word & !OUTCOMES, closings: self.closings.load(Relaxed) }
    }

    /// How long an open word keeps the probe back. `None` if the probe is out.
    fn wait(&self, word: u64) -> Option<Nanos> {
        (word != PROBING).then(|| (word & !OPEN).saturating_sub(self.clock.now()))
    }

    fn after(&self, span: Duration) -> Nanos {
        let now = self.clock.now();
        self.clock.used(now);
        now.saturating_add(nanos(span))
    }

    fn opened(&self) -> u64 {
        OPEN | self.after(self.settings.open_for).min(!OPEN - 1)
    }

    fn count(&self, era: Era, is_bad: bool) {
        let Settings { window, failure_percent, .. } = self.settings;
        // Acquire: as in `try_call`. No Release: the outcomes publish nothing else.
        let _ = self.word.fetch_update(Acquire, Acquire, |word| {
            if self.era(word) != era {
                return None;
            }
            let calls = ((word & OUTCOMES).ilog2() + 1).min(window);
            let bad = (word << 1 | u64::from(is_bad)) & ((1 << calls) - 1);
            if calls >= self.min_calls && bad.count_ones() * 100 >= failure_percent * calls {
                return Some(self.opened());
            }
            // One more success among nothing but successes writes nothing.
            Some(era.tag | 1 << calls | bad).filter(|&next| next != word)
        });
    }

    /// Only the probe writes while it is out, so a store is enough.
    fn end_probe(&self, is_bad: Option<bool>) {
        let word = match is_bad {
            None => OPEN,
            Some(true) => self.opened(),
            // Relaxed: the store below publishes it.
            Some(false) => tag(self.closings.fetch_add(1, Relaxed) + 1) | NO_OUTCOMES,
        };
        // Release: publishes `closings`. Pairs with the Acquires in `try_call` and `count`.
        self.word.store(word, Release);
    }
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self::builder().build()
    }
}

impl fmt::Debug for CircuitBreaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CircuitBreaker").field("state", &self.state()).finish_non_exhaustive()
    }
}

/// A call that a [`CircuitBreaker`] let go.
///
/// Dropping it with no outcome says that the call was not made, or was given up. If it was the
/// probe, the next call may probe. If not, it counts only if it was already slow.
#[must_use = "a breaker learns only from `success` and `failure`"]
pub struct BreakerCall {
    inner: Arc<Inner>,
    role: Role,
    slow_at: Option<Nanos>,
    failed: Option<bool>,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    Counted(Era),
    Probe,
}

/// One stretch of being closed. The tag is in the word that a CAS compares; the count never wraps.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Era {
    tag: u64,
    closings: u64,
}

impl BreakerCall {
    /// The call worked. It still counts as a failure if it was [slow](BreakerBuilder::slow_after).
    pub fn success(mut self) {
        self.failed = Some(false);
    }

    /// The call failed.
    pub fn failure(mut self) {
        self.failed = Some(true);
    }
}

impl Drop for BreakerCall {
    fn drop(&mut self) {
        let is_slow = self.slow_at.is_some_and(|slow_at| self.inner.clock.now() > slow_at);
        let is_bad = self.failed.map(|failed| failed || is_slow);
        match self.role {
            Role::Probe => self.inner.end_probe(is_bad),
            Role::Counted(era) => {
                if let Some(is_bad) = is_bad.or(is_slow.then_some(true)) {
                    self.inner.count(era, is_bad);
                }
            }
        }
    }
}

impl fmt::Debug for BreakerCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BreakerCall").field("role", &self.role).finish_non_exhaustive()
    }
}

/// A [`CircuitBreaker`] refused a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BreakerOpen {
    retry_after: Option<Duration>,
}

impl BreakerOpen {
    /// How long until a probe may go. `None` while one is out.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

impl fmt::Display for BreakerOpen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.retry_after {
            Some(wait) => write!(f, "the circuit breaker is open; retry after {wait:?}"),
            None => f.write_str("the circuit breaker is waiting for its probe"),
        }
    }
}

impl Error for BreakerOpen {}

/// The settings of a [`CircuitBreaker`] that is yet to be built.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `build` is called"]
pub struct BreakerBuilder {
    settings: Settings,
    min_calls: Option<u32>,
    clock: Option<Clock>,
}

impl BreakerBuilder {
    /// How many of the latest calls are judged: from 1 to 50, and 20 by default.
    pub fn window(mut self, calls: u32) -> Self {
        self.settings.window = calls;
        self
    }

    /// How many calls must have ended since it closed before it can open: from 1 to the window, and
    /// half of the window by default.
    pub fn min_calls(mut self, calls: u32) -> Self {
        self.min_calls = Some(calls);
        self
    }

    /// The share of failed or slow calls at which it opens: from 1 to 100, and 50 by default.
    pub fn failure_percent(mut self, percent: u32) -> Self {
        self.settings.failure_percent = percent;
        self
    }

    /// Counts a call that takes longer than this as a failure. By default no call is slow.
    pub fn slow_after(mut self, duration: Duration) -> Self {
        self.settings.slow_after = Some(duration);
        self
    }

    /// How long it stays open before a probe may go: up to 366 days, and 5 s by default.
    pub fn open_for(mut self, duration: Duration) -> Self {
        self.settings.open_for = duration;
        self
    }

    /// Takes time from a [`Clock`] or a [`ManualClock`](crate::ManualClock) instead of the TSC.
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = Some(clock.into());
        self
    }

    /// Builds the breaker, closed.
    ///
    /// # Panics
    ///
    /// If a setting is out of range. Use [`try_build`](Self::try_build) for settings that come from
    /// outside the program.
    #[track_caller]
    pub fn build(self) -> CircuitBreaker {
        or_panic(self.try_build())
    }

    /// Builds the breaker, closed.
    ///
    /// # Errors
    ///
    /// If a setting is out of range.
    pub fn try_build(self) -> Result<CircuitBreaker, ConfigError> {
        let min_calls = self.min_calls.unwrap_or(self.settings.window.div_ceil(2));
        let settings = self.settings;
        for (name, value, most) in [
            ("window", settings.window, MAX_WINDOW),
            ("min_calls", min_calls, settings.window),
            ("failure_percent", settings.failure_percent, 100),
        ] {
            if !(1..=most).contains(&value) {
                let message = format!("expected `{name}` from 1 to {most}, found {value}");
                return Err(ConfigError::new(message));
            }
        }
        for (name, span) in
            [("open_for", Some(settings.open_for)), ("slow_after", settings.slow_after)]
        {
            if let Some(span) = span.filter(|span| span.is_zero() || nanos(*span) > MAX_PERIOD) {
                let found = humantime::format_duration(span);
                let message = format!("expected `{name}` from 1ns to 366 days, found {found}");
                return Err(ConfigError::new(message));
            }
        }
        Ok(CircuitBreaker(Arc::new(Inner {
            word: AtomicU64::new(NO_OUTCOMES),
            closings: AtomicU64::new(0),
            settings,
            min_calls,
            clock: self.clock.unwrap_or_default(),
        })))
    }
}
