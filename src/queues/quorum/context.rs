//! What the replicas of one log share, and the bounds that hold for them together.

use crate::base::{NodeId, Now, QueueId};
use crate::catalog::Generation;
use crate::queues::peer_outbox::PeerOutbox;
use crate::queues::wire::{self, PeerMessage, ReplicaMessage};
use crate::runtime::disk::Disk;
use crate::storage::Store;

/// Bounds on the memory of one log's replicas.
#[derive(Clone, Copy, Debug)]
pub struct ReplicaLimits {
    /// Once they hold this much of their Raft logs, each takes a checkpoint as soon as it can.
    pub held_bytes: usize,
    /// How much of a snapshot is sent before the follower must ask again.
    pub chunk_bytes: usize,
}

impl Default for ReplicaLimits {
    fn default() -> Self {
        Self {
            held_bytes: 32 << 20,
            chunk_bytes: 2 << 20,
        }
    }
}

/// What a replica is given with each call.
pub(crate) struct ReplicaContext<'a, D: Disk> {
    pub(crate) store: &'a Store<D>,
    pub(crate) peers: &'a mut PeerOutbox,
    /// The members that the catalog wants.
    pub(crate) wanted: &'a [NodeId],
    /// As the catalog has it.
    pub(crate) generation: Generation,
    pub(crate) now: Now,
    pub(crate) random: &'a mut fastrand::Rng,
    /// How much more the log's snapshots may send for now.
    pub(crate) rate_budget_bytes: &'a mut usize,
    /// What the log's replicas together hold of their entries in memory.
    pub(crate) held_bytes: usize,
    pub(crate) limits: ReplicaLimits,
}

impl<D: Disk> ReplicaContext<'_, D> {
    /// Sends a note to another replica of this generation.
    pub(crate) fn send(&mut self, to: NodeId, queue: QueueId, note: ReplicaMessage) {
        self.send_payload(to, queue, note, &[]);
    }

    pub(crate) fn send_payload(
        &mut self,
        to: NodeId,
        queue: QueueId,
        note: ReplicaMessage,
        payload: &[u8],
    ) {
        let framed = PeerMessage::Replica(self.generation.number, note);
        self.peers
            .send_at(note.priority(), to, queue, framed, |out| {
                wire::extend(out, payload)
            });
    }

    /// Sends a note to every other node that can be reached.
    pub(crate) fn broadcast(&mut self, queue: QueueId, note: ReplicaMessage, payload: &[u8]) {
        for node in self.peers.reachable() {
            if node != self.peers.me() {
                self.send_payload(node, queue, note, payload);
            }
        }
    }

    pub(crate) fn is_over_soft_limit(&self) -> bool {
        self.held_bytes > self.limits.held_bytes
    }

    /// Whether checkpoints alone do not keep the entries within bounds, because a disk or a follower is behind.
    pub(crate) fn is_over_hard_limit(&self) -> bool {
        self.held_bytes > 2 * self.limits.held_bytes
    }
}
