//! One request's way through the layer.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::body::{OnResponse, ResponseBody};
use super::message::Borrowed;
use crate::request::Unsent;
use crate::request::middleware::{Action, Deferred, Settings};

/// A service behind a [`RateLimitLayer`](super::RateLimitLayer).
#[derive(Clone)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) settings: Arc<Settings<Parts>>,
}

impl<S, RequestBody, B> Service<Request<RequestBody>> for RateLimit<S>
where
    S: Service<Request<RequestBody>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    RequestBody: Send + 'static,
    B: Send + 'static,
{
    type Response = Response<ResponseBody<B>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, B, S::Error>;

    #[inline]
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline(always)]
    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        if self.settings.admit_quickly(&Borrowed::whole(&request)) {
            return ResponseFuture { state: State::Admitted { future: self.inner.call(request) } };
        }
        self.decide_and_call(request)
    }
}

impl<S: Clone> RateLimit<S> {
    #[inline(never)]
    fn decide_and_call<RequestBody, B>(
        &mut self,
        mut request: Request<RequestBody>,
    ) -> ResponseFuture<S::Future, B, S::Error>
    where
        S: Service<Request<RequestBody>, Response = Response<B>, Future: Send> + Send + 'static,
        RequestBody: Send + 'static,
        B: Send + 'static,
    {
        let settings = &*self.settings;
        let action;
        if settings.reads_head {
            let (head, body) = request.into_parts();
            action = settings.decide(&Borrowed::parts(&head), Some(&head));
            request = Request::from_parts(head, body);
        } else {
            action = settings.decide(&Borrowed::whole(&request), None);
        }
        let state = match action {
            Ok(Action::Proceed(None)) => State::Admitted { future: self.inner.call(request) },
            Ok(Action::Proceed(Some(mut on_response))) => {
                on_response.tell_handler(request.extensions_mut());
                State::Called { future: self.inner.call(request), on_response: Some(on_response) }
            }
            Ok(Action::Respond(response)) => {
                self.release_inner();
                State::Answered { response: Some(response) }
            }
            Err(deferred) => {
                self.release_inner();
                State::Held { future: Box::pin(self.clone().hold(deferred, request)) }
            }
        };
        ResponseFuture { state }
    }

    /// Frees what `poll_ready` reserved for a call that is not made, such as a place in a buffer.
    /// A service keeps that until it is called or dropped, and its clones start with none.
    fn release_inner(&mut self) {
        self.inner = self.inner.clone();
    }

    /// The inner service is made ready only afterwards, so that a held request reserves nothing in it.
    async fn hold<RequestBody, B>(
        mut self,
        deferred: Box<Deferred>,
        request: Request<RequestBody>,
    ) -> Result<Response<ResponseBody<B>>, S::Error>
    where
        S: Service<Request<RequestBody>, Response = Response<B>>,
    {
        let (mut head, body) = request.into_parts();
        let action = self.settings.decide_later(&deferred, &Borrowed::parts(&head), &head).await;
        let mut on_response = match action {
            Action::Respond(response) => return Ok(response.map(ResponseBody::text)),
            Action::Proceed(on_response) => on_response,
        };
        if let Some(on_response) = &mut on_response {
            on_response.tell_handler(&mut head.extensions);
        }
        std::future::poll_fn(|context| self.inner.poll_ready(context)).await?;
        let result = self.inner.call(Request::from_parts(head, body)).await;
        let Some(on_response) = on_response else { return result.map(unchanged) };
        let (response, unsent) = finish(on_response, result)?;
        unsent.send().await;
        Ok(response)
    }
}

#[inline(always)]
fn unchanged<B>(response: Response<B>) -> Response<ResponseBody<B>> {
    response.map(|body| ResponseBody::inner(body, None))
}

#[inline]
fn finish<B, E>(
    mut on_response: Box<OnResponse>,
    result: Result<Response<B>, E>,
) -> Result<(Response<ResponseBody<B>>, Unsent), E> {
    let response = match result {
        Ok(response) => response,
        Err(error) => {
            on_response.fail();
            return Err(error);
        }
    };
    let (mut head, body) = response.into_parts();
    let unsent = on_response.refund(&head, head.status.as_u16(), &head.headers);
    let permits = on_response.finish(head.status.as_u16(), &mut head.headers);
    Ok((Response::from_parts(head, ResponseBody::inner(body, permits)), unsent))
}

pin_project! {
    /// The response of a [`RateLimit`] service.
    pub struct ResponseFuture<F, B, E> {
        #[pin]
        state: State<F, B, E>,
    }
}

pin_project! {
    #[project = Projected]
    enum State<F, B, E> {
        Admitted { #[pin] future: F },
        // As `Admitted`, with something to do on the response.
        Called { #[pin] future: F, on_response: Option<Box<OnResponse>> },
        Answered { response: Option<Box<Response<Bytes>>> },
        Held { future: Pin<Box<dyn Future<Output = Result<Response<ResponseBody<B>>, E>> + Send>> },
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F, B, E> {
    type Output = Result<Response<ResponseBody<B>>, E>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        match state.as_mut().project() {
            Projected::Admitted { future } => future.poll(context).map_ok(unchanged),
            _ => state.poll_the_rest(context),
        }
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> State<F, B, E> {
    /// Out of line, which spares a plain admission's response a copy.
    #[inline(never)]
    fn poll_the_rest(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Result<Response<ResponseBody<B>>, E>> {
        const ONCE: &str = "a future is not polled after it is ready";
        match self.project() {
            Projected::Admitted { future } => future.poll(context).map_ok(unchanged),
            // Nothing is left to send: a request with a shared limit is `Held`.
            Projected::Called { future, on_response } => future
                .poll(context)
                .map(|result| Ok(finish(on_response.take().expect(ONCE), result)?.0)),
            Projected::Answered { response } => {
                Poll::Ready(Ok(response.take().expect(ONCE).map(ResponseBody::text)))
            }
            Projected::Held { future } => future.as_mut().poll(context),
        }
    }
}

impl<S: fmt::Debug> fmt::Debug for RateLimit<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit").field("inner", &self.inner).finish_non_exhaustive()
    }
}

impl<F, B, E> fmt::Debug for ResponseFuture<F, B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
