//! A limit's key: finding it in a request, and reading it as an operator writes it.

use std::borrow::Cow;
use std::fmt;
use std::io::Write;
use std::net::IpAddr;

use smallvec::SmallVec;

use super::client::{Client, Incomplete, Request};
use super::network::{Address, Prefixes, parse_network};
use super::part::{NoText, Part};
use crate::ConfigError;

const SEPARATOR: u8 = b'|';
const ESCAPE: u8 = b'\\';

/// Where the parts of a key are joined, on the stack unless they are long.
pub(super) type Buffer = SmallVec<[u8; 256]>;

/// The key under which a limit counts a request.
///
/// Text is the client's own, and may be a secret such as a token. Escape it before you print it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum RequestKey<'a> {
    /// The limit has one budget for all requests.
    Everyone,
    /// The client's address, with the bits past its prefix zero.
    Address(IpAddr),
    /// The text of one part, or of several joined by `|`. There, a part's own `|` and `\` each
    /// have a `\` in front.
    Text(Cow<'a, str>),
    /// The request lacks its key, so it is counted under its address, apart from the real keys.
    Missing(IpAddr),
    /// The key is of your own type, or the request was refused for lacking it.
    Unknown,
}

impl RequestKey<'_> {
    /// A copy that does not borrow from the request.
    pub fn into_owned(self) -> RequestKey<'static> {
        match self {
            Self::Everyone => RequestKey::Everyone,
            Self::Address(address) => RequestKey::Address(address),
            Self::Text(text) => RequestKey::Text(text.into_owned().into()),
            Self::Missing(address) => RequestKey::Missing(address),
            Self::Unknown => RequestKey::Unknown,
        }
    }
}

impl fmt::Display for RequestKey<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Everyone => f.pad("(everyone)"),
            Self::Address(address) => address.fmt(f),
            Self::Text(text) => f.pad(text),
            Self::Missing(address) => f.pad(&format!("(no key) {address}")),
            Self::Unknown => f.pad("(unknown)"),
        }
    }
}

impl From<()> for RequestKey<'_> {
    fn from((): ()) -> Self {
        Self::Everyone
    }
}

impl From<IpAddr> for RequestKey<'_> {
    fn from(address: IpAddr) -> Self {
        Self::Address(address)
    }
}

impl<'a> From<&'a str> for RequestKey<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text.into())
    }
}

impl<'a> From<&'a String> for RequestKey<'a> {
    fn from(text: &'a String) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for RequestKey<'_> {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

/// What a limit's key is made of.
#[derive(Clone)]
pub(crate) enum KeySource {
    Everyone,
    /// The client's address, grouped as the set's `Addressing` says.
    Client,
    One(Part),
    Joined(Box<[Part]>),
    /// A closure of the store finds it. This is asked only if that finds none.
    Closure,
}

/// What a limit does with a request that lacks its key.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WhenMissing {
    UseAddress,
    Skip,
    Refuse,
}

impl KeySource {
    /// `None` if the key is missing, and `when_missing` says to skip the limit or to refuse.
    #[inline]
    pub(super) fn find<'a>(
        &self,
        client: &'a Client<'_, impl Request>,
        when_missing: WhenMissing,
        buffer: &'a mut Buffer,
    ) -> Result<Option<RequestKey<'a>>, Incomplete> {
        let address = |address: Address| Ok(Some(RequestKey::Address(address.ip())));
        let text = match self {
            Self::Everyone => return Ok(Some(RequestKey::Everyone)),
            Self::Client => return address(client.grouped_address()?),
            Self::One(Part::Address(prefixes)) => {
                return address(prefixes.group(client.address()?));
            }
            Self::One(part) => part.text(client),
            Self::Joined(parts) => join(parts, client, buffer)?,
            Self::Closure => Err(NoText::Missing),
        };
        match (text, when_missing) {
            (Ok(text), _) => Ok(Some(RequestKey::Text(text))),
            // An unclear key never skips a limit, or a client could choose to.
            (Err(_), WhenMissing::Refuse) | (Err(NoText::Missing), WhenMissing::Skip) => Ok(None),
            (Err(_), _) => Ok(Some(RequestKey::Missing(client.grouped_address()?.ip()))),
        }
    }

    pub(crate) fn parts(&self) -> &[Part] {
        match self {
            Self::One(part) => std::slice::from_ref(part),
            Self::Joined(parts) => parts,
            _ => &[],
        }
    }

    pub(crate) fn reads_route(&self) -> bool {
        self.parts().iter().any(Part::reads_route)
    }

    /// The key that requests have, for one that was typed or copied from a log. An error does not
    /// repeat the key.
    pub(crate) fn normal_form(
        &self,
        key: RequestKey<'_>,
        default: Prefixes,
    ) -> Result<RequestKey<'static>, ConfigError> {
        let typed = match (self.parts(), key) {
            ([], RequestKey::Everyone) => return Ok(RequestKey::Everyone),
            ([], _) => return Err(ConfigError::new("this limit has no key; give `()`")),
            (_, RequestKey::Missing(address)) => {
                return Ok(RequestKey::Missing(one_client(&address.to_string(), default)?));
            }
            (_, RequestKey::Address(address)) => address.to_string().into(),
            (_, RequestKey::Text(text)) if !text.trim_ascii().is_empty() => text,
            _ => return Err(ConfigError::new("expected a key, found none")),
        };
        let text = match self.parts() {
            [Part::Address(prefixes)] => return Ok(one_client(&typed, *prefixes)?.into()),
            [part] => part.normal_form(typed.trim_ascii()).into_owned(),
            parts => rejoin(parts, &typed)?,
        };
        Ok(text.into())
    }
}

fn join<'a>(
    parts: &[Part],
    client: &Client<'_, impl Request>,
    buffer: &'a mut Buffer,
) -> Result<Result<Cow<'a, str>, NoText>, Incomplete> {
    buffer.clear();
    for part in parts {
        if let Part::Address(prefixes) = part {
            // Writing to memory cannot fail.
            _ = write!(buffer, "{}|", prefixes.group(client.address()?).ip());
            continue;
        }
        match part.text(client) {
            Ok(text) => push_part(buffer, &text),
            Err(no_text) => return Ok(Err(no_text)),
        }
    }
    Ok(Ok(joined(buffer).into()))
}

/// Adds the part and a separator.
fn push_part(buffer: &mut Buffer, text: &str) {
    let mut pieces = text.as_bytes();
    while let Some(at) = pieces.iter().position(|byte| [SEPARATOR, ESCAPE].contains(byte)) {
        buffer.extend_from_slice(&pieces[..at]);
        buffer.extend_from_slice(&[ESCAPE, pieces[at]]);
        pieces = &pieces[at + 1..];
    }
    buffer.extend_from_slice(pieces);
    buffer.push(SEPARATOR);
}

fn joined(buffer: &Buffer) -> &str {
    str::from_utf8(&buffer[..buffer.len() - 1]).expect("each part was text")
}

/// Splits a typed key, and joins the normal forms of its parts.
fn rejoin(parts: &[Part], typed: &str) -> Result<String, ConfigError> {
    let (mut texts, mut text, mut chars) = (Vec::new(), String::new(), typed.chars());
    while let Some(next) = chars.next() {
        match u8::try_from(next) {
            Ok(SEPARATOR) => texts.push(std::mem::take(&mut text)),
            Ok(ESCAPE) => text.extend(chars.next()),
            _ => text.push(next),
        }
    }
    texts.push(text);
    if texts.len() != parts.len() || texts.iter().any(|text| text.trim_ascii().is_empty()) {
        let count = parts.len();
        return Err(ConfigError::new(format!("expected a key of {count} parts, joined by `|`")));
    }
    let mut buffer = Buffer::new();
    for (part, text) in parts.iter().zip(&texts) {
        let text = match part {
            Part::Address(prefixes) => one_client(text, *prefixes)?.to_string().into(),
            part => part.normal_form(text.trim_ascii()),
        };
        push_part(&mut buffer, &text);
    }
    Ok(joined(&buffer).into())
}

fn one_client(typed: &str, prefixes: Prefixes) -> Result<IpAddr, ConfigError> {
    let client = parse_network(typed).ok().and_then(|network| prefixes.only_client(network));
    let error = || ConfigError::new("expected the key to be one client's address");
    client.map(Address::ip).ok_or_else(error)
}
