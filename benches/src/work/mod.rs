//! What is measured, in the order of the report.

mod algorithms;
mod direct;
mod faster;
mod features;
mod floors;
mod http;
mod keyed;
pub mod keys;
pub mod peers;
pub mod sizes;

use crate::harness::{Work, cores};

pub fn all() -> Vec<Work> {
    [
        floors::works,
        direct::works,
        sizes::works,
        keyed::works,
        faster::works,
        algorithms::works,
        features::works,
        http::works,
    ]
    .into_iter()
    .flat_map(|works| works())
    .collect()
}

/// The work on one thread, and on one for each core.
fn alone_and_together(work: impl Fn() -> Work) -> impl Iterator<Item = Work> {
    [work()].into_iter().chain((cores() > 1).then(|| work().on_threads(cores())))
}
