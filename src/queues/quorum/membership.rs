//! Brings a quorum queue's members in line with those that the catalog wants.
//!
//! A newcomer is first a learner, and votes once it has caught up. A voter that is to go becomes a
//! learner, and is then removed. The record of that last entry carries a commit index past the
//! joint change. So once it is committed, no replica that could be elected will need the departed
//! one's vote, even after a restart. Only then may the departed one be erased.

use super::raft_log::QueueRaft;
use crate::base::NodeId;
use crate::message::{GroupMembers, is_majority};
use crate::queues::peer_outbox::PeerOutbox;
use crate::raft::{MembershipChange, Replication};

/// A replica that lacks fewer committed entries than this is near enough to take the lead.
const NEAR_ENTRIES: u64 = 64;
/// A replica has caught up if it gets all that was committed at the start of a round within that
/// round.
const ROUND_TICKS: usize = 20;

pub(super) enum Step {
    Propose(MembershipChange),
    /// The leader itself has to go.
    TransferLeadership,
}

/// Chooses a leader's changes of members. Call [`next_step`](Self::next_step) at each tick at which
/// no change is under way.
#[derive(Default)]
pub(super) struct Reconciler {
    /// `None` while the voters are those that are wanted.
    round: Option<CatchUpRound>,
}

struct CatchUpRound {
    /// The commit index when the round began.
    goal_index: u64,
    ticks: usize,
}

impl Reconciler {
    pub(super) fn next_step(
        &mut self,
        raft: &QueueRaft,
        members: &GroupMembers,
        wanted: &[NodeId],
        peers: &PeerOutbox,
    ) -> Option<Step> {
        if let Some(change) = MembershipChange::next_immediate(members, wanted) {
            return Some(Step::Propose(change));
        }
        if members.learners.is_empty() && members.voters.iter().all(|node| wanted.contains(node)) {
            self.round = None;
            return None;
        }

        let goal_index = self.count_tick(raft.commit_index());
        let has_caught_up = |node: NodeId| {
            let progress = raft.progress(node);
            peers.reaches(node) && progress.is_some_and(|progress| progress.matched >= goal_index)
        };
        let mut voters = wanted.to_vec();
        voters.retain(|&node| members.is_voter(node) || has_caught_up(node));

        // An unwanted voter that works stays until its successors can vote, and all the voters that
        // stay and are up have caught up.
        let awaits_learner = voters.len() < wanted.len();
        let awaits_voter = voters
            .iter()
            .any(|&node| peers.reaches(node) && !has_caught_up(node));
        if awaits_learner || awaits_voter || !is_majority(&voters, has_caught_up) {
            let unwanted = members.voters.iter().filter(|node| !wanted.contains(node));
            voters.extend(unwanted.filter(|&&node| peers.reaches(node)));
        } else if !voters.contains(&raft.me()) {
            let can_lead = |&node: &NodeId| members.is_voter(node) && has_caught_up(node);
            if voters.iter().any(can_lead) {
                return Some(Step::TransferLeadership);
            }
            // The leader's successors must vote before one of them can lead.
            voters.push(raft.me());
        }
        voters.sort_unstable();

        // A joint change that cannot commit would block every later change.
        let can_commit =
            is_majority(&voters, has_caught_up) && members.has_quorum(|node| peers.reaches(node));
        if voters == members.voters || !can_commit {
            return None;
        }
        Some(Step::Propose(MembershipChange::EnterJoint {
            promote: difference(&voters, &members.voters),
            demote: difference(&members.voters, &voters),
            remove: Vec::new(),
        }))
    }

    /// Returns the index that a replica must have reached in the current round.
    fn count_tick(&mut self, commit_index: u64) -> u64 {
        self.round.take_if(|round| round.ticks >= ROUND_TICKS);
        let round = self.round.get_or_insert(CatchUpRound {
            goal_index: commit_index,
            ticks: 0,
        });
        round.ticks += 1;
        round.goal_index
    }
}

fn difference(nodes: &[NodeId], excluded: &[NodeId]) -> Vec<NodeId> {
    let nodes = nodes.iter().copied();
    nodes.filter(|node| !excluded.contains(node)).collect()
}

/// The voter that is best placed to take the lead: a wanted one first, and then the one with most
/// entries.
pub(super) fn best_transferee(
    raft: &QueueRaft,
    members: &GroupMembers,
    wanted: &[NodeId],
    peers: &PeerOutbox,
) -> Option<NodeId> {
    let voters = members.voters.iter().copied();
    let candidates = voters.filter(|&node| node != raft.me() && is_near(raft, node, peers));
    candidates.max_by_key(|&node| {
        let matched = raft.progress(node).map(|progress| progress.matched);
        (wanted.contains(&node), matched)
    })
}

/// Whether a replica is up, and lacks few of the committed entries.
pub(super) fn is_near(raft: &QueueRaft, node: NodeId, peers: &PeerOutbox) -> bool {
    peers.reaches(node)
        && raft.progress(node).is_some_and(|progress| {
            progress.replication != Replication::NeedsSnapshot
                && progress.matched > raft.commit_index().saturating_sub(NEAR_ENTRIES)
        })
}
