//! Promises 3 and 4, which no answer shows: a refusal writes nothing, and a check on a tracked key
//! takes no lock.

use std::time::Duration;

use super::{Ask, BudgetRef, Permit};
use crate::sync::counted::{Usage, usage_of};
use crate::time::nanos;
use crate::{
    Algorithm, AsKey, Concurrency, FixedWindow, KeyedLimiter, LeakyBucket, Limiter, ManualClock,
    Quota, SlidingLog, SlidingWindow, TokenBucket, WarmUp, check_all,
};

const QUOTA: Quota = Quota::per_hour(4);
const HOUR: Duration = Duration::from_secs(3_600);

const NOTHING: Usage = Usage { locks: 0, tries: 0, writes: 0 };
const ONE_CAS: Usage = Usage { writes: 1, ..NOTHING };

/// Each rate whose state is one word.
fn word_algorithms() -> Vec<Algorithm> {
    vec![
        QUOTA.into(),
        TokenBucket::new(QUOTA).stepped().into(),
        LeakyBucket::new(QUOTA).into(),
        FixedWindow::new(QUOTA).into(),
        #[cfg(feature = "calendar")]
        FixedWindow::new("4/month".parse().unwrap()).into(),
        SlidingWindow::new(QUOTA).into(),
        WarmUp::new(QUOTA, HOUR).into(),
    ]
}

/// The ways to ask for one token with no wait. Each tells if it was admitted.
const VERBS: [fn(BudgetRef<'_>) -> bool; 3] = [
    |budget| budget.check(1).is_ok(),
    |budget| check_all([Ask::new(budget, 1)]).is_ok(),
    // A permit is kept, so that a concurrency limit runs out too.
    |budget| Permit::try_new(budget, 1).map(std::mem::forget).is_ok(),
];

/// Calls `test` with a new, tracked budget in each place where one can be.
fn in_each_place(algorithm: Algorithm, test: impl Fn(BudgetRef<'_>, &ManualClock, &str)) {
    let clock = ManualClock::new();
    let direct = Limiter::builder(algorithm).clock(clock.clone()).build();
    test(BudgetRef { inner: &direct.inner, key: None }, &clock, "direct");
    for others in [0, 50] {
        in_each_keyed_place(algorithm, others, |nth| nth, &test);
        in_each_keyed_place(algorithm, others, u128::from, &test);
        in_each_keyed_place(algorithm, others, |nth| nth.to_string(), &test);
    }
}

fn in_each_keyed_place<K: AsKey<K>>(
    algorithm: Algorithm,
    others: u64,
    key: fn(u64) -> K,
    test: impl Fn(BudgetRef<'_>, &ManualClock, &str),
) {
    for place in ["keyed", "beside a tier", "under a tier", "under an override"] {
        let clock = ManualClock::new();
        let users = KeyedLimiter::<K>::builder(algorithm).clock(clock.clone()).build();
        let _held: Vec<_> = (1..=others).map(|nth| users.try_permit(key(nth), 1)).collect();
        if place != "keyed" {
            users.set_tier("pro", algorithm).unwrap();
            users.set_override(key(u64::from(place != "under an override")), algorithm).unwrap();
        }
        let inner =
            if place == "under a tier" { &users.tier("pro").unwrap().inner } else { &users.inner };
        let budget = BudgetRef { inner, key: Some(key(0).fingerprint(inner.seeds())) };
        drop(Permit::try_new(budget, 1).unwrap());
        budget.reset();
        test(budget, &clock, place);
    }
}

/// Spends the budget by `verb`, and checks what each admission and the refusal did.
fn assert_usage(
    algorithm: Algorithm,
    verb: fn(BudgetRef<'_>) -> bool,
    [admission, refusal]: [Usage; 2],
) {
    in_each_place(algorithm, |budget, _, place| {
        assert_eq!(usage_of(|| verb(budget)), (true, admission), "{algorithm:?}, {place}");
        while verb(budget) {}
        assert_eq!(usage_of(|| verb(budget)), (false, refusal), "{algorithm:?}, {place}");
        assert_eq!(usage_of(|| budget.peek()).1, refusal, "{algorithm:?}, {place}");
    });
}

#[test]
fn an_admission_is_one_cas_and_a_refusal_writes_nothing() {
    for algorithm in word_algorithms() {
        for verb in VERBS {
            assert_usage(algorithm, verb, [ONE_CAS, NOTHING]);
        }
    }
}

#[test]
fn a_permit_is_one_cas_and_so_is_its_release() {
    let algorithm = Concurrency::new(4).into();
    assert_usage(algorithm, VERBS[2], [ONE_CAS, NOTHING]);
    in_each_place(algorithm, |budget, _, place| {
        let permit = Permit::try_new(budget, 1).unwrap();
        assert_eq!(usage_of(|| drop(permit)).1, ONE_CAS, "{place}");
    });
}

#[test]
fn a_sliding_log_takes_only_its_own_lock() {
    let own_lock = Usage { locks: 1, ..NOTHING };
    assert_usage(SlidingLog::new(QUOTA).into(), VERBS[0], [own_lock; 2]);
}

#[test]
fn the_refusal_of_a_blocked_key_writes_nothing() {
    for algorithm in word_algorithms() {
        in_each_place(algorithm, |budget, _, place| {
            budget.block_for(nanos(HOUR));
            for verb in VERBS {
                assert_eq!(usage_of(|| verb(budget)), (false, NOTHING), "{algorithm:?}, {place}");
            }
        });
    }
}

#[test]
fn a_check_that_does_the_upkeep_waits_for_no_lock() {
    for algorithm in word_algorithms() {
        in_each_place(algorithm, |budget, clock, place| {
            clock.advance(HOUR);
            let (is_admitted, usage) = usage_of(|| budget.check(1).is_ok());
            assert_eq!((is_admitted, usage.locks), (true, 0), "{algorithm:?}, {place}");
        });
    }
}

#[test]
fn a_later_refusal_writes_only_to_keep_windows_to_the_wall_clock() {
    for algorithm in word_algorithms() {
        in_each_place(algorithm, |budget, clock, place| {
            while budget.check(1).is_ok() {}
            clock.advance(Duration::from_secs(1));
            let [first, second] = [(); 2].map(|()| usage_of(|| budget.check(1).is_ok()));
            let follows_wall = algorithm.params(0, 0).unwrap().wall_offset.is_some();
            assert!(
                first.1 == NOTHING || (follows_wall && first.1.locks == 0),
                "{algorithm:?}, {place}"
            );
            assert_eq!(second, (false, NOTHING), "{algorithm:?}, {place}");
        });
    }
}

#[test]
fn a_block_that_has_ended_leaves_refusals_free() {
    in_each_place(QUOTA.into(), |budget, clock, place| {
        while budget.check(1).is_ok() {}
        budget.block_for(1);
        clock.advance(Duration::from_nanos(1));
        assert_eq!(usage_of(|| budget.check(1).is_ok()), (false, NOTHING), "{place}");
    });
}
