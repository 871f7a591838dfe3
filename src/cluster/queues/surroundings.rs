//! What the replicas of one log share, and the bounds that hold for them together.

use super::Network;
use super::wire::{self, Note, ReplicaNote};
use crate::catalog::Generation;
use crate::message::{NodeId, Now, QueueId};
use crate::runtime::disk::Disk;
use crate::store::Store;

/// Bounds on the memory of one log's replicas.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Once they hold this much of their Raft logs, each takes a checkpoint as soon as it can.
    pub held_bytes: usize,
    /// How much of a snapshot is sent before the follower must ask again.
    pub portion_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            held_bytes: 32 << 20,
            portion_bytes: 2 << 20,
        }
    }
}

/// What a replica is given with each call.
pub struct Surroundings<'a, D: Disk> {
    pub store: &'a Store<D>,
    pub network: &'a mut Network,
    /// The members that the catalog wants.
    pub wanted: &'a [NodeId],
    /// As the catalog has it.
    pub generation: Generation,
    pub now: Now,
    pub random: &'a mut fastrand::Rng,
    /// How much more the log's snapshots may send for now.
    pub allowance_bytes: &'a mut usize,
    /// What the log's replicas together hold of their entries in memory.
    pub held_bytes: usize,
    pub limits: Limits,
}

impl<D: Disk> Surroundings<'_, D> {
    /// Sends a note to another replica of this generation.
    pub fn send(&mut self, to: NodeId, queue: QueueId, note: ReplicaNote) {
        self.send_payload(to, queue, note, &[]);
    }

    pub fn send_payload(&mut self, to: NodeId, queue: QueueId, note: ReplicaNote, payload: &[u8]) {
        let framed = Note::Replica(self.generation.number, note);
        self.network
            .send_at(note.priority(), to, queue, framed, |out| {
                wire::extend(out, payload)
            });
    }

    /// Sends a note to every other node that can be reached.
    pub fn broadcast(&mut self, queue: QueueId, note: ReplicaNote, payload: &[u8]) {
        for node in self.network.reachable() {
            if node != self.network.me() {
                self.send_payload(node, queue, note, payload);
            }
        }
    }

    pub fn is_cramped(&self) -> bool {
        self.held_bytes > self.limits.held_bytes
    }

    /// Whether checkpoints alone do not keep the entries within bounds, because a disk or a follower is behind.
    pub fn is_overrun(&self) -> bool {
        self.held_bytes > 2 * self.limits.held_bytes
    }
}
