//! The report of `scale`.

use super::placement::Sharing;
use super::{ScaleOptions, Step};
use crate::cpus;
use crate::engine::Plan;
use crate::report::units::{self, or_dash};
use crate::report::{
    Axis, Chart, Document, LineChart, Series, Table, Trend, describe, describe_rounds,
};
use crate::spread::{Spread, median};

pub fn document(steps: &[Step], plan: &Plan, options: &ScaleOptions) -> Document {
    let first_run = steps.iter().find_map(|step| step.medians.runs.first());
    let server = first_run.map_or("Lepus", |run| &run.server);
    let trend = |step: &Step| Trend {
        name: units::plural(step.shards.into(), "shard"),
        series: vec![Trend::p99_of("Lepus", &step.medians.runs)],
    };
    Document {
        title: format!(
            "{} on {server}, by the number of shards",
            plan.scenario.name
        ),
        preface: vec![
            format!("load: {}", describe(&plan.scenario.load)),
            describe_rounds(options.rounds, plan),
        ],
        tables: vec![figures(steps), resources(steps)],
        notes: notes(steps),
        problems: Vec::new(),
        charts: vec![
            chart(
                steps,
                "Throughput",
                "messages a second",
                units::compact,
                |step| step.medians.throughput,
            ),
            chart(
                steps,
                "The broker's CPU time",
                "for each message",
                units::microseconds,
                |step| step.medians.cpu_us_per_message,
            ),
        ],
        trends: steps.iter().map(trend).collect(),
    }
}

fn figures(steps: &[Step]) -> Table {
    let mut table = Table::new([
        "shards",
        "busy",
        "messages/s",
        "spread",
        "ratio",
        "CPU/message",
        "spread",
    ]);
    for step in steps {
        let medians = &step.medians;
        let throughput = if medians.failed {
            "failed".into()
        } else {
            or_dash(medians.throughput, units::count)
        };
        let costs = medians
            .runs
            .iter()
            .filter(|run| !run.interrupted && !medians.failed);
        let costs = Spread::of(costs.filter_map(|run| run.broker_process?.cpu_us_per_message));
        let cells = [
            or_dash(step.busy_shards, |busy| busy.to_string()),
            throughput,
            or_dash(medians.throughput_spread, |spread| {
                spread.range(units::compact)
            }),
            or_dash(step.ratio, units::ratio),
            or_dash(medians.cpu_us_per_message, units::microseconds),
            or_dash(costs, |spread| spread.range(units::microseconds)),
        ];
        table.push(&step.shards.to_string(), cells);
    }
    table
}

fn resources(steps: &[Step]) -> Table {
    let mut table = Table::new([
        "shards",
        "broker's CPUs",
        "% of a core",
        "memory",
        "load's CPUs",
        "% of a core",
    ]);
    for step in steps {
        let load_use = median(step.medians.runs.iter().map(|run| run.loadgen.cpu_percent));
        let cells = [
            cpus::describe(&step.placement.broker_cpus),
            or_dash(step.medians.cpu_percent, units::percent),
            or_dash(step.medians.peak_resident_bytes, units::bytes),
            cpus::describe(&step.placement.load_cpus),
            or_dash(load_use, units::percent),
        ];
        table.push(&step.shards.to_string(), cells);
    }
    table
}

fn notes(steps: &[Step]) -> Vec<String> {
    let note = |applies: fn(&Step) -> bool, text: &str| {
        let steps = steps
            .iter()
            .filter(|step| step.medians.throughput.is_some());
        let counts: Vec<_> = steps
            .filter(|step| applies(step))
            .map(|step| step.shards.to_string())
            .collect();
        (!counts.is_empty()).then(|| format!("At a shard count of {}, {text}", counts.join(" or ")))
    };
    let notes = [
        note(
            |step| step.placement.sharing == Sharing::Cpus,
            "no CPU was left for the load, so it shared the broker's. That throughput understates \
             the broker.",
        ),
        note(
            |step| step.placement.sharing == Sharing::Cores,
            "the load ran on the other hardware threads of the broker's cores.",
        ),
        note(
            |step| usize::from(step.shards) > step.placement.broker_cpus.len(),
            "some shards shared a CPU.",
        ),
    ];
    notes.into_iter().flatten().collect()
}

/// Steps in which the load took CPU from the broker have a line of their own.
fn chart(
    steps: &[Step],
    title: &str,
    unit: &'static str,
    label: fn(f64) -> String,
    figure: fn(&Step) -> Option<f64>,
) -> Chart {
    let series = |(sharing, name): (Sharing, &str)| Series {
        name: name.into(),
        points: steps
            .iter()
            .filter(|step| step.placement.sharing == sharing)
            .filter_map(|step| Some((step.shards.into(), figure(step)?)))
            .collect(),
    };
    let series = [
        (Sharing::Nothing, "load on other cores"),
        (Sharing::Cores, "load on the same cores"),
        (Sharing::Cpus, "load on the same CPUs"),
    ]
    .map(series);
    Chart::Line(LineChart {
        title: format!("{title} by the number of shards"),
        x: Axis {
            title: "shards",
            is_logarithmic: false,
            label: units::digits,
        },
        y: Axis {
            title: unit,
            is_logarithmic: false,
            label,
        },
        series: series
            .into_iter()
            .filter(|series| !series.points.is_empty())
            .collect(),
    })
}
