//! Requests over time, in intervals that widen as the log goes on.

use std::ops::AddAssign;

use crate::log::{SECOND, UnixNanos};

const MAX_INTERVALS: u64 = 300;
/// In seconds. Each divides the next, so intervals merge exactly. Past the last, they double.
const WIDTHS: [u64; 12] = [1, 5, 10, 30, 60, 300, 600, 1_800, 3_600, 10_800, 21_600, 86_400];

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub admitted: u64,
    pub refused: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.admitted += other.admitted;
        self.refused += other.refused;
    }
}

#[derive(Clone)]
pub struct Timeline {
    width: u64,
    /// The intervals that had requests, each with its start.
    intervals: Vec<(UnixNanos, Counts)>,
    /// The first and the last time.
    pub span: Option<(UnixNanos, UnixNanos)>,
    pub refusal_span: Option<(UnixNanos, UnixNanos)>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { width: SECOND, intervals: Vec::new(), span: None, refusal_span: None }
    }
}

impl Timeline {
    /// Times must come in order.
    pub fn add(&mut self, time: UnixNanos, is_refused: bool) {
        let first = self.span.map_or(time, |span| span.0);
        self.span = Some((first, time));
        if is_refused {
            self.refusal_span.get_or_insert((time, time)).1 = time;
        }
        while time - first > MAX_INTERVALS * self.width {
            let next = WIDTHS.iter().map(|width| width * SECOND).find(|&width| width > self.width);
            self.widen(next.unwrap_or(2 * self.width));
        }
        self.push(time, Counts { admitted: (!is_refused).into(), refused: is_refused.into() });
    }

    fn push(&mut self, time: UnixNanos, counts: Counts) {
        match self.intervals.last_mut() {
            Some((start, last)) if time - *start < self.width => *last += counts,
            _ => self.intervals.push((time - time % self.width, counts)),
        }
    }

    fn widen(&mut self, width: u64) {
        self.width = width;
        for (start, counts) in std::mem::take(&mut self.intervals) {
            self.push(start, counts);
        }
    }

    /// In nanoseconds.
    pub fn width(&self) -> u64 {
        self.width
    }

    /// The counts in each interval of `whole`, which has every request that this timeline has.
    pub fn over(&self, whole: &Self) -> Vec<(UnixNanos, Counts)> {
        let Some((first, last)) = whole.span else { return Vec::new() };
        let (first, last) = (first / whole.width, last / whole.width);
        let mut all: Vec<_> =
            (first..=last).map(|n| (n * whole.width, Counts::default())).collect();
        for &(start, counts) in &self.intervals {
            all[(start / whole.width - first) as usize].1 += counts;
        }
        all
    }
}
