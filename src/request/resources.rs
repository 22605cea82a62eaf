//! Sets of limits that a reload replaces while requests go on.

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::set::LimitSet;

/// Every resource of a rules file, by name.
pub(crate) type Resources = ArcSwap<HashMap<Box<str>, Arc<LimitSet>, ahash::RandomState>>;

/// One resource, for middleware that need not look it up on each request.
pub(crate) struct Resource {
    pub(crate) name: Box<str>,
    pub(crate) limits: ArcSwap<LimitSet>,
    /// The rules that reload it, which must go on watching their file while it is in use.
    pub(crate) _rules: Arc<dyn Send + Sync>,
}
