//! Brings a group's members in line with those that the catalog wants.
//!
//! The voters change only by joint consensus. A newcomer is first a learner, and votes once it has caught up. A voter
//! that is to go becomes a learner, and is then removed. The record of that last entry carries a commit index past the
//! joint change, so once it is committed no replica that could be elected will need the departed one's vote, even after
//! a restart. Only then may the departed one be erased.
//!
//! The leader ends a joint change itself. The crate's `auto_leave` can miss that when the leader changes.

use protobuf::Message as _;
use raft::eraftpb::{
    ConfChange, ConfChangeSingle, ConfChangeTransition, ConfChangeType, ConfChangeV2, ConfState,
    Entry, EntryType,
};
use raft::{ProgressState, Raft};

use super::raft_log::RaftLog;
use crate::base::NodeId;
use crate::message::{GroupMembers, is_majority};
use crate::queues::peer_outbox::PeerOutbox;

/// A replica that lacks fewer entries than this is near enough to take the lead.
const NEAR_ENTRIES: u64 = 64;
/// A replica has caught up if it gets all that was committed at the start of a round within that round.
const ROUND_TICKS: usize = 20;

pub(crate) enum Step {
    Propose(ConfChangeV2),
    /// The leader itself has to go.
    TransferLeadership,
}

/// Chooses a leader's changes of members. Call [`next_step`](Self::next_step) at each tick at which no change is under way.
#[derive(Default)]
pub(crate) struct Reconciler {
    /// `None` while the voters are those that are wanted.
    round: Option<Round>,
}

struct Round {
    goal_index: u64,
    ticks: usize,
}

impl Reconciler {
    pub(crate) fn next_step(
        &mut self,
        raft: &Raft<RaftLog>,
        members: &GroupMembers,
        wanted: &[NodeId],
        peers: &PeerOutbox,
    ) -> Option<Step> {
        if members.is_joint() {
            // An empty change means "leave the joint configuration".
            return Some(Step::Propose(ConfChangeV2::default()));
        }
        if let Some(&node) = members.learners.iter().find(|node| !wanted.contains(node)) {
            return Some(change_learner(ConfChangeType::RemoveNode, node));
        }
        if let Some(&node) = wanted.iter().find(|&&node| !members.contains(node)) {
            return Some(change_learner(ConfChangeType::AddLearnerNode, node));
        }
        if members.learners.is_empty() && members.voters.iter().all(|node| wanted.contains(node)) {
            self.round = None;
            return None;
        }

        let goal_index = self.count_tick(raft.raft_log.committed);
        let has_caught_up = |node: NodeId| {
            peers.reaches(node)
                && raft
                    .prs()
                    .get(node.0)
                    .is_some_and(|progress| progress.matched >= goal_index)
        };
        let mut voters: Vec<NodeId> = wanted
            .iter()
            .copied()
            .filter(|&node| members.is_voter(node) || has_caught_up(node))
            .collect();

        // A voter that works stays until its successors can vote, and all that stay and are up have caught up.
        let is_anyone_behind = voters.len() < wanted.len()
            || voters
                .iter()
                .any(|&node| peers.reaches(node) && !has_caught_up(node));
        let me = NodeId(raft.id);
        if is_anyone_behind || !is_majority(&voters, has_caught_up) {
            let is_working_leaver =
                |node: &&NodeId| !wanted.contains(node) && peers.reaches(**node);
            voters.extend(members.voters.iter().filter(is_working_leaver));
        } else if !voters.contains(&me) {
            if voters
                .iter()
                .any(|&node| members.is_voter(node) && has_caught_up(node))
            {
                return Some(Step::TransferLeadership);
            }
            // Its successors must vote before one of them can lead.
            voters.push(me);
        }
        voters.sort_unstable();
        let is_worthwhile = voters != members.voters
            && is_majority(&voters, has_caught_up)
            && members.has_quorum(|node| peers.reaches(node));
        is_worthwhile.then(|| Step::Propose(enter_joint(&members.voters, &voters)))
    }

    /// Returns the index that a replica must have reached in the current round.
    fn count_tick(&mut self, committed: u64) -> u64 {
        self.round.take_if(|round| round.ticks >= ROUND_TICKS);
        let round = self.round.get_or_insert(Round {
            goal_index: committed,
            ticks: 0,
        });
        round.ticks += 1;
        round.goal_index
    }
}

/// A change that leaves the voters as they are, and so needs no joint configuration.
fn change_learner(change_type: ConfChangeType, node: NodeId) -> Step {
    Step::Propose(simple_change(change_type, node))
}

fn simple_change(change_type: ConfChangeType, node: NodeId) -> ConfChangeV2 {
    let mut change = ConfChangeV2::default();
    change.changes.push(single(change_type, node));
    change
}

fn enter_joint(old: &[NodeId], new: &[NodeId]) -> ConfChangeV2 {
    let mut change = ConfChangeV2::default();
    change.set_transition(ConfChangeTransition::Explicit);
    for &node in new.iter().filter(|node| !old.contains(node)) {
        change.changes.push(single(ConfChangeType::AddNode, node));
    }
    for &node in old.iter().filter(|node| !new.contains(node)) {
        change
            .changes
            .push(single(ConfChangeType::AddLearnerNode, node));
    }
    change
}

fn single(change_type: ConfChangeType, node: NodeId) -> ConfChangeSingle {
    ConfChangeSingle {
        change_type,
        node_id: node.0,
        ..ConfChangeSingle::default()
    }
}

/// The change of members that an entry holds, if it is one.
pub(crate) fn change_in(entry: &Entry) -> Option<ConfChangeV2> {
    let change = match entry.entry_type {
        EntryType::EntryNormal => return None,
        // Data format 1 changed one voter at a time.
        EntryType::EntryConfChange => ConfChange::parse_from_carllerche_bytes(&entry.data)
            .map(|old| simple_change(old.change_type, NodeId(old.node_id))),
        EntryType::EntryConfChangeV2 => ConfChangeV2::parse_from_carllerche_bytes(&entry.data),
    };
    Some(change.expect("a leader wrote the change"))
}

pub(crate) fn from_conf_state(state: &ConfState) -> GroupMembers {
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

pub(crate) fn to_conf_state(members: &GroupMembers) -> ConfState {
    let ids = |nodes: &[NodeId]| nodes.iter().map(|node| node.0).collect();
    ConfState {
        voters: ids(&members.voters),
        voters_outgoing: ids(&members.outgoing),
        learners: ids(&members.learners),
        learners_next: ids(&members.learners_next),
        ..ConfState::default()
    }
}

/// The voter that is best placed to take the lead.
pub(crate) fn transferee(
    raft: &Raft<RaftLog>,
    members: &GroupMembers,
    wanted: &[NodeId],
    peers: &PeerOutbox,
) -> Option<NodeId> {
    let candidates = members
        .voters
        .iter()
        .copied()
        .filter(|&node| node.0 != raft.id && is_near(raft, node, peers));
    candidates.max_by_key(|node| {
        (
            wanted.contains(node),
            raft.prs().get(node.0).map(|progress| progress.matched),
        )
    })
}

/// Whether a replica has told the leader that it knows the entry at `index` to be committed.
pub(crate) fn knows_commit(raft: &Raft<RaftLog>, node: NodeId, index: u64) -> bool {
    let progress = raft.prs().get(node.0);
    progress.is_some_and(|progress| progress.committed_index >= index)
}

/// Whether a replica is up, and lacks few of the committed entries.
pub(crate) fn is_near(raft: &Raft<RaftLog>, node: NodeId, peers: &PeerOutbox) -> bool {
    peers.reaches(node)
        && raft.prs().get(node.0).is_some_and(|progress| {
            progress.state != ProgressState::Snapshot
                && progress.matched > raft.raft_log.committed.saturating_sub(NEAR_ENTRIES)
        })
}
