//! Which nodes hold a queue, and which of this node's logs stands for it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Catalog, Generation};
use crate::base::{ConnectionId, LogId, NodeId, QueueRef, ShardId};
use crate::message::{QueueKind, Table, Value};

const DEFAULT_GROUP_SIZE: usize = 3;
/// Marks an owner as a connection of another node.
const FOREIGN_SHARD: u16 = 1 << 15;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredPlacement", into = "StoredPlacement")]
pub enum Placement {
    /// On a lone node.
    Local,
    /// On this node. It changes only when the node rejoins under a new id.
    Home(NodeId),
    Replicas {
        /// The group as it began. The first should lead at first. Any other node starts empty and waits for a snapshot.
        initial: Vec<NodeId>,
        /// The group as it should be. Its leader brings Raft's membership to this, a step at a time.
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
    /// The node that asked for the command being applied.
    pub(super) fn home(&self) -> Placement {
        self.cluster
            .as_ref()
            .map_or(Placement::Local, |site| Placement::Home(site.origin.node))
    }

    pub(super) fn place(
        &mut self,
        kind: QueueKind,
        owner: Option<ConnectionId>,
        arguments: &Table,
    ) -> Place {
        let Some(site) = self.cluster.as_ref().filter(|_| kind == QueueKind::Quorum) else {
            let log = owner
                .filter(|owner| owner.shard.0 < FOREIGN_SHARD)
                .map(|owner| LogId(owner.shard.0));
            return (self.allocator.place(log), self.home());
        };
        // The lead goes to the node that was given the fewest. Among equals the client's own saves each message a hop.
        let is_local = arguments
            .get("x-queue-leader-locator")
            .and_then(Value::as_str)
            == Some("client-local");
        let lead_count = |node: NodeId| site.lead_counts.get(&node).copied().unwrap_or(0);
        let (mut nodes, resting): (Vec<_>, Vec<_>) = site
            .roster
            .ids()
            .partition(|node| site.origin.can_lead(*node));
        let rank = |node: NodeId| {
            (
                if is_local { 0 } else { lead_count(node) },
                node != site.origin.node,
            )
        };
        let first = (0..nodes.len())
            .min_by_key(|&index| rank(nodes[index]))
            .unwrap_or(0);
        nodes.rotate_left(first);
        nodes.extend(resting);
        let size = arguments
            .get("x-quorum-initial-group-size")
            .and_then(Value::as_i64);
        let default_size = self
            .default_group_size
            .map_or(DEFAULT_GROUP_SIZE, usize::from);
        nodes.truncate(
            size.and_then(|size| size.try_into().ok())
                .unwrap_or(default_size),
        );
        // A node's leaders go round its shards, and each node starts at another.
        let turn = first
            + nodes
                .first()
                .map_or(0, |&leader| lead_count(leader) as usize);
        let (log, placement) = (
            LogId((turn % self.allocator.queue_counts.len()) as u16),
            Placement::replicas(nodes),
        );
        self.count_lead(&placement, 1);
        (self.allocator.place(Some(log)), placement)
    }

    /// Notes that a queue has come or gone.
    pub(super) fn count_lead(&mut self, placement: &Placement, change: i64) {
        if let (Some(site), Placement::Replicas { initial, .. }) = (&mut self.cluster, placement)
            && let Some(&leader) = initial.first()
        {
            *Arc::make_mut(site).lead_counts.entry(leader).or_default() += change;
        }
    }
}

type Place = (QueueRef, Placement);

/// Turns a connection of `node` into what `viewer` calls it, or back. Connection ids are only unique on their node, so
/// those of others are mixed with the node's id, which is random.
pub(super) fn translate(owner: ConnectionId, node: NodeId, viewer: NodeId) -> ConnectionId {
    if node == viewer {
        return owner;
    }
    ConnectionId {
        shard: ShardId(owner.shard.0 ^ FOREIGN_SHARD),
        serial: owner.serial ^ node.0,
    }
}
