//! Races in the shipped code, run through every schedule that loom finds.
//!
//! Each model lists the outcomes that the race may have. It fails on any other, and also if one
//! that is listed never comes up, so a model that has stopped racing does not pass.
//! `LOOM_MAX_PREEMPTIONS=3` searches further than the default.

mod batches;
mod blocks;
mod budget;
mod clock;
mod eviction;
mod growth;
mod harness;
mod layers;
mod leases;
mod overrides;
mod permits;
mod quota;
mod stripes;
mod tiers;
mod waiting;
