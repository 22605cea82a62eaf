//! What this server did to one key without Redis, and has yet to tell it.

use std::mem;
use std::sync::Arc;

use super::plan::Plan;
use super::script::Verb;
use super::view::{KeyId, Spending, Subject};
use super::when_down::WhenDown;
use crate::KeyedLimiter;
use crate::time::Nanos;

/// As many as a key keeps in Redis, and in a local limiter.
const MAX_SET_ASIDE: usize = 4;

pub(super) struct Backlog {
    pub(super) subject: Subject,
    /// The local limiter that holds the key. `None` until it has been told what Redis last said.
    pub(super) stand_in: Option<KeyedLimiter<KeyId>>,
    /// When the spending that Redis reported is over, and the stand-in must forget it.
    pub(super) seeded_until: Nanos,
    /// All that the stand-in counts, which bounds what still matters of the two counts below.
    pub(super) spending: Spending,
    /// The same under the quotas that the key has left, the latest first.
    set_aside: Vec<(Arc<Plan>, Spending)>,
    admitted: Unsent,
    charged: Unsent,
    /// When the latest of those two was spent.
    pub(super) spent_at: Nanos,
    pub(super) blocked_until: Nanos,
    pub(super) locked_until: Nanos,
}

#[derive(Default)]
struct Unsent {
    tokens: u64,
    /// The part that Redis may have charged already, in calls whose replies are late.
    in_doubt: u64,
}

impl Backlog {
    pub(super) fn new(subject: &Subject) -> Box<Self> {
        Box::new(Self {
            subject: subject.clone(),
            stand_in: None,
            seeded_until: 0,
            spending: Spending::default(),
            set_aside: Vec::new(),
            admitted: Unsent::default(),
            charged: Unsent::default(),
            spent_at: 0,
            blocked_until: 0,
            locked_until: 0,
        })
    }

    fn unsent_for(&mut self, verb: &Verb) -> &mut Unsent {
        if matches!(verb, Verb::Charge(_)) { &mut self.charged } else { &mut self.admitted }
    }

    /// Notes what `verb` spent here.
    pub(super) fn add(&mut self, verb: &Verb) {
        let unsent = self.unsent_for(verb);
        unsent.tokens = unsent.tokens.saturating_add(verb.spends());
    }

    /// Holds back what `verb` spends, until its call is resolved.
    pub(super) fn doubt(&mut self, verb: &Verb) {
        let unsent = self.unsent_for(verb);
        unsent.in_doubt = unsent.in_doubt.saturating_add(verb.spends());
    }

    /// Ends the doubt over a call that turned out to charge `tokens`. Returns those of them that
    /// were not also spent here.
    pub(super) fn resolve(&mut self, verb: &Verb, tokens: u64) -> u64 {
        let unsent = self.unsent_for(verb);
        unsent.in_doubt = unsent.in_doubt.saturating_sub(verb.spends());
        unsent.cancel(tokens)
    }

    /// Gives tokens back here. Returns those that Redis has been charged for.
    pub(super) fn refund(&mut self, tokens: u64) -> u64 {
        if let Some(stand_in) = &self.stand_in {
            stand_in.refund(self.subject.id, tokens);
        }
        self.locked_until = 0;
        self.charged.cancel(self.admitted.cancel(tokens))
    }

    /// The most that was spent here and that time has not given back, under any of the key's
    /// quotas; and that quota. On a tie it is the latest.
    fn standing(&self, now: Nanos) -> (u64, &Arc<Plan>) {
        let under = |plan, spending: Spending| self.unsent().min(spending.at(plan, now));
        let mut most = (under(&self.subject.plan, self.spending), &self.subject.plan);
        for (plan, spending) in &self.set_aside {
            if under(plan, *spending) > most.0 {
                most = (under(plan, *spending), plan);
            }
        }
        most
    }

    /// Brings the key under the subject's quota, and returns what stands of its spending here. The
    /// quotas of that period that it has left count too, or a small one in between would be an amnesty.
    pub(super) fn move_to(&mut self, subject: &Subject, now: Nanos) -> u64 {
        let standing = self.unsent().min(self.spending.at(&self.subject.plan, now));
        if self.subject.plan.is_same(&subject.plan) {
            return standing;
        }
        let period = |plan: &Plan| plan.algorithm.quota.period_nanos();
        let alike = self.set_aside.iter().filter(|(plan, _)| period(plan) == period(&subject.plan));
        let earlier = alike.map(|(plan, spending)| spending.at(plan, now)).max().unwrap_or(0);
        let left = mem::replace(&mut self.subject, subject.clone()).plan;
        self.set_aside.retain(|(plan, _)| !plan.is_same(&subject.plan));
        self.set_aside.truncate(MAX_SET_ASIDE - 1);
        self.set_aside.insert(0, (left, self.spending));
        standing.max(earlier.min(self.unsent()))
    }

    fn unsent(&self) -> u64 {
        self.admitted.tokens.saturating_add(self.charged.tokens)
    }

    /// Whether Redis has nothing to learn from it, now or later.
    pub(super) fn is_settled(&self, now: Nanos) -> bool {
        self.standing(now).0 == 0
            && self.admitted.in_doubt == 0
            && self.charged.in_doubt == 0
            && self.blocked_until.max(self.locked_until) <= now
    }

    /// Takes out the verbs that bring Redis up to date, with the key under the quota to send them for.
    pub(super) fn take(&mut self, when_down: WhenDown, now: Nanos) -> Vec<(Subject, Verb)> {
        let (standing, plan) = self.standing(now);
        let subject = Subject { plan: Arc::clone(plan), keeps_tier: false, ..self.subject.clone() };
        let charged = self.charged.take().min(standing);
        let admitted = self.admitted.take().min(standing - charged);
        let blocked_for = mem::take(&mut self.blocked_until).saturating_sub(now);
        let locked_for = mem::take(&mut self.locked_until).saturating_sub(now);
        // A share that has run out says nothing of the whole quota.
        let is_whole = when_down.share(self.subject.plan.burst) == self.subject.plan.burst;
        let verbs = [
            (admitted > 0).then_some(Verb::CatchUp(admitted)),
            (charged > 0).then_some(Verb::Charge(charged)),
            (blocked_for > 0).then_some(Verb::Block(blocked_for)),
            (locked_for > 0 && is_whole).then_some(Verb::LockOut(locked_for)),
        ];
        verbs.into_iter().flatten().map(|verb| (subject.clone(), verb)).collect()
    }
}

impl Unsent {
    /// Removes up to `tokens`, and returns the rest.
    fn cancel(&mut self, tokens: u64) -> u64 {
        let cancelled = tokens.min(self.tokens);
        self.tokens -= cancelled;
        tokens - cancelled
    }

    fn take(&mut self) -> u64 {
        let sure = self.tokens.saturating_sub(self.in_doubt);
        self.tokens -= sure;
        sure
    }
}
