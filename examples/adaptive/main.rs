//! Draws an adaptive concurrency limit beside a fixed one, while their backend's capacity falls to
//! a quarter and then grows sixfold.
//!
//! `cargo run --example adaptive -- docs/adaptive.svg`

mod simulation;

use std::env;
use std::error::Error;

use plotters::prelude::*;
use simulation::{Backend, PHASE, Second, WORKERS_CHANGE, exponential, run, score};
use tickgate::Concurrency;

const SEED: u64 = 7;
/// The seconds that each point of a line stands for.
const STEP: usize = 5;

/// A title, the top of its axis, and what it plots.
type Panel = (&'static str, f64, fn(&[Second], Backend) -> f64);

const PANELS: [Panel; 3] = [
    ("The limit; the backend has 40 workers, then 10, then 60", 120.0, |span, _| {
        span.iter().map(|second| second.limit).sum::<f64>() / span.len() as f64
    }),
    ("Capacity used, %", 110.0, |span, backend| 100.0 * score(span, backend).0),
    ("Latency, as a multiple of the unloaded latency", 6.0, |span, backend| score(span, backend).1),
];

fn main() -> Result<(), Box<dyn Error>> {
    let path = env::args().nth(1).ok_or("expected where to draw; for example `adaptive.svg`")?;
    let runs = [
        ("Concurrency::new(50)", RGBColor(213, 94, 0), Concurrency::new(50)),
        ("Concurrency::adaptive(1, 1000)", RGBColor(0, 114, 178), Concurrency::adaptive(1, 1_000)),
    ];
    let runs = runs
        .map(|(name, color, limit)| (name, color, run(limit, &WORKERS_CHANGE, exponential, SEED)));

    let page = SVGBackend::new(&path, (800, 660)).into_drawing_area();
    page.fill(&WHITE)?;
    for (nth, (area, (title, top, value))) in
        page.split_evenly((3, 1)).iter().zip(PANELS).enumerate()
    {
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 16))
            .margin(10)
            .x_label_area_size(30)
            .y_label_area_size(40)
            .build_cartesian_2d(0..WORKERS_CHANGE.len() * PHASE, 0.0..top)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .max_light_lines(1)
            .y_label_formatter(&|y| format!("{y:.0}"))
            .y_labels(6)
            .x_desc("Seconds")
            .draw()?;
        for &(name, color, ref seconds) in &runs {
            let spans = (0..).step_by(STEP).zip(seconds.chunks(STEP));
            let points = spans.map(|(at, span)| (at, value(span, WORKERS_CHANGE[at / PHASE])));
            chart
                .draw_series([PathElement::new(Vec::from_iter(points), color.stroke_width(2))])?
                .label(name)
                .legend(move |(x, y)| {
                    PathElement::new([(x, y), (x + 18, y)], color.stroke_width(2))
                });
        }
        if nth == 0 {
            let mut legend = chart.configure_series_labels();
            legend.position(SeriesLabelPosition::UpperMiddle).background_style(WHITE).draw()?;
        }
    }
    page.present()?;

    println!("From a minute after each change:");
    for (name, _, seconds) in &runs {
        for (phase, backend) in seconds.chunks(PHASE).zip(WORKERS_CHANGE) {
            let ((used, latency), workers) = (score(&phase[60..], backend), backend.workers);
            println!(
                "  {name}, {workers} workers: {:.0}% used, {latency:.2}× latency",
                100.0 * used
            );
        }
    }
    Ok(())
}
