//! The common and combined formats of nginx and Apache. Braces mark what may be missing:
//!
//! ```text
//! {PREFIX} ADDRESS - USER [TIME] "REQUEST" STATUS BYTES {"REFERER" "AGENT" {"FORWARDED-FOR"}}
//! ```

use std::borrow::Cow;

use memchr::{memchr, memchr_iter, memchr2, memrchr};

use super::batch::{Entry, Part, Parts};
use super::time::TimeParser;
use super::{Problem, parse_address, split_request};

pub(super) fn parse(
    line: &str,
    times: &mut TimeParser,
    parts: &mut Parts,
) -> Result<Entry, Problem> {
    let fields = split(line).ok_or(Problem::UnknownFormat)?;
    let time = times.parse(fields.time)?;
    let (method, uri) = split_request(&fields.request)?;
    parts.push(Part::Method, "", method);
    parts.push(Part::Uri, "", uri);

    let (prefix, client) = split_prefix(fields.client);
    // One word is the host of Apache's `vhost_combined`. More are from syslog or Docker.
    if word(prefix).1.is_empty() {
        parts.push(Part::Header, "host", prefix);
    }
    let (address, rest) = word(client);
    match word(rest).1.trim_ascii() {
        // No name, and Apache's empty name.
        "-" | "\"\"" => {}
        user => parts.push(Part::Value, "user", &unescape(user)),
    }

    let mut rest = fields.headers;
    for name in ["referer", "user-agent", "x-forwarded-for"] {
        let Some(opened) = rest.strip_prefix('"') else { break };
        let (value, after) = quoted(opened).ok_or(Problem::UnknownFormat)?;
        parts.push(Part::Header, name, &value);
        rest = after;
    }
    Ok(Entry { time, address: parse_address(address), status: Some(fields.status), cost: 1 })
}

struct Fields<'a> {
    client: &'a str,
    time: &'a str,
    request: Cow<'a, str>,
    status: u16,
    headers: &'a str,
}

fn split(line: &str) -> Option<Fields<'_>> {
    // A client chooses its user name, brackets and all, but a quote in it is escaped. So the time
    // is found from the quote that follows it.
    let bytes = line.as_bytes();
    let (quote, close) = memchr_iter(b'"', bytes).find_map(|quote| {
        let before = bytes[..quote].trim_ascii_end().strip_suffix(b"]")?;
        Some((quote, before.len()))
    })?;
    let open = memrchr(b'[', &bytes[..close])?;
    let (request, rest) = quoted(&line[quote + 1..])?;
    let (status, rest) = word(rest);
    Some(Fields {
        client: &line[..open],
        time: &line[open + 1..close],
        request,
        status: status.parse().ok().filter(|_| status.len() == 3)?,
        headers: word(rest).1,
    })
}

/// What stands before `ADDRESS -`, and the rest.
fn split_prefix(client: &str) -> (&str, &str) {
    let mut rest = client;
    loop {
        let (this, after) = word(rest);
        // After a comma comes a list of proxies, in which the client is not known.
        if after.is_empty() || this.ends_with(',') {
            return ("", client);
        } else if word(after).0 == "-" {
            let prefix = client[..client.len() - rest.len()].trim_ascii_end();
            let is_prefix = prefix.is_empty() || parse_address(this).is_some();
            return if is_prefix { (prefix, rest) } else { ("", client) };
        }
        rest = after;
    }
}

/// The first word, and what follows the spaces after it.
fn word(text: &str) -> (&str, &str) {
    let end = text.bytes().position(|byte| byte.is_ascii_whitespace()).unwrap_or(text.len());
    (&text[..end], text[end..].trim_ascii_start())
}

/// The text up to the closing quote, and what follows the spaces after it.
fn quoted(text: &str) -> Option<(Cow<'_, str>, &str)> {
    let (mut end, mut has_escapes) = (0, false);
    loop {
        end += memchr2(b'"', b'\\', text.as_bytes().get(end..)?)?;
        if text.as_bytes()[end] == b'"' {
            let value = if has_escapes { unescape(&text[..end]) } else { text[..end].into() };
            return Some((value, text[end + 1..].trim_ascii_start()));
        }
        (end, has_escapes) = (end + 2, true);
    }
}

/// Undoes nginx's `\x22`, and Apache's `\"`, `\\` and `\t`.
fn unescape(text: &str) -> Cow<'_, str> {
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    while let Some(at) = memchr(b'\\', rest) {
        let hex = |digit: u8| char::from(digit).to_digit(16).unwrap_or(0) as u8;
        let (byte, len) = match rest[at + 1..] {
            [b'x', high, low, ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => {
                (hex(high) << 4 | hex(low), 4)
            }
            [byte @ (b'"' | b'\\'), ..] => (byte, 2),
            [b't', ..] => (b'\t', 2),
            _ => (b'\\', 1),
        };
        bytes.extend(&rest[..at]);
        bytes.push(byte);
        rest = &rest[at + len..];
    }
    if bytes.is_empty() {
        return text.into();
    }
    bytes.extend(rest);
    String::from_utf8_lossy(&bytes).into_owned().into()
}
