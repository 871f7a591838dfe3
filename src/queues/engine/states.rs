//! The life of each message in a queue: ready, held, returned, dead and gone. It knows nothing of consumers.

use std::time::Duration;

use super::dead_letters::DeadLetters;
use super::deadlines::Search;
use super::index::MessageIndex;
use super::{DeadLetterResult, Dispatch, Effect, Effects, Reason};
use crate::base::{ConsumerAddress, Counter, Deadline, LocalCounters, Now, Seq, SeqMap};
use crate::message::{
    DeliveryState, Meta, Overflow, QueueKind, QueueMetrics, QueueSettings, RetryOn, Settlement,
    ShardCounters,
};

/// What a queue finds on disk at start-up. The default is nothing.
#[derive(Debug, Default)]
pub struct Stored {
    pub(crate) messages: SeqMap<Meta>,
    pub(crate) returns: SeqMap<DeliveryState>,
    /// Messages below this were in the queue at a crash, so they may have been delivered.
    pub(crate) maybe_delivered_below: Seq,
}

#[derive(Debug)]
pub(crate) struct MessageStates {
    pub(crate) settings: QueueSettings,
    pub(crate) index: MessageIndex,
    pub(crate) tally: LocalCounters,
    /// How many passed the delivery limit with no dead-letter exchange, and have yet to be reported.
    pub(crate) given_up_count: u32,
    pub(crate) dead_letters: DeadLetters,
    returns: SeqMap<DeliveryState>,
    maybe_delivered_below: Seq,
    unacked_count: u64,
    unacked_bytes: u64,
}

impl MessageStates {
    pub(crate) fn new(settings: QueueSettings, stored: Stored, now: Now) -> Self {
        let mut states = Self {
            index: MessageIndex::new(&settings),
            settings,
            tally: LocalCounters::default(),
            given_up_count: 0,
            dead_letters: DeadLetters::default(),
            returns: stored.returns,
            maybe_delivered_below: stored.maybe_delivered_below,
            unacked_count: 0,
            unacked_bytes: 0,
        };
        for (seq, meta) in stored.messages.iter() {
            states.index.note_arrival(seq, meta, now);
            states.place_stored(seq, meta, now);
        }
        states.index.adopt(stored.messages);
        states
    }

    /// Adds a message that was stored before this queue was made. Sequence numbers must rise.
    pub(crate) fn restore(
        &mut self,
        seq: Seq,
        meta: Meta,
        returns: Option<DeliveryState>,
        now: Now,
    ) {
        if let Some(returns) = returns {
            self.returns.insert(seq, returns);
        }
        self.index.add(seq, meta, now);
        self.place_stored(seq, meta, now);
    }

    /// Describes a message as a client is to see it.
    #[inline]
    pub(crate) fn describe_delivery(&self, to: ConsumerAddress, seq: Seq, meta: Meta) -> Dispatch {
        let returns = self.returns.get(seq);
        let shows_count =
            self.settings.kind == QueueKind::Quorum || self.settings.delivery_limit.is_some();
        Dispatch {
            to,
            seq,
            weight_bytes: meta.weight_bytes(),
            redelivered: returns.is_some() || seq < self.maybe_delivered_below,
            delivery_count: returns.filter(|_| shows_count).map_or(0, |it| it.count),
            remaining: None,
            is_peek: false,
            settled: false,
        }
    }

    /// Gives a client a message that is checked out. With `no_ack` that is the end of it.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        to: ConsumerAddress,
        seq: Seq,
        meta: Meta,
        no_ack: bool,
    ) -> Dispatch {
        let dispatch = Dispatch {
            settled: no_ack,
            ..self.describe_delivery(to, seq, meta)
        };
        self.tally
            .add(Counter::Redelivered, dispatch.redelivered.into());
        if no_ack {
            self.forget(seq);
        } else {
            self.count_unacked(meta);
        }
        dispatch
    }

    /// Gives a client a message that has only just come. With `no_ack` it never needs an entry.
    #[inline]
    pub(crate) fn deliver_new(
        &mut self,
        to: ConsumerAddress,
        seq: Seq,
        meta: Meta,
        no_ack: bool,
        now: Now,
    ) -> Dispatch {
        if no_ack {
            self.index.note_level(meta);
        } else {
            self.index.add(seq, meta, now);
            self.count_unacked(meta);
        }
        let weight_bytes = meta.weight_bytes();
        Dispatch {
            to,
            seq,
            weight_bytes,
            redelivered: false,
            delivery_count: 0,
            remaining: None,
            is_peek: false,
            settled: no_ack,
        }
    }

    /// Ends the delivery of a message that a client held.
    #[inline]
    pub(crate) fn settle(
        &mut self,
        seq: Seq,
        settlement: Settlement,
        now: Now,
        effects: &mut Effects,
    ) {
        let meta = if settlement == Settlement::Acked {
            self.discard(seq, effects)
        } else {
            self.index.meta(seq)
        };
        self.unacked_count -= 1;
        self.unacked_bytes -= meta.body_bytes();
        match settlement {
            Settlement::Acked => self.tally.add(Counter::Acked, 1),
            Settlement::Rejected => self.dead_letter(seq, meta, Reason::Rejected, effects),
            Settlement::Released => self.index.make_ready(seq, meta),
            Settlement::Unsent => {
                let returns = self.returns.get(seq).unwrap_or_default();
                self.returns.insert(seq, returns);
                self.index.make_ready(seq, meta);
            }
            Settlement::Requeued | Settlement::RequeuedAsFailed => {
                self.requeue(seq, meta, settlement, now, effects)
            }
        }
    }

    /// Removes a message that is checked out, for good.
    #[inline]
    pub(crate) fn discard(&mut self, seq: Seq, effects: &mut Effects) -> Meta {
        effects.push_back(Effect::Remove(seq));
        self.forget(seq)
    }

    /// Removes a message that counts as delivered, and that its client will never get.
    pub(crate) fn discard_unacked(&mut self, seq: Seq, effects: &mut Effects) {
        let meta = self.discard(seq, effects);
        self.unacked_count -= 1;
        self.unacked_bytes -= meta.body_bytes();
    }

    /// Dead-letters a message that is checked out, or drops it if the queue has no dead-letter exchange.
    pub(crate) fn dead_letter(
        &mut self,
        seq: Seq,
        meta: Meta,
        reason: Reason,
        effects: &mut Effects,
    ) {
        if self.settings.kind != QueueKind::Delay {
            self.tally.add(reason.counter(), 1);
        }
        if self.settings.dead_letter.is_none() {
            // A quorum queue has a delivery limit that nobody asked for, so that loss is never silent.
            self.given_up_count += u32::from(reason == Reason::DeliveryLimit);
            self.discard(seq, effects);
            return;
        }
        self.dead_letters.push(seq, meta, reason);
        // After a restart an expired message expires again. The other deaths must be remembered.
        if reason != Reason::Expired {
            effects.push_back(Effect::SaveDeliveryState(
                seq,
                DeliveryState {
                    death: reason.to_stored(),
                    ..DeliveryState::default()
                },
            ));
        }
    }

    /// Whether the queue refuses publishes when full, and would be over its limit with this one and the `incoming`.
    #[inline]
    pub(crate) fn refuses(&self, meta: Meta, (incoming_count, incoming_bytes): (u64, u64)) -> bool {
        if !matches!(
            self.settings.overflow,
            Overflow::RejectPublish | Overflow::RejectPublishDlx
        ) {
            return false;
        }
        let mut count = self.index.ready_count() + self.index.delayed_count() + incoming_count + 1;
        let mut bytes = self.index.ready_bytes() + incoming_bytes + meta.body_bytes();
        if self.keeps_dead_letters() {
            count += self.dead_letters.count();
            bytes += self.dead_letters.body_bytes();
        }
        self.exceeds_limits(count, bytes)
    }

    /// Drops one message if the queue is over its limit and may drop. Returns whether it did.
    #[inline]
    pub(crate) fn drop_overflow(&mut self, effects: &mut Effects) -> bool {
        if !self.exceeds_limits(self.index.ready_count(), self.index.ready_bytes()) {
            return false;
        }
        let victim = match self.settings.overflow {
            Overflow::DropHead => self.index.take_head(),
            Overflow::DropLowestPriority => self.index.take_lowest(),
            Overflow::RejectPublish | Overflow::RejectPublishDlx => None,
        };
        let Some((seq, meta)) = victim else {
            return false;
        };
        self.dead_letter(seq, meta, Reason::Maxlen, effects);
        true
    }

    /// Takes one step towards ending the messages that have expired. Returns whether there was one to take.
    pub(crate) fn expire_one(&mut self, now: Now, effects: &mut Effects) -> bool {
        match self.index.search_expired(now) {
            Search::Expired(seq) => {
                let meta = self.index.take(seq);
                self.dead_letter(seq, meta, Reason::Expired, effects);
                true
            }
            Search::Unfinished => true,
            Search::NothingExpired => false,
        }
    }

    pub(crate) fn handle_dead_letter_result(
        &mut self,
        seq: Seq,
        reason: Reason,
        result: DeadLetterResult,
        now: Now,
        effects: &mut Effects,
    ) {
        match result {
            DeadLetterResult::Finished => {
                let meta = self.discard(seq, effects);
                self.dead_letters.finish(seq, reason, meta, now.steady);
            }
            DeadLetterResult::Blocked(blockage) => {
                self.dead_letters.park(seq, reason, blockage, now.steady);
            }
        }
    }

    /// `held_count` is the number of messages that clients hold.
    pub(crate) fn check_invariants(&self, held_count: u64) {
        assert_eq!(
            self.unacked_count, held_count,
            "unacknowledged messages are miscounted"
        );
        let checked_out_count = self.unacked_count + self.dead_letters.count();
        self.index.check_invariants(checked_out_count);
    }

    pub(crate) fn next_timeout(&self) -> Deadline {
        let retry = Deadline::steady(self.dead_letters.next_timeout());
        self.index.next_timeout().or(retry)
    }

    /// Reports all that still concerns a queue once it is closed.
    pub(crate) fn report_dead_letters(&mut self, metrics: &QueueMetrics, totals: &ShardCounters) {
        totals.count_queue(&self.settings, &self.tally);
        metrics.counters.absorb(&std::mem::take(&mut self.tally));
        metrics.pending_dead_letters.set(self.dead_letters.count());
    }

    pub(crate) fn report(&mut self, metrics: &QueueMetrics, totals: &ShardCounters) {
        let (mut ready, mut delayed) = (self.index.ready_count(), self.index.delayed_count());
        if self.settings.kind == QueueKind::Delay {
            // A message that is due still waits in the exchange until its targets have it.
            delayed = ready + self.dead_letters.count();
            ready = 0;
        }
        self.report_dead_letters(metrics, totals);
        metrics.ready.set(ready);
        metrics.ready_bytes.set(self.index.ready_bytes());
        metrics.unacked.set(self.unacked_count);
        metrics.unacked_bytes.set(self.unacked_bytes);
        metrics.delayed.set(delayed);
        metrics
            .mixes_priorities
            .set(self.index.mixes_priorities().into());
        metrics
            .oldest_enqueued_at
            .set(self.index.oldest_enqueued_at().unwrap_or_default().0);
    }

    /// Puts a stored message among the ready, the delayed or the dead.
    fn place_stored(&mut self, seq: Seq, meta: Meta, now: Now) {
        let returns = self.returns.get(seq).unwrap_or_default();
        if let Some(reason) = returns.death
            && !self.settings.is_salvaged
        {
            return self
                .dead_letters
                .push(seq, meta, Reason::from_stored(reason));
        }
        if returns.not_before <= now.wall {
            return self.index.make_ready(seq, meta);
        }
        // The stored time may be from a clock that was ahead. No more than the whole delay can be left.
        let whole_delay = self.delay_after(returns.count);
        let until =
            (now.steady + returns.not_before.since(now.wall)).min(now.steady.at_least(whole_delay));
        self.index.delay(seq, meta, until, now);
    }

    fn requeue(
        &mut self,
        seq: Seq,
        meta: Meta,
        settlement: Settlement,
        now: Now,
        effects: &mut Effects,
    ) {
        let count = self
            .returns
            .get(seq)
            .map_or(0, |returns| returns.count)
            .saturating_add(1);
        if self
            .settings
            .delivery_limit
            .is_some_and(|limit| count > limit)
        {
            return self.dead_letter(seq, meta, Reason::DeliveryLimit, effects);
        }
        let mut returns = DeliveryState {
            count,
            ..DeliveryState::default()
        };
        match self.retry_delay(settlement, count) {
            Duration::ZERO => self.index.make_ready(seq, meta),
            delay => {
                returns.not_before = now.wall.at_least(delay);
                self.index.delay(seq, meta, now.steady.at_least(delay), now);
            }
        }
        self.returns.insert(seq, returns);
        effects.push_back(Effect::SaveDeliveryState(seq, returns));
    }

    fn retry_delay(&self, settlement: Settlement, returns: u32) -> Duration {
        let applies = |on| match on {
            RetryOn::All => true,
            RetryOn::Failed => settlement == Settlement::RequeuedAsFailed,
            RetryOn::Returned => settlement == Settlement::Requeued,
        };
        match self.settings.delayed_retry {
            Some(retry) if applies(retry.on) => self.delay_after(returns),
            _ => Duration::ZERO,
        }
    }

    /// The retry delay of a message that has been returned so many times.
    fn delay_after(&self, returns: u32) -> Duration {
        match self.settings.delayed_retry {
            Some(retry) => retry.min.saturating_mul(returns).min(retry.max),
            None => Duration::ZERO,
        }
    }

    fn keeps_dead_letters(&self) -> bool {
        self.settings
            .dead_letter
            .as_ref()
            .is_some_and(|dead_letter| dead_letter.at_least_once)
    }

    #[inline]
    fn exceeds_limits(&self, count: u64, bytes: u64) -> bool {
        self.settings.max_length.is_some_and(|max| count > max)
            || self
                .settings
                .max_length_bytes
                .is_some_and(|max| bytes > max)
    }

    #[inline]
    fn count_unacked(&mut self, meta: Meta) {
        self.unacked_count += 1;
        self.unacked_bytes += meta.body_bytes();
    }

    #[inline]
    fn forget(&mut self, seq: Seq) -> Meta {
        if !self.returns.is_empty() {
            self.returns.remove(seq);
        }
        self.index.forget(seq)
    }
}
