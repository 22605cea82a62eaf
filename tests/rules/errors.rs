//! A bad file is named, with its line, and changes nothing.

use tickgate::rules::Rules;

use crate::support::{ANYONE, admits, file, remaining, rules, scratch_file};

fn error(text: &str) -> String {
    let rules = rules(&file("quota = '5/hour'"));
    assert_eq!(admits(&rules, 2, ANYONE), 2);
    let error = rules.reload(text).expect_err(text).to_string();
    assert_eq!((rules.resources(), remaining(&rules, ANYONE)), (vec!["api".into()], 3));
    error
}

#[track_caller]
fn assert_error(text: &str, start: &str) {
    let error = error(text);
    assert!(error.starts_with(start), "{error}");
}

#[test]
fn a_bad_field_is_named_with_its_line() {
    for (fields, start) in [
        ("qouta = '1/s'", "qouta: unknown field; did you mean `quota`?"),
        ("zzz = 1", "zzz: unknown field; expected one of `quota`"),
        ("Key = 'ip'", "Key: unknown field"),
        ("key = 'cokie:id'", "key: expected one of `ip`, `header:NAME`"),
        ("key = 'header:x y'", "key: expected the name of a header"),
        ("key = 'header:'", "key: expected one of `ip`"),
        ("key = []", "key: expected at least one item"),
        ("key = 'ip/129'", "key: expected `ip/24` for IPv4"),
        (
            "key = 'param:id'\nwhen.path = '/{x}'",
            "key: `param:id` is a key for a limit whose `when`",
        ),
        ("when = '/login'", "when: expected a table such as"),
        ("when = {}", "when: expected a condition"),
        ("when.paths = '/a'", "when.paths: unknown field; did you mean `path`?"),
        ("when.path = 'login'", "when.path: expected a path that starts with `/`"),
        ("when.path = '/api/*'", "when.path: expected each segment to be plain text"),
        ("when.path = '/users/:id'", "when.path: expected each segment"),
        ("when.path = '/{id}.json'", "when.path: expected each segment"),
        ("when.path = '/{*a}/b'", "when.path: expected `{*name}` only at the end"),
        ("when.path = '/a?b=1'", "when.path: expected a path with no query"),
        ("when.method = 'PSOT'", "when.method: unknown method `PSOT`; did you mean `POST`?"),
        ("when.method = 'GET, POST'", "when.method: expected \"POST\" or a list"),
        ("unless.method = 'HEAD'", "unless.method: `HEAD` counts as `GET`"),
        ("when.host = '*.example.com'", "when.host: expected a host"),
        ("when.header = 'x-a'", "when.header: expected a table such as"),
        ("when.header.x-a = ''", "when.header.x-a: expected some text"),
        ("when_missing = 'skip'\nkey = 'ip'", "when_missing: applies only with a `key` that a"),
        ("refund_on = 'success'", "refund_on: expected a status such as 304"),
        ("refund_on = '9xx'", "refund_on: expected a status"),
        ("striped = true\nkey = 'ip'", "striped: applies only with `quota` and no `key`"),
        ("max_queue = 5", "max_queue: applies only with `max_wait`"),
        ("overrides.a = '1/s'\nkey = ['ip', 'path']", "overrides: expected a key of 2 parts"),
        (
            "overrides.a = { quota = '1/s', until = 'May' }\nkey = 'host'",
            "overrides.until: expected a date",
        ),
        ("algorithm = 'leaky'", "algorithm: expected one of `gcra`"),
        ("concurrency = 1", "concurrency: a limit has `quota` or `concurrency`"),
        ("shadow = 'true'", "shadow: expected `true` or `false`, without quotes, found a string"),
        ("max_wait = 500", "max_wait: expected a time"),
        ("max_wait = '500'", "max_wait: expected a time"),
        ("max_wait = '5M'", "max_wait: expected a time"),
        ("max_wait = 's'", "max_wait: expected a time"),
        ("max_wait = '1s burst 2'", "max_wait: expected a time"),
        ("max_keys = 5", "max_keys: applies only with `key`"),
        ("max_keys = 0\nkey = 'ip'", "max_keys: expected at least 1"),
        ("max_keys = -1\nkey = 'ip'", "max_keys: expected a number from 0"),
        ("at_once = 2", "at_once: applies only with `algorithm = \"leaky_bucket\"`"),
        ("leased = true", "leased: applies only with `shared = true`"),
        ("tiers.pro = '1,000/s'\nkey = 'ip'", "tiers.pro: expected the count"),
        (
            "overrides.'10.0.0/8' = '1/s'\nkey = 'ip'",
            "overrides: expected the key to be an address",
        ),
        ("overrides = { 10.0.0.1 = '1/s' }\nkey = 'ip'", "overrides: a key that has a dot"),
        ("overrides = { '::2' = '1/s', '::3' = '2/s' }\nkey = 'ip'", "overrides: an earlier"),
    ] {
        assert_error(
            &file(&format!("quota = '9/s'\n{fields}")),
            &format!("line 3: limits.a.{start}"),
        );
    }
}

#[test]
fn a_bad_amount_is_named_with_its_line() {
    for (fields, start) in [
        ("quota = 100", "quota: expected a quota such as \"100/s\", in quotes, found an integer"),
        ("quota = '100'", "quota: expected a count and a period"),
        ("quota = '1.5/s'\nalgorithm = 'token_bucket'\nstepped = true", "quota: expected a whole"),
        ("quota = '9/s burst 2'\nalgorithm = 'sliding_log'", "quota: a window admits its whole"),
        ("quota = '9/s'\nalgorithm = 'warm_up'", "quota: this algorithm needs its period"),
        ("quota = '99000000/s'\nalgorithm = 'warm_up'\nwarm_up = '1s'", "quota: expected"),
        ("concurrency = 5000000000", "concurrency: expected a number from 0 to 2^32 - 1"),
        ("concurrency = { min = 2 }", "concurrency: expected both bounds"),
        ("concurrency = { min = 9, max = 2 }", "concurrency: expected"),
        ("concurrency = { min = 1, max = 9 }\nkey = 'ip'", "concurrency: an adaptive limit is for"),
        ("concurrency = '5'", "concurrency: expected a whole number, without quotes"),
    ] {
        assert_error(&file(fields), &format!("line 2: limits.a.{start}"));
    }
    assert_error(&file("key = 'ip'"), "line 1: limits.a: expected `quota` or `concurrency`");
}

#[test]
fn a_bad_resource_or_setting_is_named_with_its_line() {
    let good = file("quota = '9/s'");
    for (more, start) in [
        ("b = ['a',\n 'per_usr']", "line 6: resources.b: unknown limit `per_usr`"),
        ("b = ['a', 'a']", "line 5: resources.b: the limit `a` is listed twice"),
        ("b = 'a'", "line 5: resources.b: expected a list of limits"),
        ("api = []", "line 5: duplicate key"),
        ("b = [", "line 5: "),
        ("ipv6_prefix = 56", "line 5: resources.ipv6_prefix: this setting belongs above"),
        ("[limit.b]", "line 5: limit: unknown field"),
        ("[limits.\"b\\nc\"]\nquota = '1/s'", "line 5: limits.b\\nc: expected a name of 1 to 64"),
    ] {
        assert_error(&format!("{good}{more}"), start);
    }
    for (setting, start) in [
        ("trusted_proxies = ['10.0.0/8']", "trusted_proxies: expected an address or a network"),
        ("forwarded_header = 'X Real IP'", "forwarded_header: expected the name of a header"),
        (
            "forwarded_header = 'X-Forwarded-Fro'",
            "forwarded_header: found `X-Forwarded-Fro`; did you",
        ),
        ("exempt = ['office']", "exempt: expected an address or a network"),
        ("forwarded_header = 'Forwarded'", "forwarded_header: applies only with `trusted_proxies`"),
        ("ipv6_prefix = 129", "ipv6_prefix: expected an IPv6 prefix of 1 to 128"),
    ] {
        assert_error(&format!("{setting}\n{good}"), &format!("line 1: {start}"));
    }
}

#[test]
fn a_character_pasted_from_a_document_is_named() {
    for (fields, character) in [("quota\u{a0}= '1/s'", "U+00A0"), ("quota = “1/s”", "U+201C")] {
        let error = error(&file(fields));
        assert!(error.starts_with("line 2: ") && error.contains(character), "{error}");
    }
}

#[test]
fn an_empty_file_lifts_no_limit() {
    for text in ["", "\n# nothing\n", "[limits.a]\nquota = '1/s'\n[resources]"] {
        assert_error(text, "expected a `[resources]` table");
    }
}

#[test]
fn stated_sizes_are_enforced() {
    let limits = |count| (0..count).map(|nth| format!("limits.l{nth}.quota = '1/s'\n"));
    let listing = |count| {
        let names: Vec<_> = (0..count).map(|nth| format!("l{nth}")).collect();
        format!("resources.api = {names:?}\n{}", limits(count).collect::<String>())
    };
    assert_eq!(admits(&rules(&listing(64)), 2, ANYONE), 1);
    assert_error(&listing(65), "line 1: resources.api: a resource has at most 64 limits");
    assert_error(&listing(1_025), "line 1026: limits.l1024: a file has at most 1024 limits");

    let tiers: String = (0..65).map(|nth| format!("tiers.t{nth} = '1/s'\n")).collect();
    assert!(error(&file(&format!("quota = '1/s'\nkey = 'ip'\n{tiers}"))).contains("64 tiers"));
    let fields = format!("quota = '1/s'\nkey = 'ip'\n{}", tiers.split_once('\n').unwrap().1);
    let many: String = (0..17).map(|nth| format!("[limits.l{nth}]\n{fields}")).collect();
    assert!(error(&many).ends_with("limits.l16: a file has at most 1024 tiers"));

    let good = file("quota = '9/s'");
    let padded = |len: usize| format!("{good}{}", "#".repeat(len - good.len()));
    rules(&padded(1 << 20));
    assert_error(&padded((32 << 20) + 1), "expected rules of at most 33554432 bytes");
    for deep in [format!("a = {}", "[".repeat(500_000)), format!("{}a = 1", "a.".repeat(500_000))] {
        assert!(error(&deep).len() < 200);
    }
}

#[test]
fn errors_repeat_no_key_or_password() {
    let keyed = "quota = '1/s'\nkey = 'header:x-api-key'";
    for text in [
        file(&format!("{keyed}\noverrides.hunter2 = 'lots'")),
        file(&format!("{keyed}\noverrides.hunter2 = '1/s'\noverrides.hunter2 = '2/s'")),
        file(&format!("{keyed}\noverrides.hunter2 = '1/s'\noverrides.hunter2.x = '2/s'")),
        file(&format!("{keyed}\noverrides = 'hunter2'")),
        file(keyed) + "redis = 'redis://:hunter2@127.0.0.1'",
        file(keyed) + "reddis = 'redis://:hunter2@127.0.0.1'",
        "redis = 'redis://:hunter2@127.0.0.1\n".to_owned() + &file(keyed),
        "redis = 'http://:hunter2@127.0.0.1'\n".to_owned() + &file(keyed),
    ] {
        let error = error(&text);
        assert!(error.starts_with("line ") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn an_error_from_a_file_starts_with_its_path() {
    let utf16: Vec<u8> = "\u{feff}[limits]".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (path, cause) in [
        (scratch_file("typo.toml", file("qouta = '1/s'")), ": line 2: "),
        (scratch_file("utf16.toml", utf16), ": expected a file saved as UTF-8"),
        (scratch_file("huge.toml", "é".repeat(17 << 20)), ": expected rules of at most"),
        ("missing.toml".into(), ": "),
    ] {
        let error = Rules::load(&path).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{}{cause}", path.display())), "{error}");
    }
}

#[cfg(not(feature = "redis"))]
#[test]
fn sharing_needs_the_feature() {
    let shared = file("quota = '1/s'\nshared = true");
    let cause = "applies only if tickgate is built with the feature `redis`";
    assert_error(&shared, &format!("line 3: limits.a.shared: {cause}"));
    assert_error(
        &format!("redis = 'redis://127.0.0.1'\n{shared}"),
        &format!("line 1: redis: {cause}"),
    );
}
