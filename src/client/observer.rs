//! Shows a client's publishes and deliveries to the firehose and to follows. Nothing here runs
//! unless the context is observed.

use super::ClientContext;
use crate::audit::{Output, Sighting, SightingKind};
use crate::base::{ChannelId, Name, Now, QueueRef};
use crate::message::Message;

/// Copies take the connection's credit, which slows a publisher down. Nothing slows a consumer, so
/// its deliveries are not copied while this much is on its way.
const MAX_IN_FLIGHT_BYTES: u64 = 16 << 20;

impl ClientContext<'_> {
    #[cold]
    pub(super) fn observe_publish(
        &mut self,
        channel: ChannelId,
        message: Message,
        queues: &[QueueRef],
    ) {
        self.observe(channel, message, SightingKind::Published { queues }, true);
    }

    #[cold]
    pub(super) fn observe_delivery(
        &mut self,
        channel: ChannelId,
        stored: &[u8],
        queue: &Name,
        redelivered: bool,
    ) {
        let has_room = !self.has_alarm && self.session.in_flight_bytes < MAX_IN_FLIGHT_BYTES;
        let kind = SightingKind::Delivered { queue, redelivered };
        self.observe(channel, Message::read(stored), kind, has_room);
    }

    fn observe(
        &mut self,
        channel: ChannelId,
        message: Message,
        kind: SightingKind,
        may_copy: bool,
    ) {
        let Ok(vhost) = self.vhost() else {
            return;
        };
        let sighting = Sighting {
            kind,
            vhost,
            message,
            client: self.session.actor(),
            channel_number: channel.number,
        };
        let now = Now {
            steady: self.now,
            wall: self.wall_time,
        };
        let audit = &self.server.audit;
        audit.follows.offer(&sighting, self.queue_names, now);
        if may_copy {
            let mut output = Output {
                catalog: self.catalog,
                outbox: self.outbox,
                now: now.wall,
            };
            let from = self.session.id.into();
            self.session.in_flight_bytes +=
                audit.trace(&sighting, from, self.queue_names, &mut output);
        }
    }
}
