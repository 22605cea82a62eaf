use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::request::middleware;

pub(super) type OnResponse = middleware::OnResponse<http::request::Parts>;

pin_project! {
    /// The inner service's body, or the text of a refusal. It holds the request's concurrency
    /// permits until it ends or is dropped.
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        // Boxed, as the rest is: every response is moved several times.
        text: Option<Box<Bytes>>,
        permits: Option<Box<OnResponse>>,
    }
}

impl<B> ResponseBody<B> {
    #[inline(always)]
    pub(super) fn inner(body: B, permits: Option<Box<OnResponse>>) -> Self {
        Self { inner: Some(body), text: None, permits }
    }

    pub(super) fn text(text: Bytes) -> Self {
        Self { inner: None, text: (!text.is_empty()).then(|| Box::new(text)), permits: None }
    }
}

/// An empty body, for the layers that make responses of their own, such as CORS.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::text(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        let Some(mut body) = this.inner.as_pin_mut() else {
            return Poll::Ready(this.text.take().map(|text| Ok(Frame::data(*text))));
        };
        let frame = ready!(body.as_mut().poll_frame(context));
        // Before the last bytes leave, so that the client's next request finds them free.
        if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) || body.is_end_stream() {
            *this.permits = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().map_or(self.text.is_none(), Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let of_text = || SizeHint::with_exact(self.text.as_deref().map_or(0, Bytes::len) as u64);
        self.inner.as_ref().map_or_else(of_text, Body::size_hint)
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
