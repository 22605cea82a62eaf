//! What visits every key: saving, loading, `top` and a new quota.

use std::hash::Hash;
use std::time::Instant;

use tickgate::{Key, KeyedLimiter, Quota};
use tickgate_benches::table;
use tickgate_benches::work::keys::{MILLION, number};

const RUNS: usize = 5;

pub fn times() -> String {
    let header = ["Milliseconds", "`save`", "Load", "`top(10)`", "`set_quota`", "The disk alone"];
    let rows = [
        row("1,000 `u64` keys", 1_000, number),
        row("1 million `u64` keys", MILLION, number),
        row("1 million strings", MILLION, |nth| format!("{nth:030}")),
    ];
    table::markdown(&header.map(String::from), 1, &rows)
}

fn row<K: Key + Hash>(name: &str, count: usize, key: impl Fn(usize) -> K) -> Vec<String> {
    let directory = tempfile::tempdir().expect("a directory");
    let path = directory.path().join("state");
    let start = || KeyedLimiter::<K>::builder(Quota::per_day(10)).state_file(&path).build();
    let users = start();
    assert!((0..count).all(|nth| users.check(key(nth)).is_ok()));
    let mut quota = 10;
    let save = least(|| users.save().expect("room on the disk"));
    let bytes = std::fs::read(&path).expect("it was saved");
    let times = [
        save,
        least(|| assert_eq!(start().len(), count)),
        least(|| assert_eq!(users.top(10).len(), 10)),
        least(|| {
            quota += 1;
            users.set_quota(Quota::per_day(quota));
        }),
        least(|| {
            let mut file = tempfile::tempfile_in(&directory).expect("a file");
            std::io::Write::write_all(&mut file, &bytes)
                .and_then(|()| file.sync_all())
                .expect("room");
        }),
    ];
    [name.to_owned()].into_iter().chain(times).collect()
}

fn least(mut work: impl FnMut()) -> String {
    let run = |_| {
        let start = Instant::now();
        work();
        start.elapsed()
    };
    format!("{:.2}", (0..RUNS).map(run).min().unwrap_or_default().as_secs_f64() * 1e3)
}
