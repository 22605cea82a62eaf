//! A real `redis-server` on a free loopback port, killed on drop. `REDIS_SERVER` names another
//! program, such as `valkey-server`.
#![allow(dead_code, reason = "each binary that includes this uses a part of it")]

use std::hash::{BuildHasher, RandomState};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, iter, thread};

pub struct Server {
    pub port: u16,
    child: Child,
    arguments: Vec<String>,
    directory: PathBuf,
}

/// Below the ports that the kernel gives to clients, so it stays free while its server restarts. A
/// cluster's node also takes the port that is 10,000 higher.
pub fn free_port() -> u16 {
    // No two servers of one process get the same, even if one has been killed.
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| RandomState::new().hash_one(0).into());
    iter::repeat_with(|| 10_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 10_000) as u16)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

impl Server {
    pub fn start() -> Self {
        Self::start_with(|_| String::new())
    }

    /// With more arguments, which are split at spaces and may depend on the port.
    pub fn start_with(more: impl Fn(u16) -> String) -> Self {
        let mut log = String::new();
        // Another process can take the port first.
        for _ in 0..5 {
            let port = free_port();
            let directory = env::temp_dir().join(format!("tickgate-{}-{port}", std::process::id()));
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join("config"), "").unwrap();
            let arguments =
                format!("config --port {port} --bind 127.0.0.1 --logfile log {}", more(port));
            let arguments: Vec<_> = arguments.split_whitespace().map(String::from).collect();
            let mut server =
                Self { port, child: spawn(&arguments, &directory), arguments, directory };
            match server.wait_until_ready() {
                Ok(()) => return server,
                Err(its_log) => log = its_log,
            }
        }
        panic!("the Redis server did not start:\n{log}");
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Starts it again on the same port, with no data.
    pub fn restart(&mut self) {
        self.kill();
        fs::remove_file(self.directory.join("log")).unwrap();
        self.child = spawn(&self.arguments, &self.directory);
        self.wait_until_ready().unwrap();
    }

    /// Stops it without closing its connections.
    pub fn freeze(&self) {
        self.signal("STOP");
    }

    pub fn thaw(&self) {
        self.signal("CONT");
    }

    fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    fn wait_until_ready(&mut self) -> Result<(), String> {
        let started = Instant::now();
        loop {
            let log = fs::read_to_string(self.directory.join("log")).unwrap_or_default();
            if log.contains("Ready to accept connections") || log.contains("Sentinel ID is") {
                return Ok(());
            } else if self.child.try_wait().unwrap().is_some() || started.elapsed().as_secs() > 30 {
                return Err(log);
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

fn spawn(arguments: &[String], directory: &Path) -> Child {
    let program = env::var("REDIS_SERVER").unwrap_or("redis-server".into());
    let mut command = Command::new(&program);
    command.args(arguments);
    if !arguments.iter().any(|argument| argument == "--sentinel") {
        command.args(["--save", ""]);
    }
    command.current_dir(directory).stdin(Stdio::null());
    command.spawn().unwrap_or_else(|error| {
        panic!("these tests need `{program}`: {error}; for example `apt-get install redis-server`")
    })
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        let _ = fs::remove_dir_all(&self.directory);
    }
}
