//! Line charts of history. The plot is SVG that stretches to its box, and the labels are HTML, so they never do.

use std::fmt::Write;
use std::time::Duration;

use maud::{Markup, html};

use super::page_request::PageRequest;
use super::widgets::tabs;
use crate::base::Timestamp;
use crate::management::diagnostics::{Point, Trace};
use crate::management::format::{brief, rounded, span};

/// Each with its value in a URL. The first is the default.
const RANGES: [(&str, &str, Duration); 3] = [
    ("1 min", "", Duration::from_mins(1)),
    ("10 min", "10m", Duration::from_mins(10)),
    ("1 hour", "1h", Duration::from_hours(1)),
];
const MAX_STEPS: u32 = 120;
const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 100.0;

/// A label, and what to read.
pub(crate) type Measure = (&'static str, fn(&Point) -> u64);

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

struct Axis {
    now: Timestamp,
    range: Duration,
    /// Never empty, and ending at `now`.
    times: Vec<Timestamp>,
}

/// The rates and the depths of the sum of `traces`, from `since` until `now`.
pub(crate) fn charts(
    visit: &PageRequest,
    traces: &[Trace],
    rates: &[Measure],
    since: Timestamp,
    now: Timestamp,
) -> Markup {
    let (current, _, range) = RANGES
        .into_iter()
        .find(|(_, key, _)| *key == visit.query("range"))
        .unwrap_or(RANGES[0]);
    let step = (range / MAX_STEPS).max(visit.context.config().api.sample_interval);
    let step_millis = step.as_millis() as u64;
    // Steps fall on fixed times, so that a line scrolls and keeps its shape.
    let start = since
        .0
        .max(now.0.saturating_sub(range.as_millis() as u64))
        .min(now.0);
    let inner = ((start + 1).next_multiple_of(step_millis)..now.0).step_by(step_millis as usize);
    let axis = Axis {
        now,
        range,
        times: [start]
            .into_iter()
            .chain(inner)
            .chain([now.0])
            .map(Timestamp)
            .collect(),
    };

    let level = |read, at| {
        traces
            .iter()
            .fold(0.0, |sum, trace| sum + trace.value_at(at, read))
    };
    let rate = |read, at: Timestamp| {
        (level(read, at) - level(read, Timestamp(at.0.saturating_sub(step_millis)))).max(0.0)
            / step.as_secs_f64()
    };
    html! {
        .heading {
            h2 { "History" }
            (tabs("Time range", &RANGES.map(|(title, key, _)| (title, visit.here().with("range", key))), current))
        }
        .columns {
            (axis.chart("Messages a second", rates, rate))
            (axis.chart("Messages queued", &DEPTHS, level))
        }
    }
}

impl Axis {
    fn chart(
        &self,
        title: &str,
        measures: &[Measure],
        value: impl Fn(fn(&Point) -> u64, Timestamp) -> f64,
    ) -> Markup {
        let line = |&(label, read): &Measure| {
            (
                label,
                self.times.iter().map(|&at| value(read, at)).collect(),
            )
        };
        let lines: Vec<(&str, Vec<f64>)> = measures.iter().map(line).collect();
        let top = ceiling(
            lines
                .iter()
                .flat_map(|(_, values)| values)
                .fold(0.0, |top, &value| value.max(top)),
        );
        html! {
            figure.card.chart aria-label=(title) {
                figcaption { (title) }
                dl.legend {
                    @for (label, values) in &lines {
                        div class=(label.to_lowercase()) { dt { (label) } dd { (rounded(values[values.len() - 1])) } }
                    }
                }
                .plot aria-hidden="true" {
                    .levels { @for share in [1.0, 0.5, 0.0] { span { (brief(top * share)) } } }
                    svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" {
                        path.rule d={ "M0 0H" (WIDTH) "M0 " (HEIGHT / 2.0) "H" (WIDTH) "M0 " (HEIGHT) "H" (WIDTH) } {}
                        @for (label, values) in &lines { (self.line(label, values, top)) }
                        @for index in 1..self.times.len() { (self.reading(&lines, index)) }
                    }
                    .times { span { (span(self.range)) " ago" } span { "now" } }
                }
            }
        }
    }

    fn line(&self, label: &str, values: &[f64], top: f64) -> Markup {
        let mut points = String::new();
        for (&at, value) in self.times.iter().zip(values) {
            _ = write!(
                points,
                "{:.1},{:.1} ",
                self.x(at),
                HEIGHT * (1.0 - value / top)
            );
        }
        let left = self.x(self.times[0]);
        html! {
            g class=(label.to_lowercase()) {
                polygon points=(format!("{points}{WIDTH},{HEIGHT} {left:.1},{HEIGHT}")) {}
                polyline points=(points) {}
            }
        }
    }

    /// A strip that tells its values when it is pointed at.
    fn reading(&self, lines: &[(&str, Vec<f64>)], index: usize) -> Markup {
        let (left, right) = (self.x(self.times[index - 1]), self.x(self.times[index]));
        html! {
            rect x=(format!("{left:.1}")) width=(format!("{:.1}", right - left)) height=(HEIGHT) {
                title {
                    (span(self.now.since(self.times[index]))) " ago"
                    @for (label, values) in lines { "\n" (label) ": " (rounded(values[index])) }
                }
            }
        }
    }

    fn x(&self, at: Timestamp) -> f64 {
        WIDTH * (1.0 - self.now.since(at).div_duration_f64(self.range))
    }
}

/// A round number above `highest`, whose half is round too.
fn ceiling(highest: f64) -> f64 {
    let highest = (highest * 1.05).max(2.0);
    let magnitude = 10_f64.powf(highest.log10().floor());
    [2.0, 4.0, 6.0, 8.0]
        .map(|factor| factor * magnitude)
        .into_iter()
        .find(|&top| top >= highest)
        .unwrap_or(10.0 * magnitude)
}
