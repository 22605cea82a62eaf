//! What the model and the places both speak: settings, verbs and answers.

use std::collections::BTreeMap;
use std::time::Duration;

use tickgate::{Quota, Reason};

/// A span, or the time since the Unix epoch.
pub type Nanos = i128;

pub const SECOND: Nanos = 1_000_000_000;
pub const HOUR: Nanos = 3_600 * SECOND;
pub const DAY: Nanos = 24 * HOUR;
/// As a quota's period: 30.44 days.
pub const MONTH: Nanos = DAY * 3_044 / 100;
pub const YEAR: Nanos = DAY * 36_525 / 100;
pub const FOREVER: Nanos = u64::MAX as Nanos;
pub const UNLIMITED: i128 = u64::MAX as i128;
pub const KEYS: usize = 3;

pub fn duration(span: Nanos) -> Duration {
    if span == FOREVER { Duration::MAX } else { Duration::from_nanos(span as u64) }
}

/// The calendar months that a quota's period stands for, if it does.
pub fn months_in(period: Nanos) -> Option<i128> {
    [(MONTH, 1), (YEAR, 12)]
        .into_iter()
        .find(|unit| period % unit.0 == 0)
        .map(|(unit, months)| period / unit * months)
}

/// Where the budgets are kept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Memory,
    Redis,
}

impl Store {
    /// The step in which it counts time.
    pub fn tick(self) -> Nanos {
        if self == Self::Redis { 1_000 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Gcra,
    Stepped,
    Leaky {
        at_once: i128,
    },
    WarmUp {
        over: Nanos,
    },
    FixedWindow,
    /// A fixed window in a time zone.
    Zoned(Zone),
    SlidingWindow,
    SlidingLog,
    Concurrency,
}

impl Kind {
    pub fn has_burst(self) -> bool {
        !self.is_fixed_window() && !matches!(self, Self::SlidingWindow | Self::SlidingLog)
    }

    pub fn is_fixed_window(self) -> bool {
        matches!(self, Self::FixedWindow | Self::Zoned(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Zone {
    NewYork,
    Havana,
    Berlin,
    Sydney,
    Kathmandu,
}

impl Zone {
    pub fn name(self) -> &'static str {
        match self {
            Self::NewYork => "America/New_York",
            Self::Havana => "America/Havana",
            Self::Berlin => "Europe/Berlin",
            Self::Sydney => "Australia/Sydney",
            Self::Kathmandu => "Asia/Kathmandu",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Setting(pub Kind, pub Quota);

impl Setting {
    /// Drops a burst that the algorithm does not read, so that equal limits compare equal.
    pub fn new(kind: Kind, quota: Quota) -> Self {
        let is_read = kind.has_burst() || quota == Quota::unlimited();
        Self(kind, if is_read { quota } else { quota.with_burst(quota.count() as u32) })
    }

    /// A zone needs whole days. The model has periods of over a day only for fixed windows.
    pub fn is_valid(&self) -> bool {
        let period = self.1.period().as_nanos() as Nanos;
        match self.0 {
            Kind::Zoned(_) => period >= DAY || self.1.count() == 0 || self.1 == Quota::unlimited(),
            kind => period <= DAY || kind == Kind::FixedWindow,
        }
    }
}

/// The settings of a limit that can change while it runs.
#[derive(Clone, Debug)]
pub struct Config {
    pub base: Setting,
    pub tiers: BTreeMap<usize, Setting>,
    pub overrides: BTreeMap<usize, Setting>,
    pub shadow: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Change {
    SetQuota(Quota),
    Reconfigure(Setting),
    SetTier(usize, Setting),
    SetOverride(usize, Setting),
    RemoveOverride(usize),
    SetShadow(bool),
}

impl Config {
    pub fn new(base: Setting) -> Self {
        Self { base, tiers: BTreeMap::new(), overrides: BTreeMap::new(), shadow: false }
    }

    pub fn changed(&self, change: Change) -> Self {
        let mut new = self.clone();
        match change {
            Change::SetQuota(quota) => new.base = Setting::new(self.base.0, quota),
            Change::Reconfigure(setting) => new.base = setting,
            Change::SetTier(tier, setting) => _ = new.tiers.insert(tier, setting),
            Change::SetOverride(key, setting) => _ = new.overrides.insert(key, setting),
            Change::RemoveOverride(key) => _ = new.overrides.remove(&key),
            Change::SetShadow(shadow) => new.shadow = shadow,
        }
        new
    }

    pub fn is_valid(&self) -> bool {
        self.base.is_valid()
            && self.tiers.values().chain(self.overrides.values()).all(Setting::is_valid)
    }

    /// A rules file names one algorithm for a limit, its tiers and its overrides.
    pub fn reloaded(&self, changes: &[Change]) -> Self {
        let mut new = changes.iter().fold(self.clone(), |config, &change| config.changed(change));
        for setting in new.tiers.values_mut().chain(new.overrides.values_mut()) {
            *setting = Setting::new(new.base.0, setting.1);
        }
        new
    }
}

/// How a case begins. It has two limits: `main`, which the verbs are for, and `second`, which has
/// no keys, counts requests whatever their cost, and is only asked together with `main`.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub store: Store,
    pub main: Setting,
    pub second: Setting,
    pub built_at: Nanos,
    /// Zero for none.
    pub lockout: Nanos,
    pub starting_level: Option<i128>,
    /// Whether `max_keys` leaves room for only one key beyond those of the case.
    pub is_small: bool,
    pub has_state_file: bool,
}

impl Setup {
    pub fn of(main: Setting, second: Setting) -> Self {
        Self {
            store: Store::Memory,
            main,
            second,
            built_at: 0,
            lockout: 0,
            starting_level: None,
            is_small: false,
            has_state_file: false,
        }
    }
}

/// A key, and the tier through which it is asked. Tier 0, or one that was never set, is the limiter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Who {
    pub key: usize,
    pub tier: usize,
}

/// A number after `Who` is a cost. A `usize` picks among what is outstanding, the latest first.
#[derive(Clone, Debug)]
pub enum Verb {
    Advance(Nanos),
    /// Advances to the instant at which the cost fits, or to the one before.
    Approach {
        who: Who,
        cost: i128,
        stop_short: bool,
    },
    Peek(Who),
    PeekSecond,
    Check(Who, i128),
    Reserve {
        who: Who,
        cost: i128,
        max_wait: Nanos,
    },
    Cancel(usize),
    Charge(Who, i128),
    Refund(Who, i128),
    Reset(Who),
    Block(Who, Nanos),
    Hold(Who, i128),
    Settle {
        nth: usize,
        cost: i128,
    },
    /// Makes a lease with this batch.
    Lease(Who, i128),
    /// A check on a lease.
    Spend {
        nth: usize,
        cost: i128,
    },
    /// Drops a lease.
    Return(usize),
    /// `try_permit`, held until `Finish`.
    Permit(Who, i128),
    /// Asks both limits as one, for work that ends at once.
    Request(Who, i128),
    /// As `Request`, for work that lasts until `Finish`.
    Start(Who, i128),
    Finish {
        nth: usize,
        refund: bool,
    },
    /// Starts to wait. Waiters are polled after every verb, if they have been woken.
    Acquire {
        who: Who,
        cost: i128,
        max_wait: Nanos,
    },
    Poll,
    /// Drops a waiter.
    Abandon(usize),
    Change(Change),
    Reload(Vec<Change>),
    /// Saves, ends all work, and starts again after `down` on a new clock, with the same tiers and overrides.
    Restart {
        down: Nanos,
        quota: Option<Quota>,
    },
    /// So many checks of 1 in a row, with no look at the budget in between.
    Volley(Who, usize),
    Top,
    /// Keys never seen before ask for 1 each. They are reset one by one, or else all at the end.
    Flood {
        stay: bool,
    },
}

impl Verb {
    pub fn who(&self) -> Option<Who> {
        match *self {
            Self::Peek(who)
            | Self::Check(who, _)
            | Self::Reserve { who, .. }
            | Self::Charge(who, _)
            | Self::Refund(who, _)
            | Self::Reset(who)
            | Self::Volley(who, _)
            | Self::Block(who, _)
            | Self::Hold(who, _)
            | Self::Lease(who, _)
            | Self::Permit(who, _)
            | Self::Request(who, _)
            | Self::Start(who, _)
            | Self::Acquire { who, .. } => Some(who),
            _ => None,
        }
    }
}

/// The names of the figures that are for one key each.
pub const EACH_KEY: [&str; KEYS] = ["key 0", "key 1", "key 2"];

/// How many keys come in a flood.
pub const FLOOD: usize = 6;

/// The index of the `nth` latest of what is outstanding.
pub fn nth_latest<T>(items: &[T], nth: usize) -> usize {
    items.len() - 1 - nth % items.len()
}

pub fn take_nth<T>(items: &mut Vec<T>, nth: usize) -> T {
    items.remove(nth_latest(items, nth))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Yes,
    No,
    Refused(Reason),
    /// Admitted, though only because of shadow mode.
    WouldRefuse(Reason),
}

/// An outcome, and figures by name. Only those that both the model and the place give are compared.
#[derive(Clone, Debug)]
pub struct Answer {
    pub outcome: Outcome,
    pub figures: Vec<(&'static str, i128)>,
    /// Set by the model if it can bound only what remains.
    pub is_vague: bool,
}

impl Answer {
    pub const DONE: Self = Self::of(Outcome::Yes);

    pub const fn of(outcome: Outcome) -> Self {
        Self { outcome, figures: Vec::new(), is_vague: false }
    }

    pub fn whether(is_so: bool) -> Self {
        Self::of(if is_so { Outcome::Yes } else { Outcome::No })
    }

    pub fn with(mut self, name: &'static str, value: i128) -> Self {
        self.figures.push((name, value));
        self
    }

    pub fn later(mut self, name: &str, by: Nanos) -> Self {
        self.figures.iter_mut().filter(|figure| figure.0 == name).for_each(|figure| figure.1 += by);
        self
    }

    pub fn get(&self, name: &str) -> Option<i128> {
        self.figures.iter().find(|figure| figure.0 == name).map(|figure| figure.1)
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self.outcome, Outcome::Refused(_))
    }
}
