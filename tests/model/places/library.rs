//! `Limiter` and `KeyedLimiter`, called directly and through `check_all`.

use std::net::{IpAddr, Ipv6Addr};

use tickgate::{Algorithm, AsKey, KeyedLimiter, Limiter, ManualClock, TokenBucket, check_all};

use super::*;
use crate::verbs::{Change, FLOOD, KEYS, Setup, Who};

#[derive(Clone)]
pub struct Library {
    pub main: Main,
    pub second: Limiter,
    setup: Setup,
}

#[derive(Clone)]
pub enum Main {
    Direct(Limiter),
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
            Main::Direct($limiter) => $direct,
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

fn keyed<K: AsKey<K>>(setup: &Setup, clock: &ManualClock) -> KeyedLimiter<K> {
    let builder = KeyedLimiter::builder(first_algorithm(setup)).max_keys(max_keys(setup));
    builder.name(NAMES[0]).lockout(duration(setup.lockout)).clock(clock.clone()).build()
}

impl Library {
    pub fn direct(setup: &Setup, clock: &ManualClock) -> Self {
        let builder = Limiter::builder(first_algorithm(setup))
            .name(NAMES[0])
            .lockout(duration(setup.lockout));
        Self::new(Main::Direct(builder.clock(clock.clone()).build()), setup, clock)
    }

    pub fn by_integer(setup: &Setup, clock: &ManualClock) -> Self {
        Self::new(Main::ByInteger(keyed(setup, clock)), setup, clock)
    }

    pub fn by_address(setup: &Setup, clock: &ManualClock) -> Self {
        Self::new(Main::ByAddress(keyed(setup, clock)), setup, clock)
    }

    pub fn by_text(setup: &Setup, clock: &ManualClock) -> Self {
        Self::new(Main::ByText(keyed(setup, clock)), setup, clock)
    }

    fn new(main: Main, setup: &Setup, clock: &ManualClock) -> Self {
        let second = Limiter::builder(algorithm(setup.second)).name(NAMES[1]).clock(clock.clone());
        Self { main, second: second.build(), setup: *setup }
    }

    fn asks(&self, who: Who, cost: i128) -> [Ask<'_>; 2] {
        [call!(self, who, ask(cost as u64)), self.second.ask(cost.min(1) as u64)]
    }

    fn change(&self, change: Change) -> Option<()> {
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
        if matches!(self.main, Main::Direct(_)) && verb.who().is_some_and(|who| who.key > 0) {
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
            Verb::Flood { stay } => return self.flood(stay),
            _ => return None,
        };
        Some(answer.unwrap_or_else(refused))
    }
}
