//! What a replica does with the messages of the other replicas.
//!
//! Any of them may be late, so each is checked against the present leader, term or index. One that
//! fails its check is dropped, and its sender repeats it if it still matters.

use bytes::Bytes;

use super::{AfterPause, Replica};
use crate::base::NodeId;
use crate::message::LogPosition;
use crate::queues::quorum::ReplicaContext;
use crate::queues::quorum::replica_state::SnapshotIndex;
use crate::queues::wire::{self, ReplicaMessage};
use crate::raft::{Message, MessageKind, Stepped};
use crate::runtime::disk::Disk;
use crate::storage::Store;

impl Replica {
    /// The message must have been sent in the catalog's current generation.
    pub(crate) fn handle_message<D: Disk>(
        &mut self,
        from: NodeId,
        message: ReplicaMessage,
        payload: Bytes,
        context: &mut ReplicaContext<D>,
    ) {
        match message {
            // Repairs promise nothing to Raft, so they go on whatever state the replica is in.
            ReplicaMessage::Body(seq, step) => {
                self.handle_body_message(from, seq, step, &payload, context);
            }
            ReplicaMessage::LogPoll => self.answer_log_poll(from, context),
            ReplicaMessage::LogStatus => {
                self.handle_log_status(from, wire::decode(&payload), context.generation.number);
            }
            _ if self.is_barred_from_raft(context) => {
                self.handle_message_while_barred(message, context)
            }
            _ if self.pause.is_some() => {}
            _ => self.handle_group_message(from, message, &payload, context),
        }
    }

    fn handle_group_message<D: Disk>(
        &mut self,
        from: NodeId,
        message: ReplicaMessage,
        payload: &Bytes,
        context: &mut ReplicaContext<D>,
    ) {
        let is_from_leader = self.raft.leader() == Some(from);
        let current_term = self.raft.term();
        match message {
            ReplicaMessage::Raft => {
                let message = Message::decode(payload);
                let message = message.expect("all nodes of a cluster write one format");
                self.handle_raft_message(message, context);
            }

            // From a follower to its leader.
            ReplicaMessage::Unwanted => self.answer_unwanted(from, context),
            ReplicaMessage::SnapshotRequest { number, from: seq } => {
                self.snapshot_sender
                    .handle_request(from, number, seq, context.limits.chunk_bytes);
            }
            ReplicaMessage::Forgotten { term } if self.raft.is_leader() && term == current_term => {
                self.raft.forget_acknowledged(from);
                self.wake(context);
            }
            ReplicaMessage::DiskBehind => self.commit_watch.restart_wait(),

            // From a leader.
            ReplicaMessage::Retire { term, index } => {
                self.handle_retire(LogPosition { term, index }, context);
            }
            ReplicaMessage::Quiesce { term, commit } if is_from_leader => {
                let is_up_to_date = term == current_term && commit == self.raft.commit_index();
                // An unwanted replica needs its ticks, to ask whether it may erase itself.
                if is_up_to_date && context.is_wanted_here() {
                    self.ticker.quiesce();
                }
            }
            ReplicaMessage::LowWaterMark(mark) if is_from_leader => {
                self.state.raise_low_water_mark(mark, context.store);
            }
            ReplicaMessage::SnapshotOffer { number }
                if is_from_leader && !context.store.is_congested() =>
            {
                let seq = self.next_snapshot_seq.unwrap_or(self.state.next_seq());
                let request = ReplicaMessage::SnapshotRequest { number, from: seq };
                context.send(from, self.queue, request);
            }
            // Accept a snapshot message only if the leader read it at a later index than ours.
            // Otherwise it could bring back a message that we have removed.
            ReplicaMessage::SnapshotChunk { applied, seq, meta }
                if is_from_leader && applied > self.state.applied.index =>
            {
                self.state
                    .add_from_snapshot(seq, meta, payload, context.store);
                self.next_snapshot_seq = Some(seq.next());
                self.wake(context);
            }
            ReplicaMessage::SnapshotDone { term } if is_from_leader && term == current_term => {
                self.finish_snapshot(wire::decode(payload), context.store);
            }
            _ => {}
        }
    }

    fn handle_raft_message<D: Disk>(
        &mut self,
        mut message: Message,
        context: &mut ReplicaContext<D>,
    ) {
        if !self.accepts(&message, context) {
            return;
        }
        let kind = message.kind();
        if kind == MessageKind::Heartbeat {
            self.check_for_forgotten_entries(&mut message, context);
            if self.raft.has_unsynced_entries() || context.store.is_full() {
                context.send(message.sender(), self.queue, ReplicaMessage::DiskBehind);
            }
        }
        if self.raft.step(message) == Stepped::Ignored {
            return;
        }
        // If the answers to its own heartbeats woke a leader, it could never quiesce.
        let is_routine = kind == MessageKind::HeartbeatResponse && self.raft.is_leader();
        if !is_routine {
            self.wake(context);
        }
    }

    /// Whether Raft may see the message. To the sender, a refusal is a lost message.
    fn accepts<D: Disk>(&self, message: &Message, context: &ReplicaContext<D>) -> bool {
        match message.kind() {
            MessageKind::VoteRequest => self.may_vote_for(message.candidate_position()),
            MessageKind::TimeoutNow => {
                !self.raft.has_unsynced_entries() && !self.has_forgotten_entries()
            }
            MessageKind::Append => {
                // Entries that wait for the disk are the ones that no checkpoint can free.
                let lacks_memory = context.is_over_hard_limit() && self.raft.has_unsynced_entries();
                !context.store.is_full() && !lacks_memory
            }
            _ => true,
        }
    }

    /// Lets a replica that the catalog does not want erase itself, but only once its removal is in
    /// this leader's checkpoint. Before that, a restart could bring back a configuration that needs
    /// its vote.
    fn answer_unwanted<D: Disk>(&self, node: NodeId, context: &mut ReplicaContext<D>) {
        let is_removal_stored = self.raft.progress(node).is_none()
            && self.checkpoints.covers_membership(self.raft.log());
        let is_founding = context.generation.founder.is_some();
        if self.established_term().is_some() && !is_founding && is_removal_stored {
            let LogPosition { term, index } = self.state.applied.position();
            context.send(node, self.queue, ReplicaMessage::Retire { term, index });
        }
    }

    /// This replica is no member as of `position`. If its log goes further, the message is stale:
    /// the replica may have been added again since.
    fn handle_retire<D: Disk>(&mut self, position: LogPosition, context: &mut ReplicaContext<D>) {
        let is_stale = self.raft.last_position() > position;
        if !context.is_wanted_here() && self.state.applied.has_log() && !is_stale {
            self.erase_log(context);
        }
    }

    /// If messages of the snapshot are missing, the answer to the next offer asks for them.
    fn finish_snapshot<D: Disk>(&mut self, snapshot: SnapshotIndex, store: &Store<D>) {
        if snapshot.meta.index > self.state.applied.index {
            self.next_snapshot_seq = self.state.first_missing(&snapshot);
            if self.next_snapshot_seq.is_some() {
                return;
            }
            self.state.match_snapshot(&snapshot, store);
        }
        // Raft is shown even a snapshot that is no newer, since its answer ends the transfer.
        let message = self
            .raft
            .snapshot_message(&snapshot.meta.to_raft_snapshot());
        let install = AfterPause::InstallSnapshot {
            message: Box::new(message),
            applied_state: Box::new(snapshot.meta),
        };
        self.pause_until_synced(install, store);
    }
}
