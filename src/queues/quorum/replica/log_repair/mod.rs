//! A replica that has found a damaged record in its Raft log at start-up.
//!
//! The record may have been an entry that the replica acknowledged, or its term, vote and
//! checkpoint. So it keeps only the entries before that record, takes no part in Raft, and asks
//! every other replica how far it has got. Once all have answered, the `remedy` module decides what
//! follows. The damaged record must stay on disk until then, so that a restart asks again.

mod remedy;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use self::remedy::{CatalogStep, Condition, LogStatus, Remedy, choose_remedy};
use super::generations::SEQ_GAP;
use super::{AfterPause, Replica};
use crate::base::{NodeId, Seq, SteadyTime};
use crate::catalog::{Command, QueueDef};
use crate::message::LogPosition;
use crate::queues::quorum::raft_log::AppliedState;
use crate::queues::quorum::{LogCommand, ReplicaContext};
use crate::queues::wire::{self, ReplicaMessage};
use crate::raft::Entry;
use crate::runtime::disk::Disk;
use crate::storage::Lsn;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct LogRepair {
    /// The whole entries that follow the damage, in order, with gaps.
    later_entries: Vec<Entry>,
    /// The answers so far, this replica's own among them.
    statuses: BTreeMap<NodeId, LogStatus>,
    /// The generation in which those answers were given.
    generation: u64,
    poll_at: SteadyTime,
    /// Covers what the entries before the damage did to the store.
    applied_lsn: Option<Lsn>,
    /// What the catalog is to do, until that has been submitted.
    catalog_step: Option<CatalogStep>,
}

impl LogRepair {
    pub(super) fn new(later_entries: Vec<Entry>, now: SteadyTime) -> Self {
        Self {
            later_entries,
            statuses: BTreeMap::new(),
            generation: 0,
            poll_at: now,
            applied_lsn: None,
            catalog_step: None,
        }
    }

    pub(super) fn next_timeout(&self) -> SteadyTime {
        self.poll_at
    }

    /// Whether every node has answered that is wanted, or that any replica takes for a voter. A
    /// retired node will never answer.
    fn has_all_answers<D: Disk>(&self, context: &ReplicaContext<D>) -> bool {
        let statuses = self.statuses.values();
        let voters = statuses.flat_map(|status| status.members.all_voters());
        let mut asked = context.wanted.iter().copied().chain(voters);
        asked.all(|node| self.statuses.contains_key(&node) || context.peers.is_retired(node))
    }
}

impl Replica {
    /// What the repair of this replica's Raft log needs of the catalog, if anything is due.
    pub(crate) fn take_repair_command(&mut self, def: &QueueDef) -> Option<Command> {
        let step = self.log_repair.as_mut()?.catalog_step.take()?;
        Some(match step {
            CatalogStep::Seal => def.seal_command(),
            CatalogStep::Refound(founder) => def.refound_command(founder),
        })
    }

    pub(super) fn answer_log_poll<D: Disk>(
        &mut self,
        from: NodeId,
        context: &mut ReplicaContext<D>,
    ) {
        // Until it has founded the generation, this replica would seem to have nothing of it.
        if self.has_yet_to_found(context) {
            return;
        }
        self.body_repair.record_damage_of(from, context.now.steady);
        // A quiescent leader must notice when the other replica comes back with less than it had.
        self.wake(context);
        let mut payload = Vec::new();
        wire::encode(&mut payload, &self.log_status(context));
        context.send_payload(from, self.queue, ReplicaMessage::LogStatus, &payload);
    }

    pub(super) fn handle_log_status(&mut self, from: NodeId, status: LogStatus, generation: u64) {
        if let Some(repair) = &mut self.log_repair
            && repair.generation == generation
        {
            repair.statuses.insert(from, status);
        }
    }

    /// Polls the other replicas, and acts once all have answered.
    pub(super) fn repair_log<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        if self.has_yet_to_found(context) {
            return self.found_from_damaged_log(context);
        }
        let me = context.peers.me();
        let own_status = self.log_status(context);
        let Some(repair) = &mut self.log_repair else {
            return;
        };
        if repair.generation != context.generation.number {
            repair.generation = context.generation.number;
            repair.statuses.clear();
            repair.poll_at = context.now.steady;
        }
        repair.statuses.insert(me, own_status);
        // Rejoining saves a checkpoint, which may not reach the disk before what it covers.
        let applied_lsn = *repair.applied_lsn.get_or_insert_with(|| {
            self.state.copy_all_to_store(context.store);
            context.store.request_sync()
        });
        let is_poll_due = repair.poll_at <= context.now.steady;
        if is_poll_due {
            repair.poll_at = context.now.steady + POLL_INTERVAL;
            context.broadcast(self.queue, ReplicaMessage::LogPoll, &[]);
        }

        repair
            .statuses
            .retain(|&node, _| node == me || !context.peers.is_retired(node));
        if !repair.has_all_answers(context) || context.store.synced() < applied_lsn {
            return;
        }
        match choose_remedy(&repair.statuses) {
            Remedy::Rejoin { term, acknowledged } => self.rejoin(term, acknowledged, context),
            // The catalog is asked no more often than the replicas.
            Remedy::AskCatalog(step) if is_poll_due => repair.catalog_step = Some(step),
            Remedy::AskCatalog(_) => {}
        }
    }

    fn has_yet_to_found<D: Disk>(&self, context: &ReplicaContext<D>) -> bool {
        context.is_founder() && self.state.applied.generation < context.generation.number
    }

    fn log_status<D: Disk>(&self, context: &ReplicaContext<D>) -> LogStatus {
        let applied = &self.state.applied;
        let mut status = LogStatus {
            is_sealed: context.generation.is_sealed,
            members: applied.members.clone(),
            ..LogStatus::default()
        };
        if applied.generation != context.generation.number {
            return status;
        }
        status.term = self.raft.term();
        status.last = self.raft.last_position();
        status.acknowledged = self.raft.log().acknowledged_before_loss();
        status.messages_end = self.state.end();
        status.applied_index = applied.index;
        if let Some(repair) = &self.log_repair {
            status.condition = Condition::Damaged;
            if let Some(entry) = repair.later_entries.last() {
                status.last = entry.position();
            }
        } else if self.is_intact() {
            status.condition = Condition::Intact;
        }
        status
    }

    /// Keeps what has been applied, drops the rest of the log, and takes part in Raft again.
    fn rejoin<D: Disk>(
        &mut self,
        term: u64,
        acknowledged: LogPosition,
        context: &mut ReplicaContext<D>,
    ) {
        tracing::warn!(
            queue_id = self.queue.0,
            "a replica with a damaged Raft log is catching up from the others"
        );
        self.log_repair = None;
        let mut applied_state = self.state.applied.clone();
        if applied_state.generation != context.generation.number {
            self.state.remove_all(context.store);
            applied_state = AppliedState::empty(context.generation.number);
        }
        let mut log = self.raft.log_mut().take();
        log.reset_after_damage(
            applied_state,
            term,
            context.peers.me(),
            acknowledged,
            context.store,
        );
        self.restart(log, context);
        self.pause_until_synced(AfterPause::Resume, context.store);
    }

    /// Applies every whole entry, on both sides of the damage, and then founds the generation.
    fn found_from_damaged_log<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        let Some(repair) = self.log_repair.take() else {
            return;
        };
        tracing::error!(
            queue_id = self.queue.0,
            "no replica has its Raft log whole, so the queue goes on with what is whole in this \
             one. The messages in the damaged records are lost, and some others may be delivered \
             again"
        );
        let known_end = self.state.end();
        self.apply_rest_of_log(context);

        // Nobody knows how many messages the lost entries had, so the later ones get new numbers.
        self.state.applied.next_seq = Seq(self.state.end().0 + SEQ_GAP);
        let later_entries = repair.later_entries.iter().filter_map(Entry::proposal);
        let later_entries: Vec<_> = later_entries
            .map(|entry| without_commands_from(known_end, entry))
            .collect();
        self.state
            .apply_uncommitted(later_entries.iter(), context.store);
        let found = AfterPause::FoundGeneration(context.generation.number);
        self.pause_until_synced(found, context.store);
    }
}

/// An entry without its commands for the messages from `end` on, whose numbers are no longer known.
fn without_commands_from(end: Seq, entry: &[u8]) -> Bytes {
    let mut kept = Vec::new();
    for (mut command, payload) in wire::frames(entry) {
        match &mut command {
            LogCommand::Remove { first, count } => {
                *count = u64::from(*count).min(end.0.saturating_sub(first.0)) as u32;
            }
            LogCommand::SaveDeliveryState { seq, .. } if *seq >= end => continue,
            _ => {}
        }
        wire::put(&mut kept, &command, payload);
    }
    kept.into()
}
