//! A reload keeps what was spent under each name.

use std::time::Duration;

use tickgate::rules::Caller;

use crate::support::{ALICE, ANYONE, BOB, admits, file, on_clock, remaining, rules};

const ALGORITHMS: [&str; 5] =
    ["gcra", "token_bucket", "fixed_window", "sliding_window", "sliding_log"];

fn pairs() -> impl Iterator<Item = (&'static str, &'static str)> {
    ALGORITHMS.into_iter().flat_map(|old| ALGORITHMS.map(|new| (old, new)))
}

#[test]
fn spending_outlasts_any_change_of_quota_and_algorithm() {
    for ((old, new), key) in
        pairs().flat_map(|pair| ["", "key = 'header:u'"].map(|key| (pair, key)))
    {
        let with =
            |count, name| file(&format!("quota = '{count}/20s'\nalgorithm = '{name}'\n{key}"));
        let (rules, clock) = on_clock(&with(10, old));
        assert_eq!(admits(&rules, 7, ALICE), 7);
        rules.reload(&with(1_000, new)).unwrap();
        assert_eq!(remaining(&rules, ALICE), 993, "{old} to {new}");
        rules.reload(&with(5, old)).unwrap();
        assert_eq!(remaining(&rules, ALICE), 0, "{new} to {old}");
        clock.advance(Duration::from_secs(40));
        assert_eq!(admits(&rules, 9, ALICE), 5, "{new} to {old}");
    }
}

#[test]
fn tiers_overrides_and_keyless_requests_keep_theirs_too() {
    let keyless = ANYONE.address([192, 0, 2, 1]);
    let eve = Caller::new().headers(&[("u", "eve")]);
    for (old, new) in pairs() {
        let with = |name, rest| file(&format!("key = 'header:u'\nalgorithm = '{name}'\n{rest}"));
        let before = "quota = '50/day'\ntiers.pro = '60/day'\noverrides.bob = '70/day'";
        let rules = rules(&with(old, before));
        for (count, caller) in [(30, ALICE), (4, eve.tier("pro")), (3, BOB), (2, keyless)] {
            assert_eq!(admits(&rules, count, caller), count);
        }
        let after = "quota = '10/day'\ntiers.pro = '20/day'\noverrides.alice = '40/day'";
        rules.reload(&with(new, after)).unwrap();
        let left = [ALICE, eve.tier("pro"), BOB, keyless].map(|caller| remaining(&rules, caller));
        assert_eq!(left, [10, 16, 7, 8], "{old} to {new}");
    }
}

#[test]
fn many_keys_are_carried_to_a_sliding_log() {
    let with = |name| file(&format!("quota = '5/day'\nkey = 'ip'\nalgorithm = '{name}'"));
    let caller = |nth: u32| ANYONE.address(nth.to_be_bytes());
    let rules = rules(&with("gcra"));
    (0..5_000).for_each(|nth| _ = admits(&rules, nth as usize % 6, caller(nth)));
    rules.reload(&with("sliding_log")).unwrap();
    assert!((0..5_000).all(|nth| remaining(&rules, caller(nth)) == u64::from(5 - nth % 6)));
}

#[test]
fn a_tier_that_is_removed_falls_back_to_the_limits_own_quota() {
    let with = |tier| file(&format!("quota = '1/day'\nkey = 'header:u'\ntiers.t{tier} = '5/day'"));
    let rules = rules(&with(0));
    (1..=100).for_each(|tier| rules.reload(&with(tier)).unwrap());
    assert_eq!(
        [admits(&rules, 9, ALICE.tier("t0")), admits(&rules, 9, ALICE.tier("t100"))],
        [1, 4]
    );
}

#[test]
fn permits_that_are_held_stay_counted() {
    let rules = rules(&file("concurrency = 2"));
    let held = [rules.check("api", &ANYONE).unwrap(), rules.check("api", &ANYONE).unwrap()];
    rules.reload(&file("concurrency = 3")).unwrap();
    assert_eq!(admits(&rules, 9, ANYONE), 1);
    drop(held);
    assert_eq!(admits(&rules, 9, ANYONE), 3);
}

#[test]
fn a_limit_that_counts_something_else_starts_afresh() {
    let rules = rules(&file("quota = '3/day'"));
    for next in ["quota = '3/day'\nkey = 'header:u'", "concurrency = 3", "quota = '3/day'"] {
        assert_eq!(admits(&rules, 9, ALICE), 3);
        rules.reload(&file(next)).unwrap();
    }
    assert_eq!(admits(&rules, 9, ALICE), 3);
}

#[test]
fn a_quota_on_trial_is_not_enforced_while_it_is_put_in() {
    let enforced = file("quota = '1000000000/s'\nkey = 'ip'");
    let on_trial = file("quota = '0/s'\nkey = 'ip'\nshadow = true");
    let rules = rules(&enforced);
    let passes = |nth: u32| rules.check("api", &ANYONE.address(nth.to_be_bytes())).is_ok();
    // Enough keys that a change of quota takes a while.
    assert!((0..20_000).all(passes));
    std::thread::scope(|scope| {
        let reloading = scope.spawn(|| rules.reload(&on_trial).unwrap());
        let meanwhile =
            std::iter::repeat_with(|| passes(0)).take_while(|_| !reloading.is_finished());
        // The one check that straddles the change can read the old mode and the new quota.
        assert!(meanwhile.filter(|passed| !passed).count() <= 1);
    });
}

#[test]
fn a_fault_at_the_end_of_a_file_keeps_its_start_from_applying() {
    let rules = rules(&file("quota = '3/day'"));
    rules.reload(&(file("quota = '900/day'") + "[limits.z]\nquota = 'lots'")).unwrap_err();
    assert_eq!(admits(&rules, 9, ANYONE), 3);
}

#[test]
fn reloading_leaks_nothing() {
    let with =
        |name| file(&format!("quota = '5/s'\nkey = 'ip'\nalgorithm = '{name}'\ntiers.a = '1/s'"));
    let rules = rules(&with("gcra"));
    let cycle = |nth: usize| {
        rules.reload(&with("sliding_log")).unwrap();
        rules.reload(&format!("limits.rejected{nth}.quota = '1/s'")).unwrap_err();
        rules.reload(&with("gcra")).unwrap();
    };
    cycle(0);
    assert_eq!(allocation_counter::measure(|| (1..50).for_each(cycle)).bytes_current, 0);
}

#[test]
fn after_max_keys_is_lowered_no_newcomer_evicts_all_the_excess() {
    let with = |keys| file(&format!("key = 'ip'\nquota = '1/day'\nmax_keys = {keys}"));
    let client = |nth: u16| ANYONE.address([10, 0, (nth >> 8) as u8, nth as u8]);
    let rules = rules(&with(1_000));
    (0..1_000).for_each(|nth| assert_eq!(admits(&rules, 1, client(nth)), 1));
    rules.reload(&with(10)).unwrap();
    // Its key is of another width, so its shard has no key to evict.
    assert_eq!(admits(&rules, 1, crate::support::from("2001:db8::1")), 1);
    assert_eq!((0..1_000).filter(|&nth| remaining(&rules, client(nth)) == 1).count(), 2);
}
