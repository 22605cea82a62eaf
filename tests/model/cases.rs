//! A setup and a sequence of verbs, from a seed.

use std::time::UNIX_EPOCH;

use fastrand::Rng;
use tickgate::Quota;

use crate::verbs::*;

const MILLISECOND: Nanos = SECOND / 1_000;
const PERIODS: [Nanos; 6] = [MILLISECOND, SECOND / 4, SECOND, 60 * SECOND, HOUR, DAY];
const CALENDAR_PERIODS: [Nanos; 9] =
    [DAY, DAY, DAY, 2 * DAY, 7 * DAY, 14 * DAY, MONTH, 3 * MONTH, YEAR];
const ZONES: [Zone; 5] = [Zone::NewYork, Zone::Havana, Zone::Berlin, Zone::Sydney, Zone::Kathmandu];
/// Two days before each change of clocks in `ZONES`, a new year, a leap day, and one that is left out.
const EVES: [&str; 9] = [
    "2027-03-12",
    "2027-03-26",
    "2027-04-01",
    "2027-09-30",
    "2027-10-29",
    "2027-11-05",
    "2027-12-30",
    "2028-02-27",
    "2100-02-27",
];
/// The arms of `Dice::verb` and `Dice::change`, each as often as it should come up.
const VERBS: &str = "advance advance advance approach approach peek peek check check check reserve \
    reserve cancel cancel charge refund reset permit request request start start finish finish acquire \
    acquire abandon block hold settle lease spend spend return volley top restart flood reload reload reload quota quota reconfigure tier tier override remove shadow";
const THEMES: [&str; 9] = [
    "lease spend spend advance return spend",
    "hold hold advance settle",
    "",
    "",
    "start start advance finish",
    "check advance quota reload",
    "check tier override remove",
    "acquire acquire advance refund",
    "reserve reserve cancel shadow",
];
const CHANGES: [&str; 6] = ["quota", "reconfigure", "tier", "override", "remove", "shadow"];

pub fn case(seed: u64, store: Store) -> (Setup, Vec<Verb>) {
    let mut rng = Rng::with_seed(seed);
    let (period, scale) = (rng.choice(PERIODS).unwrap(), rng.choice([1, 1, 1, 100]).unwrap());
    let has_calendar = rng.u8(..5) == 0 && cfg!(feature = "calendar");
    let calendar = has_calendar.then(|| {
        let zoned = Kind::Zoned(rng.choice(ZONES).unwrap());
        (
            rng.choice([Kind::FixedWindow, zoned, zoned]).unwrap(),
            rng.choice(CALENDAR_PERIODS).unwrap(),
        )
    });
    let (period, kind) = (if has_calendar { DAY } else { period }, Kind::Gcra);
    let mut dice =
        Dice { rng, store, period, calendar, scale, kind, has_tiers: false, quotas: Vec::new() };
    dice.kind = dice.any_kind();
    // Each case leaves some verbs out and stresses others, so that they meet more often.
    let stressed = dice.pick(THEMES).split_whitespace().cycle().take(24);
    let some = VERBS.split_whitespace().filter(|&arm| arm == "advance" || dice.rng.u8(..3) > 0);
    let mut arms: Vec<_> = some.chain(stressed).collect();

    let main = Setting::new(dice.kind, dice.rate(dice.kind));
    let second = dice.any_kind();
    // A table finds its lightest key only within a tier, and a starting level is for one quota.
    dice.has_tiers = !dice.one_in(3);
    let can_have_level = store == Store::Memory && matches!(main.0, Kind::Gcra | Kind::Stepped);
    let has_level = can_have_level && !dice.has_tiers && dice.one_in(3);
    arms.retain(|arm| {
        !has_level || !["reconfigure", "tier", "override", "reload", "flood", "top"].contains(arm)
    });
    let setup = Setup {
        store,
        has_state_file: arms.contains(&"restart") && !has_level && dice.one_in(2),
        main,
        second: match dice.one_in(3) {
            true => Setting(Kind::Gcra, Quota::per_second(1_000)),
            false => Setting::new(second, dice.rate(second)),
        },
        built_at: dice.date(),
        lockout: if main.0 != Kind::Concurrency && dice.one_in(6) {
            dice.span().min(DAY)
        } else {
            0
        },
        starting_level: has_level.then(|| dice.rng.i128(0..=main.1.burst().into())),
        is_small: !dice.has_tiers && !has_level && store == Store::Memory,
    };
    let verbs = (0..dice.rng.usize(10..60)).map(|_| {
        let arm = arms[dice.rng.usize(..arms.len())];
        dice.verb(arm)
    });
    (setup, verbs.collect())
}

/// Most of a case's quotas have its period and its kind, and counts near its scale.
struct Dice {
    rng: Rng,
    store: Store,
    period: Nanos,
    /// The kind and the period of most fixed windows, if the case is about the calendar.
    calendar: Option<(Kind, Nanos)>,
    scale: i128,
    kind: Kind,
    has_tiers: bool,
    /// The quotas so far, which a case often comes back to.
    quotas: Vec<Quota>,
}

impl Dice {
    fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.rng.choice(choices).unwrap()
    }

    fn one_in(&mut self, odds: u8) -> bool {
        self.rng.u8(..odds) == 0
    }

    fn verb(&mut self, arm: &str) -> Verb {
        let who =
            Who { key: self.pick([0, 0, 0, 0, 0, 1, 2]), tier: self.pick([0, 0, 0, 1, 1, 2]) };
        let (cost, nth) = (self.cost(), self.pick([0, 0, 0, 1, 2]));
        let gives_permits = self.kind == Kind::Concurrency;
        // In a layer, a request takes one permit whatever its cost.
        let request_cost = if gives_permits { cost.min(1) } else { cost };
        let max_wait = if self.one_in(2) || gives_permits { FOREVER } else { self.span() };
        match arm {
            "advance" => Verb::Advance(self.span()),
            "approach" => Verb::Approach { who, cost, stop_short: self.one_in(2) },
            "peek" => Verb::Peek(who),
            "check" => Verb::Check(who, cost),
            "reserve" => Verb::Reserve { who, cost, max_wait },
            "cancel" => Verb::Cancel(nth),
            "charge" => Verb::Charge(who, cost * self.pick([1, 1, 4])),
            "refund" => Verb::Refund(who, cost),
            "reset" => Verb::Reset(who),
            "block" => Verb::Block(who, self.span().min(DAY)),
            "hold" => Verb::Hold(who, cost),
            "settle" => Verb::Settle { nth, cost },
            "lease" => Verb::Lease(who, cost * self.pick([1, 3])),
            "spend" => Verb::Spend { nth, cost: self.pick([1, cost]) },
            "return" => Verb::Return(nth),
            "volley" => Verb::Volley(who, self.rng.usize(2..60)),
            "top" => Verb::Top,
            "restart" => {
                let quota = self.one_in(3).then(|| self.rate(self.kind));
                Verb::Restart {
                    down: if self.one_in(3) { 0 } else { self.span().min(YEAR) },
                    quota,
                }
            }
            "permit" => Verb::Permit(who, cost),
            "request" => Verb::Request(who, request_cost),
            "start" => Verb::Start(who, request_cost),
            "finish" => Verb::Finish { nth, refund: !self.one_in(4) },
            "acquire" => Verb::Acquire { who, cost: cost.max(1), max_wait },
            "abandon" => Verb::Abandon(nth),
            "flood" => Verb::Flood { stay: self.one_in(2) },
            "reload" => {
                let arms = [(); 3].map(|()| self.pick(CHANGES));
                let count = self.pick([1, 1, 2, 3]);
                Verb::Reload(arms[..count].iter().map(|&arm| self.change(arm)).collect())
            }
            _ => Verb::Change(self.change(arm)),
        }
    }

    fn change(&mut self, arm: &str) -> Change {
        let is_fixed = self.kind == Kind::Concurrency || self.one_in(2);
        let kind = if is_fixed { self.kind } else { self.rate_kind() };
        let (key, quota) = (self.pick([0, 0, 1]), self.rate(kind));
        let quota = match self.rng.u8(..12) {
            0 => Quota::per_second(0),
            1 if kind != Kind::Concurrency || arm == "override" => Quota::unlimited(),
            _ => quota,
        };
        let setting = Setting::new(kind, quota);
        match arm {
            "quota" => Change::SetQuota(quota),
            "tier" if self.has_tiers => Change::SetTier(self.pick([1, 1, 2]), setting),
            "override" => Change::SetOverride(key, setting),
            "remove" => Change::RemoveOverride(key),
            "shadow" => Change::SetShadow(self.one_in(2)),
            _ => Change::Reconfigure(setting),
        }
    }

    fn any_kind(&mut self) -> Kind {
        if self.one_in(9) { Kind::Concurrency } else { self.rate_kind() }
    }

    fn rate_kind(&mut self) -> Kind {
        if let Some((usual, _)) = self.calendar
            && !self.one_in(4)
        {
            let other = Kind::Zoned(self.pick(ZONES));
            return self.pick([usual, usual, usual, other, Kind::FixedWindow]);
        }
        let leaky = Kind::Leaky { at_once: self.pick([1, 1, 3]) };
        // Redis has no warm-up, and the library's is too coarse for a millisecond.
        let has_warm_up = self.store == Store::Memory && self.period > MILLISECOND;
        let over = self.pick([1, 4]) * self.period;
        let warm_up = if has_warm_up { Kind::WarmUp { over } } else { Kind::Gcra };
        let (fixed, sliding, log) = (Kind::FixedWindow, Kind::SlidingWindow, Kind::SlidingLog);
        self.pick([Kind::Gcra, Kind::Gcra, Kind::Stepped, leaky, warm_up, fixed, sliding, log])
    }

    /// A bucket keeps time to an eighth of a nanosecond, so no token here is due that close to a tick.
    fn rate(&mut self, kind: Kind) -> Quota {
        let count = self.pick([1, 2, 3, 5, 7, 10, 16, 20]) * self.scale;
        if kind == Kind::Concurrency {
            return Quota::per_second(count as u32);
        }
        if let Some(&earlier) = self.rng.choice(&self.quotas)
            && Setting(kind, earlier).is_valid()
            && self.one_in(3)
        {
            return earlier;
        }
        let period = match (self.calendar.filter(|_| kind.is_fixed_window()), self.one_in(4)) {
            (Some((_, usual)), false) => usual,
            (Some(_), true) => self.pick(CALENDAR_PERIODS),
            (None, false) => self.period,
            (None, true) => PERIODS[self.rng.usize(1..PERIODS.len())],
        };
        let burst = if self.one_in(3) { self.rng.i128(1..15 * self.scale) } else { count };
        let quota = Quota::new(count as u64, duration(period)).unwrap().with_burst(burst as u32);
        self.quotas.push(quota);
        quota
    }

    fn cost(&mut self) -> i128 {
        match self.pick([0, 1, 1, 1, 1, 2, 2, 3, 3, 5, 7, 10]) * self.scale {
            cost @ 1.. if self.one_in(4) => self.rng.i128(1..=cost),
            cost => cost,
        }
    }

    fn date(&mut self) -> Nanos {
        if self.calendar.is_none() {
            return self.pick([0, 20_000 * DAY, 20_000 * DAY + self.period * 3 / 10]);
        }
        let eve = humantime::parse_rfc3339(&format!("{}T00:00:00Z", self.pick(EVES))).unwrap();
        eve.duration_since(UNIX_EPOCH).unwrap().as_nanos() as Nanos + self.rng.i128(0..48) * HOUR
    }

    fn span(&mut self) -> Nanos {
        let period = self.calendar.map_or(self.period, |(_, period)| period);
        let span = period * self.pick([1, 1, 2, 2, 4, 5, 8, 10, 20, 30, 50]) / 20;
        match self.rng.u8(..40) {
            0 => self.pick([30 * DAY, 5 * YEAR, 13 * YEAR, 19 * YEAR]),
            1..12 => self.rng.i128(0..span / self.store.tick()) * self.store.tick(),
            _ => span,
        }
    }
}
