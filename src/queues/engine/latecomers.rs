//! The ready messages that were published while their queue had yet to drop what is over its limit.
//!
//! One large message can displace more small ones than a publish has time to drop. In a queue with
//! priorities, the messages behind it could be next to be dropped, although they fit once that work
//! is done. So the limit is applied without them first, and then with one more of them at a time.

use crate::base::Seq;
use crate::message::Meta;

/// The totals of the ready messages from `start` on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Latecomers {
    pub(super) start: Seq,
    pub(super) count: u64,
    pub(super) body_bytes: u64,
}

impl Latecomers {
    pub(super) const NONE: Self = Self {
        start: Seq(u64::MAX),
        count: 0,
        body_bytes: 0,
    };

    /// Counts a message that has become ready, if it is one of them.
    #[inline]
    pub(super) fn add(&mut self, seq: Seq, meta: Meta) {
        if seq >= self.start {
            self.count += 1;
            self.body_bytes += meta.body_bytes();
        }
    }

    /// Undoes [`add`](Self::add).
    #[inline]
    pub(super) fn remove(&mut self, seq: Seq, meta: Meta) {
        if seq >= self.start {
            self.count -= 1;
            self.body_bytes -= meta.body_bytes();
            if self.count == 0 {
                *self = Self::NONE;
            }
        }
    }
}
