//! `sweep`: one scenario at a rising rate, to show how latency grows with throughput and where a
//! broker falls behind.

use anyhow::{Context, Result, ensure};

use crate::client::Broker;
use crate::engine::{self, Outcome};
use crate::report::units::{compact, count, microseconds, or_dash};
use crate::report::{Axis, Chart, Document, LineChart, Series, Table, Trend};
use crate::scenario::{Load, Scenario};
use crate::session::{Session, Status, Usage, Verdict};

/// A broker has fallen behind once this share of the messages could not be sent.
const GIVEN_OUT: f64 = 0.05;

const MAX_RATE: f64 = 1e9;

#[derive(clap::Args)]
pub struct Steps {
    /// The first rate, in messages a second from all publishers together
    #[arg(long, value_name = "RATE", default_value = "1000")]
    from: f64,
    /// The last rate [default: when the broker falls behind]
    #[arg(long, value_name = "RATE")]
    to: Option<f64>,
    /// What each step multiplies the rate by
    #[arg(long, value_name = "N", default_value = "2")]
    factor: f64,
    /// Exactly these rates
    #[arg(long, value_name = "RATE", value_delimiter = ',', conflicts_with_all = ["from", "to", "factor"])]
    rates: Vec<f64>,
}

impl Steps {
    fn rates(&self) -> Result<Vec<f64>> {
        let to = self.to.unwrap_or(MAX_RATE);
        let mut given = self.rates.iter().chain([&self.from, &to]);
        ensure!(
            given.all(|rate| (1.0..=MAX_RATE).contains(rate)),
            "a rate is from 1 to {}",
            count(MAX_RATE)
        );
        ensure!(self.from <= to, "--from is above --to");
        ensure!(self.factor >= 1.01, "--factor must be at least 1.01");
        let rising = std::iter::successors(Some(self.from), |&rate| {
            (rate < to).then(|| to.min(rate * self.factor))
        });
        Ok(if self.rates.is_empty() {
            rising.collect()
        } else {
            self.rates.clone()
        })
    }
}

pub fn sweep(
    session: &Session,
    brokers: &[Broker],
    scenario: &Scenario,
    steps: &Steps,
) -> Result<Status> {
    let rates = steps.rates().context(Usage)?;
    let mut plan = session.plan(scenario)?;
    check_measurable(&plan.scenario.load).context(Usage)?;
    let mut verdict = Verdict::default();
    let mut runs_by_broker = Vec::new();
    for broker in brokers {
        let mut runs = Vec::new();
        for &rate in rates.iter().take_while(|_| !session.is_interrupted()) {
            plan.scenario.load.rate = Some(rate / plan.scenario.load.publishing_channels() as f64);
            let label = format!("{} on {} at {}/s", scenario.name, broker.label, count(rate));
            let mut progress = session.progress(label);
            let result = engine::run(broker, &plan, &mut progress);
            let has_failed = verdict.add(&result, &progress).is_some();
            let has_given_out = result
                .as_ref()
                .is_ok_and(|run| run.main.shortfall(run.seconds) > GIVEN_OUT);
            runs.extend(result);
            if has_failed || (has_given_out && steps.rates.is_empty()) {
                break;
            }
        }
        runs_by_broker.push(runs);
    }
    let mut document = document(scenario, &runs_by_broker);
    let timing = plan.describe_timing();
    document.preface.push(format!("each step was {timing}"));
    document.problems = verdict.problems;
    let runs = runs_by_broker.iter().flatten();
    let runs: Vec<_> = runs.map(|run| session.stamp(run)).collect();
    session.publish(document, &runs)?;
    Ok(session.worst_of(verdict.status))
}

fn check_measurable(load: &Load) -> Result<()> {
    ensure!(load.publishers > 0, "a sweep needs a publisher");
    ensure!(load.variable_rate.is_none(), "a sweep sets the rate itself");
    ensure!(
        load.consumers > 0 || load.answer_window().is_some(),
        "a sweep needs consumers or confirms to time"
    );
    Ok(())
}

fn document(scenario: &Scenario, runs_by_broker: &[Vec<Outcome>]) -> Document {
    let mut table = Table::new([
        "broker",
        "offered/s",
        "throughput/s",
        "spread",
        "p50",
        "p99",
        "p99.9",
        "max",
    ]);
    let mut preface = Vec::new();
    let mut series = Vec::new();
    let mut over_time = Vec::new();
    for runs in runs_by_broker {
        let Some(first) = runs.first() else { continue };
        preface.push(format!("{} is {}", first.broker, first.server));
        over_time.push(Trend::p99_of(&first.broker, runs));
        let mut points = Vec::new();
        for Outcome { broker, main, .. } in runs {
            let Some(latency) = main.furthest_latency() else {
                continue;
            };
            let offered =
                main.settings.rate.unwrap_or(0.0) * main.settings.publishing_channels() as f64;
            let latencies = [
                latency.p50_us,
                latency.p99_us,
                latency.p99_9_us,
                latency.max_us,
            ]
            .map(microseconds);
            let spread = or_dash(main.throughput_spread, |spread| spread.range(compact));
            let rates = [count(offered), count(main.throughput), spread];
            table.push(broker, rates.into_iter().chain(latencies));
            points.push((main.throughput, latency.p99_us));
        }
        series.push(Series {
            name: first.broker.clone(),
            points,
        });
    }
    let chart = Chart::Line(LineChart {
        title: "p99 latency against throughput".into(),
        x: Axis {
            title: "messages a second",
            is_logarithmic: true,
            label: compact,
        },
        y: Axis {
            title: "p99 latency",
            is_logarithmic: true,
            label: microseconds,
        },
        series,
    });
    let title = format!("{} at a rising rate", scenario.name);
    Document {
        title,
        preface,
        tables: vec![table],
        charts: vec![chart],
        trends: vec![Trend {
            name: "step after step".into(),
            series: over_time,
        }],
        ..Document::default()
    }
}
