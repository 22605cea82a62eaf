//! Which requests a limit is for, and an index that finds the conditions that a request meets.

use std::cmp::Ordering;
use std::sync::Arc;

use http::HeaderName;

use super::client::{Client, Request};
use super::message::Message;
use super::network::Networks;
use super::part::{NoText, Part, host, normal_host};
use super::path::{Route, Routes};

/// It holds if the path matches one of `routes`, or there are none, and every test passes.
#[derive(Default)]
pub(crate) struct Condition {
    pub(crate) routes: Vec<Route>,
    pub(crate) tests: Vec<Test>,
}

/// Each lists alternatives. Letter case never counts.
pub(crate) enum Test {
    Method(Vec<Box<str>>),
    Equals(Field, Vec<Box<str>>),
    #[cfg(feature = "rules")]
    /// The words are in lower case.
    Contains(HeaderName, aho_corasick::AhoCorasick),
    Address(Networks),
    Has(Vec<Part>),
}

#[derive(Clone, PartialEq)]
pub(crate) enum Field {
    Host,
    Header(HeaderName),
}

impl Condition {
    pub(super) fn reads_route(&self) -> bool {
        let reads_route = |test: &Test| match test {
            Test::Has(parts) => parts.iter().any(Part::reads_route),
            test => matches!(test, Test::Method(_)),
        };
        !self.routes.is_empty() || self.tests.iter().any(reads_route)
    }

    pub(super) fn reads_address(&self) -> bool {
        self.tests.iter().any(|test| matches!(test, Test::Address(_)))
    }
}

impl Test {
    /// `if_unknown` is the answer for a caller that gave no method or path.
    fn passes(&self, client: &Client<'_, impl Request>, if_unknown: bool) -> bool {
        let is_among = |texts: &[Box<str>], found: &[u8]| {
            texts.iter().any(|text| text.as_bytes().eq_ignore_ascii_case(found))
        };
        match self {
            Self::Method(methods) => {
                client.method().map_or(if_unknown, |method| is_among(methods, method.as_bytes()))
            }
            Self::Equals(field, texts) => field.any(client, |found| is_among(texts, found)),
            #[cfg(feature = "rules")]
            Self::Contains(name, words) => {
                client.request.message().lines(name).any(|line| contains(line, words))
            }
            Self::Address(networks) => client.address().is_ok_and(|found| networks.contains(found)),
            Self::Has(parts) => parts.iter().any(|part| match part.text(client) {
                Err(NoText::Missing) => if_unknown && part.reads_route() && client.path().is_none(),
                _ => true,
            }),
        }
    }
}

/// Searches a copy in lower case, in overlapping pieces that fit on the stack.
#[cfg(feature = "rules")]
fn contains(line: &[u8], words: &aho_corasick::AhoCorasick) -> bool {
    const PIECE: usize = 256;
    (0..line.len()).step_by(PIECE).any(|start| {
        let end = line.len().min(start + PIECE + words.max_pattern_len());
        let mut piece = smallvec::SmallVec::<[u8; 2 * PIECE]>::new();
        piece.extend_from_slice(&line[start..end]);
        piece.make_ascii_lowercase();
        words.find(&*piece).is_some()
    })
}

impl Field {
    fn any(&self, client: &Client<'_, impl Request>, mut test: impl FnMut(&[u8]) -> bool) -> bool {
        let message = client.request.message();
        match self {
            Self::Host => host(message).is_some_and(|host| test(normal_host(host).as_bytes())),
            Self::Header(name) => message.lines(name).any(|line| test(line.trim_ascii())),
        }
    }
}

/// A condition, and the bit of the limit that has it.
type Entry = (u64, Arc<Condition>);
/// Sorted by `compare`.
type ByText = Vec<(Box<str>, Entry)>;

/// The `when` or the `unless` conditions of a set of limits. Those that name a path, a host or a
/// header's value are looked up by it, so a request never visits the ones for other routes.
#[derive(Default)]
pub(super) struct Conditions {
    /// The limits that have any.
    pub(super) limits: u64,
    with_routes: Vec<Entry>,
    by_route: Routes<Entry>,
    by_value: Vec<(Field, ByText)>,
    others: Vec<Entry>,
}

/// What to take for true where a request leaves room for doubt. It is chosen so that doubt never
/// lifts a limit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Doubt {
    Holds,
    Fails,
}

impl Conditions {
    pub(super) fn insert(&mut self, bit: u64, condition: &Arc<Condition>) {
        self.limits |= bit;
        let entry = || (bit, Arc::clone(condition));
        let equals = condition.tests.iter().find_map(|test| match test {
            Test::Equals(field, texts) => Some((field, texts)),
            _ => None,
        });
        if !condition.routes.is_empty() {
            self.with_routes.push(entry());
            condition.routes.iter().for_each(|route| self.by_route.insert(route, entry()));
        } else if let Some((field, texts)) = equals {
            let at =
                self.by_value.iter().position(|(other, _)| other == field).unwrap_or_else(|| {
                    self.by_value.push((field.clone(), Vec::new()));
                    self.by_value.len() - 1
                });
            let entries = &mut self.by_value[at].1;
            entries.extend(texts.iter().map(|text| (text.clone(), entry())));
            entries.sort_by(|a, b| compare(a.0.as_bytes(), b.0.as_bytes()));
        } else {
            self.others.push(entry());
        }
    }

    /// Those limits `among` the given that have a condition which holds.
    pub(super) fn met(&self, client: &Client<'_, impl Request>, among: u64, doubt: Doubt) -> u64 {
        let if_unknown = doubt == Doubt::Holds;
        let test = |met: &mut u64, (bit, condition): &Entry| {
            if among & !*met & bit != 0
                && condition.tests.iter().all(|test| test.passes(client, if_unknown))
            {
                *met |= bit;
            }
        };
        let mut met = 0;
        if !self.with_routes.is_empty() {
            match client.path() {
                Some(path) => {
                    let each = path.readings().map(|reading| {
                        let mut met = 0;
                        self.by_route.visit(reading, &mut |entry| test(&mut met, entry));
                        met
                    });
                    met = each.reduce(|a, b| if if_unknown { a | b } else { a & b }).unwrap_or(0);
                }
                None if if_unknown => {
                    self.with_routes.iter().for_each(|entry| test(&mut met, entry))
                }
                None => {}
            }
        }
        for (field, entries) in &self.by_value {
            field.any(client, |found| {
                let order = |(text, _): &(Box<str>, Entry)| compare(text.as_bytes(), found);
                let from = &entries[entries.partition_point(|entry| order(entry).is_lt())..];
                let equal = from.iter().take_while(|entry| order(entry).is_eq());
                equal.for_each(|(_, entry)| test(&mut met, entry));
                false
            });
        }
        self.others.iter().for_each(|entry| test(&mut met, entry));
        met
    }
}

/// By length first, which spares most comparisons of text.
fn compare(a: &[u8], b: &[u8]) -> Ordering {
    let lower = u8::to_ascii_lowercase;
    a.len().cmp(&b.len()).then_with(|| a.iter().map(lower).cmp(b.iter().map(lower)))
}
