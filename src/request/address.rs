//! Who the client is: the peer, or whom the trusted proxies in front of it say that they heard from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use http::HeaderName;
use ipnet::{IpNet, Ipv6Net};

use super::{Request, quoted};
use crate::ConfigError;

static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static FORWARDED: HeaderName = http::header::FORWARDED;
/// `::ffff:0:0/96` holds the IPv4 addresses.
const MAPPED_PREFIX: u8 = 96;

/// An address of either family, with IPv4 mapped into IPv6. So both forms of one are equal, and it
/// travels in registers, as an `IpAddr` does not.
#[derive(Clone, Copy, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address(u128);

impl Address {
    #[inline(always)]
    pub(crate) fn of(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(v4) => (0xffff << 32) | u128::from(v4.to_bits()),
            IpAddr::V6(v6) => v6.to_bits(),
        })
    }

    #[inline(always)]
    pub(crate) fn ip(self) -> IpAddr {
        if self.is_ipv4() {
            Ipv4Addr::from_bits(self.0 as u32).into()
        } else {
            Ipv6Addr::from_bits(self.0).into()
        }
    }

    #[inline(always)]
    fn is_ipv4(self) -> bool {
        self.0 >> 32 == 0xffff
    }
}

/// How a request's client address is found. By default it is the peer's, with IPv6 grouped by /64.
///
/// A forwarding header counts only if the peer is a trusted proxy. It is read from the right, past
/// every trusted proxy, and an entry that is no address ends the search at the proxy that wrote it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Addressing {
    /// Sorted, and none overlaps another.
    trusted: Vec<Ipv6Net>,
    reads_forwarded: bool,
    ipv6_prefix: u8,
}

impl Default for Addressing {
    fn default() -> Self {
        Self { trusted: Vec::new(), reads_forwarded: false, ipv6_prefix: 64 }
    }
}

impl Addressing {
    /// Trusts these proxies too, each an address or a network such as `10.0.0.0/8`.
    ///
    /// # Errors
    ///
    /// If one is neither.
    #[cfg(feature = "tower")]
    pub fn trust(
        self,
        proxies: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let networks = proxies.into_iter().map(|proxy| parse_network(proxy.as_ref()));
        Ok(self.trust_networks(networks.collect::<Result<_, _>>()?))
    }

    pub(crate) fn trust_networks(mut self, networks: Vec<Ipv6Net>) -> Self {
        self.trusted.extend(networks);
        self.trusted = Ipv6Net::aggregate(&self.trusted);
        self.trusted.sort();
        self
    }

    /// Reads `Forwarded` (RFC 7239) instead of `X-Forwarded-For`. The other is always ignored, since
    /// a proxy that writes one passes the other on as the client sent it.
    pub fn use_forwarded(mut self) -> Self {
        self.reads_forwarded = true;
        self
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
        self.ipv6_prefix = bits;
        Ok(self)
    }

    /// `None` if the server gave no peer.
    #[inline(always)]
    pub(super) fn client(&self, request: &impl Request) -> Option<Address> {
        let peer = request.peer()?;
        Some(self.group(if self.trusted.is_empty() { peer } else { self.behind(peer, request) }))
    }

    /// The key of the one client that `network` is, or lies within.
    #[cfg(feature = "rules")]
    pub(crate) fn only_client(&self, network: Ipv6Net) -> Option<Address> {
        let [first, last] =
            [network.network(), network.broadcast()].map(|end| self.group(Address(end.to_bits())));
        (first == last).then_some(first)
    }

    #[inline(always)]
    fn group(&self, address: Address) -> Address {
        if address.is_ipv4() {
            address
        } else {
            Address(address.0 & (u128::MAX << (128 - self.ipv6_prefix)))
        }
    }

    fn trusts(&self, address: Address) -> bool {
        let after = self.trusted.partition_point(|network| network.addr().to_bits() <= address.0);
        self.trusted[..after]
            .last()
            .is_some_and(|network| address.0 <= network.broadcast().to_bits())
    }

    #[inline(never)]
    fn behind(&self, peer: Address, request: &impl Request) -> Address {
        let header = if self.reads_forwarded { &FORWARDED } else { &X_FORWARDED_FOR };
        let mut entries = request.lines(header).rev().flat_map(|line| from_the_right(line, b','));
        let mut client = peer;
        while self.trusts(client)
            && let Some(entry) = entries.next()
            && let Some(node) =
                if self.reads_forwarded { for_parameter(entry) } else { Some(entry) }
            && let Some(address) = parse_node(node)
        {
            client = Address::of(address);
        }
        client
    }
}

/// Reads `10.0.0.0/8`, or one address. IPv4 is mapped, as in an [`Address`].
pub(crate) fn parse_network(text: &str) -> Result<Ipv6Net, ConfigError> {
    let text = text.trim();
    match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
        Ok(IpNet::V6(network)) => Ok(network),
        Ok(IpNet::V4(v4)) => {
            Ok(Ipv6Net::new_assert(v4.addr().to_ipv6_mapped(), MAPPED_PREFIX + v4.prefix_len()))
        }
        Err(_) => Err(ConfigError::new(format!(
            "expected an address or a network, found `{}`; for example `10.0.0.0/8`",
            quoted(text)
        ))),
    }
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
