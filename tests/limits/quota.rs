//! Quotas as people type them, and as `Display` writes them.

use std::time::Duration;

use proptest::prelude::*;
use tickgate::{Algorithm, FixedWindow, Limiter, Quota, SlidingLog, TokenBucket};

use crate::support::*;

fn error(text: &str) -> String {
    text.parse::<Quota>().expect_err(text).to_string()
}

#[test]
fn reads_what_people_type() {
    let every = |count, period| Quota::new(count, period).unwrap();
    let cases: [(Quota, &[&str]); 22] = [
        (Quota::per_second(100), &["100/s", "100 / Second", "100/SEC", " 100/1s\r\n", "100/1 s"]),
        (Quota::per_second(10), &["10r/s", "10 req/s", "10 Requests Per Second", "10\t/\ts"]),
        (Quota::per_minute(1), &["1r/m", "1/min", "1/60s", "1 request per minute", "1/MINUTE"]),
        (every(5, secs(900)), &["5/15m", "5 per 15 minutes", "5/15 Min"]),
        (Quota::per_hour(2), &["2 per hour", "2/h", "2/H", "2/hr"]),
        (Quota::per_day(7), &["7/day", "7/d", "7/24h"]),
        (every(3, ms(250)), &["3/250ms", "3/0.25s"]),
        (every(9, secs(5_400)), &["9/1h30m", "9/1h 30m"]),
        (
            Quota::per_minute(1_000).with_burst(50),
            &["1_000/min burst 50", "1000/min, Burst=50", "1000 per minute BURST: 50"],
        ),
        (Quota::per_second(0), &["0/s", "0.0/s"]),
        (Quota::per_second(100), &["100 rps", "100QPS", "100.0/s", "0.1k/s", "+100/s", "100B/s"]),
        (Quota::per_minute(100), &["100rpm", "100 calls/min", "100 API operations per minute"]),
        (Quota::per_minute(90_000), &["90k TPM", "90K tokens/min", "90 thousand messages/min"]),
        (Quota::per_day(10_000), &["10k/day", "10 k/day", "10k rpd", "10k credits per day"]),
        (Quota::per_second(10_000_000), &["10MB/s", "10 mb/s", "10M/s", "10 million bytes/s"]),
        (Quota::per_second(2_010), &["2.01kB/s", "2.0100k/s"]),
        (Quota::per_second(1 << 20).with_burst(1 << 16), &["1MiB/s burst 64KiB"]),
        (every(3, secs(2)).with_burst(2), &["1.5/s", "1.50 rps"]),
        (every(17, secs(100)).with_burst(1), &["0.17/s", ".17/s", "0.170/s"]),
        (every(3, secs(1_000)).with_burst(5), &["0.003/s burst 5"]),
        (Quota::per_second(10).with_burst(1), &["10r/s burst=0", "10r/s burst = 0"]),
        (Quota::unlimited(), &["unlimited", " Unlimited\n"]),
    ];
    for (expected, texts) in cases {
        for text in texts {
            assert_eq!(text.parse(), Ok(expected), "{text:?}");
        }
    }
}

#[test]
fn a_fraction_admits_exactly_its_rate() {
    for (text, at_once, in_1000_seconds) in [("1.5/s", 2, 1_500), ("0.17/s burst 2", 2, 170)] {
        let (limiter, clock) = direct(quota(text));
        let drain = || std::iter::from_fn(|| limiter.check().ok()).count();
        assert_eq!(drain(), at_once);
        let each_second = (0..1_000).map(|_| {
            clock.advance(secs(1));
            drain()
        });
        assert_eq!(each_second.sum::<usize>(), in_1000_seconds, "{text}");
    }
}

#[test]
fn a_fraction_that_cannot_be_given_in_steps_is_an_error() {
    let kinds: [fn(Quota) -> Algorithm; 3] = [
        |quota| TokenBucket::new(quota).stepped().into(),
        |quota| FixedWindow::new(quota).into(),
        |quota| SlidingLog::new(quota).into(),
    ];
    for kind in kinds {
        let build = |text| Limiter::builder(kind(quota(text))).try_build();
        let error = build("0.17/s burst 3").unwrap_err().to_string();
        assert!(error.ends_with("found a fraction; for example `17/1m 40s`"), "{error}");
        assert!(build("17/1m 40s").is_ok() && build("17/100s burst 3").is_ok());
        assert!(build("0.5/s").unwrap().reconfigure(quota("1.5/s")).is_err());
    }
}

#[test]
fn a_burst_of_zero_refuses_everything_unless_it_is_written_as_in_nginx() {
    assert!(direct(quota("10r/s burst 0")).0.check().is_err());
    let (limiter, _) = direct(quota("10r/s burst=0"));
    assert!(limiter.check().is_ok() && limiter.check().is_err());
}

#[test]
fn an_error_says_what_was_expected_what_was_found_and_an_example() {
    for (text, expected, found) in [
        ("", "a count and a period", "nothing"),
        ("100", "a count and a period", "`100`"),
        ("/s", "the count", "nothing"),
        ("1,000/s", "the count", "`1,000`"),
        ("1.500/s", "the count", "`1.500`"),
        ("1 000/s", "the count", "`1 000`"),
        ("-5/s", "the count", "`-5`"),
        ("1,5/s", "the count", "`1,5`"),
        ("1.2.3/s", "the count", "`1.2.3`"),
        ("1e3/s", "the count", "`1e3`"),
        ("10m/s", "could mean milli", "`10m`"),
        ("10Mb/s", "could mean bits", "`10Mb`"),
        ("10 mbps", "could mean bits", "`10 mbps`"),
        ("1B tokens/day", "could mean bytes", "`1B tokens`"),
        ("10 Mbit/s", "a unit such as", "`10 Mbit`"),
        ("10 megabytes/s", "a unit such as", "`10 megabytes`"),
        ("10kreq/s", "a plain noun", "`10kreq`"),
        ("2 dozen/s", "a plain noun", "`2 dozen`"),
        ("2 hundred thousand/s", "a plain noun", "`2 hundred thousand`"),
        ("10k MB/s", "a plain noun", "`10k MB`"),
        ("5 per hour per day", "a plain noun", "`5 per hour`"),
        ("0.17/month", "a whole count within 366 days", "`0.17/month`"),
        ("5/s burst 1.5", "the burst as a whole number", "`1.5`"),
        ("10r/s burst=20 nodelay", "a burst of 21", "`20 nodelay`"),
        ("18446744073709551616/s", "the count", "`18446744073709551616`"),
        ("5/", "a period", "nothing"),
        ("5/60", "a period", "`60`"),
        ("5/1 5m", "a period", "`1 5m`"),
        ("5/fortnight", "a period", "`fortnight`"),
        ("5/s/s", "a period", "`s/s`"),
        ("5/M", "`min` or `month`", "`M`"),
        ("5/15M", "`min` or `month`", "`15M`"),
        ("5/0s", "a period from 1ns", "0s"),
        ("5/2years", "to 366 days", "2years"),
        ("12500000001/s", "at most 12500000000 a second", "12500000001"),
        ("5/s burst", "the burst", "nothing"),
        ("5/s burst 2 burst 3", "the burst", "`2 burst 3`"),
        ("5/s burst 99999999999", "a burst of at most", "`99999999999`"),
        (&"9".repeat(1_000), "at most 128 bytes", "`1000 bytes`"),
    ] {
        let message = error(text);
        let (complaint, examples) = message.split_once("; for example ").expect(&message);
        assert!(complaint.starts_with("expected ") && complaint.contains(expected), "{message}");
        assert!(complaint.contains(&format!(", found {found}")), "{message}");
        for example in examples.split('`').skip(1).step_by(2) {
            assert!(example.parse::<Quota>().is_ok(), "{message}");
        }
    }
}

#[test]
fn an_error_cannot_forge_a_log_line() {
    assert!(!error("5\nERROR \x1b[31m/s").contains(char::is_control));
}

#[test]
fn a_period_too_long_to_count_is_an_error() {
    for tail in ["s", "s 1000ms", "s 999999999ns 1ns", "years", ".9s 0.1s"] {
        assert!(error(&format!("1/{}{tail}", u64::MAX)).contains("period"));
    }
}

#[test]
fn new_takes_exactly_the_stated_range() {
    let longest = secs(366 * 86_400);
    assert!(Quota::new(1, longest).is_ok() && Quota::new(1, longest + ns(1)).is_err());
    assert!(Quota::new(12, ns(1)).is_ok() && Quota::new(13, ns(1)).is_err());
    assert!(Quota::new(12_500_000_000, secs(1)).is_ok());
    assert!(Quota::new(12_500_000_001, secs(1)).is_err());
    assert!(Quota::new(0, Duration::ZERO).is_err() && Quota::new(u64::MAX, FOREVER).is_err());
}

#[test]
fn the_burst_is_the_count_unless_set() {
    const QUOTA: Quota = Quota::per_minute(90);
    assert_eq!((QUOTA.count(), QUOTA.period(), QUOTA.burst()), (90, secs(60), 90));
    assert_eq!((QUOTA.with_burst(7).count(), QUOTA.with_burst(7).burst()), (90, 7));
    assert_eq!(Quota::unlimited().with_burst(1), Quota::unlimited());
}

#[test]
fn display_writes_what_a_person_would() {
    for text in ["100/s", "5/min burst 2", "2/hour", "7/day", "5/15m", "3/250ms", "unlimited"] {
        assert_eq!(quota(text).to_string(), text);
    }
    for (text, seconds) in [("1/week", 604_800), ("1/month", 2_630_016), ("1/year", 31_557_600)] {
        assert_eq!((quota(text).to_string(), quota(text).period()), (text.into(), secs(seconds)));
    }
}

#[test]
fn display_reads_back() {
    let of_any_size = || (any::<u64>(), 0..64u32).prop_map(|(bits, shift)| bits >> shift);
    let quotas = (of_any_size(), of_any_size(), any::<Option<u32>>()).prop_filter_map(
        "in range",
        |(count, period, burst)| {
            let quota = Quota::new(count, ns(period)).ok()?;
            Some(burst.map_or(quota, |burst| quota.with_burst(burst)))
        },
    );
    for_all(1_000, quotas, |quota| assert_eq!(quota.to_string().parse(), Ok(quota)));
}

#[test]
fn any_text_is_an_error_or_a_quota_that_works() {
    const PIECES: &str = "0|1|15|4294967296|18446744073709551615|999999999|/|/| per | |burst|s|m|M|\
                          ns|ms|µs|year|r|req|k|KiB|rps|.5|_|.|,|=|-|İ|ß|\u{a0}|\0|💥";
    let pieces = prop::sample::select(PIECES.split('|').collect::<Vec<_>>());
    let start = prop::sample::select(&["", "7/", "7/s burst "][..]);
    for_all(3_000, (start, prop::collection::vec(pieces, 0..6)), |(start, pieces)| {
        if let Ok(quota) = format!("{start}{}", pieces.concat()).parse::<Quota>() {
            assert_eq!(quota.to_string().parse(), Ok(quota));
            assert_eq!(direct(quota).0.check().is_ok(), quota.count().min(quota.burst()) > 0);
        }
    });
}
