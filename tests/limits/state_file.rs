//! Spending that survives a restart.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use tickgate::{
    Algorithm, AsKey, Builder, Concurrency, KeyedLimiter, Limiter, ManualClock, Quota, Reason,
    SlidingLog, SlidingWindow, TokenBucket, WarmUp,
};

use crate::support::*;

/// 2027-01-02, at 10:20 UTC.
const START: Duration = secs(1_798_885_200);

/// A file, and the processes that use it one after another. Each has a clock that starts at zero.
struct Host {
    path: PathBuf,
    _directory: TempDir,
}

impl Host {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { path: directory.path().join("state/limits"), _directory: directory }
    }

    fn builder<L>(&self, builder: Builder<L>, after: Duration) -> (Builder<L>, ManualClock) {
        let clock = ManualClock::at(SystemTime::UNIX_EPOCH + START + after);
        (builder.state_file(&self.path).clock(clock.clone()), clock)
    }

    fn start<K: AsKey<K>>(
        &self,
        setting: impl Into<Algorithm>,
        after: Duration,
    ) -> KeyedLimiter<K> {
        self.builder(KeyedLimiter::builder(setting), after).0.build()
    }

    fn error<K: AsKey<K>>(&self) -> String {
        let before = fs::read(&self.path).unwrap();
        let builder = self.builder(KeyedLimiter::<K>::builder(Quota::per_hour(1)), secs(0)).0;
        let error = builder.try_build().unwrap_err().to_string();
        assert_eq!(fs::read(&self.path).unwrap(), before);
        error
    }
}

#[test]
fn a_restarted_limiter_answers_as_one_that_kept_running() {
    let figures = |budget: tickgate::Budget| {
        (budget.remaining(), (budget.reset_after() + ns(50_000)).as_millis())
    };
    for algorithm in rates(Quota::per_hour(100)) {
        for down in [secs(0), secs(7), secs(1_500), HOUR, 3 * HOUR] {
            let (host, other) = (Host::new(), Host::new());
            let (builder, clock) =
                host.builder(KeyedLimiter::<String>::builder(algorithm), secs(0));
            let users = builder.build();
            let one =
                other.builder(Limiter::builder(algorithm), secs(0)).0.clock(clock.clone()).build();
            for (cost, wait) in [(40, 2_000), (25, 700), (30, 100)] {
                assert!(
                    users.charge("alice", cost)
                        && users.charge("debtor", 3 * cost)
                        && one.charge(cost)
                );
                clock.advance(secs(wait));
            }
            users.save().unwrap();
            one.save().unwrap();
            clock.advance(down);

            let after = secs(2_800) + down;
            let (restarted, context) = (host.start::<String>(algorithm, after), (algorithm, down));
            for key in ["alice", "debtor", "nobody"] {
                assert_eq!(
                    figures(restarted.peek(key)),
                    figures(users.peek(key)),
                    "{key} {context:?}"
                );
            }
            let restarted = other.builder(Limiter::builder(algorithm), after).0.build();
            assert_eq!(figures(restarted.peek()), figures(one.peek()), "{context:?}");
        }
    }
}

#[test]
fn a_new_quota_or_algorithm_is_no_amnesty_and_no_trap() {
    for old in bursting(Quota::per_day(1_000)) {
        let host = Host::new();
        let users = host.start::<u64>(old, secs(0));
        users.check_n(7, 600).unwrap();
        users.save().unwrap();
        for new in bursting(Quota::per_day(700)) {
            assert_eq!(host.start::<u64>(new, secs(0)).peek(7).remaining(), 100, "{old:?} {new:?}");
        }
        let typo = host.start::<u64>(Quota::per_day(10), secs(0));
        assert_eq!(typo.peek(7).reset_after(), 24 * HOUR);
        typo.save().unwrap();
        assert_eq!(host.start::<u64>(old, secs(0)).peek(7).remaining(), 400, "{old:?}");
    }
}

#[test]
fn tiers_and_overrides_refill_at_their_own_rates_while_down() {
    let host = Host::new();
    let set_up = |after, names: [&str; 2]| {
        let users = host.start::<u64>(Quota::per_day(10), after);
        for name in names {
            let count = if name == "pro" { 1_000 } else { 100 };
            users.set_tier(name, Quota::per_hour(count)).unwrap();
        }
        users.set_override(3, Quota::per_hour(200)).unwrap();
        users
    };
    let users = set_up(secs(0), ["pro", "team"]);
    users.tier("pro").unwrap().check_n(1, 900).unwrap();
    users.tier("team").unwrap().check_n(2, 90).unwrap();
    users.check_n(3, 180).unwrap();
    users.tier("team").unwrap().save().unwrap();
    // A process that never sets them up loses nothing either.
    host.start::<u64>(Quota::per_day(10), secs(0)).save().unwrap();

    let users = set_up(HOUR / 2, ["team", "pro"]);
    assert_eq!(users.tier("pro").unwrap().check(1).unwrap().remaining(), 599);
    assert_eq!(users.tier("team").unwrap().check(2).unwrap().remaining(), 59);
    assert_eq!(users.check(3).unwrap().remaining(), 119);
}

#[test]
fn debt_in_windows_is_kept_whole() {
    let check = |algorithm: Algorithm, after, costs: [u64; 2]| {
        let host = Host::new();
        let (builder, clock) = host.builder(KeyedLimiter::<u64>::builder(algorithm), secs(0));
        let users = builder.build();
        users.charge(7, costs[0]);
        clock.advance(after);
        users.charge(7, costs[1]);
        users.save().unwrap();
        let restarted = host.start::<u64>(algorithm, after);
        assert_eq!(restarted.peek(7).reset_after(), users.peek(7).reset_after(), "{algorithm:?}");
    };
    check(SlidingWindow::new(Quota::per_hour(100)).into(), secs(2_400), [100, 80]);
    // On 31 January, two months' debt ends in less than one average month.
    #[cfg(feature = "calendar")]
    check(tickgate::FixedWindow::new(quota("100/month")).into(), 29 * 24 * HOUR, [0, 300]);
}

#[test]
fn overrides_stay_outside_max_keys() {
    let host = Host::new();
    let start = || {
        let builder = KeyedLimiter::<u64>::builder(Quota::per_day(10)).max_keys(10);
        let users = host.builder(builder, secs(0)).0.build();
        (0..50).for_each(|user| users.set_override(user, Quota::per_day(20)).unwrap());
        users
    };
    let users = start();
    (0..5).for_each(|user| assert!(users.block_for(user, HOUR)));
    (5..60).for_each(|user| _ = users.check_n(user, 10));
    users.save().unwrap();
    let restarted = start();
    assert!((0..60).all(|user| restarted.peek(user).remaining() == users.peek(user).remaining()));
    (100..200).for_each(|user| _ = restarted.check(user));
    assert_eq!(restarted.len(), 10);
}

#[test]
fn a_restart_that_ends_shadow_mode_cuts_debt_and_lockouts() {
    let host = Host::new();
    let start = |shadow| {
        let builder = Limiter::builder(quota("1/s")).lockout(secs(60)).shadow(shadow);
        host.builder(builder, secs(0)).0.build()
    };
    let limiter = start(true);
    assert_eq!(passes(100, || limiter.acquire_blocking(1)), 100);
    limiter.save().unwrap();
    assert_eq!(start(false).check().unwrap_err().retry_after(), Some(secs(60)));
}

#[test]
fn blocks_go_on_and_permits_do_not() {
    for algorithm in
        [Quota::per_hour(5).into(), Quota::unlimited().into(), Algorithm::from(Concurrency::new(1))]
    {
        let host = Host::new();
        let users = host.start::<u64>(algorithm, secs(0));
        users.block_for(1, HOUR);
        let _held = users.try_permit(2, 1).ok().filter(|_| users.quota().burst() == 1);
        users.reset(2);
        users.save().unwrap();
        let users = host.start::<u64>(algorithm, secs(600));
        let denied = users.try_permit(1, 1).unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::Blocked, Some(secs(3_000))));
        assert!(users.try_permit(2, 1).is_ok());
        assert!(host.start::<u64>(algorithm, HOUR).try_permit(1, 1).is_ok());
    }
}

#[test]
fn a_starting_level_and_warmth_are_not_started_again() {
    let (host, bucket) = (Host::new(), TokenBucket::new(Quota::per_hour(60)).starting_at(0));
    host.start::<u64>(bucket, secs(0)).save().unwrap();
    assert_eq!(host.start::<u64>(bucket, HOUR / 2).peek(1).remaining(), 30);

    let (host, warm_up) = (Host::new(), WarmUp::new(Quota::per_second(10), secs(100)));
    let (builder, clock) = host.builder(Limiter::builder(warm_up), secs(0));
    let (limiter, mut ran) = (builder.build(), secs(0));
    while ran < secs(200) {
        let wait = limiter.check().unwrap().reset_after();
        clock.advance(wait);
        ran += wait;
    }
    limiter.save().unwrap();
    let interval = |down| {
        host.builder(Limiter::builder(warm_up), ran + down).0.build().check().unwrap().reset_after()
    };
    assert_eq!((interval(secs(1)).as_millis(), interval(HOUR).as_millis()), (100, 299));
}

#[test]
fn a_wall_clock_that_went_back_gives_nothing_and_takes_nothing() {
    for algorithm in bursting(Quota::per_hour(100)) {
        let host = Host::new();
        let users = host.start::<u64>(algorithm, YEAR);
        users.check_n(7, 60).unwrap();
        users.save().unwrap();
        let budget = host.start::<u64>(algorithm, secs(0)).peek(7);
        assert!(budget.remaining() == 40 && budget.reset_after() <= 2 * HOUR, "{budget:?}");
    }
}

#[test]
fn the_real_clock_keeps_a_daily_quota() {
    let host = Host::new();
    for algorithm in [Algorithm::from(quota("100/year")), SlidingLog::new(quota("100/year")).into()]
    {
        _ = fs::remove_file(&host.path);
        let start = || KeyedLimiter::<u64>::builder(algorithm).state_file(&host.path).build();
        let users = start();
        users.check_n(7, 60).unwrap();
        users.save().unwrap();
        assert_eq!(start().peek(7).remaining(), 40);
    }
}

#[test]
fn a_smaller_table_keeps_the_heaviest() {
    let host = Host::new();
    let users = host.start::<u64>(Quota::per_day(10), secs(0));
    (0..20_000).for_each(|user| _ = users.check_n(user, if user < 20 { 10 } else { 1 }));
    users.save().unwrap();
    assert_eq!(host.start::<u64>(Quota::per_day(10), secs(0)).len(), 20_000);
    let small = KeyedLimiter::<u64>::builder(Quota::per_day(10)).max_keys(2_000);
    let small = host.builder(small, secs(0)).0.build();
    assert_eq!(small.len(), 2_000);
    assert!((0..20).all(|user| small.check(user).is_err()));
}

#[test]
fn no_key_is_missed_while_keys_come_and_change_tier() {
    let host = Host::new();
    let users = host.start::<u64>(Quota::per_day(10), secs(0));
    users.set_tier("pro", Quota::per_day(10)).unwrap();
    (0..3_000).for_each(|user| _ = users.check_n(user, 10));
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for nth in (0..).take_while(|_| !is_done.load(Relaxed)) {
                let tier = if nth / 3_000 % 2 == 0 { users.tier("pro").unwrap() } else { &users };
                _ = (tier.check(nth % 3_000), users.check(3_000 + nth % 9_000));
            }
        });
        let missed = (0..8).map(|_| {
            users.save().unwrap();
            let restarted = host.start::<u64>(Quota::per_day(10), secs(0));
            (0..3_000).filter(|&user| restarted.peek(user).remaining() > 0).count()
        });
        let missed: usize = missed.sum();
        is_done.store(true, Relaxed);
        assert_eq!(missed, 0);
    });
}

#[test]
fn the_file_is_private_and_holds_no_text() {
    let host = Host::new();
    let builder = KeyedLimiter::<String>::builder(Quota::per_hour(5)).remember_keys(true);
    let users = host.builder(builder, secs(0)).0.build();
    users.check("alice@example.com").unwrap();
    users.save().unwrap();
    assert!(!fs::read(&host.path).unwrap().windows(5).any(|bytes| bytes == b"alice"));
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(fs::metadata(&host.path).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_damaged_file_or_one_for_other_keys_is_an_error() {
    let host = Host::new();
    let users = host.start::<(String, IpAddr)>(Quota::per_hour(5), secs(0));
    users.check(("alice", IpAddr::from([192, 0, 2, 1]))).unwrap();
    users.save().unwrap();
    assert!(host.error::<u64>().ends_with(
        "expected one for keys of type u64, found one for keys of type (String, IpAddr)"
    ));
    let whole = fs::read(&host.path).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1;
        for damaged in [&whole[..at], &flipped] {
            fs::write(&host.path, damaged).unwrap();
            let error = host.error::<(String, IpAddr)>();
            assert!(error.contains("limits: it is ") && error.contains("delete it"), "{error}");
        }
    }
}

#[test]
fn a_save_that_fails_or_was_killed_leaves_the_last_good_file() {
    let host = Host::new();
    let users = host.start::<u64>(Quota::per_hour(5), secs(0));
    users.check(1).unwrap();
    users.save().unwrap();
    users.check(1).unwrap();
    let draft = host.path.with_extension("new");
    fs::create_dir(&draft).unwrap();
    assert!(users.save().unwrap_err().to_string().contains("limits"));
    fs::remove_dir(&draft).unwrap();
    fs::write(&draft, "TICKGATE half").unwrap();
    assert_eq!(host.start::<u64>(Quota::per_hour(5), secs(0)).peek(1).remaining(), 4);
    users.save().unwrap();
    assert_eq!(host.start::<u64>(Quota::per_hour(5), secs(0)).peek(1).remaining(), 3);

    let error = Limiter::new(Quota::per_hour(1)).save().unwrap_err();
    assert!(error.to_string().contains("no `state_file`"));
}

/// Format 1, as release 0.2.0 wrote it. Never write these files again.
#[test]
fn the_samples_of_format_1_open() {
    let own = |users: &KeyedLimiter<String>| {
        let hourly = Quota::per_hour(100);
        for (nth, algorithm) in rates(hourly).enumerate() {
            users.set_override(format!("user {nth}"), algorithm).unwrap();
        }
    };
    let sample = |name: &str| {
        let (host, path) =
            (Host::new(), format!("{}/tests/limits/data/{name}", env!("CARGO_MANIFEST_DIR")));
        fs::create_dir(host.path.parent().unwrap()).unwrap();
        fs::copy(path, &host.path).unwrap();
        host
    };
    let users = sample("text.state").start::<String>(Quota::per_day(1_000), secs(864));
    own(&users);
    assert_eq!(users.peek("alice").remaining(), 410);
    assert_eq!(users.check("mallory").unwrap_err().retry_after(), Some(HOUR - secs(864)));
    let waits = (0..8).map(|nth| users.peek(format!("user {nth}")).reset_after().as_secs());
    assert_eq!(waits.collect::<Vec<_>>(), [1_296, 1_536, 1_536, 5_076, 2_736, 1_296, 1_296, 1_297]);

    let window = SlidingWindow::new(Quota::per_hour(100));
    let clients = sample("addresses.state").start::<IpAddr>(window, secs(0));
    let addresses = ["192.0.2.1", "2001:db8:1:2::", "2001:db8::1"];
    let left = addresses.map(|it| clients.peek(it.parse::<IpAddr>().unwrap()).remaining());
    assert_eq!(left, [90, 89, 88]);
}

#[test]
fn a_large_table_comes_back_whole_and_no_larger() {
    let host = Host::new();
    let start = |at| host.builder(KeyedLimiter::<u64>::builder(Quota::per_day(10)), at).0.build();
    let users = start(secs(0));
    let cost = |user| if user % 8 == 0 { 10 } else { 1 };
    (0..20_000).for_each(|user| _ = users.check_n(user, cost(user)));
    users.save().unwrap();
    let restarted = start(secs(0));
    assert!((0..20_000).all(|user| restarted.peek(user).remaining() == 10 - cost(user)));
    assert!(restarted.bytes() <= users.bytes());
    // By then only the heavy users have anything to remember.
    let later = start(3 * HOUR);
    assert_eq!(later.len(), 2_500);
    assert!(later.bytes() <= users.bytes() / 2);
}
