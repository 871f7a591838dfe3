//! The report of a single run.

use super::description::describe;
use super::units::{bytes, compact, count, digits, microseconds, or_dash};
use super::{Axis, Chart, Document, LineChart, Series, Table, Trend};
use crate::engine::{Latency, LoadOutcome, Moment, Outage, Outcome, Percentiles};
use crate::spread::Spread;

const LOAD_PREFIXES: [&str; 2] = ["", "background "];

pub fn summarise(outcome: &Outcome) -> Document {
    let mut rates = Table::new(["throughput", "messages/s", "spread", "payload/s"]);
    let mut latencies = Table::new(["latency", "min", "p50", "p90", "p99", "p99.9", "max"]);
    let mut preface = Vec::new();
    let mut notes = Vec::new();
    let mut timelines = Vec::new();
    let mut curves = Vec::new();
    for (load, prefix) in outcome.loads().zip(LOAD_PREFIXES) {
        preface.push(format!("{prefix}load: {}", describe(&load.settings)));
        for (name, rate, points) in stages(load) {
            let name = format!("{prefix}{name}");
            // Only messages are counted, so their size must be known and fixed.
            let payload = (load.settings.publishers > 0 && load.settings.variable_size.is_none())
                .then(|| bytes((rate * load.settings.body_bytes as f64).round()));
            let spread = Spread::of(points.iter().map(|point| point.1));
            rates.rows.push(vec![
                name.clone(),
                count(rate),
                or_dash(spread, |spread| spread.range(compact)),
                payload.unwrap_or_else(|| "-".into()),
            ]);
            timelines.push(Series { name, points });
        }
        for (name, latency) in named_latencies(load) {
            let Latency {
                min_us,
                p50_us,
                p90_us,
                p99_us,
                p99_9_us,
                max_us,
                ..
            } = *latency;
            let cells = [min_us, p50_us, p90_us, p99_us, p99_9_us, max_us].map(microseconds);
            latencies.rows.push(
                [format!("{prefix}{name}")]
                    .into_iter()
                    .chain(cells)
                    .collect(),
            );
            let points = latency
                .curve
                .iter()
                .map(|&(quantile, value)| (1.0 / (1.0 - quantile), value))
                .collect();
            curves.push(Series {
                name: format!("{prefix}{name}"),
                points,
            });
        }
        notes.push(format!("{prefix}messages: {}", account(load)));
        if !outcome.outages.is_empty() || load.totals.redelivered + load.totals.repeated > 0 {
            notes.push(format!(
                "{prefix}without fault: {}",
                account_without_fault(load)
            ));
        }
    }
    notes.extend(outcome.outages.iter().map(describe_outage));
    notes.extend(resources(outcome));
    let ending = if outcome.interrupted {
        ", interrupted"
    } else {
        ""
    };
    preface.push(format!(
        "measured for {} s{ending}",
        digits(outcome.seconds)
    ));

    let mut charts = vec![throughput_chart(timelines)];
    charts.extend((!curves.is_empty()).then(|| latency_chart(curves)));
    Document {
        title: format!(
            "{} on {} ({})",
            outcome.scenario, outcome.broker, outcome.server
        ),
        preface,
        tables: vec![rates, latencies],
        notes,
        problems: outcome.problems().collect(),
        charts,
        trends: [
            trend("end-to-end", &outcome.main, |moment| moment.latency),
            trend("confirm", &outcome.main, |moment| moment.confirm_latency),
        ]
        .into_iter()
        .flatten()
        .collect(),
    }
}

fn trend(
    name: &str,
    load: &LoadOutcome,
    latency_of: fn(&Moment) -> Option<Percentiles>,
) -> Option<Trend> {
    let series = |name: &str, figure: fn(Percentiles) -> f64| {
        let point = |moment: &Moment| Some((moment.seconds, figure(latency_of(moment)?)));
        Series {
            name: name.into(),
            points: load.timeline.iter().filter_map(point).collect(),
        }
    };
    let series = vec![
        series("p50", |latency| latency.p50_us),
        series("p99", |latency| latency.p99_us),
        series("max", |latency| latency.max_us),
    ];
    (!series[0].points.is_empty()).then(|| Trend {
        name: name.into(),
        series,
    })
}

type Points = Vec<(f64, f64)>;

/// The rate, overall and over time, at each point of a message's way that the load has.
fn stages(load: &LoadOutcome) -> impl Iterator<Item = (&'static str, f64, Points)> {
    let settings = &load.settings;
    let publishes = settings.publishers > 0;
    let present = [
        publishes,
        publishes && settings.answer_window().is_some(),
        settings.consumers > 0,
    ];
    (0..3).filter(move |&stage| present[stage]).map(|stage| {
        let points = load
            .timeline
            .iter()
            .map(|moment| (moment.seconds, moment.per_second.named()[stage].1));
        let (name, rate) = load.per_second.named()[stage];
        (name, rate, points.collect())
    })
}

fn named_latencies(load: &LoadOutcome) -> Vec<(String, &Latency)> {
    let mut named = Vec::new();
    for (kind, latency) in [
        ("end-to-end", &load.latency),
        ("confirm", &load.confirm_latency),
    ] {
        let Some(latency) = latency else { continue };
        named.push((kind.to_owned(), latency));
        for (priority, level) in latency.by_priority.iter().enumerate().rev() {
            named.extend(
                level
                    .as_ref()
                    .map(|level| (format!("{kind}, priority {priority}"), level)),
            );
        }
    }
    named
}

fn account(load: &LoadOutcome) -> String {
    let totals = &load.totals;
    let faults = &load.faults;
    let [published, received, duplicated, out_of_order] = [
        totals.published,
        totals.received,
        faults.duplicated,
        faults.out_of_order,
    ]
    .map(|number| count(number as f64));
    let lost = faults.lost.map_or("loss not checked".into(), |lost| {
        format!("{} lost", count(lost as f64))
    });
    format!(
        "{published} published, {received} received; {lost}, {duplicated} duplicated, {out_of_order} out of order"
    )
}

fn account_without_fault(load: &LoadOutcome) -> String {
    let totals = &load.totals;
    let [unconfirmed, repeated, redelivered] =
        [totals.unconfirmed, totals.repeated, totals.redelivered].map(|total| count(total as f64));
    let lost = totals.excused_lost.map_or(String::new(), |lost| {
        format!("{} lost, ", count(lost as f64))
    });
    format!(
        "{unconfirmed} unconfirmed in an outage; {lost}{repeated} repeated, {redelivered} redelivered"
    )
}

fn describe_outage(outage: &Outage) -> String {
    let began = if outage.began_seconds < 0.0 {
        "in the warm-up".into()
    } else {
        format!("at {} s", digits(outage.began_seconds))
    };
    let length = outage.seconds.map_or("until the end".into(), |seconds| {
        format!("for {}", microseconds(seconds * 1e6))
    });
    let Outage {
        connections,
        node,
        reason,
        ..
    } = outage;
    format!("outage {began}, {length}, of {connections} of the connections; {node}: {reason}")
}

fn resources(outcome: &Outcome) -> impl Iterator<Item = String> {
    let own = &outcome.loadgen;
    let cpu = own.cpu_percent;
    let busy = own.busy_percent;
    let broker = outcome.broker_process.map(|used| {
        let each = used.cpu_us_per_message.map_or("-".into(), microseconds);
        let resident = bytes(used.peak_resident_bytes as f64);
        format!(
            "broker: {:.0}% of a core, {each} a message, {resident} resident at most",
            used.cpu_percent
        )
    });
    [format!(
        "load generator: {cpu:.0}% of a core; its busiest thread had work {busy:.0}% of the time"
    )]
    .into_iter()
    .chain(broker)
}

fn throughput_chart(series: Vec<Series>) -> Chart {
    Chart::Line(LineChart {
        title: "Throughput over time".into(),
        x: Axis {
            title: "seconds after the warm-up",
            is_logarithmic: false,
            label: digits,
        },
        y: Axis {
            title: "messages a second",
            is_logarithmic: false,
            label: compact,
        },
        series,
    })
}

fn latency_chart(series: Vec<Series>) -> Chart {
    let percentile = |one_in: f64| format!("{}%", ((100.0 - 100.0 / one_in) * 1e4).round() / 1e4);
    Chart::Line(LineChart {
        title: "Latency by percentile".into(),
        x: Axis {
            title: "percentile",
            is_logarithmic: true,
            label: percentile,
        },
        y: Axis {
            title: "latency",
            is_logarithmic: true,
            label: microseconds,
        },
        series,
    })
}
