//! Passes messages from queues on to the sink: deliveries to consumers, and the answers to gets.

use super::timeouts::{ack_deadline, ticks_since_opening};
use super::{ConsumerEntry, Subscriptions, Unacked};
use crate::base::{Counter, Seq};
use crate::catalog::QueueDef;
use crate::client::{ClientContext, OutgoingDelivery, Sink};
use crate::message::{Delivery, Event, Payload, QueueRequest};

/// Whether the client must still settle a message that has been handled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AckState {
    NotNeeded,
    Awaited,
}

impl Subscriptions {
    /// Takes a message for a consumer. One for a consumer that has been released goes back to its
    /// queue.
    #[inline]
    pub(in crate::client) fn handle_delivery(
        &mut self,
        consumer_serial: u32,
        delivery: Delivery,
        payload: Payload,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) {
        // `|` and not `||`, so that this is a single branch.
        let may_have_to_wait = !context.has_lease | !self.withheld.is_empty();
        if may_have_to_wait && self.must_withhold(consumer_serial, delivery, context) {
            return self.withhold(consumer_serial, delivery, 0, payload, context);
        }
        if self.send_delivery(consumer_serial, delivery, payload, context, sink)
            == AckState::Awaited
        {
            self.charge_prefetch(consumer_serial);
        }
    }

    /// Asks a queue for one message, and returns the serial of its getter.
    pub(in crate::client) fn start_get(
        &mut self,
        queue: &QueueDef,
        no_ack: bool,
        context: &mut ClientContext,
    ) -> u32 {
        let consumer_serial = match self.getters.get(&queue.queue.id) {
            Some(&consumer_serial) => consumer_serial,
            None => {
                let consumer_serial = self.add_entry(queue, None, None, context);
                self.getters.insert(queue.queue.id, consumer_serial);
                consumer_serial
            }
        };
        if let Some(entry) = self.entries.get_mut(&consumer_serial) {
            entry.no_ack = no_ack;
            entry.awaits_get = true;
        }
        context.send_request(
            self.channel,
            consumer_serial,
            queue.queue,
            QueueRequest::Get { no_ack },
        );
        consumer_serial
    }

    /// Takes the message that answers a get. It goes to the sink unless it is
    /// [withheld](Self::is_withholding).
    pub(in crate::client) fn handle_get_ok(
        &mut self,
        consumer_serial: u32,
        delivery: Delivery,
        remaining_count: u32,
        payload: Payload,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) {
        if !context.has_lease && self.must_withhold(consumer_serial, delivery, context) {
            self.withhold(consumer_serial, delivery, remaining_count, payload, context);
        } else {
            self.send_get_ok(
                consumer_serial,
                delivery,
                remaining_count,
                payload,
                context,
                sink,
            );
        }
    }

    pub(in crate::client) fn handle_get_empty(&mut self, consumer_serial: u32) {
        self.counters.add(Counter::GetEmpty, 1);
        self.end_get(consumer_serial);
    }

    #[inline(always)]
    pub(super) fn send_delivery(
        &mut self,
        consumer_serial: u32,
        delivery: Delivery,
        payload: Payload,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> AckState {
        let Some(ConsumerEntry {
            consumer: Some(consumer),
            queue,
            ..
        }) = self.entries.get_mut(&consumer_serial)
        else {
            context.handle_stray_event(
                self.channel,
                consumer_serial,
                Event::Deliver(delivery),
                payload.bytes,
            );
            return AckState::NotNeeded;
        };
        self.last_delivery_tag = self.last_delivery_tag.next();
        let outgoing = OutgoingDelivery {
            channel: self.channel,
            tag: self.last_delivery_tag.0,
            redelivered: delivery.redelivered,
            no_ack_queue: consumer.options.no_ack.then_some(*queue),
            payload,
        };
        sink.deliver(&consumer.tag, outgoing);

        let was_listed = consumer.needs_window_update();
        consumer.spent_bytes += delivery.weight_bytes;
        if consumer.needs_window_update() && !was_listed {
            self.awaiting_window_update.push(consumer_serial);
        }

        self.counters
            .add(Counter::Redelivered, delivery.redelivered.into());
        if consumer.options.no_ack {
            self.counters.add(Counter::DeliveredNoAck, 1);
            AckState::NotNeeded
        } else {
            self.counters.add(Counter::Delivered, 1);
            self.await_ack(consumer_serial, delivery.seq, context);
            AckState::Awaited
        }
    }

    pub(super) fn send_get_ok(
        &mut self,
        consumer_serial: u32,
        delivery: Delivery,
        remaining_count: u32,
        payload: Payload,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) {
        let ConsumerEntry { queue, no_ack, .. } = self.entries[&consumer_serial];
        self.last_delivery_tag = self.last_delivery_tag.next();
        let outgoing = OutgoingDelivery {
            channel: self.channel,
            tag: self.last_delivery_tag.0,
            redelivered: delivery.redelivered,
            no_ack_queue: no_ack.then_some(queue),
            payload,
        };
        sink.answer_get(outgoing, remaining_count);

        self.counters
            .add(Counter::Redelivered, delivery.redelivered.into());
        if no_ack {
            self.counters.add(Counter::GotNoAck, 1);
        } else {
            self.counters.add(Counter::Got, 1);
            self.await_ack(consumer_serial, delivery.seq, context);
        }
        self.end_get(consumer_serial);
    }

    fn end_get(&mut self, consumer_serial: u32) {
        if let Some(entry) = self.entries.get_mut(&consumer_serial) {
            entry.awaits_get = false;
        }
        self.remove_if_idle(consumer_serial);
    }

    /// Records the latest delivery, which is the message `seq` of its queue, as unacknowledged.
    #[inline]
    fn await_ack(&mut self, consumer_serial: u32, seq: Seq, context: &ClientContext) {
        let Some(entry) = self.entries.get_mut(&consumer_serial) else {
            return;
        };
        let unacked = Unacked {
            seq,
            consumer_serial,
            delivered_at: ticks_since_opening(context),
        };
        self.unacked.insert(self.last_delivery_tag, unacked);
        entry.unacked_count += 1;
        // Only an entry's oldest delivery can be the first to time out.
        if entry.unacked_count == 1 {
            let deadline = ack_deadline(context.now, entry.timeout);
            self.check_at = Some(deadline.or_sooner(self.check_at));
        }
    }
}
