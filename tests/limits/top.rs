//! `top`, and the text of keys.

use std::fmt::Debug;
use std::net::{IpAddr, Ipv6Addr};

use tickgate::{AsKey, Concurrency, Key, KeyedLimiter, ManualClock, Quota};

use crate::support::*;

fn remembering<K: AsKey<K>>() -> KeyedLimiter<K> {
    KeyedLimiter::builder(Quota::per_hour(9)).remember_keys(true).clock(ManualClock::new()).build()
}

fn listed<K: AsKey<K>>(limiter: &KeyedLimiter<K>, count: usize) -> Vec<(String, u64)> {
    limiter.top(count).iter().map(|it| (it.to_string(), it.budget().remaining())).collect()
}

#[test]
fn blocked_keys_come_first_and_then_the_heaviest_of_every_tier() {
    for algorithm in bursting(Quota::per_hour(100)) {
        let (users, _) = keyed::<u64>(algorithm);
        (100..5_000).for_each(|user| _ = users.check(user));
        users.set_tier("pro", Quota::per_hour(1_000)).unwrap();
        users.tier("pro").unwrap().check_n(1, 300).unwrap();
        users.set_override(2, Quota::per_hour(500)).unwrap();
        users.check_n(2, 200).unwrap();
        users.check_n(3, 100).unwrap();
        users.block_for(4, HOUR);
        let expected = [("4", 0), ("1", 700), ("2", 300), ("3", 0)];
        assert_eq!(listed(&users, 4), expected.map(|(key, left)| (key.to_owned(), left)));
        assert_eq!(
            users.top(2).iter().map(|it| it.is_blocked()).collect::<Vec<_>>(),
            [true, false]
        );
        assert!(users.top(0).is_empty());
    }
}

#[test]
fn keys_that_have_refilled_are_left_out() {
    let (users, clock) = keyed::<u64>(Quota::per_second(1));
    users.check(1).unwrap();
    users.block_for(2, secs(1));
    clock.advance(secs(1));
    assert!(users.top(usize::MAX).is_empty());
}

#[test]
fn permits_count_as_spent() {
    let (users, _) = keyed::<u64>(Concurrency::new(5));
    let _held = users.try_permit(7, 2).unwrap();
    assert_eq!(listed(&users, 9), [("7".to_owned(), 3)]);
}

#[test]
fn integers_and_addresses_come_back_from_the_table() {
    fn comes_back<K: AsKey<K> + Copy + PartialEq + Debug>(key: K) {
        let (limiter, _) = keyed::<K>(Quota::per_hour(9));
        limiter.check(key).unwrap();
        assert_eq!(limiter.top(1)[0].key(), Some(&key));
    }
    comes_back(u64::MAX);
    comes_back(-7i32);
    comes_back(u128::MAX / 3);
    comes_back([7u8; 16]);
    comes_back(Ipv6Addr::LOCALHOST);
    for address in ["192.0.2.1", "0.0.0.0", "2001:db8:1:2::", "2001:db8::1", "::", "0:0:1::"] {
        comes_back(address.parse::<IpAddr>().unwrap());
    }
}

#[test]
fn text_comes_back_only_if_it_is_remembered() {
    let (forgetful, _) = keyed::<String>(Quota::per_hour(9));
    forgetful.check("alice").unwrap();
    assert_eq!(listed(&forgetful, 1), [("(unknown)".to_owned(), 8)]);

    let users = remembering::<String>();
    users.check_n("ali\nce", 2).unwrap();
    users.check("é".repeat(1_000)).unwrap();
    let top = users.top(2);
    assert_eq!(
        (top[0].key().unwrap().as_str(), top[0].to_string()),
        ("ali\nce", "ali\\nce".into())
    );
    assert_eq!((top[1].key(), top[1].to_string()), (None, "é".repeat(64)));
}

#[test]
fn tuples_and_own_types_are_displayed() {
    #[derive(Hash)]
    struct Endpoint(u32, &'static str);
    impl Key for Endpoint {}

    let logins = remembering::<(String, IpAddr)>();
    logins.check(("alice", IpAddr::from([192, 0, 2, 1]))).unwrap();
    assert_eq!(logins.top(1)[0].to_string(), "alice|192.0.2.1");
    let endpoints = remembering::<Endpoint>();
    endpoints.check(Endpoint(7, "/a")).unwrap();
    assert_eq!(endpoints.top(1)[0].to_string(), "7|/a");
    let tokens = remembering::<Vec<u8>>();
    tokens.check(b"abc").unwrap();
    assert_eq!(tokens.top(1)[0].key().unwrap(), b"abc");
}

#[test]
fn remembered_text_is_bounded_by_the_keys_and_outlasts_a_flood() {
    let builder = KeyedLimiter::<String>::builder(Quota::per_hour(9)).clock(ManualClock::new());
    let users = builder.remember_keys(true).max_keys(500).build();
    users.check_n("heavy", 9).unwrap();
    (0..30_000).for_each(|nth| _ = users.check(format!("{nth:0200}")));
    assert!(users.bytes() < 300_000, "{}", users.bytes());
    assert_eq!(users.top(1)[0].key().unwrap(), "heavy");
}

#[test]
fn every_new_key_of_a_batch_is_remembered() {
    let users = remembering::<String>();
    users.check_batch([("a", 3), ("b", 2), ("c", 1)], &mut [false; 3]);
    assert_eq!(listed(&users, 3), [("a".into(), 6), ("b".into(), 7), ("c".into(), 8)]);
}
