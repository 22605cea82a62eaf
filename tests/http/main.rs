//! The middleware, in real servers on loopback.

#[cfg(feature = "actix")]
mod actix;
mod clients;
mod grpc;
#[cfg(feature = "redis")]
#[path = "../redis/server.rs"]
mod redis_server;
mod support;
mod tower;
