//! What one key has spent under one setting. Each algorithm says only what is spent at a given time;
//! waits are found from that by search.

use tickgate::{Quota, Reason};

use super::Lean;
use super::calendar::Calendar;
use crate::verbs::{DAY, HOUR, Kind, Nanos, Setting, Store, UNLIMITED};

/// Parts of a token. Outside the calendar every period divides a day, so a rate is a whole number of
/// them a nanosecond.
pub type Parts = i128;
pub const TOKEN: Parts = DAY;

#[derive(Clone, PartialEq)]
pub struct Account {
    pub setting: Setting,
    pub kind: Kind,
    pub count: i128,
    pub period: Nanos,
    pub burst: i128,
    pub calendar: Option<Calendar>,
    /// When Redis was last told the bounds of its calendar windows, at the least.
    pub told_at: Nanos,
    pub lean: Lean,
    pub state: State,
}

#[derive(Clone, PartialEq)]
pub enum State {
    /// A rate of zero, or an unlimited one, has nothing to count.
    Uncounted,
    /// All is paid off once `paid_at` has been issued. A fixed window is a bucket that is refilled
    /// whole. Only a warm-up has warmth, from 0 to 1.
    Bucket {
        paid_at: Parts,
        warmth: f64,
    },
    Windows(Windows),
    /// The time of every token.
    Log(Vec<Nanos>),
    Permits(i128),
}

/// The counts of a sliding window. Debt and reservations open a later window early.
#[derive(Clone, Copy, PartialEq)]
pub struct Windows {
    pub open: i128,
    pub previous: i128,
    pub current: i128,
}

/// The least number from `low` on that is `enough`.
pub fn least(low: i128, enough: impl Fn(i128) -> bool) -> i128 {
    let (mut low, mut high) = (low, low);
    while !enough(high) {
        (low, high) = (high + 1, high + (high - low + 1) * 1_024);
    }
    while low < high {
        let middle = (low + high) / 2;
        if enough(middle) { high = middle } else { low = middle + 1 }
    }
    low
}

pub fn div_ceil(number: i128, by: i128) -> i128 {
    (number + by - 1) / by
}

impl Account {
    pub fn new(setting: Setting, lean: Lean) -> Self {
        let Setting(kind, quota) = setting;
        let (count, period) = (quota.count().into(), quota.period().as_nanos() as Nanos);
        let burst = if count == 0 { 0 } else { quota.burst().into() };
        let state = match kind {
            Kind::Concurrency => State::Permits(0),
            _ if burst == 0 || quota == Quota::unlimited() => State::Uncounted,
            Kind::SlidingWindow => State::Windows(Windows { open: 0, previous: 0, current: 0 }),
            Kind::SlidingLog => State::Log(Vec::new()),
            _ => State::Bucket { paid_at: 0, warmth: 0.0 },
        };
        let calendar = Calendar::of(setting).filter(|_| state != State::Uncounted);
        Self { setting, kind, count, period, burst, calendar, told_at: 0, lean, state }
    }

    /// Whether the two give the same answers, even if their settings are spelled differently.
    pub fn is_like(&self, other: &Self) -> bool {
        let meaning = |it: &Self| match it.kind {
            Kind::FixedWindow => Kind::Stepped,
            Kind::Leaky { .. } => Kind::Leaky { at_once: it.limit() },
            kind => kind,
        };
        (meaning(self), self.setting.1) == (meaning(other), other.setting.1)
    }

    /// Parts a nanosecond.
    pub fn rate(&self) -> Parts {
        self.count * (TOKEN / self.period)
    }

    pub fn is_continuous(&self) -> bool {
        matches!(self.kind, Kind::Gcra | Kind::Leaky { .. } | Kind::WarmUp { .. })
    }

    /// The library keeps a continuous rate's time to within this.
    pub fn precision(&self) -> Nanos {
        match self.kind {
            // With no lean in the warmth, this must cover the library's floating point too.
            Kind::WarmUp { .. } if self.lean.has_exact_warmth => {
                20_000 + self.period / self.count.max(1) / 10_000
            }
            Kind::WarmUp { .. } => 20_000,
            _ => i128::from(self.is_continuous()) * self.lean.store.tick(),
        }
    }

    /// All that the rate has given since the epoch.
    pub fn issued(&self, at: Nanos) -> Parts {
        match self.calendar {
            Some(calendar) => self.count * TOKEN * calendar.index(at),
            None if self.is_continuous() => self.rate() * at,
            None => self.rate() * (at - at % self.period),
        }
    }

    /// The most that passes with no wait.
    pub fn limit(&self) -> i128 {
        match self.kind {
            _ if self.burst == UNLIMITED => UNLIMITED,
            Kind::Leaky { at_once } => at_once.min(self.burst),
            Kind::WarmUp { .. } => 1.min(self.burst),
            _ => self.burst,
        }
    }

    /// More than the burst is debt.
    pub fn spent(&self, at: Nanos) -> Parts {
        match &self.state {
            State::Uncounted => 0,
            State::Bucket { paid_at, .. } => (paid_at - self.issued(at)).max(0),
            State::Windows(windows) => {
                let Windows { open, previous, current } = self.rolled(*windows, at);
                match open - at / self.period {
                    0 => (self.weight(previous, at) + current) * TOKEN,
                    ahead => (ahead * self.count + current) * TOKEN,
                }
            }
            State::Log(times) => self.live(times, at).len() as i128 * TOKEN,
            State::Permits(held) => held * TOKEN,
        }
    }

    /// As `spent`, but a sliding window's previous count is taken whole while it weighs anything.
    pub fn counted(&self, at: Nanos) -> Parts {
        match self.state {
            State::Windows(windows) if self.spent(at) > 0 => {
                let Windows { open, previous, current } = self.rolled(windows, at);
                if open > at / self.period { self.spent(at) } else { (previous + current) * TOKEN }
            }
            _ => self.spent(at),
        }
    }

    pub fn rolled(&self, windows: Windows, at: Nanos) -> Windows {
        let open = at / self.period;
        match open - windows.open {
            ..=0 => windows,
            1 => Windows { open, previous: windows.current, current: 0 },
            _ => Windows { open, previous: 0, current: 0 },
        }
    }

    /// The share of the previous window's count that a sliding window still covers, rounded down.
    pub fn weight(&self, previous: i128, at: Nanos) -> i128 {
        previous * (self.period - at % self.period) / self.period
    }

    pub fn live<'a>(&self, times: &'a [Nanos], at: Nanos) -> &'a [Nanos] {
        &times[times.partition_point(|time| time + self.period <= at)..]
    }

    /// Whether it is as good as new: nothing is spent, and a warm-up has cooled.
    pub fn is_idle(&self, at: Nanos) -> bool {
        self.spent(self.reckoned(at)) == 0 && self.warmth(at) <= 4.0 * self.warmth_error().abs()
    }

    pub fn remaining(&self, at: Nanos) -> i128 {
        match self.limit() {
            UNLIMITED => UNLIMITED,
            limit => (limit - div_ceil(self.spent(at), TOKEN)).max(0),
        }
    }

    /// How long until `cost` fits, if time can help. One over the limit goes when nothing is ahead.
    pub fn wait(&self, now: Nanos, cost: i128) -> Option<Nanos> {
        let (room, tick) = ((self.limit() - cost).max(0) * TOKEN, self.lean.store.tick());
        let fits = |wait| cost == 0 || self.spent(now + wait) <= room;
        let can_fit = cost <= self.burst && (self.kind != Kind::Concurrency || fits(0));
        can_fit.then(|| {
            let wait = least(0, |ticks| fits(ticks * tick)) * tick;
            wait + self.error(now, now + wait)
        })
    }

    /// Redis is told when a calendar window ends, and the next. This is how late it may put an end `at`.
    pub fn error(&self, told_at: Nanos, at: Nanos) -> Nanos {
        let is_far = |it: &Calendar| it.index(at) > it.index(told_at) + 2;
        let calendar = self.calendar.filter(|it| self.lean.store == Store::Redis && is_far(it));
        self.lean.pick(-1, 1) * calendar.map_or(0, Calendar::unevenness)
    }

    /// The time that Redis may take it to be in this account's windows, when another quota asks.
    pub fn reckoned(&self, now: Nanos) -> Nanos {
        now - self.error(self.told_at, now + self.lean.pick(HOUR, 0))
    }

    pub fn reset_after(&self, now: Nanos) -> Nanos {
        self.wait(now, self.limit()).unwrap_or(0)
    }

    /// Why a request that must wait is refused, if it is.
    pub fn refusal(&self, now: Nanos, cost: i128, may_wait: bool) -> Reason {
        let overflows = self.spent(now) + cost * TOKEN > self.burst * TOKEN;
        match self.kind {
            _ if cost > self.burst => Reason::CostTooLarge,
            Kind::Concurrency => Reason::TooManyInFlight,
            Kind::Leaky { .. } if may_wait && overflows => Reason::QueueFull,
            _ => Reason::RateExceeded,
        }
    }

    /// Spends `cost` at `at`, whether it fits or not.
    pub fn spend(&mut self, at: Nanos, cost: i128) {
        self.state = match self.state.clone() {
            _ if cost == 0 => return,
            State::Uncounted => return,
            State::Bucket { paid_at, .. } => {
                let (warmth, surcharge) = self.warmed(at, cost);
                // A request that is due between two of Redis's ticks loses nothing by going at the later.
                let is_on_time =
                    self.lean.store == Store::Redis && self.spent(at - self.precision()) > 0;
                let start = if is_on_time && !self.lean.is_strict {
                    paid_at
                } else {
                    paid_at.max(self.issued(at))
                };
                let paid_at = start + cost * TOKEN + surcharge;
                State::Bucket { paid_at, warmth }
            }
            State::Windows(windows) => match self.rolled(windows, at) {
                windows if windows.current + cost <= self.count => {
                    State::Windows(Windows { current: windows.current + cost, ..windows })
                }
                _ => self.filled(at, self.spent(at) / TOKEN + cost),
            },
            State::Log(mut times) => {
                // A log is in order, so a charge goes behind the reservations.
                let at = times.last().map_or(at, |&last| last.max(at));
                times.extend((0..cost).map(|_| at));
                State::Log(times)
            }
            State::Permits(held) => State::Permits(held + cost),
        }
    }

    /// Sliding windows from the current one on, filled in turn with `total`.
    pub fn filled(&self, at: Nanos, total: i128) -> State {
        let full = (total - 1).max(0) / self.count;
        State::Windows(Windows {
            open: at / self.period + full,
            previous: if full > 0 { self.count } else { 0 },
            current: total - full * self.count,
        })
    }

    /// Gives back the latest spending first.
    pub fn refund(&mut self, now: Nanos, cost: i128) {
        self.state = match self.state.clone() {
            State::Uncounted | State::Permits(_) => return,
            State::Bucket { .. } => return self.pay(now, cost * TOKEN),
            State::Windows(windows) => match self.rolled(windows, now) {
                windows if cost < windows.current || cost == 0 => {
                    State::Windows(Windows { current: windows.current - cost, ..windows })
                }
                Windows { open, previous, current } if open == now / self.period => {
                    let previous = (previous + current - cost).max(0);
                    State::Windows(Windows { open, previous, current: 0 })
                }
                _ => self.filled(now, (self.spent(now) / TOKEN - cost).max(0)),
            },
            State::Log(mut times) => {
                times.truncate(times.len().saturating_sub(cost as usize));
                State::Log(times)
            }
        }
    }

    /// Gives back a `cost` that was spent at `at` and left the account as `then`, but not what time
    /// has given back already.
    pub fn refund_late(&mut self, now: Nanos, cost: i128, at: Nanos, then: &Self) {
        self.state = match self.state.clone() {
            State::Uncounted | State::Permits(_) => return,
            State::Bucket { .. } => {
                let is_coarse = matches!(self.kind, Kind::WarmUp { .. });
                let rounding = self.precision() * self.lean.pick(1, -i128::from(is_coarse));
                // `then` errs as this model does, and for a refund that is the wrong way.
                let owed = then.spent(now - rounding);
                let owed = if owed > 0 { owed + 2 * self.price_error() } else { 0 };
                self.pay(now, owed.clamp(0, cost * TOKEN));
                // Part of a charge is rounded, unless that leaves whole tokens.
                let is_rounded = (1..cost * TOKEN).contains(&owed) && self.spent(now) % TOKEN != 0;
                let rounding = self.lean.pick(0, self.precision() * self.rate());
                return self.pay(now, if is_rounded { -rounding } else { 0 });
            }
            State::Windows(windows) => {
                let mut windows = self.rolled(windows, now);
                match windows.open - at / self.period {
                    // Debt has mixed the charged window with later ones.
                    _ if windows.open > now / self.period => {
                        return self.refund(now, self.lean.pick(cost, 0));
                    }
                    0 => windows.current = (windows.current - cost).max(0),
                    1 => windows.previous = (windows.previous - cost).max(0),
                    _ => {}
                }
                State::Windows(windows)
            }
            State::Log(mut times) => {
                let State::Log(logged) = &then.state else { return };
                let first = times.partition_point(|time| Some(time) < logged.last());
                let entry = times[first..].iter().take_while(|&time| Some(time) == logged.last());
                times.drain(first..first + entry.count().min(cost as usize));
                State::Log(times)
            }
        }
    }

    /// Whether some of a `cost` that was all that was spent, at `at`, would still be counted.
    pub fn still_counts(&self, at: Nanos, cost: i128, now: Nanos) -> bool {
        let mut alone = Self::new(self.setting, self.lean);
        alone.spend(at, cost);
        match alone.state {
            State::Windows(windows) => now / self.period <= windows.open + 1,
            _ => alone.spent(now) > 0,
        }
    }

    /// Takes up to `parts` off what a bucket has spent.
    pub fn pay(&mut self, now: Nanos, parts: Parts) {
        let spent = self.spent(now);
        if let State::Bucket { paid_at, .. } = &mut self.state {
            *paid_at -= parts.min(spent);
        }
    }

    pub fn release(&mut self, permits: i128) {
        if let State::Permits(held) = &mut self.state {
            *held -= permits;
        }
    }
}
