//! The pieces of a request that keys are made of, and that conditions ask for.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;

use http::HeaderName;
use http::header::{AUTHORIZATION, HOST};

use super::client::{Client, Request};
use super::message::Message;
use super::network::Prefixes;
use super::path::{Path, Position, Routes};

pub(super) type FindText = dyn Fn(&dyn Any) -> Option<Cow<'_, str>> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Part {
    Address(Prefixes),
    Header(HeaderName),
    Bearer,
    #[cfg(feature = "rules")]
    Cookie(Box<str>),
    #[cfg(feature = "rules")]
    Query(Box<str>),
    /// Where each of the limit's routes has the parameter.
    Parameter(Arc<Routes<Position>>),
    Path,
    Method,
    Host,
    Value(Box<str>),
    Closure(Arc<FindText>),
}

/// Why a request has no text for a part.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NoText {
    Missing,
    /// It is not UTF-8, or can be read as two different values. The handler may still accept it.
    Unclear,
}

type Text<'a> = Result<Cow<'a, str>, NoText>;

impl Part {
    /// Never empty.
    pub(super) fn text<'a>(&self, client: &'a Client<'_, impl Request>) -> Text<'a> {
        let (request, message) = (client.request, client.request.message());
        let text = match self {
            Self::Address(prefixes) => {
                client.address().ok().map(|address| prefixes.group(address).ip().to_string().into())
            }
            Self::Header(name) => first_line(message, name)?.map(Cow::from),
            Self::Bearer => first_line(message, &AUTHORIZATION)?.and_then(bearer).map(Cow::from),
            #[cfg(feature = "rules")]
            Self::Cookie(name) => only(cookies(message, name))?.map(trimmed),
            #[cfg(feature = "rules")]
            Self::Query(name) => {
                only(query_values(message.query().unwrap_or(""), name))?.map(trimmed)
            }
            Self::Parameter(routes) => {
                client.path().map_or(Ok(None), |path| parameter(routes, path))?.map(trimmed)
            }
            Self::Path => client.path().map(|path| path.resolved.trim_ascii().into()),
            Self::Method => client.method().map(upper_case),
            Self::Host => host(message).map(normal_host),
            Self::Value(name) => request.value(name).map(trimmed),
            Self::Closure(find) => request.head().and_then(|head| find(head)),
        };
        text.filter(|text| !text.is_empty()).ok_or(NoText::Missing)
    }

    /// The text that a request would have for this part, given as an operator might type it.
    pub(super) fn normal_form<'a>(&self, typed: &'a str) -> Cow<'a, str> {
        match self {
            Self::Path => Path::new(typed).resolved,
            Self::Method if typed.eq_ignore_ascii_case("HEAD") => "GET".into(),
            Self::Method => upper_case(typed),
            Self::Host => normal_host(typed),
            _ => typed.into(),
        }
    }

    pub(super) fn reads_route(&self) -> bool {
        match self {
            #[cfg(feature = "rules")]
            Self::Query(_) => true,
            part => matches!(part, Self::Parameter(_) | Self::Path | Self::Method),
        }
    }
}

/// A key that an operator types is trimmed, so one with spaces around it could never be reset.
fn trimmed<'a>(text: impl Into<Cow<'a, str>>) -> Cow<'a, str> {
    match text.into() {
        Cow::Borrowed(text) => text.trim_ascii().into(),
        Cow::Owned(text) if text.trim_ascii().len() == text.len() => text.into(),
        Cow::Owned(text) => text.trim_ascii().to_owned().into(),
    }
}

/// The first line is the one that handlers read.
fn first_line<'a>(message: &'a impl Message, name: &HeaderName) -> Result<Option<&'a str>, NoText> {
    let line = message.lines(name).next();
    line.map(|line| str::from_utf8(line.trim_ascii()).map_err(|_| NoText::Unclear)).transpose()
}

fn bearer(authorization: &str) -> Option<&str> {
    let (scheme, token) = authorization.split_at_checked("bearer".len())?;
    let is_bearer = scheme.eq_ignore_ascii_case("bearer") && token.starts_with([' ', '\t']);
    is_bearer.then(|| token.trim_ascii())
}

/// Frameworks differ over which of two values they take.
#[cfg(feature = "rules")]
fn only<'a>(
    mut values: impl Iterator<Item = Cow<'a, str>>,
) -> Result<Option<Cow<'a, str>>, NoText> {
    let Some(first) = values.next() else { return Ok(None) };
    if values.all(|other| other == first) { Ok(Some(first)) } else { Err(NoText::Unclear) }
}

/// Each cookie is read alone, so that one which is not UTF-8 does not hide the others.
#[cfg(feature = "rules")]
fn cookies<'a>(message: &'a impl Message, name: &str) -> impl Iterator<Item = Cow<'a, str>> {
    static COOKIE: HeaderName = http::header::COOKIE;
    let pairs = message.lines(&COOKIE).flat_map(|line| line.split(|&byte| byte == b';'));
    pairs.filter_map(move |pair| {
        let cookie = cookie::Cookie::parse_encoded(String::from_utf8_lossy(pair)).ok()?;
        (cookie.name() == name).then(|| match cookie.value_raw() {
            Some(raw) if raw == cookie.value_trimmed() => raw.into(),
            _ => cookie.value_trimmed().to_owned().into(),
        })
    })
}

/// Names are decoded first, so that escapes in the values of others allocate nothing.
#[cfg(feature = "rules")]
fn query_values<'a>(query: &'a str, name: &str) -> impl Iterator<Item = Cow<'a, str>> {
    let decode = |text: &'a str| form_urlencoded::parse(text.as_bytes()).next();
    query.split('&').filter_map(move |pair| {
        let (found, _) = decode(pair.split('=').next()?)?;
        if found == name { Some(decode(pair)?.1) } else { None }
    })
}

/// Where the readings of a path disagree, a client could show us one value and the handler another.
fn parameter<'a>(routes: &Routes<Position>, path: &'a Path<'_>) -> Result<Option<&'a str>, NoText> {
    let mut values = path.readings().filter_map(|reading| {
        let mut found = None;
        routes.visit(reading, &mut |position| found = found.or_else(|| position.in_path(reading)));
        found.filter(|value| !value.is_empty())
    });
    let Some(first) = values.next() else { return Ok(None) };
    // `a%2Fb` is also read as `a/b` or `a`. Those share a budget, so none buys a new one.
    let agrees = |other: &str| {
        let other = other.replace("%2F", "/");
        let mut theirs = other.split('/').filter(|piece| !["", "."].contains(piece));
        first.replace("%2F", "/").split('/').all(|piece| theirs.next() == Some(piece))
    };
    if values.all(agrees) { Ok(Some(first)) } else { Err(NoText::Unclear) }
}

pub(super) fn host(message: &impl Message) -> Option<&str> {
    message.authority().or_else(|| first_line(message, &HOST).ok()?)
}

/// In lower case, with no port and no dot at its end.
pub(crate) fn normal_host(host: &str) -> Cow<'_, str> {
    let has_port = |(_, port): &(&str, &str)| port.bytes().all(|byte| byte.is_ascii_digit());
    let name = host.rsplit_once(':').filter(has_port).map_or(host, |(name, _)| name);
    let name = name.trim_end_matches('.');
    if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
        name.to_ascii_lowercase().into()
    } else {
        name.into()
    }
}

fn upper_case(text: &str) -> Cow<'_, str> {
    if text.bytes().any(|byte| byte.is_ascii_lowercase()) {
        text.to_ascii_uppercase().into()
    } else {
        text.into()
    }
}
