//! Cycles for each decision: the median of rounds in which the contenders take turns.

use tickgate_benches::harness::{Contender, Work};
use tickgate_benches::table;

const ROUNDS: usize = 11;
/// About 20 ms.
const CYCLES_PER_ROUND: u64 = 50_000_000;
/// Runs of the same code differ by about this much.
const NOISE: f64 = 0.03;

#[derive(Clone)]
pub struct Row {
    pub section: &'static str,
    pub label: String,
    pub series: Option<&'static str>,
    /// Ours first.
    pub cycles: Vec<(&'static str, f64)>,
}

impl Row {
    /// How many times as fast as `peer` we are.
    pub fn speedup(&self, peer: &str) -> Option<f64> {
        self.cycles[1..]
            .iter()
            .find(|(name, _)| *name == peer)
            .map(|(_, cycles)| cycles / self.cycles[0].1)
    }
}

pub fn measure(work: &Work) -> Row {
    let contenders = work.contenders();
    let calls_for = |contender: &Contender| {
        let trial = 20_000;
        work.calls
            .unwrap_or_else(|| CYCLES_PER_ROUND * trial / contender.cycles(work.threads, trial))
    };
    let mut runs: Vec<_> =
        contenders.iter().map(|contender| (contender, calls_for(contender), Vec::new())).collect();
    for _ in 0..ROUNDS {
        for (contender, calls, rounds) in &mut runs {
            if work.calls.is_none() {
                // Untimed, to take the caches back from the contender before.
                contender.cycles(work.threads, *calls);
            }
            rounds.push(
                contender.cycles(work.threads, *calls) as f64 / (*calls * work.per_call) as f64,
            );
        }
    }
    let median = |(contender, _, mut rounds): (&Contender, u64, Vec<f64>)| {
        rounds.sort_by(f64::total_cmp);
        (contender.name, rounds[ROUNDS / 2])
    };
    let mut cycles: Vec<_> = runs.into_iter().map(median).collect();
    if let Some(nth) = cycles.iter().position(|(name, _)| Some(*name) == work.baseline) {
        let (_, baseline) = cycles.remove(nth);
        cycles.iter_mut().for_each(|(_, cycles)| *cycles -= baseline);
    }
    Row { section: work.section, label: work.label(), series: work.series, cycles }
}

/// The rows, and after each series the geometric mean of its rows.
pub fn with_means(rows: Vec<Row>) -> Vec<Row> {
    let with_mean = |rows: &[Row]| {
        let mean = rows[0].series.map(|series| {
            let of = |nth: usize| {
                rows.iter().map(|row| row.cycles[nth].1.ln()).sum::<f64>() / rows.len() as f64
            };
            let cycles =
                rows[0].cycles.iter().enumerate().map(|(nth, &(name, _))| (name, of(nth).exp()));
            Row {
                label: format!("{series}, mean over sizes"),
                series: None,
                cycles: cycles.collect(),
                ..rows[0]
            }
        });
        rows.iter().cloned().chain(mean).collect::<Vec<_>>()
    };
    rows.chunk_by(|a, b| a.series == b.series).flat_map(with_mean).collect()
}

/// A table for each section. A ratio is the peer's time over ours, and is bold where we lose.
pub fn markdown(rows: &[Row]) -> String {
    let section = |rows: &[Row]| {
        let mut header = vec!["Work".to_owned()];
        for (name, _) in rows.iter().flat_map(|row| &row.cycles) {
            if !header.iter().any(|known| known == name) {
                header.push((*name).to_owned());
            }
        }
        let cells = |row: &Row| {
            [row.label.clone()]
                .into_iter()
                .chain(header[1..].iter().map(|name| cell(row, name)))
                .collect()
        };
        format!(
            "### {}\n\n{}\n",
            rows[0].section,
            table::markdown(&header, 1, &rows.iter().map(cells).collect::<Vec<_>>())
        )
    };
    rows.chunk_by(|a, b| a.section == b.section).map(section).collect()
}

fn cell(row: &Row, contender: &str) -> String {
    let Some((_, cycles)) = row.cycles.iter().find(|(name, _)| *name == contender) else {
        return String::new();
    };
    let cycles = format!("{cycles:.*}", usize::from(*cycles < 100.0));
    match row.speedup(contender) {
        None => cycles,
        Some(ratio) if ratio < 1.0 - NOISE => format!("**{cycles} ({ratio:.2}×)**"),
        Some(ratio) => format!("{cycles} ({ratio:.2}×)"),
    }
}
