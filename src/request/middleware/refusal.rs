//! The responses that the middleware makes itself, in HTTP or in gRPC.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderName, HeaderValue, Response, StatusCode};

use crate::request::fields::{number, retry_after};
use crate::request::message::Message;
use crate::time::{Nanos, nanos};
use crate::{Denied, Reason};

pub(super) const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

const INVALID_ARGUMENT: u64 = 3;
const RESOURCE_EXHAUSTED: u64 = 8;
const UNIMPLEMENTED: u64 = 12;
const INTERNAL: u64 = 13;
const UNAVAILABLE: u64 = 14;

const NO_ADDRESS: &str = "The rate limiter needs the client's address, and the server gave none. \
    With axum, serve `app.into_make_service_with_connect_info::<SocketAddr>()`. With hyper, put the \
    peer's `SocketAddr` in the request's extensions. With tonic or a Unix socket, set \
    `peer_address`.";

pub(super) fn refused(request: &impl Message, denied: Denied, jitter: Nanos) -> Response<Bytes> {
    let is_hopeless = matches!(denied.reason(), Reason::CostTooLarge | Reason::MissingKey);
    let too_many = |message| (StatusCode::TOO_MANY_REQUESTS, RESOURCE_EXHAUSTED, message);
    let (status, grpc_status, message) = match denied.reason() {
        Reason::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, UNAVAILABLE, "Try again soon."),
        Reason::MissingKey => {
            (StatusCode::BAD_REQUEST, INVALID_ARGUMENT, "This request does not say who it is from.")
        }
        Reason::CostTooLarge => too_many("This request is more than the limit allows."),
        _ => too_many("Too many requests."),
    };
    let grpc = grpc_type(request);
    let mut response = answer(grpc, status, grpc_status, message);
    let headers = response.headers_mut();
    match (grpc, denied.retry_after().map(|wait| nanos(wait).saturating_add(jitter))) {
        (None, Some(wait)) => headers.insert(RETRY_AFTER, retry_after(wait)),
        (Some(_), Some(wait)) => {
            // Clients read the pushback as a signed 32-bit number.
            headers.insert(GRPC_PUSHBACK, number(wait.div_ceil(1_000_000).min(i32::MAX as u64)))
        }
        // A negative pushback means "do not retry". With none, a client uses its own back-off.
        (Some(_), None) if is_hopeless => headers.insert(GRPC_PUSHBACK, (-1).into()),
        (_, None) => None,
    };
    response
}

#[cold]
pub(super) fn no_address(request: &impl Message) -> Response<Bytes> {
    answer(grpc_type(request), StatusCode::INTERNAL_SERVER_ERROR, INTERNAL, NO_ADDRESS)
}

#[cold]
pub(super) fn no_resource(request: &impl Message) -> Response<Bytes> {
    answer(grpc_type(request), StatusCode::NOT_FOUND, UNIMPLEMENTED, "No such resource.")
}

/// The request's content type, if it is one of gRPC's or gRPC-Web's.
fn grpc_type(request: &impl Message) -> Option<&[u8]> {
    const GRPC: &[u8] = b"application/grpc";
    let content_type = request.lines(&CONTENT_TYPE).next()?;
    content_type.get(..GRPC.len())?.eq_ignore_ascii_case(GRPC).then_some(content_type)
}

/// gRPC clients read any other status than 200 as a fault of the transport, so they get a response
/// that is only trailers.
fn answer(
    grpc_type: Option<&[u8]>,
    status: StatusCode,
    grpc_status: u64,
    message: &'static str,
) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    if let Some(content_type) = grpc_type.and_then(|text| HeaderValue::from_bytes(text).ok()) {
        headers.insert(CONTENT_TYPE, content_type);
        headers.insert(GRPC_STATUS, number(grpc_status));
        headers.insert(GRPC_MESSAGE, HeaderValue::from_static(message));
    } else {
        headers.insert(CONTENT_TYPE, const { HeaderValue::from_static("text/plain") });
        *response.status_mut() = status;
        *response.body_mut() = Bytes::from_static(message.as_bytes());
    }
    response
}
