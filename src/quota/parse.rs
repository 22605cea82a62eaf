//! Quotas as people type them.

use std::str::FromStr;
use std::time::Duration;

use super::amount::Amount;
use super::{MAX_PERIOD, Quota, expected};
use crate::error::ConfigError;

/// Far more than any real quota needs, and it keeps an error that quotes the text short.
const MAX_LEN: usize = 128;

/// Reads `COUNT/PERIOD` or `COUNT per PERIOD`, then an optional `burst N`; or `unlimited`.
///
/// | Kind | Examples |
/// |---|---|
/// | Plain | `100/s`, `100 / Second`, `5/15m`, `2 per hour`, `1_000/min burst 50` |
/// | With a noun | `10r/s`, `100 API calls per minute`, `100 rps`, `100rpm`, `90k TPM` |
/// | Large | `10k/day`, `2.5M/month`, `1 million tokens/day` |
/// | Bytes | `10MB/s`, `1MiB/s burst 64KiB` |
/// | Fractions | `1.5/s`, `0.17/s burst 3` |
///
/// A fraction is exact, and its burst is the count rounded up: `1.5/s` is `3/2s burst 2`, and
/// `0.17/s` is `17/100s burst 1`. Building a window or a stepped bucket is an error if such a
/// burst is under the count, so give them a whole count.
///
/// `burst=0` is nginx's way to say "one at a time", and is a burst of 1. `burst 0` refuses
/// everything.
///
/// What could be read two ways is an error: `1,000/s`, `1.500/s`, `10m/s` (milli or million),
/// `10Mb/s` (bits or bytes) and `5/M` (minute or month).
impl FromStr for Quota {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        if text.len() > MAX_LEN {
            let found = format!("{} bytes", text.len());
            return Err(expected(&format!("a quota of at most {MAX_LEN} bytes"), &found, "100/s"));
        }
        let text = text.trim();
        if text.eq_ignore_ascii_case("unlimited") {
            return Ok(Self::unlimited());
        }
        let Some(at) = text.to_ascii_lowercase().find("burst") else { return parse_rate(text) };
        let quota = parse_rate(&text[..at])?;
        let burst = parse_burst(&text[at + "burst".len()..], quota.max_burst())?;
        Ok(Self { burst, ..quota })
    }
}

fn parse_rate(text: &str) -> Result<Quota, ConfigError> {
    let text = text.trim_end().trim_end_matches(',');
    let Some((count, period)) = split_rate(text) else {
        return Err(expected("a count and a period", text, "100/s"));
    };
    let Amount { numerator, denominator } = Amount::parse(count, "count")?;
    let period = parse_period(period)?;
    if denominator == 1 {
        return Ok(Quota::new(numerator, period)?);
    }
    let nanos = period.as_nanos().saturating_mul(denominator.into());
    if nanos > MAX_PERIOD.into() {
        let what = "a rate that comes to a whole count within 366 days";
        return Err(expected(what, text, "0.17/s` or `1/6s"));
    }
    let quota = Quota::new(numerator, Duration::from_nanos(nanos as u64))?;
    // Rounded down, a caller who comes once in each typed period could not reach the rate.
    Ok(Quota { burst: numerator.div_ceil(denominator), is_fraction: true, ..quota })
}

/// The count and the period of `10/s`, `10 per second` or `10 rps`.
fn split_rate(text: &str) -> Option<(&str, &str)> {
    let lower = text.to_ascii_lowercase();
    // The last `per`, since a noun can hold one: `5 operations per hour`.
    let at_per = || lower.rfind("per").map(|at| (&text[..at], &text[at + "per".len()..]));
    let abbreviated = || match lower.trim_end().as_bytes() {
        // Requests, queries or tokens, per second, minute, hour or day.
        [count @ .., b'r' | b'q' | b't', b'p', unit] => {
            let period = ["s", "m", "h", "d"].into_iter().find(|name| name.as_bytes() == [*unit]);
            Some((&text[..count.len()], period?))
        }
        // `10Mbps`, which `Amount` refuses by name.
        [.., b'b', b'p', b's'] => Some((text, "s")),
        _ => None,
    };
    text.split_once('/').or_else(abbreviated).or_else(at_per)
}

fn parse_burst(text: &str, max: u64) -> Result<u64, ConfigError> {
    let is_nginx = text.trim_start().starts_with('=');
    let text = text.trim_start().trim_start_matches(['=', ':']);
    if text.to_ascii_lowercase().contains("delay") {
        let what = "the burst alone (nginx's `burst=20 nodelay` is a burst of 21)";
        return Err(expected(what, text, "10r/s burst 21"));
    }
    match Amount::parse(text, "burst")? {
        Amount { numerator: 0, .. } if is_nginx => Ok(1),
        Amount { numerator, denominator: 1 } if numerator <= max => Ok(numerator),
        Amount { denominator: 1, .. } => {
            Err(expected(&format!("a burst of at most {max}"), text, "100/s burst 20"))
        }
        _ => Err(expected("the burst as a whole number", text, "100/s burst 20")),
    }
}

pub(crate) fn parse_period(text: &str) -> Result<Duration, ConfigError> {
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(expected("`min` or `month`, since `M` could mean either", text, "5/15min"));
    }
    // humantime would read `1 5m` as 15 minutes.
    let words: Vec<_> = text.split_whitespace().collect();
    let digit = |c: char| c.is_ascii_digit();
    let splits_a_number =
        words.windows(2).any(|w| w[0].ends_with(digit) && w[1].starts_with(digit));
    // It also wants a number before the unit.
    let one = if text.trim_start().starts_with(char::is_alphabetic) { "1" } else { "" };
    // And it can panic on a sum of 2^64 seconds, which shorter numbers cannot reach in `MAX_LEN`.
    let is_vast = text.split(|c| !digit(c)).any(|number| number.len() > 10);
    (!splits_a_number && !is_vast)
        .then(|| format!("{one}{}", words.join(" ").to_lowercase()))
        .and_then(|period| humantime::parse_duration(&period).ok())
        .ok_or_else(|| {
            expected("a period such as `s`, `min`, `15m`, `hour` or `day`", text, "5/15m")
        })
}
