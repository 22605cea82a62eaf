//! What `tickgate replay` decides and reports.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};

use serde_json::json;

use crate::support::*;

const SMALL_BUFFER: [&str; 2] = ["--sort-buffer", "64KiB"];

#[test]
fn the_report_says_how_many_who_and_when() {
    let site = Site::with_limit("quota = '2/min'\nalgorithm = 'fixed_window'\nkey = 'ip'");
    let log = [(1, 50), (1, 51), (1, 52), (2, 59), (1, 60), (3, 61), (3, 61), (3, 61), (3, 61)];
    let log = log.map(|(client, second)| get(&format!("192.0.2.{client}"), second)).concat();
    let text = site.write("access.log", log + "junk").run(&["replay", "rules.toml", "access.log"]);
    assert_eq!(
        text.unwrap(),
        "Replayed `site` from 2024-03-01 00:00:50 to 2024-03-01 00:01:01 (UTC)
Refused 3 of 9 requests (33.3%)

it: refused 3 of 9 requests (33.3%), from 2 of 3 clients
  From 2024-03-01 00:00:52 to 2024-03-01 00:01:01; most in the 1s from 2024-03-01 00:01:01: 2
      refused  first                last                 client
            2  2024-03-01 00:01:01  2024-03-01 00:01:01  192.0.2.3
            1  2024-03-01 00:00:52  2024-03-01 00:00:52  192.0.2.1

Skipped 1 line, first access.log:10: not a whole line in the common, combined or JSON format
"
    );
}

#[test]
fn a_long_log_is_summed_in_wider_intervals() {
    let site = Site::with_limit("quota = '1/hour'\nalgorithm = 'fixed_window'");
    let report =
        site.replay((0..1_440).map(|n| get("192.0.2.1", n * 600)).collect::<String>(), &[]);
    let timeline = report["limits"][0]["timeline"].as_array().unwrap();
    assert_eq!((&report["interval_seconds"], timeline.len()), (&json!(3_600), 240));
    assert!(timeline.iter().all(|hour| counts(hour) == (1, 5)));
}

#[test]
fn lines_out_of_order_are_sorted_and_logs_are_merged() {
    let site = Site::with_limit("quota = '1/s'");
    let log = |seconds: &[u64]| seconds.iter().map(|&at| get("192.0.2.1", at)).collect::<String>();
    let mut seconds: Vec<_> = (0..4_000).collect();
    let mut random = fastrand::Rng::with_seed(1);
    seconds.chunks_mut(70).for_each(|nearby| random.shuffle(nearby));
    assert_eq!(counts(&site.replay(log(&seconds), &SMALL_BUFFER)), (4_000, 0));

    let (even, odd): (Vec<_>, _) = (0..2_000).partition(|second| second % 2 == 0);
    let newest = log(&Vec::from_iter(2_000..4_000));
    site.write("new", &newest).write("even", log(&even)).write("odd", log(&odd));
    let merged = site.replay("", &[&SMALL_BUFFER[..], &["new", "even", "odd"]].concat());
    assert_eq!(counts(&merged), (4_000, 0));

    // Replayed late, these would all fall on one instant, and be refused.
    let joined = site.replay(newest + &log(&even), &SMALL_BUFFER);
    assert_eq!((counts(&joined), &joined["skipped"][0]["lines"]), ((2_000, 0), &json!(1_000)));
}

#[test]
fn spread_spaces_the_requests_of_a_second() {
    let site = Site::with_limit("quota = '10/s burst 1'");
    let log: String = (0..3_000).map(|n| get("192.0.2.1", n / 10)).collect();
    let at_once = site.replay(&log, &SMALL_BUFFER);
    assert_eq!(counts(&at_once), (300, 2_700));
    assert_has(at_once["notes"][0].as_str().unwrap(), "--spread");
    assert_eq!(
        counts(&site.replay(&log, &[&SMALL_BUFFER[..], &["--spread"]].concat())),
        (3_000, 0)
    );
}

#[test]
fn refunds_follow_the_logged_status() {
    let site = Site::with_limit("quota = '2/day'\nkey = 'ip'\nrefund_on = ['2xx']");
    let log = [200, 200, 200, 401, 401, 200].map(|status| line("192.0.2.1", 0, "POST /", status));
    assert_eq!(counts(&site.replay(log.concat(), &[])), (5, 1));
}

#[test]
fn a_shadow_limit_is_reported_and_refuses_nothing() {
    let report = Site::with_limit("quota = '1/day'\nshadow = true")
        .replay(get("192.0.2.1", 0).repeat(3), &[]);
    let limit = &report["limits"][0];
    assert_eq!((counts(&report), counts(limit), &limit["shadow"]), ((3, 0), (1, 2), &json!(true)));
}

#[test]
fn it_says_what_the_log_cannot_tell() {
    for (limit, refused, note) in [
        ("concurrency = 1", 0, "in flight"),
        ("quota = '9/day'\nkey = 'bearer'", 0, "limited by address 3 requests"),
        ("quota = '9/day'\nkey = 'bearer'\nwhen_missing = 'refuse'", 3, "refused 3 requests"),
    ] {
        let report = Site::with_limit(limit).replay(get("192.0.2.1", 0).repeat(3), &[]);
        assert_eq!(counts(&report), (3 - refused, refused));
        assert_has(report["notes"][0].as_str().unwrap(), note);
    }
}

#[test]
fn one_of_several_resources_must_be_chosen() {
    let site = Site::new(
        "limits.it.quota = '0/s'\nlimits.other.quota = '9/s'\nresources = { a = ['it'], b = ['other'] }",
    );
    assert_eq!(counts(&site.replay(get("192.0.2.1", 0), &["--resource", "b"])), (1, 0));
    assert_has(&site.run(&["replay", "rules.toml"]).unwrap_err(), "one of: a, b");
    assert_has(&site.run(&["replay", "rules.toml", "--resource", "c"]).unwrap_err(), "has: a, b");
}

#[test]
fn a_flood_of_clients_is_estimated_and_hides_no_offender() {
    let site = Site::with_limit("quota = '0/s'\nkey = 'ip'");
    let client = |n: u32| {
        Ipv4Addr::from(if n.is_multiple_of(1_000) { 0xc000_0201 } else { 0x0a00_0000 + n })
    };
    let log = (0..120_000).map(|n| format!("{{\"ts\":{START},\"ip\":\"{}\"}}\n", client(n)));
    let limit = &site.replay(log.collect::<String>(), &[])["limits"][0];
    assert!(limit["clients"].as_u64().unwrap().abs_diff(119_881) < 2_400, "{limit}");
    assert_eq!(limit["clients_exact"], false);
    assert_eq!(
        (&limit["top"][0]["key"], &limit["top"][0]["refused"]),
        (&json!("192.0.2.1"), &json!(120))
    );
    assert_eq!(
        (&limit["top"][0]["exact"], &limit["top"][1]["exact"]),
        (&json!(true), &json!(false))
    );
}

#[test]
fn a_clients_text_stays_text() {
    let site = Site::with_limit("quota = '0/s'\nkey = 'value:user'");
    let user = "<a>&\x1b[2J\n\u{9b}\u{202e}";
    let report = site.replay(json!({"ts": START, "user": user}).to_string(), &["--svg", "out.svg"]);
    assert_eq!(report["limits"][0]["top"][0]["key"], user);

    let text = site.run(&["replay", "rules.toml"]).unwrap();
    let json = site.run(&["replay", "rules.toml", "--json"]).unwrap();
    let svg = fs::read_to_string(site.0.join("out.svg")).unwrap();
    assert_has(&text, r"<a>&\u{1b}[2J\n\u{9b}\u{202e}");
    assert_has(&svg, r"&lt;a&gt;&amp;\u{1b}");
    assert!(
        [text, json, svg].iter().all(|output| !output.contains(['\x1b', '\u{9b}', '\u{202e}']))
    );
}

#[test]
fn the_chart_cannot_overwrite_a_log() {
    let site = Site::with_limit("quota = '1/s'");
    site.write("a.log", "kept").write("b.log", get("192.0.2.1", 0));
    assert_has(
        &site.run(&["replay", "rules.toml", "--svg", "a.log", "b.log"]).unwrap_err(),
        ".svg",
    );
    assert_eq!(fs::read(site.0.join("a.log")).unwrap(), b"kept");
}

#[test]
fn redis_and_the_state_file_are_left_alone() {
    let redis = TcpListener::bind("127.0.0.1:0").unwrap();
    let site = Site::new(&format!(
        "state_file = 'limits.state'
         redis = 'redis://{}'
         limits.shared = {{ quota = '2/day', key = 'ip', shared = true }}
         limits.local = {{ quota = '9/day', key = 'ip' }}
         resources.site = ['shared', 'local']",
        redis.local_addr().unwrap()
    ));
    let run = || {
        site.run(&["check", "rules.toml", "--explain", "/"]).unwrap();
        assert_eq!(counts(&site.replay(get("192.0.2.1", 0).repeat(3), &[])), (2, 1));
    };
    run();
    assert_eq!(fs::read_dir(&site.0).unwrap().count(), 2);
    site.write("limits.state", "not a state file");
    run();
    assert_eq!(fs::read(site.0.join("limits.state")).unwrap(), b"not a state file");
    redis.set_nonblocking(true).unwrap();
    assert!(redis.accept().is_err());
}
