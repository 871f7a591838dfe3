//! What a replica does when the catalog seals its generation or begins another: it stops, and then either founds the
//! new generation or is erased and rebuilt from the founder.
//!
//! Each step is synced before the next, and can be repeated after a crash.

use raft::StateRole;
use raft::eraftpb::{ConfChangeType, EntryType};

use super::{AfterSync, Replica};
use crate::base::{NodeId, Seq};
use crate::message::ReplicaReport;
use crate::queues::quorum::replica_state::SnapshotMeta;
use crate::queues::quorum::{ReplicaContext, membership};
use crate::runtime::disk::Disk;

/// The earlier generation may have delivered messages that the founder never saw. The new one numbers its own from
/// this much higher, so that a late ack for one of those cannot remove another.
pub(super) const SEQ_GAP: u64 = 1 << 32;

impl Replica {
    /// A fenced replica takes no part in Raft: it does not vote, lead, store entries or answer.
    pub(super) fn is_fenced<D: Disk>(&self, around: &ReplicaContext<D>) -> bool {
        around.generation.is_sealed
            || around.generation.number != self.state.meta.generation
            || self.log_repair.is_some()
    }

    pub(super) fn stand_down(&mut self) {
        let raft = &mut self.node.raft;
        if raft.state != StateRole::Follower || raft.leader_id != raft::INVALID_ID {
            raft.become_follower(raft.term, raft::INVALID_ID);
        }
    }

    /// Takes the next step into the catalog's generation, if this replica is of an earlier one.
    pub(super) fn follow_generation<D: Disk>(&mut self, around: &mut ReplicaContext<D>) {
        let number = around.generation.number;
        if self.state.meta.generation >= number || !self.is_synced() {
            return;
        }
        if around.generation.founder == Some(around.peers.me()) {
            let tail = self.node.store().entries_after(self.state.meta.index);
            let changes = tail.filter(|entry| entry.entry_type == EntryType::EntryNormal);
            self.state
                .apply_uncommitted(changes.map(|entry| &entry.data), around.store);
            self.pause_until_synced(AfterSync::Found { generation: number }, around.store);
        } else if self.heard_generation < number {
            // Until a leader shows that the founder has survived its founding, this may be the best copy left.
        } else if self.state.meta.index > 0 {
            self.erase(around);
        } else if !self.state.messages().is_empty() {
            self.remove_all_messages(around.store);
        } else {
            self.begin_generation(SnapshotMeta::empty(number), around);
        }
    }

    /// The store has synced all that the log's entries did.
    pub(super) fn found<D: Disk>(&mut self, generation: u64, around: &mut ReplicaContext<D>) {
        let raft = &self.node.raft;
        let mut summary = self.state.meta.clone();
        summary.generation = generation;
        summary.index = raft.raft_log.last_index() + 1;
        summary.term = raft.term + 1;
        summary.members = Default::default();
        summary.members.voters.push(around.peers.me());
        summary.unjoint_term = 0;
        summary.next_seq = Seq(self.state.end().0 + SEQ_GAP);
        self.begin_generation(summary, around);
        if !self.is_fenced(around) {
            _ = self.node.campaign();
        }
    }

    fn begin_generation<D: Disk>(&mut self, summary: SnapshotMeta, around: &mut ReplicaContext<D>) {
        let mut log = self.node.mut_store().take();
        log.begin_generation(summary.clone(), around.store);
        self.vote_ticket = around.store.ticket();
        self.restart(log, summary, around);
    }

    /// `None` while the disk may have less than the log in memory.
    pub fn report<D: Disk>(&self, around: &ReplicaContext<D>) -> Option<ReplicaReport> {
        let summary = &self.state.meta;
        self.is_synced().then(|| ReplicaReport {
            node: around.peers.me(),
            generation: summary.generation,
            is_sealed: around.generation.is_sealed,
            is_intact: summary.index > 0
                && !self.has_forgotten_entries()
                && self.log_repair.is_none(),
            last: self.last_position(),
            applied_index: summary.index,
            members: summary.members.clone(),
            message_count: self.state.messages().len() as u64,
            deciding_sets: self.deciding_sets(),
        })
    }

    fn is_synced(&self) -> bool {
        self.pause.is_none() && self.unsynced.is_empty() && !self.node.has_ready()
    }

    /// The `survey` module defines these, and says what follows from them.
    fn deciding_sets(&self) -> Option<Vec<Vec<NodeId>>> {
        let summary = &self.state.meta;
        if summary.term <= summary.unjoint_term {
            return None;
        }
        let members = &summary.members;
        let mut voters = members.voters.clone();
        let mut sets = vec![if members.is_joint() {
            members.outgoing.clone()
        } else {
            voters.clone()
        }];
        for entry in self.node.store().entries_after(summary.index) {
            if entry.entry_type == EntryType::EntryConfChange {
                return None;
            }
            let Some(change) = membership::change_in(entry) else {
                continue;
            };
            for single in &change.changes {
                voters.retain(|voter| voter.0 != single.node_id);
                if single.change_type == ConfChangeType::AddNode {
                    voters.push(NodeId(single.node_id));
                }
            }
            if change.leave_joint() {
                sets.push(voters.clone());
            }
        }
        Some(sets)
    }
}
