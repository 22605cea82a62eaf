//! A concurrency limit over several servers.

use futures_util::future::join_all;
use tickgate::redis::{SharedLimiter, check_all};
use tickgate::{Concurrency, Quota, Reason};

use crate::{PATIENT, Rig, eventually, ms, quota};

#[tokio::test]
async fn a_cap_of_two_admits_two_over_three_servers() {
    let rig = Rig::new();
    let hosts = [(); 3].map(|()| rig.limiter(Concurrency::new(2)));
    let answers = join_all((0..6).map(|nth| hosts[nth % 3].try_permit("acme", 1))).await;
    let (mut permits, refusals): (Vec<_>, Vec<_>) = answers.into_iter().partition(Result::is_ok);
    assert_eq!(permits.len(), 2);
    let denied = refusals[0].as_ref().unwrap_err();
    assert_eq!((denied.reason(), denied.retry_after()), (Reason::TooManyInFlight, None));

    let release = async {
        tokio::time::sleep(ms(30)).await;
        // Any thread may drop one.
        let permit = permits.pop();
        std::thread::spawn(|| drop(permit)).join().unwrap();
    };
    let (waiter, ()) = tokio::join!(hosts[2].acquire_permit("acme", 1, PATIENT), release);
    drop((waiter.unwrap(), permits));
    eventually("the key was deleted", async || rig.server.keys().is_empty()).await;
}

#[tokio::test]
async fn a_release_is_seen_by_the_next_request_and_other_verbs_leave_permits_alone() {
    let rig = Rig::new();
    let pool = rig.limiter(Concurrency::new(5));
    for _ in 0..20 {
        drop(pool.try_permit((), 5).await.unwrap());
    }
    let _permit = pool.try_permit((), 3).await.unwrap();
    assert_eq!(pool.check(()).await.unwrap_err().reason(), Reason::NeedsPermit);
    assert_eq!(pool.acquire((), 1).await.unwrap_err().reason(), Reason::NeedsPermit);
    assert_eq!(
        pool.acquire_permit((), 6, PATIENT).await.unwrap_err().reason(),
        Reason::CostTooLarge
    );
    assert!(!pool.charge((), 1).await);
    pool.refund((), 1).await.unwrap();
    pool.reset(()).await.unwrap();
    assert_eq!(pool.check_n((), 0).await.unwrap().remaining(), 2);
    pool.set_quota(Quota::per_second(10));
    assert_eq!(pool.peek(()).await.remaining(), 7);
}

#[tokio::test]
async fn a_wait_for_a_permit_ends_at_its_bound() {
    let server = crate::Server::start();
    let redis = crate::patient(&server.url()).build().unwrap();
    let pool = SharedLimiter::new(&redis, "pool", Concurrency::new(1)).unwrap();
    let _permit = pool.try_permit((), 1).await.unwrap();
    let started = std::time::Instant::now();
    assert_eq!(
        pool.acquire_permit((), 1, ms(50)).await.unwrap_err().reason(),
        Reason::TooManyInFlight
    );
    assert!(started.elapsed() >= ms(49));
}

#[test]
fn a_permit_is_renewed_while_it_is_held_and_expires_when_its_server_dies() {
    let rig = Rig::new();
    let pool =
        || SharedLimiter::builder(&rig.host(), "pool", Concurrency::new(2)).permit_timeout(ms(900));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (dying, living) = (runtime(), runtime());
    std::mem::forget(dying.block_on(pool().build().unwrap().try_permit((), 1)).unwrap());
    drop(dying);
    living.block_on(async {
        let pool = pool().build().unwrap();
        let _permit = pool.try_permit((), 1).await.unwrap();
        tokio::time::sleep(ms(1_500)).await;
        eventually("only the living permit counted", async || pool.peek(()).await.remaining() == 1)
            .await;
    });
}

#[tokio::test]
async fn permits_count_without_redis_and_reach_it_afterwards() {
    let mut rig = Rig::new();
    let (here, there) = (rig.limiter(Concurrency::new(3)), rig.limiter(Concurrency::new(3)));
    let theirs = there.try_permit((), 1).await.unwrap();
    let first = here.try_permit((), 1).await.unwrap();
    rig.server.kill();
    let _second = here.try_permit((), 1).await.unwrap();
    assert!(here.try_permit((), 1).await.unwrap_err().is_degraded());
    drop((first, theirs));
    let _third = here.try_permit((), 1).await.unwrap();
    rig.server.restart();
    let observer = rig.limiter(Concurrency::new(3));
    eventually("Redis knew of both", async || observer.peek(()).await.remaining() == 1).await;
}

#[tokio::test]
async fn a_check_of_several_limits_holds_its_permits() {
    let rig = Rig::new();
    let redis = rig.host();
    let streams = SharedLimiter::new(&redis, "streams", Concurrency::new(1)).unwrap();
    let requests = SharedLimiter::new(&redis, "requests", quota("2/day")).unwrap();
    let ask = || check_all([], [streams.ask("acme", 1), requests.ask("acme", 1)]);
    let admitted = ask().await.unwrap();
    assert_eq!(ask().await.unwrap_err().name(), Some("streams"));
    drop(admitted);
    drop(ask().await.unwrap());
    assert_eq!(ask().await.unwrap_err().name(), Some("requests"));
    assert_eq!(streams.peek("acme").await.remaining(), 1);
}

#[tokio::test]
async fn permits_that_redis_has_yet_to_learn_of_are_not_given_again() {
    let mut rig = Rig::new();
    let redis = rig.host();
    let pool = SharedLimiter::new(&redis, "test", Concurrency::new(2)).unwrap();
    let permit = pool.try_permit((), 2).await.unwrap();
    rig.server.restart();
    redis.connect().await.unwrap();
    assert_eq!(pool.try_permit((), 1).await.unwrap_err().reason(), Reason::TooManyInFlight);
    drop(permit);
    assert_eq!(pool.try_permit((), 2).await.unwrap().allowed().remaining(), 0);
}

#[tokio::test]
async fn a_holder_tells_a_restarted_redis_as_soon_as_it_has_reconnected() {
    let mut rig = Rig::new();
    let pool = SharedLimiter::builder(&rig.host(), "test", Concurrency::new(2));
    let pool = pool.permit_timeout(crate::secs(3_600)).build().unwrap();
    let _permit = pool.try_permit("acme", 2).await.unwrap();
    rig.server.restart();
    pool.peek("another key").await;
    let other = rig.limiter(Concurrency::new(2));
    eventually("Redis knew of it", async || other.peek("acme").await.remaining() == 0).await;
}
