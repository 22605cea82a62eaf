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
