//! The fixed-size stand-in for a key, and the secrets that it is made with.
//!
//! State files hold fingerprints, so nothing here may depend on the machine or change between
//! releases. docs/state-file.md gives the same steps.

use std::array;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ahash::RandomState;
use xxhash_rust::xxh3::xxh3_128_with_secret;

use crate::sync::MODEL;

/// Odd, so that a product with it can be undone.
const MIX: u64 = 0xd6e8_feb8_6659_fd93;
const UNMIX: u64 = 0xcfee444d8b59a89b;
const _: () = assert!(MIX.wrapping_mul(UNMIX) == 1);
/// The least that XXH3 takes.
const SECRET_BYTES: usize = 136;
const WORDS: usize = 4;

/// A key as a table knows it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_debug_implementations, reason = "keys stay out of logs")]
pub struct Fingerprint {
    /// Evenly spread, so it also chooses the key's place.
    pub(crate) hash: u64,
    /// The bits past the first 64.
    pub(crate) rest: u64,
    pub(crate) width: Width,
}

/// How many bits a fingerprint has. Fingerprints of different widths never match.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Width {
    /// The whole of a key of up to 64 bits.
    Narrow,
    /// A 96-bit digest.
    Digest,
    /// The whole of a 128-bit key.
    Wide,
}

impl Width {
    pub(crate) const ALL: [Self; 3] = [Self::Narrow, Self::Digest, Self::Wide];
}

/// One limiter's secrets. Without them nobody can pick keys that crowd or match others.
#[derive(Clone)]
#[expect(missing_debug_implementations, reason = "secrets stay out of logs")]
pub struct Seeds {
    words: [u64; WORDS],
    secret: [u8; SECRET_BYTES],
}

impl Seeds {
    pub(crate) const BYTES: usize = 8 * WORDS + SECRET_BYTES;

    pub(crate) fn new() -> Self {
        // A model must take the same path each time that it runs.
        let source = if MODEL { RandomState::with_seeds(1, 2, 3, 4) } else { RandomState::new() };
        Self::from_bytes(&array::from_fn(|nth| source.hash_one(nth) as u8))
    }

    pub(crate) fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        Self {
            words: array::from_fn(|nth| u64::from_le_bytes(bytes.as_chunks().0[nth])),
            secret: array::from_fn(|nth| bytes[8 * WORDS + nth]),
        }
    }

    pub(crate) fn to_bytes(&self) -> impl Iterator<Item = u8> {
        self.words.into_iter().flat_map(u64::to_le_bytes).chain(self.secret)
    }

    /// The key that `narrow` or `wide` was given.
    pub(super) fn exact_key(&self, Fingerprint { hash, rest, width }: Fingerprint) -> Option<u128> {
        let mixed = hash.rotate_right(32).wrapping_mul(UNMIX) ^ self.words[1];
        let lower = (mixed ^ (mixed >> 32)).wrapping_mul(UNMIX) ^ self.words[0];
        match width {
            Width::Narrow => Some(lower.into()),
            Width::Digest => None,
            Width::Wide => Some(u128::from(rest) << 64 | u128::from(lower ^ self.fold(rest))),
        }
    }

    /// The address that `address` was given.
    pub(crate) fn exact_address(&self, key: Fingerprint) -> Option<IpAddr> {
        let bits = self.exact_key(key)?;
        Some(match (key.width, u32::try_from(bits)) {
            (Width::Narrow, Ok(v4)) => Ipv4Addr::from_bits(v4).into(),
            (Width::Narrow, _) => Ipv6Addr::from_bits(bits << 64).into(),
            _ => Ipv6Addr::from_bits(bits).into(),
        })
    }

    /// Mixes well and loses nothing: every step can be undone, so equal results mean equal keys.
    #[inline(always)]
    fn scramble(&self, key: u64) -> u64 {
        let first = (key ^ self.words[0]).wrapping_mul(MIX);
        // A product's lowest bits mix least, so they go to the middle, which chooses no place.
        (first ^ (first >> 32) ^ self.words[1]).wrapping_mul(MIX).rotate_left(32)
    }

    #[inline(always)]
    fn fold(&self, upper: u64) -> u64 {
        let product = u128::from(upper ^ self.words[2]) * u128::from(self.words[3]);
        (product >> 64) as u64 ^ product as u64
    }

    #[inline(always)]
    pub(super) fn narrow(&self, key: u64) -> Fingerprint {
        Fingerprint { hash: self.scramble(key), rest: 0, width: Width::Narrow }
    }

    /// `rest` is the upper half, and given that, `hash` stands for exactly one lower half.
    #[inline(always)]
    pub(super) fn wide(&self, key: u128) -> Fingerprint {
        let rest = (key >> 64) as u64;
        Fingerprint { hash: self.scramble(key as u64 ^ self.fold(rest)), rest, width: Width::Wide }
    }

    /// An IPv4 address is narrow, and so is an IPv6 /64, unless it would read as an IPv4 one.
    #[inline(always)]
    pub(super) fn address(&self, address: &IpAddr) -> Fingerprint {
        match address {
            IpAddr::V4(v4) => self.narrow(v4.to_bits().into()),
            IpAddr::V6(v6) => match v6.to_bits() {
                bits if bits as u64 == 0 && bits >> 96 != 0 => self.narrow((bits >> 64) as u64),
                bits => self.wide(bits),
            },
        }
    }

    #[inline(always)]
    pub(crate) fn digest(&self, key: &(impl Hash + ?Sized)) -> Fingerprint {
        let mut digester = Digester { secret: &self.secret, sum: 1 };
        key.hash(&mut digester);
        let rest = u64::from((digester.sum >> 64) as u32);
        Fingerprint { hash: digester.sum as u64, rest, width: Width::Digest }
    }
}

/// Hashes each part of a key with XXH3, and joins the results in a way that depends on their order.
struct Digester<'a> {
    secret: &'a [u8; SECRET_BYTES],
    sum: u128,
}

impl Digester<'_> {
    #[inline(always)]
    fn add(&mut self, part: u128) {
        self.sum = self.sum.wrapping_mul(MIX.into()).wrapping_add(part);
    }
}

/// Writes integers in one byte order and size on every machine.
macro_rules! little_endian {
    ($($method:ident($type:ty as $stored:ty)),*) => {$(
        #[inline(always)]
        fn $method(&mut self, value: $type) {
            self.write(&(value as $stored).to_le_bytes());
        }
    )*};
}

impl Hasher for Digester<'_> {
    little_endian!(
        write_u16(u16 as u16),
        write_u32(u32 as u32),
        write_u64(u64 as u64),
        write_u128(u128 as u128),
        write_usize(usize as u64),
        write_isize(isize as i64)
    );

    #[inline(always)]
    fn write_u8(&mut self, byte: u8) {
        // Every string ends with this byte, so it is spared a hash of its own.
        if byte == 0xff { self.add(0) } else { self.write(&[byte]) }
    }

    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        self.add(xxh3_128_with_secret(bytes, self.secret));
    }

    fn finish(&self) -> u64 {
        self.sum as u64
    }
}
