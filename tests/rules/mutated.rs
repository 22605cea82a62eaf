//! The fuzz targets' invariants, on seeded mutations of their seeds.

#[path = "../../fuzz/src/lib.rs"]
mod invariants;

use fastrand::Rng;

const PIECES: [&str; 12] =
    ["0", "9", "18446744073709551615", " ", "\"", "\\", ",", ";", "\n", "é", "\0", "_"];

fn mutate(seed: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut input = seed.to_vec();
    for _ in 0..rng.usize(..3) {
        let start = rng.usize(..=input.len());
        let end = (start + rng.usize(..3)).min(input.len());
        let from = rng.usize(..seed.len());
        let piece = match rng.bool() {
            true => PIECES[rng.usize(..PIECES.len())].as_bytes(),
            false => &seed[from..(from + rng.usize(..12)).min(seed.len())],
        };
        input.splice(start..end, piece.iter().copied());
    }
    input
}

fn run(target: &str, rounds: usize, holds: fn(&[u8]) -> bool) {
    let seeds = format!("{}/fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR"));
    for seed in std::fs::read_dir(seeds).unwrap() {
        let seed = std::fs::read(seed.unwrap().path()).unwrap();
        let mut rng = Rng::with_seed(7);
        let of_use = (0..rounds).filter(|_| holds(&mutate(&seed, &mut rng))).count();
        assert!(of_use > rounds / 4, "only {of_use} inputs got past the parser");
    }
}

#[test]
fn quotas() {
    run("quota", 3_000, invariants::quota);
}

#[test]
fn rules_files() {
    run("rules", 150, invariants::rules);
}

#[test]
fn state_files() {
    let sample = include_bytes!("../limits/data/text.state");
    let mut rng = Rng::with_seed(7);
    let damaged = std::iter::repeat_with(|| {
        let mut input = sample.to_vec();
        let (at, byte) =
            (rng.usize(..input.len() - 8), [0, 0x7f, 0xff, rng.u8(..)][rng.usize(..4)]);
        input[at..at + rng.usize(1..=8)].fill(byte);
        input
    });
    let of_use = damaged.take(600).filter(|input| invariants::state(input)).count();
    assert!(of_use > 100, "only {of_use} inputs got past the reader");
}

#[test]
fn forwarding_headers() {
    run("forwarding", 300, invariants::forwarding);
}
