//! The ways in which logs write a time.

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::Problem;

/// Nanoseconds since the Unix epoch.
pub type UnixNanos = u64;

pub const SECOND: u64 = 1_000_000_000;
/// From 1990 to 2099. That is narrow enough to tell a number's unit from its size.
const PLAUSIBLE: Range<UnixNanos> = 631_152_000 * SECOND..4_102_444_800 * SECOND;

pub(super) struct TimeParser {
    zone: Option<TimeZone>,
    /// Most lines have the time of the line before.
    last: (String, Result<UnixNanos, Problem>),
}

impl TimeParser {
    pub(super) fn new(zone: Option<TimeZone>) -> Self {
        Self { zone, last: (String::new(), Err(Problem::BadTime)) }
    }

    pub(super) fn parse(&mut self, text: &str) -> Result<UnixNanos, Problem> {
        if self.last.0 != text {
            text.clone_into(&mut self.last.0);
            self.last.1 = self.parse_new(text);
        }
        self.last.1
    }

    fn parse_new(&self, text: &str) -> Result<UnixNanos, Problem> {
        let text = text.trim_matches(['[', ']', ' ']);
        let timestamp = match text.bytes().find(|byte| !byte.is_ascii_digit()) {
            None | Some(b'.' | b'e' | b'E') => {
                return from_number(text.parse().map_err(|_| Problem::BadTime)?);
            }
            Some(b'/') => Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text),
            _ => match text.parse::<Timestamp>() {
                Ok(timestamp) => Ok(timestamp),
                Err(_) => {
                    // A date alone would pass for midnight.
                    let local = text.parse::<DateTime>().ok().filter(|_| text.contains(':'));
                    let local = local.ok_or(Problem::BadTime)?;
                    self.zone.as_ref().ok_or(Problem::NoZone)?.to_timestamp(local)
                }
            },
        };
        let nanos = timestamp.ok().and_then(|time| time.as_nanosecond().try_into().ok());
        nanos.filter(|nanos| PLAUSIBLE.contains(nanos)).ok_or(Problem::BadTime)
    }
}

/// Seconds, milliseconds, microseconds or nanoseconds since the epoch, to the nearest microsecond.
fn from_number(number: f64) -> Result<UnixNanos, Problem> {
    let nanos = |micros_each: f64| ((number * micros_each + 0.5) as u64).saturating_mul(1_000);
    let mut readings = [1e6, 1e3, 1.0, 1e-3].into_iter().map(nanos);
    readings.find(|nanos| PLAUSIBLE.contains(nanos)).ok_or(Problem::BadTime)
}
