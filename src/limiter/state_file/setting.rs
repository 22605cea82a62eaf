//! A setting in a state file: the algorithm, the count, period and burst, and any options.

use std::time::Duration;

use crate::algorithm::{
    Algorithm, FixedWindow, Gcra, Kind, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket, WarmUp,
};
use crate::error::ConfigError;
use crate::quota::Quota;

/// For a setting that came from `Params::setting`.
pub(super) fn to_text(Algorithm { quota, kind }: Algorithm) -> String {
    let (name, options) = match kind {
        Kind::Bucket { stepped: true, .. } => ("stepped", String::new()),
        #[cfg(feature = "calendar")]
        Kind::FixedWindow { zone } => ("calendar", format!(";{}", zone.name())),
        Kind::SlidingWindow => ("sliding_window", String::new()),
        Kind::SlidingLog => ("sliding_log", String::new()),
        Kind::LeakyBucket { at_once } => ("leaky_bucket", format!(";{at_once}")),
        Kind::WarmUp { period, cold_factor } => ("warm_up", format!(";{period};{cold_factor}")),
        _ => ("gcra", String::new()),
    };
    format!("{name};{};{};{}{options}", quota.count(), quota.period_nanos(), quota.burst())
}

/// `None` if the text makes no sense, and an error for a setting that this build cannot run.
pub(super) fn from_text(text: &str) -> Option<Result<Algorithm, ConfigError>> {
    let parts: Vec<_> = text.split(';').collect();
    let [name, count, period, burst, options @ ..] = &parts[..] else { return None };
    let quota = Quota::checked(count.parse().ok()?, period.parse().ok()?, burst.parse().ok()?)?;
    Some(Ok(match (*name, options) {
        ("gcra", []) => Gcra::new(quota).into(),
        ("stepped", []) => TokenBucket::new(quota).stepped().into(),
        ("calendar", [zone]) => return Some(in_zone(FixedWindow::new(quota), zone)),
        ("sliding_window", []) => SlidingWindow::new(quota).into(),
        ("sliding_log", []) => SlidingLog::new(quota).into(),
        ("leaky_bucket", [at_once]) => {
            LeakyBucket::new(quota).at_once(at_once.parse().ok()?).into()
        }
        ("warm_up", [period, cold_factor]) => {
            let period = Duration::from_nanos(period.parse().ok()?);
            WarmUp::new(quota, period).cold_factor(cold_factor.parse().ok()?).into()
        }
        _ => return None,
    }))
}

#[cfg(feature = "calendar")]
fn in_zone(window: FixedWindow, zone: &str) -> Result<Algorithm, ConfigError> {
    window.in_zone(zone).map(Algorithm::from)
}

#[cfg(not(feature = "calendar"))]
fn in_zone(_: FixedWindow, _: &str) -> Result<Algorithm, ConfigError> {
    Err(ConfigError::new("it holds a calendar window, which needs tickgate's feature `calendar`"))
}
