//! Parsed requests, packed together so that a line costs no allocation.

use std::net::IpAddr;
use std::ops::Range;

use super::time::UnixNanos;

/// A line goes straight to its place if that is this near, which often spares a full sort.
const NEARBY: usize = 256;

/// Which log a line is from, and its number there.
pub type Origin = (usize, u64);

/// The parts of a request that are not text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub time: UnixNanos,
    pub address: Option<IpAddr>,
    pub status: Option<u16>,
    pub cost: u64,
}

/// What a piece of a request's text is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Method,
    Uri,
    Tier,
    Header,
    Value,
}

#[derive(Default)]
pub struct Batch {
    pub lines: Vec<Line>,
    parts: Parts,
}

pub struct Line {
    pub entry: Entry,
    pub origin: Origin,
    text: Range<usize>,
    lengths: Range<usize>,
}

/// Names and values, end to end.
#[derive(Default)]
pub struct Parts {
    text: String,
    lengths: Vec<(Part, u32, u32)>,
}

impl Parts {
    /// Logs write a missing value as nothing or a dash, and those are left out.
    pub fn push(&mut self, part: Part, name: &str, value: &str) {
        if !matches!(value, "" | "-") {
            self.text.push_str(name);
            self.text.push_str(value);
            self.lengths.push((part, name.len() as u32, value.len() as u32));
        }
    }
}

impl Batch {
    /// Adds the request that `parse` writes, or nothing if it fails.
    pub fn add<E>(
        &mut self,
        origin: Origin,
        parse: impl FnOnce(&mut Parts) -> Result<Entry, E>,
    ) -> Result<Entry, E> {
        let (text, lengths) = (self.parts.text.len(), self.parts.lengths.len());
        let entry = parse(&mut self.parts).inspect_err(|_| {
            self.parts.text.truncate(text);
            self.parts.lengths.truncate(lengths);
        })?;
        let (text, lengths) = (text..self.parts.text.len(), lengths..self.parts.lengths.len());
        let nearby = self.lines.iter().rev().take(NEARBY);
        let later = nearby.take_while(|line| line.entry.time > entry.time).count();
        let at = self.lines.len() - if later < NEARBY { later } else { 0 };
        self.lines.insert(at, Line { entry, origin, text, lengths });
        Ok(entry)
    }

    /// Each part of a line of this batch, with its name and its value.
    pub fn parts(&self, line: &Line) -> impl Iterator<Item = (Part, &str, &str)> {
        let mut rest = &self.parts.text[line.text.clone()];
        self.parts.lengths[line.lengths.clone()].iter().map(move |&(part, name_len, value_len)| {
            let (name, value);
            (name, rest) = rest.split_at(name_len as usize);
            (value, rest) = rest.split_at(value_len as usize);
            (part, name, value)
        })
    }

    /// Replaces what `other` holds with the lines from `at` on, which leave this batch.
    pub fn move_tail(&mut self, at: usize, other: &mut Self) {
        let Parts { text, lengths } = &mut other.parts;
        text.clear();
        lengths.clear();
        other.lines.clear();
        other.lines.extend(self.lines.drain(at..).map(|line| {
            let starts = (text.len(), lengths.len());
            text.push_str(&self.parts.text[line.text]);
            lengths.extend_from_slice(&self.parts.lengths[line.lengths]);
            Line { text: starts.0..text.len(), lengths: starts.1..lengths.len(), ..line }
        }));
    }

    /// The memory in use.
    pub fn bytes(&self) -> usize {
        self.parts.text.len() + size_of_val(&*self.parts.lengths) + size_of_val(&*self.lines)
    }
}
