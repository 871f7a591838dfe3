//! What a channel may touch while it handles a frame or an event, and the frames that the client
//! core's output becomes.

use super::codec::{DeliverFields, Method, ReplyCode};
use super::handshake::Negotiated;
use super::output::{Output, Recipient};
use crate::base::ChannelId;
use crate::client::{ClientContext, ClientSession, OutgoingDelivery, ShardContext, Sink};
use crate::message::Message;

/// The two halves are separate fields so that both can be lent to the client core at once.
pub(super) struct ChannelContext<'a> {
    pub(super) client: ClientContext<'a>,
    pub(super) writer: FrameWriter<'a>,
}

/// Appends frames to a connection's output, within what the handshake agreed.
pub(super) struct FrameWriter<'a> {
    pub(super) output: &'a mut Output,
    pub(super) negotiated: Negotiated,
}

impl<'a> ChannelContext<'a> {
    #[inline]
    pub(super) fn new(
        session: &'a mut ClientSession,
        negotiated: Negotiated,
        output: &'a mut Output,
        shard: &'a mut ShardContext,
    ) -> Self {
        Self {
            client: ClientContext::new(session, shard),
            writer: FrameWriter { output, negotiated },
        }
    }

    /// Whether the client has the credit, and the output the room, for another frame's results.
    #[inline(always)]
    pub(super) fn can_take_frame(&self) -> bool {
        self.client.session.has_credit() && !self.writer.output.is_backed_up()
    }
}

impl FrameWriter<'_> {
    #[inline]
    pub(super) fn method(&mut self, channel: u16, method: Method) {
        self.output.method(channel, method);
    }

    #[inline(always)]
    fn recipient(&self, delivery: &OutgoingDelivery) -> Recipient {
        Recipient {
            channel: delivery.channel.number,
            frame_max: self.negotiated.frame_max,
            no_ack_queue: delivery.no_ack_queue,
        }
    }
}

impl Sink for FrameWriter<'_> {
    #[inline(always)]
    fn deliver(&mut self, consumer_tag: &[u8], delivery: OutgoingDelivery) {
        let message = Message::read(delivery.payload.bytes);
        let fields = DeliverFields {
            consumer_tag,
            delivery_tag: delivery.tag,
            redelivered: delivery.redelivered,
        };
        let recipient = self.recipient(&delivery);
        self.output
            .deliver(recipient, fields, &message, delivery.payload);
    }

    fn answer_get(&mut self, delivery: OutgoingDelivery, remaining_count: u32) {
        let message = Message::read(delivery.payload.bytes);
        let method = Method::BasicGetOk {
            delivery_tag: delivery.tag,
            redelivered: delivery.redelivered,
            exchange: message.exchange,
            routing_key: message.routing_key,
            message_count: remaining_count,
        };
        let recipient = self.recipient(&delivery);
        self.output
            .get_ok(recipient, method, &message, delivery.payload);
    }

    fn return_unroutable(&mut self, channel: ChannelId, message: &Message) {
        let method = Method::BasicReturn {
            reply_code: ReplyCode::NoRoute.number(),
            reply_text: ReplyCode::NoRoute.name(),
            exchange: message.exchange,
            routing_key: message.routing_key,
        };
        self.output
            .message(channel.number, method, message, self.negotiated.frame_max);
    }

    fn can_notify_cancel(&self) -> bool {
        self.negotiated.consumer_cancel_notify
    }

    fn notify_cancel(&mut self, channel: ChannelId, consumer_tag: &[u8]) {
        let method = Method::BasicCancel {
            consumer_tag,
            nowait: true,
        };
        self.method(channel.number, method);
    }

    fn handle_consumer_ended(&mut self, unsent_bytes: usize) {
        self.output.count_as_replies(unsent_bytes);
    }
}
