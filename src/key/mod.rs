//! What can be a key, and how it becomes the fixed-size fingerprint that a table holds.

mod fingerprint;

use std::borrow::Cow;
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

pub(crate) use fingerprint::Width;
pub use fingerprint::{Fingerprint, Seeds};

/// A type that a [`KeyedLimiter`](crate::KeyedLimiter) can tell budgets apart by.
///
/// Integers, IP addresses and `[u8; 16]` (a UUID) are compared exactly. Any other key is compared
/// by a 96-bit digest of its `Hash`, under a secret seed, and is not stored. An `Option` of a key,
/// and a tuple of up to four, are keys too. For a type from another crate, use [`Hashed`].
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
    /// The size of the key, if it is compared exactly.
    #[doc(hidden)]
    const EXACT_BITS: Option<u32> = None;

    #[doc(hidden)]
    #[inline(always)]
    fn to_fingerprint(&self, seeds: &Seeds) -> Fingerprint {
        seeds.digest(self)
    }
}

/// A value that stands for a key of type `K` with no allocation: the key, a reference to it,
/// `&str` for `String`, `&[u8]` for `Vec<u8>`, or a tuple or `Option` of such values.
///
/// Implement it for a type of your own that hashes as the key does. For a key that is compared
/// exactly, that does not compile:
///
/// ```compile_fail,E0080
/// use tickgate::{AsKey, KeyedLimiter, Quota};
///
/// #[derive(Hash)]
/// struct UserId(u64);
/// impl AsKey<u64> for UserId {}
///
/// let _ = KeyedLimiter::<u64>::new(Quota::per_hour(1)).check(UserId(7));
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot stand for a key of type `{K}`",
    note = "for a type of your own, derive `Hash` and add `impl tickgate::Key for {K} {{}}`",
    note = "for a type from another crate, use `KeyedLimiter<tickgate::Hashed<{K}>>`"
)]
pub trait AsKey<K>: Hash + FormOf<K> {
    #[doc(hidden)]
    #[inline(always)]
    fn fingerprint(&self, seeds: &Seeds) -> Fingerprint {
        const {
            assert!(
                Self::KEY_BITS.is_none(),
                "integers and addresses are compared exactly, so no other type can stand for one: \
                 pass the number itself, or make your type the key with `impl Key`"
            );
        }
        seeds.digest(self)
    }
}

/// Tells [`AsKey`] about `K`, in a way that an implementation cannot overrule.
pub trait FormOf<K> {
    const KEY_BITS: Option<u32>;
}

impl<K: KeyType, Form: ?Sized> FormOf<K> for Form {
    const KEY_BITS: Option<u32> = K::BITS;
}

/// A [`Key`], or a type that is made of keys.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a key",
    note = "derive `Hash` and add `impl tickgate::Key for {Self} {{}}`, or use `tickgate::Hashed<{Self}>`"
)]
pub trait KeyType {
    const BITS: Option<u32> = None;
}

impl<K: Key> KeyType for K {
    const BITS: Option<u32> = K::EXACT_BITS;
}

/// Makes a key of any type that has `Hash`, with no `impl`. A check takes `&T`.
///
/// ```
/// use std::path::PathBuf;
/// use tickgate::{Hashed, KeyedLimiter, Quota};
///
/// let files = KeyedLimiter::<Hashed<PathBuf>>::new(Quota::per_hour(1));
/// let path = PathBuf::from("/etc/hosts");
/// assert!(files.check(&path).is_ok());
/// assert!(files.check(&path).is_err());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hashed<T>(pub T);

impl<T: Hash> Key for Hashed<T> {}
impl<T: Hash> AsKey<Hashed<T>> for &T {}

/// Implements `AsKey<K>` for `K` and for references to it.
macro_rules! by_value_or_reference {
    ($($form:ty),*) => {$(
        impl<K: Key> AsKey<K> for $form {
            #[inline(always)]
            fn fingerprint(&self, seeds: &Seeds) -> Fingerprint {
                K::to_fingerprint(self, seeds)
            }
        }
    )*};
}
by_value_or_reference!(K, &K);

macro_rules! compounds {
    ($($compound:ty, $of_forms:ty: $($key:ident $form:ident),*;)*) => {$(
        impl<$($key),*> KeyType for $compound {}
        impl<$($key, $form: AsKey<$key>),*> AsKey<$compound> for $of_forms {}
        impl<$($key, $form: AsKey<$key>),*> AsKey<$compound> for &$of_forms {}
    )*};
}
compounds! {
    Option<A>, Option<Fa>: A Fa;
    (A, B), (Fa, Fb): A Fa, B Fb;
    (A, B, C), (Fa, Fb, Fc): A Fa, B Fb, C Fc;
    (A, B, C, D), (Fa, Fb, Fc, Fd): A Fa, B Fb, C Fc, D Fd;
}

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
#[cfg(any(feature = "rules", feature = "tower"))]
digested!(http::Method: ;);
impl<const N: usize> AsKey<Vec<u8>> for &[u8; N] {}

macro_rules! exact {
    ($($($key:ty),* => $bits:literal, |$value:ident, $seeds:ident| $fingerprint:expr;)*) => {$($(
        impl Key for $key {
            const EXACT_BITS: Option<u32> = Some($bits);

            #[inline(always)]
            fn to_fingerprint(&self, $seeds: &Seeds) -> Fingerprint {
                let $value = self;
                $fingerprint
            }
        }
    )*)*};
}
exact! {
    u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, char, bool
        => 64, |key, seeds| seeds.narrow(*key as u64);
    u128, i128 => 128, |key, seeds| seeds.wide(*key as u128);
    [u8; 16] => 128, |key, seeds| seeds.wide(u128::from_le_bytes(*key));
    Ipv4Addr => 64, |key, seeds| seeds.narrow(key.to_bits().into());
    Ipv6Addr => 128, |key, seeds| seeds.wide(key.to_bits());
    // Nearly all that a server meets are IPv4, or are grouped by /64.
    IpAddr => 64, |key, seeds| seeds.address(key);
}

/// A key that is its own fingerprint, so that a model chooses its shard and its slot.
#[cfg(tickgate_loom)]
impl<const N: usize> Key for [u64; N] {
    const EXACT_BITS: Option<u32> = Some(64 * N as u32);

    fn to_fingerprint(&self, _: &Seeds) -> Fingerprint {
        let (rest, width) = self.get(1).map_or((0, Width::Narrow), |&rest| (rest, Width::Wide));
        Fingerprint { hash: self[0], rest, width }
    }
}

impl Width {
    /// The width that keys of type `K` usually have.
    pub(crate) fn of<K: AsKey<K>>() -> Self {
        match K::KEY_BITS {
            None => Self::Digest,
            Some(..=64) => Self::Narrow,
            Some(_) => Self::Wide,
        }
    }
}
