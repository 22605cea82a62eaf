//! The response fields that tell a client where it stands.

use std::sync::LazyLock;

use http::header::Entry;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::algorithm::Verdict;
use crate::limiter::BudgetRef;
use crate::request::Decided;
use crate::time::{Nanos, SECOND, saturate};

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// The largest integer of a structured field (RFC 9651).
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// Which fields [`RateLimitLayer::fields`](super::RateLimitLayer::fields) adds to responses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fields {
    /// `RateLimit: "per_user";a=19;w=1` and `RateLimit-Policy: "per_user";q=100;w=60`, as in
    /// draft-ietf-httpapi-ratelimit-headers-12.
    Ietf,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset`, in seconds from now.
    XRateLimit,
    /// Both sets.
    Both,
}

/// One limit's figures at the moment of a decision.
pub(super) struct Standing {
    fields: Fields,
    name: &'static str,
    limit: u64,
    remaining: u64,
    /// Seconds until the limit is whole again or, for a refusal, until a retry can pass.
    window: u64,
    policy: Policy,
}

pub(super) enum Policy {
    Rate((u64, Nanos)),
    InFlight,
    Unknown,
}

impl Standing {
    /// `None` for a key that is not limited.
    #[inline]
    pub(super) fn new(
        fields: Fields,
        verdict: &Verdict,
        policy: impl FnOnce() -> Policy,
    ) -> Option<Self> {
        let limit = Some(verdict.limit()).filter(|&limit| limit != u64::MAX)?;
        let wait = verdict.refusal.and_then(|_| verdict.retry_after());
        Some(Self {
            fields,
            name: verdict.name,
            limit,
            remaining: verdict.remaining(),
            window: seconds(wait.unwrap_or_else(|| verdict.reset_after())),
            policy: match fields {
                Fields::XRateLimit => Policy::Unknown,
                _ => policy(),
            },
        })
    }

    pub(super) fn write(&self, headers: &mut HeaderMap) {
        if self.fields != Fields::XRateLimit {
            self.write_ietf(headers);
        }
        if self.fields != Fields::Ietf {
            self.write_x(headers);
        }
    }

    /// These fields are lists, so what an inner layer said stays.
    fn write_ietf(&self, headers: &mut HeaderMap) {
        let mut item = Item::new(self.name);
        match self.policy {
            Policy::Rate((count, period)) => {
                // A window is whole seconds, so the count is scaled to the period rounded up.
                let window = seconds(period);
                let count = match window * SECOND {
                    whole if whole == period => count,
                    whole => saturate(u128::from(count) * u128::from(whole) / u128::from(period)),
                };
                item.integer(b";q=", count).integer(b";w=", window)
            }
            Policy::InFlight => {
                item.integer(b";q=", self.limit).text(b";qu=\"concurrent-requests\"")
            }
            Policy::Unknown => item.integer(b";q=", self.limit),
        };
        headers.append(POLICY, item.take());
        item.integer(b";a=", self.remaining);
        if !matches!(self.policy, Policy::InFlight) {
            item.integer(b";w=", self.window);
        }
        headers.append(RATE_LIMIT, item.take());
    }

    /// These hold one limit, so an inner layer's stay if it has no more remaining.
    fn write_x(&self, headers: &mut HeaderMap) {
        match headers.entry(X_REMAINING) {
            Entry::Vacant(place) => _ = place.insert(number(self.remaining)),
            Entry::Occupied(mut place) => {
                let theirs = place.get().to_str().ok().and_then(|text| text.parse::<u64>().ok());
                if theirs.is_some_and(|theirs| theirs <= self.remaining) {
                    return;
                }
                place.insert(number(self.remaining));
            }
        }
        headers.insert(X_LIMIT, number(self.limit));
        headers.insert(X_RESET, number(self.window));
    }
}

impl Policy {
    pub(super) fn of(budget: BudgetRef<'_>) -> Self {
        if budget.gives_permits() { Self::InFlight } else { Self::Rate(budget.rate()) }
    }

    /// A verdict carries only its limit's name, so limits that share one cannot be told apart.
    pub(super) fn named(name: &str, decided: &Decided<'_, '_>) -> Self {
        // Two empty strings compare slowly: `memcmp` trips on their dangling pointers.
        let is_it = |other: &str| if name.is_empty() { other.is_empty() } else { other == name };
        let local = decided.asks.iter().filter(|ask| is_it(ask.budget.inner.reporting.name));
        let named = local.map(|ask| Self::of(ask.budget));
        #[cfg(feature = "redis")]
        let named = {
            let shared =
                decided.shared.iter().filter(|ask| ask.verdict.is_some_and(|v| is_it(v.name)));
            named.chain(shared.map(|ask| Self::Rate(ask.rate())))
        };
        named.reduce(|_, _| Self::Unknown).unwrap_or(Self::Unknown)
    }
}

/// An item of a structured field: a name as a string, then parameters.
struct Item {
    bytes: [u8; Self::ROOM],
    name_len: usize,
    len: usize,
}

impl Item {
    const MAX_NAME: usize = 64;
    /// The name in quotes, and the longest parameters.
    const ROOM: usize = Self::MAX_NAME + 48;

    /// What a string cannot hold as it is becomes `_`.
    fn new(name: &str) -> Self {
        let name = if name.is_empty() { "default" } else { name };
        let mut bytes = [b'"'; Self::ROOM];
        for (place, byte) in bytes[1..=Self::MAX_NAME].iter_mut().zip(name.bytes()) {
            *place =
                if matches!(byte, b' '..=b'~') && !b"\"\\".contains(&byte) { byte } else { b'_' };
        }
        let name_len = name.len().min(Self::MAX_NAME) + 2;
        Self { bytes, name_len, len: name_len }
    }

    #[inline]
    fn text(&mut self, text: &[u8]) -> &mut Self {
        self.bytes[self.len..][..text.len()].copy_from_slice(text);
        self.len += text.len();
        self
    }

    #[inline]
    fn integer(&mut self, key: &[u8], value: u64) -> &mut Self {
        self.text(key).text(itoa::Buffer::new().format(value.min(MAX_INTEGER)).as_bytes())
    }

    /// The item so far. The name stays for the next.
    fn take(&mut self) -> HeaderValue {
        let len = std::mem::replace(&mut self.len, self.name_len);
        HeaderValue::from_bytes(&self.bytes[..len]).expect("only visible ASCII was written")
    }
}

/// Rounded up, so that a client that waits this long is never early.
pub(super) fn seconds(time: Nanos) -> u64 {
    time.div_ceil(SECOND)
}

/// Most of these numbers are small, and a value that is cut from static text takes no allocation.
pub(super) fn number(value: u64) -> HeaderValue {
    const SMALL: u64 = 1_000;
    static DIGITS: LazyLock<String> =
        LazyLock::new(|| (0..SMALL).map(|n| format!("{n:03}")).collect());

    if value >= SMALL {
        return value.into();
    }
    let (end, len) = (3 * (value as usize + 1), value.max(1).ilog10() as usize + 1);
    HeaderValue::from_static(&DIGITS[end - len..end])
}
