//! What a replay found. It is printed as JSON as it stands, or as text, or drawn.

mod svg;
mod text;

use std::fmt;

use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use serde::{Serialize, Serializer};

use crate::log::{SECOND, UnixNanos};
use crate::tally::{Counts, LimitTally, Tally, Timeline};

#[derive(Serialize)]
pub struct Report {
    resource: String,
    from: Time,
    to: Time,
    interval_seconds: u64,
    #[serde(flatten)]
    traffic: Traffic,
    held: u64,
    longest_hold_seconds: f64,
    limits: Vec<Limit>,
    skipped: Vec<SkippedLines>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Traffic {
    admitted: u64,
    refused: u64,
    first_refusal: Option<Time>,
    last_refusal: Option<Time>,
    timeline: Vec<Interval>,
}

#[derive(Serialize)]
struct Interval {
    start: Time,
    admitted: u64,
    refused: u64,
}

#[derive(Serialize)]
struct Limit {
    name: String,
    shadow: bool,
    clients: u64,
    clients_refused: u64,
    /// Whether the two counts of clients are exact, rather than estimates.
    clients_exact: bool,
    top: Vec<Client>,
    #[serde(flatten)]
    traffic: Traffic,
}

#[derive(Serialize)]
struct Client {
    key: String,
    refused: u64,
    /// If not, there may have been earlier refusals.
    exact: bool,
    first: Time,
    last: Time,
}

#[derive(Serialize)]
pub struct SkippedLines {
    lines: u64,
    cause: &'static str,
    first_file: String,
    first_line: u64,
}

#[derive(Clone)]
struct Time(ZonedDateTime);

/// What the report needs besides the counts.
pub struct Context {
    pub resource: String,
    pub log_names: Vec<String>,
    pub zone: TimeZone,
    pub top: usize,
    pub notes: Vec<String>,
}

impl Report {
    /// # Errors
    ///
    /// With the lines that were skipped, if no request was replayed.
    pub fn new(tally: &Tally, context: Context) -> Result<Self, Vec<SkippedLines>> {
        let skipped = tally.skipped.0.iter().map(|(problem, &(lines, (log, first_line)))| {
            let first_file = context.log_names[log].clone();
            SkippedLines { lines, cause: problem.cause(), first_file, first_line }
        });
        let skipped = skipped.collect();
        let whole = &tally.timeline;
        let Some((from, to)) = whole.span else { return Err(skipped) };
        Ok(Self {
            from: context.time(from),
            to: context.time(to),
            interval_seconds: whole.width() / SECOND,
            traffic: context.traffic(whole, whole),
            held: tally.held,
            longest_hold_seconds: tally.longest_hold.as_secs_f64(),
            limits: tally.limits.iter().map(|limit| context.limit(limit, whole)).collect(),
            skipped,
            resource: context.resource,
            notes: context.notes,
        })
    }

    pub fn json(&self) -> serde_json::Result<String> {
        // JSON escapes only ASCII's controls, and this too is shown in terminals.
        let mut json = String::new();
        for c in serde_json::to_string_pretty(self)?.chars() {
            match c != '\n' && is_unprintable(c) {
                true => (c.encode_utf16(&mut [0; 2]).iter())
                    .for_each(|unit| json += &format!("\\u{unit:04x}")),
                false => json.push(c),
            }
        }
        Ok(json + "\n")
    }
}

impl Context {
    fn time(&self, nanos: UnixNanos) -> Time {
        let time = Timestamp::UNIX_EPOCH + std::time::Duration::from_nanos(nanos);
        Time(time.to_zoned_datetime(self.zone.clone()))
    }

    fn traffic(&self, part: &Timeline, whole: &Timeline) -> Traffic {
        let interval = |(start, Counts { admitted, refused })| Interval {
            start: self.time(start),
            admitted,
            refused,
        };
        let timeline: Vec<_> = part.over(whole).into_iter().map(interval).collect();
        Traffic {
            admitted: timeline.iter().map(|interval| interval.admitted).sum(),
            refused: timeline.iter().map(|interval| interval.refused).sum(),
            first_refusal: part.refusal_span.map(|span| self.time(span.0)),
            last_refusal: part.refusal_span.map(|span| self.time(span.1)),
            timeline,
        }
    }

    fn limit(&self, limit: &LimitTally, whole: &Timeline) -> Limit {
        let top = limit.offenders.top(self.top).into_iter().map(|offender| Client {
            key: offender.key.clone(),
            refused: offender.refused,
            exact: offender.missed == 0,
            first: self.time(offender.first),
            last: self.time(offender.last),
        });
        Limit {
            name: limit.name.clone(),
            shadow: limit.is_shadow,
            // Two estimates may cross.
            clients: limit.clients.count().max(limit.clients_refused.count()),
            clients_refused: limit.clients_refused.count(),
            clients_exact: limit.clients.is_exact(),
            top: top.collect(),
            traffic: self.traffic(&limit.timeline, whole),
        }
    }
}

impl Traffic {
    /// As in "12 of 1,000 requests (1.2%)".
    fn share_refused(&self) -> String {
        let all = self.admitted + self.refused;
        let percent = match 100.0 * self.refused as f64 / all.max(1) as f64 {
            0.0 => String::new(),
            ..0.1 => " (under 0.1%)".into(),
            percent => format!(" ({percent:.1}%)"),
        };
        format!("{} of {}{percent}", indicatif::HumanCount(self.refused), counted(all, "request"))
    }
}

impl Limit {
    /// As in "login: refused 12 of 1,000 requests (1.2%), from 3 of 40 clients".
    fn headline(&self) -> String {
        let name = printable(&self.name);
        if self.clients == 0 {
            return format!("{name}: counted no request");
        }
        let mode = if self.shadow { " in shadow mode," } else { "" };
        let about = if self.clients_exact { "" } else { "about " };
        let from = match self.clients_refused {
            0 => about.to_owned(),
            refused => format!("{} of {about}", indicatif::HumanCount(refused)),
        };
        let (share, clients) = (self.traffic.share_refused(), counted(self.clients, "client"));
        format!("{name}:{mode} refused {share}, from {from}{clients}")
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0.timestamp().display_with_offset(self.0.offset()))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.strftime("%F %T").fmt(f)
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(count), if count == 1 { "" } else { "s" })
}

/// Controls, and whatever else is invisible or reorders the text around it.
fn is_unprintable(c: char) -> bool {
    !matches!(c, '"' | '\'' | '\\') && c.escape_debug().len() > 1
}

/// A client's text, made safe for a terminal and valid in XML.
pub fn printable(text: &str) -> String {
    let show = |c: char| if is_unprintable(c) { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(show).collect()
}
