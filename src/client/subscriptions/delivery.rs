//! Passes messages from queues on to the sink: deliveries to consumers, and the answers to gets.

use std::iter;

use super::timeouts::{ack_deadline, ticks_since_opening};
use super::{ConsumerEntry, Subscriptions, Unacked};
use crate::base::Counter;
use crate::catalog::QueueDef;
use crate::client::{ClientContext, OutgoingDelivery, Sink};
use crate::message::{Delivery, Payload, QueueRequest};

impl Subscriptions {
    /// Takes messages for a consumer. Those for one that has been released go back to their queue.
    #[inline]
    pub(crate) fn handle_deliveries<'m>(
        &mut self,
        consumer_serial: u32,
        deliveries: impl Iterator<Item = (Delivery, Payload<'m>)>,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) {
        if context.has_lease && self.withheld.is_empty() {
            let unacked_count = self.send_deliveries(consumer_serial, deliveries, context, sink);
            self.charge_prefetch(consumer_serial, unacked_count);
            return;
        }
        for (delivery, payload) in deliveries {
            if self.must_withhold(consumer_serial, delivery, context) {
                self.withhold(consumer_serial, delivery, 0, payload, context);
            } else {
                let alone = iter::once((delivery, payload));
                let unacked_count = self.send_deliveries(consumer_serial, alone, context, sink);
                self.charge_prefetch(consumer_serial, unacked_count);
            }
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

    /// Returns how many of the messages the client must settle.
    #[inline(never)]
    pub(super) fn send_deliveries<'m>(
        &mut self,
        consumer_serial: u32,
        deliveries: impl Iterator<Item = (Delivery, Payload<'m>)>,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> u32 {
        let Some(ConsumerEntry {
            consumer: Some(consumer),
            queue,
            queue_name,
            ..
        }) = self.entries.get_mut(&consumer_serial)
        else {
            context.handle_stray_deliveries(self.channel, consumer_serial, deliveries);
            return 0;
        };
        let no_ack_queue = consumer.options.no_ack.then_some(*queue);
        let delivered_at = ticks_since_opening(context);
        let was_listed = consumer.needs_window_update();
        let mut count = 0;
        for (delivery, payload) in deliveries {
            self.last_delivery_tag = self.last_delivery_tag.next();
            let outgoing = OutgoingDelivery {
                channel: self.channel,
                tag: self.last_delivery_tag.0,
                redelivered: delivery.redelivered,
                no_ack_queue,
                payload,
            };
            sink.deliver(&consumer.tag, outgoing);
            if context.is_observed {
                context.observe_delivery(
                    self.channel,
                    payload.bytes,
                    queue_name,
                    delivery.redelivered,
                );
            }
            if no_ack_queue.is_none() {
                let unacked = Unacked {
                    seq: delivery.seq,
                    consumer_serial,
                    delivered_at,
                };
                self.unacked.insert(self.last_delivery_tag, unacked);
            }
            consumer.spent_bytes += delivery.weight_bytes;
            self.counters
                .add(Counter::Redelivered, delivery.redelivered.into());
            count += 1;
        }
        if consumer.needs_window_update() && !was_listed {
            self.awaiting_window_update.push(consumer_serial);
        }

        if no_ack_queue.is_some() {
            self.counters.add(Counter::DeliveredNoAck, count.into());
            return 0;
        }
        self.counters.add(Counter::Delivered, count.into());
        self.await_acks(consumer_serial, count, context);
        count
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
        if context.is_observed {
            let queue = &self.entries[&consumer_serial].queue_name;
            context.observe_delivery(self.channel, payload.bytes, queue, delivery.redelivered);
        }

        self.counters
            .add(Counter::Redelivered, delivery.redelivered.into());
        if no_ack {
            self.counters.add(Counter::GotNoAck, 1);
        } else {
            self.counters.add(Counter::Got, 1);
            let unacked = Unacked {
                seq: delivery.seq,
                consumer_serial,
                delivered_at: ticks_since_opening(context),
            };
            self.unacked.insert(self.last_delivery_tag, unacked);
            self.await_acks(consumer_serial, 1, context);
        }
        self.end_get(consumer_serial);
    }

    fn end_get(&mut self, consumer_serial: u32) {
        if let Some(entry) = self.entries.get_mut(&consumer_serial) {
            entry.awaits_get = false;
        }
        self.remove_if_idle(consumer_serial);
    }

    /// Counts an entry's latest deliveries as unacknowledged, and starts their timeout.
    #[inline]
    fn await_acks(&mut self, consumer_serial: u32, count: u32, context: &ClientContext) {
        let Some(entry) = self.entries.get_mut(&consumer_serial) else {
            return;
        };
        // Only an entry's oldest delivery can be the first to time out.
        if entry.unacked_count == 0 {
            let deadline = ack_deadline(context.now, entry.timeout);
            self.check_at = Some(deadline.or_sooner(self.check_at));
        }
        entry.unacked_count += u64::from(count);
    }
}
