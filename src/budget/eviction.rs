//! Forgetting keys in one shard: the idle ones, or the lightest near a newcomer.

use std::hint::select_unpredictable;
use std::ops::ControlFlow::{self, Break, Continue};

use super::group::{Group, TierShard, WhenFull};
use super::params::{BLOCKED, Version};
use super::weight::{BucketPolicy, EvictionPolicy, LogPolicy, RulePolicy, Weight};
use crate::algorithm::{Bucket, Pack};
use crate::key::Fingerprint;
use crate::sync::Relaxed;
use crate::table::{Occupants, Slot};
use crate::time::Nanos;

/// A full table evicts the lightest of this many nearby keys. It looks at twice as many if all are
/// out of budget, and up to `MAX_CANDIDATES` if all are blocked or hold permits.
const CANDIDATES: usize = 8;
pub(super) const MAX_CANDIDATES: usize = 64;
/// How many keys stand for a shard when deciding whether to sweep it.
pub(super) const SAMPLE: usize = 32;

/// Runs `$body` with the policy for a shard's rule at `$now`.
macro_rules! with_policy {
    ($group:expr, $shard:expr, $now:expr, $policy:ident => $body:expr) => {{
        let params = &$shard.params;
        if let Some(rule) = <Bucket>::unpack(params.rule) {
            let $policy = &BucketPolicy::new(rule, $now);
            $body
        } else if let Some(rule) = params.word_rule() {
            let $policy = &RulePolicy(rule, $now);
            $body
        } else {
            let rule = params.log_rule().expect("it is no word");
            let $policy = &LogPolicy { rule, logs: $group.logs(), now: $now };
            $body
        }
    }};
}

/// A key that might be evicted, as it was when it was weighed.
#[derive(Clone, Copy)]
struct Candidate {
    slot: Slot,
    value: u64,
    weight: Weight,
}

impl Candidate {
    /// Field by field, which keeps them in registers.
    #[inline(always)]
    fn or_lighter(self, other: Self) -> Self {
        let is_lighter = other.weight < self.weight;
        Self {
            slot: select_unpredictable(is_lighter, other.slot, self.slot),
            value: select_unpredictable(is_lighter, other.value, self.value),
            weight: select_unpredictable(is_lighter, other.weight, self.weight),
        }
    }
}

impl Group {
    /// Forgets the lightest key near the home of `hash`, and leaves its count to the caller. The
    /// error is the time at which that key becomes idle.
    pub(super) fn evict_near(
        &self,
        shard: &mut TierShard<'_>,
        hash: u64,
        now: Nanos,
        may_force: bool,
    ) -> Result<(), Option<Nanos>> {
        let may_force = may_force && self.when_full() == WhenFull::EvictLightest;
        with_policy!(self, shard, now, policy => loop {
            let lightest = self.lightest_near(policy, shard, hash, may_force);
            match lightest.weight {
                Weight::HOLDS_PERMITS => break Err(None),
                Weight::IDLE => {}
                _ if may_force => {}
                _ => break Err(Some(self.idle_at(policy, shard, lightest))),
            }
            // If its owner got in first, weigh them all again.
            if self.forget(policy, shard, lightest) {
                break Ok(());
            }
        })
    }

    /// It weighs as one that holds permits if there is no key at all.
    #[inline(always)]
    fn lightest_near(
        &self,
        policy: &impl EvictionPolicy,
        shard: &TierShard<'_>,
        hash: u64,
        may_force: bool,
    ) -> Candidate {
        let mut lightest =
            Candidate { slot: Slot::default(), value: 0, weight: Weight::HOLDS_PERMITS };
        let mut seen = 0;
        self.weigh_from(
            policy,
            (shard.keys.occupants(), shard.version),
            hash,
            #[inline(always)]
            |candidate| {
                (lightest, seen) = (lightest.or_lighter(candidate), seen + 1);
                let is_enough = match lightest.weight {
                    Weight::IDLE => true,
                    _ if seen < CANDIDATES => false,
                    weight if may_force && weight < Weight::OUT_OF_BUDGET => true,
                    weight if may_force && weight < Weight::BLOCKED => seen >= 2 * CANDIDATES,
                    _ => seen >= MAX_CANDIDATES,
                };
                if is_enough { Break(()) } else { Continue(()) }
            },
        );
        lightest
    }

    /// How many of a sample of the shard's keys are idle at `now`.
    pub(super) fn count_idle(&self, shard: &TierShard<'_>, now: Nanos) -> usize {
        // Any part of a shard is as good as another, but it must not be the same part each time.
        let start = now.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (mut seen, mut idle) = (0, 0);
        with_policy!(self, shard, now, policy => {
            self.weigh_from(policy, (shard.keys.occupants(), shard.version), start, |candidate| {
                (seen, idle) = (seen + 1, idle + usize::from(candidate.weight == Weight::IDLE));
                if seen < SAMPLE { Continue(()) } else { Break(()) }
            });
        });
        idle
    }

    /// Forgets the shard's keys that are idle at `now`.
    pub(super) fn sweep(&self, shard: &mut TierShard<'_>, now: Nanos) {
        let before = shard.keys.len();
        with_policy!(self, shard, now, policy => {
            self.weigh_from(policy, (shard.keys.occupants(), shard.version), 0, |candidate| {
                if candidate.weight == Weight::IDLE {
                    self.forget(policy, shard, candidate);
                }
                Continue(())
            });
        });
        self.keys.fetch_sub(before - shard.keys.len(), Relaxed);
    }

    /// Weighs a shard's keys in turn, from the home of `hash` on, until `visit` says to stop.
    #[inline(always)]
    fn weigh_from(
        &self,
        policy: &impl EvictionPolicy,
        (occupants, version): (Occupants<'_>, Version),
        hash: u64,
        mut visit: impl FnMut(Candidate) -> ControlFlow<()>,
    ) {
        let has_set_aside = !self.set_aside.is_empty();
        occupants.visit_from(
            hash,
            #[inline(always)]
            |slot, value| {
                let mut weight = policy.weigh(version.word(value));
                if value & BLOCKED != 0 || (has_set_aside && weight == Weight::IDLE) {
                    weight = weight.max(self.weigh_past(occupants.key_at(slot), policy.now()));
                }
                visit(Candidate { slot, value, weight })
            },
        );
    }

    /// What would be lost with a key apart from its word.
    #[cold]
    fn weigh_past(&self, key: Fingerprint, now: Nanos) -> Weight {
        match self.blocked_until(Some(key)) {
            until if until > now => Weight::BLOCKED.by_time(until),
            _ if self.set_aside.idle_at(key) > now => Weight::LIGHT,
            _ => Weight::IDLE,
        }
    }

    fn idle_at(
        &self,
        policy: &impl EvictionPolicy,
        shard: &TierShard<'_>,
        candidate: Candidate,
    ) -> Nanos {
        let key = shard.keys.occupants().key_at(candidate.slot);
        let past = self.blocked_until(Some(key)).max(self.set_aside.idle_at(key));
        policy.idle_at(shard.version.word(candidate.value)).max(past)
    }

    /// Tells if the key was still as it was weighed, and so is gone.
    #[inline(always)]
    fn forget(
        &self,
        policy: &impl EvictionPolicy,
        shard: &mut TierShard<'_>,
        Candidate { slot, value, weight }: Candidate,
    ) -> bool {
        let (key, word) = (shard.keys.occupants().key_at(slot), shard.version.word(value));
        let idle_at = (weight == Weight::IDLE).then(|| policy.idle_at(word).min(policy.now()));
        if !policy.evict(word, weight, || shard.keys.take_if(slot, key, value)) {
            return false;
        }
        match idle_at {
            Some(idle_at) => shard.keys.note_forgotten(idle_at),
            None => _ = self.forced_evictions.fetch_add(1, Relaxed),
        }
        // Once its slot is free, the key can come back in another tier, and be blocked there.
        self.forget_past(key, value & BLOCKED);
        shard.keys.free(slot, key);
        true
    }

    /// Forgets what is known of a key apart from its word.
    #[inline]
    pub(super) fn forget_past(&self, key: Fingerprint, mark: u64) {
        self.set_aside.forget(Some(key));
        if mark != 0 {
            self.blocks.force().set(Some(key), Default::default());
        }
    }
}
