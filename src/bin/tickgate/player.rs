//! Asking the real limiters, on a clock that follows the log.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use tickgate::ManualClock;
use tickgate::rules::{Caller, CheckError, Decision, RequestKey, Rules};

use crate::log::{Batch, Line, Part, Problem, SECOND, UnixNanos};
use crate::rules_file;
use crate::tally::{LimitTally, Tally};

pub struct Player<'a> {
    rules: Rules,
    resource: &'a str,
    spread: bool,
    clock: ManualClock,
    /// The latest time in the log so far, and what the clock reads.
    latest: UnixNanos,
    now: UnixNanos,
    pub tally: Tally,
}

/// The names and values that a `Caller` borrows.
#[derive(Default)]
struct Pairs<'a> {
    headers: Vec<(&'a str, &'a str)>,
    values: Vec<(&'a str, &'a str)>,
}

impl<'a> Player<'a> {
    pub fn new(rules: &Path, resource: &'a str, spread: bool, start: UnixNanos) -> Result<Self> {
        let clock = ManualClock::at(UNIX_EPOCH + Duration::from_nanos(start));
        let rules = rules_file::load(rules, clock.clone())?;
        let limits = rules_file::limits(&rules, resource)?.into_iter();
        let limits = limits.map(|limit| LimitTally { name: limit.name, ..LimitTally::default() });
        let tally = Tally { limits: limits.collect(), ..Tally::default() };
        Ok(Self { rules, resource, spread, clock, latest: start, now: start, tally })
    }

    pub fn play(&mut self, batch: &Batch) -> Result<()> {
        let mut pairs = Pairs::default();
        for same_time in batch.lines.chunk_by(|a, b| a.entry.time == b.entry.time) {
            let time = same_time[0].entry.time;
            if time < self.latest {
                same_time
                    .iter()
                    .for_each(|line| self.tally.skipped.add(Problem::Late, line.origin));
                continue;
            }
            self.latest = time;
            self.tally.has_fractions |= !time.is_multiple_of(SECOND);
            let is_spread = self.spread && !self.tally.has_fractions;
            let gap = if is_spread { SECOND / same_time.len() as u64 } else { 0 };
            for (nth, line) in (0..).zip(same_time) {
                self.move_clock(time + nth * gap);
                self.request(line, &caller(batch, line, &mut pairs))?;
            }
        }
        Ok(())
    }

    fn move_clock(&mut self, time: UnixNanos) {
        if time > self.now {
            self.clock.advance(Duration::from_nanos(time - self.now));
            self.now = time;
        }
    }

    fn request(&mut self, line: &Line, caller: &Caller<'_>) -> Result<()> {
        let (tally, now, mut delay) = (&mut self.tally, self.now, Duration::ZERO);
        let checked = self.rules.check_with(self.resource, caller, |decision: &Decision<'_>| {
            delay = delay.max(decision.delay());
            if let Some(limit) =
                tally.limits.iter_mut().find(|limit| limit.name == decision.limit())
            {
                limit.is_shadow |= decision.is_shadow();
                limit.keyless += u64::from(matches!(decision.key(), RequestKey::Missing(_)));
                limit.refused_keyless += u64::from(matches!(decision.key(), RequestKey::Unknown));
                limit.add(now, decision.key(), decision.is_refused());
            }
        });
        match checked {
            Ok(pass) => {
                tally.timeline.add(now, false);
                tally.held += u64::from(!delay.is_zero());
                tally.longest_hold = tally.longest_hold.max(delay);
                if let Some(status) = line.entry.status {
                    pass.finish(status);
                }
            }
            Err(CheckError::Denied(_)) => tally.timeline.add(now, true),
            Err(CheckError::NoAddress) => tally.skipped.add(Problem::NoAddress, line.origin),
            Err(CheckError::NoRoute) => tally.skipped.add(Problem::NoRoute, line.origin),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

fn caller<'a, 'b>(batch: &'b Batch, line: &Line, pairs: &'a mut Pairs<'b>) -> Caller<'a> {
    pairs.headers.clear();
    pairs.values.clear();
    let (mut method, mut uri, mut tier) = (None, None, None);
    for (part, name, value) in batch.parts(line) {
        match part {
            Part::Method => method = Some(value),
            Part::Uri => uri = Some(value),
            Part::Tier => tier = Some(value),
            Part::Header => pairs.headers.push((name, value)),
            Part::Value => pairs.values.push((name, value)),
        }
    }
    let caller = Caller::new().cost(line.entry.cost).headers(&pairs.headers).values(&pairs.values);
    let caller = line.entry.address.map_or(caller, |address| caller.address(address));
    let caller = method.map_or(caller, |method| caller.method(method));
    let caller = uri.map_or(caller, |uri| caller.uri(uri));
    tier.map_or(caller, |tier| caller.tier(tier))
}
