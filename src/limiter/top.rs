//! Who is using a keyed limiter most.

use std::fmt;

use super::answers::Budget;
use super::builder::Builder;
use super::inner::LimiterInner;
use super::keyed::KeyedLimiter;
use crate::key::{AsKey, Fingerprint};

/// A key that [`top`](KeyedLimiter::top) found. It displays as the key, escaped so that it is safe
/// to log, or as `(unknown)`.
#[derive(Clone)]
pub struct TopKey<K> {
    key: Option<K>,
    text: Option<Box<str>>,
    budget: Budget,
    is_blocked: bool,
}

impl<K> TopKey<K> {
    /// An integer or an address is always known. A string is known with
    /// [`remember_keys`](Builder::remember_keys), if it has at most 128 bytes. A tuple or a type of
    /// your own can then be displayed, but is `None` here.
    pub fn key(&self) -> Option<&K> {
        self.key.as_ref()
    }

    /// Its budget, under its own tier or override. Permits have no tier, and are shown against
    /// this limiter's limit.
    pub fn budget(&self) -> Budget {
        self.budget
    }

    /// Whether it is blocked, by `block_for` or a lockout.
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }
}

impl<K: AsKey<K>> KeyedLimiter<K> {
    /// Up to `count` keys, over all tiers: the blocked ones, and then those that have spent most.
    ///
    /// It visits every key, and costs checks nothing.
    ///
    /// ```
    /// use tickgate::{KeyedLimiter, Quota};
    ///
    /// let users = KeyedLimiter::<u64>::new(Quota::per_hour(100));
    /// users.check_n(7, 10)?;
    /// users.check_n(8, 60)?;
    /// let heaviest = &users.top(10)[0];
    /// assert_eq!((heaviest.key(), heaviest.budget().remaining()), (Some(&8), 40));
    /// # Ok::<(), tickgate::Denied>(())
    /// ```
    pub fn top(&self, count: usize) -> Vec<TopKey<K>> {
        let seeds = self.inner.seeds();
        self.inner.top(count, |fingerprint, text| {
            let key = K::key_of(fingerprint, seeds, text.as_deref());
            // A text that was cut short stands for another key.
            let key = key.filter(|key| key.fingerprint(seeds) == fingerprint);
            let text = text.or_else(|| {
                let mut text = String::new();
                key.as_ref()?.write_text(&mut text);
                Some(text.into())
            });
            (key, text)
        })
    }
}

impl LimiterInner {
    /// `identify` is given the text that was remembered, and returns the key and how it displays.
    pub(crate) fn top<K>(
        &self,
        count: usize,
        identify: impl Fn(Fingerprint, Option<Box<str>>) -> (Option<K>, Option<Box<str>>),
    ) -> Vec<TopKey<K>> {
        let top_key = |(fingerprint, verdict, is_blocked)| {
            let text = self.common.texts.as_ref().and_then(|texts| texts.get(fingerprint));
            let (key, text) = identify(fingerprint, text);
            TopKey { key, text, budget: Budget(self.reporting.named(verdict)), is_blocked }
        };
        self.budgets.top(count).into_iter().map(top_key).collect()
    }
}

impl<K> Builder<KeyedLimiter<K>> {
    /// Keeps the first 128 bytes of each tracked key in memory, for [`top`](KeyedLimiter::top).
    /// Integers and addresses do not need it.
    ///
    /// It costs each check one more lookup, and each key about 100 bytes beside its text. Keys that
    /// are secrets, such as API tokens, are then in the heap.
    pub fn remember_keys(mut self, remembers: bool) -> Self {
        self.remembers_keys = remembers;
        self
    }
}

impl<K> fmt::Display for TopKey<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(
            &self.text.as_ref().map_or("(unknown)".into(), |text| text.escape_debug().to_string()),
        )
    }
}

/// Leaves the key out, as every `Debug` in this crate does.
impl<K> fmt::Debug for TopKey<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TopKey").field("budget", &self.budget).finish_non_exhaustive()
    }
}
