//! What each option costs a keyed check, beside a check with none.

use std::time::Duration;

use tickgate::{Builder, FixedWindow, KeyedLimiter, Quota};

use super::keyed::{ours, tracking};
use super::keys::{Keys, Listed, Numbers};
use super::peers::{Limit, TICKGATE};
use crate::harness::{Expect, Work};

const SECTION: &str = "Options, on 1,000 keys";
const PLAIN: &str = "a plain check";
const COUNT: usize = 1_000;
const HOUR: Duration = Duration::from_secs(3_600);

type Users = KeyedLimiter<u64>;

pub fn works() -> Vec<Work> {
    let check = |users: &Users, key: &u64| users.check(key).is_ok();
    let tiered = || {
        let users = Limit::DEEP.keyed();
        users.set_tier("pro", Limit::DEEP.quota()).expect("in range");
        users
    };
    let in_tier =
        |users: &Users, key: &u64| users.tier("pro").is_some_and(|it| it.check(key).is_ok());
    let overridden = || for_each_key(|users, key| _ = users.set_override(key, Limit::DEEP.quota()));
    let blocked = || for_each_key(|users, key| _ = users.block_for(key, HOUR));
    let monthly = || {
        let quota: Quota = "1000000000/month".parse().expect("a quota");
        KeyedLimiter::new(FixedWindow::new(quota).in_zone("America/New_York").expect("a zone"))
    };
    let settle = |users: &Users, key: &u64| users.hold(key, 2).map(|tab| tab.settle(1)).is_ok();
    let remembering = Work::new(SECTION, "`remember_keys`, on strings", || {
        let (keys, users) = (Listed::strings(COUNT), builder().remember_keys(true).build());
        vec![
            ours(TICKGATE, Expect::Admit, &keys, users),
            ours(PLAIN, Expect::Admit, &keys, Limit::DEEP.keyed()),
        ]
    });
    vec![
        row("A tier, found by name", Expect::Admit, tiered, in_tier),
        row("An override", Expect::Admit, overridden, check),
        row("A month in a time zone", Expect::Admit, monthly, check),
        row("`lockout`", Expect::Admit, || builder().lockout(HOUR).build(), check),
        row("A blocked key", Expect::Refuse, blocked, check),
        row("`hold` and `settle`", Expect::Admit, || builder().build(), settle),
        remembering,
    ]
}

fn builder<K: tickgate::AsKey<K>>() -> Builder<KeyedLimiter<K>> {
    KeyedLimiter::builder(Limit::DEEP.quota())
}

fn for_each_key(set_up: impl Fn(&Users, &u64)) -> Users {
    let users = Limit::DEEP.keyed();
    (0..COUNT).for_each(|nth| Numbers(COUNT).with(nth, |key| set_up(&users, key)));
    users
}

fn row(
    name: &str,
    expect: Expect,
    new: fn() -> Users,
    check: impl Fn(&Users, &u64) -> bool + Copy + Sync + 'static,
) -> Work {
    Work::new(SECTION, name, move || {
        vec![
            tracking(TICKGATE, expect, &Numbers(COUNT), new(), check),
            ours(PLAIN, Expect::Admit, &Numbers(COUNT), Limit::DEEP.keyed()),
        ]
    })
}
