//! Which nodes hold a queue, and which of this node's logs stands for it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::amqp::{Table, Value};
use crate::message::{ConnectionId, LogId, NodeId, QueueKind, QueueRef, ShardId};

const DEFAULT_GROUP_SIZE: usize = 3;
/// Marks an owner as a connection of another node.
const FOREIGN_SHARD: u16 = 1 << 15;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    /// On a lone node.
    Local,
    /// On this node, for as long as the queue has its id.
    Home(NodeId),
    Replicas {
        /// The group as it began. The first should lead at first. Any other node starts empty and waits for a snapshot.
        initial: Vec<NodeId>,
        /// The group as it should be. Its leader brings Raft's membership to this, a step at a time.
        members: Vec<NodeId>,
    },
}

impl Placement {
    pub(super) fn replicas(nodes: Vec<NodeId>) -> Self {
        Self::Replicas { initial: nodes.clone(), members: nodes }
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
        self.site.as_ref().map_or(Placement::Local, |site| Placement::Home(site.origin.node))
    }

    pub(super) fn place(&mut self, kind: QueueKind, owner: Option<ConnectionId>, arguments: &Table) -> Place {
        let Some(site) = self.site.as_mut().filter(|_| kind == QueueKind::Quorum).map(Arc::make_mut) else {
            let log = owner.filter(|owner| owner.shard.0 < FOREIGN_SHARD).map(|owner| LogId(owner.shard.0));
            return (self.allotter.place(log), self.home());
        };
        // The lead goes round the nodes that can take it, and round each one's shards.
        let turn = site.roster.next_turn() as usize;
        let (mut nodes, resting): (Vec<_>, Vec<_>) = site.roster.ids().partition(|node| site.origin.can_lead(*node));
        let count = nodes.len().max(1);
        nodes.rotate_left(turn % count);
        nodes.extend(resting);
        let size = arguments.get("x-quorum-initial-group-size").and_then(Value::as_i64);
        nodes.truncate(size.and_then(|size| size.try_into().ok()).unwrap_or(DEFAULT_GROUP_SIZE));
        let log = LogId(((turn / count + turn % count) % self.allotter.queue_counts.len()) as u16);
        (self.allotter.place(Some(log)), Placement::replicas(nodes))
    }
}

type Place = (QueueRef, Placement);

/// Turns a connection of `node` into what `viewer` calls it, or back. Connection ids are only unique on their node, so
/// those of others are mixed with the node's id, which is random.
pub(super) fn translate(owner: ConnectionId, node: NodeId, viewer: NodeId) -> ConnectionId {
    if node == viewer {
        return owner;
    }
    ConnectionId { shard: ShardId(owner.shard.0 ^ FOREIGN_SHARD), serial: owner.serial ^ node.0 }
}
