//! Adds and removes the replicas of quorum queues, and spreads their leaders.
//!
//! A command changes only where the catalog places a queue. The queue's Raft group then follows in
//! its own time, so a removal waits for the group before it says that a node may be stopped.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use foldhash::HashMap;

use super::membership::{canonical_node_name, member_id};
use crate::base::{Name, NodeId, QueueId};
use crate::catalog::{
    Command, HiddenReplica, MembershipCommand, Outcome, Pattern, Placement, QueueDef,
};
use crate::definitions::commands::one_of;
use crate::definitions::json::Object;
use crate::management::access::rule::{Admin, Admitted, Leased};
use crate::management::cluster::leadership::{self, replicated_queues};
use crate::management::cluster::nodes::majority_of;
use crate::management::cluster::rpc::{self, Request, Response};
use crate::management::{Error, RequestContext, Result};
use crate::message::GroupMembers;

/// How long a Raft group gets for each step of a change to its members.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

const NO_SUCCESSOR: &str =
    "no other replica has caught up yet: keep this one's node running, and ask again";
const STILL_NEEDED: &str = "the replica is to go, but is needed until the others have caught up: \
                            keep its node running, and ask again";

/// The result of adding or removing one queue's replica.
pub(crate) struct ReplicaChange<'a> {
    pub(crate) queue: &'a QueueDef,
    /// How many replicas the catalog names afterwards.
    pub(crate) replica_count: usize,
    pub(crate) failure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Direction {
    Add,
    Remove,
}

/// Gives a queue a replica on the `node` in `fields`.
pub(crate) async fn add(
    context: &Admitted<Leased<Admin>>,
    vhost: &str,
    queue: &str,
    fields: &Object,
) -> Result<()> {
    context.require_replica_operations()?;
    let queue = context.vhost(vhost)?.find_queue(queue)?;
    let node_name = canonical_node_name(fields.required_text("node")?)?;
    let command = replica_command(queue, &node_name, Direction::Add);
    context
        .run(command)
        .await
        .map_err(Error::not_found_as_bad_request)?;
    Ok(())
}

/// Removes a queue's replica from the `node` in `fields`.
pub(crate) async fn remove(
    context: &Admitted<Leased<Admin>>,
    vhost: &str,
    queue: &str,
    fields: &Object,
) -> Result<()> {
    context.require_replica_operations()?;
    let queue = context.vhost(vhost)?.find_queue(queue)?;
    let node_name = canonical_node_name(fields.required_text("node")?)?;
    let node = member_id(context, &node_name).map_err(Error::not_found_as_bad_request)?;
    let is_replicated = matches!(queue.placement, Placement::Replicas { .. });
    if is_replicated && !has_replica_on(queue, node) {
        return Err(Error::bad_request(format!(
            "node '{node_name}' has no replica of queue '{}'",
            queue.name
        )));
    }
    let mut changes = remove_from_node(context, node, &node_name, vec![queue]).await?;
    match changes.pop().and_then(|change| change.failure) {
        Some(why) => Err(Error::bad_request(why)),
        None => Ok(()),
    }
}

/// Gives a node a replica of each queue that `fields` chooses, by `vhost_pattern`, `queue_pattern`
/// and `strategy`.
pub(crate) async fn grow<'a>(
    context: &'a Admitted<Leased<Admin>>,
    node_name: &str,
    fields: &Object,
) -> Result<Vec<ReplicaChange<'a>>> {
    context.require_replica_operations()?;
    let only_even_sized = match fields.text("strategy")?.unwrap_or("all") {
        "all" => false,
        "even" => true,
        other => return Err(one_of("strategy", "all or even", other).into()),
    };
    let patterns = QueuePatterns::parse(fields)?;
    let node_name = canonical_node_name(node_name)?;
    let node = member_id(context, &node_name)?;
    let mut changes = Vec::new();
    for queue in replicated_queues(&context.catalog) {
        let replicas = queue.placement.nodes();
        let fits_strategy = !only_even_sized || replicas.len().is_multiple_of(2);
        if patterns.matches(queue) && fits_strategy && !replicas.contains(&node) {
            changes.push(change_placement(context, queue, &node_name, Direction::Add).await?);
        }
    }
    Ok(changes)
}

/// Removes all replicas from a node.
pub(crate) async fn shrink<'a>(
    context: &'a Admitted<Leased<Admin>>,
    node_name: &str,
) -> Result<Vec<ReplicaChange<'a>>> {
    context.require_replica_operations()?;
    let node_name = canonical_node_name(node_name)?;
    let node = member_id(context, &node_name)?;
    let queues: Vec<_> = replicated_queues(&context.catalog)
        .into_iter()
        .map(Arc::as_ref)
        .filter(|queue| has_replica_on(queue, node))
        .collect();
    remove_from_node(context, node, &node_name, queues).await
}

/// Evens out the leaders of the queues that `fields` chooses, by `vhost_pattern` and
/// `queue_pattern`.
pub(crate) async fn rebalance(context: &Admitted<Leased<Admin>>, fields: &Object) -> Result<()> {
    let patterns = QueuePatterns::parse(fields)?;
    leadership::rebalance(context, |queue| patterns.matches(queue)).await;
    Ok(())
}

/// The queues that would lose their majority if this node stopped, in all vhosts. A replica that is
/// still catching up does not count.
pub(crate) async fn at_minimum_quorum(context: &RequestContext) -> Vec<&Arc<QueueDef>> {
    let mut in_sync_counts = HashMap::default();
    for (_, response) in rpc::ask_all(context, Request::CountReplicasInSync).await {
        if let Response::ReplicasInSync(counts) = response {
            in_sync_counts.extend(counts);
        }
    }
    let nodes = &context.nodes;
    let mut queues = replicated_queues(&context.catalog);
    queues.retain(|queue| {
        if !nodes.is_held_here(queue) {
            // A replica that is being removed is needed for as long as it votes.
            return nodes.is_voter(nodes.me().id, queue);
        }
        let in_sync_count = in_sync_counts.get(&queue.queue.id).copied().unwrap_or(0);
        let usable_count = nodes
            .online_holders(queue)
            .count()
            .min(in_sync_count as usize);
        usable_count <= majority_of(queue.placement.nodes().len())
    });
    queues
}

async fn remove_from_node<'a>(
    context: &Admitted<Leased<Admin>>,
    node: NodeId,
    node_name: &Name,
    queues: Vec<&'a QueueDef>,
) -> Result<Vec<ReplicaChange<'a>>> {
    // The catalog must always name a replica that has the messages, since a queue is deleted with
    // the last one that it names. So first wait for a voter that is to stay. There is nothing to
    // wait for if the queue has one replica: the catalog refuses to remove that.
    let mut on_several_nodes = queues.clone();
    on_several_nodes.retain(|queue| queue.placement.nodes().len() > 1);
    let without_successor = await_groups(on_several_nodes, |queue, group| {
        let is_successor = |other: &NodeId| *other != node && group.is_voter(*other);
        !group.is_joint() && queue.placement.nodes().iter().any(is_successor)
    })
    .await;

    let mut changes = Vec::new();
    let mut leaving = Vec::new();
    for queue in queues {
        let change = if without_successor.contains(&queue.queue.id) {
            ReplicaChange {
                queue,
                replica_count: queue.placement.nodes().len(),
                failure: Some(NO_SUCCESSOR.into()),
            }
        } else {
            change_placement(context, queue, node_name, Direction::Remove).await?
        };
        if change.failure.is_none() {
            leaving.push(queue);
        }
        changes.push(change);
    }

    // Wait until the node is not even a learner. A replica that no longer votes is still needed
    // until the others are sure to remember that.
    let still_member = await_groups(leaving, |_, group| !group.contains(node)).await;
    for change in &mut changes {
        if still_member.contains(&change.queue.queue.id) {
            change.failure = Some(STILL_NEEDED.into());
        }
    }
    Ok(changes)
}

/// Waits up to `CHANGE_TIMEOUT` for the Raft group of each queue to be ready. Returns the queues
/// whose groups are not.
async fn await_groups(
    mut queues: Vec<&QueueDef>,
    is_ready: impl Fn(&QueueDef, &GroupMembers) -> bool,
) -> HashSet<QueueId> {
    let deadline = Instant::now() + CHANGE_TIMEOUT;
    loop {
        queues.retain(|queue| match &*queue.metrics.members.load() {
            Some(group) => !is_ready(queue, group),
            None => true,
        });
        if queues.is_empty() || Instant::now() >= deadline {
            return queues.iter().map(|queue| queue.queue.id).collect();
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// A refusal that concerns only this queue is part of the result, so that the others still get
/// their turn.
async fn change_placement<'a>(
    context: &Admitted<Leased<Admin>>,
    queue: &'a QueueDef,
    node_name: &Name,
    direction: Direction,
) -> Result<ReplicaChange<'a>> {
    let mut change = ReplicaChange {
        queue,
        replica_count: queue.placement.nodes().len(),
        failure: None,
    };
    match context
        .run(replica_command(queue, node_name, direction))
        .await
    {
        Ok(Outcome::Created) => change.replica_count += 1,
        Ok(Outcome::Deleted) => change.replica_count = change.replica_count.saturating_sub(1),
        Ok(_) => {}
        // Without a majority for the catalog, each of the other queues would take as long to fail.
        Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => return Err(error),
        Err(error) => change.failure = Some(error.reason),
    }
    Ok(change)
}

fn replica_command(queue: &QueueDef, node: &Name, direction: Direction) -> Command {
    let vhost = queue.vhost.clone();
    let node = node.clone();
    // A hidden queue can share its name with another, so its command also has its id.
    if queue.is_hidden() {
        return Command::SetHiddenReplica(HiddenReplica {
            vhost,
            name: queue.name.clone(),
            id: queue.queue.id,
            node,
            is_wanted: direction == Direction::Add,
        });
    }
    let queue = queue.name.clone();
    Command::Membership(match direction {
        Direction::Add => MembershipCommand::AddReplica { vhost, queue, node },
        Direction::Remove => MembershipCommand::DeleteReplica { vhost, queue, node },
    })
}

/// Also true of a replica that is still being added or removed.
fn has_replica_on(queue: &QueueDef, node: NodeId) -> bool {
    let group = queue.metrics.members.load();
    let is_in_group = group.as_ref().is_some_and(|group| group.contains(node));
    is_in_group || queue.placement.nodes().contains(&node)
}

/// Chooses queues by regular expressions. One that is absent matches every name.
struct QueuePatterns {
    vhost: Pattern,
    queue: Pattern,
}

impl QueuePatterns {
    fn parse(fields: &Object) -> Result<Self> {
        Ok(Self {
            vhost: Pattern::new(fields.text("vhost_pattern")?.unwrap_or(".*"))?,
            queue: Pattern::new(fields.text("queue_pattern")?.unwrap_or(".*"))?,
        })
    }

    fn matches(&self, queue: &QueueDef) -> bool {
        self.vhost.matches(queue.vhost.as_bytes()) && self.queue.matches(queue.name.as_bytes())
    }
}
