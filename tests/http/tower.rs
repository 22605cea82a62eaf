//! The common tests on axum, and what is particular to tower.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Waker};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::routing::get;
use futures_util::StreamExt;
use http::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tickgate::rules::Rules;
use tickgate::tower::Fields;
pub use tickgate::tower::{Limit, RateLimitLayer as Middleware};
use tokio::task::JoinSet;
use tower::limit::ConcurrencyLimit;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};

use crate::support::{Account, Server, Streams, direct, header, keyed, listen, quota, told};

#[path = "common/mod.rs"]
mod common;

const STEP: Duration = Duration::from_millis(100);
const USER: &str = "x-user-id";

pub type Head = http::request::Parts;

pub fn path(head: &Head) -> &str {
    head.uri.path()
}

pub fn query(head: &Head) -> Option<&str> {
    head.uri.query()
}

pub fn from_rules(rules: &Rules, resource: &str) -> Result<Middleware, tickgate::ConfigError> {
    rules.layer(resource)
}

pub fn gateway(rules: &Rules) -> Middleware {
    rules.layer_by(|head| head.uri.path().strip_prefix('/'))
}

pub async fn serve(limits: Middleware) -> Server {
    serve_streams(limits, Streams::default()).await
}

/// Has the routes that `common` describes.
pub async fn serve_streams(limits: Middleware, streams: Streams) -> Server {
    let stream = async move |found: http::Extensions| {
        Body::from_stream(
            futures_util::stream::once(streams.open(found.get().cloned())).map(Ok::<_, Infallible>),
        )
    };
    let status = async |Path(code): Path<u16>| StatusCode::from_u16(code).unwrap();
    let tell = async |found: http::Extensions| told(found.get(), found.get(), found.get());
    let sign_in = async |mut request: axum::extract::Request| {
        let account = Account(request.uri().path().len());
        request.extensions_mut().insert(account);
        request
    };
    let app = Router::new()
        .route("/stream", get(stream))
        .route("/status/{code}", get(status))
        .route("/told", get(tell))
        .fallback(get(async || "ok"));
    Server::of(app.layer(limits).layer(axum::middleware::map_request(sign_in))).await
}

#[tokio::test]
async fn a_layer_in_a_nested_router_sees_the_whole_path() {
    let rules: Rules =
        "limits.a = { quota = '1/day', when.path = '/api/x' }\nresources.api = ['a']"
            .parse()
            .unwrap();
    let api = Router::new().route("/x", get(async || "ok")).layer(rules.layer("api").unwrap());
    assert_eq!(Server::of(Router::new().nest("/api", api)).await.admits(3, "/api/x", &[]).await, 1);
}

#[tokio::test]
async fn a_failed_grpc_call_is_not_refunded_for_its_status_of_200() {
    let rules: Rules =
        "limits.a = { quota = '2/day', refund_on = '2xx' }\nresources.api = ['a']".parse().unwrap();
    let call = async |Path(code): Path<String>| [("grpc-status", code)];
    let server =
        Server::of(Router::new().route("/{code}", get(call)).layer(rules.layer("api").unwrap()))
            .await;
    assert_eq!([server.admits(5, "/0", &[]).await, server.admits(5, "/16", &[]).await], [5, 2]);
}

#[tokio::test]
async fn nested_layers_list_both_limits_and_keep_the_tighter() {
    for (inner, outer) in [("2/s", "9/s"), ("9/s", "2/s")] {
        let layer =
            |text| Middleware::new([Limit::everyone(direct(quota(text)))]).fields(Fields::Both);
        let app = Router::new().route("/", get(async || "ok"));
        let response =
            Server::of(app.layer(layer(inner)).layer(layer(outer))).await.get("/", &[]).await;
        assert_eq!(response.headers().get_all("ratelimit").iter().count(), 2);
        assert_eq!(header(&response, "x-ratelimit-limit"), Some("2"));
    }
}

#[tokio::test]
async fn a_server_that_gives_no_peer_is_told_how_to() {
    let layer = Middleware::new([Limit::by_address(keyed(quota("9/s")))]);
    let app = Router::new().route("/", get(async || "ok")).layer(layer);
    let (listener, server) = listen().await;
    tokio::spawn(axum::serve(listener, app).into_future());

    let response = server.get("/", &[]).await;
    assert_eq!(response.status(), 500);
    assert!(response.body().contains("into_make_service_with_connect_info"), "{response:?}");
}

#[tokio::test]
async fn plain_hyper_gives_the_peer_as_an_extension() {
    let clients = keyed(quota("2/hour"));
    let layer = Middleware::new([Limit::by_address(clients.clone())]);
    let (listener, server) = listen().await;
    tokio::spawn(async move {
        while let Ok((stream, peer)) = listener.accept().await {
            let service = ServiceBuilder::new()
                .map_request(move |mut request: Request<_>| {
                    request.extensions_mut().insert(peer);
                    request
                })
                .layer(layer.clone())
                .service_fn(async |_| Ok::<_, Infallible>(Response::new(String::from("ok"))));
            let connection = hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
            tokio::spawn(connection);
        }
    });
    assert_eq!(server.admits(5, "/", &[]).await, 2);
    assert_eq!(clients.peek(IpAddr::from([127, 0, 0, 1])).remaining(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_held_or_refused_request_keeps_no_place_in_the_inner_service() {
    for max_wait in [STEP, Duration::ZERO] {
        let limit = Limit::everyone(direct(quota("1/hour"))).max_wait(max_wait);
        let inner = ConcurrencyLimit::new(get::<_, _, ()>(async || "ok"), 1);
        let mut service = Middleware::new([limit]).layer(inner.clone());
        let requests = async {
            for status in [200, 429] {
                let ready = ServiceExt::<http::Request<Body>>::ready(&mut service).await.unwrap();
                let response = ready.call(http::Request::new(Body::empty())).await.unwrap();
                assert_eq!(response.status(), status);
            }
            inner.oneshot(http::Request::new(Body::empty())).await.unwrap();
        };
        let finished = tokio::time::timeout(10 * STEP, requests).await;
        assert!(finished.is_ok(), "the only place stayed taken, with a wait of {max_wait:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_routers_clones_share_one_limit() {
    let layer = Middleware::new([Limit::by_address(keyed(quota("5/s")))]);
    let routes = Router::new().route("/a", get(async || "a")).route("/b", get(async || "b"));
    let server = Server::of(routes.layer(layer)).await;
    // A hundred connections at a time stay inside the listen queue and the limit on open files.
    let clients = (0..100).map(|nth| server.admits(15, ["/a", "/b"][nth % 2], &[]));
    let admitted: usize = clients.collect::<JoinSet<_>>().join_all().await.into_iter().sum();
    assert_eq!(admitted, 5);
}

#[test]
fn admitting_by_rates_allocates_nothing() {
    let layer = Middleware::new([
        Limit::by_header(USER, keyed(quota("9/s"))),
        Limit::by_address(keyed(quota("9/s"))),
        Limit::everyone(direct(quota("9/s"))),
    ]);
    let mut service =
        layer.layer(tower::service_fn(async |_| Ok::<_, Infallible>(Response::new(()))));
    let mut allocations = || {
        let peer = SocketAddr::from(([192, 0, 2, 1], 1));
        let request = Request::get("/").header(USER, "alice").extension(peer).body(()).unwrap();
        let info = allocation_counter::measure(|| {
            let response = std::pin::pin!(service.call(request));
            let response = response.poll(&mut Context::from_waker(Waker::noop()));
            assert!(matches!(response, std::task::Poll::Ready(Ok(ok)) if ok.status() == 200));
        });
        info.count_total
    };
    allocations();
    assert_eq!(allocations(), 0);
}

#[tokio::test]
async fn a_handler_replaces_the_refusal() {
    let layer = Middleware::new([Limit::everyone(direct(quota("1/5s")))]);
    let server = serve(layer.on_refusal(|request, denied, mut response| {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        response.map(|_| format!("{}: {}", request.uri, denied.reason()).into())
    }))
    .await;
    assert_eq!(server.get("/q", &[]).await.body(), "ok");
    let refused = server.get("/q", &[]).await;
    assert_eq!((refused.status().as_u16(), &**refused.body()), (503, "/q: rate limit exceeded"));
    assert_eq!(header(&refused, "retry-after"), Some("5"));
}
