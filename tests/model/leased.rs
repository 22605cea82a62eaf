//! Leased mode in Redis. Batches come and go in the background, so its answers are compared with
//! the bound in docs/redis.md: they are an exact limit's, give or take what the servers can hold.

use std::time::Duration;

use fastrand::Rng;
use tickgate::Quota;
use tickgate::redis::{Redis, SharedLimiter};

use crate::places::{Outstanding, algorithm, block_on, enter_runtime, fresh_prefix};
use crate::reference::{Account, Lean, TOKEN};
use crate::run::seeds;
use crate::server::Server;
use crate::verbs::{DAY, HOUR, Kind, SECOND, Setting, Store, Zone, duration};

const COUNT: i128 = 4_000;

/// Returns how many checks were admitted, and how many refused.
fn run(url: &str, seed: u64) -> [usize; 2] {
    let mut rng = Rng::with_seed(seed);
    let daily = if cfg!(feature = "calendar") { Kind::Zoned(Zone::Berlin) } else { Kind::Stepped };
    let kind = rng
        .choice([Kind::Gcra, Kind::Stepped, Kind::FixedWindow, Kind::SlidingLog, daily])
        .unwrap();
    let period = if kind == daily { DAY } else { rng.choice([SECOND, 60 * SECOND]).unwrap() };
    let setting = Setting(kind, Quota::new(COUNT as u64, duration(period)).unwrap());
    // Two seconds before a midnight in Berlin.
    let mut now = 20_850 * DAY - HOUR - 2 * SECOND;
    let (clock, prefix) = (Outstanding::at(now).clock, fresh_prefix());
    let start_server = |_| {
        let redis = Redis::builder(url).prefix(&prefix).deadline(Duration::from_secs(10));
        let redis = redis.clock(clock.clone()).build().unwrap();
        SharedLimiter::builder(&redis, "main", algorithm(setting)).leased(true).build().unwrap()
    };
    let servers: Vec<_> = (0..rng.usize(1..=3)).map(start_server).collect();
    let held = servers.len() as i128 * 2 * (COUNT * SECOND / 10 / period).max(COUNT / 256);
    // A lease ends with its window.
    let excess = if kind.is_fixed_window() { 0 } else { held };

    let mut exact = Account::new(
        setting,
        Lean { is_strict: false, store: Store::Memory, lag: 0, has_exact_warmth: true },
    );
    let mut counts = [0; 2];
    for _ in 0..30 {
        let (server, most) = (rng.choice(&servers).unwrap(), rng.choice([2, 10, 100]).unwrap());
        for _ in 0..rng.usize(..60) {
            let cost = rng.i128(1..=most);
            let is_admitted = block_on(server.check_n("user", cost as u64)).is_ok();
            let over = exact.spent(now) + (cost - COUNT) * TOKEN;
            let is_right = if is_admitted { over <= excess * TOKEN } else { over > -held * TOKEN };
            assert!(
                is_right,
                "MODEL_SEED={seed}: {setting:?} is {} over, admitted: {is_admitted}",
                over / TOKEN
            );
            exact.spend(now, if is_admitted { cost } else { 0 });
            counts[usize::from(!is_admitted)] += 1;
        }
        let pause = rng.choice([1, 10, 10, 50, 200, 1_200]).unwrap() * SECOND / 1_000;
        clock.advance(duration(pause));
        now += pause;
    }
    counts
}

#[test]
fn servers_keep_within_two_batches_each_of_an_exact_limit() {
    let (server, _runtime) = (Server::start(), enter_runtime());
    let counts: Vec<_> = seeds(12).map(|seed| run(&server.url(), seed)).collect();
    assert!(counts.len() == 1 || (0..2).all(|nth| counts.iter().any(|it| it[nth] > 0)));
}
