//! Waiters, for one key at a time. Each is served at the first instant at which its cost fits, first
//! come, first served, and costs nothing until then.

use tickgate::Reason;

use super::{Held, Model};
use crate::verbs::{Answer, Change, FOREVER, Kind, Nanos, Outcome, Store, Verb, Who};

pub struct Waiter {
    pub who: Who,
    cost: i128,
    max_wait: Nanos,
}

impl Model {
    /// Whether the answer to `verb` is settled while there are waiters. What a waiter has reserved
    /// shows in its key's figures, and how much that is, is up to the library.
    pub(super) fn defines_while_waiting(&self, verb: &Verb, front: &Waiter) -> bool {
        match *verb {
            _ if self.lean.store == Store::Redis && self.shows_a_reservation(verb, front) => false,
            Verb::Acquire { who, cost, max_wait } => {
                self.main.resolved(who) == front.who && cost > 0 && max_wait == FOREVER
            }
            Verb::Check(who, cost) if self.main.resolved(who) == front.who => cost > 0,
            Verb::Refund(..) | Verb::Reset(_) => true,
            Verb::Block(..) => front.max_wait == FOREVER,
            Verb::Change(Change::SetShadow(_))
            | Verb::Top
            | Verb::Restart { .. }
            | Verb::Cancel(_)
            | Verb::Settle { .. }
            | Verb::Spend { .. }
            | Verb::Return(_)
            | Verb::Flood { .. } => false,
            // A change may refuse a waiter that it leaves no hope, at once or in its turn.
            Verb::Change(_) => self.waiters.len() == 1 && front.max_wait == FOREVER,
            _ => verb.who().is_none_or(|who| who.key != front.who.key),
        }
    }

    /// A waiter in Redis is a reservation. It keeps its time where a local one would move, its
    /// lockout starts at once, and the accounts that are set aside are charged for it.
    fn shows_a_reservation(&self, verb: &Verb, front: &Waiter) -> bool {
        match *verb {
            Verb::Refund(who, _) | Verb::Reset(who) | Verb::Block(who, _) => {
                who.key == front.who.key
            }
            Verb::Check(..) => self.lockout > 0,
            Verb::Abandon(nth) => {
                nth % self.waiters.len() > 0 || !self.main.keys[front.who.key].set_aside.is_empty()
            }
            Verb::Change(_) | Verb::Finish { refund: true, .. } => true,
            _ => false,
        }
    }

    /// When the first waiter is served, if time alone will do.
    pub fn next_due(&self) -> Option<Nanos> {
        let front = self.waiters.first()?;
        let key = self.main.look(front.who, self.now);
        key.account
            .wait(self.front_since, front.cost)
            .and(key.wait(self.front_since, front.cost))
            .map(|wait| self.front_since + wait)
    }

    pub(super) fn acquire(&mut self, who: Who, cost: i128, max_wait: Nanos) -> Answer {
        let mut key = self.main.enter(who, cost, self.now);
        // A waiter in Redis is a reservation, so its lockout starts at once, and the next joins after it.
        let lockout = if self.lean.store == Store::Redis { self.lockout } else { 0 };
        for waiter in &self.waiters {
            let wait = key.wait(self.now, waiter.cost).unwrap_or(0);
            key.spend(self.now, self.now + wait, waiter.cost, lockout);
        }
        match key.decide(self.now, cost, max_wait) {
            Ok(_) | Err(Reason::TooManyInFlight) => {
                self.waiters.push(Waiter { who: self.main.resolved(who), cost, max_wait });
                Answer::DONE
            }
            Err(reason) => Answer::of(Outcome::Refused(reason)),
        }
    }

    pub(super) fn poll(&mut self) -> Answer {
        let mut served = 0;
        while let Some(&Waiter { who, cost, .. }) = self.waiters.first() {
            let account = self.main.enter(who, cost, self.now).account;
            match self.next_due() {
                Some(due) if due <= self.now => {
                    let (since, lockout) = (self.front_since, self.lockout);
                    self.edit(who.key).spend(since, due, cost, lockout);
                    if account.kind == Kind::Concurrency {
                        self.held.push(Held::permits(who.key, cost));
                    }
                    (self.front_since, served) = (due, served + 1);
                }
                _ if cost > account.burst => {}
                _ => break,
            }
            self.waiters.remove(0);
        }
        Answer::DONE.with("served", served).with("waiting", self.waiters.len() as i128)
    }
}
