//! Settings and accounts as plain numbers, which mean the same on any clock and in any release.

use std::time::Duration;

use super::any::AnyRule;
use super::carry::{Account, State};
use super::log::Log;
use super::params::Params;
use super::rule::{Rule, Tokens, Word};
use super::settings::{Algorithm, Gcra, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket};
use crate::error::ConfigError;
use crate::quota::Quota;
use crate::time::Nanos;

/// The moment of a save.
#[derive(Clone, Copy)]
pub(crate) struct SavedAt {
    pub(crate) unix: Nanos,
    /// What to add to a reading of this process's clock to get Unix time.
    pub(crate) wall_offset: i64,
}

impl SavedAt {
    /// As this process's clock would have read it, perhaps before its zero.
    pub(crate) fn reading(self) -> i64 {
        self.unix.cast_signed().saturating_sub(self.wall_offset)
    }
}

impl Params {
    /// A setting that gives these parameters. `None` for permits, which end with their process.
    pub(crate) fn setting(&self) -> Option<Algorithm> {
        let quota = |burst| Quota::unchecked(self.count, self.period, burst);
        let Some(rule) = self.word_rule() else {
            return Some(SlidingLog::new(quota(self.log_rule()?.limit)).into());
        };
        let quota = quota(rule.max_cost());
        Some(match rule {
            AnyRule::InFlight(_) => return None,
            AnyRule::Bucket(bucket) if bucket.is_queue() => {
                LeakyBucket::new(quota).at_once(bucket.limit()).into()
            }
            AnyRule::Bucket(_) if self.wall_offset.is_none() => Gcra::new(quota).into(),
            AnyRule::Bucket(_) => TokenBucket::new(quota).stepped().into(),
            AnyRule::Unlimited(_) => Gcra::new(quota).into(),
            AnyRule::TwoWindows(_) => SlidingWindow::new(quota).into(),
            AnyRule::Ramp(ramp) => {
                let (tokens, cold_factor) = ramp.warm_up();
                let period = tokens * self.period as f64 / self.count as f64;
                let period = Duration::from_nanos((period as Nanos).min(crate::quota::MAX_PERIOD));
                super::WarmUp::new(quota, period).cold_factor(cold_factor).into()
            }
            #[cfg(feature = "calendar")]
            AnyRule::Calendar(window) => {
                Algorithm { quota, kind: super::Kind::FixedWindow { zone: window.zone() } }
            }
        })
    }
}

impl Account<'_> {
    /// Gives `put` the numbers that `SavedRule::state` takes.
    #[inline]
    pub(crate) fn to_numbers(self, at: SavedAt, mut put: impl FnMut(u64)) {
        let now = self.params.same_instant(at.reading().cast_unsigned(), Some(at.wall_offset));
        let halves = |spent: Tokens| [(spent >> 64) as u64, spent as u64];
        match (self.state, self.params.word_rule()) {
            (&State::Word(word), Some(AnyRule::TwoWindows(windows))) => {
                windows.counts(word, now).into_iter().for_each(put);
            }
            (&State::Word(word), Some(AnyRule::Ramp(ramp))) => {
                halves(ramp.spent(word, now)).into_iter().for_each(&mut put);
                put(f64::from(ramp.warmth_share(word, now)).to_bits());
            }
            (State::Word(_), _) => halves(self.spent(now)).into_iter().for_each(put),
            (State::Log(log), _) => {
                put(log.entries().len() as u64);
                for (entry_at, cost) in log.entries() {
                    put(entry_at.saturating_sub(at.reading()).cast_unsigned());
                    put(cost);
                }
            }
        }
    }
}

/// A saved setting, as if it had run in this process since the save.
pub(crate) struct SavedRule {
    pub(crate) params: std::sync::Arc<Params>,
    /// The same rule with Unix time for its clock, where the save is not before zero.
    in_unix_time: Option<AnyRule>,
    at: SavedAt,
}

impl SavedRule {
    pub(crate) fn new(setting: Algorithm, at: SavedAt) -> Result<Self, ConfigError> {
        let params = setting.params(at.unix, 0)?;
        Ok(Self {
            in_unix_time: params.word_rule(),
            params: params.moved_by(at.wall_offset).into(),
            at,
        })
    }

    /// The state that the next numbers stand for. `None` if there are too few.
    #[inline]
    pub(crate) fn state(&self, mut next: impl FnMut() -> Option<u64>) -> Option<State> {
        let Some(rule) = self.in_unix_time else {
            let entries = (0..next()?)
                .map(|_| Some((next()?.cast_signed().saturating_add(self.at.reading()), next()?)));
            return Some(State::Log(Box::new(entries.collect::<Option<Log>>()?)));
        };
        let (first, second, now) = (next()?, next()?, self.at.unix);
        let spent = Tokens::from(first) << 64 | Tokens::from(second);
        let word: Word = match rule {
            AnyRule::TwoWindows(windows) => windows.with_counts([first, second, next()?], now),
            AnyRule::Ramp(ramp) => ramp.with_warmth(spent, f64::from_bits(next()?) as f32, now),
            _ => rule.with_spent(spent, now),
        };
        Some(State::Word(word))
    }
}
