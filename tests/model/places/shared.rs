//! `SharedLimiter`, on a real server that follows the manual clock.

use std::future::poll_fn;
use std::task::Poll;

use tickgate::redis::{Redis, SharedAsk, SharedLimiter, check_all};

use super::*;
use crate::verbs::{Change, Setup, Who};

pub struct Shared {
    main: SharedLimiter,
    second: SharedLimiter,
    gives_permits: bool,
}

impl Shared {
    pub fn new(url: &str, setup: &Setup, clock: &ManualClock) -> Self {
        let redis = Redis::builder(url).prefix(&fresh_prefix()).deadline(Duration::from_secs(10));
        let redis = redis.clock(clock.clone()).build().unwrap();
        let builder =
            |nth: usize, setting| SharedLimiter::builder(&redis, NAMES[nth], algorithm(setting));
        let main = builder(0, setup.main).lockout(duration(setup.lockout)).build().unwrap();
        Self {
            main,
            second: builder(1, setup.second).build().unwrap(),
            gives_permits: setup.main.0 == Kind::Concurrency,
        }
    }

    fn tier(&self, who: Who) -> &SharedLimiter {
        self.main.tier(TIERS[who.tier]).unwrap_or(&self.main)
    }

    fn asks(&self, who: Who, cost: i128) -> [SharedAsk<'_>; 2] {
        [self.tier(who).ask(user(who.key), cost as u64), self.second.ask(0, cost.min(1) as u64)]
    }

    /// A waiter that can be polled by hand, since each poll lets Redis answer what it has asked.
    fn acquire(
        &self,
        who: Who,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Option<Permit>, Denied>> + use<> {
        let (limiter, second) = (self.tier(who).clone(), self.second.clone());
        let mut waiter =
            Box::pin(async move { limiter.acquire_within(user(who.key), cost, max_wait).await });
        poll_fn(move |context| {
            if let Poll::Ready(acquired) = waiter.as_mut().poll(context) {
                return Poll::Ready(acquired.map(|_| None));
            }
            // Replies come in order.
            block_on(second.peek("nobody"));
            waiter.as_mut().poll(context).map_ok(|_| None)
        })
    }

    fn change(&self, change: Change) {
        let main = &self.main;
        match change {
            Change::SetQuota(quota) => main.set_quota(quota),
            Change::Reconfigure(setting) => main.reconfigure(algorithm(setting)).unwrap(),
            Change::SetTier(tier, setting) => {
                main.set_tier(TIERS[tier], algorithm(setting)).unwrap()
            }
            Change::SetOverride(key, setting) => {
                main.set_override(user(key), algorithm(setting)).unwrap()
            }
            Change::RemoveOverride(key) => _ = main.remove_override(user(key)),
            Change::SetShadow(shadow) => main.set_shadow(shadow),
        }
    }

    async fn answer(&self, verb: &Verb, outstanding: &mut Outstanding) -> Option<Answer> {
        let who = verb.who().unwrap_or(Who { key: 0, tier: 0 });
        let (limiter, key, done) = (self.tier(who), user(who.key), |()| Answer::DONE);
        let answer = match *verb {
            Verb::Peek(_) => Ok(budget(limiter.peek(key).await)),
            Verb::PeekSecond => Ok(budget(self.second.peek(0).await)),
            Verb::Check(_, cost) => limiter.check_n(key, cost as u64).await.map(allowed),
            Verb::Reserve { cost, max_wait, .. } => {
                limiter.reserve(key, cost as u64, duration(max_wait)).await.map(|slot| {
                    let answer =
                        allowed(slot.allowed()).with("delay", slot.delay().as_nanos() as i128);
                    outstanding.reservations.push(Box::new(|| block_on(slot.cancel())));
                    answer
                })
            }
            Verb::Charge(_, cost) => Ok(Answer::whether(limiter.charge(key, cost as u64).await)),
            Verb::Refund(_, cost) => Ok(limiter.refund(key, cost as u64).await.map(done).unwrap()),
            Verb::Reset(_) => Ok(limiter.reset(key).await.map(done).unwrap()),
            Verb::Block(_, time) => {
                Ok(limiter.block_for(key, duration(time)).await.map(done).unwrap())
            }
            Verb::Hold(_, cost) => limiter.hold(key, cost as u64).await.map(|tab| {
                let answer = allowed(tab.allowed());
                outstanding.tabs.push(Box::new(|cost| block_on(tab.settle(cost))));
                answer
            }),
            Verb::Permit(_, cost) => limiter.try_permit(key, cost as u64).await.map(|permit| {
                let answer = allowed(permit.allowed());
                outstanding.hold(permit);
                answer
            }),
            Verb::Request(_, cost) => check_all([], self.asks(who, cost))
                .await
                .map(|pass| admitted(pass.tightest(), pass.would_deny())),
            Verb::Start(_, cost) => {
                check_all([], self.asks(who, cost).map(SharedAsk::hold)).await.map(|mut pass| {
                    let answer = admitted(pass.tightest(), pass.would_deny());
                    outstanding.held.push(Box::new(move |refund| {
                        for nth in (0..2).filter(|_| refund) {
                            block_on(pass.shared_tab(nth).unwrap().settle(0));
                        }
                    }));
                    answer
                })
            }
            Verb::Change(change) => {
                self.change(change);
                Ok(Answer::DONE)
            }
            _ => return None,
        };
        Some(answer.unwrap_or_else(refused))
    }
}

impl Place for Shared {
    fn apply(&mut self, verb: &Verb, outstanding: &mut Outstanding) -> Option<Answer> {
        match *verb {
            // Waiters for permits poll, in real time and in no order.
            Verb::Acquire { who, cost, max_wait } if !self.gives_permits => {
                Some(outstanding.wait(self.acquire(who, cost as u64, duration(max_wait))))
            }
            _ => block_on(self.answer(verb, outstanding)),
        }
    }
}
