//! A run from end to end: declare, connect, load, account for the messages, and remove what was
//! declared.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::audit::Audit;
use super::outcome::{BrokerUse, Faults, Outcome, OwnUse, Totals};
use super::process::Process;
use super::shared::{Shared, nanos, seconds};
use super::topology::Topology;
use super::worker_pool::{LoadConnections, WorkerPool, WorkerResults};
use super::{RunStatus, Sample};
use crate::client::{Broker, Connection};
use crate::scenario::Scenario;

/// A worker that has work for this much of the time may be what limits the rate.
const BUSY_PERCENT: f64 = 90.0;

/// Deleting a long queue can take a broker far longer than any other request.
const DELETE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Plan {
    pub scenario: Scenario,
    pub warm_up: Duration,
    /// After the warm-up. `None` leaves the end to a count of messages or an interrupt.
    pub duration: Option<Duration>,
    pub interval: Duration,
    /// How long before a paced message is due its worker stops sleeping.
    pub spin: Duration,
    pub threads: usize,
    pub keep_queues: bool,
}

impl Plan {
    /// How long a run lasts, in words.
    pub fn describe_timing(&self) -> String {
        let warm_up = self.warm_up.as_secs_f64();
        match self.duration.map(|duration| duration.as_secs_f64()) {
            Some(duration) => format!("measured for {duration} s after {warm_up} s of warm-up"),
            None => format!("measured to its end after {warm_up} s of warm-up"),
        }
    }
}

/// Is told the progress of a run, and may interrupt it.
pub trait Observer {
    fn on_status(&mut self, status: RunStatus);
    fn on_sample(&mut self, sample: &Sample);
    fn on_notice(&mut self, text: &str);
    fn is_interrupted(&self) -> bool;
}

/// An error means that the load never started. Whatever goes wrong later is in the outcome.
pub fn run(broker: &Broker, plan: &Plan, observer: &mut dyn Observer) -> Result<Outcome> {
    let run_id = fastrand::u32(..);
    let mut topologies: Vec<_> = (plan.scenario.loads().zip(["", "-background"]))
        .map(|(load, suffix)| Topology::new(load.clone(), format!("loadgen-{run_id:08x}{suffix}")))
        .collect();
    let result = apply_load(broker, plan, run_id, &mut topologies, observer);
    if let Err(error) = remove(broker, &topologies, plan.keep_queues) {
        let name = plan
            .scenario
            .load
            .queue_name
            .clone()
            .unwrap_or_else(|| format!("loadgen-{run_id:08x}-*"));
        observer.on_notice(&format!("'{name}' may be left on the broker: {error:#}"));
    }
    result
}

fn apply_load(
    broker: &Broker,
    plan: &Plan,
    run_id: u32,
    topologies: &mut [Topology],
    observer: &mut dyn Observer,
) -> Result<Outcome> {
    let check_interrupt = || {
        ensure!(
            !observer.is_interrupted(),
            "interrupted before the run began"
        );
        Ok(())
    };
    let process = broker.pid.map(Process::find).transpose()?;
    let mut control = Connection::open(broker, "set-up")?;
    topologies
        .iter_mut()
        .try_for_each(|topology| topology.declare(&mut control, check_interrupt))?;
    let server = control.server.clone();
    control.close()?;

    let shared = Shared::new(run_id, plan, topologies);
    let mut worker_pool = WorkerPool::new(plan, &shared)?;
    for (index, topology) in topologies.iter().enumerate() {
        worker_pool.assign(
            index,
            topology,
            LoadConnections::open(broker, &topology.load, check_interrupt)?,
        )?;
    }
    let mut results = worker_pool.run(broker, process, observer)?;

    let audits = results
        .ending
        .is_orderly
        .then(|| audit(broker, topologies, &shared))
        .transpose();
    let audits = audits.unwrap_or_else(|error| {
        results.ending.failure = Some(format!("{error:#}"));
        None
    });
    Ok(conclude(
        broker,
        plan,
        server,
        &shared,
        results,
        audits.as_deref(),
    ))
}

fn audit(broker: &Broker, topologies: &[Topology], shared: &Shared) -> Result<Vec<Audit>> {
    let mut connection = Connection::open(broker, "audit")?;
    let audits = topologies
        .iter()
        .zip(&shared.loads)
        .map(|(topology, shared)| Audit::of(topology, shared, &mut connection));
    let audits = audits
        .collect::<Result<_>>()
        .context("cannot count the messages left in the queues")?;
    connection.close()?;
    Ok(audits)
}

fn remove(broker: &Broker, topologies: &[Topology], keep_queues: bool) -> Result<()> {
    if !topologies.iter().any(Topology::has_made_anything) {
        return Ok(());
    }
    let mut connection = Connection::open(broker, "clean-up")?;
    connection.set_timeout(DELETE_TIMEOUT.max(broker.timeout))?;
    topologies
        .iter()
        .try_for_each(|topology| topology.remove(&mut connection, keep_queues))?;
    connection.close()
}

fn conclude(
    broker: &Broker,
    plan: &Plan,
    server: String,
    shared: &Shared,
    WorkerResults {
        ending,
        thread_times,
        trackers,
    }: WorkerResults,
    audits: Option<&[Audit]>,
) -> Outcome {
    let end = if ending.has_completed_count {
        ending.measurements[0].last_counted()
    } else {
        shared.stop_at()
    };
    let length = end.saturating_sub(shared.measure_from);
    let mut loads =
        plan.scenario
            .loads()
            .zip(&shared.loads)
            .enumerate()
            .map(|(index, (load, counts))| {
                let mut faults = Faults {
                    lost: audits.map(|audits| audits[index].lost),
                    ..Faults::default()
                };
                let mut gaps = 0;
                for (_, tracker) in trackers.iter().filter(|(owner, _)| *owner == index) {
                    faults.duplicated += tracker.duplicated;
                    faults.out_of_order += tracker.out_of_order;
                    gaps += tracker.gaps_outside(shared.run_id);
                }
                let published = counts.published.get();
                let received = counts.received.get();
                let nacked = counts.nacked.get();
                let totals = Totals {
                    published,
                    received,
                    nacked,
                    gaps,
                    unsent: 0,
                };
                ending.measurements[index].conclude(
                    load,
                    length,
                    nanos(plan.interval),
                    totals,
                    faults,
                )
            });
    let main = loads.next().expect("a scenario has a load");
    let background = loads.next();
    let throughput = main.throughput + background.as_ref().map_or(0.0, |load| load.throughput);
    let per_message = |used: BrokerUse| BrokerUse {
        cpu_us_per_message: (throughput > 0.0).then(|| used.cpu_percent * 1e4 / throughput),
        ..used
    };
    let undelivered: u64 = audits
        .into_iter()
        .flatten()
        .map(|audit| audit.undelivered)
        .sum();
    let stall = (undelivered > 0)
        .then(|| format!("the broker stopped delivering with {undelivered} messages queued"));
    let mut outcome = Outcome {
        scenario: plan.scenario.name,
        broker: broker.label.clone(),
        server,
        seconds: seconds(length),
        main,
        background,
        loadgen: OwnUse::of(&thread_times),
        broker_process: ending.broker_use.map(per_message),
        warnings: Vec::new(),
        failure: ending.failure.or(stall),
        interrupted: ending.is_interrupted,
    };
    outcome.warnings = warnings(&outcome, ending.blocked_for, audits);
    outcome
}

/// The reasons why the figures may mislead.
fn warnings(
    outcome: &Outcome,
    blocked_for: Option<String>,
    audits: Option<&[Audit]>,
) -> Vec<String> {
    let main = &outcome.main;
    let busy = outcome.loadgen.busy_percent;
    let mut warnings = Vec::from_iter(
        blocked_for.map(|reason| format!("the broker blocked publishing: {reason}")),
    );
    if busy >= BUSY_PERCENT {
        warnings.push(format!(
            "the load generator was busy {busy:.0}% of the time and may be the bottleneck; try more --threads"
        ));
    }
    if main.shortfall(outcome.seconds) > 0.01 {
        let unsent = main.totals.unsent;
        warnings.push(format!(
            "the rate was not reached: {unsent} messages were never sent, and latencies are lower bounds"
        ));
    }
    if main.totals.nacked > 0 {
        warnings.push(format!(
            "the broker refused {} messages with basic.nack",
            main.totals.nacked
        ));
    }
    if main.totals.gaps > 0 {
        let gaps = main.totals.gaps;
        warnings.push(format!(
            "{gaps} messages of an earlier run were skipped: lost, or left to another consumer"
        ));
    }
    if audits.is_some_and(|audits| audits.iter().any(|audit| audit.is_partial)) {
        warnings.push("a queue has other consumers, so it was not checked for loss".into());
    }
    if outcome.seconds == 0.0 {
        warnings.push("the run ended during its warm-up, so nothing was measured".into());
    }
    warnings
}
