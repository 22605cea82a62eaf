//! One request's way through the layer.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::ResponseBody;
use super::layer::Settings;
use super::ruling::{Aftermath, Ruling};
use crate::request::LimitSet;

/// A service behind a [`RateLimitLayer`](super::RateLimitLayer).
#[derive(Clone)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) settings: Arc<Settings>,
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
    fn call(&mut self, mut request: Request<RequestBody>) -> Self::Future {
        let settings = &*self.settings;
        let ruling;
        if settings.reads_head {
            let (head, body) = request.into_parts();
            ruling = settings.rule(&head.headers, &head.extensions, Some(&head));
            request = Request::from_parts(head, body);
        } else {
            ruling = settings.rule(request.headers(), request.extensions(), None);
        }
        let state = match ruling {
            Ok(Ruling::Go(aftermath)) => {
                if let Some(aftermath) = &aftermath {
                    aftermath.before(request.extensions_mut());
                }
                State::Called { future: self.inner.call(request), aftermath }
            }
            Ok(Ruling::Answer(response)) => {
                self.release_inner();
                State::Answered { response: Some(response) }
            }
            Err(gate) => {
                self.release_inner();
                State::Held { future: Box::pin(self.clone().hold(gate, request)) }
            }
        };
        ResponseFuture { state }
    }
}

impl<S: Clone> RateLimit<S> {
    /// Frees what `poll_ready` reserved for a call that is not made, such as a place in a buffer.
    /// A service keeps that until it is called or dropped, and its clones start with none.
    fn release_inner(&mut self) {
        self.inner = self.inner.clone();
    }

    /// The inner service is made ready only afterwards, so that a held request reserves nothing in it.
    async fn hold<RequestBody, B>(
        mut self,
        gate: Arc<LimitSet>,
        request: Request<RequestBody>,
    ) -> Result<Response<ResponseBody<B>>, S::Error>
    where
        S: Service<Request<RequestBody>, Response = Response<B>>,
    {
        let (mut head, body) = request.into_parts();
        let aftermath = match self.settings.rule_later(&gate, &head).await {
            Ruling::Answer(response) => return Ok(response.map(ResponseBody::text)),
            Ruling::Go(aftermath) => aftermath.inspect(|it| it.before(&mut head.extensions)),
        };
        std::future::poll_fn(|context| self.inner.poll_ready(context)).await?;
        let response = self.inner.call(Request::from_parts(head, body)).await?;
        let Some(aftermath) = aftermath else { return Ok(finish(None, response)) };
        let (head, body) = response.into_parts();
        // Before the response leaves, so that the client's next request finds the charge back.
        #[cfg(feature = "redis")]
        let aftermath = aftermath.refund_everywhere(&head).await;
        Ok(finish(Some(aftermath), Response::from_parts(head, body)))
    }
}

#[inline(always)]
fn finish<B>(
    aftermath: Option<Box<Aftermath>>,
    response: Response<B>,
) -> Response<ResponseBody<B>> {
    let Some(aftermath) = aftermath else {
        return response.map(|body| ResponseBody::inner(body, None));
    };
    let (mut head, body) = response.into_parts();
    let permits = aftermath.after(&mut head);
    Response::from_parts(head, ResponseBody::inner(body, permits))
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
        Called { #[pin] future: F, aftermath: Option<Box<Aftermath>> },
        Answered { response: Option<Box<Response<Bytes>>> },
        Held { future: Pin<Box<dyn Future<Output = Result<Response<ResponseBody<B>>, E>> + Send>> },
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F, B, E> {
    type Output = Result<Response<ResponseBody<B>>, E>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            // An arm of its own, which spares the response a copy.
            Projected::Called { future, aftermath: None } => {
                future.poll(context).map_ok(|response| finish(None, response))
            }
            Projected::Called { future, aftermath } => {
                future.poll(context).map_ok(|response| finish(aftermath.take(), response))
            }
            Projected::Answered { response } => {
                let response = response.take().expect("a future is not polled after it is ready");
                Poll::Ready(Ok(response.map(ResponseBody::text)))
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
