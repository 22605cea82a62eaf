//! One request's way through the middleware.

use std::fmt;
use std::future::{Ready, poll_fn, ready};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use actix_web::body::EitherBody;
use actix_web::dev::{
    ResponseHead, Service, ServiceRequest, ServiceResponse, Transform, forward_ready,
};
use actix_web::{Error, HttpMessage, HttpRequest, HttpResponse};
use pin_project_lite::pin_project;

use super::body::{OnResponse, ResponseBody};
use crate::request::middleware::{Action, Deferred, Settings};
use crate::request::{Middleware, Unsent};

type Response<B> = ServiceResponse<EitherBody<ResponseBody<B>>>;

/// A service behind a [`RateLimit`](super::RateLimit).
pub struct RateLimitService<S> {
    inner: Rc<S>,
    settings: Arc<Settings<HttpRequest>>,
}

impl<S, B: 'static> Transform<S, ServiceRequest> for Middleware<HttpRequest>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
{
    type Response = Response<B>;
    type Error = Error;
    type Transform = RateLimitService<S>;
    type InitError = ();
    type Future = Ready<Result<RateLimitService<S>, ()>>;

    fn new_transform(&self, inner: S) -> Self::Future {
        ready(Ok(RateLimitService { inner: Rc::new(inner), settings: Arc::clone(&self.0) }))
    }
}

impl<S, B: 'static> Service<ServiceRequest> for RateLimitService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
{
    type Response = Response<B>;
    type Error = Error;
    type Future = ResponseFuture<S::Future, B>;

    forward_ready!(inner);

    #[inline(always)]
    fn call(&self, request: ServiceRequest) -> Self::Future {
        if self.settings.admit_quickly(request.request()) {
            return ResponseFuture { state: State::Admitted { future: self.inner.call(request) } };
        }
        self.decide_and_call(request)
    }
}

impl<S> RateLimitService<S> {
    #[inline(never)]
    fn decide_and_call<B: 'static>(&self, request: ServiceRequest) -> ResponseFuture<S::Future, B>
    where
        S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    {
        let state = match self.settings.decide(request.request(), Some(request.request())) {
            Ok(Action::Proceed(None)) => State::Admitted { future: self.inner.call(request) },
            Ok(Action::Proceed(Some(mut on_response))) => {
                on_response.tell_handler(&mut *request.extensions_mut());
                State::Called { future: self.inner.call(request), on_response: Some(on_response) }
            }
            Ok(Action::Respond(response)) => {
                State::Answered { answer: Some((request.into_parts().0, response)) }
            }
            Err(deferred) => {
                let service =
                    Self { inner: Rc::clone(&self.inner), settings: Arc::clone(&self.settings) };
                State::Held { future: Box::pin(service.hold(deferred, request)) }
            }
        };
        ResponseFuture { state }
    }

    async fn hold<B>(
        self,
        deferred: Box<Deferred>,
        request: ServiceRequest,
    ) -> Result<Response<B>, Error>
    where
        S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    {
        let head = request.request();
        let mut on_response = match self.settings.decide_later(&deferred, head, head).await {
            Action::Respond(response) => {
                return Ok(request.into_response(*response).map_into_right_body());
            }
            Action::Proceed(on_response) => on_response,
        };
        if let Some(on_response) = &mut on_response {
            on_response.tell_handler(&mut *request.extensions_mut());
        }
        poll_fn(|context| self.inner.poll_ready(context)).await?;
        let (response, unsent) = finish(on_response, self.inner.call(request).await);
        unsent.send().await;
        response
    }
}

#[inline(always)]
fn unchanged<B>(response: ServiceResponse<B>) -> Response<B> {
    response.map_body(|_, body| EitherBody::left(ResponseBody::new(body, None)))
}

fn finish<B>(
    on_response: Option<Box<OnResponse>>,
    result: Result<ServiceResponse<B>, Error>,
) -> (Result<Response<B>, Error>, Unsent) {
    let response = match result {
        Ok(response) => response,
        // The server answers with the error's status. Sign-in middleware refuses this way.
        Err(error) => {
            let mut head = ResponseHead::new(error.as_response_error().status_code());
            let unsent = on_response.map(|on_response| {
                let unsent = on_response.refund(&head, head.status.as_u16(), &head.headers);
                on_response.finish(head.status.as_u16(), &mut head.headers);
                unsent
            });
            return (Err(error), unsent.unwrap_or_default());
        }
    };
    let (head, status) = (response.response().head(), response.status().as_u16());
    let unsent = on_response.as_ref().map(|it| it.refund(head, status, &head.headers));
    let response = response.map_body(|head, body| {
        let permits = on_response.and_then(|it| it.finish(status, &mut head.headers));
        EitherBody::left(ResponseBody::new(body, permits))
    });
    (Ok(response), unsent.unwrap_or_default())
}

pin_project! {
    /// The response of a [`RateLimitService`].
    pub struct ResponseFuture<F, B> {
        #[pin]
        state: State<F, B>,
    }
}

pin_project! {
    #[project = Projected]
    enum State<F, B> {
        Admitted { #[pin] future: F },
        // As `Admitted`, with something to do on the response.
        Called { #[pin] future: F, on_response: Option<Box<OnResponse>> },
        Answered { answer: Option<(HttpRequest, Box<HttpResponse>)> },
        Held { future: Pin<Box<dyn Future<Output = Result<Response<B>, Error>>>> },
    }
}

impl<F: Future<Output = Result<ServiceResponse<B>, Error>>, B> Future for ResponseFuture<F, B> {
    type Output = Result<Response<B>, Error>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        match state.as_mut().project() {
            Projected::Admitted { future } => future.poll(context).map_ok(unchanged),
            _ => state.poll_the_rest(context),
        }
    }
}

impl<F: Future<Output = Result<ServiceResponse<B>, Error>>, B> State<F, B> {
    /// Out of line, which spares a plain admission's response a copy.
    #[inline(never)]
    fn poll_the_rest(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Result<Response<B>, Error>> {
        match self.project() {
            Projected::Admitted { future } => future.poll(context).map_ok(unchanged),
            // Nothing is left to send: a request with a shared limit is `Held`.
            Projected::Called { future, on_response } => {
                future.poll(context).map(|result| finish(on_response.take(), result).0)
            }
            Projected::Answered { answer } => {
                let (request, response) =
                    answer.take().expect("a future is not polled after it is ready");
                Poll::Ready(Ok(ServiceResponse::new(request, *response).map_into_right_body()))
            }
            Projected::Held { future } => future.as_mut().poll(context),
        }
    }
}

impl<S> fmt::Debug for RateLimitService<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitService").finish_non_exhaustive()
    }
}

impl<F, B> fmt::Debug for ResponseFuture<F, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
