//! The report for a terminal.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use humantime::format_duration;
use indicatif::HumanCount;

use super::{Limit, Report, SkippedLines, counted, printable};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { from, to, .. } = self;
        let (resource, zone) = (printable(&self.resource), self.zone_name());
        writeln!(f, "Replayed `{resource}` from {from} to {to} ({zone})")?;
        writeln!(f, "Refused {}", self.traffic.share_refused())?;
        if self.held > 0 {
            let longest = Duration::from_millis((self.longest_hold_seconds * 1e3).ceil() as u64);
            writeln!(
                f,
                "Held {}, for up to {}",
                counted(self.held, "request"),
                format_duration(longest)
            )?;
        }
        for limit in &self.limits {
            writeln!(f, "\n{}", limit.headline())?;
            self.write_refusals(f, limit)?;
        }
        if !(self.skipped.is_empty() && self.notes.is_empty()) {
            writeln!(f)?;
        }
        self.skipped.iter().try_for_each(|skipped| writeln!(f, "{skipped}"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "Note: {}", printable(note)))
    }
}

impl Report {
    pub(super) fn zone_name(&self) -> String {
        self.from.0.strftime("%:Q").to_string()
    }

    pub(super) fn interval_name(&self) -> String {
        match self.interval_seconds / 86_400 {
            0 => format_duration(Duration::from_secs(self.interval_seconds)).to_string(),
            days => counted(days, "day"),
        }
    }

    fn write_refusals(&self, f: &mut Formatter<'_>, limit: &Limit) -> fmt::Result {
        let traffic = &limit.traffic;
        let worst = traffic.timeline.iter().rev().max_by_key(|interval| interval.refused);
        let (Some(first), Some(last), Some(worst)) =
            (&traffic.first_refusal, &traffic.last_refusal, worst)
        else {
            return Ok(());
        };
        let (most, width) = (HumanCount(worst.refused), self.interval_name());
        writeln!(f, "  From {first} to {last}; most in the {width} from {}: {most}", worst.start)?;
        if !limit.top.is_empty() {
            writeln!(f, "  {:>11}  {:19}  {:19}  client", "refused", "first", "last")?;
        }
        limit.top.iter().try_for_each(|client| {
            let refused =
                format!("{}{}", HumanCount(client.refused), if client.exact { "" } else { "+" });
            writeln!(
                f,
                "  {refused:>11}  {}  {}  {}",
                client.first,
                client.last,
                printable(&client.key)
            )
        })
    }
}

impl Display for SkippedLines {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { cause, first_line, .. } = self;
        let (lines, file) = (counted(self.lines, "line"), printable(&self.first_file));
        write!(f, "Skipped {lines}, first {file}:{first_line}: {cause}")
    }
}
