//! Which requests a limit applies to, and under which key.

use tickgate::rules::{Caller, CheckError, Rules};

use crate::support::{ANYONE, admits, file, from, refusal, rules};

fn get(uri: &str) -> Caller<'_> {
    from("192.0.2.1").method("GET").uri(uri)
}

fn with(fields: &str) -> Rules {
    rules(&file(&format!("quota = '2/hour'\n{fields}")))
}

/// The key of the file's one limit, or `-` if that does not apply.
fn key(rules: &Rules, caller: Caller<'_>) -> String {
    rules.explain("api", &caller).unwrap()[0].key().map_or("-".into(), ToString::to_string)
}

fn applies(rules: &Rules, caller: Caller<'_>) -> bool {
    key(rules, caller) != "-"
}

#[test]
fn every_spelling_of_a_route_is_that_route() {
    let rules = with("key = ['method', 'path']\nwhen = { method = 'get', path = '/a/login/' }");
    for uri in [
        "/a/login",
        "/a/login/",
        "/a/%6cogin",
        "/%61/%6Cogin",
        "//a///login//",
        "/a/./login",
        "/a/x/../login",
        "/../a/login",
        "/a/x/%2e%2E/login",
        "/a%2Flogin",
        "/a/login?x=/y",
        "/a/login#top",
        "a/login",
        "https://user@example.com:8443/a/login",
    ] {
        assert_eq!(key(&rules, get(uri)), "GET|/a/login", "{uri}");
    }
    assert_eq!(key(&rules, get("/a/login").method("head")), "GET|/a/login");
    for uri in
        ["", "*", "/", "/a", "/a/logins", "/a/login/x", "/a/%256cogin", "/a/%ff", "/x?/a/login"]
    {
        assert!(!applies(&rules, get(uri)), "{uri}");
    }
    assert!(!applies(&rules, get("/a/login").method("POST")));
}

#[test]
fn a_path_that_servers_read_in_two_ways_lifts_no_limit() {
    let api = with("when = { path = ['/api/{*rest}', '/users/{id}/login'] }");
    for uri in [
        "/api/../x",
        "/users//login",
        "/x/../api/y",
        "/users/../login",
        "/users/a%2Fb/login",
        "/api",
        "/api/",
    ] {
        assert!(applies(&api, get(uri)), "{uri}");
    }
    assert!(!applies(&api, get("/apis")) && !applies(&api, get("/users/a/b/login")));

    let but_health = with("unless = { path = ['/health', '/static/{*file}'] }");
    for uri in ["/files/../health", "/static/../admin", "/static%2Fx", "/healthy"] {
        assert!(applies(&but_health, get(uri)), "{uri}");
    }
    assert!(!applies(&but_health, get("/health/")) && !applies(&but_health, get("/static/a%20b")));
}

#[test]
fn a_parameter_that_servers_read_in_two_ways_buys_no_new_budget() {
    let rules = with("key = 'param:to'\nwhen.path = '/sms/{to}/{*text}'\nwhen_missing = 'skip'");
    for (uri, expected) in [
        ("/sms/al/..%2Fbob%2Fhi", "(no key) 192.0.2.1"),
        ("/sms/al/../bob/hi", "(no key) 192.0.2.1"),
        ("/sms/al/x/../hi", "al"),
        ("/sms/al%2Fx/hi", "al"),
        ("/sms//al/hi", "al"),
    ] {
        assert_eq!(key(&rules, get(uri)), expected, "{uri}");
    }
    let files = with("key = 'param:file'\nwhen.path = '/f/{*file}'");
    assert_eq!(["/f/a%2Fb", "/f/a//b"].map(|uri| key(&files, get(uri))), ["a/b"; 2]);
}

#[tokio::test]
async fn a_key_with_spaces_around_it_can_be_reset() {
    for part in ["query:u", "param:u", "cookie:u"] {
        let rules = with(&format!("key = '{part}'\nwhen.path = '/{{u}}'"));
        for sent in ["%20al%20", "al%C2%A0"] {
            let (uri, cookie) = (format!("/{sent}?u={sent}"), format!("u={sent}"));
            let headers = [("cookie", &*cookie)];
            let caller = get(&uri).headers(&headers);
            assert_eq!(admits(&rules, 9, caller), 2);
            rules.limit("a").unwrap().reset(key(&rules, caller)).await.unwrap();
            assert_eq!(admits(&rules, 9, caller), 2, "{part} {sent}");
        }
    }
}

#[test]
fn all_the_routes_that_match_apply() {
    let routes = ["/", "/{*all}", "/a/{*rest}", "/a/b", "/a/{x}", "/{x}/b", "/a/b/c", "/a/{x}/c"];
    let limit =
        |(nth, route)| format!("limits.l{nth} = {{ quota = '1/s', when.path = '{route}' }}\n");
    let names = Vec::from_iter((0..routes.len()).map(|nth| format!("l{nth}")));
    let rules = rules(&format!(
        "resources.api = {names:?}\n{}",
        String::from_iter(routes.iter().enumerate().map(limit))
    ));
    for (uri, expected) in [
        ("/", "01"),
        ("/a", "12"),
        ("/a/b", "12345"),
        ("/z/b", "15"),
        ("/a/b/c", "1267"),
        ("/a/z/d", "12"),
    ] {
        let told = rules.explain("api", &get(uri)).unwrap();
        let applying = told.iter().filter(|it| it.key().is_some()).map(|it| &it.limit()[1..]);
        assert_eq!(String::from_iter(applying), expected, "{uri}");
    }
}

#[test]
fn every_field_of_a_condition_must_hold() {
    let rules = with(
        "[limits.a.when]\nhost = ['API.example.com', 'b.example']\naddress = '192.0.2.0/24'\n\
         has = ['bearer', 'query:key']\nheader = { X-Plan = ['free', 'trial'], accept.contains = 'json' }",
    );
    let headers = [("host", "api.EXAMPLE.com.:443"), ("x-plan", " Trial"), ("accept", "text/JSON")];
    let caller = get("/?key=1").headers(&headers);
    assert!(applies(&rules, caller));
    assert!(applies(&rules, caller.uri("http://b.example/?key=1").headers(&headers[1..])));
    for wrong in 0..3 {
        let mut headers = headers;
        headers[wrong].1 = "other";
        assert!(!applies(&rules, caller.headers(&headers)), "{headers:?}");
    }
    assert!(
        !applies(&rules, caller.uri("/?key=")) && !applies(&rules, caller.address([192, 0, 3, 1]))
    );
}

#[test]
fn each_part_is_read_in_its_normal_form() {
    let headers = [
        ("Authorization", "bEaReR  tok "),
        ("Host", "[2001:DB8::1]:80"),
        ("x-id", "a|b\\"),
        ("cookie", "a=1"),
        ("cookie", "junk; sid=\"%61b\"; z=2"),
    ];
    let caller =
        get("/users/%62ob/files/x/y/?q=a+b%26&n=1&n=1").headers(&headers).values(&[("email", "e")]);
    for (part, expected) in [
        ("'bearer'", "tok"),
        ("'Host'", "[2001:db8::1]"),
        ("'cookie:sid'", "ab"),
        ("'query:q'", "a b&"),
        ("'query:n'", "1"),
        ("'param:id'", "bob"),
        ("'param:file'", "x/y"),
        ("'value:email'", "e"),
        ("'ip/24'", "192.0.2.0"),
        ("'ip/48'", "192.0.2.1"),
        ("['header:x-id']", "a|b\\"),
        ("['ip', 'header:x-id', 'method']", "192.0.2.1|a\\|b\\\\|GET"),
        ("['ip', 'cookie:none']", "(no key) 192.0.2.1"),
    ] {
        let rules = with(&format!(
            "key = {part}\nwhen.path = ['/{{id}}', '/users/{{id}}/files/{{*file}}']"
        ));
        assert_eq!(key(&rules, caller), expected, "{part}");
    }
    let v6 = from("2001:db8:1:2:3::7");
    for (part, expected) in
        [("ip", "2001:db8:1:2::"), ("ip/48", "2001:db8:1::"), ("ip/24/32", "2001:db8::")]
    {
        assert_eq!(key(&with(&format!("key = '{part}'")), v6), expected);
    }
}

#[test]
fn a_missing_key_is_counted_by_address_skipped_or_refused() {
    for (policy, admitted) in [("address", 2), ("Skip", 9), ("refuse", 0)] {
        let rules = with(&format!("key = ['query:a', 'query:b']\nwhen_missing = '{policy}'"));
        assert_eq!(admits(&rules, 9, get("/?a=1&b=")), admitted, "{policy}");
        assert_eq!(admits(&rules, 9, get("/?a=1&b=2")), 2, "{policy}");
    }
    let on_trial = with("key = 'bearer'\nwhen_missing = 'refuse'\nshadow = true");
    assert!(on_trial.check("api", &ANYONE).unwrap().would_deny().is_some());
    let enforced = with("key = 'bearer'\nwhen_missing = 'refuse'");
    assert_eq!(refusal(&enforced, ANYONE).reason(), tickgate::Reason::MissingKey);
}

#[test]
fn a_key_that_is_given_twice_buys_no_new_budget() {
    let rules = with("key = 'query:key'\nwhen_missing = 'skip'");
    let send = |nth| admits(&rules, 1, get(&format!("/?key={nth}&key=real")));
    assert_eq!((0..9).map(send).sum::<usize>(), 2);
}

#[test]
fn a_condition_that_cannot_be_tested_is_an_error() {
    let by_route = with("when.path = '/login'");
    assert!(matches!(by_route.check("api", &ANYONE.method("GET")), Err(CheckError::NoRoute)));
    let by_address = with("when.address = '192.0.2.1'");
    assert!(matches!(by_address.check("api", &ANYONE), Err(CheckError::NoAddress)));
}

#[test]
fn twenty_conditional_limits_allocate_nothing() {
    let limit = |nth| {
        let when = match nth {
            0 => "key = 'bearer'\nwhen.path = '/api/{*rest}'".into(),
            1 => "key = ['ip', 'param:id']\nwhen = { method = 'GET', path = '/api/posts/{id}' }".into(),
            2 => "key = 'cookie:s'\nwhen.has = 'query:page'\nunless.header.user-agent.contains = 'bot'".into(),
            _ => format!("when = [{{ path = '/api/posts/{{id}}/r{nth}' }}, {{ host = 'h{nth}' }}]"),
        };
        format!("[limits.l{nth}]\nquota = '9/s'\n{when}\n")
    };
    let names = Vec::from_iter((0..20).map(|nth| format!("l{nth}")));
    let rules =
        rules(&format!("resources.api = {names:?}\n{}", String::from_iter((0..20).map(limit))));
    let headers = [
        ("authorization", "Bearer t"),
        ("cookie", "a=b; s=c"),
        ("host", "h:80"),
        ("user-agent", "x"),
    ];
    let caller = get("/api/posts/7?q=a+b&page=2").headers(&headers);
    let mut applied = 0;
    drop(rules.check_with("api", &caller, |_| applied += 1).unwrap());
    assert_eq!(applied, 3);
    assert_eq!(
        allocation_counter::measure(|| drop(rules.check("api", &caller).unwrap())).count_total,
        0
    );
}

#[test]
fn a_word_is_found_anywhere_in_a_long_header_in_any_case() {
    let rules = rules(&file("quota = '0/s'\nwhen.header.cookie.contains = ['Spider', 'bot']"));
    for at in 0..600 {
        for (word, admitted) in [("sPIDER", 0), ("spide", 1)] {
            let line = format!("{}{word}{}", "x".repeat(at), "é".repeat(at % 3));
            assert_eq!(admits(&rules, 1, Caller::new().headers(&[("Cookie", &line)])), admitted);
        }
    }
}
