//! `Limiter` and `KeyedLimiter`, called directly and through `check_all`.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use tempfile::TempDir;
use tickgate::{Algorithm, AsKey, KeyedLimiter, Limiter, ManualClock, TokenBucket, check_all};

use super::*;
use crate::verbs::{Change, Config, EACH_KEY, FLOOD, KEYS, Nanos, SECOND, Setup, Who};

#[derive(Clone)]
pub struct Library {
    pub main: Main,
    pub second: Limiter,
    setup: Setup,
    config: Config,
    build: Build,
    directory: Option<Arc<TempDir>>,
}

type Build = fn(&Setup, Process<'_>) -> Main;

/// What differs between one start of a program and the next.
#[derive(Clone, Copy)]
pub struct Process<'a> {
    clock: &'a ManualClock,
    directory: Option<&'a TempDir>,
}

#[derive(Clone)]
pub enum Main {
    Direct(Limiter),
    Striped(Limiter),
    ByInteger(KeyedLimiter<u64>),
    ByAddress(KeyedLimiter<IpAddr>),
    ByText(KeyedLimiter<String>),
}

/// Evaluates `$keyed` with the limiter and a function that makes its keys, or else `$direct`.
macro_rules! either {
    ($library:expr, |$limiter:ident, $key:pat_param| $keyed:expr, $direct:expr) => {
        match &$library.main {
            Main::ByInteger($limiter) => {
                let $key = |key: usize| key as u64;
                $keyed
            }
            Main::ByAddress($limiter) => {
                let $key = address;
                $keyed
            }
            Main::ByText($limiter) => {
                let $key = user;
                $keyed
            }
            #[allow(unused_variables, reason = "a direct limiter lacks some verbs")]
            Main::Direct($limiter) | Main::Striped($limiter) => $direct,
        }
    };
}

/// Calls a method that takes the key first, if there are keys.
macro_rules! call {
    ($library:expr, $who:expr, $method:ident($($argument:expr),*) $($then:tt)*) => {
        either!(
            $library,
            |limiter, key| {
                let tier = limiter.tier(TIERS[$who.tier]).unwrap_or(limiter);
                tier.$method(key($who.key), $($argument),*)$($then)*
            },
            limiter.$method($($argument),*)$($then)*
        )
    };
}

fn address(key: usize) -> IpAddr {
    match key % 2 {
        0 => IpAddr::from([192, 0, 2, key as u8]),
        _ => Ipv6Addr::new(0x2001, 0xdb8, 0, key as u16, 0, 0, 0, 0).into(),
    }
}

fn first_algorithm(setup: &Setup) -> Algorithm {
    let Some(level) = setup.starting_level else { return algorithm(setup.main) };
    let bucket = TokenBucket::new(setup.main.1).starting_at(level as u64);
    if setup.main.0 == Kind::Stepped { bucket.stepped() } else { bucket }.into()
}

fn max_keys(setup: &Setup) -> usize {
    if setup.is_small { KEYS + 1 } else { 1_000 }
}

/// Gives a builder the settings of the nth limit.
fn finish<L>(builder: Builder<L>, nth: usize, setup: &Setup, process: Process<'_>) -> L {
    let lockout = duration(if nth == 0 { setup.lockout } else { 0 });
    let builder = builder.name(NAMES[nth]).lockout(lockout).clock(process.clock.clone());
    match process.directory {
        Some(directory) => builder.state_file(directory.path().join(NAMES[nth])).build(),
        None => builder.build(),
    }
}

fn keyed<K: AsKey<K>>(setup: &Setup, process: Process<'_>) -> KeyedLimiter<K> {
    let builder = KeyedLimiter::builder(first_algorithm(setup)).max_keys(max_keys(setup));
    finish(builder.remember_keys(setup.is_small), 0, setup, process)
}

impl Main {
    pub fn direct(setup: &Setup, process: Process<'_>) -> Self {
        Self::Direct(finish(Limiter::builder(first_algorithm(setup)), 0, setup, process))
    }

    pub fn striped(setup: &Setup, process: Process<'_>) -> Self {
        Self::Striped(finish(
            Limiter::builder(first_algorithm(setup)).striped(true),
            0,
            setup,
            process,
        ))
    }

    pub fn by_integer(setup: &Setup, process: Process<'_>) -> Self {
        Self::ByInteger(keyed(setup, process))
    }

    pub fn by_address(setup: &Setup, process: Process<'_>) -> Self {
        Self::ByAddress(keyed(setup, process))
    }

    pub fn by_text(setup: &Setup, process: Process<'_>) -> Self {
        Self::ByText(keyed(setup, process))
    }
}

impl Library {
    pub fn new(build: Build, setup: &Setup, clock: &ManualClock) -> Self {
        let directory = setup.has_state_file.then(|| Arc::new(TempDir::new().unwrap()));
        Self::start(build, setup, clock, directory)
    }

    fn start(
        build: Build,
        setup: &Setup,
        clock: &ManualClock,
        directory: Option<Arc<TempDir>>,
    ) -> Self {
        let process = Process { clock, directory: directory.as_deref() };
        let second = finish(Limiter::builder(algorithm(setup.second)), 1, setup, process);
        let (main, config) = (build(setup, process), Config::new(setup.main));
        Self { main, second, setup: *setup, config, build, directory }
    }

    fn restart(
        &mut self,
        down: Nanos,
        quota: Option<Quota>,
        outstanding: &mut Outstanding,
    ) -> Option<()> {
        let directory = self.directory.take()?;
        either!(self, |it, _| it.save(), it.save()).and(self.second.save()).unwrap();
        *outstanding = Outstanding::at(outstanding.now + down);
        let config = self.config.changed(Change::SetQuota(quota.unwrap_or(self.config.base.1)));
        let setup = Setup { main: config.base, ..self.setup };
        // The old limiters must let go of their files first.
        *self = Self::start(self.build, &setup, &outstanding.clock, None);
        *self = Self::start(self.build, &setup, &outstanding.clock, Some(directory));
        let tiers = config.tiers.into_iter().map(|(tier, it)| Change::SetTier(tier, it));
        let overrides = config.overrides.into_iter().map(|(key, it)| Change::SetOverride(key, it));
        tiers
            .chain(overrides)
            .chain([Change::SetShadow(config.shadow)])
            .try_for_each(|it| self.change(it))
    }

    fn top(&self) -> Option<Answer> {
        // Only small tables remember their keys, and a state file holds none.
        if matches!(self.main, Main::ByText(_))
            && (!self.setup.is_small || self.setup.has_state_file)
        {
            return None;
        }
        let (top, names): (Vec<_>, Vec<_>) = either!(
            self,
            |it, key| (
                it.top(KEYS).iter().map(|it| (it.to_string(), it.budget().remaining())).collect(),
                (0..KEYS).map(|nth| key(nth).to_string()).collect()
            ),
            return None
        );
        let remaining = |name| top.iter().find(|it| it.0 == name).map_or(-1, |it| it.1.into());
        let first = names.iter().position(|name| top.first().is_some_and(|it| it.0 == *name));
        let figures = EACH_KEY.into_iter().zip(names.into_iter().map(remaining)).collect();
        Some(Answer { figures, ..Answer::DONE }.with("first", first.map_or(-1, |nth| nth as i128)))
    }

    fn asks(&self, who: Who, cost: i128) -> [Ask<'_>; 2] {
        [call!(self, who, ask(cost as u64)), self.second.ask(cost.min(1) as u64)]
    }

    fn change(&mut self, change: Change) -> Option<()> {
        match change {
            Change::SetQuota(quota) => {
                either!(self, |it, _| it.set_quota(quota), it.set_quota(quota))
            }
            Change::SetShadow(on) => either!(self, |it, _| it.set_shadow(on), it.set_shadow(on)),
            Change::Reconfigure(setting) => {
                let new = algorithm(setting);
                either!(self, |it, _| it.reconfigure(new), it.reconfigure(new)).unwrap();
            }
            Change::SetTier(tier, setting) => {
                either!(self, |it, _| it.set_tier(TIERS[tier], algorithm(setting)), return None)
                    .unwrap();
            }
            Change::SetOverride(nth, setting) => {
                either!(self, |it, key| it.set_override(key(nth), algorithm(setting)), return None)
                    .unwrap();
            }
            Change::RemoveOverride(nth) => {
                either!(self, |it, key| it.remove_override(key(nth)), return None);
            }
        }
        self.config = self.config.changed(change);
        Some(())
    }

    fn flood(&self, stay: bool) -> Option<Answer> {
        let len = || Some(either!(self, |it, _| it.len(), return None));
        let newcomers = (KEYS..KEYS + FLOOD).map(|key| Who { key, tier: 0 });
        let (mut admitted, mut most) = (0, len()?);
        for who in newcomers.clone() {
            admitted += i128::from(call!(self, who, try_permit(1)).is_ok());
            most = most.max(len()?);
            if !stay {
                call!(self, who, reset());
            }
        }
        newcomers.for_each(|who| call!(self, who, reset()));
        let over = most.saturating_sub(max_keys(&self.setup));
        Some(Answer::DONE.with("admitted", admitted).with("over_max_keys", over as i128))
    }
}

impl Place for Library {
    fn apply(&mut self, verb: &Verb, outstanding: &mut Outstanding) -> Option<Answer> {
        if matches!(self.main, Main::Direct(_) | Main::Striped(_))
            && verb.who().is_some_and(|who| who.key > 0)
        {
            return None;
        }
        let answer = match *verb {
            Verb::Peek(who) => Ok(budget(call!(self, who, peek()))),
            Verb::PeekSecond => Ok(budget(self.second.peek())),
            Verb::Check(who, cost) => call!(self, who, check_n(cost as u64)).map(allowed),
            Verb::Reserve { who, cost, max_wait } => {
                call!(self, who, reserve(cost as u64, duration(max_wait))).map(|slot| {
                    let answer =
                        allowed(slot.allowed()).with("delay", slot.delay().as_nanos() as i128);
                    outstanding.reservations.push(Box::new(|| slot.cancel()));
                    answer
                })
            }
            Verb::Charge(who, cost) => Ok(Answer::whether(call!(self, who, charge(cost as u64)))),
            Verb::Refund(who, cost) => {
                call!(self, who, refund(cost as u64));
                Ok(Answer::DONE)
            }
            Verb::Reset(who) => {
                call!(self, who, reset());
                Ok(Answer::DONE)
            }
            Verb::Block(who, time) => {
                Ok(Answer::whether(call!(self, who, block_for(duration(time)))))
            }
            Verb::Hold(who, cost) => call!(self, who, hold(cost as u64)).map(|tab| {
                let answer = allowed(tab.allowed());
                outstanding.tabs.push(Box::new(|cost| tab.settle(cost)));
                answer
            }),
            Verb::Lease(who, batch) => {
                outstanding.leases.push(call!(self, who, lease(batch as u64)));
                Ok(Answer::DONE)
            }
            Verb::Permit(who, cost) => call!(self, who, try_permit(cost as u64)).map(|permit| {
                let answer = allowed(permit.allowed());
                outstanding.hold(permit);
                answer
            }),
            Verb::Request(who, cost) => check_all(self.asks(who, cost))
                .map(|pass| admitted(pass.tightest(), pass.would_deny())),
            Verb::Start(who, cost) => {
                check_all(self.asks(who, cost).map(Ask::hold)).map(|mut pass| {
                    let answer = admitted(pass.tightest(), pass.would_deny());
                    outstanding.held.push(Box::new(move |refund| {
                        (0..2).filter(|_| refund).for_each(|nth| pass.tab(nth).unwrap().settle(0));
                    }));
                    answer
                })
            }
            Verb::Acquire { who, cost, max_wait } => {
                let (this, cost, max_wait) = (self.clone(), cost as u64, duration(max_wait));
                Ok(outstanding.wait(async move {
                    match this.setup.main.0 {
                        Kind::Concurrency => {
                            call!(this, who, acquire_permit(cost, max_wait).await).map(Some)
                        }
                        _ => call!(this, who, acquire_within(cost, max_wait).await).map(|_| None),
                    }
                }))
            }
            Verb::Change(change) => return self.change(change).map(|()| Answer::DONE),
            Verb::Restart { down, quota } => {
                return self.restart(down, quota, outstanding).map(|()| Answer::DONE);
            }
            Verb::Volley(who, count) => {
                let passes =
                    |_: &usize| call!(self, who, check()).is_ok_and(|it| it.would_deny().is_none());
                Ok(Answer::DONE.with("admitted", (0..count).filter(passes).count() as i128))
            }
            Verb::Top => return self.top(),
            Verb::Flood { stay } => return self.flood(stay),
            _ => return None,
        };
        Some(answer.unwrap_or_else(refused))
    }

    fn lag(&self) -> Nanos {
        if matches!(self.main, Main::Striped(_)) { SECOND / 10_000 } else { 0 }
    }
}
