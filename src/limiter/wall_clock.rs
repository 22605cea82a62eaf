//! Windows keep to the wall clock through drift, a step or a suspend, and a step is no amnesty and
//! no lockout (promise 9). These are unit tests because only those can move a clock's date alone.

use std::time::{Duration, SystemTime};

use crate::{
    Algorithm, FixedWindow, KeyedLimiter, ManualClock, Quota, SlidingLog, SlidingWindow,
    TokenBucket,
};

const SECOND: i64 = 1_000_000_000;
const MINUTE: i64 = 60 * SECOND;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;
/// Monday 1 February 2027 in UTC, when a day, a week and a month begin.
const MIDNIGHT: i64 = 20_850 * DAY;

const COUNT: u64 = 10;
const HEAVY: u64 = 1;
const LIGHT: u64 = 2;
const NEW: u64 = 3;

fn per(period: &str) -> Quota {
    format!("{COUNT}/{period}").parse().unwrap()
}

/// Each limit of `COUNT` whose window ends at `MIDNIGHT`, with the length of the one after.
fn windows() -> Vec<(Algorithm, i64)> {
    vec![
        (FixedWindow::new(per("hour")).into(), HOUR),
        (FixedWindow::new(per("day")).into(), DAY),
        (TokenBucket::new(per("day")).stepped().into(), DAY),
        #[cfg(feature = "calendar")]
        (FixedWindow::new(per("day")).in_zone("Europe/London").unwrap().into(), DAY),
        #[cfg(feature = "calendar")]
        (FixedWindow::new(per("week")).into(), 7 * DAY),
        #[cfg(feature = "calendar")]
        (FixedWindow::new(per("month")).into(), 28 * DAY),
    ]
}

#[derive(Clone, Copy, Debug)]
enum Under {
    Base,
    Tier,
    Override,
}

#[derive(Debug)]
struct Host {
    clock: ManualClock,
    users: KeyedLimiter<u64>,
    /// What the wall clock says.
    date: i64,
    under: Under,
}

impl Host {
    /// One for each place that keeps a rule, all built a while before `date`.
    fn each(algorithm: Algorithm, date: i64) -> [Self; 3] {
        [Under::Base, Under::Tier, Under::Override].map(|under| {
            let built = date - 100 * DAY;
            let clock = ManualClock::at(SystemTime::UNIX_EPOCH + duration(built));
            let base = if let Under::Base = under { algorithm } else { per("s").into() };
            let users = KeyedLimiter::builder(base).clock(clock.clone()).build();
            match under {
                Under::Base => {}
                Under::Tier => users.set_tier("pro", algorithm).unwrap(),
                Under::Override => {
                    (HEAVY..=NEW).for_each(|key| users.set_override(key, algorithm).unwrap());
                }
            }
            let mut host = Self { clock, users, date: built, under };
            host.run_until(date);
            host
        })
    }

    fn users(&self) -> &KeyedLimiter<u64> {
        self.users.tier("pro").unwrap_or(&self.users)
    }

    fn run_until(&mut self, date: i64) {
        self.clock.advance(duration(date - self.date));
        self.date = date;
    }

    /// The wall clock jumps, and a moment passes. A suspend that stops the counter looks the same.
    fn step(&mut self, by: i64) {
        self.clock.move_date(by);
        self.date += by;
        self.run_until(self.date + SECOND / 5);
    }

    fn spend_all(&self, key: u64) -> u64 {
        (0..3 * COUNT).filter(|_| self.users().check(key).is_ok()).count() as u64
    }

    /// Spends all of one key's budget, and one token of another's.
    fn spend(&self) {
        assert_eq!(self.spend_all(HEAVY), COUNT);
        self.users().check(LIGHT).unwrap();
    }

    #[track_caller]
    fn assert_spending_stands(&self) {
        let left = [HEAVY, LIGHT, NEW].map(|key| self.spend_all(key));
        assert_eq!(left, [0, COUNT - 1, COUNT], "{:?}: {self:?}", self.under);
    }

    /// The heavy key gets nothing until a second before `date`, and its count a second after.
    #[track_caller]
    fn assert_refills_at(&mut self, date: i64) {
        self.run_until(date - SECOND);
        let refusal = self.users().check(HEAVY).err();
        let wait = refusal.and_then(|denied| denied.retry_after());
        assert!(wait.is_some_and(|wait| wait <= duration(2 * SECOND)), "{wait:?}: {self:?}");
        self.run_until(date + SECOND);
        assert_eq!(self.spend_all(HEAVY), COUNT, "{self:?}");
    }
}

fn duration(span: i64) -> Duration {
    Duration::from_nanos(span.try_into().unwrap())
}

/// Runs `test` from `date` on, with each window in each place.
fn with_each_window(date: i64, test: impl Fn(&mut Host, i64)) {
    for (algorithm, length) in windows() {
        Host::each(algorithm, date).iter_mut().for_each(|host| test(host, length));
    }
}

#[test]
fn windows_keep_to_the_wall_clock_through_a_month_of_drift() {
    // Busy, and idle throughout. A hundred parts in a million come to four minutes.
    for (checks, parts_per_million) in [(2_000, 100), (2_000, -100), (1, 100), (1, -100)] {
        with_each_window(MIDNIGHT - 30 * DAY - 10 * MINUTE, |host, length| {
            let gap = 30 * DAY / checks;
            for _ in 0..checks {
                host.run_until(host.date + gap);
                host.step(gap / 1_000_000 * parts_per_million - SECOND / 5);
                _ = host.users().check(HEAVY);
            }
            host.spend_all(HEAVY);
            host.assert_refills_at(MIDNIGHT);
            host.assert_refills_at(MIDNIGHT + length);
        });
    }
}

#[test]
fn short_windows_follow_drift_under_steady_traffic() {
    const PERIOD: i64 = SECOND / 25;
    for mut host in Host::each(FixedWindow::new(per("40ms")).into(), MIDNIGHT) {
        host.clock.move_date(-PERIOD * 7 / 4);
        host.date -= PERIOD * 7 / 4;
        for _ in 0..1_000 {
            host.run_until(host.date + SECOND / 1_000);
            host.users().check_n(LIGHT, 0).unwrap();
            _ = host.users().check(HEAVY);
        }
        let window_ends = host.users().peek(HEAVY).reset_after();
        assert_eq!(window_ends, duration(PERIOD - host.date % PERIOD), "{host:?}");
    }
}

#[test]
fn a_step_within_a_window_keeps_what_was_spent_and_moves_its_end() {
    for by in [2 * SECOND, -2 * SECOND, 10 * MINUTE, -10 * MINUTE] {
        with_each_window(MIDNIGHT - 30 * MINUTE, |host, length| {
            host.spend();
            host.step(by);
            host.assert_spending_stands();
            host.assert_refills_at(MIDNIGHT);
            host.assert_refills_at(MIDNIGHT + length);
        });
    }
}

#[test]
fn a_step_forward_over_a_boundary_does_not_cost_the_new_window() {
    for by in [5 * SECOND, 10 * MINUTE] {
        with_each_window(MIDNIGHT - 2 * SECOND, |host, length| {
            host.spend();
            host.step(by);
            assert_eq!(host.spend_all(HEAVY), COUNT, "{host:?}");
            host.assert_refills_at(MIDNIGHT + length);
        });
    }
}

#[test]
fn a_step_back_over_a_boundary_gives_no_window_twice() {
    for by in [5 * SECOND, 10 * MINUTE] {
        with_each_window(MIDNIGHT + 2 * SECOND, |host, length| {
            host.spend();
            host.step(-by);
            host.assert_spending_stands();
            host.run_until(MIDNIGHT + SECOND);
            assert_eq!(host.spend_all(HEAVY), 0, "{host:?}");
            host.assert_refills_at(MIDNIGHT + length);
        });
    }
}

#[test]
fn a_step_of_years_is_no_amnesty_and_no_lockout() {
    // Both days begin a week and a month: 1 February 2021 and 2038.
    for by in [-2_191 * DAY, 4_018 * DAY] {
        with_each_window(MIDNIGHT - 30 * MINUTE, |host, length| {
            host.spend();
            host.step(by);
            host.assert_spending_stands();
            host.assert_refills_at(MIDNIGHT + by);
            host.assert_refills_at(MIDNIGHT + by + length);
        });
    }
}

#[test]
fn a_clock_that_swings_over_a_boundary_gives_one_window() {
    with_each_window(MIDNIGHT - 10 * SECOND, |host, _| {
        host.spend();
        let swing = |by| {
            host.step(by);
            host.spend_all(HEAVY)
        };
        let admitted: u64 = [MINUTE, -MINUTE].repeat(10).into_iter().map(swing).sum();
        assert_eq!(admitted, COUNT, "{host:?}");
    });
}

#[test]
fn a_suspend_overnight_ends_the_day_and_a_longer_one_costs_at_most_a_day() {
    let daily = || Host::each(FixedWindow::new(per("day")).into(), MIDNIGHT - 2 * HOUR);
    for (asleep, left) in [(8 * HOUR, COUNT), (20 * HOUR, 0)] {
        for mut host in daily() {
            host.spend();
            host.step(asleep);
            assert_eq!(host.spend_all(HEAVY), left, "{host:?}");
            host.assert_refills_at(MIDNIGHT + DAY);
        }
    }
}

#[test]
fn a_new_quota_just_after_a_step_finds_the_new_window() {
    let [mut host, ..] = Host::each(FixedWindow::new(per("day")).into(), MIDNIGHT - 2 * SECOND);
    host.spend();
    host.step(5 * SECOND);
    host.users.set_quota(Quota::per_day(11));
    assert_eq!(host.spend_all(HEAVY), 11);
}

#[test]
fn a_surplus_from_before_a_step_stays_out_of_the_new_window() {
    with_each_window(MIDNIGHT - 2 * SECOND, |host, _| {
        let tab = host.users().hold(HEAVY, COUNT).unwrap();
        host.step(MINUTE);
        assert_eq!(host.spend_all(HEAVY), COUNT);
        tab.settle(0);
        assert_eq!(host.spend_all(HEAVY), 0, "{host:?}");
    });
}

#[test]
fn a_sliding_window_keeps_what_was_spent_and_follows_a_step() {
    for by in [10 * MINUTE, -10 * MINUTE, 400 * DAY, -400 * DAY] {
        for mut host in Host::each(SlidingWindow::new(per("day")).into(), MIDNIGHT - HOUR) {
            host.spend();
            host.step(by);
            host.assert_spending_stands();
            // The count weighs in full until its window ends, and then fades.
            let midnight = MIDNIGHT + by / DAY * DAY;
            host.run_until(midnight - SECOND);
            assert_eq!(host.spend_all(HEAVY), 0, "{host:?}");
            host.run_until(midnight + SECOND);
            assert_eq!(host.spend_all(HEAVY), 1, "{host:?}");
        }
    }
}

#[test]
fn limits_without_windows_ignore_a_step() {
    for algorithm in [per("day").into(), Algorithm::from(SlidingLog::new(per("day")))] {
        for by in [400 * DAY, -400 * DAY] {
            for mut host in Host::each(algorithm, MIDNIGHT) {
                host.spend();
                host.step(by);
                host.assert_spending_stands();
                host.run_until(host.date + DAY);
                assert_eq!(host.spend_all(HEAVY), COUNT);
            }
        }
    }
}
