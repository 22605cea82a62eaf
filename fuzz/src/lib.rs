//! What must hold for any input. The fuzz targets call these, and so do the seeded tests in
//! `tests/rules`. Each tells whether the input was of use, rather than rejected.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Waker};

use http::{HeaderValue, Request, Response};
use tickgate::rules::{Caller, CheckError, Rules};
use tickgate::tower::{Addressing, Limit, RateLimitLayer};
use tickgate::{ConfigError, KeyedLimiter, Limiter, ManualClock, Quota};
use tower::{Layer, Service};

fn assert_fit_for_a_log(error: &ConfigError) {
    let message = error.to_string();
    assert!(message.len() < 2_000 && !message.contains(char::is_control), "{message:?}");
}

/// A quota prints as text that reads back the same, ignores case, and admits exactly its burst.
pub fn quota(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Ok(quota) = text.parse::<Quota>().inspect_err(assert_fit_for_a_log) else { return false };
    assert_eq!(quota.to_string().parse(), Ok(quota));
    // `M` and `G` are scales only as capitals.
    if !text.contains(['M', 'G']) {
        assert_eq!(text.to_ascii_lowercase().parse(), Ok(quota));
    }

    let limiter = Limiter::builder(quota).clock(ManualClock::new()).build();
    if quota.count() > 0 {
        assert!(limiter.check_n(quota.burst()).is_ok(), "{quota}");
    }
    assert_eq!(limiter.check().is_ok(), quota == Quota::unlimited(), "{quota}");
    true
}

/// The input is files between NULs, loaded in turn. One that is rejected changes nothing. One that
/// is taken is taken alone and with CRLF too, and loading it again changes nothing.
pub fn rules(input: &[u8]) -> bool {
    // Offline, since the input can name any Redis or file.
    let parse = |text: &str| Rules::builder().clock(ManualClock::new()).offline(true).parse(text);
    let rules = parse("limits.a.quota = '9/day'\nresources.api = ['a']").unwrap();
    let caller = Caller::new().address([192, 0, 2, 1]).headers(&[("u", "acme")]).tier("pro");
    let caller = caller.method("POST").uri("/login?page=2");
    let ask = |cost| {
        let remaining = |name: String| match rules.check(&name, &caller.cost(cost)) {
            Ok(pass) => (name, Some(pass.tightest().remaining())),
            Err(CheckError::Denied(_)) if cost > 0 => (name, None),
            Err(error) => panic!("{error}"),
        };
        rules.resources().into_iter().map(remaining).collect::<Vec<_>>()
    };
    let mut was_taken = false;
    for text in String::from_utf8_lossy(input).split('\0') {
        ask(1);
        let before = ask(0);
        if let Err(error) = rules.reload(text) {
            assert_fit_for_a_log(&error);
            assert_eq!(ask(0), before);
            continue;
        }
        was_taken = true;
        ask(1);
        let after = ask(0);
        rules.reload(text).unwrap();
        assert_eq!(ask(0), after);
        let crlf = text.replace("\r\n", "\n").replace('\n', "\r\n");
        assert_eq!(parse(text).unwrap().resources(), rules.resources());
        assert_eq!(parse(&crlf).unwrap().resources().len(), after.len());
    }
    was_taken
}

/// The input is what a client wrote in a forwarding header. It never decides who is charged.
pub fn forwarding(input: &[u8]) -> bool {
    if HeaderValue::from_bytes(input).is_err() {
        return false;
    }
    let (client, proxy) = (IpAddr::from([203, 0, 113, 77]), IpAddr::from([10, 0, 0, 1]));
    let escape = |&byte: &u8| b"\"\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]);
    let quoted: Vec<u8> = input.iter().flat_map(escape).collect();
    let with_host = [b"for=203.0.113.77;host=\"", &*quoted, b"\", for=10.0.0.2"].concat();

    for (name, entries) in
        [("x-forwarded-for", &b"203.0.113.77, 10.0.0.2"[..]), ("forwarded", &with_host)]
    {
        let appended = [input, b", ", entries].concat();
        assert!(charges(client, name, &[input], client), "an untrusted peer was believed");
        assert!(charges(proxy, name, &[&appended], client), "a proxy's entry was passed over");
        assert!(charges(proxy, name, &[input, entries], client), "a proxy's line was passed over");
        // Even read as a proxy's own words, it is charged to somebody.
        charges(proxy, name, &[input], proxy);
    }
    true
}

/// Whether a request from `peer` is charged to `client`. It is charged to exactly one.
fn charges(peer: IpAddr, name: &str, lines: &[&[u8]], client: IpAddr) -> bool {
    let clients = KeyedLimiter::builder(Quota::per_day(1)).clock(ManualClock::new()).build();
    let mut addressing = Addressing::default().trust(["10.0.0.0/8"]).unwrap();
    if name == "forwarded" {
        addressing = addressing.use_forwarded();
    }
    let mut service =
        RateLimitLayer::with_addressing([Limit::by_address(clients.clone())], addressing)
            .layer(tower::service_fn(async |_| Ok::<_, Infallible>(Response::new(()))));
    let request = Request::builder().extension(SocketAddr::new(peer, 4711));
    let request = lines.iter().fold(request, |request, &line| request.header(name, line));
    let response = std::pin::pin!(service.call(request.body(()).unwrap()));
    assert!(response.poll(&mut Context::from_waker(Waker::noop())).is_ready());
    assert_eq!(clients.len(), 1);
    clients.peek(client).remaining() == 0
}

/// A state file with a right checksum is refused with a reason, or gives a limiter that works and
/// whose own file opens.
pub fn state(input: &[u8]) -> bool {
    // In memory where there is such a folder, since a save waits for the disk.
    let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let path = directory.path().join("state");
    let body = &input[..input.len().saturating_sub(8)];
    std::fs::write(&path, [body, &xxhash_rust::xxh3::xxh3_64(body).to_le_bytes()].concat())
        .unwrap();
    let (quota, clock) = (Quota::per_hour(100), ManualClock::new());
    let algorithms: [tickgate::Algorithm; 3] = [
        quota.into(),
        tickgate::SlidingLog::new(quota).into(),
        tickgate::SlidingWindow::new(quota).into(),
    ];
    let algorithm = algorithms[xxhash_rust::xxh3::xxh3_64(body) as usize % algorithms.len()];
    let start = || {
        KeyedLimiter::<String>::builder(algorithm)
            .clock(clock.clone())
            .state_file(&path)
            .try_build()
    };
    let Ok(users) = start().inspect_err(assert_fit_for_a_log) else { return false };
    let keys = ["alice".into(), "mallory".into()]
        .into_iter()
        .chain((0..8).map(|nth| format!("user {nth}")));
    for key in keys {
        let before = users.peek(&key);
        assert_eq!(users.check(&key).is_ok(), before.remaining() > 0, "{before:?}");
        users.refund(&key, 3);
    }
    assert!(users.top(usize::MAX).len() <= users.len());
    users.save().unwrap();
    assert!(start().unwrap().len() <= users.len());
    true
}
