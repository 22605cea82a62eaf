//! Measures everything, and rewrites the figures and charts of `docs/performance.md`:
//! `cargo run --release -p tickgate-benches`. With filters as arguments, it only prints the rows
//! whose section or name holds one of them.

mod charts;
mod growth;
mod throughput;
mod whole_table;

use std::error::Error;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use tickgate_benches::harness::{TSC, cores};
use tickgate_benches::{latency, work};

const BEGIN: &str = "<!-- generated: begin -->\n";
const END: &str = "<!-- generated: end -->";

fn main() -> Result<(), Box<dyn Error>> {
    let filters: Vec<_> = std::env::args().skip(1).collect();
    let is_wanted =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
    // First, while the process has freed nothing that it could use again.
    let memory = if is_wanted("Memory") { growth::memory() } else { String::new() };
    let growth = if is_wanted("Growth") { growth::slowest_check() } else { String::new() };
    let whole = if is_wanted("Whole tables") { whole_table::times() } else { String::new() };
    let works = work::all()
        .into_iter()
        .filter(|work| is_wanted(&format!("{}: {}", work.section, work.label())));
    let rows = throughput::with_means(works.map(|work| throughput::measure(&work)).collect());
    if !filters.is_empty() {
        print!("{memory}{growth}{whole}{}", throughput::markdown(&rows));
        return Ok(());
    }
    let latencies = latency::measure("");

    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs");
    charts::speedups(&rows, &docs.join("speed.svg"))?;
    charts::tails(&latencies, &docs.join("latency.svg"))?;
    let gigahertz = (1u64 << 40) as f64 / TSC.delta_as_nanos(0, 1 << 40) as f64;
    let mut text = format!("Measured on {} cores, with a TSC of {gigahertz:.2} GHz.\n\n", cores());
    writeln!(text, "![How many times as fast as governor with ahash tickgate is](speed.svg)\n")?;
    write!(text, "{}", throughput::markdown(&rows))?;
    writeln!(text, "### Memory\n\n{memory}\n### Growth\n\n{growth}")?;
    writeln!(text, "### Whole tables\n\n{whole}\n### Latency\n")?;
    writeln!(text, "![Latency by percentile](latency.svg)\n\n{}", latency::markdown(&latencies))?;

    let page = docs.join("performance.md");
    let old = fs::read_to_string(&page)?;
    let parts =
        old.split_once(BEGIN).and_then(|(head, rest)| Some((head, rest.split_once(END)?.1)));
    let (head, tail) = parts.ok_or("docs/performance.md has lost its `generated` marks")?;
    fs::write(page, format!("{head}{BEGIN}{text}{END}{tail}"))?;
    print!("{text}");
    Ok(())
}
