//! What is read out of a queue without changing it: its messages for a scan, and all of its state
//! for the successor that a conversion gives it.

use super::{Effect, Effects, Queue, Stored};
use crate::base::{ClientAddress, Seq};
use crate::message::{ConsumerOptions, MessageStatus, Reply};

/// The queue's deliveries wait while the messages of a scan are read, so it takes few at a time.
const MAX_SCAN_COUNT: u32 = 1024;
const MAX_SCAN_BYTES: u64 = 1 << 20;

impl Queue {
    /// `None` if the queue no longer has the message.
    pub(crate) fn status_of(&self, seq: Seq) -> Option<MessageStatus> {
        let meta = self.states.index.metas().get(seq)?;
        Some(MessageStatus {
            meta,
            delivery_state: self.states.delivery_states().get(seq),
            is_ready: self.states.index.is_ready(seq, meta),
        })
    }

    /// In the order in which they would become the single active one.
    pub(crate) fn consumers(&self) -> impl Iterator<Item = (ClientAddress, ConsumerOptions)> {
        self.consumers.with_options()
    }

    pub(crate) fn clients_with_unacked(&self) -> Vec<ClientAddress> {
        self.consumers.with_unacked()
    }

    pub(crate) fn has_unacked(&self) -> bool {
        self.consumers.unacked_count() > 0
    }

    /// The messages as a start would find them. The queue must have no bulk work.
    pub(crate) fn into_stored(self) -> Stored {
        self.states.into_stored(self.next_seq)
    }

    pub(super) fn scan(&self, to: ClientAddress, from: Seq, count: u32, effects: &mut Effects) {
        let mut left_count = count.min(MAX_SCAN_COUNT);
        let mut bytes = 0;
        let mut next = self.next_seq;
        for (seq, meta) in self.states.index.metas().iter_from(from) {
            if left_count == 0 || bytes >= MAX_SCAN_BYTES {
                next = seq;
                break;
            }
            left_count -= 1;
            bytes += u64::from(meta.weight_bytes());
            effects.push_back(Effect::SendScanned { to, seq });
        }
        let end = self.next_seq;
        effects.push_back(Effect::reply(to, Reply::Scanned { next, end }));
    }
}
