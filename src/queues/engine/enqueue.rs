//! How a published message enters a queue.

use std::iter;

use super::states::Incoming;
use super::{DirectDelivery, Effect, Effects, Queue, Reason, WorkBudget};
use crate::base::{Counter, Now, Seq};
use crate::message::{MessageKeys, Meta, Overflow};

/// What became of a published message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Admission {
    /// Whether the publisher gets an ack, and not a nack.
    pub accepted: bool,
    /// The number to store its body under. A refused message has one if it is to be dead-lettered.
    pub seq: Option<Seq>,
}

impl Queue {
    /// Takes in a message. Its body must be stored before `effects` are carried out.
    #[inline]
    pub fn enqueue(&mut self, meta: Meta, now: Now, effects: &mut Effects) -> Admission {
        self.enqueue_with_keys(meta, None, now, effects)
    }

    /// As [`enqueue`](Self::enqueue). A queue that [has keys](Self::has_keys) must be given `keys`, of a
    /// message that is no duplicate.
    #[inline(always)]
    pub(crate) fn enqueue_with_keys(
        &mut self,
        meta: Meta,
        keys: Option<MessageKeys>,
        now: Now,
        effects: &mut Effects,
    ) -> Admission {
        if self.is_closed() {
            // It is as if the message had come just before the deletion, and gone with the queue.
            return Admission {
                accepted: true,
                seq: None,
            };
        }
        let accepted = self.deliver_ready_then_check_limits(meta, Incoming::NONE, now, effects);
        if !accepted && self.states.settings.overflow == Overflow::RejectPublish {
            return Admission {
                accepted,
                seq: None,
            };
        }
        let meta = meta.with_enqueued_at(now.wall);
        let seq = match keys {
            Some(keys) if accepted => self.insert_with_keys(meta, keys, now, effects),
            _ => self.insert(meta, accepted, now, effects),
        };
        Admission {
            accepted,
            seq: Some(seq),
        }
    }

    /// A short cut for [`enqueue`](Self::enqueue), for as many of the first messages as one consumer
    /// takes at once. They must have their enqueue times. The caller delivers them, and must have no
    /// earlier effects left, which the deliveries would overtake.
    ///
    /// Returns `None`, and changes nothing, if the first message would wait or be refused.
    #[inline(always)]
    pub(crate) fn try_deliver_directly(
        &mut self,
        metas: impl Iterator<Item = Meta> + Clone,
        now: Now,
    ) -> Option<DirectDelivery> {
        if !self.can_deliver_directly() {
            return None;
        }
        let is_refused = self.states.refuses(metas.clone().next()?, Incoming::NONE);
        (!is_refused).then(|| self.deliver_directly(metas, now))
    }

    /// Returns whether the length limits let the queue accept a message. To make room, it first
    /// delivers messages that are already ready. It never delivers this one.
    ///
    /// `incoming` counts the publishes that have been accepted and not yet
    /// [inserted](Self::insert), such as those that Raft has yet to commit.
    #[inline]
    pub(crate) fn deliver_ready_then_check_limits(
        &mut self,
        meta: Meta,
        incoming: Incoming,
        now: Now,
        effects: &mut Effects,
    ) -> bool {
        if self.states.index.ready_count() > 0 && self.can_deliver() {
            self.deliver_ready(now, &mut WorkBudget::for_request(), effects);
        }
        !self.states.refuses(meta, incoming)
    }

    /// Adds a message that has its enqueue time, and returns its sequence number. `accepted` is the
    /// result of [`deliver_ready_then_check_limits`](Self::deliver_ready_then_check_limits). A
    /// message that was not accepted is dead-lettered.
    #[inline(always)]
    pub(crate) fn insert(
        &mut self,
        meta: Meta,
        accepted: bool,
        now: Now,
        effects: &mut Effects,
    ) -> Seq {
        // This comes before the check for expiry, so a message with a TTL of 0 is delivered if a
        // consumer is ready for it.
        if accepted && self.can_deliver_directly() {
            let direct = self.deliver_directly(iter::once(meta), now);
            effects.push_back(Effect::Deliver(direct.only_dispatch(meta)));
            return direct.first_seq;
        }
        let seq = self.take_next_seqs(1);
        self.states.index.add(seq, meta, now);
        if accepted {
            self.place_published(seq, meta, now, effects);
        } else {
            self.states.dead_letter(seq, meta, Reason::Maxlen, effects);
        }
        seq
    }

    /// Makes a new message ready that no consumer has taken, unless it has expired.
    #[inline(always)]
    pub(super) fn place_published(
        &mut self,
        seq: Seq,
        meta: Meta,
        now: Now,
        effects: &mut Effects,
    ) {
        if self.states.index.has_expired(seq, meta, now) && !self.is_reading_keys() {
            self.states.dead_letter(seq, meta, Reason::Expired, effects);
        } else {
            self.states.make_published_ready(seq, meta);
            self.trim_after_publish(now, effects);
        }
    }

    #[inline]
    fn trim_after_publish(&mut self, now: Now, effects: &mut Effects) {
        if self.is_closed() {
            return;
        }
        let mut budget = WorkBudget::for_request();
        if self.yielded_at.is_some() {
            // Each publish helps a queue that is behind, so publishers cannot keep it behind for
            // ever.
            self.catch_up(now, &mut budget, effects);
        } else if self.bulk_ops.is_empty() {
            budget.repeat(|| self.states.drop_overflow(effects));
        }
    }

    /// Counts new messages as published, and returns the number of the first.
    #[inline(always)]
    pub(super) fn take_next_seqs(&mut self, count: u64) -> Seq {
        let first = self.next_seq;
        self.next_seq.0 += count;
        self.states.counters.add(Counter::Published, count);
        first
    }
}
