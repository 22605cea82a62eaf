//! Time zones, and days and months counted from the start of 1970 in a zone's own time.

use std::sync::{Arc, LazyLock};

use jiff::civil::{Date, date};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::error::ConfigError;
use crate::raw::Arena;
use crate::sync::{Mutex, lock};

const EPOCH: Date = date(1970, 1, 1);
const SECONDS_A_DAY: i64 = 86_400;

/// An IANA time zone, as a number that a `Copy` setting can hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Zone(pub(super) u32);

/// Each zone that has been named. The database has about 600.
struct Zones {
    named: Arena<TimeZone>,
    adding: Mutex<()>,
}

static ZONES: LazyLock<Zones> = LazyLock::new(|| {
    let named = Arena::default();
    named.push(Arc::new(TimeZone::UTC));
    Zones { named, adding: Mutex::default() }
});

impl Zone {
    pub(super) const UTC: Self = Self(0);

    pub(crate) fn named(name: &str) -> Result<Self, ConfigError> {
        let zone = TimeZone::get(name.trim()).ok().filter(|zone| !zone.is_unknown());
        let zone = zone.ok_or_else(|| {
            let found: String = name.chars().take(64).flat_map(char::escape_debug).collect();
            ConfigError::new(format!(
                "expected an IANA time zone, found `{found}`; for example `Europe/Berlin`"
            ))
        })?;
        let _adding = lock(&ZONES.adding);
        let known = ZONES.named.iter().position(|known| known.iana_name() == zone.iana_name());
        Ok(Self(known.unwrap_or_else(|| ZONES.named.push(Arc::new(zone))) as u32))
    }

    pub(crate) fn name(self) -> &'static str {
        self.rules().iana_name().unwrap_or_default()
    }

    fn rules(self) -> &'static TimeZone {
        ZONES.named.get(self.0 as usize).expect("only `named` makes a zone")
    }

    fn date(self, unix: i128) -> Date {
        let instant = Timestamp::from_nanosecond(unix).expect("two 64-bit numbers add up to less");
        self.rules().to_datetime(instant).date()
    }

    /// Where a clock change skips midnight, this is the instant after the gap.
    fn start_of(self, date: Date) -> Option<i128> {
        Some(self.rules().to_timestamp(date.into()).ok()?.as_nanosecond())
    }

    pub(super) fn day(self, unix: i128) -> i64 {
        self.date(unix).duration_since(EPOCH).as_secs() / SECONDS_A_DAY
    }

    pub(super) fn month(self, unix: i128) -> i64 {
        let date = self.date(unix);
        12 * i64::from(date.year() - EPOCH.year()) + i64::from(date.month() - 1)
    }

    /// `None`, here and below, past the year 9999.
    pub(super) fn start_of_day(self, day: i64) -> Option<i128> {
        let since = SignedDuration::from_secs(day.checked_mul(SECONDS_A_DAY)?);
        self.start_of(EPOCH.checked_add(since).ok()?)
    }

    pub(super) fn start_of_month(self, month: i64) -> Option<i128> {
        let year = i16::try_from(month.div_euclid(12) + i64::from(EPOCH.year())).ok()?;
        self.start_of(Date::new(year, month.rem_euclid(12) as i8 + 1, 1).ok()?)
    }
}
