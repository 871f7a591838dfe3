//! How a queue starts to use keys, and reads those of the messages that it already has.

use super::Deduplication;
use crate::base::{Now, Seq};
use crate::message::{Event, KeySettings, Meta};
use crate::queues::engine::{Effect, Effects, Queue, WorkBudget};

/// About the size of one key in a key record. Each key costs a step of the budget.
const RECORD_BYTES_PER_STEP: usize = 24;

impl Queue {
    #[inline]
    pub(crate) fn is_reading_keys(&self) -> bool {
        self.read_keys_from.is_some()
    }

    /// Reads keys as far as the budget goes, and returns the message that it must wait for, if any.
    /// `read` shows its second argument the message with the given number, and returns whether that
    /// was in memory.
    ///
    /// `is_complete` says that no message is on its way into the queue. Until then the reading goes on.
    pub(crate) fn read_keys(
        &mut self,
        mut read: impl FnMut(Seq, &mut dyn FnMut(&[u8])) -> bool,
        is_complete: bool,
        now: Now,
        budget: &mut WorkBudget,
        effects: &mut Effects,
    ) -> Option<Seq> {
        let mut slice = budget.take_slice();
        // The ready messages may be out of their places during a bulk operation.
        while self.bulk_ops.is_empty()
            && let Some(start) = self.read_keys_from
        {
            let next = self.states.index.metas().iter_from(start).next();
            let Some((seq, meta)) = next else {
                if is_complete {
                    self.read_keys_from = None;
                    self.pause(now);
                }
                break;
            };
            if !slice.has_steps() {
                self.pause(now);
                break;
            }
            slice.spend(1);
            let is_read = if meta.is_key_record() {
                slice.spend((meta.body_bytes() as usize / RECORD_BYTES_PER_STEP) as u32);
                read(seq, &mut |stored| {
                    self.load_key_record(seq, stored, effects)
                })
            } else if self.has_keys() && !self.has_died(seq, meta, now) {
                read(seq, &mut |stored| {
                    self.add_keys(seq, meta, self.keys_of(stored), now);
                    self.states.index.refresh_deliverable(seq, meta);
                })
            } else {
                true
            };
            if !is_read {
                budget.give_back(slice);
                return Some(seq);
            }
            self.read_keys_from = Some(seq.next());
        }
        budget.give_back(slice);
        None
    }

    /// The messages whose keys are read next, for read-ahead.
    pub(crate) fn messages_from(&self, start: Seq) -> impl Iterator<Item = Seq> {
        let messages = self.states.index.metas().iter_from(start);
        messages.map(|(seq, _)| seq)
    }

    /// Lets nothing wait for keys any longer, because the queue is closed or its shard is stopping. The
    /// keys that it has read still count, and are remembered as their messages leave.
    pub(crate) fn stop_waiting_for_keys(&mut self) {
        if self.is_reading_keys() || self.states.index.order().is_some() {
            self.read_keys_from = None;
            self.is_held = true;
            self.states.index.reset_order(false);
        }
    }

    /// Brings the keys in line with the settings. `old` is what the queue has used so far.
    pub(in crate::queues::engine) fn configure_keys(
        &mut self,
        old: Option<&KeySettings>,
        effects: &mut Effects,
    ) {
        let new = self.settings().keys.clone();
        let new = new.as_deref();
        if new == old || self.is_closed() {
            return;
        }
        let is_durable = self.settings().survives_restart;
        let wanted = new.and_then(|it| it.deduplication.clone());
        let old_source = old.and_then(|it| Some(&it.deduplication.as_ref()?.source));
        let has_new_source = wanted.as_ref().map(|it| &it.source) != old_source;
        match (&mut self.states.deduplication, wanted) {
            (Some(current), Some(wanted)) if !has_new_source => *current.settings_mut() = wanted,
            (current, wanted) => {
                *current = wanted.map(|it| Box::new(Deduplication::new(it, is_durable)));
            }
        }
        let order_by = new.and_then(|it| it.order_by.as_ref());
        let has_new_order = order_by != old.and_then(|it| it.order_by.as_ref());
        if has_new_order {
            self.states.index.reset_order(order_by.is_some());
        }
        if has_new_source || has_new_order {
            self.read_keys_from = Some(Seq(0));
        }
        if order_by.is_some() {
            self.cancel_consumers_without_acks(effects);
        }
    }

    /// Call it once the queue has all its stored messages. Key records are read even if it no longer
    /// deduplicates, since that is how they are removed.
    pub(in crate::queues::engine) fn plan_reading_keys(&mut self) {
        let has_any = self.has_keys() && !self.states.index.metas().is_empty();
        let must_read = (has_any || self.states.has_key_records()) && !self.is_closed();
        self.read_keys_from = must_read.then_some(Seq(0));
    }

    /// Goes on without the keys of a message or a key record whose body is lost.
    pub(in crate::queues::engine) fn skip_lost_keys(&mut self, lost: &[Seq], now: Now) {
        let next_unread = |queue: &Self| queue.messages_from(queue.read_keys_from?).next();
        while let Some(seq) = next_unread(self)
            && lost.binary_search(&seq).is_ok()
        {
            self.read_keys_from = Some(seq.next());
            self.pause(now);
        }
    }

    /// Expiry is not stored, so an expired dead letter is known by being neither ready nor unacked.
    fn has_died(&self, seq: Seq, meta: Meta, now: Now) -> bool {
        let index = &self.states.index;
        let is_expired = || {
            index.has_expired(seq, meta, now)
                && !index.is_ready(seq, meta)
                && !self.consumers.is_unacked(seq)
        };
        self.states.has_stored_death(seq) || (self.dead_letter_count() > 0 && is_expired())
    }

    fn load_key_record(&mut self, seq: Seq, stored: &[u8], effects: &mut Effects) {
        let deduplication = self.states.deduplication.as_mut();
        if !deduplication.is_some_and(|it| it.load_record(seq, stored)) {
            self.states.discard_key_record(seq, effects);
        }
    }

    fn cancel_consumers_without_acks(&mut self, effects: &mut Effects) {
        let without_acks = self.consumers.with_options().filter(|(_, it)| it.no_ack);
        for (client, _) in Vec::from_iter(without_acks) {
            self.consumers.cancel(client, effects);
            effects.push_back(Effect::Notify(client, Event::ConsumerCancelled));
        }
    }
}
