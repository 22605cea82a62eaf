//! The queue of waiters for each budget.
//!
//! Only the waiter at the front holds a reservation. So a large cost is safe from those who come
//! later, and a waiter that gives up either has nothing to give back, or has the last charge, which
//! can be undone whole. Abandoned reservations never pile up.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::task::Waker;

use crate::algorithm::Op;
use crate::budget::{Budgets, Outcome};
use crate::sync::{AtomicU64, AtomicUsize, Mutex, Relaxed, lock};
use crate::table::Fingerprint;
use crate::time::{Nanos, saturate};

type ByKey = BTreeMap<Option<Fingerprint>, Line>;

#[derive(Default)]
pub(crate) struct WaitQueues {
    /// How many budgets have a line. Relaxed: the one ordering that matters, a new waiter against
    /// the release of a permit, goes through the budget's word, which the waiter always writes.
    pub(super) count: AtomicUsize,
    pub(super) by_key: Mutex<ByKey>,
    /// Where these lines come among those of other limiters; zero until that is first asked.
    pub(super) rank: AtomicU64,
}

#[derive(Default)]
pub(super) struct Line {
    /// The turns that belong here, queued or not yet.
    pub(super) turns: usize,
    /// The cost of those that have not been served.
    pub(super) cost: u128,
    lanes: BTreeMap<LaneId, Lane>,
    last_ticket: u64,
    front: Option<Place>,
    /// The front's reservation.
    pub(super) reserved: Option<Outcome>,
    /// Whether the front has been served, and is now waiting for another limit.
    pub(super) is_held_up: bool,
    /// When the last to leave the front went or gave up.
    pub(super) released_at: Nanos,
}

/// The concurrency limit that a lane's waiters will need next, if any.
pub(super) type LaneId = Option<usize>;

/// While one of its waiters stands aside for a permit, the rest of a lane waits behind it, and the
/// other lanes go on. The permit's holder may be in one of those.
#[derive(Default)]
struct Lane {
    by_ticket: BTreeMap<u64, Waker>,
    is_paused: bool,
}

/// Ordered by arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    ticket: u64,
    lane: LaneId,
}

impl Line {
    pub(super) fn take_ticket(&mut self, lane: LaneId) -> Place {
        self.last_ticket += 1;
        Place { ticket: self.last_ticket, lane }
    }

    /// Keeps `waker` for the waiter at `place`, and tells if that is the front.
    pub(super) fn stand(&mut self, place: Place, waker: &Waker) -> bool {
        let lane = self.lanes.entry(place.lane).or_default();
        lane.by_ticket.entry(place.ticket).or_insert_with(|| waker.clone()).clone_from(waker);
        if !lane.is_paused {
            // The front is vacant only while nobody else may take it.
            self.front.get_or_insert(place);
        }
        self.is_front(place)
    }

    pub(super) fn is_front(&self, place: Place) -> bool {
        self.front == Some(place)
    }

    /// Takes the waiter out, and returns its waker and that of whoever that brings to the front.
    pub(super) fn leave(&mut self, place: Place) -> (Option<Waker>, Option<Waker>) {
        let lane = self.lanes.get_mut(&place.lane);
        let own = lane.and_then(|lane| lane.by_ticket.remove(&place.ticket));
        if self.is_front(place) {
            (self.front, self.is_held_up) = (None, false);
        } else if self.front.is_some() {
            return (own, None);
        }
        let open = self.lanes.iter().filter(|(_, lane)| !lane.is_paused);
        self.front = open
            .filter_map(|(&id, lane)| {
                Some(Place { ticket: *lane.by_ticket.keys().next()?, lane: id })
            })
            .min();
        (own, self.front_waker())
    }

    pub(super) fn pause(&mut self, lane: LaneId, is_paused: bool) {
        self.lanes.entry(lane).or_default().is_paused = is_paused;
    }

    /// Whether a waiter in `lane` cannot be served by `deadline`, as against those ahead of it
    /// being due and only late to wake.
    pub(super) fn is_stuck(&self, lane: LaneId, deadline: Nanos) -> bool {
        self.is_held_up
            || self.reserved.is_some_and(|front| front.receipt.due > deadline)
            || self.lanes.get(&lane).is_some_and(|lane| lane.is_paused)
    }

    /// The cost that is waiting and is not yet in the budget.
    pub(super) fn unreserved(&self) -> u64 {
        saturate(self.cost - self.reserved.map_or(0, |front| u128::from(front.receipt.cost)))
    }

    fn front_waker(&self) -> Option<Waker> {
        let Place { ticket, lane } = self.front?;
        self.lanes.get(&lane)?.by_ticket.get(&ticket).cloned()
    }
}

impl WaitQueues {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    pub(super) fn has_waiters(&self, key: Option<Fingerprint>) -> bool {
        !self.is_empty() && lock(&self.by_key).contains_key(&key)
    }

    /// Runs `change`, which may free budget for `keys`, and has their waiters reserve afresh. It
    /// takes no lock if nobody waits. A waiter that reserves meanwhile keeps the time that it got.
    #[inline(always)]
    pub(crate) fn around<T>(
        &self,
        store: &Budgets,
        keys: impl RangeBounds<Option<Fingerprint>> + Clone,
        change: impl FnOnce() -> T,
    ) -> T {
        if !self.is_empty() {
            recall(&mut lock(&self.by_key), store, keys.clone());
        }
        let result = change();
        if !self.is_empty() {
            self.wake(keys);
        }
        result
    }

    /// As `around`, for a rare change that no waiter may sleep through. Nobody reserves meanwhile.
    pub(crate) fn held_around<T>(
        &self,
        store: &Budgets,
        keys: impl RangeBounds<Option<Fingerprint>> + Clone,
        change: impl FnOnce() -> T,
    ) -> T {
        let mut by_key = lock(&self.by_key);
        recall(&mut by_key, store, keys.clone());
        let result = change();
        drop(by_key);
        if !self.is_empty() {
            self.wake(keys);
        }
        result
    }

    #[cold]
    fn wake(&self, keys: impl RangeBounds<Option<Fingerprint>>) {
        let fronts: Vec<_> =
            lock(&self.by_key).range(keys).filter_map(|(_, line)| line.front_waker()).collect();
        fronts.into_iter().for_each(Waker::wake);
    }
}

#[cold]
fn recall(by_key: &mut ByKey, store: &Budgets, keys: impl RangeBounds<Option<Fingerprint>>) {
    for (key, line) in by_key.range_mut(keys) {
        line.reserved.take_if(|reserved| store.run(*key, Op::Undo(reserved.receipt)).changed());
    }
}
