//! `throttle_io` and `throttle_stream`, on tokio's paused clock.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tickgate::{Algorithm, Clock, Concurrency, LeakyBucket, Limiter, Quota, SlidingLog};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::support::paused::{direct, keyed};
use crate::support::{HOUR, ms, quota, rates, secs};

/// Takes at most `most` bytes a call, and counts them.
struct Counter {
    most: usize,
    bytes: Arc<AtomicU64>,
}

impl AsyncWrite for Counter {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let taken = bytes.len().min(self.most);
        self.bytes.fetch_add(taken as u64, Relaxed);
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// A task that writes as fast as it may, until this is dropped.
struct Upload(Arc<AtomicU64>, JoinHandle<()>);

impl Upload {
    fn start(limiter: &Limiter, buffer: usize, most: usize) -> Self {
        let bytes = Arc::<AtomicU64>::default();
        let mut writer = limiter.throttle_io(Counter { most, bytes: Arc::clone(&bytes) });
        let buffer = vec![0; buffer];
        Self(bytes, tokio::spawn(async move { while writer.write_all(&buffer).await.is_ok() {} }))
    }

    async fn bytes_in(&self, time: Duration) -> u64 {
        let before = self.0.load(Relaxed);
        sleep(time).await;
        self.0.load(Relaxed) - before
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.1.abort();
    }
}

#[track_caller]
fn assert_near(found: u64, expected: u64, case: impl std::fmt::Debug) {
    assert!(found.abs_diff(expected) * 100 <= expected, "{found} for {expected}: {case:?}");
}

#[tokio::test(start_paused = true)]
async fn every_algorithm_keeps_to_its_rate_whatever_the_buffer() {
    for rate in [1_000, 1_000_000, 1_000_000_000] {
        let whole = rate as usize;
        // Larger than the burst; small; and large, for a writer that takes little of it.
        let shapes = [
            ((3 * whole).min(1 << 26), usize::MAX),
            (whole / 130, whole),
            (whole / 20, whole / 300),
        ];
        // `WarmUp`, the last, takes at most 50 million a second.
        for algorithm in rates(Quota::per_second(rate)).take(if rate > 50_000_000 { 7 } else { 8 })
        {
            for (buffer, most) in shapes {
                let upload = Upload::start(direct(algorithm), buffer, most);
                sleep(ms(6_500)).await;
                let bytes = upload.bytes_in(secs(3)).await;
                assert_near(bytes, 3 * u64::from(rate), (algorithm, buffer, most));
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_far_smaller_than_a_timers_tick_costs_no_throughput() {
    let rate = quota("1GB/s burst 65536");
    for algorithm in [Algorithm::from(rate), LeakyBucket::new(rate).into()] {
        for most in [usize::MAX, 50_000] {
            let upload = Upload::start(direct(algorithm), 1 << 20, most);
            sleep(ms(10)).await;
            assert_near(upload.bytes_in(ms(300)).await, 300_000_000, (algorithm, most));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_transfer_follows_its_quota_down_to_a_pause_and_up_again() {
    for algorithm in rates(quota("1MB/s")) {
        let limiter = direct(algorithm);
        let upload = Upload::start(limiter, 1 << 21, usize::MAX);
        for rate in [1_000_000, 2_000, 0, 5_000_000] {
            limiter.set_quota(Quota::per_second(rate));
            sleep(ms(6_500)).await;
            assert_near(upload.bytes_in(secs(3)).await, 3 * u64::from(rate), algorithm);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_striped_limiter_keeps_to_each_quota() {
    let builder = Limiter::builder(quota("1GB/s")).clock(Clock::tokio());
    let limiter = builder.striped(true).build();
    // Small enough to come from a stripe; larger than a burst; and mostly given back.
    let shapes = [(16, usize::MAX), (1 << 21, usize::MAX), (50_000, 3_000)];
    for (buffer, most) in shapes {
        limiter.set_quota(quota("1kB/s"));
        let upload = Upload::start(&limiter, buffer, most);
        for rate in [200_000, 2_000, 0, 100_000] {
            limiter.set_quota(Quota::per_second(rate));
            sleep(ms(1_500)).await;
            assert_near(upload.bytes_in(secs(2)).await, 2 * u64::from(rate), (buffer, most));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_block_pauses_a_transfer_until_it_ends_or_is_lifted() {
    let rate = quota("1MB/s");
    let striped = Limiter::builder(rate).clock(Clock::tokio()).striped(true).build();
    for (nth, limiter) in rates(rate).map(|it| direct(it).clone()).chain([striped]).enumerate() {
        let upload = Upload::start(&limiter, 1 << 21, usize::MAX);
        for is_lifted in [false, true] {
            sleep(ms(2_505)).await;
            limiter.block_for(if is_lifted { HOUR } else { secs(5) });
            assert_eq!(upload.bytes_in(ms(4_999)).await, 0, "{nth}");
            if is_lifted {
                limiter.reset();
            }
            // The pause has saved up one burst and no more.
            let resumed = upload.bytes_in(ms(500)).await;
            assert!((1..=2_000_000).contains(&resumed), "{resumed}: {nth}");
            sleep(secs(6)).await;
            assert_near(upload.bytes_in(secs(3)).await, 3_000_000, nth);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn transfers_share_a_budget_evenly_even_past_a_queues_depth() {
    let rate = quota("1MB/s burst 5000");
    for algorithm in [Algorithm::from(rate), LeakyBucket::new(rate).into()] {
        let limiter = direct(algorithm);
        let uploads = [(); 10].map(|()| Upload::start(limiter, 50_000, usize::MAX));
        sleep(secs(10)).await;
        uploads.iter().for_each(|upload| assert_near(upload.0.load(Relaxed), 1_000_000, algorithm));
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_bytes_that_moved_are_charged() {
    let hourly = quota("1000/hour");
    for algorithm in [Algorithm::from(hourly), SlidingLog::new(hourly).into()] {
        let users = keyed(algorithm);
        let (ours, mut theirs) = duplex(100);
        let (mut ours, mut buffer) = (users.throttle_io("a", ours), [0; 4_096]);
        let remaining = || users.peek("a").remaining();

        assert!(timeout(ms(1), ours.read(&mut buffer)).await.is_err());
        assert_eq!(remaining(), 1_000);
        theirs.write_all(b"hello").await.unwrap();
        assert_eq!(ours.read(&mut buffer).await.unwrap(), 5);
        assert_eq!((&buffer[..5], remaining()), (&b"hello"[..], 995));
        assert!(timeout(ms(1), ours.write_all(&buffer)).await.is_err());
        assert_eq!(remaining(), 895);
        drop(theirs);
        assert_eq!(ours.read(&mut buffer).await.unwrap(), 0);
        assert!(ours.write(&buffer).await.is_err());
        assert_eq!((remaining(), users.peek("b").remaining()), (895, 1_000));
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_delivers_every_byte_in_order_at_the_rate() {
    let sent: Vec<u8> = (0..10_000).map(|nth| (nth % 251) as u8).collect();
    let (started, mut received) = (Instant::now(), Vec::new());
    let mut reader = direct(quota("1kB/s burst 100")).throttle_io(&sent[..]);
    reader.read_to_end(&mut received).await.unwrap();
    assert_eq!(received, sent);
    assert_near(started.elapsed().as_millis() as u64, 9_900, "milliseconds");
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_paced_finer_than_the_timer_and_its_end_is_free() {
    let users = keyed(LeakyBucket::new(quota("20_000/s")));
    let started = Instant::now();
    let items: Vec<_> = users.throttle_stream("a", stream::iter(0..=2_000)).collect().await;
    assert_eq!((items, started.elapsed()), ((0..=2_000).collect(), ms(100)));

    let limiter = direct(quota("3/day"));
    assert_eq!(limiter.throttle_stream(stream::iter(0..2)).count().await, 2);
    assert!(timeout(HOUR, limiter.throttle_stream(stream::pending::<()>()).next()).await.is_err());
    assert_eq!(limiter.peek().remaining(), 1);
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_and_an_unlimited_quota_delay_nothing() {
    let (shadow, started) = (direct(quota("1kB/s")), Instant::now());
    shadow.set_shadow(true);
    for limiter in [shadow, direct(Quota::unlimited())] {
        limiter.throttle_io(tokio::io::sink()).write_all(&[0; 10_000]).await.unwrap();
    }
    assert_eq!(started.elapsed(), ms(0));
}

#[test]
#[should_panic = "expected a rate"]
fn a_concurrency_limit_cannot_throttle() {
    let limiter = Limiter::new(Concurrency::new(1));
    assert!(limiter.try_throttle_stream(stream::empty::<()>()).is_err());
    limiter.throttle_io(());
}
