//! The figures of a run as three charts in one SVG picture.

use plotters::coord::Shift;
use plotters::prelude::*;
use rfabric::raw::Printable;

use super::report::Row;
use crate::Result;
use crate::output::{bytes, scaled};

/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

const FONT: &str = "sans-serif";

struct Chart {
    title: &'static str,
    figure: fn(&Row) -> f64,
    /// A second, dashed line.
    tail: Option<fn(&Row) -> f64>,
    units: &'static [&'static str],
}

const CHARTS: [Chart; 3] = [
    Chart {
        title: "Latency: median, and 99th percentile dashed",
        figure: |row| row.latency_us.p50 * 1e3,
        tail: Some(|row| row.latency_us.p99 * 1e3),
        units: &["ns", "µs", "ms", "s"],
    },
    Chart {
        title: "Messages per second",
        figure: |row| row.messages_per_second,
        tail: None,
        units: &["", "k", "M", "G"],
    },
    Chart {
        title: "Bandwidth",
        figure: |row| row.bytes_per_second,
        tail: None,
        units: &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"],
    },
];

pub fn draw(rows: &[Row]) -> Result<String> {
    let mut lines: Vec<(String, Vec<&Row>)> = Vec::new();
    for row in rows {
        let name = Printable(&format!("{}, {}", row.provider, row.library)).to_string();
        match lines.iter_mut().find(|(known, _)| *known == name) {
            Some((_, points)) => points.push(row),
            None => lines.push((name, vec![row])),
        }
    }
    lines.iter_mut().for_each(|(_, points)| points.sort_by_key(|row| row.bytes));

    let mut svg = String::new();
    let picture = SVGBackend::with_string(&mut svg, (1380, 440)).into_drawing_area();
    picture.fill(&WHITE)?;
    for (chart, area) in CHARTS.iter().zip(picture.split_evenly((1, CHARTS.len()))) {
        chart.draw(&area, rows, &lines)?;
    }
    picture.present()?;
    drop(picture);
    Ok(svg)
}

/// The least and the greatest.
fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, f64::MIN), |(least, most), value| (least.min(value), most.max(value)))
}

impl Chart {
    fn draw(
        &self,
        area: &DrawingArea<SVGBackend<'_>, Shift>,
        rows: &[Row],
        lines: &[(String, Vec<&Row>)],
    ) -> Result<()> {
        let (smallest, largest) = extent(rows.iter().map(|row| row.bytes as f64));
        let (low, high) = extent([self.figure].into_iter().chain(self.tail).flat_map(|figure| rows.iter().map(figure)));
        let decade = |exponent: f64| 10f64.powf(exponent);
        let sizes = (smallest / 1.5..largest * 1.5).log_scale().base(2.0);
        let figures = (decade(low.max(1e-3).log10().floor())..decade(high.log10().floor() + 1.0)).log_scale();
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, (FONT, 20))
            .margin(14)
            .x_label_area_size(42)
            .y_label_area_size(68)
            .build_cartesian_2d(sizes, figures)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.1))
            .label_style((FONT, 15))
            .x_labels(7)
            .x_desc("message size")
            .x_label_formatter(&|size| bytes(size.round() as u64))
            .y_label_formatter(&|figure| scaled(figure.round(), 1e3, self.units))
            .draw()?;
        for ((name, rows), colour) in lines.iter().zip(COLOURS.iter().cycle()) {
            let points =
                |figure: fn(&Row) -> f64| Vec::from_iter(rows.iter().map(|row| (row.bytes as f64, figure(row))));
            let style = colour.filled().stroke_width(2);
            let line = chart.draw_series(LineSeries::new(points(self.figure), style).point_size(2))?;
            line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
            if let Some(tail) = self.tail {
                chart.draw_series(DashedLineSeries::new(points(tail), 4, 4, colour.stroke_width(1)))?;
            }
        }
        if self.tail.is_some() {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::UpperLeft)
                .background_style(WHITE.mix(0.8))
                .label_font((FONT, 15))
                .draw()?;
        }
        Ok(())
    }
}
