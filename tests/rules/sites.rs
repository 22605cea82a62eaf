//! The files in examples/sites, each asked as its site would be.

use std::time::Duration;

use tickgate::rules::{Caller, CheckError, Rules};
use tickgate::{ManualClock, Reason};
use tokio::task::JoinSet;

use crate::support::{admits, from, on_clock, refusal};

const ALICE: &[(&str, &str)] = &[("user", "alice")];

/// The site's file, with its resource under the name that `admits` asks for.
fn text(name: &str) -> String {
    let path = format!("{}/examples/sites/{name}.toml", env!("CARGO_MANIFEST_DIR"));
    std::fs::read_to_string(path).unwrap().replace("\nsite = ", "\napi = ")
}

fn site(name: &str) -> (Rules, ManualClock) {
    let (rules, clock) = on_clock(&text(name));
    assert_eq!(rules.resources(), ["api"]);
    (rules, clock)
}

fn request<'a>(method: &'a str, uri: &'a str) -> Caller<'a> {
    from("192.0.2.77").method(method).uri(uri)
}

#[test]
fn a_social_site_limits_users_tokens_and_strangers() {
    let (rules, clock) = site("social");
    let timeline = request("GET", "/api/timeline");
    let with_token = |token: &str| {
        admits(&rules, 300, timeline.values(ALICE).headers(&[("authorization", token)]))
    };
    assert_eq!(["Bearer a", "bearer  a", "BEARER b"].map(with_token), [250, 0, 250]);
    assert_eq!(admits(&rules, 900, timeline.values(ALICE)), 700);
    assert_eq!(admits(&rules, 900, timeline), 200);
    assert_eq!(admits(&rules, 900, timeline.uri("/about")), 900);

    clock.advance(Duration::from_secs(300));
    assert_eq!(admits(&rules, 200, timeline.values(ALICE).uri("/api/a?page=2")), 200);
    assert_eq!(admits(&rules, 200, timeline.values(ALICE).uri("/api/b?x=1&%63ursor=z")), 100);
    assert_eq!(admits(&rules, 200, timeline.values(ALICE).uri("/api/b?pages=3")), 200);
}

#[test]
fn a_social_site_limits_deletions_and_password_resets() {
    let (rules, _) = site("social");
    let by_alice = |method, uri| admits(&rules, 20, request(method, uri).values(ALICE));
    assert_eq!(by_alice("DELETE", "/api/posts/1"), 20);
    assert_eq!(by_alice("POST", "/api/posts/2/unshare"), 10);
    assert_eq!(
        [by_alice("POST", "/api/posts/2"), by_alice("DELETE", "/api/posts/2/unshare")],
        [20, 20]
    );

    let reset = request("POST", "/password");
    assert_eq!(admits(&rules, 30, reset), 20);
    let for_alice =
        |last: u8| admits(&rules, 9, reset.address([192, 0, 2, last]).values(&[("email", "a@b")]));
    assert_eq!([for_alice(1), for_alice(2)], [5, 0]);
    assert_eq!(admits(&rules, 30, reset.address([198, 51, 100, 9])), 30);
    assert_eq!(admits(&rules, 1, request("GET", "/").address([203, 0, 113, 9])), 0);
}

#[test]
fn a_library_spares_members_and_gives_crawlers_one_budget() {
    let (rules, _) = site("library");
    let page = request("GET", "/books/1");
    assert_eq!(admits(&rules, 50, page.uri("/search.json?q=a")), 5);
    assert_eq!(admits(&rules, 50, page), 5);
    assert_eq!(admits(&rules, 50, page.headers(&[("cookie", "theme=dark; session=abc")])), 50);
    assert_eq!(admits(&rules, 50, page.headers(&[("cookie", "not_session=abc; session=")])), 0);
    assert_eq!(admits(&rules, 50, page.address([192, 0, 2, 15])), 50);

    let agents = ["GoogleBOT/2.1", "a Spider", "crawler"].into_iter().zip(1..);
    let crawled = agents.map(|(agent, last)| {
        admits(&rules, 6, page.address([203, 0, 113, last]).headers(&[("User-Agent", agent)]))
    });
    assert_eq!(Vec::from_iter(crawled), [6, 6, 3]);
}

#[test]
fn a_gateway_limits_pairs_clients_and_networks() {
    let (rules, _) = site("gateway");
    let send = |count, tenant, uri, client: &str| {
        let headers = [("x-tenant", tenant), ("cf-connecting-ip", client)];
        admits(&rules, count, request("GET", uri).address([10, 0, 0, 1]).headers(&headers))
    };
    let from_many = |tenant, uri, net| {
        (0..120).map(|n| send(1, tenant, uri, &format!("203.0.{net}.{n}"))).sum()
    };
    let pairs: [usize; 4] = [
        from_many("a", "/x", 1),
        from_many("a", "/x/", 2),
        from_many("a", "/y", 3),
        from_many("acme", "/reports", 4),
    ];
    assert_eq!(pairs, [100, 0, 100, 10]);

    assert_eq!(
        (0..30).map(|n| send(1, "b", "/", &format!("2001:db8:1:1::{n}"))).sum::<usize>(),
        20
    );
    assert_eq!(
        (0..99).map(|n| send(1, "c", "/", &format!("2001:db8:2:{n}::1"))).sum::<usize>(),
        80
    );
    assert_eq!([send(99, "d", "/", "192.0.2.1"), send(99, "e", "/", "192.0.2.2")], [60, 60]);
    assert_eq!(send(99, "f", "/", "192.0.2.200"), 40);

    let claims = (0..30).map(|n| format!("198.51.100.{n}"));
    let untrusted = |claim: String| {
        admits(
            &rules,
            1,
            request("GET", "/")
                .address([203, 0, 9, 9])
                .headers(&[("x-tenant", "g"), ("cf-connecting-ip", &claim)]),
        )
    };
    assert_eq!(claims.map(untrusted).sum::<usize>(), 20);
    assert_eq!(refusal(&rules, request("GET", "/")).name(), Some("tenant_path"));
}

#[test]
fn a_registry_has_an_override_that_ends() {
    let (rules, clock) = site("registry");
    let publish = |user, uri| admits(&rules, 150, request("PUT", uri).values(&[("user", user)]));
    assert_eq!(
        [publish("alice", "/packages/a"), publish("big-migration", "/packages/b")],
        [5, 100]
    );
    clock.advance(Duration::from_secs(600));
    assert_eq!([publish("alice", "/packages/a"), publish("big-migration", "/packages/b")], [1, 10]);

    let first_of_march_2030 = Duration::from_secs(1_898_553_600);
    for (now, burst) in
        [(first_of_march_2030 - Duration::from_secs(1), 100), (first_of_march_2030, 5)]
    {
        let clock = ManualClock::at(std::time::UNIX_EPOCH + now);
        let rules = Rules::builder().clock(clock).parse(&text("registry")).unwrap();
        let caller = request("PUT", "/packages/b").values(&[("user", "big-migration")]);
        assert_eq!(admits(&rules, 150, caller), burst);
    }
}

#[test]
fn a_chat_server_has_rates_below_one_a_second() {
    let (rules, clock) = site("chat");
    assert_eq!(admits(&rules, 20, request("PUT", "/rooms/1/send/text/9").values(ALICE)), 10);
    let register = request("POST", "/register");
    let each_second = |_| {
        clock.advance(Duration::from_secs(1));
        admits(&rules, 5, register)
    };
    assert_eq!((0..=100).map(each_second).sum::<usize>(), 3 + 17);
}

#[tokio::test]
async fn a_chat_server_has_a_bounded_queue_for_its_permits() {
    let (rules, _) = site("chat");
    let caller = request("GET", "/federation/state").values(&[("origin", "example.org")]);
    for _ in 0..2 {
        let in_flight = [(); 3].map(|()| rules.check("api", &caller).unwrap());
        let acquire = |rules: Rules| async move { rules.acquire("api", &caller).await.map(drop) };
        let mut waiting: JoinSet<_> = (0..60).map(|_| acquire(rules.clone())).collect();
        for _ in 0..10 {
            let Err(CheckError::Denied(denied)) = waiting.join_next().await.unwrap().unwrap()
            else {
                panic!()
            };
            assert_eq!((denied.name(), denied.reason()), (Some("federation"), Reason::QueueFull));
        }
        assert!(rules.acquire("api", &caller.values(&[("origin", "other.org")])).await.is_ok());
        drop(in_flight);
        assert_eq!(waiting.join_all().await.iter().filter(|passed| passed.is_ok()).count(), 50);
    }
}
