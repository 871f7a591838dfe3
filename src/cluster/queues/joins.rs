//! The publishes that wait for relays. A log gives one verdict on a publish, however many of its queues are elsewhere.

use std::num::NonZeroU64;

use crate::message::{Client, Seq, SeqMap};

/// What is owed to a publisher once its message's last relay has answered.
#[derive(Clone, Copy, Debug)]
pub struct Join {
    pub from: Client,
    pub receipt: Option<NonZeroU64>,
    pub cost_bytes: u64,
    pub accepted: bool,
    /// Whether the message also went to a durable queue of this log.
    pub needs_sync: bool,
}

#[derive(Debug, Default)]
pub struct Joins {
    open: SeqMap<(Join, u32)>,
    next: Seq,
    finished: Vec<Join>,
}

impl Joins {
    /// Returns the number that each of the relays is to answer.
    pub fn open(&mut self, join: Join, relay_count: u32) -> Seq {
        self.next = self.next.next();
        self.open.insert(self.next, (join, relay_count));
        self.next
    }

    pub fn answer(&mut self, number: Seq, accepted: bool) {
        let (mut join, awaited) = self.open.remove(number).expect("a relay answers each publish once");
        join.accepted &= accepted;
        match awaited {
            1 => self.finished.push(join),
            _ => _ = self.open.insert(number, (join, awaited - 1)),
        }
    }

    pub fn take_finished(&mut self) -> impl Iterator<Item = Join> {
        self.finished.drain(..)
    }
}
