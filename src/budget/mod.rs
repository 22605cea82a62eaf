//! A limiter's budgets: finding a word, running an op on it, and carrying it between quotas.
//!
//! | File | Job |
//! |---|---|
//! | `params` | The rule in force, in atomics beside a word |
//! | `fast` | The fast path: a check on a bucket |
//! | `budgets`, `word` | The general path, and its CAS loop |
//! | `group` | What a limiter and its tiers share |
//! | `first_sight`, `room`, `eviction`, `weight`, `upkeep` | Keys that come and go |
//! | `change`, `set_aside`, `overrides` | Changes of quota |
//! | `logs`, `blocks`, `block_table`, `stripes`, `striping` | State that is not in the word |
//! | `walk`, `restore` | Reading every budget out, and putting saved ones back |
//!
//! Locks are taken in this order: a wait queue, the stripes, `Group::changing`, the key's shard in
//! the first tier, its shard in one other tier, a setting, and then any one of the rest.

mod block_table;
mod blocks;
mod budgets;
mod change;
mod eviction;
mod fast;
mod first_sight;
mod group;
mod logs;
mod overrides;
mod params;
mod restore;
mod room;
mod set_aside;
mod stripes;
mod striping;
mod upkeep;
mod walk;
mod weight;
mod word;

pub(crate) use block_table::Block;
pub(crate) use budgets::Budgets;
pub(crate) use fast::{Admission, BucketWord};
pub use group::WhenFull;
pub(crate) use restore::TierId;
pub(crate) use set_aside::Former;
pub(crate) use walk::{Seen, Under};
pub(crate) use word::Miss;
