//! The handle on Redis that users hold, its settings, and its health.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::{ClientTlsConfig, TlsCertificates};

use super::connection::{Address, Connection, LAST_LOOK};
use super::error::RedisError;
use super::key::hash_tag;
use crate::sync::Relaxed;
use crate::{Clock, ConfigError, ManualClock};

const MAX_DEADLINE: Duration = Duration::from_secs(60);
const MAX_PREFIX: usize = 64;

/// A Redis server, cluster or Sentinel setup. Clones share one connection, which is made when it is first needed.
///
/// ```
/// use tickgate::redis::Redis;
///
/// let redis = Redis::new("rediss+cluster://:hunter2@10.0.0.1:7000,10.0.0.2:7000")?;
/// assert_eq!(format!("{redis:?}"), "Redis(10.0.0.1:7000,10.0.0.2:7000)");
/// # Ok::<(), tickgate::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Redis(pub(super) Arc<Connection>);

impl Redis {
    /// Reads the URL, and does no I/O: it needs no runtime, and Redis may be down.
    ///
    /// The form is `redis://[user][:password]@host[:port][/db]`, with `rediss://` for TLS. A cluster
    /// is `redis+cluster://` or `rediss+cluster://`, and can list several hosts between commas.
    /// Sentinel is `redis+sentinel://[user][:password]@host1,host2/primary[/db]`.
    ///
    /// # Errors
    ///
    /// If the URL is malformed.
    pub fn new(url: &str) -> Result<Self, ConfigError> {
        Self::builder(url).build()
    }

    /// Starts a handle that has a deadline, a prefix or certificates of its own.
    pub fn builder(url: &str) -> RedisBuilder {
        RedisBuilder {
            url: url.into(),
            prefix: "tickgate".into(),
            deadline: None,
            certificates: None,
            clock: None,
        }
    }

    /// Connects now, and has the script write a key of its own. This is optional. It finds a wrong
    /// address, password or ACL, a replica or a full server at start-up, and spares the first checks
    /// the handshake.
    ///
    /// # Errors
    ///
    /// If that fails, or takes several seconds. Checks go on trying by themselves.
    pub async fn connect(&self) -> Result<(), RedisError> {
        self.0.connect().await
    }

    /// How things are now. It asks Redis, and waits as long as a check would.
    ///
    /// ```no_run
    /// # async fn run(redis: tickgate::redis::Redis) {
    /// let health = redis.health().await;
    /// assert_eq!(health.is_up(), health.error().is_none());
    /// # }
    /// ```
    pub async fn health(&self) -> Health {
        let (connection, monitor) = (&self.0, self.0.monitor());
        let error = if monitor.down() == 0 {
            connection.wait(&mut connection.probe(0)).await.err().map(|failure| failure.error)
        } else {
            Some(connection.outage())
        };
        let (round_trip, deadline) = (monitor.round_trip(), monitor.deadline());
        Health { error, round_trip, deadline, queued: connection.queued() }
    }

    /// The latest failure, even if Redis has answered since. Failures also go to the `log` crate as
    /// warnings, each at most once a minute.
    pub fn last_error(&self) -> Option<RedisError> {
        self.0.monitor().last_error()
    }

    /// How many times a limit has decided without Redis because it did not answer.
    pub fn degraded_count(&self) -> u64 {
        self.0.degraded.load(Relaxed)
    }
}

/// What [`Redis::health`] found.
#[derive(Clone, Debug)]
pub struct Health {
    error: Option<RedisError>,
    round_trip: Option<Duration>,
    deadline: Duration,
    queued: u64,
}

impl Health {
    /// Whether Redis is deciding the checks. On a cluster, no node is known to be down.
    pub fn is_up(&self) -> bool {
        self.error.is_none()
    }

    /// Why it is not up.
    pub fn error(&self) -> Option<&RedisError> {
        self.error.as_ref()
    }

    /// The shortest of the latest four round trips, if Redis has ever answered.
    pub fn round_trip(&self) -> Option<Duration> {
        self.round_trip
    }

    /// The [deadline](RedisBuilder::deadline) in force.
    pub fn deadline(&self) -> Duration {
        self.deadline
    }

    /// How many requests are waiting for Redis. At 65,536, checks are refused.
    pub fn queued(&self) -> u64 {
        self.queued
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Redis({})", self.0.address().shown)
    }
}

/// The settings of a [`Redis`] handle that is yet to be built.
#[must_use = "a builder does nothing until `build` is called"]
pub struct RedisBuilder {
    url: String,
    prefix: String,
    deadline: Option<Duration>,
    certificates: Option<TlsCertificates>,
    clock: Option<ManualClock>,
}

impl RedisBuilder {
    /// What every key starts with: `tickgate` by default, and up to 64 bytes. On a cluster, one in
    /// braces such as `{limits}` puts all keys in one slot.
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// The longest that a call waits for Redis, from 1 ms to a minute.
    ///
    /// By default a call waits until Redis has been silent for 20 ms plus two round trips, at most
    /// a second, and for up to a second while it connects.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Trusts these PEM certificates for TLS instead of the system's.
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.tls().root_cert = Some(pem.into());
        self
    }

    /// Shows this PEM certificate to a server that asks for one.
    pub fn client_certificate(mut self, pem: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.tls().client_tls =
            Some(ClientTlsConfig { client_cert: pem.into(), client_key: key.into() });
        self
    }

    /// For tests: limits follow this clock instead of the server's, and keys last an hour longer.
    /// Deadlines and the expiry of permits stay in real time.
    pub fn clock(mut self, clock: ManualClock) -> Self {
        self.clock = Some(clock);
        self
    }

    /// Builds the handle, with no I/O.
    ///
    /// # Errors
    ///
    /// If the URL or a certificate is malformed, or a setting is out of range.
    pub fn build(self) -> Result<Redis, ConfigError> {
        let Self { url, prefix, deadline, certificates, clock } = self;
        if !(1..=MAX_PREFIX).contains(&prefix.len()) {
            let found = prefix.len();
            let message = format!("expected a prefix of 1 to {MAX_PREFIX} bytes, found {found}");
            return Err(ConfigError::new(message));
        } else if let Some(deadline) =
            deadline.filter(|it| !(LAST_LOOK..=MAX_DEADLINE).contains(it))
        {
            let found = humantime::format_duration(deadline);
            let message = format!("expected a deadline from 1ms to 1m, found {found}");
            return Err(ConfigError::new(message));
        }
        let address = Address::parse(&url, certificates)?;
        if address.is_cluster() && prefix.contains('{') && hash_tag(&prefix).is_none() {
            return Err(ConfigError::new(
                "expected a cluster's prefix to have no `{`, or a tag such as `{limits}`",
            ));
        }
        let clock = clock.map_or_else(Clock::default, Clock::from);
        Ok(Redis(Arc::new(Connection::new(address, prefix, deadline, clock)?)))
    }

    fn tls(&mut self) -> &mut TlsCertificates {
        self.certificates.get_or_insert(TlsCertificates { client_tls: None, root_cert: None })
    }
}

impl fmt::Debug for RedisBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBuilder")
            .field("prefix", &self.prefix)
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}
