//! What holds of an adaptive limit whatever its controller decides: the limit keeps to its bounds,
//! and permits are admitted exactly up to the limit that `peek` reports.

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use tickgate::{Concurrency, KeyedLimiter, Limiter, ManualClock, Quota, Reason, check_all};

use crate::run::seeds;

/// Ends a piece of work, and is told whether that failed.
type Work = Box<dyn FnOnce(bool)>;

struct Case {
    rng: Rng,
    clock: ManualClock,
    limiter: Limiter,
    /// The `min` that the limit was given, if it adapts. A lower `max` cuts it only while that lasts.
    min: Option<u32>,
    max: u32,
    /// Each with its permits.
    held: Vec<(u64, Work)>,
}

impl Case {
    fn new(seed: u64) -> Self {
        let (mut rng, clock) = (Rng::with_seed(seed), ManualClock::new());
        let (min, max) = bounds(&mut rng);
        let limiter =
            Limiter::builder(Concurrency::adaptive(min, max)).clock(clock.clone()).build();
        Self { rng, clock, limiter, min: Some(min), max, held: Vec::new() }
    }

    fn allowed_limits(&self) -> RangeInclusive<u64> {
        self.min.map_or(self.max, |min| min.min(self.max)).into()..=self.max.into()
    }

    /// The limit and what remains of it, once those have been checked.
    fn look(&self) -> (u64, u64) {
        let (budget, allowed) = (self.limiter.peek(), self.allowed_limits());
        assert!(allowed.contains(&budget.limit()), "{budget:?} is outside {allowed:?}");
        let held: u64 = self.held.iter().map(|work| work.0).sum();
        assert_eq!(budget.remaining(), budget.limit().saturating_sub(held));
        (budget.limit(), budget.remaining())
    }

    fn start(&mut self) {
        let (cost, (_, remaining)) = (self.rng.choice([1, 1, 1, 2, 5]).unwrap(), self.look());
        let work: Result<Work, _> = if self.rng.bool() {
            let permit = self.limiter.try_permit(cost);
            permit.map(|mut it| Box::new(move |fails: bool| _ = fails.then(|| it.fail())) as _)
        } else {
            let pass = check_all([self.limiter.ask(cost)]);
            pass.map(|mut it| Box::new(move |fails: bool| _ = fails.then(|| it.fail())) as _)
        };
        assert_eq!(work.is_ok(), cost <= remaining, "{cost} of {remaining}");
        match work {
            Ok(end) => self.held.push((cost, end)),
            Err(denied) => {
                assert!([Reason::TooManyInFlight, Reason::CostTooLarge].contains(&denied.reason()));
            }
        }
    }

    fn finish(&mut self, fails: bool) {
        if !self.held.is_empty() {
            self.held.swap_remove(self.rng.usize(..self.held.len())).1(fails);
        }
    }

    fn change(&mut self) {
        let (min, max) = bounds(&mut self.rng);
        self.max = max;
        match self.rng.u8(..8) {
            0 => {
                self.min = None;
                self.limiter.reconfigure(Concurrency::new(max)).unwrap();
            }
            1..5 => {
                self.min = Some(min);
                self.limiter.reconfigure(Concurrency::adaptive(min, max)).unwrap();
            }
            _ => {
                self.max = self.rng.choice([0, 1, max, max]).unwrap();
                self.limiter.set_quota(Quota::per_second(self.max));
            }
        }
    }

    /// Runs a spell of steady traffic, and tells how often the limit moved by itself.
    fn spell(&mut self) -> usize {
        let (pause, failures) = (1 << self.rng.u32(..10), self.rng.choice([0, 0, 1, 8]).unwrap());
        let moves = (0..self.rng.usize(..300)).filter(|_| {
            let (before, _) = self.look();
            let fails = self.rng.u8(..10) < failures;
            match self.rng.u8(..20) {
                0..10 => self.start(),
                10..15 => self.finish(fails),
                15 => {
                    self.limiter.refund(1);
                    self.limiter.reset();
                    assert!(!self.limiter.charge(1));
                }
                _ => self.clock.advance(Duration::from_millis(self.rng.u64(..=pause))),
            }
            self.look().0 != before
        });
        moves.count()
    }
}

fn bounds(rng: &mut Rng) -> (u32, u32) {
    let min = rng.choice([1, 1, 2, 5, 30]).unwrap();
    (min, min + rng.choice([0, 1, 10, 40, 500]).unwrap())
}

#[test]
fn permits_follow_a_limit_that_keeps_to_its_bounds() {
    let mut moves = 0;
    for seed in seeds(40) {
        let run = std::panic::catch_unwind(|| {
            let mut case = Case::new(seed);
            let spell_and_change = |_| (case.spell(), case.change()).0;
            (0..8).map(spell_and_change).sum::<usize>()
        });
        moves += run.unwrap_or_else(|_| panic!("MODEL_SEED={seed}"));
    }
    assert!(moves > 0 || std::env::var_os("MODEL_SEED").is_some(), "no limit ever adapted");
}

#[test]
fn keys_tiers_and_overrides_refuse_it_and_keep_their_limit() {
    let adaptive = Concurrency::adaptive(1, 9);
    assert!(KeyedLimiter::<u64>::builder(adaptive).try_build().is_err());
    let users = KeyedLimiter::<u64>::new(Concurrency::new(3));
    users.set_tier("pro", Concurrency::new(5)).unwrap();
    assert!(users.reconfigure(adaptive).is_err());
    assert!(users.set_override(1, adaptive).is_err());
    assert!(users.set_tier("pro", adaptive).is_err() && users.set_tier("max", adaptive).is_err());
    assert!(users.tier("max").is_none());
    assert_eq!((users.peek(1).limit(), users.tier("pro").unwrap().peek(1).limit()), (3, 5));
}
