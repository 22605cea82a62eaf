//! Keys that are refused until a set time, whatever their budget.
//!
//! The time is in a `BlockTable`, and the top bit of the key's stored value says to look there.
//! To a quick path such a value is a vast debt, so no other key pays anything for blocks.

use super::block_table::Block;
use super::budgets::Budgets;
use super::group::Group;
use super::overrides::Place;
use super::params::{BLOCKED, Version};
use super::room::Room;
use crate::algorithm::{Figures, Op, Outcome, Reason, Receipt, Verdict};
use crate::key::Fingerprint;
use crate::sync::Relaxed;
use crate::table::Cell;
use crate::time::{HORIZON, Nanos};

impl Group {
    pub(super) fn block(&self, key: Option<Fingerprint>) -> Block {
        self.blocks.get().map_or_else(Block::default, |blocks| blocks.get(key))
    }

    /// Zero if the key is not blocked.
    pub(super) fn blocked_until(&self, key: Option<Fingerprint>) -> Nanos {
        self.block(key).until()
    }
}

impl Budgets {
    /// Refuses the key for `time`, unless it is already blocked for longer. Tells if there was room
    /// to track it.
    pub(crate) fn block_for(&self, key: Option<Fingerprint>, time: Nanos) -> bool {
        let block = Block { blocked_until: self.now() + time.min(HORIZON), locked_until: 0 };
        time == 0 || self.without_stripes(|| self.add_block(key, block))
    }

    /// Whether `block_for` is holding the key back. A lockout does not count.
    #[cfg(feature = "tower")]
    pub(crate) fn is_blocked(&self, key: Option<Fingerprint>) -> bool {
        self.group.get().is_some_and(|group| group.block(key).blocked_until > self.now())
    }

    /// Blocks each key that runs out for `time`, in every tier. Zero turns that off.
    pub(crate) fn set_lockout(&self, time: Nanos) {
        let group = self.group();
        self.without_stripes(|| {
            let _changing = group.lock_changes();
            group.lockout.store(time.min(HORIZON), Relaxed);
            for params in group.tiers.iter().map(|tier| &tier.params).chain([&self.own]) {
                params.set_flags(&params.lock(), Version::GENERAL, time > 0);
            }
        });
    }

    pub(crate) fn add_block(&self, key: Option<Fingerprint>, new: Block) -> bool {
        self.edit_block(key, true, |old| old.merged(new))
    }

    /// The latest that a lockout ends if it starts by `now`. Each reservation can add another.
    pub(crate) fn one_lockout_after(&self, now: Nanos) -> Nanos {
        if self.lockout() == 0 { Nanos::MAX } else { now + self.lockout() }
    }

    /// While this is on, the key's checks are refused. Its queue can then take its reservation out
    /// and put it back, and no check takes the tokens in between.
    pub(crate) fn keep_for_waiters(&self, key: Option<Fingerprint>, is_on: bool) {
        self.group().blocks.force().keep_for_waiters(key, is_on);
        self.edit_block(key, false, |block| block);
    }

    /// For a reset: forgets the key's block, and its accounts under earlier quotas.
    pub(crate) fn clear_past(&self, key: Option<Fingerprint>) {
        self.group().set_aside.forget(key);
        if self.group().blocked_until(key) != 0 {
            self.edit_block(key, false, |_| Block::default());
        }
    }

    /// After an op that changed a budget: starts or lifts a lockout.
    #[inline]
    pub(super) fn apply_lockout(&self, key: Option<Fingerprint>, op: Op, outcome: &mut Outcome) {
        if self.lockout() == 0 {
            return;
        }
        let end_lockout_at = |locked_until| {
            self.edit_block(key, false, |block| Block { locked_until, ..block });
        };
        match op {
            // A waiter's reservation can still move, so its queue decides when it serves it.
            Op::Serve { .. } => {}
            // Only the lockout that this charge started goes with it.
            Op::Undo(of) if self.is_locked_out_by(key, of) => {
                let has_ended = of.was_blocked_until <= outcome.now.max(1);
                end_lockout_at(if has_ended { 0 } else { of.was_blocked_until });
            }
            Op::Undo(_) => {}
            _ if op.spends_or_asks() => _ = self.lock_out_if_spent(key, outcome),
            _ if outcome.verdict.remaining() > 0 && self.group().block(key).locked_until != 0 => {
                end_lockout_at(0);
            }
            _ => {}
        }
    }

    /// Whether the key's lockout is the one that this charge started.
    pub(super) fn is_locked_out_by(&self, key: Option<Fingerprint>, charge: Receipt) -> bool {
        charge.was_blocked_until != 0
            && self.group().block(key).locked_until == charge.due + self.lockout()
    }

    /// Starts a lockout if the charge leaves nothing when its request goes, and tells if it did.
    pub(crate) fn lock_out_if_spent(
        &self,
        key: Option<Fingerprint>,
        outcome: &mut Outcome,
    ) -> bool {
        let (time, verdict) = (self.lockout(), &outcome.verdict);
        if time == 0 || !outcome.changed() || outcome.remaining_when_due() > 0 {
            return false;
        }
        let until = outcome.receipt.due + time;
        let left = until.saturating_sub(outcome.now);
        let figures = Figures {
            limit: verdict.limit(),
            remaining: 0,
            reset_after: verdict.reset_after().max(left),
            retry_after: verdict.retry_after().map(|wait| wait.max(left)),
        };
        outcome.verdict = Verdict::of(figures, None);
        outcome.receipt.was_blocked_until = self.group().block(key).locked_until.max(1);
        self.add_block(key, Block { blocked_until: 0, locked_until: until })
    }

    #[inline]
    fn lockout(&self) -> Nanos {
        self.group.get().filter(|_| !self.gives_permits()).map_or(0, |it| it.lockout.load(Relaxed))
    }

    /// Runs `op` on a value that has the mark. `run` applies an op at the later of now and a time.
    pub(super) fn run_blocked(
        &self,
        key: Option<Fingerprint>,
        op: Op,
        run: impl Fn(Op, Nanos) -> Option<Outcome>,
    ) -> Option<Outcome> {
        let (until, now) = (self.group().blocked_until(key), self.now());
        if until <= now {
            if let Op::Take { cost: 1.., .. } | Op::TakeUpTo { .. } = op
                && self.group().blocks.force().is_kept_for_waiters(key)
            {
                let limit = run(Op::look(0), 0)?.verdict.limit();
                let verdict = Verdict::refused(Reason::RateExceeded, limit, Some(0));
                return Some(Outcome::untouched(verdict, now));
            }
            let outcome = run(op.delayed(until, 0), 0)?;
            if outcome.changed() {
                self.edit_block(key, false, |block| {
                    if block.until() > now { block } else { Block::default() }
                });
            }
            return Some(outcome);
        }
        let Some((cost, max_wait)) = op.request() else { return run(op, 0) };
        let left = until - now;
        // Permits cannot be dated ahead, so their waiters try again when the block ends.
        let waits = cost > 0 && max_wait >= left && !self.gives_permits();
        let outcome =
            if waits { run(op.delayed(until, left), until)? } else { run(Op::look(cost), 0)? };
        let verdict = outcome.verdict;
        let ahead = if waits { outcome.now.saturating_sub(now) } else { 0 };
        let (refusal, retry_after) = match verdict.refusal {
            Some(Reason::CostTooLarge) => (verdict.refusal, None),
            None if waits || cost == 0 => (None, Some(left)),
            None => (Some(Reason::Blocked), Some(left)),
            Some(_) => {
                let wait = verdict.retry_after().unwrap_or(0).saturating_add(ahead);
                (Some(Reason::Blocked), Some(wait.max(left)))
            }
        };
        let reset_after = verdict.reset_after().saturating_add(ahead).max(left);
        let figures = Figures { limit: verdict.limit(), remaining: 0, reset_after, retry_after };
        let verdict =
            Verdict { word: outcome.remaining_when_due(), ..Verdict::of(figures, refusal) };
        Some(Outcome { verdict, now, ..outcome })
    }

    /// Changes the key's block and its mark together. With `adds`, a key that is not tracked starts
    /// to be. Tells if the key is tracked.
    fn edit_block(
        &self,
        key: Option<Fingerprint>,
        adds: bool,
        edit: impl Fn(Block) -> Block,
    ) -> bool {
        let group = self.group();
        // The caller holds whichever lock keeps the value in its cell.
        let write = |cell: Cell<'_>| {
            let (block, blocks) = (edit(group.block(key)), group.blocks.force());
            // The times come before the mark, and go after it, since it sends checks to them.
            let is_blocked = block.until() != 0;
            if is_blocked {
                blocks.set(key, block);
            }
            let mark = if is_blocked || blocks.is_kept_for_waiters(key) { BLOCKED } else { 0 };
            while cell
                .load()
                .is_some_and(|value| cell.replace(value, value & !BLOCKED | mark).is_err())
            {
            }
            if !is_blocked {
                blocks.set(key, block);
            }
            true
        };
        let write_beside = |place: Place<'_>| {
            let _unchanging = place.params.lock();
            write(place.cell)
        };
        let Some((key, tier)) = key.zip(self.tier.as_deref()) else {
            return write_beside(Place::beside(&self.own));
        };
        self.with_room(key, |attempt| {
            let mut home = self.lock_home(key);
            if let Some(place) = group.overrides.get().and_then(|overrides| overrides.get(key)) {
                return Ok(write_beside(place));
            }
            match home.tier_of(key) {
                Some(holder) => home.with_shard(holder, key, |shard| {
                    shard.keys.cell(key).map(write).ok_or(Room::Moved)
                }),
                None if !adds => Ok(false),
                None => home.with_shard(tier, key, |shard| {
                    let state = self.first_state(tier, shard).ok_or(Room::Moved)?;
                    match self.make_room(shard, key.hash, self.now(), attempt) {
                        Room::Made => {
                            shard.keys.insert(key, group.attach((state, 0), shard.version))
                        }
                        Room::Full(_) => return Ok(false),
                        retry => return Err(retry),
                    }
                    Ok(shard.keys.cell(key).is_some_and(write))
                }),
            }
        })
    }
}
