//! A run from end to end: declare, connect, load, account for the messages, and remove what was
//! declared.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::audit::Audit;
use super::conclusion::Conclusion;
use super::outcome::Outcome;
use super::process::Process;
use super::shared::Shared;
use super::topology::Topology;
use super::turn::QueueTracker;
use super::worker_pool::WorkerPool;
use super::{RunStatus, Sample, ShardSpacing};
use crate::client::{Broker, Connection};
use crate::scenario::Scenario;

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
    /// How long to wait before each attempt to reconnect. With `None`, a lost connection ends the
    /// run.
    pub recovery_interval: Option<RangeInclusive<Duration>>,
    pub shard_spacing: Option<ShardSpacing>,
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
    let mut control = Connection::open_any(broker, "set-up")?;
    topologies.iter_mut().try_for_each(|topology| {
        topology.declare(&mut control, plan.shard_spacing, check_interrupt)
    })?;
    let server = control.server.clone();
    let first_node = control.node;
    control.close()?;

    let mut node_warnings = Vec::new();
    let nodes = usable_nodes(broker, first_node, &mut node_warnings);
    let shared = Shared::new(run_id, plan, topologies);
    let mut worker_pool = WorkerPool::new(plan, &shared, broker, &nodes)?;
    for (index, topology) in topologies.iter().enumerate() {
        worker_pool.connect(index, topology, check_interrupt)?;
    }
    let mut results = worker_pool.run(process, observer)?;

    let mut audits = None;
    if results.ending.is_orderly {
        match audit(broker, topologies, &shared, &results.trackers) {
            Ok(all) => audits = Some(all),
            Err(error) => results.ending.failure = Some(format!("{error:#}")),
        }
    }
    let conclusion = Conclusion {
        plan,
        shared: &shared,
        results,
        audits,
    };
    let mut outcome = conclusion.into_outcome(broker.label.clone(), server);
    outcome.warnings.append(&mut node_warnings);
    Ok(outcome)
}

/// The nodes that take a connection now. `known` has just taken one.
fn usable_nodes(broker: &Broker, known: usize, warnings: &mut Vec<String>) -> Vec<usize> {
    let is_usable = |&node: &usize| {
        node == known
            || Connection::open_plain(broker, node, "set-up", broker.timeout)
                .and_then(Connection::close)
                .inspect_err(|error| warnings.push(format!("began without a node: {error:#}")))
                .is_ok()
    };
    (0..broker.nodes.len()).filter(is_usable).collect()
}

fn audit(
    broker: &Broker,
    topologies: &[Topology],
    shared: &Shared,
    trackers: &[QueueTracker],
) -> Result<Vec<Audit>> {
    let mut connection = Connection::open_any(broker, "audit")?;
    let mut audits = Vec::new();
    for (index, topology) in topologies.iter().enumerate() {
        let trackers: Vec<_> = trackers
            .iter()
            .filter(|queue| queue.load == index)
            .collect();
        let audit = Audit::of(topology, &shared.loads[index], &trackers, &mut connection);
        audits.push(audit.context("cannot count the messages left in the queues")?);
    }
    connection.close()?;
    Ok(audits)
}

fn remove(broker: &Broker, topologies: &[Topology], keep_queues: bool) -> Result<()> {
    if !topologies.iter().any(Topology::has_made_anything) {
        return Ok(());
    }
    let mut connection = Connection::open_any(broker, "clean-up")?;
    connection.set_timeout(DELETE_TIMEOUT.max(broker.timeout))?;
    topologies
        .iter()
        .try_for_each(|topology| topology.remove(&mut connection, keep_queues))?;
    connection.close()
}
