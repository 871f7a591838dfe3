//! Holds back the messages that reach a channel while its node has no lease.
//!
//! The client's right to read may have been revoked on another node before such a message was
//! published. So the message waits here until the lease is back and the client's permissions have
//! been checked again. It stays charged to its consumer's window and prefetch, which bound this memory.

use std::mem;

use super::{ConsumerEntry, Deliveries};
use crate::client::requeue;
use crate::message::{Delivery, Message, Payload, QueueRequest, Settlement, SharedMessage};
use crate::protocols::amqp091::channel_context::ChannelContext;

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

impl Deliveries {
    /// Keeps a message for later, unless it may be sent now. Returns whether it has kept it.
    #[cold]
    pub(super) fn try_withhold(
        &mut self,
        serial: u32,
        delivery: Delivery,
        remaining_count: u32,
        payload: Payload,
        cx: &mut ChannelContext,
    ) -> bool {
        let Some(entry) = self.entries.get(&serial) else {
            return false;
        };
        let is_awaited = entry.consumer.is_some() || entry.awaits_get;
        let is_safe = cx.has_lease || predates_lease_loss(entry, delivery, cx);
        if !is_awaited || (is_safe && !self.is_withholding(serial)) {
            return false;
        }
        // The channel's prefetch must not be lent out again while the message waits.
        if entry.counts_against_prefetch() {
            self.charge_prefetch(serial);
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
        cx.start_lease_wait();
        true
    }

    pub(crate) fn is_withholding(&self, serial: u32) -> bool {
        self.withheld.contains_key(&serial)
    }

    /// Sends what was withheld from consumers, if the lease is back. The client's permissions must
    /// have been reviewed since the lease was read.
    pub(crate) fn send_withheld(&mut self, cx: &mut ChannelContext) {
        if self.withheld.is_empty() || !cx.has_lease {
            return;
        }
        for (serial, messages) in mem::take(&mut self.withheld) {
            let entry = &self.entries[&serial];
            if entry.is_getter {
                self.withheld.insert(serial, messages);
                continue;
            }
            for withheld in messages {
                self.write_delivery(serial, withheld.delivery, withheld.payload(), cx);
            }
        }
    }

    /// The same for the answer to a get.
    pub(crate) fn send_withheld_get(&mut self, serial: u32, cx: &mut ChannelContext) {
        debug_assert!(cx.has_lease);
        for withheld in self.withheld.remove(&serial).unwrap_or_default() {
            let (delivery, payload) = (withheld.delivery, withheld.payload());
            self.write_get_ok(serial, delivery, withheld.remaining_count, payload, cx);
        }
    }

    /// Gives what was withheld from a holder back to its queue, because the holder ends.
    pub(super) fn return_withheld(&mut self, serial: u32, cx: &mut ChannelContext) {
        for withheld in self.take_withheld(serial) {
            let entry = &self.entries[&serial];
            if entry.no_ack {
                let message = Message::read(withheld.payload().bytes);
                requeue(entry.queue, &message, cx.outbox);
            } else {
                let put_back = QueueRequest::Settle {
                    first: withheld.delivery.seq,
                    count: 1,
                    settlement: Settlement::Unsent,
                };
                self.send_request(serial, put_back, cx);
            }
        }
    }

    /// Forgets the withheld messages that a failover has put back in their queue.
    pub(super) fn forget_requeued(&mut self, serial: u32, cx: &mut ChannelContext) {
        // A queue has no copy of a no-ack message.
        if !self.is_withholding(serial) || self.entries[&serial].no_ack {
            return;
        }
        self.take_withheld(serial);
        if self.entries[&serial].is_getter {
            self.send_request(serial, QueueRequest::Get { no_ack: false }, cx);
        }
    }

    fn take_withheld(&mut self, serial: u32) -> Vec<Withheld> {
        let Some(messages) = self.withheld.remove(&serial) else {
            return Vec::new();
        };
        if self.entries[&serial].counts_against_prefetch() {
            self.consumed_count -= messages.len() as u64;
        }
        messages
    }
}

fn predates_lease_loss(entry: &ConsumerEntry, delivery: Delivery, cx: &mut ChannelContext) -> bool {
    let Ok(vhost) = cx.vhost() else {
        return false;
    };
    vhost.queue(&entry.queue_name).is_some_and(|def| {
        def.queue == entry.queue && def.metrics.predates_lease_loss(delivery.seq)
    })
}
