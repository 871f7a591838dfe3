//! Latency over time: a chart in a web page, and a row of small bar charts in text and Markdown.

use super::units::{digits, microseconds};
use super::{Axis, Chart, LineChart, Series, Table};
use crate::engine::Outcome;
use crate::spread::Spread;

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

const MOST_BARS: usize = 16;

/// The points are seconds and microseconds. All trends of a document have the same series.
pub struct Trend {
    pub name: String,
    pub series: Vec<Series>,
}

impl Trend {
    /// The p99 of each interval of several runs, one run after the other.
    pub fn p99_of<'a>(label: &str, runs: impl IntoIterator<Item = &'a Outcome>) -> Series {
        let mut points = Vec::new();
        let mut start = 0.0;
        for run in runs {
            for moment in &run.main.timeline {
                let latency = moment.latency.or(moment.confirm_latency);
                points.extend(latency.map(|latency| (start + moment.seconds, latency.p99_us)));
            }
            start += run.seconds;
        }
        Series {
            name: format!("{label} p99"),
            points,
        }
    }

    pub fn to_chart(&self) -> Chart {
        Chart::Line(LineChart {
            title: format!("Latency over time: {}", self.name),
            x: Axis {
                title: "seconds measured",
                is_logarithmic: false,
                label: digits,
            },
            y: Axis {
                title: "latency",
                is_logarithmic: true,
                label: microseconds,
            },
            series: self.series.clone(),
        })
    }

    pub fn table(trends: &[Self]) -> Option<Table> {
        let names = trends.first()?.series.iter().map(|series| &*series.name);
        let mut table = Table::new(["latency over time"].into_iter().chain(names));
        for trend in trends {
            let cells = trend.series.iter().map(bars);
            table.push(&trend.name, cells);
        }
        Some(table)
    }
}

/// Bars from zero to the highest value. One that stands for several points shows the worst.
fn bars(series: &Series) -> String {
    let Some(spread) = Spread::of(series.points.iter().map(|point| point.1)) else {
        return "-".into();
    };
    let bar = |points: &[(f64, f64)]| {
        let worst = points.iter().map(|point| point.1).fold(0.0, f64::max);
        BARS[(worst / spread.highest * (BARS.len() - 1) as f64).round() as usize]
    };
    let bars = series.points.chunks(spread.count.div_ceil(MOST_BARS));
    let bars: String = bars.map(bar).collect();
    format!("up to {} {bars}", microseconds(spread.highest))
}
