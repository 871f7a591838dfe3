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
    pub(super) fn is_fenced<D: Disk>(&self, cx: &ReplicaContext<D>) -> bool {
        cx.generation.is_sealed
            || cx.generation.number != self.state.meta.generation
            || self.log_repair.is_some()
    }

    pub(super) fn stand_down(&mut self) {
        let raft = &mut self.node.raft;
        if raft.state != StateRole::Follower || raft.leader_id != raft::INVALID_ID {
            raft.become_follower(raft.term, raft::INVALID_ID);
        }
    }

    /// Takes the next step into the catalog's generation, if this replica is of an earlier one.
    pub(super) fn follow_generation<D: Disk>(&mut self, cx: &mut ReplicaContext<D>) {
        let number = cx.generation.number;
        if self.state.meta.generation >= number || !self.is_synced() {
            return;
        }
        if cx.generation.founder == Some(cx.peers.me()) {
            let tail = self.node.store().entries_after(self.state.meta.index);
            let changes = tail.filter(|entry| entry.entry_type == EntryType::EntryNormal);
            self.state
                .apply_uncommitted(changes.map(|entry| &entry.data), cx.store);
            self.pause_until_synced(AfterSync::Found { generation: number }, cx.store);
        } else if self.heard_generation < number {
            // Until a leader shows that the founder has survived its founding, this may be the best copy left.
        } else if self.state.meta.index > 0 {
            self.erase(cx);
        } else if !self.state.messages().is_empty() {
            self.remove_all_messages(cx.store);
        } else {
            self.begin_generation(SnapshotMeta::empty(number), cx);
        }
    }

    /// The store has synced all that the log's entries did.
    pub(super) fn found<D: Disk>(&mut self, generation: u64, cx: &mut ReplicaContext<D>) {
        let raft = &self.node.raft;
        let mut snapshot_meta = self.state.meta.clone();
        snapshot_meta.generation = generation;
        snapshot_meta.index = raft.raft_log.last_index() + 1;
        snapshot_meta.term = raft.term + 1;
        snapshot_meta.members = Default::default();
        snapshot_meta.members.voters.push(cx.peers.me());
        snapshot_meta.unjoint_term = 0;
        snapshot_meta.next_seq = Seq(self.state.end().0 + SEQ_GAP);
        self.begin_generation(snapshot_meta, cx);
        if !self.is_fenced(cx) {
            _ = self.node.campaign();
        }
    }

    fn begin_generation<D: Disk>(
        &mut self,
        snapshot_meta: SnapshotMeta,
        cx: &mut ReplicaContext<D>,
    ) {
        let mut log = self.node.mut_store().take();
        log.begin_generation(snapshot_meta.clone(), cx.store);
        self.vote_lsn = cx.store.lsn();
        self.restart(log, snapshot_meta, cx);
    }

    /// `None` while the disk may have less than the log in memory.
    pub(crate) fn report<D: Disk>(&self, cx: &ReplicaContext<D>) -> Option<ReplicaReport> {
        let snapshot_meta = &self.state.meta;
        self.is_synced().then(|| ReplicaReport {
            node: cx.peers.me(),
            generation: snapshot_meta.generation,
            is_sealed: cx.generation.is_sealed,
            is_intact: snapshot_meta.index > 0
                && !self.has_forgotten_entries()
                && self.log_repair.is_none(),
            last: self.last_position(),
            applied_index: snapshot_meta.index,
            members: snapshot_meta.members.clone(),
            message_count: self.state.messages().len() as u64,
            deciding_sets: self.deciding_sets(),
        })
    }

    fn is_synced(&self) -> bool {
        self.pause.is_none() && self.unsynced.is_empty() && !self.node.has_ready()
    }

    /// The `survey` module defines these, and says what follows from them.
    fn deciding_sets(&self) -> Option<Vec<Vec<NodeId>>> {
        let snapshot_meta = &self.state.meta;
        if snapshot_meta.term <= snapshot_meta.unjoint_term {
            return None;
        }
        let members = &snapshot_meta.members;
        let mut voters = members.voters.clone();
        let mut sets = vec![if members.is_joint() {
            members.outgoing.clone()
        } else {
            voters.clone()
        }];
        for entry in self.node.store().entries_after(snapshot_meta.index) {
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
