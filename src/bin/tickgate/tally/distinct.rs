//! Counting distinct keys: exactly while they are few, and then from an even sample of them.

use ahash::HashSet;

/// About half as many or more are kept, so an estimate's standard error is under 0.5%.
const MAX_SAMPLE: usize = 100_000;
/// Hashes enter the sample together, so that their cache misses overlap.
const MAX_QUEUED: usize = 16_384;

#[derive(Default)]
pub struct Distinct {
    /// The hashes that start with at least `level` zero bits.
    sample: HashSet<u64>,
    level: u32,
    queued: Vec<u64>,
}

impl Distinct {
    pub fn add(&mut self, hash: u64) {
        if hash.leading_zeros() < self.level {
            return;
        }
        self.queued.push(hash);
        if self.queued.len() == MAX_QUEUED {
            self.queued.drain(..).for_each(|hash| _ = self.sample.insert(hash));
            if self.sample.len() > MAX_SAMPLE {
                self.level += 1;
                self.sample.retain(|hash| hash.leading_zeros() >= self.level);
            }
        }
    }

    pub fn count(&self) -> u64 {
        let new: HashSet<_> = self.queued.iter().filter(|it| !self.sample.contains(it)).collect();
        ((self.sample.len() + new.len()) as u64) << self.level
    }

    pub fn is_exact(&self) -> bool {
        self.level == 0
    }
}
