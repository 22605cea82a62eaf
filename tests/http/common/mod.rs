//! The tests that every framework runs. Its server answers `ok`, except on these routes:
//!
//! - `/stream` has a body that lasts until the test ends it, and then settles any tab at 30;
//! - `/status/CODE` answers with that status;
//! - `/told` answers with what the handler finds in the request's extensions.
//!
//! An earlier layer gives each request an `Account`, which is the length of its path.

mod addresses;
mod holding;
mod keys;
mod responses;
mod rules;
#[cfg(feature = "redis")]
mod shared;

use super::{Head, Limit, Middleware, from_rules, gateway, path, query, serve, serve_streams};
