//! The verbs of `rules.limit(name)` that wait, lease and throttle.

use std::thread;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tickgate::rules::{CheckError, Pass, Rules};
use tickgate::{Clock, Concurrency, Reason};
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use crate::support::{ALICE, admits, file, on_clock, remaining, rules};

const HOUR: Duration = Duration::from_secs(3_600);

fn reason(result: Result<Pass, CheckError>) -> Reason {
    let Err(CheckError::Denied(denied)) = result else { panic!("{result:?}") };
    denied.reason()
}

#[test]
fn a_lease_takes_from_the_keys_budget_in_its_tier() {
    let rules = rules(&file("quota = '10/day'\nkey = 'header:u'\ntiers.pro = '50/day'"));
    let limit = rules.limit("a").unwrap();
    let mut lease = limit.tier("pro").lease(" alice", 20).unwrap();
    lease.check().unwrap();
    assert_eq!((remaining(&rules, ALICE.tier("pro")), limit.len().unwrap()), (30, 1));
    drop(lease);
    assert_eq!(remaining(&rules, ALICE.tier("pro")), 49);
}

#[test]
fn a_thread_waits_its_turn_in_the_files_queue() {
    let (rules, clock) = on_clock(&file("quota = '1/hour'\nmax_wait = '1s'\nmax_queue = 1"));
    let limit = rules.limit("a").unwrap();
    drop(limit.acquire_blocking((), 1).unwrap());
    assert_eq!(reason(limit.acquire_blocking_within((), 1, HOUR / 2)), Reason::RateExceeded);
    let (sender, ended) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| sender.send(limit.acquire_blocking((), 1)).unwrap());
        }
        assert_eq!(reason(ended.recv().unwrap()), Reason::QueueFull);
        clock.advance(HOUR);
        assert!(ended.recv().unwrap().is_ok());
    });
    assert_eq!(remaining(&rules, ALICE), 0);
}

#[tokio::test]
async fn a_pass_holds_its_permits() {
    let rules = rules(&file("concurrency = 3"));
    let limit = rules.limit("a").unwrap();
    let held = limit.acquire_permit_blocking((), 2, HOUR).unwrap();
    assert_eq!(reason(limit.try_permit((), 2).await), Reason::TooManyInFlight);
    let waiter = tokio::spawn(limit.acquire_owned((), 3));
    drop(held);
    let held = waiter.await.unwrap().unwrap();
    assert_eq!(admits(&rules, 9, ALICE), 0);
    limit.reconfigure(Concurrency::new(5)).unwrap();
    assert_eq!(admits(&rules, 9, ALICE), 2);
    drop(held);
    assert!(limit.lease((), 8).unwrap_err().to_string().contains("expected a rate"));
}

#[tokio::test(start_paused = true)]
async fn a_transfer_follows_a_reload() {
    let with = |quota| file(&format!("quota = '{quota} burst 1'\nkey = 'header:u'"));
    let rules = Rules::builder().clock(Clock::tokio()).parse(&with("10/s")).unwrap();
    let (limit, started) = (rules.limit("a").unwrap(), Instant::now());
    let mut upload = limit.throttle_io("alice", tokio::io::sink()).unwrap();
    upload.write_all(&[0; 11]).await.unwrap();
    rules.reload(&with("5/s")).unwrap();
    upload.write_all(&[0; 10]).await.unwrap();
    assert_eq!(started.elapsed().as_secs(), 3);
    assert_eq!(limit.throttle_stream("alice", stream::iter(0..5)).unwrap().count().await, 5);
    assert_eq!(started.elapsed().as_secs(), 4);
}

#[cfg(feature = "redis")]
#[test]
fn a_shared_limit_names_what_to_use_instead() {
    let text = format!("redis = 'redis://127.0.0.1:1'\n{}", file("quota = '1/s'\nshared = true"));
    let limit = rules(&text).limit("a").unwrap();
    assert!(limit.lease((), 8).unwrap_err().to_string().contains("`leased = true`"));
    assert!(limit.acquire_blocking((), 1).unwrap_err().to_string().contains("use `acquire`"));
}

#[test]
fn a_new_quota_for_a_tier_leaves_the_other_keys_alone() {
    let text = file("quota = '10/day'\nkey = 'header:u'\ntiers.pro = '50/day'");
    let rules = rules(&text);
    let (limit, quota) = (rules.limit("a").unwrap(), "900/day".parse().unwrap());
    let both = || (remaining(&rules, ALICE), remaining(&rules, ALICE.tier("pro")));
    limit.tier("pro").set_quota(quota).unwrap();
    assert_eq!((both(), limit.tier("pro").quota().unwrap()), ((10, 900), quota));
    let error = limit.tier("Pro").set_quota(quota).unwrap_err();
    assert!(error.to_string().contains("no tier `Pro`"), "{error}");
    rules.reload(&text).unwrap();
    assert_eq!(both(), (10, 50));
}
