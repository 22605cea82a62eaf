//! From an address to an open connection of the `redis` crate.

use std::collections::HashMap;
use std::time::Duration;

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::{ClusterClient, NodeAddress};
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, RedisResult, TlsMode, Value,
};

use super::address::{Address, Sentinels, Topology};

/// How long a cluster's client waits for one node while it maps the cluster.
const NODE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) enum Socket {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Socket {
    /// Finds the settings that the `redis` crate refuses, with no I/O.
    pub(super) fn validate(address: &Address) -> RedisResult<()> {
        match address.topology {
            Topology::Server => server(address, &address.nodes[0]).map(drop),
            Topology::Cluster => cluster(address, NODE_TIMEOUT, HashMap::new()).map(drop),
            Topology::Sentinel(ref settings) => sentinels(address, settings).map(drop),
        }
    }

    /// A cluster's client gives up on a node after `deadline`, if that is over a second.
    pub(super) async fn open(address: &Address, deadline: Duration) -> RedisResult<Self> {
        if address.is_tls() {
            // rustls panics if it was built with two providers and the program has chosen neither.
            // This fails, and changes nothing, if it has.
            #[allow(deprecated, reason = "its successor, aws-lc, takes minutes to build")]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        let client = match address.topology {
            Topology::Server => server(address, &address.nodes[0])?,
            Topology::Sentinel(ref settings) => {
                sentinels(address, settings)?.async_get_client().await?
            }
            Topology::Cluster => {
                let client = cluster(address, deadline, names_for_tls(address, deadline).await)?;
                return client.get_async_connection().await.map(Self::Cluster);
            }
        };
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        client.get_multiplexed_async_connection_with_config(&config).await.map(Self::Server)
    }

    pub(super) async fn send(&mut self, command: &Cmd) -> RedisResult<Value> {
        match self {
            Self::Server(connection) => connection.send_packed_command(command).await,
            Self::Cluster(connection) => connection.req_packed_command(command).await,
        }?
        .extract_error()
    }
}

fn no_delay() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

fn server(address: &Address, node: &ConnectionInfo) -> RedisResult<Client> {
    let node = node.clone().set_tcp_settings(no_delay());
    match address.certificates.clone() {
        Some(certificates) => Client::build_with_tls(node, certificates),
        None => Client::open(node),
    }
}

fn cluster(
    address: &Address,
    deadline: Duration,
    names: HashMap<NodeAddress, NodeAddress>,
) -> RedisResult<ClusterClient> {
    // By default it waits over a second to retry, long after the deadline.
    let builder = ClusterClient::builder(address.nodes.clone())
        .tcp_settings(no_delay())
        .retries(2)
        .min_retry_wait(1)
        .max_retry_wait(3)
        .connection_timeout(NODE_TIMEOUT.max(deadline))
        .response_timeout(NODE_TIMEOUT.max(deadline))
        .node_address_map(names);
    address.certificates.iter().fold(builder, |builder, tls| builder.certs(tls.clone())).build()
}

/// A cluster may announce its nodes by address, while their certificate is for a name. So each node
/// at an address that a host of the URL resolves to is reached, and verified, by that host's name.
async fn names_for_tls(address: &Address, deadline: Duration) -> HashMap<NodeAddress, NodeAddress> {
    let patience = Some(NODE_TIMEOUT.max(deadline));
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(patience)
        .set_response_timeout(patience);
    let of_host = async |node: &ConnectionInfo| {
        let ConnectionAddr::TcpTls { host, .. } = node.addr() else { return None };
        let resolved = tokio::net::lookup_host((&**host, 0)).await.ok()?;
        let resolved: Vec<_> = resolved.map(|socket| socket.ip().to_string()).collect();
        let client = server(address, node).ok()?;
        let mut seed = client.get_multiplexed_async_connection_with_config(&config).await.ok()?;
        let ranges: Vec<Vec<Value>> =
            redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut seed).await.ok()?;
        let rename = |node: &Value| {
            let [Value::BulkString(ip), Value::Int(port), ..] = node.as_sequence()? else {
                return None;
            };
            let (ip, port) = (resolved.iter().find(|it| it.as_bytes() == ip)?, *port as u16);
            Some((NodeAddress::new(&**ip, port), NodeAddress::new(&**host, port)))
        };
        Some(ranges.iter().flatten().filter_map(rename).collect::<Vec<_>>())
    };
    let found = futures_util::future::join_all(address.nodes.iter().map(of_host)).await;
    found.into_iter().flatten().flatten().collect()
}

fn sentinels(address: &Address, settings: &Sentinels) -> RedisResult<SentinelClient> {
    let Sentinels { primary, username, password } = settings;
    let nodes = address.nodes.iter().map(|node| node.addr().clone());
    let login = address.nodes[0].redis_settings();
    let mut builder = SentinelClientBuilder::new(nodes, primary, SentinelServerType::Master)?
        .set_client_to_redis_db(login.db())
        .set_client_to_redis_tcp_settings(no_delay());
    if let Some(username) = login.username() {
        builder = builder.set_client_to_redis_username(username);
    }
    if let Some(password) = login.password() {
        builder = builder.set_client_to_redis_password(password);
    }
    if let Some(username) = username {
        builder = builder.set_client_to_sentinel_username(username);
    }
    if let Some(password) = password {
        builder = builder.set_client_to_sentinel_password(password);
    }
    if address.is_tls() {
        builder = builder.set_client_to_redis_tls_mode(TlsMode::Secure);
    }
    if let Some(certificates) = &address.certificates {
        builder = builder
            .set_client_to_redis_certificates(certificates.clone())
            .set_client_to_sentinel_certificates(certificates.clone());
    }
    builder.build()
}
