//! The publishes and acknowledgements that wait for `tx.commit`. No queue hears of them before it.

use super::codec::{AmqpError, ReplyCode};
use super::deliveries::SettledDelivery;
use crate::base::QueueRef;
use crate::message::{Message, Meta};

/// The most that a transaction holds, unless one message may be larger than half of that.
const MAX_TRANSACTION_BYTES: u64 = 64 << 20;

#[derive(Debug, Default)]
pub(crate) struct Transaction {
    entries: Vec<Entry>,
    bytes: Vec<u8>,
    queues: Vec<QueueRef>,
    pub(crate) settlements: Vec<SettledDelivery>,
}

#[derive(Debug)]
struct Entry {
    meta: Meta,
    message_bytes: u32,
    queue_count: u32,
    mandatory: bool,
}

impl Transaction {
    pub(crate) fn message_count(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn staged_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.entries[..]) + size_of_val(&self.queues[..])
    }

    /// Adds a routed message, and returns by how many bytes the transaction grew.
    pub(crate) fn stage(
        &mut self,
        message: &Message,
        meta: Meta,
        queues: &[QueueRef],
        mandatory: bool,
        max_message_bytes: u64,
    ) -> Result<usize, AmqpError> {
        let (before, limit) = (
            self.staged_bytes(),
            MAX_TRANSACTION_BYTES.max(2 * max_message_bytes),
        );
        if before as u64 + u64::from(meta.weight_bytes()) > limit {
            let text = format!("the transaction is larger than {limit} bytes: commit more often");
            return Err(AmqpError::new(ReplyCode::PreconditionFailed, text));
        }
        let message_bytes = message.write(&mut self.bytes);
        self.queues.extend(queues);
        self.entries.push(Entry {
            meta,
            message_bytes,
            queue_count: queues.len() as u32,
            mandatory,
        });
        Ok(self.staged_bytes() - before)
    }

    /// Each message with its index entry, its queues and whether it is mandatory.
    pub(crate) fn messages(&self) -> impl Iterator<Item = (Message<'_>, Meta, &[QueueRef], bool)> {
        let (mut bytes, mut queues) = (&self.bytes[..], &self.queues[..]);
        self.entries.iter().map(move |entry| {
            let (message, targets);
            (message, bytes) = bytes.split_at(entry.message_bytes as usize);
            (targets, queues) = queues.split_at(entry.queue_count as usize);
            (Message::read(message), entry.meta, targets, entry.mandatory)
        })
    }
}
