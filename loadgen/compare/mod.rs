//! `compare`: the same scenarios against several brokers, and perhaps the floor. They take turns
//! within each round, so that a change in the machine's speed affects them all alike.

mod report;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::client::Broker;
use crate::engine::{self, Plan};
use crate::floor::{Floor, FloorFigures, Pattern};
use crate::medians::Medians;
use crate::scenario::Scenario;
use crate::session::{Session, Status, Usage, Verdict};

#[derive(Serialize)]
struct Row {
    scenario: &'static str,
    summary: &'static str,
    /// A paced scenario is judged by its p99, and any other by its throughput.
    is_paced: bool,
    brokers: Vec<Cell>,
    #[serde(skip_serializing_if = "Option::is_none")]
    floor: Option<FloorFigures>,
}

/// One scenario on one broker.
#[derive(Default, Serialize)]
struct Cell {
    broker: String,
    /// How many times better than the first broker.
    ratio: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ratio_to_floor: Option<f64>,
    #[serde(flatten)]
    medians: Medians,
}

pub struct Comparison<'a> {
    pub session: &'a Session,
    pub brokers: &'a [Broker],
    pub floor: Option<Floor>,
    pub rounds: u16,
}

impl Comparison<'_> {
    pub fn run(&self, scenarios: &[Scenario]) -> Result<Status> {
        let session = self.session;
        let mut plans = Vec::new();
        let mut patterns = Vec::new();
        for scenario in scenarios {
            let plan = session.plan(scenario)?;
            let pattern = self.floor.as_ref().map(|_| Pattern::of(&plan));
            patterns.push(pattern.transpose().context(Usage)?);
            plans.push(plan);
        }
        let mut verdict = Verdict::default();
        let mut rows = Vec::new();
        for (plan, pattern) in plans.iter().zip(&patterns) {
            if !session.is_interrupted() {
                rows.push(self.measure(plan, pattern.as_ref(), &mut verdict));
            }
        }
        let mut document = report::document(self, &rows, &plans[0]);
        document.problems = verdict.problems;
        let rows: Vec<_> = rows.iter().map(|row| session.stamp(row)).collect();
        session.publish(document, &rows)?;
        Ok(session.worst_of(verdict.status))
    }

    fn measure(&self, plan: &Plan, pattern: Option<&Pattern>, verdict: &mut Verdict) -> Row {
        let session = self.session;
        let name = plan.scenario.name;
        let cell = |broker: &Broker| Cell {
            broker: broker.label.clone(),
            ..Cell::default()
        };
        let mut cells: Vec<_> = self.brokers.iter().map(cell).collect();
        let mut floor_runs = Vec::new();
        for round in 1..=self.rounds {
            for (broker, cell) in self.brokers.iter().zip(&mut cells) {
                if cell.medians.failed || session.is_interrupted() {
                    continue;
                }
                let label = format!("{name} on {}, round {round}", cell.broker);
                let mut progress = session.progress(label);
                let result = engine::run(broker, plan, &mut progress);
                cell.medians.add(result, &mut progress, verdict);
            }
            if let Some((floor, pattern)) = self.floor.as_ref().zip(pattern) {
                match floor.measure(session, pattern, name, round) {
                    Ok(run) => floor_runs.extend(run),
                    Err(error) => verdict.fail(&format!("{name} on the floor"), &error),
                }
            }
        }
        let mut row = Row {
            scenario: name,
            summary: plan.scenario.summary,
            is_paced: plan.scenario.load.is_paced(),
            brokers: cells,
            floor: FloorFigures::of(floor_runs),
        };
        row.conclude();
        row
    }
}

impl Row {
    fn conclude(&mut self) {
        for cell in &mut self.brokers {
            cell.medians.conclude();
        }
        let score = |throughput: Option<f64>, p99_us: Option<f64>| {
            if self.is_paced {
                p99_us.map(f64::recip)
            } else {
                throughput
            }
        };
        let score_of = |cell: &Cell| score(cell.medians.throughput, cell.medians.p99_us);
        let first = score_of(&self.brokers[0]);
        let floor = self.floor.as_ref();
        let floor = floor.and_then(|floor| score(Some(floor.throughput), floor.p99_us));
        let ratio = |score: Option<f64>, baseline: Option<f64>| {
            Some(score? / baseline.filter(|&baseline| baseline > 0.0)?)
        };
        for cell in &mut self.brokers {
            cell.ratio = ratio(score_of(cell), first);
            cell.ratio_to_floor = ratio(score_of(cell), floor);
        }
    }
}
