//! The `http` crate's requests, as the limits read them.

use std::net::SocketAddr;

use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
use bytes::Bytes;
use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Response, Uri};

use crate::request::{Address, Head, Message, middleware};

/// A request's head, whether or not the request has been taken apart.
pub(super) struct Borrowed<'a> {
    method: &'a Method,
    uri: &'a Uri,
    headers: &'a HeaderMap,
    extensions: &'a Extensions,
}

impl<'a> Borrowed<'a> {
    #[inline]
    pub(super) fn whole<B>(request: &'a Request<B>) -> Self {
        let (headers, extensions) = (request.headers(), request.extensions());
        Self { method: request.method(), uri: request.uri(), headers, extensions }
    }

    #[inline]
    pub(super) fn parts(Parts { method, uri, headers, extensions, .. }: &'a Parts) -> Self {
        Self { method, uri, headers, extensions }
    }
}

impl Message for Borrowed<'_> {
    #[inline(always)]
    fn peer(&self) -> Option<Address> {
        let extensions = self.extensions;
        let peer = extensions.get::<ConnectInfo<SocketAddr>>().map(|info| &info.0);
        peer.or_else(|| extensions.get::<SocketAddr>())
            .or_else(|| extensions.get::<MockConnectInfo<SocketAddr>>().map(|info| &info.0))
            .map(Address::of_socket)
    }

    #[inline]
    fn lines(&self, name: &HeaderName) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.headers.get_all(name).into_iter().map(HeaderValue::as_bytes)
    }

    fn method(&self) -> Option<&str> {
        Some(self.method.as_str())
    }

    /// Inside `Router::nest`, axum has cut the start off the request's own path.
    fn path(&self) -> Option<&str> {
        let original = self.extensions.get::<axum::extract::OriginalUri>();
        Some(original.map_or(self.uri, |original| &original.0).path())
    }

    fn query(&self) -> Option<&str> {
        self.uri.query()
    }

    fn authority(&self) -> Option<&str> {
        self.uri.host()
    }
}

impl Head for Parts {
    type Response = http::response::Parts;
    type Refusal = Response<Bytes>;

    fn refusal(response: Response<Bytes>) -> Response<Bytes> {
        response
    }

    fn with_extension<K: Send + Sync + 'static>(&self, visit: &mut dyn FnMut(&K)) {
        self.extensions.get().map(visit);
    }
}

impl middleware::Extensions for Extensions {
    fn add<T: Clone + Send + Sync + 'static>(&mut self, value: T) {
        self.insert(value);
    }
}
