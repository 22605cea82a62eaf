//! A limiter's rule and clock, and how the rule changes while checks go on.
//!
//! Rules sit in a small ring, and `version` names the one in force. A word is stored XORed with its
//! version, whose top bit flips at each change. So a reader can tell a word of the previous rule,
//! and converts it there and then. The thread that changes the rule visits every word before it may
//! change it again, so no word is ever two versions old. Checks never wait for it.

use std::array;

use super::sighting::{Outcome, Reading, Sighting};
use crate::algorithm::{AnyRule, MAX_WORD, Op, Pack, Packed, Params, Rule, Word};
use crate::clock::Clock;
use crate::sync::{Acquire, AtomicU64, Relaxed, Release, fence};
use crate::table::Cell;
use crate::time::{HORIZON, Nanos};

/// The rule in force, the one before it, the one being written, and one to make a power of two.
const RING: usize = 4;

/// Names a rule. Below the top bit it moves in a large step, so that a CAS from two versions ago
/// cannot succeed; the step's low byte is the size of one slot of the ring.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Version(pub(super) u64);

impl Version {
    const STEP: u64 = 0x1e37_79b9_7f4a_7c00 | size_of::<Params>() as u64;

    fn moved(self, by: u64) -> Self {
        Self((!self.0 & !MAX_WORD) | (self.0.wrapping_add(by) & MAX_WORD))
    }

    #[inline(always)]
    fn slot(self) -> usize {
        self.0 as usize / size_of::<Params>() % RING
    }

    /// A word of this version as a cell holds it.
    #[inline(always)]
    pub(super) fn tag(self, word: Word) -> u64 {
        word ^ self.0
    }

    /// The word in a cell's value, if it is of this version and not of the one before or after.
    #[inline(always)]
    pub(super) fn untag(self, value: u64) -> Option<Word> {
        Some(value ^ self.0).filter(|&word| word <= MAX_WORD)
    }
}

#[repr(C, align(64))] // Each rule on one cache line.
pub(crate) struct Meter {
    ring: [[AtomicU64; 8]; RING],
    version: AtomicU64,
    pub(crate) clock: Clock,
    /// The clock's reading when the limiter was built.
    pub(crate) origin: Nanos,
}

/// A word and its rule, read together.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot {
    pub(crate) rule: AnyRule,
    pub(crate) version: Version,
    pub(crate) word: Word,
}

impl Snapshot {
    /// The value that the cell held.
    pub(super) fn value(&self) -> u64 {
        self.version.tag(self.word)
    }
}

impl Meter {
    pub(super) fn new(params: Params, clock: Clock, origin: Nanos) -> Self {
        let ring = array::from_fn(|_| params.map(AtomicU64::new));
        Self { ring, version: AtomicU64::new(0), clock, origin }
    }

    #[inline(always)]
    pub(crate) fn now(&self) -> Nanos {
        self.since_origin(self.clock.now())
    }

    pub(crate) fn fresh_now(&self) -> Nanos {
        self.since_origin(self.clock.fresh())
    }

    #[inline(always)]
    pub(crate) fn since_origin(&self, reading: Nanos) -> Nanos {
        let now = reading.wrapping_sub(self.origin);
        if now <= HORIZON { now } else { clamp(reading, self.origin) }
    }

    #[inline(always)]
    pub(super) fn reading_at(&self, now: Nanos) -> Nanos {
        now + self.origin
    }

    /// Puts a rule in force. The caller is the only one to do so, and then visits every word.
    pub(super) fn publish(&self, params: Params) {
        let version = self.version().moved(Version::STEP);
        for (place, part) in self.ring[version.slot()].iter().zip(params) {
            // Release: a slow reader that takes this for part of an older rule will, past its
            // fence in `is_current`, see that the version has moved on.
            place.store(part, Release);
        }
        // Release: publishes the rule. Pairs with the Acquire in `version`.
        self.version.store(version.0, Release);
    }

    #[inline(always)]
    fn version(&self) -> Version {
        Version(self.version.load(Acquire))
    }

    /// The version in force, if its rule seems to be an `R`.
    #[inline(always)]
    pub(crate) fn version_if<R: Pack>(&self) -> Option<Version> {
        let version = self.version();
        let head = self.part(version, 0);
        R::unpack([head, 0, 0, 0, 0, 0]).map(|_| version)
    }

    /// The rule of `version`, if it is an `R` and is still in force. Every word that was loaded
    /// before this call is then of that version or the one before.
    #[inline(always)]
    pub(super) fn rule_of<R: Pack>(&self, version: Version) -> Option<R> {
        R::unpack(self.packed_if_current(version)?)
    }

    #[inline(always)]
    pub(crate) fn packed_if_current(&self, version: Version) -> Option<Packed> {
        let packed = self.packed(version);
        self.is_current(version).then_some(packed)
    }

    #[inline(always)]
    fn packed(&self, version: Version) -> Packed {
        let part = |nth| self.part(version, nth);
        [part(0), part(1), part(2), part(3), part(4), part(5)]
    }

    /// The rule in force, which must be an `R`.
    #[inline]
    pub(crate) fn rule<R: Pack>(&self) -> (R, Version) {
        loop {
            let version = self.version();
            if let Some(rule) = self.rule_of(version) {
                return (rule, version);
            }
        }
    }

    /// The quota's count and period. During a change they may be one from each quota.
    #[cfg(feature = "tower")]
    pub(super) fn rate(&self) -> (u64, Nanos) {
        let version = self.version();
        (self.part(version, 6), self.part(version, 7))
    }

    /// Reads the word, and first converts it if it is of the previous rule. `None` if the key has
    /// left the cell.
    #[inline(always)]
    pub(crate) fn read(&self, cell: Cell<'_>) -> Option<Snapshot> {
        loop {
            let version = self.version();
            let value = cell.load()?;
            match (self.rule_of(version), version.untag(value)) {
                (Some(rule), Some(word)) => return Some(Snapshot { rule, version, word }),
                (Some(rule), None) => self.convert(cell, value, &rule, version),
                (None, _) => {}
            }
        }
    }

    #[cold]
    fn convert(&self, cell: Cell<'_>, value: u64, new: &AnyRule, version: Version) {
        let previous = version.moved(Version::STEP.wrapping_neg());
        let old = AnyRule::unpack(self.packed(previous));
        if let Some(old) = old.filter(|_| self.is_current(version)) {
            // The clock is read after the word, so all that was charged to it is in the past,
            // however long the change has taken. Losing the CAS means a new look either way.
            let converted = new.convert(&old, previous.tag(value), self.fresh_now());
            let _ = cell.replace(value, version.tag(converted));
        }
    }

    /// Runs `op` on the cell, whatever its rule. `None` if the key has left it.
    pub(super) fn run(&self, cell: Cell<'_>, op: Op) -> Option<Outcome> {
        loop {
            let seen = self.read(cell)?;
            let sighting =
                Sighting { meter: self, cell, version: seen.version, value: seen.value() };
            if let Some(outcome) = sighting.run_at::<AnyRule>(op, self.fresh_now(), Reading::Fresh)
            {
                return Some(outcome);
            }
        }
    }

    /// If so, the rules and words read since `version` was are whole, and of no later version.
    #[inline(always)]
    pub(super) fn is_current(&self, version: Version) -> bool {
        // Acquire fence: pairs with the Release of a rule's parts in `publish`. Relaxed after it.
        fence(Acquire);
        self.version.load(Relaxed) == version.0
    }

    #[inline(always)]
    fn part(&self, version: Version, nth: usize) -> u64 {
        // Relaxed: `is_current` vouches for it afterwards.
        self.ring[version.slot()][nth].load(Relaxed)
    }
}

/// Out of line, since only a test's clock goes before the origin or past the horizon.
#[cold]
#[inline(never)]
fn clamp(reading: Nanos, origin: Nanos) -> Nanos {
    reading.saturating_sub(origin).min(HORIZON)
}
