//! The messages that one proxy has taken and that its queue has not confirmed.
//!
//! Each has a number, by which a quorum queue knows a repeat. Numbers are consecutive, and must
//! never be used again for another message, so each boot starts above those of the one before.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::awaiting_proxies::{PendingId, PublishesAwaitingProxies};
use crate::message::Meta;
use crate::queues::confirms::PublishOutcome;
use crate::queues::wire::PublishHeader;

pub(crate) struct ProxiedPublish {
    pub(crate) pending_id: PendingId,
    pub(crate) meta: Meta,
    pub(crate) message: Bytes,
    /// Set for a dead letter whose target dead-letters what it refuses. That queue has then taken
    /// charge of the message, and a nack would only have it sent, and so copied, again.
    pub(crate) nack_counts_as_ack: bool,
}

pub(super) struct UnconfirmedPublishes {
    /// From the oldest that is unconfirmed. A later one that has been confirmed leaves a `None`.
    publishes: VecDeque<Option<ProxiedPublish>>,
    first_number: u64,
    bytes: u64,
}

impl UnconfirmedPublishes {
    pub(super) fn new(first_number: u64) -> Self {
        Self {
            publishes: VecDeque::new(),
            first_number,
            bytes: 0,
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Covers every unconfirmed publish.
    pub(super) fn numbers(&self) -> Range<u64> {
        self.first_number..self.first_number + self.publishes.len() as u64
    }

    /// Returns its number.
    #[inline]
    pub(super) fn push(&mut self, publish: ProxiedPublish) -> u64 {
        let number = self.numbers().end;
        self.bytes += u64::from(publish.meta.weight_bytes());
        self.publishes.push_back(Some(publish));
        number
    }

    /// What to send for one of [`numbers`](Self::numbers), unless it has been confirmed.
    #[inline]
    pub(super) fn get(&self, number: u64) -> Option<(PublishHeader, &[u8])> {
        let index = (number - self.first_number) as usize;
        let publish = self.publishes[index].as_ref()?;
        let header = PublishHeader {
            number,
            unconfirmed_span: index as u32 + 1,
            meta: publish.meta,
        };
        Some((header, &publish.message))
    }

    /// Passes a confirm on to the publishers. A publish that was repeated may be confirmed twice,
    /// and only the first time counts.
    pub(super) fn confirm(
        &mut self,
        numbers: Range<u64>,
        outcome: PublishOutcome,
        awaiting_proxies: &mut PublishesAwaitingProxies,
    ) {
        for number in numbers.start.max(self.first_number)..numbers.end {
            let index = (number - self.first_number) as usize;
            let Some(publish) = self.publishes.get_mut(index).and_then(Option::take) else {
                continue;
            };
            self.bytes -= u64::from(publish.meta.weight_bytes());
            let outcome = match outcome {
                PublishOutcome::Nack if publish.nack_counts_as_ack => PublishOutcome::Ack,
                outcome => outcome,
            };
            awaiting_proxies.confirm(publish.pending_id, outcome);
        }
        while let Some(None) = self.publishes.front() {
            self.publishes.pop_front();
            self.first_number += 1;
        }
    }

    pub(super) fn check_invariants(&self) {
        let publishes = self.publishes.iter().flatten();
        let bytes: u64 = publishes
            .map(|publish| u64::from(publish.meta.weight_bytes()))
            .sum();
        assert_eq!(self.bytes, bytes, "unconfirmed publishes are miscounted");
    }
}
