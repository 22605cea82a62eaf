//! The logs that `tickgate replay` reads, and the lines that it cannot.

use std::io::Write;

use flate2::write::GzEncoder;
use serde_json::json;

use crate::support::*;

/// Refuses everything, under a key that shows what was read.
fn showing(key: &str) -> Site {
    Site::with_limit(&format!("quota = '0/s'\nkey = {key}"))
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_format_gives_the_same_request() {
    let site = showing("['ip', 'method', 'path', 'query:q']");
    let log = r#"192.0.2.7 - - [01/Mar/2024:00:00:09 +0000] "PUT /a?q=1 HTTP/1.0" 200 -
192.0.2.7 - bob [29/Feb/2024:19:00:09 -0500] "PUT /a?q=1 HTTP/2.0" 200 5 "-" "x" "-" 0.003
a.test:443 192.0.2.7 - "" [01/Mar/2024:05:30:09 +0530] "PUT /a?q=1 HTTP/1.1" 200 5 "-" "x"
::ffff:192.0.2.7 - [1] x22 [01/Mar/2024:00:00:09.000 +0000] "PUT http://a.test/a?q=1 HTTP/1.1" 200 5
Mar  1 00:00:09 web1 nginx[7]: 192.0.2.7 - - [01/Mar/2024:00:00:09 +0000] "PUT /a?q=1 HTTP/1.1" 200 5
192.0.2.7 ident - [01/Mar/2024:00:00:09 +0000] "PUT /a?q=1" 200 5

{"time_local":"01/Mar/2024:00:00:09 +0000","remote_addr":"192.0.2.7","request":"PUT /a?q=1 HTTP/1.1"}
{"msec":"1709251211.500","request_time":2.5,"remote_addr":"192.0.2.7","request_method":"PUT","uri":"/a","args":"q=1"}
{"ts":1709251209.0,"request":{"remote_ip":"192.0.2.7","method":"PUT","uri":"/a?q=1"},"upstream":{"uri":"/b"}}
{"start_time":"2024-03-01T00:00:09.000Z","downstream_remote_address":"192.0.2.7:4711","method":"PUT","path":"\/a?q=1"}
{"StartUTC":"2024-03-01T00:00:09Z","time":"2024-03-01T00:00:11Z","ClientHost":"192.0.2.7","RequestMethod":"PUT","RequestPath":"/a?q=1"}
{"@timestamp":"2024-03-01 01:00:09+01:00","ip":"192.0.2.7","method":"PUT","url":"/a?q=1","referer":null}
{"time":1709251209000,"ip":"192.0.2.7","method":"PUT","request":"/a?q=1"}"#;
    let at = "2024-03-01T00:00:09+00:00";
    let client =
        json!({"key": "192.0.2.7|PUT|/a|1", "refused": 13, "exact": true, "first": at, "last": at});
    for log in [log.to_owned(), format!("\u{feff}{}\r\n", log.replace('\n', " \r\n"))] {
        let report = site.replay(log, &[]);
        assert_eq!(
            (&report["limits"][0]["top"], &report["skipped"]),
            (&json!([client]), &json!([]))
        );
    }
}

#[test]
fn headers_and_the_user_are_unescaped() {
    let site = showing("['header:user-agent', 'value:user']");
    let log = r#"192.0.2.1 - a] \x22b [01/Mar/2024:00:00:00 +0000] "GET / HTTP/1.1" 200 5 "-" "\x22caf\xC3\xA9\x22"
192.0.2.1 - a] \"b [01/Mar/2024:00:00:00 +0000] "GET / HTTP/1.1" 200 5 "\\" "\"caf\xc3\xa9\""
{"ts":1709251200,"remote_user":"a] \"b","http_user_agent":"\"caf\u00e9\""}
{"ts":1709251200,"user":"a] \"b","request":{"headers":{"User-Agent":["\"café\""]}}}
{"TS":1709251200,"user":"a] \"b","Request":{"Headers":{"User-Agent":["\"café\""]}}}"#;
    let top = &site.replay(log, &[])["limits"][0]["top"][0];
    assert_eq!((&top["key"], &top["refused"]), (&json!("\"café\"|a] \"b"), &json!(5)));
}

#[test]
fn a_logged_forwarding_header_counts_only_from_a_trusted_proxy() {
    let site = Site::new(
        "trusted_proxies = ['10.0.0.0/8']\nlimits.it = { quota = '0/s', key = 'ip' }\nresources.site = ['it']",
    );
    for (peer, client) in [("10.0.0.1", "203.0.113.9"), ("192.0.2.1", "192.0.2.1")] {
        let log = get(peer, 0).replace('\n', " \"203.0.113.9\"\n");
        assert_eq!(site.replay(log, &[])["limits"][0]["top"][0]["key"], client);
    }
}

#[test]
fn fields_can_have_the_users_own_names() {
    let site = Site::with_limit("quota = '10/day'\nkey = 'ip'\ntiers = { pro = '20/day' }");
    let line = r#"{"When":"2024-03-01 01:00:00","who":"192.0.2.1","plan":"pro","tokens":"7"}"#;
    let args = "--field time=when --field address=who --field tier=plan --field cost=tokens";
    let mut args: Vec<_> = args.split(' ').collect();
    site.write("stdin", line);
    assert_has(&site.run(&["replay", "rules.toml"]).unwrap_err(), "--field time=NAME");
    assert_has(
        &site.run(&[&["replay", "rules.toml"], &*args].concat()).unwrap_err(),
        "--time-zone",
    );

    let misspelt = site.run(&["replay", "rules.toml", "--field", "cost=tokns"]);
    assert_has(&misspelt.unwrap_err(), "no line has the JSON field `tokns`");

    args.extend(["--time-zone", "Europe/Berlin"]);
    let report = site.replay([line; 3].join("\n"), &args);
    assert_eq!((counts(&report), &report["from"]), ((2, 1), &json!("2024-03-01T01:00:00+01:00")));
}

#[test]
fn gzip_is_read_to_its_last_member_and_a_cut_file_is_an_error() {
    let site = showing("'ip'");
    let packed = [gzip(&get("192.0.2.1", 0)), gzip(&get("192.0.2.1", 1))].concat();
    assert_eq!(counts(&site.replay(&packed, &[])), (0, 2));
    assert_eq!(counts(&site.write("old", &packed).replay("", &["old"])), (0, 2));
    site.write("cut.gz", &packed[..packed.len() - 20]);
    assert_has(&site.run(&["replay", "rules.toml", "cut.gz"]).unwrap_err(), "cut.gz: ");
}

#[test]
fn lines_that_cannot_be_used_are_counted_by_cause() {
    let good = get("192.0.2.1", 0);
    let site = showing("'ip'");
    for (bad, cause) in [
        ("hello".to_owned(), "common, combined or JSON"),
        (good[..good.len() - 4].into(), "a whole line"),
        (good.replace("Mar", "Mär"), "not a time"),
        (good.replace("2024", "9999"), "from 1990 to 2099"),
        (good.replace("GET / HTTP/1.1", r"\x16\x03\x01"), "not an HTTP request"),
        (r#"{"level":"info","ts":1709251200,"msg":"started"}"#.into(), "not an HTTP request"),
        (format!("203.0.113.9, {good}"), "no IP address"),
        (good.replace("192.0.2.1", "client.test"), "no IP address"),
        (good.replace("curl", &"x".repeat(70_000)), "over 64 KiB"),
        (good.replace('\n', "\r").repeat(2), "end in LF"),
        (r#"{"ts":1709251200,"ip":"192.0"#.into(), "JSON"),
        (format!("{{\"ts\":{}", "[".repeat(50_000)), "JSON"),
    ] {
        let bad = bad.trim_end();
        let report = site.replay(format!("{good}{bad}\n{good}{bad}"), &[]);
        let skipped = &report["skipped"][0];
        assert_has(skipped["cause"].as_str().expect(cause), cause);
        assert_eq!(
            (counts(&report), &skipped["lines"], &skipped["first_line"]),
            ((0, 2), &json!(2), &json!(2))
        );
    }
}

#[test]
fn a_log_with_nothing_to_replay_is_an_error() {
    let site = showing("'ip'");
    assert_has(&site.run(&["replay", "rules.toml"]).unwrap_err(), "empty");
    assert_has(
        &site.run(&["replay", "rules.toml", "rules.toml"]).unwrap_err(),
        "rules.toml:1: not",
    );
    assert_has(&site.run(&["replay", "rules.toml", "absent.log"]).unwrap_err(), "absent.log: ");
    assert_has(&site.run(&["replay", "rules.toml", "-", "-"]).unwrap_err(), "at most once");
}
