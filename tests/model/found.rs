//! Sequences on which the library and the model once differed. The default seeds miss them.

use crate::places::{Library, Main};
use crate::run::agrees_on;
use crate::verbs::Change::*;
use crate::verbs::Verb::{self, *};
use crate::verbs::{FOREVER, HOUR, Kind, Nanos, SECOND, Setting, Setup, Who};

const MILLISECOND: Nanos = SECOND / 1_000;
const USER: Who = Who { key: 0, tier: 0 };
const PRO: Who = Who { key: 0, tier: 1 };

fn quota(text: &str) -> tickgate::Quota {
    text.parse().unwrap()
}

fn setting(kind: Kind, text: &str) -> Setting {
    Setting::new(kind, quota(text))
}

fn setup(kind: Kind, text: &str) -> Setup {
    Setup::of(setting(kind, text), setting(Kind::Gcra, "1000/s"))
}

fn reserve(cost: i128) -> Verb {
    Reserve { who: USER, cost, max_wait: FOREVER }
}

#[track_caller]
fn agrees(setup: Setup, verbs: &[Verb]) {
    agrees_on(|setup, clock| Library::new(Main::by_integer, setup, clock), setup, verbs);
}

#[test]
fn a_reservation_is_cancelled_after_a_change_to_a_burst_that_a_window_ignores() {
    let change = Change(SetQuota(quota("5/s burst 4")));
    agrees(setup(Kind::SlidingWindow, "5/s"), &[reserve(5), reserve(1), change, Cancel(0)]);
}

#[test]
fn warmth_is_kept_when_an_earlier_account_has_spent_more() {
    let warm_up = Kind::WarmUp { over: SECOND };
    let verbs = [
        Change(SetTier(1, setting(Kind::SlidingWindow, "2000/250ms"))),
        Check(USER, 100),
        Check(PRO, 22),
        Change(SetOverride(0, setting(Kind::SlidingWindow, "0/s"))),
        Change(RemoveOverride(0)),
        Change(SetTier(1, setting(warm_up, "300/250ms burst 621"))),
        Charge(PRO, 4_000),
    ];
    agrees(setup(warm_up, "100/250ms"), &verbs);
}

#[test]
fn a_warm_ups_debt_is_not_cut_by_a_change_to_the_same_rate() {
    let to = |kind, text| Change(Reconfigure(setting(kind, text)));
    let verbs = [
        Advance(180 * SECOND),
        Check(USER, 7),
        to(Kind::Gcra, "7/hour"),
        to(Kind::Gcra, "5/min"),
        to(Kind::SlidingWindow, "2/hour"),
    ];
    agrees(setup(Kind::WarmUp { over: 4 * HOUR }, "7/hour"), &verbs);
}

#[test]
fn a_warm_ups_price_is_right_after_it_has_partly_cooled_twice() {
    let verbs = [
        Check(USER, 3),
        Change(SetQuota(quota("5/s burst 12"))),
        Advance(2_500 * MILLISECOND),
        Charge(USER, 12),
        Advance(5_877_911_070),
        Charge(USER, 2),
    ];
    agrees(setup(Kind::WarmUp { over: 4 * SECOND }, "3/s"), &verbs);
}

#[test]
fn a_restart_ends_a_warm_ups_idle_gap() {
    let setup = setup(Kind::WarmUp { over: SECOND / 4 }, "5/250ms");
    let restart = Restart { down: 100 * MILLISECOND, quota: None };
    let verbs = [Check(USER, 2), Advance(300 * MILLISECOND), restart, Check(USER, 1)];
    agrees(Setup { has_state_file: true, ..setup }, &verbs);
}

#[test]
fn waiters_fill_a_queue_exactly_behind_a_lockout() {
    let setup = setup(Kind::Leaky { at_once: 1 }, "700/s");
    let acquire = |cost| Acquire { who: USER, cost, max_wait: FOREVER };
    let verbs =
        [Check(USER, 1), acquire(100), acquire(100), acquire(300), acquire(200), acquire(1)];
    agrees(Setup { lockout: 400 * MILLISECOND, ..setup }, &verbs);
}

#[test]
fn a_lease_gives_back_nothing_that_an_unlimited_quota_gave_it() {
    let verbs = [
        Lease(USER, 8),
        Spend { nth: 0, cost: 1 },
        Change(SetQuota(quota("10/min"))),
        Check(USER, 10),
        Return(0),
    ];
    agrees(setup(Kind::Gcra, "unlimited"), &verbs);
}

#[test]
fn an_earlier_warm_up_is_known_again_after_a_restart() {
    let setup = setup(Kind::WarmUp { over: 4 * HOUR }, "1/day");
    let restart = Restart { down: HOUR, quota: Some(quota("1/day")) };
    let verbs = [Check(USER, 1), Change(SetQuota(quota("10/hour burst 2"))), restart];
    agrees(Setup { has_state_file: true, ..setup }, &verbs);
}

#[cfg(feature = "redis")]
mod in_redis {
    use super::*;
    use crate::places::Shared;
    use crate::server::Server;
    use crate::verbs::Store;

    #[track_caller]
    fn agrees(setup: Setup, verbs: &[Verb]) {
        let (server, setup) = (Server::start(), Setup { store: Store::Redis, ..setup });
        agrees_on(|setup, clock| Shared::new(&server.url(), setup, clock), setup, verbs);
    }

    const QUEUE: Kind = Kind::Leaky { at_once: 1 };

    #[test]
    fn a_refund_through_another_tier_leaves_a_queue_locked_out() {
        let reserve = |who, cost| Reserve { who, cost, max_wait: FOREVER };
        let verbs = [
            Change(SetTier(1, setting(QUEUE, "1/s burst 13"))),
            reserve(PRO, 1),
            reserve(USER, 1),
            reserve(PRO, 3),
            Refund(USER, 7),
        ];
        agrees(Setup { lockout: SECOND, ..setup(QUEUE, "7/s") }, &verbs);
    }

    #[test]
    fn a_waiter_finds_room_in_a_queue_after_the_lockout_of_the_one_before() {
        let acquire = |cost| Acquire { who: USER, cost, max_wait: FOREVER };
        let waits = [50, 400, 400].map(|millis| Advance(millis * MILLISECOND));
        let setup = setup(Kind::Leaky { at_once: 3 }, "20/s burst 8");
        let verbs = [[1, 5, 5].map(acquire), waits].concat();
        agrees(Setup { lockout: 400 * MILLISECOND, ..setup }, &verbs);
    }

    #[test]
    fn a_surplus_lifts_its_lockout_only_while_the_key_is_in_an_unlimited_tier() {
        let unlimited = Change(SetTier(1, Setting::new(QUEUE, tickgate::Quota::unlimited())));
        for last in [PRO, USER] {
            let verbs = [
                unlimited.clone(),
                Hold(USER, 700),
                Hold(PRO, 300),
                Check(last, 1),
                Settle { nth: 0, cost: 100 },
            ];
            agrees(Setup { lockout: HOUR, ..setup(QUEUE, "700/day") }, &verbs);
        }
    }

    #[test]
    fn an_overrun_from_another_tier_locks_a_queue_out() {
        let verbs = [
            Change(SetTier(1, setting(QUEUE, "1/s burst 13"))),
            Hold(USER, 1),
            Check(PRO, 1),
            Settle { nth: 0, cost: 2 },
        ];
        agrees(Setup { lockout: HOUR, ..setup(Kind::Gcra, "7/s") }, &verbs);
    }

    #[test]
    fn a_late_refund_gives_nothing_that_both_stepped_buckets_have_refilled() {
        let verbs = [
            Change(SetTier(1, setting(Kind::Stepped, "1/day burst 6"))),
            Check(USER, 1),
            Start(USER, 1),
            Check(PRO, 1),
            Advance(30 * HOUR),
            Finish { nth: 0, refund: true },
        ];
        agrees(setup(Kind::Stepped, "20/day burst 13"), &verbs);
    }

    #[test]
    fn what_is_carried_into_a_log_is_not_dated_with_a_reservation() {
        let verbs = [
            Change(SetTier(1, setting(Kind::SlidingLog, "16/day"))),
            Check(USER, 2),
            Block(USER, 24 * HOUR),
            Reserve { who: PRO, cost: 10, max_wait: FOREVER },
            Advance(24 * HOUR),
        ];
        agrees(setup(Kind::Gcra, "10/min"), &verbs);
    }

    #[test]
    fn a_reservation_stands_under_a_quota_that_has_spent_as_much() {
        let verbs =
            [Check(USER, 1), reserve(1), Change(SetQuota(quota("2/day burst 1"))), Cancel(0)];
        agrees(setup(Kind::Stepped, "1/day"), &verbs);
    }

    #[test]
    fn a_refund_of_nothing_leaves_the_lockout_of_another_charge_at_the_same_instant() {
        let verbs =
            [Start(USER, 2), Charge(USER, 5), Advance(SECOND), Finish { nth: 0, refund: true }];
        agrees(Setup { lockout: HOUR, ..setup(Kind::Gcra, "7/s") }, &verbs);
    }

    #[test]
    fn four_earlier_accounts_are_kept() {
        let changes =
            [1, 2, 3, 4, 20].map(|count| Change(SetQuota(quota(&format!("{count}/min")))));
        agrees(setup(Kind::Stepped, "10/min"), &[&[Check(USER, 10)], &changes[..]].concat());
    }

    #[cfg(feature = "calendar")]
    mod calendar {
        use super::*;
        use crate::verbs::{DAY, Zone};

        /// 1 October 2027.
        const OCTOBER: Nanos = 21_092 * DAY;
        const SYDNEY: Kind = Kind::Zoned(Zone::Sydney);

        /// Nobody asks about the key under its own quota meanwhile.
        fn idles_in_debt(kind: Kind, idle: Nanos, then: Setting) {
            let verbs = [
                Change(SetTier(1, then)),
                Charge(USER, 100),
                Advance(idle),
                Check(PRO, 1),
                Advance(DAY),
                Check(USER, 1),
            ];
            agrees(Setup { built_at: OCTOBER + 7 * HOUR, ..setup(kind, "16/month") }, &verbs);
        }

        #[test]
        fn a_change_of_zone_forgives_no_window() {
            let verbs = [
                Charge(USER, 23),
                Change(SetTier(2, setting(Kind::Gcra, "16/day"))),
                Advance(61 * DAY - 7 * HOUR - 1_000),
                Change(Reconfigure(setting(SYDNEY, "16/month"))),
            ];
            let setup = setup(Kind::FixedWindow, "16/month");
            agrees(Setup { built_at: OCTOBER + 7 * HOUR, ..setup }, &verbs);
        }

        #[test]
        fn days_end_within_an_hour_for_another_quota_after_a_change_of_clocks() {
            // New York's clocks go forward on 14 March 2027, and its 15th starts at 04:00 UTC.
            let setup = setup(Kind::Zoned(Zone::NewYork), "5/day");
            for (since, hour) in [(11, 3), (11, 4), (11, 5), (13, 3), (13, 4)] {
                let verbs = [
                    Change(SetTier(1, setting(Kind::Gcra, "1000/day"))),
                    Charge(USER, 40),
                    Advance((15 - since) * DAY + (hour - 12) * HOUR + HOUR / 2),
                    Check(PRO, 1),
                ];
                agrees(Setup { built_at: (20_877 + since) * DAY + 12 * HOUR, ..setup }, &verbs);
            }
        }

        #[test]
        fn a_reservation_stands_under_a_larger_count() {
            let verbs = [Check(USER, 1), reserve(1), Change(SetQuota(quota("2/month"))), Cancel(0)];
            agrees(Setup { built_at: OCTOBER, ..setup(SYDNEY, "1/month") }, &verbs);
        }

        #[test]
        fn months_end_on_time_for_another_quota() {
            // To 1 December, and to 1 March of a leap year.
            for idle in [61 * DAY - 7 * HOUR, 152 * DAY - 7 * HOUR] {
                for then in [setting(SYDNEY, "16/month"), setting(Kind::Gcra, "1000/day")] {
                    idles_in_debt(Kind::FixedWindow, idle - 1_000, then);
                    idles_in_debt(Kind::FixedWindow, idle, then);
                }
            }
        }
    }
}
