//! The Lua script, what it is asked and what it answers. `lua/prelude.lua` has the same layouts.

use std::array;

use redis::{Cmd, Value};

use super::line::Check;
use super::plan::{MICROSECOND, Plan};
use crate::Reason;
use crate::algorithm::{Figures, Verdict};
use crate::time::Nanos;

const ON_SERVER_TIME: &str =
    "local time = redis.call('TIME')\nlocal now, grace = time[1] * 1000000 + time[2], 0\n";
/// Keys expire in real time, which goes on while a test's clock stands still.
const ON_GIVEN_TIME: &str = "local now, grace = tonumber(ARGV[#ARGV]), 3600000\n";
const BODY: &str = concat!(
    include_str!("lua/prelude.lua"),
    include_str!("lua/bucket.lua"),
    include_str!("lua/log.lua"),
    include_str!("lua/main.lua"),
);
const REPLY_BYTES: usize = 5 * size_of::<f64>();

/// The server's time of a charge, in microseconds.
pub(super) type Stamp = u64;
/// Later than any charge.
pub(super) const UNKNOWN: Stamp = 1 << 53;

pub(super) struct Script {
    text: String,
    hash: String,
    is_given_time: bool,
}

pub(super) struct Request {
    pub(super) key: String,
    pub(super) plan: Plan,
    pub(super) verb: Verb,
}

#[derive(Clone, Copy)]
pub(super) enum Verb {
    /// Takes what there is from `least` to `most`, if every `Take` of the call has its `least`.
    Take {
        least: u64,
        most: u64,
    },
    /// Takes its cost with the others if it fits, and does not stop them if not.
    Shadow(u64),
    GiveBack {
        tokens: u64,
        charged_at: Stamp,
    },
    Reset,
}

/// A budget as a request left it.
#[derive(Clone, Copy)]
pub(super) struct Reply {
    /// `None` if the least did not fit, and zero if that of another request did not.
    pub(super) taken: Option<u64>,
    pub(super) limit: u64,
    pub(super) remaining: u64,
    pub(super) reset_after: Nanos,
    /// Until the least fits, or fits again.
    pub(super) wait: Nanos,
    pub(super) stamp: Stamp,
    /// The server decided between these two readings of the local clock.
    pub(super) sent: Nanos,
    pub(super) received: Nanos,
}

impl Script {
    pub(super) fn new(is_given_time: bool) -> Self {
        let text = [if is_given_time { ON_GIVEN_TIME } else { ON_SERVER_TIME }, BODY].concat();
        Self { hash: redis::Script::new(&text).get_hash().into(), text, is_given_time }
    }

    pub(super) fn by_hash(&self, checks: &[Check], now: Nanos) -> Cmd {
        self.command("EVALSHA", &self.hash, checks, now)
    }

    pub(super) fn by_text(&self, checks: &[Check], now: Nanos) -> Cmd {
        self.command("EVAL", &self.text, checks, now)
    }

    fn command(&self, name: &str, script: &str, checks: &[Check], now: Nanos) -> Cmd {
        let keys = requests(checks).count();
        let mut command = Cmd::with_capacity(4 + 2 * keys, 64 + 128 * keys);
        command.arg(name).arg(script).arg(keys);
        for request in requests(checks) {
            command.arg(&request.key);
        }
        for check in checks {
            for (nth, request) in check.iter().enumerate() {
                command.arg(&request.packed(nth + 1 < check.len())[..]);
            }
        }
        if self.is_given_time {
            command.arg(now / MICROSECOND);
        }
        command
    }
}

fn requests(checks: &[Check]) -> impl Iterator<Item = &Request> {
    checks.iter().flat_map(|check| check.iter())
}

impl Request {
    /// Whether running it twice can only admit less.
    pub(super) fn may_repeat(&self) -> bool {
        !matches!(self.verb, Verb::GiveBack { .. })
    }

    /// `more` if it is not the last of its check.
    fn packed(&self, more: bool) -> [u8; 43] {
        let Plan { supply, count, micros, burst, .. } = self.plan;
        let (verb, least, most) = match self.verb {
            Verb::Take { least, most } => (0, least, most),
            Verb::Shadow(cost) => (1, cost, cost),
            Verb::GiveBack { tokens, charged_at } => (2, tokens, charged_at),
            Verb::Reset => (3, 0, 0),
        };
        let mut bytes = [0; 43];
        (bytes[0], bytes[25], bytes[42]) = (supply as u8, verb, more.into());
        for (at, number) in [(1, count), (9, micros), (17, burst), (26, least), (34, most)] {
            bytes[at..at + 8].copy_from_slice(&(number as f64).to_be_bytes());
        }
        bytes
    }
}

impl Reply {
    pub(super) fn parse(
        answer: &Value,
        checks: &[Check],
        sent: Nanos,
        received: Nanos,
    ) -> Option<Vec<Self>> {
        let Value::BulkString(bytes) = answer else { return None };
        let parse = |(bytes, request): (&[u8], &Request)| {
            let [taken, remaining, reset_after, wait, stamp] =
                array::from_fn(|nth| f64::from_be_bytes(bytes.as_chunks().0[nth]));
            // The casts take a negative figure to zero.
            Self {
                taken: (taken >= 0.0).then_some(taken as u64),
                limit: request.plan.burst,
                remaining: remaining as u64,
                reset_after: (reset_after as u64).saturating_mul(MICROSECOND),
                wait: (wait as u64).saturating_mul(MICROSECOND),
                stamp: stamp as u64,
                sent,
                received,
            }
        };
        (bytes.len() == requests(checks).count() * REPLY_BYTES)
            .then(|| bytes.chunks(REPLY_BYTES).zip(requests(checks)).map(parse).collect())
    }

    pub(super) fn verdict(&self) -> Verdict {
        let Self { limit, remaining, reset_after, wait, .. } = *self;
        let figures = Figures { limit, remaining, reset_after, retry_after: Some(wait) };
        Verdict::of(figures, self.taken.is_none().then_some(Reason::RateExceeded))
    }
}
