//! `compare`: the same scenarios against several brokers. The brokers take turns within each round,
//! so that a change in the machine's speed affects them all alike.

use anyhow::Result;
use serde::Serialize;

use crate::engine::{self, Observer, Outcome, Plan};
use crate::report::{BarChart, Chart, Document, Table, units};
use crate::scenario::Scenario;
use crate::session::{Session, Status};

#[derive(Serialize)]
struct Row {
    scenario: &'static str,
    summary: &'static str,
    /// A paced scenario is judged by its p99, and any other by its throughput.
    is_paced: bool,
    brokers: Vec<Cell>,
}

/// One scenario on one broker. The figures are medians of its runs, and absent if one of them went
/// wrong.
#[derive(Default, Serialize)]
struct Cell {
    broker: String,
    throughput: Option<f64>,
    p99_us: Option<f64>,
    cpu_us_per_message: Option<f64>,
    peak_resident_bytes: Option<f64>,
    /// How many times better than the first broker.
    ratio: Option<f64>,
    failed: bool,
    runs: Vec<Outcome>,
}

pub fn compare(session: &Session, scenarios: &[Scenario], rounds: u16) -> Result<Status> {
    let plans = scenarios
        .iter()
        .map(|scenario| session.plan(scenario))
        .collect::<Result<Vec<_>>>()?;
    let mut status = Status::Success;
    let mut problems = Vec::new();
    let mut rows = Vec::new();
    for plan in plans.iter().take_while(|_| !session.is_interrupted()) {
        let mut row = Row::new(session, plan);
        for round in 1..=rounds {
            for (broker, cell) in session.brokers.iter().zip(&mut row.brokers) {
                if cell.failed || session.is_interrupted() {
                    continue;
                }
                let label = format!("{} on {}, round {round}", row.scenario, cell.broker);
                let mut progress = session.progress(label.clone());
                let result = engine::run(broker, plan, &mut progress);
                let (run_status, run_problems) = session.judge(&result);
                if run_status > Status::Interrupted {
                    cell.failed = true;
                    if let Some(problem) = run_problems.last() {
                        progress.on_notice(problem);
                    }
                }
                problems.extend(
                    run_problems
                        .iter()
                        .map(|problem| format!("{label}: {problem}")),
                );
                status = status.max(run_status);
                cell.runs.extend(result);
            }
        }
        row.take_medians();
        rows.push(row);
    }
    session.publish(
        &Document {
            problems,
            ..document(session, &rows, rounds)
        },
        &rows,
    )?;
    Ok(status.max(if session.is_interrupted() {
        Status::Interrupted
    } else {
        Status::Success
    }))
}

impl Row {
    fn new(session: &Session, plan: &Plan) -> Self {
        let Scenario {
            name,
            summary,
            load,
            ..
        } = &plan.scenario;
        let cells = session.brokers.iter().map(|broker| Cell {
            broker: broker.address.label.clone(),
            ..Cell::default()
        });
        Self {
            scenario: name,
            summary,
            is_paced: load.rate.is_some(),
            brokers: cells.collect(),
        }
    }

    fn take_medians(&mut self) {
        for cell in self.brokers.iter_mut().filter(|cell| !cell.failed) {
            let whole_runs = || cell.runs.iter().filter(|run| !run.interrupted);
            let median_of = |figure: fn(&Outcome) -> Option<f64>| {
                median(whole_runs().filter_map(figure).collect())
            };
            cell.throughput = median_of(|run| Some(run.main.throughput));
            cell.p99_us = median_of(|run| Some(run.main.furthest_latency()?.p99_us));
            cell.cpu_us_per_message = median_of(|run| run.broker_process?.cpu_us_per_message);
            cell.peak_resident_bytes =
                median_of(|run| Some(run.broker_process?.peak_resident_bytes as f64));
        }
        let score = |cell: &Cell| {
            if self.is_paced {
                cell.p99_us.map(f64::recip)
            } else {
                cell.throughput
            }
        };
        let baseline = score(&self.brokers[0]).filter(|&score| score > 0.0);
        for cell in &mut self.brokers {
            cell.ratio = score(cell)
                .zip(baseline)
                .map(|(score, baseline)| score / baseline);
        }
    }

    fn figure(&self, cell: &Cell) -> String {
        match (cell.p99_us, cell.throughput) {
            _ if cell.failed => "failed".into(),
            (Some(p99), _) if self.is_paced => format!("p99 {}", units::microseconds(p99)),
            (_, Some(throughput)) => format!("{}/s", units::count(throughput)),
            _ => "-".into(),
        }
    }
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some(
        values
            .get(values.len() / 2)?
            .midpoint(values[(values.len() - 1) / 2]),
    )
}

fn document(session: &Session, rows: &[Row], rounds: u16) -> Document {
    let labels: Vec<_> = session
        .brokers
        .iter()
        .map(|broker| broker.address.label.clone())
        .collect();
    let or_dash = |value: Option<f64>, format: fn(f64) -> String| value.map_or("-".into(), format);
    let ratio_headers = labels[1..]
        .iter()
        .map(|label| format!("{label} vs {}", labels[0]));
    let mut figures = Table::new(
        ["scenario".into()]
            .into_iter()
            .chain(labels.clone())
            .chain(ratio_headers),
    );
    let cost_headers = labels
        .iter()
        .flat_map(|label| [format!("{label} CPU/message"), format!("{label} memory")]);
    let mut costs = Table::new(["scenario".into()].into_iter().chain(cost_headers));
    let mut groups = Vec::new();
    for row in rows {
        let name = || [row.scenario.to_owned()].into_iter();
        let cells = || row.brokers.iter();
        let ratios = cells()
            .skip(1)
            .map(|cell| or_dash(cell.ratio, units::ratio));
        figures.rows.push(
            name()
                .chain(cells().map(|cell| row.figure(cell)))
                .chain(ratios)
                .collect(),
        );
        let cost = |cell: &Cell| {
            [
                or_dash(cell.cpu_us_per_message, units::microseconds),
                or_dash(cell.peak_resident_bytes, units::bytes),
            ]
        };
        costs
            .rows
            .push(name().chain(cells().flat_map(cost)).collect());
        let bar = |(index, cell): (usize, &Cell)| match cell.ratio {
            Some(ratio) if index > 0 => (
                ratio,
                format!("{}, {}", units::ratio(ratio), row.figure(cell)),
            ),
            ratio => (ratio.unwrap_or(0.0), row.figure(cell)),
        };
        groups.push((
            row.scenario.to_owned(),
            cells().enumerate().map(bar).collect(),
        ));
    }
    let server = |(index, label): (usize, &String)| {
        Some(format!(
            "{label} is {}",
            rows.iter()
                .find_map(|row| row.brokers[index].runs.first())?
                .server
        ))
    };
    let has_costs = session.brokers[0].pid.is_some();
    Document {
        title: labels.join(" vs "),
        preface: labels.iter().enumerate().filter_map(server).collect(),
        tables: [figures]
            .into_iter()
            .chain(has_costs.then_some(costs))
            .collect(),
        notes: vec![format!(
            "Medians of {rounds}. A ratio above 1 means more throughput or, if paced, a lower p99."
        )],
        problems: Vec::new(),
        charts: vec![Chart::Bar(BarChart {
            title: format!("Speed relative to {}", labels[0]),
            names: labels,
            groups,
        })],
    }
}

#[cfg(test)]
mod tests {
    use super::median;

    #[test]
    fn median_is_the_middle_value_or_the_mean_of_two() {
        assert_eq!(
            [vec![], vec![9.0, 1.0, 2.0], vec![4.0, 1.0]].map(median),
            [None, Some(2.0), Some(2.5)]
        );
    }
}
