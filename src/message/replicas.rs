//! What the shards know of a quorum queue's Raft group, in the form that they tell each other and
//! management.

use serde::{Deserialize, Serialize};

use crate::base::NodeId;

/// A group's configuration, as Raft has applied it. Each list is sorted. This is part of the data
/// format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupMembers {
    pub voters: Vec<NodeId>,
    /// During a joint change, the voters from before it. Otherwise empty.
    pub outgoing: Vec<NodeId>,
    pub(crate) learners: Vec<NodeId>,
    /// The outgoing voters that become learners when the joint change ends.
    pub(crate) learners_next: Vec<NodeId>,
}

/// An entry of a Raft log. Of two logs, the one whose last entry has the greater position is the
/// more up to date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LogPosition {
    pub(crate) term: u64,
    pub(crate) index: u64,
}

/// What a replica without a leader has on its disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ReplicaReport {
    pub(crate) node: NodeId,
    /// The generation of its data, which may be earlier than the catalog's.
    pub(crate) generation: u64,
    /// Whether it has stopped for good in the catalog's generation, so that its log cannot change.
    pub(crate) is_sealed: bool,
    /// Whether it has a log, and is not known to have lost entries that it acknowledged.
    pub(crate) is_intact: bool,
    pub(crate) last: LogPosition,
    pub(crate) applied_index: u64,
    /// As of `applied_index`.
    pub(crate) members: GroupMembers,
    /// As of `applied_index`. Later entries may hold more.
    pub(crate) message_count: u64,
    /// The sets of voters that have been in force since `applied_index`. Whatever was committed
    /// after it was stored by a majority of one of them. `None` if they are unknown.
    pub(crate) deciding_sets: Option<Vec<Vec<NodeId>>>,
}

impl GroupMembers {
    pub(crate) fn is_joint(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Whether the node votes in either half of a joint configuration.
    pub(crate) fn is_voter(&self, node: NodeId) -> bool {
        self.voters.contains(&node) || self.outgoing.contains(&node)
    }

    pub(crate) fn contains(&self, node: NodeId) -> bool {
        self.is_voter(node) || self.learners.contains(&node)
    }

    /// Each voter of either half, once.
    pub(crate) fn all_voters(&self) -> impl Iterator<Item = NodeId> {
        let leaving = self
            .outgoing
            .iter()
            .filter(|node| !self.voters.contains(node));
        self.voters.iter().chain(leaving).copied()
    }

    /// Whether the nodes for which `is_counted` is true could elect a leader and commit.
    pub(crate) fn has_quorum(&self, is_counted: impl Fn(NodeId) -> bool) -> bool {
        is_majority(&self.voters, &is_counted)
            && (!self.is_joint() || is_majority(&self.outgoing, &is_counted))
    }
}

/// Whether `is_counted` is true for more than half of `voters`.
pub(crate) fn is_majority(voters: &[NodeId], is_counted: impl Fn(NodeId) -> bool) -> bool {
    voters.iter().filter(|&&node| is_counted(node)).count() > voters.len() / 2
}
