//! The messages that have died in a queue and whose targets have not yet taken them. Each keeps its record until then,
//! so a crash may duplicate a dead letter but never loses one.

use std::collections::VecDeque;
use std::num::NonZeroU8;
use std::time::Duration;

use crate::message::{Counter, Meta, Seq, SteadyTime, WINDOW_BYTES};

/// How long a refused dead letter waits before it is offered again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How many may be on their way at once. Each has its headers rewritten, so this bounds the work of a batch.
const WINDOW_COUNT: usize = 128;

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
    pub fn name(self) -> &'static str {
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
        let known = [Self::Expired, Self::Maxlen, Self::DeliveryLimit];
        known
            .into_iter()
            .find(|&reason| reason as u8 == number.get())
            .unwrap_or(Self::Rejected)
    }
}

#[derive(Debug, Default)]
pub struct DeadLetters {
    waiting: VecDeque<(Seq, Reason)>,
    refused: VecDeque<(Seq, Reason)>,
    retry_at: Option<SteadyTime>,
    in_flight_count: usize,
    in_flight_bytes: u64,
    count: u64,
    body_bytes: u64,
}

impl DeadLetters {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn body_bytes(&self) -> u64 {
        self.body_bytes
    }

    pub fn refused_count(&self) -> usize {
        self.refused.len()
    }

    pub fn retry_at(&self) -> Option<SteadyTime> {
        self.retry_at
    }

    pub fn push(&mut self, seq: Seq, meta: Meta, reason: Reason) {
        self.waiting.push_back((seq, reason));
        self.count += 1;
        self.body_bytes += meta.body_bytes();
    }

    pub fn upcoming(&self) -> impl Iterator<Item = Seq> {
        self.waiting.iter().map(|&(seq, _)| seq)
    }

    /// The next one to forward, if the window has room.
    pub fn pop(&mut self, meta_of: impl FnOnce(Seq) -> Meta) -> Option<(Seq, Reason)> {
        if self.in_flight_bytes >= WINDOW_BYTES.into() || self.in_flight_count >= WINDOW_COUNT {
            return None;
        }
        let (seq, reason) = self.waiting.pop_front()?;
        self.in_flight_count += 1;
        self.in_flight_bytes += u64::from(meta_of(seq).weight_bytes());
        Some((seq, reason))
    }

    /// Offers a window's worth of the refused again, once it is time to. So a target that refuses all costs little.
    pub fn retry_if_due(&mut self, now: SteadyTime) {
        if self.retry_at.is_some_and(|retry_at| retry_at <= now) {
            self.retry(WINDOW_COUNT);
            self.retry_at = (!self.refused.is_empty()).then(|| now + RETRY_INTERVAL);
        }
    }

    pub fn handle_refused(&mut self, seq: Seq, meta: Meta, reason: Reason, now: SteadyTime) {
        self.land(meta);
        self.refused.push_back((seq, reason));
        self.retry_at.get_or_insert(now + RETRY_INTERVAL);
    }

    /// A letter that gets through suggests that the refused will too, so each lets two of them follow.
    pub fn handle_finished(&mut self, meta: Meta) {
        self.land(meta);
        self.retry(2);
        self.body_bytes -= meta.body_bytes();
        self.count -= 1;
        if self.count == 0 {
            *self = Self::default();
        }
    }

    /// Whether any has not yet been offered, or not yet been answered.
    pub fn has_unanswered(&self) -> bool {
        self.count > self.refused.len() as u64
    }

    fn land(&mut self, meta: Meta) {
        self.in_flight_count -= 1;
        self.in_flight_bytes -= u64::from(meta.weight_bytes());
    }

    fn retry(&mut self, count: usize) {
        self.waiting
            .extend(self.refused.drain(..count.min(self.refused.len())));
    }
}
