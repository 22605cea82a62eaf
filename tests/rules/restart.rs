//! Spending outlasts a restart through the rules' `state_file`.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use tickgate::rules::Rules;
use tickgate::{ConfigError, ManualClock, Reason};

use crate::support::{ALICE, BOB, admits, file, folder, from, refusal, remaining, rules};

const FILE: &str = "state_file = 'limits.state'
    limits.user = { quota = '24/day', key = 'header:u', tiers.pro = '48/day', overrides.bob = '72/day' }
    limits.address = { quota = '1/day', key = 'ip', overrides = { '10.0.0.0/8' = '3/day' }, lockout = '48h' }
    limits.busy = { concurrency = 1 }
    resources = { api = ['user'], address = ['address'], busy = ['busy'] }";

fn start(folder: &Path, hours: u64, is_offline: bool) -> Result<Rules, ConfigError> {
    std::fs::write(folder.join("rules.toml"), FILE).unwrap();
    let clock = ManualClock::at(UNIX_EPOCH + Duration::from_secs(1_800_000_000 + hours * 3_600));
    Rules::builder().clock(clock).offline(is_offline).load(folder.join("rules.toml"))
}

#[test]
fn each_limit_finds_its_spending_less_the_time_down() {
    let folder = folder("restart");
    let callers = [ALICE.tier("pro"), BOB, from("192.0.2.1")];
    let before = start(&folder, 0, false).unwrap();
    assert_eq!(callers.map(|caller| admits(&before, 20, caller)), [20; 3]);
    let _held = [("address", "10.0.0.1"), ("address", "192.0.2.1"), ("busy", "::1")]
        .map(|(resource, address)| before.check(resource, &from(address)).unwrap());
    before.reload(FILE).unwrap();
    assert!(before.save().unwrap() && folder.join("limits.state").exists());

    let after = start(&folder, 1, false).unwrap();
    assert_eq!(callers.map(|caller| remaining(&after, caller)), [30, 55, 5]);
    assert_eq!(after.check("address", &from("10.0.0.1")).unwrap().tightest().remaining(), 1);
    assert!(after.check("busy", &ALICE).is_ok());
    after.reload(&FILE.replace("api = ['user']", "api = ['address']")).unwrap();
    assert_eq!(refusal(&after, from("192.0.2.1")).reason(), Reason::Blocked);
}

#[test]
fn a_rate_that_becomes_a_concurrency_limit_leaves_its_lockout_behind() {
    let path = folder("lockout").join("limits.state");
    let start = |limit| rules(&format!("state_file = '{}'\n{}", path.display(), file(limit)));
    let before = start("quota = '1/day'\nlockout = '1h'");
    assert!(admits(&before, 9, ALICE) == 1 && before.save().unwrap());
    assert_eq!(admits(&start("concurrency = 3"), 9, ALICE), 3);
}

#[test]
fn a_damaged_file_is_an_error_and_is_left_alone() {
    let folder = folder("damaged");
    let path = folder.join("limits.state");
    std::fs::write(&path, "something else").unwrap();
    let error = start(&folder, 0, false).unwrap_err().to_string();
    assert!(error.contains("limits.state: it is not a tickgate state file"), "{error}");

    let running = rules(&file("quota = '3/day'"));
    running
        .reload(&format!("state_file = '{}'\n{}", path.display(), file("quota = '9/day'")))
        .unwrap_err();
    assert_eq!((remaining(&running, ALICE), running.save().unwrap()), (3, false));
    assert!(!start(&folder, 0, true).unwrap().save().unwrap());
    assert_eq!(std::fs::read(path).unwrap(), b"something else");
}
