//! A request, described by any framework or none.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

use http::HeaderName;

use crate::request::{Address, Message, Request};

/// What the rules may need to know of a request.
///
/// ```
/// use tickgate::rules::{Caller, Rules};
///
/// let rules: Rules = r#"
///     limits.login = { quota = "1/hour", key = "value:email", when = { path = "/login" } }
///     resources.site = ["login"]
/// "#.parse()?;
/// let caller = Caller::new().method("POST").values(&[("email", "a@example.com")]);
/// assert!(rules.check("site", &caller.uri("/login?next=/")).is_ok());
/// assert!(rules.check("site", &caller.uri("/%6cogin/")).is_err());
/// assert!(rules.check("site", &caller.uri("/about")).is_ok());
/// # Ok::<(), tickgate::ConfigError>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Caller<'a> {
    peer: Option<Address>,
    method: Option<&'a str>,
    authority: Option<&'a str>,
    path: Option<&'a str>,
    query: Option<&'a str>,
    headers: &'a [(&'a str, &'a str)],
    values: &'a [(&'a str, &'a str)],
    cost: u64,
    is_estimate: bool,
    tier: Option<&'a str>,
}

impl<'a> Caller<'a> {
    /// A request that costs 1, and of which nothing else is known.
    pub const fn new() -> Self {
        Self {
            peer: None,
            method: None,
            authority: None,
            path: None,
            query: None,
            headers: &[],
            values: &[],
            cost: 1,
            is_estimate: false,
            tier: None,
        }
    }

    /// The other end of the connection. If it is a trusted proxy, the client is in the headers.
    #[inline]
    pub fn address(self, peer: impl Into<IpAddr>) -> Self {
        Self { peer: Some(Address::of(peer.into())), ..self }
    }

    /// The method, in any letter case.
    pub const fn method(self, method: &'a str) -> Self {
        Self { method: Some(method), ..self }
    }

    /// The path and query as they were sent, with or without a scheme and host in front.
    #[inline]
    pub fn uri(self, uri: &'a str) -> Self {
        let (mut path, mut query, mut authority) = (uri, None, None);
        if let Some(end) = uri.bytes().position(|byte| byte == b'?' || byte == b'#') {
            path = &uri[..end];
            query = uri[end..].strip_prefix('?').and_then(|rest| rest.split('#').next());
        }
        if !path.starts_with('/')
            && let Some((_, rest)) = path.split_once("://")
        {
            let (user_and_host, rest) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            (authority, path) = (user_and_host.rsplit('@').next(), rest);
        }
        Self { authority, path: Some(path), query, ..self }
    }

    /// Names, in any letter case, and their values.
    pub const fn headers(self, headers: &'a [(&'a str, &'a str)]) -> Self {
        Self { headers, ..self }
    }

    /// What only the application knows, such as the signed-in user. The file calls each `value:NAME`.
    pub const fn values(self, values: &'a [(&'a str, &'a str)]) -> Self {
        Self { values, ..self }
    }

    /// What the request costs. One that costs nothing always passes.
    pub const fn cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    /// As [`cost`](Self::cost), for a cost that [`Pass::tab`](super::Pass::tab) settles afterwards.
    pub const fn estimate(self, cost: u64) -> Self {
        Self { cost, is_estimate: true, ..self }
    }

    /// A limit that has no tier of this name applies its own quota.
    pub const fn tier(self, tier: &'a str) -> Self {
        Self { tier: Some(tier), ..self }
    }
}

impl Default for Caller<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl Message for Caller<'_> {
    fn peer(&self) -> Option<Address> {
        self.peer
    }

    fn lines(&self, name: &HeaderName) -> impl DoubleEndedIterator<Item = &[u8]> {
        let name = name.as_str();
        // Most names are in lower case already, and the exact test is several times as fast.
        let named = self
            .headers
            .iter()
            .filter(move |line| line.0 == name || line.0.eq_ignore_ascii_case(name));
        named.map(|line| line.1.as_bytes())
    }

    fn method(&self) -> Option<&str> {
        self.method
    }

    fn path(&self) -> Option<&str> {
        self.path
    }

    fn query(&self) -> Option<&str> {
        self.query
    }

    fn authority(&self) -> Option<&str> {
        self.authority
    }
}

impl Request for Caller<'_> {
    fn message(&self) -> &impl Message {
        self
    }

    fn cost(&self) -> u64 {
        self.cost
    }

    fn is_estimate(&self) -> bool {
        self.is_estimate
    }

    fn tier(&self) -> Option<&str> {
        self.tier
    }

    fn value(&self, name: &str) -> Option<Cow<'_, str>> {
        self.values.iter().find(|(other, _)| *other == name).map(|(_, value)| (*value).into())
    }
}

impl fmt::Debug for Caller<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Caller").field("cost", &self.cost).finish_non_exhaustive()
    }
}
