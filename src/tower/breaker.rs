//! A layer that puts a [`CircuitBreaker`] in front of a service.

use std::error::Error;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{HeaderMap, Response, StatusCode};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use crate::{BreakerCall, BreakerOpen, CircuitBreaker, Denied};

type BoxError = Box<dyn Error + Send + Sync>;
type IsFailure = Arc<dyn Fn(StatusCode, &HeaderMap) -> bool + Send + Sync>;

/// Fails calls at once, with a [`BreakerOpen`] error, while the service behind it is failing.
///
/// An error or a 5xx status is a failure. Every service that the layer makes shares its breaker.
///
/// ```
/// use tickgate::tower::BreakerLayer;
/// use tickgate::{BreakerOpen, CircuitBreaker};
/// use tower::{Layer, ServiceExt, service_fn};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let backend = service_fn(async |()| http::Response::builder().status(502).body(()));
/// let client = BreakerLayer::new(CircuitBreaker::builder().min_calls(1).build()).layer(backend);
///
/// assert_eq!(client.clone().oneshot(()).await.unwrap().status(), 502);
/// assert!(client.oneshot(()).await.unwrap_err().is::<BreakerOpen>());
/// # }
/// ```
#[derive(Clone)]
pub struct BreakerLayer {
    breaker: CircuitBreaker,
    is_failure: IsFailure,
}

impl BreakerLayer {
    /// Keep a clone of `breaker` to watch its state.
    pub fn new(breaker: CircuitBreaker) -> Self {
        Self { breaker, is_failure: Arc::new(|status, _| status.is_server_error()) }
    }

    /// Chooses which responses are failures, in place of those with a 5xx status.
    #[must_use]
    pub fn failure_if(
        self,
        is_failure: impl Fn(StatusCode, &HeaderMap) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { is_failure: Arc::new(is_failure), ..self }
    }
}

impl<S> Layer<S> for BreakerLayer {
    type Service = Breaker<S>;

    fn layer(&self, inner: S) -> Breaker<S> {
        Breaker { inner, layer: self.clone() }
    }
}

/// The service that a [`BreakerLayer`] makes.
#[derive(Clone, Debug)]
pub struct Breaker<S> {
    inner: S,
    layer: BreakerLayer,
}

impl<S, R, B> Service<R> for Breaker<S>
where
    S: Service<R, Response = Response<B>, Error: Into<BoxError>>,
{
    type Response = Response<B>;
    type Error = BoxError;
    type Future = BreakerFuture<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, request: R) -> Self::Future {
        let state = match self.layer.breaker.try_call() {
            Ok(call) => State::Called {
                future: self.inner.call(request),
                call: Some(call),
                is_failure: Arc::clone(&self.layer.is_failure),
            },
            Err(open) => State::Open { open },
        };
        BreakerFuture { state }
    }
}

pin_project! {
    /// The future of a [`Breaker`].
    pub struct BreakerFuture<F> {
        #[pin]
        state: State<F>,
    }
}

pin_project! {
    #[project = Projected]
    enum State<F> {
        Called { #[pin] future: F, call: Option<BreakerCall>, is_failure: IsFailure },
        Open { open: BreakerOpen },
    }
}

impl<F, B, E> Future for BreakerFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<B>, BoxError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (future, call, is_failure) = match self.project().state.project() {
            Projected::Called { future, call, is_failure } => (future, call, is_failure),
            Projected::Open { open } => return Poll::Ready(Err((*open).into())),
        };
        let result = ready!(future.poll(context)).map_err(Into::into);
        let call = call.take().expect("a future is not polled after it is ready");
        match &result {
            Ok(response) if !is_failure(response.status(), response.headers()) => call.success(),
            // One of our own limits kept the request back, which says nothing of the service.
            Err(error) if error.is::<Denied>() => drop(call),
            _ => call.failure(),
        }
        Poll::Ready(result)
    }
}

impl fmt::Debug for BreakerLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BreakerLayer").field(&self.breaker).finish()
    }
}

impl<F> fmt::Debug for BreakerFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BreakerFuture").finish_non_exhaustive()
    }
}
