//! Calendar windows, from the Gregorian rules and each zone's law, with no time zone database.

use crate::verbs::{DAY, HOUR, Kind, Nanos, Setting, Zone, months_in};

/// The windows of a setting whose boundaries are not plain fractions of a UTC day.
#[derive(Clone, Copy, PartialEq)]
pub struct Calendar {
    zone: Option<Zone>,
    period: Nanos,
}

impl Calendar {
    pub fn of(Setting(kind, quota): Setting) -> Option<Self> {
        let period = quota.period().as_nanos() as Nanos;
        match kind {
            Kind::Zoned(zone) => Some(Self { zone: Some(zone), period }),
            Kind::FixedWindow if period > DAY => Some(Self { zone: None, period }),
            _ => None,
        }
    }

    /// How many windows have begun since 1970.
    pub fn index(self, at: Nanos) -> i128 {
        let day = (at + self.zone.map_or(0, |zone| offset(zone, at))) / DAY;
        match (months_in(self.period), self.period / DAY) {
            (Some(months), _) => month_of(day) / months,
            // Weeks count from Monday 29 December 1969.
            (None, days) if days % 7 == 0 => (day + 3) / days,
            (None, days) => day / days,
        }
    }

    /// How far a boundary can be from where it would be if the zone's clocks were never changed.
    pub fn unevenness(self) -> Nanos {
        self.zone.filter(|&zone| zone != Zone::Kathmandu).map_or(0, |_| HOUR)
    }
}

/// How far the zone's clocks are ahead of UTC, under its rules of 2025.
fn offset(zone: Zone, at: Nanos) -> Nanos {
    let year = 1970 + month_of(at / DAY) / 12;
    // The first Sunday from a date on, at so many hours after midnight UTC.
    let sunday = |month, from: i128, hour: i128| {
        let day = first_day(year, month) + from - 1;
        (day + (3 - day).rem_euclid(7)) * DAY + hour * HOUR
    };
    let summer_hour = |is_summer: bool| i128::from(is_summer) * HOUR;
    match zone {
        Zone::NewYork => summer_hour((sunday(3, 8, 7)..sunday(11, 1, 6)).contains(&at)) - 5 * HOUR,
        // It skips midnight in spring, and has it twice in autumn.
        Zone::Havana => summer_hour((sunday(3, 8, 5)..sunday(11, 1, 5)).contains(&at)) - 5 * HOUR,
        Zone::Berlin => summer_hour((sunday(3, 25, 1)..sunday(10, 25, 1)).contains(&at)) + HOUR,
        Zone::Sydney => {
            summer_hour(!(sunday(4, 1, -8)..sunday(10, 1, -8)).contains(&at)) + 10 * HOUR
        }
        Zone::Kathmandu => 5 * HOUR + HOUR * 3 / 4,
    }
}

/// The days from the start of 1970 to that of a month, of which January is 1.
fn first_day(year: i128, month: i128) -> i128 {
    const DAYS_BEFORE: [i128; 12] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334];
    let leap_years_up_to = |year: i128| year / 4 - year / 100 + year / 400;
    let leap_days = leap_years_up_to(year - i128::from(month <= 2)) - leap_years_up_to(1969);
    365 * (year - 1970) + leap_days + DAYS_BEFORE[month as usize - 1]
}

/// The months since January 1970, on a day since then.
fn month_of(day: i128) -> i128 {
    // Four centuries have 4,800 months and 146,097 days, so this is at most two too many.
    let mut month = day * 4_800 / 146_097 + 1;
    while first_day(1970 + month / 12, month % 12 + 1) > day {
        month -= 1;
    }
    month
}
