//! The task that sends the waiting requests in batches, and hands out their replies.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use smallvec::SmallVec;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::courier::{Answer, Courier, Job, MAX_BATCH};
use crate::sync::{AtomicU64, Relaxed};

/// Of fewer replies, each half would not be worth a script of its own.
const MIN_HALVED: usize = 12;

pub(super) type Group = SmallVec<[Job; 1]>;

/// The way to the task. It lasts as long as the runtime that first needed it.
pub(super) struct Queue {
    pub(super) sender: mpsc::UnboundedSender<Group>,
    pub(super) runtime: Handle,
    pub(super) counts: Arc<Counts>,
}

/// Relaxed: each is a number that publishes nothing else.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) unanswered: AtomicU64,
    /// The latest ticket that the task has taken from the queue.
    pub(super) taken: AtomicU64,
}

impl Queue {
    pub(super) fn start(runtime: Handle, courier: &Arc<Courier>) -> Self {
        let ((sender, receiver), counts) = (mpsc::unbounded_channel(), Arc::default());
        runtime.spawn(serve(receiver, Arc::clone(courier), Arc::clone(&counts)));
        Self { sender, runtime, counts }
    }
}

async fn serve(
    mut receiver: mpsc::UnboundedReceiver<Group>,
    courier: Arc<Courier>,
    counts: Arc<Counts>,
) {
    let (mut groups, mut running, mut answers) = (Vec::new(), FuturesUnordered::new(), Vec::new());
    let mut is_open = true;
    let (courier, counts) = (&*courier, &*counts);
    let deliver = |jobs: Vec<Job>| async move {
        let count = jobs.len() as u64;
        let answers = courier.deliver(jobs).await;
        counts.unanswered.fetch_sub(count, Relaxed);
        answers
    };
    poll_fn(|context| {
        let has_halved = !answers.is_empty();
        loop {
            // Each batch is started before the next is taken. Taking a long queue whole would use up
            // the task's turn, and its first callers would wait with nothing sent.
            let taken = receiver.poll_recv_many(context, &mut groups, MAX_BATCH);
            is_open = taken != Poll::Ready(0);
            let mut jobs = Vec::with_capacity(groups.len());
            groups.drain(..).for_each(|group| jobs.extend(group));
            if let Some(last) = jobs.last() {
                counts.taken.store(last.ticket, Relaxed);
                running.extend(courier.batches(jobs).into_iter().map(deliver));
            }
            while let Poll::Ready(Some(more)) = running.poll_next_unpin(context) {
                answers.extend(more);
            }
            if taken.is_pending() || !is_open {
                break;
            } else if !running.is_empty() {
                answers.drain(..).for_each(Answer::send);
            }
        }
        // Redis is idle while these callers run. If half of them go first, it gets their next
        // requests while the rest run, and the two sides then work at the same time.
        let halves = running.is_empty() && !has_halved && answers.len() >= MIN_HALVED;
        answers.drain(..answers.len() / if halves { 2 } else { 1 }).for_each(Answer::send);
        if halves {
            context.waker().wake_by_ref();
        }
        if is_open || halves || !running.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    })
    .await;
}
