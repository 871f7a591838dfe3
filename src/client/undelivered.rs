//! Puts no-ack messages back in their queues when it is certain that no client has had them.
//!
//! A queue forgets a no-ack message as it sends it, which is what makes no-ack cheap. So the only
//! copy is the one that was on its way, and that is published to the queue again, at its tail.

use foldhash::HashMap;

use crate::base::{Address, ClientAddress, QueueRef};
use crate::message::{Event, Message, Outbox, Reply};

/// The no-ack consumers and gets of one shard that have been released, and whose queues have not
/// yet answered. It outlives their channels and connections.
#[derive(Debug, Default)]
pub(crate) struct Undelivered {
    queues: HashMap<ClientAddress, QueueRef>,
}

impl Undelivered {
    /// Call it when a no-ack consumer or getter sends `QueueRequest::Release`.
    pub(crate) fn expect(&mut self, consumer: ClientAddress, queue: QueueRef) {
        self.queues.insert(consumer, queue);
    }

    /// Takes each `Reply::Released`, and each event whose addressee is gone.
    pub(crate) fn handle_event(
        &mut self,
        to: ClientAddress,
        event: Event,
        message: &[u8],
        outbox: &mut Outbox,
    ) {
        match event {
            Event::Deliver(_) | Event::GetOk(..) => {
                if let Some(&queue) = self.queues.get(&to) {
                    requeue(queue, &Message::read(message), outbox);
                }
            }
            // The reply follows the last message that was on its way.
            Event::Reply(Reply::Released) => {
                self.queues.remove(&to);
            }
            _ => {}
        }
    }
}

/// Publishes a no-ack message to its queue again.
pub(crate) fn requeue(queue: QueueRef, message: &Message, outbox: &mut Outbox) {
    // This cannot fail: the same properties were checked when the message was published.
    if let Ok(meta) = message.meta(&message.decoded_properties()) {
        let message = Message {
            is_moved: true,
            ..*message
        };
        outbox.publish(Address::Nobody.into(), &message, meta, &[queue], 0);
    }
}
