//! JSON lines, each read in one pass with no tree in between.

use jiter::{Jiter, JiterError, Peek};

use super::batch::{Entry, Part, Parts};
use super::fields::{EXACT_END, FieldName, Meaning, ROLES, Rank, Role};
use super::time::{SECOND, TimeParser};
use super::{Problem, parse_address, split_request};

/// Bounds the stack.
const MAX_DEPTH: u32 = 64;

#[derive(Default)]
pub(super) struct JsonParser {
    pub(super) field_names: Vec<FieldName>,
    /// The fields of the last line, in order. Most lines have the same, and need no look-up.
    fields: Vec<(String, Meaning)>,
    fields_read: usize,
    /// The text that this line has for each role, unless the rank is zero.
    roles: [(Rank, String); ROLES],
    header: String,
}

/// Whose value is being read.
#[derive(Clone, Copy)]
enum Owner {
    /// An index into `fields`.
    Field(usize),
    Header,
}

impl From<JiterError> for Problem {
    fn from(_: JiterError) -> Self {
        Self::BadJson
    }
}

impl JsonParser {
    pub(super) fn new(field_names: Vec<FieldName>) -> Self {
        Self { field_names, ..Self::default() }
    }

    /// `line` starts with `{`.
    pub(super) fn parse(
        &mut self,
        line: &str,
        times: &mut TimeParser,
        parts: &mut Parts,
    ) -> Result<Entry, Problem> {
        self.fields.truncate(std::mem::take(&mut self.fields_read));
        self.roles.iter_mut().for_each(|(rank, _)| *rank = 0);
        let mut json = Jiter::new(line.as_bytes());
        self.read_object(&mut json, false, 0, parts)?;
        json.finish()?;
        self.entry(times, parts)
    }

    fn read_object(
        &mut self,
        json: &mut Jiter<'_>,
        has_headers: bool,
        depth: u32,
        parts: &mut Parts,
    ) -> Result<(), Problem> {
        let mut next = json.known_object()?;
        while let Some(name) = next {
            let owner = if has_headers {
                name.clone_into(&mut self.header);
                Owner::Header
            } else {
                Owner::Field(self.note_field(name))
            };
            let kind = json.peek()?;
            self.read_value(json, kind, owner, depth + 1, parts)?;
            next = json.next_key()?;
        }
        Ok(())
    }

    /// Returns its index.
    fn note_field(&mut self, name: &str) -> usize {
        let nth = self.fields_read;
        self.fields_read += 1;
        let mut field = || (name.to_owned(), Meaning::of(name, &mut self.field_names));
        match self.fields.get_mut(nth) {
            Some((known, _)) if known == name => {}
            Some(other) => *other = field(),
            None => self.fields.push(field()),
        }
        nth
    }

    fn read_value(
        &mut self,
        json: &mut Jiter<'_>,
        kind: Peek,
        owner: Owner,
        depth: u32,
        parts: &mut Parts,
    ) -> Result<(), Problem> {
        let text = match kind {
            Peek::String => json.known_str()?,
            Peek::Null => return Ok(json.known_null()?),
            Peek::True | Peek::False => ["false", "true"][usize::from(json.known_bool(kind)?)],
            Peek::Array | Peek::Object if depth > MAX_DEPTH => return Err(Problem::BadJson),
            // Caddy lists the lines of each header.
            Peek::Array => {
                let mut next = json.known_array()?;
                while let Some(kind) = next {
                    self.read_value(json, kind, owner, depth + 1, parts)?;
                    next = json.array_step()?;
                }
                return Ok(());
            }
            // Only objects about the request are entered, since the response has the same fields.
            Peek::Object => {
                let name = if let Owner::Field(nth) = owner { &*self.fields[nth].0 } else { "" };
                let is = |wanted: &str| name.eq_ignore_ascii_case(wanted);
                let has_headers = is("headers");
                return if has_headers || ["request", "req", "http"].into_iter().any(is) {
                    self.read_object(json, has_headers, depth, parts)
                } else {
                    Ok(json.known_skip(kind)?)
                };
            }
            _ => str::from_utf8(json.known_number_bytes(kind)?).map_err(|_| Problem::BadJson)?,
        };
        let Owner::Field(nth) = owner else {
            parts.push(Part::Header, &self.header, text);
            return Ok(());
        };
        match self.fields[nth].1 {
            Meaning::Text(part, ref name) => parts.push(part, name, text),
            Meaning::Role(role, rank) => {
                let (best, found) = &mut self.roles[role as usize];
                if rank > *best && !matches!(text, "" | "-") {
                    *best = rank;
                    text.clone_into(found);
                }
            }
        }
        Ok(())
    }

    fn entry(&self, times: &mut TimeParser, parts: &mut Parts) -> Result<Entry, Problem> {
        let rank = |role: Role| self.roles[role as usize].0;
        let text = |role: Role| (rank(role) > 0).then(|| &*self.roles[role as usize].1);
        // A server's own messages often share a stream with its access log.
        let of_a_request = [Role::Address, Role::Uri, Role::RequestLine, Role::Status];
        if rank(Role::Level) > 0 && of_a_request.into_iter().all(|role| rank(role) == 0) {
            return Err(Problem::NoRequest);
        }
        let mut time = times.parse(text(Role::Time).ok_or(Problem::NoTime)?)?;
        // A limit sees a request when it starts.
        if rank(Role::Time) == EXACT_END
            && let Some(Ok(seconds @ 0.0..86_400.0)) = text(Role::Duration).map(str::parse::<f64>)
        {
            time -= (seconds * SECOND as f64 + 0.5) as u64;
        }

        let (request, method, uri) = (text(Role::RequestLine), text(Role::Method), text(Role::Uri));
        let (method, uri) = match (request.map(split_request), method, uri) {
            // It is what the client sent. nginx's `uri` is what it was rewritten to.
            (Some(Ok(sent)), ..) if rank(Role::Uri) < Rank::MAX => sent,
            // Some logs call the path the request.
            (Some(Err(_)), Some(method), None) => (method, request.unwrap_or("")),
            (Some(Err(problem)), None, None) => return Err(problem),
            _ => (method.unwrap_or(""), uri.unwrap_or("")),
        };
        parts.push(Part::Method, "", method);
        match text(Role::Query).filter(|_| !uri.contains('?')) {
            Some(query) => {
                parts.push(Part::Uri, "", &[uri, "?", query.trim_start_matches('?')].concat());
            }
            None => parts.push(Part::Uri, "", uri),
        }
        parts.push(Part::Tier, "", text(Role::Tier).unwrap_or(""));
        Ok(Entry {
            time,
            address: text(Role::Address).and_then(|text| parse_address(text.trim_ascii())),
            status: text(Role::Status).and_then(|status| whole(status)?.try_into().ok()),
            cost: text(Role::Cost).map_or(Some(1), whole).ok_or(Problem::BadCost)?,
        })
    }
}

/// Some loggers write every number with a fraction.
fn whole(number: &str) -> Option<u64> {
    number.strip_suffix(".0").unwrap_or(number).parse().ok()
}
