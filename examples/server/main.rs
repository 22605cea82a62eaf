//! Serves `GET /NAME` for each resource of a rules file, or with `--resource` puts every request to
//! that one. It reloads the file when it changes, and saves to its `state_file` on a timer and on
//! SIGTERM. A second port, on loopback, is for the operator.
//!
//! ```text
//! cargo run --release --all-features --example server -- --rules FILE --listen 127.0.0.1:8080
//! ```

mod admin;

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use axum::Router;
use axum::routing::{any, get};
use metrics_exporter_prometheus::PrometheusBuilder;
use tickgate::rules::Rules;
use tickgate::tower::{Fields, RateLimitLayer};
use tokio::net::TcpListener;

const USAGE: &str =
    "usage: server [--rules FILE] [--resource NAME] [--listen ADDRESS:PORT] [--admin-port PORT]";
const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/rules.toml");
const SAVE_EVERY: Duration = Duration::from_secs(10);

struct Arguments {
    rules: PathBuf,
    resource: Option<String>,
    listen: String,
    /// Zero for any that is free.
    admin_port: u16,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = serve().await else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let Arguments { rules: path, resource, listen, admin_port } = arguments().ok_or(USAGE)?;
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let refusals = admin::Refusals::default();
    let rules = Rules::builder()
        .metrics(true)
        .remember_keys(true)
        .on_decision(refusals.recorder())
        .on_reload(|result| match result {
            Ok(()) => println!("reloaded the rules"),
            Err(error) => eprintln!("keeping the old rules: {error}"),
        })
        .load(&path)?;
    rules.watch(&path)?;

    let metrics = Router::new().route("/metrics", get(async move || prometheus.render()));
    let app = metrics.clone().fallback(any(async || "ok\n").layer(layer(&rules, resource)?));
    let admin = admin::routes(rules.clone(), refusals).merge(metrics);

    let cannot = |place: &str, error| format!("cannot listen on {place}: {error}");
    let listener = TcpListener::bind(&listen).await.map_err(|error| cannot(&listen, error))?;
    let admin_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, admin_port)).await;
    let admin_listener = admin_listener.map_err(|error| cannot("the admin port", error))?;
    println!("listening on http://{}", listener.local_addr()?);
    println!("loaded {}: /{}", path.display(), rules.resources().join(" /"));
    println!("admin on http://{}", admin_listener.local_addr()?);

    #[cfg(feature = "redis")]
    tokio::spawn(report_redis_failures(rules.clone()));
    tokio::select! {
        ended = axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()) => ended?,
        ended = axum::serve(admin_listener, admin) => ended?,
        () = save_on_a_timer(&rules) => {}
        asked = asked_to_stop() => asked?,
    }
    rules.save()?;
    Ok(())
}

/// So that a crash loses little. With no `state_file` in the rules, saving does nothing.
async fn save_on_a_timer(rules: &Rules) {
    loop {
        tokio::time::sleep(SAVE_EVERY).await;
        let rules = rules.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || rules.save()).await {
            eprintln!("cannot save: {error}");
        }
    }
}

#[cfg(unix)]
async fn asked_to_stop() -> std::io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminated = signal(SignalKind::terminate())?;
    tokio::select! {
        _ = terminated.recv() => Ok(()),
        interrupted = tokio::signal::ctrl_c() => interrupted,
    }
}

#[cfg(not(unix))]
async fn asked_to_stop() -> std::io::Result<()> {
    tokio::signal::ctrl_c().await
}

fn arguments() -> Option<Arguments> {
    let mut found = Arguments {
        rules: SAMPLE.into(),
        resource: None,
        listen: "127.0.0.1:8080".into(),
        admin_port: 0,
    };
    let mut given = std::env::args_os().skip(1);
    while let Some(flag) = given.next() {
        match (flag.to_str()?, given.next()?) {
            ("--rules", path) => found.rules = path.into(),
            ("--resource", name) => found.resource = Some(name.into_string().ok()?),
            ("--listen", address) => found.listen = address.into_string().ok()?,
            ("--admin-port", port) => found.admin_port = port.to_str()?.parse().ok()?,
            _ => return None,
        }
    }
    Some(found)
}

fn layer(rules: &Rules, resource: Option<String>) -> Result<RateLimitLayer, Box<dyn Error>> {
    let mut layer = match resource {
        Some(resource) => rules.layer(&resource)?,
        None => rules.layer_by(|head| head.uri.path().strip_prefix('/')),
    };
    // A real server would find these by signing the client in, and not take its word for them.
    for (value, header) in [("user", "x-user"), ("email", "x-email"), ("origin", "x-origin")] {
        layer =
            layer.value(value, move |head| Some(head.headers.get(header)?.to_str().ok()?.into()));
    }
    Ok(layer.fields(Fields::Both))
}

/// Shared limits go on without Redis, so a wrong address or password would otherwise not be seen.
#[cfg(feature = "redis")]
async fn report_redis_failures(rules: Rules) {
    let mut reported = None;
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        let latest =
            rules.redis().and_then(|redis| redis.last_error()).map(|error| error.to_string());
        if let Some(error) = latest.as_ref().filter(|_| latest != reported) {
            eprintln!("deciding without Redis: {error}");
        }
        reported = latest;
    }
}
