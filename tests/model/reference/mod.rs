//! The right answer to each verb, in exact numbers and with no concern for speed.

mod account;
mod calendar;
mod carry;
mod defined;
mod key;
mod lease;
mod limit;
mod waiting;
mod warm_up;

use std::cmp::Reverse;

use tickgate::{Quota, Reason};

use crate::verbs::*;
use account::State;
pub use account::{Account, TOKEN};
use key::{Charge, Key};
use lease::Lease;
use limit::Limit;
use waiting::Waiter;

/// Where the library may round, or its meaning leaves a choice, one model takes each extreme. The
/// library must answer between the two. Everywhere else they are the same, and it must be exact.
#[derive(Clone, Copy, PartialEq)]
pub struct Lean {
    pub is_strict: bool,
    pub store: Store,
    /// How late an admission's `reset_after` may be, since it counts tokens that were set apart.
    pub lag: Nanos,
    /// Whether a warm-up's warmth leans neither way.
    pub has_exact_warmth: bool,
}

impl Lean {
    fn pick<T>(self, lenient: T, strict: T) -> T {
        if self.is_strict { strict } else { lenient }
    }

    /// Redis also charges the accounts that a key has left, so it may know of more spending.
    fn knows_more(self) -> bool {
        self.is_strict && self.store == Store::Redis
    }
}

const EVERYONE: Who = Who { key: 0, tier: 0 };

pub struct Model {
    lean: Lean,
    pub now: Nanos,
    main: Limit,
    second: Limit,
    lockout: Nanos,
    edits: usize,
    reservations: Vec<Reservation>,
    held: Vec<Held>,
    /// With no charge if shadow mode let the estimate through.
    tabs: Vec<(Who, Option<Charge>)>,
    leases: Vec<Lease>,
    waiters: Vec<Waiter>,
    /// Since when nothing but time has changed for the first waiter.
    front_since: Nanos,
}

struct Reservation {
    key: usize,
    due: Nanos,
    before: Key,
    after: Key,
}

/// Work in flight, and what it was charged by each limit.
#[derive(Default)]
struct Held {
    key: usize,
    permits: i128,
    charges: [Option<Charge>; 2],
}

impl Held {
    fn permits(key: usize, permits: i128) -> Self {
        Self { key, permits, ..Self::default() }
    }
}

impl Model {
    pub fn new(setup: &Setup, lean: Lean) -> Self {
        let (mut main, now) = (Limit::new(setup.main, lean), setup.built_at);
        for Key { account, .. } in &mut main.keys {
            account.spend(now, setup.starting_level.map_or(0, |level| account.burst - level));
        }
        Self {
            lean,
            now,
            main,
            second: Limit::new(setup.second, lean),
            lockout: setup.lockout,
            edits: 0,
            reservations: Vec::new(),
            held: Vec::new(),
            tabs: Vec::new(),
            leases: Vec::new(),
            waiters: Vec::new(),
            front_since: now,
        }
    }

    /// Each key, in the tier that it is in.
    pub fn everybody(&self) -> Vec<Who> {
        (0..KEYS).map(|key| Who { key, tier: self.main.keys[key].tier }).collect()
    }

    pub fn has_warm_up(&self) -> bool {
        let mut keys = self.main.keys.iter().chain(&self.second.keys);
        keys.any(|key| matches!(key.account.kind, Kind::WarmUp { .. }))
    }

    pub fn wait(&self, who: Who, cost: i128) -> Option<Nanos> {
        self.main.look(who, self.now).wait(self.now, cost)
    }

    /// How long the slowest calendar window takes to refill, with a period for each waiter.
    pub fn longest_wait(&self) -> Nanos {
        let accounts = self.main.keys.iter().map(|key| &key.account);
        let periods =
            |it: &Account| it.spent(self.now) / TOKEN / it.count + self.waiters.len() as i128;
        accounts
            .filter(|it| it.calendar.is_some())
            .map(|it| periods(it) * it.period)
            .max()
            .unwrap_or(0)
    }

    pub fn apply(&mut self, verb: &Verb) -> Answer {
        let now = self.now;
        if !matches!(verb, Verb::Poll) {
            self.front_since = now;
        }
        match *verb {
            Verb::Advance(by) => self.now += by,
            Verb::Approach { .. } => unreachable!("a run turns it into `Advance`"),
            Verb::Peek(who) => return self.main.look(who, now).budget(now),
            Verb::PeekSecond => return self.second.keys[0].budget(now),
            Verb::Check(who, cost) | Verb::Reserve { who, cost, .. }
                if cost > 0 && self.gives_permits() =>
            {
                return self.check(who, cost).0;
            }
            Verb::Check(who, cost)
                if self.waiters.iter().any(|waiter| waiter.who.key == who.key) =>
            {
                let reason = self.main.look(who, now).refusal(now, cost, false);
                return Answer::of(Outcome::Refused(reason));
            }
            Verb::Check(who, cost) => return self.check(who, cost).0,
            Verb::Reserve { who, cost, max_wait } => return self.reserve(who, cost, max_wait),
            Verb::Cancel(nth) => return Answer::whether(self.cancel(nth)),
            Verb::Charge(..) if self.gives_permits() => return Answer::whether(false),
            Verb::Charge(who, cost) => self.charge(who, cost),
            Verb::Refund(_, 0) => {}
            Verb::Refund(who, cost) => self.edit(who.key).refund(now, cost),
            Verb::Block(who, time) => self.main.keys[who.key].block(now, time),
            Verb::Hold(who, cost) => {
                let (answer, wait) = self.take(who, cost, 0);
                if !answer.is_refusal() {
                    let charge = wait.map(|_| Charge::new(cost, now, self.main.look(who, now)));
                    self.tabs.push((self.main.resolved(who), charge));
                }
                return answer;
            }
            Verb::Settle { nth, cost } => match take_nth(&mut self.tabs, nth) {
                (who, Some(charge)) if cost >= charge.cost => {
                    self.charge(self.overrun_goes_to(who, &charge), cost - charge.cost)
                }
                (who, Some(charge)) => {
                    self.edit(who.key).refund_late(now, charge.cost - cost, &charge)
                }
                (_, None) => {}
            },
            Verb::Lease(who, batch) => self.lease(who, batch),
            Verb::Spend { nth, cost } => return self.spend_lease(nth, cost),
            Verb::Return(nth) => self.return_lease(nth),
            Verb::Reset(who) => self.edit(who.key).reset(),
            Verb::Permit(who, cost) => {
                let (answer, wait) = self.take(who, cost, 0);
                if !answer.is_refusal() {
                    self.held.push(Held::permits(who.key, wait.map_or(0, |_| cost)));
                }
                return answer;
            }
            Verb::Request(who, cost) => {
                let answer = self.start(who, cost);
                if !answer.is_refusal() {
                    self.finish(0, false);
                }
                return answer;
            }
            Verb::Start(who, cost) => return self.start(who, cost),
            Verb::Finish { nth, refund } => self.finish(nth, refund),
            Verb::Acquire { who, cost, max_wait } => return self.acquire(who, cost, max_wait),
            Verb::Poll => return self.poll(),
            Verb::Abandon(nth) => _ = take_nth(&mut self.waiters, nth),
            Verb::Change(change) => {
                self.main.configure(self.main.config.changed(change), now, self.lockout)
            }
            Verb::Reload(ref changes) => {
                self.main.configure(self.main.config.reloaded(changes), now, self.lockout)
            }
            Verb::Restart { down, quota } => self.restart(down, quota),
            Verb::Volley(who, count) => {
                let admitted = (0..count).take_while(|_| self.take(who, 1, 0).1.is_some()).count();
                return Answer::DONE.with("admitted", admitted as i128);
            }
            Verb::Top => return self.main.top(now),
            Verb::Flood { .. } => {
                let passes = self.newcomer().burst > 0 || self.main.config.shadow;
                let admitted = if passes { FLOOD as i128 } else { 0 };
                return Answer::DONE.with("admitted", admitted).with("over_max_keys", 0);
            }
        }
        Answer::DONE
    }

    fn gives_permits(&self) -> bool {
        self.main.config.base.0 == Kind::Concurrency
    }

    /// An overrun leaves the key in its tier, unless the estimate charged nothing.
    fn overrun_goes_to(&self, who: Who, estimate: &Charge) -> Who {
        if estimate.cost == 0 { who } else { Who { tier: self.main.keys[who.key].tier, ..who } }
    }

    fn newcomer(&self) -> Account {
        Account::new(self.main.config.base, self.lean)
    }

    /// The key, for a change to its account.
    fn edit(&mut self, key: usize) -> &mut Key {
        self.edits += 1;
        self.main.keys[key].edit = self.edits;
        &mut self.main.keys[key]
    }

    fn charge(&mut self, who: Who, cost: i128) {
        let (now, lockout) = (self.now, self.lockout);
        if cost > 0 {
            self.main.enter(who, cost, now);
            self.edit(who.key).spend(now, now, cost, lockout);
        }
    }

    fn restart(&mut self, down: Nanos, quota: Option<Quota>) {
        while !self.held.is_empty() {
            self.finish(0, false);
        }
        (self.reservations, self.tabs, self.leases) = Default::default();
        if self.main.config.shadow {
            self.main.keys.iter_mut().for_each(|key| key.cut_debt(self.now, self.lockout));
        }
        for key in self.main.keys.iter_mut().chain(&mut self.second.keys) {
            key.save(self.now);
        }
        self.now += down;
        self.main.configure(self.main.with_quota(quota), self.now, self.lockout);
        for key in self.main.keys.iter_mut().chain(&mut self.second.keys) {
            key.change_quota(key.account.setting, self.now);
        }
    }

    fn shadowed(&self, answer: Answer) -> Answer {
        match answer.outcome {
            Outcome::Refused(reason) if self.main.config.shadow => {
                Answer { outcome: Outcome::WouldRefuse(reason), ..answer }
            }
            _ => answer,
        }
    }

    /// As `take`, with no wait, for a caller that can hold no permit.
    fn check(&mut self, who: Who, cost: i128) -> (Answer, Option<Nanos>) {
        if cost > 0 && self.gives_permits() {
            return (self.shadowed(Answer::of(Outcome::Refused(Reason::NeedsPermit))), None);
        }
        self.take(who, cost, 0)
    }

    /// Spends `cost` at the first instant at which it fits, and gives the wait if it did.
    fn take(&mut self, who: Who, cost: i128, max_wait: Nanos) -> (Answer, Option<Nanos>) {
        let (key, now) = (self.main.enter(who, cost, self.now), self.now);
        match key.decide(now, cost, max_wait) {
            Ok(_) if cost == 0 => (key.budget(now), Some(0)),
            Ok(wait) => {
                let lockout = self.lockout;
                let key = self.edit(who.key);
                key.spend(now, now + wait, cost, lockout);
                let lag = if key.account.is_continuous() { key.account.lean.lag } else { 0 };
                (key.budget(now).later("reset_after", key.account.lean.pick(0, lag)), Some(wait))
            }
            Err(reason) => (self.shadowed(key.refused(now, cost, reason)), None),
        }
    }

    fn reserve(&mut self, who: Who, cost: i128, max_wait: Nanos) -> Answer {
        let before = self.main.look(who, self.now);
        let (answer, wait) = self.take(who, cost, max_wait);
        let delay = if self.main.config.shadow { 0 } else { wait.unwrap_or(0) };
        if !answer.is_refusal() {
            let (due, after) = (self.now + delay, self.main.keys[who.key].clone());
            self.reservations.push(Reservation { key: who.key, due, before, after });
        }
        answer.with("delay", delay)
    }

    /// A reservation is given back if it is not yet due, and nothing has happened to the key since.
    fn cancel(&mut self, nth: usize) -> bool {
        let Reservation { key, due, before, after } = take_nth(&mut self.reservations, nth);
        let key = &mut self.main.keys[key];
        let is_untouched = (key.edit, key.moves) == (after.edit, after.moves);
        // The library may instead go by whether the account is as the reservation left it.
        let difference = key.account.spent(self.now) - after.account.spent(self.now);
        let seems_so = (key.moves == after.moves && difference.abs() < TOKEN / 2)
            || (key.moves > after.moves
                && (key.account.is_like(&after.account) || key.account.kind == Kind::SlidingLog))
            || (self.lean.store == Store::Redis && key.account.state == State::Uncounted);
        let was_charged = before.account != after.account;
        let cancels = was_charged && self.now < due && self.lean.pick(seems_so, is_untouched);
        if cancels {
            key.undo(before);
        }
        cancels
    }

    /// Charges both limits, or neither.
    fn start(&mut self, who: Who, cost: i128) -> Answer {
        let (now, costs, shadow) = (self.now, [cost, cost.min(1)], self.main.config.shadow);
        // A local limit in shadow mode is asked only once the others have admitted.
        let is_asked = !shadow || self.lean.store == Store::Redis;
        let keys = [
            self.main.enter(who, if is_asked { cost } else { 0 }, now),
            self.second.look(EVERYONE, now),
        ];
        // Of two that tie, either may be named.
        let order = self.lean.pick([0, 1], [1, 0]);
        let enforced = order.into_iter().filter(|&nth| nth == 1 || !shadow);
        let refusals = enforced.clone().filter_map(|nth| {
            let reason = keys[nth].decide(now, costs[nth], 0).err()?;
            Some(keys[nth].refused(now, costs[nth], reason).with("which", nth as i128))
        });
        if let Some(refusal) = refusals.max_by_key(|refusal| refusal.get("retry_after")) {
            return refusal;
        }

        let (answer, wait) = self.take(who, cost, 0);
        self.second.keys[0].account.spend(now, costs[1]);
        let charge = |cost, after: &Key| Charge::new(cost, now, after.clone());
        let charges = [
            wait.map(|_| charge(cost, &self.main.keys[who.key])),
            Some(charge(costs[1], &self.second.keys[0])),
        ];
        self.held.push(Held { charges, ..Held::permits(who.key, wait.map_or(0, |_| cost)) });

        let budgets = [answer.clone(), self.second.keys[0].budget(now)];
        let repeats = |nth: usize| budgets[nth].get("remaining").unwrap().checked_div(costs[nth]);
        let resets = budgets.each_ref().map(|budget| budget.get("reset_after").unwrap_or(0));
        // Rounding decides between two that refill at nearly the same time.
        let is_tie =
            (resets[0] - resets[1]).abs() <= self.main.keys[who.key].account.precision() * 8;
        let slowness = |nth: usize| Reverse(if is_tie { 0 } else { resets[nth] });
        match enforced.min_by_key(|&nth| (repeats(nth), slowness(nth))) {
            Some(tightest) if cost > 0 => {
                Answer { outcome: answer.outcome, ..budgets[tightest].clone() }
                    .with("which", tightest as i128)
                    .with("is a tie", (is_tie && !shadow && repeats(0) == repeats(1)).into())
            }
            _ => Answer::DONE,
        }
    }

    fn finish(&mut self, nth: usize, refund: bool) {
        let Held { key, permits, charges: [main, second] } = take_nth(&mut self.held, nth);
        let now = self.now;
        self.main.keys[key].account.release(permits);
        self.second.keys[0].account.release(second.as_ref().map_or(0, |charge| charge.cost));
        if let Some(charge) = main.filter(|_| refund) {
            self.edit(key).refund_late(now, charge.cost, &charge);
        }
        if let Some(charge) = second.filter(|_| refund) {
            self.second.keys[0].refund_late(now, charge.cost, &charge);
        }
    }
}
