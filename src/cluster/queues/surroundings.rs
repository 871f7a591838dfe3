//! What the replicas of one log share, and the bounds that hold for them together.

use super::Network;
use crate::message::{NodeId, Now};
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
    pub now: Now,
    pub random: &'a mut fastrand::Rng,
    /// How much more the log's snapshots may send for now.
    pub allowance_bytes: &'a mut usize,
    /// What the log's replicas together hold of their entries in memory.
    pub held_bytes: usize,
    pub limits: Limits,
}

impl<D: Disk> Surroundings<'_, D> {
    pub fn is_cramped(&self) -> bool {
        self.held_bytes > self.limits.held_bytes
    }

    /// Whether checkpoints alone do not keep the entries within bounds, because a disk or a follower is behind.
    pub fn is_overrun(&self) -> bool {
        self.held_bytes > 2 * self.limits.held_bytes
    }
}
