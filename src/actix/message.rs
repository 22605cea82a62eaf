//! actix-web's requests and headers, as the limits read and write them. It has its own version of
//! the `http` crate, so names and values cross over as bytes.

use actix_web::dev::{self, ResponseHead};
use actix_web::http::StatusCode;
use actix_web::http::header::{self, HeaderMap};
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use bytes::Bytes;
use http::{HeaderName, HeaderValue};

use crate::request::middleware::Extensions;
use crate::request::{Address, Head, Message, ResponseHeaders};

impl Message for HttpRequest {
    #[inline]
    fn peer(&self) -> Option<Address> {
        self.head().peer_addr.as_ref().map(Address::of_socket)
    }

    fn lines(&self, name: &HeaderName) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.headers().get_all(name.as_str()).map(header::HeaderValue::as_bytes)
    }

    fn method(&self) -> Option<&str> {
        Some(self.head().method.as_str())
    }

    fn path(&self) -> Option<&str> {
        Some(self.uri().path())
    }

    fn query(&self) -> Option<&str> {
        self.uri().query()
    }

    fn authority(&self) -> Option<&str> {
        self.uri().host()
    }
}

impl Head for HttpRequest {
    type Response = ResponseHead;
    type Refusal = HttpResponse;

    fn refusal(response: http::Response<Bytes>) -> HttpResponse {
        let (head, body) = response.into_parts();
        let status = StatusCode::from_u16(head.status.as_u16()).expect(SAME_RULES);
        let mut response = HttpResponse::with_body(status, body).map_into_boxed_body();
        for (name, value) in &head.headers {
            response.headers_mut().add(name.clone(), value.clone());
        }
        response
    }

    fn with_extension<K: Send + Sync + 'static>(&self, visit: &mut dyn FnMut(&K)) {
        self.extensions().get().map(visit);
    }
}

impl ResponseHeaders for HeaderMap {
    fn first(&self, name: &HeaderName) -> Option<&[u8]> {
        self.get(name.as_str()).map(header::HeaderValue::as_bytes)
    }

    fn replace(&mut self, name: HeaderName, value: HeaderValue) {
        let (name, value) = convert(&name, &value);
        self.insert(name, value);
    }

    fn add(&mut self, name: HeaderName, value: HeaderValue) {
        let (name, value) = convert(&name, &value);
        self.append(name, value);
    }
}

const SAME_RULES: &str = "both versions of `http` accept the same";

fn convert(name: &HeaderName, value: &HeaderValue) -> (header::HeaderName, header::HeaderValue) {
    (name.as_str().try_into().expect(SAME_RULES), value.as_bytes().try_into().expect(SAME_RULES))
}

impl Extensions for dev::Extensions {
    fn add<T: Clone + Send + Sync + 'static>(&mut self, value: T) {
        self.insert(value);
    }
}
