//! What would be given up if an empty node took a member's place. The member's disk may only be
//! unmounted, so the cluster agrees to that by itself only if the answer is nothing.

use std::fmt;
use std::sync::Arc;

use crate::base::NodeId;
use crate::catalog::{Catalog, QueueDef};
use crate::cluster::links::NodeStatus;

/// A summary names no more queues than this.
const NAMED_QUEUES: usize = 20;

/// A queue that would or might lose messages.
#[derive(Clone, Debug)]
pub(crate) struct Loss {
    pub(crate) queue: Arc<QueueDef>,
    pub(crate) cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// No other node is meant to have the queue's messages.
    OnlyCopy,
    /// Other nodes have replicas, but those within reach are not known to have all that was
    /// committed.
    TooFewReplicas,
}

/// The member whose place `peer` asks for, if it is an empty node with a member's name.
pub(crate) fn predecessor_of(peer: &NodeStatus, catalog: &Catalog) -> Option<NodeId> {
    let members = catalog.members()?;
    let has_known_id = members.name(peer.id).is_some() || members.retired().contains(&peer.id);
    if has_known_id {
        return None;
    }
    members.id(&peer.name)
}

/// The queues that would or might lose messages without `node`, in the order of their vhosts and
/// names. `is_running` tells which other nodes are within reach.
pub(crate) fn losses(
    catalog: &Catalog,
    node: NodeId,
    is_running: impl Fn(NodeId) -> bool,
) -> Vec<Loss> {
    let is_member = |other| catalog.members().is_some_and(|it| it.name(other).is_some());
    let survives = |other| other != node && is_member(other) && is_running(other);
    let mut losses = Vec::new();
    for queue in catalog.all_queues() {
        let cause = if queue.is_stored_only_on(node) {
            Cause::OnlyCopy
        } else if queue.settings.survives_restart && depends_on(queue, node, survives) {
            Cause::TooFewReplicas
        } else {
            continue;
        };
        let queue = queue.clone();
        losses.push(Loss { queue, cause });
    }
    losses.sort_by_cached_key(|loss| (loss.queue.vhost.clone(), loss.queue.name.clone()));
    losses
}

/// Whether a replicated queue may have committed messages that only `node` is known to have.
fn depends_on(queue: &QueueDef, node: NodeId, survives: impl Fn(NodeId) -> bool) -> bool {
    let wanted = queue.placement.nodes();
    let Some(applied) = queue.metrics.members.load_full() else {
        return wanted.contains(&node);
    };
    // The voters follow the wanted replicas, and may have got there since this node last heard.
    let voter_sets = [wanted, &applied.voters, &applied.outgoing];
    let may_vote = voter_sets.iter().any(|voters| voters.contains(&node));
    let is_safe = voter_sets
        .iter()
        .all(|voters| every_majority_has(voters, &survives));
    may_vote && !is_safe
}

/// A committed message is on a majority of the voters, so it is safe if every majority includes a
/// survivor. A node that is down is none: its disk may be gone too.
fn every_majority_has(voters: &[NodeId], survives: impl Fn(NodeId) -> bool) -> bool {
    let missing_count = voters.iter().filter(|&&voter| !survives(voter)).count();
    missing_count <= voters.len() / 2
}

/// One clause for each loss, up to a limit. `unnamed_count` more are only counted.
pub(crate) fn summarize(losses: &[Loss], unnamed_count: usize) -> String {
    let named = &losses[..losses.len().min(NAMED_QUEUES)];
    let mut clauses: Vec<String> = named.iter().map(Loss::to_string).collect();
    match unnamed_count + losses.len() - named.len() {
        0 => {}
        1 => clauses.push("the messages of 1 queue not named here".into()),
        count => clauses.push(format!("the messages of {count} queues not named here")),
    }
    clauses.join("; ")
}

impl Loss {
    pub(crate) fn kind(&self) -> &'static str {
        self.queue.kind_label()
    }

    pub(crate) fn extent(&self) -> &'static str {
        match self.cause {
            Cause::OnlyCopy => "all messages",
            Cause::TooFewReplicas => "any messages that its other replicas lack",
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let QueueDef { name, vhost, .. } = &*self.queue;
        let kind = self.kind();
        let extent = self.extent();
        write!(formatter, "{kind} '{name}' in vhost '{vhost}' ({extent})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_safe(voter_count: u64, survivor_count: u64) -> bool {
        let voters: Vec<_> = (0..voter_count).map(NodeId).collect();
        every_majority_has(&voters, |node| node.0 < survivor_count)
    }

    #[test]
    fn one_survivor_has_all_that_two_voters_committed_but_not_three() {
        assert!(is_safe(2, 1) && is_safe(3, 2) && is_safe(5, 3));
        assert!(!is_safe(1, 0) && !is_safe(3, 1) && !is_safe(5, 2));
    }
}
