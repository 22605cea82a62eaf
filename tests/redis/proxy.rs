//! A TCP proxy on loopback that delays, loses replies, and goes silent.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

pub struct Proxy {
    pub port: u16,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    target: AtomicU16,
    round_trip_ms: AtomicU64,
    loses_reply: AtomicBool,
    accepted: AtomicU64,
    /// Connections numbered below this get no more replies.
    mute_below: AtomicU64,
    hides_prefix_tag: AtomicBool,
    is_closed: AtomicBool,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        proxy.lead_to(target);
        let state = Arc::clone(&proxy.state);
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !state.is_closed.load(SeqCst))
            {
                if let Ok(server) = TcpStream::connect(("127.0.0.1", state.target.load(SeqCst))) {
                    serve(&client, &server, &state);
                }
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// For new connections, as when a name is pointed at another host.
    pub fn lead_to(&self, target: u16) {
        self.state.target.store(target, SeqCst);
    }

    pub fn set_round_trip(&self, millis: u64) {
        self.state.round_trip_ms.store(millis, SeqCst);
    }

    /// Closes the connection in place of the next reply of a script.
    pub fn lose_next_reply(&self) {
        self.state.loses_reply.store(true, SeqCst);
    }

    pub fn will_lose_reply(&self) -> bool {
        self.state.loses_reply.load(SeqCst)
    }

    /// Turns `{limits}` in requests into `(limits)`, so that a cluster hashes the last pair of braces.
    pub fn hide_prefix_tag(&self) {
        self.state.hides_prefix_tag.store(true, SeqCst);
    }

    /// The open connections still carry requests, but never another reply.
    pub fn mute(&self) {
        self.state.mute_below.store(self.state.accepted.load(SeqCst), SeqCst);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_closed.store(true, SeqCst);
        let _wakes_the_listener = TcpStream::connect(("127.0.0.1", self.port));
    }
}

enum Fate {
    Pass,
    Swallow,
    Close,
}

fn serve(client: &TcpStream, server: &TcpStream, state: &Arc<State>) {
    let number = state.accepted.fetch_add(1, SeqCst);
    pump(client, server, state, |state, bytes| {
        while state.hides_prefix_tag.load(SeqCst)
            && let Some(at) = bytes.windows(8).position(|text| text == b"{limits}")
        {
            bytes[at..at + 8].copy_from_slice(b"(limits)");
        }
        Fate::Pass
    });
    pump(server, client, state, move |state, bytes| {
        // Only the script answers with one bulk string.
        if bytes[0] == b'$' && state.loses_reply.swap(false, SeqCst) {
            Fate::Close
        } else if number < state.mute_below.load(SeqCst) {
            Fate::Swallow
        } else {
            Fate::Pass
        }
    });
}

fn pump(
    from: &TcpStream,
    to: &TcpStream,
    state: &Arc<State>,
    fate: impl Fn(&State, &mut [u8]) -> Fate + Send + 'static,
) {
    let (mut from, mut to, state) =
        (from.try_clone().unwrap(), to.try_clone().unwrap(), Arc::clone(state));
    to.set_nodelay(true).unwrap();
    let (sender, receiver) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let due = Instant::now() + Duration::from_millis(state.round_trip_ms.load(SeqCst)) / 2;
            match fate(&state, &mut buffer[..length]) {
                Fate::Pass => _ = sender.send((due, buffer[..length].to_vec())),
                Fate::Swallow => {}
                Fate::Close => break,
            }
        }
    });
    thread::spawn(move || {
        for (due, bytes) in receiver {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = to.write_all(&bytes);
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
