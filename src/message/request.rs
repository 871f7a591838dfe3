//! What connections ask of queues. It is plain data, the same whichever shard the queue is on.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::{Event, Meta, Reply};
use crate::base::{ConsumerAddress, QueueId, Seq};

/// The most bytes of deliveries that a consumer may have on their way to its socket.
pub(crate) const WINDOW_BYTES: u32 = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// A message for some of one log's queues. Its bytes and targets travel beside it, in the batch.
    Publish(Publish),
    Queue(QueueId, QueueRequest),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish {
    pub meta: Meta,
    pub(crate) message_bytes: u32,
    pub(crate) target_count: u32,
    /// The number to confirm it by, if the publisher wants to know.
    pub publish_seq: Option<NonZeroU64>,
}

impl Publish {
    /// What it takes from the publisher's credit. Each further queue costs a little, which bounds the work of a batch.
    pub fn cost_bytes(&self) -> u64 {
        u64::from(self.meta.weight_bytes())
            + u64::from(self.target_count - 1) * Self::TARGET_COST_BYTES
    }

    pub(super) const TARGET_COST_BYTES: u64 = 64;
}

/// Something that a [`Client`] asks of one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueRequest {
    /// Counts as a use of the queue. The reply is `Counts`.
    Describe,
    /// The reply is `Done` or `Refused`.
    Consume(ConsumerOptions),
    /// Stops deliveries, and leaves what the client holds with it. `Done` follows the last delivery.
    Cancel,
    /// Cancels, and takes back all that the client holds. The reply is `Released`.
    Release(Settlement),
    /// Releases every client of the channel, whose node can no longer be reached.
    Leave,
    /// Answered by `Event::Got`, or the reply `Empty`.
    Get { no_ack: bool },
    /// Shows ready messages in delivery order, as `Event::Got`, and changes nothing. `Done` follows the last.
    Peek { offset: u64, count: u32 },
    /// Settles `count` messages with consecutive sequence numbers.
    Settle {
        first: Seq,
        count: u32,
        settlement: Settlement,
    },
    /// The reply is `Removed`.
    Purge,
    /// The reply is `Removed` or `Refused`.
    Delete { if_unused: bool, if_empty: bool },
    /// `Done` follows the sync of everything earlier.
    Sync,
    /// These bytes of deliveries have left for the consumer, so as many more may follow.
    WindowUpdate { bytes: u32 },
    /// Lends some of the channel's prefetch.
    GrantCredit { count: u32 },
    /// Takes the loan back: the consumer gets nothing until the next one. Answered by `Event::Repaid`.
    RevokeCredit,
    /// The channel no longer has a prefetch of its own.
    RemoveLimit,
    /// Replaces [`Subscription::window_bytes`]. What is on its way still counts against the window.
    ResizeWindow { bytes: u32 },
}

impl QueueRequest {
    /// What the client is told if the queue no longer exists.
    pub fn reply_if_gone(self) -> Option<Event> {
        match self {
            Self::Describe
            | Self::Consume(_)
            | Self::Get { .. }
            | Self::Peek { .. }
            | Self::Purge => Some(Event::Reply(Reply::Gone)),
            Self::Cancel | Self::Sync => Some(Event::Reply(Reply::Done)),
            Self::Delete { .. } => Some(Event::Reply(Reply::Removed(0))),
            Self::Release(_) => Some(Event::Reply(Reply::Released)),
            Self::RevokeCredit => Some(Event::CreditRevoked),
            Self::Settle { .. }
            | Self::WindowUpdate { .. }
            | Self::ResizeWindow { .. }
            | Self::GrantCredit { .. }
            | Self::RemoveLimit
            | Self::Leave => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsumerOptions {
    pub(crate) no_ack: bool,
    pub(crate) exclusive: bool,
    pub(crate) priority: i32,
    /// How many messages it may hold, or 0 for any number.
    pub(crate) prefetch_count: u16,
    /// Whether it also needs a loan of its channel's prefetch.
    pub(crate) uses_global_prefetch: bool,
    /// How many bytes of deliveries may be on their way to its socket. One message may overdraw that.
    pub(crate) window_bytes: u32,
}

impl Default for ConsumerOptions {
    fn default() -> Self {
        Self {
            no_ack: false,
            exclusive: false,
            priority: 0,
            prefetch_count: 0,
            uses_global_prefetch: false,
            window_bytes: WINDOW_BYTES,
        }
    }
}

/// How a delivery ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Settlement {
    Acked,
    /// Rejected or nacked without requeue.
    Rejected,
    /// Requeued by `basic.nack` or `basic.recover`.
    Requeued,
    /// Requeued by `basic.reject`, a lost channel or a consumer timeout.
    RequeuedAsFailed,
    /// Put back as if it had never left.
    Released,
    /// Put back before the client got it. That is not counted as a return. It is still flagged as
    /// redelivered, since later messages may have gone to other consumers meanwhile.
    Unsent,
}

/// Requests for the queues of one log, in the order they were made.
#[derive(Debug, Default)]
pub struct Requests {
    pub(super) items: Vec<(ConsumerAddress, Request)>,
    pub(super) targets: Vec<QueueId>,
    pub(super) bytes: Vec<u8>,
}

/// The part of a publish that lies beside it in the batch. It is empty for other requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct PublishPayload<'a> {
    pub targets: &'a [QueueId],
    pub message: &'a [u8],
}

impl Requests {
    pub fn iter(&self) -> impl Iterator<Item = (ConsumerAddress, Request, PublishPayload<'_>)> {
        let mut rest = PublishPayload {
            targets: &self.targets,
            message: &self.bytes,
        };
        self.items.iter().map(move |&(from, request)| {
            let mut payload = PublishPayload::default();
            if let Request::Publish(publish) = request {
                (payload.targets, rest.targets) =
                    rest.targets.split_at(publish.target_count as usize);
                (payload.message, rest.message) =
                    rest.message.split_at(publish.message_bytes as usize);
            }
            (from, request, payload)
        })
    }
}
