//! Restarts a quorum queue that has lost its majority, from its best surviving replica.
//!
//! That replica becomes the founder of a new generation of the queue's Raft group. This can lose
//! confirmed messages, so it must happen only on an operator's explicit request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;

use crate::base::NodeId;
use crate::catalog::{Placement, QueueDef, Vhost};
use crate::definitions::json::Object;
use crate::management::access::rule::{Admin, Admitted, Leased};
use crate::management::cluster::leadership::replicated_queues;
use crate::management::cluster::nodes::{Availability, Nodes};
use crate::management::{Error, RequestContext, Result};
use crate::message::ReplicaReport;
use crate::queues::quorum::{best_replica, is_lossless};

/// How long the replicas get for each step: to report, to seal, and to serve again.
const STEP_TIMEOUT: Duration = Duration::from_secs(8);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    /// Every quorum queue that has no leader.
    AllLeaderless,
    Named {
        vhost: &'a str,
        name: &'a str,
    },
}

pub(crate) struct Recovery<'a> {
    pub(crate) queue: &'a QueueDef,
    /// The error says why this queue cannot be recovered.
    pub(crate) plan: std::result::Result<Plan, String>,
}

/// How a queue's new generation would start.
pub(crate) struct Plan {
    pub(crate) founder: ReplicaReport,
    /// Whether the founder is sure to have every committed entry.
    pub(crate) is_lossless: bool,
    /// The nodes whose replicas were compared.
    reporters: Vec<NodeId>,
}

/// Tells what [`recover`] would do, and changes nothing.
pub(crate) async fn preview<'a>(
    context: &'a Admitted<Admin>,
    target: Target<'_>,
) -> Result<Vec<Recovery<'a>>> {
    survey(context, target).await
}

/// Recovers the queues, provided that `fields` has `"confirm": true`.
pub(crate) async fn recover<'a>(
    context: &'a Admitted<Leased<Admin>>,
    target: Target<'_>,
    fields: &Object,
) -> Result<Vec<Recovery<'a>>> {
    context.require_replica_operations()?;
    if fields.flag("confirm")? != Some(true) {
        return Err(Error::bad_request(
            "this can lose confirmed messages: see what with a GET of this path, and then send \
             {\"confirm\": true}",
        ));
    }
    let mut recoveries = survey(context, target).await?;

    // Sealing stops the replicas. Their logs are compared again once they cannot change, in case a
    // majority came back for a moment.
    for recovery in &recoveries {
        if recovery.plan.is_ok() {
            context.run(recovery.queue.seal_command()).await?;
        }
    }
    let deadline = Instant::now() + STEP_TIMEOUT;
    for recovery in &mut recoveries {
        start_new_generation(context, recovery, deadline).await?;
    }

    let deadline = Instant::now() + STEP_TIMEOUT;
    for recovery in &recoveries {
        if recovery.plan.is_ok() {
            wait_until(deadline, || has_leader(recovery.queue)).await;
        }
    }
    Ok(recoveries)
}

/// Waits for the replicas to seal, names the founder, and updates the plan to what was done.
async fn start_new_generation(
    context: &Admitted<Leased<Admin>>,
    recovery: &mut Recovery<'_>,
    deadline: Instant,
) -> Result<()> {
    let queue = recovery.queue;
    let Ok(first_plan) = &recovery.plan else {
        return Ok(());
    };
    wait_until(deadline, || {
        has_new_generation(context, queue) || sealed_plan(queue, first_plan).is_some()
    })
    .await;
    let plan = sealed_plan(queue, first_plan);
    // Where nothing can be lost, the replicas go on by themselves as soon as they are sealed.
    if has_new_generation(context, queue) {
        return Ok(());
    }
    let Some(plan) = plan else {
        recovery.plan = Err(
            "a replica stopped answering, and the queue stays stopped until this is repeated"
                .into(),
        );
        return Ok(());
    };
    recovery.plan = match context.run(queue.refound_command(plan.founder.node)).await {
        Ok(_) => Ok(plan),
        Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => return Err(error),
        Err(error) => Err(error.reason),
    };
    Ok(())
}

/// Makes a first plan for each targeted queue that has no leader.
async fn survey<'a>(context: &'a RequestContext, target: Target<'_>) -> Result<Vec<Recovery<'a>>> {
    let queues = match target {
        Target::AllLeaderless => replicated_queues(&context.catalog),
        Target::Named { vhost, name } => queues_named(context.vhost(vhost)?, name)?,
    };
    let is_only_target = matches!(target, Target::Named { .. }) && queues.len() == 1;
    let deadline = Instant::now() + STEP_TIMEOUT;
    let mut recoveries = Vec::new();
    for queue in queues {
        if !matches!(queue.placement, Placement::Replicas { .. }) {
            let plan = Err("it is not a quorum queue in a cluster".into());
            recoveries.push(Recovery { queue, plan });
            continue;
        }
        // An election may be under way, or a leader may be about to notice that it is alone.
        let is_leaderless = || queue.metrics.is_leaderless.get() > 0;
        let is_served =
            || has_leader(queue) && context.nodes.availability(queue) == Availability::Running;
        wait_until(deadline, || is_leaderless() || is_served()).await;
        if is_leaderless() {
            let plan = first_plan(&context.nodes, queue);
            recoveries.push(Recovery { queue, plan });
        } else if is_only_target {
            let plan = Err("it has a leader, and needs no recovery".into());
            recoveries.push(Recovery { queue, plan });
        }
    }
    Ok(recoveries)
}

/// A name can stand for a queue, for deleted ones that are draining, and for a delayed exchange.
fn queues_named<'a>(vhost: &'a Vhost, name: &str) -> Result<Vec<&'a Arc<QueueDef>>> {
    let hidden = vhost.draining_queues().chain(vhost.holding_queues());
    let mut queues: Vec<_> = hidden.filter(|queue| &*queue.name == name).collect();
    match vhost.find_queue(name) {
        Ok(queue) => queues.push(queue),
        Err(error) if queues.is_empty() => return Err(error.into()),
        Err(_) => {}
    }
    Ok(queues)
}

/// Whether the catalog or the Raft group counts on `node` for a replica of the queue.
pub(crate) fn expects_replica_on(nodes: &Nodes, queue: &QueueDef, node: NodeId) -> bool {
    queue.placement.nodes().contains(&node) || nodes.is_voter(node, queue)
}

fn first_plan(nodes: &Nodes, queue: &QueueDef) -> std::result::Result<Plan, String> {
    let reports = queue.metrics.reports.load_full().unwrap_or_default();
    for node in nodes.running() {
        let has_reported = reports.iter().any(|report| report.node == node.id);
        if expects_replica_on(nodes, queue, node.id) && !has_reported {
            return Err(format!(
                "node '{}' is up and has not reported its replica, so it may still have a leader: \
                 check its links and its disk, or stop it",
                node.name
            ));
        }
    }
    plan_from(queue, &reports).ok_or_else(|| "no node that is up has a replica with data".into())
}

/// `None` until each replica of the first plan has reported that it is sealed.
fn sealed_plan(queue: &QueueDef, first: &Plan) -> Option<Plan> {
    let reports = queue.metrics.reports.load_full()?;
    let is_sealed = |&node: &NodeId| {
        reports
            .iter()
            .any(|report| report.node == node && report.is_sealed)
    };
    if !first.reporters.iter().all(is_sealed) {
        return None;
    }
    plan_from(queue, &reports)
}

fn plan_from(queue: &QueueDef, reports: &[ReplicaReport]) -> Option<Plan> {
    let founder = best_replica(reports, queue.placement.nodes())?;
    Some(Plan {
        founder: founder.clone(),
        is_lossless: is_lossless(founder, reports, queue.placement.generation().number),
        reporters: reports.iter().map(|report| report.node).collect(),
    })
}

fn has_leader(queue: &QueueDef) -> bool {
    queue.metrics.leader.get() != 0
}

/// Whether the newest catalog has a later generation of the queue than the request's snapshot.
fn has_new_generation(context: &RequestContext, queue: &QueueDef) -> bool {
    let catalog = context.node_state().catalog.snapshot();
    let Some(vhost) = catalog.vhost(&queue.vhost) else {
        return false;
    };
    let generation = |queue: &QueueDef| queue.placement.generation().number;
    let newest = vhost.queue_with_id(&queue.name, queue.queue.id);
    newest.is_some_and(|newest| generation(newest) > generation(queue))
}

async fn wait_until(deadline: Instant, is_done: impl Fn() -> bool) {
    while !is_done() && Instant::now() < deadline {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
