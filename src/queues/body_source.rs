//! How a queue's messages are read. The queue's state machine has only an index of them.

use crate::base::Seq;

/// Where the messages of one queue are kept. No method may wait for the disk.
pub(crate) trait BodySource {
    /// Shows `visit` a message in its stored form, if it is in memory. Otherwise this returns
    /// `None` and starts to load it, and the queue is marked as dirty when that is done.
    fn read<R>(&self, seq: Seq, visit: impl FnOnce(&[u8]) -> R) -> Option<R>;

    /// Starts to load the first few of the messages that will be read next.
    fn prefetch(&self, upcoming: impl Iterator<Item = Seq>);
}
