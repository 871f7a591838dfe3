//! The publishes and settlements that wait for a commit. No queue hears of them before it.

use crate::base::{Error, ErrorKind, QueueRef};
use crate::catalog::IfUnroutable;
use crate::client::subscriptions::SettledDelivery;
use crate::message::{Message, Meta};

/// The most that a transaction holds, unless one message may be larger than half of that.
const MAX_TRANSACTION_BYTES: u64 = 64 << 20;

#[derive(Debug, Default)]
pub(in crate::client) struct Transaction {
    /// One for each message, in the order of publishing.
    entries: Vec<Entry>,
    /// The messages in their stored form, one after another.
    bytes: Vec<u8>,
    /// The queues of each message, one list after another.
    queues: Vec<QueueRef>,
    pub(in crate::client) settlements: Vec<SettledDelivery>,
}

#[derive(Debug)]
struct Entry {
    meta: Meta,
    message_bytes: u32,
    queue_count: u32,
    if_unroutable: IfUnroutable,
}

/// A message of a transaction. It was routed when it was published.
pub(super) struct StagedMessage<'a> {
    pub(super) message: Message<'a>,
    pub(super) meta: Meta,
    pub(super) queues: &'a [QueueRef],
    pub(super) if_unroutable: IfUnroutable,
}

impl Transaction {
    pub(in crate::client) fn message_count(&self) -> usize {
        self.entries.len()
    }

    pub(in crate::client) fn staged_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.entries[..]) + size_of_val(&self.queues[..])
    }

    /// Fails if the message that `meta` describes would make the transaction too large.
    pub(super) fn check_room(&self, meta: Meta, max_message_bytes: u64) -> Result<(), Error> {
        let limit = MAX_TRANSACTION_BYTES.max(2 * max_message_bytes);
        if self.staged_bytes() as u64 + u64::from(meta.weight_bytes()) > limit {
            let text = format!("the transaction is larger than {limit} bytes: commit more often");
            return Err(Error::new(ErrorKind::PreconditionFailed, text));
        }
        Ok(())
    }

    /// Adds a routed message, and returns by how many bytes the transaction grew.
    pub(super) fn stage(
        &mut self,
        message: &Message,
        meta: Meta,
        queues: &[QueueRef],
        if_unroutable: IfUnroutable,
    ) -> usize {
        let bytes_before = self.staged_bytes();
        let message_bytes = message.write(&mut self.bytes);
        self.queues.extend(queues);
        self.entries.push(Entry {
            meta,
            message_bytes,
            queue_count: queues.len() as u32,
            if_unroutable,
        });
        self.staged_bytes() - bytes_before
    }

    pub(super) fn messages(&self) -> impl Iterator<Item = StagedMessage<'_>> {
        let mut remaining_bytes = &self.bytes[..];
        let mut remaining_queues = &self.queues[..];
        self.entries.iter().map(move |entry| {
            let (stored, later_bytes) = remaining_bytes.split_at(entry.message_bytes as usize);
            remaining_bytes = later_bytes;
            let (queues, later_queues) = remaining_queues.split_at(entry.queue_count as usize);
            remaining_queues = later_queues;
            StagedMessage {
                message: Message::read(stored),
                meta: entry.meta,
                queues,
                if_unroutable: entry.if_unroutable,
            }
        })
    }
}
