//! Lets an operator found a quorum queue anew from its best surviving replica. A GET says what that may lose, and a
//! POST with `"confirm": true` does it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::request::{self, ApiRequest, Reply};
use crate::base::NodeId;
use crate::catalog::{Placement, QueueDef, Vhost};
use crate::management::nodes::{Availability, Nodes};
use crate::management::{Error, Result};
use crate::message::ReplicaReport;
use crate::queues::quorum::{best_replica, is_lossless};

/// How long the replicas get to report, and later to serve again.
const PATIENCE: Duration = Duration::from_secs(8);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

const NOTHING_LOST: &str = "Nothing is lost: the remaining replicas have every confirmed message.";
const MAY_BE_LOST: &str = "Confirmed messages that reached only the missing replicas are lost, and acknowledged ones \
                           may be delivered again. Those replicas are erased if their nodes return.";

/// How a queue would be founded anew.
struct Plan {
    founder: ReplicaReport,
    is_lossless: bool,
    reporters: Vec<NodeId>,
}

/// A queue without a leader, and its plan or why it has none.
struct Recovery<'a> {
    queue: &'a QueueDef,
    plan: std::result::Result<Plan, String>,
}

pub(crate) async fn preview(call: ApiRequest) -> Reply {
    let recoveries = survey(&call).await?;
    list(&call, &recoveries, "ready")
}

pub(crate) async fn recover(call: ApiRequest) -> Reply {
    call.require_replica_operations()?;
    if call.body.is_empty() || call.fields()?.flag("confirm")? != Some(true) {
        return Err(Error::bad_request(
            "this can lose confirmed messages: see what with a GET of this path, and then send {\"confirm\": true}",
        ));
    }
    let mut recoveries = survey(&call).await?;
    // The logs are compared again once they cannot change, in case a majority came back for a moment.
    for recovery in recoveries.iter().filter(|recovery| recovery.plan.is_ok()) {
        call.run(recovery.queue.sealing()).await?;
    }
    let deadline = Instant::now() + PATIENCE;
    for recovery in &mut recoveries {
        let Ok(first_plan) = &recovery.plan else {
            continue;
        };
        // Where nothing can be lost, the replicas go on by themselves as soon as they are sealed.
        let has_moved_on = || is_refounded(&call, recovery.queue);
        wait_until(deadline, || {
            has_moved_on() || sealed_plan(recovery.queue, first_plan).is_some()
        })
        .await;
        let sealed = sealed_plan(recovery.queue, first_plan);
        if has_moved_on() {
            continue;
        }
        recovery.plan = match sealed {
            Some(plan) => match call.run(recovery.queue.refounding(plan.founder.node)).await {
                Ok(_) => Ok(plan),
                Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => return Err(error),
                Err(error) => Err(error.reason),
            },
            None => Err(
                "a replica stopped answering, and the queue stays stopped until this is repeated"
                    .into(),
            ),
        };
    }
    let deadline = Instant::now() + PATIENCE;
    for recovery in recoveries.iter().filter(|recovery| recovery.plan.is_ok()) {
        wait_until(deadline, || recovery.queue.metrics.leader.get() != 0).await;
    }
    list(&call, &recoveries, "ok")
}

/// The queue that the path names, or else all that have no leader.
async fn survey(call: &ApiRequest) -> Result<Vec<Recovery<'_>>> {
    let name = call.optional_part("name");
    let queues = match name {
        Some(name) => queues_named(call.own_vhost()?, name)?,
        None => call.replicated_queues(),
    };
    let is_only_one_asked_for = name.is_some() && queues.len() == 1;
    let deadline = Instant::now() + PATIENCE;
    let mut recoveries = Vec::new();
    for queue in queues {
        if !matches!(queue.placement, Placement::Replicas { .. }) {
            recoveries.push(Recovery {
                queue,
                plan: Err("it is not a quorum queue in a cluster".into()),
            });
            continue;
        }
        // An election may be under way, or a leader about to notice that it is alone.
        let is_leaderless = || queue.metrics.is_leaderless.get() > 0;
        let is_served = || {
            queue.metrics.leader.get() != 0
                && call.nodes.availability(queue) == Availability::Running
        };
        wait_until(deadline, || is_leaderless() || is_served()).await;
        if is_leaderless() {
            recoveries.push(Recovery {
                queue,
                plan: first_plan(&call.nodes, queue),
            });
        } else if is_only_one_asked_for {
            recoveries.push(Recovery {
                queue,
                plan: Err("it has a leader, and needs no recovery".into()),
            });
        }
    }
    Ok(recoveries)
}

/// A name can stand for a queue, for deleted ones that are draining, and for a delayed exchange.
fn queues_named<'a>(vhost: &'a Vhost, name: &str) -> Result<Vec<&'a Arc<QueueDef>>> {
    let hidden = vhost.draining_queues().chain(vhost.delay_queues());
    let mut queues: Vec<_> = hidden.filter(|queue| &*queue.name == name).collect();
    match vhost.find_queue(name) {
        Ok(queue) => queues.push(queue),
        Err(error) if queues.is_empty() => return Err(error.into()),
        Err(_) => {}
    }
    Ok(queues)
}

fn first_plan(nodes: &Nodes, queue: &QueueDef) -> std::result::Result<Plan, String> {
    let reports = queue.metrics.reports.load_full().unwrap_or_default();
    for node in nodes.running() {
        let has_replica =
            queue.placement.nodes().contains(&node.id) || nodes.is_voter(node.id, queue);
        if has_replica && reports.iter().all(|report| report.node != node.id) {
            return Err(format!(
                "node '{}' is up and has not reported its replica, so it may still have a leader: \
                 check its links and its disk, or stop it",
                node.name
            ));
        }
    }
    plan(queue, &reports).ok_or_else(|| "no node that is up has a replica with data".into())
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
    plan(queue, &reports)
}

fn plan(queue: &QueueDef, reports: &[ReplicaReport]) -> Option<Plan> {
    let founder = best_replica(reports, queue.placement.nodes())?;
    Some(Plan {
        founder: founder.clone(),
        is_lossless: is_lossless(founder, reports, queue.placement.generation().number),
        reporters: reports.iter().map(|report| report.node).collect(),
    })
}

/// Whether the catalog now has a later generation than `queue` shows.
fn is_refounded(call: &ApiRequest, queue: &QueueDef) -> bool {
    let catalog = call.context.node_state.catalog.snapshot();
    let Some(vhost) = catalog.vhost(&queue.vhost) else {
        return false;
    };
    let number = |def: &QueueDef| def.placement.generation().number;
    let current = vhost.queue_with_id(&queue.name, queue.queue.id);
    current.is_some_and(|current| number(current) > number(queue))
}

async fn wait_until(deadline: Instant, is_done: impl Fn() -> bool) {
    while !is_done() && Instant::now() < deadline {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn list(call: &ApiRequest, recoveries: &[Recovery], success: &str) -> Reply {
    let describe = |Recovery { queue, plan }: &Recovery| {
        let missing: Vec<_> = call
            .nodes
            .down()
            .filter(|node| {
                queue.placement.nodes().contains(&node.id) || call.nodes.is_voter(node.id, queue)
            })
            .map(|node| &*node.name)
            .collect();
        let mut row = json!({ "vhost": queue.vhost, "name": queue.name, "missing": missing });
        match plan {
            Ok(plan) => {
                let founder = call
                    .nodes
                    .all()
                    .iter()
                    .find(|node| node.id == plan.founder.node);
                row["survivor"] = founder.map(|node| &*node.name).into();
                row["messages"] = plan.founder.message_count.into();
                row["lossless"] = plan.is_lossless.into();
                row["consequence"] = if plan.is_lossless {
                    NOTHING_LOST
                } else {
                    MAY_BE_LOST
                }
                .into();
                row["result"] = success.into();
            }
            Err(why) => row["result"] = why.as_str().into(),
        }
        row
    };
    request::json(Value::from_iter(recoveries.iter().map(describe)))
}
