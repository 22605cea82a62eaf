//! The rules file through plain calls, and the features `serde` and `metrics`.

mod errors;
mod format;
mod matching;
mod metrics;
mod mutated;
mod named;
mod on_call;
mod reload;
mod restart;
mod serde;
mod sites;
mod support;
mod watch;
