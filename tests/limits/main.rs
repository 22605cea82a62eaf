//! The limiters, tested through their public API. "Promise N" is one of `docs/guarantees.md`.

mod adaptive;
mod arithmetic;
mod blocking;
mod extremes;
mod fast_paths;
mod keys;
mod late_refunds;
mod layers;
mod lockout;
mod new_quota;
mod overrides;
mod permits;
mod quota;
mod shadow;
mod shaping;
mod state_file;
mod stress;
mod striping;
mod support;
mod table;
#[cfg(feature = "tokio")]
mod throttling;
mod top;
#[cfg(feature = "tokio")]
mod waiting;
#[cfg(feature = "tokio")]
mod waiting_for_several;
#[cfg(feature = "tokio")]
mod waiting_in_turn;
mod warm_up;
