use http::HeaderName;

use super::network::Address;

/// A request's own text, as its framework holds it.
pub(crate) trait Message {
    fn peer(&self) -> Option<Address>;

    /// The values of a header, in the order that they came.
    fn lines(&self, name: &HeaderName) -> impl DoubleEndedIterator<Item = &[u8]>;

    fn method(&self) -> Option<&str>;

    /// As it was sent, like the query.
    fn path(&self) -> Option<&str>;

    fn query(&self) -> Option<&str>;

    /// The host in the request's target, where HTTP/2 puts it.
    fn authority(&self) -> Option<&str>;
}
