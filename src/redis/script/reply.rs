//! What the script answers. `lua/verbs.lua` and `lua/main.lua` write the same layouts.

use std::sync::Arc;

use crate::Reason;
use crate::algorithm::{Figures, Verdict};
use crate::redis::plan::{MICROSECOND, Plan, Supply};
use crate::time::Nanos;

const DONE: u8 = 16;
const RESERVED: u8 = 17;
const EXCEEDED: u8 = 18;
const TOO_LARGE: u8 = 19;
const QUEUE_FULL: u8 = 20;
const BLOCKED: u8 = 21;
const FAILED: u8 = 22;

/// A budget as a request left it.
#[derive(Clone, Default)]
pub(in crate::redis) struct Reply {
    pub(in crate::redis) refusal: Option<Reason>,
    /// What was taken or given back. A take gets nothing if another of its group was refused.
    pub(in crate::redis) tokens: u64,
    pub(in crate::redis) reset_after: Nanos,
    /// Until the cost fits: the delay of a reservation, or the retry time of a refusal.
    pub(in crate::redis) wait: Nanos,
    /// Until more remains than now.
    pub(in crate::redis) until_more: Nanos,
    pub(in crate::redis) blocked_for: Nanos,
    /// As `blocked_for`, with no lockout counted.
    pub(in crate::redis) block_for_left: Nanos,
    pub(in crate::redis) receipt: Receipt,
    /// The server decided between these two readings of the local clock.
    pub(in crate::redis) sent: Nanos,
    pub(in crate::redis) received: Nanos,
    /// Higher for a request that was made later.
    pub(in crate::redis) ticket: u64,
}

/// What the script needs to give a charge back. Times are the server's microseconds.
#[derive(Clone, Default)]
pub(in crate::redis) struct Receipt {
    /// The time that the charge is dated with.
    pub(in crate::redis) date: u64,
    pub(super) decided_at: u64,
    pub(super) full_at: u64,
    /// How long the key was locked out afterwards.
    pub(super) locked_for: u64,
    /// What the key had spent afterwards, debt included.
    pub(in crate::redis) owed: u64,
    /// For a reservation: the lane before and after it, the lockout before it, and whose lane that is.
    pub(in crate::redis) undo: Option<Arc<[u8; 88]>>,
}

/// Reads a reply from its start.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    fn number(&mut self) -> Option<f64> {
        self.bytes().map(f64::from_be_bytes)
    }

    /// The cast takes a negative figure to zero, and an infinite one to the most.
    fn whole(&mut self) -> Option<u64> {
        self.number().map(|number| number as u64)
    }

    fn span(&mut self) -> Option<Nanos> {
        self.whole().map(|micros| micros.saturating_mul(MICROSECOND))
    }
}

impl Reply {
    /// For each request, given as its plan and what it spends, the reply or why its key could not
    /// be read. `None` if the bytes are malformed.
    pub(in crate::redis) fn parse<'a>(
        bytes: &[u8],
        requests: impl Iterator<Item = (&'a Plan, u64)>,
    ) -> Option<Vec<Result<Self, String>>> {
        let mut reader = Reader(bytes);
        let (_batch, now) = (reader.number()?, reader.whole()?);
        let mut replies = Vec::with_capacity(requests.size_hint().0);
        for (plan, cost) in requests {
            // No whole number starts with a status's byte.
            replies.push(match *reader.0.first()? {
                FAILED => {
                    let [_, length @ ..] = reader.bytes::<3>()?;
                    let length = u16::from_be_bytes(length);
                    let text = reader.0.split_off(..usize::from(length))?;
                    Err(String::from_utf8_lossy(text).into())
                }
                DONE..=BLOCKED => Ok(Self::read(&mut reader, plan)?.dated(now)),
                _ => Ok(Self::from_lane(&mut reader, plan, cost, now)?.dated(now)),
            });
        }
        reader.0.is_empty().then_some(replies)
    }

    fn read(reader: &mut Reader<'_>, plan: &Plan) -> Option<Self> {
        let [status] = reader.bytes()?;
        let refusal = match status {
            DONE | RESERVED => None,
            EXCEEDED if plan.supply == Supply::Permits => Some(Reason::TooManyInFlight),
            EXCEEDED => Some(Reason::RateExceeded),
            TOO_LARGE => Some(Reason::CostTooLarge),
            QUEUE_FULL => Some(Reason::QueueFull),
            BLOCKED => Some(Reason::Blocked),
            _ => return None,
        };
        let (tokens, owed) = (reader.whole()?, reader.whole()?);
        let (reset_after, wait) = (reader.span()?, reader.span()?);
        let (until_more, block_for_left) = (reader.span()?, reader.span()?);
        let (locked_for, date) = (reader.whole()?, reader.whole()?);
        let blocked_for = locked_for.saturating_mul(MICROSECOND).max(block_for_left);
        let undo = if status == RESERVED { Some(Arc::new(reader.bytes()?)) } else { None };
        let reset_after = if plan.supply == Supply::Permits { 0 } else { reset_after };
        let receipt = Receipt { date, locked_for, owed, undo, ..Receipt::default() };
        Some(Self {
            refusal,
            tokens,
            reset_after,
            wait,
            until_more,
            blocked_for,
            block_for_left,
            receipt,
            ..Self::default()
        })
    }

    /// A plain check that passed is answered with a time and what is spent since, which spares Redis
    /// the figures. For a log, the time is that of the oldest entry.
    fn from_lane(reader: &mut Reader<'_>, plan: &Plan, cost: u64, now: u64) -> Option<Self> {
        let (elapsed, spent) = ((now as f64 - reader.number()?) as u64, reader.whole()?);
        let elapsed = elapsed.saturating_mul(MICROSECOND);
        let since = |span: Nanos| span.saturating_sub(elapsed);
        let (owed, reset_after, until_more) = match plan.supply {
            Supply::Continuous => {
                let back = plan.tokens_in(elapsed).min(spent);
                (spent - back, since(plan.time_for(spent)), since(plan.time_for(back + 1)))
            }
            Supply::Log => (spent, plan.period(), since(plan.period())),
            _ => {
                let steps = spent.div_ceil(plan.count);
                (spent, since(steps.saturating_mul(plan.period())), since(plan.period()))
            }
        };
        let receipt = Receipt { date: now, owed, ..Receipt::default() };
        Some(Self { tokens: cost, reset_after, until_more, receipt, ..Self::default() })
    }

    fn dated(mut self, now: u64) -> Self {
        self.receipt.decided_at = now;
        self.receipt.full_at = now + self.reset_after / MICROSECOND;
        self
    }

    pub(in crate::redis) fn remaining(&self, plan: &Plan) -> u64 {
        if self.blocked_for > 0 { 0 } else { plan.remaining(self.receipt.owed) }
    }

    pub(in crate::redis) fn verdict(&self, plan: &Plan) -> Verdict {
        let wait = match self.refusal {
            Some(Reason::CostTooLarge) => Nanos::MAX,
            Some(Reason::Blocked) if self.wait == Nanos::MAX => self.blocked_for,
            Some(_) => self.wait,
            None => self.until_more.max(self.blocked_for),
        };
        let figures = Figures {
            limit: plan.limit,
            remaining: self.remaining(plan),
            reset_after: self.reset_after.max(self.blocked_for),
            retry_after: (wait != Nanos::MAX).then_some(wait),
        };
        Verdict::of(figures, self.refusal)
    }
}
