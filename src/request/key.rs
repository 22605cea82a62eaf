//! Finding a limit's key in a request.

use http::HeaderName;

use super::{Address, Addressing, NoAddress, Request};

#[derive(Clone)]
pub(crate) enum KeySource {
    Everyone,
    Address,
    Header(HeaderName),
    /// For the requests in which the user's own code finds no key.
    #[cfg(feature = "tower")]
    Keyless,
}

pub(super) enum Found<'a> {
    Everyone,
    Address(Address),
    Text(&'a str),
    /// The request lacks its key, and comes from here.
    Keyless(Address),
}

/// A request, whose address is worked out once, and only if a limit needs it.
pub(super) struct Client<'a, R> {
    pub(super) request: &'a R,
    addressing: &'a Addressing,
    address: Option<Address>,
}

impl<'a, R: Request> Client<'a, R> {
    #[inline(always)]
    pub(super) fn new(request: &'a R, addressing: &'a Addressing) -> Self {
        Self { request, addressing, address: None }
    }

    #[inline(always)]
    pub(super) fn find(&mut self, source: &KeySource) -> Result<Found<'a>, NoAddress> {
        if let KeySource::Everyone = source {
            return Ok(Found::Everyone);
        } else if let KeySource::Header(name) = source
            && let Some(text) = self.header(name)
        {
            return Ok(Found::Text(text));
        }
        let address = match self.address {
            Some(address) => address,
            None => *self.address.insert(self.addressing.client(self.request).ok_or(NoAddress)?),
        };
        Ok(if let KeySource::Address = source {
            Found::Address(address)
        } else {
            Found::Keyless(address)
        })
    }

    #[inline(always)]
    pub(super) fn cost(&self, counts_requests: bool) -> u64 {
        if counts_requests { self.request.cost().min(1) } else { self.request.cost() }
    }

    /// The first line, which is the one that handlers read. Empty or not UTF-8, it is no key.
    #[inline]
    fn header(&self, name: &HeaderName) -> Option<&'a str> {
        let line = self.request.lines(name).next()?;
        str::from_utf8(line.trim_ascii()).ok().filter(|key| !key.is_empty())
    }
}
