//! Waiting instead of refusing: a stream, a byte copy, and a client of an API with two limits.
//!
//! `cargo run --example pacing --features tokio`

use std::error::Error;
use std::time::{Duration, Instant};

use tickgate::{Denied, Limiter, Quota, acquire_all};
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    println!("A stream at 10 messages a second:");
    let (sender, messages) = mpsc::unbounded_channel();
    (1..=5).try_for_each(|message| sender.send(message))?;
    drop(sender);
    pace_stream(messages).await?;

    println!("A copy at 1 MiB a second:");
    let bandwidth = Limiter::new(Quota::per_second(1 << 20).with_burst(CHUNK as u32));
    let started = Instant::now();
    let bytes = paced_copy(io::repeat(0).take(1 << 20), io::sink(), &bandwidth).await?;
    println!("  {bytes} bytes in {:.2?}", started.elapsed());

    println!("An API that allows 5 requests and 1,000 tokens a second:");
    let client = Client {
        requests: Limiter::new(Quota::per_second(5).with_burst(1)),
        tokens: Limiter::new(Quota::per_second(1_000)),
    };
    let started = Instant::now();
    for words in [10, 10, 400, 10, 10] {
        let used = client.complete(&"word ".repeat(words)).await?;
        println!("  {:4} ms: used {used} tokens", started.elapsed().as_millis());
    }
    Ok(())
}

/// A burst of 1 spaces the messages evenly. On a `Stream`, make the same call in `then`.
async fn pace_stream(mut messages: mpsc::UnboundedReceiver<u32>) -> Result<(), Denied> {
    let pace = Limiter::new(Quota::per_second(10).with_burst(1));
    let started = Instant::now();
    while let Some(message) = messages.recv().await {
        pace.acquire(1).await?;
        println!("  {:4} ms: message {message}", started.elapsed().as_millis());
    }
    Ok(())
}

/// The burst must be at least this, or a full chunk could never fit.
const CHUNK: usize = 16 << 10;

/// Each byte costs 1. Copies that share a limiter share its bandwidth, in turn.
async fn paced_copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    bandwidth: &Limiter,
) -> io::Result<u64> {
    let (mut chunk, mut copied) = (vec![0; CHUNK], 0);
    while let len @ 1.. = from.read(&mut chunk).await? {
        bandwidth.acquire(len as u64).await.map_err(io::Error::other)?;
        to.write_all(&chunk[..len]).await?;
        copied += len as u64;
    }
    to.flush().await?;
    Ok(copied)
}

struct Client {
    requests: Limiter,
    tokens: Limiter,
}

impl Client {
    /// Waits for an estimate of the cost, and settles the difference once the answer tells it.
    async fn complete(&self, prompt: &str) -> Result<u64, Denied> {
        let estimate = prompt.len() as u64 / 4 + 100;
        _ = acquire_all([self.requests.ask(1), self.tokens.ask(estimate)], Duration::from_secs(30))
            .await?;
        let used = call_the_api(prompt).await;
        match used.checked_sub(estimate) {
            // This may run into debt, which the next call waits out.
            Some(more) => _ = self.tokens.charge(more),
            None => self.tokens.refund(estimate - used),
        }
        Ok(used)
    }
}

/// Stands in for the network, and returns the tokens that the call used.
async fn call_the_api(prompt: &str) -> u64 {
    4 * prompt.split_whitespace().count() as u64
}
