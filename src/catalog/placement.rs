//! Chooses the nodes that hold a new queue, and the log that stores or proxies it on this node.
//!
//! Every node makes the choice for itself, as it applies the declare. So the choice of nodes must
//! depend only on the catalog and on the command's [`Origin`](super::Origin).

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::members::ClusterState;
use super::owner::local_shard;
use super::{Catalog, Generation};
use crate::base::{ConnectionId, LogId, NodeId, QueueRef};
use crate::message::{QueueKind, Table, Value};

const DEFAULT_GROUP_SIZE: usize = 3;

/// Which nodes hold a queue's messages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredPlacement", into = "StoredPlacement")]
pub enum Placement {
    /// On a lone node.
    Local,
    /// On one node of a cluster. The id changes only when that node rejoins under a new one.
    Home(NodeId),
    Replicas {
        /// The Raft group's first members, of which the first should be the first leader. Any other
        /// node starts empty and waits for a snapshot.
        initial: Vec<NodeId>,
        /// The members that the group should have. Its leader changes Raft's membership to match, a
        /// step at a time.
        members: Vec<NodeId>,
        generation: Generation,
    },
}

/// How a [`Placement`] is encoded. This is part of the data format: only add variants, at the end.
#[derive(Serialize, Deserialize)]
enum StoredPlacement {
    Local,
    Home(NodeId),
    FirstGeneration {
        initial: Vec<NodeId>,
        members: Vec<NodeId>,
    },
    Replicas {
        initial: Vec<NodeId>,
        members: Vec<NodeId>,
        generation: Generation,
    },
}

impl From<StoredPlacement> for Placement {
    fn from(stored: StoredPlacement) -> Self {
        match stored {
            StoredPlacement::Local => Self::Local,
            StoredPlacement::Home(node) => Self::Home(node),
            StoredPlacement::FirstGeneration { initial, members } => Self::Replicas {
                initial,
                members,
                generation: Generation::default(),
            },
            StoredPlacement::Replicas {
                initial,
                members,
                generation,
            } => Self::Replicas {
                initial,
                members,
                generation,
            },
        }
    }
}

impl From<Placement> for StoredPlacement {
    fn from(placement: Placement) -> Self {
        match placement {
            Placement::Local => Self::Local,
            Placement::Home(node) => Self::Home(node),
            Placement::Replicas {
                initial,
                members,
                generation,
            } if generation == Generation::default() => Self::FirstGeneration { initial, members },
            Placement::Replicas {
                initial,
                members,
                generation,
            } => Self::Replicas {
                initial,
                members,
                generation,
            },
        }
    }
}

impl Placement {
    pub(super) fn replicas(nodes: Vec<NodeId>) -> Self {
        Self::Replicas {
            initial: nodes.clone(),
            members: nodes,
            generation: Generation::default(),
        }
    }

    /// The nodes that hold the queue's messages. There are none to name on a lone node.
    pub fn nodes(&self) -> &[NodeId] {
        match self {
            Self::Local => &[],
            Self::Home(node) => std::slice::from_ref(node),
            Self::Replicas { members, .. } => members,
        }
    }
}

impl Catalog {
    /// Allocates a new queue, and chooses its nodes.
    pub(super) fn place(
        &mut self,
        kind: QueueKind,
        owner: Option<ConnectionId>,
        arguments: &Table,
    ) -> (QueueRef, Placement) {
        let placement = match self.cluster.clone() {
            None => Placement::Local,
            Some(cluster) if kind == QueueKind::Quorum => {
                return self.place_replicas(&cluster, arguments);
            }
            Some(cluster) => Placement::Home(cluster.origin.node),
        };
        // An exclusive queue goes to the shard of its connection, the only one that can consume.
        let queue = match owner.and_then(local_shard) {
            Some(shard) => self.allocator.allocate_on(LogId(shard.0)),
            None => self.allocator.allocate(),
        };
        (queue, placement)
    }

    fn place_replicas(
        &mut self,
        cluster: &ClusterState,
        arguments: &Table,
    ) -> (QueueRef, Placement) {
        let origin = &cluster.origin;
        let (mut nodes, unavailable): (Vec<_>, Vec<_>) = cluster
            .members
            .ids()
            .partition(|&node| origin.can_lead(node));

        // The leader is the node that has been given the fewest queues to lead. Among equals it is
        // the client's own node, which saves each message a hop.
        let locator = arguments.get("x-queue-leader-locator");
        let is_client_local = locator.and_then(Value::as_str) == Some("client-local");
        let rank = |node: NodeId| {
            let load = if is_client_local {
                0
            } else {
                cluster.leader_count(node)
            };
            let is_remote = node != origin.node;
            (load, is_remote)
        };
        let leader_index = (0..nodes.len())
            .min_by_key(|&index| rank(nodes[index]))
            .unwrap_or(0);

        // The followers are the nodes after the leader. Those that are down or drained come last.
        nodes.rotate_left(leader_index);
        nodes.extend(unavailable);
        nodes.truncate(self.group_size(arguments));

        // The queues that one node leads go to its logs in turn, and each node starts at a
        // different log.
        let already_led = nodes
            .first()
            .map_or(0, |&leader| cluster.leader_count(leader));
        let log = (leader_index + already_led as usize) % self.allocator.shard_count();

        let placement = Placement::replicas(nodes);
        self.adjust_leader_count(&placement, 1);
        (self.allocator.allocate_on(LogId(log as u16)), placement)
    }

    /// The members of a group that `first` founds: it, and the nodes after it. Those that are down
    /// or drained come last.
    pub(super) fn members_beside(&self, first: NodeId, arguments: &Table) -> Vec<NodeId> {
        let cluster = self.cluster.as_ref().expect("only a cluster has replicas");
        let mut nodes: Vec<_> = cluster.members.ids().collect();
        nodes.sort_by_key(|&node| (node != first, !cluster.origin.can_lead(node), node < first));
        nodes.truncate(self.group_size(arguments).max(1));
        nodes
    }

    fn group_size(&self, arguments: &Table) -> usize {
        arguments
            .get("x-quorum-initial-group-size")
            .and_then(Value::as_i64)
            .and_then(|size| usize::try_from(size).ok())
            .or(self.default_group_size.map(usize::from))
            .unwrap_or(DEFAULT_GROUP_SIZE)
    }

    /// Counts a replicated queue that was added (1) or removed (-1) against its first leader.
    pub(super) fn adjust_leader_count(&mut self, placement: &Placement, change: i64) {
        if let Some(cluster) = &mut self.cluster
            && let Placement::Replicas { initial, .. } = placement
            && let Some(&leader) = initial.first()
        {
            *Arc::make_mut(cluster)
                .leader_counts
                .entry(leader)
                .or_default() += change;
        }
    }
}
