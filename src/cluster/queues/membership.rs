//! Brings a group's members in line with those that the catalog wants, one safe step at a time. A newcomer learns first,
//! and votes only once it has caught up.

use raft::eraftpb::ConfChangeType;
use raft::{ProgressState, Raft};

use super::Network;
use super::contents::Summary;
use super::raft_log::RaftLog;
use crate::message::NodeId;

/// A replica that lacks fewer entries than this counts as caught up.
const NEAR_ENTRIES: u64 = 64;

pub enum Step {
    Change(ConfChangeType, u64),
    /// The leader itself has to go.
    HandOver,
}

/// What the leader should do next, given the members that it has applied.
pub fn next_step(
    raft: &Raft<RaftLog>,
    applied: &Summary,
    wanted: &[NodeId],
    network: &Network,
) -> Option<Step> {
    let Summary {
        voters, learners, ..
    } = applied;
    let is_wanted = |id: u64| wanted.contains(&NodeId(id));
    // Nothing else can be agreed while the other of two voters is gone for good.
    let ghost = voters
        .iter()
        .find(|&&id| voters.len() == 2 && network.is_retired(NodeId(id)));
    if let Some(&id) = ghost.or_else(|| learners.iter().find(|&&id| !is_wanted(id))) {
        return Some(Step::Change(ConfChangeType::RemoveNode, id));
    }
    if let Some(node) = wanted
        .iter()
        .find(|node| !voters.contains(&node.0) && !learners.contains(&node.0))
    {
        return Some(Step::Change(ConfChangeType::AddLearnerNode, node.0));
    }
    // A promotion that cannot be committed would keep the survivor of two voters from ever going on alone.
    let has_majority = voters
        .iter()
        .filter(|&&id| network.reaches(NodeId(id)))
        .count()
        > voters.len() / 2;
    if let Some(&id) = learners
        .iter()
        .find(|&&id| has_majority && is_caught_up(raft, id, network))
    {
        return Some(Step::Change(ConfChangeType::AddNode, id));
    }
    // A voter that works stays until its successors can take over, and none goes if the rest could not carry on.
    let has_successors = learners.iter().any(|&id| network.reaches(NodeId(id)));
    let can_go = |id: u64| {
        let working = voters
            .iter()
            .filter(|&&other| other != id && is_caught_up(raft, other, network))
            .count();
        working > (voters.len() - 1) / 2 && !(has_successors && network.reaches(NodeId(id)))
    };
    let leaver = voters
        .iter()
        .copied()
        .filter(|&id| !is_wanted(id) && can_go(id))
        .min_by_key(|&id| id == raft.id)?;
    Some(if leaver == raft.id {
        Step::HandOver
    } else {
        Step::Change(ConfChangeType::RemoveNode, leaver)
    })
}

/// The voter that is best placed to take over.
pub fn heir(
    raft: &Raft<RaftLog>,
    applied: &Summary,
    wanted: &[NodeId],
    network: &Network,
) -> Option<u64> {
    let fit = applied
        .voters
        .iter()
        .copied()
        .filter(|&id| id != raft.id && is_caught_up(raft, id, network));
    fit.max_by_key(|&id| {
        (
            wanted.contains(&NodeId(id)),
            raft.prs().get(id).map(|progress| progress.matched),
        )
    })
}

pub fn is_caught_up(raft: &Raft<RaftLog>, id: u64, network: &Network) -> bool {
    network.reaches(NodeId(id))
        && raft.prs().get(id).is_some_and(|progress| {
            progress.state != ProgressState::Snapshot
                && progress.matched > raft.raft_log.committed.saturating_sub(NEAR_ENTRIES)
        })
}
