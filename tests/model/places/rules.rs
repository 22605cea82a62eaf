//! The rules file: every change is a reload, and requests go through its calls and its layer.

use std::collections::BTreeMap;

use tempfile::TempDir;
use tickgate::rules::{Caller, CheckError, Pass, Rules};
use tickgate::tower::RateLimitLayer;

use super::http::{prepared, send};
use super::*;
use crate::verbs::{Change, Config, KEYS, Nanos, SECOND, Setup, Store, Who};

pub struct RulesFile {
    rules: Rules,
    layer: RateLimitLayer,
    /// The fields above the first table.
    head: String,
    setup: Setup,
    config: Config,
    directory: Option<TempDir>,
}

impl RulesFile {
    pub fn local(setup: &Setup, clock: &ManualClock) -> Self {
        let directory = setup.has_state_file.then(|| TempDir::new().unwrap());
        let head = directory
            .iter()
            .map(|it| format!("state_file = '{}'\n", it.path().join("state").display()));
        let new = Self::new(head.collect(), setup, Config::new(setup.main), clock);
        Self { directory, ..new }
    }

    #[cfg(feature = "redis")]
    pub fn shared(url: &str, setup: &Setup, clock: &ManualClock) -> Self {
        let prefix = fresh_prefix();
        Self::new(
            format!("redis = '{url}'\nredis_prefix = '{prefix}'\nredis_deadline = '10s'\n"),
            setup,
            Config::new(setup.main),
            clock,
        )
    }

    fn new(head: String, setup: &Setup, config: Config, clock: &ManualClock) -> Self {
        let rules =
            Rules::builder().clock(clock.clone()).parse(&file(&head, setup, &config)).unwrap();
        let layer = prepared(rules.layer("both").unwrap());
        Self { rules, layer, head, setup: *setup, config, directory: None }
    }

    /// The verbs of `Rules::limit`.
    async fn by_name(&self, verb: &Verb, outstanding: &mut Outstanding) -> Option<Answer> {
        let who = verb.who()?;
        let (limit, user) =
            (self.rules.limit(NAMES[0]).unwrap().tier(TIERS[who.tier]), user(who.key));
        let (key, done) = (user.as_str(), |()| Answer::DONE);
        let answer = match *verb {
            Verb::Peek(_) => limit.peek(key).await.map(budget),
            // It answers with a pass, so on a concurrency limit it is `Verb::Permit`.
            Verb::Check(_, cost) if self.setup.main.0 != Kind::Concurrency => limit
                .check_n(key, cost as u64)
                .await
                .map(|pass| admitted(pass.tightest(), pass.would_deny())),
            Verb::Reserve { cost, max_wait, .. } => {
                limit.reserve(key, cost as u64, duration(max_wait)).await.map(|slot| {
                    let answer =
                        allowed(slot.allowed()).with("delay", slot.delay().as_nanos() as i128);
                    outstanding.reservations.push(Box::new(|| block_on(slot.cancel())));
                    answer
                })
            }
            // It is an error for a shared limit, and for permits.
            Verb::Lease(_, batch)
                if self.setup.store == Store::Memory && self.setup.main.0 != Kind::Concurrency =>
            {
                limit.lease(key, batch as u64).map(|lease| outstanding.leases.push(lease)).map(done)
            }
            Verb::Hold(_, cost) if !self.config.shadow => {
                limit.hold(key, cost as u64).await.map(|tab| {
                    outstanding.tabs.push(Box::new(move |cost| tab.settle(cost)));
                    Answer::DONE
                })
            }
            Verb::Charge(_, cost) => limit.charge(key, cost as u64).await.map(Answer::whether),
            Verb::Refund(_, cost) => limit.refund(key, cost as u64).await.map(done),
            Verb::Reset(_) => limit.reset(key).await.map(done),
            Verb::Block(_, time) => limit.block_for(key, duration(time)).await.map(Answer::whether),
            _ => return None,
        };
        Some(answer.unwrap_or_else(refusal))
    }

    fn check(&self, resource: &str, who: Who, cost: i128) -> (Answer, Option<Pass>) {
        let user = user(who.key);
        let headers = [("x-user", user.as_str())];
        let caller = Caller::new().headers(&headers).tier(TIERS[who.tier]).cost(cost as u64);
        let checked = match self.setup.store {
            Store::Memory => self.rules.check(resource, &caller),
            Store::Redis => block_on(self.rules.acquire(resource, &caller)),
        };
        match checked {
            Ok(pass) => (admitted(pass.tightest(), pass.would_deny()), Some(pass)),
            Err(error) => (refusal(error), None),
        }
    }
}

impl Place for RulesFile {
    fn apply(&mut self, verb: &Verb, outstanding: &mut Outstanding) -> Option<Answer> {
        Some(match *verb {
            Verb::PeekSecond => self.check("second", Who { key: 0, tier: 0 }, 0).0,
            // A request takes one permit whatever its cost.
            Verb::Permit(_, 2..) if self.setup.main.0 == Kind::Concurrency => return None,
            Verb::Permit(who, cost) => {
                let (answer, pass) = self.check("main", who, cost);
                pass.into_iter().for_each(|pass| outstanding.hold(pass));
                answer
            }
            Verb::Request(who, cost) => self.check("both", who, cost).0,
            Verb::Start(who, cost) => send(&self.layer, who, cost, Some(outstanding)),
            Verb::Restart { down, quota } => {
                let directory = Some(self.directory.take()?);
                self.rules.save().unwrap();
                *outstanding = Outstanding::at(outstanding.now + down);
                let config =
                    self.config.changed(Change::SetQuota(quota.unwrap_or(self.config.base.1)));
                let (head, setup, clock) = (self.head.clone(), self.setup, &outstanding.clock);
                // The old rules must let go of the file first.
                *self = Self::new(String::new(), &setup, config.clone(), clock);
                *self = Self { directory, ..Self::new(head, &setup, config, clock) };
                Answer::DONE
            }
            Verb::Reload(ref changes) => {
                self.config = self.config.reloaded(changes);
                self.rules.reload(&file(&self.head, &self.setup, &self.config)).unwrap();
                Answer::DONE
            }
            _ => return block_on(self.by_name(verb, outstanding)),
        })
    }
}

fn refusal(error: CheckError) -> Answer {
    let CheckError::Denied(denied) = error else { panic!("{error}") };
    refused(denied)
}

fn file(head: &str, setup: &Setup, config: &Config) -> String {
    let table = |field, settings: &BTreeMap<usize, Setting>, name: fn(usize) -> String| {
        let line = |(&nth, &setting)| format!("{field}.{} = {}\n", name(nth), amount(setting));
        settings.iter().map(line).collect::<String>()
    };
    let mut main = limit(config.base)
        + &table("tiers", &config.tiers, |tier| TIERS[tier].into())
        + &table("overrides", &config.overrides, user);
    if let Some(level) = setup.starting_level {
        main += &format!("starting_at = {level}\n");
    }
    if setup.lockout > 0 {
        main += &format!("lockout = {}\n", time(setup.lockout));
    }
    if setup.is_small {
        main += &format!("max_keys = {}\n", KEYS + 1);
    }
    let shared = setup.store == Store::Redis;
    let counts_requests =
        if setup.second.0 == Kind::Concurrency { "" } else { "ignore_cost = true" };
    format!(
        "{head}[limits.main]\nshared = {shared}\nkey = 'header:x-user'\nshadow = {}\n{main}\n\
         [limits.second]\nshared = {shared}\n{}{counts_requests}\n\
         [resources]\nmain = ['main']\nsecond = ['second']\nboth = ['main', 'second']",
        config.shadow,
        limit(setup.second),
    )
}

fn limit(setting: Setting) -> String {
    let algorithm = match setting.0 {
        Kind::Concurrency => return format!("concurrency = {}\n", amount(setting)),
        Kind::Gcra => "'token_bucket'".into(),
        Kind::Stepped => "'token_bucket'\nstepped = true".into(),
        Kind::Leaky { at_once } => format!("'leaky_bucket'\nat_once = {at_once}\nmax_wait = '0s'"),
        Kind::WarmUp { over } => format!("'warm_up'\nwarm_up = {}", time(over)),
        Kind::FixedWindow => "'fixed_window'".into(),
        Kind::Zoned(zone) => format!("'fixed_window'\ntime_zone = '{}'", zone.name()),
        Kind::SlidingWindow => "'sliding_window'".into(),
        Kind::SlidingLog => "'sliding_log'".into(),
    };
    format!("quota = {}\nalgorithm = {algorithm}\n", amount(setting))
}

fn time(span: Nanos) -> String {
    format!("'{}s {}ns'", span / SECOND, span % SECOND)
}

fn amount(Setting(kind, quota): Setting) -> String {
    match kind {
        Kind::Concurrency if quota != Quota::unlimited() => quota.burst().to_string(),
        _ => format!("'{quota}'"),
    }
}
