//! A queue that runs on this node alone: a classic queue at its home, or any queue of a lone node.
//!
//! This node's clients reach it directly. Those of other nodes come through their proxies, whose
//! requests join the same inbox, so the path of a message never asks whether there is a cluster.

mod backend;
mod keyed;
mod sync_order;

use std::sync::Arc;

use bytes::Bytes;

use self::backend::{StoreBackend, UnsyncedDeletion};
pub(crate) use self::keyed::DeferredPublish;
use self::keyed::Keyed;
use self::sync_order::OrderedBackend;
use super::QueueContext;
use super::cluster_resources::ClusterResources;
use super::confirms::{ConfirmsAndCredit, has_backlog};
use super::dead_letter::Notice;
use super::deferred_input::Input;
use super::driver::{EffectContext, QueueDriver};
use super::engine::{Effect, Queue, Stored};
use super::packed_run::PackedRun;
use super::peer_outbox::PeerOutbox;
use super::proxy::{ClientInput, ConfirmGate, ProxySessions, SessionId};
use super::slot::Wakeup;
use super::wire::{self, PeerMessage};
use crate::base::{ClientAddress, Deadline, NodeId, Now, Seq, SteadyTime};
use crate::catalog::QueueDef;
use crate::cluster::links::ByteChain;
use crate::message::{EventGroup, Message, Messages, Meta, Outbox, QueueRequest};
use crate::queues::conversion::FinishRequest;
use crate::queues::wire::ProxyRequest;
use crate::runtime::disk::Disk;
use crate::storage::{Recovered, Store, Target, TransientRoom};

/// Its end has two steps. [`close`](Self::close) ends the service to clients, after which the
/// queue only sends its dead letters. [`remove`](Self::remove) follows once the catalog has
/// forgotten the queue, and it may be dropped when it [is finished](Self::is_finished).
pub(crate) struct ClassicQueue {
    driver: QueueDriver,
    /// The sessions of other nodes' proxies. `None` on a lone node, and once the queue is closed.
    sessions: Option<Box<ProxySessions>>,
    keyed: Option<Box<Keyed>>,
    deletion: Option<UnsyncedDeletion>,
    /// Only while the queue is to become a replicated one, and all its messages are durable.
    conversion: Option<Box<FinishRequest>>,
    /// Whether the catalog no longer has the queue, even as one that drains.
    is_removed: bool,
}

/// What a queue made of one or more consecutive messages, all with the same result.
#[derive(Clone, Copy)]
pub(crate) struct Enqueued {
    pub(super) count: usize,
    pub(super) is_accepted: bool,
    /// What to store the first under. The others have the numbers that follow. It is `None` if they
    /// have already left for good, or were refused. A refused message is stored too if it is to be
    /// dead-lettered.
    pub(super) first_target: Option<Target>,
    /// Whether it is a duplicate, whose original may not be synced yet.
    pub(super) awaits_original: bool,
}

impl Enqueued {
    #[inline(always)]
    pub(super) fn needs_sync(self) -> bool {
        self.first_target.is_some_and(|target| target.durable) || self.awaits_original
    }
}

impl ClassicQueue {
    /// `first_seq` is where the sequence numbers of this boot start.
    pub(super) fn new(def: &QueueDef, stored: Stored, first_seq: Seq, now: Now) -> Self {
        // What was stored is older than the lease that the node must get before it admits clients.
        def.metrics.next_seq_under_lease.set(first_seq.0);
        let queue = Queue::new(def.settings.clone(), stored, first_seq, now);
        Self {
            keyed: Keyed::is_needed_by(&queue).then(Box::default),
            driver: QueueDriver::new(queue),
            sessions: None,
            deletion: None,
            conversion: None,
            is_removed: false,
        }
    }

    /// Lets other nodes' proxies open sessions.
    pub(super) fn serve_proxies(&mut self, sessions: ProxySessions) {
        self.sessions = Some(Box::new(sessions));
    }

    pub(super) fn hold_deliveries(&mut self) {
        self.driver.queue.hold_deliveries();
    }

    /// Whether it has done all that it was asked for.
    pub(super) fn is_at_rest(&self) -> bool {
        let queue = &self.driver.queue;
        let has_work = !self.driver.effects.is_empty() || queue.has_bulk_work();
        !has_work && !queue.is_ending() && self.keyed.as_deref().is_none_or(Keyed::is_idle)
    }

    /// What a replica takes over from a queue that is at rest.
    pub(super) fn into_parts(self) -> (Recovered, ProxySessions) {
        let stored = self.driver.queue.into_stored();
        let messages = Recovered {
            messages: stored.messages,
            delivery_states: stored.delivery_states,
        };
        let sessions = self
            .sessions
            .expect("an open queue of a cluster has sessions");
        (messages, *sessions)
    }

    pub(super) fn serves_proxies(&self) -> bool {
        self.sessions.is_some()
    }

    pub(super) fn queue(&self) -> &Queue {
        &self.driver.queue
    }

    /// Takes the first of a run's `messages`, and as many more as go to the same consumer at once.
    ///
    /// The caller must have begun a fan-out in `outbox`, and must store the messages under the
    /// returned targets before the next [`advance`](Self::advance).
    #[inline(always)]
    pub(super) fn enqueue(
        &mut self,
        def: &QueueDef,
        messages: Messages,
        now: Now,
        outbox: &mut Outbox,
    ) -> Enqueued {
        let QueueDriver { queue, effects, .. } = &mut self.driver;
        let metas = messages.metas().map(|meta| meta.with_enqueued_at(now.wall));
        let first_meta = metas.clone().next().expect("a run is never empty");

        // Messages that go straight to a consumer are sent from the bytes at hand, unless they
        // would overtake an earlier effect.
        if effects.is_empty()
            && let Some(direct) = queue.try_deliver_directly(metas, now)
        {
            let messages = messages.slice(0..direct.count);
            let first_target = target(def, direct.first_seq, first_meta);
            let must_be_stored = if outbox.can_fan_out(direct.to, messages) {
                outbox.fan_out(direct.to, direct.first_seq, messages);
                if direct.no_ack && first_target.durable {
                    effects.extend(direct.seqs().map(Effect::Remove));
                }
                first_target.durable || !direct.no_ack
            } else {
                // The delivery budget is full, so the large message waits in the store.
                effects.push_back(Effect::Deliver(direct.only_dispatch(first_meta)));
                true
            };
            return Enqueued {
                count: direct.count,
                is_accepted: true,
                first_target: must_be_stored.then_some(first_target),
                awaits_original: false,
            };
        }
        self.enqueue_one(def, first_meta, now)
    }

    /// As [`enqueue`](Self::enqueue), for a message that any consumer will get from the store.
    #[inline(always)]
    pub(super) fn enqueue_one(&mut self, def: &QueueDef, meta: Meta, now: Now) -> Enqueued {
        let QueueDriver { queue, effects, .. } = &mut self.driver;
        let admission = queue.enqueue(meta, now, effects);
        Enqueued {
            count: 1,
            is_accepted: admission.accepted,
            first_target: admission.seq.map(|seq| target(def, seq, meta)),
            awaits_original: false,
        }
    }

    #[inline]
    pub(super) fn handle_request(&mut self, from: ClientAddress, request: QueueRequest, now: Now) {
        match &mut self.keyed {
            Some(keyed) if keyed.deferred_input.must_defer(request) => {
                keyed.deferred_input.push(Input::Request(from, request));
            }
            _ => self.driver.handle_request(from, request, now),
        }
    }

    pub(super) fn handle_notice(&mut self, notice: Notice, now: Now) {
        self.driver.handle_notice(notice, now);
    }

    /// Turns what the proxy on `node` has sent into requests like those of a local client.
    pub(super) fn handle_peer_batch(
        &mut self,
        def: &QueueDef,
        node: NodeId,
        batch: ByteChain,
        now: SteadyTime,
        outbox: &mut Outbox,
    ) {
        for (message, payload) in wire::peer_messages(batch) {
            if let PeerMessage::ProxyRequest(number, request) = message {
                let session = SessionId { node, number };
                self.handle_proxy_request(def, session, request, payload, now, outbox);
            }
        }
    }

    #[inline]
    pub(super) fn handle_proxy_request(
        &mut self,
        def: &QueueDef,
        session: SessionId,
        request: ProxyRequest,
        payload: Bytes,
        now: SteadyTime,
        outbox: &mut Outbox,
    ) {
        let Some(sessions) = &mut self.sessions else {
            return;
        };
        match sessions.handle_request(session, request, now) {
            Some(ClientInput::Request { from, request }) => {
                outbox.send_request(from, def.queue, request);
            }
            Some(ClientInput::Publish { from, header }) => {
                let run = PackedRun::from_bytes(payload);
                for ((meta, message), number) in run.iter().zip(header.first_number..) {
                    outbox.publish(from, &Message::read(message), meta, &[def.queue], number);
                }
            }
            None => {}
        }
    }

    /// Releases the clients of a node that can no longer be reached.
    pub(super) fn handle_link_down(&mut self, def: &QueueDef, node: NodeId, outbox: &mut Outbox) {
        if let Some(sessions) = &mut self.sessions
            && let Some(channel) = sessions.end(node)
        {
            outbox.send_request(channel, def.queue, QueueRequest::Leave);
        }
    }

    pub(super) fn send_to_proxy(
        &mut self,
        to: ClientAddress,
        events: EventGroup,
        peers: &mut PeerOutbox,
    ) {
        if let Some(sessions) = &mut self.sessions
            && let Some(recipient) = sessions.account_for_events(to, events)
        {
            sessions.send_events(recipient, events, peers);
        }
    }

    pub(super) fn reconfigure(&mut self, def: &QueueDef) {
        self.driver.reconfigure(def);
        if Keyed::is_needed_by(self.queue()) {
            self.keyed.get_or_insert_default();
        }
    }

    /// Answers this node's clients that wait for the queue, which the catalog has deleted. Each
    /// proxy answers its own clients, once its node's catalog shows the deletion.
    pub(super) fn close(&mut self, now: Now, outbox: &mut Outbox) {
        self.sessions = None;
        self.conversion = None;
        self.deletion = None;
        for (to, event) in self.driver.close(now) {
            outbox.send_event(to, event);
        }
    }

    pub(super) fn remove(&mut self, now: Now, outbox: &mut Outbox) {
        self.close(now, outbox);
        self.is_removed = true;
    }

    /// Whether the queue can be dropped, with all that the store has of it.
    pub(super) fn is_finished(&self, def: &QueueDef) -> bool {
        // If the catalog kept the queue to drain and has now let it go, the dead letters that are
        // left go too. Any other queue sends them first.
        let was_kept_to_drain = def.settings.deleted_at.is_some();
        self.is_removed
            && (was_kept_to_drain || self.driver.queue.is_drained())
            && !self.has_due_input()
    }

    /// Does a slice of the queue's work, carries out the effects, and updates the metrics.
    pub(super) fn advance<D: Disk>(
        &mut self,
        def: &Arc<QueueDef>,
        store: &Store<D>,
        confirms: &mut ConfirmsAndCredit,
        context: &mut EffectContext,
    ) {
        let now = context.shard.now;
        let mut backend = StoreBackend {
            def,
            store,
            confirms,
            deletion: &mut self.deletion,
        };
        if let Some(keyed) = &mut self.keyed {
            let mut backend = OrderedBackend {
                store: backend,
                order: &mut keyed.sync_order,
            };
            backend.catch_up(&mut self.driver.queue, now, context.shard.outbox);
            self.driver.advance(def, &mut backend, context);
            if self.driver.queue.is_closed() {
                backend.finish(context.shard.outbox);
            }
            backend.catch_up(&mut self.driver.queue, now, context.shard.outbox);
            self.keyed
                .take_if(|it| it.is_idle() && !Keyed::is_needed_by(&self.driver.queue));
        } else {
            self.driver.advance(def, &mut backend, context);
        }
        if self.driver.effects.is_empty() {
            // Classic queues can be very many, so an idle one keeps no buffer.
            self.driver.effects.shrink_to_fit();
        }

        // There is no other copy from which a damaged body could be repaired.
        let damaged = store.damaged(def.queue.id, usize::MAX);
        if !damaged.is_empty() {
            self.driver.drop_lost(def, &damaged, now);
        }
        if let Some(deletion) = &self.deletion
            && deletion.is_due(store.synced(), now.steady)
        {
            self.deletion = None;
            context.shard.submit(def.delete_command());
        }

        if self.sessions.is_some() {
            self.advance_conversion(def, store, &mut context.shard);
        }

        let queue = &mut self.driver.queue;
        if context.shard.has_lease {
            def.metrics.next_seq_under_lease.set(queue.next_seq().0);
        }
        queue.report(&def.metrics, context.shard.counters);
    }

    fn advance_conversion<D: Disk>(
        &mut self,
        def: &QueueDef,
        store: &Store<D>,
        context: &mut QueueContext,
    ) {
        if !def.is_converting() {
            self.conversion = None;
            return;
        }
        let is_left = |effect: &Effect| matches!(effect, Effect::MakeDurable(_));
        if !self.driver.queue.is_making_durable() && !self.driver.effects.iter().any(is_left) {
            let new = || Box::new(FinishRequest::new(store));
            self.conversion
                .get_or_insert_with(new)
                .advance(def, store, context);
        }
    }

    /// Sends other nodes' proxies their confirms and the queue's counts.
    pub(super) fn flush_sessions<D: Disk>(
        &mut self,
        def: &QueueDef,
        is_congested: bool,
        cluster: &mut ClusterResources<D>,
        now: SteadyTime,
    ) {
        let Some(sessions) = &mut self.sessions else {
            return;
        };
        // A queue that its consumers keep short adds little to what waits for the disk, so its
        // publishers need not wait until memory runs out.
        let is_out_of_memory = || cluster.store.transient_room() == TransientRoom::Exhausted;
        let flow = if is_congested && (has_backlog(def) || is_out_of_memory()) {
            ConfirmGate::Withhold
        } else {
            ConfirmGate::Send
        };
        sessions.flush(&def.metrics, flow, now, &mut cluster.peers);
    }

    pub(super) fn wakeup(&self) -> Wakeup {
        let mut wakeup = Wakeup {
            deadline: self.driver.queue.next_timeout(),
            awaits_disk: matches!(self.driver.effects.front(), Some(Effect::MakeDurable(_))),
        };
        if let Some(keyed) = &self.keyed {
            wakeup.awaits_disk |= keyed.sync_order.awaits_disk();
            if self.has_due_input() {
                wakeup.add_deadline(Deadline::AT_ONCE);
            }
        }
        if let Some(conversion) = &self.conversion {
            conversion.add_to(&mut wakeup);
        }
        if let Some(deletion) = &self.deletion {
            wakeup.add_deadline(Deadline::steady(Some(deletion.give_up_at)));
            wakeup.awaits_disk = true;
        }
        if let Some(sessions) = &self.sessions {
            wakeup.add_deadline(Deadline::steady(sessions.next_timeout()));
            wakeup.awaits_disk |= sessions.has_unsent_confirms();
        }
        wakeup
    }

    /// Records all that has been settled, and marks what clients hold as delivered.
    pub(super) fn prepare_to_stop<D: Disk>(
        &mut self,
        def: &QueueDef,
        store: &Store<D>,
        confirms: &mut ConfirmsAndCredit,
        context: &mut QueueContext,
    ) {
        let mut backend = StoreBackend {
            def,
            store,
            confirms,
            deletion: &mut self.deletion,
        };
        let Some(keyed) = &mut self.keyed else {
            return self.driver.prepare_to_stop(def, &mut backend, context);
        };
        let mut backend = OrderedBackend {
            store: backend,
            order: &mut keyed.sync_order,
        };
        self.driver.prepare_to_stop(def, &mut backend, context);
        backend.finish(context.outbox);
    }
}

#[inline(always)]
fn target(def: &QueueDef, seq: Seq, meta: Meta) -> Target {
    let is_persistent = meta.is_persistent() || def.settings.kind.persists_everything();
    Target {
        queue: def.queue.id,
        seq,
        durable: def.settings.survives_restart && is_persistent,
    }
}
