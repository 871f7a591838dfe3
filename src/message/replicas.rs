//! What the shards know of a quorum queue's Raft group, in the form that they tell each other and management.

use serde::{Deserialize, Serialize};

use crate::base::NodeId;

/// A group's configuration, as Raft has applied it. Each list is sorted. This is part of the data format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupMembers {
    pub voters: Vec<NodeId>,
    /// During a joint change, the voters from before it. Otherwise empty.
    pub outgoing: Vec<NodeId>,
    pub learners: Vec<NodeId>,
    /// The outgoing voters that become learners when the joint change ends.
    pub learners_next: Vec<NodeId>,
}

/// An entry of a Raft log. Of two logs, the one whose last entry has the greater position is the more up to date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogPosition {
    pub term: u64,
    pub index: u64,
}

/// What a replica without a leader has on its disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub node: NodeId,
    /// The generation of its data, which may be earlier than the catalog's.
    pub generation: u64,
    /// Whether it has stopped for good in the catalog's generation, so that its log cannot change.
    pub is_sealed: bool,
    /// Whether it has a log, and is not known to have lost entries that it acknowledged.
    pub is_intact: bool,
    pub last: LogPosition,
    pub applied_index: u64,
    /// As of `applied_index`.
    pub members: GroupMembers,
    /// As of `applied_index`. Later entries may hold more.
    pub message_count: u64,
    /// Whatever was committed after `applied_index` was stored by a majority of one of these. `None` if unknown.
    pub deciding_sets: Option<Vec<Vec<NodeId>>>,
}

impl GroupMembers {
    pub fn is_joint(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// In either half of a joint configuration.
    pub fn is_voter(&self, node: NodeId) -> bool {
        self.voters.contains(&node) || self.outgoing.contains(&node)
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.is_voter(node) || self.learners.contains(&node)
    }

    /// Each voter of either half, once.
    pub fn all_voters(&self) -> impl Iterator<Item = NodeId> {
        let leaving = self
            .outgoing
            .iter()
            .filter(|node| !self.voters.contains(node));
        self.voters.iter().chain(leaving).copied()
    }

    /// Whether the nodes that `counts` picks could elect a leader and commit.
    pub fn has_quorum(&self, counts: impl Fn(NodeId) -> bool) -> bool {
        is_majority(&self.voters, &counts)
            && (!self.is_joint() || is_majority(&self.outgoing, &counts))
    }
}

/// Whether `counts` picks more than half of `voters`.
pub fn is_majority(voters: &[NodeId], counts: impl Fn(NodeId) -> bool) -> bool {
    voters.iter().filter(|&&node| counts(node)).count() > voters.len() / 2
}
