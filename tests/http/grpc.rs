//! A tonic client, and a tonic server behind the layer.

use std::convert::Infallible;

use bytes::{Buf, BufMut, Bytes};
use tickgate::Concurrency;
use tickgate::tower::{Fields, Limit, RateLimitLayer};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::server::{TcpConnectInfo, TcpIncoming};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Code, Request, Response, Status};
use tower::service_fn;

use crate::support::{direct, keyed, listen, quota};

/// Messages are plain bytes, so that the tests need no `protoc`.
struct Plain;

impl Codec for Plain {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Plain {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for Plain {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

async fn echo_behind(layer: RateLimitLayer) -> Channel {
    let echo = service_fn(|request: http::Request<tonic::body::Body>| async {
        let method =
            service_fn(|call: Request<Bytes>| async { Ok(Response::new(call.into_inner())) });
        Ok::<_, Infallible>(tonic::server::Grpc::new(Plain).unary(method, request).await)
    });
    let (listener, server) = listen().await;
    tokio::spawn(
        Server::builder().layer(layer).serve_with_incoming(echo, TcpIncoming::from(listener)),
    );
    Endpoint::from_shared(format!("http://{}", server.0)).unwrap().connect().await.unwrap()
}

async fn call(channel: &Channel) -> Result<Response<Bytes>, Status> {
    let mut client = tonic::client::Grpc::new(channel.clone());
    client.ready().await.unwrap();
    client.unary(Request::new("hello".into()), "/test.Echo/Say".parse().unwrap(), Plain).await
}

fn pushback(status: &Status) -> Option<&str> {
    status.metadata().get("grpc-retry-pushback-ms").map(|value| value.to_str().unwrap())
}

#[tokio::test]
async fn a_refusal_is_resource_exhausted_with_pushback() {
    let layer = RateLimitLayer::new([Limit::by_address(keyed(quota("3/s burst 1")))])
        .peer_address(|head| Some(head.extensions.get::<TcpConnectInfo>()?.remote_addr()?.ip()))
        .fields(Fields::XRateLimit);
    let channel = echo_behind(layer).await;

    let reply = call(&channel).await.unwrap();
    assert_eq!(reply.metadata().get("x-ratelimit-remaining").unwrap(), "0");
    assert_eq!(reply.into_inner(), "hello");
    let status = call(&channel).await.unwrap_err();
    assert_eq!((status.code(), pushback(&status)), (Code::ResourceExhausted, Some("334")));
}

#[tokio::test]
async fn a_call_that_can_never_fit_is_told_not_to_retry() {
    let layer = RateLimitLayer::new([Limit::everyone(direct(quota("3/s")))]).cost(|_| 4);
    let status = call(&echo_behind(layer).await).await.unwrap_err();
    assert_eq!((status.code(), pushback(&status)), (Code::ResourceExhausted, Some("-1")));
}

#[tokio::test]
async fn a_permit_is_free_when_the_call_ends() {
    let in_flight = direct(Concurrency::new(1));
    let channel = echo_behind(RateLimitLayer::new([Limit::everyone(in_flight.clone())])).await;
    for _ in 0..20 {
        call(&channel).await.unwrap();
    }
    let _taken = in_flight.try_permit(1).unwrap();
    let status = call(&channel).await.unwrap_err();
    assert_eq!((status.code(), pushback(&status)), (Code::ResourceExhausted, None));
}

#[tokio::test]
async fn a_missing_peer_is_an_internal_error_that_names_the_fix() {
    let layer = RateLimitLayer::new([Limit::by_address(keyed(quota("3/s")))]);
    let status = call(&echo_behind(layer).await).await.unwrap_err();
    assert_eq!(status.code(), Code::Internal);
    assert!(status.message().contains("peer_address"), "{status}");
}
