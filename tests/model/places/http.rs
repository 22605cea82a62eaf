//! The tower layer, in front of a handler that answers when it is told to.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use ::http::{Request, Response, StatusCode};
use ::tower::{Layer as _, ServiceExt, service_fn};
use tickgate::tower::{Fields, Limit, RateLimitLayer};

use super::library::Main;
use super::outstanding::Task;
use super::*;
use crate::verbs::{Setup, Who};

/// Requests go through the layer, and every other verb to the limiters behind it.
pub struct Layer {
    library: Library,
    layer: RateLimitLayer,
}

impl Layer {
    pub fn new(setup: &Setup, clock: &ManualClock) -> Self {
        let library = Library::by_text(setup, clock);
        let Main::ByText(main) = library.main.clone() else { unreachable!() };
        let second = Limit::everyone(library.second.clone()).ignore_cost();
        let limits = [Limit::by_header("x-user", main), second];
        let layer = RateLimitLayer::new(limits.map(|limit| limit.max_wait(Duration::ZERO)));
        Self { library, layer: prepared(layer) }
    }
}

impl Place for Layer {
    fn apply(&mut self, verb: &Verb, outstanding: &mut Outstanding) -> Option<Answer> {
        match *verb {
            Verb::Request(who, cost) => Some(send(&self.layer, who, cost, None)),
            Verb::Start(who, cost) => Some(send(&self.layer, who, cost, Some(outstanding))),
            _ => self.library.apply(verb, outstanding),
        }
    }
}

pub fn prepared(layer: RateLimitLayer) -> RateLimitLayer {
    layer
        .cost(|head| *head.extensions.get().unwrap())
        .tier(|head| head.extensions.get().copied())
        .fields(Fields::XRateLimit)
        .refund_if(|response| response.status.is_success())
        .on_refusal(|_, denied, mut response| {
            response.extensions_mut().insert(denied);
            response
        })
}

/// Sends a request. With `outstanding`, the handler does not answer until `Verb::Finish`.
pub fn send(
    layer: &RateLimitLayer,
    who: Who,
    cost: i128,
    outstanding: Option<&mut Outstanding>,
) -> Answer {
    let (outcome, status) = (Arc::new(OnceLock::new()), Arc::new(OnceLock::new()));
    let shared = (Arc::clone(&outcome), Arc::clone(&status));
    let handler = service_fn(move |request: Request<String>| {
        let (outcome, status) = shared.clone();
        outcome.set(passed(request.extensions().get().copied())).unwrap();
        poll_fn(move |_| {
            let Some(&status) = status.get() else { return Poll::Pending };
            let response = Response::builder().status::<StatusCode>(status).body(String::new());
            Poll::Ready(Ok::<_, Infallible>(response.unwrap()))
        })
    });
    let request = Request::builder()
        .header("x-user", user(who.key))
        .extension(SocketAddr::from(([192, 0, 2, 1], 4711)))
        .extension(cost as u64)
        .extension(TIERS[who.tier]);
    let mut task = Task::new(layer.layer(handler).oneshot(request.body(String::new()).unwrap()));
    if let Some(Ok(refusal)) = task.poll() {
        assert_eq!(refusal.status(), StatusCode::TOO_MANY_REQUESTS);
        return refused(*refusal.extensions().get().unwrap());
    }

    let mut finish = move |refund| {
        status.set(if refund { StatusCode::OK } else { StatusCode::UNAUTHORIZED }).unwrap();
        task.poll().unwrap().unwrap()
    };
    let mut answer = Answer::of(*outcome.get().expect("the request was held"));
    if let Some(outstanding) = outstanding {
        outstanding.held.push(Box::new(move |refund| drop(finish(refund))));
        return answer;
    }
    let response = finish(false);
    for name in ["limit", "remaining"] {
        if let Some(value) = response.headers().get(format!("x-ratelimit-{name}")) {
            answer = answer.with(name, value.to_str().unwrap().parse().unwrap());
        }
    }
    answer
}
