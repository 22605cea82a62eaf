//! Who the client is: the peer, or whom the trusted proxies in front of it say that they heard from.

use std::net::{IpAddr, SocketAddr};

use http::HeaderName;
use http::header::FORWARDED;
use ipnet::Ipv6Net;

use super::message::Message;
use super::network::{Address, Networks, Prefixes, parse_network};
use super::quoted;
use crate::ConfigError;

/// How a request's client address is found. By default it is the peer's, with IPv6 grouped by /64.
///
/// A forwarding header counts only if the peer is a trusted proxy. It is read from the right, past
/// every trusted proxy, and an entry that is no address ends the search at the proxy that wrote it.
///
/// ```
/// use std::net::IpAddr;
/// use tickgate::request::Addressing;
///
/// let addressing = Addressing::default().trust(["10.0.0.0/8"])?.header("CF-Connecting-IP")?;
/// let from_a_log: IpAddr = "2001:db8::7".parse()?;
/// assert_eq!(addressing.key(from_a_log).to_string(), "2001:db8::");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Addressing {
    trusted: Networks,
    header: HeaderName,
    pub(crate) prefixes: Prefixes,
}

impl Default for Addressing {
    fn default() -> Self {
        Self {
            trusted: Networks::default(),
            header: HeaderName::from_static("x-forwarded-for"),
            prefixes: Prefixes { ipv4: 32, ipv6: 64 },
        }
    }
}

impl Addressing {
    /// Trusts these proxies too, each an address or a network such as `10.0.0.0/8`.
    ///
    /// # Errors
    ///
    /// If one is neither.
    pub fn trust(
        self,
        proxies: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let networks = proxies.into_iter().map(|proxy| parse_network(proxy.as_ref()));
        Ok(self.trust_networks(networks.collect::<Result<_, _>>()?))
    }

    pub(crate) fn trust_networks(self, networks: Vec<Ipv6Net>) -> Self {
        Self { trusted: self.trusted.with(networks), ..self }
    }

    /// Reads this header, such as `CF-Connecting-IP`, instead of `X-Forwarded-For`. Only one header
    /// is ever read, since a proxy passes on the others as the client sent them.
    ///
    /// # Errors
    ///
    /// If `name` cannot be the name of a header.
    pub fn header(self, name: &str) -> Result<Self, ConfigError> {
        Ok(Self { header: parse_header_name(name)?, ..self })
    }

    /// Reads `Forwarded` (RFC 7239) instead of `X-Forwarded-For`.
    pub fn use_forwarded(self) -> Self {
        Self { header: FORWARDED, ..self }
    }

    /// Counts the IPv6 addresses that share their first `bits` as one client.
    ///
    /// # Errors
    ///
    /// Unless `bits` is from 1 to 128.
    pub fn ipv6_prefix(mut self, bits: u8) -> Result<Self, ConfigError> {
        if !(1..=128).contains(&bits) {
            return Err(ConfigError::new(format!(
                "expected an IPv6 prefix of 1 to 128 bits, found {bits}; for example 64"
            )));
        }
        self.prefixes.ipv6 = bits;
        Ok(self)
    }

    /// The key under which a limit by address counts this client. Use it to reset or override a
    /// client whose address comes from a log.
    pub fn key(&self, client: impl Into<IpAddr>) -> IpAddr {
        self.prefixes.group(Address::of(client.into()).without_nat64()).ip()
    }

    /// The whole address of the client for which `peer` sent the message.
    #[inline(always)]
    pub(super) fn client(&self, peer: Address, message: &impl Message) -> Address {
        if self.trusted.is_empty() { peer } else { self.behind(peer, message) }.without_nat64()
    }

    #[inline(never)]
    fn behind(&self, peer: Address, message: &impl Message) -> Address {
        let has_parameters = self.header == FORWARDED;
        let mut entries =
            message.lines(&self.header).rev().flat_map(|line| from_the_right(line, b','));
        let mut client = peer;
        while self.trusted.contains(client)
            && let Some(entry) = entries.next()
            && let Some(node) = if has_parameters { for_parameter(entry) } else { Some(entry) }
            && let Some(address) = parse_node(node)
        {
            client = Address::of(address);
        }
        client
    }
}

pub(crate) fn parse_header_name(name: &str) -> Result<HeaderName, ConfigError> {
    HeaderName::try_from(name.trim()).map_err(|_| {
        ConfigError::new(format!(
            "expected the name of a header, found `{}`; for example `x-user-id`",
            quoted(name)
        ))
    })
}

/// The trimmed items of a list that are not empty, last first.
///
/// Quotes are paired from the right too. So a client can neither swallow a proxy's entry with an
/// open quote, nor forge one inside a value that the proxy quotes for it, such as `host`.
fn from_the_right(list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(list);
    let items = std::iter::from_fn(move || {
        let list = rest?;
        let mut is_quoted = false;
        let cut = (0..list.len()).rfind(|&at| {
            let is_escaped = is_quoted && list[..at].ends_with(b"\\");
            is_quoted ^= list[at] == b'"' && !is_escaped;
            list[at] == separator && !is_quoted
        });
        rest = cut.map(|at| &list[..at]);
        Some(list[cut.map_or(0, |at| at + 1)..].trim_ascii())
    });
    items.filter(|item| !item.is_empty())
}

/// The value of the only `for=` in an element of `Forwarded`.
fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    let mut values = from_the_right(element, b';').filter_map(|pair| {
        let (name, value) = pair.split_at_checked("for=".len())?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    let value = values.next().filter(|_| values.next().is_none())?;
    Some(value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\"")).unwrap_or(value))
}

/// An address, with or without brackets and a port. RFC 7239 lets a port be hidden, as `:_name`.
fn parse_node(node: &[u8]) -> Option<IpAddr> {
    let node = str::from_utf8(node).ok()?;
    node.parse().ok().or_else(|| Some(node.parse::<SocketAddr>().ok()?.ip())).or_else(|| {
        let host = node.split_once(":_").map_or(node, |(host, _)| host);
        host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host).parse().ok()
    })
}
