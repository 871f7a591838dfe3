//! Changes which nodes make up the cluster: joins one, forgets one, or replaces one.

use std::time::Duration;

use crate::base::{Name, NodeId};
use crate::catalog::{Command, MembershipCommand, Outcome, QueueDef};
use crate::cluster::Cluster;
use crate::cluster::metadata::replacement::Loss;
use crate::config::NodeName;
use crate::definitions::json::Object;
use crate::management::access::rule::{Admin, Admitted, Leased};
use crate::management::cluster::leadership::replicated_queues;
use crate::management::cluster::nodes::Nodes;
use crate::management::{Caller, Error, RequestContext, Result};
use crate::message::is_majority;
use crate::shard::NodeState;

/// A stop drops the requests that are under way, so it waits this long for the response to leave.
const STOP_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Joined {
    /// The node is a member of that cluster as it is.
    AlreadyMember,
    /// The node is about to erase its data and start again as a member.
    Restarting,
}

/// Makes this node join the cluster of the seed node that `fields` names as `node`.
pub(crate) async fn join(context: &Admitted<Admin>, fields: &Object) -> Result<Joined> {
    if !matches!(context.caller, Caller::Owner) {
        return Err(Error::forbidden(
            "only the control socket can make a node join: run lepus ctl on its host",
        ));
    }
    let Some(cluster) = &context.node_state().cluster else {
        return Err(Error::bad_request(
            "this node has no cluster port: start it with --node-name and --cluster-secret-file",
        ));
    };
    let seed_node = parse_node_name(fields.required_text("node")?)?;
    let prepared = cluster.prepare_to_join(seed_node).await;
    let must_restart = prepared.map_err(Error::bad_request)?;
    if !must_restart {
        return Ok(Joined::AlreadyMember);
    }
    tokio::spawn(async move {
        tokio::time::sleep(STOP_DELAY).await;
        NodeState::request_stop()
    });
    Ok(Joined::Restarting)
}

/// Removes a node from the cluster, unless it is down and a quorum queue cannot do without it.
pub(crate) async fn forget(context: &Admitted<Leased<Admin>>, name: &str) -> Result<Outcome> {
    // The node's replicas are removed with it.
    context.require_replica_operations()?;
    let name = canonical_node_name(name)?;
    let stopped = context.nodes.down().find(|node| node.name == name);
    if let Some(node) = stopped {
        let mut queues = replicated_queues(&context.catalog).into_iter();
        if let Some(queue) = queues.find(|queue| depends_on(&context.nodes, queue, node.id)) {
            return Err(Error::bad_request(format!(
                "queue '{}' in vhost '{}' may never have a majority without node '{name}': start \
                 the node and let the other replicas catch up, or use recover_queue, or delete \
                 the queue",
                queue.name, queue.vhost
            )));
        }
    }
    let command = Command::Membership(MembershipCommand::Forget { name });
    context.run_or_not_found(command).await
}

/// Whether a queue has replicas on other nodes, and without `node` could neither have a majority
/// nor recover by itself.
fn depends_on(nodes: &Nodes, queue: &QueueDef, node: NodeId) -> bool {
    if queue.placement.nodes() == [node] {
        // A queue is deleted with the last replica that the catalog names, even while its Raft
        // group still has voters elsewhere.
        return nodes.voters(queue).any(|voter| voter.id != node);
    }
    let Some(group) = queue.metrics.members.load_full() else {
        // Its voters are unknown, so assume the worst.
        return true;
    };
    // Unless a majority is gone, each committed entry is on a replica that remains.
    let is_gone = |voter: NodeId| voter == node || nodes.get(voter).is_none();
    let loses_majority =
        is_majority(&group.voters, is_gone) || is_majority(&group.outgoing, is_gone);
    group.is_voter(node) && loses_majority
}

/// What [`replace`] would give up. It changes nothing, and needs no empty node to be waiting.
pub(crate) fn preview_replacement(
    context: &Admitted<Leased<Admin>>,
    name: &str,
) -> Result<Vec<Loss>> {
    let (cluster, member) = stopped_member(context, &canonical_node_name(name)?)?;
    Ok(cluster.losses_without(member, &context.catalog))
}

/// Lets the empty node that is waiting under a member's name take that member's place. Returns
/// what is given up with the member's data.
pub(crate) async fn replace(context: &Admitted<Leased<Admin>>, name: &str) -> Result<Vec<Loss>> {
    context.require_replica_operations()?;
    let name = canonical_node_name(name)?;
    let (cluster, member) = stopped_member(context, &name)?;
    let losses = cluster.losses_without(member, &context.catalog);
    // The command names the id of the node that waits now, so that no empty node can use the
    // operator's consent at a later time.
    let Some(successor) = cluster.waiting_successor(member, &context.catalog) else {
        return Err(Error::bad_request(format!(
            "no empty node named '{name}' is waiting: start one with the list of members, and ask \
             again"
        )));
    };
    let admit = MembershipCommand::Admit {
        node: successor,
        name: name.clone(),
    };
    context.run(Command::Membership(admit)).await?;
    tracing::warn!(
        node = %name,
        queue_count = losses.len(),
        "an operator let an empty node take a member's place, and gave up the member's data"
    );
    Ok(losses)
}

/// This node's cluster, and the id of a member of it that is not running.
fn stopped_member<'a>(context: &'a RequestContext, name: &str) -> Result<(&'a Cluster, NodeId)> {
    let Some(cluster) = &context.node_state().cluster else {
        return Err(not_clustered());
    };
    let member = member_id(context, name)?;
    if context.nodes.running().any(|node| node.id == member) {
        return Err(Error::bad_request(format!(
            "node '{name}' is running as a member, and needs no replacement"
        )));
    }
    Ok((cluster, member))
}

pub(super) fn member_id(context: &RequestContext, name: &str) -> Result<NodeId> {
    let members = context.catalog.members().ok_or_else(not_clustered)?;
    Ok(members.find(name)?)
}

/// A node's name in the one spelling that the catalog knows.
pub(super) fn canonical_node_name(text: &str) -> Result<Name> {
    Ok(parse_node_name(text)?.to_string().into())
}

fn parse_node_name(text: &str) -> Result<NodeName> {
    text.parse()
        .map_err(|why| Error::bad_request(format!("'{text}' is no node's name: {why}")))
}

fn not_clustered() -> Error {
    Error::bad_request("this node is not part of a cluster")
}
