//! What queues tell connections. Events from one queue arrive in the order in which they happened.
//!
//! Events also travel between nodes, encoded by position. So their variants and fields must keep
//! their order.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::{Error, ErrorKind, Seq};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// A message for a consumer. Its bytes travel beside it, in the batch.
    Deliver(Delivery),
    /// A message for a get or a peek, and how many stay ready.
    GetOk(Delivery, u32),
    /// The reply to a [`QueueRequest`](super::QueueRequest).
    Reply(Reply),
    /// Confirms `count` consecutive publishes. The numbers are the addressee's own, a channel's or
    /// a proxy's, and never `Seq`s.
    Confirmed {
        first: u64,
        count: u32,
        accepted: bool,
    },
    /// Gives a publisher back the flow-control credit that its publishes cost.
    Credit { bytes: u64 },
    /// The consumer's queue has been deleted.
    ConsumerCancelled,
    /// Whether this consumer is now the active one, on a queue with a single active consumer.
    Active(bool),
    /// A policy has changed the queue's consumer timeout.
    ConsumerTimeout(Option<Duration>),
    /// The consumer has messages waiting, and needs credit from its channel's global prefetch.
    PrefetchWanted,
    /// The consumer has no credit any more. What it did not use is the channel's again.
    CreditRevoked,
    /// The queue's node or leader was lost. The client's unacked messages will be delivered again,
    /// however it settles them, and so may those that it has lately settled.
    DeliveriesRequeued,
    /// The nack of this publish, which follows, is only because a queue's node is down.
    TargetUnreachable { confirm_number: u64 },
}

/// Describes a message that is being delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivery {
    pub seq: Seq,
    /// The size of its stored form.
    pub message_bytes: u32,
    /// What it took from the consumer's window.
    pub weight_bytes: u32,
    pub redelivered: bool,
}

/// Each [`QueueRequest`](super::QueueRequest) says which of these it gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Released,
    Counts {
        ready: u32,
        consumers: u32,
    },
    Empty,
    /// How many ready messages a purge or a delete took.
    Removed(u32),
    Refused(Refusal),
    /// The queue has been deleted, and the catalog's current snapshot shows that.
    Gone,
    /// A scan goes on from `next`. The queue's next new message gets the number `end`.
    Scanned {
        next: Seq,
        end: Seq,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    InExclusiveUse,
    InUse,
    NotEmpty,
    /// The node that the queue lives on is down.
    Unreachable,
    /// The request was withdrawn while its quorum queue had no leader. It will never be carried
    /// out.
    NoMajority,
    /// The queue's leader was lost while it had the request, so the outcome is unknown.
    Interrupted,
    /// The queue keeps order per key, and the request was for automatic acks.
    NeedsAcks,
}

impl Reply {
    /// The reply, or the error that it amounts to for the queue that it came from.
    pub(crate) fn into_result(self, queue: &str, vhost: &str) -> Result<Self, Error> {
        match self {
            Self::Refused(refusal) => Err(refusal.to_error(queue, vhost)),
            Self::Gone => Err(Error::new(
                ErrorKind::NotFound,
                format!("no queue '{queue}' in vhost '{vhost}'"),
            )),
            _ => Ok(self),
        }
    }
}

impl Refusal {
    fn to_error(self, queue: &str, vhost: &str) -> Error {
        let (kind, problem) = match self {
            Self::InExclusiveUse => (ErrorKind::AccessRefused, "in exclusive use"),
            Self::InUse => (ErrorKind::PreconditionFailed, "in use"),
            Self::NotEmpty => (ErrorKind::PreconditionFailed, "not empty"),
            Self::Unreachable => (ErrorKind::NotFound, "is on a node that is down"),
            Self::NoMajority => (
                ErrorKind::Unavailable,
                "cannot reach a majority of its replicas, so the request was not carried out",
            ),
            Self::NeedsAcks => (
                ErrorKind::PreconditionFailed,
                "keeps order per key, so it refuses automatic acks: only an ack tells it that the next message of a key may follow",
            ),
            Self::Interrupted => (
                ErrorKind::PreconditionFailed,
                "lost its leader during the request, which may or may not take effect",
            ),
        };
        Error::new(
            kind,
            format!("queue '{queue}' in vhost '{vhost}' {problem}"),
        )
    }
}
