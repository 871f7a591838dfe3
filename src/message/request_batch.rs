//! A batch of requests for the queues of one log.
//!
//! Consecutive publishes that differ only in their messages travel as one *run*, so that the work
//! of finding a queue, a consumer and a confirm is done once for all of them.

use std::num::NonZeroU64;
use std::ops::Range;

use super::{Message, Meta, QueueRequest};
use crate::base::{ClientAddress, QueueId};

/// Requests for the queues of one log, in the order they were made.
#[derive(Debug, Default)]
pub struct Requests {
    pub(super) items: Vec<(ClientAddress, Item)>,
    /// The targets of all runs, one after the other.
    targets: Vec<QueueId>,
    messages: Vec<PlacedMessage>,
    /// The stored forms of all messages, one after the other.
    bytes: Vec<u8>,
}

#[derive(Debug)]
pub(super) enum Item {
    Publish(RunHeader),
    Queue(QueueId, QueueRequest),
}

#[derive(Debug)]
pub(super) struct RunHeader {
    target_count: u32,
    message_count: u32,
    first_confirm_number: Option<NonZeroU64>,
}

#[derive(Clone, Debug)]
struct PlacedMessage {
    meta: Meta,
    /// In [`Requests::bytes`].
    bytes: Range<usize>,
}

#[derive(Clone, Copy, Debug)]
pub enum Request<'a> {
    Publish(PublishRun<'a>),
    Queue(QueueId, QueueRequest),
}

/// One or more messages from one publisher, each for all of `targets`.
///
/// They are all persistent or all transient. A [large](super::LARGE_MESSAGE_BYTES) message is
/// always alone.
#[derive(Clone, Copy, Debug)]
pub struct PublishRun<'a> {
    pub targets: &'a [QueueId],
    pub messages: Messages<'a>,
    /// The number to confirm the first message by, if the publisher wants confirms. The others have
    /// the numbers that follow.
    pub first_confirm_number: Option<NonZeroU64>,
}

/// Consecutive messages of a batch, in their stored form.
#[derive(Clone, Copy, Debug)]
pub struct Messages<'a> {
    placed: &'a [PlacedMessage],
    batch_bytes: &'a [u8],
}

/// A copy of [`Messages`] that outlives their batch.
#[derive(Debug)]
pub(crate) struct OwnedMessages {
    placed: Vec<PlacedMessage>,
    bytes: Vec<u8>,
}

impl Requests {
    pub fn iter(&self) -> impl Iterator<Item = (ClientAddress, Request<'_>)> {
        let mut targets = &self.targets[..];
        let mut messages = &self.messages[..];
        self.items.iter().map(move |(from, item)| {
            let request = match item {
                Item::Queue(queue, request) => Request::Queue(*queue, *request),
                Item::Publish(header) => Request::Publish(PublishRun {
                    targets: take_first(&mut targets, header.target_count),
                    messages: Messages {
                        placed: take_first(&mut messages, header.message_count),
                        batch_bytes: &self.bytes,
                    },
                    first_confirm_number: header.first_confirm_number,
                }),
            };
            (*from, request)
        })
    }

    /// Adds a run that has no target and no message yet.
    pub(super) fn begin_run(&mut self, from: ClientAddress, first_confirm_number: u64) {
        let header = RunHeader {
            target_count: 0,
            message_count: 0,
            first_confirm_number: NonZeroU64::new(first_confirm_number),
        };
        self.items.push((from, Item::Publish(header)));
    }

    /// The last item must be a run.
    pub(super) fn add_target(&mut self, queue: QueueId) {
        self.last_run().target_count += 1;
        self.targets.push(queue);
    }

    /// The last item must be a run. Returns the size of the message's stored form.
    #[inline(always)]
    pub(super) fn add_message(&mut self, message: &Message, meta: Meta) -> usize {
        self.last_run().message_count += 1;
        let start = self.bytes.len();
        let message_bytes = message.write(&mut self.bytes) as usize;
        let bytes = start..start + message_bytes;
        self.messages.push(PlacedMessage { meta, bytes });
        message_bytes
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.bytes.capacity()
            + self.items.capacity() * size_of::<(ClientAddress, Item)>()
            + self.targets.capacity() * size_of::<QueueId>()
            + self.messages.capacity() * size_of::<PlacedMessage>()
    }

    pub(super) fn clear(&mut self) {
        self.items.clear();
        self.targets.clear();
        self.messages.clear();
        self.bytes.clear();
    }

    #[inline(always)]
    fn last_run(&mut self) -> &mut RunHeader {
        match self.items.last_mut() {
            Some((_, Item::Publish(header))) => header,
            _ => unreachable!("a run has been begun"),
        }
    }
}

impl PublishRun<'_> {
    /// What the run takes from its publisher's credit.
    pub fn cost_bytes(&self) -> u64 {
        self.messages
            .metas()
            .map(|meta| publish_cost_bytes(meta, self.targets.len(), 1))
            .sum()
    }
}

/// What a message to `queue_count` queues in `log_count` logs takes from its publisher's credit.
/// Each log has a copy, and each further queue costs a little, which bounds the work of a batch.
#[inline(always)]
pub(crate) fn publish_cost_bytes(meta: Meta, queue_count: usize, log_count: usize) -> u64 {
    const TARGET_COST_BYTES: u64 = 64;
    u64::from(meta.weight_bytes()) * log_count as u64
        + (queue_count - log_count) as u64 * TARGET_COST_BYTES
}

impl<'a> Messages<'a> {
    #[inline]
    pub(crate) fn count(self) -> usize {
        self.placed.len()
    }

    /// Each message's `Meta` and stored form.
    #[inline]
    pub fn iter(self) -> impl ExactSizeIterator<Item = (Meta, &'a [u8])> + Clone {
        let placed = self.placed.iter();
        placed.map(|placed| (placed.meta, &self.batch_bytes[placed.bytes.clone()]))
    }

    #[inline]
    pub(crate) fn first(self) -> Option<(Meta, &'a [u8])> {
        self.iter().next()
    }

    #[inline]
    pub(crate) fn metas(self) -> impl ExactSizeIterator<Item = Meta> + Clone {
        self.placed.iter().map(|placed| placed.meta)
    }

    /// The messages with these indexes.
    #[inline]
    pub(crate) fn slice(self, indexes: Range<usize>) -> Self {
        Self {
            placed: &self.placed[indexes],
            ..self
        }
    }

    /// Where in their batch the messages lie, one after the other.
    #[inline]
    pub(super) fn range_in_batch(self) -> Range<usize> {
        match (self.placed.first(), self.placed.last()) {
            (Some(first), Some(last)) => first.bytes.start..last.bytes.end,
            _ => 0..0,
        }
    }

    /// The stored forms, one after the other.
    #[inline]
    pub(super) fn bytes(self) -> &'a [u8] {
        &self.batch_bytes[self.range_in_batch()]
    }
}

impl From<Messages<'_>> for OwnedMessages {
    fn from(messages: Messages) -> Self {
        let start = messages.range_in_batch().start;
        let moved = |placed: &PlacedMessage| PlacedMessage {
            meta: placed.meta,
            bytes: placed.bytes.start - start..placed.bytes.end - start,
        };
        Self {
            placed: messages.placed.iter().map(moved).collect(),
            bytes: messages.bytes().to_vec(),
        }
    }
}

impl OwnedMessages {
    pub(crate) fn as_messages(&self) -> Messages<'_> {
        Messages {
            placed: &self.placed,
            batch_bytes: &self.bytes,
        }
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        self.bytes.len()
    }
}

#[inline]
fn take_first<'a, T>(rest: &mut &'a [T], count: u32) -> &'a [T] {
    let first = rest.split_off(..count as usize);
    first.expect("a run's header counts what was added to it")
}
