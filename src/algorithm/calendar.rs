//! Windows that follow the calendar: weeks from Monday, months, years, and days in a time zone.

use std::ops::Range;

use super::rule::MAX_WORD;
use super::supply::Supply;
use super::zone::Zone;
use crate::error::ConfigError;
use crate::quota::{DAY, MONTH, Quota, YEAR};
use crate::time::Nanos;

/// The length of a window.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Length {
    Days(u16),
    Weeks(u16),
    Months(u16),
}

/// Numbers the windows of one length, in one zone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Windows {
    length: Length,
    zone: Zone,
}

/// 1970 began on a Thursday.
const DAYS_AFTER_MONDAY: i64 = 3;

impl Windows {
    /// `None` if plain multiples of the period, from the Unix epoch, are right.
    pub(super) fn of(quota: Quota, zone: Zone) -> Result<Option<Self>, ConfigError> {
        let period = quota.period_nanos();
        let whole = |unit: Nanos| period.is_multiple_of(unit).then_some((period / unit) as u16);
        let months = whole(MONTH).or(whole(YEAR).map(|years| 12 * years)).map(Length::Months);
        let length = months.or(whole(7 * DAY).map(Length::Weeks));
        match (length, zone == Zone::UTC) {
            _ if quota.is_unlimited() || quota.refuses_all() => Ok(None),
            (None, true) => Ok(None),
            _ => match length.or(whole(DAY).map(Length::Days)) {
                Some(length) => Ok(Some(Self { length, zone })),
                None => Err(ConfigError::new(format!(
                    "expected a window in a time zone to be whole days, weeks, months or years, \
                     found `{quota}`; for example `1000/day`"
                ))),
            },
        }
    }

    /// The window that holds this Unix time.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(super) fn around(&self, unix: Nanos) -> Range<Nanos> {
        let index = self.index(unix.into());
        let [start, end] = [index, index + 1].map(|index| clamp(self.start(index)));
        start..end
    }

    fn index(&self, unix: i128) -> i64 {
        match self.length {
            Length::Days(days) => self.zone.day(unix).div_euclid(days.into()),
            Length::Weeks(weeks) => {
                (self.zone.day(unix) + DAYS_AFTER_MONDAY).div_euclid(7 * i64::from(weeks))
            }
            Length::Months(months) => self.zone.month(unix).div_euclid(months.into()),
        }
    }

    /// In Unix time.
    fn start(&self, index: i64) -> i128 {
        let times = |length: u16| index.saturating_mul(length.into());
        let start = match self.length {
            Length::Days(days) => self.zone.start_of_day(times(days)),
            Length::Weeks(weeks) => self.zone.start_of_day(times(7 * weeks) - DAYS_AFTER_MONDAY),
            Length::Months(months) => self.zone.start_of_month(times(months)),
        };
        start.unwrap_or(i128::MAX / 2)
    }
}

fn clamp(time: i128) -> Nanos {
    time.clamp(0, Nanos::MAX.into()) as Nanos
}

/// `step` units at the start of each window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Calendar {
    /// The clock's reading at the Unix epoch. It wraps if that is before the clock's zero.
    origin: Nanos,
    windows: Windows,
    /// The window that it counts from.
    first: i64,
    step: u64,
}

impl Calendar {
    pub(super) fn new(windows: Windows, step: u64, now: Nanos, wall_offset: i64) -> Self {
        let calendar = Self { origin: wall_offset.wrapping_neg() as u64, windows, first: 0, step };
        Self { first: calendar.index(now), ..calendar }
    }

    fn index(&self, now: Nanos) -> i64 {
        self.windows.index(i128::from(now) - i128::from(self.origin.cast_signed()))
    }

    pub(super) fn zone(&self) -> Zone {
        self.windows.zone
    }

    pub(super) fn pack(&self) -> [u64; 4] {
        let (unit, count) = match self.windows.length {
            Length::Days(count) => (0, count),
            Length::Weeks(count) => (1, count),
            Length::Months(count) => (2, count),
        };
        let windows = u64::from(self.windows.zone.0) << 32 | unit << 16 | u64::from(count);
        [self.origin, windows, self.step, self.first as u64]
    }

    pub(super) fn unpack([origin, windows, step, first]: [u64; 4]) -> Self {
        let unit =
            [Length::Days, Length::Weeks, Length::Months][usize::from((windows >> 16) as u8)];
        let windows = Windows { length: unit(windows as u16), zone: Zone((windows >> 32) as u32) };
        Self { origin, windows, first: first as i64, step }
    }
}

impl Supply for Calendar {
    #[inline(never)]
    fn at(&self, now: Nanos) -> u64 {
        let issued = ((self.index(now) - self.first).max(0) as u64).saturating_mul(self.step);
        issued.min(MAX_WORD - self.step)
    }

    #[inline(never)]
    fn reaches(&self, units: u64) -> Nanos {
        if units == 0 {
            return 0;
        }
        let index = self.first.saturating_add_unsigned(units.div_ceil(self.step));
        clamp(self.windows.start(index) + i128::from(self.origin.cast_signed()))
    }

    fn has_stepped(&self, then: Nanos, now: Nanos) -> bool {
        self.index(then) < self.index(now)
    }

    fn step(&self) -> u64 {
        self.step
    }
}
