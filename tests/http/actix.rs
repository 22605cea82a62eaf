//! The common tests, on actix-web.

use std::convert::Infallible;
use std::time::Duration;

use actix_web::dev::ServiceResponse;
use actix_web::error::InternalError;
use actix_web::http::StatusCode;
use actix_web::{App, HttpMessage, HttpRequest, HttpResponse, HttpServer, web};
use tickgate::ManualClock;
pub use tickgate::actix::{Limit, RateLimit as Middleware};
use tickgate::rules::Rules;

use crate::support::{Account, Server, Streams, direct, header, quota, told};

#[path = "common/mod.rs"]
#[expect(clippy::duplicate_mod, reason = "each framework runs the same tests")]
mod common;

pub type Head = HttpRequest;

pub fn path(head: &Head) -> &str {
    head.path()
}

pub fn query(head: &Head) -> Option<&str> {
    head.uri().query()
}

pub fn from_rules(rules: &Rules, resource: &str) -> Result<Middleware, tickgate::ConfigError> {
    rules.middleware(resource)
}

pub fn gateway(rules: &Rules) -> Middleware {
    rules.middleware_by(|head| head.path().strip_prefix('/'))
}

pub async fn serve(limits: Middleware) -> Server {
    serve_streams(limits, Streams::default()).await
}

/// Has the routes that `common` describes.
pub async fn serve_streams(limits: Middleware, streams: Streams) -> Server {
    let app = move || {
        let streams = streams.clone();
        let stream = move |request: HttpRequest| {
            let end = futures_util::stream::once(streams.open(request.extensions().get().cloned()));
            std::future::ready(
                HttpResponse::Ok()
                    .streaming(futures_util::StreamExt::map(end, Ok::<_, Infallible>)),
            )
        };
        let status =
            async |code: web::Path<u16>| HttpResponse::new(StatusCode::from_u16(*code).unwrap());
        let tell = async |request: HttpRequest| {
            let extensions = request.extensions();
            told(extensions.get(), extensions.get(), extensions.get())
        };
        App::new()
            .wrap(limits.clone())
            .wrap_fn(|request, service| {
                request.extensions_mut().insert(Account(request.path().len()));
                actix_web::dev::Service::call(service, request)
            })
            .route("/stream", web::to(stream))
            .route("/status/{code}", web::to(status))
            .route("/told", web::to(tell))
            .default_service(web::to(async || "ok"))
    };
    // By default actix-web goes on with a request whose client has closed its side.
    let server = HttpServer::new(app).workers(2).h1_allow_half_closed(false).disable_signals();
    let server = server.bind("127.0.0.1:0").unwrap();
    let address = server.addrs()[0];
    let running = server.run();
    let stop = StopOnDrop(running.handle());
    tokio::spawn(async move {
        let _stop = stop;
        running.await
    });
    Server(address)
}

struct StopOnDrop(actix_web::dev::ServerHandle);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        drop(self.0.stop(false));
    }
}

#[tokio::test]
async fn a_handler_replaces_the_refusal() {
    let limits = Middleware::new([Limit::everyone(direct(quota("1/5s")))]);
    let server = serve(limits.on_refusal(|request, _, mut response| {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        response.set_body(request.path().to_owned()).map_into_boxed_body()
    }))
    .await;
    assert_eq!(server.get("/q", &[]).await.body(), "ok");
    let refused = server.get("/q", &[]).await;
    assert_eq!((refused.status().as_u16(), &**refused.body()), (503, "/q"));
    assert_eq!(header(&refused, "retry-after"), Some("5"));
}

#[tokio::test]
async fn an_error_from_inner_middleware_counts_as_its_status() {
    for (status, falls) in [(StatusCode::UNAUTHORIZED, false), (StatusCode::BAD_GATEWAY, true)] {
        let clock = ManualClock::new();
        let rules = Rules::builder().clock(clock.clone()).parse(
            "limits.busy = { concurrency = { min = 2, max = 500 } }
            limits.plan = { quota = '500/day', algorithm = 'sliding_log', refund_on = '5xx' }
            resources.api = ['busy', 'plan']",
        );
        let rules = rules.unwrap();
        let app = App::new().wrap_fn(move |_, _| {
            clock.advance(Duration::from_secs(1));
            std::future::ready(Err::<ServiceResponse, _>(InternalError::new("", status).into()))
        });
        let app = actix_web::test::init_service(app.wrap(rules.middleware("api").unwrap())).await;
        for _ in 0..100 {
            let request = actix_web::test::TestRequest::get().to_request();
            assert!(actix_web::test::try_call_service(&app, request).await.is_err());
        }
        let budget = async |name| rules.limit(name).unwrap().peek(()).await.unwrap();
        assert_eq!(budget("busy").await.limit() == 2, falls, "{status}");
        assert_eq!(budget("plan").await.remaining(), if falls { 500 } else { 400 });
    }
}
