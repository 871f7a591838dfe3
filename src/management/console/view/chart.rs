//! Line charts of the history of rates and queue depths.
//!
//! The plot is SVG that stretches to its box. The labels are HTML, so that they do not stretch.

use std::time::Duration;

use maud::{Markup, html};

use super::widgets::{clock_time, tabs};
use crate::base::Timestamp;
use crate::management::console::page_request::PageRequest;
use crate::management::diagnostics::{Point, Trace};
use crate::management::format::{brief, rounded};

/// How far back a chart reaches.
#[derive(Clone, Copy)]
struct Range {
    title: &'static str,
    /// The value of the query's `range` that chooses it.
    key: &'static str,
    length: Duration,
}

/// The first is the default.
const RANGES: [Range; 3] = [
    Range {
        title: "1 min",
        key: "",
        length: Duration::from_mins(1),
    },
    Range {
        title: "10 min",
        key: "10m",
        length: Duration::from_mins(10),
    },
    Range {
        title: "1 hour",
        key: "1h",
        length: Duration::from_hours(1),
    },
];
const MAX_STEPS: u32 = 120;
// The size of the plot in SVG's own units.
const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 100.0;

/// The label of a line, and the count that it plots.
pub(crate) type Measure = (&'static str, ReadCount);
type ReadCount = fn(&Point) -> u64;

pub(crate) const RATES: [Measure; 4] = [
    ("Publish", |point| point.published),
    ("Deliver", |point| point.delivered),
    ("Ack", |point| point.acked),
    ("Confirm", |point| point.confirmed),
];
const DEPTHS: [Measure; 2] = [
    ("Ready", |point| point.ready),
    ("Unacked", |point| point.unacked),
];

/// The times at which the lines of a chart have a point.
struct TimeAxis {
    now: Timestamp,
    range: Duration,
    /// Never empty, and ending at `now`.
    times: Vec<Timestamp>,
}

struct Line {
    label: &'static str,
    /// One for each time of the axis.
    values: Vec<f64>,
}

/// A chart of `rates` and one of the queue depths, for the sum of `traces` from `since` to `now`.
pub(crate) fn charts(
    request: &PageRequest,
    traces: &[Trace],
    rates: &[Measure],
    since: Timestamp,
    now: Timestamp,
) -> Markup {
    let range = RANGES
        .into_iter()
        .find(|range| range.key == request.query("range"))
        .unwrap_or(RANGES[0]);
    let step = (range.length / MAX_STEPS).max(request.config().api.sample_interval);
    let axis = TimeAxis::new(since, now, range.length, step);

    let total = |read: ReadCount, at: Timestamp| {
        traces
            .iter()
            .fold(0.0, |sum, trace| sum + trace.value_at(at, read))
    };
    let rate = |read: ReadCount, at: Timestamp| {
        let step_before = Timestamp(at.0.saturating_sub(step.as_millis() as u64));
        let growth = total(read, at) - total(read, step_before);
        growth.max(0.0) / step.as_secs_f64()
    };
    let range_links = RANGES.map(|range| (range.title, request.here().with("range", range.key)));
    html! {
        .heading {
            h2 { "History" }
            (tabs("Time range", &range_links, range.title))
        }
        .columns {
            (axis.chart("Messages a second", &axis.lines(rates, rate)))
            (axis.chart("Messages queued", &axis.lines(&DEPTHS, total)))
        }
    }
}

impl TimeAxis {
    fn new(since: Timestamp, now: Timestamp, range: Duration, step: Duration) -> Self {
        let range_start = now.0.saturating_sub(range.as_millis() as u64);
        let start = since.0.clamp(range_start, now.0);
        // Steps fall on multiples of their length, so that a line scrolls and keeps its shape.
        let step_millis = step.as_millis() as u64;
        let first_step = (start + 1).next_multiple_of(step_millis);
        let steps = (first_step..now.0).step_by(step_millis as usize);

        let mut times = vec![Timestamp(start)];
        times.extend(steps.map(Timestamp));
        times.push(now);
        Self { now, range, times }
    }

    fn lines(
        &self,
        measures: &[Measure],
        value_at: impl Fn(ReadCount, Timestamp) -> f64,
    ) -> Vec<Line> {
        let line = |&(label, read): &Measure| Line {
            label,
            values: self.times.iter().map(|&at| value_at(read, at)).collect(),
        };
        measures.iter().map(line).collect()
    }

    fn chart(&self, title: &str, lines: &[Line]) -> Markup {
        let values = lines.iter().flat_map(|line| &line.values);
        let top = round_ceiling(values.fold(0.0, |highest, &value| value.max(highest)));
        let latest = self.times.len() - 1;
        let grid_lines = format!("M0 0H{WIDTH}M0 {}H{WIDTH}M0 {HEIGHT}H{WIDTH}", HEIGHT / 2.0);
        html! {
            figure.card.chart aria-label=(title) {
                figcaption { (title) }
                dl.legend {
                    @for line in lines {
                        div class=(line.label.to_lowercase()) {
                            dt { (line.label) }
                            dd { (rounded(line.values[latest])) }
                        }
                    }
                }
                .plot aria-hidden="true" {
                    .levels { @for share in [1.0, 0.5, 0.0] { span { (brief(top * share)) } } }
                    svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" {
                        path.rule d=(grid_lines) {}
                        @for line in lines { (self.plot(line, top)) }
                        @for index in 1..self.times.len() { (self.readout(lines, index)) }
                    }
                    .times { @for share in [1.0, 0.5, 0.0] { (clock_time(self.time_before(share).0)) } }
                }
            }
        }
    }

    /// A line, and the shaded area under it. `top` is the value at the upper edge of the plot.
    fn plot(&self, line: &Line, top: f64) -> Markup {
        let mut points = String::new();
        for (&at, value) in self.times.iter().zip(&line.values) {
            let y = HEIGHT * (1.0 - value / top);
            points += &format!("{:.1},{y:.1} ", self.x(at));
        }
        let left = self.x(self.times[0]);
        html! {
            g class=(line.label.to_lowercase()) {
                polygon points=(format!("{points}{WIDTH},{HEIGHT} {left:.1},{HEIGHT}")) {}
                polyline points=(points) {}
            }
        }
    }

    /// An invisible strip over one step. The script shows its time and values when it is pointed at.
    fn readout(&self, lines: &[Line], index: usize) -> Markup {
        let left = self.x(self.times[index - 1]);
        let width = self.x(self.times[index]) - left;
        let values = lines
            .iter()
            .map(|line| format!("{}: {}", line.label, rounded(line.values[index])));
        html! {
            rect x=(format!("{left:.1}")) width=(format!("{width:.1}")) height=(HEIGHT)
                data-time=(self.times[index].0) data-values=(Vec::from_iter(values).join("\n")) {}
        }
    }

    /// The time that lies this share of the range before now.
    fn time_before(&self, share: f64) -> Timestamp {
        Timestamp(
            self.now
                .0
                .saturating_sub(self.range.mul_f64(share).as_millis() as u64),
        )
    }

    fn x(&self, at: Timestamp) -> f64 {
        WIDTH * (1.0 - self.now.since(at).div_duration_f64(self.range))
    }
}

/// A round number a little above `highest`. Its half is round too, since that is labelled as well.
fn round_ceiling(highest: f64) -> f64 {
    let with_headroom = (highest * 1.05).max(2.0);
    let magnitude = 10_f64.powf(with_headroom.log10().floor());
    [2.0, 4.0, 6.0, 8.0]
        .map(|factor| factor * magnitude)
        .into_iter()
        .find(|&top| top >= with_headroom)
        .unwrap_or(10.0 * magnitude)
}
