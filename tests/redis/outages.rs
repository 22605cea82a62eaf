//! A fault is no amnesty: what this server knew holds without Redis, and Redis learns the rest once.

use futures_util::future::join_all;
use tickgate::redis::{Redis, SharedLimiter, WhenDown};
use tickgate::{Algorithm, Concurrency, FixedWindow, Reason, SlidingLog};

use crate::proxy::Proxy;
use crate::{Rig, admitted, eventually, every_algorithm, ms, patient, quota, secs};

impl Rig {
    /// Fails every write, and keeps the data.
    fn set_full(&self, is_full: bool) {
        self.server.query::<()>(&["CONFIG", "SET", "maxmemory", if is_full { "1" } else { "0" }]);
    }

    fn hasty_host(&self, url: &str) -> Redis {
        Redis::builder(url).clock(self.clock.clone()).build().unwrap()
    }

    /// Waits until Redis has `left` for the key, and sees that it stays so.
    async fn settles_at(&self, algorithm: impl Into<Algorithm>, key: &str, left: u64) {
        let observer = self.limiter(algorithm);
        let is_there = async || observer.peek(key).await.remaining() == left;
        eventually(&format!("{left} were left for {key}"), async || is_there().await).await;
        tokio::time::sleep(ms(150)).await;
        assert!(is_there().await, "{key}: {:?}", observer.peek(key).await);
    }
}

#[tokio::test]
async fn without_redis_a_key_has_only_what_was_last_seen_left() {
    let policies = [
        (WhenDown::Local, [0, 6, 10]),
        (WhenDown::LocalShare(2), [0, 3, 5]),
        (WhenDown::Admit, [0, 20, 20]),
    ];
    let mut rig = Rig::new();
    let mut cases = Vec::new();
    for algorithm in every_algorithm("10/day") {
        for (policy, expected) in policies {
            let limiter = SharedLimiter::builder(&rig.host(), cases.len().to_string(), algorithm);
            let limiter = limiter.when_down(policy).build().unwrap();
            limiter.check_n("spent", 10).await.unwrap();
            limiter.check_n("used", 4).await.unwrap();
            cases.push((limiter, expected));
        }
    }
    rig.server.kill();
    rig.clock.advance(secs(5));
    for (limiter, expected) in cases {
        let passed =
            join_all(["spent", "used", "new"].map(|key| admitted(&limiter, key, 20))).await;
        assert_eq!(passed, expected, "{limiter:?}");
    }
}

#[tokio::test]
async fn a_pause_or_a_full_redis_gives_three_servers_nothing_more() {
    let rig = Rig::new();
    let hosts = [(); 3].map(|()| rig.hasty_host(&rig.server.url()));
    let limits =
        hosts.each_ref().map(|host| SharedLimiter::new(host, "test", quota("100/day")).unwrap());
    let spender = rig.limiter(quota("100/day"));
    for key in 0..10 {
        spender.check_n(key, 100).await.unwrap();
        for limiter in &limits {
            eventually("it saw the key", async || !limiter.peek(key).await.is_degraded()).await;
        }
    }
    let passed = async || {
        let clients = limits.iter().flat_map(|it| (0..10).map(move |key| admitted(it, key, 30)));
        join_all(clients).await.iter().sum::<u64>()
    };
    rig.server.freeze();
    assert_eq!(passed().await, 0);
    assert!(hosts.iter().all(|host| host.degraded_count() >= 300));
    rig.server.thaw();
    rig.set_full(true);
    rig.clock.advance(secs(2));
    assert_eq!(passed().await, 0);
}

#[tokio::test]
async fn what_was_seen_spent_comes_back_on_time_without_redis() {
    let window = FixedWindow::new(quota("10/min"));
    for algorithm in
        [Algorithm::from(quota("10/min")), window.into(), SlidingLog::new(quota("10/min")).into()]
    {
        let mut rig = Rig::new();
        let limiter = rig.limiter(algorithm);
        limiter.check_n((), 10).await.unwrap();
        rig.server.kill();
        rig.clock.advance(secs(5));
        limiter.check(()).await.unwrap_err();
        rig.clock.advance(secs(55));
        assert_eq!(admitted(&limiter, (), 20).await, 10, "{algorithm:?}");
    }
}

#[tokio::test]
async fn what_was_done_without_redis_reaches_it_once() {
    for algorithm in every_algorithm("100/day") {
        let rig = Rig::new();
        let limiter = rig.limiter(algorithm);
        limiter.check_n("user", 10).await.unwrap();
        rig.set_full(true);
        assert_eq!(admitted(&limiter, "user", 20).await, 20);
        limiter.hold("user", 30).await.unwrap().settle(5).await;
        limiter.charge("debtor", 150).await;
        limiter.block_for("blocked", secs(60)).await.unwrap_err();
        assert_eq!(limiter.check("blocked").await.unwrap_err().reason(), Reason::Blocked);
        rig.set_full(false);
        rig.settles_at(algorithm, "user", 65).await;
        let other = rig.limiter(algorithm);
        assert_eq!(other.check("blocked").await.unwrap_err().retry_after(), Some(secs(60)));
        other.refund("debtor", 51).await.unwrap();
        assert_eq!(other.peek("debtor").await.remaining(), 1, "{algorithm:?}");
    }
}

#[tokio::test]
async fn the_first_check_after_an_outage_is_decided_after_the_backlog() {
    let rig = Rig::new();
    let redis = rig.host();
    let limiter = SharedLimiter::new(&redis, "test", quota("5/day")).unwrap();
    rig.set_full(true);
    assert_eq!(admitted(&limiter, (), 5).await, 5);
    rig.set_full(false);
    redis.connect().await.unwrap();
    assert!(!limiter.check(()).await.unwrap_err().is_degraded());
}

#[tokio::test]
async fn a_long_outage_leaves_no_debt() {
    let rig = Rig::new();
    let hosts = [(); 3].map(|()| rig.limiter(quota("10/s")));
    rig.set_full(true);
    for _ in 0..100 {
        rig.clock.advance(secs(1));
        for host in &hosts {
            assert_eq!(admitted(host, "busy", 10).await + admitted(host, "light", 1).await, 11);
        }
    }
    rig.set_full(false);
    rig.settles_at(quota("10/s"), "light", 7).await;
    let denied = rig.limiter(quota("10/s")).check("busy").await.unwrap_err();
    assert_eq!(denied.retry_after(), Some(ms(100)));
}

#[tokio::test]
async fn calls_that_were_only_late_are_charged_once_and_only_if_admitted() {
    for is_leased in [false, true] {
        let rig = Rig::new();
        let redis = rig.hasty_host(&rig.server.url());
        let limiter = SharedLimiter::builder(&redis, "test", quota("5000/day")).leased(is_leased);
        let limiter = limiter.build().unwrap();
        let strict = SharedLimiter::builder(&redis, "test", quota("5000/day"));
        let strict = strict.when_down(WhenDown::Refuse).build().unwrap();
        redis.connect().await.unwrap();
        rig.server.freeze();
        let (passed, refused, _) = tokio::join!(
            join_all((0..8).map(|_| admitted(&limiter, "user", 3))),
            strict.check("refused"),
            limiter.charge("user", 100),
        );
        assert_eq!((passed.iter().sum::<u64>(), refused.is_err()), (24, true));
        rig.server.thaw();
        rig.settles_at(quota("5000/day"), "user", 4_876).await;
        rig.settles_at(quota("5000/day"), "refused", 5_000).await;
    }
}

#[tokio::test]
async fn a_refund_that_was_only_late_counts_once() {
    let rig = Rig::new();
    let redis = rig.hasty_host(&rig.server.url());
    let limiter = SharedLimiter::new(&redis, "test", quota("100/day")).unwrap();
    rig.limiter(quota("100/day")).check_n("user", 50).await.unwrap();
    redis.connect().await.unwrap();
    rig.server.freeze();
    let (refunded, allowed) = tokio::join!(limiter.refund("user", 5), limiter.check_n("user", 20));
    assert!(refunded.is_err() && allowed.is_ok());
    rig.server.thaw();
    rig.settles_at(quota("100/day"), "user", 35).await;
}

#[tokio::test]
async fn a_late_reply_corrects_the_view() {
    let mut rig = Rig::new();
    let redis = rig.hasty_host(&rig.server.url());
    let limiter = SharedLimiter::new(&redis, "test", quota("100/day")).unwrap();
    rig.limiter(quota("100/day")).check_n((), 100).await.unwrap();
    redis.connect().await.unwrap();
    rig.server.freeze();
    limiter.check(()).await.unwrap();
    rig.server.thaw();
    eventually("it found Redis", async || redis.health().await.is_up()).await;
    rig.server.kill();
    rig.clock.advance(secs(2));
    assert_eq!(admitted(&limiter, (), 10).await, 0);
}

#[tokio::test]
async fn a_tier_that_is_made_for_each_request_shares_the_fallback() {
    let mut rig = Rig::new();
    rig.server.kill();
    let (limiter, mut passed) = (rig.limiter(quota("5/15m")), 0);
    for _ in 0..1_000 {
        passed += admitted(&limiter.with_quota(quota("10/15m")).unwrap(), (), 1).await;
    }
    assert_eq!((passed, admitted(&limiter, (), 5).await), (10, 0));
}

#[tokio::test]
async fn a_call_that_loses_its_reply_runs_once() {
    for algorithm in every_algorithm("100/day") {
        let rig = Rig::new();
        let proxy = Proxy::to(rig.server.port);
        let redis = patient(&proxy.url()).clock(rig.clock.clone()).build().unwrap();
        let limiter = SharedLimiter::new(&redis, "test", algorithm).unwrap();
        for spent in 1..=20 {
            proxy.lose_next_reply();
            let allowed = limiter.check(()).await.unwrap();
            assert_eq!((allowed.remaining(), allowed.is_degraded()), (100 - spent, false));
        }
        proxy.lose_next_reply();
        limiter.refund((), 5).await.unwrap();
        assert!(!proxy.will_lose_reply());
        assert_eq!(limiter.peek(()).await.remaining(), 85);
    }
}

#[tokio::test]
async fn a_silent_connection_is_replaced_and_nothing_is_charged_twice() {
    let rig = Rig::new();
    let proxy = Proxy::to(rig.server.port);
    let redis = rig.hasty_host(&proxy.url());
    let limiter = SharedLimiter::new(&redis, "test", quota("100/day")).unwrap();
    redis.connect().await.unwrap();
    proxy.mute();
    let passed = join_all((0..4).map(|_| admitted(&limiter, "user", 5))).await;
    assert_eq!((passed.iter().sum::<u64>(), redis.degraded_count()), (20, 20));
    rig.settles_at(quota("100/day"), "user", 80).await;
    eventually("it found Redis", async || redis.health().await.is_up()).await;
}

#[tokio::test]
async fn a_lockout_that_began_without_redis_outlasts_its_return() {
    // A share that runs out says nothing of the whole quota.
    for (policy, passes, is_locked) in
        [(WhenDown::Local, 5, true), (WhenDown::LocalShare(2), 3, false)]
    {
        let rig = Rig::new();
        let redis = rig.host();
        let logins = SharedLimiter::builder(&redis, "test", quota("5/min"));
        let logins = logins.lockout(secs(900)).when_down(policy).build().unwrap();
        rig.set_full(true);
        assert_eq!(admitted(&logins, "user", 9).await, passes);
        rig.clock.advance(secs(100));
        rig.set_full(false);
        redis.connect().await.unwrap();
        for host in [logins, rig.limiter(quota("5/min"))] {
            let wait = host.check("user").await.err().and_then(|denied| denied.retry_after());
            assert_eq!(wait, is_locked.then_some(secs(800)), "{policy:?}");
        }
    }
}

#[tokio::test]
async fn a_lockout_that_catching_up_starts_is_dated_from_the_spending() {
    // This server runs the key out by itself, or only together with another.
    for elsewhere in [0, 2] {
        let rig = Rig::new();
        let redis = rig.host();
        let logins = SharedLimiter::builder(&redis, "test", SlidingLog::new(quota("5/10min")));
        let logins = logins.lockout(secs(900)).build().unwrap();
        let other = rig.limiter(SlidingLog::new(quota("5/10min")));
        other.check_n("user", elsewhere).await.unwrap();
        rig.set_full(true);
        logins.check_n("user", 5 - elsewhere).await.unwrap();
        rig.clock.advance(secs(100));
        rig.set_full(false);
        redis.connect().await.unwrap();
        logins.peek("user").await;
        assert_eq!(other.check("user").await.unwrap_err().retry_after(), Some(secs(800)));
    }
}

#[tokio::test]
async fn a_small_tier_in_between_is_no_amnesty_without_redis() {
    for algorithm in every_algorithm("10/day") {
        let rig = Rig::new();
        rig.set_full(true);
        let large = rig.limiter(algorithm);
        let (small, mut passed) = (large.with_quota(quota("1/day")).unwrap(), 0);
        for _ in 0..5 {
            passed += admitted(&large, "user", 20).await + admitted(&small, "user", 20).await;
        }
        assert_eq!(passed, 10, "{algorithm:?}");
        rig.set_full(false);
        rig.settles_at(algorithm, "user", 0).await;
    }
}

#[tokio::test]
async fn a_surplus_and_a_release_that_redis_missed_reach_it_later() {
    let rig = Rig::new();
    let redis = rig.host();
    let tokens = SharedLimiter::new(&redis, "test", quota("1000/day")).unwrap();
    let pool = SharedLimiter::builder(&redis, "pool", Concurrency::new(1));
    let pool = pool.permit_timeout(secs(3_600)).build().unwrap();
    let (tab, permit) = (tokens.hold("user", 900).await, pool.try_permit((), 1).await);
    rig.server.query::<()>(&["ACL", "SETUSER", "default", "-evalsha"]);
    drop(permit.unwrap());
    tab.unwrap().settle(10).await;
    rig.server.query::<()>(&["ACL", "SETUSER", "default", "+evalsha"]);
    rig.settles_at(quota("1000/day"), "user", 990).await;
    let observer = SharedLimiter::new(&rig.host(), "pool", Concurrency::new(1)).unwrap();
    eventually("it was released", async || observer.peek(()).await.remaining() == 1).await;
}

#[tokio::test]
async fn a_look_through_a_small_tier_leaves_what_was_seen_spent() {
    let mut rig = Rig::new();
    let free = rig.limiter(quota("1/day"));
    let pro = free.with_quota(quota("10/day")).unwrap();
    pro.check_n((), 10).await.unwrap();
    free.peek(()).await;
    rig.server.kill();
    assert_eq!(admitted(&pro, (), 10).await, 0);
}
