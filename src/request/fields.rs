//! The response fields that tell a client where it stands.

use std::sync::LazyLock;

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::asks::Asks;
use crate::algorithm::Verdict;
use crate::limiter::BudgetRef;
use crate::time::{Nanos, SECOND, saturate};
use crate::{Allowed, Denied, Reason};

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// The largest integer of a structured field (RFC 9651).
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// Which response fields tell a client where it stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fields {
    /// `RateLimit: "per_user";a=19;w=1;r=19;t=1` and `RateLimit-Policy: "per_user";q=100;w=60`, as in
    /// draft-ietf-httpapi-ratelimit-headers-12. `r` and `t` are draft 11's names for `a` and `w`.
    Ietf,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset`, in seconds from now.
    XRateLimit,
    /// Both sets.
    Both,
}

impl Fields {
    /// The names and values to send with an answer, from any framework. A refusal that time can
    /// help also gets `Retry-After`.
    ///
    /// ```
    /// use tickgate::request::Fields;
    /// use tickgate::{Limiter, ManualClock, Quota};
    ///
    /// let limiter = Limiter::builder(Quota::per_minute(1)).clock(ManualClock::new()).build();
    /// limiter.check()?;
    /// let fields = Fields::XRateLimit.for_answer(&limiter.check());
    /// assert!(fields.contains(&("retry-after".into(), "60".into())));
    /// assert!(fields.contains(&("x-ratelimit-remaining".into(), "0".into())));
    /// # Ok::<(), tickgate::Denied>(())
    /// ```
    pub fn for_answer(self, answer: &Result<Allowed, Denied>) -> Vec<(String, String)> {
        let mut headers = HeaderMap::new();
        let verdict = match answer {
            Ok(allowed) if allowed.would_deny().is_some() => return Vec::new(),
            Ok(Allowed(verdict)) | Err(Denied(verdict)) => verdict,
        };
        if let Some(wait) = verdict.refusal.and_then(|_| verdict.retry_after()) {
            headers.insert(RETRY_AFTER, retry_after(wait));
        }
        if let Some(standing) = Standing::new(self, verdict, || Policy::Unknown) {
            standing.write(&mut headers);
        }
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into();
        headers.iter().map(|(name, value)| (name.to_string(), text(value))).collect()
    }
}

/// A framework's map of response headers.
pub(crate) trait ResponseHeaders {
    fn first(&self, name: &HeaderName) -> Option<&[u8]>;

    fn replace(&mut self, name: HeaderName, value: HeaderValue);

    fn add(&mut self, name: HeaderName, value: HeaderValue);
}

impl ResponseHeaders for HeaderMap {
    fn first(&self, name: &HeaderName) -> Option<&[u8]> {
        self.get(name).map(HeaderValue::as_bytes)
    }

    fn replace(&mut self, name: HeaderName, value: HeaderValue) {
        self.insert(name, value);
    }

    fn add(&mut self, name: HeaderName, value: HeaderValue) {
        self.append(name, value);
    }
}

/// One limit's figures at the moment of a decision.
pub(super) struct Standing {
    fields: Fields,
    name: &'static str,
    limit: u64,
    remaining: u64,
    /// Until more is available or, for a refusal, until a retry can pass. A client that is told the
    /// time until the limit is whole would idle for all of it.
    pub(super) wait: Nanos,
    policy: Policy,
}

pub(super) enum Policy {
    Rate((u64, Nanos)),
    InFlight,
    Unknown,
}

impl Standing {
    /// `None` for a key that is not limited, and for a refusal that no budget gave.
    #[inline]
    pub(super) fn new(
        fields: Fields,
        verdict: &Verdict,
        policy: impl FnOnce() -> Policy,
    ) -> Option<Self> {
        // A full `max_queue`, unlike a full leaky bucket, has no time to retry.
        if matches!(verdict.refusal, Some(Reason::MissingKey | Reason::QueueFull))
            && verdict.retry_after().is_none()
        {
            return None;
        }
        let limit = Some(verdict.limit()).filter(|&limit| limit != u64::MAX)?;
        let remaining = verdict.remaining();
        let cost = verdict.refusal.map_or(remaining.saturating_add(1), |_| verdict.cost);
        let wait = Verdict { cost, ..*verdict }.retry_after();
        Some(Self {
            fields,
            name: verdict.name,
            limit,
            remaining,
            wait: wait.unwrap_or_else(|| verdict.reset_after()),
            policy: match fields {
                Fields::XRateLimit => Policy::Unknown,
                _ => policy(),
            },
        })
    }

    pub(super) fn write(&self, headers: &mut impl ResponseHeaders) {
        if self.fields != Fields::XRateLimit {
            self.write_ietf(headers);
        }
        if self.fields != Fields::Ietf {
            self.write_x(headers);
        }
    }

    /// These fields are lists, so what an inner layer said stays.
    fn write_ietf(&self, headers: &mut impl ResponseHeaders) {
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
        headers.add(POLICY, item.take());
        for [remaining, wait] in [[b";a=", b";w="], [b";r=", b";t="]] {
            item.integer(remaining, self.remaining);
            if !matches!(self.policy, Policy::InFlight) {
                item.integer(wait, seconds(self.wait));
            }
        }
        headers.add(RATE_LIMIT, item.take());
    }

    /// These hold one limit, so an inner layer's stay if it has no more remaining.
    fn write_x(&self, headers: &mut impl ResponseHeaders) {
        let theirs = headers.first(&X_REMAINING).and_then(|text| str::from_utf8(text).ok());
        if theirs.and_then(|text| text.parse::<u64>().ok()).is_none_or(|it| it > self.remaining) {
            headers.replace(X_REMAINING, number(self.remaining));
            headers.replace(X_LIMIT, number(self.limit));
            headers.replace(X_RESET, number(seconds(self.wait)));
        }
    }
}

impl Policy {
    pub(super) fn of(budget: BudgetRef<'_>) -> Self {
        if budget.gives_permits() { Self::InFlight } else { Self::Rate(budget.rate()) }
    }

    /// A verdict carries only its limit's name, so limits that share one cannot be told apart.
    pub(super) fn named(name: &str, asks: &Asks<'_>) -> Self {
        // Two empty strings compare slowly: `memcmp` trips on their dangling pointers.
        let is_it = |other: &str| if name.is_empty() { other.is_empty() } else { other == name };
        let local = asks.local.iter().filter(|ask| is_it(ask.budget.inner.reporting.name()));
        let named = local.map(|ask| Self::of(ask.budget));
        #[cfg(feature = "redis")]
        let named = {
            let shared =
                asks.shared.iter().filter(|ask| ask.verdict.is_some_and(|v| is_it(v.name)));
            named.chain(shared.map(|ask| {
                if ask.gives_permits() { Self::InFlight } else { Self::Rate(ask.rate()) }
            }))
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
    const ROOM: usize = Self::MAX_NAME + 80;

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
fn seconds(time: Nanos) -> u64 {
    time.div_ceil(SECOND)
}

pub(super) fn retry_after(wait: Nanos) -> HeaderValue {
    number(seconds(wait).max(1))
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
