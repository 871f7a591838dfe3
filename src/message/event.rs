//! What queues tell connections. Events from one queue arrive in the order they happened.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{LARGE_MESSAGE_BYTES, SharedMessage};
use crate::base::{Address, ConsumerAddress, Error, ErrorKind, Seq};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// A message for a consumer. Its bytes travel beside it, in the batch.
    Deliver(Delivery),
    /// A message that was asked for, and how many stay ready.
    GetOk(Delivery, u32),
    Reply(Reply),
    /// One log's verdict on `count` publishes with consecutive receipts.
    Confirmed {
        first: u64,
        count: u32,
        accepted: bool,
    },
    /// Gives back what publishes cost.
    Credit {
        bytes: u64,
    },
    /// The consumer's queue has been deleted.
    ConsumerCancelled,
    /// Whether it is this consumer's turn, on a queue with a single active consumer.
    Active(bool),
    /// A policy has changed the queue's consumer timeout.
    ConsumerTimeout(Option<Duration>),
    /// The consumer has messages waiting, and none of its channel's prefetch.
    PrefetchWanted,
    /// All that the consumer was lent has been used, or is hereby given back.
    CreditRevoked,
    /// The queue's node or leader was lost. What the client holds will be delivered again, whatever it makes of it, and
    /// what it has lately settled may be.
    DeliveriesRequeued,
    /// The refusal of this publish, which follows, is only because a queue's node is down.
    TargetUnreachable {
        publish_seq: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivery {
    pub seq: Seq,
    pub message_bytes: u32,
    /// What it took from the consumer's window.
    pub weight_bytes: u32,
    pub redelivered: bool,
}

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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    InExclusiveUse,
    InUse,
    NotEmpty,
    /// The node that the queue lives on is down.
    Unreachable,
    /// The request was withdrawn while its quorum queue had no leader. It will never be carried out.
    NoMajority,
    /// The queue's leader was lost while it had the request, so the outcome is unknown.
    Interrupted,
}

impl Reply {
    /// The reply, or the error that it amounts to for the queue that it came from.
    pub(crate) fn into_result(self, queue: &str, vhost: &str) -> Result<Self, Error> {
        let refusal = |code, state| {
            Err(Error::new(
                code,
                format!("queue '{queue}' in vhost '{vhost}' {state}"),
            ))
        };
        match self {
            Self::Refused(Refusal::InExclusiveUse) => {
                refusal(ErrorKind::AccessRefused, "in exclusive use")
            }
            Self::Refused(Refusal::InUse) => refusal(ErrorKind::PreconditionFailed, "in use"),
            Self::Refused(Refusal::NotEmpty) => refusal(ErrorKind::PreconditionFailed, "not empty"),
            Self::Refused(Refusal::Unreachable) => {
                refusal(ErrorKind::NotFound, "is on a node that is down")
            }
            Self::Refused(Refusal::NoMajority) => refusal(
                ErrorKind::Unavailable,
                "cannot reach a majority of its replicas, so the request was not carried out",
            ),
            Self::Refused(Refusal::Interrupted) => refusal(
                ErrorKind::PreconditionFailed,
                "lost its leader during the request, which may or may not take effect",
            ),
            Self::Gone => Err(Error::new(
                ErrorKind::NotFound,
                format!("no queue '{queue}' in vhost '{vhost}'"),
            )),
            _ => Ok(self),
        }
    }
}

/// Events for the connections of one shard.
#[derive(Debug, Default)]
pub struct Events {
    /// Each with the place of its message: an index into `large` for a large one, and otherwise
    /// its start in `bytes`. The deliveries of a fan-out share one copy.
    pub(super) items: Vec<(ConsumerAddress, Event, usize)>,
    pub(super) bytes: Vec<u8>,
    pub(super) large: Vec<SharedMessage>,
}

/// Consecutive events of a batch that go to the same [`Address`]. A run is never empty.
#[derive(Clone, Copy, Debug)]
pub struct EventRun<'a> {
    batch: &'a Events,
    items: &'a [(ConsumerAddress, Event, usize)],
}

impl<'a> EventRun<'a> {
    #[inline]
    pub(crate) fn owner(self) -> Address {
        let (to, ..) = &self.items[0];
        to.owner
    }

    #[inline]
    pub(crate) fn iter(self) -> impl Iterator<Item = (ConsumerAddress, Event, Payload<'a>)> {
        self.items.iter().map(|item| self.batch.resolve(item))
    }
}

/// The message that travels with an event, in its stored form. It is empty if there is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Payload<'a> {
    pub(crate) bytes: &'a [u8],
    /// The owner of `bytes`, if the message is large.
    pub(crate) shared: Option<&'a SharedMessage>,
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            shared: None,
        }
    }
}

impl Events {
    /// Each event with its addressee and its message's bytes, if it has a message.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (ConsumerAddress, Event, &[u8])> {
        self.with_payloads()
            .map(|(to, event, payload)| (to, event, payload.bytes))
    }

    /// As [`iter`](Self::iter), for a reader that keeps large messages without copying them.
    #[inline]
    pub fn with_payloads(&self) -> impl Iterator<Item = (ConsumerAddress, Event, Payload<'_>)> {
        self.items.iter().map(|item| self.resolve(item))
    }

    /// Splits the batch, in order, wherever the addressee changes.
    #[inline]
    pub fn runs(&self) -> impl Iterator<Item = EventRun<'_>> {
        self.items
            .chunk_by(|(a, ..), (b, ..)| a.owner == b.owner)
            .map(|items| EventRun { batch: self, items })
    }

    #[inline(always)]
    fn resolve(
        &self,
        &(to, event, place): &(ConsumerAddress, Event, usize),
    ) -> (ConsumerAddress, Event, Payload<'_>) {
        let payload = match event {
            Event::Deliver(delivery) | Event::GetOk(delivery, _) => {
                self.payload(place, delivery.message_bytes as usize)
            }
            _ => Payload::default(),
        };
        (to, event, payload)
    }

    #[inline]
    fn payload(&self, place: usize, message_bytes: usize) -> Payload<'_> {
        if message_bytes < LARGE_MESSAGE_BYTES {
            return Payload::from(&self.bytes[place..][..message_bytes]);
        }
        let shared = &self.large[place];
        Payload {
            bytes: shared.bytes(),
            shared: Some(shared),
        }
    }
}
