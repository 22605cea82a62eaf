//! The names of keys in Redis. They are stored, so any change here needs a new `FORMAT`.

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest::{SHA256, digest};
use smallvec::SmallVec;

use crate::ConfigError;

const FORMAT: u32 = 1;
const MAX_NAME: usize = 128;
/// A key that takes more bytes is held as its digest, so that clients cannot choose how much memory
/// the keys take that are remembered while Redis is down.
const MAX_HELD: usize = 256;
/// Starts such a digest. No part of a key starts so.
const DIGEST: u8 = b'#';
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');
pub(super) const SLOTS: usize = 16_384;

/// A value that a [`SharedLimiter`](super::SharedLimiter) can tell budgets apart by, in the same way
/// on every host and build.
///
/// Text, bytes, integers, IP addresses, and options and tuples of keys are keys, and `()` is the one key of a
/// global limit. Text equals its bytes, and integers of any width are equal if their values are.
///
/// ```
/// use tickgate::redis::{KeyEncoder, Redis, SharedKey, SharedLimiter};
///
/// struct Endpoint { tenant: u32, path: String }
/// impl SharedKey for Endpoint {
///     fn encode(&self, out: &mut KeyEncoder) {
///         (self.tenant, &self.path).encode(out);
///     }
/// }
///
/// let limit = SharedLimiter::new(&Redis::new("redis://localhost")?, "api", tickgate::Quota::per_second(5))?;
/// let endpoint = Endpoint { tenant: 7, path: "/a".into() };
/// assert_eq!(limit.redis_key(endpoint), limit.redis_key((7, "/a")));
/// # Ok::<(), tickgate::ConfigError>(())
/// ```
pub trait SharedKey {
    /// Encodes each part of the key in turn. Parts cannot run together.
    fn encode(&self, out: &mut KeyEncoder);
}

/// Collects the parts of a [`SharedKey`].
#[derive(Clone)]
pub struct KeyEncoder(SmallVec<[u8; 64]>);

impl KeyEncoder {
    #[inline]
    pub(super) fn of(key: impl SharedKey) -> Self {
        let mut out = Self(SmallVec::new());
        key.encode(&mut out);
        if out.0.len() > MAX_HELD {
            out.0 = [DIGEST].into_iter().chain(out.digest().to_be_bytes()).collect();
        }
        out
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// What stands for the key in Redis.
    pub(super) fn digest(&self) -> u128 {
        let start_of = |bytes: &[u8]| u128::from_be_bytes(std::array::from_fn(|nth| bytes[nth]));
        match self.bytes() {
            [DIGEST, held @ ..] => start_of(held),
            parts => start_of(digest(&SHA256, parts).as_ref()),
        }
    }

    #[inline]
    fn part(&mut self, kind: u8, bytes: &[u8]) {
        self.0.push(kind);
        self.0.extend_from_slice(&(bytes.len() as u64).to_be_bytes());
        self.0.extend_from_slice(bytes);
    }
}

impl fmt::Debug for KeyEncoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyEncoder").finish_non_exhaustive()
    }
}

macro_rules! keys {
    ($($($key:ty),* => |$value:pat_param, $out:pat_param| $encode:expr;)*) => {$($(
        impl SharedKey for $key {
            #[inline]
            fn encode(&self, $out: &mut KeyEncoder) {
                let $value = self;
                $encode
            }
        }
    )*)*};
}
keys! {
    () => |_, _| ();
    str, String, Box<str>, Arc<str>, Cow<'_, str> => |text, out| out.part(b's', text.as_bytes());
    [u8], Vec<u8>, Box<[u8]> => |bytes, out| out.part(b's', bytes);
    u8, u16, u32, u64, usize => |value, out| (*value as u128).encode(out);
    i8, i16, i32, i64, isize => |value, out| (*value as i128).encode(out);
    u128 => |value, out| out.part(b'+', &value.to_be_bytes());
    i128 => |value, out| {
        let sign = if *value < 0 { b'-' } else { b'+' };
        out.part(sign, &value.unsigned_abs().to_be_bytes());
    };
    Ipv4Addr => |address, out| out.part(b'a', &address.octets());
    Ipv6Addr => |address, out| out.part(b'a', &address.octets());
    IpAddr => |address, out| match address {
        IpAddr::V4(v4) => v4.encode(out),
        IpAddr::V6(v6) => v6.encode(out),
    };
}

impl<const N: usize> SharedKey for [u8; N] {
    #[inline]
    fn encode(&self, out: &mut KeyEncoder) {
        self[..].encode(out);
    }
}

/// `Some(key)` equals `key`.
impl<K: SharedKey> SharedKey for Option<K> {
    #[inline]
    fn encode(&self, out: &mut KeyEncoder) {
        match self {
            Some(key) => key.encode(out),
            None => out.part(b'n', &[]),
        }
    }
}

impl<K: SharedKey + ?Sized> SharedKey for &K {
    #[inline]
    fn encode(&self, out: &mut KeyEncoder) {
        K::encode(self, out);
    }
}

macro_rules! tuples {
    ($(($($key:ident $nth:tt),*))*) => {$(
        impl<$($key: SharedKey),*> SharedKey for ($($key,)*) {
            #[inline]
            fn encode(&self, out: &mut KeyEncoder) {
                $(self.$nth.encode(out);)*
            }
        }
    )*};
}
tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));

/// What the names of one limit's keys start with.
pub(super) fn stem(prefix: &str, name: &str) -> Result<Arc<str>, ConfigError> {
    if !(1..=MAX_NAME).contains(&name.len()) {
        return Err(ConfigError::new(format!(
            "expected a shared limit's name to have 1 to {MAX_NAME} bytes, found {}",
            name.len()
        )));
    }
    Ok(format!("{prefix}:{FORMAT}:{}:", utf8_percent_encode(name, ESCAPED)).into())
}

/// What the names of the connection's own keys start with. No limit has an empty name.
pub(super) fn own_stem(prefix: &str) -> Arc<str> {
    format!("{prefix}:{FORMAT}::").into()
}

/// Only a digest of the key is written, so it cannot shape the name, and stays out of the server's
/// logs. The braces put all limits on one key in one slot of a cluster.
pub(super) fn write_name(out: &mut String, stem: &str, kind: char, digest: u128) {
    // By hand, since `write!` would take a tenth of a check's time here.
    let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
    let digits = digest.to_be_bytes().map(|byte| [digit(byte >> 4), digit(byte & 15)]);
    out.push_str(stem);
    out.extend([kind, ':', '{']);
    out.push_str(str::from_utf8(digits.as_flattened()).expect("digits are ASCII"));
    out.push('}');
}

/// What a cluster hashes in place of the whole name, as the Redis Cluster specification defines it.
pub(super) fn hash_tag(name: &str) -> Option<&str> {
    let (_, rest) = name.split_once('{')?;
    rest.split_once('}').map(|(tag, _)| tag).filter(|tag| !tag.is_empty())
}

pub(super) fn slot_of(name: &str) -> usize {
    let hashed = hash_tag(name).unwrap_or(name);
    usize::from(crc16::State::<crc16::XMODEM>::calculate(hashed.as_bytes())) % SLOTS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_key_is_held_small_and_keeps_its_name() {
        let (text, mut whole) = ("x".repeat(8_000), KeyEncoder(SmallVec::new()));
        text.encode(&mut whole);
        let held = KeyEncoder::of(&text);
        assert!(!held.0.spilled());
        assert_eq!(held.digest(), whole.digest());
    }
}
