//! What a URL says: one server, a cluster, or the sentinels that know the primary.

use std::fmt;

use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo, TlsCertificates};

use crate::ConfigError;
use crate::redis::error::RedisError;

const SENTINEL_PORT: u16 = 26_379;

pub(in crate::redis) struct Address {
    /// The hosts and ports, for messages.
    pub(in crate::redis) shown: String,
    /// At least one. Each has the login and database that the URL gives.
    pub(super) nodes: Vec<ConnectionInfo>,
    pub(super) topology: Topology,
    pub(super) certificates: Option<TlsCertificates>,
}

pub(super) enum Topology {
    Server,
    Cluster,
    Sentinel(Sentinels),
}

/// The name of the primary that the sentinels watch, and their own login.
pub(super) struct Sentinels {
    pub(super) primary: String,
    pub(super) username: Option<String>,
    pub(super) password: Option<String>,
}

/// No message repeats the URL, since a malformed one can have its password anywhere.
fn malformed(cause: &str) -> ConfigError {
    ConfigError::new(format!(
        "cannot read the Redis URL: {cause}; for example `redis://:password@host:6379`, \
         `rediss://host`, `redis+cluster://host1:7000,host2:7000` or \
         `redis+sentinel://host1,host2/primary`"
    ))
}

impl Address {
    pub(in crate::redis) fn parse(
        url: &str,
        certificates: Option<TlsCertificates>,
    ) -> Result<Self, ConfigError> {
        let (scheme, rest) =
            url.trim().split_once("://").ok_or_else(|| malformed("it has no scheme"))?;
        let scheme = scheme.to_ascii_lowercase();
        let (login, place) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
        let (hosts, path) = place.split_at(place.find(['/', '?', '#']).unwrap_or(place.len()));
        if login.contains(['/', '?', '#']) && !scheme.ends_with("unix") {
            return Err(malformed(
                "a password's `/`, `?`, `#` and `@` must be written %2F, %3F, %23 and %40",
            ));
        }
        // As in a connection string. Hosts are shown in messages.
        if hosts.contains('=') && !scheme.ends_with("unix") {
            return Err(malformed("a setting such as `password=` cannot be among the hosts"));
        }
        let (scheme, (topology, path)) = match scheme.rsplit_once('+') {
            Some((scheme, "cluster")) => (scheme, (Topology::Cluster, path)),
            Some((scheme, "sentinel")) => (scheme, parse_sentinel(path)?),
            _ if hosts.contains(',') => {
                return Err(malformed("only a cluster and sentinels have several hosts"));
            }
            _ => (&*scheme, (Topology::Server, path)),
        };
        let node = |host: &str| {
            let host = host.trim();
            let lacks_port = host.ends_with(']') || !host.contains(':');
            let port = match topology {
                Topology::Sentinel(_) if lacks_port => format!(":{SENTINEL_PORT}"),
                _ => String::new(),
            };
            let url = format!("{scheme}://{login}{host}{port}{path}");
            url.into_connection_info().map_err(|error| malformed(&error.to_string()))
        };
        let nodes = hosts.split(',').map(node).collect::<Result<Vec<_>, _>>()?;
        let shown = nodes.iter().map(|node| node.addr().to_string()).collect::<Vec<_>>().join(",");
        let address = Self { shown, nodes, topology, certificates };
        if address.certificates.is_some() && !address.is_tls() {
            return Err(ConfigError::new("certificates need a `rediss://` URL"));
        }
        Ok(address)
    }

    pub(in crate::redis) fn is_cluster(&self) -> bool {
        matches!(self.topology, Topology::Cluster)
    }

    pub(super) fn is_tls(&self) -> bool {
        matches!(self.nodes[0].addr(), ConnectionAddr::TcpTls { .. })
    }

    pub(in crate::redis) fn error(&self, cause: impl fmt::Display) -> RedisError {
        RedisError(format!("Redis at {}: {cause}", self.shown).into())
    }

    pub(super) fn explain(&self, error: &redis::RedisError) -> RedisError {
        self.error(match error.code() {
            // The server's own words are left out, since they can repeat the command.
            _ if error.kind() == ErrorKind::AuthenticationFailed => {
                "the user name or password was refused"
            }
            _ if is_read_only(error) => "it is a read-only replica, and limits need the primary",
            Some("NOAUTH") => "it needs a password; for example `redis://:password@host`",
            Some("MOVED" | "ASK") if self.is_cluster() => {
                "a slot has moved to a node that has not taken it over yet, as in a failover"
            }
            Some("MOVED" | "ASK") => "it is part of a cluster; use a `redis+cluster://` URL",
            _ => return self.error(error),
        })
    }
}

/// Redis 6.2 wraps the code in a script's error.
pub(super) fn is_read_only(error: &redis::RedisError) -> bool {
    error.code() == Some("READONLY") || error.detail().is_some_and(|text| text.contains("READONLY"))
}

/// Reads `/primary[/db][?sentinel_username=..&sentinel_password=..]`, and returns the database's part.
fn parse_sentinel(path: &str) -> Result<(Topology, &str), ConfigError> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (path, query) = path.split_once('?').unwrap_or((path, ""));
    let path = path.strip_prefix('/').unwrap_or(path);
    let (primary, database) = path.split_at(path.find('/').unwrap_or(path.len()));
    if primary.is_empty() {
        return Err(malformed("the sentinels must be followed by the primary's name"));
    }
    let (mut username, mut password) = (None, None);
    for setting in query.split('&').filter(|setting| !setting.is_empty()) {
        match setting.split_once('=') {
            Some(("sentinel_username", value)) => username = Some(decode(value)),
            Some(("sentinel_password", value)) => password = Some(decode(value)),
            _ => {
                return Err(malformed(
                    "only `sentinel_username` and `sentinel_password` can follow `?`",
                ));
            }
        }
    }
    Ok((Topology::Sentinel(Sentinels { primary: decode(primary), username, password }), database))
}
