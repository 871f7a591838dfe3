//! Deduplication and order per key: how messages with keys enter a queue, and how it finds the keys of
//! those that it has.
//!
//! A message's keys are stored only in the message. So after a start, a failover or a change of
//! policy, the queue first *reads keys*: its driver shows it each stored message once. Meanwhile it
//! delivers nothing, and its caller must defer publishes.

mod cache;
mod deduplication;
mod key_set;
mod order;
mod reading;
mod record;
mod stored_records;
mod table;

use std::iter;

pub(super) use self::deduplication::Deduplication;
pub use self::order::Departures;
pub(super) use self::order::KeyOrder;
pub(crate) use self::record::{Coverage, NewKeyRecord};
use super::bulk::MAX_PEEK_BYTES;
use super::consumers::SelectedConsumer;
use super::{Dispatch, Effect, Effects, Queue, Reason, WorkBudget};
use crate::base::{ClientAddress, Counter, Deadline, Now, Seq};
use crate::message::{MessageKeys, Meta, Reply};

/// How many keys a queue names when it is asked which hold back the most.
const LISTED_KEY_COUNT: usize = 10;

/// Why a message is not enqueued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Duplicate {
    /// The message with its key, if that is still in the queue.
    pub(crate) original: Option<Seq>,
}

impl Queue {
    /// Whether it deduplicates or keeps order per key. If so, a publish must be checked with
    /// [`check_for_duplicate`](Self::check_for_duplicate), and be given to it with its keys.
    #[inline]
    pub(crate) fn has_keys(&self) -> bool {
        self.states.has_keys()
    }

    /// `stored` is a message in its stored form.
    pub(crate) fn keys_of(&self, stored: &[u8]) -> MessageKeys {
        let settings = self.settings().keys.as_ref();
        settings.map_or_else(MessageKeys::default, |it| it.keys_of(stored))
    }

    /// As [`keys_of`](Self::keys_of) for each message of a run that is about to be enqueued. It is empty
    /// if the queue has no keys.
    #[inline]
    pub(crate) fn keys_of_run<'a>(
        &self,
        run: impl Iterator<Item = (Meta, &'a [u8])>,
    ) -> Vec<MessageKeys> {
        if !self.has_keys() {
            return Vec::new();
        }
        let all = Vec::from_iter(run.map(|(_, stored)| self.keys_of(stored)));
        if let Some(deduplication) = &self.states.deduplication {
            deduplication.prefetch(
                all.iter()
                    .filter_map(|keys| Some(keys.deduplication?.digest)),
            );
        }
        if let Some(order) = self.states.index.order() {
            order.prefetch(all.iter().filter_map(|keys| keys.order));
        }
        all
    }

    /// An expired message is no original. If expiry is behind, this dead-letters such a message first.
    pub(crate) fn check_for_duplicate(
        &mut self,
        keys: MessageKeys,
        now: Now,
        effects: &mut Effects,
    ) -> Option<Duplicate> {
        debug_assert!(!self.is_reading_keys());
        let key = keys.deduplication?;
        let states = &mut self.states;
        while let Some(seq) = states.deduplication.as_ref()?.message_with(key.digest) {
            let meta = states.index.meta(seq);
            let is_ready = states.index.is_ready(seq, meta);
            if !is_ready || !states.index.has_expired(seq, meta, now) {
                // An unacked message may be a returning one's own, which is acked once its copy is
                // confirmed. Only a ready one is certain to be another.
                let original = Some(seq);
                return (is_ready || !key.may_be_returning).then_some(Duplicate { original });
            }
            states.index.take(seq);
            states.dead_letter(seq, meta, Reason::Expired, effects);
        }
        let deduplication = states.deduplication.as_mut()?;
        deduplication.remember_released();
        let is_duplicate =
            !key.may_be_returning && deduplication.is_remembered(key.digest, now.wall);
        is_duplicate.then_some(Duplicate { original: None })
    }

    pub(crate) fn count_duplicate(&mut self) {
        self.states.counters.add(Counter::Duplicates, 1);
    }

    /// As [`insert`](Self::insert), for a message that has been accepted and is no duplicate.
    pub(crate) fn insert_with_keys(
        &mut self,
        meta: Meta,
        keys: MessageKeys,
        now: Now,
        effects: &mut Effects,
    ) -> Seq {
        debug_assert!(!self.is_reading_keys());
        let seq = self.take_next_seqs(1);
        self.states.index.add(seq, meta, now);
        self.add_keys(seq, meta, keys, now);
        let index = &self.states.index;
        if self.can_deliver() && !index.has_deliverable() && !index.is_held_back(seq) {
            let SelectedConsumer { client, no_ack, .. } =
                self.select_consumer(seq, iter::once(meta));
            let dispatch = self.states.deliver(client, seq, meta, no_ack);
            effects.push_back(Effect::Deliver(dispatch));
        } else {
            self.place_published(seq, meta, now, effects);
        }
        seq
    }

    /// The keys that have been remembered since the last call, or the first of them. Store the record
    /// before any effect that waits now is carried out, and then [insert](Self::insert_key_record) it.
    /// No such effect may be durable before the record is, or a crash could lose a message's key along
    /// with the message.
    pub(crate) fn take_new_key_record(&mut self) -> Option<NewKeyRecord> {
        self.states.deduplication.as_mut()?.take_new_record()
    }

    /// Gives a key record the next sequence number, and returns that.
    pub(crate) fn insert_key_record(&mut self, meta: Meta, coverage: Coverage) -> Seq {
        let seq = self.next_seq;
        self.next_seq = seq.next();
        self.states.add_key_record(seq, meta);
        // While keys are being read, the record is read in its turn, as any other.
        if !self.is_reading_keys()
            && let Some(deduplication) = &mut self.states.deduplication
        {
            deduplication.add_record(seq, coverage);
        }
        seq
    }

    /// Takes the answer to an [`Effect::SyncDepartures`].
    pub(crate) fn handle_durable_departures(&mut self, departures: Departures, now: Now) {
        if let Some(order) = self.states.index.order_mut() {
            order.mark_durable(departures);
            self.pause(now);
        }
    }

    /// Forgets the keys that are due, and lets the next message of a key follow the one that has left.
    pub(super) fn advance_keys(&mut self, now: Now, slice: &mut WorkBudget, effects: &mut Effects) {
        if let Some(deduplication) = &mut self.states.deduplication {
            for seq in deduplication.advance(now.wall, slice) {
                self.states.discard_key_record(seq, effects);
            }
        }
        slice.repeat(|| self.states.index.finish_durable_departure());
    }

    pub(super) fn announce_departures(&mut self, effects: &mut Effects) {
        let order = self.states.index.order_mut();
        if let Some(departures) = order.and_then(KeyOrder::announce_departures) {
            effects.push_back(Effect::SyncDepartures(departures));
        }
    }

    pub(super) fn next_key_timeout(&self) -> Deadline {
        let deduplication = self.states.deduplication.as_deref();
        Deadline {
            steady: None,
            wall: deduplication.and_then(Deduplication::next_timeout),
        }
    }

    /// Shows a client one message of each key that holds back the most, with their number.
    pub(super) fn show_key_backlogs(&self, to: ClientAddress, effects: &mut Effects) {
        let order = self.states.index.order().into_iter();
        let mut shown_bytes = 0;
        for backlog in order.flat_map(|order| order.longest_backlogs(LISTED_KEY_COUNT)) {
            let meta = self.states.index.meta(backlog.oldest);
            effects.push_back(Effect::Deliver(Dispatch {
                remaining: Some(backlog.count),
                is_peek: true,
                ..self.states.describe_delivery(to, backlog.oldest, meta)
            }));
            shown_bytes += u64::from(meta.weight_bytes());
            if shown_bytes > MAX_PEEK_BYTES {
                break;
            }
        }
        effects.push_back(Effect::reply(to, Reply::Done));
    }

    fn add_keys(&mut self, seq: Seq, meta: Meta, keys: MessageKeys, now: Now) {
        if let (Some(deduplication), Some(key)) =
            (&mut self.states.deduplication, keys.deduplication)
        {
            deduplication.set_time(now.wall);
            deduplication.add(seq, key, meta.enqueued_at().min(now.wall));
        }
        if let (Some(order), Some(key)) = (self.states.index.order_mut(), keys.order) {
            order.add(seq, key);
        }
    }
}
