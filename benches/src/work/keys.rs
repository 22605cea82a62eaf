//! The sets of keys that keyed limiters are asked about.

use std::hash::Hash;
use std::hint::black_box;
use std::net::IpAddr;
use std::sync::Arc;

use fastrand::Rng;

use crate::harness::below;

pub const MILLION: usize = 1_000_000;

/// A set of keys, and how one is picked.
pub trait Keys: Clone + Sync + 'static {
    type Key: tickgate::Key + RateNetKey + Clone + Eq + Hash + Send + Sync + 'static;

    fn count(&self) -> usize;

    fn with<T>(&self, nth: usize, use_key: impl FnOnce(&Self::Key) -> T) -> T;

    #[inline(always)]
    fn pick(&self, random: u64) -> usize {
        let nth = below(self.count(), random);
        // A server has just read its key from the request, so that is in the cache.
        self.with(nth, |key| black_box(ahash::RandomState::with_seed(0).hash_one(key)));
        nth
    }
}

/// Spread over all 64 bits, and worked out so that reading them misses no cache.
#[derive(Clone)]
pub struct Numbers(pub usize);

#[inline(always)]
pub fn number(nth: usize) -> u64 {
    (nth as u64).wrapping_mul(0x2545_f491_4f6c_dd1d)
}

impl Keys for Numbers {
    type Key = u64;

    fn count(&self) -> usize {
        self.0
    }

    #[inline(always)]
    fn with<T>(&self, nth: usize, use_key: impl FnOnce(&u64) -> T) -> T {
        use_key(&number(nth))
    }
}

/// IPv4 addresses, as the `IpAddr`s that a server has.
#[derive(Clone)]
pub struct Ipv4(pub usize);

impl Keys for Ipv4 {
    type Key = IpAddr;

    fn count(&self) -> usize {
        self.0
    }

    #[inline(always)]
    fn with<T>(&self, nth: usize, use_key: impl FnOnce(&IpAddr) -> T) -> T {
        use_key(&IpAddr::from((number(nth) as u32).to_be_bytes()))
    }
}

/// Each doubling of rank gets the same share of requests, as under Zipf's law with exponent 1.
#[derive(Clone)]
pub struct Zipf(pub usize);

impl Keys for Zipf {
    type Key = u64;

    fn count(&self) -> usize {
        self.0
    }

    #[inline(always)]
    fn with<T>(&self, nth: usize, use_key: impl FnOnce(&u64) -> T) -> T {
        use_key(&number(nth))
    }

    #[inline(always)]
    fn pick(&self, random: u64) -> usize {
        let top = self.0 >> below(self.0.ilog2() as usize + 1, random);
        top / 2 + below(top.div_ceil(2), random.rotate_left(32))
    }
}

#[derive(Clone)]
pub struct Listed<K>(Arc<[K]>);

impl Listed<IpAddr> {
    /// Three in four are IPv4.
    pub fn addresses(len: usize) -> Self {
        let mut rng = Rng::with_seed(1);
        let address = |nth: usize| match nth % 4 {
            0 => IpAddr::from((0x2001 << 112 | rng.u128(..) >> 16).to_be_bytes()),
            _ => IpAddr::from((number(nth) as u32).to_be_bytes()),
        };
        Self((0..len).map(address).collect())
    }
}

impl Listed<String> {
    pub fn strings(len: usize) -> Self {
        let mut rng = Rng::with_seed(1);
        Self(
            (0..len)
                .map(|_| (0..rng.usize(20..=40)).map(|_| rng.alphanumeric()).collect())
                .collect(),
        )
    }
}

impl<K: tickgate::Key + RateNetKey + Clone + Eq + Hash + Send + Sync + 'static> Keys for Listed<K> {
    type Key = K;

    fn count(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn with<T>(&self, nth: usize, use_key: impl FnOnce(&K) -> T) -> T {
        use_key(&self.0[nth])
    }
}

/// rate-net's way to check a key with no allocation.
pub trait RateNetKey {
    fn check(&self, limiter: &rate_net::RateLimiter) -> bool;
}

impl RateNetKey for u64 {
    #[inline(always)]
    fn check(&self, limiter: &rate_net::RateLimiter) -> bool {
        limiter.check(*self).is_allow()
    }
}

impl RateNetKey for IpAddr {
    #[inline(always)]
    fn check(&self, limiter: &rate_net::RateLimiter) -> bool {
        limiter.check(*self).is_allow()
    }
}

impl RateNetKey for String {
    #[inline(always)]
    fn check(&self, limiter: &rate_net::RateLimiter) -> bool {
        limiter.check_bytes(self).is_allow()
    }
}
