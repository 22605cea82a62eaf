//! Requests that wait, hold permits, or get their charge back.

use std::time::Duration;

use http_body_util::BodyExt;
use tickgate::{Algorithm, Concurrency, LeakyBucket, Limiter, ManualClock, SlidingLog};
use tokio::task::JoinSet;

use super::{Limit, Middleware, serve, serve_streams};
use crate::support::{Server, Streams, direct, header, keyed, quota, until};

const STEP: Duration = Duration::from_millis(100);

fn send(server: Server, count: usize, path: &'static str) -> JoinSet<u16> {
    (0..count).map(|_| server.status(path, &[])).collect()
}

async fn next(responses: &mut JoinSet<u16>, count: usize) -> (usize, usize) {
    let (mut passed, mut refused) = (0, 0);
    for _ in 0..count {
        let next = tokio::time::timeout(Duration::from_secs(20), responses.join_next());
        match next.await.expect("it is still held").unwrap().unwrap() {
            429 => refused += 1,
            _ => passed += 1,
        }
    }
    (passed, refused)
}

/// Sends all the requests at once to a limit of 10 a second. The held ones leave 100 ms apart.
async fn assert_shape(
    algorithm: impl Into<Algorithm>,
    max_wait: Option<Duration>,
    [at_once, held, refused]: [usize; 3],
) {
    let clock = ManualClock::new();
    let mut limit = Limit::everyone(Limiter::builder(algorithm).clock(clock.clone()).build());
    if let Some(max_wait) = max_wait {
        limit = limit.max_wait(max_wait);
    }
    let server = serve(Middleware::new([limit])).await;
    let mut responses = send(server, at_once + held + refused, "/");
    assert_eq!(next(&mut responses, at_once + refused).await, (at_once, refused));
    for _ in 0..held {
        clock.advance(STEP - Duration::from_nanos(1));
        tokio::time::sleep(Duration::from_millis(5)).await;
        assert!(responses.try_join_next().is_none(), "it left early");
        clock.advance(Duration::from_nanos(1));
        assert_eq!(next(&mut responses, 1).await, (1, 0));
    }
}

#[tokio::test]
async fn requests_are_held_for_a_bounded_time() {
    assert_shape(quota("10/s burst 3"), Some(5 * STEP), [3, 5, 2]).await;
}

/// nginx's `burst=N` is a burst of N + 1 here, and its `delay=N` is `at_once(N + 1)`.
#[tokio::test]
async fn each_mode_of_nginx_has_its_match() {
    assert_shape(quota("10r/s burst 1"), None, [1, 0, 4]).await;
    assert_shape(quota("10r/s burst 21"), None, [21, 0, 9]).await;
    assert_shape(LeakyBucket::new(quota("10r/s burst 4")), None, [1, 3, 2]).await;
    assert_shape(LeakyBucket::new(quota("10r/s burst 6")).at_once(3), None, [3, 3, 2]).await;
}

#[tokio::test]
async fn a_shadow_queue_neither_holds_nor_refuses() {
    let queue = direct(LeakyBucket::new(quota("10r/s burst 4")));
    queue.set_shadow(true);
    let server = serve(Middleware::new([Limit::everyone(queue.clone())])).await;
    assert_eq!(server.admits(6, "/", &[]).await, 6);
    assert_eq!(queue.peek().reset_after(), 4 * STEP);
}

#[tokio::test]
async fn a_limit_that_does_not_hold_refuses_at_once_beside_one_that_does() {
    let holding = Limit::everyone(direct(quota("9/s"))).max_wait(Duration::from_secs(9));
    let layer = Middleware::new([holding, Limit::by_address(keyed(quota("1/s")))]);
    assert_eq!(next(&mut send(serve(layer).await, 3, "/"), 3).await, (1, 2));
}

#[tokio::test]
async fn a_client_that_leaves_while_held_costs_nothing() {
    let limiter = direct(quota("10/s burst 1"));
    let limit = Limit::everyone(limiter.clone()).max_wait(STEP);
    let server = serve(Middleware::new([limit])).await;
    assert_eq!(server.status("/", &[]).await, 200);

    let held = send(server, 1, "/");
    until(|| limiter.peek().reset_after() == 2 * STEP).await;
    drop(held);
    until(|| limiter.peek().reset_after() == STEP).await;
}

async fn streaming(limits: Vec<Limit>) -> (Server, Streams) {
    let streams = Streams::default();
    (serve_streams(Middleware::new(limits), streams.clone()).await, streams)
}

#[tokio::test]
async fn permits_are_held_until_the_body_ends_or_the_client_leaves() {
    let limiters = [direct(Concurrency::new(1)), direct(Concurrency::new(5))];
    let free = || limiters.each_ref().map(|limiter| limiter.peek().remaining());
    let (server, streams) =
        streaming(limiters.iter().cloned().map(Limit::everyone).collect()).await;

    let first = server.open("/stream", &[]).await;
    assert_eq!(free(), [0, 4]);
    let refused = server.get("/stream", &[]).await;
    assert_eq!((refused.status().as_u16(), header(&refused, "retry-after")), (429, None));
    streams.end_all();
    first.into_body().collect().await.unwrap();
    assert_eq!(free(), [1, 5]);

    let second = server.open("/stream", &[]).await;
    assert_eq!(free(), [0, 4]);
    drop(second);
    until(|| free() == [1, 5]).await;
}

#[tokio::test]
async fn a_request_can_wait_for_a_permit() {
    let limit = Limit::everyone(direct(Concurrency::new(1))).max_wait(STEP);
    let (server, streams) = streaming(vec![limit]).await;
    let _first = server.open("/stream", &[]).await;
    let second = tokio::spawn(server.open("/stream", &[]));
    tokio::time::sleep(Duration::from_millis(20)).await;
    assert!(!second.is_finished());
    streams.end_all();
    assert_eq!(second.await.unwrap().status(), 200);
}

#[tokio::test]
async fn only_failed_logins_count() {
    let five = quota("5/min");
    for algorithm in [Algorithm::from(five), SlidingLog::new(five).into()] {
        let limits = Middleware::new([Limit::by_address(keyed(algorithm))]);
        let server = serve(limits.refund_if(|response| response.status.is_success())).await;
        assert_eq!(server.admits(100, "/", &[]).await, 100);
        assert_eq!(next(&mut send(server, 20, "/status/401"), 20).await, (5, 15));
        assert_eq!(server.status("/", &[]).await, 429);
    }
}

#[tokio::test]
async fn a_handler_settles_the_estimate_when_its_stream_ends() {
    for estimate in [0, 10, 50] {
        let (tokens, requests, streams) =
            (direct(quota("100/day")), direct(quota("9/day")), Streams::default());
        let limits = Middleware::new([
            Limit::everyone(tokens.clone()),
            Limit::everyone(requests.clone()).ignore_cost(),
        ]);
        let server = serve_streams(limits.estimate(move |_| estimate), streams.clone()).await;
        let response = server.open("/stream", &[]).await;
        assert_eq!(tokens.peek().remaining(), 100 - estimate);
        streams.end_all();
        response.into_body().collect().await.unwrap();
        assert_eq!(
            (tokens.peek().remaining(), requests.peek().remaining()),
            (70, 9 - estimate.min(1))
        );
    }
}

#[tokio::test]
async fn an_adaptive_limit_falls_on_server_errors() {
    for (path, falls) in [("/status/404", false), ("/status/503", true)] {
        let clock = ManualClock::new();
        let backend = Limiter::builder(Concurrency::adaptive(2, 500)).clock(clock.clone()).build();
        let takes_a_second = move |_: &_| {
            clock.advance(Duration::from_secs(1));
            false
        };
        let limits = [Limit::everyone(backend.clone()), Limit::everyone(direct(quota("999/s")))];
        let server = serve(Middleware::new(limits).refund_if(takes_a_second)).await;
        for _ in 0..100 {
            server.get(path, &[]).await;
        }
        assert_eq!(backend.peek().limit() == 2, falls, "{path}");
    }
}
