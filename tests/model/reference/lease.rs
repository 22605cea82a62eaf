//! Leases: a batch is an ordinary admission, and what is left of it is a late refund.

use super::Model;
use super::key::Charge;
use crate::verbs::{Answer, Who, take_nth};

pub struct Lease {
    who: Who,
    batch: i128,
    balance: i128,
    /// Of the batch that the balance is from.
    charge: Option<Charge>,
}

impl Model {
    pub(super) fn lease(&mut self, who: Who, batch: i128) {
        self.leases.push(Lease { who: self.main.resolved(who), batch, balance: 0, charge: None });
    }

    /// The lease becomes the latest.
    pub(super) fn spend_lease(&mut self, nth: usize, cost: i128) -> Answer {
        let mut lease = take_nth(&mut self.leases, nth);
        let mut answer = Answer::DONE;
        if cost <= lease.balance {
            lease.balance -= cost;
        } else {
            let (missing, key) = (cost - lease.balance, self.main.look(lease.who, self.now));
            let there = key.budget(self.now).get("remaining").unwrap();
            let batch = lease.batch.min(there).max(missing);
            match self.check(lease.who, batch) {
                (_, Some(_)) => {
                    let after = self.main.look(lease.who, self.now);
                    let charge = Charge::new(batch, self.now, after);
                    lease.balance = (charge.cost - missing).max(0);
                    lease.charge = Some(charge);
                }
                (refusal, None) if refusal.is_refusal() => answer = refusal,
                // Shadow mode lets it through, and the balance stays.
                (_, None) => {}
            }
        }
        self.leases.push(lease);
        answer
    }

    pub(super) fn return_lease(&mut self, nth: usize) {
        let (Lease { who, balance, charge, .. }, now) = (take_nth(&mut self.leases, nth), self.now);
        if let Some(charge) = charge.filter(|_| balance > 0) {
            self.edit(who.key).refund_late(now, balance, &charge);
        }
    }
}
