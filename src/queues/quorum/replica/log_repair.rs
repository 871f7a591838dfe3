//! A replica that has found a damaged record in its Raft log at start-up.
//!
//! The record may have been an entry that the replica acknowledged, or its term, vote and
//! checkpoint. So it keeps only the entries before that record, takes no part in Raft, and asks
//! every other replica how far it has got. The damaged record stays on disk meanwhile, so a restart
//! asks again. Once all have answered:
//!
//! - **It rejoins** if an intact voter has the longest log, or every majority includes an intact
//!   voter. Every committed entry is then on one of those. It takes the highest term as one in which
//!   it has voted, since whoever had its lost vote has reached that vote's term. And it takes the
//!   longest of their logs as acknowledged, which keeps it from voting for a shorter one, and from
//!   leading, until it has caught up. A learner's log does not count, since it cannot be elected.
//! - **Otherwise no voter's log is known to be complete**, as when there are no other replicas. The
//!   catalog then seals the generation, because the replicas without damage might still elect a leader
//!   and commit entries that their answers did not show. Once all have answered again, it founds the
//!   next generation from the longest log, with all of it that is whole.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use raft::eraftpb::{Entry, EntryType};
use serde::{Deserialize, Serialize};

use super::generations::SEQ_GAP;
use super::{AfterSync, Replica};
use crate::base::{NodeId, Seq, SteadyTime};
use crate::catalog::{Command, QueueDef};
use crate::message::{GroupMembers, LogPosition};
use crate::queues::quorum::replica_state::SnapshotMeta;
use crate::queues::quorum::{LogCommand, ReplicaContext};
use crate::queues::wire::{self, ReplicaMessage};
use crate::runtime::disk::Disk;
use crate::storage::Lsn;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct LogRepair {
    /// The whole entries that follow the damage, in order, with gaps.
    later_entries: Vec<Entry>,
    /// The answers, and the generation in which they were given.
    statuses: BTreeMap<NodeId, LogStatus>,
    generation: u64,
    poll_at: SteadyTime,
    /// Covers what the entries before the damage did to the store.
    applied_lsn: Option<Lsn>,
    /// Until it has been submitted.
    catalog_step: Option<CatalogStep>,
}

/// What a replica has of the catalog's generation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LogStatus {
    term: u64,
    condition: Condition,
    /// It knows that the generation is sealed, so its log can no longer grow.
    is_sealed: bool,
    /// Its last whole entry, even if damage comes before that.
    last: LogPosition,
    /// How far it has acknowledged entries that it knows it has lost.
    acknowledged: LogPosition,
    /// It has applied or stored no message from this one on.
    messages_end: Seq,
    applied_index: u64,
    members: GroupMembers,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Condition {
    /// It is empty, or is catching up on entries that it has lost.
    #[default]
    Incomplete,
    Damaged,
    Intact,
}

#[derive(Debug, PartialEq, Eq)]
enum Remedy {
    Rejoin {
        term: u64,
        acknowledged: LogPosition,
    },
    AskCatalog(CatalogStep),
}

#[derive(Debug, PartialEq, Eq)]
enum CatalogStep {
    Seal,
    Refound(NodeId),
}

impl LogRepair {
    pub(crate) fn new(later_entries: Vec<Entry>, now: SteadyTime) -> Self {
        Self {
            later_entries,
            statuses: BTreeMap::new(),
            generation: 0,
            poll_at: now,
            applied_lsn: None,
            catalog_step: None,
        }
    }

    pub(crate) fn next_timeout(&self) -> SteadyTime {
        self.poll_at
    }
}

impl Replica {
    /// What the repair of this replica's Raft log needs of the catalog, if anything is due.
    pub(crate) fn take_repair_command(&mut self, def: &QueueDef) -> Option<Command> {
        Some(match self.log_repair.as_mut()?.catalog_step.take()? {
            CatalogStep::Seal => def.sealing(),
            CatalogStep::Refound(founder) => def.refounding(founder),
        })
    }

    pub(super) fn answer_log_poll<D: Disk>(&mut self, from: NodeId, cx: &mut ReplicaContext<D>) {
        // Until it has founded the generation, it would seem to have nothing of it.
        if self.is_to_found(cx) {
            return;
        }
        self.note_damage_of(from, cx.now.steady);
        // A leader at rest must notice when the other comes back with less than it had.
        self.wake(cx);
        let mut payload = Vec::new();
        wire::encode(&mut payload, &self.log_status(cx));
        cx.send_payload(from, self.queue, ReplicaMessage::LogStatus, &payload);
    }

    pub(super) fn handle_log_status(&mut self, from: NodeId, status: LogStatus, generation: u64) {
        if let Some(repair) = &mut self.log_repair
            && repair.generation == generation
        {
            repair.statuses.insert(from, status);
        }
    }

    /// Call it only while the replica is not paused.
    pub(super) fn repair_log<D: Disk>(&mut self, cx: &mut ReplicaContext<D>) {
        let me = cx.peers.me();
        let own_status = self.log_status(cx);
        if self.is_to_found(cx) {
            return self.found_from_salvage(cx);
        }
        let Some(repair) = &mut self.log_repair else {
            return;
        };
        if repair.generation != cx.generation.number {
            repair.generation = cx.generation.number;
            repair.statuses.clear();
            repair.poll_at = cx.now.steady;
        }
        repair.statuses.insert(me, own_status);
        // Rejoining saves a checkpoint, which may not reach the disk before what it covers.
        let applied_lsn = *repair.applied_lsn.get_or_insert_with(|| {
            self.state.save(Seq(u64::MAX), cx.store);
            cx.store.lsn()
        });
        let is_due = repair.poll_at <= cx.now.steady;
        if is_due {
            repair.poll_at = cx.now.steady + POLL_INTERVAL;
            cx.broadcast(self.queue, ReplicaMessage::LogPoll, &[]);
        }

        let peers = &*cx.peers;
        let statuses = &mut repair.statuses;
        statuses.retain(|&node, _| node == me || !peers.is_retired(node));
        let mut awaited: BTreeSet<NodeId> = cx.wanted.iter().copied().collect();
        awaited.extend(statuses.values().flat_map(|it| it.members.all_voters()));
        awaited.retain(|&node| !statuses.contains_key(&node) && !peers.is_retired(node));
        if !awaited.is_empty() || cx.store.synced() < applied_lsn {
            return;
        }
        match choose_remedy(statuses) {
            Remedy::Rejoin { term, acknowledged } => self.rejoin(term, acknowledged, cx),
            Remedy::AskCatalog(step) if is_due => repair.catalog_step = Some(step),
            Remedy::AskCatalog(_) => {}
        }
    }

    fn is_to_found<D: Disk>(&self, cx: &ReplicaContext<D>) -> bool {
        cx.generation.founder == Some(cx.peers.me())
            && self.state.meta.generation < cx.generation.number
    }

    fn log_status<D: Disk>(&self, cx: &ReplicaContext<D>) -> LogStatus {
        let snapshot_meta = &self.state.meta;
        let mut status = LogStatus {
            is_sealed: cx.generation.is_sealed,
            members: snapshot_meta.members.clone(),
            ..LogStatus::default()
        };
        if snapshot_meta.generation != cx.generation.number {
            return status;
        }
        status.term = self.node.raft.term;
        status.last = self.last_position();
        status.acknowledged = self.node.store().acknowledged();
        status.messages_end = self.state.end();
        status.applied_index = snapshot_meta.index;
        if let Some(repair) = &self.log_repair {
            status.condition = Condition::Damaged;
            if let Some(&Entry { term, index, .. }) = repair.later_entries.last() {
                status.last = LogPosition { term, index };
            }
        } else if snapshot_meta.index > 0 && !self.has_forgotten_entries() {
            status.condition = Condition::Intact;
        }
        status
    }

    fn rejoin<D: Disk>(
        &mut self,
        term: u64,
        acknowledged: LogPosition,
        cx: &mut ReplicaContext<D>,
    ) {
        tracing::warn!(
            queue_id = self.queue.0,
            "a replica with a damaged Raft log is catching up from the others"
        );
        self.log_repair = None;
        let me = cx.peers.me();
        let generation = cx.generation.number;
        let mut log = self.node.mut_store().take();
        let mut snapshot_meta = self.state.meta.clone();
        if snapshot_meta.generation != generation {
            self.state.remove_all(Seq(0)..Seq(u64::MAX), cx.store);
            snapshot_meta = SnapshotMeta::empty(generation);
        }
        log.start_over(snapshot_meta.clone(), term, me, acknowledged, cx.store);
        self.restart(log, snapshot_meta, cx);
        self.pause_until_synced(AfterSync::Resume, cx.store);
    }

    fn found_from_salvage<D: Disk>(&mut self, cx: &mut ReplicaContext<D>) {
        let Some(repair) = self.log_repair.take() else {
            return;
        };
        tracing::error!(
            queue_id = self.queue.0,
            "no replica has its Raft log whole, so the queue goes on with what is whole in this \
             one. The messages in the damaged records are lost, and some others may be delivered again"
        );
        let has_changes = |entry: &&Entry| entry.entry_type == EntryType::EntryNormal;
        let numbered_end = self.state.end();
        let tail = self.node.store().entries_after(self.state.meta.index);
        let tail = tail.filter(has_changes).map(|entry| &entry.data);
        self.state.apply_uncommitted(tail, cx.store);

        // Nobody knows how many messages the lost entries had, so the later ones get new numbers.
        self.state.meta.next_seq = Seq(self.state.end().0 + SEQ_GAP);
        let later = repair.later_entries.iter().filter(has_changes);
        let later: Vec<_> = later
            .map(|entry| changes_below(numbered_end, &entry.data))
            .collect();
        self.state.apply_uncommitted(later.iter(), cx.store);
        let generation = cx.generation.number;
        self.pause_until_synced(AfterSync::Found { generation }, cx.store);
    }
}

/// An entry without its changes to the messages from `end` on, whose numbers are no longer known.
fn changes_below(end: Seq, entry: &[u8]) -> Bytes {
    let mut kept = Vec::new();
    for (mut change, payload) in wire::frames(entry) {
        match &mut change {
            LogCommand::Remove { first, count } => {
                *count = u64::from(*count).min(end.0.saturating_sub(first.0)) as u32;
            }
            LogCommand::SaveDeliveryState { seq, .. } if *seq >= end => continue,
            _ => {}
        }
        wire::put(&mut kept, &change, payload);
    }
    kept.into()
}

/// `statuses` has an answer from every replica that could be a voter, and from this one.
fn choose_remedy(statuses: &BTreeMap<NodeId, LogStatus>) -> Remedy {
    let is_intact_voter = |node: NodeId| {
        statuses.get(&node).is_some_and(|status| {
            status.condition == Condition::Intact && status.members.is_voter(node)
        })
    };
    let most_messages_in_a_log = statuses
        .values()
        .filter(|status| status.applied_index > 0)
        .map(|status| status.messages_end)
        .max();
    let rank = |&(&node, status): &(&NodeId, &LogStatus)| {
        // A replica that has lost its checkpoint may have no entry to show how far it had got.
        let is_ahead_of_all_logs = status.condition == Condition::Damaged
            && status.applied_index == 0
            && Some(status.messages_end) > most_messages_in_a_log;
        let lead = is_ahead_of_all_logs.then_some(status.messages_end);
        (
            lead,
            status.last,
            status.condition,
            is_intact_voter(node),
            status.applied_index,
            Reverse(node),
        )
    };
    let best = statuses.iter().max_by_key(rank);
    let (&best, _) = best.expect("this replica's own status is there");

    let intact_voters = || statuses.iter().filter(|&(&node, _)| is_intact_voter(node));
    let is_in_every_majority = intact_voters()
        .max_by_key(|(_, status)| status.applied_index)
        .is_some_and(|(_, latest)| !latest.members.has_quorum(|node| !is_intact_voter(node)));
    // The intact voter that has every committed entry, if one is known to.
    let complete = intact_voters()
        .max_by_key(rank)
        .filter(|&(&node, _)| node == best || is_in_every_majority);

    // A seal cannot be undone, so after one only a new generation brings the queue back.
    if statuses.values().all(|status| status.is_sealed) {
        let founder = complete.map_or(best, |(&node, _)| node);
        return Remedy::AskCatalog(CatalogStep::Refound(founder));
    }
    let is_being_sealed = statuses.values().any(|status| status.is_sealed);
    match complete {
        Some((_, complete)) if !is_being_sealed => {
            let replies_after_commit = statuses.values().map(|status| status.acknowledged);
            Remedy::Rejoin {
                term: statuses.values().map(|it| it.term).max().unwrap_or(0),
                acknowledged: replies_after_commit.fold(complete.last, LogPosition::max),
            }
        }
        _ => Remedy::AskCatalog(CatalogStep::Seal),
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
        let mut confirms = statuses(3, &[(Damaged, 9), (Intact, 7), (Incomplete, 5)]);
        assert_eq!(choose_remedy(&confirms), SEAL);
        confirms.get_mut(&NodeId(1)).unwrap().is_sealed = true;
        assert_eq!(choose_remedy(&confirms), SEAL);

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
