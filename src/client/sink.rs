//! How the client core hands messages to a protocol.

use crate::base::{ChannelId, QueueRef};
use crate::message::{Message, Payload};

/// A connection's output, as the client core sees it. Each protocol implements it by encoding.
///
/// The core takes a sink as a generic parameter, so a delivery costs no dynamic call. A sink cannot
/// refuse anything: consumers' windows bound the deliveries, and the protocol bounds the rest by
/// not reading from a client whose output has backed up.
pub(crate) trait Sink {
    /// Sends a message to a consumer.
    fn deliver(&mut self, consumer_tag: &[u8], delivery: OutgoingDelivery);

    /// Answers a get with a message. `remaining_count` messages are still ready in its queue.
    fn answer_get(&mut self, delivery: OutgoingDelivery, remaining_count: u32);

    /// Gives a message that reached no queue back to a publisher who asked for that.
    fn return_unroutable(&mut self, channel: ChannelId, message: &Message);

    /// Whether the client understands [`notify_cancel`](Self::notify_cancel).
    fn can_notify_cancel(&self) -> bool;

    /// Tells the client that the broker has cancelled one of its consumers.
    fn notify_cancel(&mut self, channel: ChannelId, consumer_tag: &[u8]);

    /// A consumer has ended, and up to `unsent_bytes` of its deliveries may still be in the output.
    /// Its window no longer bounds them, so the sink must count them against its own limit.
    fn handle_consumer_ended(&mut self, unsent_bytes: usize);
}

/// A message on its way from a queue to the client.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OutgoingDelivery<'a> {
    pub(crate) channel: ChannelId,
    /// The number by which the client settles it. A channel's first delivery has the tag 1.
    pub(crate) tag: u64,
    pub(crate) redelivered: bool,
    /// The queue that it came from, if that expects no ack and so has no copy left. A protocol that
    /// discards such a message unsent must [`requeue`](super::undelivered::requeue) it.
    pub(crate) no_ack_queue: Option<QueueRef>,
    pub(crate) payload: Payload<'a>,
}
