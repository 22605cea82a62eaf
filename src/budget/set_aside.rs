//! The accounts that keys had under earlier quotas, kept until they would have refilled.
//!
//! One word cannot remember 1,000 spent under a quota of 10 without locking its key out. So a change
//! of quota sets the old account aside, and a later change back to such a quota finds it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::algorithm::{Account, Op, Params, Receipt, Rule, State};
use crate::key::Fingerprint;
use crate::sync::{AtomicUsize, Mutex, Relaxed, lock};
use crate::time::Nanos;

const MAX_PER_KEY: usize = 4;

/// A key, and a number that grows with each account that is set aside for it.
type Id = (Option<Fingerprint>, u32);

#[derive(Default)]
pub(super) struct SetAside {
    /// Relaxed: a key's accounts are added and used under the lock of its shard or its setting.
    len: AtomicUsize,
    accounts: Mutex<Accounts>,
}

#[derive(Default)]
struct Accounts {
    by_id: BTreeMap<Id, Former>,
    /// Where `drop_idle` goes on.
    next: Id,
}

#[derive(Clone)]
pub(crate) struct Former {
    pub(crate) params: Arc<Params>,
    pub(crate) state: State,
    /// When it was set aside.
    pub(crate) since: Nanos,
    /// Whether the key's account since then has had no room for all that this one holds.
    pub(crate) is_cut: bool,
}

impl Former {
    pub(crate) fn account(&self) -> Account<'_> {
        Account { params: &self.params, state: &self.state }
    }
}

fn ids_of(key: Option<Fingerprint>) -> RangeInclusive<Id> {
    (key, 0)..=(key, u32::MAX)
}

impl SetAside {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len.load(Relaxed) == 0
    }

    /// What `change` would return. It changes nothing.
    pub(super) fn preview(
        &self,
        key: Option<Fingerprint>,
        current: Account<'_>,
        to: &Params,
        now: Nanos,
    ) -> State {
        let carried = current.carry_to(to, now);
        if self.is_empty() || current.params.is_same_setting(to) {
            return carried;
        }
        let accounts = lock(&self.accounts);
        let latest_first = accounts.by_id.range(ids_of(key)).rev().map(|(_, former)| former);
        let live = latest_first.filter(|former| !former.account().is_idle(now)).enumerate();
        // A cut account of another period would hold a key back anew at each change between short ones.
        let counts = |&(nth, former): &(usize, &Former)| {
            former.params.is_same_setting(to)
                || (former.is_cut && former.params.period == to.period)
                || (nth == 0 && current.is_all_or_nothing())
        };
        let spent = |state: &State| Account { params: to, state }.spent(now);
        let others = live.filter(counts).map(|(_, former)| former.account().carry_to(to, now));
        others.fold(carried, |most, other| if spent(&other) > spent(&most) { other } else { most })
    }

    /// Sets the key's account aside, and returns its state under `to`.
    pub(super) fn change(
        &self,
        key: Option<Fingerprint>,
        params: Arc<Params>,
        state: State,
        to: &Params,
        now: Nanos,
    ) -> State {
        let carried = self.preview(key, Account { params: &params, state: &state }, to, now);
        let spent = Account { params: to, state: &carried }.spent(now);
        let is_cut = spent < Account { params: &params, state: &state }.spent(now);
        let current = Former { params, state, since: now, is_cut };
        let keeps_every_entry = current.params.period == to.period
            && matches!((&current.state, &carried), (State::Log(_), State::Log(_)))
            && !Account { params: to, state: &carried }.is_all_or_nothing();
        let gives_permits = to.word_rule().is_some_and(|rule| rule.gives_permits());
        let is_kept = !(current.account().is_idle(now)
            || current.params.is_same_setting(to)
            || keeps_every_entry
            || gives_permits);
        if is_kept || !self.is_empty() {
            self.update(|accounts| {
                let is_over = |former: &Former| {
                    former.params.is_same_setting(to) || former.account().is_idle(now)
                };
                while let Some((&id, _)) =
                    accounts.by_id.range(ids_of(key)).find(|(_, former)| is_over(former))
                {
                    accounts.by_id.remove(&id);
                }
                for (_, former) in accounts.by_id.range_mut(ids_of(key)) {
                    former.is_cut &=
                        former.params.period != to.period || spent < former.account().spent(now);
                }
                if is_kept {
                    accounts.push(key, current);
                }
            });
        }
        carried
    }

    /// Gives `cost` back to the key's accounts, but not to one that was set aside before the charge.
    #[inline]
    pub(super) fn refund(
        &self,
        key: Option<Fingerprint>,
        cost: u64,
        of: Option<Receipt>,
        now: impl FnOnce() -> Nanos,
    ) {
        if self.is_empty() {
            return;
        }
        let (now, mut accounts) = (now(), lock(&self.accounts));
        for (_, former) in accounts.by_id.range_mut(ids_of(key)) {
            if of.is_none_or(|receipt| receipt.due <= former.since) {
                former.state.apply(&former.params, 0, Op::Refund { cost, of }, now);
            }
        }
    }

    /// Adds an account as the key's latest.
    pub(super) fn push(&self, key: Option<Fingerprint>, former: Former) {
        self.update(|accounts| accounts.push(key, former));
    }

    /// When the last of the key's accounts has refilled.
    #[inline]
    pub(super) fn idle_at(&self, key: Fingerprint) -> Nanos {
        if self.is_empty() {
            return 0;
        }
        let accounts = lock(&self.accounts);
        accounts
            .by_id
            .range(ids_of(Some(key)))
            .map(|(_, former)| former.account().idle_at())
            .max()
            .unwrap_or(0)
    }

    #[inline]
    pub(super) fn forget(&self, key: Option<Fingerprint>) {
        if !self.is_empty() {
            self.update(|accounts| {
                while let Some((&id, _)) = accounts.by_id.range(ids_of(key)).next() {
                    accounts.by_id.remove(&id);
                }
            });
        }
    }

    /// Visits every account, each key's oldest first.
    pub(super) fn for_each(&self, mut visit: impl FnMut(Option<Fingerprint>, &mut Former)) {
        // In pieces, so that checks get the lock in between.
        let mut next = Some(Id::default());
        while let Some(from) = next {
            let mut accounts = lock(&self.accounts);
            let mut rest = accounts.by_id.range_mut(from..);
            rest.by_ref().take(256).for_each(|(&(key, _), former)| visit(key, former));
            next = rest.next().map(|(&id, _)| id);
        }
    }

    /// Looks at the next `count` accounts, drops those that have refilled, and tells if any had.
    pub(super) fn drop_idle(&self, count: usize, now: Nanos) -> bool {
        !self.is_empty()
            && self.update(|accounts| {
                let mut rest = accounts.by_id.range(accounts.next..);
                let idle =
                    rest.by_ref().take(count).filter(|(_, former)| former.account().is_idle(now));
                let idle: Vec<_> = idle.map(|(&id, _)| id).collect();
                accounts.next = rest.next().map(|(&id, _)| id).unwrap_or_default();
                idle.iter().for_each(|id| _ = accounts.by_id.remove(id));
                !idle.is_empty()
            })
    }

    /// An estimate: a B-tree's nodes are about two thirds full.
    pub(super) fn bytes(&self) -> usize {
        self.len.load(Relaxed) * size_of::<(Id, Former)>() * 3 / 2
    }

    fn update<T>(&self, change: impl FnOnce(&mut Accounts) -> T) -> T {
        let mut accounts = lock(&self.accounts);
        let result = change(&mut accounts);
        self.len.store(accounts.by_id.len(), Relaxed);
        result
    }
}

impl Accounts {
    fn push(&mut self, key: Option<Fingerprint>, former: Former) {
        let mut latest_first = self.by_id.range(ids_of(key)).rev().map(|(&id, _)| id);
        let number = latest_first.clone().next().map_or(0, |(_, number)| number.wrapping_add(1));
        if let Some(oldest) = latest_first.nth(MAX_PER_KEY - 1) {
            self.by_id.remove(&oldest);
        }
        self.by_id.insert((key, number), former);
    }
}
