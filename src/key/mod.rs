//! What can be a key, and how it becomes the fixed-size fingerprint that a table holds.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hash, Hasher};
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ahash::RandomState;

use crate::sync::MODEL;
use crate::table::Fingerprint;

/// A type that a [`KeyedLimiter`](crate::KeyedLimiter) can tell budgets apart by.
///
/// Integers, IP addresses and `[u8; 16]` (a UUID) are compared exactly. Any other key is compared
/// by a 128-bit digest of its `Hash`, under a secret seed, and is not stored. Tuples of up to four
/// keys are keys too.
///
/// ```
/// use tickgate::{Key, KeyedLimiter, Quota};
///
/// #[derive(Hash)]
/// struct Endpoint { tenant: u32, path: &'static str }
/// impl Key for Endpoint {}
///
/// let limiter = KeyedLimiter::<Endpoint>::new(Quota::per_hour(1));
/// assert!(limiter.check(Endpoint { tenant: 1, path: "/a" }).is_ok());
/// assert!(limiter.check(Endpoint { tenant: 1, path: "/b" }).is_ok());
/// assert!(limiter.check(&Endpoint { tenant: 1, path: "/a" }).is_err());
/// ```
pub trait Key: Hash {
    #[doc(hidden)]
    const WIDE: bool = true;

    #[doc(hidden)]
    #[inline(always)]
    fn to_fingerprint(&self, seeds: &Seeds) -> Fingerprint {
        seeds.digest(self)
    }
}

/// A value that stands for a key of type `K` with no allocation: the key, a reference to it,
/// `&str` for `String`, `&[u8]` for `Vec<u8>`, or a tuple of such values.
///
/// Implement it for a type of your own that hashes as the key does, unless the key is one that is
/// compared exactly.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot stand for a key of type `{K}`",
    note = "for a type of your own, derive `Hash` and add `impl tickgate::Key for {K} {{}}`"
)]
pub trait AsKey<K>: Hash {
    #[doc(hidden)]
    const WIDE: bool = true;

    #[doc(hidden)]
    #[inline(always)]
    fn fingerprint(&self, seeds: &Seeds) -> Fingerprint {
        seeds.digest(self)
    }
}

/// Implements `AsKey<K>` for `K` and for references to it.
macro_rules! by_value_or_reference {
    ($($form:ty),*) => {$(
        impl<K: Key> AsKey<K> for $form {
            const WIDE: bool = K::WIDE;

            #[inline(always)]
            fn fingerprint(&self, seeds: &Seeds) -> Fingerprint {
                K::to_fingerprint(self, seeds)
            }
        }
    )*};
}
by_value_or_reference!(K, &K);

macro_rules! tuples {
    ($(($($key:ident $form:ident),*))*) => {$(
        impl<$($key, $form: AsKey<$key>),*> AsKey<($($key,)*)> for ($($form,)*) {}
        impl<$($key, $form: AsKey<$key>),*> AsKey<($($key,)*)> for &($($form,)*) {}
    )*};
}
tuples!((A Fa, B Fb) (A Fa, B Fb, C Fc) (A Fa, B Fb, C Fc, D Fd));

macro_rules! digested {
    ($($key:ty: $($form:ty),*;)*) => {$(
        impl Key for $key {}
        $(impl AsKey<$key> for $form {})*
    )*};
}
digested! {
    String: &str, &&str, Cow<'_, str>, &Cow<'_, str>;
    Box<str>: &str;
    Arc<str>: &str;
    &str: ;
    Vec<u8>: &[u8];
    Box<[u8]>: &[u8];
    SocketAddr: ;
}
impl<const N: usize> AsKey<Vec<u8>> for &[u8; N] {}

macro_rules! narrow {
    ($($key:ty),* => |$value:ident| $bits:expr) => {$(
        impl Key for $key {
            const WIDE: bool = false;

            #[inline(always)]
            fn to_fingerprint(&self, seeds: &Seeds) -> Fingerprint {
                let $value = *self;
                Fingerprint { hash: seeds.scramble($bits), rest: None }
            }
        }
    )*};
}
narrow!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, char, bool => |value| value as u64);
narrow!(Ipv4Addr => |address| address.to_bits().into());

macro_rules! wide {
    ($($key:ty => $bits:expr;)*) => {$(
        impl Key for $key {
            #[inline(always)]
            fn to_fingerprint(&self, seeds: &Seeds) -> Fingerprint {
                seeds.exact($bits(*self))
            }
        }
    )*};
}
wide! {
    u128 => u128::from;
    i128 => i128::cast_unsigned;
    [u8; 16] => u128::from_ne_bytes;
    Ipv6Addr => Ipv6Addr::to_bits;
}

impl Key for IpAddr {
    #[inline(always)]
    fn to_fingerprint(&self, seeds: &Seeds) -> Fingerprint {
        // Both are read and one is zero, since the family of the next address cannot be predicted.
        // The compiler must not see that, or it puts the branch back.
        let v4 = if let Self::V4(address) = self { address } else { &Ipv4Addr::UNSPECIFIED };
        let v6 = if let Self::V6(address) = self { address } else { &Ipv6Addr::UNSPECIFIED };
        let prefix = if self.is_ipv4() { &seeds.ipv4_prefix } else { &0 };
        let v4 = *black_box(prefix) | (u128::from(u32::from_le_bytes(v4.octets())) << 96);
        seeds.exact(v4 | u128::from_le_bytes(black_box(v6).octets()))
    }
}

/// One limiter's secrets. Without them nobody can pick keys that crowd or match others.
#[derive(Clone)]
#[expect(missing_debug_implementations, reason = "secrets stay out of logs")]
pub struct Seeds {
    words: [u64; 4],
    /// Both families need 129 bits, so IPv4 stands at a secret /96 in the IPv6 multicast range,
    /// which no packet comes from. Little-endian, as the addresses are read.
    ipv4_prefix: u128,
    digests: [RandomState; 2],
}

impl Seeds {
    pub(crate) fn new() -> Self {
        // A model must take the same path each time that it runs.
        let source = if MODEL { RandomState::with_seeds(1, 2, 3, 4) } else { RandomState::new() };
        let word = |nth: u64| source.hash_one(nth);
        let state =
            |nth| RandomState::with_seeds(word(nth), word(nth + 1), word(nth + 2), word(nth + 3));
        Self {
            words: [0, 1, 2, 3].map(word),
            ipv4_prefix: (u128::from(word(4) as u32) << 64) | u128::from(word(5) | 0xff),
            digests: [state(6), state(10)],
        }
    }

    /// Mixes well and loses nothing: every step can be undone, so equal results mean equal keys.
    #[inline(always)]
    fn scramble(&self, key: u64) -> u64 {
        let round = |bits: u64, seed: u64| {
            let product = (bits ^ seed).wrapping_mul(0xd6e8_feb8_6659_fd93);
            product ^ (product >> 32)
        };
        round(round(key, self.words[0]), self.words[1])
    }

    /// `rest` is the upper half, and given that, `hash` stands for exactly one lower half.
    #[inline(always)]
    fn exact(&self, key: u128) -> Fingerprint {
        let upper = (key >> 64) as u64;
        let product = u128::from(upper ^ self.words[2]) * u128::from(self.words[3]);
        let folded = (product >> 64) as u64 ^ product as u64;
        Fingerprint { hash: self.scramble(key as u64 ^ folded), rest: Some(upper) }
    }

    #[inline(always)]
    fn digest(&self, key: &(impl Hash + ?Sized)) -> Fingerprint {
        let mut both =
            BothHashers([self.digests[0].build_hasher(), self.digests[1].build_hasher()]);
        key.hash(&mut both);
        Fingerprint { hash: both.0[0].finish(), rest: Some(both.0[1].finish()) }
    }
}

/// Feeds two hashers in one pass, so that they share the branches on the key's length.
struct BothHashers([ahash::AHasher; 2]);

macro_rules! to_both {
    ($($method:ident($type:ty)),*) => {$(
        #[inline(always)]
        fn $method(&mut self, data: $type) {
            self.0[0].$method(data);
            self.0[1].$method(data);
        }
    )*};
}

impl Hasher for BothHashers {
    to_both!(
        write_u8(u8),
        write_u16(u16),
        write_u32(u32),
        write_u64(u64),
        write_u128(u128),
        write_usize(usize)
    );

    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        if !(16..=48).contains(&bytes.len()) {
            self.0[0].write(bytes);
            return self.0[1].write(bytes);
        }
        // Names, addresses and tokens vary in length, so a branch on it is often mispredicted.
        // Three blocks that overlap cover them all with none.
        self.write_usize(bytes.len());
        for start in [0, (bytes.len() - 16) / 2, bytes.len() - 16] {
            self.write_u128(
                bytes[start..].first_chunk().map_or(0, |block| u128::from_ne_bytes(*block)),
            );
        }
    }

    fn finish(&self) -> u64 {
        self.0[0].finish()
    }
}
