//! Runs a queue's state machine and carries out its effects, for every type of queue.
//!
//! Effects are carried out strictly in order. A delivery that must wait, for the disk or for the
//! shard's delivery budget, holds up the later effects of its queue and nothing else. Skipping
//! ahead would let a reply overtake a delivery, such as a cancel's reply the consumer's last one.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::QueueContext;
use super::body_source::BodySource;
use super::dead_letter::{DeadLetterContext, DeadLetterPublisher, DeadLetterSource, Notice};
use super::engine::{Departures, Dispatch, Effect, Effects, NewKeyRecord, Queue, WorkBudget};
use crate::audit::Fact;
use crate::base::{ClientAddress, Counter, Now, QueueRef, Seq};
use crate::catalog::{QueueDef, delay_of};
use crate::message::{
    DELIVERY_COUNT, Delivery, DeliveryState, Event, Message, MessageStatus, Meta, Outbox,
    QueueRequest, Reply, ScannedMessage, Value,
};

/// What differs between the types of queue: where bodies are read, how a change is recorded, and
/// when it counts as durable.
pub(crate) trait Backend: BodySource {
    /// Records that a message has left the queue for good.
    fn remove(&mut self, seq: Seq);

    /// As [`remove`](Self::remove) for each of `seqs`.
    fn remove_range(&mut self, seqs: Range<Seq>) {
        for seq in seqs.start.0..seqs.end.0 {
            self.remove(Seq(seq));
        }
    }

    fn save_delivery_state(&mut self, seq: Seq, state: DeliveryState);

    /// Stores a message durably if it is not yet. A replica has no other kind.
    fn make_durable(&mut self, _: Seq, _: MessageStatus) -> Result<(), MustWait> {
        Ok(())
    }

    /// Whether a message may be shown to clients yet.
    fn may_deliver(&self, _: Seq) -> bool {
        true
    }

    /// Whether every message that has been accepted for the queue is in it.
    fn has_inserted_all(&self) -> bool {
        true
    }

    /// Stores a key record, and inserts it into `queue`, now or later. No change that is recorded after
    /// it may be durable before it is.
    fn save_key_record(&mut self, record: NewKeyRecord, queue: &mut Queue);

    /// Reports `departures` back to the queue once all that has been recorded so far is durable.
    fn sync_departures(&mut self, departures: Departures);

    /// Sends an event that promises nothing about durability.
    fn notify(&mut self, to: ClientAddress, event: Event, outbox: &mut Outbox);

    /// Sends an event once all that has been recorded so far is durable.
    fn notify_when_durable(&mut self, to: ClientAddress, event: Event, outbox: &mut Outbox);

    /// Asks the catalog to delete the queue. If it has dead letters, their records should be
    /// durable first, since a deleted queue discards every message that is not known to be dead.
    fn request_deletion(&mut self, dead_letter_count: u64, context: &mut QueueContext);

    /// Asks the catalog to forget the deleted queue, which has no dead letters left.
    fn request_removal(&mut self, context: &mut QueueContext);
}

/// What the queues of one partition share during a flush.
pub(crate) struct EffectContext<'a> {
    pub(super) shard: QueueContext<'a>,
    /// `None` once the shard is stopping. Dead letters then stay in their queues.
    pub(super) dead_letter_publisher: Option<&'a mut DeadLetterPublisher>,
    pub(super) budget: &'a mut WorkBudget,
}

/// A queue's state machine, with the effects that it has asked for and that are still to be done.
///
/// Give the state machine its input, through the methods here or directly with `effects`. Then
/// call [`advance`](Self::advance), and call it again at the queue's next timeout, when a body has
/// been loaded, and when the delivery budget admits the queue.
#[derive(Debug)]
pub(crate) struct QueueDriver {
    pub(super) queue: Queue,
    pub(super) effects: Effects,
    dead_letters: DeadLetterSource,
}

/// What one call of [`QueueDriver::advance`] did.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Advanced {
    pub(super) sent_dead_letter_count: usize,
}

/// An effect must wait for its body to be loaded, or for room in the delivery budget or the store.
pub(crate) struct MustWait;

impl QueueDriver {
    pub(super) fn new(queue: Queue) -> Self {
        Self {
            queue,
            effects: Effects::new(),
            dead_letters: DeadLetterSource::default(),
        }
    }

    #[inline]
    pub(super) fn handle_request(&mut self, from: ClientAddress, request: QueueRequest, now: Now) {
        self.queue.handle(from, request, now, &mut self.effects);
    }

    pub(super) fn handle_notice(&mut self, notice: Notice, now: Now) {
        self.dead_letters
            .handle_notice(notice, &mut self.queue, now, &mut self.effects);
    }

    pub(super) fn reconfigure(&mut self, def: &QueueDef) {
        self.queue
            .reconfigure(def.settings.clone(), &mut self.effects);
    }

    /// Ends the service to clients, because the catalog has deleted the queue. Returns the last
    /// events for those clients. Only the effects that record something are kept.
    pub(super) fn close(&mut self, now: Now) -> Vec<(ClientAddress, Event)> {
        self.queue.close(now, &mut self.effects);
        let mut last_events = Vec::new();
        for effect in std::mem::take(&mut self.effects) {
            match effect {
                Effect::Remove(_) | Effect::RemoveRange { .. } | Effect::SaveDeliveryState(..) => {
                    self.effects.push_back(effect)
                }
                Effect::Notify(to, event) | Effect::NotifyWhenSynced(to, event) => {
                    last_events.push((to, event));
                }
                // The client of a get or a peek waits for a reply. A consumer does not.
                Effect::Deliver(dispatch) if dispatch.remaining.is_some() => {
                    last_events.push((dispatch.to, Event::Reply(Reply::Gone)));
                }
                Effect::Deliver(_)
                | Effect::SendScanned { .. }
                | Effect::MakeDurable(_)
                | Effect::SyncDepartures(_)
                | Effect::Delete
                | Effect::Drained => {}
            }
        }
        last_events
    }

    /// Does a slice of the queue's work, publishes its dead letters, and carries out its effects.
    pub(super) fn advance(
        &mut self,
        def: &Arc<QueueDef>,
        backend: &mut impl Backend,
        context: &mut EffectContext,
    ) -> Advanced {
        self.queue
            .advance(context.shard.now, context.budget, &mut self.effects);
        if self.queue.is_reading_keys() {
            self.read_keys(backend, context);
        }
        if self.queue.take_own_deletion() {
            let message_count = def.metrics.message_count();
            context
                .shard
                .facts
                .push(Fact::queue_deleted(def, message_count));
        }
        let mut sent_dead_letter_count = 0;
        if self.dead_letters.has_work(&self.queue) {
            sent_dead_letter_count = self.send_dead_letters(def, backend, context);
        }
        self.carry_out_effects(def, backend, &mut context.shard);
        self.queue.resume_if_room(&self.effects);
        Advanced {
            sent_dead_letter_count,
        }
    }

    /// Takes back what clients hold, finishes all bulk work, and records the result, because the
    /// shard is stopping. It delivers nothing, so it never waits.
    pub(super) fn prepare_to_stop(
        &mut self,
        def: &QueueDef,
        backend: &mut impl Backend,
        context: &mut QueueContext,
    ) {
        // The clients of this node have left by now, but those of other nodes have not.
        self.queue.release_all();
        debug_assert!(!self.queue.is_reading_keys());
        loop {
            self.effects.retain(|effect| needed_body(effect).is_none());
            self.carry_out_effects(def, backend, context);
            if !self.queue.has_bulk_work() {
                return;
            }
            let budget = &mut WorkBudget::for_turn();
            self.queue.advance(context.now, budget, &mut self.effects);
        }
    }

    /// Drops the messages whose bodies are lost for good. `lost` must be sorted. If that changes
    /// anything, the queue's next timeout is at once.
    #[cold]
    pub(super) fn drop_lost(&mut self, def: &QueueDef, lost: &[Seq], now: Now) {
        let count = self.queue.drop_lost(lost, now, &mut self.effects);
        if count > 0 {
            tracing::error!(
                vhost = &*def.vhost,
                queue = &*def.name,
                count,
                "dropped damaged messages, of which there is no whole copy"
            );
        }
    }

    #[cold]
    fn read_keys(&mut self, backend: &impl Backend, context: &mut EffectContext) {
        let missing = self.queue.read_keys(
            |seq, visit| backend.read(seq, visit).is_some(),
            backend.has_inserted_all(),
            context.shard.now,
            context.budget,
            &mut self.effects,
        );
        if let Some(seq) = missing {
            backend.prefetch(self.queue.messages_from(seq));
        }
    }

    /// Returns how many it sent.
    fn send_dead_letters(
        &mut self,
        def: &Arc<QueueDef>,
        bodies: &impl BodySource,
        context: &mut EffectContext,
    ) -> usize {
        let Some(publisher) = context.dead_letter_publisher.as_deref_mut() else {
            return 0;
        };
        let mut context = DeadLetterContext {
            def,
            publisher,
            shard: context.shard.reborrow(),
            budget: context.budget,
        };
        self.dead_letters
            .send(&mut self.queue, &mut self.effects, bodies, &mut context)
    }

    fn carry_out_effects(
        &mut self,
        def: &QueueDef,
        backend: &mut impl Backend,
        context: &mut QueueContext,
    ) {
        while let Some(record) = self.queue.take_new_key_record() {
            backend.save_key_record(record, &mut self.queue);
        }
        while let Some(&effect) = self.effects.front() {
            if matches!(effect, Effect::Deliver(dispatch) if !backend.may_deliver(dispatch.seq)) {
                return;
            }
            if let Err(MustWait) = self.carry_out(effect, def, backend, context) {
                let promised = self.effects.iter().filter_map(needed_body);
                if matches!(effect, Effect::Deliver(_)) {
                    backend.prefetch(promised.chain(self.queue.upcoming()));
                } else {
                    backend.prefetch(promised);
                }
                return;
            }
            self.effects.pop_front();
        }
    }

    #[inline]
    fn carry_out(
        &self,
        effect: Effect,
        def: &QueueDef,
        backend: &mut impl Backend,
        context: &mut QueueContext,
    ) -> Result<(), MustWait> {
        match effect {
            Effect::Deliver(dispatch) => {
                deliver(def.queue, dispatch, backend, context)?;
                if dispatch.no_ack {
                    backend.remove(dispatch.seq);
                }
            }
            Effect::SendScanned { to, seq } => {
                if let Some(status) = self.queue.status_of(seq) {
                    send_scanned(def.queue, to, seq, status, backend, context)?;
                }
            }
            Effect::MakeDurable(seq) => {
                if let Some(status) = self.queue.status_of(seq) {
                    backend.make_durable(seq, status)?;
                }
            }
            Effect::Remove(seq) => backend.remove(seq),
            Effect::RemoveRange { first, end } => backend.remove_range(first..end),
            Effect::SaveDeliveryState(seq, state) => backend.save_delivery_state(seq, state),
            Effect::Notify(to, event) => backend.notify(to, event, context.outbox),
            Effect::NotifyWhenSynced(to, event) => {
                backend.notify_when_durable(to, event, context.outbox);
            }
            Effect::SyncDepartures(departures) => backend.sync_departures(departures),
            Effect::Delete => backend.request_deletion(self.queue.dead_letter_count(), context),
            Effect::Drained => backend.request_removal(context),
        }
        Ok(())
    }
}

/// A message's index entry for an exchange's holding queue, where the delay stands in for the TTL: the
/// message is released by expiring. A deduplication exchange releases it at once.
pub(super) fn with_delay_as_ttl(def: &QueueDef, meta: Meta, message: &[u8]) -> Meta {
    if def.settings.deduplication().is_some() {
        return meta.with_ttl(Some(Duration::ZERO));
    }
    meta.with_ttl(delay_of(&Message::read(message).decoded_properties()))
}

/// Counts a dead letter in the metrics of the queue that has received it. Call this for each
/// message that a queue accepts.
#[inline(always)]
pub(super) fn record_dead_letter_received(def: &QueueDef, message: &[u8]) {
    if Message::is_dead_letter(message) {
        def.metrics.counters.add(Counter::DeadLettersReceived, 1);
    }
}

fn needed_body(effect: &Effect) -> Option<Seq> {
    match effect {
        Effect::Deliver(dispatch) => Some(dispatch.seq),
        Effect::SendScanned { seq, .. } | Effect::MakeDurable(seq) => Some(*seq),
        _ => None,
    }
}

#[inline(always)]
fn deliver(
    queue: QueueRef,
    dispatch: Dispatch,
    bodies: &impl BodySource,
    context: &mut QueueContext,
) -> Result<(), MustWait> {
    let now = context.now.steady;
    let outbox = &mut *context.outbox;
    // The budget comes first, so that a message which must wait for it is not even loaded. The
    // reservation is kept while the body loads.
    if !outbox.budget.reserve(queue, dispatch.weight_bytes, now) {
        return Err(MustWait);
    }
    bodies
        .read(dispatch.seq, |stored| {
            send_delivery(dispatch, stored, outbox)
        })
        .ok_or(MustWait)?;
    outbox.budget.release(queue.id, dispatch.weight_bytes);
    Ok(())
}

#[cold]
fn send_scanned(
    queue: QueueRef,
    to: ClientAddress,
    seq: Seq,
    status: MessageStatus,
    bodies: &impl BodySource,
    context: &mut QueueContext,
) -> Result<(), MustWait> {
    let weight_bytes = status.meta.weight_bytes();
    let outbox = &mut *context.outbox;
    if !outbox
        .budget
        .reserve(queue, weight_bytes, context.now.steady)
    {
        return Err(MustWait);
    }
    let send = |stored: &[u8]| {
        outbox.deliver(to, |bytes| {
            let delivery = Delivery {
                seq,
                message_bytes: ScannedMessage { status, stored }.write(bytes),
                weight_bytes,
                redelivered: status.delivery_state.is_some(),
            };
            Event::GetOk(delivery, 0)
        });
    };
    bodies.read(seq, send).ok_or(MustWait)?;
    outbox.budget.release(queue.id, weight_bytes);
    Ok(())
}

#[inline(always)]
fn send_delivery(dispatch: Dispatch, stored: &[u8], outbox: &mut Outbox) {
    if dispatch.delivery_count == 0 {
        let event = delivery_event(dispatch, stored.len() as u32);
        outbox.deliver_stored(dispatch.to, event, stored);
        return;
    }
    let mut properties = Vec::new();
    let mut message = Message::read(stored);
    let count = Value::I64(dispatch.delivery_count.into());
    message.set_header(DELIVERY_COUNT, count, &mut properties);
    outbox.deliver(dispatch.to, |bytes| {
        delivery_event(dispatch, message.write(bytes))
    });
}

#[inline(always)]
fn delivery_event(dispatch: Dispatch, message_bytes: u32) -> Event {
    let delivery = Delivery {
        seq: dispatch.seq,
        message_bytes,
        weight_bytes: dispatch.weight_bytes,
        redelivered: dispatch.redelivered,
    };
    match dispatch.remaining {
        Some(remaining) => Event::GetOk(delivery, remaining),
        None => Event::Deliver(delivery),
    }
}
