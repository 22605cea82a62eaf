//! What takes chosen hashes to reach, which no answer of a limiter shows.

use super::*;

/// Small hashes all have the first bucket of their shard as their home.
fn key(hash: u64, width: Width) -> Fingerprint {
    Fingerprint { hash, rest: if width == Width::Narrow { 0 } else { 7 }, width }
}

fn spread_key(nth: u64, width: Width) -> Fingerprint {
    key(fastrand::Rng::with_seed(nth).u64(..), width)
}

/// By the quick way, which has no second try.
fn value(table: &Table, key: Fingerprint) -> Option<u64> {
    Some(table.find(key)?.1)
}

/// One shard with the keys `1..=count`, which share a home and fill the buckets on one path.
fn crowded(count: u64, width: Width) -> Table {
    let table = Table::default();
    (1..=count).for_each(|hash| table.put(key(hash, width), 0));
    table
}

fn shards(table: &Table) -> usize {
    let mut count = 0;
    table.for_each_shard(|_| count += 1);
    count + 1 - Width::ALL.len()
}

#[test]
fn keys_far_from_home_are_found_whichever_others_leave() {
    for width in Width::ALL {
        // The larger crowd is more than a bucket can count.
        for count in [7, 300] {
            let table = crowded(count, width);
            for hash in 1..=count {
                assert_eq!(value(&table, key(count, width)), Some(0), "before {hash} left");
                assert_eq!(table.remove(key(hash, width)), Some(0));
            }
        }
    }
}

#[test]
fn a_cell_is_no_way_to_a_key_that_has_left_or_to_the_next_in_its_slot() {
    for width in Width::ALL {
        let (table, leaver) = (crowded(1, width), key(1, width));
        let cell = table.search(leaver).unwrap();
        table.remove(leaver).unwrap();
        assert!(cell.load().is_none() && table.find(leaver).is_none());
        table.put(key(2, width), 0);
        assert!(cell.load().is_none() && !cell.is_held());
        assert_eq!(cell.replace(0, 9), Err(None));
    }
}

#[test]
fn a_hash_of_zero_does_not_match_a_vacant_slot() {
    let (table, zero) = (crowded(1, Width::Narrow), key(0, Width::Narrow));
    assert!(table.search(zero).is_none());
    table.put(zero, 5);
    assert_eq!(table.get(zero), Some(5));
}

#[test]
fn keys_that_differ_only_past_their_hash_do_not_mix() {
    for width in [Width::Digest, Width::Wide] {
        let (table, with) = (Table::default(), |rest| Fingerprint { hash: 1, rest, width });
        let rests = [2, 3, u32::MAX.into(), 1 << 31, 0];
        rests.into_iter().for_each(|rest| table.put(with(rest), rest + 10));
        assert!(rests.into_iter().all(|rest| table.get(with(rest)) == Some(rest + 10)));
        assert!(table.lacks(with(4)));
    }
}

#[test]
fn shards_split_and_merge_again_and_again_in_the_same_memory() {
    for width in Width::ALL {
        let table = Table::default();
        let round = || {
            (0..10_000).for_each(|nth| table.put(spread_key(nth, width), nth));
            let (grown, bytes) = (shards(&table), table.bytes());
            (10..10_000)
                .for_each(|nth| assert_eq!(table.remove(spread_key(nth, width)), Some(nth)));
            assert!((0..10).all(|nth| value(&table, spread_key(nth, width)) == Some(nth)));
            assert!(grown >= 8 && shards(&table) == 1);
            bytes
        };
        let bytes = [round(), round(), round()];
        assert_eq!(bytes[1], bytes[2]);
    }
}

#[test]
fn a_walk_meets_each_key_once_in_shards_of_different_depths() {
    let (table, mut seen) = (Table::default(), Vec::new());
    // Three quarters of the hashes are odd, so those shards split further.
    let lopsided = |nth| key(spread_key(nth, Width::Narrow).hash | (nth % 2), Width::Narrow);
    (0..9_000).for_each(|nth| table.put(lopsided(nth), nth));
    table.for_each_shard(|shard| shard.occupants().for_each(|_, cell| seen.extend(cell.load())));
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..9_000));
}

#[test]
fn a_preallocated_table_does_not_merge() {
    let table = Table::default();
    table.preallocate(Width::Narrow, 5_000);
    table.put(spread_key(1, Width::Narrow), 1);
    table.remove(spread_key(1, Width::Narrow));
    assert_eq!((shards(&table), table.can_shrink()), (4, false));
}
