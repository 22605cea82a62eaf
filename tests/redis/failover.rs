//! The primary changes: behind one name, under Sentinel, and in a cluster.

use tickgate::redis::{Redis, SharedLimiter};

use crate::cluster::Cluster;
use crate::proxy::Proxy;
use crate::{Server, eventually, patient, quota};

const QUICK_COPY: &str = "--repl-diskless-sync-delay 0";

async fn replica_of(primary: &Server) -> Server {
    let replica = Server::start_with(|_| format!("--replicaof 127.0.0.1 {}", primary.port));
    replica.wait_until_in_step().await;
    replica
}

/// Spends 10 of the key's 100, and waits until the replica has that.
async fn spend(limiter: &SharedLimiter, key: u32, replica: &Server) {
    limiter.check_n(key, 10).await.unwrap();
    eventually("it was copied", async || replica.keys().contains(&limiter.redis_key(key))).await;
}

async fn is_shared_again(limiter: &SharedLimiter, key: u32) {
    eventually("the new primary answered", async || {
        let budget = limiter.peek(key).await;
        !budget.is_degraded() && budget.remaining() == 90
    })
    .await;
}

#[tokio::test]
async fn a_primary_that_is_demoted_is_left_at_once() {
    let old = Server::start_with(|_| QUICK_COPY.into());
    let (new, name) = (replica_of(&old).await, Proxy::to(old.port));
    let limiter =
        SharedLimiter::new(&patient(&name.url()).build().unwrap(), "test", quota("100/day"))
            .unwrap();
    spend(&limiter, 0, &new).await;
    new.query::<()>(&["REPLICAOF", "NO", "ONE"]);
    old.query::<()>(&["REPLICAOF", "127.0.0.1", &new.port.to_string()]);
    name.lead_to(new.port);
    let allowed = limiter.check(0).await.unwrap();
    assert_eq!((allowed.remaining(), allowed.is_degraded()), (89, false));
}

#[tokio::test]
async fn sentinels_lead_to_the_primary_before_and_after_it_freezes() {
    let primary = Server::start_with(|_| QUICK_COPY.into());
    let replica = replica_of(&primary).await;
    let sentinel = Server::start_with(|_| "--sentinel".into());
    sentinel.query::<()>(&[
        "SENTINEL",
        "MONITOR",
        "main",
        "127.0.0.1",
        &primary.port.to_string(),
        "1",
    ]);
    sentinel.query::<()>(&[
        "SENTINEL",
        "SET",
        "main",
        "down-after-milliseconds",
        "1500",
        "failover-timeout",
        "3000",
    ]);
    let replicas = || sentinel.query::<Vec<redis::Value>>(&["SENTINEL", "REPLICAS", "main"]);
    eventually("the sentinel saw the replica", async || replicas().len() == 1).await;
    sentinel.query::<()>(&["ACL", "SETUSER", "default", "resetpass", ">s3cret/"]);

    let gone = Server::start().port;
    let url = |name| {
        format!(
            "redis+sentinel://127.0.0.1:{gone},127.0.0.1:{}/{name}?sentinel_password=s3cret%2F",
            sentinel.port
        )
    };
    let error = Redis::new(&url("other")).unwrap().connect().await.unwrap_err().to_string();
    assert!(error.contains("name") && !error.contains("s3cret"), "{error}");
    let limiter =
        SharedLimiter::new(&Redis::new(&url("main/0")).unwrap(), "test", quota("100/day")).unwrap();
    spend(&limiter, 0, &replica).await;
    primary.freeze();
    is_shared_again(&limiter, 0).await;
}

#[tokio::test]
async fn a_cluster_follows_a_replica_that_takes_over_from_a_frozen_primary() {
    let settings = |_| format!("--cluster-require-full-coverage no {QUICK_COPY}");
    let cluster = Cluster::of(3, 1, settings).await;
    let (primary, replica) = (&cluster.0[2], &cluster.0[3]);
    let redis = Redis::new(&cluster.url()).unwrap();
    let limiter = SharedLimiter::new(&redis, "test", quota("100/day")).unwrap();
    let is_there = |key: &u32| cluster.slot(&limiter.redis_key(key)) > 11_000;
    let (moved, kept) = ((0..).find(is_there).unwrap(), (0..).find(|key| !is_there(key)).unwrap());
    spend(&limiter, moved, replica).await;
    // A replica takes over only the slots that it has heard are its primary's.
    let nodes = || replica.query::<String>(&["CLUSTER", "NODES"]);
    eventually("the replica knew the slots", async || nodes().contains("-16383")).await;
    primary.freeze();
    assert!(limiter.peek(moved).await.is_degraded());
    replica.query::<()>(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
    // The other nodes go on answering, which must not hide the silent one.
    let other = limiter.clone();
    tokio::spawn(async move {
        loop {
            other.peek(kept).await;
            tokio::time::sleep(crate::ms(5)).await;
        }
    });
    is_shared_again(&limiter, moved).await;
    assert!(!redis.last_error().unwrap().to_string().contains("redis+cluster://"));
}
