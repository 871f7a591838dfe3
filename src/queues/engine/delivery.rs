//! How messages leave a queue: pushed to consumers, or taken by a `basic.get`.

use std::iter;

use super::consumers::SelectedConsumer;
use super::states::Incoming;
use super::{Dispatch, Effect, Effects, Queue, Reason, WorkBudget};
use crate::base::{ClientAddress, Counter, Now, Seq};
use crate::message::{Meta, QueueRequest, Reply};

/// Consecutive new messages that one consumer has taken at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DirectDelivery {
    pub(crate) to: ClientAddress,
    pub(crate) first_seq: Seq,
    pub(crate) count: usize,
    /// See [`Dispatch::no_ack`].
    pub(crate) no_ack: bool,
}

impl DirectDelivery {
    #[inline(always)]
    pub(crate) fn seqs(self) -> impl Iterator<Item = Seq> {
        (self.first_seq.0..self.first_seq.0 + self.count as u64).map(Seq)
    }

    /// Describes the delivery, which must be of one message.
    #[inline(always)]
    pub(crate) fn only_dispatch(self, meta: Meta) -> Dispatch {
        debug_assert_eq!(self.count, 1);
        Dispatch {
            to: self.to,
            seq: self.first_seq,
            weight_bytes: meta.weight_bytes(),
            redelivered: false,
            delivery_count: 0,
            remaining: None,
            is_peek: false,
            no_ack: self.no_ack,
        }
    }
}

impl Queue {
    /// Whether a consumer could be given a message now. Nothing is delivered during bulk work,
    /// which may be putting older messages back.
    #[inline]
    pub(super) fn can_deliver(&self) -> bool {
        let is_stopped = self.states.settings.is_paused | self.is_held | self.is_reading_keys();
        self.consumers.has_ready_consumer()
            && !self.can_do_bulk_work()
            && !self.is_ending()
            && !is_stopped
    }

    /// Whether a new message would be the next to leave, and a consumer has room for it.
    #[inline(always)]
    pub(super) fn can_deliver_directly(&self) -> bool {
        self.states.index.ready_count() == 0 && self.can_deliver()
    }

    /// Delivers the first of the new messages, which has been accepted, and as many more as the
    /// limits accept and the same consumer takes. None of them is ever made ready.
    #[inline(always)]
    pub(super) fn deliver_directly(
        &mut self,
        metas: impl Iterator<Item = Meta> + Clone,
        now: Now,
    ) -> DirectDelivery {
        let SelectedConsumer {
            client,
            no_ack,
            count,
        } = self.select_consumer(self.next_seq, metas.clone());
        let direct = DirectDelivery {
            to: client,
            first_seq: self.take_next_seqs(count as u64),
            count,
            no_ack,
        };
        self.states.add_delivered(
            direct.first_seq..self.next_seq,
            metas.take(count),
            no_ack,
            now,
        );
        direct
    }

    /// Delivers while a consumer has room. The consumers' windows bound the deliveries, and
    /// `budget` bounds the expired messages on the way.
    pub(super) fn deliver_ready(
        &mut self,
        now: Now,
        budget: &mut WorkBudget,
        effects: &mut Effects,
    ) {
        while self.can_deliver()
            && let Some((seq, meta)) = self.states.index.take_deliverable()
        {
            if self.states.index.has_expired(seq, meta, now) {
                self.states.dead_letter(seq, meta, Reason::Expired, effects);
                budget.spend(1);
                if !budget.has_steps() {
                    return;
                }
            } else {
                let SelectedConsumer { client, no_ack, .. } =
                    self.select_consumer(seq, iter::once(meta));
                let dispatch = self.states.deliver(client, seq, meta, no_ack);
                effects.push_back(Effect::Deliver(dispatch));
            }
        }
    }

    /// Answers a `Get` or a `Take`.
    pub(super) fn get(
        &mut self,
        from: ClientAddress,
        request: QueueRequest,
        now: Now,
        effects: &mut Effects,
    ) {
        self.last_used = now.steady;
        let index = &mut self.states.index;
        let taken = match request {
            QueueRequest::Take(Some(seq)) => {
                index.take_if_ready(seq).then(|| (seq, index.meta(seq)))
            }
            QueueRequest::Get { .. } if self.states.settings.is_paused => None,
            QueueRequest::Get { .. } => index.take_deliverable(),
            _ => index.take_head(),
        };
        let Some((seq, meta)) = taken else {
            self.states.counters.add(Counter::GetEmpty, 1);
            effects.push_back(Effect::reply(from, Reply::Empty));
            return;
        };
        if self.states.index.has_expired(seq, meta, now) {
            // Expiry has just run, but it can miss a message if enqueue times are in great
            // disorder. The get is tried again.
            self.states.dead_letter(seq, meta, Reason::Expired, effects);
            self.deferred.push_front((from, request));
            return;
        }

        let no_ack = request == QueueRequest::Get { no_ack: true };
        if no_ack {
            self.states.counters.add(Counter::GotNoAck, 1);
        } else {
            self.states.counters.add(Counter::Got, 1);
            self.consumers.add_unacked(from, seq);
        }
        let dispatch = self.states.deliver(from, seq, meta, no_ack);
        effects.push_back(Effect::Deliver(Dispatch {
            remaining: Some(self.ready_count()),
            ..dispatch
        }));
    }

    #[inline(always)]
    pub(super) fn select_consumer(
        &mut self,
        first_seq: Seq,
        metas: impl Iterator<Item = Meta>,
    ) -> SelectedConsumer {
        let accepted = metas
            .enumerate()
            .take_while(|&(index, meta)| index == 0 || !self.states.refuses(meta, Incoming::NONE));
        let selected = self
            .consumers
            .select_consumer(first_seq, accepted.map(|(_, meta)| meta.weight_bytes()));
        let counter = if selected.no_ack {
            Counter::DeliveredNoAck
        } else {
            Counter::Delivered
        };
        self.states.counters.add(counter, selected.count as u64);
        selected
    }
}
