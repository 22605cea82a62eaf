//! What can be a key, and how it becomes the fixed-size fingerprint that a table holds.

mod fingerprint;
mod text;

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

    #[doc(hidden)]
    fn to_text(&self, text: &mut String) {
        text::write_hashed(self, text);
    }

    /// The key that has this fingerprint, or whose text this may be.
    #[doc(hidden)]
    fn recover(_: Fingerprint, _: &Seeds, _text: Option<&str>) -> Option<Self>
    where
        Self: Sized,
    {
        None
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

    #[doc(hidden)]
    fn write_text(&self, text: &mut String) {
        text::write_hashed(self, text);
    }
}

/// Tells [`AsKey`] about `K`, in a way that an implementation cannot overrule.
pub trait FormOf<K> {
    const KEY_BITS: Option<u32>;

    fn key_of(fingerprint: Fingerprint, seeds: &Seeds, text: Option<&str>) -> Option<K>;
}

impl<K: KeyType, Form: ?Sized> FormOf<K> for Form {
    const KEY_BITS: Option<u32> = K::BITS;

    fn key_of(fingerprint: Fingerprint, seeds: &Seeds, text: Option<&str>) -> Option<K> {
        K::found(fingerprint, seeds, text)
    }
}

/// A [`Key`], or a type that is made of keys.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a key",
    note = "derive `Hash` and add `impl tickgate::Key for {Self} {{}}`, or use `tickgate::Hashed<{Self}>`"
)]
pub trait KeyType: Sized {
    const BITS: Option<u32> = None;

    fn found(_: Fingerprint, _: &Seeds, _text: Option<&str>) -> Option<Self> {
        None
    }
}

impl<K: Key> KeyType for K {
    const BITS: Option<u32> = K::EXACT_BITS;

    fn found(fingerprint: Fingerprint, seeds: &Seeds, text: Option<&str>) -> Option<Self> {
        K::recover(fingerprint, seeds, text)
    }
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

            fn write_text(&self, text: &mut String) {
                K::to_text(self, text);
            }
        }
    )*};
}
by_value_or_reference!(K, &K);

macro_rules! compounds {
    ($($compound:ty, $of_forms:ty, $parts:pat => $($key:ident $form:ident $part:ident),*;)*) => {$(
        impl<$($key),*> KeyType for $compound {}

        impl<$($key, $form: AsKey<$key>),*> AsKey<$compound> for $of_forms {
            fn write_text(&self, text: &mut String) {
                #[allow(irrefutable_let_patterns, reason = "all but an `Option`")]
                if let $parts = self {
                    $($part.write_text(text);)*
                }
            }
        }

        impl<$($key, $form: AsKey<$key>),*> AsKey<$compound> for &$of_forms {
            fn write_text(&self, text: &mut String) {
                AsKey::<$compound>::write_text(*self, text);
            }
        }
    )*};
}
compounds! {
    Option<A>, Option<Fa>, Some(a) => A Fa a;
    (A, B), (Fa, Fb), (a, b) => A Fa a, B Fb b;
    (A, B, C), (Fa, Fb, Fc), (a, b, c) => A Fa a, B Fb b, C Fc c;
    (A, B, C, D), (Fa, Fb, Fc, Fd), (a, b, c, d) => A Fa a, B Fb b, C Fc c, D Fd d;
}

macro_rules! strings {
    ($($key:ty, $bytes:ident: $($form:ty),*;)*) => {$(
        impl Key for $key {
            fn recover(_: Fingerprint, _: &Seeds, text: Option<&str>) -> Option<Self> {
                Some(text?.$bytes().into())
            }
        }
        $(impl AsKey<$key> for $form {})*
    )*};
}
strings! {
    String, to_owned: &str, &&str, Cow<'_, str>, &Cow<'_, str>;
    Box<str>, to_owned: &str;
    Arc<str>, to_owned: &str;
    Vec<u8>, as_bytes: &[u8];
    Box<[u8]>, as_bytes: &[u8];
}
impl Key for &str {}
impl<const N: usize> AsKey<Vec<u8>> for &[u8; N] {}

macro_rules! parsed {
    ($key:ty) => {
        impl Key for $key {
            fn to_text(&self, text: &mut String) {
                text::write_part(self, text);
            }

            fn recover(_: Fingerprint, _: &Seeds, text: Option<&str>) -> Option<Self> {
                text?.parse().ok()
            }
        }
    };
}
parsed!(SocketAddr);
#[cfg(feature = "__request")]
parsed!(http::Method);

/// Each line gives the types, their size, the way to a fingerprint, and the way back.
macro_rules! exact {
    ($($($key:ty),* => $bits:literal, |$value:ident, $seeds:ident| $there:expr, $back:expr;)*) => {$($(
        impl Key for $key {
            const EXACT_BITS: Option<u32> = Some($bits);

            #[inline(always)]
            fn to_fingerprint(&self, $seeds: &Seeds) -> Fingerprint {
                let $value = self;
                $there
            }

            fn to_text(&self, text: &mut String) {
                text::write_part(format_args!("{self:?}"), text);
            }

            fn recover($value: Fingerprint, $seeds: &Seeds, _: Option<&str>) -> Option<Self> {
                Some($back)
            }
        }
    )*)*};
}
exact! {
    u64 => 64, |key, seeds| seeds.narrow(*key), seeds.exact_key(key)? as Self;
    u8, u16, u32, usize, i8, i16, i32, i64, isize
        => 64, |key, seeds| seeds.narrow(*key as u64), seeds.exact_key(key)? as Self;
    char => 64, |key, seeds| seeds.narrow(*key as u64), char::from_u32(seeds.exact_key(key)? as u32)?;
    bool => 64, |key, seeds| seeds.narrow(*key as u64), seeds.exact_key(key)? != 0;
    u128 => 128, |key, seeds| seeds.wide(*key), seeds.exact_key(key)?;
    i128 => 128, |key, seeds| seeds.wide(*key as u128), seeds.exact_key(key)? as Self;
    [u8; 16] => 128, |key, seeds| seeds.wide(u128::from_le_bytes(*key)), seeds.exact_key(key)?.to_le_bytes();
    Ipv4Addr => 64, |key, seeds| seeds.narrow(key.to_bits().into()), Self::from_bits(seeds.exact_key(key)? as u32);
    Ipv6Addr => 128, |key, seeds| seeds.wide(key.to_bits()), Self::from_bits(seeds.exact_key(key)?);
    // Nearly all that a server meets are IPv4, or are grouped by /64.
    IpAddr => 64, |key, seeds| seeds.address(key), seeds.exact_address(key)?;
}

/// The name of a type with no paths in it, such as `(String, IpAddr)`, which outlasts a move of the
/// type to another module.
pub(crate) fn short_type_name<K>() -> String {
    let pieces =
        std::any::type_name::<K>().split_inclusive(|c: char| !c.is_alphanumeric() && c != '_');
    pieces.filter(|piece| !piece.ends_with(':')).collect()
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
