//! Moves the leadership of quorum queues between nodes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::nodes::Nodes;
use super::rpc::{self, Request};
use crate::base::NodeId;
use crate::catalog::{Catalog, Placement, QueueDef};
use crate::management::{ManagementState, RequestContext};

/// A replica that cannot catch up in this time stays a follower.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

struct Transfer<'a> {
    queue: &'a QueueDef,
    from: NodeId,
    to: NodeId,
}

impl Transfer<'_> {
    /// Whether this node knows of a new leader. The metric is 0 while it knows of none.
    fn is_done(&self) -> bool {
        let leader = self.queue.metrics.leader.get();
        leader != 0 && leader != self.from.0
    }
}

/// Moves each queue that this drained node leads to a replica on a node that is up and not drained.
pub(crate) async fn transfer_all_from_this_node(context: &RequestContext) {
    // `context.nodes` was taken before the node was drained.
    let nodes = Nodes::of(context.node_state());
    let transfers = plan(&nodes, &context.catalog, |queue| nodes.runs_here(queue));
    carry_out(&context.state, transfers).await;
}

/// Evens out how many queues each node leads, moving only the chosen queues.
pub(crate) async fn rebalance(context: &RequestContext, is_chosen: impl Fn(&QueueDef) -> bool) {
    let transfers = plan(&context.nodes, &context.catalog, is_chosen);
    carry_out(&context.state, transfers).await;
}

/// The queues that have a Raft group, hidden ones included.
pub(crate) fn replicated_queues(catalog: &Catalog) -> Vec<&Arc<QueueDef>> {
    catalog
        .all_queues()
        .filter(|queue| matches!(queue.placement, Placement::Replicas { .. }))
        .collect()
}

/// Gives each chosen queue to its replica that leads the fewest queues, if that narrows the gap
/// between the two nodes or the leader is drained.
fn plan<'a>(
    nodes: &Nodes,
    catalog: &'a Catalog,
    is_chosen: impl Fn(&QueueDef) -> bool,
) -> Vec<Transfer<'a>> {
    let mut led_counts: HashMap<NodeId, usize> =
        nodes.all().iter().map(|node| (node.id, 0)).collect();
    let mut chosen = Vec::new();
    for queue in replicated_queues(catalog) {
        if let Some(leader) = nodes.server(queue) {
            *led_counts.entry(leader.id).or_default() += 1;
            if is_chosen(queue) {
                chosen.push((queue, leader));
            }
        }
    }

    let mut transfers = Vec::new();
    for (queue, leader) in chosen {
        let Some(transferee) = nodes
            .online_holders(queue)
            .filter(|node| !node.stats.is_drained)
            .min_by_key(|node| led_counts[&node.id])
        else {
            continue;
        };
        let narrows_gap = led_counts[&transferee.id] + 1 < led_counts[&leader.id];
        if narrows_gap || leader.stats.is_drained {
            *led_counts.entry(leader.id).or_default() -= 1;
            *led_counts.entry(transferee.id).or_default() += 1;
            transfers.push(Transfer {
                queue,
                from: leader.id,
                to: transferee.id,
            });
        }
    }
    transfers
}

/// Returns once this node knows the new leaders, or after `TRANSFER_TIMEOUT`. Raft abandons a
/// transfer to a replica that is behind, so the leaders are asked repeatedly.
async fn carry_out(state: &ManagementState, mut transfers: Vec<Transfer<'_>>) {
    let deadline = Instant::now() + TRANSFER_TIMEOUT;
    let mut ask_at = Instant::now();
    while !transfers.is_empty() && Instant::now() < deadline {
        if Instant::now() >= ask_at {
            for transfer in &transfers {
                if Instant::now() >= deadline {
                    break;
                }
                let request = Request::TransferLeadership {
                    vhost: transfer.queue.vhost.clone(),
                    queue: transfer.queue.name.clone(),
                    id: transfer.queue.queue.id,
                    transferee: transfer.to,
                };
                rpc::ask(state, transfer.from, request).await;
            }
            ask_at = Instant::now() + ASK_AGAIN_AFTER;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        transfers.retain(|transfer| !transfer.is_done());
    }
}
