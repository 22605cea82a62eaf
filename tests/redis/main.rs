//! Shared limits, on real Redis servers that each test starts for itself.

mod agreement;
mod blocks;
mod cluster;
mod connecting;
mod distance;
mod exact;
mod failover;
mod failures;
mod format;
mod layers;
mod leased;
mod outages;
mod permits;
mod processes;
mod proxy;
mod quotas;
mod released;
mod server;
mod verbs;
mod waiting;

use std::time::{Duration, Instant};

use redis::FromRedisValue;
use server::Server;
use tickgate::redis::{Redis, RedisBuilder, SharedKey, SharedLimiter};
use tickgate::{Algorithm, FixedWindow, ManualClock, Quota, SlidingLog, SlidingWindow};

/// So long that a busy machine degrades no decision.
const PATIENT: Duration = Duration::from_secs(30);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

fn each_algorithm(text: &str) -> [Algorithm; 3] {
    let quota = quota(text);
    [quota.into(), FixedWindow::new(quota).into(), SlidingLog::new(quota).into()]
}

/// With the sliding window, whose times differ from the others'.
fn every_algorithm(text: &str) -> impl Iterator<Item = Algorithm> {
    each_algorithm(text).into_iter().chain([SlidingWindow::new(quota(text)).into()])
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn patient(url: &str) -> RedisBuilder {
    Redis::builder(url).deadline(PATIENT)
}

/// A server, and the clock that its limits follow.
struct Rig {
    server: Server,
    clock: ManualClock,
}

impl Rig {
    fn new() -> Self {
        Self { server: Server::start(), clock: ManualClock::new() }
    }

    /// A connection of its own, as another host would have.
    fn host(&self) -> Redis {
        patient(&self.server.url()).clock(self.clock.clone()).build().unwrap()
    }

    fn limiter(&self, algorithm: impl Into<Algorithm>) -> SharedLimiter {
        SharedLimiter::new(&self.host(), "test", algorithm).unwrap()
    }

    fn leased(&self, algorithm: impl Into<Algorithm>) -> SharedLimiter {
        SharedLimiter::builder(&self.host(), "test", algorithm).leased(true).build().unwrap()
    }
}

impl Server {
    fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).unwrap()
    }

    /// How many times a script was asked for by its hash, as each round trip first does.
    fn calls(&self) -> u64 {
        let stats: String = self.query(&["INFO", "commandstats"]);
        let calls = stats.split_once("cmdstat_evalsha:calls=").map_or("0", |(_, rest)| rest);
        calls.split(',').next().unwrap().parse().unwrap()
    }

    /// The keys of limits, without those that keep replies.
    fn keys(&self) -> Vec<String> {
        self.query(&["KEYS", "*:[blp]:{*"])
    }

    /// Waits until this replica has copied its primary.
    async fn wait_until_in_step(&self) {
        let info = || self.query::<String>(&["INFO", "replication"]);
        eventually("it was in step", async || info().contains("master_link_status:up")).await;
    }
}

/// How many of `asked` checks in a row pass.
async fn admitted(limiter: &SharedLimiter, key: impl SharedKey, asked: u64) -> u64 {
    let mut passed = 0;
    for _ in 0..asked {
        passed += u64::from(limiter.check(&key).await.is_ok());
    }
    passed
}

/// For what holds under the default deadline, unless a busy machine starves Redis for longer than that.
async fn undisturbed(mut attempt: impl AsyncFnMut() -> Result<(), String>) {
    let mut failures = Vec::new();
    while let Err(failure) = attempt().await {
        failures.push(failure);
        assert!(failures.len() < 6, "{failures:?}");
    }
}

/// Waits for something that happens in real time.
async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENT, "it never came true that {what}");
        tokio::time::sleep(ms(5)).await;
    }
}
