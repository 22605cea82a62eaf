//! Carrying what was spent from one rule to another, whatever the two algorithms.

use super::any::AnyRule;
use super::log::{Log, LogRule};
use super::op::Op;
use super::outcome::Outcome;
use super::params::Params;
use super::rule::{Rule, Tokens, Word, round_up, tokens};
use crate::time::{HORIZON, Nanos, saturate};

/// All that is remembered of one budget.
#[derive(Clone)]
pub(crate) enum State {
    Word(Word),
    Log(Box<Log>),
}

impl State {
    /// Runs `op` on a state that no other thread can reach.
    pub(crate) fn apply(&mut self, params: &Params, version: u64, op: Op, now: Nanos) -> Outcome {
        match self {
            Self::Word(word) => {
                let step = op.apply(&params.word_rule().expect(MATCHED), version, *word, now);
                *word = step.receipt.after;
                Outcome::of(step, params.rule, now)
            }
            Self::Log(log) => {
                Outcome::of_log(params.log_rule().expect(MATCHED), log, op, (now, now), |_| false)
            }
        }
    }

    /// This state, which has been carried to `params`, or else `earlier` if that has spent more. A
    /// warm-up that a key comes back to is as warm as the warmer, whichever has spent more.
    pub(crate) fn merged(self, earlier: Account<'_>, params: &Params, now: Nanos) -> Self {
        let other = earlier.carry_to(params, now);
        // Two sliding windows can weigh the same now, and fade a period apart.
        let weight = |state| {
            let account = Account { params, state };
            (account.spent(now), account.idle_at())
        };
        match (&self, &other, params.word_rule()) {
            (&Self::Word(own), &Self::Word(other), Some(AnyRule::Ramp(ramp))) => {
                Self::Word(ramp.merged(own, other, earlier.params.is_same_setting(params)))
            }
            _ if weight(&other) > weight(&self) => other,
            _ => self,
        }
    }
}

/// A state, and the parameters that it is to be read by.
#[derive(Clone, Copy)]
pub(crate) struct Account<'a> {
    pub(crate) params: &'a Params,
    pub(crate) state: &'a State,
}

impl Account<'_> {
    /// What has not come back by `now`, debt included.
    pub(crate) fn spent(self, now: Nanos) -> Tokens {
        self.read(|rule, word| rule.spent(word, now), |rule, log| tokens(log.spent(rule, now)))
    }

    /// When it comes to mean the same as the state of a key never seen.
    pub(crate) fn idle_at(self) -> Nanos {
        self.read(|rule, word| rule.idle_at(word), |rule, log| log.full_at(rule))
    }

    pub(crate) fn is_idle(self, now: Nanos) -> bool {
        self.read(|rule, word| rule.is_idle(word, now), |rule, log| log.spent(rule, now) == 0)
    }

    /// Whether its quota is zero or unlimited, and so records nothing.
    pub(crate) fn is_all_or_nothing(self) -> bool {
        matches!(self.max_cost(), 0 | u64::MAX)
    }

    /// The state under `new`. What was spent stays spent, up to the new burst. So a change is no
    /// amnesty, and makes no debt. Debt that there was takes no longer to pay than it would have.
    pub(crate) fn carry_to(self, new: &Params, now: Nanos) -> State {
        let then = self.params.same_instant(now, new.wall_offset);
        let spent = self.spent(then);
        let debt_time = if spent > tokens(self.max_cost()) {
            let end =
                self.read(|rule, word| rule.debt_ends_at(word), |rule, log| log.debt_ends_at(rule));
            end.saturating_sub(then).min(HORIZON)
        } else {
            0
        };
        let Some(rule) = new.word_rule() else {
            return State::Log(Box::new(self.carry_to_log(new, spent, debt_time, now)));
        };
        // A restart, say. The cut below would take some debt away, since months differ in length
        // and a sliding window's debt can end within its window.
        let is_unchanged = self.params.has_same_windows(new);
        let most = tokens(rule.max_cost()).saturating_add(supply_in(new, debt_time));
        let spent = if is_unchanged { spent } else { spent.min(most) };
        State::Word(match (rule, self.params.word_rule(), self.state) {
            // Every permit will be released, so every one stays counted.
            (AnyRule::InFlight(_), _, &State::Word(held)) => held,
            (AnyRule::TwoWindows(new), Some(AnyRule::TwoWindows(old)), &State::Word(word)) => {
                if is_unchanged {
                    new.with_counts(old.counts(word, then), now)
                } else {
                    new.carried(spent, Some((old, word, then)), now)
                }
            }
            (AnyRule::TwoWindows(new), ..) => new.carried(spent, None, now),
            (AnyRule::Ramp(new), Some(AnyRule::Ramp(old)), &State::Word(word)) => {
                new.carried(spent, Some((old, word, then)), now)
            }
            _ if rule.max_cost() == 0 => rule.with_spent(0, now),
            _ => rule.with_spent(spent, now),
        })
    }

    /// The state with at most one burst of debt.
    pub(crate) fn forgive_debt(self, now: Nanos) -> State {
        let most = tokens(self.max_cost()).saturating_mul(2);
        self.read(
            |rule, word| {
                let is_deep = rule.spent(word, now) > most && !rule.gives_permits();
                State::Word(match rule {
                    _ if !is_deep => word,
                    AnyRule::Ramp(ramp) => ramp.carried(most, Some((ramp, word, now)), now),
                    _ => rule.with_spent(most, now),
                })
            },
            |rule, log| {
                let is_deep = log.debt_ends_at(rule) > now + self.params.period;
                State::Log(Box::new(if is_deep {
                    Log::holding(rule.limit, now)
                } else {
                    log.clone()
                }))
            },
        )
    }

    fn carry_to_log(self, new: &Params, spent: Tokens, debt_time: Nanos, now: Nanos) -> Log {
        let limit = new.log_rule().expect(MATCHED).limit;
        match (self.state, self.params.log_rule()) {
            // A log holds plain times and costs, which any quota can read.
            (State::Log(log), Some(old)) if !matches!(limit, 0 | u64::MAX) => {
                let mut log = Log::clone(log);
                // So that a longer period cannot bring back what has expired.
                log.expire(old, now);
                log
            }
            _ if spent == 0 || matches!(limit, 0 | u64::MAX) => Log::default(),
            _ if round_up(spent) <= limit => Log::holding(round_up(spent), now),
            // A debt is the whole limit, dated when the old rate or the new would have paid it.
            _ => {
                let time =
                    ((spent - tokens(limit)) / u128::from(limit)).saturating_mul(new.period.into());
                Log::holding(limit, now + debt_time.min(round_up(time)))
            }
        }
    }

    fn max_cost(self) -> u64 {
        self.read(|rule, _| rule.max_cost(), |rule, _| rule.limit)
    }

    fn read<T>(
        self,
        of_word: impl FnOnce(AnyRule, Word) -> T,
        of_log: impl FnOnce(LogRule, &Log) -> T,
    ) -> T {
        match self.state {
            State::Word(word) => of_word(self.params.word_rule().expect(MATCHED), *word),
            State::Log(log) => of_log(self.params.log_rule().expect(MATCHED), log),
        }
    }
}

const MATCHED: &str = "a state is of its parameters' kind";

/// What the quota gives in `time`. If that comes in steps, in as many as `time` touches.
fn supply_in(params: &Params, time: Nanos) -> Tokens {
    if time == 0 {
        return 0;
    }
    let period = u128::from(params.period);
    let time = match params.wall_offset {
        Some(_) => u128::from(time).next_multiple_of(period),
        None => time.into(),
    };
    let product = time * u128::from(params.count);
    tokens(saturate(product / period)) | (((product % period) << 64) / period)
}
