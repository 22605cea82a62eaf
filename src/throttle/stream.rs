//! A `Stream`, at a token for each item.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::pacer::Pacer;
use crate::error::ConfigError;
use crate::limiter::BudgetRef;

pin_project_lite::pin_project! {
    /// A stream that keeps to a rate. [`Limiter::throttle_stream`](crate::Limiter::throttle_stream)
    /// makes it.
    #[must_use = "a stream does nothing until it is polled"]
    pub struct ThrottledStream<S: Stream> {
        #[pin]
        items: S,
        // Taken before its token is, so that an idle or ended stream is charged nothing.
        next: Option<S::Item>,
        pacer: Pacer,
    }
}

impl<S: Stream> ThrottledStream<S> {
    pub(crate) fn new(items: S, budget: BudgetRef<'_>) -> Result<Self, ConfigError> {
        Ok(Self { items, next: None, pacer: Pacer::new(budget)? })
    }
}

impl<S: Stream> Stream for ThrottledStream<S> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        if this.next.is_none() {
            *this.next = ready!(this.items.poll_next(context));
        }
        let cost = usize::from(this.next.is_some());
        this.pacer.poll_spend(context, cost, |_, _| (cost, Poll::Ready(this.next.take())))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((least, most), held) = (self.items.size_hint(), usize::from(self.next.is_some()));
        (least.saturating_add(held), most.and_then(|most| most.checked_add(held)))
    }
}

impl<S: Stream + fmt::Debug> fmt::Debug for ThrottledStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ThrottledStream").field(&self.items).finish()
    }
}
