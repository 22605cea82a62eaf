//! The report as a chart: all requests over time, and then those of each limit.

use anyhow::Result;
use indicatif::HumanCount;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::{Report, Traffic, printable};

const WIDTH: u32 = 960;
const HEADER: u32 = 60;
const PANEL: u32 = 210;
const ADMITTED: RGBColor = RGBColor(0x8f, 0xb8, 0xde);
const REFUSED: RGBColor = RGBColor(0xd1, 0x49, 0x2e);
const FAINT: RGBColor = RGBColor(0x55, 0x55, 0x55);
const GRID: RGBColor = RGBColor(0xe4, 0xe4, 0xe4);
const FONT: &str = "sans-serif";
const NAMED_CLIENTS: usize = 3;
const MAX_KEY_CHARS: usize = 30;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

impl Report {
    pub fn svg(&self) -> Result<String> {
        let mut svg = String::new();
        let height = HEADER + PANEL * (1 + self.limits.len() as u32);
        self.draw(SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area())?;
        Ok(svg)
    }

    fn draw(&self, page: Area<'_>) -> Result<()> {
        page.fill(&WHITE)?;
        let (header, body) = page.split_vertically(HEADER);
        self.draw_header(&header)?;
        let panels = body.split_evenly((1 + self.limits.len(), 1));
        let title = format!("All limits: refused {}", self.traffic.share_refused());
        self.draw_panel(&panels[0], &title, "", &self.traffic)?;
        for (panel, limit) in panels[1..].iter().zip(&self.limits) {
            let clients = limit.top.iter().take(NAMED_CLIENTS).map(|client| {
                let mut key = printable(&client.key);
                if let Some((end, _)) = key.char_indices().nth(MAX_KEY_CHARS) {
                    key.replace_range(end.., "…");
                }
                format!("{key} ({})", HumanCount(client.refused))
            });
            let clients = clients.collect::<Vec<_>>().join(", ");
            let most = if clients.is_empty() { clients } else { format!("Most: {clients}") };
            self.draw_panel(panel, &limit.headline(), &most, &limit.traffic)?;
        }
        Ok(page.present()?)
    }

    fn draw_header(&self, header: &Area<'_>) -> Result<()> {
        let (resource, width) = (printable(&self.resource), self.interval_name());
        let title = format!("Requests to {resource} in each {width}");
        header.draw(&Text::new(title, (16, 12), (FONT, 22, FontStyle::Bold)))?;
        let span = format!("{} to {} ({})", self.from, self.to, self.zone_name());
        header.draw(&Text::new(span, (16, 38), faint()))?;
        for (name, color, x) in [("admitted", ADMITTED, 770), ("refused", REFUSED, 865)] {
            header.draw(&Rectangle::new([(x, 15), (x + 12, 27)], color.filled()))?;
            header.draw(&Text::new(name, (x + 18, 16), faint()))?;
        }
        Ok(())
    }

    fn draw_panel(
        &self,
        panel: &Area<'_>,
        title: &str,
        detail: &str,
        traffic: &Traffic,
    ) -> Result<()> {
        panel.draw(&Text::new(title, (16, 10), (FONT, 17, FontStyle::Bold)))?;
        panel.draw(&Text::new(detail, (16, 30), faint()))?;
        let intervals = &traffic.timeline;
        let tallest = intervals.iter().map(|it| it.admitted + it.refused).max().unwrap_or(0);
        let format = match self.interval_seconds {
            ..60 => "%T",
            60..=300 => "%R",
            301..86_400 => "%b %-d %R",
            _ => "%F",
        };
        let mut chart = ChartBuilder::on(panel)
            .margin_top(54)
            .margin_right(40)
            .x_label_area_size(30)
            .y_label_area_size(80)
            .build_cartesian_2d(
                (0..intervals.len()).with_key_points(self.ticks()),
                0..tallest.max(1),
            )?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(1)
            .light_line_style(TRANSPARENT)
            .bold_line_style(GRID)
            .axis_style(FAINT)
            .label_style(faint())
            .y_labels(5)
            .y_label_formatter(&|&count| HumanCount(count).to_string())
            .x_label_formatter(&|&at| intervals[at].start.0.strftime(format).to_string())
            .draw()?;
        // Refusals stand on the axis, where a few of them can be seen and compared.
        let bars = intervals.iter().enumerate().flat_map(|(at, it)| {
            [(it.admitted + it.refused, ADMITTED), (it.refused, REFUSED)]
                .into_iter()
                .filter(|bar| bar.0 > 0)
                .map(move |(top, color)| Rectangle::new([(at, 0), (at + 1, top)], color.filled()))
        });
        chart.draw_series(bars)?;
        Ok(())
    }

    /// The intervals that start at a round local time, up to eight of them.
    fn ticks(&self) -> Vec<usize> {
        let intervals = &self.traffic.timeline;
        let width = self.interval_seconds as usize;
        let round = [1, 5, 10, 30, 60, 300, 600, 1_800, 3_600, 10_800, 21_600, 43_200, 86_400];
        let least = width * intervals.len().div_ceil(8);
        let step =
            round.into_iter().find(|&step| step >= least).unwrap_or(least.next_multiple_of(86_400));
        let is_round = |&at: &usize| {
            let start = &intervals[at].start.0;
            (start.timestamp().as_second() + i64::from(start.offset().seconds())) as usize % step
                < width
        };
        (0..intervals.len()).filter(is_round).collect()
    }
}

fn faint() -> TextStyle<'static> {
    (FONT, 15).into_font().color(&FAINT)
}
