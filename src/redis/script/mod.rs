//! The Lua script, and the command that has it decide a batch of requests.

mod reply;
mod request;

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use redis::Cmd;
pub(super) use reply::{Receipt, Reply};
pub(super) use request::{PermitId, Request, Verb};

use super::key::write_name;
use super::plan::MICROSECOND;
use crate::time::{Nanos, nanos};

/// How long Redis keeps a sender's latest reply, and so knows a batch that is sent again.
pub(super) const REPLY_KEPT: Duration = Duration::from_secs(15);

static TEXT: LazyLock<String> = LazyLock::new(|| {
    [
        &format!("local REPLY_KEPT_MS = '{}'\n", REPLY_KEPT.as_millis()),
        include_str!("lua/prelude.lua"),
        // Defining functions takes longer than a plain check, so it waits until one is needed.
        "local function define_verbs()\n",
        include_str!("lua/bucket.lua"),
        include_str!("lua/sliding.lua"),
        include_str!("lua/log.lua"),
        include_str!("lua/permits.lua"),
        include_str!("lua/budget.lua"),
        include_str!("lua/verbs.lua"),
        "end\n",
        include_str!("lua/main.lua"),
    ]
    .concat()
});
static HASH: LazyLock<String> = LazyLock::new(|| redis::Script::new(&TEXT).get_hash().into());

/// What the script must know of a batch as a whole.
pub(super) struct Header {
    /// The key that keeps the reply. One batch at a time uses it, each with a higher number.
    pub(super) reply_key: String,
    pub(super) number: u64,
    pub(super) is_retry: bool,
    /// A test's Unix time, in place of the server's.
    pub(super) now: Option<Nanos>,
}

/// The command for a batch. With `sends_text` it also stores the script on the server.
pub(super) fn command(header: &Header, requests: &[Request], sends_text: bool) -> Cmd {
    let keys = 1 + requests.iter().map(|request| request.kinds().count()).sum::<usize>();
    let mut command = Cmd::with_capacity(6 + keys, 256 + 80 * keys);
    let (name, script) = if sends_text { ("EVAL", &*TEXT) } else { ("EVALSHA", &*HASH) };
    command.arg(name).arg(script).arg(keys).arg(&header.reply_key);
    let mut name = String::with_capacity(96);
    for request in requests {
        for kind in request.kinds() {
            name.clear();
            write_name(&mut name, &request.stem, kind, request.digest);
            command.arg(&name);
        }
    }

    let now = header.now.map_or(-1.0, |now| (now / MICROSECOND) as f64);
    let mut bytes = Vec::with_capacity(128);
    bytes.extend((header.number as f64).to_be_bytes());
    bytes.push(header.is_retry.into());
    bytes.extend(now.to_be_bytes());
    command.arg(&bytes[..]);

    let wall = || nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let unix = || header.now.unwrap_or_else(wall);
    let mut nth = 0;
    while let Some(request) = requests.get(nth) {
        let is_alone = |nth: usize| {
            let is_with =
                |other: Option<&Request>| other.is_some_and(|it| it.group == requests[nth].group);
            !is_with(requests.get(nth + 1)) && !is_with(requests.get(nth.wrapping_sub(1)))
        };
        // Plain checks that differ only in their keys are described once.
        let is_repeat = |&later: &usize| is_alone(later) && request.is_plain_like(&requests[later]);
        let repeats = (nth..requests.len()).take(u8::MAX.into()).take_while(is_repeat).count();
        let more = requests.get(nth + 1).is_some_and(|next| next.group == request.group);
        bytes.clear();
        bytes.extend([repeats.max(1) as u8, (repeats > 0).into()]);
        request.encode(more, unix, &mut bytes);
        command.arg(&bytes[..]);
        nth += repeats.max(1);
    }
    command
}
