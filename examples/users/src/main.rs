//! Several threads send well-behaved and abusive users through one per-user limit, and the program
//! prints who was admitted and what a check cost: `cargo run --release -p users`.

use std::thread;
use std::time::{Duration, Instant};

use tickgate::{KeyedLimiter, Quota};

const QUOTA: Quota = Quota::per_second(100).with_burst(20);
const RUN: Duration = Duration::from_secs(1);
/// Half the quota.
const POLITE_PAUSE: Duration = Duration::from_millis(20);
/// Checks between looks at the time, so that looking costs next to nothing.
const FLOOD: u64 = 10_000;

struct Tally {
    user: &'static str,
    sent: u64,
    admitted: u64,
    busy: Duration,
}

/// Sends `at_once` requests and pauses, again and again.
fn send(
    limiter: &KeyedLimiter<String>,
    user: &'static str,
    at_once: u64,
    pause: Duration,
) -> Tally {
    let mut tally = Tally { user, sent: 0, admitted: 0, busy: Duration::ZERO };
    let start = Instant::now();
    while start.elapsed() < RUN {
        let before = Instant::now();
        tally.admitted += (0..at_once).filter(|_| limiter.check(user).is_ok()).count() as u64;
        tally.busy += before.elapsed();
        tally.sent += at_once;
        thread::sleep(pause);
    }
    tally
}

fn main() {
    let limiter = &KeyedLimiter::<String>::new(QUOTA);
    let (polite, abusive) = thread::scope(|scope| {
        let start = |user, at_once, pause| scope.spawn(move || send(limiter, user, at_once, pause));
        let polite = ["alice", "bob", "carol"].map(|user| start(user, 1, POLITE_PAUSE));
        let abusive = ["scraper", "flooder"].map(|user| start(user, FLOOD, Duration::ZERO));
        let finish = |sender: thread::ScopedJoinHandle<'_, Tally>| sender.join().expect("no panic");
        (polite.map(finish), abusive.map(finish))
    });

    println!("Each user may send {QUOTA}. After {RUN:?} on five threads:\n");
    println!("{:<10}{:>12}{:>10}{:>12}", "user", "sent", "admitted", "refused");
    for Tally { user, sent, admitted, .. } in polite.iter().chain(&abusive) {
        println!("{user:<10}{sent:>12}{admitted:>10}{:>12}", sent - admitted);
    }
    let busy: Duration = abusive.iter().map(|tally| tally.busy).sum();
    let checks: u64 = abusive.iter().map(|tally| tally.sent).sum();
    println!("\nA check took {:.1} ns on average.", busy.as_nanos() as f64 / checks as f64);
}
