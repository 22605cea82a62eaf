//! Counting what a replay decides, in memory that does not grow with the log.

mod distinct;
mod offenders;
mod timeline;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::Hash;
use std::time::Duration;

pub use distinct::Distinct;
pub use offenders::Offenders;
pub use timeline::{Counts, Timeline};

use crate::log::{Origin, Problem, UnixNanos};

/// Fixed, so that a log gives the same estimates each time.
const HASHER: ahash::RandomState = ahash::RandomState::with_seeds(1, 2, 3, 4);

#[derive(Default)]
pub struct Tally {
    pub timeline: Timeline,
    pub held: u64,
    pub longest_hold: Duration,
    /// Whether any time was finer than a second.
    pub has_fractions: bool,
    pub limits: Vec<LimitTally>,
    pub skipped: Skipped,
}

#[derive(Default)]
pub struct LimitTally {
    pub name: String,
    pub is_shadow: bool,
    /// Requests that lacked its key, and were limited by address.
    pub keyless: u64,
    /// Requests that were refused for lacking its key.
    pub refused_keyless: u64,
    pub timeline: Timeline,
    pub clients: Distinct,
    pub clients_refused: Distinct,
    pub offenders: Offenders,
}

impl LimitTally {
    pub fn add(&mut self, time: UnixNanos, key: &(impl Hash + Display), is_refused: bool) {
        let hash = HASHER.hash_one(key);
        self.timeline.add(time, is_refused);
        self.clients.add(hash);
        if is_refused {
            self.clients_refused.add(hash);
            self.offenders.add(hash, key, time);
        }
    }
}

/// For each problem, how many lines had it, and the first of them.
#[derive(Default)]
pub struct Skipped(pub BTreeMap<Problem, (u64, Origin)>);

impl Skipped {
    pub fn add(&mut self, problem: Problem, origin: Origin) {
        let (count, first) = self.0.entry(problem).or_insert((0, origin));
        (*count, *first) = (*count + 1, origin.min(*first));
    }
}
