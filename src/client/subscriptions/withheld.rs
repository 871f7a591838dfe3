//! Holds back the messages that reach a channel while its node has no lease.
//!
//! The client's right to read may have been revoked on another node before such a message was
//! published. So the message waits here until the lease is back and the client's permissions have
//! been checked again. It stays charged to its consumer's window and prefetch, which bound this
//! memory.

use std::mem;

use super::{ConsumerEntry, Subscriptions};
use crate::client::undelivered::requeue;
use crate::client::{ClientContext, Sink};
use crate::message::{Delivery, Message, Payload, QueueRequest, Settlement, SharedMessage};

#[derive(Debug)]
pub(super) struct Withheld {
    delivery: Delivery,
    /// For the answer to a get, how many messages stayed in the queue.
    remaining_count: u32,
    message: OwnedMessage,
}

#[derive(Debug)]
enum OwnedMessage {
    Copied(Vec<u8>),
    Shared(SharedMessage),
}

impl Withheld {
    fn payload(&self) -> Payload<'_> {
        match &self.message {
            OwnedMessage::Copied(bytes) => Payload::from(&bytes[..]),
            OwnedMessage::Shared(shared) => Payload {
                bytes: shared.bytes(),
                shared: Some(shared),
            },
        }
    }
}

impl Subscriptions {
    /// Whether a message must wait: because it is not safe to send, or behind one that waits.
    #[cold]
    pub(super) fn must_withhold(
        &self,
        serial: u32,
        delivery: Delivery,
        context: &mut ClientContext,
    ) -> bool {
        let Some(entry) = self.entries.get(&serial) else {
            return false;
        };
        if !entry.expects_messages() {
            return false;
        }
        let is_safe = context.has_lease || predates_lease_loss(entry, delivery, context);
        !is_safe || self.is_withholding(serial)
    }

    #[cold]
    pub(super) fn withhold(
        &mut self,
        serial: u32,
        delivery: Delivery,
        remaining_count: u32,
        payload: Payload,
        context: &mut ClientContext,
    ) {
        // The global prefetch must not be granted again while the message waits.
        if self.entries[&serial].counts_against_prefetch() {
            self.charge_prefetch(serial, 1);
        }
        let message = match payload.shared {
            Some(shared) => OwnedMessage::Shared(shared.clone()),
            None => OwnedMessage::Copied(payload.bytes.to_vec()),
        };
        self.withheld.entry(serial).or_default().push(Withheld {
            delivery,
            remaining_count,
            message,
        });
        context.start_lease_wait();
    }

    pub(in crate::client) fn is_withholding(&self, serial: u32) -> bool {
        self.withheld.contains_key(&serial)
    }

    /// Sends what was withheld from consumers, if the lease is back.
    pub(super) fn send_withheld(&mut self, context: &mut ClientContext, sink: &mut impl Sink) {
        if self.withheld.is_empty() || !context.has_lease {
            return;
        }
        for (serial, messages) in mem::take(&mut self.withheld) {
            // A get is a call, so the channel must end it: see `send_withheld_get`.
            if self.entries[&serial].is_getter {
                self.withheld.insert(serial, messages);
                continue;
            }
            let deliveries = messages
                .iter()
                .map(|withheld| (withheld.delivery, withheld.payload()));
            self.send_deliveries(serial, deliveries, context, sink);
        }
    }

    /// Sends the withheld answer to a get. The lease must be back.
    pub(in crate::client) fn send_withheld_get(
        &mut self,
        serial: u32,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) {
        debug_assert!(context.has_lease);
        for withheld in self.withheld.remove(&serial).unwrap_or_default() {
            let payload = withheld.payload();
            self.send_get_ok(
                serial,
                withheld.delivery,
                withheld.remaining_count,
                payload,
                context,
                sink,
            );
        }
    }

    /// Gives what was withheld from an entry back to its queue, because the entry ends.
    pub(super) fn return_withheld(&mut self, serial: u32, context: &mut ClientContext) {
        for withheld in self.take_withheld(serial) {
            let entry = &self.entries[&serial];
            if entry.no_ack {
                let message = Message::read(withheld.payload().bytes);
                requeue(entry.queue, &message, context.outbox);
            } else {
                let put_back = QueueRequest::Settle {
                    first: withheld.delivery.seq,
                    count: 1,
                    settlement: Settlement::Unsent,
                };
                self.send_request(serial, put_back, context);
            }
        }
    }

    /// Forgets the withheld messages that a failover has put back in their queue.
    pub(super) fn forget_requeued(&mut self, serial: u32, context: &mut ClientContext) {
        // A queue has no copy of a no-ack message.
        if !self.is_withholding(serial) || self.entries[&serial].no_ack {
            return;
        }
        self.take_withheld(serial);
        // The client still waits for the answer to its get.
        if self.entries[&serial].is_getter {
            self.send_request(serial, QueueRequest::Get { no_ack: false }, context);
        }
    }

    fn take_withheld(&mut self, serial: u32) -> Vec<Withheld> {
        let Some(messages) = self.withheld.remove(&serial) else {
            return Vec::new();
        };
        if self.entries[&serial].counts_against_prefetch() {
            self.prefetched_count -= messages.len() as u64;
        }
        messages
    }
}

/// Whether the message was in its queue before the node lost the lease. The permissions that this
/// node knows of were current then, so the message is safe to send.
fn predates_lease_loss(
    entry: &ConsumerEntry,
    delivery: Delivery,
    context: &mut ClientContext,
) -> bool {
    let Ok(vhost) = context.vhost() else {
        return false;
    };
    vhost.queue(&entry.queue_name).is_some_and(|def| {
        def.queue == entry.queue && def.metrics.predates_lease_loss(delivery.seq)
    })
}
