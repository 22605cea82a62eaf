//! Who counts as the client.

use std::net::IpAddr;

use tickgate::KeyedLimiter;
use tickgate::request::Addressing;

use super::{Limit, Middleware, serve};
use crate::support::{Headers, Server, keyed, quota};

const XFF: &str = "x-forwarded-for";

fn behind_proxies() -> Addressing {
    Addressing::default().trust(["127.0.0.1", " 10.0.0.0/8"]).unwrap()
}

async fn by_address(addressing: Addressing) -> (Server, KeyedLimiter<IpAddr>) {
    let clients = keyed(quota("1/hour"));
    let layer = Middleware::with_addressing([Limit::by_address(clients.clone())], addressing);
    (serve(layer).await, clients)
}

async fn assert_client(addressing: Addressing, headers: Headers<'_>, client: &str) {
    let (server, clients) = by_address(addressing).await;
    assert_eq!(server.status("/", headers).await, 200);
    let remaining = clients.peek(client.parse::<IpAddr>().unwrap()).remaining();
    assert_eq!(remaining, 0, "{headers:?} should be charged to {client}");
}

#[tokio::test]
async fn x_forwarded_for_is_read_from_the_right() {
    for (value, client) in [
        ("192.0.2.1, 192.0.2.2, 10.0.0.1", "192.0.2.2"),
        ("10.0.0.2, 10.0.0.1", "10.0.0.2"),
        ("192.0.2.1, junk, 10.0.0.1", "10.0.0.1"),
        ("junk", "127.0.0.1"),
        ("", "127.0.0.1"),
        ("192.0.2.1:4711", "192.0.2.1"),
        ("192.0.2.1,,\t10.0.0.1 ,", "192.0.2.1"),
        ("192.0.2.1, ::ffff:10.0.0.1", "192.0.2.1"),
        ("[2001:DB8::7]:4711", "2001:db8::"),
        ("[2001:db8::7]", "2001:db8::"),
        ("\"naïve, 192.0.2.1", "192.0.2.1"),
    ] {
        assert_client(behind_proxies(), &[(XFF, value)], client).await;
    }
    assert_client(behind_proxies(), &[(XFF, "192.0.2.1"), (XFF, "10.0.0.1")], "192.0.2.1").await;
    assert_client(behind_proxies(), &[(XFF, "192.0.2.1"), (XFF, "192.0.2.2")], "192.0.2.2").await;
}

#[tokio::test]
async fn forwarded_is_read_from_the_right_with_its_quotes() {
    for (value, client) in [
        ("for=192.0.2.1, For=192.0.2.2;proto=https, by=_a; for=10.0.0.1", "192.0.2.2"),
        (r#"for="[2001:db8::7]:4711""#, "2001:db8::"),
        (r#"for="192.0.2.1:_hidden""#, "192.0.2.1"),
        ("for=192.0.2.1, for=unknown, for=10.0.0.1", "10.0.0.1"),
        ("for=192.0.2.1, proto=https", "127.0.0.1"),
        ("for=192.0.2.1;for=192.0.2.2", "127.0.0.1"),
        (r#"for="open, for=192.0.2.1"#, "192.0.2.1"),
        (r#"for=192.0.2.1;host="a,for=192.0.2.9""#, "192.0.2.1"),
        (r#"for=192.0.2.1;host="a\";for=192.0.2.9;b=\\""#, "192.0.2.1"),
    ] {
        assert_client(behind_proxies().use_forwarded(), &[("forwarded", value)], client).await;
    }
}

#[tokio::test]
async fn only_the_configured_header_counts() {
    let both = [(XFF, "192.0.2.1"), ("forwarded", "for=192.0.2.2"), ("x-real-ip", "192.0.2.3")];
    assert_client(behind_proxies(), &both, "192.0.2.1").await;
    assert_client(behind_proxies(), &both[1..], "127.0.0.1").await;
    assert_client(behind_proxies().use_forwarded(), &both, "192.0.2.2").await;
    assert_client(behind_proxies().use_forwarded(), &both[..1], "127.0.0.1").await;
    assert_client(behind_proxies().header("X-Real-IP").unwrap(), &both, "192.0.2.3").await;
    assert_client(Addressing::default().header("X-Real-IP").unwrap(), &both, "127.0.0.1").await;
}

async fn clients_among(addressing: Addressing, values: impl Iterator<Item = String>) -> usize {
    let (server, _) = by_address(addressing).await;
    let mut clients = 0;
    for value in values {
        clients += server.admits(1, "/", &[(XFF, &value)]).await;
    }
    clients
}

#[tokio::test]
async fn an_untrusted_peer_is_one_client_whatever_it_claims() {
    let claims = || (0..100).map(|nth| format!("192.0.2.{nth}"));
    let others = Addressing::default().trust(["10.0.0.0/8", "127.0.0.2"]).unwrap();
    assert_eq!(clients_among(Addressing::default(), claims()).await, 1);
    assert_eq!(clients_among(others, claims()).await, 1);
    assert_eq!(clients_among(behind_proxies(), claims()).await, 100);
}

#[tokio::test]
async fn ipv6_is_grouped_by_prefix() {
    let hosts = || (0..100).map(|nth| format!("2001:db8:0:1:{nth:x}::1"));
    let subnets = || (0..100).map(|nth| format!("2001:db8:0:{nth:x}::1"));
    let prefix = |bits| behind_proxies().ipv6_prefix(bits).unwrap();
    assert_eq!(clients_among(behind_proxies(), hosts()).await, 1);
    assert_eq!(clients_among(behind_proxies(), subnets()).await, 100);
    assert_eq!(clients_among(prefix(56), subnets()).await, 1);
    assert_eq!(clients_among(prefix(128), hosts()).await, 100);
}

#[tokio::test]
async fn mapped_addresses_are_their_ipv4_forms() {
    let forms = ["::ffff:192.0.2.1", "::ffff:198.51.100.7", "192.0.2.1", "198.51.100.7"];
    assert_eq!(clients_among(behind_proxies(), forms[..2].iter().map(|&f| f.into())).await, 2);
    assert_eq!(clients_among(behind_proxies(), forms.into_iter().map(Into::into)).await, 2);

    let mapped_proxies = Addressing::default().trust(["::ffff:127.0.0.0/104"]).unwrap();
    assert_client(mapped_proxies, &[(XFF, "192.0.2.1")], "192.0.2.1").await;
}

#[tokio::test]
async fn networks_may_overlap_or_have_host_bits() {
    let hops = [(XFF, "192.0.2.1, 11.0.0.0, 10.255.255.255, 10.0.0.0")];
    let trusting = |networks: &[&str]| Addressing::default().trust(networks).unwrap();
    let nested = trusting(&["10.1.2.3/8", "127.0.0.1", "10.2.0.0/16", "fd00::/8"]);
    assert_client(nested, &hops, "11.0.0.0").await;
    assert_client(trusting(&["0.0.0.0/0"]), &hops, "192.0.2.1").await;
    assert_client(trusting(&["::/0", "0.0.0.0/0"]), &hops, "192.0.2.1").await;
}

#[test]
fn bad_settings_are_named() {
    let error = Addressing::default().trust(["10.0.0.0/33"]).unwrap_err();
    assert!(error.to_string().contains("`10.0.0.0/33`"), "{error}");
    assert!(Addressing::default().ipv6_prefix(0).is_err());
    assert!(Addressing::default().ipv6_prefix(129).is_err());
}

#[tokio::test]
async fn clients_behind_nat64_are_their_ipv4_forms() {
    let forms = ["64:ff9b::192.0.2.1", "64:ff9b::198.51.100.7", "192.0.2.1", "198.51.100.7"];
    assert_eq!(clients_among(behind_proxies(), forms[..2].iter().map(|&f| f.into())).await, 2);
    assert_eq!(clients_among(behind_proxies(), forms.into_iter().map(Into::into)).await, 2);
    // It is not the proxy that has the same IPv4 address.
    assert_client(behind_proxies(), &[(XFF, "192.0.2.1, 64:ff9b::10.0.0.1")], "10.0.0.1").await;
}

#[tokio::test]
async fn a_handler_is_told_the_client_and_the_answer_if_it_asks() {
    let limit = Limit::by_address(keyed(quota("5/hour")));
    let plain = Middleware::with_addressing([limit], behind_proxies());
    for (limits, told) in [(plain.clone(), ""), (plain.extensions(), "2001:db8::7 3 left")] {
        assert_eq!(serve(limits).await.get("/told", &[(XFF, "2001:db8::7")]).await.body(), told);
    }
}
