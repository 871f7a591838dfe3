//! What connections ask of queues. It is plain data, the same whichever shard the queue is on.
//!
//! Requests also travel between nodes, encoded by position. So their variants and fields must keep
//! their order.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::{Event, Meta, Reply};
use crate::base::{ClientAddress, QueueId, Seq};

/// The most bytes of deliveries that a consumer may have on their way to its socket.
pub(crate) const WINDOW_BYTES: u32 = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// A message for some of one log's queues. Its bytes and targets travel beside it, in the
    /// batch.
    Publish(Publish),
    Queue(QueueId, QueueRequest),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish {
    pub meta: Meta,
    /// The size of the message's stored form.
    pub(crate) message_bytes: u32,
    pub(crate) target_count: u32,
    /// The number to confirm it by, if the publisher wants a confirm.
    pub confirm_number: Option<NonZeroU64>,
}

impl Publish {
    /// The cost of each target after the first.
    pub(super) const TARGET_COST_BYTES: u64 = 64;

    /// What it takes from the publisher's credit. Each further queue costs a little, which bounds
    /// the work of a batch.
    pub fn cost_bytes(&self) -> u64 {
        u64::from(self.meta.weight_bytes())
            + u64::from(self.target_count - 1) * Self::TARGET_COST_BYTES
    }
}

/// A request to one queue. It comes from a *client*: the [`ClientAddress`] of a consumer, or of a
/// channel that gets, declares or purges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueRequest {
    /// Counts as a use of the queue. The reply is `Counts`.
    Describe,
    /// The reply is `Done` or `Refused`.
    Consume(ConsumerOptions),
    /// Stops deliveries. The client keeps its unacked messages. `Done` follows the last delivery.
    Cancel,
    /// Cancels, and settles all of the client's unacked messages in this way. The reply is
    /// `Released`.
    Release(Settlement),
    /// Releases every client of a channel whose node can no longer be reached. There is no reply.
    Leave,
    /// Answered by [`Event::GetOk`], or by the reply `Empty`.
    Get { no_ack: bool },
    /// Shows ready messages in delivery order, each as an [`Event::GetOk`], and changes nothing.
    /// `Done` follows the last.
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
    /// Gives the consumer credit for `count` more messages, out of its channel's global prefetch.
    GrantCredit { count: u32 },
    /// Takes back the consumer's credit, so that it gets nothing until the next grant. Answered by
    /// [`Event::CreditRevoked`].
    RevokeCredit,
    /// The channel no longer has a global prefetch, so the consumer needs no credit.
    RemoveLimit,
    /// Replaces [`ConsumerOptions::window_bytes`]. What is on its way still counts against the
    /// window.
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
    /// How many unacked messages it may have, or 0 for any number.
    pub(crate) prefetch_count: u16,
    /// Whether it also needs credit from its channel's global prefetch.
    pub(crate) uses_global_prefetch: bool,
    /// How many bytes of deliveries may be on their way to its socket. One message may overdraw
    /// that.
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
    /// Put back before the client got it. That does not count as a requeue. The message is still
    /// flagged as redelivered, since later ones may have gone to other consumers meanwhile.
    Unsent,
}

/// Requests for the queues of one log, in the order they were made.
#[derive(Debug, Default)]
pub struct Requests {
    pub(super) items: Vec<(ClientAddress, Request)>,
    /// The targets of all publishes, one after the other.
    pub(super) targets: Vec<QueueId>,
    /// The stored forms of all published messages, one after the other.
    pub(super) bytes: Vec<u8>,
}

/// The part of a publish that lies beside it in the batch. It is empty for other requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct PublishPayload<'a> {
    pub targets: &'a [QueueId],
    pub message: &'a [u8],
}

impl Requests {
    pub fn iter(&self) -> impl Iterator<Item = (ClientAddress, Request, PublishPayload<'_>)> {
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
