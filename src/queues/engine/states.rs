//! Moves each message of a queue between the states ready, delayed, unacked and dead, and keeps the
//! counts. It knows nothing of consumers, or of which client has an unacked message.

use std::ops::Range;
use std::time::Duration;

use super::dead_letters::DeadLetters;
use super::deadlines::Search;
use super::index::MessageIndex;
use super::keys::Deduplication;
use super::stored_block::are_all_ready;
use super::{DeadLetterResult, Dispatch, Effect, Effects, Reason};
use crate::base::{ClientAddress, Counter, Deadline, LocalCounters, Now, Seq, SeqMap};
use crate::message::{
    DeliveryState, Meta, Overflow, QueueKind, QueueMetrics, QueueSettings, RetryOn, Settlement,
    ShardCounters,
};

/// Keeps new numbers clear of those of the messages that were removed before a restart.
const SEQ_GAP: u64 = 1 << 32;

/// What a queue finds on disk at start-up. The default is nothing.
#[derive(Debug, Default)]
pub struct Stored {
    pub(crate) messages: SeqMap<Meta>,
    /// The delivery state of each message that has been requeued or dead-lettered.
    pub(crate) delivery_states: SeqMap<DeliveryState>,
    /// Messages below this were in the queue at a crash, so they may have been delivered.
    pub(crate) maybe_delivered_below: Seq,
}

impl Stored {
    /// The number for the next new message, which is `first_seq` unless some are stored above it.
    /// Those were numbered by another node before a conversion, and may all have been delivered.
    pub(crate) fn first_free_seq(&mut self, first_seq: Seq) -> Seq {
        let Some((last, _)) = self.messages.iter_from(first_seq).last() else {
            return first_seq;
        };
        self.maybe_delivered_below = Seq(last.0 + SEQ_GAP);
        self.maybe_delivered_below
    }
}

/// Publishes that have been accepted and are not in the queue yet. They count towards its length
/// limits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Incoming {
    pub(crate) count: u64,
    pub(crate) body_bytes: u64,
}

impl Incoming {
    pub(crate) const NONE: Self = Self {
        count: 0,
        body_bytes: 0,
    };
}

#[derive(Debug)]
pub(super) struct MessageStates {
    pub(super) settings: QueueSettings,
    pub(super) index: MessageIndex,
    /// What has been counted since the last report.
    pub(super) counters: LocalCounters,
    /// How many passed the delivery limit with no dead-letter exchange, and have yet to be
    /// reported.
    pub(super) over_limit_count: u32,
    pub(super) dead_letters: DeadLetters,
    pub(super) deduplication: Option<Box<Deduplication>>,
    /// The entries of the index that are key records, and no messages.
    key_record_count: u64,
    /// Only for the messages that have been delivered before, or have died.
    delivery_states: SeqMap<DeliveryState>,
    maybe_delivered_below: Seq,
    unacked_count: u64,
    unacked_bytes: u64,
}

impl MessageStates {
    pub(super) fn new(settings: QueueSettings, stored: Stored, now: Now) -> Self {
        let mut states = Self {
            index: MessageIndex::new(&settings),
            settings,
            counters: LocalCounters::default(),
            over_limit_count: 0,
            dead_letters: DeadLetters::default(),
            deduplication: None,
            key_record_count: 0,
            delivery_states: stored.delivery_states,
            maybe_delivered_below: stored.maybe_delivered_below,
            unacked_count: 0,
            unacked_bytes: 0,
        };
        let buffer = &mut Vec::new();
        for block in stored.messages.block_views() {
            let delivery_states = states.delivery_states.block_view(block.number());
            if are_all_ready(delivery_states, now.wall, buffer)
                && states.index.try_make_block_ready(block, now, buffer)
            {
                continue;
            }
            for (seq, meta) in block.entries() {
                if meta.is_key_record() {
                    states.key_record_count += 1;
                    continue;
                }
                states.index.record_arrival(seq, meta, now);
                states.place_stored(seq, meta, now);
            }
        }
        states.index.adopt(stored.messages);
        states
    }

    /// Adds a message that was stored before this queue was made. Sequence numbers must rise.
    pub(super) fn restore(
        &mut self,
        seq: Seq,
        meta: Meta,
        delivery_state: Option<DeliveryState>,
        now: Now,
    ) {
        if meta.is_key_record() {
            return self.add_key_record(seq, meta);
        }
        if let Some(state) = delivery_state {
            self.delivery_states.insert(seq, state);
        }
        self.index.add(seq, meta, now);
        self.place_stored(seq, meta, now);
    }

    #[inline]
    pub(super) fn has_keys(&self) -> bool {
        self.deduplication.is_some() || self.index.order().is_some()
    }

    pub(super) fn has_key_records(&self) -> bool {
        self.key_record_count > 0
    }

    pub(super) fn add_key_record(&mut self, seq: Seq, meta: Meta) {
        self.index.add_key_record(seq, meta);
        self.key_record_count += 1;
    }

    /// Does nothing unless `seq` is a key record that the queue still has.
    pub(super) fn discard_key_record(&mut self, seq: Seq, effects: &mut Effects) {
        if self.index.metas().get(seq).is_some_and(Meta::is_key_record) {
            self.discard(seq, effects);
            self.key_record_count -= 1;
        }
    }

    pub(super) fn has_stored_death(&self, seq: Seq) -> bool {
        let state = self.delivery_states.get(seq);
        state.is_some_and(|state| state.death.is_some()) && !self.settings.is_salvaged
    }

    pub(super) fn delivery_states(&self) -> &SeqMap<DeliveryState> {
        &self.delivery_states
    }

    pub(super) fn into_stored(self, next_seq: Seq) -> Stored {
        Stored {
            messages: self.index.into_metas(),
            delivery_states: self.delivery_states,
            maybe_delivered_below: next_seq,
        }
    }

    /// Describes a message as a client is to see it.
    #[inline(always)]
    pub(super) fn describe_delivery(&self, to: ClientAddress, seq: Seq, meta: Meta) -> Dispatch {
        let state = self.delivery_states.get(seq);
        let shows_count =
            self.settings.kind == QueueKind::Quorum || self.settings.delivery_limit.is_some();
        let delivery_count = match state {
            Some(state) if shows_count => state.count,
            _ => 0,
        };
        Dispatch {
            to,
            seq,
            weight_bytes: meta.weight_bytes(),
            redelivered: state.is_some() || seq < self.maybe_delivered_below,
            delivery_count,
            remaining: None,
            is_peek: false,
            no_ack: false,
        }
    }

    /// Delivers a message that has just been checked out. With `no_ack` it is forgotten at once.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        to: ClientAddress,
        seq: Seq,
        meta: Meta,
        no_ack: bool,
    ) -> Dispatch {
        let dispatch = Dispatch {
            no_ack,
            ..self.describe_delivery(to, seq, meta)
        };
        self.counters
            .add(Counter::Redelivered, dispatch.redelivered.into());
        if no_ack {
            self.forget(seq);
        } else {
            self.count_unacked(meta);
        }
        dispatch
    }

    /// Takes in new messages that have gone straight to a consumer. `metas` has one for each of
    /// `seqs`. With `no_ack` they are never added to the index.
    #[inline(always)]
    pub(super) fn add_delivered(
        &mut self,
        seqs: Range<Seq>,
        metas: impl Iterator<Item = Meta> + Clone,
        no_ack: bool,
        now: Now,
    ) {
        if no_ack {
            for meta in metas {
                self.index.record_level(meta);
            }
            return;
        }
        for meta in metas.clone() {
            self.count_unacked(meta);
        }
        self.index.add_range(seqs, metas, now);
    }

    /// As [`settle`](Self::settle) with an ack for each of `seqs`, which must all be unacked.
    pub(super) fn ack_range(&mut self, seqs: Range<Seq>, effects: &mut Effects) {
        let Range { start: first, end } = seqs;
        effects.push_back(Effect::RemoveRange { first, end });
        if self.has_keys() {
            for seq in first.0..end.0 {
                self.release_keys(Seq(seq));
            }
        }
        self.delivery_states.remove_range(first..end, |_, _| ());
        self.unacked_bytes -= self.index.forget_range(first..end);
        self.unacked_count -= end.0 - first.0;
        self.counters.add(Counter::Acked, end.0 - first.0);
    }

    /// Ends the delivery of an unacked message.
    #[inline]
    pub(super) fn settle(
        &mut self,
        seq: Seq,
        settlement: Settlement,
        now: Now,
        effects: &mut Effects,
    ) {
        // Removing returns the entry, which spares an ack a second look-up.
        let meta = if settlement == Settlement::Acked {
            self.discard(seq, effects)
        } else {
            self.index.meta(seq)
        };
        self.unacked_count -= 1;
        self.unacked_bytes -= meta.body_bytes();
        match settlement {
            Settlement::Acked => self.counters.add(Counter::Acked, 1),
            Settlement::Rejected => self.dead_letter(seq, meta, Reason::Rejected, effects),
            Settlement::Released => self.index.make_ready(seq, meta),
            Settlement::Unsent => {
                // Having a delivery state at all is what flags a message as redelivered.
                let state = self.delivery_states.get(seq).unwrap_or_default();
                self.delivery_states.insert(seq, state);
                self.index.make_ready(seq, meta);
            }
            Settlement::Requeued | Settlement::RequeuedAsFailed => {
                self.requeue(seq, meta, settlement, now, effects)
            }
        }
    }

    /// Removes a message that is checked out, for good.
    #[inline]
    pub(super) fn discard(&mut self, seq: Seq, effects: &mut Effects) -> Meta {
        effects.push_back(Effect::Remove(seq));
        self.forget(seq)
    }

    /// Removes an unacked message that its client will never get.
    pub(super) fn discard_unacked(&mut self, seq: Seq, effects: &mut Effects) {
        let meta = self.discard(seq, effects);
        self.unacked_count -= 1;
        self.unacked_bytes -= meta.body_bytes();
    }

    /// Dead-letters a message that is checked out, or drops it if the queue has no dead-letter
    /// exchange.
    pub(super) fn dead_letter(
        &mut self,
        seq: Seq,
        meta: Meta,
        reason: Reason,
        effects: &mut Effects,
    ) {
        // In an exchange's holding queue, expiry only means that a message is due.
        if self.settings.kind != QueueKind::Holding {
            self.counters.add(reason.counter(), 1);
        }
        if self.settings.dead_letter.is_none() {
            // A quorum queue has a delivery limit by default, so the operator is told of this loss.
            if reason == Reason::DeliveryLimit {
                self.over_limit_count += 1;
            }
            self.discard(seq, effects);
            return;
        }
        self.release_keys(seq);
        self.dead_letters.push(seq, meta, reason);
        // After a restart an expired message expires again. The other deaths must be remembered.
        if reason != Reason::Expired {
            let state = DeliveryState {
                death: reason.to_stored(),
                ..DeliveryState::default()
            };
            self.delivery_states.insert(seq, state);
            effects.push_back(Effect::SaveDeliveryState(seq, state));
        }
    }

    /// Whether the queue refuses publishes when it is full, and would be over a limit with this
    /// message and the `incoming` ones.
    #[inline]
    pub(super) fn refuses(&self, meta: Meta, incoming: Incoming) -> bool {
        if !matches!(
            self.settings.overflow,
            Overflow::RejectPublish | Overflow::RejectPublishDlx
        ) {
            return false;
        }
        let mut count = self.index.ready_count() + self.index.delayed_count() + incoming.count + 1;
        let mut bytes = self.index.ready_bytes() + incoming.body_bytes + meta.body_bytes();
        if self.counts_dead_letters_in_length() {
            count += self.dead_letters.count();
            bytes += self.dead_letters.body_bytes();
        }
        self.exceeds_limits(count, bytes)
    }

    /// Makes a message ready that has just been published and added to the index.
    #[inline]
    pub(super) fn make_published_ready(&mut self, seq: Seq, meta: Meta) {
        if self.is_over_limit() {
            self.index.mark_late(seq);
        }
        self.index.make_ready(seq, meta);
    }

    /// Takes one step of dropping what is over the length limits. Returns whether there may be more
    /// to do.
    #[inline]
    pub(super) fn drop_overflow(&mut self, effects: &mut Effects) -> bool {
        self.drop_one_over_limit(effects) || self.index.admit_latecomer()
    }

    /// Returns whether a message was dropped.
    #[inline]
    fn drop_one_over_limit(&mut self, effects: &mut Effects) -> bool {
        if self.is_over_limit()
            && let Some(seq) = self.next_to_drop()
        {
            let meta = self.index.take(seq);
            self.dead_letter(seq, meta, Reason::Maxlen, effects);
            return true;
        }
        false
    }

    /// Takes one step of the search for expired messages, and dead-letters the one that it finds.
    /// Returns whether there may be more to do.
    pub(super) fn expire_one(&mut self, now: Now, effects: &mut Effects) -> bool {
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

    pub(super) fn handle_dead_letter_result(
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

    /// `unacked_count` is the consumers' own count.
    pub(super) fn check_invariants(&self, unacked_count: u64) {
        assert_eq!(
            self.unacked_count, unacked_count,
            "unacknowledged messages are miscounted"
        );
        let checked_out_count =
            self.unacked_count + self.dead_letters.count() + self.key_record_count;
        self.index.check_invariants(checked_out_count);
    }

    pub(super) fn next_timeout(&self) -> Deadline {
        let retry = Deadline::steady(self.dead_letters.next_timeout());
        self.index.next_timeout().or(retry)
    }

    /// The part of a report that a closed queue still makes.
    pub(super) fn report_counters_and_dead_letters(
        &mut self,
        metrics: &QueueMetrics,
        shard_counters: &ShardCounters,
    ) {
        shard_counters.count_queue(&self.settings, &self.counters);
        metrics.counters.absorb(&std::mem::take(&mut self.counters));
        metrics.pending_dead_letters.set(self.dead_letters.count());
    }

    pub(super) fn report(&mut self, metrics: &QueueMetrics, shard_counters: &ShardCounters) {
        let mut ready = self.index.ready_count();
        let mut delayed = self.index.delayed_count();
        if self.settings.kind == QueueKind::Holding {
            // A message that is due still waits in the exchange until its targets have it.
            delayed = ready + self.dead_letters.count();
            ready = 0;
        }
        match &mut self.deduplication {
            Some(deduplication) => deduplication.report(metrics, &mut self.counters),
            None => metrics.remembered_keys.set(0),
        }
        let order = self.index.order();
        metrics
            .held_back
            .set(order.map_or(0, |it| it.held_back_count()));
        self.report_counters_and_dead_letters(metrics, shard_counters);
        metrics.ready.set(ready);
        metrics.ready_bytes.set(self.index.ready_bytes());
        metrics.unacked.set(self.unacked_count);
        metrics.unacked_bytes.set(self.unacked_bytes);
        metrics.delayed.set(delayed);
        metrics.transient.set(self.index.transient().count);
        metrics
            .transient_bytes
            .set(self.index.transient().body_bytes);
        metrics
            .mixes_priorities
            .set(self.index.mixes_priorities().into());
        metrics
            .oldest_enqueued_at
            .set(self.index.oldest_enqueued_at().unwrap_or_default().0);
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        let key_bytes = self.deduplication.as_ref().map_or(0, |it| it.heap_bytes());
        self.index.heap_bytes()
            + self.delivery_states.heap_bytes()
            + self.dead_letters.heap_bytes()
            + key_bytes
    }

    /// Makes a stored message ready, delayed or dead, as its delivery state says.
    fn place_stored(&mut self, seq: Seq, meta: Meta, now: Now) {
        let state = self.delivery_states.get(seq).unwrap_or_default();
        if let Some(reason) = state.death
            && !self.settings.is_salvaged
        {
            self.dead_letters
                .push(seq, meta, Reason::from_stored(reason));
        } else if state.not_before <= now.wall {
            self.index.make_ready(seq, meta);
        } else {
            // The stored time may be from a clock that was ahead, but no more than the whole delay
            // can be left.
            let stored_end = now.steady + state.not_before.since(now.wall);
            let latest_end = now.steady.at_least(self.delay_after(state.count));
            self.index.delay(seq, meta, stored_end.min(latest_end), now);
        }
    }

    /// Counts a requeue. The message is then ready or delayed, or dead if it has passed the
    /// delivery limit.
    fn requeue(
        &mut self,
        seq: Seq,
        meta: Meta,
        settlement: Settlement,
        now: Now,
        effects: &mut Effects,
    ) {
        let previous_count = self.delivery_states.get(seq).map_or(0, |state| state.count);
        let count = previous_count.saturating_add(1);
        if let Some(limit) = self.settings.delivery_limit
            && count > limit
        {
            self.dead_letter(seq, meta, Reason::DeliveryLimit, effects);
            return;
        }
        let mut state = DeliveryState {
            count,
            ..DeliveryState::default()
        };
        let delay = self.retry_delay(settlement, count);
        if delay.is_zero() {
            self.index.make_ready(seq, meta);
        } else {
            state.not_before = now.wall.at_least(delay);
            self.index.delay(seq, meta, now.steady.at_least(delay), now);
        }
        self.delivery_states.insert(seq, state);
        effects.push_back(Effect::SaveDeliveryState(seq, state));
        // As in RabbitMQ, a classic queue makes room before a consumer can take the message again.
        // A quorum queue delivers first.
        if self.settings.kind == QueueKind::Classic && !self.index.is_reindexing() {
            self.drop_one_over_limit(effects);
        }
    }

    fn retry_delay(&self, settlement: Settlement, requeue_count: u32) -> Duration {
        let applies = |on| match on {
            RetryOn::All => true,
            RetryOn::Failed => settlement == Settlement::RequeuedAsFailed,
            RetryOn::Returned => settlement == Settlement::Requeued,
        };
        match self.settings.delayed_retry {
            Some(retry) if applies(retry.on) => self.delay_after(requeue_count),
            _ => Duration::ZERO,
        }
    }

    /// The retry delay of a message that has been requeued so many times.
    fn delay_after(&self, requeue_count: u32) -> Duration {
        match self.settings.delayed_retry {
            Some(retry) => retry.min.saturating_mul(requeue_count).min(retry.max),
            None => Duration::ZERO,
        }
    }

    /// With at-least-once dead-lettering, dead letters may stay for long, so they count towards the
    /// length limits.
    fn counts_dead_letters_in_length(&self) -> bool {
        self.settings
            .dead_letter
            .as_ref()
            .is_some_and(|dead_letter| dead_letter.at_least_once)
    }

    /// Whether the ready messages exceed a limit even without the latecomers.
    #[inline]
    fn is_over_limit(&self) -> bool {
        let latecomers = self.index.latecomers();
        self.exceeds_limits(
            self.index.ready_count() - latecomers.count,
            self.index.ready_bytes() - latecomers.body_bytes,
        )
    }

    /// The message that the overflow mode drops first, apart from the latecomers.
    fn next_to_drop(&self) -> Option<Seq> {
        let late_start = self.index.latecomers().start;
        let mut lowest_first = (self.index.oldest_of_each_level()).filter(|&seq| seq < late_start);
        match self.settings.overflow {
            Overflow::DropHead => lowest_first.next_back(),
            Overflow::DropLowestPriority => lowest_first.next(),
            Overflow::RejectPublish | Overflow::RejectPublishDlx => None,
        }
    }

    #[inline]
    fn exceeds_limits(&self, count: u64, bytes: u64) -> bool {
        let settings = &self.settings;
        settings.max_length.is_some_and(|max| count > max)
            || settings.max_length_bytes.is_some_and(|max| bytes > max)
    }

    #[inline]
    fn count_unacked(&mut self, meta: Meta) {
        self.unacked_count += 1;
        self.unacked_bytes += meta.body_bytes();
    }

    #[inline]
    fn release_keys(&mut self, seq: Seq) {
        if let Some(deduplication) = &mut self.deduplication {
            deduplication.release(seq);
        }
        if let Some(order) = self.index.order_mut() {
            order.release(seq);
        }
    }

    #[inline]
    fn forget(&mut self, seq: Seq) -> Meta {
        self.release_keys(seq);
        if !self.delivery_states.is_empty() {
            self.delivery_states.remove(seq);
        }
        self.index.forget(seq)
    }
}
