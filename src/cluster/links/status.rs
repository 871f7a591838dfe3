//! What nodes tell each other about themselves, and the grounds on which one refuses another.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::base::{BootEpoch, Name, NodeId};
use crate::cluster::progress::KnownProgress;

/// Random, and chosen by the node that founds the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ClusterId(pub u64);

/// Identifies one start of a node. Two copies of a data directory reach the same epoch, and only
/// the random nonce tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Incarnation {
    pub(crate) epoch: BootEpoch,
    pub(crate) nonce: u64,
}

/// What a node says of itself in the handshake and in each heartbeat.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub(crate) id: NodeId,
    pub(crate) name: Name,
    pub(crate) incarnation: Incarnation,
    /// `None` until the node has joined or founded a cluster.
    pub(crate) cluster: Option<ClusterId>,
    /// The node has a lone node's data, so it can found a cluster but not join one.
    pub(crate) has_data: bool,
    /// `None` until its shards run.
    pub(crate) stats: Option<NodeStats>,
    /// What the node knows of how far each member's disk is synced, its own included. A heartbeat
    /// carries this in a section of its own.
    #[serde(skip)]
    pub(crate) progress: KnownProgress,
}

/// A running node's state, at most a heartbeat old.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeStats {
    pub(crate) version: String,
    pub(crate) os_pid: u32,
    pub(crate) uptime_millis: u64,
    pub(crate) shard_count: u16,
    pub(crate) connection_count: u64,
    pub(crate) channel_count: u64,
    pub(crate) memory_used_bytes: u64,
    pub(crate) memory_limit_bytes: u64,
    pub(crate) disk_free_bytes: u64,
    pub(crate) disk_limit_bytes: u64,
    pub(crate) memory_alarm: bool,
    pub(crate) disk_alarm: bool,
    /// 0 unless the disk counts as hung.
    pub(crate) disk_stalled_millis: u64,
    /// Damaged messages and segments that were found lately.
    pub(crate) recent_damage_count: u64,
    /// Damaged messages that are neither repaired nor removed.
    pub(crate) unrepaired_count: u64,
    pub(crate) is_drained: bool,
}

/// What the links need to know of the catalog: whom to dial, and whom to refuse.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MembershipView {
    pub(crate) cluster: Option<ClusterId>,
    pub(crate) members: Vec<Name>,
    pub(crate) retired: BTreeSet<NodeId>,
    /// The latest incarnation that each member is known to have had.
    pub(crate) incarnations: BTreeMap<NodeId, Incarnation>,
    /// The clusters that this node left when it was recovered alone, each with the id that it had
    /// there.
    pub(crate) superseded: BTreeMap<ClusterId, NodeId>,
}

/// Why a node may never again take part with its present data directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Expulsion {
    #[error("it was removed from the cluster, or replaced by another node of its name")]
    Retired,
    #[error(
        "its data directory is older than what the cluster has seen of it, so it could break its promises"
    )]
    RolledBack,
    #[error("its cluster was given up when one of the members was recovered alone")]
    Superseded { by: NodeId },
    #[error("its damaged journal no longer says which cluster it belonged to")]
    Unidentified,
}

/// Why one node will not link with another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("it belongs to another cluster")]
    OtherCluster,
    #[error("two running nodes have the name {0}")]
    NameTaken(Name),
    #[error("the node there calls itself {0}, and must be listed by that very name")]
    Misnamed(Name),
    #[error(transparent)]
    Expelled(Expulsion),
}

impl MembershipView {
    pub(crate) fn expulsion(&self, node: NodeId, run: Incarnation) -> Option<Expulsion> {
        if self.retired.contains(&node) {
            return Some(Expulsion::Retired);
        }
        // Each start raises the epoch, so a different start with no higher one is from an old copy.
        let latest = self.incarnations.get(&node)?;
        let is_rolled_back = run != *latest && run.epoch <= latest.epoch;
        is_rolled_back.then_some(Expulsion::RolledBack)
    }

    /// A peer that is not a known member is accepted, because this node's catalog may be out of
    /// date.
    pub(crate) fn refusal(&self, peer: &NodeStatus) -> Option<Refusal> {
        match (self.cluster, peer.cluster) {
            (Some(ours), Some(theirs)) if ours != theirs => match self.superseded.get(&theirs) {
                Some(&by) => Some(Refusal::Expelled(Expulsion::Superseded { by })),
                None => Some(Refusal::OtherCluster),
            },
            _ => self
                .expulsion(peer.id, peer.incarnation)
                .map(Refusal::Expelled),
        }
    }
}

impl NodeStatus {
    pub(crate) fn is_drained(&self) -> bool {
        self.stats.as_ref().is_some_and(|stats| stats.is_drained)
    }
}
