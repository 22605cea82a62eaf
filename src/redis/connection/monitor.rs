//! How Redis has been answering: the round trip, the deadline that follows it, and what is down.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::redis::error::RedisError;
use crate::sync::{AtomicU64, Mutex, Relaxed, lock};
use crate::time::nanos;
use crate::{KeyedLimiter, Quota, WhenFull};

/// The default deadline is this, plus two round trips.
const MIN_DEADLINE: Duration = Duration::from_millis(20);
/// The most that the default deadline can be, and what it is until there is a connection.
const MAX_DEADLINE: Duration = Duration::from_secs(1);
/// The round trip is the shortest of this many, so that a pause does not stretch the deadline.
const SAMPLES: usize = 4;
const MAX_ANSWERS: usize = 4_096;

/// Its atomics are all Relaxed: each is a number that publishes nothing else.
pub(in crate::redis) struct Monitor {
    /// The deadline that the user set.
    pub(super) fixed_deadline: Option<Duration>,
    default_deadline: AtomicU64,
    /// A bit for each route that is down. A route is the server, or a run of a cluster's slots.
    down: AtomicU64,
    /// How many answers have come. It is written under the lock.
    answered: AtomicU64,
    recent: Mutex<Recent>,
    /// Lets each message into the log once a minute.
    warnings: KeyedLimiter<Arc<str>>,
}

#[derive(Default)]
struct Recent {
    round_trips: VecDeque<Duration>,
    /// Answers by their count and ticket, without those that a later one of a lower ticket hides.
    answers: VecDeque<(u64, u64)>,
    last_error: Option<RedisError>,
}

impl Monitor {
    pub(super) fn new(fixed_deadline: Option<Duration>) -> Self {
        let warnings = KeyedLimiter::builder(Quota::per_minute(1)).max_keys(16);
        Self {
            fixed_deadline,
            default_deadline: AtomicU64::new(nanos(MAX_DEADLINE)),
            down: AtomicU64::new(0),
            answered: AtomicU64::new(0),
            recent: Mutex::default(),
            warnings: warnings.when_full(WhenFull::Refuse).build(),
        }
    }

    pub(in crate::redis) fn deadline(&self) -> Duration {
        self.fixed_deadline.unwrap_or(Duration::from_nanos(self.default_deadline.load(Relaxed)))
    }

    pub(in crate::redis) fn round_trip(&self) -> Option<Duration> {
        lock(&self.recent).round_trips.iter().copied().min()
    }

    /// Connecting takes several round trips, and is not a failure.
    pub(super) fn note_connecting(&self) {
        self.default_deadline.store(nanos(MAX_DEADLINE), Relaxed);
    }

    /// Notes an answer, which is progress for the requests from `ticket` on.
    pub(super) fn note_answer(&self, ticket: u64, round_trip: Duration) {
        let mut recent = lock(&self.recent);
        let Recent { round_trips, answers, .. } = &mut *recent;
        round_trips.truncate(SAMPLES - 1);
        round_trips.push_front(round_trip);
        let shortest = round_trips.iter().fold(round_trip, |shortest, &other| shortest.min(other));
        self.default_deadline.store(nanos(MAX_DEADLINE.min(MIN_DEADLINE + 2 * shortest)), Relaxed);

        answers.truncate(answers.partition_point(|&(_, earlier)| earlier < ticket));
        if answers.len() == MAX_ANSWERS {
            answers.pop_front();
        }
        answers.push_back((self.answered.fetch_add(1, Relaxed), ticket));
    }

    pub(super) fn answered(&self) -> u64 {
        self.answered.load(Relaxed)
    }

    /// Whether anything ahead of `ticket` has been answered since `answered` gave `since`.
    pub(super) fn has_progressed(&self, ticket: u64, since: u64) -> bool {
        let answers = &lock(&self.recent).answers;
        let first = answers.get(answers.partition_point(|&(count, _)| count < since));
        first.is_some_and(|&(_, lowest)| lowest <= ticket)
    }

    /// The routes that are down, a bit for each.
    #[inline]
    pub(in crate::redis) fn down(&self) -> u64 {
        self.down.load(Relaxed)
    }

    /// Tells whether the route was up.
    pub(super) fn mark_down(&self, route: u64) -> bool {
        self.down.fetch_or(route, Relaxed) & route == 0
    }

    pub(in crate::redis) fn mark_up(&self, routes: u64) {
        self.down.fetch_and(!routes, Relaxed);
    }

    pub(super) fn note_error(&self, error: &RedisError) {
        if self.warnings.check(&error.0).is_ok() {
            log::warn!(target: "tickgate::redis", "{error}");
        }
        lock(&self.recent).last_error = Some(error.clone());
    }

    pub(in crate::redis) fn last_error(&self) -> Option<RedisError> {
        lock(&self.recent).last_error.clone()
    }
}
