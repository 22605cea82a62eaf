//! A healthy Redis that is far away, or behind a long queue, is still the one that decides.

use futures_util::future::{FutureExt, join_all};
use tickgate::Reason;
use tickgate::redis::{Redis, SharedLimiter};
use tokio::task::JoinSet;

use crate::proxy::Proxy;
use crate::{Rig, Server, admitted, eventually, ms, quota, undisturbed};

fn limiter(url: &str, name: &'static str, text: &str) -> SharedLimiter {
    SharedLimiter::new(&Redis::new(url).unwrap(), name, quota(text)).unwrap()
}

fn expect(passed: usize, expected: usize) -> Result<(), String> {
    if passed == expected { Ok(()) } else { Err(format!("{passed} passed")) }
}

#[tokio::test]
async fn three_servers_far_from_redis_share_one_budget() {
    for round_trip in [25, 60] {
        undisturbed(async || {
            let server = Server::start();
            let proxy = Proxy::to(server.port);
            proxy.set_round_trip(round_trip);
            let hosts = [(); 3].map(|()| limiter(&proxy.url(), "test", "100/day"));
            let clients = (0..60).map(|nth| admitted(&hosts[nth % 3], (), 5));
            expect(join_all(clients).await.iter().sum::<u64>() as usize, 100)
        })
        .await;
    }
}

#[tokio::test]
async fn connecting_is_not_a_failure() {
    undisturbed(async || {
        let rig = Rig::new();
        let spender = crate::patient(&rig.server.url()).build().unwrap();
        SharedLimiter::new(&spender, "test", quota("15/day")).unwrap().charge((), 15).await;
        let proxy = Proxy::to(rig.server.port);
        proxy.set_round_trip(15);
        expect(admitted(&limiter(&proxy.url(), "test", "15/day"), (), 15).await as usize, 0)
    })
    .await;
}

#[tokio::test]
async fn the_default_deadline_follows_the_round_trip_and_a_set_one_stays() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let default = Redis::new(&proxy.url()).unwrap();
    let set = Redis::builder(&proxy.url()).deadline(ms(30)).build().unwrap();
    for (round_trip, deadlines) in [(0, 20..40), (60, 140..1_001), (0, 20..40)] {
        proxy.set_round_trip(round_trip);
        eventually("the deadline followed", async || {
            let (default, set) = (default.health().await, set.health().await);
            assert_eq!(set.deadline(), ms(30));
            default.is_up()
                && deadlines.contains(&default.deadline().as_millis())
                && default.round_trip() >= Some(ms(round_trip))
                && set.is_up() == (round_trip == 0)
        })
        .await;
    }
}

/// Starts 10,000 checks at once on 100 keys, and tells how many pass.
async fn burst(limiter: &SharedLimiter) -> usize {
    let checks = (0..10_000).map(|nth| {
        let limiter = limiter.clone();
        async move { limiter.check(nth % 100).await.is_ok() }
    });
    JoinSet::from_iter(checks).join_all().await.into_iter().filter(|&passed| passed).count()
}

#[tokio::test]
async fn a_burst_of_checks_does_not_lift_the_limit() {
    for deadline in [None, Some(ms(20))] {
        undisturbed(async || {
            let server = Server::start();
            let builder = deadline
                .into_iter()
                .fold(Redis::builder(&server.url()), |it, time| it.deadline(time));
            let redis = builder.build().unwrap();
            redis.connect().await.unwrap();
            let passed = burst(&SharedLimiter::new(&redis, "test", quota("5/15m")).unwrap()).await;
            // Past a set deadline, those far back in the queue are refused.
            expect(if deadline.is_some() { passed.max(500) } else { passed }, 500)
        })
        .await;
    }
}

#[tokio::test]
async fn a_busy_limit_does_not_lift_another_on_the_same_connection() {
    undisturbed(async || {
        let server = Server::start();
        let redis = Redis::new(&server.url()).unwrap();
        let busy = SharedLimiter::new(&redis, "busy", quota("1000000/s")).unwrap();
        let logins = SharedLimiter::new(&redis, "login", quota("5/15m")).unwrap();
        let _clients = JoinSet::from_iter((0..2_000).map(|key| {
            let busy = busy.clone();
            async move { admitted(&busy, key, u64::MAX).await }
        }));
        let passed = join_all((0..20).map(|user| admitted(&logins, user, 12))).await;
        expect(passed.iter().sum::<u64>() as usize, 100)
    })
    .await;
}

#[tokio::test]
async fn a_queue_past_its_bound_refuses() {
    let rig = Rig::new();
    let redis = rig.host();
    let limiter = SharedLimiter::new(&redis, "test", quota("1000000/s")).unwrap();
    // Nothing is sent while this task does not yield.
    let check = || tokio::task::unconstrained(limiter.check(())).now_or_never();
    assert!((0..65_536).all(|_| check().is_none()));
    assert_eq!(check().unwrap().unwrap_err().reason(), Reason::Unavailable);
    assert!(redis.last_error().unwrap().to_string().contains("too many checks"));
    rig.server.freeze();
    let leased = SharedLimiter::builder(&redis, "leased", quota("1000/s")).leased(true);
    assert_eq!(leased.build().unwrap().check(()).await.unwrap_err().reason(), Reason::Unavailable);
}
