//! The limits on one resource, and how a request is put to them. The tower layer and the rules file
//! are two ways to make a gate.

mod address;
mod key;
mod local;
#[cfg(feature = "redis")]
mod shared;

use std::array;
use std::sync::Arc;

use http::HeaderName;

pub(crate) use address::Address;
pub use address::Addressing;
#[cfg(feature = "rules")]
pub(crate) use address::parse_network;
use key::Client;
pub(crate) use key::KeySource;
#[cfg(feature = "rules")]
pub(crate) use local::default_max_wait;
pub(crate) use local::{Local, Tiers};
#[cfg(feature = "redis")]
pub(crate) use shared::{Quotas, Shared};

use crate::Denied;
use crate::limiter::Held;
use crate::limiter::{Ask, Summary, layers};
use crate::time::Nanos;

/// The most limits on one resource, so that their asks fit on the stack.
pub(crate) const MAX_LIMITS: usize = 8;

/// What a gate needs to know of a request.
pub(crate) trait Request {
    fn peer(&self) -> Option<Address>;

    /// The values of a header, in the order that they came.
    fn lines(&self, name: &HeaderName) -> impl DoubleEndedIterator<Item = &[u8]>;

    fn cost(&self) -> u64;

    fn tier(&self) -> Option<&str>;

    /// For the user's own ways to a key.
    fn head(&self) -> Option<&http::request::Parts> {
        None
    }
}

/// A limit needs the client's address, and the server gave none.
pub(crate) struct NoAddress;

#[derive(Clone)]
pub(crate) enum Limit {
    Local(Local),
    #[cfg(feature = "redis")]
    Shared(Shared),
}

#[derive(Default)]
pub(crate) struct LimitSet {
    local: Vec<Local>,
    #[cfg(feature = "redis")]
    shared: Vec<Shared>,
    addressing: Arc<Addressing>,
    longest_wait: Nanos,
}

/// A decision, while the limits that made it are still at hand.
pub(crate) struct Decided<'a, 'b> {
    pub(crate) result: &'b Result<Summary, Denied>,
    pub(crate) asks: &'b [Ask<'a>],
    #[cfg(feature = "redis")]
    #[cfg_attr(not(feature = "tower"), expect(dead_code))]
    pub(crate) shared: &'b mut [crate::redis::SharedAsk<'a>],
}

impl<'a, 'b> Decided<'a, 'b> {
    #[inline(always)]
    fn locally(result: &'b Result<Summary, Denied>, asks: &'b [Ask<'a>]) -> Self {
        Self {
            result,
            asks,
            #[cfg(feature = "redis")]
            shared: &mut [],
        }
    }
}

impl LimitSet {
    #[track_caller]
    pub(crate) fn new(limits: Vec<Limit>, addressing: Arc<Addressing>) -> Self {
        let count = limits.len();
        assert!(count <= MAX_LIMITS, "expected at most {MAX_LIMITS} limits, found {count}");
        let mut gate = Self { addressing, ..Self::default() };
        for limit in limits {
            match limit {
                Limit::Local(local) => gate.local.push(local),
                #[cfg(feature = "redis")]
                Limit::Shared(shared) => gate.shared.push(shared),
            }
        }
        gate.longest_wait = gate.local.iter().map(|limit| limit.max_wait).max().unwrap_or(0);
        assert!(
            gate.longest_wait == 0 || !gate.is_shared(),
            "a layer with a shared limit cannot hold requests; give the one that holds its own layer"
        );
        gate
    }

    #[inline(always)]
    pub(crate) fn is_shared(&self) -> bool {
        #[cfg(feature = "redis")]
        return !self.shared.is_empty();
        #[cfg(not(feature = "redis"))]
        false
    }

    /// Whether `check` does all that `acquire` would.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub(crate) fn is_immediate(&self) -> bool {
        self.longest_wait == 0 && !self.is_shared()
    }

    /// Has the local limits decide at once, and allocates nothing.
    #[inline(always)]
    pub(crate) fn check<T>(
        &self,
        request: &impl Request,
        then: impl FnOnce(Decided<'_, '_>) -> T,
    ) -> Result<T, NoAddress> {
        // Most resources have few limits, and need not clear the stack for eight.
        match self.local.len() {
            0 => Ok(then(Decided::locally(&Ok(Summary::EMPTY), &[]))),
            1..=3 => self.check_up_to::<3, T>(request, then),
            _ => self.check_up_to::<MAX_LIMITS, T>(request, then),
        }
    }

    /// The ask of a gate that has one local limit.
    #[cfg(feature = "tower")]
    #[inline(always)]
    pub(crate) fn only_ask(&self, request: &impl Request) -> Option<Result<Ask<'_>, NoAddress>> {
        let [limit] = &*self.local else { return None };
        Some(limit.ask(&mut Client::new(request, &self.addressing)))
    }

    #[inline(never)]
    fn check_up_to<const N: usize, T>(
        &self,
        request: &impl Request,
        then: impl FnOnce(Decided<'_, '_>) -> T,
    ) -> Result<T, NoAddress> {
        let mut asks: [_; N] = array::from_fn(|_| self.local[0].padding());
        Ok(self.decide(self.fill(&mut asks, request)?, then))
    }

    /// Decides at once.
    #[inline(always)]
    pub(crate) fn decide<T>(
        &self,
        asks: &mut [Ask<'_>],
        then: impl FnOnce(Decided<'_, '_>) -> T,
    ) -> T {
        let decided = layers::decide(asks, self.longest_wait);
        then(Decided::locally(&layers::report(asks, decided), asks))
    }

    /// Decides, with Redis if need be, and holds the request for as long as each limit allows.
    #[cfg(feature = "tokio")]
    pub(crate) async fn acquire<T>(
        &self,
        request: &impl Request,
        then: impl FnOnce(Decided<'_, '_>) -> T,
    ) -> Result<T, NoAddress> {
        if self.is_immediate() {
            return self.check(request, then);
        }
        #[cfg(feature = "redis")]
        if self.is_shared() {
            return self.ask_redis(request, then).await;
        }
        let mut asks: [_; MAX_LIMITS] = array::from_fn(|_| self.local[0].padding());
        let asks = self.fill(&mut asks, request)?;
        let max_wait = std::time::Duration::from_nanos(self.longest_wait);
        let result = crate::limiter::acquire::all_on_tokio(asks, max_wait).await;
        Ok(then(Decided::locally(&result, asks)))
    }

    /// An ask for each local limit, at the start of `asks`.
    #[inline(always)]
    fn fill<'a, 'b>(
        &'a self,
        asks: &'b mut [Ask<'a>],
        request: &impl Request,
    ) -> Result<&'b mut [Ask<'a>], NoAddress> {
        let mut client = Client::new(request, &self.addressing);
        for (ask, limit) in asks.iter_mut().zip(&self.local) {
            *ask = limit.ask(&mut client)?;
        }
        Ok(&mut asks[..self.local.len()])
    }
}

/// The permits of one request, released on drop. The first takes no allocation.
#[derive(Default)]
pub(crate) struct Permits {
    first: Option<Held>,
    more: Vec<Held>,
}

impl Permits {
    #[cfg(feature = "tower")]
    pub(crate) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Call it once, for a request that was admitted.
    #[inline(always)]
    pub(crate) fn take_from(&mut self, asks: &[Ask<'_>]) {
        for ask in asks.iter().filter(|ask| ask.budget.gives_permits()) {
            match self.first {
                None => self.first = ask.held(),
                Some(_) => self.more.extend(ask.held()),
            }
        }
    }
}

/// A user's text as an error repeats it: short, and on one line.
pub(crate) fn quoted(text: &str) -> String {
    let mut chars = text.chars();
    let start: String = chars.by_ref().take(64).flat_map(char::escape_debug).collect();
    if chars.next().is_some() { start + "…" } else { start }
}
