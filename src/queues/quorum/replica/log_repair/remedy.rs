//! Decides what a replica with a damaged Raft log does, once every other replica has said how far
//! it has got.
//!
//! - **It rejoins** if an intact voter has the longest log, or every majority includes an intact
//!   voter. Every committed entry is then on one of those. It takes the highest term as one in
//!   which it has voted, since whoever had its lost vote has reached that vote's term. And it takes
//!   the longest of their logs as acknowledged, which keeps it from voting for a shorter one, and
//!   from leading, until it has caught up. A learner's log does not count, since a learner cannot
//!   be elected.
//! - **Otherwise no voter's log is known to be complete**, as when there are no other replicas. The
//!   catalog then seals the generation, because the replicas without damage might still elect a
//!   leader and commit entries that their answers did not show. Once all have answered again, the
//!   catalog founds the next generation from the longest log, with all of it that is whole.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::base::{NodeId, Seq};
use crate::message::{GroupMembers, LogPosition};

/// What a replica has of the catalog's generation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LogStatus {
    pub(super) term: u64,
    pub(super) condition: Condition,
    /// It knows that the generation is sealed, so its log can no longer grow.
    pub(super) is_sealed: bool,
    /// Its last whole entry, even if damage comes before that.
    pub(super) last: LogPosition,
    /// How far it has acknowledged entries that it knows it has lost.
    pub(super) acknowledged: LogPosition,
    /// It has applied or stored no message from this one on.
    pub(super) messages_end: Seq,
    pub(super) applied_index: u64,
    pub(super) members: GroupMembers,
}

/// From worst to best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Condition {
    /// It is empty, or is catching up on entries that it has lost.
    #[default]
    Incomplete,
    Damaged,
    Intact,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Remedy {
    Rejoin {
        term: u64,
        acknowledged: LogPosition,
    },
    AskCatalog(CatalogStep),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum CatalogStep {
    Seal,
    /// Begin the next generation from this node's replica.
    Refound(NodeId),
}

/// How good a copy a replica is. The fields are compared in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// A replica that has lost its checkpoint may have no entry to show how far it had got. If it
    /// has later messages than any replica with a log, this is their end.
    messages_past_all_logs: Option<Seq>,
    last: LogPosition,
    condition: Condition,
    is_intact_voter: bool,
    applied_index: u64,
    node: Reverse<NodeId>,
}

/// `statuses` has an answer from every replica that could be a voter, and from this one.
pub(super) fn choose_remedy(statuses: &BTreeMap<NodeId, LogStatus>) -> Remedy {
    let best = statuses
        .keys()
        .copied()
        .max_by_key(|&node| rank(statuses, node));
    let best = best.expect("this replica's own status is there");
    let complete = voter_with_complete_log(statuses, best);

    // A seal cannot be undone, so after one only a new generation brings the queue back.
    if statuses.values().all(|status| status.is_sealed) {
        return Remedy::AskCatalog(CatalogStep::Refound(complete.unwrap_or(best)));
    }
    let is_being_sealed = statuses.values().any(|status| status.is_sealed);
    match complete {
        Some(complete) if !is_being_sealed => {
            let mut term = 0;
            let mut acknowledged = statuses[&complete].last;
            for status in statuses.values() {
                term = term.max(status.term);
                acknowledged = acknowledged.max(status.acknowledged);
            }
            Remedy::Rejoin { term, acknowledged }
        }
        _ => Remedy::AskCatalog(CatalogStep::Seal),
    }
}

/// The intact voter that has every committed entry, if one is known to. `best` has the highest rank
/// of all replicas.
fn voter_with_complete_log(statuses: &BTreeMap<NodeId, LogStatus>, best: NodeId) -> Option<NodeId> {
    let intact_voters = || {
        let nodes = statuses.keys().copied();
        nodes.filter(|&node| is_intact_voter(statuses, node))
    };
    let best_intact = intact_voters().max_by_key(|&node| rank(statuses, node))?;
    let most_applied = intact_voters().max_by_key(|node| statuses[node].applied_index)?;
    let could_commit_without_intact_voters = statuses[&most_applied]
        .members
        .has_quorum(|node| !is_intact_voter(statuses, node));
    (best_intact == best || !could_commit_without_intact_voters).then_some(best_intact)
}

fn is_intact_voter(statuses: &BTreeMap<NodeId, LogStatus>, node: NodeId) -> bool {
    statuses.get(&node).is_some_and(|status| {
        status.condition == Condition::Intact && status.members.is_voter(node)
    })
}

fn rank(statuses: &BTreeMap<NodeId, LogStatus>, node: NodeId) -> Rank {
    let status = &statuses[&node];
    let with_logs = statuses.values().filter(|other| other.applied_index > 0);
    let end_of_all_logs = with_logs.map(|other| other.messages_end).max();
    let has_lost_checkpoint = status.condition == Condition::Damaged && status.applied_index == 0;
    let is_past_all_logs =
        has_lost_checkpoint && end_of_all_logs.is_none_or(|end| status.messages_end > end);
    Rank {
        messages_past_all_logs: is_past_all_logs.then_some(status.messages_end),
        last: status.last,
        condition: status.condition,
        is_intact_voter: is_intact_voter(statuses, node),
        applied_index: status.applied_index,
        node: Reverse(node),
    }
}

#[cfg(test)]
mod tests {
    use super::Condition::{Damaged, Incomplete, Intact};
    use super::*;

    const SEAL: Remedy = Remedy::AskCatalog(CatalogStep::Seal);

    /// The replicas are nodes 1, 2 and so on, and the first `voter_count` vote. One with the last
    /// index 0 has lost its checkpoint, and has 100 messages.
    fn statuses(voter_count: u64, logs: &[(Condition, u64)]) -> BTreeMap<NodeId, LogStatus> {
        let status = |&(condition, index): &(Condition, u64)| LogStatus {
            term: 3,
            condition,
            last: LogPosition {
                term: 3.min(index),
                index,
            },
            messages_end: Seq(if index == 0 { 100 } else { index }),
            applied_index: index,
            members: GroupMembers {
                voters: (1..=voter_count).map(NodeId).collect(),
                ..GroupMembers::default()
            },
            ..LogStatus::default()
        };
        (1..).map(NodeId).zip(logs.iter().map(status)).collect()
    }

    /// In a group of voters only.
    fn remedy(logs: &[(Condition, u64)]) -> Remedy {
        choose_remedy(&statuses(logs.len() as u64, logs))
    }

    fn remedy_once_sealed(voter_count: u64, logs: &[(Condition, u64)]) -> Remedy {
        let mut statuses = statuses(voter_count, logs);
        for status in statuses.values_mut() {
            status.is_sealed = true;
        }
        choose_remedy(&statuses)
    }

    fn rejoin_at(index: u64) -> Remedy {
        let acknowledged = LogPosition { term: 3, index };
        Remedy::Rejoin {
            term: 3,
            acknowledged,
        }
    }

    fn refound_from(node: u64) -> Remedy {
        Remedy::AskCatalog(CatalogStep::Refound(NodeId(node)))
    }

    #[test]
    fn damaged_minority_waits_for_the_longest_intact_log() {
        assert_eq!(
            remedy(&[(Damaged, 99), (Intact, 7), (Intact, 9)]),
            rejoin_at(9)
        );
        assert_eq!(remedy(&[(Damaged, 0), (Intact, 7)]), rejoin_at(7));
    }

    #[test]
    fn damaged_majority_follows_an_intact_replica_only_if_that_is_not_behind() {
        assert_eq!(
            remedy(&[(Damaged, 9), (Damaged, 8), (Intact, 9)]),
            rejoin_at(9)
        );
        assert_eq!(
            remedy(&[(Damaged, 0), (Damaged, 0), (Intact, 100)]),
            rejoin_at(100)
        );
        for (logs, founder) in [
            ([(Damaged, 8), (Damaged, 9), (Intact, 7)], 2),
            ([(Damaged, 0), (Damaged, 0), (Intact, 7)], 1),
        ] {
            assert_eq!(remedy(&logs), SEAL);
            assert_eq!(remedy_once_sealed(3, &logs), refound_from(founder));
        }
    }

    #[test]
    fn only_replica_goes_on_from_what_it_has() {
        assert_eq!(remedy_once_sealed(1, &[(Damaged, 0)]), refound_from(1));
    }

    #[test]
    fn founder_is_chosen_only_once_no_log_can_grow() {
        let mut answers = statuses(3, &[(Damaged, 9), (Intact, 7), (Incomplete, 5)]);
        assert_eq!(choose_remedy(&answers), SEAL);
        answers.get_mut(&NodeId(1)).unwrap().is_sealed = true;
        assert_eq!(choose_remedy(&answers), SEAL);

        // The other two elected a leader and committed more before they heard of the seal.
        let logs = [(Damaged, 9), (Intact, 12), (Intact, 12)];
        assert_eq!(remedy_once_sealed(3, &logs), refound_from(2));
    }

    #[test]
    fn damaged_voter_never_waits_for_a_log_that_only_a_learner_has() {
        let only_voter = [(Damaged, 9), (Intact, 9)];
        assert_eq!(choose_remedy(&statuses(1, &only_voter)), SEAL);
        assert_eq!(remedy_once_sealed(1, &only_voter), refound_from(2));

        let pair = [(Damaged, 9), (Intact, 7), (Intact, 9)];
        assert_eq!(choose_remedy(&statuses(2, &pair)), rejoin_at(7));
    }
}
