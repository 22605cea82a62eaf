//! Layers that follow a rules file.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tickgate::ManualClock;
use tickgate::request::Fields;
use tickgate::rules::Rules;
use tokio::task::JoinSet;

use super::{from_rules, gateway, query, serve};
use crate::support::header;

fn file(limit: &str, resources: &str) -> String {
    format!("trusted_proxies = ['127.0.0.1']\n[limits.a]\n{limit}\n[resources]\n{resources}")
}

fn rules(text: &str) -> Rules {
    Rules::builder().clock(ManualClock::new()).parse(text).unwrap()
}

#[tokio::test]
async fn resources_that_list_one_limit_share_it_through_a_reload() {
    let with = |quota| file(&format!("quota = '{quota}'\nkey = 'ip'"), "x = ['a']\ny = ['a']");
    let rules = rules(&with("3/hour"));
    let x = serve(from_rules(&rules, "x").unwrap()).await;
    let server = serve(from_rules(&rules, "y").unwrap()).await;

    assert_eq!(x.admits(2, "/", &[]).await, 2);
    assert_eq!(server.admits(9, "/", &[]).await, 1);
    rules.reload(&with("5/hour")).unwrap();
    assert_eq!(server.admits(9, "/", &[]).await, 2);
    assert_eq!(server.admits(9, "/", &[("x-forwarded-for", "192.0.2.1")]).await, 5);
}

#[test]
fn a_resource_stays_for_as_long_as_a_layer_uses_it() {
    let rules = rules(&file("quota = '1/s'", "api = ['a']"));
    assert_eq!(from_rules(&rules, "apu").unwrap_err().to_string(), "unknown resource `apu`");

    let layer = from_rules(&rules, "api").unwrap().cost(|_| 2);
    let renamed = file("quota = '1/s'", "other = ['a']");
    let error = rules.reload(&renamed).unwrap_err().to_string();
    assert!(error.starts_with("line 4: resources: the resource `api` is missing"), "{error}");
    drop(layer);
    rules.reload(&renamed).unwrap();
}

#[tokio::test]
async fn a_gateway_follows_resources_as_they_come_and_go() {
    let rules = rules(&file("quota = '9/s'", "old = ['a']"));
    let server = serve(gateway(&rules)).await;
    let statuses = async || [server.status("/old", &[]).await, server.status("/new", &[]).await];
    assert_eq!(statuses().await, [200, 404]);
    rules.reload(&file("quota = '9/s'", "new = []")).unwrap();
    assert_eq!(statuses().await, [404, 200]);
}

#[tokio::test(flavor = "multi_thread")]
async fn reloads_under_load_admit_exactly_the_quota() {
    let with = |limit| file(&format!("key = 'ip'\n{limit}"), "api = ['a']");
    let files = [
        with("quota = '300/hour'"),
        with("quota = '300/day'\nalgorithm = 'fixed_window'"),
        with("quota = '300/s'\noverrides = { '127.0.0.1' = '300/min' }\nmax_keys = 5"),
    ];
    let rules = rules(&files[0]);
    let server = serve(from_rules(&rules, "api").unwrap()).await;
    let is_done = Arc::new(AtomicBool::new(false));
    let stop = Arc::clone(&is_done);
    let reloader = std::thread::spawn(move || {
        let files = files.iter().cycle().take_while(|_| !stop.load(SeqCst));
        files.for_each(|file| rules.reload(file).unwrap());
    });
    let clients: JoinSet<_> = (0..8).map(|_| server.admits(75, "/", &[])).collect();
    let admitted: usize = clients.join_all().await.into_iter().sum();
    is_done.store(true, SeqCst);
    reloader.join().unwrap();
    assert_eq!(admitted, 300);
}

#[tokio::test]
async fn conditions_and_keys_read_the_request_as_it_was_sent() {
    let limit = "quota = '2/hour'\nkey = ['value:who', 'cookie:id']\nwhen_missing = 'skip'\n\
        when = { method = 'GET', path = '/login', host = 'test' }";
    let limits = from_rules(&rules(&file(limit, "api = ['a']")), "api").unwrap();
    let server = serve(limits.value("who", |head| Some(query(head)?.to_lowercase().into()))).await;
    for (uri, admitted) in
        [("/login?a", 2), ("//%6cogin/?A", 0), ("/login?b", 2), ("/login", 3), ("/?a", 3)]
    {
        assert_eq!(server.admits(3, uri, &[("cookie", "x=1; id=7")]).await, admitted, "{uri}");
    }
}

#[tokio::test]
async fn only_the_limits_that_list_a_status_are_refunded() {
    let limits = "quota = '2/hour'\nrefund_on = ['2xx', 304]\n[limits.b]\nquota = '8/hour'";
    let rules = rules(&file(limits, "api = ['a', 'b']\nother = ['b']"));
    let server = serve(from_rules(&rules, "api").unwrap()).await;
    for status in [200, 204, 304, 401, 200, 303] {
        assert_eq!(server.status(&format!("/status/{status}"), &[]).await, status);
    }
    assert_eq!(server.status("/", &[]).await, 429);
    assert_eq!(serve(from_rules(&rules, "other").unwrap()).await.admits(9, "/", &[]).await, 2);
}

#[tokio::test]
async fn a_refusal_that_no_budget_gave_has_no_fields() {
    let text = "resources.api = ['a']\n[limits.a]\nquota = '1/s'\nkey = 'header:u'\n\
                when_missing = 'refuse'\nmax_wait = '1h'\nmax_queue = 1";
    let rules = Rules::builder().clock(ManualClock::new()).parse(text).unwrap();
    let server = serve(from_rules(&rules, "api").unwrap().fields(Fields::Ietf)).await;
    let alice = &[("u", "alice")];
    assert!(header(&server.get("/", alice).await, "ratelimit").is_some());
    let queue_full = tokio::select! {
        response = server.get("/", alice) => response,
        response = server.get("/", alice) => response,
    };
    for (response, status) in [(queue_full, 429), (server.get("/", &[]).await, 400)] {
        assert_eq!((response.status().as_u16(), header(&response, "ratelimit")), (status, None));
    }
}
