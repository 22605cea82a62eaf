//! Adapters that slow a transfer or a stream down to a limiter's rate.

mod io;
mod pacer;
mod stream;

pub use io::ThrottledIo;
pub use stream::ThrottledStream;

use crate::error::{ConfigError, or_panic};
use crate::key::AsKey;
use crate::limiter::{KeyedLimiter, Limiter};

impl Limiter {
    /// Slows an `AsyncRead` or `AsyncWrite` down to this limiter's rate, at a token for each byte.
    ///
    /// Both directions spend the same budget, and transfers that share it take turns. Buffers may
    /// be larger than the burst. A quota of zero pauses the transfer.
    ///
    /// ```
    /// use tickgate::{Clock, Limiter};
    /// use tokio::io::{self, AsyncReadExt};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let quota: tickgate::Quota = "1MB/s".parse()?;
    /// let bandwidth = Limiter::builder(quota).clock(Clock::tokio()).build();
    /// let mut download = bandwidth.throttle_io(io::repeat(0).take(5_000_000));
    ///
    /// let started = tokio::time::Instant::now();
    /// io::copy(&mut download, &mut io::sink()).await?;
    /// assert_eq!(started.elapsed().as_secs(), 4); // The first megabyte is the burst.
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// On a [`Concurrency`](crate::Concurrency) limit, which has no rate.
    #[track_caller]
    pub fn throttle_io<T>(&self, io: T) -> ThrottledIo<T> {
        or_panic(self.try_throttle_io(io))
    }

    /// As [`throttle_io`](Self::throttle_io).
    ///
    /// # Errors
    ///
    /// Where that panics.
    pub fn try_throttle_io<T>(&self, io: T) -> Result<ThrottledIo<T>, ConfigError> {
        ThrottledIo::new(io, self.ask(0).budget)
    }

    /// Slows a `Stream` down to this limiter's rate, at a token for each item. A quota of zero
    /// pauses the stream.
    ///
    /// ```
    /// use futures_util::{StreamExt, stream};
    /// use tickgate::{Clock, Limiter, Quota};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let pace = Limiter::builder(Quota::per_second(10).with_burst(1)).clock(Clock::tokio()).build();
    /// let started = tokio::time::Instant::now();
    /// let items: Vec<_> = pace.throttle_stream(stream::iter(1..=4)).collect().await;
    /// assert_eq!((items, started.elapsed().as_millis()), (vec![1, 2, 3, 4], 300));
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// On a [`Concurrency`](crate::Concurrency) limit, which has no rate.
    #[track_caller]
    pub fn throttle_stream<S: futures_core::Stream>(&self, items: S) -> ThrottledStream<S> {
        or_panic(self.try_throttle_stream(items))
    }

    /// As [`throttle_stream`](Self::throttle_stream).
    ///
    /// # Errors
    ///
    /// Where that panics.
    pub fn try_throttle_stream<S: futures_core::Stream>(
        &self,
        items: S,
    ) -> Result<ThrottledStream<S>, ConfigError> {
        ThrottledStream::new(items, self.ask(0).budget)
    }
}

impl<K> KeyedLimiter<K> {
    /// As [`Limiter::throttle_io`], on the budget of `key`.
    ///
    /// # Panics
    ///
    /// On a [`Concurrency`](crate::Concurrency) limit, which has no rate.
    #[track_caller]
    pub fn throttle_io<T>(&self, key: impl AsKey<K>, io: T) -> ThrottledIo<T> {
        or_panic(self.try_throttle_io(key, io))
    }

    /// As [`throttle_io`](Self::throttle_io).
    ///
    /// # Errors
    ///
    /// Where that panics.
    pub fn try_throttle_io<T>(
        &self,
        key: impl AsKey<K>,
        io: T,
    ) -> Result<ThrottledIo<T>, ConfigError> {
        ThrottledIo::new(io, self.ask(key, 0).budget)
    }

    /// As [`Limiter::throttle_stream`], on the budget of `key`.
    ///
    /// # Panics
    ///
    /// On a [`Concurrency`](crate::Concurrency) limit, which has no rate.
    #[track_caller]
    pub fn throttle_stream<S: futures_core::Stream>(
        &self,
        key: impl AsKey<K>,
        items: S,
    ) -> ThrottledStream<S> {
        or_panic(self.try_throttle_stream(key, items))
    }

    /// As [`throttle_stream`](Self::throttle_stream).
    ///
    /// # Errors
    ///
    /// Where that panics.
    pub fn try_throttle_stream<S: futures_core::Stream>(
        &self,
        key: impl AsKey<K>,
        items: S,
    ) -> Result<ThrottledStream<S>, ConfigError> {
        ThrottledStream::new(items, self.ask(key, 0).budget)
    }
}
