//! A setting with its numbers worked out for one clock, and how they keep to the wall clock.

use super::any::{AnyRule, Unlimited};
use super::bucket::Bucket;
#[cfg(feature = "calendar")]
use super::calendar::{Calendar, Windows};
use super::in_flight::InFlight;
use super::log::LogRule;
use super::rule::{Pack, Packed, Rule};
use super::settings::{Algorithm, Kind};
use super::sliding_window::TwoWindows;
use super::supply::Steady;
use super::warm_up::Ramp;
use crate::error::ConfigError;
use crate::time::{HORIZON, Nanos, SECOND};

/// Windows are left alone while they are this close to the wall clock's.
const TOLERANCE: u64 = SECOND / 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Params {
    pub(crate) rule: Packed,
    pub(crate) count: u64,
    pub(crate) period: Nanos,
    /// What to add to a reading to get Unix time, if the rule's windows or steps follow that.
    pub(crate) wall_offset: Option<i64>,
}

/// What a rule needs, to stay right as time goes by.
#[derive(Debug, PartialEq)]
pub(crate) enum Correction {
    None,
    /// The wall clock has drifted or stepped, or a calendar's next window has come. The words can
    /// stay as they are under these parameters.
    Shift(Params),
    /// The horizon is near, or a calendar has stepped to another window. The words must be read by
    /// these parameters, and carried over to new ones.
    Restart(Params),
}

impl Algorithm {
    /// Whether a limiter can run this setting.
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        self.params(0, 0).map(drop)
    }

    /// The parameters for a rule that starts at `now`.
    pub(crate) fn params(&self, now: Nanos, wall_offset: i64) -> Result<Params, ConfigError> {
        self.check_options()?;
        let (quota, period) = (self.quota, self.quota.period_nanos());
        let into_window = (i128::from(now) + i128::from(wall_offset)).rem_euclid(period.into());
        let window_start = now.wrapping_sub(into_window as Nanos);
        let steps = Steady::stepped(quota.count(), period, window_start);
        let (rule, follows_wall) = match self.kind {
            Kind::SlidingLog => (LogRule::new(quota).pack(), false),
            Kind::Concurrency { .. } => {
                (InFlight::new(if quota.refuses_all() { 0 } else { quota.burst() }).pack(), false)
            }
            _ if quota.is_unlimited() => (Unlimited.pack(), false),
            _ if quota.refuses_all() => {
                (Bucket::stepped(Steady::stepped(1, SECOND, now), 0).pack(), false)
            }
            Kind::Bucket { stepped: true, .. } => {
                (Bucket::stepped(steps, quota.burst()).pack(), true)
            }
            Kind::Bucket { .. } | Kind::Unchosen => (Bucket::continuous(quota, now).pack(), false),
            Kind::FixedWindow { .. } => {
                let plain = Bucket::stepped(steps, quota.count()).pack();
                (self.calendar_rule(now, wall_offset)?.unwrap_or(plain), true)
            }
            Kind::LeakyBucket { at_once } => (Bucket::queue(quota, at_once, now).pack(), false),
            Kind::SlidingWindow => (TwoWindows::new(quota, window_start)?.pack(), true),
            Kind::WarmUp { period, cold_factor } => {
                (Ramp::new(quota, period, cold_factor, now)?.pack(), false)
            }
        };
        let wall_offset = follows_wall.then_some(wall_offset);
        Ok(Params { rule, count: quota.count(), period, wall_offset })
    }

    #[cfg(feature = "calendar")]
    fn calendar_rule(&self, now: Nanos, wall_offset: i64) -> Result<Option<Packed>, ConfigError> {
        let count = self.quota.count();
        let supply = self.windows()?.map(|windows| Calendar::new(windows, count, now, wall_offset));
        Ok(supply.map(|supply| Bucket::stepped(supply, count).pack()))
    }

    #[cfg(not(feature = "calendar"))]
    fn calendar_rule(&self, _now: Nanos, _wall_offset: i64) -> Result<Option<Packed>, ConfigError> {
        use crate::quota::{DAY, MONTH, YEAR};

        let quota = self.quota;
        if [7 * DAY, MONTH, YEAR].into_iter().any(|unit| quota.period_nanos().is_multiple_of(unit))
        {
            return Err(ConfigError::new(format!(
                "a fixed window of `{quota}` follows the calendar, which needs tickgate's feature `calendar`"
            )));
        }
        Ok(None)
    }

    #[cfg(feature = "calendar")]
    fn windows(&self) -> Result<Option<Windows>, ConfigError> {
        let Kind::FixedWindow { zone } = self.kind else { return Ok(None) };
        Windows::of(self.quota, zone)
    }

    /// The Unix times that bound the window at `unix`, if windows follow the calendar.
    #[cfg(feature = "redis")]
    #[cfg_attr(not(feature = "calendar"), expect(unused_variables))]
    pub(crate) fn window_at(&self, unix: Nanos) -> Option<std::ops::Range<Nanos>> {
        #[cfg(feature = "calendar")]
        return Some(self.windows().ok()??.around(unix));
        #[cfg(not(feature = "calendar"))]
        None
    }
}

impl Params {
    /// `None` for a sliding log.
    #[inline]
    pub(crate) fn word_rule(&self) -> Option<AnyRule> {
        AnyRule::unpack(self.rule)
    }

    #[inline]
    pub(crate) fn log_rule(&self) -> Option<LogRule> {
        LogRule::unpack(self.rule)
    }

    /// Whether both are for one setting, whenever they started.
    #[inline]
    pub(crate) fn is_same_setting(&self, other: &Self) -> bool {
        if (self.count, self.period) != (other.count, other.period) {
            return false;
        } else if let (Some(own), Some(other)) = (Ramp::unpack(self.rule), Ramp::unpack(other.rule))
        {
            return own.is_like(&other);
        }
        // A calendar rule also holds the window that it counts from, and the latest one.
        let fixed = if self.is_calendar() { 2..4 } else { 2..7 };
        self.rule[0] == other.rule[0]
            && fixed.into_iter().all(|nth| self.rule[nth] == other.rule[nth])
    }

    /// Whether both are for one setting that follows the wall clock, and that has not stepped.
    pub(super) fn has_same_windows(&self, other: &Self) -> bool {
        let offsets = self.wall_offset.zip(other.wall_offset);
        offsets.is_some_and(|(own, other)| own.abs_diff(other) < SECOND)
            && self.is_same_setting(other)
    }

    #[inline]
    fn is_calendar(&self) -> bool {
        #[cfg(feature = "calendar")]
        return super::CalendarWindow::unpack(self.rule).is_some();
        #[cfg(not(feature = "calendar"))]
        false
    }

    /// The reading at which this rule is in the same window as one with `wall_offset` is at `now`.
    /// They differ if the two last looked at the wall clock at different times.
    #[inline]
    pub(super) fn same_instant(&self, now: Nanos, wall_offset: Option<i64>) -> Nanos {
        let shift = match wall_offset.zip(self.wall_offset).map(|(new, old)| new.wrapping_sub(old))
        {
            None => 0,
            Some(drift) if drift.unsigned_abs() < SECOND => drift,
            // From an earlier window, what was spent would look like debt.
            Some(step) => self.shift_for(step, now).max(0),
        };
        now.saturating_add_signed(shift)
    }

    /// The least shift that puts the windows on the boundaries of a wall clock that has moved by
    /// `step`. Whole windows are left out of it, since those would refill or lock out every key.
    #[cfg_attr(not(feature = "calendar"), expect(unused_variables))]
    fn shift_for(&self, step: i64, now: Nanos) -> i64 {
        #[cfg(feature = "calendar")]
        if let Some(window) = super::CalendarWindow::unpack(self.rule) {
            return window.shift_for(step, now);
        }
        let period = self.period.cast_signed();
        let ahead = step.rem_euclid(period);
        if ahead <= period / 2 { ahead } else { ahead - period }
    }

    /// The rule that reads the same words, on a clock that is `shift` behind.
    pub(super) fn moved_by(mut self, shift: i64) -> Self {
        self.rule[1] = self.rule[1].wrapping_sub(shift.cast_unsigned());
        Self { wall_offset: self.wall_offset.map(|offset| offset.wrapping_add(shift)), ..self }
    }

    /// Whether the rule counts from so long ago that it should start again.
    pub(crate) fn is_old(&self, now: Nanos) -> bool {
        let has_origin = matches!(
            self.word_rule(),
            Some(AnyRule::Bucket(_) | AnyRule::TwoWindows(_) | AnyRule::Ramp(_))
        );
        has_origin && now.wrapping_sub(self.rule[1]).cast_signed() > (HORIZON / 4 * 3).cast_signed()
    }

    /// `last_used` is the latest reading at which a word may have been charged.
    pub(crate) fn correction(
        &self,
        now: Nanos,
        last_used: Nanos,
        wall_offset: impl FnOnce() -> i64,
    ) -> Correction {
        if self.is_old(now) {
            return Correction::Restart(*self);
        }
        let Some((old, rule)) = self.wall_offset.zip(self.word_rule()) else {
            return Correction::None;
        };
        let wall_offset = wall_offset();
        let step = wall_offset.wrapping_sub(old);
        if step.unsigned_abs() >= TOLERANCE {
            let shift = self.shift_for(step, now);
            let shifted = Self { wall_offset: Some(wall_offset), ..self.moved_by(shift) };
            // A window that has been charged is never left for the one before it. The shift can wait.
            if rule.with_spent(0, now.saturating_add_signed(shift)) >= rule.with_spent(0, last_used)
            {
                // A calendar's windows differ in length, so it must also know which one it is in.
                let is_lost = self.is_calendar() && shift != step;
                return if is_lost {
                    Correction::Restart(shifted)
                } else {
                    Correction::Shift(shifted)
                };
            }
        }
        match rule {
            #[cfg(feature = "calendar")]
            AnyRule::Calendar(window) => (window.remembering(now)).map_or(Correction::None, |it| {
                Correction::Shift(Self { rule: it.pack(), ..*self })
            }),
            _ => Correction::None,
        }
    }
}
