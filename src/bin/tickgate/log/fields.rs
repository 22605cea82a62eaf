//! What the name of a JSON field means, to nginx, Caddy, Envoy and Traefik, or to the user.

use std::borrow::Cow;
use std::str::FromStr;

use super::batch::Part;

/// What a field tells of the request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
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

pub(super) const ROLES: usize = Role::Duration as usize + 1;

/// Of the fields that have one role, the one with the highest rank is used.
pub(super) type Rank = u8;
/// The rank of a time that is exact, and was taken when the response ended.
pub(super) const EXACT_END: Rank = 3;

/// Where a field's value goes.
pub(super) enum Meaning {
    Role(Role, Rank),
    Text(Part, String),
}

impl Meaning {
    /// Notes in `chosen` that the name was seen.
    pub(super) fn of(name: &str, chosen: &mut [FieldName]) -> Self {
        let lower = name.to_ascii_lowercase();
        if let Some(field) = chosen.iter_mut().find(|field| field.name == lower) {
            field.was_seen = true;
            Self::Role(field.role, Rank::MAX)
        } else if let Some((role, rank)) = usual_role(&lower) {
            Self::Role(role, rank)
        } else if let Some(header) = header_name(&lower) {
            Self::Text(Part::Header, header.into())
        } else {
            Self::Text(Part::Value, if name == "remote_user" { "user" } else { name }.into())
        }
    }
}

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
