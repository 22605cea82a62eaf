//! A cluster of three nodes.

use futures_util::future::join_all;
use tickgate::ManualClock;
use tickgate::redis::{Redis, SharedLimiter, check_all};

use crate::connecting::Certificate;
use crate::proxy::Proxy;
use crate::server::free_port;
use crate::{Server, admitted, each_algorithm, eventually, patient, quota};

pub struct Cluster(pub Vec<Server>);

impl Cluster {
    async fn start(more: impl Fn(u16) -> String) -> Self {
        Self::of(3, 0, more).await
    }

    /// The primaries share the slots evenly. The replicas follow them, and copy the last primary.
    pub async fn of(primaries: usize, replicas: usize, more: impl Fn(u16) -> String) -> Self {
        let start = |_| Server::start_with(|port| format!("--cluster-enabled yes {}", more(port)));
        let nodes: Vec<_> = (0..primaries + replicas).map(start).collect();
        let slots: Vec<_> = (0..16_384).map(|slot| slot.to_string()).collect();
        for (node, slots) in nodes.iter().zip(slots.chunks(slots.len().div_ceil(primaries))) {
            let slots = slots.iter().map(String::as_str);
            node.query::<()>(&Vec::from_iter(["CLUSTER", "ADDSLOTS"].into_iter().chain(slots)));
        }
        for (nth, node) in nodes.iter().enumerate() {
            node.query::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(nth + 1).to_string()]);
            let (_, tls): (String, String) = node.query(&["CONFIG", "GET", "tls-port"]);
            let port = if tls == "0" { node.port.to_string() } else { tls };
            nodes[..nth].iter().for_each(|it| it.query(&["CLUSTER", "MEET", "127.0.0.1", &port]));
        }
        let is_up = |node: &Server| node.query::<String>(&["CLUSTER", "INFO"]).contains("state:ok");
        eventually("the cluster formed", async || nodes.iter().all(is_up)).await;
        let last: String = nodes[primaries - 1].query(&["CLUSTER", "MYID"]);
        for replica in &nodes[primaries..] {
            replica.query::<()>(&["CLUSTER", "REPLICATE", &last]);
            replica.wait_until_in_step().await;
        }
        Self(nodes)
    }

    pub fn url(&self) -> String {
        let seeds = self.0.iter().take(2).map(|node| format!("127.0.0.1:{}", node.port));
        format!("redis+cluster://{}", Vec::from_iter(seeds).join(", "))
    }

    fn host(&self, prefix: &str) -> Redis {
        patient(&self.url()).prefix(prefix).clock(ManualClock::new()).build().unwrap()
    }

    fn calls(&self) -> u64 {
        self.0.iter().map(Server::calls).sum()
    }

    pub fn slot(&self, key: &str) -> u16 {
        self.0[0].query(&["CLUSTER", "KEYSLOT", key])
    }
}

#[tokio::test]
async fn keys_spread_over_the_nodes_and_are_shared() {
    let cluster = Cluster::start(|_| String::new()).await;
    let hosts = [cluster.host("a"), cluster.host("a")];
    hosts[0].connect().await.unwrap();
    for (name, algorithm) in ["gcra", "window", "log"].into_iter().zip(each_algorithm("3/hour")) {
        let limits =
            hosts.each_ref().map(|host| SharedLimiter::new(host, name, algorithm).unwrap());
        for user in (0..30).map(|nth| format!("{{same}}{nth}")) {
            assert_eq!(
                admitted(&limits[0], &user, 2).await + admitted(&limits[1], &user, 2).await,
                3
            );
        }
        cluster.0.iter().for_each(|node| node.query(&["SCRIPT", "FLUSH"]));
    }
    assert!(cluster.0.iter().all(|node| node.keys().len() > 9));
    let leased = SharedLimiter::builder(&hosts[0], "leased", quota("1000/s")).leased(true);
    assert_eq!(admitted(&leased.build().unwrap(), (), 1_100).await, 1_000);
    assert_eq!(hosts.map(|host| host.degraded_count()), [0, 0]);

    let alone = patient(&cluster.0[0].url()).build().unwrap();
    admitted(&SharedLimiter::new(&alone, "gcra", quota("1/s")).unwrap(), (), 1).await;
    admitted(&SharedLimiter::new(&alone, "gcra", quota("1/s")).unwrap(), "alice", 1).await;
    assert!(alone.last_error().unwrap().to_string().contains("redis+cluster://"));
}

#[tokio::test]
async fn layers_take_one_round_trip_in_one_slot_and_are_undone_across_slots() {
    let cluster = Cluster::start(|_| String::new()).await;
    for (prefix, global_key, calls) in [("a", "alice", 2), ("{b}", "all", 2), ("c", "all", 5)] {
        let redis = cluster.host(prefix);
        let global = SharedLimiter::new(&redis, "global", quota("10/s")).unwrap();
        let user = SharedLimiter::new(&redis, "user", quota("1/s")).unwrap();
        // Every node gets the script first.
        join_all((0..30).map(|key| global.peek(key))).await;
        let before = cluster.calls();
        for nth in 0..10 {
            let answer = check_all([], [global.ask(global_key, 1), user.ask("alice", 1)]).await;
            assert_eq!(answer.is_ok(), nth == 0);
        }
        assert_eq!(cluster.calls() - before, calls, "{prefix}");
        assert_eq!((global.peek(global_key).await.remaining(), redis.degraded_count()), (9, 0));
    }
}

#[tokio::test]
async fn one_lost_node_degrades_only_its_own_keys() {
    let mut cluster = Cluster::start(|_| "--cluster-require-full-coverage no".into()).await;
    let redis = Redis::new(&cluster.url()).unwrap();
    let limiter = SharedLimiter::new(&redis, "test", quota("1000000/s")).unwrap();
    let key_in = |slots: std::ops::Range<u16>| {
        (0..).find(|key| slots.contains(&cluster.slot(&limiter.redis_key(key)))).unwrap()
    };
    let (kept, lost): (u32, u32) = (key_in(0..5_000), key_in(11_500..16_384));
    let settles_on = async |expected: [bool; 2]| {
        let mut in_a_row = 0;
        eventually("the answers settled", async || {
            let answers = [limiter.check(kept).await, limiter.check(lost).await];
            in_a_row =
                (in_a_row + 1) * u32::from(answers.map(|it| it.unwrap().is_degraded()) == expected);
            in_a_row == 20
        })
        .await;
    };
    settles_on([false, false]).await;
    cluster.0[2].freeze();
    settles_on([false, true]).await;
    cluster.0[2].thaw();
    settles_on([false, false]).await;
    cluster.0[2].kill();
    settles_on([false, true]).await;
    cluster.0[2].restart();
    settles_on([false, false]).await;
}

/// The nodes announce their address, and the certificate has only their name.
#[tokio::test]
async fn a_cluster_takes_a_password_and_tls_for_the_host_in_the_url() {
    let certificate = Certificate::for_name("cluster", "DNS:localhost");
    let tls = |_| format!("--tls-cluster yes {}", certificate.arguments(free_port()));
    let cluster = Cluster::start(tls).await;
    let (_, port): (String, String) = cluster.0[0].query(&["CONFIG", "GET", "tls-port"]);
    cluster.0.iter().for_each(|node| node.query(&["CONFIG", "SET", "requirepass", "s3cret"]));
    let host = |login: &str| {
        let builder = patient(&format!("rediss+cluster://:{login}:{port}"));
        certificate.show(certificate.trust(builder)).build().unwrap()
    };
    let redis = host("s3cret@localhost");
    let limiter = SharedLimiter::new(&redis, "test", quota("1/s")).unwrap();
    for key in 0..20 {
        let is_shared = async || !limiter.peek(key).await.is_degraded();
        eventually("its node answered", async || is_shared().await).await;
    }
    let error = host("hunter2@localhost").connect().await.unwrap_err().to_string();
    assert!(error.to_lowercase().contains("password") && !error.contains("hunter2"), "{error}");
    let error = host("s3cret@127.0.0.1").connect().await.unwrap_err().to_string();
    assert!(error.contains("certificate"), "{error}");
}

/// A cluster of one node refuses scripts over several slots, as such an endpoint does.
#[tokio::test]
async fn one_endpoint_in_front_of_shards_gets_batches_by_slot() {
    let cluster = Cluster::of(1, 0, |_| String::new()).await;
    let redis = patient(&cluster.0[0].url()).build().unwrap();
    let users = SharedLimiter::new(&redis, "user", quota("3/hour")).unwrap();
    let answers = join_all((0..160).map(|nth| users.check(nth % 8))).await;
    assert_eq!(answers.iter().flatten().count(), 24);

    let redis_too = patient(&cluster.0[0].url()).build().unwrap();
    let users = SharedLimiter::new(&redis_too, "user", quota("3/hour")).unwrap();
    check_all([], [users.ask("new", 1), users.ask(0, 1)]).await.unwrap_err();
    assert_eq!(users.peek("new").await.remaining(), 3);
    assert_eq!((redis.degraded_count(), redis_too.degraded_count()), (0, 0));
}

#[tokio::test]
async fn a_prefix_in_braces_works_where_the_last_braces_choose_the_slot() {
    let cluster = Cluster::of(1, 0, |_| String::new()).await;
    let proxy = Proxy::to(cluster.0[0].port);
    proxy.hide_prefix_tag();
    let redis = patient(&proxy.url()).prefix("{limits}").build().unwrap();
    let users = SharedLimiter::new(&redis, "user", quota("3/hour")).unwrap();
    let answers = join_all((0..40).map(|nth| users.check(nth % 8))).await;
    assert_eq!((answers.iter().flatten().count(), redis.degraded_count()), (24, 0));
    assert_eq!(users.redis_key("alice"), "{limits}:1:user:b:{0fb6d0a9a6e1d6a715a74a79d3b19100}");
}

#[tokio::test]
async fn a_refund_that_loses_its_reply_on_a_cluster_counts_once() {
    let proxy = std::sync::OnceLock::new();
    let announce = |port| {
        let proxy: &Proxy = proxy.get_or_init(|| Proxy::to(port));
        proxy.lead_to(port);
        format!("--cluster-announce-ip 127.0.0.1 --cluster-announce-port {}", proxy.port)
    };
    let _cluster = Cluster::of(1, 0, announce).await;
    let proxy = proxy.get().unwrap();
    let redis = patient(&format!("redis+cluster://127.0.0.1:{}", proxy.port));
    let redis = redis.clock(ManualClock::new()).build().unwrap();
    let limiter = SharedLimiter::new(&redis, "test", quota("100/day")).unwrap();
    limiter.check_n((), 90).await.unwrap();
    proxy.lose_next_reply();
    let _ = limiter.refund((), 30).await;
    assert!(!proxy.will_lose_reply());
    eventually("Redis answered", async || redis.health().await.is_up()).await;
    assert_eq!(limiter.peek(()).await.remaining(), 40);
}
