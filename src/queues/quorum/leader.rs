//! A quorum queue where it is served. Only here does the queue's state machine run. A publish enters it when its entry
//! is committed, and what it decides about messages goes into later entries.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::{Applied, LogCommand, Replica, ReplicaContext, ReplicaState};
use crate::base::{ConsumerAddress, Counter, NodeId, Now, Seq, SteadyTime};
use crate::catalog::{QueueDef, delay_of};
use crate::message::{Event, Message, Meta, Overflow, QueueKind, QueueRequest, Reply};
use crate::queues::classic::{
    EffectContext, deliver_within_budget, drop_lost, needed_body, send_delivery,
};
use crate::queues::dead_letter::{DeadLetterSource, Notice};
use crate::queues::engine::{Effect, Effects, Queue, Stored};
use crate::queues::proxy::ProxySessions;
use crate::queues::wire;
use crate::runtime::disk::Disk;

/// An entry takes no more changes once it is this large.
const ENTRY_BYTES: usize = 256 << 10;
/// With this many entries under way the next one waits, and so grows.
const PIPELINE_ENTRIES: u64 = 3;
/// How long a deletion waits for dead letters that are not being taken, and for those that are.
const STALL_PATIENCE: Duration = Duration::from_secs(5);
const FLOW_PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct QuorumLeader {
    pub(crate) term: u64,
    pub(crate) queue: Queue,
    pub(crate) effects: Effects,
    proposals: ProposalBuffer,
    /// For each node, the number after that of its last publish in this term.
    next_numbers: BTreeMap<NodeId, u64>,
    /// The count and the body bytes of the accepted publishes that are not yet in the queue.
    incoming: (u64, u64),
    /// How many of this term's entries have been applied.
    applied_count: u64,
    /// The entry with the last publish. A request must see the publishes that came before it.
    last_publish: u64,
    /// Each after the entry that it waits for.
    deferred: VecDeque<(u64, ConsumerAddress, QueueRequest)>,
    replies_after_commit: VecDeque<(u64, ConsumerAddress, Event)>,
    deletion: Option<Deletion>,
    /// A drained queue is removed once this entry is applied. That proves that no later leader knows of more dead letters.
    removal_after: Option<u64>,
    dead_letters: DeadLetterSource,
    /// The next of the replica's messages that the queue has yet to be given.
    restore_from: Option<Seq>,
}

/// A deletion waits while dead letters flow, so that its client usually finds them in their targets. Those that cannot
/// leave are drained afterwards. The queue asks again each second until it is gone.
struct Deletion {
    /// The entry with the last rejection. The queue's next leader must know of that to keep the dead letter.
    after_entry: u64,
    asked_at: SteadyTime,
    /// When a dead letter last left.
    flowed_at: SteadyTime,
    /// Whether the catalog has yet to hear of the last asking.
    is_asked: bool,
}

/// A relay's publish.
pub(crate) struct RelayedPublish<'a> {
    pub(crate) node: NodeId,
    pub(crate) number: u64,
    pub(crate) open_count: u32,
    pub(crate) meta: Meta,
    pub(crate) message: &'a [u8],
}

/// The entries that are still to be proposed.
#[derive(Default)]
struct ProposalBuffer {
    entries: VecDeque<Vec<u8>>,
    /// How many this term has begun.
    count: u64,
    /// The run of removals that is to go into the last one.
    removals: Option<(Seq, u32)>,
}

impl QuorumLeader {
    pub(crate) fn new(term: u64, def: &QueueDef, state: &ReplicaState, now: Now) -> Self {
        let first_seq = state.next_seq();
        let stored = Stored {
            maybe_delivered_below: first_seq,
            ..Stored::default()
        };
        Self {
            term,
            queue: Queue::new(def.settings.clone(), stored, first_seq, now),
            effects: Effects::new(),
            proposals: ProposalBuffer::default(),
            next_numbers: BTreeMap::new(),
            incoming: (0, 0),
            applied_count: 0,
            last_publish: 0,
            deferred: VecDeque::new(),
            replies_after_commit: VecDeque::new(),
            deletion: None,
            removal_after: None,
            dead_letters: DeadLetterSource::default(),
            restore_from: Some(Seq(0)),
        }
    }

    /// Whether the queue has been given all the replica's messages, which takes a deep one many turns. No session may be
    /// opened before that. Without one nothing is proposed, and so the replica's messages stay as they are.
    pub(crate) fn is_ready(&self) -> bool {
        self.restore_from.is_none()
    }

    pub(crate) fn reconfigure(&mut self, def: &QueueDef, now: Now) {
        self.queue
            .reconfigure(def.settings.clone(), &mut self.effects);
        if def.settings.deleted_at.is_some() && !self.queue.is_closed() {
            self.queue.close(now, &mut self.effects);
            // Each relay answers its own clients, once its node's catalog shows the deletion.
            self.effects.retain(|effect| {
                matches!(effect, Effect::Remove(_) | Effect::SaveDeliveryState(..))
            });
            self.deferred.clear();
            self.replies_after_commit.clear();
            self.deletion = None;
        }
    }

    pub(crate) fn handle_notice(&mut self, notice: Notice, now: Now) {
        self.dead_letters
            .handle_notice(notice, &mut self.queue, now, &mut self.effects);
    }

    /// Takes a publish that no applied entry has. A resend of one that is under way is dropped.
    #[inline]
    pub(crate) fn publish(&mut self, offered: RelayedPublish, def: &QueueDef, now: Now) {
        let RelayedPublish {
            node,
            number,
            open_count,
            mut meta,
            message,
        } = offered;
        let next_number = self.next_numbers.entry(node).or_default();
        if number < *next_number || self.queue.is_closed() {
            return;
        }
        *next_number = number + 1;
        if def.settings.kind == QueueKind::Delay {
            // In a delayed exchange's queue the delay stands in for the TTL.
            meta = meta.with_ttl(delay_of(&Message::read(message).decoded_properties()));
        }
        let accepted = self
            .queue
            .check_length_limits(meta, self.incoming, now, &mut self.effects);
        if accepted {
            self.incoming = (self.incoming.0 + 1, self.incoming.1 + meta.body_bytes());
            if Message::is_dead_letter(message) {
                def.metrics.counters.add(Counter::DeadLettersReceived, 1);
            }
        }
        let is_kept = accepted || def.settings.overflow != Overflow::RejectPublish;
        let change = LogCommand::Publish {
            node,
            number,
            open_count,
            meta: meta.with_enqueued_at(now.wall),
            accepted,
        };
        self.proposals
            .add(change, if is_kept { message } else { &[] });
        self.last_publish = self.proposals.count;
    }

    #[inline]
    pub(crate) fn handle_request(&mut self, from: ConsumerAddress, op: QueueRequest, now: Now) {
        if self.queue.is_closed() {
            return;
        }
        let is_about_deliveries = matches!(
            op,
            QueueRequest::Settle { .. }
                | QueueRequest::WindowUpdate { .. }
                | QueueRequest::ResizeWindow { .. }
        );
        if self.deferred.is_empty()
            && (is_about_deliveries || self.last_publish <= self.applied_count)
        {
            self.queue.handle(from, op, now, &mut self.effects);
        } else {
            self.deferred.push_back((self.last_publish, from, op));
        }
    }

    pub(crate) fn handle_applied(
        &mut self,
        applied: Applied,
        sessions: &mut ProxySessions,
        now: Now,
    ) {
        match applied {
            Applied::Publish {
                node,
                number,
                kept,
                accepted,
            } => {
                sessions.confirm(node, number, accepted);
                let Some(meta) = kept else { return };
                if accepted {
                    self.incoming = (self.incoming.0 - 1, self.incoming.1 - meta.body_bytes());
                }
                self.queue.admit(meta, accepted, now, &mut self.effects);
            }
            Applied::EndOfEntry => {
                self.applied_count += 1;
                while let Some((_, from, op)) = self
                    .deferred
                    .pop_front_if(|(entry, ..)| *entry <= self.applied_count)
                {
                    self.queue.handle(from, op, now, &mut self.effects);
                }
            }
        }
    }

    /// Advances the queue, and carries out its effects up to one whose body must first come from the disk.
    pub(crate) fn advance<D: Disk>(
        &mut self,
        def: &Arc<QueueDef>,
        state: &ReplicaState,
        services: &mut EffectContext<D>,
    ) {
        let now = services.context.now;
        if let Some(start) = self.restore_from {
            let stored = state.stored_from(start);
            self.restore_from = self.queue.restore(stored, now, services.budget);
            if !self.is_ready() {
                return;
            }
        }
        self.queue.advance(now, services.budget, &mut self.effects);
        let letter_count = self.send_dead_letters(def, state, services);
        while let Some(&effect) = self.effects.front() {
            if self.try_effect(effect, def, state, services).is_none() {
                let wanted = self
                    .effects
                    .iter()
                    .filter_map(needed_body)
                    .chain(self.queue.upcoming());
                services.store.prefetch(def.queue.id, wanted);
                break;
            }
            self.effects.pop_front();
        }
        while let Some((_, to, event)) = self
            .replies_after_commit
            .pop_front_if(|(entry, ..)| *entry <= self.applied_count)
        {
            services.context.outbox.send_event(to, event);
        }
        if let Some(deletion) = &mut self.deletion
            && deletion.after_entry <= self.applied_count
            && deletion.is_due(
                self.queue.may_have_dead_letters_to_send(),
                letter_count > 0,
                now.steady,
            )
        {
            services.context.submit(def.deletion());
        }
        let applied_count = self.applied_count;
        if self
            .removal_after
            .take_if(|entry| *entry <= applied_count)
            .is_some()
        {
            services.context.submit(def.removal());
        }
        self.queue.report(&def.metrics, services.context.counters);
    }

    /// Drops the messages that no replica has whole. The queue then asks to be advanced again.
    pub(crate) fn drop_lost(&mut self, def: &QueueDef, lost: &BTreeSet<Seq>, now: Now) {
        if !lost.is_empty() && self.is_ready() {
            let lost: Vec<Seq> = lost.iter().copied().collect();
            drop_lost(&mut self.queue, def, &lost, now, &mut self.effects);
        }
    }

    /// Returns how many it sent.
    fn send_dead_letters<D: Disk>(
        &mut self,
        def: &Arc<QueueDef>,
        state: &ReplicaState,
        services: &mut EffectContext<D>,
    ) -> usize {
        if !self.dead_letters.has_work(&self.queue) {
            return 0;
        }
        let store = services.store;
        let Some(mut outlet) = services.dead_letter_context(def) else {
            return 0;
        };
        let report = self.dead_letters.send(
            &mut self.queue,
            &mut self.effects,
            &mut outlet,
            |seq, look| state.read(store, seq, look),
        );
        if report.awaits_body {
            store.prefetch(def.queue.id, self.queue.upcoming_dead_letters());
        }
        report.sent_count
    }

    /// Proposes the entries that are due, or with `all`, every one.
    pub(crate) fn propose<D: Disk>(
        &mut self,
        all: bool,
        replica: &mut Replica,
        cx: &mut ReplicaContext<D>,
    ) {
        self.proposals.end_removals();
        while let Some(under_way) = replica.proposals_under_way()
            && let Some(entry) = self
                .proposals
                .entries
                .pop_front_if(|it| all || under_way < PIPELINE_ENTRIES || it.len() >= ENTRY_BYTES)
        {
            replica.propose(entry, cx);
        }
    }

    #[inline]
    fn try_effect<D: Disk>(
        &mut self,
        effect: Effect,
        def: &QueueDef,
        state: &ReplicaState,
        EffectContext { store, context, .. }: &mut EffectContext<D>,
    ) -> Option<()> {
        match effect {
            Effect::Deliver(dispatch) => {
                deliver_within_budget(def.queue, dispatch, context, |outbox| {
                    state.read(store, dispatch.seq, |stored| {
                        send_delivery(dispatch, stored, outbox)
                    })
                })?;
                if dispatch.settled {
                    self.proposals.remove(dispatch.seq);
                }
            }
            Effect::Remove(seq) => self.proposals.remove(seq),
            Effect::SaveDeliveryState(seq, returns) => self
                .proposals
                .add(LogCommand::SaveDeliveryState { seq, returns }, &[]),
            // The answer waits for a new entry, so it also proves that this leader has a majority.
            Effect::NotifyWhenSynced(to, event) => {
                self.proposals.begin_entry();
                self.replies_after_commit
                    .push_back((self.proposals.count, to, event));
            }
            // A channel that has closed in good order is not sent again what it acknowledged.
            Effect::Notify(to, event @ Event::Reply(Reply::Released)) => {
                self.proposals.end_removals();
                self.replies_after_commit
                    .push_back((self.proposals.count, to, event));
            }
            Effect::Notify(to, event) => context.outbox.send_event(to, event),
            Effect::Delete => {
                let has_letters = self.queue.dead_letter_count() > 0;
                let first = Deletion {
                    after_entry: if has_letters { self.proposals.count } else { 0 },
                    asked_at: context.now.steady,
                    flowed_at: context.now.steady,
                    is_asked: true,
                };
                self.deletion.get_or_insert(first).is_asked = true;
            }
            Effect::Drained => {
                self.proposals.begin_entry();
                self.removal_after.get_or_insert(self.proposals.count);
            }
        }
        Some(())
    }
}

impl Deletion {
    fn is_due(&mut self, has_letters: bool, has_sent: bool, now: SteadyTime) -> bool {
        if has_sent {
            self.flowed_at = now;
        }
        let has_waited =
            (self.flowed_at + STALL_PATIENCE).min(self.asked_at + FLOW_PATIENCE) <= now;
        (has_waited || !has_letters) && std::mem::take(&mut self.is_asked)
    }
}

impl ProposalBuffer {
    #[inline]
    fn add(&mut self, change: LogCommand, payload: &[u8]) {
        if self
            .entries
            .back()
            .is_none_or(|entry| entry.len() >= ENTRY_BYTES)
        {
            self.entries.push_back(Vec::new());
            self.count += 1;
        }
        wire::put(
            self.entries.back_mut().expect("there is a draft"),
            &change,
            payload,
        );
    }

    #[inline]
    fn remove(&mut self, seq: Seq) {
        match &mut self.removals {
            Some((first, count)) if first.0 + u64::from(*count) == seq.0 => *count += 1,
            _ => {
                self.end_removals();
                self.removals = Some((seq, 1));
            }
        }
    }

    /// Makes sure that an entry is yet to be proposed, even if it changes nothing.
    fn begin_entry(&mut self) {
        self.end_removals();
        if self.entries.is_empty() {
            let first = Seq(0);
            self.add(LogCommand::Remove { first, count: 0 }, &[]);
        }
    }

    fn end_removals(&mut self) {
        if let Some((first, count)) = self.removals.take() {
            self.add(LogCommand::Remove { first, count }, &[]);
        }
    }
}
