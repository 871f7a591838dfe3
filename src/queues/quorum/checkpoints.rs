//! When a replica copies its messages to the store, and so may drop the entries that they came in.
//!
//! A checkpoint goes through three steps:
//!
//! 1. It is *marked*: the replica remembers its state as of the last applied entry.
//! 2. An interval later, the messages from before the mark are copied to the store. Most of them
//!    have been acked by then, and are never written a second time.
//! 3. Once those are synced it is *saved* in the Raft log. It must never be saved earlier.

use super::raft_log::{AppliedState, Checkpoint, RaftLog};
use super::{ReplicaContext, ReplicaState};
use crate::runtime::disk::Disk;
use crate::storage::Lsn;

/// How much is applied between two marks.
const INTERVAL_BYTES: usize = 3 << 20;

#[derive(Default)]
pub(super) struct Checkpoints {
    /// What has been applied since the last mark.
    applied_bytes: usize,
    marked: Option<AppliedState>,
    awaiting_sync: Option<UnsyncedCheckpoint>,
    /// The index of the last change of members that was applied since the replica started, or 0.
    membership_index: u64,
    /// Whether the last checkpoint that was saved is known to be synced.
    is_last_checkpoint_synced: bool,
}

struct UnsyncedCheckpoint {
    checkpoint: Checkpoint,
    /// Covers its messages.
    lsn: Lsn,
}

impl Checkpoints {
    pub(super) fn count_applied(&mut self, bytes: usize) {
        self.applied_bytes += bytes;
    }

    pub(super) fn record_membership_change(&mut self, index: u64) {
        self.membership_index = index;
    }

    /// The index of the last change of members that was applied since the replica started, or 0.
    pub(super) fn membership_index(&self) -> u64 {
        self.membership_index
    }

    pub(super) fn awaits_disk(&self) -> bool {
        self.awaiting_sync.is_some() || !self.is_last_checkpoint_synced
    }

    /// Whether a restart would find the members as they now are.
    pub(super) fn covers_membership(&self, log: &RaftLog) -> bool {
        self.is_last_checkpoint_synced && log.applied_state().index >= self.membership_index
    }

    /// Takes the steps that are due. `is_quiescent` says that no more entries are to be expected.
    pub(super) fn advance<D: Disk>(
        &mut self,
        log: &mut RaftLog,
        state: &mut ReplicaState,
        is_quiescent: bool,
        context: &ReplicaContext<D>,
    ) {
        let store = context.store;
        // This comes first, or checkpoints that follow each other closely would each put it off
        // again.
        log.remove_obsolete_records(store);
        // The log is whole in memory, so a checkpoint can take the place of its damaged records.
        let mut has_damage = !log.has_obsolete_records()
            && self.awaiting_sync.is_none()
            && log.has_damage_up_to(state.applied.index, store);
        let interval_bytes = INTERVAL_BYTES.min(context.limits.soft_limit_bytes / 4);
        loop {
            if let Some(synced) = self.awaiting_sync.take_if(|it| it.lsn <= store.synced()) {
                log.save_checkpoint(synced.checkpoint, store);
            }
            if self.awaiting_sync.is_some() {
                break;
            }
            let is_urgent = is_quiescent
                || context.is_over_soft_limit()
                || log.applied_state().index < self.membership_index;
            let has_applied_more = self.applied_bytes > 0 || self.marked.is_some();
            let to_store = if has_damage || (is_urgent && has_applied_more) {
                has_damage = false;
                self.marked = None;
                Some(state.applied.clone())
            } else if self.applied_bytes >= interval_bytes {
                self.marked.replace(state.applied.clone())
            } else {
                break;
            };
            self.applied_bytes = 0;
            if let Some(applied_state) = to_store {
                state.copy_to_store_before(applied_state.next_seq, store);
                self.awaiting_sync = Some(UnsyncedCheckpoint {
                    checkpoint: log.plan_checkpoint(applied_state),
                    lsn: store.request_sync(),
                });
            }
        }
        log.remove_obsolete_records(store);
        self.is_last_checkpoint_synced = !log.has_obsolete_records();
    }
}
