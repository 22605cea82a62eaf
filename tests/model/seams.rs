//! Worked examples of the places where features meet, each with its right value.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use tickgate::rules::{Caller, Rules};
use tickgate::*;

use crate::places::{Layer, Outstanding, Place};
use crate::verbs::{Kind, Setting, Setup, Verb, Who};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3_600);

/// Each algorithm that lets its whole count go at once.
const ALGORITHMS: [fn(Quota) -> Algorithm; 5] = [
    |quota| Gcra::new(quota).into(),
    |quota| TokenBucket::new(quota).stepped().into(),
    |quota| FixedWindow::new(quota).into(),
    |quota| SlidingWindow::new(quota).into(),
    |quota| SlidingLog::new(quota).into(),
];

fn keyed(algorithm: impl Into<Algorithm>) -> (KeyedLimiter<u64>, ManualClock) {
    with_max_keys(algorithm, 1_000)
}

fn with_max_keys(algorithm: impl Into<Algorithm>, keys: usize) -> (KeyedLimiter<u64>, ManualClock) {
    let clock = ManualClock::new();
    (KeyedLimiter::builder(algorithm).max_keys(keys).clock(clock.clone()).build(), clock)
}

/// Runs `test` on a limiter of each algorithm, and expects the same from all.
#[track_caller]
fn each_gives(expected: u64, quota: Quota, test: impl Fn(&KeyedLimiter<u64>, &ManualClock) -> u64) {
    for algorithm in ALGORITHMS.map(|algorithm| algorithm(quota)) {
        let (limiter, clock) = keyed(algorithm);
        assert_eq!(test(&limiter, &clock), expected, "{algorithm:?}");
    }
}

fn spend_all(limiter: &KeyedLimiter<u64>, key: u64) -> u64 {
    let remaining = limiter.peek(key).remaining();
    limiter.check_n(key, remaining).unwrap();
    remaining
}

#[test]
fn a_sliding_window_admits_light_traffic_while_its_quota_alternates() {
    let (limiter, clock) = keyed(SlidingWindow::new(Quota::per_second(100)));
    for request in 0..400 {
        limiter.set_quota(Quota::per_second(100 + request / 25 % 2));
        assert!(limiter.check(1).is_ok(), "request {request}");
        clock.advance(SECOND / 50);
    }
}

#[test]
fn a_sliding_windows_previous_count_fades_on_under_a_new_quota() {
    let (limiter, clock) = keyed(SlidingWindow::new(Quota::per_hour(1_000)));
    spend_all(&limiter, 1);
    clock.advance(HOUR);
    limiter.set_quota(Quota::per_hour(1_001));
    clock.advance(59 * MINUTE);
    assert_eq!(limiter.peek(1).remaining(), 1_001 - 1_000 / 60);
}

#[test]
fn a_small_quota_and_back_is_no_amnesty() {
    each_gives(0, Quota::per_day(1_000), |limiter, _| {
        spend_all(limiter, 1);
        limiter.set_quota(Quota::per_day(10));
        limiter.set_quota(Quota::per_day(1_000));
        limiter.peek(1).remaining()
    });
}

#[test]
fn a_sliding_window_that_is_left_and_found_again_fades_no_sooner() {
    let window = SlidingWindow::new(Quota::per_hour(7));
    let (limiter, _) = keyed(window);
    let reset_after = limiter.check_n(1, 2).unwrap().reset_after();
    limiter.reconfigure(SlidingLog::new(Quota::per_hour(2))).unwrap();
    limiter.reconfigure(window).unwrap();
    assert_eq!(limiter.peek(1).reset_after(), reset_after);
}

#[test]
fn two_quotas_in_turn_give_no_more_than_both() {
    for algorithm in ALGORITHMS.map(|algorithm| algorithm(Quota::per_hour(1_000))) {
        let (limiter, clock) = keyed(algorithm);
        let turn = |count| {
            limiter.set_quota(Quota::per_hour(count));
            let admitted = spend_all(&limiter, 1);
            clock.advance(30 * SECOND);
            admitted
        };
        let admitted: u64 = (0..60).map(|_| turn(1_000) + turn(500)).sum();
        assert!((1_000..=2_500).contains(&admitted), "{admitted} under {algorithm:?}");
    }
}

#[test]
fn an_override_of_zero_or_unlimited_is_no_amnesty() {
    for own in [Quota::per_second(0), Quota::unlimited()] {
        each_gives(0, Quota::per_day(100), |limiter, _| {
            spend_all(limiter, 1);
            limiter.set_override(1, own).unwrap();
            limiter.remove_override(1);
            limiter.peek(1).remaining()
        });
    }
}

#[test]
fn an_override_of_zero_or_unlimited_brings_back_no_older_spending() {
    for own in [Quota::per_second(0), Quota::unlimited()] {
        let (limiter, clock) = keyed(Quota::per_day(100));
        limiter.check_n(1, 100).unwrap();
        limiter.set_quota(Quota::per_second(5));
        clock.advance(MINUTE);
        limiter.set_override(1, own).unwrap();
        limiter.remove_override(1);
        assert_eq!(limiter.peek(1).remaining(), 5);
    }
}

#[test]
fn debt_keeps_its_time_under_a_slower_override() {
    let (limiter, _) = keyed(Quota::per_second(100));
    limiter.charge(1, 100 + 60 * 100);
    limiter.set_override(1, Quota::per_second(10)).unwrap();
    let wait = limiter.check(1).unwrap_err().retry_after().unwrap();
    assert!((MINUTE..MINUTE + SECOND).contains(&wait), "{wait:?}");
}

#[test]
fn spending_follows_a_key_to_another_tier() {
    each_gives(50, Quota::per_day(100), |limiter, _| {
        limiter.set_tier("pro", Quota::per_day(150)).unwrap();
        spend_all(limiter, 1);
        spend_all(limiter.tier("pro").unwrap(), 1)
    });
}

#[test]
fn an_overrun_is_charged_in_the_tier_that_the_key_has_moved_to() {
    each_gives(100, Quota::per_day(100), |limiter, _| {
        limiter.set_tier("pro", Quota::per_day(1_000)).unwrap();
        let (tab, pro) = (limiter.hold(1, 50).unwrap(), limiter.tier("pro").unwrap());
        pro.check_n(1, 800).unwrap();
        tab.settle(100);
        assert_eq!(limiter.top(1)[0].budget().limit(), 1_000);
        pro.peek(1).remaining()
    });
}

#[test]
fn an_estimate_of_zero_is_settled_in_its_own_tier() {
    let free = KeyedLimiter::<u64>::builder(Quota::per_day(10)).clock(ManualClock::new());
    let free = free.lockout(MINUTE).build();
    free.set_tier("pro", Quota::per_day(1_000)).unwrap();
    let pro = free.tier("pro").unwrap();
    free.check(1).unwrap();
    pro.hold(1, 0).unwrap().settle(500);
    assert_eq!(pro.peek(1).remaining(), 499);
}

#[test]
fn reset_and_len_reach_a_key_on_a_tier() {
    each_gives(150, Quota::per_day(100), |limiter, _| {
        limiter.set_tier("pro", Quota::per_day(150)).unwrap();
        let pro = limiter.tier("pro").unwrap();
        spend_all(pro, 1);
        assert_eq!(limiter.len(), 1);
        limiter.reset(1);
        pro.peek(1).remaining()
    });
}

#[test]
fn a_tier_that_is_added_as_shadow_mode_ends_is_enforced() {
    for _ in 0..300 {
        let (limiter, _) = keyed(Quota::per_day(1));
        limiter.set_shadow(true);
        let start = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| {
                start.wait();
                limiter.set_shadow(false);
            });
            start.wait();
            limiter.set_tier("pro", Quota::per_day(2)).unwrap();
        });
        assert!(limiter.tier("pro").unwrap().check_n(1, 3).is_err());
    }
}

#[test]
fn ending_shadow_mode_cuts_an_overridden_keys_debt_to_one_burst() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = keyed(algorithm(Quota::per_second(5)));
        limiter.set_override(1, Quota::per_second(1)).unwrap();
        limiter.set_shadow(true);
        (0..3_600).for_each(|_| drop(limiter.reserve(1, 1, Duration::MAX)));
        limiter.set_shadow(false);
        // One period for the burst, one for the debt, and an instant for a sliding window to fade.
        let wait = limiter.check(1).unwrap_err().retry_after().unwrap();
        assert!(wait <= 2 * SECOND + Duration::from_nanos(1), "{wait:?} under {limiter:?}");
    }
}

#[test]
fn reloads_to_and_from_a_sliding_log_lose_no_request() {
    let file = |algorithm| {
        format!(
            "[limits.user]\nquota = '100/day'\nkey = 'ip'\nalgorithm = '{algorithm}'\n\
             [resources]\napi = ['user']"
        )
    };
    let rules = Rules::builder().clock(ManualClock::new()).parse(&file("gcra")).unwrap();
    let is_done = AtomicBool::new(false);
    let mut admitted = [0; 100];
    thread::scope(|scope| {
        scope.spawn(|| {
            let algorithms = ["sliding_log", "gcra"].iter().cycle();
            for algorithm in algorithms.take_while(|_| !is_done.load(Relaxed)) {
                rules.reload(&file(algorithm)).unwrap();
            }
        });
        for key in (0..100).cycle().take(150 * 100) {
            let caller = Caller::new().address([192, 0, 2, key]);
            admitted[usize::from(key)] += u32::from(rules.check("api", &caller).is_ok());
        }
        is_done.store(true, Relaxed);
    });
    assert_eq!(admitted, [100; 100]);
}

#[test]
fn a_table_full_of_spent_keys_admits_newcomers() {
    for algorithm in ALGORITHMS.map(|algorithm| algorithm(Quota::per_day(1))) {
        for pause in [Duration::ZERO, SECOND / 100] {
            let (limiter, clock) = with_max_keys(algorithm, 2_000);
            for key in 0..5_000 {
                assert!(limiter.check(key).is_ok(), "key {key} under {algorithm:?}");
                assert!(limiter.check(key).is_err(), "key {key} is tracked under {algorithm:?}");
                clock.advance(pause);
            }
            assert!(limiter.len() <= 2_000);
        }
    }
}

#[test]
fn the_memory_of_logs_that_have_expired_is_used_again() {
    let clock = ManualClock::new();
    let builder = KeyedLimiter::<u64>::builder(SlidingLog::new(Quota::per_minute(100)));
    let limiter = builder.max_log_bytes(64 << 10).clock(clock.clone()).build();
    for _ in 0..64 {
        (0..500).for_each(|key| _ = limiter.check(key));
        clock.advance(SECOND / 2);
    }
    let at_its_fullest = limiter.bytes();
    clock.advance(7 * 24 * HOUR);
    for second in 0..600 {
        assert!((1_000..1_010).all(|key| limiter.check(key).is_ok()), "after {second} s");
        clock.advance(SECOND);
    }
    assert!(limiter.bytes() <= at_its_fullest);
}

#[test]
fn overrides_that_were_removed_leave_no_more_than_max_keys() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = with_max_keys(algorithm(Quota::per_day(1)), 100);
        let churn = |keys: std::ops::Range<u64>| {
            for key in keys {
                limiter.set_override(key, Quota::per_day(5)).unwrap();
                limiter.check_n(key, 5).unwrap();
                limiter.remove_override(key);
            }
            limiter.bytes()
        };
        let (early, late) = (churn(0..500), churn(500..3_000));
        assert!(limiter.len() <= 100, "{limiter:?}");
        assert!(late <= 2 * early, "{early} bytes grew to {late}");
    }
}

#[test]
fn a_late_refund_does_not_give_back_what_time_has() {
    for kind in
        [Kind::Gcra, Kind::Stepped, Kind::FixedWindow, Kind::SlidingWindow, Kind::SlidingLog]
    {
        let setup =
            Setup::of(Setting(kind, Quota::per_minute(3)), Setting(kind, Quota::unlimited()));
        let (clock, who) = (ManualClock::new(), Who { key: 0, tier: 0 });
        let (mut layer, mut slow) = (Layer::new(&setup, &clock), Outstanding::default());
        for _ in 0..3 {
            assert!(!layer.apply(&Verb::Start(who, 1), &mut slow).unwrap().is_refusal());
        }
        clock.advance(125 * SECOND);
        let mut failures = || {
            let mut fail = || layer.apply(&Verb::Request(who, 1), &mut Outstanding::default());
            (0..10).filter(|_| !fail().unwrap().is_refusal()).count()
        };
        let before = failures();
        slow.held.into_iter().for_each(|succeed| succeed(true));
        assert_eq!((before, failures()), (3, 0), "{kind:?}");
    }
}

#[test]
fn a_log_can_be_replayed_at_its_unix_times() {
    each_gives(10, Quota::per_second(1), |limiter, clock| {
        let passes = |minute: &u32| {
            clock.set(Duration::from_secs(1_700_000_000) + *minute * MINUTE);
            limiter.check(1).is_ok()
        };
        (0..10).filter(passes).count() as u64
    });
}
