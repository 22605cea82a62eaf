//! What the limits read from a request.

use std::any::Any;
use std::borrow::Cow;
use std::cell::{Cell, OnceCell};

use super::address::Addressing;
use super::message::Message;
use super::network::Address;
use super::path::Path;

/// A message, with what only the application can say about it.
pub(crate) trait Request {
    fn message(&self) -> &impl Message;

    fn peer(&self) -> Option<Address> {
        self.message().peer()
    }

    fn cost(&self) -> u64;

    /// Whether the cost is to be settled later.
    fn is_estimate(&self) -> bool;

    fn tier(&self) -> Option<&str>;

    fn value(&self, name: &str) -> Option<Cow<'_, str>>;

    /// What the user's closures take.
    fn head(&self) -> Option<&dyn Any> {
        None
    }
}

/// A limit needs something that the server or the caller did not give.
#[derive(Clone, Copy)]
pub(crate) enum Incomplete {
    NoAddress,
    NoRoute,
}

/// A request, whose address and normal path are worked out once, and only if a limit needs them.
pub(crate) struct Client<'a, R> {
    pub(crate) request: &'a R,
    addressing: &'a Addressing,
    address: Cell<Option<Address>>,
    path: OnceCell<Option<Path<'a>>>,
}

impl<'a, R: Request> Client<'a, R> {
    #[inline]
    pub(super) fn new(request: &'a R, addressing: &'a Addressing) -> Self {
        Self { request, addressing, address: Cell::new(None), path: OnceCell::new() }
    }

    /// The whole address, before it is grouped with its neighbours.
    #[inline]
    pub(super) fn address(&self) -> Result<Address, Incomplete> {
        if let Some(address) = self.address.get() {
            return Ok(address);
        }
        let peer = self.request.peer().ok_or(Incomplete::NoAddress)?;
        let address = self.addressing.client(peer, self.request.message());
        self.address.set(Some(address));
        Ok(address)
    }

    /// The address as a key.
    pub(super) fn grouped_address(&self) -> Result<Address, Incomplete> {
        Ok(self.addressing.prefixes.group(self.address()?))
    }

    pub(super) fn path(&self) -> Option<&Path<'a>> {
        self.path.get_or_init(|| self.request.message().path().map(Path::new)).as_ref()
    }

    /// `HEAD` counts as `GET`, since frameworks give both to one handler.
    pub(super) fn method(&self) -> Option<&'a str> {
        let method = self.request.message().method()?;
        Some(if method.eq_ignore_ascii_case("HEAD") { "GET" } else { method })
    }
}
