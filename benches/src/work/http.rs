//! The tower layer beside tower_governor, and the actix-web middleware beside actix-governor, each
//! around a service that answers at once. Then what the rules file's conditions cost.
//!
//! A call makes a request from one of 1,000 addresses, and drops the response. What a layer adds is
//! its time less the bare service's.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddr};
use std::task::{Context, Poll};

use actix_governor::Governor;
use actix_web::dev::{self, ServiceRequest, ServiceResponse, Transform};
use actix_web::test::TestRequest;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{HeaderName, HeaderValue, Request, Response};
use tickgate::actix;
use tickgate::rules::{Caller, Rules};
use tickgate::tower::{self, Fields, RateLimitLayer};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_layer::Layer;
use tower_service::Service;

use super::algorithms::at_once;
use super::peers::{Limit, TICKGATE};
use crate::harness::{Contender, Expect, Work, below};

const SECTION: &str = "Middleware";
const BARE: &str = "bare service";
const CONSTANT: &str = "constant headers alone";
const TOWER_GOVERNOR: &str = "tower_governor";
const CLIENTS: usize = 1_000;
/// Admits all that a client asks, with a burst of the size that real fields carry.
const ROOMY: Limit = Limit::per_second(10_000_000, 100);

pub fn works() -> Vec<Work> {
    let work = |name, limit: Limit, expect, fields: Option<Fields>| {
        Work::new(SECTION, name, move || {
            let layer = RateLimitLayer::new([tower::Limit::by_address(limit.keyed())]);
            let layer = fields.into_iter().fold(layer, RateLimitLayer::fields);
            beside_peers(layer, limit, expect, fields)
        })
    };
    let from_rules = Work::new(SECTION, "Admit, from a rules file", || {
        let quota = ROOMY.quota();
        let file = format!("limits.a = {{ quota = '{quota}', key = 'ip' }}\nresources.api = ['a']");
        let layer =
            file.parse::<Rules>().and_then(|rules| rules.layer("api")).expect("it is valid");
        beside_peers(layer, ROOMY, Expect::Admit, None)
    });
    let works = [
        work("Admit", ROOMY, Expect::Admit, None),
        from_rules,
        work("Admit, with `X-RateLimit-*`", ROOMY, Expect::Admit, Some(Fields::XRateLimit)),
        work("Admit, with the IETF fields", ROOMY, Expect::Admit, Some(Fields::Ietf)),
        work("Refuse", Limit::SHUT, Expect::Refuse, None),
    ];
    let on_actix = |name, limit, expect| {
        Work::new("Middleware for actix-web", name, move || beside_actix_governor(limit, expect))
    };
    let on_actix =
        [on_actix("Admit", ROOMY, Expect::Admit), on_actix("Refuse", Limit::SHUT, Expect::Refuse)];
    let conditional = [20, 64].map(|count| {
        let name = format!("{count} conditional limits, of which three apply");
        Work::new("Rules", name, move || conditions(count))
    });
    works.into_iter().chain(on_actix).map(|work| work.net_of(BARE)).chain(conditional).collect()
}

/// A plain call on `count` limits with conditions, beside one on the three that apply, with none.
fn conditions(count: usize) -> Vec<Contender> {
    let limit = |nth: usize| {
        let key = ["bearer", "ip", "value:user"][nth % 3];
        let when = match nth {
            0 => "path = '/api/{*rest}'".into(),
            1 => "method = 'GET', path = '/api/posts/{id}'".into(),
            2 => "path = '/api/{*rest}', has = 'value:user'".into(),
            _ => match nth % 4 {
                0 => format!("method = 'POST', path = '/api/posts/{{id}}/action{nth}'"),
                1 => format!("path = '/api/kind{nth}/{{*rest}}'"),
                2 => format!("method = ['PUT', 'POST'], path = '/form{nth}'"),
                _ => format!("host = 'site{nth}.example'"),
            },
        };
        (
            format!("[limits.l{nth}]\nquota = '{}'\nkey = '{key}'\n", ROOMY.quota()),
            format!("when = {{ {when} }}\n"),
        )
    };
    let contender = |name, limits: Vec<String>| {
        let names = Vec::from_iter((0..limits.len()).map(|nth| format!("l{nth}")));
        let rules: Rules =
            format!("resources.api = {names:?}\n{}", limits.concat()).parse().expect("it is valid");
        let users =
            (0..CLIENTS).map(|nth| (format!("Bearer token-{nth:020}"), format!("user{nth}")));
        Contender::new(
            name,
            Expect::Admit,
            (rules, Vec::from_iter(users)),
            |(rules, users), random| {
                let client = below(CLIENTS, random);
                let (headers, values) = (
                    [("host", "example.com"), ("authorization", &users[client].0)],
                    [("user", &*users[client].1)],
                );
                let caller = Caller::new()
                    .address(address(client).ip())
                    .method("GET")
                    .uri(black_box("/api/posts/12345"));
                rules.check("api", &caller.headers(&headers).values(&values)).is_ok()
            },
        )
    };
    vec![
        contender(TICKGATE, (0..count).map(limit).map(|(limit, when)| limit + &when).collect()),
        contender("those three, with no conditions", (0..3).map(|nth| limit(nth).0).collect()),
    ]
}

fn beside_actix_governor(limit: Limit, expect: Expect) -> Vec<Contender> {
    let bare = || {
        dev::fn_service(|request: ServiceRequest| {
            ready(Ok::<_, actix_web::Error>(
                black_box(request).into_response(actix_web::HttpResponse::Ok()),
            ))
        })
    };
    let ours = actix::RateLimit::new([actix::Limit::by_address(limit.keyed())]);
    let mut config = actix_governor::GovernorConfigBuilder::default();
    let config =
        config.period(limit.governor().replenish_interval()).burst_size(limit.burst).finish();
    let config = config.expect("not zero");
    vec![
        on_actix(TICKGATE, expect, move || {
            at_once(ours.new_transform(bare())).expect("it cannot fail")
        }),
        on_actix("actix-governor", expect, move || {
            at_once(Governor::new(&config).new_transform(bare())).expect("it cannot fail")
        }),
        on_actix(BARE, Expect::Admit, bare),
    ]
}

/// actix-web's services and requests stay on one thread, so each thread makes its own.
fn on_actix<S, B>(
    name: &'static str,
    expect: Expect,
    service: impl Fn() -> S + Sync + 'static,
) -> Contender
where
    S: dev::Service<ServiceRequest, Response = ServiceResponse<B>>,
{
    Contender::per_thread(name, expect, service, |service, run| {
        let service = service();
        let request = |client| TestRequest::get().peer_addr(address(client)).to_http_request();
        let requests = Vec::from_iter((0..CLIENTS).map(request));
        let is_admitted = |client: usize| {
            let response =
                at_once(service.call(ServiceRequest::from_request(requests[client].clone())));
            black_box(&response).as_ref().is_ok_and(|response| response.status().is_success())
        };
        (0..CLIENTS).for_each(|client| _ = is_admitted(client));
        run.measure(|random| is_admitted(below(CLIENTS, random)));
    })
}

fn address(client: usize) -> SocketAddr {
    (Ipv4Addr::from_bits(client as u32), 4711).into()
}

/// tower_governor has one set of fields, of two headers, which stands beside each of ours.
fn beside_peers(
    ours: RateLimitLayer,
    limit: Limit,
    expect: Expect,
    fields: Option<Fields>,
) -> Vec<Contender> {
    let mut config = GovernorConfigBuilder::default();
    config.period(limit.governor().replenish_interval()).burst_size(limit.burst);
    let governor = if fields.is_some() {
        let layer = GovernorLayer::new(config.use_headers().finish().expect("not zero"));
        serving(TOWER_GOVERNOR, expect, layer.layer(Bare))
    } else {
        let layer = GovernorLayer::new(config.finish().expect("not zero"));
        serving(TOWER_GOVERNOR, expect, layer.layer(Bare))
    };
    let mut contenders = vec![serving(TICKGATE, expect, ours.layer(Bare)), governor];
    contenders.push(serving(BARE, Expect::Admit, Bare));
    contenders.extend(fields.map(with_constant_headers));
    contenders
}

/// The floor under any layer that sends these fields: the header map's own work.
fn with_constant_headers(fields: Fields) -> Contender {
    let names: &[_] = match fields {
        Fields::Ietf => &["ratelimit-policy", "ratelimit"],
        _ => &["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"],
    };
    let names: Vec<_> = names.iter().map(|name| HeaderName::from_static(name)).collect();
    Contender::new(CONSTANT, Expect::Admit, names, |names, random| {
        let mut response = respond(&mut Bare, below(CLIENTS, random));
        for name in names {
            response.headers_mut().insert(name.clone(), const { HeaderValue::from_static("1") });
        }
        black_box(&response).status().is_success()
    })
}

/// A contender that has had a request from each client.
fn serving<S, B>(name: &'static str, expect: Expect, mut service: S) -> Contender
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + Clone + Sync + 'static,
{
    (0..CLIENTS).for_each(|client| _ = respond(&mut service, client));
    Contender::per_thread(name, expect, service, |service, run| {
        let mut service = service.clone();
        run.measure(|random| {
            black_box(&respond(&mut service, below(CLIENTS, random))).status().is_success()
        });
    })
}

#[inline(always)]
fn respond<S, B>(service: &mut S, client: usize) -> Response<B>
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible>,
{
    let mut request = Request::new(Body::empty());
    request.extensions_mut().insert(ConnectInfo(address(client)));
    let Ok(response) = at_once(service.call(black_box(request)));
    response
}

#[derive(Clone)]
struct Bare;

impl Service<Request<Body>> for Bare {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        black_box(&request);
        ready(Ok(Response::new(Body::empty())))
    }
}
