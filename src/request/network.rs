//! Addresses and networks of both families, as 128-bit numbers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::{IpNet, Ipv6Net};

use super::quoted;
use crate::ConfigError;

/// `::ffff:0:0/96` holds the IPv4 addresses.
const MAPPED: u128 = 0xffff;
/// `64:ff9b::/96`, where a NAT64 gateway puts the IPv4 addresses (RFC 6052).
const NAT64: u128 = 0x64_ff9b << 64;
const MAPPED_PREFIX: u8 = 96;

/// An address of either family, with IPv4 mapped into IPv6. So both forms of one are equal, and it
/// travels in registers, as an `IpAddr` does not.
#[derive(Clone, Copy, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address(u128);

impl Address {
    #[inline]
    pub(crate) fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::of_ipv4(v4.to_bits()),
            IpAddr::V6(v6) => Self(v6.to_bits()),
        }
    }

    /// Not by way of `SocketAddr::ip`, whose result would be copied through memory.
    #[inline]
    pub(crate) fn of_socket(socket: &SocketAddr) -> Self {
        match socket {
            SocketAddr::V4(v4) => Self::of_ipv4(v4.ip().to_bits()),
            SocketAddr::V6(v6) => Self(v6.ip().to_bits()),
        }
    }

    #[inline]
    pub(crate) fn ip(self) -> IpAddr {
        if self.is_ipv4() {
            Ipv4Addr::from_bits(self.0 as u32).into()
        } else {
            Ipv6Addr::from_bits(self.0).into()
        }
    }

    /// The IPv4 address behind a NAT64 one. All of those are in one /64, yet are many clients.
    #[inline]
    pub(super) fn without_nat64(self) -> Self {
        if self.0 >> 32 == NAT64 { Self::of_ipv4(self.0 as u32) } else { self }
    }

    /// Keeps the first `bits`, which may be none.
    #[inline]
    pub(super) fn truncated(self, bits: u8) -> Self {
        Self(self.0 & !u128::MAX.checked_shr(bits.into()).unwrap_or(0))
    }

    #[inline]
    fn of_ipv4(bits: u32) -> Self {
        Self((MAPPED << 32) | u128::from(bits))
    }

    #[inline]
    fn is_ipv4(self) -> bool {
        self.0 >> 32 == MAPPED
    }
}

/// How many leading bits of an address make one client, in each family.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prefixes {
    pub(crate) ipv4: u8,
    pub(crate) ipv6: u8,
}

impl Prefixes {
    #[inline]
    pub(super) fn group(self, address: Address) -> Address {
        match (address.is_ipv4(), self.ipv4) {
            (true, 32) => address,
            (true, bits) => address.truncated(MAPPED_PREFIX + bits),
            (false, _) => address.truncated(self.ipv6),
        }
    }

    /// The key of the one client that `network` is, or lies within.
    pub(crate) fn only_client(self, network: Ipv6Net) -> Option<Address> {
        let [first, last] = [network.network(), network.broadcast()]
            .map(|end| self.group(Address(end.to_bits()).without_nat64()));
        (first == last).then_some(first)
    }
}

/// A set of networks. They are sorted, and none overlaps another.
#[derive(Clone, Debug, Default)]
pub(crate) struct Networks(Vec<Ipv6Net>);

impl Networks {
    pub(crate) fn with(mut self, more: Vec<Ipv6Net>) -> Self {
        self.0.extend(more);
        self.0 = Ipv6Net::aggregate(&self.0);
        self.0.sort();
        self
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn contains(&self, address: Address) -> bool {
        let after = self.0.partition_point(|network| network.addr().to_bits() <= address.0);
        self.0[..after].last().is_some_and(|network| address.0 <= network.broadcast().to_bits())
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
