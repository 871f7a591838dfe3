//! What the replicas on one partition share, and the bounds that hold for them together.

use crate::base::{NodeId, Now, QueueId};
use crate::catalog::Generation;
use crate::queues::peer_outbox::PeerOutbox;
use crate::queues::wire::{self, PeerMessage, ReplicaMessage};
use crate::runtime::disk::Disk;
use crate::storage::Store;

/// Bounds on the memory of one partition's replicas.
#[derive(Clone, Copy, Debug)]
pub struct ReplicaLimits {
    /// The soft limit on the Raft entries that they hold. Above it, each replica takes a checkpoint
    /// as soon as it can. The hard limit is twice this.
    pub soft_limit_bytes: usize,
    /// How much of a snapshot is sent before the follower must ask again.
    pub chunk_bytes: usize,
}

impl Default for ReplicaLimits {
    fn default() -> Self {
        Self {
            soft_limit_bytes: 32 << 20,
            chunk_bytes: 2 << 20,
        }
    }
}

/// What a replica is given with each call.
pub(crate) struct ReplicaContext<'a, D: Disk> {
    pub(crate) store: &'a Store<D>,
    pub(crate) peers: &'a mut PeerOutbox,
    /// The members that the catalog wants the queue to have.
    pub(crate) wanted: &'a [NodeId],
    /// The queue's generation in the catalog. The replica's own data may be of an earlier one.
    pub(crate) generation: Generation,
    pub(crate) now: Now,
    pub(crate) random: &'a mut fastrand::Rng,
    /// How much more the partition's snapshots may send for now.
    pub(crate) rate_budget_bytes: &'a mut usize,
    /// What the partition's replicas together hold of their entries in memory.
    pub(crate) held_bytes: usize,
    pub(crate) limits: ReplicaLimits,
}

impl<D: Disk> ReplicaContext<'_, D> {
    /// Sends a message to another replica of this generation, if its node can be reached.
    pub(crate) fn send(&mut self, to: NodeId, queue: QueueId, message: ReplicaMessage) {
        self.send_payload(to, queue, message, &[]);
    }

    pub(crate) fn send_payload(
        &mut self,
        to: NodeId,
        queue: QueueId,
        message: ReplicaMessage,
        payload: &[u8],
    ) {
        let trailer = PeerMessage::Replica(self.generation.number, message);
        let write = |buffer: &mut Vec<u8>| wire::extend(buffer, payload);
        self.peers
            .send_with_priority(message.priority(), to, queue, trailer, write);
    }

    /// Sends a message to every other node that can be reached, member or not.
    pub(crate) fn broadcast(&mut self, queue: QueueId, message: ReplicaMessage, payload: &[u8]) {
        for node in self.peers.reachable() {
            if node != self.peers.me() {
                self.send_payload(node, queue, message, payload);
            }
        }
    }

    /// Whether the catalog wants a replica on this node.
    pub(super) fn is_wanted_here(&self) -> bool {
        self.wanted.contains(&self.peers.me())
    }

    /// Whether the catalog's generation is to start from this node's replica.
    pub(super) fn is_founder(&self) -> bool {
        self.generation.founder == Some(self.peers.me())
    }

    pub(crate) fn is_over_soft_limit(&self) -> bool {
        self.held_bytes > self.limits.soft_limit_bytes
    }

    /// Whether checkpoints alone do not keep the entries within bounds, because a disk or a
    /// follower is behind.
    pub(crate) fn is_over_hard_limit(&self) -> bool {
        self.held_bytes > 2 * self.limits.soft_limit_bytes
    }
}
