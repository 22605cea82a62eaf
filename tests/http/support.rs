use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tickgate::request::{ClientAddress, RequestTab};
use tickgate::{Algorithm, Allowed, AsKey, Denied, KeyedLimiter, Limiter, ManualClock, Quota};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

/// A limiter whose time stands still.
pub fn direct(algorithm: impl Into<Algorithm>) -> Limiter {
    Limiter::builder(algorithm).clock(ManualClock::new()).build()
}

pub fn keyed<K: AsKey<K>>(algorithm: impl Into<Algorithm>) -> KeyedLimiter<K> {
    KeyedLimiter::builder(algorithm).clock(ManualClock::new()).build()
}

pub async fn listen() -> (TcpListener, Server) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = Server(listener.local_addr().unwrap());
    (listener, server)
}

/// Waits for what another task is about to bring about.
pub async fn until(mut is_so: impl FnMut() -> bool) {
    let wait = async {
        while !is_so() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(20), wait).await.expect("it never came about");
}

/// A server on loopback, which ends with the test's runtime.
#[derive(Clone, Copy)]
pub struct Server(pub SocketAddr);

impl Server {
    pub async fn of(app: Router) -> Self {
        let (listener, server) = listen().await;
        let service = app.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, service).into_future());
        server
    }

    /// Sends a request on a connection of its own, and leaves the body unread.
    pub async fn open(self, path: &str, headers: Headers<'_>) -> Response<Incoming> {
        let stream = TokioIo::new(TcpStream::connect(self.0).await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        let mut request = Request::get(path).header("host", "test");
        for (name, value) in headers {
            request = request.header(*name, HeaderValue::from_bytes(value.as_bytes()).unwrap());
        }
        sender.send_request(request.body(String::new()).unwrap()).await.unwrap()
    }

    pub async fn get(self, path: &str, headers: Headers<'_>) -> Response<String> {
        let (head, body) = self.open(path, headers).await.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        Response::from_parts(head, String::from_utf8(body.to_vec()).unwrap())
    }

    pub async fn status(self, path: &str, headers: Headers<'_>) -> u16 {
        self.get(path, headers).await.status().as_u16()
    }

    /// How many of `count` requests in turn pass. The rest must be refused.
    pub async fn admits(self, count: usize, path: &str, headers: Headers<'_>) -> usize {
        let mut admitted = 0;
        for _ in 0..count {
            match self.status(path, headers).await {
                200 => admitted += 1,
                other => assert_eq!(other, 429),
            }
        }
        admitted
    }
}

pub fn header<'a, B>(response: &'a Response<B>, name: &str) -> Option<&'a str> {
    response.headers().get(name).map(|value| value.to_str().unwrap())
}

#[derive(Clone, Hash)]
pub struct Account(pub usize);

impl tickgate::Key for Account {}

#[cfg(feature = "redis")]
impl tickgate::redis::SharedKey for Account {
    fn encode(&self, out: &mut tickgate::redis::KeyEncoder) {
        self.0.encode(out);
    }
}

/// The bodies that a server has begun.
#[derive(Clone, Default)]
pub struct Streams(Arc<Mutex<Vec<oneshot::Sender<()>>>>);

impl Streams {
    /// The only chunk of a body, which comes when the test ends it.
    pub fn open(&self, tab: Option<RequestTab>) -> impl Future<Output = Bytes> + use<> {
        let (sender, ended) = oneshot::channel();
        self.0.lock().unwrap().push(sender);
        async move {
            _ = ended.await;
            tab.inspect(|tab| tab.settle(30));
            "end".into()
        }
    }

    pub fn end_all(&self) {
        self.0.lock().unwrap().clear();
    }
}

/// What a handler found in its request's extensions.
pub fn told(
    client: Option<&ClientAddress>,
    allowed: Option<&Allowed>,
    denied: Option<&Denied>,
) -> String {
    let client = client.map(|client| client.0.to_string());
    let allowed = allowed.map(|allowed| format!("{} left", allowed.remaining()));
    let found = [client, allowed, denied.map(|_| "would be refused".into())];
    Vec::from_iter(found.into_iter().flatten()).join(" ")
}
