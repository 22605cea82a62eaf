//! The algorithms, as pure functions from (word, now, cost) to a new word or a refusal.
//!
//! A [`Rule`] is an algorithm with its numbers worked out. An [`Op`] is a verb, written once over
//! any rule. Nothing here knows of atomics, clocks or keys.

mod any;
mod bucket;
#[cfg(feature = "calendar")]
mod calendar;
mod carry;
mod in_flight;
mod log;
mod op;
mod outcome;
mod params;
mod rule;
mod saved;
mod settings;
mod sliding_window;
mod supply;
#[cfg(test)]
mod tests;
mod verdict;
mod warm_up;
#[cfg(feature = "calendar")]
mod zone;

pub(crate) use any::{AnyRule, Unlimited};
pub(crate) use bucket::Bucket;
#[cfg(feature = "calendar")]
pub(crate) use bucket::CalendarWindow;
pub(crate) use carry::{Account, State};
pub(crate) use in_flight::InFlight;
pub(crate) use log::{Log, LogRule};
pub(crate) use op::{Op, Receipt, Step};
pub(crate) use outcome::Outcome;
pub(crate) use params::{Correction, Params};
pub(crate) use rule::{MAX_WORD, Pack, Packed, Rule, Tokens, Word, tokens};
pub(crate) use saved::{SavedAt, SavedRule};
#[cfg(feature = "__request")]
pub(crate) use settings::Family;
pub(crate) use settings::Kind;
pub use settings::{
    Algorithm, Concurrency, FixedWindow, Gcra, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket,
    WarmUp,
};
pub(crate) use sliding_window::TwoWindows;
pub(crate) use supply::Steady;
pub use verdict::Reason;
pub(crate) use verdict::{DEGRADED, Figures, Verdict};
pub(crate) use warm_up::Ramp;
