//! What the feature `metrics` counts, as Prometheus would scrape it.

use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tickgate::rules::Rules;
use tickgate::{Concurrency, KeyedLimiter, Limiter, ManualClock, Quota, check_all};

use crate::support::{ALICE, admits, file, rules};

/// Each count that `work` leaves above zero, as `LIMIT OUTCOME COUNT`.
fn counts(work: impl FnOnce()) -> Vec<String> {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, work);
    let page = recorder.handle().render();
    let samples = page.lines().filter(|line| line.starts_with("tickgate_decisions_total"));
    let short = |sample: &str| {
        let labels = sample.strip_prefix("tickgate_decisions_total{limit=\"").expect(sample);
        labels.replace("\",outcome=\"", " ").replace("\"}", "")
    };
    let mut counts: Vec<_> = samples.map(short).filter(|count| !count.ends_with(" 0")).collect();
    counts.sort();
    counts
}

fn counted(name: &'static str, algorithm: impl Into<tickgate::Algorithm>) -> Limiter {
    Limiter::builder(algorithm).name(name).metrics(true).clock(ManualClock::new()).build()
}

#[test]
fn decisions_are_counted_by_limit_and_never_by_key() {
    let builder = KeyedLimiter::<String>::builder(Quota::per_hour(1)).name("user").metrics(true);
    let users = builder.build();
    users.set_tier("pro", Quota::per_hour(9)).unwrap();
    let counts = counts(|| {
        ["alice", "alice", "alice", "bob"].iter().for_each(|user| _ = users.check(user));
        users.tier("pro").unwrap().check("carol").unwrap();
        users.peek("alice");
    });
    assert_eq!(counts, ["user admitted 3", "user refused 2"]);
}

#[test]
fn every_verb_that_decides_is_counted_once() {
    let (rate, permits) =
        (counted("rate", Quota::per_hour(3)), counted("work", Concurrency::new(1)));
    let counts = counts(|| {
        rate.check().unwrap();
        _ = rate.reserve(1, Duration::ZERO).unwrap();
        // A cost of zero only looks.
        for limiter in [&rate, &permits] {
            assert!(limiter.check_n(0).and(limiter.acquire_blocking(0)).is_ok());
            assert!(limiter.try_permit(0).is_ok() && limiter.reserve(0, Duration::ZERO).is_ok());
            assert!(tickgate::check_all([limiter.ask(0)]).is_ok());
        }
        rate.acquire_blocking(1).unwrap();
        rate.acquire_blocking_within(1, Duration::ZERO).unwrap_err();
        let _held = permits.try_permit(1).unwrap();
        permits.try_permit(1).unwrap_err();
    });
    assert_eq!(counts, ["rate admitted 3", "rate refused 1", "work admitted 1", "work refused 1"]);
}

#[test]
fn a_layered_refusal_counts_against_only_the_limit_that_refused() {
    let limits = [("loose", 9), ("tight", 2), ("trial", 1)];
    let limits = limits.map(|(name, count)| counted(name, Quota::per_hour(count)));
    limits[2].set_shadow(true);
    let counts = counts(|| (0..5).for_each(|_| _ = check_all(limits.each_ref().map(|l| l.ask(1)))));
    let expected =
        ["tight admitted 2", "tight refused 3", "trial admitted 1", "trial would_refuse 1"];
    assert_eq!((&*counts[0], &counts[1..]), ("loose admitted 2", &expected.map(String::from)[..]));
}

#[test]
fn counting_is_opt_in_and_needs_a_name() {
    let limiter = Limiter::builder(Quota::per_hour(1)).name("quiet").build();
    let rules = rules(&file("quota = '1/hour'"));
    assert_eq!(counts(|| _ = (limiter.check(), admits(&rules, 2, ALICE))), [""; 0]);
    let error = Limiter::builder(Quota::per_hour(1)).metrics(true).try_build().unwrap_err();
    assert!(error.to_string().contains("name"), "{error}");
}

#[test]
fn counts_from_rules_carry_on_through_reloads() {
    let with = |name| file(&format!("quota = '3/hour'\nalgorithm = '{name}'"));
    let rules = Rules::builder().metrics(true).parse(&with("gcra")).unwrap();
    let counts = counts(|| {
        admits(&rules, 2, ALICE);
        rules.reload(&with("sliding_log")).unwrap();
        admits(&rules, 5, ALICE);
    });
    assert_eq!(counts, ["a admitted 3", "a refused 4"]);
}

/// Waits for the background thread. The limit only turns a hang into a failure.
#[track_caller]
fn assert_shows(prometheus: &PrometheusHandle, samples: &[&str]) {
    let started = Instant::now();
    loop {
        let page = prometheus.render();
        if samples
            .iter()
            .all(|sample| page.lines().any(|line| line.strip_prefix("tickgate_") == Some(sample)))
        {
            return;
        }
        assert!(started.elapsed().as_secs() < 30, "expected {samples:?} in {page}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn refusals_are_counted_by_reason() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let limiter = counted("a", Quota::per_hour(1));
    _ = (limiter.check(), limiter.check(), limiter.check(), check_all([limiter.ask(2)]));
    limiter.block_for(Duration::from_secs(1));
    _ = limiter.acquire_blocking_within(1, Duration::ZERO);
    limiter.set_shadow(true);
    _ = limiter.check();
    assert_shows(
        &recorder.handle(),
        &[
            r#"refusals_total{limit="a",reason="rate_exceeded"} 2"#,
            r#"refusals_total{limit="a",reason="cost_too_large"} 1"#,
            r#"refusals_total{limit="a",reason="blocked"} 1"#,
        ],
    );
}

#[test]
fn gauges_follow_a_limit_and_its_tiers_while_it_is_idle_and_until_it_is_dropped() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let builder = KeyedLimiter::<u64>::builder(Concurrency::new(2)).name("jobs").metrics(true);
    let jobs = builder.clock(ManualClock::new()).build();
    jobs.set_tier("pro", Concurrency::new(5)).unwrap();
    let held = (jobs.try_permit(1, 2), jobs.tier("pro").unwrap().try_permit(2, 5));
    let mut waiter = Box::pin(jobs.acquire_permit(1, 2, Duration::MAX));
    assert!(waiter.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());

    let builder = KeyedLimiter::<u64>::builder(Quota::per_hour(1)).name("users").metrics(true);
    let users = builder.max_keys(3).build();
    (0..5).for_each(|user| _ = users.check(user).unwrap());
    let backend = counted("backend", Concurrency::adaptive(1, 100));
    let _call = backend.try_permit(3).unwrap();
    let evictions = r#"forced_evictions_total{limit="users"} 2"#;
    assert_shows(
        &recorder.handle(),
        &[
            r#"permits{limit="jobs"} 7"#,
            r#"waiters{limit="jobs"} 1"#,
            r#"keys{limit="jobs"} 2"#,
            r#"keys{limit="users"} 3"#,
            &format!(r#"bytes{{limit="users"}} {}"#, users.bytes()),
            evictions,
            r#"permits{limit="backend"} 3"#,
            r#"permit_limit{limit="backend"} 20"#,
        ],
    );

    drop((waiter, held, users));
    let idle = [
        r#"permits{limit="jobs"} 0"#,
        r#"waiters{limit="jobs"} 0"#,
        r#"keys{limit="users"} 0"#,
        evictions,
    ];
    assert_shows(&recorder.handle(), &idle);
}
