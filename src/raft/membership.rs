//! The steps by which a group's members change.
//!
//! A newcomer is first a learner, and the voters change only by joint consensus, even one at a
//! time. When to promote a learner is for the group's user to say.
//!
//! The leader ends a joint configuration with a proposal of its own. The crate's `auto_leave` is
//! never used, because it can miss that step when the leader changes.

use protobuf::Message as _;
use raft_rs::eraftpb::{
    ConfChange, ConfChangeSingle, ConfChangeTransition, ConfChangeType, ConfChangeV2, ConfState,
};

use super::{Entry, EntryKind};
use crate::base::NodeId;
use crate::message::GroupMembers;

/// One step. It takes effect on each member when that member applies its entry.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum MembershipChange {
    AddLearner(NodeId),
    RemoveLearner(NodeId),
    /// From here until `LeaveJoint`, a quorum is a majority of the old voters and one of the new.
    EnterJoint {
        /// Learners that become voters.
        promote: Vec<NodeId>,
        /// Voters that become learners.
        demote: Vec<NodeId>,
        /// Voters that leave the group.
        remove: Vec<NodeId>,
    },
    LeaveJoint,
}

/// What one entry does to the set of voters.
pub(crate) struct VoterChanges {
    pub(crate) added: Vec<NodeId>,
    /// These do not vote afterwards, whether or not they did before.
    pub(crate) removed: Vec<NodeId>,
    pub(crate) leaves_joint: bool,
}

impl MembershipChange {
    /// The next step towards `wanted` that need not wait for anyone to catch up.
    ///
    /// `None` means that the configuration is not joint, that every wanted node is a member, and
    /// that every learner is wanted. Only then may the caller propose `EnterJoint`.
    pub(crate) fn next_immediate(members: &GroupMembers, wanted: &[NodeId]) -> Option<Self> {
        if members.is_joint() {
            return Some(Self::LeaveJoint);
        }
        if let Some(&learner) = members.learners.iter().find(|node| !wanted.contains(node)) {
            return Some(Self::RemoveLearner(learner));
        }
        let &newcomer = wanted.iter().find(|&&node| !members.contains(node))?;
        Some(Self::AddLearner(newcomer))
    }

    pub(super) fn to_proto(&self) -> ConfChangeV2 {
        let mut change = ConfChangeV2::default();
        match self {
            Self::AddLearner(node) => push(&mut change, ConfChangeType::AddLearnerNode, &[*node]),
            Self::RemoveLearner(node) => push(&mut change, ConfChangeType::RemoveNode, &[*node]),
            Self::EnterJoint {
                promote,
                demote,
                remove,
            } => {
                change.set_transition(ConfChangeTransition::Explicit);
                push(&mut change, ConfChangeType::AddNode, promote);
                push(&mut change, ConfChangeType::AddLearnerNode, demote);
                push(&mut change, ConfChangeType::RemoveNode, remove);
            }
            // To the crate, an empty change means "leave the joint configuration".
            Self::LeaveJoint => {}
        }
        change
    }
}

impl Entry {
    /// `None` unless the entry is a change of members.
    pub(crate) fn voter_changes(&self) -> Option<VoterChanges> {
        let change = self.conf_change().expect("a leader wrote the change")?;
        let mut changes = VoterChanges {
            added: Vec::new(),
            removed: Vec::new(),
            leaves_joint: change.leave_joint(),
        };
        for single in &change.changes {
            match single.change_type {
                ConfChangeType::AddNode => changes.added.push(NodeId(single.node_id)),
                ConfChangeType::AddLearnerNode | ConfChangeType::RemoveNode => {
                    changes.removed.push(NodeId(single.node_id));
                }
            }
        }
        Some(changes)
    }

    #[inline]
    pub(super) fn conf_change(&self) -> anyhow::Result<Option<ConfChangeV2>> {
        let change = match self.kind {
            EntryKind::Normal => return Ok(None),
            EntryKind::LegacyMembership => {
                let legacy = ConfChange::parse_from_carllerche_bytes(&self.data)?;
                let mut change = ConfChangeV2::default();
                push(&mut change, legacy.change_type, &[NodeId(legacy.node_id)]);
                change
            }
            EntryKind::Membership => ConfChangeV2::parse_from_carllerche_bytes(&self.data)?,
        };
        Ok(Some(change))
    }
}

fn push(change: &mut ConfChangeV2, change_type: ConfChangeType, nodes: &[NodeId]) {
    for node in nodes {
        change.changes.push(ConfChangeSingle {
            change_type,
            node_id: node.0,
            ..ConfChangeSingle::default()
        });
    }
}

/// The crate lists members in the order of a hash set, which must not decide anything.
pub(super) fn from_conf_state(state: &ConfState) -> GroupMembers {
    let sorted = |ids: &[u64]| {
        let mut nodes: Vec<_> = ids.iter().copied().map(NodeId).collect();
        nodes.sort_unstable();
        nodes
    };
    GroupMembers {
        voters: sorted(&state.voters),
        outgoing: sorted(&state.voters_outgoing),
        learners: sorted(&state.learners),
        learners_next: sorted(&state.learners_next),
    }
}

pub(super) fn to_conf_state(members: &GroupMembers) -> ConfState {
    let ids = |nodes: &[NodeId]| nodes.iter().map(|node| node.0).collect();
    ConfState {
        voters: ids(&members.voters),
        voters_outgoing: ids(&members.outgoing),
        learners: ids(&members.learners),
        learners_next: ids(&members.learners_next),
        ..ConfState::default()
    }
}
