//! Release 0.1.0 beside this one: the state that it wrote, and its script on the same keys.

use tickgate::redis::{Redis, SharedLimiter};
use tickgate::{FixedWindow, LeakyBucket, SlidingLog, SlidingWindow};

use crate::{Rig, admitted, each_algorithm, ms, quota, secs};

const NOW_MS: u64 = 1_800_000_000_123;

/// That release's kind, count, period and burst for `100/min`, under each algorithm.
const PLANS: [(u8, [f64; 3]); 3] =
    [(0, [1.0, 6e5, 100.0]), (1, [100.0, 6e7, 100.0]), (2, [100.0, 6e7, 100.0])];

fn bytes(hex: &str) -> Vec<u8> {
    let byte = |nth| u8::from_str_radix(&hex[nth..nth + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

impl Rig {
    fn at_release() -> Self {
        let rig = Self::new();
        rig.clock.set(ms(NOW_MS));
        rig
    }

    fn run<T: redis::FromRedisValue>(&self, command: &redis::Cmd) -> T {
        command
            .query(&mut redis::Client::open(self.server.url()).unwrap().get_connection().unwrap())
            .unwrap()
    }

    /// A check as a server of that release makes it. Returns what remains, if it passed.
    fn released_check(
        &self,
        key: &str,
        (kind, plan): (u8, [f64; 3]),
        after_ms: u64,
    ) -> Option<u64> {
        let one = 1_f64.to_be_bytes();
        let request =
            [&[kind], plan.map(f64::to_be_bytes).as_flattened(), &[0], &one, &one, &[0]].concat();
        let mut command = redis::cmd("EVAL");
        command.arg(include_str!("released.lua")).arg(1).arg(key).arg(request);
        let answer: Vec<u8> = self.run(command.arg((NOW_MS + after_ms) * 1_000));
        let number = |nth: usize| f64::from_be_bytes(answer.as_chunks().0[nth]);
        (number(0) > 0.0).then_some(number(1) as u64)
    }
}

/// It wrote these for the key `()`: 2 under `700/min burst 9` and then 1 under a window of `5/s`; and
/// 2 under a log of `5/s`.
#[tokio::test]
async fn recorded_state_opens_whole() {
    let rig = Rig::at_release();
    let lanes = bytes(
        "014014000000000000412e84800000000040140000000000004319945ca26200004008000000000000\
         00401c00000000000041224f800000000040220000000000004319945ca26981e04008000000000000",
    );
    let entry =
        bytes("4319945ca26981e0400000000000000040000000000000004319945ca26981e0412e848000000000");
    let key = |kind| format!("tickgate:1:test:{kind}:{{e3b0c44298fc1c149afbf4c8996fb924}}");
    rig.run::<()>(redis::cmd("SET").arg(key('b')).arg(lanes));
    let left = async |limiter: SharedLimiter| {
        let budget = limiter.peek(()).await;
        (budget.remaining(), budget.reset_after().as_micros())
    };
    assert_eq!(left(rig.limiter(FixedWindow::new(quota("5/s")))).await, (2, 877_000));
    assert_eq!(left(rig.limiter(quota("700/min burst 9"))).await, (6, 257_143));

    rig.run::<()>(redis::cmd("DEL").arg(key('b')));
    rig.run::<()>(redis::cmd("ZADD").arg(key('l')).arg(NOW_MS * 1_000).arg(entry));
    assert_eq!(left(rig.limiter(SlidingLog::new(quota("5/s")))).await, (3, 1_000_000));
}

#[tokio::test]
async fn a_fleet_that_is_half_upgraded_shares_one_budget() {
    for (algorithm, plan) in each_algorithm("100/min").into_iter().zip(PLANS) {
        let rig = Rig::at_release();
        let new = rig.limiter(algorithm);
        let key = new.redis_key(());
        for left in (0..50).rev() {
            assert_eq!(rig.released_check(&key, plan, 0), Some(2 * left + 1));
            assert_eq!(new.check(()).await.unwrap().remaining(), 2 * left);
        }
        assert_eq!((rig.released_check(&key, plan, 0), admitted(&new, (), 1).await), (None, 0));
        assert_eq!(rig.released_check(&key, plan, 60_000), Some(99));
        rig.clock.advance(secs(60));
        assert_eq!(admitted(&new, (), 100).await, 99);
    }
}

#[tokio::test]
async fn old_servers_work_beside_new_algorithms_and_keep_blocks() {
    let rig = Rig::at_release();
    let new = rig.limiter(SlidingWindow::new(quota("100/min")));
    let key = new.redis_key(());
    new.check_n((), 40).await.unwrap();
    new.block_for((), secs(10)).await.unwrap();
    assert_eq!(rig.released_check(&key, PLANS[0], 0), Some(59));
    assert_eq!(new.check(()).await.unwrap_err().retry_after(), Some(secs(10)));
    rig.clock.advance(secs(10));
    assert_eq!(new.peek(()).await.remaining(), 59);
}

#[tokio::test]
async fn old_servers_share_a_queue_that_has_a_lockout() {
    let rig = Rig::at_release();
    let redis = Redis::builder(&rig.server.url()).clock(rig.clock.clone()).deadline(secs(10));
    let queue = LeakyBucket::new(quota("100/min"));
    let new = SharedLimiter::builder(&redis.build().unwrap(), "test", queue).lockout(secs(10));
    let new = new.build().unwrap();
    new.check(()).await.unwrap();
    assert_eq!(rig.released_check(&new.redis_key(()), PLANS[0], 0), Some(98));
    // One of the two tokens is still in the queue, so the lockout stands.
    new.with_quota(quota("1/s")).unwrap().refund((), 1).await.unwrap();
    assert_eq!(new.check(()).await.unwrap_err().retry_after(), Some(secs(10)));
}
