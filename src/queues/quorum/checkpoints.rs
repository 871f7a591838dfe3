//! When a replica moves its young messages into the store, and so may forget the entries that they came in.
//!
//! A checkpoint is marked first and taken a while later. Most messages that were live at the mark are gone by then, and
//! are never written a second time.

use super::raft_log::{Checkpoint, RaftLog};
use super::replica_state::SnapshotMeta;
use super::{ReplicaContext, ReplicaState};
use crate::runtime::disk::Disk;
use crate::storage::Lsn;

/// How much is applied between two marks.
const INTERVAL_BYTES: usize = 3 << 20;

pub(crate) struct Checkpoints {
    /// What has been applied since the last mark.
    applied_bytes: usize,
    mark: Option<SnapshotMeta>,
    /// Waits for the store to have synced its messages.
    taken: Option<(Lsn, Checkpoint)>,
    /// The last applied change of members.
    change_index: u64,
    /// Whether the last checkpoint that was saved is not yet synced.
    has_void_records: bool,
}

impl Default for Checkpoints {
    fn default() -> Self {
        Self {
            applied_bytes: 0,
            mark: None,
            taken: None,
            change_index: 0,
            has_void_records: true,
        }
    }
}

impl Checkpoints {
    pub(crate) fn count_entry(&mut self, bytes: usize) {
        self.applied_bytes += bytes;
    }

    pub(crate) fn note_change_of_members(&mut self, index: u64) {
        self.change_index = index;
    }

    /// The index of the last change of members that was applied since the replica started, or 0.
    pub(crate) fn last_change_of_members(&self) -> u64 {
        self.change_index
    }

    pub(crate) fn await_disk(&self) -> bool {
        self.taken.is_some() || self.has_void_records
    }

    /// Whether a restart would find the members as they now are.
    pub(crate) fn have_the_members(&self, log: &RaftLog) -> bool {
        !self.has_void_records && log.snapshot_meta().index >= self.change_index
    }

    /// `is_resting` says that no more entries are to be expected.
    pub(crate) fn advance<D: Disk>(
        &mut self,
        log: &mut RaftLog,
        state: &mut ReplicaState,
        is_resting: bool,
        cx: &ReplicaContext<D>,
    ) {
        let store = cx.store;
        // First, or checkpoints that follow each other without a pause would each put it off again.
        let is_sweeping = log.purge_truncated(store);
        // The log is whole in memory, and a checkpoint takes the place of its damaged records.
        let mut has_damage =
            !is_sweeping && self.taken.is_none() && log.has_damage_up_to(state.meta.index, store);
        loop {
            if let Some((_, checkpoint)) = self.taken.take_if(|(lsn, _)| *lsn <= store.synced()) {
                log.save(checkpoint, store);
            }
            let is_urgent = is_resting
                || cx.is_over_soft_limit()
                || log.snapshot_meta().index < self.change_index;
            let has_news = self.applied_bytes > 0 || self.mark.is_some();
            let due = match self.taken {
                Some(_) => break,
                None if has_damage || (is_urgent && has_news) => {
                    has_damage = false;
                    self.mark = None;
                    Some(state.meta.clone())
                }
                None if self.applied_bytes >= INTERVAL_BYTES.min(cx.limits.held_bytes / 4) => {
                    self.mark.replace(state.meta.clone())
                }
                None => break,
            };
            self.applied_bytes = 0;
            if let Some(snapshot_meta) = due {
                state.save(snapshot_meta.next_seq, store);
                self.taken = Some((store.lsn(), log.plan_checkpoint(snapshot_meta)));
            }
        }
        self.has_void_records = log.purge_truncated(store);
    }
}
