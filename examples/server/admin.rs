//! What an operator can see and do. It shows clients' keys, so it is served only on loopback.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::routing::get;
use tickgate::rules::{CheckError, Decision, RequestKey, Rules};
use tickgate::{Budget, TopKey};

const HELP: &str = "\
GET    /metrics           for Prometheus
GET    /refusals          the latest refusals, with those of limits in shadow mode
GET    /unknown-tiers     tiers that requests have named and no limit has
GET    /limits/NAME       the blocked and the heaviest keys of a limit
GET    /limits/NAME/KEY   one key's budget
DELETE /limits/NAME/KEY   resets and unblocks that key
";
const KEPT_REFUSALS: usize = 100;
const TOP_KEYS: usize = 20;
const SHOWN_KEY_CHARS: usize = 100;

type Reply = Result<String, (StatusCode, String)>;

/// The latest refusals, a line each.
#[derive(Clone, Default)]
pub struct Refusals(Arc<Mutex<VecDeque<String>>>);

impl Refusals {
    pub fn recorder(&self) -> impl Fn(&Decision<'_>) + use<> {
        let lines = Arc::clone(&self.0);
        move |decision| {
            // In a flood a line is dropped, so that no request waits for the lock.
            if decision.is_refused()
                && let (Err(denied), Ok(mut lines)) = (decision.answer(), lines.try_lock())
            {
                let mode = if decision.is_shadow() { " (shadow)" } else { "" };
                lines.truncate(KEPT_REFUSALS - 1);
                lines.push_front(format!("{}\t{denied}{mode}\n", shown(decision.key())));
            }
        }
    }

    fn text(&self) -> String {
        self.0.lock().map(|lines| lines.iter().cloned().collect()).unwrap_or_default()
    }
}

pub fn routes(rules: Rules, refusals: Refusals) -> Router {
    let help = async |State(rules): State<Rules>| {
        format!("{HELP}\nlimits: {}\n", rules.limits().join(" "))
    };
    let tiers = async |State(rules): State<Rules>| format!("{:?}\n", rules.unknown_tiers());
    Router::new()
        .route("/", get(help))
        .route("/refusals", get(async move || refusals.text()))
        .route("/unknown-tiers", get(tiers))
        .route("/limits/{name}", get(top))
        .route("/limits/{name}/{*key}", get(peek).delete(reset))
        .layer(axum::middleware::map_request(only_by_a_local_name))
        .with_state(rules)
}

/// A web page can point a name of its own at loopback, and so reach this port from a browser.
async fn only_by_a_local_name(request: Request) -> Result<Request, StatusCode> {
    let host = request.headers().get("host").and_then(|host| host.to_str().ok()?.split(':').next());
    if matches!(host, Some("127.0.0.1" | "localhost")) {
        Ok(request)
    } else {
        Err(StatusCode::FORBIDDEN)
    }
}

async fn top(State(rules): State<Rules>, Path(name): Path<String>) -> Reply {
    let keys = tokio::task::block_in_place(|| rules.limit(&name)?.top(TOP_KEYS)).map_err(reply)?;
    let line = |top: &TopKey<_>| {
        let blocked = if top.is_blocked() { "blocked, " } else { "" };
        format!(
            "{}\t{blocked}{}",
            top.key().map_or_else(|| top.to_string(), shown),
            standing(&top.budget())
        )
    };
    Ok(keys.iter().map(line).collect())
}

async fn peek(State(rules): State<Rules>, Path((name, key)): Path<(String, String)>) -> Reply {
    let budget = rules.limit(&name).map_err(reply)?.peek(typed(&key)).await.map_err(reply)?;
    Ok(standing(&budget))
}

async fn reset(rules: State<Rules>, Path((name, key)): Path<(String, String)>) -> Reply {
    rules.limit(&name).map_err(reply)?.reset(typed(&key)).await.map_err(reply)?;
    peek(rules, Path((name, key))).await
}

fn standing(budget: &Budget) -> String {
    format!(
        "{} of {} left, full in {:.0?}\n",
        budget.remaining(),
        budget.limit(),
        budget.reset_after()
    )
}

/// Keys are the clients' own text.
fn shown(key: &RequestKey<'_>) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    key.to_string().chars().take(SHOWN_KEY_CHARS).map(escape).collect()
}

/// A key as `shown` writes it.
fn typed(key: &str) -> RequestKey<'_> {
    match key.strip_prefix("(no key) ").and_then(|address| address.parse().ok()) {
        Some(address) => RequestKey::Missing(address),
        None if key == "(everyone)" => RequestKey::Everyone,
        None => key.into(),
    }
}

fn reply(error: CheckError) -> (StatusCode, String) {
    let status = match error {
        CheckError::UnknownLimit(_) => StatusCode::NOT_FOUND,
        CheckError::Invalid(_) => StatusCode::BAD_REQUEST,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, format!("{error}\n"))
}
