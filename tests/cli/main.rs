//! The `tickgate` command, run as a user runs it.

mod check;
mod formats;
mod nginx;
mod replay;
mod support;
