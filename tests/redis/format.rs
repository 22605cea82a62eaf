//! What is stored in Redis. Running services depend on it, so these values never change in format 1.

use std::collections::HashSet;
use std::net::IpAddr;

use tickgate::redis::{Redis, SharedLimiter};
use tickgate::{FixedWindow, SlidingLog};

use crate::{Rig, ms, quota};

fn limiter(name: &'static str) -> SharedLimiter {
    SharedLimiter::new(&Redis::new("redis://127.0.0.1").unwrap(), name, quota("1/s")).unwrap()
}

fn doubles(numbers: &[f64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_be_bytes()).collect()
}

#[test]
fn names_are_the_same_everywhere() {
    let (api, address) = (limiter("api"), IpAddr::from([192, 0, 2, 1]));
    assert_eq!(api.redis_key("alice"), "tickgate:1:api:b:{0fb6d0a9a6e1d6a715a74a79d3b19100}");
    let tuple = api.redis_key((42_u8, -1_i64, address));
    assert_eq!(tuple, "tickgate:1:api:b:{f2b6abb87fe8ec3eb2531d4196d8e76c}");

    let redis = Redis::builder("redis://127.0.0.1").prefix("shop").build().unwrap();
    let log = SharedLimiter::new(&redis, "a:{é} %", SlidingLog::new(quota("1/s"))).unwrap();
    let escaped = "shop:1:a%3A%7B%C3%A9%7D%20%25:l:{e3b0c44298fc1c149afbf4c8996fb924}";
    assert_eq!(log.redis_key(()), escaped);
}

#[test]
fn no_key_shapes_its_name_or_meets_another() {
    let api = limiter("api");
    let names = [
        api.redis_key("a:b"),
        api.redis_key(("a", "b")),
        api.redis_key(("ab", "")),
        api.redis_key(("", "ab")),
        api.redis_key("{x}1"),
        api.redis_key("{x}2"),
        api.redis_key(""),
        api.redis_key(()),
        api.redis_key(1),
        api.redis_key(-1),
        api.redis_key("1"),
        api.redis_key(1_u128.to_be_bytes()),
        api.redis_key("x".repeat(1 << 20)),
    ];
    assert_eq!(names.iter().collect::<HashSet<_>>().len(), names.len());
    assert!(names.iter().all(|name| name.len() == 51 && name.matches('{').count() == 1));
    assert_eq!(api.redis_key(7_u8), api.redis_key(7_i64));
    assert_eq!(api.redis_key("a"), api.redis_key(b"a".to_vec()));
}

#[tokio::test]
async fn values_are_as_documented() {
    let rig = Rig::new();
    rig.clock.set(ms(1_800_000_000_123));
    let now = 1_800_000_000_123_000.0;

    let bucket = rig.limiter(quota("700/min burst 9"));
    bucket.check_n((), 2).await.unwrap();
    rig.limiter(FixedWindow::new(quota("5/s"))).check(()).await.unwrap();
    let window = doubles(&[5.0, 1e6, 5.0, 1.8e15, 3.0]);
    let lanes = [vec![1], window, vec![0], doubles(&[7.0, 6e5, 9.0, now, 3.0])].concat();
    assert_eq!(rig.server.query::<Vec<u8>>(&["GET", &bucket.redis_key(())]), lanes);

    let log = rig.limiter(SlidingLog::new(quota("5/s")));
    log.check_n("log", 2).await.unwrap();
    let entries: Vec<(Vec<u8>, f64)> =
        rig.server.query(&["ZRANGE", &log.redis_key("log"), "0", "-1", "WITHSCORES"]);
    assert_eq!(entries, [(doubles(&[now, 2.0, 2.0, now, 1e6]), now)]);
}

#[cfg(feature = "calendar")]
#[tokio::test]
async fn a_calendar_window_is_as_documented() {
    let rig = Rig::new();
    rig.clock.set(ms(1_800_000_000_123));
    let window = rig.limiter(FixedWindow::new(quota("5/month")).in_zone("Europe/Berlin").unwrap());
    window.check_n((), 2).await.unwrap();
    // January 2027, and then a February of 28 days.
    let length = 31.0 * 86_400e6 + 500_000.0 + (28.0 * 86_400.0 - 2_630_016.0);
    let numbers = [5.0, length, 2_630_016e6 + 328_443.0, 1_798_758_000e6, 2.0];
    let stored = rig.server.query::<Vec<u8>>(&["GET", &window.redis_key(())]);
    assert_eq!(stored, [vec![4], doubles(&numbers)].concat());
}
