//! JSON lines, with the field names of nginx, Caddy, Envoy and Traefik, or the user's own.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::batch::{Entry, Part, Parts};
use super::time::{self, SECOND, TimeParser};
use super::{Problem, parse_address, split_request};

/// What a field tells of the request.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Time,
    Address,
    Method,
    Uri,
    Status,
    Tier,
    Cost,
    RequestLine,
    Query,
    Level,
    Duration,
}

const ROLES: usize = Role::Duration as usize + 1;

/// Of the fields that have one role, the one with the highest rank is used.
type Rank = u8;
/// The rank of a time that is exact, and was taken when the response ended.
const EXACT_END: Rank = 3;

fn usual_role(name: &str) -> Option<(Role, Rank)> {
    Some(match name {
        "msec" => (Role::Time, EXACT_END),
        "start_time" | "startutc" => (Role::Time, 2),
        "time" | "time_iso8601" | "time_local" | "timestamp" | "@timestamp" | "ts" => {
            (Role::Time, 1)
        }
        "remote_addr" | "remote_ip" | "downstream_remote_address" => (Role::Address, 2),
        "client_ip" | "clientip" | "clienthost" | "remoteip" | "ip" => (Role::Address, 1),
        "method" | "request_method" | "requestmethod" => (Role::Method, 1),
        "request_uri" => (Role::Uri, 2),
        "uri" | "path" | "url" | "requestpath" | "x-envoy-origin-path" => (Role::Uri, 1),
        "status" | "status_code" | "response_code" | "downstreamstatus" => (Role::Status, 1),
        "request" => (Role::RequestLine, 1),
        "args" | "query" | "query_string" => (Role::Query, 1),
        "level" => (Role::Level, 1),
        "request_time" => (Role::Duration, 1),
        _ => return None,
    })
}

fn header_name(name: &str) -> Option<Cow<'_, str>> {
    Some(match name {
        "host" | "http_host" | "authority" | ":authority" | "requesthost" => "host".into(),
        "user_agent" | "http_user_agent" | "user-agent" => "user-agent".into(),
        "referer" | "http_referer" | "referrer" => "referer".into(),
        "x_forwarded_for" | "http_x_forwarded_for" | "x-forwarded-for" => "x-forwarded-for".into(),
        // Traefik's `request_User-Agent`.
        _ if name.starts_with("request_") && name.contains('-') => name["request_".len()..].into(),
        _ => name.strip_prefix("http_")?.replace('_', "-").into(),
    })
}

/// The user's own name for a field, as `ROLE=NAME`.
#[derive(Clone, Debug)]
pub struct FieldName {
    role: Role,
    pub(super) name: String,
    pub(super) was_seen: bool,
}

impl FromStr for FieldName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (role, name) = text.split_once('=').ok_or("expected ROLE=NAME, such as `time=when`")?;
        let role = match &*role.trim().to_ascii_lowercase() {
            "time" => Role::Time,
            "address" => Role::Address,
            "method" => Role::Method,
            "uri" => Role::Uri,
            "status" => Role::Status,
            "tier" => Role::Tier,
            "cost" => Role::Cost,
            _ => return Err("expected the role time, address, method, uri, status, tier or cost"),
        };
        Ok(Self { role, name: name.trim().to_ascii_lowercase(), was_seen: false })
    }
}

pub(super) fn parse(
    line: &str,
    field_names: &mut [FieldName],
    times: &mut TimeParser,
    parts: &mut Parts,
) -> Result<Entry, Problem> {
    let mut found = Found { field_names, parts, roles: Default::default() };
    let mut json = serde_json::Deserializer::from_str(line);
    let read =
        Field { found: &mut found, name: "request", is_header: false }.deserialize(&mut json);
    read.and_then(|()| json.end()).map_err(|_| Problem::BadJson)?;
    found.into_entry(times)
}

enum Scalar<'a> {
    Text(Cow<'a, str>),
    Whole(u64),
    Number(f64),
}

impl Scalar<'_> {
    fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => (**text).into(),
            Self::Whole(number) => number.to_string().into(),
            Self::Number(number) => number.to_string().into(),
        }
    }

    fn whole(&self) -> Option<u64> {
        if let Self::Whole(number) = self { Some(*number) } else { self.text().parse().ok() }
    }
}

/// The fields of one line. Headers and values go straight to `parts`.
struct Found<'a, 'de> {
    field_names: &'a mut [FieldName],
    parts: &'a mut Parts,
    roles: [(Rank, Option<Scalar<'de>>); ROLES],
}

impl<'de> Found<'_, 'de> {
    fn add(&mut self, name: &str, value: Scalar<'de>) {
        if matches!(&value, Scalar::Text(text) if matches!(&**text, "" | "-")) {
            return;
        }
        let lower: Cow<'_, str> = match name.bytes().any(|byte| byte.is_ascii_uppercase()) {
            true => name.to_ascii_lowercase().into(),
            false => name.into(),
        };
        let chosen = self.field_names.iter_mut().find(|field| field.name == lower).map(|field| {
            field.was_seen = true;
            (field.role, Rank::MAX)
        });
        if let Some((role, rank)) = chosen.or_else(|| usual_role(&lower)) {
            if rank > self.roles[role as usize].0 {
                self.roles[role as usize] = (rank, Some(value));
            }
        } else if let Some(header) = header_name(&lower) {
            self.parts.push(Part::Header, &header, &value.text());
        } else {
            let name = if name == "remote_user" { "user" } else { name };
            self.parts.push(Part::Value, name, &value.text());
        }
    }

    fn into_entry(self, times: &mut TimeParser) -> Result<Entry, Problem> {
        let get = |role: Role| self.roles[role as usize].1.as_ref();
        let text = |role| get(role).map(Scalar::text);
        // A server's own messages often share a stream with its access log.
        let of_a_request = [Role::Address, Role::Uri, Role::RequestLine, Role::Status];
        if get(Role::Level).is_some() && of_a_request.into_iter().all(|role| get(role).is_none()) {
            return Err(Problem::NoRequest);
        }
        let mut time = match get(Role::Time).ok_or(Problem::NoTime)? {
            Scalar::Text(text) => times.parse(text),
            Scalar::Whole(number) => time::from_number(*number as f64),
            Scalar::Number(number) => time::from_number(*number),
        }?;
        // A limit sees a request when it starts.
        if self.roles[Role::Time as usize].0 == EXACT_END
            && let Some(Ok(seconds @ 0.0..86_400.0)) = text(Role::Duration).map(|it| it.parse())
        {
            time -= (seconds * SECOND as f64).round() as u64;
        }

        let request = text(Role::RequestLine);
        let (method, uri) = (text(Role::Method), text(Role::Uri));
        let (method, uri) = match (request.as_deref().map(split_request), &method, &uri) {
            // It is what the client sent. nginx's `uri` is what it was rewritten to.
            (Some(Ok(sent)), ..) if self.roles[Role::Uri as usize].0 < Rank::MAX => sent,
            // Some logs call the path the request.
            (Some(Err(_)), Some(method), None) => (&**method, request.as_deref().unwrap_or("")),
            (Some(Err(problem)), None, None) => return Err(problem),
            _ => (method.as_deref().unwrap_or(""), uri.as_deref().unwrap_or("")),
        };
        self.parts.push(Part::Method, "", method);
        match text(Role::Query).filter(|_| !uri.contains('?')) {
            Some(query) => {
                let query = query.trim_start_matches('?');
                self.parts.push(Part::Uri, "", &[uri, "?", query].concat());
            }
            None => self.parts.push(Part::Uri, "", uri),
        }
        self.parts.push(Part::Tier, "", &text(Role::Tier).unwrap_or_default());
        Ok(Entry {
            time,
            address: text(Role::Address).and_then(|text| parse_address(text.trim())),
            status: get(Role::Status).and_then(|status| status.whole()?.try_into().ok()),
            cost: get(Role::Cost).map_or(Some(1), Scalar::whole).ok_or(Problem::BadCost)?,
        })
    }
}

/// Reads the value of the field `name` into `found`, with no tree in between.
struct Field<'a, 'b, 'de> {
    found: &'a mut Found<'b, 'de>,
    name: &'a str,
    is_header: bool,
}

impl<'de> Field<'_, '_, 'de> {
    fn add<E>(self, value: Scalar<'de>) -> Result<(), E> {
        match self.is_header {
            true => self.found.parts.push(Part::Header, self.name, &value.text()),
            false => self.found.add(self.name, value),
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Field<'_, '_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Field<'_, '_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_borrowed_str<E: Error>(self, text: &'de str) -> Result<(), E> {
        self.add(Scalar::Text(text.into()))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.add(Scalar::Text(text.to_owned().into()))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.add(Scalar::Whole(number))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        self.add(Scalar::Number(number))
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<(), E> {
        self.visit_borrowed_str(if flag { "true" } else { "false" })
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    /// Caddy lists the lines of each header.
    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let Self { found, name, is_header } = self;
        while items.next_element_seed(Field { found, name, is_header })?.is_some() {}
        Ok(())
    }

    /// Only objects about the request are entered, since the response has fields of the same names.
    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        if !matches!(self.name, "request" | "req" | "http" | "headers") {
            return IgnoredAny.visit_map(fields).map(drop);
        }
        let is_header = self.name == "headers";
        while let Some(Name(name)) = fields.next_key()? {
            fields.next_value_seed(Field { found: self.found, name: &name, is_header })?;
        }
        Ok(())
    }
}

/// A bare `Cow` would always be copied.
#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);
