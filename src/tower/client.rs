//! A layer for HTTP clients, which paces requests by host and obeys `Retry-After`.

use std::error::Error;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use http::header::{DATE, HOST, RETRY_AFTER};
use http::uri::Authority;
use http::{Request, Response, StatusCode};
use tower_layer::Layer;
use tower_service::Service;

use crate::KeyedLimiter;

type BoxError = Box<dyn Error + Send + Sync>;

/// Holds each outgoing request until its host has budget, and for as long as the host's last
/// `Retry-After` asks. It sends nothing twice.
///
/// The key is the host in lower case, with its port unless that is the scheme's own:
/// `api.example.com` or `localhost:8080`. A request that would wait too long fails, unsent, with a
/// [`Denied`](crate::Denied) error.
///
/// ```
/// use tickgate::tower::PaceLayer;
/// use tickgate::{Denied, KeyedLimiter, Quota, Reason};
/// use tower::{Layer, ServiceExt, service_fn};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let busy = service_fn(async |_| {
///     http::Response::builder().status(429).header("retry-after", "600").body(())
/// });
/// let client = PaceLayer::new(KeyedLimiter::new(Quota::per_second(10))).layer(busy);
/// let get = || http::Request::get("https://api.example.com/").body(());
///
/// assert_eq!(client.clone().oneshot(get()?).await?.status(), 429);
/// let error = client.oneshot(get()?).await.unwrap_err();
/// assert_eq!(error.downcast::<Denied>()?.reason(), Reason::Blocked);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct PaceLayer {
    hosts: KeyedLimiter<String>,
    max_wait: Duration,
    max_retry_after: Duration,
}

impl PaceLayer {
    /// Keep a clone of `hosts` to give a host an override, or to lift its block with `reset`.
    pub fn new(hosts: KeyedLimiter<String>) -> Self {
        Self {
            hosts,
            max_wait: Duration::from_secs(60),
            max_retry_after: Duration::from_secs(86_400),
        }
    }

    /// The longest that a request is held. The default is a minute.
    #[must_use]
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// A longer `Retry-After` is cut to this. The default is a day.
    #[must_use]
    pub fn max_retry_after(self, max_retry_after: Duration) -> Self {
        Self { max_retry_after, ..self }
    }
}

impl<S> Layer<S> for PaceLayer {
    type Service = Pace<S>;

    fn layer(&self, inner: S) -> Pace<S> {
        Pace { inner, layer: self.clone() }
    }
}

/// The service that a [`PaceLayer`] makes.
#[derive(Clone, Debug)]
pub struct Pace<S> {
    inner: S,
    layer: PaceLayer,
}

impl<S, A, B> Service<Request<A>> for Pace<S>
where
    S: Service<Request<A>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    A: Send + 'static,
{
    type Response = Response<B>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Response<B>, BoxError>> + Send>>;

    /// The inner service is made ready after the wait. Otherwise a request that waits for one host
    /// would take up a place in it that another host could use.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<A>) -> Self::Future {
        let Self { mut inner, layer } = self.clone();
        let host = host(&request);
        Box::pin(async move {
            let (start, mut max_wait) = (tokio::time::Instant::now(), layer.max_wait);
            let _admitted = loop {
                let admitted = crate::acquire_all([layer.hosts.ask(&host, 1)], max_wait).await?;
                poll_fn(|context| inner.poll_ready(context)).await.map_err(Into::into)?;
                if !layer.hosts.is_blocked(&host) {
                    break admitted;
                }
                // The host asked for a pause meanwhile. A clone holds no place in the service.
                inner = inner.clone();
                max_wait = layer.max_wait.saturating_sub(start.elapsed());
            };
            let response = inner.call(request).await.map_err(Into::into)?;
            if let Some(pause) = retry_after(&response) {
                layer.hosts.block_for(&host, pause.min(layer.max_retry_after));
            }
            Ok(response)
        })
    }
}

/// Requests that name no host share the empty key, as they share one connection.
fn host<A>(request: &Request<A>) -> String {
    let from_header = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
    let Some(authority) = request.uri().authority().cloned().or_else(from_header) else {
        return String::new();
    };
    let host = authority.host().trim_end_matches('.').to_ascii_lowercase();
    match (request.uri().scheme_str(), authority.port_u16()) {
        (_, None) | (Some("http") | None, Some(80)) | (Some("https") | None, Some(443)) => host,
        (_, Some(port)) => format!("{host}:{port}"),
    }
}

/// How long a refusal asks us to stay away. On other responses, such as 202, the field is about one
/// resource and not the host. GitHub refuses with 403.
fn retry_after<B>(response: &Response<B>) -> Option<Duration> {
    use StatusCode as S;
    if !matches!(response.status(), S::TOO_MANY_REQUESTS | S::SERVICE_UNAVAILABLE | S::FORBIDDEN) {
        return None;
    }
    let field = |name| Some(response.headers().get(name)?.to_str().ok()?.trim());
    let value = field(RETRY_AFTER)?;
    if value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return Some(Duration::try_from_secs_f64(value.parse().ok()?).unwrap_or(Duration::MAX));
    }
    // Measured from the server's own `Date`, so that its clock need not agree with ours.
    let sent = field(DATE).and_then(|date| httpdate::parse_http_date(date).ok());
    httpdate::parse_http_date(value).ok()?.duration_since(sent.unwrap_or_else(SystemTime::now)).ok()
}
