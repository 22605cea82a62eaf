//! Shared limits on a `redis-server` that this starts on loopback:
//! `cargo bench -p tickgate-benches --features redis --bench redis [-- exact|leased|delivery|frozen]`.
//! `REDIS_GCRA` can name `gcra.lua` of the npm package `redis-gcra`, to time that as a peer.

#[path = "../tests/redis/server.rs"]
mod server;

use std::hint::black_box;
use std::time::{Duration, Instant, SystemTime};

use hdrhistogram::Histogram;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, IntoConnectionInfo};
use server::Server;
use tickgate::redis::{Redis, SharedLimiter};
use tickgate::{Algorithm, FixedWindow, Quota, SlidingLog};
use tickgate_benches::table::markdown;
use tokio::task::{JoinSet, LocalSet};

const KEYS: u64 = 1_000;
const ROUNDS: usize = 9;
const ROUND: Duration = Duration::from_millis(100);

const BARE: &str = "return redis.call('INCR', KEYS[1])";
/// What any limiter on the server's clock must do, with none of the arithmetic.
const FLOOR: &str = "redis.call('TIME') redis.call('GET', KEYS[1]) redis.call('SET', KEYS[1], 1, 'PX', 60000) return 1";

fn main() {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let wants = |part: &str| filter.as_ref().is_none_or(|filter| filter == part);
    LocalSet::new().block_on(&runtime(), async {
        let server = Server::start();
        if wants("exact") {
            exact(&server).await;
        }
        if wants("leased") {
            leased(&server).await;
        }
        if wants("delivery") {
            delivery(&server).await;
        }
        if wants("frozen") {
            frozen(&server).await;
        }
    });
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn print(header: &str, labels: usize, rows: &[Vec<String>]) {
    println!("{}", markdown(&Vec::from_iter(header.split('|').map(String::from)), labels, rows));
}

/// A connection with the settings that the limiter gives its own.
async fn connection(server: &Server) -> MultiplexedConnection {
    let info = server.url().into_connection_info().unwrap();
    let client =
        redis::Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)));
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    client.unwrap().get_multiplexed_async_connection_with_config(&config).await.unwrap()
}

async fn load(server: &Server, script: &str) -> String {
    let mut command = redis::cmd("SCRIPT");
    command.arg("LOAD").arg(script).query_async(&mut connection(server).await).await.unwrap()
}

async fn host(server: &Server) -> Redis {
    let redis = Redis::builder(&server.url()).deadline(Duration::from_secs(5)).build().unwrap();
    redis.connect().await.unwrap();
    redis
}

/// The scripts that the server has run, and the processor seconds that it has used.
async fn usage(server: &Server) -> (f64, f64) {
    let mut connection = connection(server).await;
    let info: String = redis::cmd("INFO").arg("all").query_async(&mut connection).await.unwrap();
    let field = |name| {
        let value = info.split_once(name).and_then(|(_, rest)| rest.split([',', '\r']).next());
        value.map_or(0.0, |value| value.parse::<f64>().unwrap())
    };
    (field("cmdstat_evalsha:calls="), field("used_cpu_sys:") + field("used_cpu_user:"))
}

#[derive(Clone)]
enum Caller {
    Script(MultiplexedConnection, String),
    Peer(MultiplexedConnection, String),
    Limiter(SharedLimiter),
}

impl Caller {
    async fn call(&mut self, key: u64) {
        match self {
            Self::Script(connection, hash) => {
                let mut command = redis::cmd("EVALSHA");
                command.arg(&*hash).arg(1).arg(key).query_async::<u64>(connection).await.unwrap();
            }
            Self::Peer(connection, hash) => {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
                let mut command = redis::cmd("EVALSHA");
                // The time, the burst, 60 a minute, and the cost.
                command.arg(&*hash).arg(1).arg(KEYS + key).arg((now, 1_000_000, 60, 60_000, 1));
                command.exec_async(connection).await.unwrap();
            }
            Self::Limiter(limiter) => assert!(!limiter.check(key).await.unwrap().is_degraded()),
        }
    }

    /// Calls a second, and the server's processor microseconds for each.
    async fn round(&self, server: &Server, in_flight: u64) -> [f64; 2] {
        let ((_, cpu), started, mut tasks) = (usage(server).await, Instant::now(), JoinSet::new());
        for seed in 0..in_flight {
            let (mut caller, mut random) = (self.clone(), fastrand::Rng::with_seed(seed));
            tasks.spawn(async move {
                let mut calls = 0.0;
                while started.elapsed() < ROUND {
                    caller.call(random.u64(..KEYS)).await;
                    calls += 1.0;
                }
                calls
            });
        }
        let calls: f64 = tasks.join_all().await.iter().sum();
        [calls / started.elapsed().as_secs_f64(), (usage(server).await.1 - cpu) * 1e6 / calls]
    }
}

async fn exact(server: &Server) {
    let mut callers = Vec::new();
    for (name, script) in [("one-line script", BARE), ("`TIME`, `GET` and `SET` alone", FLOOR)] {
        callers.push((name, Caller::Script(connection(server).await, load(server, script).await)));
    }
    if let Some(path) = std::env::var_os("REDIS_GCRA") {
        let hash = load(server, &std::fs::read_to_string(path).unwrap()).await;
        callers.push(("redis-gcra", Caller::Peer(connection(server).await, hash)));
    }
    let quota = Quota::per_minute(60).with_burst(1_000_000);
    let algorithms: [(_, Algorithm); 3] = [
        ("GCRA", quota.into()),
        ("fixed window", FixedWindow::new(Quota::per_minute(1_000_000)).into()),
        ("sliding log", SlidingLog::new(Quota::per_second(1_000_000)).into()),
    ];
    for (name, algorithm) in algorithms {
        let limiter = SharedLimiter::new(&host(server).await, name, algorithm).unwrap();
        callers.push((name, Caller::Limiter(limiter)));
    }
    let mut rows = Vec::new();
    for in_flight in [1, 16, 256] {
        // The callers take turns, so that noise falls on all alike.
        let mut rounds = vec![Vec::new(); callers.len()];
        for _ in 0..ROUNDS {
            for ((_, caller), rounds) in callers.iter().zip(&mut rounds) {
                rounds.push(caller.round(server, in_flight).await);
            }
        }
        rounds.iter_mut().for_each(|rounds| rounds.sort_by(|a, b| a[0].total_cmp(&b[0])));
        for ((name, _), its_rounds) in callers.iter().zip(&rounds) {
            let [rate, cpu] = its_rounds[ROUNDS / 2];
            let share = 100.0 * rate / rounds[0][ROUNDS / 2][0];
            let figures = [format!("{rate:.0}"), format!("{share:.0}%"), format!("{cpu:.1}")];
            rows.push([&[in_flight.to_string(), name.to_string()][..], &figures].concat());
        }
    }
    print("In flight|Call|Calls a second|Of the one-liner|Redis µs a call", 2, &rows);
}

/// Times single checks for `span`. The figures include one reading of the clock.
async fn latencies(limiter: &SharedLimiter, span: Duration) -> Histogram<u64> {
    let (clock, mut nanos) = (quanta::Clock::new(), Histogram::new(3).unwrap());
    let started = clock.raw();
    loop {
        let before = clock.raw();
        let _ = black_box(limiter.check(black_box("alice")).await);
        let after = clock.raw();
        nanos.record(clock.delta_as_nanos(before, after)).unwrap();
        if clock.delta(started, after) > span {
            return nanos;
        }
    }
}

fn quantiles(nanos: &Histogram<u64>) -> [String; 3] {
    [0.5, 0.99, 1.0].map(|quantile| nanos.value_at_quantile(quantile).to_string())
}

async fn leased(server: &Server) {
    let mut rows = Vec::new();
    for (name, per_second, threads) in [
        ("admitting", 100_000_000, 1),
        ("nearly all refused", 100_000, 1),
        ("admitting, two threads", 100_000_000, 2),
    ] {
        let limiter =
            SharedLimiter::builder(&host(server).await, name, Quota::per_second(per_second));
        let limiter = limiter.leased(true).build().unwrap();
        let (before, _) = usage(server).await;
        let other = (threads == 2).then(|| limiter.clone()).map(|limiter| {
            tokio::task::spawn_blocking(move || runtime().block_on(latencies(&limiter, 20 * ROUND)))
        });
        let mut nanos = latencies(&limiter, 20 * ROUND).await;
        if let Some(other) = other {
            nanos += other.await.unwrap();
        }
        let checks_a_trip = nanos.len() as f64 / (usage(server).await.0 - before);
        rows.push(
            [&[name.into()][..], &quantiles(&nanos), &[format!("{checks_a_trip:.0}")]].concat(),
        );
    }
    print("Leased hot key|Median ns|p99 ns|Longest ns|Checks a round trip", 1, &rows);
}

/// Four hosts offer `load` times the quota between them for 3 s, each at an even pace.
async fn delivery(server: &Server) {
    const RATE: f64 = 50_000.0;
    const SECONDS: f64 = 3.0;
    let quota = Quota::per_second(RATE as u32).with_burst(RATE as u32 / 5);
    let mut rows = Vec::new();
    for (spread, shares) in [("even", [0.25; 4]), ("90/10", [0.9, 0.1 / 3.0, 0.1 / 3.0, 0.1 / 3.0])]
    {
        for load in [1, 2] {
            let ((before, _), mut hosts) = (usage(server).await, JoinSet::new());
            for share in shares {
                let limiter = SharedLimiter::builder(&host(server).await, spread, quota);
                let limiter = limiter.leased(true).build().unwrap();
                hosts.spawn(async move {
                    let (started, mut asked, mut passed) = (Instant::now(), 0.0, 0.0);
                    while let elapsed @ ..SECONDS = started.elapsed().as_secs_f64() {
                        while asked < elapsed * RATE * f64::from(load) * share {
                            passed += f64::from(limiter.check(load).await.is_ok());
                            asked += 1.0;
                        }
                        tokio::time::sleep(Duration::from_millis(1)).await;
                    }
                    passed
                });
            }
            let passed: f64 = hosts.join_all().await.iter().sum();
            let offered = RATE * SECONDS * f64::from(load);
            let ideal = offered.min(quota.burst() as f64 + RATE * SECONDS);
            let trips = usage(server).await.0 - before;
            let figures =
                [format!("{:.1}%", 100.0 * passed / ideal), format!("{:.0}", offered / trips)];
            rows.push([&[spread.into(), format!("{load}×")][..], &figures].concat());
        }
    }
    print("Spread|Load|Admitted, of what one exact limiter would|Checks a round trip", 2, &rows);
}

async fn frozen(server: &Server) {
    let mut rows = Vec::new();
    for (name, leased) in [("exact", false), ("leased", true)] {
        let redis = Redis::new(&server.url()).unwrap();
        redis.connect().await.unwrap();
        let limiter = SharedLimiter::builder(&redis, "frozen", Quota::per_second(100_000_000));
        server.freeze();
        let nanos = latencies(&limiter.leased(leased).build().unwrap(), 10 * ROUND).await;
        server.thaw();
        rows.push([&[name.into()][..], &quantiles(&nanos)].concat());
    }
    print("Redis frozen|Median ns|p99 ns|Longest ns", 1, &rows);
}
