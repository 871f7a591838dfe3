//! Decides which node runs a bridge.
//!
//! A queue link runs where its queue is served. For any other bridge the catalog names a node, which
//! keeps it until it is down or drained. Another then claims it with a command. That is answered only
//! once the old node has applied it or has lost its lease, and a node without a lease runs no bridge.

use super::wanted::{Definition, Wanted};
use crate::base::NodeId;
use crate::catalog::{ParameterKey, Placement};
use crate::shard::NodeState;

/// The cluster as this node sees it at one moment.
pub(super) struct Placer {
    /// `None` on a lone node.
    me: Option<NodeId>,
    has_lease: bool,
    is_drained: bool,
    /// The members that are up and not drained.
    candidates: Vec<NodeId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Here,
    Elsewhere,
    /// This node is to claim it.
    Unclaimed(NodeId),
}

impl Placer {
    pub(super) fn of(node_state: &NodeState) -> Self {
        let cluster = node_state.cluster.as_deref();
        let me = cluster.map(|cluster| cluster.me());
        let is_drained = node_state.is_drained();
        let mut members = cluster.map(|cluster| cluster.members()).unwrap_or_default();
        members.retain(|member| {
            let is_drained = if Some(member.id) == me {
                is_drained
            } else {
                member.stats.is_drained
            };
            member.is_up && !is_drained
        });
        Self {
            me,
            has_lease: node_state.now().steady < node_state.catalog.lease_until(),
            is_drained,
            candidates: members.iter().map(|member| member.id).collect(),
        }
    }

    pub(super) fn place(&self, wanted: &Wanted) -> Place {
        let here_if = |is_here| {
            if is_here {
                Place::Here
            } else {
                Place::Elsewhere
            }
        };
        let Some(me) = self.me else {
            return here_if(!self.is_drained);
        };
        if !self.has_lease {
            return Place::Elsewhere;
        }
        if let Definition::QueueLink(_, queue) = &wanted.definition {
            return here_if(match queue.placement {
                Placement::Replicas { .. } => queue.metrics.leader.get() == me.0,
                _ => queue.placement.nodes() == [me],
            });
        }
        match wanted.node {
            Some(node) if self.candidates.contains(&node) => here_if(node == me),
            _ if self.successor(&wanted.key) == Some(me) => Place::Unclaimed(me),
            _ => Place::Elsewhere,
        }
    }

    /// Rendezvous hashing, so that the nodes agree without talking, and share the bridges out.
    fn successor(&self, key: &ParameterKey) -> Option<NodeId> {
        let hash = crc32fast::hash(format!("{}/{}", key.vhost, key.name).as_bytes());
        let score = |node: &NodeId| fastrand::Rng::with_seed(node.0 ^ u64::from(hash)).u64(..);
        self.candidates.iter().copied().max_by_key(score)
    }
}
