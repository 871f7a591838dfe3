//! Stores, sends and applies what a replica's Raft group produces. It never waits for the disk.

use super::{Replica, followers_needing_snapshots, generations, is_established_leader};
use crate::base::QueueId;
use crate::cluster::links::Priority;
use crate::message::GroupMembers;
use crate::queues::quorum::checkpoints::Checkpoints;
use crate::queues::quorum::raft_log::{self, AppliedState, QueueRaft, RaftLog};
use crate::queues::quorum::snapshot_sender::SnapshotSender;
use crate::queues::quorum::{Applied, ReplicaContext, ReplicaState};
use crate::queues::wire::{PeerMessage, ReplicaMessage};
use crate::raft::{Entry, EntryKind, GroupHost, Message, MessageKind, Writes, Written};
use crate::runtime::disk::Disk;
use crate::storage::Lsn;

/// The parts of a [`Replica`] that Raft's output changes, for the length of one `advance`.
struct ReplicaHost<'a, 'context, D: Disk> {
    queue: QueueId,
    state: &'a mut ReplicaState,
    term_and_vote_lsn: &'a mut Lsn,
    checkpoints: &'a mut Checkpoints,
    snapshot_sender: &'a mut SnapshotSender,
    is_log_damaged: bool,
    /// The metadata of the snapshot that is being installed. Raft sees only its position and
    /// members.
    incoming_snapshot: Option<Box<AppliedState>>,
    changes_for_leader: &'a mut Vec<Applied>,
    context: &'a mut ReplicaContext<'context, D>,
}

impl Replica {
    pub(super) fn advance_raft<D: Disk>(
        &mut self,
        incoming_snapshot: Option<Box<AppliedState>>,
        changes_for_leader: &mut Vec<Applied>,
        context: &mut ReplicaContext<D>,
    ) {
        let mut host = ReplicaHost {
            queue: self.queue,
            state: &mut self.state,
            term_and_vote_lsn: &mut self.term_and_vote_lsn,
            checkpoints: &mut self.checkpoints,
            snapshot_sender: &mut self.snapshot_sender,
            is_log_damaged: self.log_repair.is_some(),
            incoming_snapshot,
            changes_for_leader,
            context,
        };
        self.raft
            .advance(&mut host)
            .expect("a leader writes only valid changes of members");
    }
}

impl<D: Disk> GroupHost<RaftLog> for ReplicaHost<'_, '_, D> {
    fn write(&mut self, log: &mut RaftLog, writes: Writes) -> anyhow::Result<Written<Lsn>> {
        let store = self.context.store;
        // The term goes first, so that no entry on disk is from a later one.
        if let Some(hard_state) = writes.hard_state {
            let is_term_or_vote_new = log.set_hard_state(hard_state, store);
            if is_term_or_vote_new {
                *self.term_and_vote_lsn = store.request_sync();
            }
        }
        if let Some(snapshot) = writes.snapshot {
            let applied_state = self.incoming_snapshot.take();
            self.state.applied = *applied_state.expect("only the replica shows Raft a snapshot");
            debug_assert_eq!(self.state.applied.position(), snapshot.position);
            log.reset(self.state.applied.clone(), store);
            *self.checkpoints = Checkpoints::default();
        }
        for entry in writes.entries {
            log.append(entry, store);
        }
        Ok(Written {
            // A change of the commit index alone needs no sync, so it gets LSN 0, which always
            // counts as synced.
            sync_point: if writes.must_sync {
                store.request_sync()
            } else {
                Lsn::default()
            },
            is_term_synced: *self.term_and_vote_lsn <= store.synced(),
        })
    }

    #[inline]
    fn try_sync(&mut self, _: &mut RaftLog, lsn: Lsn) -> anyhow::Result<bool> {
        Ok(lsn <= self.context.store.synced())
    }

    fn send(&mut self, raft: &mut QueueRaft, mut message: Message) {
        let generation = self.context.generation;
        if generations::is_barred_from_raft(&self.state.applied, generation, self.is_log_damaged) {
            return;
        }
        let to = message.recipient();
        let trailer = PeerMessage::Replica(generation.number, ReplicaMessage::Raft);
        match message.kind() {
            // Entries travel in order, and everything else may overtake them.
            MessageKind::Append => {
                let parts = message.encode_in_parts();
                return self
                    .context
                    .peers
                    .send_shared(to, self.queue, trailer, &parts);
            }
            MessageKind::Heartbeat => raft.attach_recipients_last_ack(&mut message),
            // Raft's snapshot lacks the queue's messages, so a transfer begins in its place.
            MessageKind::Snapshot => {
                let followers = followers_needing_snapshots(raft);
                return self
                    .snapshot_sender
                    .offer(self.queue, &followers, self.context);
            }
            _ => {}
        }
        let write = |payload: &mut Vec<u8>| message.encode_into(payload);
        self.context
            .peers
            .send_with_priority(Priority::Control, to, self.queue, trailer, write);
    }

    fn apply(
        &mut self,
        raft: &mut QueueRaft,
        entry: &Entry,
        new_members: Option<GroupMembers>,
    ) -> anyhow::Result<()> {
        if let Some(members) = new_members {
            self.state.applied.members = members;
            if entry.kind == EntryKind::LegacyMembership {
                self.state.applied.legacy_change_term = entry.term;
            }
            self.checkpoints.record_membership_change(entry.index);
        } else if let Some(commands) = entry.proposal() {
            // Once a leader has applied an entry of its own term, every later entry is its own, and
            // has confirms that wait for it.
            let is_own_entry = is_established_leader(raft, self.state);
            self.state.apply(commands, self.context.store, |applied| {
                if is_own_entry {
                    self.changes_for_leader.push(applied);
                }
            });
        }
        self.state.applied.index = entry.index;
        self.state.applied.term = entry.term;
        self.checkpoints.count_applied(raft_log::cost_bytes(entry));
        Ok(())
    }
}
