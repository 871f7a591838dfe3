//! The publishes that wait for relays. A log gives one verdict on a publish, however many of its queues are elsewhere.

use std::num::NonZeroU64;

use crate::base::{ConsumerAddress, Seq, SeqMap};

/// How much credit a log gives back ahead of the verdicts. A connection's own covers a hop between cores, and would leave
/// a round of replication mostly empty.
const MAX_ADVANCE_BYTES: u64 = 4 << 20;

/// What is owed to a publisher once its message's last relay has answered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PendingPublish {
    pub(crate) from: ConsumerAddress,
    pub(crate) publish_seq: Option<NonZeroU64>,
    pub(crate) cost_bytes: u64,
    pub(crate) accepted: bool,
    /// Whether the message also went to a durable queue of this log.
    pub(crate) needs_sync: bool,
    /// Whether it was refused because a queue could not be reached.
    pub(crate) is_target_unreachable: bool,
}

/// What one relay made of a publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProxyResult {
    Accepted,
    Refused,
    Unreachable,
}

#[derive(Debug, Default)]
pub struct PendingPublishes {
    open: SeqMap<Open>,
    next: Seq,
    advanced_bytes: u64,
    finished: Vec<PendingPublish>,
}

#[derive(Clone, Copy, Debug)]
struct Open {
    pending: PendingPublish,
    awaited_relays: u32,
    advanced_bytes: u32,
}

impl PendingPublishes {
    /// Returns the number that each of the relays is to answer, and the credit that the publisher may have back at once.
    pub(crate) fn open(&mut self, mut pending: PendingPublish, proxy_count: u32) -> (Seq, u64) {
        let advanced_bytes = if self.advanced_bytes + pending.cost_bytes <= MAX_ADVANCE_BYTES {
            pending.cost_bytes
        } else {
            0
        };
        pending.cost_bytes -= advanced_bytes;
        self.advanced_bytes += advanced_bytes;
        self.next = self.next.next();
        self.open.insert(
            self.next,
            Open {
                pending,
                awaited_relays: proxy_count,
                advanced_bytes: advanced_bytes as u32,
            },
        );
        (self.next, advanced_bytes)
    }

    pub(crate) fn answer(&mut self, number: Seq, result: ProxyResult) {
        let mut open = self
            .open
            .remove(number)
            .expect("a relay answers each publish once");
        open.pending.accepted &= result == ProxyResult::Accepted;
        open.pending.is_target_unreachable |= result == ProxyResult::Unreachable;
        open.awaited_relays -= 1;
        if open.awaited_relays > 0 {
            self.open.insert(number, open);
        } else {
            self.advanced_bytes -= u64::from(open.advanced_bytes);
            self.finished.push(open.pending);
        }
    }

    pub(crate) fn take_finished(&mut self) -> impl Iterator<Item = PendingPublish> {
        self.finished.drain(..)
    }
}
