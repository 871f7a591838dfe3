//! A quorum queue at its leader, the only node that runs the queue's state machine.
//!
//! A publish is first proposed, and enters the queue only when its entry is applied, so nothing is
//! confirmed or delivered until a majority, including this node, has synced it. What the queue then
//! decides about a message, such as its removal, goes into later entries.

mod backend;
mod proposals;
mod proposed_keys;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use self::backend::{AfterApply, DeadLetterProgress, RaftBackend};
use self::proposals::{EntryNumber, ProposalBuffer};
use self::proposed_keys::ProposedKeys;
use super::log_command::{KeptMessages, PublishDecision};
use super::{Applied, LogCommand, Replica, ReplicaContext, ReplicaState};
use crate::base::{ClientAddress, Deadline, NodeId, Now, Seq};
use crate::catalog::QueueDef;
use crate::message::{MessageKeys, Meta, Overflow, QueueKind, QueueRequest};
use crate::queues::confirms::PublishOutcome;
use crate::queues::dead_letter::Notice;
use crate::queues::deferred_input::{DeferredInput, Input};
use crate::queues::driver::{
    EffectContext, QueueDriver, record_dead_letter_received, with_delay_as_ttl,
};
use crate::queues::engine::{Incoming, Queue, Stored};
use crate::queues::packed_run::PackedRun;
use crate::queues::proxy::ProxySessions;
use crate::queues::wire::PublishHeader;
use crate::runtime::disk::Disk;
use crate::storage::Store;

/// It lives for one term. In each batch, call in this order:
///
/// 1. [`publish`](Self::publish) and [`handle_request`](Self::handle_request), for the proxies'
///    input.
/// 2. [`handle_applied`](Self::handle_applied), for each of its changes that the replica applies.
/// 3. [`advance`](Self::advance), and then [`propose_due`](Self::propose_due).
pub(super) struct QuorumLeader {
    term: u64,
    driver: QueueDriver,
    proposals: ProposalBuffer,
    after_apply: AfterApply,
    /// For each node's proxy, the lowest publish number that would be new in this term. Lower ones
    /// are repeats.
    next_publish_numbers: BTreeMap<NodeId, u64>,
    /// The accepted publishes that are not yet applied. They count against the length limits.
    accepted_unapplied: Incoming,
    proposed_keys: ProposedKeys,
    deferred_input: DeferredInput<ProxiedRun>,
    last_applied_entry: EntryNumber,
    /// The entry with the latest publish.
    last_publish_entry: EntryNumber,
    /// Requests that must see the publishes which came before them, and the requests behind those.
    deferred: VecDeque<DeferredRequest>,
    /// The next of the replica's messages that the queue has yet to be given.
    restore_from: Option<Seq>,
}

struct DeferredRequest {
    after: EntryNumber,
    from: ClientAddress,
    request: QueueRequest,
}

/// A run of publishes from the proxy on `node`.
pub(super) struct ProxiedRun {
    pub(super) node: NodeId,
    pub(super) header: PublishHeader,
    pub(super) messages: PackedRun,
    /// How many of the first messages have been applied already.
    pub(super) applied_count: usize,
}

/// What the leader has decided on one publish.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Decision {
    Accepted,
    /// It is acked, and not kept.
    Duplicate,
    Refused,
}

impl QuorumLeader {
    pub(super) fn new(term: u64, def: &QueueDef, state: &ReplicaState, now: Now) -> Self {
        let first_seq = state.next_seq();
        // Deliveries are not replicated, so an earlier leader may have delivered any message.
        let stored = Stored {
            maybe_delivered_below: first_seq,
            ..Stored::default()
        };
        Self {
            term,
            driver: QueueDriver::new(Queue::new(def.settings.clone(), stored, first_seq, now)),
            proposals: ProposalBuffer::default(),
            after_apply: AfterApply::default(),
            next_publish_numbers: BTreeMap::new(),
            accepted_unapplied: Incoming::NONE,
            proposed_keys: ProposedKeys::default(),
            deferred_input: DeferredInput::default(),
            last_applied_entry: EntryNumber::default(),
            last_publish_entry: EntryNumber::default(),
            deferred: VecDeque::new(),
            restore_from: Some(Seq(0)),
        }
    }

    pub(super) fn term(&self) -> u64 {
        self.term
    }

    pub(super) fn queue(&self) -> &Queue {
        &self.driver.queue
    }

    /// Whether the queue has been given all the replica's messages, which takes a deep one many
    /// turns. No session may be opened before that. With no session open nothing is proposed, so
    /// the replica's messages cannot change while the queue is being restored.
    pub(super) fn is_ready(&self) -> bool {
        self.restore_from.is_none()
    }

    pub(super) fn hold_deliveries(&mut self) {
        self.driver.queue.hold_deliveries();
    }

    /// Whether it has done all that it was asked for, and every change has been applied.
    pub(super) fn is_at_rest(&self) -> bool {
        self.is_ready()
            && self.last_applied_entry == self.proposals.last_entry()
            && self.deferred.is_empty()
            && self.deferred_input.is_empty()
            && self.driver.effects.is_empty()
            && !self.queue().has_bulk_work()
    }

    pub(super) fn next_timeout(&self) -> Deadline {
        let linger_end = Deadline::steady(self.proposals.next_timeout());
        self.queue().next_timeout().or(linger_end)
    }

    pub(super) fn change_settings(&mut self, def: &QueueDef) {
        self.driver.reconfigure(def);
        if self.queue().is_reading_keys() {
            self.proposed_keys.forget_messages();
        }
    }

    pub(super) fn reconfigure(&mut self, def: &QueueDef, now: Now) {
        self.change_settings(def);
        if def.settings.deleted_at.is_some() && !self.queue().is_closed() {
            // The last events are not sent. Each proxy answers its own clients, once its node's
            // catalog shows the deletion.
            self.driver.close(now);
            self.deferred.clear();
            self.after_apply.close();
        }
    }

    pub(super) fn handle_notice(&mut self, notice: Notice, now: Now) {
        self.driver.handle_notice(notice, now);
    }

    /// Buffers a run of publishes for proposal, but for those that have been applied already. A repeat
    /// of one that is under way is dropped: the confirm of the first serves for both.
    #[inline]
    pub(super) fn publish(&mut self, def: &QueueDef, mut run: ProxiedRun, now: Now) {
        if self.deferred_input.must_defer_publishes(self.queue()) {
            return self.deferred_input.push(Input::Publish(run));
        }
        let count = run.messages.count();
        let first_number = run.header.first_number;
        let next_number = self.next_publish_numbers.entry(run.node).or_default();
        let proposed_count = next_number.saturating_sub(first_number) as usize;
        let mut start = proposed_count.max(run.applied_count);
        if start >= count || self.driver.queue.is_closed() {
            return;
        }
        *next_number = first_number + count as u64;

        if def.settings.kind == QueueKind::Holding {
            let messages = run.messages.iter();
            run.messages = PackedRun::pack(
                messages.map(|(meta, message)| (with_delay_as_ttl(def, meta, message), message)),
            );
        }
        // The run is cut wherever the decision changes, which it seldom does.
        let keys = self.queue().keys_of_run(run.messages.iter());
        let mut last_decision = Decision::Accepted;
        for (index, (meta, message)) in run.messages.iter().enumerate().skip(start) {
            let decided = self.admit(def, meta, message, keys.get(index).copied(), now);
            if decided != last_decision && start < index {
                self.add_publishes(def, &run, start..index, last_decision, now);
                start = index;
            }
            last_decision = decided;
        }
        self.add_publishes(def, &run, start..count, last_decision, now);
    }

    /// Decides on a message. One that is accepted counts against the length limits from now on.
    #[inline]
    fn admit(
        &mut self,
        def: &QueueDef,
        meta: Meta,
        message: &[u8],
        keys: Option<MessageKeys>,
        now: Now,
    ) -> Decision {
        let QueueDriver { queue, effects, .. } = &mut self.driver;
        if let Some(keys) = keys
            && (self.proposed_keys.has_original_of(keys)
                || queue.check_for_duplicate(keys, now, effects).is_some())
        {
            queue.count_duplicate();
            return Decision::Duplicate;
        }
        if !queue.deliver_ready_then_check_limits(meta, self.accepted_unapplied, now, effects) {
            return Decision::Refused;
        }
        self.accepted_unapplied.count += 1;
        self.accepted_unapplied.body_bytes += meta.body_bytes();
        if let Some(keys) = keys {
            self.proposed_keys.push(keys);
        }
        record_dead_letter_received(def, message);
        Decision::Accepted
    }

    /// Puts the decision on the run's messages at `indexes` into an entry.
    fn add_publishes(
        &mut self,
        def: &QueueDef,
        run: &ProxiedRun,
        indexes: Range<usize>,
        decided: Decision,
        now: Now,
    ) {
        let decision = PublishDecision {
            node: run.node,
            first_number: run.header.first_number + indexes.start as u64,
            count: indexes.len() as u32,
            unconfirmed_span: run.header.unconfirmed_span + indexes.start as u32,
            accepted: decided != Decision::Refused,
        };
        let command = LogCommand::Publish {
            decision,
            enqueued_at: now.wall,
        };
        // A nack is replicated too, so that a repeat gets the same confirm from the next leader. A
        // refused message is put in the entry only if it is to be dead-lettered. An empty payload
        // tells replicas to keep nothing.
        let is_kept = match decided {
            Decision::Accepted => true,
            Decision::Duplicate => false,
            Decision::Refused => def.settings.overflow == Overflow::RejectPublishDlx,
        };
        if is_kept {
            let kept = run.messages.slice(indexes);
            self.proposals
                .add(command, slice::from_ref(kept.as_bytes()));
        } else {
            self.proposals.add(command, &[]);
        }
        self.last_publish_entry = self.proposals.last_entry();
    }

    #[inline]
    pub(super) fn handle_request(&mut self, from: ClientAddress, request: QueueRequest, now: Now) {
        if self.queue().is_closed() {
            return;
        }
        if self.deferred_input.must_defer(request) {
            return self.deferred_input.push(Input::Request(from, request));
        }
        let awaits_publishes =
            !request.is_about_deliveries() && self.last_applied_entry < self.last_publish_entry;
        if awaits_publishes || !self.deferred.is_empty() {
            self.deferred.push_back(DeferredRequest {
                after: self.last_publish_entry,
                from,
                request,
            });
        } else {
            self.driver.handle_request(from, request, now);
        }
    }

    pub(super) fn handle_applied(
        &mut self,
        applied: Applied,
        sessions: &mut ProxySessions,
        now: Now,
    ) {
        match applied {
            Applied::Publish(decision, kept) => {
                let outcome = PublishOutcome::from_accepted(decision.accepted);
                sessions.buffer_confirms(decision.node, decision.numbers(), outcome);
                if let Some(messages) = kept {
                    self.enqueue(&messages, decision.accepted, now);
                }
            }
            Applied::KeyRecord(meta) => {
                let coverage = self.proposed_keys.records.pop_front();
                let coverage = coverage.expect("a leader is told only of its own entries");
                self.driver.queue.insert_key_record(meta, coverage);
            }
            Applied::EndOfEntry => {
                self.last_applied_entry.0 += 1;
                debug_assert!(self.last_applied_entry <= self.proposals.last_entry());
                let is_due =
                    |deferred: &mut DeferredRequest| deferred.after <= self.last_applied_entry;
                while let Some(deferred) = self.deferred.pop_front_if(is_due) {
                    self.driver
                        .handle_request(deferred.from, deferred.request, now);
                }
            }
        }
    }

    /// Gives the queue messages whose entry has been applied.
    fn enqueue(&mut self, messages: &KeptMessages, accepted: bool, now: Now) {
        let QueueDriver { queue, effects, .. } = &mut self.driver;
        for meta in messages.metas() {
            if accepted {
                self.accepted_unapplied.count -= 1;
                self.accepted_unapplied.body_bytes -= meta.body_bytes();
                if let Some(keys) = self.proposed_keys.pop() {
                    queue.insert_with_keys(meta, keys, now, effects);
                    continue;
                }
            }
            queue.insert(meta, accepted, now, effects);
        }
    }

    /// Does a slice of the queue's work, carries out the effects, and updates the metrics.
    pub(super) fn advance<D: Disk>(
        &mut self,
        def: &Arc<QueueDef>,
        state: &ReplicaState,
        store: &Store<D>,
        context: &mut EffectContext,
    ) {
        if let Some(start) = self.restore_from {
            let messages = state.stored_from(start);
            let queue = &mut self.driver.queue;
            self.restore_from = queue.restore(messages, context.shard.now, context.budget);
            if !self.is_ready() {
                return;
            }
        }
        let now = context.shard.now;
        self.report_departures(now);
        let mut backend = RaftBackend {
            queue: def.queue.id,
            state,
            store,
            proposals: &mut self.proposals,
            after_apply: &mut self.after_apply,
            proposed_keys: &mut self.proposed_keys,
            has_unapplied_publishes: self.accepted_unapplied.count > 0,
        };
        let advanced = self.driver.advance(def, &mut backend, context);
        // A departure that needed no entry is durable at once.
        self.report_departures(now);
        if self.deferred_input.is_due(self.queue()) {
            self.release_deferred_input(def, now);
        }

        let queue = &mut self.driver.queue;
        let dead_letters = DeadLetterProgress {
            sent_count: advanced.sent_dead_letter_count,
            may_send_more: queue.may_have_dead_letters_to_send(),
        };
        self.after_apply.advance(
            def,
            self.last_applied_entry,
            dead_letters,
            &mut context.shard,
        );
        queue.report(&def.metrics, context.shard.counters);
    }

    fn report_departures(&mut self, now: Now) {
        let queue = &mut self.driver.queue;
        self.after_apply
            .report_departures(self.last_applied_entry, queue, now);
    }

    fn release_deferred_input(&mut self, def: &QueueDef, now: Now) {
        for input in self.deferred_input.take_all() {
            match input {
                Input::Publish(run) => self.publish(def, run, now),
                Input::Request(from, request) => self.handle_request(from, request, now),
            }
        }
    }

    /// Drops the messages that no replica has whole.
    pub(super) fn drop_lost(&mut self, def: &QueueDef, lost: &BTreeSet<Seq>, now: Now) {
        if !lost.is_empty() && self.is_ready() {
            let lost: Vec<Seq> = lost.iter().copied().collect();
            self.driver.drop_lost(def, &lost, now);
        }
    }

    /// Proposes the entries that are full, or that the pipeline has room for.
    pub(super) fn propose_due<D: Disk>(
        &mut self,
        replica: &mut Replica,
        context: &mut ReplicaContext<D>,
    ) {
        self.proposals.advance(context.now.steady);
        while let Some(unapplied_count) = replica.unapplied_count_if_proposable()
            && let Some(entry) = self.proposals.take_due(unapplied_count)
        {
            replica.propose(entry, context);
        }
    }

    /// Before a transfer of the lead: proposes every entry, if the replica takes proposals at all.
    pub(super) fn propose_all<D: Disk>(
        &mut self,
        replica: &mut Replica,
        context: &mut ReplicaContext<D>,
    ) {
        self.proposals.begin_handover(context.now.steady);
        while replica.unapplied_count_if_proposable().is_some()
            && let Some(entry) = self.proposals.take_next()
        {
            replica.propose(entry, context);
        }
    }
}
