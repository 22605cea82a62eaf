//! Counting distinct keys: exactly while they are few, and then from an even sample of them.

use ahash::HashSet;

/// At least half as many are kept, so an estimate's standard error is under 0.5%.
const MAX_SAMPLE: usize = 100_000;

#[derive(Default)]
pub struct Distinct {
    /// The hashes that start with at least `level` zero bits.
    sample: HashSet<u64>,
    level: u32,
}

impl Distinct {
    pub fn add(&mut self, hash: u64) {
        if hash.leading_zeros() >= self.level
            && self.sample.insert(hash)
            && self.sample.len() > MAX_SAMPLE
        {
            self.level += 1;
            self.sample.retain(|hash| hash.leading_zeros() >= self.level);
        }
    }

    pub fn count(&self) -> u64 {
        (self.sample.len() as u64) << self.level
    }

    pub fn is_exact(&self) -> bool {
        self.level == 0
    }
}
