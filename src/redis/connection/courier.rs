//! Gets a batch of requests run at most once, and each reply to its caller.
//!
//! Redis keeps the reply to a batch for a while, under a key that one batch at a time uses. So a batch
//! whose reply was lost can be sent again: if it has run, it gets the same reply and does not run.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FutureExt, join_all};
use redis::Value;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::address::{Address, is_read_only};
use super::dialer::Dialer;
use super::monitor::Monitor;
use super::pending::{Delivery, Failure, FailureKind};
use super::socket::Socket;
use crate::Clock;
use crate::redis::error::RedisError;
use crate::redis::key::{hash_tag, own_stem, write_name};
use crate::redis::script::{self, Header, REPLY_KEPT, Reply, Request};
use crate::sync::{AtomicU8, AtomicU64, Mutex, Relaxed, lock};

/// Enough to share out the script's cost, and few enough that it holds Redis for a moment only.
pub(in crate::redis) const MAX_BATCH: usize = 64;
/// A socket that leaves a batch unanswered for this long is given up. Its peer may be gone with no word.
const MAX_SILENCE: Duration = Duration::from_secs(2);
/// How long a batch is sent again. It leaves time for the last try to arrive while the reply is kept.
const RETRY_FOR: Duration = Duration::from_secs(REPLY_KEPT.as_secs() - 5);
pub(super) const RETRY_EVERY: Duration = Duration::from_millis(100);

pub(super) struct Job {
    pub(super) request: Request,
    pub(super) ticket: u64,
    pub(super) sender: oneshot::Sender<Delivery>,
}

/// A request's outcome, for its caller.
pub(super) struct Answer(oneshot::Sender<Delivery>, Result<Reply, Failure>);

impl Answer {
    pub(super) fn send(self) {
        let _ = self.0.send(Delivery::Done(self.1));
    }
}

/// Its atomics are all Relaxed: each is a number that publishes nothing else.
pub(super) struct Courier {
    pub(super) address: Arc<Address>,
    pub(super) monitor: Monitor,
    pub(super) dialer: Dialer,
    pub(super) clock: Clock,
    pub(super) stem: Arc<str>,
    /// Random, and under 2^53. It tells this connection's keys and permits from those of others.
    pub(super) id: u64,
    /// Nonzero if only keys with the same digest can be in one batch.
    is_sharded: AtomicU8,
    /// How many times the script's text has been sent.
    loads: AtomicU64,
    channels: Mutex<Channels>,
}

/// A channel is the start of the name of a key for replies, and carries one batch at a time.
#[derive(Default)]
struct Channels {
    free: Vec<String>,
    made: u64,
    batches: u64,
}

enum Fault {
    /// The keys are in several slots.
    CrossSlot,
    /// The batch did not run.
    Rejected(RedisError),
    /// It did not run, and another socket may lead to the new primary.
    Demoted(RedisError),
    /// It may have run.
    Unanswered(RedisError),
}

struct Batch {
    requests: Vec<Request>,
    callers: Vec<(u64, oneshot::Sender<Delivery>)>,
    header: Header,
}

impl Courier {
    pub(super) fn new(
        address: Address,
        prefix: &str,
        deadline: Option<Duration>,
        clock: Clock,
    ) -> Self {
        let random = ahash::RandomState::new().hash_one(std::time::SystemTime::now());
        Self {
            is_sharded: AtomicU8::new((address.is_cluster() && hash_tag(prefix).is_none()).into()),
            address: Arc::new(address),
            monitor: Monitor::new(deadline),
            dialer: Dialer::default(),
            clock,
            stem: own_stem(prefix),
            id: random >> 11,
            loads: AtomicU64::new(0),
            channels: Mutex::default(),
        }
    }

    pub(super) fn max_silence(&self) -> Duration {
        MAX_SILENCE.max(self.monitor.fixed_deadline.unwrap_or_default())
    }

    /// Splits jobs into what Redis takes as one script, and keeps their order for each key.
    pub(super) fn batches(&self, mut jobs: Vec<Job>) -> Vec<Vec<Job>> {
        let is_sharded = self.is_sharded.load(Relaxed) != 0;
        if is_sharded {
            jobs.sort_by_key(|job| job.request.digest);
        } else if jobs.len() <= MAX_BATCH {
            return vec![jobs];
        }
        let mut batches: Vec<Vec<Job>> = Vec::new();
        for job in jobs {
            let fits = |batch: &&mut Vec<Job>| {
                let (last, next) = (&batch[batch.len() - 1].request, &job.request);
                (!is_sharded || last.digest == next.digest)
                    && (batch.len() < MAX_BATCH || last.group == next.group)
            };
            match batches.last_mut().filter(fits) {
                Some(batch) => batch.push(job),
                None => batches.push(vec![job]),
            }
        }
        // A caller's patience lasts while earlier tickets are being answered.
        batches.sort_by_key(|batch| batch[0].ticket);
        batches
    }

    /// Runs a batch, and returns the answers that are yet to be sent.
    pub(super) async fn deliver(&self, jobs: Vec<Job>) -> Vec<Answer> {
        let (channel, number) = lock(&self.channels).take(&self.stem, self.id);
        let was_sharded = self.is_sharded.load(Relaxed) != 0;
        let (requests, callers): (Vec<_>, _) =
            jobs.into_iter().map(|job| (job.request, (job.ticket, job.sender))).unzip();
        let mut reply_key = String::with_capacity(channel.len() + 40);
        write_name(&mut reply_key, &channel, 'r', if was_sharded { requests[0].digest } else { 0 });
        let sent = self.clock.now();
        let now =
            self.clock.as_manual().map(|_| sent.saturating_add_signed(self.clock.wall_offset()));
        let header = Header { reply_key, number, is_retry: false, now };
        let mut batch = Batch { requests, callers, header };

        let outcome = self.run(&mut batch, was_sharded).await;
        lock(&self.channels).free.push(channel);
        match outcome {
            Some(outcome) => self.answer(batch, outcome, sent),
            None => {
                self.is_sharded.store(1, Relaxed);
                let jobs = batch.requests.into_iter().zip(batch.callers);
                let jobs = jobs.map(|(request, (ticket, sender))| Job { request, ticket, sender });
                let batches = self.batches(jobs.collect());
                // None waits for a slower shard.
                let deliver =
                    |jobs| self.deliver(jobs).map(|all| all.into_iter().for_each(Answer::send));
                Box::pin(join_all(batches.into_iter().map(deliver))).await;
                Vec::new()
            }
        }
    }

    /// Sends the batch until its fate is known, or never can be. `None` if it must be split by slot.
    async fn run(&self, batch: &mut Batch, is_sharded: bool) -> Option<Result<Value, Failure>> {
        let (started, mut stale, mut is_first) = (Instant::now(), None, true);
        loop {
            let fault = match self.dialer.socket(&self.address, &self.monitor, stale.as_ref()).await
            {
                Err(error) => Fault::Rejected(error),
                Ok(_) if batch.header.is_retry && started.elapsed() > RETRY_FOR => {
                    Fault::Unanswered(self.address.error("its reply was lost"))
                }
                Ok(socket) => match self.send(&socket, batch).await {
                    Ok(value) => return Some(Ok(value)),
                    Err(fault) => {
                        let is_sound = matches!(fault, Fault::Rejected(_));
                        stale = (!is_sound).then_some(socket);
                        fault
                    }
                },
            };
            let is_quick_retry = mem::take(&mut is_first) && !matches!(fault, Fault::Rejected(_));
            batch.header.is_retry |= matches!(fault, Fault::Unanswered(_));
            let error = match fault {
                Fault::CrossSlot if !is_sharded => return None,
                Fault::CrossSlot => {
                    self.address.error("keys with one hash tag are in several slots")
                }
                Fault::Rejected(error) | Fault::Demoted(error) | Fault::Unanswered(error) => error,
            };
            // A server closes an idle connection, and nobody learns of it before the next batch.
            if is_quick_retry {
                continue;
            }
            self.monitor.note_error(&error);
            if !batch.header.is_retry {
                return Some(Err(Failure { kind: FailureKind::NotRun, error }));
            } else if started.elapsed() > RETRY_FOR {
                return Some(Err(Failure { kind: FailureKind::Lost, error }));
            }
            for (_, sender) in &mut batch.callers {
                let (later, receiver) = oneshot::channel();
                // A caller that has not taken the last such news finds this behind it.
                let _ =
                    mem::replace(sender, later).send(Delivery::Delayed(error.clone(), receiver));
            }
            let _ = timeout(RETRY_EVERY, self.dialer.connected.notified()).await;
        }
    }

    async fn send(&self, socket: &Socket, batch: &Batch) -> Result<Value, Fault> {
        let (mut socket, mut sends_text) = (socket.clone(), false);
        let error = loop {
            let (loads, started) = (self.loads.load(Relaxed), Instant::now());
            let command = script::command(&batch.header, &batch.requests, sends_text);
            let Ok(answer) = timeout(self.max_silence(), socket.send(&command)).await else {
                let cause = format_args!("no answer within {:?}", self.max_silence());
                return Err(Fault::Unanswered(self.address.error(cause)));
            };
            match answer {
                Ok(value) => {
                    // One server answers in turn, so any answer is progress for all who wait.
                    let ticket = if self.address.is_cluster() { batch.callers[0].0 } else { 0 };
                    self.monitor.note_answer(ticket, started.elapsed());
                    return Ok(value);
                }
                Err(error) if error.code() == Some("NOSCRIPT") && !sends_text => {
                    self.monitor.note_answer(0, started.elapsed());
                    // Of the batches that learn this together, one sends the text and the rest follow it.
                    sends_text =
                        self.loads.compare_exchange(loads, loads + 1, Relaxed, Relaxed).is_ok();
                }
                Err(error) => break error,
            }
        };
        let explained = self.address.explain(&error);
        Err(match error.code() {
            Some("CROSSSLOT") => {
                self.monitor
                    .note_answer(0, self.monitor.round_trip().unwrap_or(self.monitor.deadline()));
                Fault::CrossSlot
            }
            _ if is_read_only(&error) => Fault::Demoted(explained),
            // A cluster's client tries again by itself, so such an error can follow a lost reply.
            Some("MOVED" | "CLUSTERDOWN") if self.address.is_cluster() => {
                Fault::Unanswered(explained)
            }
            Some(_) => Fault::Rejected(explained),
            None => Fault::Unanswered(explained),
        })
    }

    fn answer(&self, batch: Batch, outcome: Result<Value, Failure>, sent: u64) -> Vec<Answer> {
        let received = self.clock.now();
        let requests = batch.requests.iter().map(|request| (&*request.plan, request.verb.spends()));
        let failure = |kind, cause: &str| {
            let error = self.address.error(cause);
            self.monitor.note_error(&error);
            Failure { kind, error }
        };
        let replies = outcome.and_then(|value| {
            let bytes = if let Value::BulkString(bytes) = &value { &bytes[..] } else { &[] };
            Reply::parse(bytes, requests)
                .ok_or_else(|| failure(FailureKind::Lost, "the script's answer is malformed"))
        });
        let callers = batch.callers.into_iter();
        let bad_key = |cause| failure(FailureKind::BadKey, &format!("cannot use a key: {cause}"));
        let answer = |((ticket, sender), reply): (_, Result<_, String>)| {
            Answer(sender, reply.map(|it| Reply { sent, received, ticket, ..it }).map_err(bad_key))
        };
        match replies {
            Ok(replies) => callers.zip(replies).map(answer).collect(),
            Err(failure) => {
                callers.map(|(_, sender)| Answer(sender, Err(failure.clone()))).collect()
            }
        }
    }
}

impl Channels {
    /// A free channel, and a number that is higher than that of any batch before.
    fn take(&mut self, stem: &str, id: u64) -> (String, u64) {
        self.batches += 1;
        let channel = self.free.pop().unwrap_or_else(|| {
            self.made += 1;
            format!("{stem}{id:x}-{}:", self.made)
        });
        (channel, self.batches)
    }
}
