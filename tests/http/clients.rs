//! The layers for clients, around hyper's client and against real servers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use axum::Router;
use http::{HeaderMap, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tickgate::tower::{BreakerLayer, PaceLayer};
use tickgate::{
    BreakerOpen, BreakerState, CircuitBreaker, Clock, Concurrency, Denied, KeyedLimiter,
    ManualClock, Quota, Reason,
};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Answers with the status in the path, and with the request's own headers.
struct Server {
    host: String,
    hits: Arc<AtomicUsize>,
}

impl Server {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server =
            Self { host: listener.local_addr().unwrap().to_string(), hits: Arc::default() };
        let hits = Arc::clone(&server.hits);
        let echo = async move |uri: http::Uri, headers: HeaderMap| {
            hits.fetch_add(1, SeqCst);
            (uri.path()[1..].parse::<StatusCode>().unwrap(), headers)
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(echo)).into_future());
        server
    }

    fn request(&self, status: u16, headers: &[(&str, &str)]) -> Request<String> {
        let request = Request::get(format!("http://{}/{status}", self.host));
        let request =
            headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        request.body(String::new()).unwrap()
    }

    /// The number of requests, once those that are under way have arrived.
    async fn assert_hits(&self, expected: usize) {
        let arrived = async {
            while self.hits.load(SeqCst) < expected {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(secs(10), arrived).await.expect("a request was held too long");
        sleep(Duration::from_millis(20)).await;
        assert_eq!(self.hits.load(SeqCst), expected);
    }
}

fn hyper() -> Client<HttpConnector, String> {
    Client::builder(TokioExecutor::new()).build_http()
}

fn hosts(quota: &str) -> (KeyedLimiter<String>, ManualClock) {
    let (quota, clock) = (quota.parse::<Quota>().unwrap(), ManualClock::new());
    (KeyedLimiter::builder(quota).clock(clock.clone()).build(), clock)
}

fn send<S>(client: &S, request: Request<String>) -> JoinHandle<Result<u16, BoxError>>
where
    S: Service<Request<String>, Response = Response<Incoming>, Error = BoxError, Future: Send>,
    S: Clone + Send + 'static,
{
    let response = client.clone().oneshot(request);
    tokio::spawn(async { Ok(timeout(secs(10), response).await??.status().as_u16()) })
}

#[tokio::test]
async fn each_host_is_paced_and_holds_up_no_other() {
    let (slow, other) = (Server::start().await, Server::start().await);
    let (hosts, clock) = hosts("1/s");
    let client =
        ServiceBuilder::new().layer(PaceLayer::new(hosts)).concurrency_limit(1).service(hyper());
    for _ in 0..3 {
        send(&client, slow.request(200, &[]));
    }
    slow.assert_hits(1).await;
    assert_eq!(send(&client, other.request(200, &[])).await.unwrap().unwrap(), 200);
    for hits in [2, 3] {
        clock.advance(secs(1));
        slow.assert_hits(hits).await;
    }
}

#[tokio::test]
async fn retry_after_holds_requests_that_were_already_waiting() {
    let server = Server::start().await;
    let (hosts, clock) = hosts("1/s");
    let client = PaceLayer::new(hosts).layer(hyper());
    let refused = send(&client, server.request(429, &[("retry-after", "30")]));
    for _ in 0..2 {
        send(&client, server.request(200, &[]));
    }
    assert_eq!(refused.await.unwrap().unwrap(), 429);
    for step in [1, 1, 27] {
        clock.advance(secs(step));
        server.assert_hits(1).await;
    }
    for hits in [2, 3] {
        clock.advance(secs(1));
        server.assert_hits(hits).await;
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_holds_requests_that_were_waiting_for_the_inner_service() {
    let hosts = KeyedLimiter::builder(Quota::per_second(10)).clock(Clock::tokio()).build();
    let start = tokio::time::Instant::now();
    let refuse = move |_| async move {
        let sent = start.elapsed().as_secs();
        sleep(secs(1)).await;
        Response::builder().status(429).header("retry-after", "40").body(sent)
    };
    let client =
        ServiceBuilder::new().layer(PaceLayer::new(hosts)).concurrency_limit(1).service_fn(refuse);
    let get = |_| client.clone().oneshot(Request::get("http://a/").body(()).unwrap());
    let responses = futures_util::future::join_all((0..3).map(get)).await;
    let sent = responses.into_iter().map(|response| Some(response.ok()?.into_body()));
    assert_eq!(Vec::from_iter(sent), [Some(0), Some(41), None]);
}

#[tokio::test]
async fn retry_after_is_read_in_every_form() {
    let server = Server::start().await;
    let date = ("date", "Sun, 06 Nov 1994 08:49:37 GMT");
    for (status, value, pause) in [
        (429, "120", Some(secs(120))),
        (503, "1.5", Some(Duration::from_millis(1_500))),
        (403, "60", Some(secs(60))),
        (429, "Sun, 06 Nov 1994 08:51:37 GMT", Some(secs(120))),
        (429, "Sunday, 06-Nov-94 08:49:47 GMT", Some(secs(10))),
        (429, "Sun Nov  6 08:49:42 1994", Some(secs(5))),
        (429, "99999999999999999999999", Some(secs(86_400))),
        (429, "Sun, 06 Nov 1994 08:00:00 GMT", None),
        (429, "0", None),
        (429, "-5", None),
        (429, "soon", None),
        (429, "", None),
        (202, "120", None),
    ] {
        let client = PaceLayer::new(hosts("100/s").0).max_wait(Duration::ZERO).layer(hyper());
        let first = send(&client, server.request(status, &[("retry-after", value), date]));
        assert_eq!(first.await.unwrap().unwrap(), status);
        let denied = send(&client, server.request(200, &[])).await.unwrap().err();
        let denied = denied.map(|error| *error.downcast::<Denied>().unwrap());
        let found = denied.map(|denied| (denied.reason(), denied.retry_after().unwrap()));
        assert_eq!(found, pause.map(|pause| (Reason::Blocked, pause)), "{status} {value}");
    }
}

#[tokio::test]
async fn a_date_is_measured_from_our_clock_if_the_server_sends_none() {
    let server = Server::start().await;
    let (hosts, _clock) = hosts("100/s");
    let client = PaceLayer::new(hosts.clone()).layer(hyper());
    let until = httpdate::fmt_http_date(SystemTime::now() + secs(1_000));
    let request = server.request(503, &[("retry-after", &until), ("date", "none")]);
    send(&client, request).await.unwrap().unwrap();
    let pause = hosts.check(&server.host).unwrap_err().retry_after().unwrap();
    assert!((secs(900)..=secs(1_000)).contains(&pause), "{pause:?}");
}

#[tokio::test]
async fn spellings_of_a_host_share_a_budget() {
    let (hosts, _clock) = hosts("10/day");
    let answer = service_fn(async |_| Response::builder().body(()));
    let client = PaceLayer::new(hosts.clone()).layer(answer);
    for uri in
        ["https://Example.test", "https://example.test.:443/", "http://me:pw@example.test:80", "/"]
    {
        let request = Request::get(uri).header("host", "example.test").body(()).unwrap();
        client.clone().oneshot(request).await.unwrap();
    }
    assert_eq!((hosts.len(), hosts.peek("example.test").remaining()), (1, 6));
}

#[tokio::test]
async fn a_concurrency_limit_is_held_until_the_response() {
    let hosts = KeyedLimiter::new(Concurrency::new(2));
    let free = || hosts.peek("example.test").remaining();
    let seen = hosts.clone();
    let answer = service_fn(move |_| {
        std::future::ready(Response::builder().body(seen.peek("example.test").remaining()))
    });
    let request = Request::get("http://example.test/").body(()).unwrap();
    let response = PaceLayer::new(hosts.clone()).layer(answer).oneshot(request).await.unwrap();
    assert_eq!((*response.body(), free()), (1, 2));
}

fn breaker() -> (CircuitBreaker, ManualClock) {
    let clock = ManualClock::new();
    let builder = CircuitBreaker::builder().window(2).min_calls(2).failure_percent(100);
    (builder.clock(clock.clone()).build(), clock)
}

#[tokio::test]
async fn server_errors_open_the_breaker_and_a_probe_closes_it() {
    let server = Server::start().await;
    let (breaker, clock) = breaker();
    let client = BreakerLayer::new(breaker.clone()).layer(hyper());
    let get = async |status| send(&client, server.request(status, &[])).await.unwrap();
    for status in [404, 429, 500, 503] {
        assert_eq!(get(status).await.unwrap(), status);
    }
    let open = get(200).await.unwrap_err().downcast::<BreakerOpen>().unwrap();
    assert_eq!(open.retry_after(), Some(secs(5)));
    server.assert_hits(4).await;

    clock.advance(secs(5));
    // A probe that is given up leaves its turn to the next call.
    drop(client.clone().ready().await.unwrap().call(server.request(500, &[])));
    assert_eq!(get(200).await.unwrap(), 200);
    assert_eq!(breaker.state(), BreakerState::Closed);
}

#[tokio::test]
async fn a_server_that_hangs_up_opens_the_breaker() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = Server { host: listener.local_addr().unwrap().to_string(), hits: Arc::default() };
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let client = BreakerLayer::new(breaker().0).layer(hyper());
    for is_open in [false, false, true] {
        let error = send(&client, server.request(200, &[])).await.unwrap().unwrap_err();
        assert_eq!(error.is::<BreakerOpen>(), is_open, "{error}");
    }
}

#[tokio::test]
async fn the_user_chooses_which_responses_are_failures() {
    let server = Server::start().await;
    let (breaker, _clock) = breaker();
    let layer = BreakerLayer::new(breaker.clone());
    let client = layer.failure_if(|_, headers| headers.contains_key("x-failed")).layer(hyper());
    for (status, header, state) in
        [(500, "x-fine", BreakerState::Closed), (200, "x-failed", BreakerState::Open)]
    {
        for _ in 0..2 {
            send(&client, server.request(status, &[(header, "1")])).await.unwrap().unwrap();
        }
        assert_eq!(breaker.state(), state);
    }
}

#[tokio::test]
async fn our_own_refusals_do_not_open_the_breaker() {
    let server = Server::start().await;
    let pace = PaceLayer::new(hosts("0/s").0);
    let client =
        ServiceBuilder::new().layer(BreakerLayer::new(breaker().0)).layer(pace).service(hyper());
    for _ in 0..3 {
        assert!(send(&client, server.request(200, &[])).await.unwrap().unwrap_err().is::<Denied>());
    }
}
