//! The two charts of the performance page.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use tickgate_benches::harness::cores;
use tickgate_benches::latency::{self, PERCENTILES};
use tickgate_benches::work::peers::{GOVERNOR, GOVERNOR_AHASH, TICKGATE};

use crate::throughput::Row;

type Drawn = Result<(), Box<dyn Error>>;

const FONT: &str = "sans-serif";
/// Told apart with any kind of colour vision.
const COLOURS: [(&str, RGBColor); 3] = [
    (TICKGATE, RGBColor(0, 158, 115)),
    (GOVERNOR, RGBColor(0, 114, 178)),
    (GOVERNOR_AHASH, RGBColor(230, 159, 0)),
];

/// A bar from 1× for each row that governor is in: to the right where we win, to the left where we lose.
pub fn speedups(rows: &[Row], path: &Path) -> Drawn {
    // Each size has a row of its own in the tables. Only their means are drawn.
    let at_best = |row: &Row| row.speedup(GOVERNOR_AHASH).or(row.speedup(GOVERNOR));
    let single = rows.iter().rev().filter(|row| row.series.is_none());
    let rows: Vec<_> = single.filter_map(|row| Some((&row.label, at_best(row)?))).collect();
    let most = rows.iter().map(|&(_, ratio)| ratio).fold(2.0, f64::max);
    let area = SVGBackend::new(path, (920, 100 + 22 * rows.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let ticks = (-1..=most.log2().ceil() as i32).map(|power| f64::from(power).exp2()).collect();
    let mut chart = ChartBuilder::on(&area)
        .caption("How many times as fast as governor with ahash", (FONT, 22))
        .margin(12)
        .margin_left(370)
        .x_label_area_size(28)
        .build_cartesian_2d(
            (0.5..most * 1.5).log_scale().with_key_points(ticks),
            0.0..rows.len() as f64,
        )?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh()
        .disable_y_axis()
        .label_style((FONT, 15))
        .x_label_formatter(&|ratio| format!("{ratio}×"))
        .draw()?;
    let text = |side| TextStyle::from((FONT, 15)).pos(Pos::new(side, VPos::Center));
    for (nth, (label, _)) in rows.iter().enumerate() {
        let (left, y) = chart.backend_coord(&(0.5, nth as f64 + 0.5));
        area.draw_text(&label.replace('`', ""), &text(HPos::Right), (left - 8, y))?;
    }
    let bars = || rows.iter().enumerate().map(|(nth, &(_, ratio))| (ratio, nth as f64 + 0.5));
    chart.draw_series(bars().map(|(ratio, y)| {
        let (_, colour) = COLOURS[if ratio < 1.0 { 2 } else { 0 }];
        Rectangle::new([(1.0, y + 0.35), (ratio.max(0.5), y - 0.35)], colour.filled())
    }))?;
    let left = text(HPos::Left);
    chart
        .draw_series(bars().map(|(ratio, y)| {
            Text::new(format!("{ratio:.2}"), (ratio.max(1.0) * 1.03, y), &left)
        }))?;
    Ok(area.present()?)
}

/// A panel for each workload, with a thread on every core.
pub fn tails(rows: &[latency::Row], path: &Path) -> Drawn {
    let is_shown =
        |row: &&latency::Row| row.threads == cores() && colour_of(row.contender).is_some();
    let rows: Vec<_> = rows.iter().filter(is_shown).collect();
    let works: Vec<_> = rows.chunk_by(|a, b| a.work == b.work).collect();
    let area = SVGBackend::new(path, (920, 320)).into_drawing_area();
    area.fill(&WHITE)?;
    let area = area.titled(
        &format!("Nanoseconds for one call, timer included, on {} threads", cores()),
        (FONT, 22),
    )?;
    for (panel, rows) in area.split_evenly((1, works.len())).iter().zip(works) {
        let mut chart = ChartBuilder::on(panel)
            .caption(rows[0].work.replace('`', ""), (FONT, 17))
            .margin(8)
            .margin_right(24)
            .x_label_area_size(24)
            .y_label_area_size(48)
            .build_cartesian_2d(0..PERCENTILES.len() - 1, (10.0..50_000.0).log_scale())?;
        let mut mesh = chart.configure_mesh();
        mesh.light_line_style(TRANSPARENT)
            .label_style((FONT, 14))
            .y_label_formatter(&|nanos| format!("{nanos}"));
        mesh.x_labels(PERCENTILES.len())
            .x_label_formatter(&|nth| format!("p{}", PERCENTILES[*nth]))
            .draw()?;
        for row in rows {
            let style = colour_of(row.contender).unwrap_or(BLACK).stroke_width(2);
            let points = PERCENTILES
                .iter()
                .map(|&percentile| row.nanos.value_at_percentile(percentile) as f64)
                .enumerate();
            chart
                .draw_series([PathElement::new(points.collect::<Vec<_>>(), style)])?
                .label(row.contender)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font((FONT, 14))
            .draw()?;
    }
    Ok(area.present()?)
}

fn colour_of(contender: &str) -> Option<RGBColor> {
    COLOURS.iter().find(|(name, _)| *name == contender).map(|(_, colour)| *colour)
}
