//! Several limits checked as one.

use std::cmp::Reverse;
use std::net::IpAddr;

use proptest::prelude::*;
use tickgate::{
    Admitted, Concurrency, FixedWindow, KeyedLimiter, Limiter, ManualClock, Reason, WhenFull,
    check_all,
};

use crate::support::*;

#[test]
fn a_user_who_is_refused_does_not_spend_the_global_limit() {
    for (global, per_user) in bursting(quota("10/s")).into_iter().zip(rates(quota("1/s")).skip(2)) {
        let ((everyone, _), (users, _)) = (direct(global), keyed::<String>(per_user));
        assert_eq!(passes(10, || check_all([everyone.ask(1), users.ask("alice", 1)])), 1);
        assert_eq!(everyone.peek().remaining(), 9);
    }
}

#[test]
fn a_refusal_names_the_longest_wait_and_an_admission_the_tightest_remainder() {
    let clock = ManualClock::new();
    let named = |name, text| Limiter::builder(quota(text)).name(name).clock(clock.clone()).build();
    let (second, minute, day) = (named("s", "2/s"), named("m", "3/min"), named("d", "1000/day"));
    let ask = |cost| check_all([second.ask(cost), minute.ask(cost), day.ask(cost)]);

    let tightest = ask(2).unwrap().tightest();
    assert_eq!((tightest.name(), tightest.remaining()), (Some("m"), 1));
    let denied = ask(2).unwrap_err();
    assert_eq!((denied.name(), denied.retry_after()), (Some("m"), Some(secs(20))));
    assert!(denied.to_string().starts_with("m: "));
    let never = ask(3).unwrap_err();
    assert_eq!((never.name(), never.reason()), (Some("s"), Reason::CostTooLarge));
    clock.advance(secs(20));
    assert!(ask(2).is_ok());
}

#[test]
fn any_mix_admits_only_if_each_would_and_charges_all_or_none() {
    let requests = prop::collection::vec((0..200u64, 0..3u8, [0..4u64, 0..4, 0..4]), 1..50);
    for_all(100, ([0..8usize, 0..8, 0..8], requests), |(kinds, requests)| {
        let clock = ManualClock::new();
        let [a, b, c] = kinds.map(|nth| rates(quota("6/s")).nth(nth).unwrap());
        let build = || {
            (
                Limiter::builder(a).clock(clock.clone()).build(),
                KeyedLimiter::<u8>::builder(b).clock(clock.clone()).build(),
                KeyedLimiter::<IpAddr>::builder(c).clock(clock.clone()).build(),
            )
        };
        let ((all, users, hosts), twin) = (build(), build());
        for (pause, user, [x, y, z]) in requests {
            clock.advance(ms(pause));
            let ip = IpAddr::from([192, 0, 2, user % 2]);
            let budgets = |(all, users, hosts): (&Limiter, &KeyedLimiter<u8>, &KeyedLimiter<_>)| {
                [all.peek(), users.peek(user), hosts.peek(ip)].map(|budget| budget.remaining())
            };
            let before = budgets((&twin.0, &twin.1, &twin.2));
            match check_all([all.ask(x), users.ask(user, y), hosts.ask(ip, z)]) {
                Ok(admitted) => {
                    let each = [twin.0.check_n(x), twin.1.check_n(user, y), twin.2.check_n(ip, z)];
                    let each = each.map(Result::unwrap);
                    let tightness = |nth: usize| {
                        let repeats = each[nth].remaining().checked_div([x, y, z][nth]);
                        (repeats.unwrap_or(u64::MAX), Reverse(each[nth].reset_after()))
                    };
                    let least = (0..3).map(tightness).min().unwrap();
                    assert!(
                        (0..3).any(|n| tightness(n) == least && each[n] == admitted.tightest())
                    );
                }
                Err(_) => assert!(before.iter().zip([x, y, z]).any(|(&left, cost)| left < cost)),
            }
            assert_eq!(budgets((&all, &users, &hosts)), budgets((&twin.0, &twin.1, &twin.2)));
        }
    });
}

#[test]
fn permits_are_held_by_an_admission_and_untouched_by_a_refusal() {
    let ((rate, _), (pool, _)) = (direct(quota("2/s")), direct(Concurrency::new(1)));
    let ask = || check_all([pool.ask(1), rate.ask(1)]);
    let admitted = ask().unwrap();
    assert_eq!(ask().unwrap_err().reason(), Reason::TooManyInFlight);
    drop(admitted);
    assert_eq!(passes(5, ask), 1);
    assert_eq!(pool.peek().remaining(), 1);
}

#[test]
fn a_refusal_that_shows_only_when_charging_takes_the_other_charges_back() {
    for algorithm in bursting(quota("10/s")) {
        let ((users, _), (pools, _)) = (keyed::<u64>(algorithm), keyed::<u64>(Concurrency::new(1)));
        let builder = KeyedLimiter::<u64>::builder(quota("1/hour"));
        let full = builder.max_keys(1).when_full(WhenFull::Refuse).build();
        full.check(0).unwrap();
        let denied = check_all([users.ask(1, 3), pools.ask(1, 1), full.ask(1, 1)]).unwrap_err();
        assert_eq!(denied.reason(), Reason::TableFull);
        assert!(check_all([users.ask(1, 4), users.ask(1, 4), users.ask(1, 4)]).is_err());
        assert_eq!((users.peek(1).remaining(), pools.peek(1).remaining()), (10, 1));
    }
}

#[test]
fn a_new_key_that_is_asked_twice_in_one_request_pays_for_both_or_neither() {
    let (users, _) = keyed::<u64>(quota("3/hour"));
    users.check(0).unwrap();
    assert_eq!(check_all([users.ask(1, 1), users.ask(1, 2)]).unwrap().tightest().remaining(), 0);
    assert!(check_all([users.ask(2, 2), users.ask(2, 2)]).is_err());
    assert_eq!([1, 2].map(|key| users.peek(key).remaining()), [0, 3]);
}

#[test]
fn limits_built_at_different_times_or_on_different_clocks_keep_their_own_time() {
    let (early, clock) = direct(quota("1/s"));
    clock.advance(HOUR);
    let late = Limiter::builder(quota("1/s")).clock(clock.clone()).build();
    let (apart, other_clock) = direct(quota("1/s"));
    let ask = || check_all([early.ask(1), late.ask(1), apart.ask(1)]);
    assert_eq!(passes(3, ask), 1);
    clock.advance(secs(1));
    assert_eq!(passes(3, ask), 0);
    other_clock.advance(secs(1));
    assert_eq!(passes(3, ask), 1);
    assert!(check_all([]).is_ok());
}

#[test]
fn the_tightest_limit_has_the_fewest_repeats_left_and_then_the_longest_reset() {
    let ((requests, _), (tokens, _)) = (direct(quota("60/min")), direct(quota("100_000/min")));
    let admitted: Admitted<2> = check_all([requests.ask(1), tokens.ask(99_900)]).unwrap();
    assert_eq!(admitted.tightest().remaining(), 100);

    for order in [[0, 1], [1, 0]] {
        let clock = ManualClock::new();
        let window = |text| Limiter::builder(FixedWindow::new(quota(text))).clock(clock.clone());
        let limits = ["1/s", "2/day"].map(|text| window(text).build());
        let ask = || check_all(order.map(|nth| limits[nth].ask(1))).unwrap().tightest();
        assert_eq!(ask().reset_after(), secs(1));
        clock.advance(secs(1));
        assert_eq!(ask().reset_after(), secs(86_399));
    }
}

#[test]
fn a_vec_of_asks_holds_every_permit() {
    let (pools, _) = keyed::<u64>(Concurrency::new(1));
    let asks = || (0..6).map(|key| pools.ask(key, 1)).collect::<Vec<_>>();
    let admitted: Admitted = check_all(asks()).unwrap();
    assert!((0..6).all(|key| pools.peek(key).remaining() == 0));
    drop(admitted);
    assert!(tickgate::acquire_all_blocking(asks(), ms(0)).is_ok());
}

#[test]
fn answers_are_equal_if_their_figures_are() {
    let ((one, _), (other, _)) = (direct(quota("2/s")), keyed::<u64>(quota("2/s")));
    let first = one.check();
    assert_eq!(first, other.check(1));
    assert_ne!(first, one.check());
    assert_ne!(one.peek(), other.peek(1));
    assert_ne!(one.check_n(1), one.check_n(2));
}
