//! Publishes a shard's dead letters, like a client that waits for its confirms. A delayed message
//! that is due leaves its queue in the same way, so here it counts as a dead letter too.
//!
//! Each queue has a [`DeadLetterSource`], which reads and routes its dead letters and gives them to
//! the shard's one [`DeadLetterPublisher`]. That answers with a [`Notice`]. A queue keeps a dead
//! letter until then, so a crash can duplicate one but never lose it.
//!
//! The dead letters on their way share one memory budget, whatever the number of queues. A queue
//! reserves the memory before it reads the body, and the memory returns when the targets have
//! confirmed. A log that is behind holds its confirms back, and so slows the queues down.
//!
//! Nothing is routed while the node's definitions may be out of date.

mod drops;
mod memory;
mod publisher;
mod routing;
mod source;
#[cfg(test)]
mod tests;

use self::memory::Reservation;
pub(crate) use self::publisher::DeadLetterPublisher;
pub(crate) use self::source::{DeadLetterContext, DeadLetterSource};
use super::engine::{DeadLetterResult, Reason};
use crate::base::{QueueRef, Seq};

/// What the publisher tells a queue's [`DeadLetterSource`].
#[derive(Debug)]
pub(crate) struct Notice {
    pub(crate) source: QueueRef,
    source_serial: SourceSerial,
    kind: NoticeKind,
}

/// Tells apart the sources that one queue has over time. A quorum queue has a new one in each term,
/// which must ignore what was meant for the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct SourceSerial(u64);

#[derive(Debug)]
enum NoticeKind {
    /// The memory that the queue has waited for.
    Granted(Reservation),
    /// A dead letter's confirm is overdue, so it no longer counts against its queue's window.
    Overdue { window_bytes: u64 },
    /// Every target has confirmed a dead letter, with an ack or a nack.
    Confirmed {
        seq: Seq,
        reason: Reason,
        result: DeadLetterResult,
        window_bytes: u64,
    },
}
