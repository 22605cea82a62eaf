//! Counts the tiers that requests name and that no limit has, such as `Pro` for `pro`.

use std::collections::BTreeMap;

use super::quoted;
use crate::sync::{AtomicU64, Relaxed};

/// Names can come from clients, so only this many are kept, each cut short.
const MAX_NAMES: usize = 16;
const MAX_NAME_BYTES: usize = 64;
const OTHERS: &str = "(others)";

#[derive(Default)]
pub(crate) struct UnknownTiers {
    names: [std::sync::OnceLock<Box<str>>; MAX_NAMES],
    /// One for each name, and one for all others. Relaxed: they publish nothing else.
    counts: [AtomicU64; MAX_NAMES + 1],
    #[cfg_attr(not(feature = "metrics"), expect(dead_code))]
    is_counted: bool,
}

impl UnknownTiers {
    pub(crate) fn new(is_counted: bool) -> Self {
        Self { is_counted, ..Self::default() }
    }

    #[cold]
    pub(super) fn count(&self, tier: &str) {
        let end = (0..=MAX_NAME_BYTES.min(tier.len())).rfind(|&end| tier.is_char_boundary(end));
        let tier = &tier[..end.unwrap_or(0)];
        let first_sight = || {
            log::warn!(
                "no limit has the tier `{}`, so its requests get the base quotas",
                quoted(tier)
            );
            tier.into()
        };
        let slot = self.names.iter().position(|name| &**name.get_or_init(first_sight) == tier);
        self.counts[slot.unwrap_or(MAX_NAMES)].fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        if self.is_counted {
            metrics::counter!("tickgate_unknown_tier_total").increment(1);
        }
    }

    pub(crate) fn counts(&self) -> BTreeMap<String, u64> {
        let names = self.names.iter().map(|name| name.get().map_or(OTHERS, |name| name));
        let counts = self.counts.iter().map(|count| count.load(Relaxed));
        let counted = names.chain([OTHERS]).zip(counts).filter(|&(_, count)| count > 0);
        counted.map(|(name, count)| (name.into(), count)).collect()
    }
}
