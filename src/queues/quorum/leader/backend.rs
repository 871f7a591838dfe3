//! How a quorum queue's effects reach its Raft log. A change is durable once its entry is
//! committed. The leader acts on that when it applies the entry.

use std::collections::VecDeque;
use std::iter;
use std::time::Duration;

use super::proposals::{EntryNumber, ProposalBuffer};
use super::proposed_keys::ProposedKeys;
use crate::base::{ClientAddress, Now, QueueId, Seq, SteadyTime};
use crate::catalog::QueueDef;
use crate::message::{DeliveryState, Event, Outbox, Reply};
use crate::queues::QueueContext;
use crate::queues::body_source::BodySource;
use crate::queues::driver::Backend;
use crate::queues::engine::{Departures, NewKeyRecord, Queue};
use crate::queues::packed_run::PackedRun;
use crate::queues::quorum::{LogCommand, ReplicaState};
use crate::runtime::disk::Disk;
use crate::storage::Store;

/// How long a deletion waits for dead letters while none leaves.
const STALLED_DELETION_TIMEOUT: Duration = Duration::from_secs(5);
/// How long it waits for them in all.
const DELETION_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct RaftBackend<'a, D: Disk> {
    pub(super) queue: QueueId,
    pub(super) state: &'a ReplicaState,
    pub(super) store: &'a Store<D>,
    pub(super) proposals: &'a mut ProposalBuffer,
    pub(super) after_apply: &'a mut AfterApply,
    pub(super) proposed_keys: &'a mut ProposedKeys,
    pub(super) has_unapplied_publishes: bool,
}

/// What a leader will do once certain entries have been applied. Publishers' confirms are not among
/// them: see `QuorumLeader::handle_applied`. If it loses the lead first, none of this happens, and
/// the proxies ask the next leader.
#[derive(Default)]
pub(super) struct AfterApply {
    replies: VecDeque<PendingReply>,
    departures: VecDeque<(EntryNumber, Departures)>,
    deletion: Option<PendingDeletion>,
    /// A drained queue is removed once this entry is applied, which proves that no later leader
    /// knows of more dead letters.
    removal: Option<EntryNumber>,
}

struct PendingReply {
    after: EntryNumber,
    to: ClientAddress,
    event: Event,
}

/// A deletion waits while dead letters flow, so that its client usually finds them in their
/// targets. Those that cannot leave are drained afterwards.
struct PendingDeletion {
    /// The entry with the last rejection. The next leader must have it, to keep that dead letter.
    after: EntryNumber,
    first_requested_at: SteadyTime,
    last_dead_letter_at: SteadyTime,
    /// Whether the catalog has had the latest request. The queue repeats it each second.
    is_submitted: bool,
}

/// How far a queue has got with its dead letters.
#[derive(Clone, Copy)]
pub(super) struct DeadLetterProgress {
    /// How many have just been sent.
    pub(super) sent_count: usize,
    /// Whether any is left that is not known to be blocked.
    pub(super) may_send_more: bool,
}

impl<D: Disk> BodySource for RaftBackend<'_, D> {
    #[inline(always)]
    fn read<R>(&self, seq: Seq, visit: impl FnOnce(&[u8]) -> R) -> Option<R> {
        self.state.read(self.store, seq, visit)
    }

    fn prefetch(&self, upcoming: impl Iterator<Item = Seq>) {
        self.store.prefetch(self.queue, upcoming);
    }
}

impl<D: Disk> Backend for RaftBackend<'_, D> {
    #[inline(always)]
    fn remove(&mut self, seq: Seq) {
        self.proposals.add_removal(seq);
    }

    #[inline]
    fn save_delivery_state(&mut self, seq: Seq, state: DeliveryState) {
        self.proposals
            .add(LogCommand::SaveDeliveryState { seq, state }, &[]);
    }

    fn has_inserted_all(&self) -> bool {
        !self.has_unapplied_publishes && self.proposed_keys.records.is_empty()
    }

    fn save_key_record(&mut self, record: NewKeyRecord, _: &mut Queue) {
        let run = PackedRun::pack(iter::once((record.meta, &record.stored[..])));
        let enqueued_at = record.meta.enqueued_at();
        let command = LogCommand::SaveKeyRecord { enqueued_at };
        self.proposals.add(command, &[run.as_bytes().clone()]);
        self.proposed_keys.records.push_back(record.coverage);
    }

    fn sync_departures(&mut self, departures: Departures) {
        let after = self.proposals.expedite();
        self.after_apply.departures.push_back((after, departures));
    }

    #[inline]
    fn notify(&mut self, to: ClientAddress, event: Event, outbox: &mut Outbox) {
        if event == Event::Reply(Reply::Released) {
            // This reply lets a channel close. It waits for the channel's acks to be committed, so
            // that after a failover nobody is sent again what a closed channel had acknowledged.
            let after = self.proposals.expedite();
            let reply = PendingReply { after, to, event };
            self.after_apply.replies.push_back(reply);
        } else {
            outbox.send_event(to, event);
        }
    }

    fn notify_when_durable(&mut self, to: ClientAddress, event: Event, _: &mut Outbox) {
        let after = self.proposals.barrier();
        let reply = PendingReply { after, to, event };
        self.after_apply.replies.push_back(reply);
    }

    fn request_deletion(&mut self, dead_letter_count: u64, context: &mut QueueContext) {
        if let Some(deletion) = &mut self.after_apply.deletion {
            deletion.is_submitted = false;
            return;
        }
        let after = if dead_letter_count > 0 {
            self.proposals.expedite()
        } else {
            EntryNumber::default()
        };
        self.after_apply.deletion = Some(PendingDeletion {
            after,
            first_requested_at: context.now.steady,
            last_dead_letter_at: context.now.steady,
            is_submitted: false,
        });
    }

    fn request_removal(&mut self, _: &mut QueueContext) {
        let after = self.proposals.barrier();
        self.after_apply.removal.get_or_insert(after);
    }
}

impl AfterApply {
    /// Does what waited for the entries up to `last_applied`.
    pub(super) fn advance(
        &mut self,
        def: &QueueDef,
        last_applied: EntryNumber,
        dead_letters: DeadLetterProgress,
        context: &mut QueueContext,
    ) {
        while let Some(reply) = self
            .replies
            .pop_front_if(|reply| reply.after <= last_applied)
        {
            context.outbox.send_event(reply.to, reply.event);
        }
        if let Some(deletion) = &mut self.deletion
            && deletion.after <= last_applied
        {
            deletion.advance(def, dead_letters, context);
        }
        if self.removal.is_some_and(|after| after <= last_applied) {
            self.removal = None;
            context.submit(def.remove_command());
        }
    }

    /// Tells the queue of the departures that the entries up to `last_applied` have made durable.
    pub(super) fn report_departures(
        &mut self,
        last_applied: EntryNumber,
        queue: &mut Queue,
        now: Now,
    ) {
        while let Some((_, durable)) = self
            .departures
            .pop_front_if(|(after, _)| *after <= last_applied)
        {
            queue.handle_durable_departures(durable, now);
        }
    }

    /// Forgets the replies and the deletion, because the catalog has deleted the queue.
    pub(super) fn close(&mut self) {
        self.replies.clear();
        self.deletion = None;
    }
}

impl PendingDeletion {
    fn advance(
        &mut self,
        def: &QueueDef,
        dead_letters: DeadLetterProgress,
        context: &mut QueueContext,
    ) {
        let now = context.now.steady;
        if dead_letters.sent_count > 0 {
            self.last_dead_letter_at = now;
        }
        let has_stalled = self.last_dead_letter_at + STALLED_DELETION_TIMEOUT <= now;
        let has_timed_out = self.first_requested_at + DELETION_TIMEOUT <= now;
        let is_due = !dead_letters.may_send_more || has_stalled || has_timed_out;
        if is_due && !self.is_submitted {
            self.is_submitted = true;
            context.submit(def.delete_command());
        }
    }
}
