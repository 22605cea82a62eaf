//! All that a limit knows of one key: its account, the accounts that it has left, and its block.

use tickgate::Reason;

use super::Lean;
use super::account::{Account, State, TOKEN, div_ceil};
use crate::verbs::{Answer, FOREVER, Kind, Nanos, Outcome, Setting, Store};

const MAX_SET_ASIDE: usize = 4;

#[derive(Clone)]
pub struct Key {
    pub tier: usize,
    pub is_overridden: bool,
    pub account: Account,
    /// The latest first. They go on refilling.
    pub set_aside: Vec<SetAside>,
    /// The end of the latest `block_for`.
    barred_until: Nanos,
    /// The end of the latest lockout.
    locked_until: Nanos,
    has_left_a_log: bool,
    /// Whether all that can be told is the most that remains.
    is_vague: bool,
    /// How often its quota has changed.
    pub moves: usize,
    /// Names the last thing that was done to the account.
    pub edit: usize,
}

#[derive(Clone)]
pub struct SetAside {
    pub account: Account,
    since: Nanos,
    /// Whether the quotas since have had no room for all that it holds.
    is_cut: bool,
}

/// A cost that was spent, and the key as that left it.
pub struct Charge {
    pub cost: i128,
    pub at: Nanos,
    pub after: Key,
}

impl Charge {
    /// An unlimited quota charges nothing.
    pub fn new(cost: i128, at: Nanos, after: Key) -> Self {
        Self { cost: if after.account.state == State::Uncounted { 0 } else { cost }, at, after }
    }
}

impl Key {
    pub fn new(setting: Setting, lean: Lean) -> Self {
        let (account, set_aside) = (Account::new(setting, lean), Vec::new());
        Self {
            tier: 0,
            is_overridden: false,
            account,
            set_aside,
            barred_until: 0,
            locked_until: 0,
            has_left_a_log: false,
            is_vague: false,
            moves: 0,
            edit: 0,
        }
    }

    /// The new account is the largest carry of the current one, and of those set aside that count.
    pub fn change_quota(&mut self, setting: Setting, now: Nanos) {
        let (old, new) = (self.account.clone(), Account::new(setting, self.account.lean));
        self.moves += 1;
        if old.is_like(&new) {
            return self.account = old.carried_into(new, now);
        }
        // A quota of zero, or an unlimited one, is a pause: the key goes on from the account before it.
        let [was_paused, pauses] = [&old, &new].map(|account| account.state == State::Uncounted);
        if was_paused && pauses {
            return self.account = new;
        }
        let before_pause = self.set_aside.first().filter(|_| was_paused);
        let last = before_pause.map_or(&old, |latest| &latest.account).clone();
        self.set_aside.retain(|earlier| !earlier.account.is_idle(now));
        let earlier = self.set_aside.iter().filter(|earlier| {
            earlier.account.is_like(&new)
                || (earlier.is_cut && earlier.account.period == new.period && !last.is_like(&new))
                || old.lean.knows_more()
        });
        let carried = last.carried_into(new.clone(), now);
        self.account = earlier.fold(carried, |most, earlier| most.merged(&earlier.account, now));

        // A log that keeps its period keeps all its entries, so there is nothing to come back to.
        let are_logs = [&old, &new].map(|account| matches!(account.state, State::Log(_)));
        let is_same_log = are_logs == [true; 2] && old.period == new.period;
        self.has_left_a_log |= are_logs[0] && !is_same_log;
        // Redis merges windows and keeps old entries, so only the least that is spent can be told.
        let is_merged = !self.set_aside.is_empty() || (are_logs[1] && self.has_left_a_log);
        let has_shape = matches!(new.state, State::Windows(_) | State::Log(_));
        self.is_vague |= old.lean.store == Store::Redis && is_merged && has_shape;
        if self.is_vague && old.lean.is_strict {
            self.account.spend(now, new.burst.min(u32::MAX.into()));
        }

        let is_cut = |account: &Account| account.is_cut_in(&self.account, now);
        self.set_aside.retain(|earlier| !earlier.account.is_like(&new));
        for earlier in self.set_aside.iter_mut().filter(|it| it.account.period == new.period) {
            earlier.is_cut &= is_cut(&earlier.account);
        }
        // A key that has yet to spend does not keep its starting level for a quota that comes back.
        if (!old.is_idle(now) || (pauses && !self.set_aside.is_empty()))
            && (self.edit > 0 || old.lean.is_strict)
            && (!is_same_log || old.lean.knows_more())
            && old.kind != Kind::Concurrency
        {
            // If an earlier account holds just as much, rounding decides.
            let is_cut =
                old.lean.pick(is_cut(&old), old.is_cut_in(&old.carried_into(new, now), now));
            self.set_aside.insert(0, SetAside { is_cut, account: old, since: now });
            self.set_aside.truncate(MAX_SET_ASIDE);
        }
    }

    pub fn is_idle(&self, now: Nanos) -> bool {
        self.account.is_idle(now) && self.set_aside.iter().all(|it| it.account.is_idle(now))
    }

    pub fn save(&mut self, now: Nanos) {
        self.account.save(now);
        self.set_aside.iter_mut().for_each(|earlier| earlier.account.save(now));
    }

    pub fn cut_debt(&mut self, now: Nanos, lockout: Nanos) {
        self.locked_until = self.locked_until.min(now + lockout);
        self.change_quota(self.account.setting, now);
        self.account.cut_debt(now);
        self.set_aside.iter_mut().for_each(|earlier| earlier.account.cut_debt(now));
    }

    pub fn reset(&mut self) {
        (self.barred_until, self.locked_until) = (0, 0);
        if self.account.kind != Kind::Concurrency {
            self.account = Account::new(self.account.setting, self.account.lean);
            self.set_aside.clear();
        }
    }

    pub fn block(&mut self, now: Nanos, time: Nanos) {
        self.barred_until = self.barred_until.max(now + time);
    }

    pub fn blocked_until(&self) -> Nanos {
        self.barred_until.max(self.locked_until)
    }

    /// Spends `cost` at `due`, for a request made `now`. If that leaves nothing, a lockout follows.
    pub fn spend(&mut self, now: Nanos, due: Nanos, cost: i128, lockout: Nanos) {
        // A request in a queue goes right behind the one before it, though `due` is rounded up.
        let is_queued =
            matches!(self.account.kind, Kind::Leaky { .. }) && due > now.max(self.blocked_until());
        let rounding = if is_queued { self.account.precision() } else { 0 };
        self.account.spend(due - rounding, cost);
        if self.account.calendar.is_some() {
            self.account.told_at = now;
        }
        for SetAside { account, .. } in
            self.set_aside.iter_mut().filter(|it| it.account.lean.knows_more())
        {
            account
                .spend(now, cost.min(account.burst - div_ceil(account.spent(now), TOKEN)).max(0));
        }
        if cost > 0 && lockout > 0 && self.account.remaining(due) == 0 {
            self.locked_until = self.locked_until.max(due + lockout);
        }
    }

    /// Lifts a lockout if `refund` really gives something back, and leaves something to spend.
    fn give_back(&mut self, now: Nanos, refund: impl FnOnce(&mut Account)) {
        let before = self.account.counted(now);
        refund(&mut self.account);
        // Redis does not see a pause, and gives back to the account before it.
        let lean = self.account.lean;
        if lean.store == Store::Redis && !lean.is_strict && self.account.state == State::Uncounted {
            self.locked_until = 0;
        }
        if self.account.counted(now) < before && self.account.remaining(now) > 0 {
            self.locked_until = 0;
        }
    }

    /// Takes back the latest charge, and the lockout that it started.
    pub fn undo(&mut self, before: Self) {
        (self.account.state, self.edit) = (before.account.state, before.edit);
        self.locked_until = before.locked_until;
    }

    pub fn refund(&mut self, now: Nanos, cost: i128) {
        self.give_back(now, |account| account.refund(now, cost));
        for earlier in self.set_aside.iter_mut().filter(|it| !it.account.lean.knows_more()) {
            earlier.account.refund(now, cost);
        }
    }

    /// Gives back `cost` of an earlier charge.
    pub fn refund_late(&mut self, now: Nanos, cost: i128, charge: &Charge) {
        let then = &charge.after.account;
        // After a change of quota the charge is no longer told apart from the rest. Still, nothing
        // comes back if time has refilled it under both quotas.
        let refund_blindly = |account: &mut Account| {
            let is_owed = then.spent(now) > 0 || account.still_counts(charge.at, charge.cost, now);
            account.refund(now, if is_owed { then.lean.pick(cost, 0) } else { 0 });
        };
        match self.moves == charge.after.moves {
            true => self.give_back(now, |account| account.refund_late(now, cost, charge.at, then)),
            false => self.give_back(now, refund_blindly),
        }
        // A lockout that this charge started goes, even if time has refilled the charge.
        let is_its_own =
            charge.after.locked_until > charge.at && self.locked_until == charge.after.locked_until;
        if cost > 0 && is_its_own && self.account.remaining(now) > 0 {
            self.locked_until = 0;
        }
        for earlier in self.set_aside.iter_mut().filter(|earlier| charge.at <= earlier.since) {
            refund_blindly(&mut earlier.account);
        }
    }

    /// How long until `cost` passes, if time can help.
    pub fn wait(&self, now: Nanos, cost: i128) -> Option<Nanos> {
        let blocked = (self.blocked_until() - now).max(0);
        match self.account.wait(now, cost) {
            _ if cost == 0 => Some(0),
            None if blocked > 0 && cost <= self.account.burst => Some(blocked),
            wait => wait.map(|wait| wait.max(blocked)),
        }
    }

    /// Why a request that does not pass now is refused, if it is.
    pub fn refusal(&self, now: Nanos, cost: i128, may_wait: bool) -> Reason {
        match self.account.refusal(now, cost, may_wait) {
            reason if reason == Reason::CostTooLarge || self.blocked_until() <= now => reason,
            _ => Reason::Blocked,
        }
    }

    /// How long a request waits, or why it is refused.
    pub fn decide(&self, now: Nanos, cost: i128, max_wait: Nanos) -> Result<Nanos, Reason> {
        let joins_at = now.max(self.blocked_until());
        let finds_queue_full = self.account.wait(joins_at, cost) != Some(0)
            && self.account.refusal(joins_at, cost, true) == Reason::QueueFull;
        match self.wait(now, cost) {
            Some(wait) if wait <= max_wait && !finds_queue_full => Ok(wait),
            _ => Err(self.refusal(now, cost, max_wait > 0)),
        }
    }

    pub fn budget(&self, now: Nanos) -> Answer {
        let blocked = (self.blocked_until() - now).max(0);
        Answer { is_vague: self.is_vague || self.account.is_about_to_cool(now), ..Answer::DONE }
            .with("limit", self.account.limit())
            .with("remaining", if blocked > 0 { 0 } else { self.account.remaining(now) })
            .with("reset_after", self.account.reset_after(now).max(blocked))
            // No place gives these two. They show when the two models have parted ways.
            .with("remaining after a block", self.account.remaining(now))
            .with("is cooling", self.account.is_cooling(now).into())
    }

    pub fn refused(&self, now: Nanos, cost: i128, reason: Reason) -> Answer {
        // Redis is not asked about a quota of zero, so its figures know of no block.
        let is_unasked = self.account.burst == 0 && self.account.lean.store == Store::Redis;
        Answer {
            outcome: Outcome::Refused(reason),
            ..if is_unasked { Answer::DONE } else { self.budget(now) }
        }
        .with("retry_after", self.wait(now, cost).unwrap_or(FOREVER))
    }
}
