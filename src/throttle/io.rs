//! `AsyncRead` and `AsyncWrite`, at a token for each byte.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::pacer::Pacer;
use crate::error::ConfigError;
use crate::limiter::BudgetRef;

pin_project_lite::pin_project! {
    /// A reader or writer that keeps to a rate. [`Limiter::throttle_io`](crate::Limiter::throttle_io)
    /// makes it. It buffers nothing.
    pub struct ThrottledIo<T> {
        #[pin]
        io: T,
        // One for each direction, since two tasks may wait at once.
        reads: Pacer,
        writes: Pacer,
    }
}

impl<T> ThrottledIo<T> {
    pub(crate) fn new(io: T, budget: BudgetRef<'_>) -> Result<Self, ConfigError> {
        Ok(Self { io, reads: Pacer::new(budget)?, writes: Pacer::new(budget)? })
    }

    /// The reader or writer inside.
    pub fn get_ref(&self) -> &T {
        &self.io
    }

    /// The reader or writer inside. What goes through this reference is not throttled.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.io
    }

    /// Ends the throttling.
    pub fn into_inner(self) -> T {
        self.io
    }
}

impl<T: AsyncRead> AsyncRead for ThrottledIo<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.project();
        this.reads.poll_spend(context, buffer.remaining(), |context, most| {
            let before = buffer.remaining();
            if most == before {
                let poll = this.io.poll_read(context, buffer);
                return (before - buffer.remaining(), poll);
            }
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(most));
            let poll = this.io.poll_read(context, &mut part);
            let read = part.filled().len();
            buffer.advance(read);
            (read, poll)
        })
    }
}

impl<T: AsyncWrite> AsyncWrite for ThrottledIo<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.project();
        this.writes.poll_spend(context, bytes.len(), |context, most| {
            let poll = this.io.poll_write(context, &bytes[..most]);
            (if let Poll::Ready(Ok(written)) = poll { written } else { 0 }, poll)
        })
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.project().io.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.project().io.poll_shutdown(context)
    }
}

impl<T: fmt::Debug> fmt::Debug for ThrottledIo<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ThrottledIo").field(&self.io).finish()
    }
}
