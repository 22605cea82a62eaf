//! What is left to do for an admitted request: before its handler, and when its response comes.

use std::net::IpAddr;
use std::sync::Arc;

use super::head::Head;
use super::refusal::GRPC_STATUS;
use super::settings::FromHead;
use crate::request::charges::{Permits, RequestTab, Unsent};
use crate::request::fields::{ResponseHeaders, Standing};
use crate::{Allowed, Denied};

/// The client's whole address, found behind any trusted proxies.
/// [`extensions`](super::Middleware::extensions) gives it to handlers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientAddress(pub IpAddr);

/// A framework's map of request extensions.
pub(crate) trait Extensions {
    fn add<T: Clone + Send + Sync + 'static>(&mut self, value: T);
}

/// What the handler is told.
#[derive(Default)]
pub(super) struct ForHandler {
    pub(super) address: Option<ClientAddress>,
    pub(super) allowed: Option<Allowed>,
    pub(super) tab: Option<RequestTab>,
    /// What a limit in shadow mode would have said.
    pub(super) shadowed: Option<Denied>,
}

/// It holds the request's permits, so it is kept until the body ends if it has any.
pub(crate) struct OnResponse<H: Head> {
    pub(super) for_handler: Option<Box<ForHandler>>,
    pub(super) standing: Option<Standing>,
    pub(super) refund_if: Option<Arc<FromHead<H::Response, bool>>>,
    pub(super) charges: Option<RequestTab>,
    pub(super) permits: Permits,
}

impl<H: Head> Default for OnResponse<H> {
    fn default() -> Self {
        Self {
            for_handler: None,
            standing: None,
            refund_if: None,
            charges: None,
            permits: Permits::default(),
        }
    }
}

impl<H: Head> OnResponse<H> {
    pub(crate) fn tell_handler(&mut self, extensions: &mut impl Extensions) {
        fn add<T: Clone + Send + Sync + 'static>(
            extensions: &mut impl Extensions,
            value: Option<T>,
        ) {
            value.into_iter().for_each(|value| extensions.add(value));
        }
        let Some(told) = self.for_handler.take() else { return };
        add(extensions, told.address);
        add(extensions, told.allowed);
        add(extensions, told.tab);
        add(extensions, told.shadowed);
    }

    /// Gives back the charges that this response earns. Send the rest before the response leaves,
    /// so that the client's next request finds them back.
    pub(crate) fn refund(
        &self,
        response: &H::Response,
        status: u16,
        headers: &impl ResponseHeaders,
    ) -> Unsent {
        let Some(charges) = &self.charges else { return Unsent::default() };
        // A gRPC call that failed still has the status 200.
        let status =
            Some(status).filter(|_| headers.first(&GRPC_STATUS).is_none_or(|it| it == b"0"));
        charges.refund(status, self.refund_if.as_ref().is_some_and(|test| test(response)))
    }

    /// The service gave an error in place of a response.
    #[cfg(feature = "tower")]
    pub(crate) fn fail(&mut self) {
        self.permits.fail();
    }

    /// Writes the fields, and returns what must last as long as the body.
    pub(crate) fn finish(
        mut self: Box<Self>,
        status: u16,
        headers: &mut impl ResponseHeaders,
    ) -> Option<Box<Self>> {
        // The draft leaves redirections out: told that nothing is left, a client might not follow one.
        if let Some(standing) = self.standing.as_ref().filter(|_| !(300..400).contains(&status)) {
            standing.write(headers);
        }
        self.permits.end_with(status);
        (!self.permits.is_empty()).then_some(self)
    }
}
