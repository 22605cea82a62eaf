//! A request's path in its normal form, and the routes that it matches.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::quoted;
use crate::ConfigError;

/// Bounds the depth of `Routes::visit`.
const MAX_SEGMENTS: usize = 64;

/// A path with its escapes decoded, and with no empty segment and no slash at its end.
///
/// Servers differ over `..` and `%2F`: nginx resolves them, and axum takes them as part of a
/// segment. axum also lets a parameter match the empty segment of `//`. So a path that has any of
/// them has several readings.
pub(super) struct Path<'a> {
    pub(super) resolved: Cow<'a, str>,
    others: Vec<String>,
}

impl<'a> Path<'a> {
    pub(super) fn new(sent: &'a str) -> Self {
        let bytes = sent.as_bytes();
        // No early exit, so that the compiler tests many bytes at once.
        let is_odd = bytes.iter().zip(bytes.iter().skip(1)).fold(false, |is_odd, (&a, &b)| {
            is_odd | (b == b'%') | ((a == b'/') & ((b == b'/') | (b == b'.')))
        });
        if is_odd || !sent.starts_with('/') {
            return Self::rewritten(sent);
        }
        let plain = sent.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(sent);
        Self { resolved: plain.into(), others: Vec::new() }
    }

    #[cold]
    fn rewritten(sent: &str) -> Self {
        let decoded = decode(sent);
        let mut kept = Vec::new();
        for segment in segments(&decoded) {
            match segment {
                "." => {}
                ".." => _ = kept.pop(),
                _ => kept.push(segment),
            }
        }
        let resolved = format!("/{}", kept.join("/"));
        let literal = |segment| "/".to_owned() + &decode(segment).replace('/', "%2F");
        let with_empty = sent.strip_prefix('/').unwrap_or(sent).trim_end_matches('/').split('/');
        let mut others: Vec<String> =
            vec![segments(sent).map(literal).collect(), with_empty.map(literal).collect()];
        others.dedup();
        others.retain(|other| !other.is_empty() && *other != resolved);
        Self { resolved: resolved.into(), others }
    }

    pub(super) fn readings(&self) -> impl Iterator<Item = &str> {
        [&*self.resolved].into_iter().chain(self.others.iter().map(String::as_str))
    }
}

fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|segment| !segment.is_empty())
}

fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

/// A pattern such as `/users/{id}/files/{*rest}`.
#[derive(Clone)]
pub(crate) struct Route(Vec<Segment>);

#[derive(Clone)]
enum Segment {
    Literal(Box<str>),
    Any(Box<str>),
    Rest(Box<str>),
}

/// Where a route has a parameter.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    segment: usize,
    is_rest: bool,
}

impl Route {
    pub(crate) fn parse(text: &str) -> Result<Self, ConfigError> {
        let error = |expected: &str| {
            ConfigError::new(format!("expected {expected}, found `{}`", quoted(text)))
        };
        if !text.starts_with('/') {
            return Err(error("a path that starts with `/`"));
        } else if text.contains(['?', '#']) {
            return Err(error("a path with no query (for that, use `has = \"query:NAME\"`)"));
        }
        let mut route = Vec::new();
        for segment in segments(text) {
            if matches!(route.last(), Some(Segment::Rest(_))) {
                return Err(error("`{*name}` only at the end of a path"));
            } else if route.len() == MAX_SEGMENTS {
                return Err(error(&format!("a path of at most {MAX_SEGMENTS} segments")));
            }
            route.push(Segment::parse(segment).ok_or_else(|| {
                error("each segment to be plain text, `{name}` for any one, or `{*name}` for the rest")
            })?);
        }
        Ok(Self(route))
    }

    pub(crate) fn position(&self, parameter: &str) -> Option<Position> {
        self.0.iter().enumerate().find_map(|(segment, kind)| match kind {
            Segment::Any(name) | Segment::Rest(name) if &**name == parameter => {
                Some(Position { segment, is_rest: matches!(kind, Segment::Rest(_)) })
            }
            _ => None,
        })
    }
}

impl Segment {
    /// `*` and `:id` are other routers' wildcards. Taken as text they would silently match nothing.
    fn parse(text: &str) -> Option<Self> {
        let is_plain = |text: &str| {
            !text.contains(['{', '}', '*'])
                && !text.starts_with(':')
                && !["", ".", ".."].contains(&text)
        };
        let Some(name) = text.strip_prefix('{').and_then(|text| text.strip_suffix('}')) else {
            return is_plain(text).then(|| Self::Literal(decode(text).replace('/', "%2F").into()));
        };
        match name.strip_prefix('*') {
            Some(name) => is_plain(name).then(|| Self::Rest(name.into())),
            None => (is_plain(name) && !name.contains(':')).then(|| Self::Any(name.into())),
        }
    }
}

impl Position {
    pub(super) fn in_path(self, path: &str) -> Option<&str> {
        let rest = path[1..].splitn(self.segment + 1, '/').nth(self.segment)?;
        if self.is_rest { Some(rest) } else { rest.split('/').next() }
    }
}

/// A tree of routes by segment, each with values.
///
/// A request is subject to every route that matches. One matchit router cannot tell that: it returns
/// only the best match, refuses `/{id}` beside `/{*rest}`, and allocates to backtrack where text and
/// a parameter overlap. With a router for each limit, every request would pay for the whole file.
#[derive(Clone)]
pub(crate) struct Routes<T> {
    ending_here: Vec<T>,
    with_any_rest: Vec<T>,
    /// Sorted by length first, which spares most comparisons of text.
    literals: Vec<(Box<str>, Self)>,
    any: Option<Box<Self>>,
}

impl<T> Default for Routes<T> {
    fn default() -> Self {
        Self { ending_here: Vec::new(), with_any_rest: Vec::new(), literals: Vec::new(), any: None }
    }
}

impl<T> Routes<T> {
    pub(crate) fn insert(&mut self, route: &Route, value: T) {
        let mut node = self;
        for segment in &route.0 {
            node = match segment {
                Segment::Rest(_) => return node.with_any_rest.push(value),
                Segment::Any(_) => node.any.get_or_insert_default(),
                Segment::Literal(text) => {
                    let at = node.position(text.as_bytes()).unwrap_or_else(|at| {
                        node.literals.insert(at, (text.clone(), Self::default()));
                        at
                    });
                    &mut node.literals[at].1
                }
            };
        }
        node.ending_here.push(value);
    }

    /// Visits the values of every route that matches one of a [`Path`]'s readings.
    pub(super) fn visit(&self, path: &str, visit: &mut impl FnMut(&T)) {
        self.visit_rest(&path.as_bytes()[1..], visit);
    }

    fn visit_rest(&self, mut rest: &[u8], visit: &mut impl FnMut(&T)) {
        let mut node = self;
        loop {
            node.with_any_rest.iter().for_each(&mut *visit);
            if rest.is_empty() {
                return node.ending_here.iter().for_each(visit);
            }
            let end = rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len());
            let literal = node.position(&rest[..end]).ok().map(|at| &node.literals[at].1);
            rest = rest.get(end + 1..).unwrap_or_default();
            node = match (literal, node.any.as_deref()) {
                (None, None) => return,
                (Some(only), None) | (None, Some(only)) => only,
                (Some(literal), Some(any)) => {
                    any.visit_rest(rest, visit);
                    literal
                }
            };
        }
    }

    #[inline]
    fn position(&self, segment: &[u8]) -> Result<usize, usize> {
        self.literals.binary_search_by(|(text, _)| {
            text.len().cmp(&segment.len()).then_with(|| text.bytes().cmp(segment.iter().copied()))
        })
    }
}
