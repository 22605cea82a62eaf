use std::any::Any;

use bytes::Bytes;

/// The part of a framework's request that closures are given: `http::request::Parts` for tower, and
/// `HttpRequest` for actix-web. It is not meant to be implemented elsewhere.
pub trait Head: Any {
    /// What [`refund_if`](super::Middleware::refund_if) sees of a response.
    type Response;

    /// The response to a refused request.
    type Refusal;

    #[doc(hidden)]
    fn refusal(response: http::Response<Bytes>) -> Self::Refusal;

    #[doc(hidden)]
    fn with_extension<K: Send + Sync + 'static>(&self, visit: &mut dyn FnMut(&K));
}
