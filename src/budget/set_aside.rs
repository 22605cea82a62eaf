//! The accounts that keys had under earlier quotas, kept until they would have refilled.
//!
//! One word cannot remember 1,000 spent under a quota of 10 without locking its key out. So a change
//! of quota sets the old account aside, and a later change back to such a quota finds it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use crate::algorithm::{Account, Op, Params, Receipt, Rule, State};
use crate::clock::Clock;
use crate::key::Fingerprint;
use crate::sync::{AtomicU64, AtomicUsize, Mutex, Relaxed, lock};
use crate::time::Nanos;

const MAX_PER_KEY: usize = 4;

/// A key with the bits of its hash reversed. The keys of one shard are then next to each other, so
/// a change of quota, which goes shard by shard, finds the tree's nodes in the cache.
type Id = Option<Fingerprint>;

/// It is its own inverse.
fn id_of(key: Option<Fingerprint>) -> Id {
    key.map(|key| Fingerprint { hash: key.hash.reverse_bits(), ..key })
}

#[derive(Default)]
pub(super) struct SetAside {
    /// The keys that have any. Relaxed: a key's accounts are added and used under the lock of its shard or its setting.
    len: AtomicUsize,
    /// How many accounts have been set aside. Relaxed: the word that replaces one publishes it.
    count: AtomicU64,
    accounts: Mutex<Accounts>,
}

#[derive(Default)]
struct Accounts {
    /// Each key's oldest first.
    by_id: BTreeMap<Id, Vec<Former>>,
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
    /// What `SetAside::count` was before it.
    pub(crate) number: u64,
}

impl Former {
    pub(crate) fn account(&self) -> Account<'_> {
        Account { params: &self.params, state: &self.state }
    }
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
        let accounts = lock(&self.accounts);
        carry(accounts.by_id.get(&id_of(key)).map_or(&[], Vec::as_slice), current, to, now)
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
        let current = Account { params: &params, state: &state };
        let gives_permits = || to.word_rule().is_some_and(|rule| rule.gives_permits());
        let is_idle = current.is_idle(now);
        if (is_idle && self.is_empty()) || params.is_same_setting(to) || gives_permits() {
            return current.carry_to(to, now);
        }
        self.edit(key, |formers| {
            let current = Account { params: &params, state: &state };
            let carried = carry(formers, current, to, now);
            let new = Account { params: to, state: &carried };
            let spent = new.spent(now);
            let (was_paused, pauses) = (current.is_all_or_nothing(), new.is_all_or_nothing());
            if was_paused && pauses {
                return carried;
            }
            formers.retain_mut(|former| {
                if former.is_cut && former.params.period == to.period {
                    former.is_cut = spent < former.account().spent(now);
                }
                !former.params.is_same_setting(to) && !former.account().is_idle(now)
            });
            let keeps_every_entry = params.period == to.period
                && matches!((&state, &carried), (State::Log(_), State::Log(_)))
                && !new.is_all_or_nothing();
            // Even if it is idle, or an older account would be taken for the one before the pause.
            if (!is_idle && !keeps_every_entry) || (pauses && !formers.is_empty()) {
                let is_cut = spent < current.spent(now);
                let number = self.count.fetch_add(1, Relaxed);
                push(formers, Former { params, state, since: now, is_cut, number });
            }
            carried
        })
    }

    /// Runs `refund` on the key's word, and gives `cost` back to its accounts in what `get` finds,
    /// but not to one that was set aside before the charge.
    #[inline(always)]
    pub(super) fn around_refund<'a, T>(
        get: impl Fn() -> Option<&'a Self>,
        key: Option<Fingerprint>,
        (cost, of): (u64, Option<Receipt>),
        clock: &Clock,
        refund: impl FnOnce() -> T,
    ) -> T {
        let count = get().map_or(0, |it| it.count.load(Relaxed));
        get().inspect(|it| it.refund(key, (cost, of), clock, |number| number < count));
        let result = refund();
        // A change of quota can have set the key's account aside before the refund reached it.
        if let Some(it) = get().filter(|it| it.count.load(Relaxed) != count) {
            it.refund(key, (cost, of), clock, |number| number >= count);
        }
        result
    }

    #[inline]
    fn refund(
        &self,
        key: Option<Fingerprint>,
        (cost, of): (u64, Option<Receipt>),
        clock: &Clock,
        is_wanted: impl Fn(u64) -> bool,
    ) {
        if self.is_empty() {
            return;
        }
        let (now, mut accounts) = (clock.fresh(), lock(&self.accounts));
        for former in accounts.by_id.get_mut(&id_of(key)).into_iter().flatten() {
            if is_wanted(former.number) && of.is_none_or(|receipt| receipt.due <= former.since) {
                former.state.apply(&former.params, 0, Op::Refund { cost, of }, now);
            }
        }
    }

    /// Adds an account as the key's latest.
    pub(super) fn push(&self, key: Option<Fingerprint>, former: Former) {
        self.edit(key, |formers| {
            push(formers, Former { number: self.count.fetch_add(1, Relaxed), ..former })
        });
    }

    /// When the last of the key's accounts has refilled.
    #[inline]
    pub(super) fn idle_at(&self, key: Fingerprint) -> Nanos {
        if self.is_empty() {
            return 0;
        }
        let accounts = lock(&self.accounts);
        let formers = accounts.by_id.get(&id_of(Some(key))).into_iter().flatten();
        formers.map(|former| former.account().idle_at()).max().unwrap_or(0)
    }

    #[inline]
    pub(super) fn forget(&self, key: Option<Fingerprint>) {
        if !self.is_empty() {
            self.edit(key, Vec::clear);
        }
    }

    /// Visits the accounts of each key that has one yet to refill, the oldest first.
    pub(super) fn for_each(
        &self,
        now: Nanos,
        mut visit: impl FnMut(Option<Fingerprint>, &mut Former),
    ) {
        // In pieces, so that checks get the lock in between.
        let mut next = Some(Id::default());
        while let Some(from) = next {
            let mut accounts = lock(&self.accounts);
            let mut rest = accounts.by_id.range_mut(from..);
            for (&id, formers) in rest.by_ref().take(256).filter(|(_, it)| !are_idle(it, now)) {
                formers.iter_mut().for_each(|former| visit(id_of(id), former));
            }
            next = rest.next().map(|(&id, _)| id);
        }
    }

    /// Looks at the next `count` keys, drops those whose accounts have refilled, and tells if any had.
    pub(super) fn drop_idle(&self, count: usize, now: Nanos) -> bool {
        if self.is_empty() {
            return false;
        }
        let accounts = &mut *lock(&self.accounts);
        let mut rest = accounts.by_id.range(accounts.next..);
        let idle = rest.by_ref().take(count).filter(|(_, formers)| are_idle(formers, now));
        let idle: Vec<_> = idle.map(|(&id, _)| id).collect();
        accounts.next = rest.next().and_then(|(&id, _)| id);
        idle.iter().for_each(|id| _ = accounts.by_id.remove(id));
        self.len.store(accounts.by_id.len(), Relaxed);
        !idle.is_empty()
    }

    /// An estimate: a B-tree's nodes are about two thirds full, and most keys have one account.
    pub(super) fn bytes(&self) -> usize {
        self.len.load(Relaxed) * (size_of::<(Id, Vec<Former>)>() * 3 / 2 + size_of::<Former>())
    }

    fn edit<T>(&self, key: Option<Fingerprint>, edit: impl FnOnce(&mut Vec<Former>) -> T) -> T {
        let by_id = &mut lock(&self.accounts).by_id;
        let entry = by_id.entry(id_of(key));
        let mut new = Vec::new();
        let result = match entry {
            Entry::Occupied(mut known) => {
                let result = edit(known.get_mut());
                if known.get().is_empty() {
                    known.remove();
                }
                result
            }
            Entry::Vacant(place) => {
                let result = edit(&mut new);
                if !new.is_empty() {
                    place.insert(new);
                }
                result
            }
        };
        self.len.store(by_id.len(), Relaxed);
        result
    }
}

/// The state under `to` that holds the most of the current account and of the `formers` that count.
fn carry(formers: &[Former], current: Account<'_>, to: &Params, now: Nanos) -> State {
    // A quota of zero, or an unlimited one, is a pause: the key goes on from the account before it.
    let (current, formers) = match formers.split_last() {
        Some((latest, older)) if current.is_all_or_nothing() => (latest.account(), older),
        _ => (current, formers),
    };
    let carried = current.carry_to(to, now);
    if formers.is_empty() || current.params.is_same_setting(to) {
        return carried;
    }
    let live = formers.iter().rev().filter(|former| !former.account().is_idle(now));
    // A cut account of another period would hold a key back anew at each change between short ones.
    let counts = |former: &&Former| {
        former.params.is_same_setting(to) || (former.is_cut && former.params.period == to.period)
    };
    live.filter(counts).fold(carried, |most, former| most.merged(former.account(), to, now))
}

fn are_idle(formers: &[Former], now: Nanos) -> bool {
    formers.iter().all(|former| former.account().is_idle(now))
}

fn push(formers: &mut Vec<Former>, latest: Former) {
    if formers.len() == MAX_PER_KEY {
        formers.remove(0);
    }
    formers.reserve_exact(1);
    formers.push(latest);
}
