//! A replica's state as of one entry, without its messages. A checkpoint stores it, and a snapshot
//! carries it. All that is serialised here is part of the data format.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::base::{NodeId, Seq};
use crate::message::{GroupMembers, LogPosition};
use crate::queues::quorum::log_command::PublishDecision;
use crate::raft::Snapshot;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct AppliedState {
    /// The index of the last applied entry, or 0 for a replica that has no log yet.
    pub(crate) index: u64,
    /// The term of that entry.
    pub(crate) term: u64,
    pub(crate) members: GroupMembers,
    /// The sequence number that the next message gets.
    pub(crate) next_seq: Seq,
    /// What each node's proxy has published.
    pub(crate) dedup_by_node: BTreeMap<NodeId, DedupState>,
    /// The number of the [`Generation`](crate::catalog::Generation) that this data belongs to.
    pub(crate) generation: u64,
    /// The last term in which the voters may have changed without joint consensus, as they did in
    /// data format 1.
    pub(crate) legacy_change_term: u64,
}

/// A [`AppliedState`] as data format 1 stored it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AppliedStateV1 {
    index: u64,
    term: u64,
    voters: Vec<NodeId>,
    learners: Vec<NodeId>,
    next_seq: Seq,
    publishers: BTreeMap<NodeId, DedupState>,
}

/// Enough to give a publish that a proxy sends again the confirm that it had the first time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct DedupState {
    /// The publishes with lower numbers have been applied.
    next_number: u64,
    /// The numbers of the nacked publishes that the proxy may still send again. In order.
    refused: VecDeque<Range<u64>>,
}

impl AppliedState {
    /// The state that a new queue starts from. Each of its first members works this out for itself.
    pub(crate) fn founding(members: &[NodeId], next_seq: Seq) -> Self {
        let mut voters = members.to_vec();
        voters.sort_unstable();
        Self {
            index: 1,
            term: 1,
            members: GroupMembers {
                voters,
                ..GroupMembers::default()
            },
            next_seq,
            ..Self::default()
        }
    }

    /// The state of a replica that waits for its first snapshot.
    pub(crate) fn empty(generation: u64) -> Self {
        Self {
            generation,
            ..Self::default()
        }
    }

    /// `false` for a replica that is new or erased, until it has installed a snapshot.
    pub(crate) fn has_log(&self) -> bool {
        self.index > 0
    }

    pub(crate) fn position(&self) -> LogPosition {
        LogPosition {
            term: self.term,
            index: self.index,
        }
    }

    /// The part that Raft needs. The rest, and the messages, travel apart.
    pub(crate) fn to_raft_snapshot(&self) -> Snapshot {
        Snapshot {
            position: self.position(),
            members: self.members.clone(),
            data: Bytes::new(),
        }
    }
}

impl From<AppliedStateV1> for AppliedState {
    fn from(mut old: AppliedStateV1) -> Self {
        old.voters.sort_unstable();
        old.learners.sort_unstable();
        Self {
            index: old.index,
            term: old.term,
            members: GroupMembers {
                voters: old.voters,
                learners: old.learners,
                ..GroupMembers::default()
            },
            next_seq: old.next_seq,
            dedup_by_node: old.publishers,
            generation: 0,
            legacy_change_term: old.term,
        }
    }
}

impl DedupState {
    /// Whether the publish with this number was accepted. `None` if it has not been applied.
    pub(crate) fn outcome_if_applied(&self, number: u64) -> Option<bool> {
        if number >= self.next_number {
            return None;
        }
        let run = self.refused.partition_point(|run| run.end <= number);
        Some(self.refused.get(run).is_none_or(|run| number < run.start))
    }

    /// Records the outcome of some publishes, and forgets the refusals of those that the proxy will
    /// never send again.
    #[inline]
    pub(crate) fn record(&mut self, decision: PublishDecision) {
        let numbers = decision.numbers();
        self.next_number = numbers.end;
        let oldest_open = numbers.start + 1 - u64::from(decision.unconfirmed_span);
        let is_confirmed = |run: &mut Range<u64>| run.end <= oldest_open;
        while self.refused.pop_front_if(is_confirmed).is_some() {}
        if decision.accepted {
            return;
        }
        match self.refused.back_mut() {
            Some(run) if run.end == numbers.start => run.end = numbers.end,
            _ => self.refused.push_back(numbers),
        }
    }
}
