//! URLs, passwords and TLS.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

use tickgate::redis::{Redis, RedisBuilder, SharedLimiter};

use crate::{Server, ms, patient, quota};

async fn is_shared(builder: RedisBuilder) -> bool {
    let limiter = SharedLimiter::new(&builder.build().unwrap(), "test", quota("100/s")).unwrap();
    !limiter.check(()).await.unwrap().is_degraded()
}

async fn failure(builder: RedisBuilder) -> String {
    builder.build().unwrap().connect().await.unwrap_err().to_string()
}

struct Warnings(Mutex<Vec<String>>);

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

#[tokio::test]
async fn a_password_is_used_and_a_wrong_one_is_reported_without_it() {
    static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    let server =
        Server::start_with(|_| "--requirepass s3cret/@,x --user app on >pw ~* +@all".into());
    let login = |login: &str| patient(&format!(" REDIS://{login}127.0.0.1:{}/2\r\n", server.port));
    assert!(is_shared(login(":s3cret%2F@,x@")).await);
    assert!(is_shared(login("app:pw@")).await);
    assert!(failure(patient(&server.url())).await.contains("it needs a password"));

    let redis = login(":hunter2@").build().unwrap();
    let limiter = SharedLimiter::new(&redis, "test", quota("100/s")).unwrap();
    for _ in 0..9 {
        assert!(limiter.check(()).await.unwrap().is_degraded());
    }
    let message =
        format!("Redis at 127.0.0.1:{}: the user name or password was refused", server.port);
    assert_eq!(redis.last_error().unwrap().to_string(), message);
    assert_eq!(WARNINGS.0.lock().unwrap().iter().filter(|line| **line == message).count(), 1);
    let shown = format!("{:?} {limiter:?} {:?}", login(":hunter2@"), limiter.ask("hunter2", 1));
    assert!(!shown.contains("hunter2"), "{shown}");
}

#[tokio::test]
async fn a_unix_socket_works() {
    let path =
        |port| env::temp_dir().join(format!("tickgate-{}-{port}/socket", std::process::id()));
    let server = Server::start_with(|port| format!("--unixsocket {}", path(port).display()));
    assert!(is_shared(patient(&format!("unix://{}", path(server.port).display()))).await);
}

#[test]
fn a_malformed_url_is_named_without_its_password() {
    for (url, cause) in [
        (":hunter2@127.0.0.1:6379", "no scheme"),
        ("http://:hunter2@127.0.0.1", "did not parse"),
        ("redis://:hunter2@127.0.0.1:99999", "did not parse"),
        ("redis://:hunter2@127.0.0.1/first", "database"),
        ("redis://hunter2:1#x@127.0.0.1", "%23"),
        ("redis://:hunter2@127.0.0.1:1,127.0.0.1:2", "only a cluster"),
        ("redis+cluster://:hunter2@127.0.0.1:1,", "cannot read"),
        ("redis+cluster://127.0.0.1:6380,password=hunter2,ssl=True", "among the hosts"),
        ("redis://", "cannot read"),
        ("redis+sentinel://:hunter2@127.0.0.1", "primary's name"),
        ("redis+sentinel://127.0.0.1/main?password=hunter2", "`sentinel_password`"),
    ] {
        let error = Redis::new(url).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{url}: {error}");
    }
    let builder = || Redis::builder("redis://127.0.0.1");
    for (builder, cause) in [
        (builder().prefix(""), "prefix"),
        (builder().prefix(&"x".repeat(65)), "prefix"),
        (Redis::builder("redis+cluster://127.0.0.1").prefix("a{}"), "a tag such as"),
        (builder().deadline(ms(0)), "deadline"),
        (builder().root_certificates("x"), "rediss://"),
    ] {
        assert!(builder.build().unwrap_err().to_string().contains(cause));
    }
}

/// A self-signed certificate, and its key.
pub struct Certificate(PathBuf);

impl Certificate {
    pub fn new(name: &str) -> Self {
        Self::for_name(name, "IP:127.0.0.1")
    }

    pub fn for_name(name: &str, subject: &str) -> Self {
        let directory = env::temp_dir().join(format!("tickgate-{}-{name}", std::process::id()));
        fs::create_dir_all(&directory).unwrap();
        let arguments = format!(
            "req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
                         -keyout key -out certificate -subj /CN=test -addext subjectAltName={subject} \
                         -addext basicConstraints=critical,CA:FALSE"
        );
        let openssl =
            Command::new("openssl").args(arguments.split(' ')).current_dir(&directory).output();
        assert!(openssl.expect("this test needs `openssl`").status.success());
        Self(directory)
    }

    /// A server's arguments for TLS on `port`, with this certificate asked of clients too.
    pub fn arguments(&self, port: u16) -> String {
        let path = self.0.display();
        format!(
            "--tls-port {port} --tls-cert-file {path}/certificate --tls-key-file {path}/key \
             --tls-ca-cert-file {path}/certificate"
        )
    }

    fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.0.join(file)).unwrap()
    }

    pub fn trust(&self, builder: RedisBuilder) -> RedisBuilder {
        builder.root_certificates(self.read("certificate"))
    }

    pub fn show(&self, builder: RedisBuilder) -> RedisBuilder {
        builder.client_certificate(self.read("certificate"), self.read("key"))
    }
}

impl Drop for Certificate {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[tokio::test]
async fn tls_checks_the_server_and_shows_the_client() {
    let (certificate, stranger) = (Certificate::new("tls"), Certificate::new("stranger"));
    let server = Server::start_with(|port| format!("--port 0 {}", certificate.arguments(port)));
    let tls = || patient(&format!("rediss://127.0.0.1:{}", server.port));
    assert!(is_shared(certificate.show(certificate.trust(tls()))).await);
    assert!(!is_shared(certificate.trust(tls())).await);
    for untrusting in [tls(), stranger.trust(tls())] {
        let error = failure(certificate.show(untrusting)).await;
        assert!(error.contains("certificate"), "{error}");
    }
}

/// The rules after the password in the manual's `ACL SETUSER` line.
fn documented_acl() -> Vec<&'static str> {
    let manual = include_str!("../../docs/redis.md");
    let line = manual.lines().find_map(|line| line.strip_prefix("ACL SETUSER limits on >secret "));
    line.unwrap().split(' ').collect()
}

#[tokio::test]
async fn the_documented_acl_and_that_of_the_first_release_are_enough() {
    let first = "~tickgate:* +eval +evalsha +time +get +set +del +pexpire +@sortedset";
    for (rules, database) in [(documented_acl(), 3), (first.split(' ').collect(), 0)] {
        let server = Server::start();
        server.query::<()>(&[&["ACL", "SETUSER", "app", "on", ">pw"], &rules[..]].concat());
        let url = format!("redis://app:pw@127.0.0.1:{}/{database}", server.port);
        let redis = patient(&url).build().unwrap();
        redis.connect().await.unwrap();
        for algorithm in crate::every_algorithm("9/200days") {
            let limiter = SharedLimiter::new(&redis, "test", algorithm).unwrap();
            let batch = futures_util::future::join_all([(); 10].map(|()| limiter.check(()))).await;
            assert_eq!(batch.iter().flatten().count(), 9);
            limiter.refund((), 1).await.unwrap();
            limiter.reset(()).await.unwrap();
        }
        let pool = SharedLimiter::new(&redis, "pool", tickgate::Concurrency::new(1)).unwrap();
        let _permit = pool.try_permit((), 1).await.unwrap();
        pool.try_permit((), 1).await.unwrap_err();
        assert_eq!(redis.last_error(), None);
    }
}

#[tokio::test]
async fn connect_names_what_would_fail_every_check() {
    let server = Server::start_with(|_| "--user nokeys on >pw +@all".into());
    let url = format!("redis://nokeys:pw@127.0.0.1:{}", server.port);
    let error = failure(patient(&url)).await;
    assert!(error.contains("key"), "{error}");

    let replica = Server::start_with(|_| format!("--replicaof 127.0.0.1 {}", server.port));
    let error = failure(patient(&replica.url())).await;
    assert!(error.contains("read-only replica"), "{error}");

    server.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    let error = failure(patient(&server.url())).await;
    assert!(error.contains("maxmemory"), "{error}");
}

/// Some hosted services refuse a script that names no key.
#[tokio::test]
async fn connect_runs_no_script_without_keys() {
    let server = Server::start_with(|_| "--slowlog-log-slower-than 0".into());
    patient(&server.url()).build().unwrap().connect().await.unwrap();
    let log: Vec<Vec<redis::Value>> = server.query(&["SLOWLOG", "GET", "100"]);
    let words = |entry: &Vec<_>| redis::from_redis_value_ref::<Vec<Vec<u8>>>(&entry[3]).unwrap();
    let scripts: Vec<_> =
        log.iter().map(words).filter(|words| words[0].starts_with(b"EVAL")).collect();
    assert!(!scripts.is_empty() && scripts.iter().all(|words| words[2] != b"0"));
}
