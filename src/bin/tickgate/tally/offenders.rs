//! The keys that were refused most, by lossy counting.

use std::cmp::Reverse;
use std::fmt::Display;

use ahash::HashMap;

use crate::log::UnixNanos;

const MAX_KEYS: usize = 20_000;
const MAX_KEY_CHARS: usize = 200;

#[derive(Default)]
pub struct Offenders {
    by_hash: HashMap<u64, Offender>,
    /// The most refusals that a forgotten key can have had.
    forgotten: u64,
}

pub struct Offender {
    pub key: String,
    pub refused: u64,
    /// The most refusals that it can have had before it was noted.
    pub missed: u64,
    pub first: UnixNanos,
    pub last: UnixNanos,
}

impl Offenders {
    pub fn add(&mut self, hash: u64, key: &impl Display, time: UnixNanos) {
        let offender = self.by_hash.entry(hash).or_insert_with(|| {
            let mut key = key.to_string();
            if let Some((end, _)) = key.char_indices().nth(MAX_KEY_CHARS) {
                key = format!("{}…", &key[..end]);
            }
            Offender { key, refused: 0, missed: self.forgotten, first: time, last: time }
        });
        offender.refused += 1;
        offender.last = time;
        if self.by_hash.len() > MAX_KEYS {
            self.forget_the_lighter_half();
        }
    }

    fn forget_the_lighter_half(&mut self) {
        let most = |offender: &Offender| offender.refused + offender.missed;
        let mut counts: Vec<_> = self.by_hash.values().map(most).collect();
        self.forgotten = *counts.select_nth_unstable(MAX_KEYS / 2).1;
        self.by_hash.retain(|_, offender| most(offender) > self.forgotten);
    }

    pub fn top(&self, count: usize) -> Vec<&Offender> {
        let mut all: Vec<_> = self.by_hash.values().collect();
        all.sort_by_key(|offender| (Reverse(offender.refused), offender.first, &offender.key));
        all.truncate(count);
        all
    }
}
