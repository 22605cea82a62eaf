//! Each kind of key, from a table that fits the nearest cache to one that fits none.

use super::keyed::{ours, tracking};
use super::keys::{Ipv4, Keys, Listed, Numbers};
use super::peers::{GOVERNOR_AHASH, Limit, TICKGATE};
use crate::harness::{Expect, Work};

/// Steps that are no power of two, so that the tables are met at different loads.
pub const SIZES: [(usize, &str); 8] = [
    (1_000, "1,000"),
    (3_300, "3,300"),
    (10_000, "10,000"),
    (40_000, "40,000"),
    (100_000, "100,000"),
    (400_000, "400,000"),
    (1_300_000, "1.3 million"),
    (5_000_000, "5 million"),
];

pub fn works() -> Vec<Work> {
    [
        series("`u64` keys", Numbers),
        series("IPv4 keys", Ipv4),
        series("strings of 20 to 40 bytes", Listed::strings),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn series<S: Keys>(kind: &'static str, keys: fn(usize) -> S) -> Vec<Work> {
    let work = |(size, name): (usize, &str)| {
        let contenders = move || {
            let (keys, limit) = (keys(size), Limit::DEEP);
            vec![
                ours(TICKGATE, Expect::Admit, &keys, limit.keyed()),
                tracking(
                    GOVERNOR_AHASH,
                    Expect::Admit,
                    &keys,
                    limit.governor_ahash(),
                    |limiter, key| limiter.check_key(key).is_ok(),
                ),
            ]
        };
        Work::new("Sizes", format!("{name} {kind}"), contenders).in_series(kind)
    };
    SIZES.map(work).into()
}
