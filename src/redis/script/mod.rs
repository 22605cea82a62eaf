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

const NAMES: &str = include_str!("lua/names.lua");

static TEXT: LazyLock<String> = LazyLock::new(|| {
    [
        &format!("local REPLY_KEPT_MS = '{}'\n", REPLY_KEPT.as_millis()),
        // Defining functions takes longer than a plain check, so it waits until one is needed. These
        // two come first, since each outer name that they could see would cost every batch time.
        "local function define_entries(now, grace)\n",
        NAMES,
        include_str!("lua/entries.lua"),
        "end\nlocal function define_verbs(now, grace, values, written, answers, define_entries)\n",
        NAMES,
        include_str!("lua/bucket.lua"),
        "definitions[CALENDAR] = function()\n",
        include_str!("lua/calendar.lua"),
        "end\ndefinitions[SLIDING] = function()\n",
        include_str!("lua/sliding.lua"),
        "end\ndefinitions[LOG] = function()\n",
        include_str!("lua/log.lua"),
        "end\ndefinitions[PERMITS] = function()\n",
        include_str!("lua/permits.lua"),
        "end\n",
        include_str!("lua/budget.lua"),
        include_str!("lua/verbs.lua"),
        "end\n",
        NAMES,
        include_str!("lua/prelude.lua"),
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
    let mut groups = requests.chunk_by(|one, next| one.group == next.group).peekable();
    while let Some(group) = groups.next() {
        let is_plain = group.iter().all(|request| request.plain_cost().is_some());
        // Plain checks that differ only in their keys are described once.
        let is_repeat =
            |next: &&[Request]| matches!((group, next), ([one], [next]) if one.is_plain_like(next));
        let mut times = 1;
        while times < u8::MAX && groups.next_if(is_repeat).is_some() {
            times += 1;
        }
        for (nth, request) in group.iter().enumerate() {
            let more = nth + 1 < group.len();
            bytes.clear();
            bytes.extend([times, if is_plain { 1 + u8::from(more) } else { 0 }]);
            request.encode(more, unix, &mut bytes);
            command.arg(&bytes[..]);
        }
    }
    command
}
