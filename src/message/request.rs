//! What connections ask of queues. It is plain data, the same whichever shard the queue is on.
//!
//! Requests also travel between nodes, encoded by position. So their variants and fields must keep
//! their order.

use serde::{Deserialize, Serialize};

use super::{Event, Reply};
use crate::base::Seq;

/// The most bytes of deliveries that a consumer may have on their way to its socket.
pub(crate) const WINDOW_BYTES: u32 = 512 << 10;

/// A request to one queue. It comes from a *client*: the [`ClientAddress`](crate::base::ClientAddress) of a consumer, or of a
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
    /// An operator's get, which a pause does not stop. It takes the ready message with this number,
    /// or without one the next.
    Take(Option<Seq>),
    /// Copies messages in any state, in the order of their numbers, and changes nothing. Each comes
    /// as an [`Event::GetOk`] whose bytes are a [`ScannedMessage`](super::ScannedMessage). `Scanned`
    /// follows the last. There may be fewer than `count`, even if more are left.
    Scan { from: Seq, count: u32 },
    /// Shows a message of each of the keys that hold back the most, as an [`Event::GetOk`] with their
    /// number, and changes nothing. `Done` follows the last.
    ShowKeyBacklogs,
}

impl QueueRequest {
    /// Whether it concerns only messages that were delivered, and so need not see earlier publishes.
    #[inline]
    pub(crate) fn is_about_deliveries(self) -> bool {
        matches!(
            self,
            Self::Settle { .. } | Self::WindowUpdate { .. } | Self::ResizeWindow { .. }
        )
    }

    /// What the client is told if the queue no longer exists.
    pub fn reply_if_gone(self) -> Option<Event> {
        match self {
            Self::Describe
            | Self::Consume(_)
            | Self::Get { .. }
            | Self::Peek { .. }
            | Self::Take(_)
            | Self::Scan { .. }
            | Self::ShowKeyBacklogs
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
