//! Windows that follow the calendar: weeks from Monday, months, years, and days in a time zone.

use std::ops::Range;

use super::rule::MAX_WORD;
use super::supply::Supply;
use super::zone::Zone;
use crate::error::ConfigError;
use crate::quota::{DAY, MINUTE, MONTH, Quota, YEAR};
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
    latest: Latest,
}

/// A window whose bounds are known with no look at the calendar. It is one integer, so that it can
/// be replaced while checks go on. From the top: its start and length in minutes, and its number
/// after the first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Latest(u64);

impl Latest {
    /// Holds no time if the window does not fit.
    fn new(Range { start, end }: Range<Nanos>, nth: i64) -> Self {
        let (from, length) = (start / MINUTE, (end - start) / MINUTE);
        let is_whole = from * MINUTE == start && length * MINUTE == end - start;
        let nth =
            u16::try_from(nth).ok().filter(|_| is_whole && from < 1 << 28 && length < 1 << 20);
        Self(nth.map_or(0, |nth| from << 36 | length << 16 | u64::from(nth)))
    }

    #[inline(always)]
    fn nth_at(self, unix: Nanos) -> Option<u64> {
        let (from, length) = (self.0 >> 36, (self.0 >> 16) & ((1 << 20) - 1));
        (unix.wrapping_sub(from * MINUTE) < length * MINUTE).then_some(self.0 & 0xffff)
    }
}

impl Calendar {
    pub(super) fn new(windows: Windows, step: u64, now: Nanos, wall_offset: i64) -> Self {
        let calendar = Self {
            origin: wall_offset.wrapping_neg() as u64,
            windows,
            first: 0,
            step,
            latest: Latest::default(),
        };
        Self { first: calendar.index(now), ..calendar }.remembering(now)
    }

    pub(super) fn remembering(self, now: Nanos) -> Self {
        let unix = now.wrapping_sub(self.origin);
        let new =
            || Latest::new(self.windows.around(unix), self.windows.index(unix.into()) - self.first);
        Self { latest: self.latest.nth_at(unix).map_or_else(new, |_| self.latest), ..self }
    }

    /// By how much the end of this window is past the nearest boundary, once it has moved by `step`.
    pub(super) fn shift_for(&self, step: i64, now: Nanos) -> i64 {
        let end =
            self.windows.around(now.wrapping_sub(self.origin)).end.saturating_add_signed(step);
        let around = self.windows.around(end);
        let nearest =
            if end - around.start <= around.end - end { around.start } else { around.end };
        end.wrapping_sub(nearest).cast_signed()
    }

    #[inline(never)]
    fn windows_since_first(self, now: Nanos) -> u64 {
        (self.index(now) - self.first).max(0) as u64
    }

    fn index(&self, now: Nanos) -> i64 {
        self.windows.index(i128::from(now) - i128::from(self.origin.cast_signed()))
    }

    pub(super) fn zone(&self) -> Zone {
        self.windows.zone
    }

    #[inline]
    pub(super) fn pack(&self) -> [u64; 5] {
        let (unit, count) = match self.windows.length {
            Length::Days(count) => (0, count),
            Length::Weeks(count) => (1, count),
            Length::Months(count) => (2, count),
        };
        let windows = u64::from(self.windows.zone.0) << 32 | unit << 16 | u64::from(count);
        [self.origin, windows, self.step, self.first as u64, self.latest.0]
    }

    #[inline]
    pub(super) fn unpack([origin, windows, step, first, latest]: [u64; 5]) -> Self {
        let (unit, count) = ((windows >> 16) as u8, windows as u16);
        let length = match unit {
            0 => Length::Days(count),
            1 => Length::Weeks(count),
            _ => Length::Months(count),
        };
        let windows = Windows { length, zone: Zone((windows >> 32) as u32) };
        Self { origin, windows, first: first as i64, step, latest: Latest(latest) }
    }
}

impl Supply for Calendar {
    #[inline(always)]
    fn at(&self, now: Nanos) -> u64 {
        let nth = self.latest.nth_at(now.wrapping_sub(self.origin));
        let nth = nth.unwrap_or_else(|| self.windows_since_first(now));
        nth.saturating_mul(self.step).min(MAX_WORD - self.step)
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
