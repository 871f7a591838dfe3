//! The index records of a segment, which give its bodies their meaning. There are two sections:
//!
//! - *Entries* say which queues each body belongs to. An entry is one body's place in one queue.
//! - *Changes* say what became of entries, in this segment or an earlier one.
//!
//! Every record starts with a tag, so a later format can add kinds.

mod changes;
mod column;
mod entries;
mod message_reader;
mod varint;

pub(crate) use self::changes::{Change, MAX_CHANGE_BYTES};
pub(crate) use self::entries::{EntryWriter, MAX_MESSAGES_PER_RECORD, Run, RunReader, Values};
pub use self::message_reader::{EntryReader, MessageRecord};
use crate::base::{QueueId, Seq};

/// A segment's entries are numbered from zero in the order they were written, and stay below this.
pub(crate) const MAX_ENTRIES: u32 = 1 << 21;
/// A body starts before this offset, though it may end far past it.
pub(crate) const MAX_BODY_OFFSET: usize = 1 << 23;
pub(crate) const MAX_BODY_BYTES: usize = 1 << 30;
/// The most targets of one record. A larger fan-out is stored as several.
pub(crate) const MAX_TARGETS: usize = 1 << 16;
/// Changes name their entries by a bitmap, in words of this many entries.
pub(crate) const ENTRIES_PER_WORD: u32 = 64;

/// One place where a message is enqueued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub queue: QueueId,
    pub seq: Seq,
    /// Whether the message must still be in this queue after a restart.
    pub durable: bool,
}

impl Target {
    /// The place of the message that comes `count` later in the same queue.
    #[must_use]
    pub fn after(self, count: usize) -> Self {
        Self {
            seq: Seq(self.seq.0.wrapping_add(count as u64)),
            ..self
        }
    }
}

/// Index records that pass their checksum and still cannot be decoded.
#[derive(Debug)]
pub struct Malformed;
