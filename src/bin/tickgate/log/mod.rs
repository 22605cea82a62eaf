//! Reading one line of an access log. The fuzz target includes this folder, so it uses nothing else
//! of the command.

mod batch;
mod combined;
mod fields;
mod json;
mod time;

use std::net::{IpAddr, SocketAddr};

use jiff::tz::TimeZone;

pub use batch::{Batch, Line, Origin, Part};
pub use fields::FieldName;
pub use time::{SECOND, UnixNanos};

/// Why a line was left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Problem {
    UnknownFormat,
    NotText,
    TooLong,
    BadJson,
    NoTime,
    BadTime,
    NoZone,
    BadCost,
    NoRequest,
    NoAddress,
    NoRoute,
    Late,
}

impl Problem {
    pub fn cause(self) -> &'static str {
        match self {
            Self::UnknownFormat => "not a whole line in the common, combined or JSON format",
            Self::NotText => "not lines of UTF-8 text; only gzip is unpacked, and lines end in LF",
            Self::TooLong => "over 64 KiB",
            Self::BadJson => "not one JSON object",
            Self::NoTime => "no field for the time; name it with `--field time=NAME`",
            Self::BadTime => "not a time from 1990 to 2099 in ISO 8601, Unix or log format",
            Self::NoZone => "a time with no offset; give `--time-zone`",
            Self::BadCost => "the cost is not a whole number",
            Self::NoRequest => "not an HTTP request, so no limit would have seen it",
            Self::NoAddress => {
                "no IP address, which a limit needs; in JSON, `--field address=NAME`"
            }
            Self::NoRoute => "no method or URI, which a limit needs; name them with `--field`",
            Self::Late => "too far out of order; give each log as a file, or raise `--sort-buffer`",
        }
    }
}

/// Reads lines in any of the formats, which may be mixed.
pub struct Parser {
    times: time::TimeParser,
    json: json::JsonParser,
}

impl Parser {
    /// `zone` is for times that have no offset.
    pub fn new(zone: Option<TimeZone>, field_names: Vec<FieldName>) -> Self {
        Self { times: time::TimeParser::new(zone), json: json::JsonParser::new(field_names) }
    }

    /// Adds the line's request to `batch`, and returns its time. A blank line adds nothing.
    pub fn parse(
        &mut self,
        line: &[u8],
        origin: Origin,
        batch: &mut Batch,
    ) -> Result<Option<UnixNanos>, Problem> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        if line.is_empty() {
            return Ok(None);
        } else if memchr::memchr2(b'\0', b'\r', line).is_some() {
            return Err(Problem::NotText);
        }
        // The strict check is several times as fast, and nearly always passes.
        let line = simdutf8::basic::from_utf8(line)
            .map_or_else(|_| String::from_utf8_lossy(line), Into::into);
        let entry = batch.add(origin, |parts| match line.starts_with('{') {
            true => self.json.parse(&line, &mut self.times, parts),
            false => combined::parse(&line, &mut self.times, parts),
        })?;
        Ok(Some(entry.time))
    }

    /// A field that the user named, and that no line so far has had.
    pub fn unseen_field(&self) -> Option<&str> {
        self.json.field_names.iter().find(|field| !field.was_seen).map(|field| &*field.name)
    }
}

/// An address, with or without a port.
fn parse_address(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| Some(text.parse::<SocketAddr>().ok()?.ip()))
}

/// The method and the target of `GET /path HTTP/1.1`.
fn split_request(request: &str) -> Result<(&str, &str), Problem> {
    let method_len = request.bytes().take_while(|&b| b.is_ascii_alphabetic() || b == b'-').count();
    let (method, rest) = request.split_at(method_len);
    let rest = rest.strip_prefix(' ').filter(|_| method_len > 0).ok_or(Problem::NoRequest)?;
    let target = match rest.bytes().rposition(|byte| byte == b' ') {
        Some(at) if rest[at..].starts_with(" HTTP/") => &rest[..at],
        _ if rest.starts_with('/') => rest,
        _ => return Err(Problem::NoRequest),
    };
    Ok((method, target))
}
