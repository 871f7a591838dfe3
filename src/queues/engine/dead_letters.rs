//! The messages that have died in a queue, and that their targets do not have yet.
//!
//! Each stays in the store until then, so a crash may duplicate a dead letter but never loses one.

use std::num::NonZeroU8;

use super::parked::Parked;
use super::{Blockage, WorkBudget};
use crate::base::{Columnar, Counter, QueueId, Seq, SeqMap, SteadyTime};
use crate::message::Meta;

/// Why a message died. The numbers are part of the data format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Rejected = 1,
    Expired = 2,
    Maxlen = 3,
    DeliveryLimit = 4,
}

impl Reason {
    /// The name that `x-death` gives it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::Maxlen => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
        }
    }

    pub(super) fn counter(self) -> Counter {
        match self {
            Self::Rejected => Counter::DeadRejected,
            Self::Expired => Counter::DeadExpired,
            Self::Maxlen => Counter::DeadMaxlen,
            Self::DeliveryLimit => Counter::DeadDeliveryLimit,
        }
    }

    pub(super) fn to_stored(self) -> Option<NonZeroU8> {
        NonZeroU8::new(self as u8)
    }

    pub(super) fn from_stored(number: NonZeroU8) -> Self {
        Self::from_columns([number.get().into()])
    }
}

impl Columnar for Reason {
    type Columns = [u64; 1];

    fn to_columns(self) -> [u64; 1] {
        [self as u64]
    }

    /// An unknown number counts as a rejection.
    fn from_columns([number]: [u64; 1]) -> Self {
        [Self::Expired, Self::Maxlen, Self::DeliveryLimit]
            .into_iter()
            .find(|&reason| reason as u64 == number)
            .unwrap_or(Self::Rejected)
    }
}

/// A dead letter, or a delayed message that is due, as its queue offers it for publishing.
#[derive(Clone, Copy, Debug)]
pub struct DeadMessage<'a> {
    pub seq: Seq,
    pub reason: Reason,
    pub(crate) weight_bytes: u32,
    /// The targets that accepted it in earlier attempts, sorted. They must not be sent it again.
    pub(crate) taken_by: &'a [QueueId],
}

/// What came of publishing a [`DeadMessage`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeadLetterResult {
    /// Its targets have it, or it is to be dropped.
    Finished,
    /// It must be published again later.
    Blocked(Blockage),
}

#[derive(Debug, Default)]
pub(super) struct DeadLetters {
    /// The next to be published. It does not change while its body is being read.
    next: Option<(Seq, Reason)>,
    /// Those that have had no attempt yet. It is boxed, since most queues have none.
    unsent: Option<Box<Unsent>>,
    /// Those whose attempt was blocked. It is boxed, since few queues ever have any.
    parked: Option<Box<Parked>>,
    /// This and `body_bytes` also include the dead letters that have been sent and await their
    /// result.
    count: u64,
    body_bytes: u64,
}

/// Dead letters in the order of their deaths. They are numbered in that order, so that those of a
/// mass expiry or rejection are packed to next to nothing.
#[derive(Debug, Default)]
struct Unsent {
    deaths: SeqMap<Death>,
    next_number: Seq,
}

#[derive(Clone, Copy, Debug)]
struct Death {
    seq: Seq,
    reason: Reason,
}

impl Columnar for Death {
    type Columns = [u64; 2];

    fn to_columns(self) -> [u64; 2] {
        [self.seq.0, self.reason as u64]
    }

    fn from_columns([seq, reason]: [u64; 2]) -> Self {
        Self {
            seq: Seq(seq),
            reason: Reason::from_columns([reason]),
        }
    }
}

impl Unsent {
    fn push(&mut self, death: Death) {
        self.deaths.insert(self.next_number, death);
        self.next_number = self.next_number.next();
    }

    fn pop(&mut self) -> Option<(Seq, Reason)> {
        let first_number = Seq(self.next_number.0 - self.deaths.len() as u64);
        let Death { seq, reason } = self.deaths.remove(first_number)?;
        Some((seq, reason))
    }
}

impl DeadLetters {
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// How many have had an attempt that was blocked.
    pub(super) fn blocked_count(&self) -> u64 {
        self.parked.as_ref().map_or(0, |parked| parked.count())
    }

    pub(super) fn body_bytes(&self) -> u64 {
        self.body_bytes
    }

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        self.parked.as_ref()?.next_timeout()
    }

    pub(super) fn push(&mut self, seq: Seq, meta: Meta, reason: Reason) {
        self.unsent
            .get_or_insert_default()
            .push(Death { seq, reason });
        self.count += 1;
        self.body_bytes += meta.body_bytes();
    }

    /// In the order in which they will be published.
    pub(super) fn upcoming(&self) -> impl Iterator<Item = Seq> {
        let due = self.parked.iter().flat_map(|parked| parked.due());
        let deaths = self.unsent.iter().flat_map(|unsent| unsent.deaths.iter());
        let unsent = deaths.map(|(_, death)| death.seq);
        let next = self.next.map(|(seq, _)| seq);
        next.into_iter().chain(due).chain(unsent)
    }

    /// Chooses the dead letter to publish next, unless one is already chosen. Retries go before
    /// first attempts.
    pub(super) fn select_next(
        &mut self,
        meta_of: impl FnOnce(Seq) -> Meta,
    ) -> Option<DeadMessage<'_>> {
        if self.next.is_none() {
            let retry = self.parked.as_mut().and_then(|parked| parked.pop_due());
            self.next = retry.or_else(|| self.unsent.as_mut()?.pop());
        }
        let (seq, reason) = self.next?;
        let taken_by = match &self.parked {
            Some(parked) => parked.taken_by(seq),
            None => &[],
        };
        Some(DeadMessage {
            seq,
            reason,
            weight_bytes: meta_of(seq).weight_bytes(),
            taken_by,
        })
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.unsent
            .as_ref()
            .map_or(0, |unsent| unsent.deaths.heap_bytes())
    }

    pub(super) fn mark_sent(&mut self) {
        debug_assert!(self.next.is_some());
        self.next = None;
    }

    pub(super) fn retry_due(&mut self, now: SteadyTime, budget: &mut WorkBudget) {
        if let Some(parked) = &mut self.parked {
            budget.repeat(|| parked.retry_one_group(now));
        }
    }

    pub(super) fn park(&mut self, seq: Seq, reason: Reason, blockage: Blockage, now: SteadyTime) {
        let parked = self.parked.get_or_insert_default();
        parked.handle_result(seq, reason, Some(blockage), now);
    }

    pub(super) fn finish(&mut self, seq: Seq, reason: Reason, meta: Meta, now: SteadyTime) {
        if let Some(parked) = &mut self.parked {
            parked.handle_result(seq, reason, None, now);
        }
        self.body_bytes -= meta.body_bytes();
        self.count -= 1;
        if self.count == 0 {
            // This frees the memory that a burst of dead letters took.
            *self = Self::default();
        }
    }
}
