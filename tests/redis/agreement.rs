//! The script against the local algorithms, and against exact integers where doubles are not enough.

use std::time::Duration;

use tickgate::{Algorithm, KeyedLimiter, LeakyBucket, TokenBucket};

use crate::{Rig, each_algorithm, every_algorithm, quota};

/// Redis counts in microseconds, so its times are later by up to one, and one more for safety.
fn assert_close(shared: Duration, local: Duration, case: &str) {
    let is_close = shared >= local && shared - local <= Duration::from_micros(2);
    assert!(is_close, "{case}: {shared:?} against {local:?}");
}

async fn compare(text: &str, algorithm: Algorithm, seed: u64) {
    let rig = Rig::new();
    let shared = rig.limiter(algorithm);
    let local = KeyedLimiter::<u8>::builder(algorithm).clock(rig.clock.clone()).build();
    let mut random = fastrand::Rng::with_seed(seed);
    let (limit, period) = (local.peek(0).limit(), quota(text).period().as_micros() as u64);
    let mut refusals = 0;
    for step in 0..200 {
        let case = format!("{algorithm:?}, step {step}");
        let gap = [0, 1, period / 50, random.u64(..=period / 20), period][random.usize(..41) / 10];
        rig.clock.advance(Duration::from_micros(gap));
        let key = random.u8(..2);
        let cost = [1, random.u64(..=limit), random.u64(..=limit / 3 + 1)][random.usize(..3)];
        if random.u8(..12) == 0 {
            local.refund(key, cost);
            shared.refund(key, cost).await.unwrap();
        }
        if random.u8(..40) == 0 {
            assert_eq!(shared.charge(key, cost).await, local.charge(key, cost));
        }
        match (shared.check_n(key, cost).await, local.check_n(key, cost)) {
            (Ok(shared), Ok(local)) => {
                assert_eq!(shared.remaining(), local.remaining(), "{case}");
                assert_eq!(shared.limit(), local.limit(), "{case}");
                assert_close(shared.reset_after(), local.reset_after(), &case);
            }
            (Err(shared), Err(local)) => {
                refusals += 1;
                assert_eq!(shared.reason(), local.reason(), "{case}");
                // A remembered refusal can be a microsecond's tokens short.
                let slack = quota(text).count().div_ceil(period) * u64::from(limit > period);
                let left = shared.remaining()..=shared.remaining() + slack;
                assert!(left.contains(&local.remaining()), "{case}: {shared:?} against {local:?}");
                assert_close(shared.retry_after().unwrap(), local.retry_after().unwrap(), &case);
            }
            answers => panic!("{case}: {answers:?}"),
        }
    }
    assert!((5..195).contains(&refusals), "{algorithm:?}: {refusals} refusals");
}

#[tokio::test]
async fn the_script_agrees_with_the_local_algorithms() {
    let quotas = ["10/s", "700/min burst 9", "5/15m", "3/250ms burst 7", "1048576/s", "97/day"];
    for (seed, text) in (0..).zip(quotas) {
        let stepped = TokenBucket::new(quota(text)).stepped().into();
        let queue = LeakyBucket::new(quota(text)).at_once(2).into();
        // A local sliding window rounds counts this large.
        let others = every_algorithm(text).take(if text == "1048576/s" { 3 } else { 4 });
        for algorithm in others.chain([stepped, queue]) {
            compare(text, algorithm, seed).await;
        }
    }
}

/// A bucket that is never let fill must have given exactly `rate × t`, at dates as large as real ones.
#[tokio::test]
async fn no_rate_drifts_and_every_retry_time_is_true() {
    let rig = Rig::new();
    let mut random = fastrand::Rng::with_seed(1);
    rig.clock.set(Duration::from_secs(4_000_000_000));
    for text in ["2/366days", "700/min", "12500000000/s", "1000003/day", "999999999999989/day"] {
        let (quota, limiter) = (quota(text), rig.limiter(quota(text)));
        limiter.check_n(text, quota.burst()).await.unwrap();
        let (mut elapsed, mut taken) = (Duration::ZERO, 0);
        for _ in 0..100 {
            let cost = random.u64(quota.burst() / 8 + 1..=quota.burst() / 2);
            let wait = limiter.check_n(text, cost).await.unwrap_err().retry_after().unwrap();
            taken += u128::from(cost);
            let due = (taken * quota.period().as_micros()).div_ceil(quota.count().into());
            elapsed += wait;
            assert!((due..=due + 1).contains(&elapsed.as_micros()), "{text}: {elapsed:?}, {due}");
            rig.clock.advance(wait);
            limiter.check_n(text, cost).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_log_is_exact_after_its_running_total_has_wrapped() {
    let rig = Rig::new();
    let limiter = rig.limiter(each_algorithm("1000000000000000/day")[2]);
    let half = limiter.quota().count() / 2;
    limiter.check_n((), half).await.unwrap();
    for _ in 0..40 {
        rig.clock.advance(Duration::from_secs(43_200));
        assert_eq!(limiter.check_n((), half - 1).await.unwrap().remaining(), 1);
        assert_eq!(limiter.check(()).await.unwrap().remaining(), 0);
        let denied = limiter.check(()).await.unwrap_err();
        assert_eq!(denied.retry_after(), Some(Duration::from_secs(43_200)));
    }
}
