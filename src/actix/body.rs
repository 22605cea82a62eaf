use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use actix_web::HttpRequest;
use actix_web::body::{BodySize, MessageBody};
use bytes::Bytes;
use pin_project_lite::pin_project;

use crate::request::middleware;

pub(super) type OnResponse = middleware::OnResponse<HttpRequest>;

pin_project! {
    /// The inner service's body. It holds the request's concurrency permits until it ends or is
    /// dropped.
    pub struct ResponseBody<B> {
        #[pin]
        inner: B,
        permits: Option<Box<OnResponse>>,
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn new(inner: B, permits: Option<Box<OnResponse>>) -> Self {
        Self { inner, permits }
    }
}

impl<B: MessageBody> MessageBody for ResponseBody<B> {
    type Error = B::Error;

    fn size(&self) -> BodySize {
        self.inner.size()
    }

    fn poll_next(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, B::Error>>> {
        let this = self.project();
        let chunk = ready!(this.inner.poll_next(context));
        if !matches!(chunk, Some(Ok(_))) {
            *this.permits = None;
        }
        Poll::Ready(chunk)
    }

    /// A body that is all there already has no work left for the permits to cover.
    fn try_into_bytes(self) -> Result<Bytes, Self> {
        let Self { inner, permits } = self;
        inner.try_into_bytes().map_err(|inner| Self { inner, permits })
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
