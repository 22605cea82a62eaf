//! Waiting instead of refusing: a stream, a download, and a client of an API with two limits.
//!
//! `cargo run --example pacing --features tokio`

use std::error::Error;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use tickgate::{Denied, LeakyBucket, Limiter, Quota, acquire_all};
use tokio::io::{self, AsyncReadExt};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    println!("A stream at 10 messages a second:");
    let pace = Limiter::new(Quota::per_second(10).with_burst(1));
    let (mut messages, started) = (pace.throttle_stream(stream::iter(1..=5)), Instant::now());
    while let Some(message) = messages.next().await {
        println!("  {:4} ms: message {message}", started.elapsed().as_millis());
    }

    println!("Downloads that should each take a second:");
    for rate in [1_000, 1_000_000, 1_000_000_000] {
        let bandwidth = Limiter::new(LeakyBucket::new(Quota::per_second(rate)));
        let mut download = bandwidth.throttle_io(io::repeat(0).take(rate.into()));
        let started = Instant::now();
        let bytes = io::copy(&mut download, &mut io::sink()).await?;
        println!("  {bytes} bytes in {:.3?}", started.elapsed());
    }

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
