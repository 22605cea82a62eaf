//! The tower layer, in front of a handler that answers when it is told to.

use std::convert::Infallible;
use std::net::SocketAddr;

use ::http::{Request, Response, StatusCode};
use ::tower::{Layer as _, ServiceExt, service_fn};
use tickgate::tower::{Fields, Limit, RateLimitLayer};
use tokio::sync::{mpsc, oneshot};

use super::*;
use crate::verbs::{Setup, Who};

/// Requests go through the layer, and every other verb to the limiters behind it.
pub struct Layer {
    library: Library,
    layer: RateLimitLayer,
}

impl Layer {
    pub fn new(setup: &Setup, clock: &ManualClock) -> Self {
        let library =
            Library::new(Main::by_text, &Setup { has_state_file: false, ..*setup }, clock);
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
    let (arrive, mut arrivals) = mpsc::unbounded_channel();
    let handler = service_fn(move |request: Request<String>| {
        let (respond, status) = oneshot::channel::<StatusCode>();
        arrive.send((passed(request.extensions().get().copied()), respond)).unwrap();
        async {
            Ok::<_, Infallible>(
                Response::builder().status(status.await.unwrap()).body(String::new()).unwrap(),
            )
        }
    });
    let request = Request::builder()
        .header("x-user", user(who.key))
        .extension(SocketAddr::from(([192, 0, 2, 1], 4711)))
        .extension(cost as u64)
        .extension(TIERS[who.tier]);
    let mut response = Box::pin(layer.layer(handler).oneshot(request.body(String::new()).unwrap()));
    let arrival = block_on(async {
        tokio::select! {
            biased;
            refusal = &mut response => Err(refusal.unwrap()),
            Some(arrival) = arrivals.recv() => Ok(arrival),
        }
    });
    let (mut answer, respond) = match arrival {
        Ok((outcome, respond)) => (Answer::of(outcome), respond),
        Err(refusal) => {
            assert_eq!(refusal.status(), StatusCode::TOO_MANY_REQUESTS);
            return refused(*refusal.extensions().get().unwrap());
        }
    };
    let finish = move |refund| {
        respond.send(if refund { StatusCode::OK } else { StatusCode::UNAUTHORIZED }).unwrap();
        block_on(response).unwrap()
    };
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
