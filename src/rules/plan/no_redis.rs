//! Stands in for `shared` in a build without Redis, where only offline rules may name one.

use super::node::{Fields, Node};
use crate::ConfigError;

pub(crate) struct Server;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Sharing;

impl Server {
    pub(super) fn read(_: &Fields<'_>, _: &Node<'_>) -> Result<Self, ConfigError> {
        Ok(Self)
    }
}

impl Sharing {
    pub(super) fn read<T>(
        _: &Fields<'_>,
        _: &Node<'_>,
        _: Option<&Server>,
        _: T,
    ) -> Result<Self, ConfigError> {
        Ok(Self)
    }
}
