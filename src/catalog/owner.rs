//! The connections that own exclusive queues.
//!
//! A [`ConnectionId`] is unique only on its node, but every node's catalog holds every exclusive
//! queue. So a catalog keeps the ids of its own node's connections as they are, and *masks* those
//! of other nodes: it flips the top bit of the shard, and XORs the serial with the other node's id.
//!
//! - No node has 32,768 shards, so a masked id never equals a local one. A shard can therefore
//!   compare a queue's owner with its own connection's id, and need not know about nodes.
//! - Node ids are random, so the masked ids of two nodes are all but certain to differ.
//! - Masking twice gives the first id back, so a node can read the snapshot of another.
//!
//! Snapshots store masked ids, so the mask is part of the data format.

use imbl::OrdSet;

use super::QueueDef;
use crate::base::{ConnectionId, Name, NodeId, ShardId};

/// Set in the shard of a connection that is on another node.
const REMOTE_BIT: u16 = 1 << 15;

/// A connection, identified throughout the cluster.
#[derive(Clone, Copy, Debug)]
pub(super) struct Owner {
    pub(super) node: NodeId,
    /// The id that it has on `node`.
    pub(super) connection: ConnectionId,
}

impl Owner {
    /// The connection of `node` that has this `id` in the catalog of `viewer`.
    pub(super) fn from_id_at(viewer: NodeId, id: ConnectionId, node: NodeId) -> Self {
        let connection = if node == viewer { id } else { mask(id, node) };
        Self { node, connection }
    }

    /// The id that this connection has in the catalog of `viewer`.
    pub(super) fn id_at(self, viewer: NodeId) -> ConnectionId {
        if self.node == viewer {
            self.connection
        } else {
            mask(self.connection, self.node)
        }
    }
}

/// The shard of an owner in this node's catalog, unless the connection is on another node.
pub(super) fn local_shard(owner: ConnectionId) -> Option<ShardId> {
    (owner.shard.0 & REMOTE_BIT == 0).then_some(owner.shard)
}

fn mask(id: ConnectionId, node: NodeId) -> ConnectionId {
    ConnectionId {
        shard: ShardId(id.shard.0 ^ REMOTE_BIT),
        serial: id.serial ^ node.0,
    }
}

/// The exclusive queues by owner, so that a closing connection's queues are found without a scan.
#[derive(Clone, Debug, Default)]
pub(super) struct ExclusiveQueues(OrdSet<ExclusiveQueue>);

/// `owner` comes first, so that the queues of one connection sort together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ExclusiveQueue {
    owner: ConnectionId,
    pub(super) vhost: Name,
    pub(super) name: Name,
}

impl ExclusiveQueues {
    /// Ignores a queue that has no owner.
    pub(super) fn insert(&mut self, def: &QueueDef) {
        if let Some(queue) = ExclusiveQueue::of(def) {
            self.0.insert(queue);
        }
    }

    pub(super) fn remove(&mut self, def: &QueueDef) {
        if let Some(queue) = ExclusiveQueue::of(def) {
            self.0.remove(&queue);
        }
    }

    pub(super) fn owned_by(&self, owner: ConnectionId) -> Vec<ExclusiveQueue> {
        let lowest = ExclusiveQueue {
            owner,
            vhost: Name::default(),
            name: Name::default(),
        };
        self.0
            .range(lowest..)
            .take_while(|queue| queue.owner == owner)
            .cloned()
            .collect()
    }
}

impl ExclusiveQueue {
    fn of(def: &QueueDef) -> Option<Self> {
        Some(Self {
            owner: def.owner?,
            vhost: def.vhost.clone(),
            name: def.name.clone(),
        })
    }
}
