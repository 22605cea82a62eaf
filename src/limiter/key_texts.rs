//! The text of keys that a table holds only as digests, for a limiter that is told to remember it.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use crate::budget::Budgets;
use crate::key::Fingerprint;
use crate::sync::{Mutex, lock};
use crate::table::Table;

const MAX_TEXT_BYTES: usize = 128;
/// With each new text, this many others are dropped if their keys have gone. Texts then outnumber
/// the keys by at most half.
const LOOKS: usize = 3;
/// This many of the newest texts are kept regardless. A batch or `check_all` names its keys before
/// it adds any.
const NEWEST: u64 = 64;

#[derive(Default)]
pub(crate) struct KeyTexts {
    /// The keys of `texts`, to be found with no lock, each with the `added` of its time.
    known: Table,
    texts: Mutex<Texts>,
}

#[derive(Default)]
struct Texts {
    by_key: BTreeMap<Fingerprint, Box<str>>,
    last_looked_at: Option<Fingerprint>,
    added: u64,
    bytes: usize,
}

impl KeyTexts {
    #[inline(never)]
    pub(crate) fn remember(
        &self,
        budgets: &Budgets,
        key: Fingerprint,
        write: &dyn Fn(&mut String),
    ) {
        if self.known.find(key).is_some() {
            return;
        }
        let mut text = String::new();
        write(&mut text);
        let end = (0..=MAX_TEXT_BYTES).rfind(|&end| text.is_char_boundary(end));
        let text: Box<str> = text[..end.unwrap_or(0)].into();
        let texts = &mut *lock(&self.texts);
        for _ in 0..LOOKS {
            let after = texts.last_looked_at.map_or(Unbounded, Excluded);
            texts.last_looked_at =
                texts.by_key.range((after, Unbounded)).next().map(|(&key, _)| key);
            let is_old = |key| self.known.get(key).is_some_and(|nth| nth + NEWEST < texts.added);
            let has_gone = |&key: &Fingerprint| !budgets.tracks(key) && is_old(key);
            if let Some(gone) = texts.last_looked_at.filter(has_gone) {
                texts.bytes -= texts.by_key.remove(&gone).map_or(0, |text| text.len());
                self.known.remove(gone);
            }
        }
        texts.bytes += text.len();
        texts.bytes -= texts.by_key.insert(key, text).map_or(0, |text| text.len());
        self.known.put(key, texts.added);
        texts.added += 1;
    }

    pub(super) fn get(&self, key: Fingerprint) -> Option<Box<str>> {
        lock(&self.texts).by_key.get(&key).cloned()
    }

    /// An estimate: a B-tree's nodes are about two thirds full.
    pub(super) fn bytes(&self) -> usize {
        let texts = lock(&self.texts);
        let nodes = texts.by_key.len() * size_of::<(Fingerprint, Box<str>)>() * 3 / 2;
        size_of::<Self>() + self.known.bytes() + nodes + texts.bytes
    }
}
