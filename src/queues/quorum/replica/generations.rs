//! What a replica does when the catalog seals its generation or begins another. It stops, and then
//! either founds the new generation or is erased and rebuilt from the founder.
//!
//! Each step is synced before the next, and can be repeated after a crash.

use super::{AfterPause, Replica};
use crate::base::{NodeId, Seq};
use crate::catalog::Generation;
use crate::message::{GroupMembers, ReplicaReport};
use crate::queues::quorum::ReplicaContext;
use crate::queues::quorum::raft_log::AppliedState;
use crate::queues::wire::ReplicaMessage;
use crate::raft::EntryKind;
use crate::runtime::disk::Disk;

/// The earlier generation may have delivered messages that the founder never saw. The new one
/// numbers its own from this much higher, so that a late ack for one of those cannot remove
/// another.
pub(super) const SEQ_GAP: u64 = 1 << 32;

/// A replica is barred if its generation is sealed or is not the catalog's, or if its Raft log is
/// damaged. It then does not vote, lead, store entries or answer.
#[inline]
pub(super) fn is_barred_from_raft(
    applied: &AppliedState,
    current: Generation,
    is_log_damaged: bool,
) -> bool {
    current.is_sealed || current.number != applied.generation || is_log_damaged
}

impl Replica {
    pub(super) fn is_barred_from_raft<D: Disk>(&self, context: &ReplicaContext<D>) -> bool {
        is_barred_from_raft(
            &self.state.applied,
            context.generation,
            self.log_repair.is_some(),
        )
    }

    /// A barred replica only takes note that the catalog's generation is at work.
    pub(super) fn handle_message_while_barred<D: Disk>(
        &mut self,
        message: ReplicaMessage,
        context: &ReplicaContext<D>,
    ) {
        let is_from_member = matches!(
            message,
            ReplicaMessage::Raft | ReplicaMessage::Retire { .. }
        );
        if is_from_member && !context.generation.is_sealed {
            self.heard_generation = context.generation.number;
        }
    }

    /// Takes the next step into the catalog's generation, if this replica is of an earlier one.
    pub(super) fn follow_generation<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        let number = context.generation.number;
        if self.state.applied.generation >= number || !self.is_synced() {
            return;
        }
        if context.is_founder() {
            self.apply_rest_of_log(context);
            return self.pause_until_synced(AfterPause::FoundGeneration(number), context.store);
        }
        // Until a leader shows that the founder has survived its founding, this replica may be the
        // best copy left.
        if self.heard_generation < number {
            return;
        }
        if self.state.applied.has_log() {
            self.erase_log(context);
        } else if !self.state.messages().is_empty() {
            self.erase_messages(context.store);
        } else {
            self.begin_generation(AppliedState::empty(number), context);
        }
    }

    /// A founder keeps every entry that it has, since any of them may have been committed.
    pub(super) fn apply_rest_of_log<D: Disk>(&mut self, context: &ReplicaContext<D>) {
        let unapplied = self.raft.log().proposals_after(self.state.applied.index);
        self.state.apply_uncommitted(unapplied, context.store);
    }

    /// Becomes the only voter of a new generation. The store has synced all that the log's entries
    /// did.
    pub(super) fn bootstrap_generation<D: Disk>(
        &mut self,
        number: u64,
        context: &mut ReplicaContext<D>,
    ) {
        let applied_state = AppliedState {
            index: self.raft.last_index() + 1,
            term: self.raft.term() + 1,
            members: GroupMembers {
                voters: vec![context.peers.me()],
                ..GroupMembers::default()
            },
            next_seq: Seq(self.state.end().0 + SEQ_GAP),
            dedup_by_node: self.state.applied.dedup_by_node.clone(),
            generation: number,
            legacy_change_term: 0,
        };
        self.begin_generation(applied_state, context);
        if !self.is_barred_from_raft(context) {
            self.raft.campaign();
        }
    }

    fn begin_generation<D: Disk>(
        &mut self,
        applied_state: AppliedState,
        context: &mut ReplicaContext<D>,
    ) {
        let mut log = self.raft.log_mut().take();
        log.begin_generation(applied_state, context.store);
        self.term_and_vote_lsn = context.store.request_sync();
        self.restart(log, context);
    }

    /// What this replica has, for a [`Survey`](crate::queues::quorum::Survey). `None` while the
    /// disk may have less than the log in memory.
    pub(crate) fn report<D: Disk>(&self, context: &ReplicaContext<D>) -> Option<ReplicaReport> {
        if !self.is_synced() {
            return None;
        }
        let applied = &self.state.applied;
        Some(ReplicaReport {
            node: context.peers.me(),
            generation: applied.generation,
            is_sealed: context.generation.is_sealed,
            is_intact: self.is_intact(),
            last: self.raft.last_position(),
            applied_index: applied.index,
            members: applied.members.clone(),
            message_count: self.state.messages().len() as u64,
            deciding_sets: self.deciding_sets(),
        })
    }

    /// Whether the replica has a log, and is not known to have lost any of it.
    pub(super) fn is_intact(&self) -> bool {
        self.state.applied.has_log() && !self.has_forgotten_entries() && self.log_repair.is_none()
    }

    fn is_synced(&self) -> bool {
        self.pause.is_none() && !self.raft.awaits_sync() && !self.raft.has_work()
    }

    /// The `survey` module defines these, and says what follows from them. `None` if the voters may
    /// have changed without joint consensus, since its argument then does not hold.
    fn deciding_sets(&self) -> Option<Vec<Vec<NodeId>>> {
        let applied = &self.state.applied;
        if applied.term <= applied.legacy_change_term {
            return None;
        }
        let mut voters = applied.members.voters.clone();
        let first_set = if applied.members.is_joint() {
            applied.members.outgoing.clone()
        } else {
            voters.clone()
        };
        let mut sets = vec![first_set];
        for entry in self.raft.log().entries_after(applied.index) {
            if entry.kind == EntryKind::LegacyMembership {
                return None;
            }
            let Some(changes) = entry.voter_changes() else {
                continue;
            };
            voters.retain(|node| !changes.removed.contains(node) && !changes.added.contains(node));
            voters.extend(changes.added);
            if changes.leaves_joint {
                sets.push(voters.clone());
            }
        }
        Some(sets)
    }
}
