//! The messages that were published while their queue had yet to drop what is over its limit.
//!
//! One large message can displace more small ones than a publish has time to drop. In a queue with
//! priorities, the messages behind it could be next to be dropped, although they fit once that work
//! is done. So the limit is applied without them first, and then with one more of them at a time.

use std::collections::VecDeque;

use crate::base::Seq;
use crate::message::Meta;

#[derive(Debug, Default)]
pub(super) struct Latecomers {
    /// Oldest first, each with the size of its body.
    messages: VecDeque<(Seq, u64)>,
    body_bytes: u64,
}

impl Latecomers {
    pub(super) fn push(&mut self, seq: Seq, meta: Meta) {
        self.messages.push_back((seq, meta.body_bytes()));
        self.body_bytes += meta.body_bytes();
    }

    /// Lets the oldest count towards the limit.
    pub(super) fn remove_oldest(&mut self) {
        if let Some((_, body_bytes)) = self.messages.pop_front() {
            self.body_bytes -= body_bytes;
        }
    }

    pub(super) fn oldest(&self) -> Option<Seq> {
        self.messages.front().map(|&(seq, _)| seq)
    }

    pub(super) fn count(&self) -> u64 {
        self.messages.len() as u64
    }

    pub(super) fn body_bytes(&self) -> u64 {
        self.body_bytes
    }
}
